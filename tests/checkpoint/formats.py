"""The tiny checkpoints in the other released and saved formats. Run as a module, it records transformers' answers."""

import json
import re
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from etils import epath
from safetensors.numpy import save_file

from qwen3vl_jax.checkpoint.names import mtp_parameters
from qwen3vl_jax.checkpoint.opening import open_weights
from qwen3vl_jax.checkpoint.stored import whole
from qwen3vl_jax.config import Config
from tests.checkpoints import random_tensor, random_tensors, tiny_config, tiny_hybrid_config, write_checkpoint
from tests.command_line import main

BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
RECORDING = Path(__file__).with_name("recorded.json")
CHAT = "image_video_image"


def quantised(tensors, block, exempt=()):
    """The decoder's projections in block FP8, and all tensors as they must be decoded."""
    stored, decoded = dict(tensors), dict(tensors)
    for name, values in tensors.items():
        if ".layers." in name and "_proj" in name and not re.search("|".join(["in_proj_[ab]", *exempt]), name):
            grid = [-(-size // block) for size in values.shape[-2:]]
            scales = np.empty((*values.shape[:-2], *grid), np.float32)
            fp8, exact = np.empty(values.shape, FP8), np.empty(values.shape, np.float32)
            for row, column in np.ndindex(*grid):
                box = np.s_[..., row * block : (row + 1) * block, column * block : (column + 1) * block]
                part = values[box].astype(np.float32)
                # Uneven scales, so that one taken from the wrong block is loud.
                scale = np.abs(part).max((-2, -1), keepdims=True) / np.float32(448 / (1 + row % 3 + 3 * (column % 2)))
                scales[..., row, column], fp8[box] = scale[..., 0, 0], (part / scale).astype(FP8)
                exact[box] = fp8[box].astype(np.float32) * scale
            stored[name], stored[f"{name}_scale_inv"], decoded[name] = fp8, scales, exact
    return stored, decoded


def with_fp8(config, block):
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    return config | {"quantization_config": fp8}


def transposed(tensors):
    """As transformers 5 holds the experts."""
    return {name: np.ascontiguousarray(x.mT) if ".experts." in name else x for name, x in tensors.items()}


def per_expert(tensors):
    result = {name: x for name, x in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - result.keys():
        prefix, joined = name.rsplit(".", 1)
        kinds, suffix = joined.split("_proj")
        for expert, matrix in enumerate(tensors[name]):
            for kind, part in zip(kinds.split("_"), np.split(matrix.T, len(kinds.split("_"))), strict=True):
                result[f"{prefix}.{expert}.{kind}_proj.weight{suffix}"] = np.ascontiguousarray(part)
    return result


def write_shards(folder, config, tensors, count=3):
    """Deals the tensors out in turn, so that every scale lies in another shard than its weight."""
    write_checkpoint(folder, config, tensors)
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def write_fp8(folder, variant):
    """transformers needs blocks that divide every shape. On tensor=2, the dense model's shards cut through them."""
    config, block = tiny_config(moe=variant == "moe"), 4 if variant == "moe" else 8
    return write_shards(folder, with_fp8(config, block), quantised(random_tensors(config, BF16), block)[0])


def small_config(**changes):
    """Few tensors, for tests that run no model."""
    text = {"num_hidden_layers": 1, **changes.pop("text", {})}
    return tiny_config(text=text, vision={"depth": 1, "deepstack_visual_indexes": [0]}, **changes)


def small_hybrid_config(moe=False, tied=False, **text):
    """One layer of each type. Blocks of 4 divide every width."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "mtp_num_hidden_layers": 1}
    experts = {"num_experts": 4} if moe else {}
    return tiny_hybrid_config(moe, tied, text=layers | experts | text, vision={"depth": 1})


def random_mtp_tensors(config, dtype=np.float32):
    """The multi-token head, with zero-centred norms, and its experts fused as in Qwen3.6."""
    tensors = {
        part.hf_name: (random_tensor(part.hf_name, part.shape) - np.float32("norm" in part.hf_name)).astype(dtype)
        for part in mtp_parameters(Config.from_dict(config))
    }
    return transposed(tensors)


def read_all(folder):
    weights = open_weights(epath.Path(folder))
    return {
        parameter.hf_name: weights.read(parameter, whole(parameter.shape)).reshape(parameter.hf_shape)
        for parameter in weights.all_stored
    }


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (values.dtype, values.shape), name
        assert actual[name].tobytes() == values.tobytes(), name


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run(*arguments):
    """The command's exit status."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code


def live_answer(folder):
    """transformers decodes FP8 only with accelerate installed, so the weights are decoded in torch first."""
    from qwen3vl_jax.tools.verification.reference import load_model
    from tests.cases import CHATS
    from tests.reference import reference_answer, reference_inputs

    return reference_answer(load_model(folder, "float32"), reference_inputs(folder, CHATS[CHAT]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        answers = {variant: live_answer(write_fp8(Path(scratch, variant), variant)) for variant in ("dense", "moe")}
    RECORDING.write_text(json.dumps(answers, separators=(",", ":")) + "\n")
