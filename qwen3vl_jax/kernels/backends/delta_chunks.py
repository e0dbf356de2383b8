"""Gated DeltaNet's chunked form over a step's packed tokens, as the accelerators' back ends share it.

Chunks are cut from the step's tokens without regard to where sequences start, so none is padded. All that does not
depend on a state is computed for all chunks at once. A back end then takes each sequence through the chunks that it
touches. `gated_delta.py` has the same arithmetic for one sequence, wholly in float32. Here the states, the inverses
and all sums are float32, and the other operands of matmuls, such as the keys, have the model's dtype.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Float32, Int32

from qwen3vl_jax.kernels.gated_delta import (
    DeltaInputs,
    DeltaState,
    DeltaWeights,
    convolve,
    gated_norm,
    invert_unit_lower,
    split_heads,
)
from qwen3vl_jax.kernels.numerics import einsum
from qwen3vl_jax.kernels.ops.delta_decode import DeltaOutput
from qwen3vl_jax.kernels.ragged import StateBatch, put_rows, take_rows
from qwen3vl_jax.kernels.tiled_attention import in_tiles


class DeltaChunks(NamedTuple):
    """The inputs of the delta rule. They are zero for tokens of no sequence."""

    q: Float[Array, "chunks key_heads size key_dim"]
    k: Float[Array, "chunks key_heads size key_dim"]
    v: Float[Array, "chunks value_heads size value_dim"]
    beta: Float32[Array, "chunks value_heads size"]
    log_before: Float32[Array, "chunks value_heads size"]
    """The log of the decay from the sequence's first token in the chunk up to and including this one."""
    log_after: Float32[Array, "chunks value_heads size"]
    """The log of the decay over the sequence's later tokens in the chunk."""
    owners: Int32[Array, "chunks size"]
    """Each token's sequence, or -1."""


class Solved(NamedTuple):
    """What a token's *error* does, which is its value less the incoming state's prediction of it.

    Both arrays have the chunk's inverse multiplied in. Where keys repeat, as on a plain background, the terms of those
    products nearly cancel, and an inverse in bfloat16 would put the results off by 5%.
    """

    reads: Float[Array, "chunks value_heads size size"]
    """How much of each error a query reads. It is lower triangular, with a block for each sequence."""
    writes: Float[Array, "chunks value_heads size key_dim"]
    """The key under which each error is added to the sequence's outgoing state."""


