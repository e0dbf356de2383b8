"""Both formats restore onto any mesh, and a host reads its own shards and no more."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tensorstore as ts
from etils.epath import Path
from flax import traverse_util

from qwen3vl_jax.checkpoint import load, safetensors
from qwen3vl_jax.checkpoint.convert import convert
from qwen3vl_jax.checkpoint.folder import open_weights
from qwen3vl_jax.checkpoint.names import parameters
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
        for each in parameters(weights.config):
            assert params[each.path].sharding == on_mesh(mesh, each.axes, each.shape, np.float32).sharding
            np.testing.assert_array_equal(params[each.path], decoded[each.hf_name].reshape(each.shape))


def test_orbax_itself_restores_the_parameter_tree_onto_a_mesh(source, tmp_path):
    import orbax.checkpoint as ocp

    convert(source, tmp_path / "converted")
    ours = load.load_params(open_weights(Path(source)), make_mesh({"expert": 4, "tensor": 2}), BF16)
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), ours)
    with ocp.StandardCheckpointer() as checkpointer:
        theirs = checkpointer.restore(tmp_path / "converted/params", target)
    assert all(
        jax.tree.leaves(jax.tree.map(lambda a, b: a.sharding == b.sharding and np.array_equal(a, b), ours, theirs))
    )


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
    parameter = next(each for each in weights.stored if each.hf_name.endswith(name))
    axis = next(i for i, axis in enumerate(parameter.axes) if axis in ("heads", "experts"))
    region = list(whole(parameter.shape))
    region[axis] = slice(parameter.shape[axis] // 4, parameter.shape[axis] // 2)
    before = bytes_read()
    own = weights.read(parameter, tuple(region)).nbytes
    # The rest is the array's description and its index of chunks.
    assert own <= bytes_read() - before <= own + 4096


def test_a_host_whose_shards_are_not_neighbours_skips_what_lies_between(source, monkeypatch, tensors):
    weights, regions = open_weights(Path(source)), []
    parameter = next(each for each in weights.stored if each.hf_name.endswith("experts.down_proj"))
    mesh = make_mesh({"expert": 4, "tensor": 2})
    sharding = on_mesh(mesh, parameter.axes, parameter.shape, BF16).sharding
    own = {device: sharding.devices_indices_map(parameter.shape)[device] for device in mesh.devices[0, :2, 0]}
    host = SimpleNamespace(addressable_devices_indices_map=lambda _: own, shard_shape=sharding.shard_shape)
    monkeypatch.setattr(load, "on_mesh", lambda *_: SimpleNamespace(sharding=host, shape=parameter.shape, dtype=BF16))
    monkeypatch.setattr(jax, "make_array_from_single_device_arrays", lambda shape, sharding, shards: shards)
    watched = SimpleNamespace(read=lambda each, region: regions.append(region[0]) or weights.read(each, region))
    shards = load.load_parameter(watched, mesh, BF16, parameter)
    assert sorted(regions) == [slice(0, 2), slice(4, 6)]
    np.testing.assert_array_equal(np.concatenate(shards), tensors[parameter.hf_name][[0, 1, 4, 5]])
