"""Gated DeltaNet's chunked form on the tensor cores, in the two steps of `backends/delta_chunks.py`.

The first launch solves all chunks at once. In the second, a thread block keeps one strip of one value head's matrix in
its registers, and takes it through a sequence's chunks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from qwen3vl_jax.kernels.backends.delta_chunks import DeltaChunks, Solved, Spans, decodes_then_chunks
from qwen3vl_jax.kernels.backends.hopper.delta_decode import STRIP, WIDTH, delta_decode
from qwen3vl_jax.kernels.backends.hopper.softmax import ROWS, Ref, multiply_add, operand_smem, scores_of
from qwen3vl_jax.kernels.backends.hopper.streaming import WGMMA, swizzled_smem
from qwen3vl_jax.kernels.backends.mosaic import Interpret, store
from qwen3vl_jax.kernels.gated_delta import DeltaState

HALVES = [pl.ds(start, ROWS) for start in range(0, WIDTH, ROWS)]
"""The tensor cores yield 64 rows at a time, so a key's channels are taken in two halves."""


def delta_prefill(
    *arguments: Any, interpret: Interpret = None, stages: int = 2, lanes: int = 8
) -> tuple[Array, DeltaState]:
    """Takes the arguments of its namesake in `kernels.ops`.

    Args:
        stages: The number of chunks in flight.
        lanes: How many sequences run side by side.
    """
    recur = partial(_recur, interpret=interpret, stages=stages, lanes=lanes)
    return decodes_then_chunks(partial(delta_decode, interpret=interpret), recur, ROWS, *arguments)


