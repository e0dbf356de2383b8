"""A dense matmul by one device's part of a 4-bit weight."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from qwen3vl_jax.kernels.example_arrays import int4_weight, normal
from qwen3vl_jax.kernels.experts import Stack
from qwen3vl_jax.kernels.numerics import einsum
from qwen3vl_jax.kernels.operation import KernelExample, Operation
from qwen3vl_jax.kernels.ragged import Tiles
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.quantisation.eight_bit import Order
from qwen3vl_jax.quantisation.int4 import Int4


def int4_matmul(
    x: Float[Array, "tokens inputs"], weight: Int4 | Stack, dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    """Dequantises the weight inside the matmul, which a GPU's compiler fuses under `runtime.compiler_options`.

    With zero points it would write the dequantised matrix out. So they get a small matmul of their own, by each block's
    sum of inputs.
    """
    weight = weight.values[weight.layer] if isinstance(weight, Stack) else weight
    if weight.zero_points is None or weight.order != "rows":
        return einsum("ti,io->to", x, weight.astype(x.dtype), dtype)
    sums = x.reshape(len(x), -1, weight.block).sum(-1, jnp.float32).astype(x.dtype)
    offsets = einsum("tb,bo->to", sums, (weight.zero_points * weight.scales).astype(x.dtype))
    return (einsum("ti,io->to", x, replace(weight, zero_points=None).astype(x.dtype)) - offsets).astype(dtype)


def as_one_expert(x: Float[Array, "tokens inputs"], weight: Int4 | Stack, height: int) -> tuple[Array, Int4, Tiles]:
    """Turns a dense matmul into the arguments of a grouped one, with the tokens padded to tiles of `height` rows.

    A stack's layers take the place of the experts, so that a layer's weight is read where it lies.
    """
    weights, index = (weight.values, weight.layer) if isinstance(weight, Stack) else (weight[None], 0)
    count = -(-len(x) // height)
    tiles = Tiles(jnp.full(count, index, jnp.int32), jnp.array(count, jnp.int32))
    return jnp.pad(x, ((0, -len(x) % height), (0, 0))), weights, tiles


def int4_example(
    tokens: int,
    inputs: int,
    outputs: int,
    blocks: int,
    dtype: DTypeLike,
    order: Order = "rows",
    has_zero_points: bool = True,
) -> tuple:
    rng = np.random.default_rng(0)
    return normal(rng, dtype, tokens, inputs), int4_weight(
        rng, (inputs, outputs), blocks, dtype, order, has_zero_points
    )


def _tuning_key(shapes: KernelShapes) -> str | None:
    return shapes.describe_width() if shapes.is_int4 else None


def _example(shapes: KernelShapes, *sizes: int, has_zero_points: bool = True) -> KernelExample:
    tokens, inputs, outputs, blocks = sizes
    arguments = int4_example(tokens, inputs, outputs, blocks, shapes.dtype, shapes.order, has_zero_points)
    return KernelExample(arguments, lambda kernel, x, weight: kernel(x, weight, x.dtype))


def _examples(shapes: KernelShapes) -> list[KernelExample]:
    return [_example(shapes, 1, 2560, 256, 80), _example(shapes, 130, 2560, 256, 20, has_zero_points=False)]


def _workloads(shapes: KernelShapes) -> list[KernelExample]:
    hidden, outputs = shapes.workload_matrix
    return [_example(shapes, tokens, hidden, outputs, shapes.blocks(hidden)) for tokens in (8, 256)]


INT4_MATMUL = Operation("int4_matmul", int4_matmul, _tuning_key, _examples, _workloads)
