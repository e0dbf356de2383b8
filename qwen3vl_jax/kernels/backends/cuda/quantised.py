"""Matmuls by 8-bit weights on any GPU, written so that XLA fuses the dequantisation into the matmul.

They need the options of `runtime.compiler_options`. Letters: t tokens, b blocks, r the inputs of a block, o outputs.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from qwen3vl_jax.kernels.numerics import einsum
from qwen3vl_jax.quantisation.eight_bit import Quantised

FEW_TOKENS = 8
"""From two tokens to this many, each block's result is written out and scaled. Otherwise the weights are scaled."""


def quantised_matmul(
    x: Float[Array, "tokens inputs"], weight: Quantised, dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    return _scaled_matmul(x, weight.in_order("rows").values.astype(x.dtype), weight.scales, dtype)


def emulated_fp8_matmul(
    x: Float[Array, "tokens inputs"], weight: Quantised, dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    """Multiplies by FP8 weights on Ampere, which has no FP8 instructions.

    The weights are dequantised with integer operations. Given a plain cast, XLA would convert the whole matrix first.
    """
    if weight.values.dtype != jnp.float8_e4m3fn:
        return quantised_matmul(x, weight, dtype)
    return _scaled_matmul(x, fp8_over_256(weight.in_order("rows").values).astype(x.dtype), weight.scales * 256, dtype)


def fp8_over_256(values: Array) -> Array:
    """Converts float8_e4m3fn to float16 and divides by 256, exactly for every finite value.

    It only moves bits. The factor arises because float16's exponent bias is larger by 8.
    """
    bits = lax.bitcast_convert_type(values, jnp.int8).astype(jnp.int16)
    # XLA fuses a multiplication into a matmul, but not a shift. The mask clears bit 14, a second copy of the sign.
    return lax.bitcast_convert_type((bits * 128) & ~jnp.int16(1 << 14), jnp.float16)


def _scaled_matmul(
    x: Float[Array, "tokens inputs"], values: Float[Array, "o inputs"], scales: Float[Array, "b 1 o"], dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    if len(scales) == 1:
        return (einsum("ti,oi->to", x, values, dtype) * scales[0]).astype(dtype)
    blocks = values.reshape(len(values), len(scales), -1)
    if 1 < len(x) <= FEW_TOKENS:
        return (einsum("tbr,obr->bto", x.reshape(len(x), len(scales), -1), blocks) * scales).sum(0).astype(dtype)
    return einsum("ti,oi->to", x, (blocks * scales[:, 0].T[..., None].astype(x.dtype)).reshape(values.shape), dtype)
