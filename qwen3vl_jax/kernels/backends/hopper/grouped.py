"""The unquantised experts' matmul for many tokens. A thread block multiplies a tile of rows by 128 columns."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from qwen3vl_jax.kernels.backends.hopper.softmax import Ref, operand_smem
from qwen3vl_jax.kernels.backends.mosaic import Interpret
from qwen3vl_jax.kernels.ragged import Tiles


def tall_grouped_matmul(
    x: Array, weights: Array, tiles: Tiles, interpret: Interpret = None, buffer_kib: int = 128
) -> Array:
    """Multiplies each live tile of rows by its expert's matrix, with `buffer_kib` of tiles in flight."""
    (rows, inputs), outputs = x.shape, weights.shape[-1]
    height, width, depth = rows // len(tiles.groups), math.gcd(outputs, 128), 64
    stages = max(2, 1024 * buffer_kib // (2 * depth * (height + width)))

    def kernel(x_ref: Ref, groups_ref: Ref, live_ref: Ref, weights_ref: Ref, out_ref: Ref, out_smem: Ref) -> None:
        tile, column = lax.axis_index("tile"), lax.axis_index("column")
        group = groups_ref[tile]

        def multiply(acc: Ref) -> Array:
            def accumulate(_: Any, x_smem: Ref, weights_smem: Ref) -> None:
                plgpu.wgmma(acc, x_smem, weights_smem)
                plgpu.wgmma_wait(1)  # The matmul before this one, whose operands `delay_release` has kept until now.

            plgpu.emit_pipeline(
                accumulate,
                grid=(inputs // depth,),
                in_specs=[
                    plgpu.BlockSpec((height, depth), lambda step: (tile, step), delay_release=1),
                    plgpu.BlockSpec((depth, width), lambda step: (step, column), delay_release=1),
                ],
                max_concurrent_steps=stages,
            )(x_ref, weights_ref.at[group])
            return acc[...]

        @pl.when(tile < live_ref[0])
        def _() -> None:
            out_smem[...] = pl.run_scoped(multiply, plgpu.ACC((height, width), jnp.float32)).astype(x.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out_smem, out_ref.at[pl.ds(tile * height, height), pl.ds(column * width, width)])
            plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((rows, outputs), x.dtype),
        scratch_types=[operand_smem(height, width)],
        grid=(len(tiles.groups), outputs // width),
        grid_names=("tile", "column"),
        kernel_name="grouped_matmul",
        interpret=interpret,
    )(x, tiles.groups, tiles.live.reshape(1), weights)
