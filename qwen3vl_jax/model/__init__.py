"""Qwen3-VL as pure Flax modules. Parameters have the names and axis order of the released tensors."""

from qwen3vl_jax.model.decoder import Decoder
from qwen3vl_jax.model.inputs import Inputs, Patches
from qwen3vl_jax.model.qwen3vl import Qwen3VL, declared_params
from qwen3vl_jax.model.vision import VisionTower

__all__ = ["Decoder", "Inputs", "Patches", "Qwen3VL", "VisionTower", "declared_params"]
