"""All that a decode step does between Gated DeltaNet's projections, in one launch. It is bound by moving the states.

A thread block takes one key head of one sequence, and so is the only one to read and write that head's window. Its
value heads' matrices arrive in *strips* of 64 columns, since no column depends on another.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from qwen3vl_jax.kernels.backends.hopper.dependent_launch import launch_dependents, wait_for_inputs
from qwen3vl_jax.kernels.backends.hopper.softmax import Ref, broadcast_rows
from qwen3vl_jax.kernels.backends.hopper.streaming import WGMMA, swizzled_smem
from qwen3vl_jax.kernels.backends.mosaic import Interpret, store
from qwen3vl_jax.kernels.gated_delta import L2_EPS, DeltaInputs, DeltaState, DeltaWeights
from qwen3vl_jax.kernels.ragged import StateBatch

WIDTH, STRIP = 128, 64
"""The size of a head, which gives a warpgroup one thread for each channel, and the columns in a strip of its matrix."""


def delta_decode(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    pool: DeltaState,
    batch: StateBatch,
    first_row: Array,
    interpret: Interpret = None,
    *,
    stages: int = 3,
) -> tuple[Array, DeltaState]:
    """Takes the arguments of its namesake in `kernels.ops`. Up to `stages` strips are in flight."""
    (key_heads, taps, channels), shared, dtype = weights.conv.shape, inputs.ba.shape[-1] // 2, inputs.qkvz.dtype
    strips = 2 * shared
    stages = min(stages, strips)

    def kernel(input_refs: DeltaInputs, weight_refs: Ref, rows: Ref, pool_refs: Ref, out_ref: Ref, *rest: Ref) -> None:
        ring, ready, mixed_smem, result_smem = rest
        launch_dependents(not interpret)
        wait_for_inputs(not interpret)
        seq, group = lax.axis_index("seq"), lax.axis_index("group")
        source, target, decodes, first = rows[0][seq], rows[1][seq], rows[2][0], rows[3][0]

        def strip_of(row: Array, strip: Array | int) -> Ref:
            head, columns = group * shared + lax.div(strip, 2), pl.ds(lax.rem(strip, 2) * STRIP, STRIP)
            return pool_refs.matrices.at[first + row, head, :, columns]

        def fetch(strip: Array | int) -> None:
            @pl.when((source >= 0) & (strip < strips))
            def _() -> None:
                slot = lax.rem(strip, stages)
                plgpu.copy_gmem_to_smem(strip_of(source, strip), ring.at[slot], ready.at[slot])

        def convolve() -> None:
            """Moves the window on, and leaves the normed query and key and the values in shared memory."""
            window = lax.cond(
                source >= 0,
                lambda: [pool_refs.window[first + source, group, tap] for tap in range(taps - 1)],
                lambda: [jnp.zeros(channels, pool.window.dtype)] * (taps - 1),
            )
            history = [*window, input_refs.qkvz[seq, group, pl.ds(0, channels)].astype(pool.window.dtype)]
            terms = [x.astype(jnp.float32) * weight_refs.conv[group, tap] for tap, x in enumerate(history)]
            mixed_smem[...] = _silu(sum(terms[1:], terms[0]))

            @pl.when(target >= 0)
            def _() -> None:
                for tap, x in enumerate(history[1:]):
                    pool_refs.window[first + target, group, tap] = x

            for part, factor in enumerate((WIDTH**-0.5, 1.0)):
                x = mixed_smem[pl.ds(part * WIDTH, WIDTH)]
                mixed_smem[pl.ds(part * WIDTH, WIDTH)] = x * (lax.rsqrt((x * x).sum() + L2_EPS) * factor)

        def advance(index: Array) -> None:
            head = group * shared + index
            b, a = (input_refs.ba[seq, group, offset + index].astype(jnp.float32) for offset in (0, shared))
            a_log, dt_bias = (ref[head].astype(jnp.float32) for ref in (weight_refs.a_log, weight_refs.dt_bias))
            beta, decay = 1 / (1 + jnp.exp(-b)), jnp.exp(-jnp.exp(a_log) * _softplus(a + dt_bias))
            z = input_refs.qkvz[seq, group, pl.ds(channels + index * WIDTH, WIDTH)].astype(jnp.float32)
            q, k = (_load(mixed_smem.at[pl.ds(start, WIDTH)], WGMMA.reduce(1)) for start in (0, WIDTH))

            @pl.loop(0, 2)
            def each_strip(half: Array) -> None:
                strip = 2 * index + half
                matrix = decay * _arrived(
                    ring.at[lax.rem(strip, stages)], ready.at[lax.rem(strip, stages)], source >= 0
                )
                plgpu.commit_smem()  # Orders every warp's reads before the copy that refills the slot.
                fetch(strip + stages)
                v = _load(mixed_smem.at[pl.ds(2 * WIDTH + strip * STRIP, STRIP)], WGMMA.reduce(0))
                update = beta * (v - (matrix * broadcast_rows(k, matrix)).sum(axis=0))
                matrix += broadcast_rows(k, matrix) * lax.broadcast_in_dim(update, matrix.shape, [1])
                pl.when(target >= 0)(lambda: store(strip_of(target, strip), matrix))
                store(result_smem.at[pl.ds(half * STRIP, STRIP)], (matrix * broadcast_rows(q, matrix)).sum(axis=0))

            result = result_smem[...]
            normed = result * lax.rsqrt((result * result).sum() / WIDTH + weights.eps)
            out_ref[seq, head] = (normed * weight_refs.norm[...].astype(jnp.float32) * _silu(z)).astype(dtype)

        @pl.when(seq < decodes)
        def decode() -> None:
            for strip in range(stages):
                fetch(strip)
            convolve()
            pl.loop(0, shared)(advance)

        @pl.when(seq >= decodes)
        def padding() -> None:
            for index in range(shared):
                out_ref[seq, group * shared + index] = jnp.zeros(WIDTH, dtype)

    pool_refs = jax.tree.map(jax.new_ref, pool)
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((len(inputs.qkvz), key_heads * shared, WIDTH), dtype),
        scratch_types=[
            swizzled_smem((stages, WIDTH, STRIP), jnp.float32),
            plgpu.Barrier(num_barriers=stages),
            plgpu.SMEM((channels,), jnp.float32),
            plgpu.SMEM((WIDTH,), jnp.float32),
        ],
        grid=(len(inputs.qkvz), key_heads),
        grid_names=("seq", "group"),
        kernel_name="delta_decode",
        interpret=interpret,
    )(
        inputs,
        replace(weights, conv=weights.conv.astype(jnp.float32)),
        [jnp.asarray(x).reshape(-1) for x in (batch.sources, batch.targets, batch.num_decodes, first_row)],
        pool_refs,
    )
    return out, jax.tree.map(jax.freeze, pool_refs)


def _arrived(strip: Ref, ready: Ref, was_fetched: Array) -> Array:
    """Waits for a strip and loads it, or returns zeros."""

    def load() -> Array:
        plgpu.barrier_wait(ready)
        return plgpu.load(strip, layout=WGMMA, optimized=False)

    return lax.cond(was_fetched, load, lambda: plgpu.layout_cast(jnp.zeros(strip.shape, jnp.float32), WGMMA))


def _load(ref: Ref, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def _silu(x: Array) -> Array:
    return x / (1 + jnp.exp(-x))


def _softplus(x: Array) -> Array:
    """Mosaic GPU has no `log1p`."""
    return jnp.maximum(x, 0) + jnp.log(1 + jnp.exp(-jnp.abs(x)))
