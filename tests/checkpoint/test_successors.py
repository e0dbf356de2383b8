"""The files of Qwen3.5 and its successors: the multi-token head, the experts' layouts and the float32 tensors."""

import json

import pytest
from etils import epath
from safetensors.numpy import save_file

from qwen3vl_jax import load_params, save_params
from qwen3vl_jax.checkpoint.convert import convert, export
from qwen3vl_jax.checkpoint.identity import identify_weights
from qwen3vl_jax.checkpoint.opening import open_source
from qwen3vl_jax.checkpoint.safetensors import INDEX, read_folder
from qwen3vl_jax.checkpoint.stored import whole
from qwen3vl_jax.errors import CheckpointError
from qwen3vl_jax.storage.hub import Source
from tests.checkpoint.compressed import Form, compressed
from tests.checkpoint.formats import (
    BF16,
    assert_same_bits,
    per_expert,
    quantised,
    random_mtp_tensors,
    read_all,
    small_config,
    small_hybrid_config,
    transposed,
    with_fp8,
    write_shards,
)
from tests.checkpoint.test_adapters import factors, write_adapter
from tests.checkpoints import random_tensor, random_tensors, write_checkpoint

CONFIG = small_hybrid_config(moe=True, tied=True)
DELTA = "model.language_model.layers.0.linear_attn"
FLOAT32 = (f"{DELTA}.A_log", f"{DELTA}.norm.weight")


def released(config=CONFIG):
    """The tensors as Qwen3.6 stores them, but with the two that Qwen3.5 has in float32."""
    tensors = random_tensors(config, BF16) | random_mtp_tensors(config, BF16)
    return tensors | {name: random_tensor(name, tensors[name].shape) for name in FLOAT32}


def head_of(tensors):
    return {name: x for name, x in tensors.items() if name.startswith("mtp.")}


def without_head(tensors):
    return {name: x for name, x in tensors.items() if not name.startswith("mtp.")}


def in_files(folder):
    return {name: tensor[whole(tensor.shape)] for name, tensor in read_folder(epath.Path(folder)).items()}


def through_both_copies(source, tmp_path, **options):
    convert(source, tmp_path / "converted", **options)
    export(tmp_path / "converted", tmp_path / "exported", **options)
    return in_files(tmp_path / "exported")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"), CONFIG, released())


def test_the_head_has_the_names_of_qwens_files():
    layer = ["input_layernorm", "post_attention_layernorm", *(f"mlp.{kind}_proj" for kind in ("gate", "up", "down"))]
    layer += [f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")]
    modules = ["fc", "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden", *(f"layers.0.{name}" for name in layer)]
    tensors = random_mtp_tensors(small_hybrid_config())
    assert tensors.keys() == {f"mtp.{module}.weight" for module in modules}
    assert tensors["mtp.fc.weight"].shape == (56, 112)


def test_a_head_with_separate_experts_is_read_like_a_fused_one(tmp_path):
    tensors = released()
    write_shards(tmp_path, CONFIG, without_head(tensors) | per_expert(transposed(head_of(tensors))))
    assert_same_bits(read_all(tmp_path), transposed(tensors))


def test_a_head_may_be_absent_and_changes_neither_the_tree_nor_any_digest(base, tmp_path):
    sources = [Source.find(base), Source.find(write_checkpoint(tmp_path, CONFIG, without_head(released())))]
    with_head, without = opened = list(map(open_source, sources))
    assert (len(with_head.mtp), len(without.mtp)) == (19, 0)
    assert with_head.stored.keys() == without.stored.keys()
    assert with_head.fingerprint() == without.fingerprint()
    assert len({identify_weights(*pair)["values"] for pair in zip(opened, sources, strict=True)}) == 1


def test_part_of_a_head_or_one_in_qwen3_vl_is_named(tmp_path):
    tensors = released()
    fc = {"mtp.fc.weight": tensors.pop("mtp.fc.weight")}
    with pytest.raises(CheckpointError, match=r"lacks mtp\.fc\.weight"):
        read_all(write_checkpoint(tmp_path / "part", CONFIG, tensors))
    with pytest.raises(CheckpointError, match=r"holds mtp\.fc\.weight"):
        read_all(write_checkpoint(tmp_path / "vl", small_config(), random_tensors(small_config()) | fc))


def test_a_head_that_a_quantiser_added_as_a_second_file_is_read(tmp_path):
    tensors = released()
    save_file(head_of(tensors), write_checkpoint(tmp_path, CONFIG, without_head(tensors)) / "model_mtp.safetensors")
    files = {name: "model_mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in tensors}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": files}))
    assert_same_bits(read_all(tmp_path), transposed(tensors))


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_copies_keep_the_head_the_experts_axes_the_norms_and_float32(base, tmp_path, dtype):
    assert_same_bits(through_both_copies(base, tmp_path, dtype=dtype), released())


def test_copies_of_fp8_keep_the_experts_one_by_one(tmp_path):
    stored, decoded = quantised(transposed(released()), 4, exempt=["shared_expert"])
    source = write_shards(tmp_path / "source", with_fp8(CONFIG, 4), per_expert(stored))
    assert_same_bits(through_both_copies(source, tmp_path), per_expert(stored))
    assert_same_bits(read_all(tmp_path / "exported"), decoded)


@pytest.mark.parametrize("form", [Form("awq", 4, unquantised=("visual", "gate$", "mtp")), Form(group_size=4)])
def test_copies_of_four_bits_keep_a_head_that_is_quantised_or_not(tmp_path, form):
    config, stored, decoded = compressed(CONFIG, form, tensors=transposed(released()))
    assert_same_bits(through_both_copies(write_shards(tmp_path / "source", config, stored), tmp_path), stored)
    assert_same_bits(per_expert(read_all(tmp_path / "exported")), decoded)


def test_a_merged_adapter_keeps_the_head_and_float32_even_if_it_unties_the_embedding(base, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", factors("lm_head", 320, 56), base_model_name_or_path=str(base))
    export(adapter, tmp_path / "merged")
    merged = in_files(tmp_path / "merged")
    assert merged.pop("lm_head.weight").dtype == BF16
    assert_same_bits(merged, released())


def test_loading_and_saving_in_bfloat16_keeps_float32_and_the_bases_head(base, tmp_path):
    config, params = load_params(base, dtype="bfloat16")
    assert params.keys() == {"language_model", "visual"}
    save_params(tmp_path / "saved", config, params, like=base, dtype="bfloat16")
    assert_same_bits(in_files(tmp_path / "saved"), released())


def test_saving_goes_on_without_a_head_that_does_not_fit_or_cannot_be_read(base, tmp_path, caplog):
    config, params = load_params(base)
    wider = small_hybrid_config(moe=True, tied=True, moe_intermediate_size=28)
    like = write_checkpoint(tmp_path / "wider", wider, released(wider))
    save_params(tmp_path / "one", config, params, like=like)
    (write_checkpoint(like, CONFIG) / "model.safetensors").unlink()
    save_params(tmp_path / "other", config, params, like=like)
    assert ["without a multi-token head" in record.message for record in caplog.records] == [True]
    for name in ("one", "other"):
        assert_same_bits(in_files(tmp_path / name), without_head(released()))
