"""Paged attention on a TPU over an 8-bit KV cache. JAX's `ragged_paged_attention` takes only one fixed scale."""

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from qwen3vl_jax.kernels.backends.tpu.paged import PageReader, Ref, attend_to_pages
from qwen3vl_jax.kernels.ragged import PagedBatch
from qwen3vl_jax.quantisation.kv_cache import QuantisedPages, widen


def paged_attention(
    q: Array,
    cache: QuantisedPages,
    batch: PagedBatch,
    first_page: Array,
    interpret: pltpu.InterpretParams | bool = False,
    **tiling: int,
) -> Array:
    """Takes the arguments of its namesake in `kernels.ops`. `tiling` goes to `attend_to_pages`."""
    head_dim = q.shape[-1]

    def read_part(bits: Ref, scales: Ref, slot: Array, head: int) -> tuple[Array, Array]:
        pages, columns = range(bits.shape[1]), pl.ds(head * head_dim, head_dim)
        values = [widen(bits[slot, index, :, columns], cache.dtype, jnp.float32) for index in pages]
        row = jnp.concatenate([scales[slot, index, pl.ds(head, 1), :] for index in pages], axis=1)
        return jnp.concatenate(values).astype(q.dtype), row

    def read(buffers: list[Ref], slot: Array, head: int) -> list[tuple[Array, Array | float]]:
        return [read_part(buffers[0], buffers[1], slot, 2 * head + part) for part in range(2)]

    reader = PageReader("quantised_paged_attention", cache.shape, [(cache.bits, ()), (cache.scales, ())], read)
    return attend_to_pages(q, reader, batch, first_page, interpret, **tiling)
