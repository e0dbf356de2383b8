"""Mosaic GPU kernels for Hopper, in bfloat16. Each takes the arguments of its namesake in `kernels.xla`."""

from qwen3vl_jax.kernels.gpu.attention import paged_attention, range_attention
from qwen3vl_jax.kernels.gpu.matmul import grouped_matmul

__all__ = ["grouped_matmul", "paged_attention", "range_attention"]
