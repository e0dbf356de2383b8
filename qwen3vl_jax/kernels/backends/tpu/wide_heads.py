"""Paged attention on a TPU over a bfloat16 cache whose heads are wider than 128.

A page interleaves the heads, so one head is read with a stride, and Mosaic compiles that only for a buffer of exactly
128 lanes. JAX's `ragged_paged_attention` therefore lowers for such heads, but does not compile. Here each 128 channels
of a page are copied into a buffer of their own.
"""

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas import tpu as pltpu

from qwen3vl_jax.kernels.backends.tpu.paged import PageReader, Ref, attend_to_pages
from qwen3vl_jax.kernels.backends.tpu.ranges import LANES
from qwen3vl_jax.kernels.ragged import PagedBatch


def paged_attention(
    q: Array,
    cache: Array,
    batch: PagedBatch,
    first_page: Array,
    interpret: pltpu.InterpretParams | bool = False,
    **tiling: int,
) -> Array:
    """Takes the arguments of its namesake in `kernels.ops`. `tiling` goes to `attend_to_pages`."""
    _, page_size, two_kv_heads, head_dim = cache.shape

    def load_words(pages: Ref, head: int) -> Array:
        """Returns 32-bit words, each with a key's channel in its low half and the value's in its high half."""
        shape = pages.shape[0] * page_size * two_kv_heads, LANES
        # The interpreter can neither reshape nor bitcast a reference.
        words = (
            pltpu.bitcast(pages[...].reshape(shape), jnp.uint32)
            if interpret
            else pages.reshape(shape).bitcast(jnp.uint32)
        )
        return words[head :: two_kv_heads // 2, :]

    def read(buffers: list[Ref], slot: Array, head: int) -> list[tuple[Array, Array | float]]:
        words = jnp.concatenate([load_words(buffer.at[slot], head) for buffer in buffers], axis=1)
        # A bfloat16 is the high half of the float32 with the same value.
        halves = words << 16, words & jnp.uint32(0xFFFF0000)
        return [(pltpu.bitcast(half, jnp.float32).astype(q.dtype), 1.0) for half in halves]

    parts = [(cache, jnp.s_[:, :, start : start + LANES]) for start in range(0, head_dim, LANES)]
    reader = PageReader("wide_paged_attention", cache.shape, parts, read)
    return attend_to_pages(q, reader, batch, first_page, interpret, **tiling)