def _solve(chunks: DeltaChunks, interpret: Any) -> Solved:
    """Does the work of `solve_chunks`. A thread block takes one value head of one chunk.

    The inverse needs more precision than bfloat16 has. No entry exceeds one, so float16 serves.
    """
    (count, heads, *_), dtype = chunks.v.shape, chunks.k.dtype

    def kernel(refs: Any, reads_ref: Ref, writes_ref: Ref, *scratch: Ref) -> None:
        q, k, operand, decayed_keys, ready = scratch
        chunk, head = lax.axis_index("chunk"), lax.axis_index("head")
        for source, smem in ((refs.q, q), (refs.k, k)):
            plgpu.copy_gmem_to_smem(source.at[chunk, lax.div(head, heads // chunks.k.shape[1])], smem, ready)
        row, column = _indices(0), _indices(1)
        owners, beta, log_before = refs.owners.at[chunk], refs.beta.at[chunk, head], refs.log_before.at[chunk, head]
        row_owners, row_logs = _along(owners, 0), _along(log_before, 0)
        # With nothing between them, the compiler merges two loads of one array, and then finds no layout for both.
        plgpu.barrier_wait(ready)
        sees = (row_owners == _along(owners, 1)) & (row >= column)
        decay = jnp.exp(jnp.where(sees, row_logs - _along(log_before, 1), -jnp.inf))
        scores = (scores_of(q, k) * decay).astype(operand.dtype)
        lower = scores_of(k, k) * decay * _along(beta, 0)

        def between(block: Array | int) -> Array:
            """Negates the entries that lie between two diagonal blocks of this size, and drops the others."""
            return jnp.where((row > column) & ((row ^ column) >= block) & ((row ^ column) < 2 * block), -lower, 0)

        def join(level: Array, inverse: Array) -> Array:
            """Doubles the size of the diagonal blocks that have been inverted."""
            _publish(operand, between(1 << level))
            product = multiply_add(_zeros(), inverse.astype(operand.dtype), operand)
            _publish(operand, inverse)
            return multiply_add(inverse, product.astype(operand.dtype), operand)

        inverse = lax.fori_loop(1, ROWS.bit_length() - 1, join, jnp.where(row == column, 1, between(1)))
        _publish(operand, inverse)
        store(reads_ref.at[chunk, head], (multiply_add(_zeros(), scores, operand) * _along(beta, 1)).astype(dtype))
        for half in HALVES:
            _publish(decayed_keys, k[:, half].astype(jnp.float32) * _along(refs.log_after.at[chunk, head], 0, jnp.exp))
            writes = multiply_add(_zeros(), operand.transpose((1, 0)), decayed_keys) * _along(beta, 0)
            store(writes_ref.at[chunk, head, :, half], writes.astype(dtype))

    return Solved(
        *plgpu.kernel(
            kernel,
            out_type=tuple(jax.ShapeDtypeStruct((count, heads, ROWS, width), dtype) for width in (ROWS, WIDTH)),
            scratch_types=[
                *[operand_smem(ROWS, WIDTH)] * 2,
                *[swizzled_smem((ROWS, ROWS), jnp.float16)] * 2,
                plgpu.Barrier(num_arrivals=2),
            ],
            grid=(count, heads),
            grid_names=("chunk", "head"),
            kernel_name="delta_solve",
            compiler_params=plgpu.CompilerParams(approx_math=True),
            interpret=interpret,
        )(chunks)
    )


def _recur(
    chunks: DeltaChunks, pool: Array, spans: Spans, interpret: Any, stages: int, lanes: int
) -> tuple[Array, Array]:
    (spans, live), heads, dtype = spans.live_first(), chunks.v.shape[1], chunks.k.dtype
    lanes = min(lanes, len(spans.counts))

    def kernel(refs: DeltaChunks, solved: Solved, spans_ref: Ref, live_ref: Ref, pool_ref: Ref, *rest: Ref) -> None:
        out_ref, ring, ready, state_smem, errors_smem, by_row = rest
        lane, head, columns = (
            lax.axis_index("lane"),
            lax.axis_index("head"),
            pl.ds(lax.axis_index("strip") * STRIP, STRIP),
        )
        key_head = lax.div(head, heads // chunks.k.shape[1])

        def run_sequence(turn: Array) -> None:
            source, target, start, count = (spans_ref[field, turn * lanes + lane] for field in range(4))
            first_chunk, end_chunk = lax.div(start, ROWS), lax.div(start + count - 1, ROWS) + 1

            def fetch(chunk: Array) -> None:
                @pl.when(chunk < end_chunk)
                def _() -> None:
                    sources: list[Ref] = [ref.at[chunk, key_head] for ref in (refs.q, refs.k)]
                    sources += [refs.v.at[chunk, head, :, columns], *(ref.at[chunk, head] for ref in solved)]
                    slot = lax.rem(chunk, stages)
                    for tile, smem in zip(sources, ring, strict=True):
                        plgpu.copy_gmem_to_smem(tile, smem.at[slot], ready.at[slot])

            def write(chunk: Array, result: Array, first: Array, end: Array) -> None:
                """Other thread blocks write the rows of a chunk's other sequences."""
                pl.when(end - first == ROWS)(lambda: store(out_ref.at[chunk, head, :, columns], result))

                @pl.when(end - first < ROWS)
                def some_rows() -> None:
                    store(by_row, result)
                    plgpu.commit_smem()

                    @pl.loop(first, end)
                    def each_row(row: Array) -> None:
                        plgpu.copy_smem_to_gmem(
                            by_row.at[pl.ds(row, 1)], out_ref.at[chunk, head, pl.ds(row, 1), columns]
                        )

                    plgpu.wait_smem_to_gmem(0)

            def run_chunk(chunk: Array, state: list[Array]) -> list[Array]:
                first, end = jnp.maximum(start - chunk * ROWS, 0), jnp.minimum(start + count - chunk * ROWS, ROWS)
                carried = _along(refs.log_before.at[chunk, head], 0, jnp.exp)
                decay, slot = jnp.exp(refs.log_before[chunk, head, end - 1]), lax.rem(chunk, stages)
                q, k, v, reads, writes = (smem.at[slot] for smem in ring)
                for half, values in zip(HALVES, state, strict=True):
                    _publish(state_smem.at[half], values)
                plgpu.barrier_wait(ready.at[slot])
                errors = v[...].astype(jnp.float32) - carried * multiply_add(_zeros(), k, state_smem)
                _publish(errors_smem, jnp.where((_indices(0) >= first) & (_indices(0) < end), errors, 0))
                result = multiply_add(carried * multiply_add(_zeros(), q, state_smem), reads, errors_smem)
                write(chunk, result.astype(dtype), first, end)
                state = [
                    multiply_add(decay * values, writes.at[:, half].transpose((1, 0)), errors_smem)
                    for half, values in zip(HALVES, state, strict=True)
                ]
                plgpu.commit_smem()  # Orders every warp's reads before the copies that refill the slot.
                fetch(chunk + stages)
                return state

            def read() -> list[Array]:
                return [
                    plgpu.load(pool_ref.at[source, head, x, columns], layout=WGMMA, optimized=False) for x in HALVES
                ]

            for step in range(stages):
                fetch(first_chunk + step)
            state = lax.cond(source >= 0, read, lambda: [_zeros() for _ in HALVES])
            state = lax.fori_loop(first_chunk, end_chunk, run_chunk, state)

            @pl.when(target >= 0)
            def keep() -> None:
                for half, values in zip(HALVES, state, strict=True):
                    store(pool_ref.at[target, head, half, columns], values)

        pl.loop(0, lax.div(live_ref[0] + lanes - 1 - lane, lanes))(run_sequence)

    pool_ref = jax.new_ref(pool)
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(chunks.v.shape, dtype),
        scratch_types=[
            [operand_smem(stages, ROWS, width) for width in (WIDTH, WIDTH, STRIP, ROWS, WIDTH)],
            plgpu.Barrier(num_arrivals=5, num_barriers=stages),
            operand_smem(WIDTH, STRIP),
            operand_smem(ROWS, STRIP),
            plgpu.SMEM((ROWS, STRIP), dtype),
        ],
        grid=(lanes, heads, WIDTH // STRIP),
        grid_names=("lane", "head", "strip"),
        kernel_name="delta_prefill",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )(chunks, _solve(chunks, interpret), jnp.stack(spans), live.reshape(1), pool_ref)
    return out, jax.freeze(pool_ref)


def _zeros() -> Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, ROWS), jnp.float32), WGMMA)


def _indices(axis: int) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, (ROWS, ROWS), axis), WGMMA)


def _along(ref: Ref, axis: int, function: Callable[[Array], Array] = lambda x: x) -> Array:
    """Loads a value for each token, applies `function`, and lays the results along one axis of a square."""
    values = plgpu.load(ref, layout=WGMMA.reduce(1 - axis), optimized=False)
    return lax.broadcast_in_dim(function(values), (ROWS, ROWS), [axis])


def _publish(operand: Ref, values: Array) -> None:
    """Puts values where the tensor cores can read them."""
    operand[...] = values.astype(operand.dtype)
    plgpu.commit_smem()
