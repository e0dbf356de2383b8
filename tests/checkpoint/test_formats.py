"""Every released or saved layout gives the same parameters, and a damaged one a message that names the cause."""

import json
import re

import numpy as np
import pytest
from etils.epath import Path
from safetensors.numpy import save_file

from qwen3vl_jax.checkpoint.opening import open_weights
from qwen3vl_jax.config import Config
from qwen3vl_jax.errors import CheckpointError
from qwen3vl_jax.storage.hub import locate
from tests.checkpoint.formats import (
    BF16,
    FP8,
    assert_same_bits,
    per_expert,
    quantised,
    read_all,
    small_config,
    transposed,
    with_fp8,
    write_shards,
)
from tests.checkpoints import random_tensors, write_checkpoint

LAYER = "model.language_model.layers.0."
EMBEDDING = "model.language_model.embed_tokens.weight"


def refused(folder, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        open_weights(locate(folder))


@pytest.mark.parametrize("layout", [dict, transposed, per_expert])
@pytest.mark.parametrize("width", [20, 28, 56], ids=["oblong", "square_gate_up", "square_down"])
def test_experts_are_read_in_any_layout(tmp_path, layout, width):
    config = small_config(moe=True, text={"moe_intermediate_size": width})
    tensors = random_tensors(config, BF16)
    assert_same_bits(read_all(write_checkpoint(tmp_path, config, layout(tensors))), tensors)


@pytest.mark.parametrize("layout", [dict, transposed, per_expert])
def test_any_region_of_fp8_is_decoded_with_scales_from_another_shard(tmp_path, tensors, layout):
    # Blocks of 10 overhang the hidden size of 56.
    stored, decoded = quantised(tensors, 10)
    write_shards(tmp_path, with_fp8(small_config(moe=True), 10), layout(stored))
    assert_same_bits(read_all(tmp_path), decoded)
    weights, rng = open_weights(Path(tmp_path)), np.random.default_rng(0)
    for parameter in weights.stored:
        region = tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in parameter.shape)
        np.testing.assert_array_equal(
            weights.read(parameter, region), decoded[parameter.hf_name].reshape(parameter.shape)[region]
        )


def test_fp8_blocks_that_straddle_gate_and_up_are_refused(tmp_path, tensors):
    stored, _ = quantised(per_expert(tensors), 16)
    refused(write_checkpoint(tmp_path, with_fp8(small_config(moe=True), 16), stored), "blocks of 16 rows do not divide")


def test_the_config_may_be_spelt_as_transformers_5_saves_it():
    released, saved = small_config(moe=True), small_config(moe=True)
    text = saved["text_config"]
    text["rope_parameters"] = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
    text["num_local_experts"] = text.pop("num_experts")
    assert Config.from_dict(saved) == Config.from_dict(released)


@pytest.mark.parametrize("value", [None, "n/a", 0, float("nan"), float("inf")])
def test_a_rope_theta_that_is_no_positive_number_is_named(value):
    with pytest.raises(CheckpointError, match=f"rope_theta is {value!r}"):
        Config.from_dict(small_config(text={"rope_theta": value}))


def test_a_stored_copy_of_a_tied_head_is_not_loaded(tmp_path):
    tensors = random_tensors(small_config(tied=True), BF16)
    write_checkpoint(tmp_path, small_config(tied=True), tensors | {"lm_head.weight": tensors[EMBEDDING]})
    assert_same_bits(read_all(tmp_path), tensors)


def test_a_head_that_differs_wins_over_the_flag_that_ties_it(tmp_path):
    tensors = random_tensors(small_config(), BF16)
    assert_same_bits(read_all(write_checkpoint(tmp_path, small_config(tied=True), tensors)), tensors)


@pytest.mark.parametrize(
    ("old", "new"),
    [("^model.", ""), ("^", "_orig_mod."), ("^model.", "model.language_model."), ("^model.language_model.", "model.")],
)
def test_names_with_other_outer_parts_load(tmp_path, tensors, old, new):
    config, stored, decoded = with_fp8(small_config(moe=True), 8), *quantised(tensors, 8)
    write_checkpoint(tmp_path, config, {re.sub(old, new, name): values for name, values in stored.items()})
    assert_same_bits(read_all(tmp_path), decoded)


