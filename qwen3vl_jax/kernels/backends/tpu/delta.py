"""The TPU's Pallas kernels for Gated DeltaNet. A grid step takes a few key heads of one sequence.

The pool of matrices stays in HBM, and the kernels copy each state in and out themselves, since a sequence may have no
row to read or none to write. XLA moves the convolution's small windows, whose three rows fill no tile.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from qwen3vl_jax.kernels.backends.delta_chunks import (
    DeltaChunks,
    Solved,
    Spans,
    advance_one_chunk,
    decodes_then_chunks,
    solve_chunks,
)
from qwen3vl_jax.kernels.gated_delta import DeltaInputs, DeltaState, DeltaWeights, l2_norm
from qwen3vl_jax.kernels.norm_rotary import rms_norm
from qwen3vl_jax.kernels.ragged import StateBatch, put_rows, take_rows

WIDTH = 128
"""The size of a head, and of a chunk: the lanes of a vector register."""
SLOTS = 3
"""A decode step fetches one block of states and writes another back while it works on a third."""

Ref = Any


def delta_decode(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    pool: DeltaState,
    batch: StateBatch,
    first_row: Array,
    interpret: pltpu.InterpretParams | bool = False,
    *,
    key_heads: int = 4,
) -> tuple[Array, DeltaState]:
    """Takes the arguments of its namesake in `kernels.ops`. A grid step takes up to `key_heads` key heads."""
    (all_heads, taps, channels), tokens, shared = weights.conv.shape, len(inputs.qkvz), inputs.ba.shape[-1] // 2
    group = math.gcd(key_heads, all_heads)
    groups, heads = all_heads // group, group * shared
    spans = Spans.of(batch, first_row, jnp.arange(len(batch.sources)) < batch.num_decodes[0])
    old_windows = take_rows(pool.window, spans.sources[:tokens])
    history = jnp.concatenate([old_windows, inputs.qkvz[:, :, None, :channels]], axis=2)

    def kernel(sources: Ref, targets: Ref, history_ref: Ref, z_ref: Ref, ba_ref: Ref, *refs: Ref) -> None:
        conv_ref, a_log_ref, dt_bias_ref, norm_ref, _, out_ref, pool_ref, states, semaphores = refs
        step, steps = pl.program_id(0), pl.num_programs(0)

        def transfer(step: Array, is_write: bool, action: Callable) -> None:
            row, slot = (targets if is_write else sources)[lax.div(jnp.clip(step, 0, steps - 1), groups)], step % SLOTS

            @pl.when((step >= 0) & (step < steps) & (row >= 0))
            def _() -> None:
                ends = pool_ref.at[row, pl.ds(lax.rem(step, groups) * heads, heads)], states.at[slot]
                action(pltpu.make_async_copy(*(ends[::-1] if is_write else ends), semaphores.at[slot]))

        pl.when(step == 0)(lambda: transfer(step, False, _start))
        transfer(step + 1 - SLOTS, True, _wait)
        transfer(step + 1, False, _start)

        mixed = jax.nn.silu(sum(history_ref[tap] * conv_ref[tap] for tap in range(taps)))
        q, k = l2_norm(_head(mixed, 0)) * WIDTH**-0.5, l2_norm(_head(mixed, 1))
        ba, z, a_log, dt_bias = ba_ref[...], z_ref[...], a_log_ref[...], dt_bias_ref[...]
        betas = [jax.nn.sigmoid(_in_lanes(ba, index)) for index in range(shared)]
        rates = [jax.nn.softplus(_in_lanes(ba, shared + index) + _in_lanes(dt_bias, index)) for index in range(shared)]
        decays = [jnp.exp(-jnp.exp(_in_lanes(a_log, index)) * rate) for index, rate in enumerate(rates)]

        transfer(step, False, _wait)
        state = states.at[step % SLOTS]
        pl.when(sources[lax.div(step, groups)] < 0)(lambda: _clear(state))
        for member in range(group):
            row = slice(member, member + 1)
            query, key = _as_columns(q[row]), _as_columns(k[row])
            for index in range(shared):
                head = member * shared + index
                matrix = decays[index][row] * state[head]
                update = betas[index][row] * (_head(mixed, 2 + index)[row] - (matrix * key).sum(0, keepdims=True))
                state[head] = matrix = matrix + key * update
                normed = rms_norm((matrix * query).sum(0, keepdims=True), norm_ref[...], weights.eps)
                out_ref[head : head + 1, :] = normed * jax.nn.silu(_head(z, index)[row])
        transfer(step, True, _start)

        @pl.when(step == steps - 1)
        def drain() -> None:
            for back in range(SLOTS - 1):
                transfer(step - back, True, _wait)

    def of_token(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda step, *_: (step, *[0] * len(shape)))

    def of_layer(*shape: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda step, *_: (lax.rem(step, groups), *[0] * len(shape)))

    def by_group(x: Array, *shape: int) -> Array:
        return x.astype(jnp.float32).reshape(-1, group, *shape)

    by_token = (
        by_group(history, taps, channels).swapaxes(1, 2),
        by_group(inputs.qkvz[..., channels:], shared * WIDTH),
        by_group(inputs.ba, 2 * shared),
    )
    conv = by_group(weights.conv, taps, channels).swapaxes(1, 2)
    by_layer = conv, by_group(weights.a_log, shared), by_group(weights.dt_bias, shared)
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    out, matrices = pl.pallas_call(
        kernel,
        out_shape=(jax.ShapeDtypeStruct((tokens * groups, heads, WIDTH), jnp.float32), _like(pool.matrices)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(jnp.maximum(batch.num_decodes[0] * groups, 1),),
            in_specs=[
                *(of_token(*x.shape[1:]) for x in by_token),
                *(of_layer(*x.shape[1:]) for x in by_layer),
                pl.BlockSpec((1, WIDTH), lambda *_: (0, 0)),
                in_hbm,
            ],
            out_specs=(of_token(heads, WIDTH), in_hbm),
            scratch_shapes=[pltpu.VMEM((SLOTS, heads, WIDTH, WIDTH), jnp.float32), pltpu.SemaphoreType.DMA((SLOTS,))],
        ),
        input_output_aliases={9: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        name="delta_decode",
        interpret=interpret,
    )(spans.sources, spans.targets, *by_token, *by_layer, weights.norm.astype(jnp.float32)[None], pool.matrices)
    # The results after the last decode were not written.
    out = jnp.where(spans.counts[:tokens, None, None] > 0, out.reshape(tokens, -1, WIDTH), 0).astype(inputs.qkvz.dtype)
    return out, DeltaState(matrices, put_rows(pool.window, spans.targets[:tokens], history[:, :, 1:]))


def delta_prefill(
    *arguments: Any, interpret: pltpu.InterpretParams | bool = False, key_heads: int = 4
) -> tuple[Array, DeltaState]:
    """Takes the arguments of its namesake in `kernels.ops`. XLA solves the chunks, and a kernel carries the states."""
    decode, recur = (
        partial(delta_decode, interpret=interpret),
        partial(_recur, interpret=interpret, key_heads=key_heads),
    )
    return decodes_then_chunks(decode, recur, WIDTH, *arguments)


def _recur(chunks: DeltaChunks, matrices: Array, spans: Spans, interpret: Any, key_heads: int) -> tuple[Array, Array]:
    """A grid step is a *visit* of one sequence to one chunk. The state stays in vector memory between its visits."""
    group, shared = math.gcd(key_heads, chunks.k.shape[1]), chunks.v.shape[1] // chunks.k.shape[1]
    heads, (first_chunks, chunk_counts) = group * shared, spans.chunk_range(WIDTH)
    ends, visits = jnp.cumsum(chunk_counts), jnp.arange(len(chunks.v) + len(chunk_counts))
    visitors = jnp.minimum((visits[:, None] >= ends).sum(1), len(ends) - 1)
    visited = jnp.minimum((first_chunks + chunk_counts - ends)[visitors] + visits, len(chunks.v) - 1)

    def kernel(visited_ref: Ref, visitors_ref: Ref, spans_ref: Ref, q_ref: Ref, k_ref: Ref, *refs: Ref) -> None:
        v_ref, reads_ref, writes_ref, logs_ref, _, out_ref, pool_ref, state = refs
        own_heads, visit = pl.ds(pl.program_id(0) * heads, heads), pl.program_id(1)
        source, target, start, count = (spans_ref[field, visitors_ref[visit]] for field in range(4))
        first = start - visited_ref[visit] * WIDTH
        pl.when((first >= 0) & (source >= 0))(lambda: pltpu.sync_copy(pool_ref.at[source, own_heads], state))
        pl.when((first >= 0) & (source < 0))(lambda: _clear(state))

        @pl.loop(0, group)
        def each_key_head(member: Array) -> None:
            token = lax.broadcasted_iota(jnp.int32, (WIDTH, WIDTH), 0)
            is_own = (token >= first) & (token < first + count)
            for head in (member * shared + index for index in range(shared)):
                qkv, solved = (q_ref[member], k_ref[member], v_ref[head]), Solved(reads_ref[head], writes_ref[head])
                state[head], result = advance_one_chunk(state[head], qkv, solved, _as_columns(logs_ref[head]), is_own)
                # The block stays in vector memory while the chunk's sequences visit it.
                out_ref[head] = jnp.where(is_own, result, out_ref[head].astype(jnp.float32)).astype(out_ref.dtype)

        is_last = first + count <= WIDTH
        pl.when(is_last & (target >= 0))(lambda: pltpu.sync_copy(state, pool_ref.at[target, own_heads]))

    def of_chunk(heads: int, rows: int = WIDTH) -> pl.BlockSpec:
        return pl.BlockSpec((None, heads, rows, WIDTH), lambda group, visit, visited, *_: (visited[visit], group, 0, 0))

    logs, in_hbm = chunks.log_before[:, :, None], pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        kernel,
        out_shape=(_like(chunks.v), _like(matrices)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=(chunks.k.shape[1] // group, jnp.maximum(ends[-1], 1)),
            in_specs=[*[of_chunk(group)] * 2, *[of_chunk(heads)] * 3, of_chunk(heads, 1), in_hbm],
            out_specs=(of_chunk(heads), in_hbm),
            scratch_shapes=[pltpu.VMEM((heads, WIDTH, WIDTH), jnp.float32)],
        ),
        input_output_aliases={9: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        name="delta_prefill",
        interpret=interpret,
    )(visited, visitors, jnp.stack(spans), chunks.q, chunks.k, chunks.v, *solve_chunks(chunks), logs, matrices)


def _start(copy: Any) -> None:
    copy.start()


def _wait(copy: Any) -> None:
    copy.wait()


def _clear(ref: Ref) -> None:
    ref[...] = jnp.zeros(ref.shape, ref.dtype)


def _like(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _head(x: Array, index: int) -> Array:
    return x[:, index * WIDTH : (index + 1) * WIDTH]


def _in_lanes(x: Array, column: int) -> Array:
    return jnp.broadcast_to(x[:, column : column + 1], (len(x), WIDTH))


def _as_columns(row: Array) -> Array:
    """Makes a square in which every column is the given row."""
    return jnp.broadcast_to(row, (WIDTH, WIDTH)).T
