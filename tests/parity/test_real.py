"""The released 2B shape on real media, and really trained weights, beside live transformers."""

import gc
import json
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import jax
import ml_dtypes
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from qwen3vl_jax import load
from qwen3vl_jax.checkpoint.safetensors import read_header, whole
from qwen3vl_jax.model import Inputs
from tests.cases import user
from tests.checkpoints import random_tensors, tiny_config, write_checkpoint
from tests.reference import reference_answer, reference_inputs, reference_model

SCRIPT = Path(__file__).parents[2] / "scripts/generate.py"


def command(folder, *arguments):
    flags = ["--mesh", "tensor=1", "--temperature", "0", "--dtype", "float32", "--max-num-seqs", "1", "--json"]
    return json.loads(subprocess.check_output([sys.executable, SCRIPT, "--model", folder, *flags, *arguments]))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """SmolLM2 as a Qwen3-VL that cannot see.

    Qwen3's decoder is Llama's plus norms on q and k. Those are shrunk until eps dominates the norms, whose weights then
    scale them back.
    """
    from etils import epath
    from huggingface_hub import snapshot_download

    source = Path(
        snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    )
    llama, shrink = json.loads((source / "config.json").read_text()), 2.0**-20
    same = "num_hidden_layers hidden_size intermediate_size vocab_size num_attention_heads num_key_value_heads"
    text = {name: llama[name] for name in [*same.split(), "rms_norm_eps", "rope_theta"]} | {"head_dim": 64}
    config = tiny_config(tied=True, rope={"mrope_section": [12, 10, 10]}, text=text)
    config |= {f"{name}_token_id": 5 + i for i, name in enumerate(["vision_start", "vision_end", "image", "video"])}
    tensors = random_tensors(config)
    for name, stored in read_header(epath.Path(source / "model.safetensors")).items():
        values, name = stored[whole(stored.shape)].astype(np.float32), name.replace("model.", "model.language_model.")
        tensors[name] = values
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values *= shrink
            tensors[name.replace("_proj", "_norm")] = np.full(64, text["rms_norm_eps"] ** 0.5 / shrink, np.float32)
    folder = write_checkpoint(tmp_path_factory.mktemp("trained"), config, tensors)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(source / name, folder)
    return folder


@pytest.mark.live
def test_trained_weights_say_paris_token_for_token_as_transformers_does(trained):
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # What its own template adds.
    chat = [{"role": "system", "content": system}, user("What is the capital of France?")]
    (trained / "chat.txt").write_text(json.dumps(chat))
    ours = command(trained, "--messages", trained / "chat.txt", "--max-model-len", "128", "--max-new-tokens", "12")
    theirs = reference_answer(reference_model(trained), reference_inputs(trained, chat), len(ours["token_ids"]))
    assert (ours["text"], ours["finish_reason"]) == ("The capital of France is Paris.", "stop")
    assert (ours["prompt_token_ids"], ours["token_ids"]) == (theirs["prompt_token_ids"], theirs["token_ids"])
    np.testing.assert_allclose(ours["logprobs"], theirs["logprobs"], rtol=0, atol=1e-3)


@pytest.mark.real
def test_eight_bit_weights_stay_near_bfloat16_on_real_text(trained):
    """The text is four chapters of Python's language reference, 512 tokens of each."""

    def logprobs(dtype, quantize):
        model = load(trained, dtype=dtype, quantize=quantize, mesh="tensor=1", max_model_len=128, max_num_seqs=1)
        texts = [" ".join(topics[name].split()) for name in ("objects", "exceptions", "naming", "calls")]
        prompts = [model.processor.from_token_ids(model.processor.tokenizer.encode(text)[:512]) for text in texts]
        modules, params = model.engine.steps.model, model.engine.runner.params
        return jax.nn.log_softmax(
            jax.jit(modules.apply)({"params": params}, Inputs.pack(modules.config.vision, prompts))
        )

    wide = logprobs("bfloat16", "none")
    for dtype, quantize in (("float32", "none"), ("bfloat16", "int8"), ("bfloat16", "fp8")):
        other = logprobs(dtype, quantize)
        divergence, agreement = (
            (np.exp(wide) * (wide - other)).sum(1).mean(),
            (wide.argmax(1) == other.argmax(1)).mean(),
        )
        print(f"{dtype}, --quantize {quantize}: KL {divergence:.4f}, top-1 agreement {agreement:.1%}")
        assert divergence < 0.05
        assert agreement > 0.85


@pytest.fixture(scope="module")
def released_shape(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("2B")
    for source in ("Qwen3-VL-2B-Instruct", "tokenizer"):
        for path in (shared / "released" / source).iterdir():
            shutil.copyfile(path, folder / path.name)
    tensors = random_tensors(json.loads((folder / "config.json").read_text()), ml_dtypes.bfloat16)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    del tensors
    yield folder
    shutil.rmtree(folder)


def reference_logprobs(folder, dtype, inputs, reply, count):
    """One pass over the prompt and our reply: the last `count` tokens' log-probabilities, and the likeliest tokens."""
    import torch

    added = torch.tensor([reply])
    tails = {"input_ids": added, "attention_mask": torch.ones_like(added), "mm_token_type_ids": torch.zeros_like(added)}
    inputs = {**inputs, **{name: torch.cat([inputs[name], tail], 1) for name, tail in tails.items()}}
    with torch.no_grad():
        rows = reference_model(folder, dtype)(**inputs, logits_to_keep=count + 1).logits[0, :-1].float().log_softmax(-1)
    gc.collect()
    return rows.gather(1, inputs["input_ids"][0, -count:, None])[:, 0].numpy(), rows.argmax(-1).tolist()


@pytest.mark.real
@pytest.mark.parametrize(("kind", "name"), [("image", "rocket.jpg"), ("video", "bikes.mp4")])
def test_the_2b_shape_matches_transformers_and_bfloat16_is_about_as_near(shared, released_shape, kind, name):
    path, steps, count = str(shared / "media" / name), 17, 200
    ours = command(
        released_shape,
        f"--{kind}",
        path,
        "--prompt",
        "What is this?",
        "--max-new-tokens",
        str(steps),
        "--max-model-len",
        "2048",
    )
    inputs = reference_inputs(
        released_shape, [user({"type": kind, kind: Image.open(path) if kind == "image" else path}, "What is this?")]
    )
    assert ours["prompt_token_ids"] == inputs["input_ids"][0].tolist()
    exact, likeliest = reference_logprobs(released_shape, "float32", inputs, ours["token_ids"], count)
    print(f"{name}: float32 differs by {np.abs(ours['logprobs'] - exact[-steps:]).max():.2g}")
    assert ours["token_ids"] == likeliest[-steps:]
    np.testing.assert_allclose(ours["logprobs"], exact[-steps:], rtol=0, atol=3e-3)

    theirs, _ = reference_logprobs(released_shape, "bfloat16", inputs, ours["token_ids"], count)
    model = load(
        released_shape, dtype="bfloat16", mesh="tensor=1", max_model_len=2048, max_num_seqs=128, kv_cache_tokens=2048
    )
    prompt = model.processor.from_token_ids(ours["prompt_token_ids"] + ours["token_ids"], **{f"{kind}s": [path]})
    rounded = model.generate(prompt, max_new_tokens=1, prompt_logprobs=True).prompt_logprobs[-count:]
    our_distance, their_distance = (np.sqrt(np.mean((each - exact) ** 2)) for each in (rounded, theirs))
    print(f"{name}: bfloat16 lies {our_distance:.3g} from float32, and transformers' {their_distance:.3g}")
    assert our_distance <= 1.5 * their_distance
