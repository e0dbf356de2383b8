"""Attention for one new token of each sequence. It is bound by reading the cache.

A block of threads takes one KV head of one *split* of a sequence's context, so a single long sequence still fills the
card. The splits' results are then weighted by their log-sum-exps.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from qwen3vl_jax.kernels.gpu.softmax import ROWS, Ref, Softmax, key_numbers, operand_smem, scores_of
from qwen3vl_jax.kernels.ragged import PagedBatch

KEY_BLOCK, STAGES = 64, 3
"""With the queries these take 112 KiB of shared memory, so that two blocks of threads fit on a multiprocessor."""
RESIDENT = 2 * 132
"""How many blocks of threads an H100 runs at once."""


def decode_attention(q: Array, cache: Array, batch: PagedBatch, first_page: Array, interpret: Any = None) -> Array:
    seqs, heads, head_dim = q.shape
    page_size, kv_heads = cache.shape[1], cache.shape[2] // 2
    group, per_page = heads // kv_heads, page_size // KEY_BLOCK
    # Copies move whole tiles of eight rows. The other rows of the product hold garbage, which no row of ours sees.
    rows = pl.cdiv(group, 8) * 8
    splits = max(1, min(RESIDENT // (seqs * kv_heads), len(batch.pages) // seqs))

    def kernel(q_ref: Ref, cache_ref: Ref, pages_ref: Ref, starts_ref: Ref, lengths_ref: Ref, *refs: Ref) -> None:
        first_page_ref, out_ref, lse_ref, q_smem, k_smem, v_smem, lse_smem, q_ready, k_ready, v_ready = refs
        seq, head, split = lax.axis_index("seq"), lax.axis_index("head"), lax.axis_index("split")
        plgpu.copy_gmem_to_smem(q_ref.at[seq, head], q_smem.at[pl.ds(0, rows)], q_ready)
        length, table_start, first_page = lengths_ref[seq], starts_ref[seq], first_page_ref[0]
        blocks = lax.div(length + KEY_BLOCK - 1, KEY_BLOCK)
        first_block = lax.div(blocks * split, splits)
        steps = lax.div(blocks * (split + 1), splits) - first_block

        def page_of(step: Array | int) -> Array:
            block = jnp.maximum(jnp.minimum(first_block + step, blocks - 1), 0)
            return first_page + pages_ref[jnp.minimum(table_start + lax.div(block, per_page), len(batch.pages) - 1)]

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
            scores = jnp.where(key_numbers(scores) < length - (first_block + step) * KEY_BLOCK, scores, -jnp.inf)
            softmax = softmax.add(scores, head_dim, v_smem.at[slot], lambda: plgpu.barrier_wait(v_ready.at[slot]))
            fetch(step + STAGES, next_page)
            return softmax

        for step, page in enumerate([page_of(step) for step in range(STAGES)]):
            fetch(step, page)
        plgpu.barrier_wait(q_ready)
        softmax = lax.fori_loop(0, steps, visit, Softmax.empty(head_dim))
        q_smem[...] = softmax.result()
        lse_smem[...] = softmax.peak + jnp.log2(jnp.maximum(softmax.total, 0.5))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(q_smem.at[pl.ds(0, rows)], out_ref.at[seq, head, split])
        plgpu.copy_smem_to_gmem(lse_smem.at[pl.ds(0, rows)], lse_ref.at[seq, head, split])
        plgpu.wait_smem_to_gmem(0)

    blocks, ready = operand_smem(STAGES, KEY_BLOCK, head_dim), plgpu.Barrier(num_barriers=STAGES)
    out, lse = plgpu.kernel(
        kernel,
        out_type=(
            jax.ShapeDtypeStruct((seqs, kv_heads, splits, rows, head_dim), q.dtype),
            jax.ShapeDtypeStruct((seqs, kv_heads, splits, rows), jnp.float32),
        ),
        scratch_types=[
            *(operand_smem(ROWS, head_dim), blocks, blocks, plgpu.SMEM((ROWS,), jnp.float32)),
            *(plgpu.Barrier(), ready, ready),
        ],
        grid=(seqs, splits, kv_heads),
        grid_names=("seq", "split", "head"),
        kernel_name="decode_attention",
        compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
        interpret=interpret,
    )(
        jnp.pad(q.reshape(seqs, kv_heads, group, head_dim), ((0, 0), (0, 0), (0, rows - group), (0, 0))),
        cache,
        batch.pages,
        batch.page_starts,
        batch.lengths if batch.chunks is None else jnp.where(jnp.arange(seqs) < batch.num_decodes, batch.lengths, 0),
        first_page.reshape(1),
    )
    weights = jnp.exp2(lse - lse.max(2, keepdims=True))[..., :group, None]
    return ((out[..., :group, :] * weights).sum(2) / weights.sum(2)).astype(q.dtype).reshape(q.shape)
