"""Flash-decoding with only the instructions that every GPU has from Ampere on: plain loads, and `mma`.

A thread block takes one KV head of one split of a context. While it works on a tile of keys and values in shared
memory, the next tile is on its way into its registers. A second launch merges each sequence's splits.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from qwen3vl_jax.kernels.backends.cuda.eight_bit import dequantise
from qwen3vl_jax.kernels.backends.hopper.softmax import Ref, broadcast_rows, operand_smem
from qwen3vl_jax.kernels.backends.mosaic import Interpret, store
from qwen3vl_jax.kernels.backends.splits import merge_splits, split_contexts
from qwen3vl_jax.kernels.numerics import LOWEST
from qwen3vl_jax.kernels.ragged import PagedBatch
from qwen3vl_jax.quantisation.kv_cache import Pages, QuantisedPages

QUERY_ROWS = 16
"""The height of an `mma`. The rows beyond a KV head's queries hold garbage, which no other row sees."""
_LHS, _RHS, _ACC = (
    layout(jnp.bfloat16, m_warps=1) for layout in (plgpu.Layout.MMA_LHS, plgpu.Layout.MMA_RHS, plgpu.Layout.MMA_ACC)
)
"""All four warps hold the left operand, and each has a quarter of the right operand's columns."""


def decode_attention(q: Array, cache: Pages, batch: PagedBatch, first_page: Array, **options: Any) -> Array:
    """Attends from each decode's one query to its cached context. `options` go to `attend_from_padded`."""
    grouped = q.reshape(len(q), cache.shape[2] // 2, -1, q.shape[-1])
    group = grouped.shape[2]
    padded = jnp.pad(grouped, ((0, 0), (0, 0), (0, QUERY_ROWS - group), (0, 0)))
    return attend_from_padded(padded, group, cache, batch, first_page, **options)


def attend_from_padded(
    q: Float[Array, "seqs kv_heads 16 head_dim"],
    group: int,
    cache: Pages,
    batch: PagedBatch,
    first_page: Array,
    *,
    multiprocessors: int,
    blocks_per_multiprocessor: int = 2,
    key_tile: int | None = None,
    interpret: Interpret = None,
) -> Float[Array, "seqs heads head_dim"]:
    """Attends from the first `group` rows of each KV head's queries to the sequence's cached context.

    Args:
        multiprocessors: The GPU's number of streaming multiprocessors.
        blocks_per_multiprocessor: The contexts are split until there are this many thread blocks for each.
        key_tile: The number of keys in a tile, a multiple of 32 that divides the page size. By default, as many as
            the registers hold.
    """
    (_, kv_heads, _, head_dim), page_size = q.shape, cache.shape[1]
    key_tile = key_tile or 8192 // head_dim
    tiles_per_page, scale = page_size // key_tile, math.log2(math.e) / math.sqrt(head_dim)
    resident = multiprocessors * blocks_per_multiprocessor
    max_splits = max(1, min(resident // kv_heads, batch.pages_per_seq * tiles_per_page))
    splits, first_splits, split_counts = split_contexts(batch, key_tile, tiles_per_page, max_splits)

    def multiply_add(acc: Array, a: Array, b: Array) -> Array:
        # The interpreter has no rule for `mma`.
        return acc + jnp.dot(a, b, preferred_element_type=acc.dtype) if interpret else plgpu.mma(acc, a, b)

    def kernel(q_ref: Ref, cache_ref: Ref, pages_ref: Ref, splits_ref: Ref, first_page_ref: Ref, *refs: Ref) -> None:
        out_ref, lse_ref, k_smem, v_smem, weights_smem = refs
        split, head = lax.axis_index("split"), lax.axis_index("head")
        seq, first_key_tile, steps, length = (splits_ref[field, split] for field in range(4))
        first_page = first_page_ref[0]

        def page_of(step: Array | int) -> Array:
            return pages_ref[lax.div(first_key_tile + jnp.minimum(step, steps - 1), tiles_per_page)]

        def fetch(step: Array | int, page: Array) -> list:
            """Past the last tile, that tile is read again, from the L2 cache."""
            keys = pl.ds(lax.rem(first_key_tile + jnp.minimum(step, steps - 1), tiles_per_page) * key_tile, key_tile)
            return [_load_tile(cache_ref, first_page + page, keys, 2 * head + index) for index in range(2)]

        def visit(queries: Array, step: Array, state: tuple) -> tuple:
            tiles, next_page, max_score, totals, acc = state
            for smem, tile in zip((k_smem, v_smem), tiles, strict=True):
                smem[...] = dequantise(tile[0], tile[1], cache.dtype) if isinstance(cache, QuantisedPages) else tile
            tiles, next_page = fetch(step + 1, next_page), page_of(step + 2)
            k = plgpu.load(k_smem.transpose((1, 0)), layout=_RHS)
            scores = multiply_add(_zeros(key_tile), queries, k) * scale
            keys = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, scores.shape, 1), _ACC)
            scores = jnp.where(keys < length - step * key_tile, scores, -jnp.inf)
            new_max = jnp.maximum(max_score, scores.max(axis=1))
            rescale, weights = jnp.exp2(max_score - new_max), jnp.exp2(scores - broadcast_rows(new_max, scores))
            # Each warp has computed a quarter of the weights, and needs all of them.
            weights_smem[...] = weights.astype(q.dtype)
            operands = plgpu.load(weights_smem, layout=_LHS), plgpu.load(v_smem, layout=_RHS)
            acc = multiply_add(acc * broadcast_rows(rescale, acc), *operands)
            return tiles, next_page, new_max, totals * broadcast_rows(rescale, totals) + weights, acc

        @pl.when(steps > 0)
        def attend() -> None:
            queries = plgpu.load(q_ref.at[seq, head], layout=_LHS, optimized=False)
            lowest = plgpu.layout_cast(jnp.full(QUERY_ROWS, LOWEST, jnp.float32), _ACC.reduce(1))
            state = fetch(0, page_of(0)), page_of(1), lowest, _zeros(key_tile), _zeros(head_dim)
            *_, max_score, totals, acc = lax.fori_loop(0, steps, lambda *args: visit(queries, *args), state)
            total = totals.sum(axis=1)
            store(out_ref.at[split, head], (acc / broadcast_rows(total, acc)).astype(q.dtype))
            store(lse_ref.at[split, head], max_score + jnp.log2(total))

    grid = splits.shape[1], kv_heads
    out, lse = plgpu.kernel(
        kernel,
        out_type=(
            jax.ShapeDtypeStruct((*grid, QUERY_ROWS, head_dim), q.dtype),
            jax.ShapeDtypeStruct((*grid, QUERY_ROWS), jnp.float32),
        ),
        scratch_types=[*[operand_smem(key_tile, head_dim)] * 2, operand_smem(QUERY_ROWS, key_tile)],
        grid=grid,
        grid_names=("split", "head"),
        kernel_name="mma_decode_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )(q, cache, batch.pages, splits, first_page.reshape(1))
    return _merge(out, lse, first_splits, split_counts, group, interpret)


def _zeros(columns: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((QUERY_ROWS, columns), jnp.float32), _ACC)


def _load_tile(cache: Ref, page: Array, keys: Any, head: Array) -> Any:
    """Loads one head's keys or values. Of an 8-bit cache, it returns the bits and the scales."""
    head_dim = cache.shape[-1]
    layout = plgpu.Layout.SMEM_GMEM_COPY((keys.size, head_dim), jnp.bfloat16, swizzle=128)
    if not isinstance(cache, QuantisedPages):
        return plgpu.load(cache.at[page, keys, head], layout=layout, optimized=False)
    bits_ref: Ref = cache.bits.at[page, keys, pl.ds(head * head_dim, head_dim)]
    scales_ref: Ref = cache.scales.at[page, head, keys]
    bits = plgpu.load(bits_ref, layout=layout, optimized=False)
    return bits, plgpu.load(scales_ref, layout=layout.reduce(1), optimized=False)


def _merge(out: Array, lse: Array, firsts: Array, counts: Array, group: int, interpret: Any) -> Array:
    """Weights each sequence's splits by their log-sum-exps. A thread block takes one query head of one sequence."""
    seqs, (_, kv_heads, _, head_dim) = len(counts), out.shape

    def kernel(out_ref: Ref, lse_ref: Ref, firsts_ref: Ref, counts_ref: Ref, merged_ref: Ref) -> None:
        seq, head, row = (lax.axis_index(name) for name in ("seq", "head", "row"))

        def load(split: Array) -> tuple[Array, Array]:
            return lse_ref[split, head, row], out_ref[split, head, row]

        empty = jnp.float32(LOWEST), jnp.zeros(head_dim, jnp.float32)
        merged_ref[seq, head, row] = merge_splits(load, firsts_ref[seq], counts_ref[seq], empty).astype(out.dtype)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((seqs, kv_heads, group, head_dim), out.dtype),
        grid=(seqs, kv_heads, group),
        grid_names=("seq", "head", "row"),
        kernel_name="merge_splits",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )(out, lse, firsts, counts).reshape(seqs, -1, head_dim)
