"""Both formats restore onto any mesh, and a host reads its own shards and no more."""

from types import SimpleNamespace

import numpy as np
import pytest
import tensorstore as ts
from etils.epath import Path
from flax import traverse_util
from jax.sharding import NamedSharding

from qwen3vl_jax.checkpoint import load, safetensors
from qwen3vl_jax.checkpoint.convert import convert
from qwen3vl_jax.checkpoint.names import parameters
from qwen3vl_jax.checkpoint.opening import open_weights
from qwen3vl_jax.checkpoint.stored import whole
from qwen3vl_jax.sharding import make_mesh, on_mesh, parse_mesh
from tests.checkpoint.formats import BF16, quantised, small_config, with_fp8
from tests.checkpoints import random_tensors, write_checkpoint


@pytest.mark.parametrize("converted", [False, True])
def test_fp8_restores_onto_any_mesh(tmp_path, tensors, converted):
    fp8, decoded = quantised(tensors, 10)
    folder = write_checkpoint(tmp_path / "source", with_fp8(small_config(moe=True), 10), fp8)
    if converted:
        convert(folder, folder := tmp_path / "converted")
    weights = open_weights(Path(folder))
    for shape in ("tensor=1", "tensor=8", "expert=4,tensor=2", "data=2,expert=2,tensor=2"):
        mesh = make_mesh(parse_mesh(shape))
        params = traverse_util.flatten_dict(load.load_params(weights, mesh, np.float32))
        for parameter in parameters(weights.config):
            assert (
                params[parameter.path].sharding == on_mesh(mesh, parameter.axes, parameter.shape, np.float32).sharding
            )
            np.testing.assert_array_equal(params[parameter.path], decoded[parameter.hf_name].reshape(parameter.shape))


@pytest.fixture
def bytes_read(monkeypatch):
    """Counts what is taken from files of either format."""
    counts, reading = [], safetensors._reading

    class Counted:
        def __init__(self, path):
            self.context = reading(path)

        def __enter__(self):
            file = self.context.__enter__()
            return SimpleNamespace(
                seek=file.seek, read=file.read, readinto=lambda out: counts.append(len(out)) or file.readinto(out)
            )

        def __exit__(self, *error):
            return self.context.__exit__(*error)

    monkeypatch.setattr(safetensors, "_reading", Counted)
    metrics = ts.experimental_collect_matching_metrics
    return lambda: sum(counts) + sum(x["values"][0]["value"] for x in metrics("/tensorstore/kvstore/file/bytes_read"))


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("name", ["q_proj.weight", "o_proj.weight", "experts.down_proj", "qkv.weight"])
def test_a_quarter_of_a_tensor_costs_a_quarter_of_its_bytes(tmp_path, bytes_read, converted, name):
    config = small_config(moe=True, text={"hidden_size": 256})
    config["vision_config"]["hidden_size"] = 128
    folder = write_checkpoint(tmp_path / "source", config, random_tensors(config))
    if converted:
        convert(folder, folder := tmp_path / "converted")
    weights = open_weights(Path(folder))
    parameter = next(parameter for parameter in weights.stored if parameter.hf_name.endswith(name))
    axis = next(i for i, axis in enumerate(parameter.axes) if axis in ("heads", "experts"))
    region = list(whole(parameter.shape))
    region[axis] = slice(parameter.shape[axis] // 4, parameter.shape[axis] // 2)
    before = bytes_read()
    needed = weights.read(parameter, tuple(region)).nbytes
    # The rest is the array's description and its index of chunks.
    assert needed <= bytes_read() - before <= needed + 4096


def test_a_host_whose_shards_are_not_neighbours_skips_what_lies_between(source, bytes_read, monkeypatch, tensors):
    weights, mesh = open_weights(Path(source)), make_mesh({"expert": 4, "tensor": 2})
    parameter = next(parameter for parameter in weights.stored if parameter.hf_name.endswith("experts.down_proj"))
    # One process addresses every device, so the test narrows that to two whose experts are not adjacent.
    local_devices = mesh.devices[0, :2, 0]
    monkeypatch.setattr(
        NamedSharding,
        "addressable_devices_indices_map",
        lambda sharding, shape: {device: sharding.devices_indices_map(shape)[device] for device in local_devices},
    )
    before = bytes_read()
    pieces = load.read_parameter(weights, mesh, BF16, parameter).pieces
    expected = tensors[parameter.hf_name][[0, 1, 4, 5]]
    np.testing.assert_array_equal(np.concatenate([pieces[device] for device in local_devices]), expected)
    assert bytes_read() - before == expected.nbytes
