"""`save_params`: any tree that a researcher has becomes a checkpoint in the released layout."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import core, nnx, traverse_util
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from qwen3vl_jax import load_params
from qwen3vl_jax.checkpoint import shards, stored
from qwen3vl_jax.checkpoint.names import parameters
from qwen3vl_jax.checkpoint.save import save_params
from qwen3vl_jax.checkpoint.settings_files import settings_files
from qwen3vl_jax.config import PRESETS, Config, ExpertsConfig, YarnConfig
from qwen3vl_jax.errors import CheckpointError
from qwen3vl_jax.model import Inputs, Qwen3VL, declared_params
from qwen3vl_jax.processing import Processor
from qwen3vl_jax.sharding import make_mesh
from qwen3vl_jax.storage.hub import Source
from tests.cases import CHATS
from tests.checkpoint.formats import BF16, assert_same_bits, contents, quantised, read_all, small_config, with_fp8
from tests.checkpoints import random_tensor, random_tensors, write_checkpoint

CONFIG = Config.from_dict(small_config(moe=True))
Q_PROJ = ("language_model", "layers_0", "self_attn", "q_proj", "weight")


def random_params(config, dtype=BF16):
    """The values of `random_tensors`, as a tree of numpy arrays."""
    flat = {x.path: random_tensor(x.hf_name, x.hf_shape).astype(dtype).reshape(x.shape) for x in parameters(config)}
    return traverse_util.unflatten_dict(flat)


def by_released_name(config, params):
    flat = traverse_util.flatten_dict(params)
    return {
        parameter.hf_name: np.asarray(flat[parameter.path]).reshape(parameter.hf_shape)
        for parameter in parameters(config)
    }


def with_text(config, **changes):
    return replace(config, text=replace(config.text, **changes))


def split_last_axis(params, mesh):
    """A sharding that has nothing to do with the package's own."""

    def place(x):
        axis = mesh.axis_names[-1]
        spec = P() if x.shape[-1] % mesh.shape[axis] else P(*[None] * (x.ndim - 1), axis)
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)

    return jax.tree.map(place, params)


@pytest.mark.parametrize("variant", [{}, {"tied": True}, {"moe": True}], ids=["dense", "tied", "experts"])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_loading_then_saving_gives_back_every_file_byte_for_byte(tmp_path, variant, dtype):
    source = write_checkpoint(tmp_path / "source", raw := small_config(**variant), random_tensors(raw, dtype))
    save_params(tmp_path / "saved", *load_params(source, dtype=dtype), like=source)
    assert contents(tmp_path / "saved") == contents(source)


def test_sharded_arrays_are_saved_in_pieces_that_cut_across_their_shards(source, tmp_path, tensors, monkeypatch):
    monkeypatch.setattr(stored, "PIECE_BYTES", 24_000)
    config, params = load_params(source, mesh=make_mesh({"data": 2, "expert": 2}))
    save_params(tmp_path / "saved", config, params, like=source, shard_bytes=200_000)
    assert len(list(tmp_path.glob("saved/*.safetensors"))) > 2
    assert_same_bits(read_all(tmp_path / "saved"), tensors)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_arrays_on_the_callers_own_mesh_are_saved_while_it_is_set(source, tmp_path, tensors, axis_type):
    mesh = jax.make_mesh((2, 4), ("batch", "model"), axis_types=(axis_type,) * 2)
    with jax.set_mesh(mesh):
        save_params(tmp_path / "saved", CONFIG, split_last_axis(random_params(CONFIG), mesh), like=source)
    assert_same_bits(read_all(tmp_path / "saved"), tensors)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tree: {"params": tree, "intermediates": {}},
        lambda tree: core.freeze({"params": tree}),
        lambda tree: jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), tree),
        lambda tree: nnx.State(jax.tree.map(nnx.Param, tree)),
        lambda tree: jax.tree.map(np.asfortranarray, tree),
    ],
    ids=["variables", "frozen", "partitioned", "nnx", "column_major"],
)
def test_every_usual_form_of_a_tree_is_saved(source, tmp_path, tensors, wrap):
    save_params(tmp_path / "saved", CONFIG, wrap(random_params(CONFIG)), like=source)
    assert_same_bits(read_all(tmp_path / "saved"), tensors)


