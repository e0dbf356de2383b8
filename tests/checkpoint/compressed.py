"""Checkpoints in compressed-tensors' and AutoAWQ's formats, written without torch.

`test_compressed_libraries.py` reads files that the formats' own libraries write.
"""

import re
from dataclasses import dataclass

import numpy as np

from tests.checkpoint.formats import BF16, FP8, per_expert, write_shards
from tests.checkpoints import random_tensors, tiny_config

USUALLY_UNQUANTISED = ("visual", "lm_head", "mlp.gate$")


@dataclass(frozen=True)
class Form:
    encoding: str = "pack-quantized"
    group_size: int | None = 16
    symmetric: bool = True
    unquantised: tuple[str, ...] = USUALLY_UNQUANTISED
    """Regular expressions, for parts of the names of the linear layers that stay unquantised."""
    block_outputs: int = 1

    def quantises(self, module):
        return not any(re.search(part, module) for part in self.unquantised)

    def quantization_config(self, modules):
        ignored = [module for module in modules if not self.quantises(module)]
        if self.encoding == "awq":
            sizes = {"bits": 4, "group_size": self.group_size or -1, "zero_point": not self.symmetric}
            return {"quant_method": "awq", "version": "gemm", "modules_to_not_convert": ignored, **sizes}
        is_fp8 = self.encoding == "float-quantized"
        weights = {"type": "float" if is_fp8 else "int", "num_bits": 8 if is_fp8 else 4, "symmetric": self.symmetric}
        weights |= {"strategy": "group" if self.group_size else "channel", "group_size": self.group_size}
        if self.block_outputs > 1:
            block = [self.block_outputs, self.group_size]
            weights |= {"strategy": "block", "block_structure": block, "group_size": None}
        group = {"targets": ["Linear"], "weights": weights}
        if is_fp8:
            group["input_activations"] = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
        method = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}
        return method | {"format": self.encoding, "config_groups": {"group_0": group}, "ignore": ignored}


FORMS = {
    "symmetric": Form(),
    "asymmetric": Form(group_size=8, symmetric=False),
    "by_channel": Form(group_size=None, symmetric=False),
    "with_the_tower_and_head": Form(symmetric=False, unquantised=("mlp.gate$",)),
    "awq": Form("awq", symmetric=False),
    "awq_with_the_tower": Form("awq", 8, unquantised=("lm_head", "mlp.gate$")),
    "fp8": Form("float-quantized", None),
    "fp8_groups": Form("float-quantized"),
    # These blocks divide neither an expert's outputs, nor those of the tower's q.
    "fp8_blocks": Form("float-quantized", unquantised=("lm_head", "mlp.gate$"), block_outputs=10),
}


def compressible_config(moe=False, layers=1, **text):
    """Groups of 16 divide every width. On two devices or more, a shard cuts through one of the MLP's."""
    sizes = {"num_hidden_layers": layers, "hidden_size": 96, "intermediate_size": 80}
    experts = {"num_experts": 4, "moe_intermediate_size": 16} if moe else {}
    vision = {"depth": 1, "deepstack_visual_indexes": [0], "intermediate_size": 112}
    return tiny_config(moe=moe, text=sizes | experts | text, vision=vision)


def linear_layers(tensors):
    return [name.removesuffix(".weight") for name, x in tensors.items() if x.ndim == 2 and "embed" not in name]


def packed(values, order=range(8)):
    """Puts values from -8 to 7 into int32s along the last axis. `order` names the value for each nibble."""
    nibbles = np.pad(values + 8, ((0, 0), (0, -values.shape[1] % 8))).astype(np.uint32).reshape(len(values), -1, 8)
    return sum(nibbles[..., value] << np.uint32(4 * place) for place, value in enumerate(order)).view(np.int32)


def rounded(matrix, form):
    """Returns the values, the scales and the zero points, and the matrix that they stand for."""
    size = form.group_size or matrix.shape[1]
    groups = matrix.astype(np.float32).reshape(len(matrix), -1, size)
    rng = np.random.default_rng(groups.size)
    # Uneven scales and zero points, so that one taken from the wrong group is loud.
    scales = np.abs(groups).max(-1) / (400 if form.encoding == "float-quantized" else 7)
    scales = np.maximum.reduceat(scales, np.arange(0, len(matrix), form.block_outputs))
    scales = (scales * rng.uniform(1, 1.5, scales.shape)).astype(np.float16 if form.encoding == "awq" else BF16)
    zero_points = rng.integers(-3, 4, scales.shape, np.int8) * np.int8(not form.symmetric)
    rows = np.arange(len(matrix)) // form.block_outputs
    steps, zeros = scales.astype(np.float32)[rows, :, None], zero_points[rows, :, None]
    if form.encoding == "float-quantized":
        values = (groups / steps).astype(FP8)
    else:
        values = (np.round(groups / steps) + zeros).clip(-8, 7).astype(np.int8)
    exact = (values.astype(np.float32) - zeros) * steps
    return values.reshape(matrix.shape), scales, zero_points, exact.reshape(matrix.shape)


def encoded(values, scales, zero_points, form):
    """One module's tensors, by key."""
    if form.encoding == "float-quantized":
        return {"weight": values, "weight_scale": scales}
    if form.encoding == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {"qweight": packed(values.T, order), "scales": scales.T, "qzeros": packed(zero_points.T, order)}
    tensors = {"weight_packed": packed(values), "weight_scale": scales, "weight_shape": np.array(values.shape)}
    return tensors if form.symmetric else tensors | {"weight_zero_point": packed(zero_points.T).T}


def compressed(config, form, encode=encoded, tensors=None):
    """Returns the quantised checkpoint's config and tensors, and all tensors as they must be decoded."""
    stored = per_expert(tensors or random_tensors(config, BF16))
    decoded, modules = dict(stored), linear_layers(stored)
    for module in filter(form.quantises, modules):
        *parts, decoded[f"{module}.weight"] = rounded(stored.pop(f"{module}.weight"), form)
        stored |= {f"{module}.{key}": np.ascontiguousarray(x) for key, x in encode(*parts, form).items()}
    return config | {"quantization_config": form.quantization_config(modules)}, stored, decoded


def mixed_checkpoint(config):
    """Attention in symmetric groups of 16, and the rest in asymmetric groups of 8."""
    attention, rest = (compressed(config, FORMS[name]) for name in ("symmetric", "asymmetric"))
    groups = {
        name: files[0]["quantization_config"]["config_groups"]["group_0"] | {"targets": [f"re:.*{name}"]}
        for name, files in (("self_attn", attention), ("mlp", rest))
    }
    stored, decoded = (
        {
            name: x
            for files in (attention, rest)
            for name, x in files[i].items()
            if ("self_attn" in name) == (files is attention)
        }
        for i in (1, 2)
    )
    return config | {"quantization_config": rest[0]["quantization_config"] | {"config_groups": groups}}, stored, decoded


def write_compressed(folder, config, form):
    return write_shards(folder, *compressed(config, form)[:2])
