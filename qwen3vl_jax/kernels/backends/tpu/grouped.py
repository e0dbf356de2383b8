"""The experts' matmul on a TPU."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from qwen3vl_jax.kernels.backends.tpu.int4 import DEPTH, grouped_int4_matmul
from qwen3vl_jax.kernels.backends.tpu.ranges import LANES, Ref
from qwen3vl_jax.kernels.numerics import einsum
from qwen3vl_jax.kernels.ragged import Tiles
from qwen3vl_jax.quantisation.eight_bit import Quantised
from qwen3vl_jax.quantisation.int4 import Int4


def grouped_matmul(
    x: Array,
    weights: Array | Quantised | Int4,
    tiles: Tiles,
    interpret: pltpu.InterpretParams | bool = False,
    *,
    weight_bytes: int = 2**21,
) -> Array:
    """Multiplies each live tile of rows by its expert's matrix.

    A grid step takes about `weight_bytes` of a matrix's columns, which are fetched once for all tiles that use them.
    """
    if isinstance(weights, Int4):
        return grouped_int4_matmul(x, weights, tiles, x.dtype, interpret, columns=max(LANES, weight_bytes // DEPTH))
    weights = weights.in_order("columns") if isinstance(weights, Quantised) else weights
    (rows, inputs), outputs = x.shape, weights.shape[-1]
    height = rows // len(tiles.groups)
    width = math.gcd(outputs, max(LANES, pl.next_power_of_2(weight_bytes // (inputs * x.itemsize))))

    def kernel(_: Ref, x_ref: Ref, weights_ref: Ref, out_ref: Ref) -> None:
        out_ref[...] = einsum("ri,io->ro", x_ref[...], weights_ref[...]).astype(x.dtype)

    def eight_bit_kernel(_: Ref, x_ref: Ref, values_ref: Ref, scales_ref: Ref, out_ref: Ref) -> None:
        (blocks, block_size, _), total = values_ref.shape, jnp.zeros(out_ref.shape, jnp.float32)
        for block in range(blocks):
            quantised = values_ref[block].astype(jnp.float32).astype(x.dtype)
            total += einsum("ri,io->ro", x_ref[:, pl.ds(block * block_size, block_size)], quantised) * scales_ref[block]
        out_ref[...] = total.astype(x.dtype)

    def columns_of(stack: Array) -> pl.BlockSpec:
        rows = stack.shape[1:-1]
        return pl.BlockSpec((None, *rows, width), lambda column, tile, groups: (groups[tile], *[0] * len(rows), column))

    return pl.pallas_call(
        eight_bit_kernel if isinstance(weights, Quantised) else kernel,
        out_shape=jax.ShapeDtypeStruct((rows, outputs), x.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(outputs // width, jnp.maximum(tiles.live, 1)),
            in_specs=[
                pl.BlockSpec((height, inputs), lambda column, tile, groups: (tile, 0)),
                *map(columns_of, jax.tree.leaves(weights)),
            ],
            out_specs=pl.BlockSpec((height, width), lambda column, tile, groups: (tile, column)),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="grouped_matmul",
        interpret=interpret,
    )(tiles.groups, x, *jax.tree.leaves(weights))
