"""Attention without a cache, in which each query sees one range of keys: the vision tower's, and training's."""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from qwen3vl_jax.kernels.example_arrays import normal
from qwen3vl_jax.kernels.operation import KernelExample, Operation
from qwen3vl_jax.kernels.ragged import KeyRanges
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.kernels.tiled_attention import range_backward, range_forward


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def range_attention(
    q: Float[Array, "tokens heads head_dim"],
    k: Float[Array, "tokens kv_heads head_dim"],
    v: Float[Array, "tokens kv_heads head_dim"],
    ranges: KeyRanges,
    tile_size: int = 256,
) -> Float[Array, "tokens heads head_dim"]:
    """Attends from each query to its range of keys, without a cache. Differentiable, in memory linear in the tokens."""
    return range_forward(q, k, v, ranges, tile_size)[0]


range_attention.defvjp(range_forward, range_backward)


def range_example(lengths: Sequence[int], size: int, heads: int, head_dim: int, dtype: DTypeLike) -> tuple:
    rng = np.random.default_rng(0)
    return *(normal(rng, dtype, size, heads, head_dim) for _ in "qkv"), KeyRanges.segments(lengths, size)


def _tuning_key(shapes: KernelShapes) -> str:
    return f"{shapes.vision_heads} heads of {shapes.config.vision.head_dim}, {shapes.dtype_name}"


def _examples(shapes: KernelShapes) -> list[KernelExample]:
    sizes = shapes.uncached_head_dims
    return [KernelExample(range_example([4, 600, 132], 768, 2, head_dim, shapes.dtype)) for head_dim in sizes]


def _workloads(shapes: KernelShapes) -> list[KernelExample]:
    heads = shapes.vision_heads, shapes.config.vision.head_dim
    return [KernelExample(range_example([8160, 1040, 1040], 10_240, *heads, shapes.dtype))]


RANGE_ATTENTION = Operation(
    "range_attention", range_attention, _tuning_key, _examples, _workloads, is_in_vision_tower=True
)
