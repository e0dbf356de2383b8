"""Attention through cuDNN, for the GPUs that our own kernels do not cover. Arguments are as in `kernels.ops`.

cuDNN reads neither a paged cache nor, before Hopper, packed sequences. So each tile of queries is one call to cuDNN.
The call gets the smallest window of keys in `WINDOWS` that covers the tile's ranges, and the ranges as a mask.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from qwen3vl_jax.kernels.backends.xla import ACCELERATOR_TILE
from qwen3vl_jax.kernels.ops.paged_attention import paged_attention as paged_reference
from qwen3vl_jax.kernels.ops.range_attention import range_attention as range_reference
from qwen3vl_jax.kernels.ragged import KeyRanges, PagedBatch
from qwen3vl_jax.kernels.tiled_attention import in_tiles
from qwen3vl_jax.quantisation.kv_cache import Pages

TILE = 1024
WINDOWS = (2048, 8192, 32_768, 65_536)
"""Sizes in keys. If any tile of queries sees more keys than the largest window holds, the whole step runs on XLA."""

Window = Callable[[Array, int], tuple[Array, Array, Array]]
"""Takes a first key and a size. Returns that many keys and values from at or before that key, and where they begin."""

_on_xla = partial(paged_reference, tile_size=ACCELERATOR_TILE)


def range_attention(
    q: Array, k: Array, v: Array, ranges: KeyRanges, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> Array:
    # cuDNN wants even lengths.
    keys, values = (jnp.pad(x, ((0, -len(x) % 64), (0, 0), (0, 0))) for x in (k, v))

    def window(first: Array, size: int) -> tuple[Array, Array, Array]:
        first = jnp.minimum(first, len(keys) - size)
        return lax.dynamic_slice_in_dim(keys, first, size), lax.dynamic_slice_in_dim(values, first, size), first

    sizes = sorted({min(size, len(keys)) for size in WINDOWS})
    fallback = partial(range_reference, q, k, v, ranges, ACCELERATOR_TILE)
    return _attend(q, ranges, window, sizes, len(keys), fallback, implementation)


def attention_gradients(
    q: Array,
    k: Array,
    v: Array,
    ranges: KeyRanges,
    out: Array,
    d_out: Array,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> list[Array]:
    """Takes each tile's gradients from cuDNN's fused backward pass."""
    return list(jax.vjp(partial(range_attention, ranges=ranges, implementation=implementation), q, k, v)[1](d_out))


def paged_attention(
    q: Array,
    cache: Pages,
    batch: PagedBatch,
    first_page: Array,
    implementation: Literal["cudnn", "xla"] = "cudnn",
    decode: Callable[..., Array] = _on_xla,
) -> Array:
    """Attends with cuDNN for prefill chunks. `decode` takes the decodes, and reads only the pages that are in use."""
    seqs, page_size = len(batch.lengths), cache.shape[1]
    decodes = decode(q[:seqs], cache, replace(batch, chunks=None), first_page)
    if batch.chunks is None:
        return decodes

    def window(first: Array, size: int) -> tuple[Array, Array, Array]:
        # A range starts where its sequence does, which is at the start of a page.
        pages = jnp.take(batch.pages, first // page_size + jnp.arange(size // page_size), mode="clip")
        rows = lax.collapse(cache[first_page + pages], 0, 2).astype(q.dtype)
        return rows[:, 0::2], rows[:, 1::2], first

    keys = len(batch.pages) * page_size
    sizes = sorted({-(-min(size, keys) // page_size) * page_size for size in WINDOWS})
    fallback = partial(_on_xla, q, cache, replace(batch, num_decodes=jnp.zeros(1, jnp.int32)), first_page)
    return _attend(q, batch.chunks, window, sizes, keys, fallback, implementation).at[:seqs].add(decodes)


def _attend(
    q: Array,
    ranges: KeyRanges,
    window: Window,
    sizes: list[int],
    keys: int,
    fallback: Callable[[], Array],
    implementation: Literal["cudnn", "xla"],
) -> Array:
    tile = min(TILE, len(q) + -len(q) % 64)
    start, end = (in_tiles(jnp.asarray(x), tile, "edge") for x in (ranges.start, ranges.end))

    def attend(size: int, queries: Array, start: Array, end: Array) -> Array:
        k, v, first = window(start[0], size)
        key = first + jnp.arange(size)
        mask = (start[:, None] <= key) & (key < end[:, None])
        # With the length cuDNN skips the window's unused tail.
        length = jnp.clip(end[-1:] - first, 1, size)
        out = jax.nn.dot_product_attention(
            queries, k, v, mask=mask, key_value_seq_lengths=length, implementation=implementation
        )
        return jnp.where((start < end)[:, None, None], out, 0)

    @jax.checkpoint  # Otherwise a gradient would keep every tile's mask.
    def attend_tile(inputs: tuple[Array, Array, Array]) -> Array:
        _, start, end = inputs
        return lax.switch((end[-1] - start[0] > jnp.array(sizes)).sum(), [partial(attend, x) for x in sizes], *inputs)

    def all_tiles() -> Array:
        return lax.collapse(lax.map(attend_tile, (in_tiles(q, tile), start, end)), 0, 2)[: len(q)]

    if keys <= sizes[-1]:
        return all_tiles()
    return lax.cond((end[:, -1] - start[:, 0]).max() <= sizes[-1], all_tiles, fallback)
