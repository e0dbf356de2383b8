"""All that a decode step does between Gated DeltaNet's input projections and its output projection."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int32

from qwen3vl_jax.config import LinearAttentionConfig
from qwen3vl_jax.kernels.example_arrays import as_argument, normal
from qwen3vl_jax.kernels.gated_delta import DeltaInputs, DeltaState, DeltaWeights, gated_delta
from qwen3vl_jax.kernels.operation import KernelExample, Operation
from qwen3vl_jax.kernels.ragged import StateBatch, offsets, padded
from qwen3vl_jax.kernels.shapes import KernelShapes

DeltaOutput = Float[Array, "tokens value_heads value_dim"]


def read_state(pool: DeltaState, first_row: Int32[Array, ""], row: Int32[Array, ""]) -> DeltaState:
    """Returns a row of the pool, or zeros for -1."""
    state = jax.tree.map(lambda x: jnp.where(row < 0, 0, x[first_row + jnp.maximum(row, 0)]), pool)
    # If this read were fused with the write that follows it, the compiler would copy the whole pool.
    return lax.optimization_barrier(state)


def write_state(pool: DeltaState, first_row: Int32[Array, ""], row: Int32[Array, ""], state: DeltaState) -> DeltaState:
    """Writes a row of the pool in place, unless it is -1."""
    index = first_row + jnp.maximum(row, 0)
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(x, jnp.where(row < 0, x[index], new), index, 0), pool, state
    )


def delta_decode(
    inputs: DeltaInputs, weights: DeltaWeights, pool: DeltaState, batch: StateBatch, first_row: Int32[Array, ""]
) -> tuple[DeltaOutput, DeltaState]:
    """Advances each of the batch's decodes by its token, in a layer whose rows of `pool` start at `first_row`.

    Returns the tokens' results, with zeros after the decodes, and the pool.
    """
    sources, targets = jnp.asarray(batch.sources), jnp.asarray(batch.targets)

    def advance(seq: Array, carry: tuple[Array, DeltaState]) -> tuple[Array, DeltaState]:
        out, pool = carry
        token = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, seq, 1), inputs)
        result, state = gated_delta(token, weights, read_state(pool, first_row, sources[seq]), 1)
        return lax.dynamic_update_slice_in_dim(out, result, seq, 0), write_state(pool, first_row, targets[seq], state)

    out = jnp.zeros((len(inputs.qkvz), len(weights.a_log), len(weights.norm)), inputs.qkvz.dtype)
    return lax.fori_loop(0, batch.num_decodes[0], advance, (out, pool))


def delta_example(
    sizes: LinearAttentionConfig,
    counts: Sequence[int],
    dtype: DTypeLike,
    *,
    seqs: int,
    tokens: int | None = None,
    gap: int = 0,
    is_in_place: bool = True,
) -> tuple:
    """Makes arguments of `delta_prefill`, or of `delta_decode` if `tokens` is left out.

    The second sequence starts from zeros, and the third one's state is discarded. The fourth, and without
    `is_in_place` every one, writes another row than it reads. `gap` unused tokens follow each that is no decode.
    """
    rng, (matrices, window), heads = np.random.default_rng(0), sizes.state_shapes, sizes.value_heads
    (key_heads, _, channels), shared = window, heads // sizes.key_heads
    # Rounding errors would be magnified by queries that are orthogonal to keys, or by gates that pass few channels.
    qkvz = normal(rng, np.float32, tokens or seqs, key_heads, channels + shared * sizes.value_dim)
    qkvz[..., : 2 * sizes.key_dim] += 0.5
    qkvz[..., channels:] += 2
    inputs = qkvz.astype(dtype), normal(rng, dtype, len(qkvz), key_heads, 2 * shared)
    conv = rng.uniform(0.1, 0.9, (key_heads, sizes.conv_taps, channels))
    # The heads remember from a few tokens to a few hundred.
    small = conv, rng.permutation(np.linspace(-5, -1, heads)), rng.uniform(-1, 1, heads)
    taps, a_log, dt_bias, norm = (
        as_argument(x.astype(np.float32)) for x in (*small, rng.uniform(0.5, 1.5, sizes.value_dim))
    )
    weights = DeltaWeights(taps, a_log, dt_bias, norm, eps=1e-6)

    index = np.arange(len(counts))
    is_moved = (index == 3) | (not is_in_place)
    rows = rng.permutation(len(counts) + is_moved.sum())
    sources = rows[: len(counts)]
    targets = np.where(is_moved, rows[len(counts) - 1 + is_moved.cumsum()], sources)
    decodes = int(np.cumprod(np.equal(counts, 1)).sum())
    sources, targets = (padded(np.where(index == seq, -1, x), seqs, -1) for seq, x in ((1, sources), (2, targets)))
    batch = StateBatch(sources, targets, np.asarray([decodes], np.int32))
    if tokens:
        starts = offsets(np.add(counts, gap * (index >= decodes)))
        batch = replace(batch, starts=padded(starts[:-1], seqs, starts[-1]), counts=padded(counts, seqs))
    # The first row belongs to another layer.
    pool = normal(rng, np.float32, 1 + len(rows), *matrices), normal(rng, dtype, 1 + len(rows), *window)
    return DeltaInputs(*inputs), weights, DeltaState(*pool), batch, np.int32(1)


def delta_example_at(shapes: KernelShapes, counts: Sequence[int], **options: Any) -> KernelExample:
    """Makes an example with one device's share of a model's heads."""
    assert shapes.delta_sizes is not None
    return KernelExample(delta_example(shapes.delta_sizes, counts, shapes.dtype, **options), donated=2)


def _examples(shapes: KernelShapes) -> list[KernelExample]:
    return [delta_example_at(shapes, [1] * 5, seqs=6)]


def _workloads(shapes: KernelShapes) -> list[KernelExample]:
    # A timed call is repeated on the pool that it returns, and must give the same result each time.
    return [delta_example_at(shapes, [1] * seqs, seqs=seqs, is_in_place=False) for seqs in (1, 32)]


DELTA_DECODE = Operation("delta_decode", delta_decode, KernelShapes.describe_delta_heads, _examples, _workloads)
