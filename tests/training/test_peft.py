"""Adapters pass both ways between this package and PEFT, and train over quantised weights."""

import json

import numpy as np
import pytest

from qwen3vl_jax import load
from tests.cases import picture, user
from tests.checkpoints import SMALL_ENGINE
from tests.reference import reference_inputs, reference_model
from tests.training.rows import command

QUESTION = [user({"type": "image", "image": picture(0, 64, 96)}, "What?")]


def our_logprobs(model, **settings):
    completion = load(model, **SMALL_ENGINE, **settings).generate(QUESTION, max_new_tokens=1, prompt_logprobs=True)
    return np.array(completion.prompt_logprobs)


def their_logprobs(model, base):
    import torch

    inputs = reference_inputs(base, QUESTION)
    with torch.no_grad():
        return (
            model.eval()(**inputs)
            .logits[0, :-1]
            .log_softmax(-1)
            .gather(1, inputs["input_ids"][0, 1:, None])[:, 0]
            .numpy()
        )


@pytest.mark.live
@pytest.mark.parametrize(
    ("variant", "flags"),
    [("dense", []), *((moe, ["--lora-targets", "all-linear,experts"]) for moe in ("moe", "damped_hybrid_moe"))],
)
def test_a_lora_trained_here_gives_the_same_log_probabilities_with_peft(checkpoint, tmp_path, variant, flags):
    from peft import PeftModel

    picture(0, 64, 96).save(tmp_path / "a.png")
    messages = [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "A wall."}]
    (tmp_path / "rows.json").write_text(json.dumps([{"messages": messages, "images": ["a.png"]}], indent=2))
    flags = [*flags, "--model", checkpoint(variant), "--data", tmp_path / "rows.json", "--mesh", "data=1", "--steps", 3]
    flags += ["--lora-rank", 4, "--lora-alpha", 6, "--learning-rate", 0.01, "--dtype", "float32", "--batch-size", 1]
    assert command("finetune", *flags, "--output", tmp_path / "run") == 0
    assert command("export", tmp_path / "run", tmp_path / "adapter", "--adapter") == 0
    base = reference_model(checkpoint(variant))
    before = their_logprobs(base, checkpoint(variant))
    expected = their_logprobs(PeftModel.from_pretrained(base, tmp_path / "adapter"), checkpoint(variant))
    assert np.abs(expected - before).max() > 0.1
    for model in ("run", "adapter"):
        np.testing.assert_allclose(our_logprobs(tmp_path / model), expected, atol=1e-4)


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PATTERNS = {
    "rank_pattern": {"q_proj": 3, "experts.down_proj": 1},
    "alpha_pattern": {"qkv": 1, "experts.gate_up_proj": 3},
}


@pytest.mark.live
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("dense", {"target_modules": "all-linear", "use_rslora": True, "bias": "all", "modules_to_save": ["lm_head"]}),
        ("tied_yarn", {"target_modules": ["embed_tokens", "lm_head", "proj", "pos_embed"]}),
        ("dense", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"], "rows": 331}),
        ("moe", {"target_modules": ["q_proj", "qkv"], "target_parameters": [*EXPERTS, "mlp.gate.weight"], **PATTERNS}),
        (
            "damped_hybrid_moe",
            {"target_modules": "all-linear", "target_parameters": EXPERTS, "modules_to_save": ["q_norm"]},
        ),
    ],
)
def test_a_lora_made_by_peft_gives_the_same_log_probabilities_here(checkpoint, tmp_path, variant, settings):
    import peft
    import torch

    torch.manual_seed(0)
    base, settings = reference_model(checkpoint(variant)), dict(settings)
    if rows := settings.pop("rows", None):
        base.resize_token_embeddings(rows)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=5, **settings))
    for weight in (tensor for tensor in model.parameters() if tensor.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(tmp_path, save_embedding_layers=bool(rows) or "auto")
    expected = their_logprobs(model, checkpoint(variant))
    np.testing.assert_allclose(our_logprobs(checkpoint(variant), adapter=tmp_path), expected, atol=1e-4)
    if variant == "dense":
        assert command("verify", "--model", checkpoint(), "--adapter", tmp_path, "--mesh", "tensor=1") == 0
