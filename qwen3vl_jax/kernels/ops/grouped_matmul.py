"""The experts' matmul, in which each tile of rows has a matrix of its own."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from qwen3vl_jax.kernels.example_arrays import as_argument, normal, random_weight
from qwen3vl_jax.kernels.experts import Routing, apply_experts
from qwen3vl_jax.kernels.numerics import einsum
from qwen3vl_jax.kernels.operation import KernelExample, Operation
from qwen3vl_jax.kernels.ops.int4_matmul import int4_matmul
from qwen3vl_jax.kernels.ragged import Tiles
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.quantisation.int4 import Int4


@jax.custom_vjp
def grouped_matmul(
    x: Float[Array, "rows inputs"], weights: Float[Array, "groups inputs outputs"], tiles: Tiles
) -> Float[Array, "rows outputs"]:
    """Multiplies each tile of rows by the matrix that `tiles` names for it. The weights may be quantised."""
    x = x.reshape(len(tiles.groups), -1, x.shape[-1])

    def multiply(tile: Array, out: Array) -> Array:
        matrix = weights[tiles.groups[tile]]
        if isinstance(matrix, Int4):
            return out.at[tile].set(int4_matmul(x[tile], matrix, x.dtype))
        return out.at[tile].set(einsum("ri,io->ro", x[tile], matrix.astype(x.dtype), x.dtype))

    out = lax.fori_loop(0, tiles.live, multiply, jnp.zeros((*x.shape[:2], weights.shape[-1]), x.dtype))
    return lax.collapse(out, 0, 2)


def _grouped_backward(saved: tuple[Array, Array, Tiles], d_out: Array) -> tuple[Array, Array, None]:
    x, weights, tiles = saved
    x_tiles, d_tiles = (rows.reshape(len(tiles.groups), -1, rows.shape[-1]) for rows in (x, d_out))

    def accumulate(tile: Array, d_weights: Array) -> Array:
        return d_weights.at[tiles.groups[tile]].add(einsum("ri,ro->io", x_tiles[tile], d_tiles[tile]))

    d_weights = lax.fori_loop(0, tiles.live, accumulate, jnp.zeros(weights.shape, jnp.float32))
    return grouped_matmul(d_out, weights.mT, tiles), d_weights.astype(weights.dtype), None


grouped_matmul.defvjp(lambda *args: (grouped_matmul(*args), args), _grouped_backward)


def describe_experts(shapes: KernelShapes) -> str | None:
    text = shapes.config.text
    if not text.experts:
        return None
    return f"experts of {text.hidden_size} x {text.experts.intermediate_size}, {shapes.weights_name}"


def expert_weights(shapes: KernelShapes, count: int, hidden: int, width: int) -> list[Any]:
    """Makes random `gate_up` and `down` weights of the model's type."""
    rng = np.random.default_rng(0)
    return [
        random_weight(rng, (count, *sides), shapes.dtype, shapes.quantised_dtype, shapes.blocks(sides[0]), shapes.order)
        for sides in ((hidden, 2 * width), (width, hidden))
    ]


def _through_experts(weights: list[Any], tokens: int, chosen: int, dtype: DTypeLike) -> KernelExample:
    """Makes an example of a whole layer of experts, since each kernel pads the rows to its own tile heights."""
    rng, (count, hidden, _) = np.random.default_rng(1), weights[0].shape
    choices = rng.random((tokens, count)).argsort()[:, :chosen].astype(np.int32)
    shares = np.full(choices.shape, 1 / chosen, np.float32)
    arguments = normal(rng, dtype, tokens, hidden), Routing(as_argument(choices), as_argument(shares)), *weights
    return KernelExample(
        arguments,
        lambda kernel, x, routing, gate_up, down: apply_experts(x, routing, gate_up, down, kernel, kernel.tile_heights),
    )


def _examples(shapes: KernelShapes) -> list[KernelExample]:
    weights = expert_weights(shapes, 3, 768, 256)
    return [_through_experts(weights, tokens, 2, shapes.dtype) for tokens in (3, 130)]


def _workloads(shapes: KernelShapes) -> list[KernelExample]:
    """Makes a decode step's layer and a prefill step's, with as many rows for each expert as in the whole model."""
    hidden, experts = shapes.config.text.hidden_size, shapes.config.text.experts
    assert experts is not None
    count = min(experts.count, max(2, shapes.workload_elements // (2 * hidden * experts.intermediate_size)))
    weights = expert_weights(shapes, count, hidden, experts.intermediate_size)
    chosen = max(1, experts.per_token * count // experts.count)
    return [_through_experts(weights, tokens, chosen, shapes.dtype) for tokens in (16, 2048)]


GROUPED_MATMUL = Operation("grouped_matmul", grouped_matmul, describe_experts, _examples, _workloads)
