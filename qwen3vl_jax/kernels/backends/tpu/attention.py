"""Paged attention on a TPU, through the kernel that JAX ships."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

from qwen3vl_jax.kernels.ragged import PagedBatch


def paged_attention(
    q: Array,
    cache: Array,
    batch: PagedBatch,
    first_page: Array,
    kernel: Callable[..., Array] = ragged_paged_attention,
    *,
    keys: int = 1024,
    prefill_queries: int = 32,
) -> Array:
    """Calls JAX's `ragged_paged_attention` with our batch, converted to its page table.

    The kernel reads up to `keys` keys at a time. In a step with prefill chunks it takes `prefill_queries` queries at a
    time. Tests replace `kernel`, which JAX cannot interpret on a CPU.
    """
    (tokens, _, head_dim), (_, page_size, two_kv_heads, _) = q.shape, cache.shape
    pages_per_seq = batch.pages_per_seq
    keys_per_tile = min(keys, 2**21 // (two_kv_heads * head_dim * cache.itemsize))
    page_table = jnp.take(batch.pages, batch.page_starts[:-1, None] + jnp.arange(pages_per_seq), mode="clip")
    # The kernel names no precision for its matmuls, and without one a TPU rounds float32 to bfloat16.
    with jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else None):
        # The kernel starts a copy for its first sequence whether or not there is one, so an idle shard gets a dummy.
        out = kernel(
            q,
            cache,
            jnp.maximum(batch.lengths, 1),
            first_page + page_table,
            jnp.maximum(batch.query_starts, jnp.arange(len(batch.query_starts)) > 0),
            jnp.maximum(jnp.count_nonzero(batch.lengths), 1).reshape(1),
            sm_scale=head_dim**-0.5,
            # The kernel's default tile sizes need an attached TPU. These sizes fit a v4's 16 MiB of vector memory.
            num_kv_pages_per_block=max(1, min(pages_per_seq, keys_per_tile // page_size)),
            num_queries_per_block=min(tokens, 8 if batch.chunks is None else prefill_queries),
        )
    return jnp.where((batch.slot_mapping >= 0)[:, None, None], out, 0)
