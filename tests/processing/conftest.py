import pytest

from qwen3vl_jax.processing import Processor
from tests.processing.samples import write_checkpoint


@pytest.fixture(scope="session")
def instruct_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("instruct"))


@pytest.fixture(scope="session")
def processor(instruct_folder):
    return Processor.from_folder(instruct_folder)


@pytest.fixture(scope="session")
def thinking_processor(tmp_path_factory):
    return Processor.from_folder(write_checkpoint(tmp_path_factory.mktemp("thinking"), thinking=True))
