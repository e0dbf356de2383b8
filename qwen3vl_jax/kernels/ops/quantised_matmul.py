"""A dense matmul by an 8-bit weight."""

import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from qwen3vl_jax.kernels.example_arrays import normal
from qwen3vl_jax.kernels.numerics import einsum
from qwen3vl_jax.kernels.operation import KernelExample, Operation
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.quantisation.eight_bit import Order, Quantised


def quantised_matmul(
    x: Float[Array, "tokens inputs"], weight: Quantised, dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    """Multiplies by each block's 8-bit values, and scales the results."""
    values = weight.in_order("columns").values.astype(x.dtype)
    if len(values) == 1:
        return (einsum("tr,ro->to", x, values[0], dtype) * weight.scales[0]).astype(dtype)
    return (einsum("tbr,bro->bto", x.reshape(len(x), len(values), -1), values) * weight.scales).sum(0).astype(dtype)


def quantised_example(
    tokens: int,
    inputs: int,
    outputs: int,
    dtype: DTypeLike,
    quantised_dtype: DTypeLike,
    blocks: int,
    order: Order = "columns",
) -> tuple:
    rng = np.random.default_rng(0)
    weight = normal(rng, np.float32, inputs, outputs, scale=inputs**-0.5)
    return normal(rng, dtype, tokens, inputs), Quantised.of(weight, quantised_dtype, blocks).in_order(order)


def _tuning_key(shapes: KernelShapes) -> str | None:
    return shapes.describe_width() if shapes.quantised_dtype and not shapes.is_int4 else None


def _example(shapes: KernelShapes, tokens: int, inputs: int, outputs: int, blocks: int) -> KernelExample:
    assert shapes.quantised_dtype
    arguments = quantised_example(tokens, inputs, outputs, shapes.dtype, shapes.quantised_dtype, blocks, shapes.order)
    return KernelExample(arguments, lambda kernel, x, weight: kernel(x, weight, x.dtype))


def _examples(shapes: KernelShapes) -> list[KernelExample]:
    # The compiler makes another kernel for each of these counts of tokens.
    return [_example(shapes, tokens, 512, 256, 4) for tokens in (1, 8, 32)]


def _workloads(shapes: KernelShapes) -> list[KernelExample]:
    hidden, outputs = shapes.workload_matrix
    return [_example(shapes, tokens, hidden, outputs, shapes.blocks(hidden)) for tokens in (8, 256)]


QUANTISED_MATMUL = Operation("quantised_matmul", quantised_matmul, _tuning_key, _examples, _workloads)
