"""FP8 weights times FP8 activations on the tensor cores, for many tokens.

A thread block takes 128 tokens and 128 outputs. One warpgroup fetches, and each of the others multiplies 64 tokens. The
tensor cores keep only about 14 bits of an FP8 sum, so each block of 128 inputs is scaled and added in float32.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from qwen3vl_jax.kernels.backends.hopper.pipeline import REGISTERS, TILE, WORKERS
from qwen3vl_jax.kernels.backends.hopper.softmax import ROWS, Ref, broadcast_rows, scores_of
from qwen3vl_jax.kernels.backends.hopper.streaming import WGMMA, swizzled_smem
from qwen3vl_jax.kernels.backends.mosaic import Interpret
from qwen3vl_jax.kernels.ops.few_token_matmul import Epilogue, apply_epilogue
from qwen3vl_jax.kernels.ops.fp8_matmul import ACTIVATION_BLOCK, FP8, quantise_activations
from qwen3vl_jax.quantisation.eight_bit import Quantised

COLUMNS = 128
FETCH_REGISTERS = 40


def fp8_matmul(
    x: Array, weight: Quantised, epilogue: Epilogue, interpret: Interpret = None, *, stages: int = 5
) -> Array:
    values, scales = quantise_activations(jnp.pad(x, ((0, -len(x) % 8), (0, 0))))
    (inputs, outputs), tiles = weight.shape, pl.cdiv(len(x), TILE)
    steps = inputs // ACTIVATION_BLOCK
    steps_per_scale = steps // len(weight.scales)

    def kernel(source_refs: tuple, out_ref: Ref, buffers: tuple, out_smem: Ref, ready: Ref, free: Ref) -> None:
        x_smem, x_scales_smem, weight_smem, weight_scales_smem = buffers
        tile, worker = lax.axis_index("tile"), lax.axis_index("worker")
        columns = pl.ds(lax.axis_index("column") * COLUMNS, COLUMNS)

        @pl.when(worker == WORKERS)
        def fetch() -> None:
            plgpu.set_max_registers(FETCH_REGISTERS, action="decrease")

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                slot, rows = lax.rem(step, stages), pl.ds(tile * TILE, TILE)
                block = pl.ds(step * ACTIVATION_BLOCK, ACTIVATION_BLOCK)
                pl.when(step >= stages)(lambda: plgpu.barrier_wait(free.at[slot]))
                places = (rows, block), (step, rows), (columns, block), (lax.div(step, steps_per_scale), columns)
                for source, place, buffer in zip(source_refs, places, buffers, strict=True):
                    plgpu.copy_gmem_to_smem(source.at[place], buffer.at[slot], ready.at[slot])

        @pl.when(worker < WORKERS)
        def compute() -> None:
            plgpu.set_max_registers((REGISTERS - FETCH_REGISTERS) // WORKERS, action="increase")
            rows = pl.ds(worker * ROWS, ROWS)

            def visit(step: Array, total: Array) -> Array:
                slot = lax.rem(step, stages)
                plgpu.barrier_wait(ready.at[slot])
                by_token = plgpu.load(x_scales_smem.at[slot, rows], layout=WGMMA.reduce(1), optimized=False)
                by_output = plgpu.load(weight_scales_smem.at[slot], layout=WGMMA.reduce(0), optimized=False)
                product = scores_of(x_smem.at[slot, rows], weight_smem.at[slot])
                plgpu.commit_smem()  # Orders the scales' reads before the copies that refill the slot.
                pl.when(step + stages < steps)(lambda: plgpu.barrier_arrive(free.at[slot]))
                product *= broadcast_rows(by_token, total)
                return total + product * lax.broadcast_in_dim(by_output, total.shape, [1])

            total = lax.fori_loop(0, steps, visit, plgpu.layout_cast(jnp.zeros((ROWS, COLUMNS), jnp.float32), WGMMA))
            out_smem[worker] = total.astype(x.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out_smem.at[worker], out_ref.at[pl.ds(tile * TILE + worker * ROWS, ROWS), columns])
            plgpu.wait_smem_to_gmem(0)

    operand, scale = swizzled_smem((stages, TILE, ACTIVATION_BLOCK), FP8), plgpu.SMEM((stages, TILE), jnp.float32)
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((len(values), outputs), x.dtype),
        scratch_types=[
            (operand, scale, operand, scale),
            swizzled_smem((WORKERS, ROWS, COLUMNS), x.dtype),
            plgpu.Barrier(num_arrivals=4, num_barriers=stages),
            plgpu.Barrier(num_arrivals=WORKERS, num_barriers=stages),
        ],
        # Neighbouring thread blocks share their weights, which are then read from memory once.
        grid=(outputs // COLUMNS, tiles),
        grid_names=("column", "tile"),
        num_threads=WORKERS + 1,
        thread_name="worker",
        kernel_name="fp8_matmul",
        interpret=interpret,
    )((values, scales.T, weight.in_order("rows").values, weight.scales[:, 0]))
    return apply_epilogue(out[: len(x)], epilogue)
