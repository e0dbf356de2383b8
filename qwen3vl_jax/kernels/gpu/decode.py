"""Attention for one new token of each sequence. It is bound by reading the cache.

The live keys of all sequences are cut into *splits* of about equal length, enough of them to fill the card, so one long
context is shared out whoever its neighbours are. A block of threads takes one KV head of one split. A sequence's splits
are then weighted by their log-sum-exps.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Int32

from qwen3vl_jax.kernels.gpu.softmax import ROWS, Ref, Softmax, key_numbers, operand_smem, scores_of
from qwen3vl_jax.kernels.ragged import PagedBatch
from qwen3vl_jax.kernels.xla import LOWEST

KEY_BLOCK, STAGES = 64, 3
"""With the queries these take 112 KiB of shared memory, so that two blocks of threads fit on a multiprocessor.

The limit for two is 113 KiB with the barriers, and any further buffer is rounded up to 1 KiB.
"""
RESIDENT = 2 * 132
"""How many blocks of threads an H100 runs at once."""


def decode_attention(q: Array, cache: Array, batch: PagedBatch, first_page: Array, interpret: Any = None) -> Array:
    seqs, heads, head_dim = q.shape
    page_size, kv_heads = cache.shape[1], cache.shape[2] // 2
    group, per_page = heads // kv_heads, page_size // KEY_BLOCK
    # Copies move whole tiles of eight rows. The other rows of the product hold garbage, which no row of ours sees.
    rows = pl.cdiv(group, 8) * 8
    most = max(1, min(RESIDENT // kv_heads, batch.pages_per_seq * per_page))
    splits, first_splits, split_counts = _split(batch, per_page, most)

    def kernel(q_ref: Ref, cache_ref: Ref, pages_ref: Ref, splits_ref: Ref, first_page_ref: Ref, *refs: Ref) -> None:
        split, head = lax.axis_index("split"), lax.axis_index("head")
        seq, first_block, length = (splits_ref[field, split] for field in range(3))
        first_page = first_page_ref[0]
        pl.when(length > 0)(
            lambda: attend(q_ref.at[seq, head], cache_ref, pages_ref, first_page, first_block, length, *refs)
        )

    def attend(
        q_ref: Ref, cache_ref: Ref, pages_ref: Ref, first_page: Array, first_block: Array, length: Array, *refs: Ref
    ) -> None:
        out_ref, lse_ref, q_smem, k_smem, v_smem, q_ready, k_ready, v_ready = refs
        split, head = lax.axis_index("split"), lax.axis_index("head")
        plgpu.copy_gmem_to_smem(q_ref, q_smem.at[pl.ds(0, rows)], q_ready)
        steps = lax.div(length + KEY_BLOCK - 1, KEY_BLOCK)

        def page_of(step: Array | int) -> Array:
            return first_page + pages_ref[lax.div(first_block + jnp.minimum(step, steps - 1), per_page)]

        def fetch(step: Array | int, page: Array) -> None:
            @pl.when(step < steps)
            def _() -> None:
                slot, keys = lax.rem(step, STAGES), pl.ds(lax.rem(first_block + step, per_page) * KEY_BLOCK, KEY_BLOCK)
                plgpu.copy_gmem_to_smem(cache_ref.at[page, keys, 2 * head], k_smem.at[slot], k_ready.at[slot])
                plgpu.copy_gmem_to_smem(cache_ref.at[page, keys, 2 * head + 1], v_smem.at[slot], v_ready.at[slot])

        def visit(step: Array, softmax: Softmax) -> Softmax:
            # Read early, so that the page number has arrived when its slot comes free.
            slot, next_page = lax.rem(step, STAGES), page_of(step + STAGES)
            plgpu.barrier_wait(k_ready.at[slot])
            scores = scores_of(q_smem, k_smem.at[slot])
            scores = jnp.where(key_numbers(scores) < length - step * KEY_BLOCK, scores, -jnp.inf)
            softmax = softmax.add(scores, head_dim, v_smem.at[slot], lambda: plgpu.barrier_wait(v_ready.at[slot]))
            fetch(step + STAGES, next_page)
            return softmax

        for step, page in enumerate([page_of(step) for step in range(STAGES)]):
            fetch(step, page)
        plgpu.barrier_wait(q_ready)
        softmax = lax.fori_loop(0, steps, visit, Softmax.empty(head_dim))
        q_smem[...] = softmax.result()
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(q_smem.at[pl.ds(0, rows)], out_ref.at[split, head])
        lse_ref[split, head] = softmax.peak + jnp.log2(softmax.total)
        plgpu.wait_smem_to_gmem(0)

    blocks, ready = operand_smem(STAGES, KEY_BLOCK, head_dim), plgpu.Barrier(num_barriers=STAGES)
    out, lse = plgpu.kernel(
        kernel,
        out_type=(
            jax.ShapeDtypeStruct((splits.shape[1], kv_heads, rows, head_dim), q.dtype),
            jax.ShapeDtypeStruct((splits.shape[1], kv_heads, ROWS), jnp.float32),
        ),
        scratch_types=[operand_smem(ROWS, head_dim), blocks, blocks, plgpu.Barrier(), ready, ready],
        grid=(splits.shape[1], kv_heads),
        grid_names=("split", "head"),
        kernel_name="decode_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=interpret,
    )(
        jnp.pad(q.reshape(seqs, kv_heads, group, head_dim), ((0, 0), (0, 0), (0, rows - group), (0, 0))),
        cache,
        batch.pages,
        splits,
        first_page.reshape(1),
    )
    own, is_own = (
        first_splits[:, None] + jnp.arange(most),
        (jnp.arange(most) < split_counts[:, None])[..., None, None, None],
    )
    # An unused split writes nothing, so what it holds may be NaN.
    out = jnp.where(is_own, jnp.take(out[:, :, :group], own, 0, mode="clip"), 0)
    lse = jnp.where(is_own, jnp.take(lse[:, :, :group, None], own, 0, mode="clip"), LOWEST)
    parts = out.astype(jnp.float32), jnp.broadcast_to(lse, out.shape)
    return lax.reduce(parts, (0.0, LOWEST), _merge, [1])[0].astype(q.dtype).reshape(q.shape)


def _merge(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
    """Two results with their log-sum-exps. As one reduction this is one launch, where a softmax takes four."""
    peak = jnp.maximum(one[1], other[1])
    weight, other_weight = jnp.exp2(one[1] - peak), jnp.exp2(other[1] - peak)
    total = weight + other_weight
    return (one[0] * weight + other[0] * other_weight) / total, peak + jnp.log2(total)


def _split(batch: PagedBatch, per_page: int, most: int) -> tuple[Int32[Array, "3 splits"], Array, Array]:
    """Each split's sequence, first key block along the page table and count of keys; and each sequence's splits.

    No sequence gets more than `most`. This is the same in every layer, so the compiler works it out once a step.
    """
    seqs = len(batch.lengths)
    lengths = jnp.where(jnp.arange(seqs) < batch.num_decodes, batch.lengths, 0)
    size = jnp.maximum(pl.cdiv(pl.cdiv(lengths, KEY_BLOCK).sum(), most), 1)
    counts = pl.cdiv(lengths, size * KEY_BLOCK)
    firsts, split = jnp.cumsum(counts) - counts, jnp.arange(most + seqs - 1)
    seq = (firsts <= split[:, None]).sum(1) - 1
    skipped = (split - firsts[seq]) * size
    keys = jnp.clip(lengths[seq] - skipped * KEY_BLOCK, 0, size * KEY_BLOCK)
    return jnp.stack([seq, jnp.asarray(batch.page_starts)[seq] * per_page + skipped, keys]), firsts, counts
