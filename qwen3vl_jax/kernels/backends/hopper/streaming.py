"""The matmul that streams its weights: bfloat16, int8, FP8 or 4 bits, dense or experts.

The tensor cores take their left operand from shared memory or from registers, and a right one as narrow as eight
columns. So the kernel computes the transposed result: 64 outputs' weights, dequantised in registers if need be, times a
tile of tokens. A thread block takes one or two such strips of outputs, for one tile and one split of the inputs.
"""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Float

from qwen3vl_jax.kernels.backends.hopper.dependent_launch import launch_dependents, wait_for_inputs
from qwen3vl_jax.kernels.backends.hopper.softmax import ROWS, Ref, broadcast_rows
from qwen3vl_jax.kernels.backends.mosaic import Interpret
from qwen3vl_jax.kernels.ragged import Tiles
from qwen3vl_jax.quantisation.eight_bit import Quantised
from qwen3vl_jax.quantisation.int4 import Int4

SHORT_TILE = 32
"""With up to this many tokens in a tile, the kernel waits for memory and not for the tensor cores."""
MAX_SPLITS, MAX_STAGES = 8, 8

WGMMA = plgpu.Layout.WGMMA


class Matrices(NamedTuple):
    """A stack of weights of any type, as the kernel reads them: arrays outside it, and references within."""

    values: Ref
    """`[stack, outputs, inputs]`, except that unquantised experts are `[stack, inputs, outputs]`."""
    scales: Ref = None
    """`[stack, blocks, outputs]`, as are the zero points."""
    zero_points: Ref = None

    @staticmethod
    def of(weights: Array | Quantised | Int4) -> "Matrices":
        if isinstance(weights, Quantised):
            return Matrices(weights.in_order("rows").values, weights.scales[..., 0, :])
        if isinstance(weights, Int4):
            rows = weights.in_order("rows")
            return Matrices(rows.values, rows.scales, rows.zero_points)
        return Matrices(weights)


