"""Conversions to and from an 8-bit KV cache inside a kernel. Ampere has no FP8 instructions, so these move bits."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Int8

from qwen3vl_jax.kernels.backends.cuda.quantised import fp8_over_256
from qwen3vl_jax.quantisation.kv_cache import largest_value

_SMALLEST_NORMAL, _SUBNORMAL_STEP = 2.0**-6, 2.0**-9
_EXPONENT_BIAS_GAP = 127 - 7
"""Float32's exponent bias less that of float8_e4m3fn."""


def dequantise(
    bits: Int8[Array, "keys head_dim"], scales: Float32[Array, " keys"], stands_for: DTypeLike
) -> Float[Array, "keys head_dim"]:
    if stands_for == jnp.int8:
        values = bits.astype(jnp.float32)
    else:
        values, scales = fp8_over_256(bits).astype(jnp.float32), scales * 256
    return (values * lax.broadcast_in_dim(scales, bits.shape, [0])).astype(jnp.bfloat16)


def scale_of(largest_magnitude: Array, stands_for: DTypeLike) -> Array:
    """Returns a head's scale, which is exact in bfloat16, as `QuantisedPages` requires."""
    return (largest_magnitude / largest_value(stands_for)).astype(jnp.bfloat16).astype(jnp.float32)


def quantise(x: Float32[Array, "*shape"], scale: Array, stands_for: DTypeLike) -> Int8[Array, "*shape"]:
    x = jnp.clip(x / jnp.where(scale > 0, scale, 1.0), -largest_value(stands_for), largest_value(stands_for))
    if stands_for == jnp.int8:
        return _nearest_integer(x).astype(jnp.int8)
    size = jnp.abs(x)
    bits = lax.bitcast_convert_type(size, jnp.int32)
    # Of 23 bits of mantissa, three are kept. A tie goes to the even neighbour.
    normal = ((bits + (1 << 19) - 1 + ((bits >> 20) & 1)) >> 20) - (_EXPONENT_BIAS_GAP << 3)
    code = jnp.where(size < _SMALLEST_NORMAL, _nearest_integer(size / _SUBNORMAL_STEP), normal)
    return jnp.where(x < 0, code - 128, code).astype(jnp.int8)


def _nearest_integer(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int32)