def test_a_tensor_under_two_names_is_refused(tmp_path, tensors):
    twin = {"language_model.embed_tokens.weight": tensors[EMBEDDING]}
    refused(write_checkpoint(tmp_path, small_config(moe=True), tensors | twin), "holds one tensor twice")


def test_a_stale_index_is_ignored(tmp_path, tensors):
    write_shards(tmp_path, small_config(moe=True), tensors)
    stale = {"weight_map": dict.fromkeys(tensors, "model-00001-of-00013.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(stale))
    assert_same_bits(read_all(tmp_path), tensors)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "lacks lm_head.weight"),
        ({f"{LAYER}mlp.experts.down_proj_scale_inv": None}, f"lacks {LAYER}mlp.experts.down_proj_scale_inv"),
        ({"value_head.weight": np.ones(3, BF16)}, "holds value_head.weight"),
        ({f"{LAYER}mlp.gate.weight_scale_inv": np.ones((2, 7), BF16)}, f"holds {LAYER}mlp.gate.weight_scale_inv"),
        ({EMBEDDING: np.ones((321, 56), BF16)}, "has shape (321, 56), but its config.json calls for (320, 56)"),
        ({f"{LAYER}self_attn.k_proj.weight_scale_inv": np.ones((), np.float32)}, "has shape (), but"),
        ({f"{LAYER}self_attn.k_proj.weight": np.ones((64, 56), np.int8)}, "is I8"),
        ({f"{LAYER}input_layernorm.weight": np.ones(56, FP8)}, f"lacks {LAYER}input_layernorm.weight_scale_inv"),
    ],
)
def test_a_missing_unused_or_misshapen_tensor_is_named(tmp_path, tensors, changes, message):
    stored = {name: x for name, x in (quantised(tensors, 8)[0] | changes).items() if x is not None}
    refused(write_checkpoint(tmp_path, with_fp8(small_config(moe=True), 8), stored), message)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is cut short: it has"),
        (lambda data: data[:100], "is cut short"),
        (lambda data: b"", "is cut short"),
        (lambda data: b"<!doctype html><title>Sign in</title>", "is cut short or is not a safetensors file"),
        (lambda data: data.replace(b'"BF16"', b'"F32" ', 1), "is cut short or is not a safetensors file"),
        (lambda data: b"version https://lfs.example/spec/v1\noid sha256:0\nsize 9\n", "is a Git LFS pointer"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, tensors, damage, message):
    shard = write_shards(tmp_path, small_config(moe=True), tensors) / "model-00002-of-00003.safetensors"
    shard.write_bytes(damage(shard.read_bytes()))
    refused(tmp_path, f"{shard} {message}")


def test_a_missing_shard_is_named(tmp_path, tensors):
    (write_shards(tmp_path, small_config(moe=True), tensors) / "model-00002-of-00003.safetensors").unlink()
    refused(tmp_path, "lacks the shard model-00002-of-00003.safetensors")


def test_a_tensor_in_two_files_is_refused(source, tensors):
    (source / "model.safetensors").rename(source / "a.safetensors")
    save_file({EMBEDDING: tensors[EMBEDDING]}, source / "b.safetensors")
    refused(source, f"{EMBEDDING} is in both")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen2_5_vl"}, "model_type is 'qwen2_5_vl'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method is 'gptq'"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}, "only square FP8 blocks"),
    ],
)
def test_another_family_or_quantisation_is_named(source, changes, message):
    (source / "config.json").write_text(json.dumps(small_config(moe=True) | changes))
    refused(source, message)


def test_gguf_is_named_as_a_file_alone_in_a_folder_or_beside_a_config(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    refused(tmp_path / "model-Q4_K_M.gguf", "GGUF model")
    refused(tmp_path, "GGUF model")
    (tmp_path / "config.json").write_text(json.dumps(small_config()))
    refused(tmp_path, "GGUF model")


def test_a_path_that_is_no_folder_of_weights_is_named(source):
    refused(source / "model.safetensors", "is a file. Name the folder")
    refused(source / "absent", "neither a folder nor a hub id")
    (source / "model.safetensors").unlink()
    refused(source, "holds no .safetensors file")
