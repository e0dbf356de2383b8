"""Seeded random arrays for the operations' examples, and the measure by which results are compared."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from qwen3vl_jax.quantisation.eight_bit import Order, Quantised
from qwen3vl_jax.quantisation.int4 import Int4
from qwen3vl_jax.quantisation.kv_cache import QuantisedPages

TOLERANCE = {"bfloat16": 2e-2, "float32": 1e-4}
"""The largest `relative_error` that passes.

Two correct bfloat16 kernels differ by about 5e-3. A kernel that misses one key in 300 is off by 6e-2.
"""


def as_argument(x: np.ndarray) -> Array:
    """Types a host array as a kernel's argument. It stays on the host, so that the caller chooses its device."""
    return cast(Array, x)


def normal(rng: np.random.Generator, dtype: DTypeLike, *shape: int, scale: float = 1.0) -> Array:
    return as_argument((rng.standard_normal(shape, np.float32) * scale).astype(dtype))


def random_weight(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    quantised_dtype: DTypeLike | None,
    blocks: int,
    order: Order,
) -> Any:
    """Makes a weight of shape `[*stack, inputs, outputs]`, quantised in `blocks` blocks if there is a type for that."""
    if quantised_dtype == jnp.int4:
        return int4_weight(rng, shape, blocks, dtype, order, has_zero_points=True)
    weight = normal(rng, dtype, *shape, scale=shape[-2] ** -0.5)
    return Quantised.of(weight, quantised_dtype, blocks).in_order(order) if quantised_dtype else weight


def int4_weight(
    rng: np.random.Generator, shape: tuple[int, ...], blocks: int, dtype: DTypeLike, order: Order, has_zero_points: bool
) -> Int4:
    """The scales and zero points differ widely, so that one taken from the wrong block shows."""
    *stack, inputs, outputs = shape
    values, zero_points = (rng.integers(-8, 8, (*stack, size, outputs), np.int8) for size in (inputs, blocks))
    scales = rng.uniform(0.02, 0.2, zero_points.shape) * inputs**-0.5
    offsets = as_argument(zero_points) if has_zero_points else None
    return Int4.of(as_argument(values), as_argument(scales), offsets, dtype, order)


def relative_error(actual: Any, expected: Any) -> float:
    """Returns the worst row's error, relative to that row's norm, for two arrays or two tuples of arrays.

    The error is huge if a row that should be zero is not, and NaN if any value is NaN. An 8-bit KV cache is
    dequantised first.
    """
    errors = jax.tree.map(_worst_row_error, actual, expected, is_leaf=lambda x: isinstance(x, QuantisedPages))
    return float(np.max(jax.tree.leaves(errors)))


def _worst_row_error(actual: Any, expected: Any) -> float:
    if isinstance(actual, QuantisedPages):
        actual, expected = (cache[jnp.arange(len(cache.bits))] for cache in (actual, expected))
    actual, expected = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    return float(np.max(np.linalg.norm(actual - expected, axis=-1) / (np.linalg.norm(expected, axis=-1) + 1e-20)))
