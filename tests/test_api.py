import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from qwen3vl_jax import Qwen3VLError, load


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
