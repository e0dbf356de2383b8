"""Checkpoints of compressed-tensors and AutoAWQ are read, copied and refused like the others."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from etils import epath

from qwen3vl_jax import load_params
from qwen3vl_jax.checkpoint.convert import convert, export
from qwen3vl_jax.checkpoint.opening import open_weights
from qwen3vl_jax.checkpoint.safetensors import read_folder
from qwen3vl_jax.checkpoint.stored import whole
from qwen3vl_jax.config.quantisation_scheme import read_scheme
from qwen3vl_jax.errors import CheckpointError
from qwen3vl_jax.weights.quantisation import Quantisation
from tests.checkpoint.compressed import (
    FORMS,
    USUALLY_UNQUANTISED,
    Form,
    compressed,
    compressible_config,
    mixed_checkpoint,
    write_compressed,
)
from tests.checkpoint.formats import BF16, assert_same_bits, per_expert, read_all, write_shards
from tests.checkpoints import write_checkpoint

LAYER = "model.language_model.layers.0."
MOE = compressible_config(moe=True)


def in_files(folder):
    return {name: x[whole(x.shape)] for name, x in read_folder(epath.Path(folder)).items()}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_value_is_decoded_exactly_and_any_region_agrees_with_the_whole(tmp_path, form):
    config, stored, decoded = compressed(MOE, form)
    assert_same_bits(per_expert(read_all(write_shards(tmp_path, config, stored))), decoded)
    weights, rng = open_weights(epath.Path(tmp_path)), np.random.default_rng(0)
    for parameter in weights.stored:
        region = tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in parameter.shape)
        np.testing.assert_array_equal(
            weights.read(parameter, region), weights.read(parameter, whole(parameter.shape))[region]
        )
    declared = Quantisation.declared(weights.config, read_scheme(tmp_path / "config.json"))
    # config.json does not say how the head is stored.
    assert Quantisation.stored(weights) == replace(
        declared, has_bfloat16_head=form is not FORMS["with_the_tower_and_head"]
    )


@pytest.mark.parametrize("form", ["with_the_tower_and_head", "awq", "fp8_blocks"])
def test_convert_and_export_keep_every_tensor_and_a_dtype_decodes_them(tmp_path, form):
    config, stored, decoded = compressed(MOE, FORMS[form])
    convert(write_shards(tmp_path / "source", config, stored), tmp_path / "converted")
    assert_same_bits(per_expert(read_all(tmp_path / "converted")), decoded)
    export(tmp_path / "converted", tmp_path / "exported", shard_bytes=40_000)
    assert_same_bits(in_files(tmp_path / "exported"), stored)
    assert json.loads((tmp_path / "exported/config.json").read_text()) == config
    export(tmp_path / "converted", tmp_path / "unquantised", dtype="bfloat16")
    assert_same_bits(
        per_expert(in_files(tmp_path / "unquantised")), {name: x.astype(BF16) for name, x in decoded.items()}
    )
    assert read_scheme(tmp_path / "unquantised/config.json") is None


def test_load_params_decodes_onto_a_mesh(tmp_path):
    config, stored, decoded = compressed(compressible_config(), FORMS["awq"])
    _, params = load_params(write_checkpoint(tmp_path, config, stored), dtype="float32", mesh="tensor=4,data=2")
    actual = params["language_model"]["layers_0"]["mlp"]["down_proj"]["weight"]
    np.testing.assert_array_equal(actual, decoded[f"{LAYER}mlp.down_proj.weight"])


def test_groups_of_layers_may_differ_in_size_and_symmetry(tmp_path):
    config, stored, decoded = mixed_checkpoint(MOE)
    assert_same_bits(per_expert(read_all(write_checkpoint(tmp_path, config, stored))), decoded)


def test_a_stored_zero_point_counts_even_if_the_config_says_symmetric(tmp_path):
    _, stored, decoded = compressed(MOE, Form(symmetric=False))
    assert_same_bits(per_expert(read_all(write_checkpoint(tmp_path, compressed(MOE, Form())[0], stored))), decoded)


def test_a_quantised_head_wins_over_the_flag_that_ties_it(tmp_path):
    config, stored, decoded = compressed(MOE, FORMS["with_the_tower_and_head"])
    write_checkpoint(tmp_path, config | {"tie_word_embeddings": True}, stored)
    assert_same_bits(per_expert(read_all(tmp_path)), decoded)


@pytest.mark.parametrize("encoding", ["pack-quantized", "awq"])
def test_the_config_tells_which_layers_stay_unquantised_with_those_fused_to_them(tmp_path, encoding):
    form = Form(encoding, symmetric=False, unquantised=(*USUALLY_UNQUANTISED, r"layers\.1\.self_attn\.k_proj"))
    weights = open_weights(epath.Path(write_compressed(tmp_path, compressible_config(layers=2), form)))
    declared = Quantisation.declared(weights.config, read_scheme(tmp_path / "config.json"))
    assert declared == Quantisation.stored(weights)
    assert declared.unquantised == {("language_model", "layers_1", "self_attn", f"{x}_proj", "weight") for x in "qkv"}


@pytest.mark.parametrize(
    ("form", "name", "value", "message"),
    [
        ("asymmetric", "self_attn.q_proj.weight_zero_point", None, "lacks {}"),
        ("symmetric", "mlp.experts.3.up_proj.weight_scale", None, "lacks {}"),
        ("awq", "self_attn.q_proj.qzeros", None, "lacks {}"),
        ("fp8", "self_attn.q_proj.weight_scale", None, "lacks {}"),
        ("symmetric", "self_attn.q_proj.weight_g_idx", np.zeros(96, np.int32), "holds {}"),
        ("symmetric", "mlp.experts.1.up_proj.weight_zero_point", np.zeros((2, 6), np.int32), "holds {}"),
        ("symmetric", "self_attn.q_proj.weight_scale", np.ones((256, 3), BF16), "calls for (256, 6)"),
        ("symmetric", "self_attn.q_proj.weight_packed", np.ones((256, 12), np.float32), "but must be int32"),
        ("symmetric", "input_layernorm.weight", np.ones(96, np.int32), "must hold floating-point values"),
    ],
)
def test_a_missing_unused_or_misshapen_tensor_is_named(tmp_path, form, name, value, message):
    config, stored, _ = compressed(MOE, FORMS[form])
    write_checkpoint(tmp_path, config, {key: x for key, x in (stored | {LAYER + name: value}).items() if x is not None})
    with pytest.raises(CheckpointError, match=re.escape(message.format(LAYER + name))):
        open_weights(epath.Path(tmp_path))


def changed(form, top=(), group=(), **weights):
    raw = FORMS[form].quantization_config([]) | dict(top)
    for config_group in raw.get("config_groups", {}).values():
        config_group |= dict(group, weights=config_group["weights"] | weights)
    return raw


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        *[({"quant_method": name}, f"quant_method is '{name}'") for name in ("gptq", "bitsandbytes", "auto-round")],
        (changed("awq", {"version": "GEMV"}), "AWQ's 'GEMV' layout"),
        (changed("awq", {"bits": 8}), "AWQ with 8 bits"),
        (changed("awq", {"group_size": 0}), "group_size is 0"),
        (changed("symmetric", num_bits=8), "'pack-quantized', with int8 weights by group"),
        (changed("symmetric", {"format": "nvfp4-pack-quantized"}, type="float"), "'nvfp4-pack-quantized'"),
        (changed("symmetric", actorder="group"), "actorder is 'group'"),
        (changed("symmetric", {"transform_config": {"config_groups": {"u": {}}}}), "transform_config"),
        (changed("symmetric", {"sparsity_config": {"format": "sparse-24-bitmask"}}), "'sparse-24-bitmask' sparsity"),
        (changed("symmetric", {"kv_cache_scheme": {"num_bits": 8}}), "kv_cache_scheme"),
        (changed("fp8_blocks", block_structure=[128]), "block_structure is [128]"),
        (changed("fp8", strategy="tensor"), "float8 weights by tensor"),
        (changed("fp8", group={"input_activations": {"dynamic": False}}), "fixed scales for input_activations"),
    ],
)
def test_another_scheme_is_refused_by_name_with_what_to_use(tmp_path, quantization, message):
    (tmp_path / "config.json").write_text(json.dumps(MOE | {"quantization_config": quantization}))
    with pytest.raises(CheckpointError, match=f"{re.escape(message)}.* Use the model's bfloat16 or FP8 release"):
        open_weights(epath.Path(tmp_path))


@pytest.mark.parametrize(
    ("quantization", "message"),
    [({"quant_method": "compressed-tensors"}, "no 'config_groups'"), (changed("fp8", {"ignore": ["re:("]}), "damaged")],
)
def test_a_damaged_quantization_config_is_named(tmp_path, quantization, message):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    with pytest.raises(CheckpointError, match=message):
        read_scheme(tmp_path / "config.json")
