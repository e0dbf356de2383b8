"""Attention for one new token of each sequence. It is bound by reading the cache.

As in flash-decoding, the keys of all sequences are cut into *splits* of about equal length, enough to fill the GPU. So
a long context is spread over many multiprocessors, whatever else is in the batch. A thread block takes one KV head of
one split. The results of a sequence's splits are then merged, weighted by their log-sum-exps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Float, Int32

from qwen3vl_jax.kernels.backends.hopper.dependent_launch import launch_dependents, wait_for_inputs
from qwen3vl_jax.kernels.backends.hopper.softmax import ROWS, Ref, Softmax, key_indices, operand_smem, scores_of
from qwen3vl_jax.kernels.backends.hopper.staging import Staging
from qwen3vl_jax.kernels.backends.mosaic import Interpret
from qwen3vl_jax.kernels.backends.splits import split_contexts
from qwen3vl_jax.kernels.numerics import LOWEST
from qwen3vl_jax.kernels.ragged import PagedBatch
from qwen3vl_jax.quantisation.kv_cache import Pages, QuantisedPages

SHARED_MEMORY_KIB = 228
"""A Hopper multiprocessor's shared memory. Each thread block loses 1 KiB to CUDA, and up to 1 KiB to barriers."""


class Partials(NamedTuple):
    """Each split's attention. An unused split writes nothing, so what it holds may be NaN."""

    out: Float[Array, "splits kv_heads rows head_dim"]
    lse: Float[Array, "splits kv_heads 64"]
    """The log-sum-exps, in base two."""
    queries: Float[Array, "splits kv_heads rows head_dim"]
    """The rows that `load_queries` loaded. They are written only if the newest key is not cached."""
    first_splits: Int32[Array, " seqs"]
    split_counts: Int32[Array, " seqs"]


class _Ring(NamedTuple):
    """The tiles of keys, or of values, that are on their way from an unquantised cache."""

    tiles: Ref
    ready: Ref

    @staticmethod
    def declare(stages: int, key_tile: int, head_dim: int) -> "_Ring":
        return _Ring(operand_smem(stages, key_tile, head_dim), plgpu.Barrier(num_barriers=stages))

    def fetch(self, slot: Array, cache: Ref, page: Array, keys: Any, head: Array) -> None:
        plgpu.copy_gmem_to_smem(cache.at[page, keys, head], self.tiles.at[slot], self.ready.at[slot])

    def wait(self, slot: Array, dtype: DTypeLike) -> None:
        plgpu.barrier_wait(self.ready.at[slot])

    def operand(self, slot: Array) -> Ref:
        return self.tiles.at[slot]


class _QuantisedRing(NamedTuple):
    """The tiles on their way from an 8-bit cache. Each is dequantised when its turn comes."""

    staging: Staging
    widened: Ref

    @staticmethod
    def declare(stages: int, key_tile: int, head_dim: int) -> "_QuantisedRing":
        return _QuantisedRing(Staging.declare(stages, key_tile, head_dim), operand_smem(key_tile, head_dim))

    def fetch(self, slot: Array, cache: Ref, page: Array, keys: Any, head: Array) -> None:
        self.staging.fetch(slot, cache, page, keys, head)

    def wait(self, slot: Array, dtype: DTypeLike) -> None:
        self.staging.widen_into(self.widened, slot, dtype)

    def operand(self, slot: Array) -> Ref:
        return self.widened


