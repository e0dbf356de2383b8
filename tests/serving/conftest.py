import pytest

from qwen3vl_jax.processing import Tokenizer
from tests.serving.harness import LOOPBACK_MEDIA, SMALL, MediaHost, Server


@pytest.fixture(scope="session")
def server(checkpoint, tmp_path_factory):
    """Shared by most tests. Files beside its log may be named in requests."""
    folder = tmp_path_factory.mktemp("server")
    flags = [
        *("--served-model-name", "tiny", "--metrics-port", "0", "--max-body-bytes", "4000000"),
        *("--limit-mm-per-prompt", '{"image": 3, "video": 2}'),
        *(*LOOPBACK_MEDIA, "--allowed-local-media-path", folder),
    ]
    with Server(checkpoint(), folder / "log", *SMALL, *flags) as running:
        yield running


@pytest.fixture
def host():
    with MediaHost() as running:
        yield running


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    return Tokenizer.from_folder(checkpoint())
