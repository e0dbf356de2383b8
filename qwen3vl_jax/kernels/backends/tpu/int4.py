"""The TPU's Pallas kernel for 4-bit weights, dense and experts. It dequantises them in vector memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from qwen3vl_jax.kernels.experts import Stack
from qwen3vl_jax.kernels.numerics import einsum
from qwen3vl_jax.kernels.ops.int4_matmul import as_one_expert
from qwen3vl_jax.kernels.ragged import Tiles
from qwen3vl_jax.quantisation.int4 import Int4

LANES, SUBLANES = 128, 16
"""The shape of a vector register of bfloat16."""
DEPTH = 2048
"""The most inputs of a grid step. With 512 rows and 1,024 outputs, the tiles then fit 16 MiB of vector memory."""

Ref = Any


def int4_matmul(
    x: Array,
    weight: Int4 | Stack,
    dtype: DTypeLike,
    interpret: pltpu.InterpretParams | bool = False,
    *,
    rows: int = 512,
    columns: int = 1024,
) -> Array:
    """Takes up to `rows` tokens at a time, for which the weight is dequantised once."""
    height = min(rows * 2 // x.itemsize, pl.cdiv(len(x), SUBLANES) * SUBLANES)
    return grouped_int4_matmul(*as_one_expert(x, weight, height), dtype, interpret, columns=columns)[: len(x)]


def grouped_int4_matmul(
    x: Array,
    weights: Int4,
    tiles: Tiles,
    dtype: DTypeLike,
    interpret: pltpu.InterpretParams | bool = False,
    *,
    columns: int = 1024,
) -> Array:
    """Multiplies each live tile of rows by its matrix, up to `columns` outputs at a time."""
    weights = weights.in_order("columns")
    (rows, inputs), outputs, block = x.shape, weights.shape[-1], weights.block
    height, depth = rows // len(tiles.groups), min(inputs, DEPTH)
    width = max(size for size in range(LANES, columns + 1, LANES) if outputs % size == 0)
    # The matrix unit is given `chunk` inputs at a time, in runs that each lie within a block.
    chunk = math.gcd(inputs, 2 * LANES)
    run, steps = math.gcd(chunk, block), pl.cdiv(inputs, depth)
    # A step fetches only its own scales if those fill whole registers. Otherwise they are few, and it takes all.
    has_own_scales = steps > 1 and depth % (SUBLANES * block) == 0
    blocks = (depth if has_own_scales else inputs) // block
    by_block = jax.tree.leaves((weights.scales, weights.zero_points))

    def kernel(_groups_ref: Ref, x_ref: Ref, values_ref: Ref, *refs: Ref) -> None:
        *by_block_refs, out_ref, total_ref, float32_ref = refs
        step = pl.program_id(2)
        # A row can be picked by a variable only among 32-bit values.
        for index, ref in enumerate(by_block_refs):
            float32_ref[index] = ref[...].astype(jnp.float32)

        @pl.when(step == 0)
        def _() -> None:
            total_ref[...] = jnp.zeros_like(total_ref)

        def add_chunk(index: Array, _: None) -> None:
            start = pl.multiple_of(index * chunk, chunk)
            values, decoded = values_ref[pl.ds(start, chunk), :].astype(x.dtype), []
            for offset in range(0, chunk, run):
                row = pl.ds(lax.div(start + offset + (0 if has_own_scales else step * depth), block), 1)
                part = values[offset : offset + run]
                scales, *zero_points = (
                    jnp.broadcast_to(float32_ref[kind, row, :], part.shape).astype(x.dtype)
                    for kind in range(len(by_block))
                )
                decoded.append((part - zero_points[0] if zero_points else part) * scales)
            total_ref[...] += einsum("ri,io->ro", x_ref[:, pl.ds(start, chunk)], jnp.concatenate(decoded))

        # The last step's tiles may reach past the inputs.
        lax.fori_loop(0, lax.div(jnp.minimum(depth, inputs - step * depth), chunk), add_chunk, None)

        @pl.when(step == steps - 1)
        def _() -> None:
            out_ref[...] = total_ref[...].astype(dtype)

    def columns_of(count: int, by_step: bool) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, count, width), lambda column, tile, step, groups: (groups[tile], step if by_step else 0, column)
        )

    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((rows, outputs), dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(outputs // width, jnp.maximum(tiles.live, 1), steps),
            in_specs=[
                pl.BlockSpec((height, depth), lambda column, tile, step, groups: (tile, step)),
                columns_of(depth, True),
                *[columns_of(blocks, has_own_scales)] * len(by_block),
            ],
            out_specs=pl.BlockSpec((height, width), lambda column, tile, step, groups: (tile, column)),
            scratch_shapes=[
                pltpu.VMEM((height, width), jnp.float32),
                pltpu.VMEM((len(by_block), blocks, width), jnp.float32),
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary", "arbitrary")),
        name="int4_matmul",
        interpret=interpret,
    )(tiles.groups, x, weights.values, *by_block)