def resident_thread_blocks(key_tile: int, stages: int, head_dim: int, is_quantised: bool = False) -> int:
    """Counts the thread blocks that run together on a multiprocessor, whose registers suffice for two at most."""
    # For an 8-bit cache, each stage has bits and scales, and one more buffer has the dequantised tile.
    per_key = stages * (head_dim + 4) + 2 * head_dim if is_quantised else stages * 2 * head_dim
    buffers_kib = (ROWS * 2 * head_dim + 2 * key_tile * per_key) / 1024
    return min(2, int(SHARED_MEMORY_KIB // (buffers_kib + 2)))


def decode_attention(
    q: Array, cache: Pages, batch: PagedBatch, first_page: Array, interpret: Interpret = None, **tiling: Any
) -> Array:
    """Attends from each decode's one query to its cached context. `tiling` goes to `attend_to_splits`."""
    (seqs, heads, head_dim), kv_heads = q.shape, cache.shape[2] // 2
    group = heads // kv_heads
    grouped = jnp.pad(q.reshape(seqs, kv_heads, group, head_dim), ((0, 0), (0, 0), (0, -group % 8), (0, 0)))

    def load_queries(seq: Array, head: Array, q_smem: Ref, ready: Ref, q_ref: Ref) -> None:
        plgpu.copy_gmem_to_smem(q_ref.at[seq, head], q_smem.at[pl.ds(0, grouped.shape[2])], ready)
        plgpu.barrier_wait(ready)

    partials = attend_to_splits(load_queries, (grouped,), group, cache, batch, first_page, interpret, **tiling)
    index = jnp.arange(len(partials.out) - seqs + 1)
    splits, is_used = (
        partials.first_splits[:, None] + index,
        (index < partials.split_counts[:, None])[..., None, None, None],
    )
    out = jnp.where(is_used, jnp.take(partials.out[:, :, :group], splits, 0, mode="clip"), 0)
    lse = jnp.where(is_used, jnp.take(partials.lse[:, :, :group, None], splits, 0, mode="clip"), LOWEST)
    parts = out.astype(jnp.float32), jnp.broadcast_to(lse, out.shape)
    return lax.reduce(parts, (0.0, LOWEST), _merge, [1])[0].astype(q.dtype).reshape(q.shape)


def attend_to_splits(
    load_queries: Callable[..., None],
    sources: tuple,
    query_rows: int,
    cache: Pages,
    batch: PagedBatch,
    first_page: Array,
    interpret: Any,
    *,
    multiprocessors: int,
    key_tile: int = 64,
    stages: int = 3,
    newest_is_cached: bool = True,
    starts_early: bool = False,
) -> Partials:
    """Launches the kernel that reads the cache.

    Args:
        load_queries: Takes a sequence, a KV head, shared memory, a spare barrier and `sources`. It fills the first
            `query_rows` rows of the shared memory.
        multiprocessors: The GPU's number of streaming multiprocessors.
        key_tile: The number of keys in one copy. The page size must be a multiple of it.
        stages: The number of key tiles in flight.
        newest_is_cached: If not, each sequence's last key is left out.
        starts_early: Whether to use programmatic dependent launch.
    """
    _, page_size, two_kv_heads, head_dim = cache.shape
    kv_heads, tiles_per_page = two_kv_heads // 2, page_size // key_tile
    # Copies move whole tiles of eight rows. The other rows of the matmul hold garbage, which no row of ours sees.
    rows = pl.cdiv(query_rows, 8) * 8
    is_quantised = isinstance(cache, QuantisedPages)
    resident = multiprocessors * resident_thread_blocks(key_tile, stages, head_dim, is_quantised)
    max_splits = max(1, min(resident // kv_heads, batch.pages_per_seq * tiles_per_page))
    splits, first_splits, split_counts = split_contexts(batch, key_tile, tiles_per_page, max_splits, newest_is_cached)

    def kernel(source_refs: tuple, cache_ref: Ref, pages_ref: Ref, splits_ref: Ref, page_ref: Ref, *refs: Ref) -> None:
        out_ref, lse_ref, queries_ref, q_smem, q_ready, k_ring, v_ring = refs
        launch_dependents(starts_early)
        # Not even the cache can be fetched sooner, since the table of splits is computed in the same step.
        wait_for_inputs(starts_early)
        split, head = lax.axis_index("split"), lax.axis_index("head")
        seq, first_key_tile, steps, length = (splits_ref[field, split] for field in range(4))
        first_page = page_ref[0]

        def page_of(step: Array | int) -> Array:
            return first_page + pages_ref[lax.div(first_key_tile + jnp.minimum(step, steps - 1), tiles_per_page)]

        def fetch(step: Array | int, page: Array) -> None:
            @pl.when(step < steps)
            def _() -> None:
                slot, keys = (
                    lax.rem(step, stages),
                    pl.ds(lax.rem(first_key_tile + step, tiles_per_page) * key_tile, key_tile),
                )
                k_ring.fetch(slot, cache_ref, page, keys, 2 * head)
                v_ring.fetch(slot, cache_ref, page, keys, 2 * head + 1)

        def visit(step: Array, softmax: Softmax) -> Softmax:
            # Read early, so that the page number has arrived when its slot comes free.
            slot, next_page = lax.rem(step, stages), page_of(step + stages)
            k_ring.wait(slot, cache.dtype)
            scores = scores_of(q_smem, k_ring.operand(slot))
            scores = jnp.where(key_indices(scores) < length - step * key_tile, scores, -jnp.inf)
            softmax = softmax.add(scores, head_dim, v_ring.operand(slot), lambda: v_ring.wait(slot, cache.dtype))
            fetch(step + stages, next_page)
            return softmax

        @pl.when(steps > 0)
        def attend() -> None:
            for step, page in enumerate([page_of(step) for step in range(stages)]):
                fetch(step, page)
            load_queries(seq, head, q_smem, q_ready, *source_refs)
            if not newest_is_cached:
                plgpu.copy_smem_to_gmem(q_smem.at[pl.ds(0, rows)], queries_ref.at[split, head])
            softmax = lax.fori_loop(0, steps, visit, Softmax.empty(head_dim))
            if not newest_is_cached:
                plgpu.wait_smem_to_gmem(0)
            q_smem[...] = softmax.result()
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(q_smem.at[pl.ds(0, rows)], out_ref.at[split, head])
            # A split whose only key was left out has a total of zero. Its maximum, `LOWEST`, gives it no weight.
            lse_ref[split, head] = softmax.max_score + jnp.log2(jnp.maximum(softmax.total, 0.5))
            plgpu.wait_smem_to_gmem(0)

    ring = (_QuantisedRing if is_quantised else _Ring).declare(stages, key_tile, head_dim)
    per_row = jax.ShapeDtypeStruct((splits.shape[1], kv_heads, rows, head_dim), jnp.bfloat16)
    out, lse, queries = plgpu.kernel(
        kernel,
        out_type=(per_row, jax.ShapeDtypeStruct((splits.shape[1], kv_heads, ROWS), jnp.float32), per_row),
        scratch_types=[operand_smem(ROWS, head_dim), plgpu.Barrier(), ring, ring],
        grid=(splits.shape[1], kv_heads),
        grid_names=("split", "head"),
        kernel_name="decode_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=interpret,
    )(sources, cache, batch.pages, splits, first_page.reshape(1))
    return Partials(out, lse, queries, first_splits, split_counts)


def _merge(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
    """Merges two pairs of a result and its log-sum-exp. As a reduction this is one launch; a softmax takes four."""
    max_score = jnp.maximum(one[1], other[1])
    weight, other_weight = jnp.exp2(one[1] - max_score), jnp.exp2(other[1] - max_score)
    total = weight + other_weight
    return (one[0] * weight + other[0] * other_weight) / total, max_score + jnp.log2(total)