@pytest.mark.slow
def test_what_init_returns_is_saved(source, tmp_path):
    inputs = Inputs.pack(CONFIG.vision, [Processor.from_folder(source)(CHATS["text"])])
    variables = jax.jit(Qwen3VL(CONFIG).init)(jax.random.key(0), inputs)
    save_params(tmp_path / "saved", CONFIG, variables, like=source)
    assert_same_bits(read_all(tmp_path / "saved"), by_released_name(CONFIG, nn.unbox(variables)["params"]))


def test_each_tensor_keeps_its_dtype_unless_one_is_asked_for(tmp_path, tensors):
    like = write_checkpoint(tmp_path / "like", small_config(moe=True) | {"dtype": "float32"}, tensors)
    params = random_params(CONFIG)
    norm = params["language_model"]["norm"]["weight"] = np.linspace(0, 1, 56)
    save_params(tmp_path / "mixed", CONFIG, params, like=like)
    assert_same_bits(read_all(tmp_path / "mixed"), tensors | {"model.language_model.norm.weight": np.float32(norm)})
    assert json.loads((tmp_path / "mixed/config.json").read_text())["dtype"] == "bfloat16"
    save_params(tmp_path / "float32", CONFIG, params, like=like, dtype=jnp.float32)
    assert {x.dtype for x in read_all(tmp_path / "float32").values()} == {np.dtype(np.float32)}
    assert json.loads((tmp_path / "float32/config.json").read_text())["dtype"] == "float32"


OTHER_CONFIGS = {
    "deeper": with_text(CONFIG, num_layers=2, experts=ExpertsConfig(6, 2, 12)),
    "wider": with_text(CONFIG, hidden_size=64, vocab_size=384, num_heads=6, num_kv_heads=3),
    "dense_tied_yarn": with_text(
        CONFIG, experts=None, tie_embeddings=True, rope_theta=500.0, yarn=YarnConfig(2.0, 64, beta_fast=8.0)
    ),
    "tower": replace(CONFIG, vision=replace(CONFIG.vision, patch_size=8, hidden_size=32, rope_theta=100.0)),
}


@pytest.mark.parametrize("config", OTHER_CONFIGS.values(), ids=OTHER_CONFIGS)
def test_the_saved_settings_describe_the_config_and_not_likes(source, tmp_path, config, caplog):
    params = random_params(config)
    save_params(tmp_path / "saved", config, params, like=source)
    assert Processor.from_folder(tmp_path / "saved").config == config
    assert_same_bits(read_all(tmp_path / "saved"), by_released_name(config, params))
    assert not caplog.records


def test_any_released_size_is_described_over_any_released_config(shared):
    for path in shared.glob("released/Qwen3-VL-*/config.json"):
        for config in PRESETS.values():
            raw = json.loads(settings_files(Source.find(path.parent), config, "bfloat16")["config.json"])
            assert Config.from_dict(raw) == config
            assert raw["text_config"]["eos_token_id"] == 151645
            assert raw["text_config"]["model_type"] == raw["model_type"] + "_text"
            assert ("Moe" in raw["architectures"][0]) == ("num_experts" in raw["text_config"])


def test_transformers_5s_spelling_in_like_does_not_outlive_the_config(source, tmp_path):
    raw = small_config(moe=True)
    text = raw["text_config"]
    text["rope_parameters"] = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
    text["num_local_experts"] = text.pop("num_experts")
    (source / "config.json").write_text(json.dumps(raw))
    config = with_text(CONFIG, rope_theta=500.0, experts=ExpertsConfig(6, 2, 12))
    assert Config.from_dict(json.loads(settings_files(Source.find(source), config, None)["config.json"])) == config


