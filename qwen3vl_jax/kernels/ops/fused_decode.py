"""All that a decode step does between the qkv projection and the output projection."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from qwen3vl_jax.kernels.example_arrays import as_argument, normal
from qwen3vl_jax.kernels.norm_rotary import NormRotary, rotate
from qwen3vl_jax.kernels.operation import KernelExample, Operation
from qwen3vl_jax.kernels.ops.paged_attention import PAGED_ATTENTION, paged_example, workload_contexts
from qwen3vl_jax.kernels.ragged import PagedBatch
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.quantisation.kv_cache import Pages, QuantisedPages, write_tokens

if TYPE_CHECKING:
    from qwen3vl_jax.kernels.dispatch import Kernels


def write_and_attend(
    kernels: "Kernels",
    q: Array,
    k: Array,
    v: Array,
    norm_rotary: NormRotary,
    cache: Pages,
    batch: PagedBatch,
    first_page: Array,
) -> tuple[Array, Pages]:
    """Norms and rotates q and k, writes k and v to the cache, and attends. Returns the result and the cache."""
    q, cache = write_keys(q, k, v, norm_rotary, cache, batch, first_page)
    return kernels[PAGED_ATTENTION](q, cache, batch, first_page), cache


def write_keys(
    q: Array, k: Array, v: Array, norm_rotary: NormRotary, cache: Pages, batch: PagedBatch, first_page: Array
) -> tuple[Array, Pages]:
    """Does all of `write_and_attend` but the attention. Returns the queries and the cache."""
    if isinstance(cache, QuantisedPages):
        norm_rotary = norm_rotary.with_even_keys()
    q, k = norm_rotary(q, k)
    pages, page_size = cache.shape[:2]
    slots, new = jnp.asarray(batch.slot_mapping), lax.collapse(jnp.stack([k, v], axis=2), 1, 3)
    if len(new) == 1:
        # XLA turns a scatter of one row into a selection between whole caches, which a CPU then carries out.
        slots, new = jnp.append(slots, -1), jnp.concatenate([new, new])
    page = jnp.where(slots < 0, pages, first_page + slots // page_size)
    return q, write_tokens(cache, page, slots % page_size, new)


def fused_example(
    cached: Sequence[int], new: Sequence[int], heads: int, kv_heads: int, dtype: DTypeLike, **options: Any
) -> tuple:
    """Makes arguments of `write_and_attend`. `options` go to `paged_example`.

    Each new key points along its query, so that a missed or misplaced key changes the result even in a long context.
    """
    q, cache, *context = paged_example(cached, new, heads, kv_heads, dtype, **options)
    rng, (tokens, _, head_dim) = np.random.default_rng(1), q.shape
    k = q[:, :: heads // kv_heads] + normal(rng, dtype, tokens, kv_heads, head_dim, scale=2)
    angles = rng.uniform(0, 2 * np.pi, (tokens, 1, 1, head_dim // 2)) * [[-1], [1]]
    q_weight, k_weight = rng.uniform(0.5, 1.5, (2, head_dim)).astype(dtype)
    cos, sin = (as_argument(function(angles, dtype=np.float32)) for function in (np.cos, np.sin))
    v, norm_rotary = normal(rng, dtype, *k.shape), NormRotary(q_weight, k_weight, cos, sin, 1e-6)
    if isinstance(cache, QuantisedPages):
        k, v = jax.device_get(_representable(k, v, norm_rotary, cache.dtype))
    return (3 * q).astype(dtype), k, v, norm_rotary, cache, *context


@partial(jax.jit, static_argnums=3)
def _representable(k: Array, v: Array, norm_rotary: NormRotary, cache_dtype: DTypeLike) -> tuple[Array, Array]:
    """Moves keys and values so that they reach an 8-bit cache far from any rounding boundary.

    Otherwise two right kernels that differ in the last bit could store numbers that are a whole FP8 step apart.
    """
    even = norm_rotary.with_even_keys()
    keys, values = QuantisedPages.of(jnp.stack([even(k, k)[1], v]), cache_dtype)[jnp.arange(2)]
    return (rotate(keys, even.cos, -even.sin) / even.k_weight).astype(k.dtype), values.astype(v.dtype)


def example_at(shapes: KernelShapes, cached: list[int], new: list[int], **sizes: int) -> KernelExample:
    """Makes an example of `write_and_attend` with a model's heads and cache type."""
    cache: dict[str, Any] = {"head_dim": shapes.config.text.head_dim, "cache_dtype": shapes.cache_dtype}
    return KernelExample(
        fused_example(cached, new, shapes.heads, shapes.kv_heads, shapes.dtype, **sizes, **cache), donated=4
    )


def _examples(shapes: KernelShapes) -> list[KernelExample]:
    # The first context has more splits than the merge loads at once.
    return [example_at(shapes, [2600, *[1500] * 4, 128, 0], [1] * 7, seqs=8)]


def _workloads(shapes: KernelShapes) -> list[KernelExample]:
    contexts = workload_contexts(shapes)
    return [example_at(shapes, contexts, [1] * len(contexts), seqs=32)]


FUSED_DECODE = Operation(
    "fused_decode", write_and_attend, KernelShapes.describe_heads, _examples, _workloads, is_composite=True
)
