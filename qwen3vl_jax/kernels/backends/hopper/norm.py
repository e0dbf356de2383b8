"""RMSNorm of a few rows in one launch. XLA takes two for one row, and cannot start early for any."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from qwen3vl_jax.kernels.backends.hopper.dependent_launch import launch_dependents, wait_for_inputs
from qwen3vl_jax.kernels.backends.hopper.softmax import Ref
from qwen3vl_jax.kernels.backends.mosaic import Interpret
from qwen3vl_jax.kernels.ops.add_norm import Residual


def add_norm(
    x: Array | Residual, weight: Array, eps: float, interpret: Interpret = None, dependent_launch: bool = True
) -> tuple[Array, Array]:
    """Adds up a residual and norms it. The width must be a multiple of 128: one warpgroup holds a row in registers."""
    stream, parts = x if isinstance(x, Residual) else (x, None)
    is_early = dependent_launch and interpret is None

    def kernel(stream_ref: Ref, parts_ref: Ref, weight_ref: Ref, normed_ref: Ref, *total_refs: Ref) -> None:
        token = lax.axis_index("token")
        launch_dependents(is_early)
        weight = weight_ref[...]
        wait_for_inputs(is_early)
        row = stream_ref[token]
        for total_ref in total_refs:
            row = sum((parts_ref[split, token] for split in range(parts_ref.shape[0])), row.astype(jnp.float32))
            total_ref[token] = row = row.astype(stream.dtype)
        row = row.astype(jnp.float32)
        scale = lax.rsqrt((row * row).sum() / stream.shape[1] + eps)
        normed_ref[token] = (row * scale * weight.astype(jnp.float32)).astype(stream.dtype)

    normed, *total = plgpu.kernel(
        kernel,
        out_type=(jax.ShapeDtypeStruct(stream.shape, stream.dtype),) * (1 if parts is None else 2),
        grid=(len(stream),),
        grid_names=("token",),
        kernel_name="add_norm",
        interpret=interpret,
    )(stream, parts, weight)
    return normed, total[0] if total else stream


def single_row_norm(x: Array, weight: Array, eps: float = 1e-6, interpret: Interpret = None) -> Array:
    return add_norm(x, weight, eps, interpret, dependent_launch=False)[0]
