"""Adapters in PEFT's layout, written without PEFT. tests/training/test_peft.py uses the library itself."""

import json
import shutil

import jax
import numpy as np
import pytest
from etils import epath
from safetensors.numpy import load_file, save_file

from qwen3vl_jax import CheckpointError, InputError, Processor, hf_names, load, load_params, save_params
from qwen3vl_jax.checkpoint.convert import export
from qwen3vl_jax.checkpoint.hugging_face import EMBEDDING, HEAD
from qwen3vl_jax.checkpoint.opening import open_source
from qwen3vl_jax.kernels.low_rank import LowRank
from qwen3vl_jax.storage.hub import Source
from qwen3vl_jax.training import OptimiserConfig, Trainer
from tests.checkpoint.formats import assert_same_bits, read_all
from tests.checkpoints import SMALL_ENGINE, random_tensor
from tests.tokenizer import TOKEN_IDS

LAYER = "model.language_model.layers.1."
VALUES, OUTPUT = LAYER + "self_attn.v_proj", LAYER + "self_attn.o_proj"


def factors(module, outputs, inputs, rank=2):
    shapes = {
        f"base_model.model.{module}.lora_A.weight": (rank, inputs),
        f"base_model.model.{module}.lora_B.weight": (outputs, rank),
    }
    return {name: random_tensor(name[-20:], shape) / 4 for name, shape in shapes.items()}


def tables(rows, *names):
    return {f"base_model.model.{name}": random_tensor(f"trained {name}", (rows, 56)) for name in names}


def write_adapter(folder, tensors=None, **settings):
    folder.mkdir(exist_ok=True)
    save_file(tensors or factors(VALUES, 64, 56), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6} | settings))
    return folder


def changes(base, model, **more):
    """By released name, how the loaded parameters differ from the base's files."""
    config, params = load_params(model, dtype="float32", **more)
    before, found = load_file(base / "model.safetensors"), {}
    for path, value in jax.tree.leaves_with_path(params):
        name = hf_names(config)[tuple(key.key for key in path)]
        original = before.get(name, before["model.language_model.embed_tokens.weight"])
        if (change := np.reshape(value, original.shape) - original).any():
            found[name] = change
    return found


def assert_only_values_change(found, scale=3.0):
    a, b = factors(VALUES, 64, 56).values()
    assert list(found) == [f"{VALUES}.weight"]
    np.testing.assert_allclose(found[f"{VALUES}.weight"], scale * b @ a, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 3),
        ({"use_rslora": True}, 6 / 2**0.5),
        ({"r": 8, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.v_proj": 1}}, 0.5),
    ],
)
def test_an_adapter_adds_its_scaled_product(checkpoint, tmp_path, settings, scale):
    assert_only_values_change(changes(checkpoint(), checkpoint(), adapter=write_adapter(tmp_path, **settings)), scale)


def test_an_adapter_of_the_text_model_alone_is_found(checkpoint, tmp_path):
    adapter = write_adapter(tmp_path, factors("model.layers.1.self_attn.v_proj", 64, 56))
    assert_only_values_change(changes(checkpoint(), checkpoint(), adapter=adapter))


def test_an_adapter_beside_the_weights_or_naming_its_base_is_applied_once(checkpoint, tmp_path):
    beside = write_adapter(shutil.copytree(checkpoint(), tmp_path / "beside"))
    alone = write_adapter(tmp_path / "alone", base_model_name_or_path=str(checkpoint()))
    export(beside, tmp_path / "merged")
    for model, more in ((beside, {}), (beside, {"adapter": beside}), (alone, {}), (tmp_path / "merged", {})):
        assert_only_values_change(changes(checkpoint(), model, **more))
    assert Processor.from_folder(alone).config == Processor.from_folder(checkpoint()).config
    assert open_source(Source.find(alone)).fingerprint() != open_source(Source.find(checkpoint())).fingerprint()


def test_ms_swifts_trained_vision_tower_is_applied(checkpoint, tmp_path):
    base = load_file(checkpoint() / "model.safetensors")
    tower = {name: values + 1 for name, values in base.items() if name.startswith("model.visual.")}
    adapter = write_adapter(tmp_path)
    save_file({f"base_model.model.{name}": values for name, values in tower.items()}, adapter / "vit.safetensors")
    found = changes(checkpoint(), checkpoint(), adapter=adapter)
    for name in tower:
        np.testing.assert_allclose(found.pop(name), 1, atol=1e-6)
    assert_only_values_change(found)


