"""Gated DeltaNet in the forms of plain XLA that suit an accelerator: many sequences at once, and short loops."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from qwen3vl_jax.kernels.backends.delta_chunks import (
    DeltaChunks,
    Spans,
    advance_in_chunks,
    advance_one_chunk,
    solve_chunks,
)
from qwen3vl_jax.kernels.gated_delta import DeltaInputs, DeltaState, DeltaWeights, gated_delta
from qwen3vl_jax.kernels.ops.delta_decode import DeltaOutput
from qwen3vl_jax.kernels.ragged import StateBatch, put_rows, take_rows

SHORT = 16
"""Sequences with at most this many tokens, such as drafts, are advanced side by side."""

Carry = tuple[DeltaOutput, DeltaState]


def delta_decode(
    inputs: DeltaInputs, weights: DeltaWeights, pool: DeltaState, batch: StateBatch, first_row: Array
) -> Carry:
    """Has no loop, so the step stays one CUDA graph. The new states pass through a temporary array."""
    spans = Spans.of(batch, first_row, jnp.arange(len(batch.sources)) < batch.num_decodes[0])
    out, pool = _side_by_side(jax.tree.map(lambda x: x[:, None], inputs), weights, pool, spans)
    return jnp.where(spans.counts[:, None, None] > 0, out[:, 0], 0), pool


def delta_prefill(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    pool: DeltaState,
    batch: StateBatch,
    first_row: Array,
    *,
    chunk: int = 128,
    group: int = 16,
) -> Carry:
    """Takes the short sequences `group` at a time, and then the others through chunks of `chunk` tokens."""
    counts, tokens = jnp.asarray(batch.counts), len(inputs.qkvz)

    def advance_short(is_chosen: Array, width: int, carry: Carry) -> Carry:
        spans, live = Spans.of(batch, first_row, is_chosen).live_first()

        def advance_group(index: Array, carry: Carry) -> Carry:
            seqs = index * group + jnp.arange(min(group, len(counts)))
            members = Spans(
                *(x.at[seqs].get(mode="fill", fill_value=fill) for x, fill in zip(spans, (-1, -1, 0, 0), strict=True))
            )
            rows = members.leading_tokens(width, tokens)
            group_inputs = jax.tree.map(partial(take_rows, rows=rows), inputs)
            result, pool = _side_by_side(group_inputs, weights, carry[1], members)
            return put_rows(carry[0], rows, result), pool

        return lax.fori_loop(0, -(-live // group), advance_group, carry)

    out = jnp.zeros((tokens, len(weights.a_log), len(weights.norm)), inputs.qkvz.dtype)
    out, pool = advance_short(counts == 1, 1, (out, pool))
    out, pool = advance_short((counts > 1) & (counts <= SHORT), SHORT, (out, pool))
    return advance_in_chunks(_recur, chunk, inputs, weights, pool, Spans.of(batch, first_row, counts > SHORT), out)


def _side_by_side(inputs: DeltaInputs, weights: DeltaWeights, pool: DeltaState, spans: Spans) -> Carry:
    """Advances all the sequences at once. `inputs` and the results have a leading axis of sequences."""
    states = jax.tree.map(partial(take_rows, rows=spans.sources), pool)
    out, states = jax.vmap(gated_delta, (0, None, 0, 0))(inputs, weights, states, spans.counts)
    return out, jax.tree.map(lambda x, new: put_rows(x, spans.targets, new), pool, states)


def _recur(chunks: DeltaChunks, matrices: Array, spans: Spans) -> tuple[Array, Array]:
    (_, heads, size, _), solved = chunks.v.shape, solve_chunks(chunks)
    (spans, live), advance_heads = spans.live_first(), jax.vmap(advance_one_chunk, (0, 0, 0, 0, None))
    first_chunks, chunk_counts = spans.chunk_range(size)

    def run_sequence(seq: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        def run_chunk(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (out, state), (chunk, solution) = carry, jax.tree.map(lambda x: x[index], (chunks, solved))
            offsets = index * size + jnp.arange(size)[:, None] - spans.starts[seq]
            in_sequence = (offsets >= 0) & (offsets < spans.counts[seq])
            qkv = tuple(x.repeat(heads // len(x), axis=0) for x in (chunk.q, chunk.k, chunk.v))
            state, result = advance_heads(state, qkv, solution, chunk.log_before[..., None], in_sequence)
            result = jnp.where(in_sequence, result.astype(out.dtype), out[index])
            return lax.dynamic_update_index_in_dim(out, result, index, 0), state

        (out, matrices), first = carry, first_chunks[seq]
        state = take_rows(matrices, spans.sources[seq, None])[0]
        out, state = lax.fori_loop(first, first + chunk_counts[seq], run_chunk, (out, state))
        return out, put_rows(matrices, spans.targets[seq, None], state[None])

    return lax.fori_loop(0, live, run_sequence, (jnp.zeros_like(chunks.v), matrices))
