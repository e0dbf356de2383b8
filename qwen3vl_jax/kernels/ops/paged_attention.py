"""Causal attention over the paged KV cache, for decodes and prefill chunks alike.

Letters in einsums: k keys, h KV heads, g queries per KV head, d head size, w pages, s sequences.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int32

from qwen3vl_jax.kernels.example_arrays import normal
from qwen3vl_jax.kernels.numerics import LOWEST, einsum
from qwen3vl_jax.kernels.operation import KernelExample, Operation
from qwen3vl_jax.kernels.ragged import PagedBatch, offsets
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.kernels.tiled_attention import KeyLoader, attend_in_tiles, empty_softmax
from qwen3vl_jax.quantisation.kv_cache import Pages, QuantisedPages


def paged_attention(
    q: Float[Array, "tokens heads head_dim"],
    cache: Pages,
    batch: PagedBatch,
    first_page: Int32[Array, ""],
    tile_size: int = 256,
) -> Float[Array, "tokens heads head_dim"]:
    """Attends causally over the paged KV cache.

    The batch's page numbers count from `first_page`.
    """
    page_size, kv_heads = cache.shape[1], cache.shape[2] // 2
    seqs = len(batch.lengths)

    def gather(index: Array) -> tuple[Array, Array]:
        pages = cache[first_page + jnp.take(batch.pages, index, mode="clip")]
        pages = pages.reshape(len(index), page_size, kv_heads, 2, -1).astype(q.dtype)
        return pages[:, :, :, 0], pages[:, :, :, 1]

    decodes = _decode(
        q[:seqs], gather, batch, kv_heads, page_size, window=-(-tile_size * min(2 * seqs, 16) // page_size)
    )
    if batch.chunks is None:
        return decodes
    window = -(-tile_size // page_size)

    def load_keys(index: Array) -> tuple[Array, Array]:
        k, v = gather(index * window + jnp.arange(window))
        return lax.collapse(k, 0, 2), lax.collapse(v, 0, 2)

    chunks, _ = attend_in_tiles(q, load_keys, batch.chunks, kv_heads, min(tile_size, len(q)), window * page_size)
    # `chunks` is zero on the decodes' tokens, and `decodes` is zero on the chunks' tokens.
    return chunks.at[:seqs].add(decodes)


def _decode(q: Array, gather: KeyLoader, batch: PagedBatch, kv_heads: int, page_size: int, window: int) -> Array:
    """Attends for the decodes, reading `window` pages of the page table at a time, whichever sequences own them."""
    seqs, _, head_dim = q.shape
    grouped = q.reshape(seqs, kv_heads, -1, head_dim)
    page_starts, lengths = jnp.asarray(batch.page_starts), jnp.asarray(batch.lengths)
    live = page_starts[batch.num_decodes[0]]

    def visit(step: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        max_score, total, acc = state
        index = step * window + jnp.arange(window)
        owns = (page_starts[:-1, None] <= index) & (index < jnp.minimum(page_starts[1:, None], live))
        seq = owns.argmax(0)
        filled = jnp.where(index < live, lengths[seq] - (index - page_starts[seq]) * page_size, 0)
        k, v = gather(index)
        scores = einsum("whgd,wkhd->whgk", grouped[seq], k) * head_dim**-0.5
        scores = jnp.where(jnp.arange(page_size) < filled[:, None, None, None], scores, -jnp.inf)
        new_max = jnp.maximum(max_score, jnp.where(owns[..., None, None], scores.max(-1), LOWEST).max(1))
        weights, rescale = jnp.exp(scores - new_max[seq][..., None]), jnp.exp(max_score - new_max)
        values = einsum("whgk,wkhd->whgd", weights.astype(v.dtype), v)
        owns = owns.astype(jnp.float32)
        total = total * rescale + einsum("sw,whg->shg", owns, weights.sum(-1))
        return new_max, total, acc * rescale[..., None] + einsum("sw,whgd->shgd", owns, values)

    _, total, acc = lax.fori_loop(0, -(-live // window), visit, empty_softmax(grouped.shape))
    return (acc / jnp.maximum(total, 1)[..., None]).reshape(q.shape).astype(q.dtype)


def paged_example(
    cached: Sequence[int],
    new: Sequence[int],
    heads: int,
    kv_heads: int,
    dtype: DTypeLike,
    *,
    seqs: int,
    tokens: int | None = None,
    head_dim: int = 128,
    page_size: int = 128,
    cache_dtype: DTypeLike | None = None,
) -> tuple:
    """Makes arguments of `paged_attention`. The pages are shuffled, and follow three pages of another layer."""
    rng = np.random.default_rng(0)
    counts = [-(-(old + added) // page_size) for old, added in zip(cached, new, strict=True)]
    table = [row.tolist() for row in np.split(rng.permutation(sum(counts)), offsets(counts)[1:-1])]
    batch = PagedBatch.build(
        table, cached, new, page_size=page_size, pages_per_seq=max(counts, default=1), seqs=seqs, tokens=tokens
    )
    cache = normal(rng, dtype, 4 + sum(counts), page_size, 2 * kv_heads, head_dim)
    if cache_dtype:
        # Tokens and heads of different sizes, so that a scale which is taken from the wrong place shows.
        sizes = rng.uniform(0.3, 1.3, (*cache.shape[:-1], 1)).astype(np.float32)
        cache = jax.device_get(jax.jit(QuantisedPages.of, static_argnums=1)(cache * sizes, cache_dtype))
    return normal(rng, dtype, tokens or seqs, heads, head_dim), cache, batch, np.asarray(3, np.int32)


def workload_contexts(shapes: KernelShapes) -> list[int]:
    """Returns the lengths of one long context among shorter ones, none of which ends at a page boundary."""
    shares = np.array([16, *np.linspace(0.5, 1.5, 30)])
    tokens = shapes.workload_elements / (2 * shapes.kv_heads * shapes.config.text.head_dim)
    return np.minimum((shares / shares.sum() * tokens).astype(int) | 2, 65_534).tolist()


def _example(shapes: KernelShapes, cached: list[int], new: list[int], **sizes: int) -> KernelExample:
    options: dict[str, Any] = {**sizes, "head_dim": shapes.config.text.head_dim, "cache_dtype": shapes.cache_dtype}
    return KernelExample(paged_example(cached, new, shapes.heads, shapes.kv_heads, shapes.dtype, **options))


def _examples(shapes: KernelShapes) -> list[KernelExample]:
    return [_example(shapes, [700] * 4 + [0, 530], [1] * 4 + [70, 33], seqs=8, tokens=128)]


def _workloads(shapes: KernelShapes) -> list[KernelExample]:
    contexts = workload_contexts(shapes)
    prefill = _example(shapes, [900, 4000, 0], [1, 1500, 540], seqs=8, tokens=2048)
    return [prefill, _example(shapes, contexts, [1] * len(contexts), seqs=32)]


PAGED_ATTENTION = Operation("paged_attention", paged_attention, KernelShapes.describe_heads, _examples, _workloads)
