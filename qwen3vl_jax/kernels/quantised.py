"""Weights in eight bits. A product decodes them as it reads them, so no wide copy is kept or made."""

import math
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jaxtyping import Float, Float32, Num

from qwen3vl_jax.kernels.xla import einsum

CPU_BLOCK = 128


@struct.dataclass
class Quantised:
    """Inputs come before outputs: in that order both the TPU's and the GPU's compiler decode inside the product."""

    values: Num[Array, "*stack inputs outputs"]
    """int8 or float8_e4m3fn."""
    scales: Float32[Array, "*stack blocks outputs"]
    """One for each of equal runs of inputs."""
    groups: int = struct.field(pytree_node=False, default=1)
    """Of a fused projection's outputs."""

    @staticmethod
    def of(weight: Float[Array, "*stack inputs outputs"], dtype: Any, blocks: int = 1) -> "Quantised":
        """The largest magnitude of each block becomes the largest code."""
        runs = weight.reshape(*weight.shape[:-2], blocks, -1, weight.shape[-1]).astype(jnp.float32)
        is_integer = jnp.issubdtype(dtype, jnp.integer)
        scales = jnp.abs(runs).max(-2) / (127 if is_integer else float(jnp.finfo(dtype).max))
        codes = runs / jnp.where(scales > 0, scales, 1)[..., None, :]
        return Quantised((jnp.round(codes) if is_integer else codes).astype(dtype).reshape(weight.shape), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, index: Any) -> "Quantised":
        return Quantised(self.values[index], self.scales[index], self.groups)

    def astype(self, dtype: Any) -> Float[Array, "*stack inputs outputs"]:
        # The GPU's compiler would write the result out first if this were done in float32.
        runs = self.values.reshape(*self.scales.shape[:-1], -1, self.shape[-1]).astype(dtype)
        return (runs * self.scales[..., None, :].astype(dtype)).reshape(self.shape)

    def product(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        return lax.platform_dependent(self, x, cpu=_block_by_block, default=_fused)


def _fused(weight: Quantised, x: Array) -> Array:
    if len(weight.scales) == 1:
        return (einsum("ti,io->to", x, weight.values.astype(x.dtype), x.dtype) * weight.scales).astype(x.dtype)
    return einsum("ti,io->to", x, weight.astype(x.dtype), x.dtype)


def _block_by_block(weight: Quantised, x: Array) -> Array:
    """The CPU's compiler fuses nothing into a product, so it is given pieces that stay in its caches."""
    inputs, outputs = weight.shape
    size = math.gcd(inputs // len(weight.scales), CPU_BLOCK)
    per_scale = inputs // size // len(weight.scales)

    def add(block: Array, total: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(x, block * size, size, 1).astype(jnp.float32)
        codes = lax.dynamic_slice_in_dim(weight.values, block * size, size).astype(jnp.float32)
        return total + einsum("ti,io->to", rows, codes) * weight.scales[block // per_scale]

    return lax.fori_loop(0, inputs // size, add, jnp.zeros((len(x), outputs), jnp.float32)).astype(x.dtype)
