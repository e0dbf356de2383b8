"""All that a decode step does between the qkv projection and the output projection, on any GPU from Ampere on.

One launch applies RMSNorm and the rotary embedding, and writes the cache. The two launches of `decode` then attend.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from qwen3vl_jax.kernels.backends.cuda.decode import QUERY_ROWS, attend_from_padded
from qwen3vl_jax.kernels.backends.cuda.eight_bit import quantise, scale_of
from qwen3vl_jax.kernels.backends.hopper.new_tokens import join_heads, with_flat_angles
from qwen3vl_jax.kernels.backends.hopper.softmax import Ref
from qwen3vl_jax.kernels.backends.mosaic import Interpret, store
from qwen3vl_jax.kernels.norm_rotary import NormRotary, evening_factors
from qwen3vl_jax.kernels.ragged import PagedBatch
from qwen3vl_jax.quantisation.kv_cache import Pages, QuantisedPages

_WHOLE_IN_EACH_WARP = plgpu.Layout.TILED(
    plgpu.Tiling(((64,), (2,))), warp_dims=(plgpu.Replicated(4),), lane_dims=(-2,), vector_dim=-1
)
"""With this layout, a head takes few registers, and a sum over it needs no shared memory."""


def fused_decode(
    q: Array,
    k: Array,
    v: Array,
    norm_rotary: NormRotary,
    cache: Pages,
    batch: PagedBatch,
    first_page: Array,
    interpret: Interpret = None,
    **tiling: Any,
) -> tuple[Array, Pages]:
    """Returns the attention's result and the updated cache. `tiling` goes to `attend_from_padded`."""
    (seqs, heads, head_dim), kv_heads, page_size = q.shape, k.shape[1], cache.shape[1]
    group, half = heads // kv_heads, head_dim // 2

    def kernel(qkv_ref: Ref, refs: NormRotary, slots_ref: Ref, first_page_ref: Ref, *out_refs: Ref) -> None:
        cache_ref, queries_ref = out_refs
        seq, head = lax.axis_index("seq"), lax.axis_index("head")
        slot, first_page = slots_ref[seq], first_page_ref[0]
        *queries, key, value = (_load_halves(qkv_ref.at[seq, head, row]) for row in range(group + 2))
        q_weight, k_weight = _load_halves(refs.q_weight), _load_halves(refs.k_weight)
        cos, sin = (_load_halves(ref.at[seq])[1] for ref in (refs.cos, refs.sin))
        if isinstance(cache, QuantisedPages):
            factors = evening_factors(*k_weight)
            q_weight, k_weight = [x * factors for x in q_weight], [x / factors for x in k_weight]

        def norm_and_rotate(x: list[Array], weight: list[Array]) -> list[Array]:
            scale = lax.rsqrt((x[0] * x[0] + x[1] * x[1]).sum() / head_dim + norm_rotary.eps)
            low, high = ((x[i] * scale * weight[i]).astype(q.dtype).astype(jnp.float32) for i in range(2))
            return [(low * cos - high * sin).astype(q.dtype), (high * cos + low * sin).astype(q.dtype)]

        for row, query in enumerate(queries):
            for i, values in enumerate(norm_and_rotate(query, q_weight)):
                store(queries_ref.at[seq, head, row, pl.ds(i * half, half)], values)

        @pl.when(slot >= 0)
        def write() -> None:
            page, offset = first_page + lax.div(slot, page_size), lax.rem(slot, page_size)
            _write_head(cache_ref, page, offset, 2 * head, norm_and_rotate(key, k_weight))
            _write_head(cache_ref, page, offset, 2 * head + 1, value)

    cache_ref = jax.tree.map(jax.new_ref, cache)
    queries = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((seqs, kv_heads, QUERY_ROWS, head_dim), q.dtype),
        grid=(seqs, kv_heads),
        grid_names=("seq", "head"),
        kernel_name="rotate_and_cache",
        interpret=interpret,
    )(join_heads(q, k, v), with_flat_angles(norm_rotary), batch.slot_mapping, first_page.reshape(1), cache_ref)
    cache = jax.tree.map(jax.freeze, cache_ref)
    return attend_from_padded(queries, group, cache, batch, first_page, interpret=interpret, **tiling), cache


def _load_halves(ref: Ref) -> list[Array]:
    """Loads a head as the two halves that the rotary embedding pairs."""
    half = ref.shape[0] // 2
    parts = (ref.at[pl.ds(start, half)] for start in (0, half))
    return [plgpu.load(part, layout=_WHOLE_IN_EACH_WARP, optimized=False).astype(jnp.float32) for part in parts]


def _write_head(cache: Ref, page: Array, offset: Array, head: Array, halves: list[Array]) -> None:
    half = len(halves[0])
    if not isinstance(cache, QuantisedPages):
        for i, values in enumerate(halves):
            store(cache.at[page, offset, head, pl.ds(i * half, half)], values.astype(cache.dtype))
        return
    low, high = (values.astype(jnp.float32) for values in halves)
    scale = scale_of(jnp.maximum(jnp.abs(low), jnp.abs(high)).max(), cache.dtype)
    cache.scales[page, head, offset] = scale
    for i, values in enumerate((low, high)):
        store(cache.bits.at[page, offset, pl.ds((2 * head + i) * half, half)], quantise(values, scale, cache.dtype))
