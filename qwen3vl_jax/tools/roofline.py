"""Measures a device's memory bandwidth and matmul rate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qwen3vl_jax.kernels.ops.plain_matmul import plain_matmul
from qwen3vl_jax.tools.random_weights import random_array_factory
from qwen3vl_jax.tools.timing import median_ms


@dataclass(frozen=True)
class Roofline:
    """One device's measured memory bandwidth and matmul rate, from which each figure's floor is computed."""

    bytes_per_ms: float
    """The bandwidth of a copy on one device, counting what is read and what is written."""
    flops_per_ms: float
    """The rate of a large square matmul."""

    @staticmethod
    def measure(dtype: np.dtype) -> "Roofline":
        side = 1024 if jax.default_backend() == "cpu" else 8192
        matrix = random_array_factory((side, side), dtype)(0, side**-0.5)
        return Roofline(
            copy_bytes_per_ms(), 2 * side**3 / chained_ms(partial(plain_matmul, dtype=dtype), matrix, matrix)
        )


def copy_bytes_per_ms(calls: int = 16, repeats: int = 5) -> float:
    """Measures the bandwidth of a copy on one device, counting what is read and what is written."""
    # A CPU converts bfloat16 to negate it, which would be timed too.
    size, dtype = (2**26, jnp.float32) if jax.default_backend() == "cpu" else (2**30, jnp.bfloat16)
    data = random_array_factory((size,), dtype)(0)
    return 2 * data.nbytes / chained_ms(jnp.negative, data, calls=calls, repeats=repeats)


def chained_ms(function: Callable, first: jax.Array, *rest: Any, calls: int = 16, repeats: int = 5) -> float:
    """Times one call of `function`, within a jitted chain of calls that hides the cost of launching them."""
    once = jax.jit(function)

    @jax.jit
    def chain(x: jax.Array, *rest: Any) -> jax.Array:
        for _ in range(calls):
            x = once(*jax.lax.optimization_barrier((x, *rest)))
        return x

    return median_ms(lambda: jax.block_until_ready([chain(first, *rest) for _ in range(3)]), repeats) / (3 * calls)