def test_an_fp8_like_lends_its_settings_but_not_its_quantisation(tmp_path, tensors):
    fp8, decoded = quantised(tensors, 10)
    like = write_checkpoint(tmp_path / "like", with_fp8(small_config(moe=True), 10), fp8)
    save_params(tmp_path / "saved", *load_params(like), like=like)
    assert json.loads((tmp_path / "saved/config.json").read_text()) == small_config(moe=True)
    assert_same_bits(read_all(tmp_path / "saved"), {name: x.astype(BF16) for name, x in decoded.items()})


def test_a_tokenizer_that_does_not_suit_the_config_is_warned_of(tmp_path, caplog):
    save_params(tmp_path / "saved", CONFIG, random_params(CONFIG), like="demo")
    assert "The tokenizer of demo does not suit these parameters: it has 4" in caplog.text
    assert Config.from_folder(tmp_path / "saved") == CONFIG


def deleted(x):
    x = jnp.array(x)
    x.delete()
    return x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {}, "params lacks {}, which the config"),
        (lambda x: {"base": x}, "params lacks {}, which"),
        (lambda x: x.T, r"{} in params has shape \(56, 256\), but the config calls for \(256, 56\)"),
        (lambda x: x.astype(np.int8), "{} in params is int8"),
        (lambda x: None, "{} in params is a NoneType"),
        (lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), "{} in params is a shape without values"),
        (deleted, "{} in params was deleted or donated"),
    ],
)
def test_a_wrong_tensor_is_named_before_anything_is_written(source, tmp_path, change, message):
    flat = traverse_util.flatten_dict(random_params(CONFIG))
    flat[Q_PROJ] = change(flat[Q_PROJ])
    before = contents(old := shutil.copytree(source, tmp_path / "old"))
    with pytest.raises(CheckpointError, match=message.format(".".join(Q_PROJ))):
        save_params(old, CONFIG, traverse_util.unflatten_dict(flat), like=source, overwrite=True)
    assert contents(old) == before


