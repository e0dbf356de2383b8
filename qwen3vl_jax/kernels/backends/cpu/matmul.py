"""Matmuls on a CPU.

XLA hands a matmul to the YNNPACK library, which rearranges one operand on every call. For one token that costs three
times the reading of the weight. So one token, or each of two, takes a multiplication and a sum, which XLA compiles into
one pass over the weight's rows, at the speed of memory.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.lax import optimization_barrier as barrier
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Int8

from qwen3vl_jax.kernels.backends.cpu.vectorised import fast_cast, row_max
from qwen3vl_jax.kernels.experts import Stack
from qwen3vl_jax.kernels.numerics import einsum, gradient_rules
from qwen3vl_jax.kernels.ops.grouped_matmul import grouped_matmul as grouped_reference
from qwen3vl_jax.kernels.ops.int4_matmul import int4_matmul as int4_reference
from qwen3vl_jax.kernels.ragged import Tiles
from qwen3vl_jax.quantisation.eight_bit import Quantised, RowQuantised
from qwen3vl_jax.quantisation.int4 import Int4
from qwen3vl_jax.runtime.cpu import has_bfloat16_instructions, has_int8_instructions

FEW_TOKENS = 16
"""Up to this many tokens a matmul is bound by memory, and beyond that by compute."""

LARGE_MATRIX = 2**26
"""A matrix with more elements is never upcast whole. Only the LM head is that large."""

INT4_PASSES = 2
"""Up to this many tokens, a pass over a 4-bit weight for each is quicker than dequantising it."""

_HAS_OLD_LIBRARY = jax.__version_info__ < (0, 12)
"""That YNNPACK uses no int8 instructions, and loses a third of its speed on rows that lie a multiple of 4 KiB apart."""


def input_padding(inputs: int, dtype: DTypeLike) -> int:
    """Counts the zeros to append to each row of a weight, so that rows do not share their cache sets."""
    return 32 if _HAS_OLD_LIBRARY and dtype == jnp.bfloat16 and inputs % 2048 == 0 else 0


def plain_matmul(x: Float[Array, "tokens inputs"], weight: Float[Array, "*outputs padded"], dtype: DTypeLike) -> Array:
    """Takes a weight with or without its `input_padding`."""
    x, matrix = _padded(x, weight.shape[-1]), weight.reshape(-1, weight.shape[-1])
    if len(x) <= 2:
        out = jnp.stack([_one_token(token, matrix.astype(x.dtype)) for token in x])
    elif matrix.dtype.itemsize < x.dtype.itemsize and matrix.size > LARGE_MATRIX:
        out = _in_pieces(x, matrix, len(matrix), lambda part: part.astype(x.dtype))
    else:
        out = _library_matmul(x, matrix.astype(x.dtype))
    return out.astype(dtype).reshape(len(x), *weight.shape[:-1])


def weight_gradient(x: Float[Array, "tokens inputs"], d_out: Float[Array, "tokens *outputs"]) -> Array:
    """The library cannot sum over its left operand's rows, so the narrower of the two is transposed first."""
    d_rows = d_out.reshape(len(x), -1)
    if d_rows.shape[1] <= x.shape[1]:
        gradient = einsum("ot,ti->oi", barrier(d_rows.T), x)
    else:
        gradient = barrier(einsum("it,to->io", barrier(x.T), d_rows)).T
    return gradient.reshape(*d_out.shape[1:], -1)


def row_quantised_matmul(x: Float[Array, "tokens inputs"], weight: RowQuantised, dtype: DTypeLike) -> Array:
    values = lax.collapse(weight.values, 0, -1)
    x, is_bfloat16 = _padded(x, values.shape[1]), x.dtype == jnp.bfloat16
    if len(x) == 1:
        out = _one_token(x, values)[None]
    elif len(x) <= FEW_TOKENS or (is_bfloat16 and has_int8_instructions() and not _HAS_OLD_LIBRARY):
        out = _integer_matmul(x, values, parts=2 if is_bfloat16 else 3)
    else:
        out = _library_matmul(x, values)
    return (out * weight.scales.reshape(-1)).astype(dtype).reshape(len(x), *weight.values.shape[:-1])


