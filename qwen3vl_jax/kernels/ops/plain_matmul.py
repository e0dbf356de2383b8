"""A dense matmul by an unquantised weight."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from qwen3vl_jax.kernels.numerics import einsum
from qwen3vl_jax.kernels.operation import Operation


def plain_matmul(
    x: Float[Array, "tokens inputs"], weight: Float[Array, "*outputs inputs"], dtype: DTypeLike
) -> Float[Array, "tokens *outputs"]:
    matmul, weight = partial(einsum, "ti,oi->to" if weight.ndim == 2 else "ti,poi->tpo"), weight.astype(x.dtype)
    if x.dtype == jnp.float32:
        return matmul(x, weight).astype(dtype)

    # Compilers make a float32 copy of the weight for a single row with a float32 result, and the CPU's for any
    # bfloat16 result.
    def with_float32_result(x: Array, weight: Array) -> Array:
        return matmul(jnp.pad(x, ((0, int(len(x) == 1)), (0, 0))), weight)[: len(x)].astype(dtype)

    if dtype == jnp.float32:
        return with_float32_result(x, weight)
    return lax.platform_dependent(x, weight, cpu=with_float32_result, default=partial(matmul, dtype=x.dtype))


PLAIN_MATMUL = Operation("plain_matmul", plain_matmul)