def test_other_mistakes_are_named_before_anything_is_written(source, tmp_path):
    folder, params = tmp_path / "saved", random_params(CONFIG)
    mistakes = {
        r"holds lm_head\.weight, for which the config has no use": (with_text(CONFIG, tie_embeddings=True), params),
        "config is a dict": (params, CONFIG),
        "params is a tuple": (CONFIG, (CONFIG, params)),
        "a shape without values": (CONFIG, declared_params(CONFIG)),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(CheckpointError, match=message):
            save_params(folder, *arguments, like=source)
    with pytest.raises(CheckpointError, match="outside jit"):
        jax.eval_shape(lambda tree: save_params(folder, CONFIG, tree, like=source), params)
    (source / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        save_params(folder, CONFIG, params, like=source)
    assert not folder.exists()


def test_only_a_checkpoint_is_replaced_only_when_asked_and_never_like(source, tmp_path, tensors):
    params = jax.tree.map(np.negative, random_params(CONFIG))
    old = shutil.copytree(source, tmp_path / "old")
    (tmp_path / "work").mkdir()
    (tmp_path / "work/notes.txt").write_text("mine")
    before = contents(tmp_path)
    for folder, overwrite, message in [
        (old, False, "overwrite=True"),
        (tmp_path / "work", True, "not a checkpoint"),
        (source, True, "would destroy the source"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            save_params(folder, CONFIG, params, like=source, overwrite=overwrite)
    assert contents(tmp_path) == before
    save_params(old, CONFIG, params, like=source, overwrite=True)
    assert_same_bits(read_all(old), {name: -x for name, x in tensors.items()})


def test_an_interrupted_save_does_not_load_and_lends_nothing_to_the_next(source, tmp_path, tensors, monkeypatch):
    def write_two_files(path, *arguments, write=shards.write_file):
        if "00003-of" in path.name:
            raise KeyboardInterrupt
        write(path, *arguments)

    folder, params = tmp_path / "saved", random_params(CONFIG)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shards, "write_file", write_two_files)
        save_params(folder, CONFIG, jax.tree.map(np.negative, params), like=source, shard_bytes=100_000)
    with pytest.raises(CheckpointError, match="is unfinished"):
        load_params(folder)
    save_params(folder, CONFIG, params, like=source, shard_bytes=100_000)
    assert_same_bits(read_all(folder), tensors)


def test_the_host_holds_a_few_pieces_and_never_a_whole_tensor(source, tmp_path, monkeypatch):
    config = with_text(CONFIG, vocab_size=2**17)
    params = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, BF16)), nn.unbox(declared_params(config)))
    monkeypatch.setattr(stored, "PIECE_BYTES", 2**19)
    tracemalloc.start()
    try:
        save_params(tmp_path / "saved", config, params, like=source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < params["lm_head"]["weight"].nbytes / 3


HOST = """
import sys, jax
address, index, source, output = sys.argv[1:]
jax.distributed.initialize(
    address, 2, int(index), cluster_detection_method="deactivate", coordinator_bind_address=address
)
from tests.checkpoint.test_save import save_as_one_of_two_hosts
save_as_one_of_two_hosts(source, output)
"""


def save_as_one_of_two_hosts(source, output):
    stored.PIECE_BYTES = 24_000
    numpy_params = random_params(CONFIG)
    if jax.process_index() == 0:
        save_params(f"{output}/first_host_alone", CONFIG, numpy_params, like=source)
    trees = {
        "our_mesh": load_params(source, mesh=make_mesh({"expert": 2, "tensor": 2}))[1],
        "own_mesh": split_last_axis(numpy_params, jax.make_mesh((4,), ("model",))),
        "numpy": numpy_params,
    }
    for name, params in trees.items():
        save_params(f"{output}/{name}", CONFIG, params, like=source)
        load_params(f"{output}/{name}", mesh=make_mesh({"expert": 4}))
        with pytest.raises(CheckpointError, match="already holds a checkpoint"):
            save_params(f"{output}/{name}", CONFIG, params, like=source)


@pytest.mark.slow
def test_two_hosts_save_one_checkpoint_and_both_hear_of_a_refusal(source, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    options = {"env": os.environ | settings, "cwd": Path(__file__).parents[2]}
    hosts = [subprocess.Popen([sys.executable, "-c", HOST, address, i, source, tmp_path], **options) for i in "01"]
    try:
        assert [host.wait(timeout=300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    for name in ("first_host_alone", "our_mesh", "own_mesh", "numpy"):
        assert contents(tmp_path / name) == contents(source), name


@pytest.mark.live
@pytest.mark.parametrize(
    ("like_has_experts", "config"),
    [
        (True, OTHER_CONFIGS["dense_tied_yarn"]),
        (False, with_text(OTHER_CONFIGS["tower"], hidden_size=64, vocab_size=384, num_layers=2)),
    ],
    ids=["dense", "experts"],
)
def test_transformers_gives_our_logits_for_what_is_saved(tmp_path, like_has_experts, config):
    import torch
    from transformers import AutoModelForImageTextToText

    from tests.reference import reference_inputs

    like = write_checkpoint(tmp_path / "like", with_fp8(small_config(moe=like_has_experts), 4) | {"dtype": "bfloat16"})
    params, chat = random_params(config, np.float32), CHATS["image_video_image"]
    save_params(folder := tmp_path / "saved", config, params, like=like, shard_bytes=300_000)
    inputs = Inputs.pack(config.vision, [Processor.from_folder(folder)(chat)])
    ours = jax.jit(Qwen3VL(config).apply)({"params": params}, inputs)
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        theirs = model(**reference_inputs(folder, chat)).logits[0].numpy()
    np.testing.assert_allclose(ours[: len(theirs)], theirs, rtol=0, atol=1e-4)
