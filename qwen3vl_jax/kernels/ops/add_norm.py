"""The RMSNorm before a sublayer, for a few tokens, fused with the addition of the previous sublayer's result."""

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Float32

from qwen3vl_jax.kernels.example_arrays import normal
from qwen3vl_jax.kernels.operation import Kernel, KernelExample, Operation
from qwen3vl_jax.kernels.shapes import KernelShapes

if TYPE_CHECKING:
    from qwen3vl_jax.kernels.dispatch import Kernels


class Residual(NamedTuple):
    """The residual stream, and a matmul's partial sums that the next norm will add to it."""

    stream: Float[Array, "tokens hidden"]
    parts: Float32[Array, "splits tokens hidden"]


def add_update(stream: Float[Array, "tokens hidden"], update: Array) -> Array | Residual:
    """Adds a sublayer's result, or defers that if the result is partial sums."""
    return Residual(stream, update) if update.ndim == 3 else stream + update


def residual_total(x: Array | Residual) -> Float[Array, "tokens hidden"]:
    return (x.stream + x.parts.sum(0)).astype(x.stream.dtype) if isinstance(x, Residual) else x


def add_norm(kernels: "Kernels", x: Array | Residual, weight: Array, eps: float) -> tuple[Array, Array]:
    """Returns the normed hidden states, and the hidden states themselves."""
    total = residual_total(x)
    return kernels.rms_norm(total, weight, eps), total


def add_norm_example(tokens: int, width: int, splits: int, dtype: DTypeLike) -> tuple:
    rng = np.random.default_rng(0)
    stream, parts = normal(rng, dtype, tokens, width, scale=3), normal(rng, jnp.float32, splits, tokens, width)
    x = Residual(stream, parts) if splits else stream  # type: ignore[arg-type]
    return x, rng.uniform(0.5, 1, width).astype(dtype)


def _examples(shapes: KernelShapes) -> list[KernelExample]:
    hidden = shapes.config.text.hidden_size
    return [
        KernelExample(
            add_norm_example(tokens, hidden, splits, shapes.dtype), lambda kernel, x, weight: kernel(x, weight, 1e-6)
        )
        for tokens, splits in ((1, 0), (8, 4))
    ]


def _chain(kernel: Kernel, x: Residual, weight: Array) -> Array:
    """Runs as many norms as a decode step does. Each waits for the last, and only the latency counts."""
    for _ in range(64):
        normed, _ = kernel(x, weight, 1e-6)
        x = x._replace(stream=normed)
    return normed


def _workloads(shapes: KernelShapes) -> list[KernelExample]:
    hidden = shapes.config.text.hidden_size
    return [KernelExample(add_norm_example(tokens, hidden, 4, shapes.dtype), _chain) for tokens in (1, 32)]


ADD_NORM = Operation("add_norm", add_norm, KernelShapes.describe_width, _examples, _workloads, is_composite=True)
