"""Attention over the paged KV cache, in a step that may have prefill chunks beside its decodes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from qwen3vl_jax.kernels.backends.hopper.decode import decode_attention
from qwen3vl_jax.kernels.backends.hopper.pipeline import Buffers, Fetcher, copying, fitting_tiling, whole_tiles
from qwen3vl_jax.kernels.backends.hopper.ranges import attend
from qwen3vl_jax.kernels.backends.hopper.softmax import Ref
from qwen3vl_jax.kernels.backends.hopper.staging import Staging
from qwen3vl_jax.kernels.backends.mosaic import Interpret
from qwen3vl_jax.kernels.ragged import PagedBatch
from qwen3vl_jax.quantisation.kv_cache import Pages, QuantisedPages


def paged_attention(
    q: Array,
    cache: Pages,
    batch: PagedBatch,
    first_page: Array,
    interpret: Interpret = None,
    *,
    multiprocessors: int,
    **tiling: int,
) -> Array:
    """Attends causally over the paged KV cache. `tiling` goes to `prefill_attention`."""
    seqs = len(batch.lengths)
    decodes = decode_attention(q[:seqs], cache, batch, first_page, interpret, multiprocessors=multiprocessors)
    if batch.chunks is None:
        return decodes
    chunks = prefill_attention(q, cache, batch, first_page, interpret, **tiling)
    # Not an update in place: jax 0.11.2 fails to compile one on a kernel's result.
    return chunks + jnp.pad(decodes, ((0, len(q) - seqs), (0, 0), (0, 0)))


def prefill_attention(
    q: Array, cache: Pages, batch: PagedBatch, first_page: Array, interpret: Any, key_tile: int = 128, stages: int = 2
) -> Array:
    """Attends for the chunks, and gives the other rows zeros. The page size must be a multiple of `key_tile`."""
    assert batch.chunks is not None
    key_tile, stages = fitting_tiling(q.shape[-1], key_tile, stages)
    tiles_per_page, group = cache.shape[1] // key_tile, 2 * q.shape[1] // cache.shape[2]

    def place(index: Array, head: Array, pages: Ref, first_page: Ref) -> tuple[Array, Any, Array]:
        page = first_page[0] + pages[lax.div(index, tiles_per_page)]
        return page, pl.ds(lax.rem(index, tiles_per_page) * key_tile, key_tile), 2 * lax.div(head, group)

    def locate(index: Array, head: Array, cache: Ref, *table: Ref) -> tuple[Ref, Ref]:
        page, keys, key_head = place(index, head, *table)
        return cache.at[page, keys, key_head], cache.at[page, keys, key_head + 1]

    head_dim, sources = q.shape[-1], (cache, batch.pages, first_page.reshape(1))
    fetcher = _widening(place, sources, key_tile) if isinstance(cache, QuantisedPages) else copying(locate, sources)
    chunks = attend(whole_tiles(q), batch.chunks, fetcher, head_dim, key_tile, stages, "prefill_attention", interpret)
    return chunks[: len(q)]


def _widening(place: Callable[..., tuple[Array, Any, Array]], sources: tuple, key_tile: int) -> Fetcher:
    """Widens the tiles of an 8-bit cache. The next keys arrive while the values are widened, and vice versa."""

    def run(head: Array, first: Array, steps: Array, both: tuple[Buffers, ...], sources: tuple, scratch: tuple) -> None:
        cache, *table = sources

        def fetch(step: Array | int, part: int) -> None:
            @pl.when(step < steps)
            def _() -> None:
                page, keys, key_head = place(first + step, head, *table)
                scratch[part].fetch(0, cache, page, keys, key_head + part)

        fetch(0, 0)
        fetch(0, 1)

        @pl.loop(0, steps)
        def _(step: Array) -> None:
            for part, buffers in enumerate(both):
                slot = buffers.wait_until_free(step)
                scratch[part].widen_into(buffers.tiles.at[slot], 0, cache.dtype)
                plgpu.barrier_arrive(buffers.ready.at[slot])
                fetch(step + 1, part)

    staging = Staging.declare(1, key_tile, sources[0].shape[-1])
    return Fetcher(run, sources, (staging, staging), registers=72)
