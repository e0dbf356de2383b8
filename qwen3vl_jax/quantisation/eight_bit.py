"""8-bit weights. A matmul dequantises them as it reads them, so no unquantised copy is ever made."""

from dataclasses import replace
from typing import Any, Literal

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Int8, Num

Order = Literal["rows", "columns", "words"]
"""The memory layout that a platform's matmuls need for quantised values. They would copy any other layout.

- "rows": `[outputs, inputs]`, for a GPU, whose tensor cores take neighbouring inputs from one register.
- "columns": `[inputs, outputs]`, for a TPU, where a block's scales are then one row of a vector register.
- "words", for a CPU: 8-bit values as "columns". Its compiler unpacks int4 one value at a time, so 4-bit values are
  int32 `[outputs, inputs / 8]`. Each nibble, from the lowest, holds a value plus 8, and the scales and zero points
  are `[outputs, blocks]`.
"""


@struct.dataclass
class Quantised:
    values: Array
    """int8 or float8_e4m3fn: `[*stack, outputs, inputs]` if `by_row`, else `[*stack, blocks, block, outputs]`."""
    scales: Float32[Array, "*stack blocks 1 outputs"]
    groups: int | None = struct.field(pytree_node=False, default=None)
    """The size of the first output axis, if there are two, as in a fused projection."""
    by_row: bool = struct.field(pytree_node=False, default=False)

    @staticmethod
    def of(weight: Float[Array, "*stack inputs outputs"], dtype: DTypeLike, blocks: int = 1) -> "Quantised":
        """Quantises symmetrically, so that the largest magnitude of each block becomes the dtype's largest value."""
        blocked, is_integer = in_blocks(weight, blocks).astype(jnp.float32), jnp.issubdtype(dtype, jnp.integer)
        scales = jnp.abs(blocked).max(-2, keepdims=True) / (127 if is_integer else float(jnp.finfo(dtype).max))
        quantised = blocked / jnp.where(scales > 0, scales, 1)
        return Quantised((jnp.round(quantised) if is_integer else quantised).astype(dtype), scales)

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, `[*stack, inputs, outputs]`, whatever the memory layout."""
        *stack, blocks, _, outputs = self.scales.shape
        return *stack, self.values.shape[-1] if self.by_row else blocks * self.values.shape[-2], outputs

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.groups, -1) if self.groups else (-1,)

    def __getitem__(self, index: Any) -> "Quantised":
        return replace(self, values=self.values[index], scales=self.scales[index])

    def in_order(self, order: Order) -> "Quantised":
        if self.by_row == (order == "rows"):
            return self
        values = in_blocks(self.values.mT, self.scales.shape[-3]) if self.by_row else self.values.reshape(self.shape).mT
        return replace(self, values=values, by_row=not self.by_row)

    def astype(self, dtype: DTypeLike) -> Float[Array, "*stack inputs outputs"]:
        return (self.in_order("columns").values.astype(jnp.float32) * self.scales).astype(dtype).reshape(self.shape)


@struct.dataclass
class RowQuantised:
    """An int8 weight with each output's values side by side, as a CPU reads them fastest."""

    values: Int8[Array, "*outputs padded"]
    scales: Float32[Array, "*outputs 1"]

    @staticmethod
    def of(weight: Float[Array, "*outputs padded"]) -> "RowQuantised":
        columns = Quantised.of(weight[..., None], jnp.int8)
        return RowQuantised(columns.values.reshape(weight.shape), columns.scales[..., 0, 0])

    def rows(self, ids: Array) -> Float32[Array, "tokens inputs"]:
        """Looks rows up, as in an embedding table."""
        return jnp.take(self.values, ids, axis=0, mode="clip") * jnp.take(self.scales, ids, axis=0, mode="clip")


def in_blocks(x: Num[Array, "*stack inputs outputs"], blocks: int) -> Num[Array, "*stack blocks block outputs"]:
    return x.reshape(*x.shape[:-2], blocks, -1, x.shape[-1])
