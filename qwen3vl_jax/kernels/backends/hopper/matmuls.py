"""The operations that `streaming_matmul` serves. Each takes the arguments of its reference in `kernels.ops`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from qwen3vl_jax.kernels.backends.hopper.grouped import tall_grouped_matmul
from qwen3vl_jax.kernels.backends.hopper.routing import top_experts
from qwen3vl_jax.kernels.backends.hopper.streaming import SHORT_TILE, Matrices, streaming_matmul
from qwen3vl_jax.kernels.experts import Stack
from qwen3vl_jax.kernels.ops.few_token_matmul import Epilogue
from qwen3vl_jax.kernels.ops.int4_matmul import as_one_expert
from qwen3vl_jax.kernels.ragged import Tiles
from qwen3vl_jax.quantisation.eight_bit import Quantised
from qwen3vl_jax.quantisation.int4 import Int4

Weight = Array | Quantised | Int4


def few_token_matmul(
    x: Array,
    weight: Weight,
    epilogue: Epilogue,
    *,
    multiprocessors: int,
    blocks_per_multiprocessor: int = 2,
    **options: Any,
) -> Array:
    tokens, dtype = len(x), jnp.float32 if epilogue == "partial" else x.dtype
    x = jnp.pad(x, ((0, -tokens % 8 if tokens > 8 else 0), (0, 0)))
    thread_blocks = blocks_per_multiprocessor * multiprocessors
    out = streaming_matmul(
        x[None],
        Matrices.of(weight[None]),
        None,
        dtype,
        epilogue=epilogue,
        thread_blocks=thread_blocks,
        dependent_launch=True,
        **options,
    )[:, 0, :tokens]
    return out if epilogue == "partial" else out[0]


def int4_matmul(
    x: Array,
    weight: Int4 | Stack,
    dtype: DTypeLike,
    *,
    multiprocessors: int,
    blocks_per_multiprocessor: int = 3,
    **options: Any,
) -> Array:
    """Takes any number of tokens. With few, the inputs are split too, and XLA adds the partial sums."""
    height = min(128, max(8, pl.next_power_of_2(len(x))))
    padded, weights, tiles = as_one_expert(x, weight, height)
    if height <= SHORT_TILE:
        options |= {"epilogue": "partial", "thread_blocks": blocks_per_multiprocessor * multiprocessors}
    parts = streaming_matmul(
        padded.reshape(-1, height, x.shape[1]),
        Matrices.of(weights),
        tiles,
        jnp.float32 if height <= SHORT_TILE else dtype,
        **options,
    )
    return lax.collapse(parts.sum(0), 0, 2)[: len(x)].astype(dtype)


def grouped_matmul(x: Array, weights: Weight, tiles: Tiles, dependent_launch: bool = False, **options: Any) -> Array:
    tiled = x.reshape(len(tiles.groups), -1, x.shape[-1])
    if tiled.shape[1] > SHORT_TILE and not isinstance(weights, Quantised | Int4):
        return tall_grouped_matmul(x, weights, tiles, **options)
    out = streaming_matmul(tiled, Matrices.of(weights), tiles, x.dtype, dependent_launch=dependent_launch, **options)
    return out.reshape(len(x), -1)


def single_token_moe(
    x: Array, router: Array, gate_up: Weight, down: Weight, per_token: int, *, multiprocessors: int, **options: Any
) -> Array:
    """Takes four launches. Each chosen expert's weighted result is one of the partial sums that it returns."""
    logits = few_token_matmul(x, router, "partial", multiprocessors=multiprocessors, **options)
    experts, shares = top_experts(logits, per_token, options["interpret"])
    tiles, options = Tiles(experts, jnp.int32(per_token)), options | {"dependent_launch": True}
    (gated,) = streaming_matmul(x[None], Matrices.of(gate_up), tiles, x.dtype, epilogue="swiglu", **options)
    return streaming_matmul(gated, Matrices.of(down), tiles, jnp.float32, factors=shares, **options)[0]
