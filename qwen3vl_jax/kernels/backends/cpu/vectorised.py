"""A cast and a maximum that work on the bits of floats. The CPU's compiler does not vectorise their usual forms."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float32


def fast_cast(x: Array, dtype: DTypeLike) -> Array:
    """Casts like `astype`, but rounds ties away from zero."""
    if dtype != jnp.bfloat16 or x.dtype == dtype:
        return x.astype(dtype)
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    return lax.bitcast_convert_type(((bits + 0x8000) >> 16).astype(jnp.uint16), jnp.bfloat16)


def row_max(x: Float32[Array, "*rows columns"], where: Array | bool = True) -> Float32[Array, "*rows"]:
    """Takes each row's maximum among integers, which order as floats do once a negative's other bits are flipped."""

    def flip(bits: Array) -> Array:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    ordered, lowest = (flip(lax.bitcast_convert_type(value, jnp.int32)) for value in (x, jnp.float32(-jnp.inf)))
    largest = lax.optimization_barrier(jnp.where(where, ordered, lowest).max(-1))
    return lax.bitcast_convert_type(flip(largest), jnp.float32)
