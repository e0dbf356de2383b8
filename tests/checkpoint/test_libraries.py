"""Where we read or write a library's format ourselves, the installed release of that library agrees."""

import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from etils import epath
from flax import traverse_util

from qwen3vl_jax import load_params
from qwen3vl_jax.checkpoint.convert import convert
from qwen3vl_jax.checkpoint.opening import open_weights
from qwen3vl_jax.checkpoint.safetensors import DTYPES, read_header, write_file
from qwen3vl_jax.checkpoint.stored import whole
from qwen3vl_jax.sharding import make_mesh
from tests.checkpoint.formats import BF16, assert_same_bits, quantised, small_config, with_fp8
from tests.checkpoints import write_checkpoint


def stored_arrays(folder):
    """Returns the values and FP8 scales that our own reader finds, by their dotted names in the tree."""
    tensors = open_weights(epath.Path(folder)).tensors()
    return {".".join(parameter.path) + suffix: tensor[whole(tensor.shape)] for parameter, suffix, tensor in tensors}


def restored_by_orbax(folder):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder / "params")


def test_orbax_restores_a_converted_folder_onto_a_mesh(source, tmp_path):
    convert(source, tmp_path / "converted")
    _, ours = load_params(source, mesh=make_mesh({"expert": 4, "tensor": 2}), dtype=BF16)
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), ours)
    with ocp.StandardCheckpointer() as checkpointer:
        theirs = checkpointer.restore(tmp_path / "converted/params", target)
    assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding and np.array_equal(a, b), ours, theirs))


@pytest.mark.parametrize(
    "restore", [restored_by_orbax, lambda folder: ocp.v1.load(folder / "params")], ids=["checkpointer", "v1"]
)
def test_orbax_restores_fp8_values_and_scales_without_a_target(tmp_path, tensors, restore):
    source = write_checkpoint(tmp_path / "source", with_fp8(small_config(moe=True), 10), quantised(tensors, 10)[0])
    convert(source, tmp_path / "converted")
    assert_same_bits(traverse_util.flatten_dict(restore(tmp_path / "converted"), sep="."), stored_arrays(source))


def test_orbax_restores_a_folder_of_format_version_1(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path)
    assert_same_bits(traverse_util.flatten_dict(restored_by_orbax(tmp_path), sep="."), stored_arrays(tmp_path))


def test_a_converted_folder_has_the_commit_file_that_orbax_needs_in_a_bucket(source, tmp_path, caplog):
    convert(source, tmp_path / "converted")
    assert not caplog.records
    in_a_bucket = ocp.path.atomicity.CommitFileTemporaryPath
    assert ocp.path.step.is_path_finalized(tmp_path / "converted/params", temporary_path_cls=in_a_bucket)


@pytest.mark.slow
def test_loading_a_converted_folder_does_not_import_orbax(source, tmp_path):
    convert(source, tmp_path / "converted")
    program = "import sys, qwen3vl_jax; qwen3vl_jax.load_params(sys.argv[1]); print('orbax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "converted"], text=True) == "False\n"


@pytest.mark.parametrize("seed", range(5))
def test_safetensors_writes_the_same_bytes_as_we_do_and_we_read_them_back(tmp_path, seed):
    rng, dtypes = np.random.default_rng(seed), list(DTYPES.values())
    tensors = {
        f"layers.{index}.weight": rng.normal(size=rng.integers(1, 8, rng.integers(1, 5))).astype(dtypes[index % 4])
        for index in rng.permutation(12)
    }
    safetensors.numpy.save_file(tensors, tmp_path / "theirs", {"format": "pt"})
    write_file(epath.Path(tmp_path / "ours"), {name: (x, x.shape) for name, x in tensors.items()}, lambda _: None)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    assert_same_bits({name: x[whole(x.shape)] for name, x in read_header(tmp_path / "theirs").items()}, tensors)
