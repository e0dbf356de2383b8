"""The trained weights that can see, with a decoder that auto-round has calibrated to four bits.

    python -m tests.calibrated SEEING FOLDER [PICTURE ...]

`SEEING` is the folder that `tests.trained` wrote. The calibration data are that model's own answers about crops of the
pictures. The decoder is calibrated as the Llama that it came from, since auto-round's float16 scales cannot hold the
recast's tiny q and k projections.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from auto_round import AutoRound
from PIL import Image
from safetensors.torch import load_file, save_file

from demo_recipe.files import write_json
from tests.cases import user
from tests.divergence import drawn_pictures
from tests.reference import reference_model
from tests.trained import QUERY_KEY_FACTOR, SMOLVLM, download, under

SCHEME = {"bits": 4, "group_size": 32, "sym": True}
SAMPLES, TOKENS, STEPS = 48, 128, 60
QUESTIONS = ["Describe this image in detail.", "What is happening here, and why?", "List what you see, with colours."]


def random_crop(picture, rng):
    share = rng.uniform(0.5, 1)
    left, top = (rng.uniform(0, 1 - share) * side for side in picture.size)
    return picture.crop((left, top, left + share * picture.width, top + share * picture.height)).resize((512, 512))


@torch.no_grad()
def calibration_embeddings(seeing, pictures):
    """Returns the decoder's inputs, [samples, tokens, hidden], for questions about pictures and sampled answers."""
    model, processor = reference_model(seeing), transformers.AutoProcessor.from_pretrained(seeing)
    rng, batches = np.random.default_rng(0), []
    torch.manual_seed(0)
    first_layer = model.model.language_model.layers[0]
    for question in QUESTIONS:
        crops = [random_crop(pictures[index % len(pictures)], rng) for index in range(SAMPLES // len(QUESTIONS))]
        chats = [[user({"type": "image", "image": crop}, question)] for crop in crops]
        inputs = processor.apply_chat_template(
            chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        steps = []
        with first_layer.register_forward_pre_hook(lambda _, arguments, steps=steps: steps.append(arguments[0])):
            model.generate(**inputs, do_sample=True, min_length=TOKENS + 1, max_length=TOKENS + 1)
        batches.append(torch.cat(steps, 1))
    return torch.cat(batches)


def calibrated_llama(embeddings, tokenizer, folder):
    """Returns the `quantization_config` and the tensors. auto-round takes ids, so each embedding is given an id."""
    _, smolvlm, tensors = download(SMOLVLM)
    rows = embeddings.flatten(0, 1)
    llama = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**smolvlm["text_config"] | {"vocab_size": len(rows)})
    )
    weights = {name: torch.from_numpy(x) for name, x in under("model.text_model.", tensors).items()}
    llama.model.load_state_dict(weights | {"embed_tokens.weight": rows})
    samples = list(torch.arange(len(rows)).reshape(-1, 1, TOKENS))
    sizes = {"nsamples": len(samples), "seqlen": TOKENS, "batch_size": 4, "iters": STEPS}
    llama.save_pretrained(folder / "unquantised")
    tokenizer.save_pretrained(folder / "unquantised")
    rounder = AutoRound(
        str(folder / "unquantised"), dataset=samples, device_map="cpu", enable_torch_compile=False, **sizes, **SCHEME
    )
    rounder.quantize_and_save(str(folder / "quantised"), format="llm_compressor")
    (config,) = (folder / "quantised").rglob("config.json")
    stored = {name: x for file in config.parent.glob("*.safetensors") for name, x in load_file(file).items()}
    return json.loads(config.read_text())["quantization_config"], stored


def write_calibrated_checkpoint(seeing, folder, pictures):
    embeddings, tokenizer = calibration_embeddings(seeing, pictures), transformers.AutoTokenizer.from_pretrained(seeing)
    with tempfile.TemporaryDirectory() as scratch:
        quantization, stored = calibrated_llama(embeddings, tokenizer, Path(scratch))
    tensors = load_file(seeing / "model.safetensors")
    for name, values in under("model.", stored).items():
        module, key = f"model.language_model.{name}".rsplit(".", 1)
        if key == "weight_scale":
            values = values.float() / (QUERY_KEY_FACTOR if module.endswith(("q_proj", "k_proj")) else 1)
        if module.endswith("_proj"):
            tensors.pop(f"{module}.weight", None)
            tensors[f"{module}.{key}"] = values
    for group in quantization["config_groups"].values():
        group["targets"] = ["re:.*language_model.*_proj"]
    shutil.copytree(seeing, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((seeing / "config.json").read_text())
    write_json(folder / "config.json", config | {"quantization_config": quantization})


if __name__ == "__main__":
    given = [Image.open(name).convert("RGB") for name in sys.argv[3:]]
    write_calibrated_checkpoint(Path(sys.argv[1]), Path(sys.argv[2]), given + drawn_pictures())
