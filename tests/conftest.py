import atexit
import gc
import os
import shutil
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

# Before jax is imported, here and in the processes that tests start.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
# Otherwise lowering copies a Python stack into every operation.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# As in the commands: tracing creates millions of objects, and the default threshold collects far too often.
gc.set_threshold(100_000)
atexit.register(gc.freeze)


def pytest_collection_finish(session):
    """Hides the imported modules from the garbage collector, which would walk through them in every full collection."""
    if find_spec("transformers") and any(item.get_closest_marker("live") for item in session.items):
        import transformers.modeling_utils  # noqa: F401
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """A folder of other people's files: `released/` holds Qwen's configs and tokenizer, `media/` photos and videos."""
    folder = Path(os.environ.get("QWEN3VL_TEST_DATA", "../shared")).resolve()
    if not (folder / "released").is_dir():
        pytest.skip("QWEN3VL_TEST_DATA names no folder of released configs and real media")
    return folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint("dense")` is the folder of one of `tests.checkpoints.VARIANTS`. Do not change it."""
    from tests.checkpoints import write_variant

    return cache(lambda variant="dense": write_variant(tmp_path_factory.mktemp(variant), variant))


@pytest.fixture(scope="session")
def loaded(checkpoint):
    """`loaded("moe", mesh="tensor=2")` is a float32 `Model`, shared by the tests that ask alike. Leave it idle."""
    from qwen3vl_jax import load
    from tests.checkpoints import SMALL_ENGINE

    return cache(lambda variant="dense", **settings: load(checkpoint(variant), **SMALL_ENGINE | settings))


@pytest.fixture(scope="session")
def skip_if_refused():
    """A context for downloads from the hub, which may be out of reach or refuse a model."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    @contextmanager
    def context():
        try:
            yield
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            pytest.skip(f"The trained weights cannot be downloaded: {str(error).splitlines()[0]}")

    return context


@pytest.fixture(scope="session")
def seeing(tmp_path_factory, skip_if_refused):
    """The folder of a checkpoint with trained weights, which describes photos. Do not change it."""
    from tests.trained import write_seeing_checkpoint

    with skip_if_refused():
        folder = write_seeing_checkpoint(tmp_path_factory.mktemp("seeing"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def auto_is_bfloat16(monkeypatch):
    """`--dtype auto` chooses as on a CPU with bfloat16 instructions, whatever this one has."""
    monkeypatch.setattr("qwen3vl_jax.runtime.platform.Platform.default_dtype", lambda *_: np.dtype(ml_dtypes.bfloat16))


@pytest.fixture
def compilations():
    """Every program that JAX lowers meanwhile, whether or not the persistent cache then has it."""
    import jax

    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.jit(lambda x: x + 1).lower(0)
    assert seen.pop(), "the listener hears nothing"
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
