import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from qwen3vl_jax import Qwen3VLError, load
from qwen3vl_jax.engine.hosts import warn_of_unused_gpu


@pytest.mark.parametrize("mesh", [{"model": 4}, {"tensor": 0}, "data=2", "one axis"])
def test_a_mesh_that_means_nothing_to_an_engine_is_refused(checkpoint, mesh):
    with pytest.raises(Qwen3VLError, match=r"tensor|replicas"):
        load(checkpoint(), mesh=Mesh(np.array(jax.devices()[:2]), ("tensor",)) if mesh == "one axis" else mesh)


@pytest.mark.parametrize("mistake", [{"mesh": "tensor=3"}, {"dtype": "bf16"}, {"kernels": "triton"}])
def test_a_mistake_is_refused_before_the_weights_are_downloaded(checkpoint, monkeypatch, mistake):
    patterns = []

    def download(repository, allow_patterns, **options):
        patterns.extend(allow_patterns)
        return checkpoint()

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(Qwen3VLError, match=next(iter(mistake.values()))):
        load("Qwen/Qwen3-VL-2B-Instruct", **mistake)
    assert "*.json" in patterns
    assert "*.safetensors" not in patterns


def test_a_gpu_that_jax_cannot_use_is_warned_of(monkeypatch, caplog):
    if jax.default_backend() != "cpu":
        pytest.skip("jax uses this machine's accelerator")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr("pathlib.Path.exists", lambda path, **_: str(path) == "/dev/nvidiactl")
    warn_of_unused_gpu()
    assert 'pip install ".[cuda12]"' in caplog.text


def test_a_model_that_is_too_large_is_refused_before_loading_with_what_would_fit(checkpoint, monkeypatch):
    monkeypatch.setattr("qwen3vl_jax.engine.setup._free_bytes", lambda mesh: 2**21)
    monkeypatch.setattr("qwen3vl_jax.checkpoint.stored.Stored.read", None)
    with pytest.raises(Qwen3VLError, match="It would fit"):
        load(checkpoint(), mesh="tensor=1", dtype="float32")
