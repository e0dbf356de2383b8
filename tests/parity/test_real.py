"""The released 2B shape on real media, and really trained weights, beside live transformers."""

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
from qwen3vl_jax.model import Inputs
from tests.cases import user
from tests.checkpoints import random_tensors, tiny_config, write_checkpoint
from tests.reference import reference_answer, reference_inputs, reference_logprobs, reference_model
from tests.trained import download, llama_as_qwen3, under

SCRIPT = Path(__file__).parents[2] / "scripts/generate.py"


def command(folder, *arguments):
    flags = ["--mesh", "tensor=1", "--temperature", "0", "--dtype", "float32", "--max-num-seqs", "1", "--json"]
    return json.loads(subprocess.check_output([sys.executable, SCRIPT, "--model", folder, *flags, *arguments]))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, skip_if_refused):
    """SmolLM2 as a Qwen3-VL that cannot see."""
    with skip_if_refused():
        source, llama, tensors = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    text, decoder = llama_as_qwen3(llama, under("model.", tensors))
    config = tiny_config(tied=True, text=text)
    config |= {f"{name}_token_id": 5 + i for i, name in enumerate(["vision_start", "vision_end", "image", "video"])}
    tensors = random_tensors(config) | decoder
    folder = write_checkpoint(tmp_path_factory.mktemp("trained"), config, tensors)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copy(source / name, folder)
    return folder


@pytest.mark.live
@pytest.mark.optimised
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

    unquantised = logprobs("bfloat16", "none")
    for dtype, quantize in (("float32", "none"), ("bfloat16", "int8"), ("bfloat16", "fp8")):
        other = logprobs(dtype, quantize)
        divergence, agreement = (
            (np.exp(unquantised) * (unquantised - other)).sum(1).mean(),
            (unquantised.argmax(1) == other.argmax(1)).mean(),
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
    np.testing.assert_allclose(ours["logprobs"], exact[-steps:], rtol=0, atol=1e-3)

    theirs, _ = reference_logprobs(released_shape, "bfloat16", inputs, ours["token_ids"], count)
    model = load(
        released_shape, dtype="bfloat16", mesh="tensor=1", max_model_len=2048, max_num_seqs=128, kv_cache_tokens=2048
    )
    prompt = model.processor.from_token_ids(ours["prompt_token_ids"] + ours["token_ids"], **{f"{kind}s": [path]})
    rounded = model.generate(prompt, max_new_tokens=1, prompt_logprobs=True).prompt_logprobs[-count:]
    our_distance, their_distance = (np.sqrt(np.mean((approximate - exact) ** 2)) for approximate in (rounded, theirs))
    print(f"{name}: bfloat16 lies {our_distance:.3g} from float32, and transformers' {their_distance:.3g}")
    assert our_distance <= 1.5 * their_distance