def swizzled_smem(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Declares shared memory in the tiled, swizzled layout that the tensor cores read, for any type."""
    bits = jax.dtypes.itemsize_bits(dtype)
    swizzle = math.gcd(128, shape[-1] * bits // 8)
    transforms = plgpu.TilingTransform((8, swizzle * 8 // bits)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def streaming_matmul(
    x: Float[Array, "tiles_or_one rows inputs"],
    weights: Matrices,
    tiles: Tiles | None,
    dtype: DTypeLike,
    *,
    epilogue: Literal["store", "swiglu", "partial"] = "store",
    factors: Float[Array, " tiles"] | None = None,
    thread_blocks: int = 1,
    buffer_kib: int = 96,
    dependent_launch: bool = False,
    interpret: Interpret = None,
) -> Float[Array, "splits tiles rows outputs"]:
    """Multiplies each tile of rows by its matrix.

    Args:
        x: A tile has fewer than 8 rows, or a multiple of 8. If there is one tile, every matrix of `tiles` takes it.
        tiles: Which matrix each tile takes. With None all take the first, whose fetching then waits for nothing.
        dtype: The result's.
        epilogue: "swiglu" gates the second half of the outputs by the first. "partial" splits the inputs into
            about `thread_blocks` thread blocks, and leaves the sum over the splits to the caller.
        factors: Each tile's result is multiplied by its factor.
        buffer_kib: The shared memory for a thread block's tiles in flight.
        dependent_launch: Whether to start before the previous kernel has ended.
    """
    _, rows, inputs = x.shape
    is_by_input = weights.scales is None and tiles is not None
    outputs, bits = weights.values.shape[2 if is_by_input else 1], jax.dtypes.itemsize_bits(weights.values.dtype)
    height, count = pl.cdiv(rows, 8) * 8, len(x) if tiles is None else len(tiles.groups)
    # Tall tiles are read from the L2 cache once for each thread block, so two strips share them.
    strips = 2 if epilogue == "swiglu" or (height > SHORT_TILE and outputs % (2 * ROWS) == 0) else 1
    stored_strips, grid = 1 if epilogue == "swiglu" else strips, (count, outputs // (strips * ROWS))
    # A step takes `depth` inputs, which are whole blocks or lie within one. Each `run` of them shares a scale.
    block = inputs if weights.scales is None else inputs // weights.scales.shape[1]
    depth = 128 if bits == 16 or height > SHORT_TILE else 256
    depth = math.gcd(depth, inputs, 0 if depth % block == 0 else block)
    run, steps = min(block, depth), inputs // depth
    most_splits = min(MAX_SPLITS, steps // 2, round(thread_blocks / math.prod(grid))) if epilogue == "partial" else 1
    splits = max(count for count in range(1, max(1, most_splits) + 1) if steps % count == 0)
    steps //= splits
    stage_bytes = depth * (strips * ROWS * bits // 8 + 2 * height)
    stages = min(steps, MAX_STAGES, max(2, 1024 * buffer_kib // stage_bytes))
    # With few tokens, scaling a block's result takes fewer instructions than scaling its weights.
    scales_results = bits == 8 and height <= SHORT_TILE
    is_early = dependent_launch and interpret is None

    def kernel(
        x_ref: Ref, weight_refs: Matrices, tile_refs: Any, factors_ref: Ref, out_ref: Ref, *scratch: Any
    ) -> None:
        weight_smem, x_smem, out_smem, weights_ready, x_ready = scratch
        tile, column, split = (lax.axis_index(name) for name in ("tile", "column", "split"))
        # Rows past a tile's end arrive as zeros, and are not stored. Pallas allows that only if the start is traced.
        all_rows = pl.ds(lax.div(split, splits) * height, height)

        def strip_of(strip: int) -> Any:
            return pl.ds((column + strip * grid[1] if epilogue == "swiglu" else column * strips + strip) * ROWS, ROWS)

        def fetch_weights(group: Array | int, step: Array | int, slot: Array | int) -> None:
            first = (split * steps + step) * depth
            columns, blocks = pl.ds(first, depth), pl.ds(lax.div(first, block), depth // run)
            for strip, smem in enumerate(weight_smem):
                tile_of_values = (columns, strip_of(strip)) if is_by_input else (strip_of(strip), columns)
                places = [tile_of_values, *[(blocks, strip_of(strip))] * 2]
                for source, target, place in zip(weight_refs, smem, places, strict=True):
                    if source is not None:
                        plgpu.copy_gmem_to_smem(source.at[group, *place], target.at[slot], weights_ready.at[slot])

        def fetch_x(step: Array | int, slot: Array | int) -> None:
            source = x_ref.at[tile if len(x) > 1 else 0, all_rows, pl.ds((split * steps + step) * depth, depth)]
            plgpu.copy_gmem_to_smem(source, x_smem.at[slot], x_ready.at[slot])

        def accumulate(total: Array, smem: Matrices, slot: Array) -> Array:
            values, tokens = smem.values.at[slot], x_smem.at[slot]
            if smem.scales is None:
                return _multiply_add(total, values.transpose((1, 0)) if is_by_input else values, tokens)
            widened, parts = _widen(values), [slice(start, start + run) for start in range(0, depth, run)]

            def by_output(ref: Ref, index: int, like: Array) -> Array:
                return broadcast_rows(plgpu.load(ref.at[slot, index], layout=WGMMA.reduce(1)), like)

            if scales_results:
                for index, part in enumerate(parts):
                    product = _multiply_add(_zeros(height), widened[:, part], tokens.at[:, part])
                    total += product * by_output(smem.scales, index, total)
                return total
            dequantised = []
            for index, part in enumerate(parts):
                levels = widened[:, part]
                if smem.zero_points is not None:
                    levels -= by_output(smem.zero_points, index, levels)
                dequantised.append((levels * by_output(smem.scales, index, levels)).astype(x.dtype))
            return _multiply_add(total, jnp.concatenate(dequantised, 1), tokens)

        def multiply(group: Array | int) -> None:
            for step in range(stages):
                fetch_weights(group, step, step)
            wait_for_inputs(is_early and tiles is None)
            for step in range(stages):
                fetch_x(step, step)

            def visit(step: Array, totals: list[Array]) -> list[Array]:
                slot = lax.rem(step, stages)
                plgpu.barrier_wait(weights_ready.at[slot])
                plgpu.barrier_wait(x_ready.at[slot])
                totals = [accumulate(total, smem, slot) for total, smem in zip(totals, weight_smem, strict=True)]
                plgpu.commit_smem()  # Orders every warp's reads before the copies that refill the slot.

                @pl.when(step + stages < steps)
                def refill() -> None:
                    fetch_weights(group, step + stages, slot)
                    fetch_x(step + stages, slot)

                return totals

            totals = lax.fori_loop(0, steps, visit, [_zeros(height) for _ in range(strips)])
            if epilogue == "swiglu":
                totals = [totals[0] / (1 + jnp.exp(-totals[0])) * totals[1]]
            for strip, total in enumerate(totals):
                total = total if factors_ref is None else total * factors_ref[tile]
                transposed = plgpu.layout_cast(total.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
                out_smem.at[strip].transpose((1, 0))[...] = transposed
            plgpu.commit_smem()
            for strip in range(stored_strips):
                plgpu.copy_smem_to_gmem(out_smem.at[strip], out_ref.at[split, tile, all_rows, strip_of(strip)])
            plgpu.wait_smem_to_gmem(0)

        launch_dependents(is_early)
        if tiles is None:
            multiply(0)
        else:
            wait_for_inputs(is_early)
            groups_ref, live_ref = tile_refs
            pl.when(tile < live_ref[0])(lambda: multiply(groups_ref[tile]))

    one_strip = Matrices(
        swizzled_smem((stages, depth, ROWS) if is_by_input else (stages, ROWS, depth), weights.values.dtype),
        *(None if part is None else plgpu.SMEM((stages, depth // run, ROWS), part.dtype) for part in weights[1:]),
    )
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((splits, count, rows, grid[1] * stored_strips * ROWS), dtype),
        scratch_types=[
            [one_strip] * strips,
            swizzled_smem((stages, height, depth), x.dtype),
            swizzled_smem((stored_strips, height, ROWS), dtype),
            plgpu.Barrier(num_arrivals=strips * len(jax.tree.leaves(weights)), num_barriers=stages),
            plgpu.Barrier(num_barriers=stages),
        ],
        grid=(*grid, splits),
        grid_names=("tile", "column", "split"),
        kernel_name="streaming_matmul",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )(x, weights, tiles and (tiles.groups, tiles.live.reshape(1)), factors)


def _zeros(height: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, height), jnp.float32), WGMMA)


def _multiply_add(total: Array, weights: Array | Ref, tokens: Ref) -> Array:
    return pl.run_state(lambda ref: plgpu.wgmma(ref, weights, tokens.transpose((1, 0))))(plgpu.ACC.init(total))


def _widen(values: Ref) -> Array:
    """Loads quantised values as bfloat16, which holds them exactly. Hopper converts FP8 only by way of float32."""
    layout = plgpu.Layout.WGMMA_UPCAST_4X if values.dtype == jnp.int4 else plgpu.Layout.WGMMA_UPCAST_2X
    loaded = plgpu.layout_cast(plgpu.load(values, layout=layout), WGMMA)
    return (loaded.astype(jnp.float32) if values.dtype == jnp.float8_e4m3fn else loaded).astype(jnp.bfloat16)