@pytest.mark.parametrize("name", ["non_lora_state_dict.bin", "value_head.safetensors", "model.safetensors", "vit.pt"])
def test_weights_beside_an_adapter_that_would_be_dropped_are_refused(checkpoint, tmp_path, name):
    for state in ("training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "._vit.safetensors"):
        (write_adapter(tmp_path) / state).touch()
    assert Source.find(checkpoint(), adapter=tmp_path).adapters == (epath.Path(tmp_path),)
    (tmp_path / name).touch()
    with pytest.raises(CheckpointError, match=f"holds {name} beside its adapter"):
        Source.find(checkpoint(), adapter=tmp_path)


@pytest.mark.parametrize(
    ("variant", "rows", "names"),
    [("dense", 331, [EMBEDDING, HEAD]), ("dense", 311, [HEAD]), ("tied_yarn", 311, [EMBEDDING])],
)
def test_an_adapter_resizes_the_vocabulary(checkpoint, tmp_path, variant, rows, names):
    base, trained = read_all(checkpoint(variant)), tables(rows, *names)
    twins = {name.replace(".weight", ".original_module.weight"): 0 * values for name, values in trained.items()}
    adapter = write_adapter(tmp_path / "adapter", trained | twins, base_model_name_or_path=str(checkpoint(variant)))
    export(adapter, tmp_path / "merged")
    expected = base | {EMBEDDING: base[EMBEDDING][:rows], HEAD: base.get(HEAD, base[EMBEDDING])[:rows]}
    assert_same_bits(read_all(tmp_path / "merged"), expected | dict(zip(names, trained.values(), strict=True)))


@pytest.mark.slow
def test_an_enlarged_vocabulary_is_generated_from_and_a_token_beyond_it_is_refused(checkpoint, tmp_path):
    adapter, first = write_adapter(tmp_path, tables(331, EMBEDDING, HEAD)), len(TOKEN_IDS)
    added = {f"<{token}>": token for token in range(first, 332)}
    (adapter / "added_tokens.json").write_text(json.dumps(added))
    model = load(checkpoint(), adapter=adapter, **SMALL_ENGINE | {"mesh": "tensor=2"})
    completion = model.generate("<329>", max_new_tokens=2, temperature=0, logit_bias={330: 100})
    assert 329 in completion.prompt_token_ids
    assert completion.text == "<330><330>"
    assert model.processor.from_token_ids([330]).token_ids.tolist() == [330]
    with pytest.raises(InputError, match="has the token 331, but the model's embedding ends at 330"):
        model.generate("<331>")


def test_an_adapted_head_leaves_its_tied_embedding_alone(checkpoint, tmp_path):
    base = checkpoint("tied_yarn")
    assert list(changes(base, base, adapter=write_adapter(tmp_path, factors("lm_head", 320, 56)))) == ["lm_head.weight"]


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (factors(LAYER + "self_attn.x_proj", 64, 56), {}, "x_proj.*fits no weight"),
        (factors(VALUES, 64, 50), {}, "v_proj.*fits no weight"),
        (dict([factors(VALUES, 64, 56).popitem()]), {}, "only one of lora_A and lora_B"),
        (None, {"r": 4}, "has rank 2"),
        (None, {"r": float("inf")}, "bad rank or alpha"),
        (None, {"lora_alpha": float("nan")}, "bad rank or alpha"),
        (None, {"use_dora": True}, "use_dora"),
        (None, {"peft_type": "IA3"}, "only LoRA"),
        (None, {"init_lora_weights": "pissa_niter_4"}, "changes the base model"),
        (None, {"init_lora_weights": "astra"}, "changes the base model"),
        (None, {"use_rslora": "false"}, "must be true or false"),
        (tables(331, EMBEDDING), {}, "enlarges the vocabulary from 320 to 331 .* lm_head.weight"),
        (tables(331, EMBEDDING) | tables(330, HEAD), {}, "lm_head.*fits no weight"),
    ],
)
def test_an_adapter_that_cannot_be_followed_is_refused(checkpoint, tmp_path, tensors, settings, message):
    with pytest.raises(CheckpointError, match=message):
        load_params(checkpoint(), adapter=write_adapter(tmp_path, tensors, **settings))


@pytest.mark.parametrize(
    "settings",
    [{}, {"mesh": "tensor=4,expert=2", "scan_layers": True}],
    ids=["loop", "sharded scan"],
)
@pytest.mark.slow
def test_quantised_weights_take_an_adapter_without_being_rounded_again(checkpoint, tmp_path, settings):
    experts = LAYER + "mlp.experts"
    tensors = factors(VALUES, 64, 56) | factors(OUTPUT, 56, 256)
    tensors |= factors(f"{experts}.base_layer", 40, 56, 2 * 16) | factors(experts, 56, 20, 2 * 16)
    adapter = write_adapter(tmp_path / "adapter", tensors)
    model = load(checkpoint("moe"), adapter=adapter, quantize="fp8", **SMALL_ENGINE | settings)
    adapted = model.score("Hello", ["A wall."])[0]

    def bases(params):
        leaves = jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, LowRank))
        return jax.device_get(jax.tree.leaves([leaf.weight for leaf in leaves if isinstance(leaf, LowRank)]))

    held = bases(model.engine.runner.params)
    model.engine.update_weights(checkpoint("moe"))
    assert held
    jax.tree.map(np.testing.assert_array_equal, bases(model.engine.runner.params), held)
    assert np.abs(np.subtract(model.score("Hello", ["A wall."])[0], adapted)).max() > 0.01

    # The trainer rounds as the engine does, and gives the rounded weights back unquantised.
    mesh = model.engine.steps.mesh.shape
    rounded = Trainer.from_pretrained(checkpoint("moe"), OptimiserConfig(1, 0), lora_rank=1, quantize="fp8", mesh=mesh)
    save_params(tmp_path / "rounded", model.processor.config, rounded.params(), like=checkpoint("moe"))
    merged = load(tmp_path / "rounded", adapter=adapter, **SMALL_ENGINE)
    np.testing.assert_allclose(adapted, merged.score("Hello", ["A wall."])[0], atol=1e-4)