def quantised_matmul(x: Float[Array, "tokens inputs"], weight: Quantised, dtype: DTypeLike) -> Array:
    """Multiplies by an FP8 weight in pieces that stay in the caches, since XLA fuses no cast into a CPU matmul."""
    weight = weight.in_order("words")
    blocks, block_size, outputs = weight.values.shape
    size = math.gcd(block_size, 128)

    def add(piece: Array, total: Array) -> Array:
        block, start = jnp.divmod(piece * size, block_size)
        rows = lax.dynamic_slice_in_dim(x, piece * size, size, 1).astype(jnp.float32)
        values = lax.dynamic_slice(_in_place(weight.values, piece), (block, start, 0), (1, size, outputs))[0]
        return total + einsum("tr,ro->to", rows, values.astype(jnp.float32)) * weight.scales[block]

    return lax.fori_loop(0, blocks * block_size // size, add, jnp.zeros((len(x), outputs), jnp.float32)).astype(dtype)


def int4_matmul(x: Float[Array, "tokens inputs"], weight: Int4 | Stack, dtype: DTypeLike) -> Array:
    """Takes one pass over the weight for each of a few tokens. For more, it dequantises cache-sized pieces."""
    matrix: Int4 = weight.values[weight.layer] if isinstance(weight, Stack) else weight
    if matrix.order != "words":
        return int4_reference(x, matrix, dtype)
    outputs = matrix.shape[1]
    # Input 8 * word + nibble goes to [nibble, word], so that neighbouring words meet neighbouring inputs.
    x = barrier(barrier(x).reshape(len(x), -1, 8).mT)
    if len(x) <= INT4_PASSES:
        return jnp.stack([_one_token_by_int4(token, matrix) for token in x]).astype(dtype)
    is_bfloat16 = len(x) > FEW_TOKENS and has_bfloat16_instructions()
    x = lax.collapse(x, 1).astype(x.dtype if is_bfloat16 else jnp.float32)
    return _in_pieces(x, matrix, outputs, lambda part: fast_cast(_dequantised_by_nibble(part), x.dtype)).astype(dtype)


def _in_pieces(x: Float[Array, "tokens inputs"], weight: Any, outputs: int, convert: Callable[[Any], Array]) -> Array:
    """Converts a few of a weight's rows at a time, so that they stay in the caches for their matmul."""
    most_values = 2**18 if len(x) <= FEW_TOKENS else 2**21
    rows = math.gcd(outputs, 1 << max(0, (most_values // x.shape[1]).bit_length() - 1))

    def multiply(piece: Array, out: Array) -> Array:
        part = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, piece * rows, rows), _in_place(weight, piece))
        return lax.dynamic_update_slice_in_dim(out, _library_matmul(x, convert(barrier(part))), piece * rows, 1)

    return lax.fori_loop(0, outputs // rows, multiply, jnp.zeros((len(x), outputs), jnp.float32))


@jax.custom_vjp
def grouped_matmul(x: Array, weights: Array | Quantised | Int4, tiles: Tiles) -> Array:
    """Multiplies each tile of rows by its expert's matrix, and has the reference's gradients."""
    x = x.reshape(len(tiles.groups), -1, x.shape[-1])

    def multiply(tile: Array, out: Array) -> Array:
        matrix = _in_place(weights, tile)[tiles.groups[tile]]
        if isinstance(matrix, Int4):
            return out.at[tile].set(int4_matmul(x[tile], barrier(matrix), jnp.float32))
        return out.at[tile].set(einsum("ri,io->ro", x[tile].astype(jnp.float32), matrix.astype(jnp.float32)))

    out = lax.fori_loop(0, tiles.live, multiply, jnp.zeros((*x.shape[:2], weights.shape[-1]), jnp.float32))
    return lax.collapse(out, 0, 2).astype(x.dtype)


grouped_matmul.defvjp(*gradient_rules(grouped_reference))


def _in_place(weights: Any, counter: Array) -> Any:
    """Ties weights to a loop's counter. Otherwise all of them are upcast ahead of the loop, to be sliced in it."""
    return barrier((weights, counter))[0]


def _one_token(x: Array, weight: Array) -> Array:
    # Without the barriers, what makes `x` is computed again for each row, and what uses the result takes one thread.
    return barrier((weight.astype(jnp.float32) * barrier(x).astype(jnp.float32)).sum(-1))


def _one_token_by_int4(x: Float[Array, "8 words"], weight: Int4) -> Float32[Array, " outputs"]:
    """A nibble is masked where it lies, and its input divided to match. Zero points are taken off block by block."""
    x, words, scales = x.astype(jnp.float32), weight.values, weight.scales.astype(jnp.float32)
    block_sums = barrier(x.sum(0).reshape(scales.shape[1], -1).sum(1))
    # The highest nibble is shifted down, since its first bit would count as the sign.
    nibbles = [*(words & (15 << 4 * index) for index in range(7)), lax.shift_right_logical(words, 28)]
    x = barrier(x * np.array([*(16.0**-index for index in range(7)), 1], np.float32)[:, None])
    products = sum(nibble.astype(jnp.float32) * row for nibble, row in zip(nibbles, x, strict=True))
    sums = barrier((products * jnp.repeat(scales, words.shape[1] // scales.shape[1], 1)).sum(1))
    return sums - barrier((_stored_zeros(weight) * scales * block_sums).sum(1))


def _dequantised_by_nibble(weight: Int4) -> Float32[Array, "outputs inputs"]:
    """Dequantises each word's first value, then each word's second, and so on."""
    repeats = weight.values.shape[1] // weight.scales.shape[1]
    scales, zeros = (
        barrier(jnp.repeat(x, repeats, 1))[:, None] for x in (weight.scales.astype(jnp.float32), _stored_zeros(weight))
    )
    nibbles = (weight.values[:, None] >> 4 * jnp.arange(8)[:, None]) & 15
    return lax.collapse((nibbles.astype(jnp.float32) - zeros) * scales, 1)


def _stored_zeros(weight: Int4) -> Float32[Array, "outputs blocks"]:
    """Returns the nibble that stands for zero in each block."""
    zero_points = jnp.zeros_like(weight.scales) if weight.zero_points is None else weight.zero_points
    return zero_points.astype(jnp.float32) + 8


def _library_matmul(x: Float[Array, "tokens inputs"], weight: Float[Array, "outputs inputs"]) -> Array:
    if not has_bfloat16_instructions() and len(x) > FEW_TOKENS:
        x = x.astype(jnp.float32)
    if weight.dtype != x.dtype:
        # The barrier makes this copy wait for `x`. Otherwise all layers' copies may be made first, and held at once.
        weight = barrier((weight, x))[0]
        weight = fast_cast(weight, x.dtype) if weight.dtype == jnp.int8 else weight.astype(x.dtype)
    if x.dtype == jnp.float32 and len(x) <= FEW_TOKENS:
        # The library rearranges its right-hand side.
        return barrier(einsum("oi,it->ot", weight, x.T)).T
    return einsum("ti,oi->to", x, weight)


def _integer_matmul(x: Float[Array, "tokens inputs"], values: Int8[Array, "outputs inputs"], parts: int) -> Array:
    """Splits each token into int8 parts, each of which holds what those before it rounded away.

    One part alone costs trained weights a KL divergence of 0.02 or more. Two keep 15 bits, and three keep 23.
    """
    rest = barrier(x).astype(jnp.float32)
    step = row_max(jnp.abs(rest))[:, None] / 127
    rest, pieces = rest / jnp.where(step > 0, step, 1), []
    for _ in range(parts):
        pieces.append(jnp.round(rest))
        rest = (rest - pieces[-1]) * 254
    pieces = barrier([piece.astype(jnp.int8) for piece in pieces])
    stacked = jnp.concatenate(pieces)
    if len(x) <= FEW_TOKENS:
        sums = barrier(einsum("oi,ti->ot", values, stacked, jnp.int32)).T
    else:
        sums = einsum("ti,oi->to", stacked, values, jnp.int32)
    return step * sum(part.astype(jnp.float32) * 254.0**-index for index, part in enumerate(jnp.split(sums, parts)))


def _padded(x: Array, width: int) -> Array:
    """The barriers keep other work out of the padding's loop, which would not be vectorised with it."""
    if x.shape[-1] == width:
        return x
    return barrier(jnp.pad(barrier(x), ((0, 0), (0, width - x.shape[-1]))))