class Spans(NamedTuple):
    """The sequences to advance. Their rows count from the start of the whole pool, or are -1."""

    sources: Int32[Array, " seqs"]
    targets: Int32[Array, " seqs"]
    starts: Int32[Array, " seqs"]
    counts: Int32[Array, " seqs"]

    @staticmethod
    def of(batch: StateBatch, first_row: Array, is_chosen: Bool[Array, " seqs"]) -> "Spans":
        """Gives the sequences that are not chosen no tokens and no rows. In a step of decodes each has one token."""
        starts, counts = (jnp.arange(len(is_chosen)), 1) if batch.counts is None else (batch.starts, batch.counts)
        counts = jnp.where(is_chosen, counts, 0)
        sources, targets = (
            jnp.where((counts > 0) & (x >= 0), first_row + x, -1) for x in (batch.sources, batch.targets)
        )
        return Spans(sources, targets, jnp.asarray(starts), counts)

    def live_first(self) -> tuple["Spans", Int32[Array, ""]]:
        """Moves the sequences that have tokens to the front, in order, and counts them."""
        order = jnp.argsort(self.counts == 0, stable=True)
        return Spans(*(x[order] for x in self)), (self.counts > 0).sum()

    def chunk_range(self, size: int) -> tuple[Int32[Array, " seqs"], Int32[Array, " seqs"]]:
        """Returns each sequence's first chunk, and how many it touches."""
        first = self.starts // size
        return first, jnp.where(self.counts > 0, (self.starts + self.counts - 1) // size + 1 - first, 0)

    def leading_tokens(self, width: int, tokens: int) -> Int32[Array, "seqs width"]:
        """Returns the indices of each sequence's first tokens. Those that it lacks are `tokens`, out of bounds."""
        return jnp.where(jnp.arange(width) < self.counts[:, None], self.starts[:, None] + jnp.arange(width), tokens)


Recur = Callable[[DeltaChunks, Array, Spans], tuple[Float[Array, "chunks value_heads size value_dim"], Array]]
"""Runs the delta rule on the pool's matrices. Its results for tokens of no sequence may be anything."""


def advance_in_chunks(
    recur: Recur, size: int, inputs: DeltaInputs, weights: DeltaWeights, pool: DeltaState, spans: Spans, out: Array
) -> tuple[DeltaOutput, DeltaState]:
    """Advances the sequences in chunks of `size` tokens, and puts their results into `out`."""
    tokens = len(inputs.qkvz)
    offsets = jnp.arange(tokens)[:, None] - spans.starts
    owners = jnp.where((offsets >= 0) & (offsets < spans.counts), jnp.arange(len(spans.counts)), -1).max(1)
    mixed, window = _convolve_packed(inputs.qkvz, weights.conv, pool.window, spans)
    result, matrices = recur(_in_chunks(mixed, inputs.ba, weights, owners, size), pool.matrices, spans)
    result = gated_norm(lax.collapse(result.swapaxes(1, 2), 0, 2)[:tokens], inputs.qkvz, weights)
    return jnp.where(owners[:, None, None] >= 0, result, out), DeltaState(matrices, window)


def decodes_then_chunks(
    decode: Callable[..., tuple[DeltaOutput, DeltaState]],
    recur: Recur,
    size: int,
    inputs: DeltaInputs,
    weights: DeltaWeights,
    pool: DeltaState,
    batch: StateBatch,
    first_row: Array,
) -> tuple[DeltaOutput, DeltaState]:
    """Does the work of `delta_prefill` with a back end's two kernels."""
    seqs = len(batch.sources)
    out, pool = decode(jax.tree.map(lambda x: x[:seqs], inputs), weights, pool, batch, first_row)
    out = jnp.pad(out, ((0, len(inputs.qkvz) - len(out)), (0, 0), (0, 0)))
    spans = Spans.of(batch, first_row, jnp.arange(seqs) >= batch.num_decodes[0])
    return advance_in_chunks(recur, size, inputs, weights, pool, spans, out)


def _convolve_packed(qkvz: Array, conv: Array, windows: Array, spans: Spans) -> tuple[Array, Array]:
    """Convolves the tokens as one sequence, and then replaces each sequence's first results, which see its window."""
    x, width = qkvz[..., : conv.shape[-1]], windows.shape[2]
    old, leading = take_rows(windows, spans.sources).swapaxes(1, 2).astype(x.dtype), spans.leading_tokens(width, len(x))
    history = jnp.concatenate([old, take_rows(x, leading)], axis=1)
    mixed = convolve(jnp.pad(x, ((width, 0), (0, 0), (0, 0))), conv, None).astype(x.dtype)
    mixed = put_rows(mixed, leading, jax.vmap(partial(convolve, conv=conv, offsets=None))(history))

    last = spans.counts[:, None] - width + jnp.arange(width)
    kept = jnp.take_along_axis(old, (last + width)[..., None, None], axis=1, mode="clip")
    new = jnp.where(last[..., None, None] < 0, kept, take_rows(x, spans.starts[:, None] + last))
    return mixed, put_rows(windows, spans.targets, new.swapaxes(1, 2))


def _in_chunks(mixed: Array, ba: Array, weights: DeltaWeights, owners: Array, size: int) -> DeltaChunks:
    dtype, is_real = mixed.dtype, owners >= 0
    mixed, ba = (jnp.where(is_real[:, None, None], x, 0).astype(jnp.float32) for x in (mixed, ba))
    q, k, *by_value_head = split_heads(mixed, ba, weights, is_real)
    q, k, v, beta, log_decay = (
        in_tiles(x, size).swapaxes(1, 2) for x in (q, k, *(lax.collapse(x, 1, 3) for x in by_value_head))
    )
    owners = in_tiles(owners + 1, size) - 1
    is_same = (owners[:, :, None] == owners[:, None])[:, None]
    logs = (jnp.where(x, log_decay[:, :, None], 0).sum(-1) for x in (jnp.tril(is_same), jnp.triu(is_same, 1)))
    return DeltaChunks(q.astype(dtype), k.astype(dtype), v.astype(dtype), beta, *logs, owners=owners)  # type: ignore[misc]


def solve_chunks(chunks: DeltaChunks) -> Solved:
    q, k, v, beta, log_before, log_after, owners = chunks
    sees = jnp.tril(owners[:, :, None] == owners[:, None])[:, None]
    # Masked first, since the exponential overflows above the diagonal.
    decay = jnp.exp(jnp.where(sees, log_before[..., None] - log_before[..., None, :], -jnp.inf))
    shared = v.shape[1] // k.shape[1]
    kk, qk = (einsum("chik,chjk->chij", x, k).repeat(shared, axis=1) * decay for x in (k, q))
    inverse = invert_unit_lower(beta[..., None] * kk) * beta[..., None, :]
    writes = einsum("chij,chik->chjk", inverse, jnp.exp(log_after)[..., None] * k.repeat(shared, axis=1))
    return Solved(einsum("chij,chjk->chik", qk, inverse).astype(k.dtype), writes.astype(k.dtype))


def advance_one_chunk(
    matrix: Float32[Array, "key_dim value_dim"],
    qkv: tuple[Array, Array, Array],
    solved: Solved,
    log_before: Float32[Array, "size #value_dim"],
    is_own: Bool[Array, "size #value_dim"],
) -> tuple[Float32[Array, "key_dim value_dim"], Float32[Array, "size value_dim"]]:
    """Takes one value head of one sequence through a chunk. Only the results of its own tokens mean anything."""
    (q, k, v), carried = qkv, jnp.exp(log_before)
    from_k, from_q = (carried * einsum("ik,kv->iv", x, matrix.astype(k.dtype)) for x in (k, q))
    errors = jnp.where(is_own, v - from_k, 0).astype(k.dtype)
    out, written = from_q + einsum("ij,jv->iv", solved.reads, errors), einsum("jk,jv->kv", solved.writes, errors)
    # The decay only grows, so its least factor is that of the sequence's last token.
    return jnp.where(is_own, carried, 1).min(0, keepdims=True) * matrix + written, out
