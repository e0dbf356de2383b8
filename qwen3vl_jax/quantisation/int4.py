"""4-bit weights: `(value - zero point) * scale`, with a scale for each block of an output's inputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from qwen3vl_jax.quantisation.eight_bit import Order, in_blocks

_BY_OUTPUT, _BY_INPUT = ("outputs", "inputs"), ("inputs", "outputs")


@struct.dataclass
class Int4:
    values: Array
    """Integers from -8 to 7. Any axes of layers and experts come first, and `order` describes the last two."""
    scales: Float[Array, "*stack blocks outputs"]
    zero_points: Float[Array, "*stack blocks outputs"] | None
    """Integers from -8 to 7, in the dtype of the scales. None if the weight is symmetric."""
    order: Order = struct.field(pytree_node=False)
    groups: int | None = struct.field(pytree_node=False, default=None)
    """The size of the first output axis, if there are two, as in a fused projection."""
    split: Literal["inputs", "outputs"] | None = struct.field(pytree_node=False, default=None)
    """The axis that the mesh's `tensor` axis shards."""

    @staticmethod
    def of(
        values: Int[Array, "*stack inputs outputs"],
        scales: Array,
        zero_points: Array | None,
        dtype: DTypeLike,
        order: Order,
    ) -> "Int4":
        """Packs integers, with scales and zero points of shape `[*stack, blocks, outputs]`."""
        scales, zero_points = jax.tree.map(lambda x: x.astype(dtype), (scales, zero_points))
        if order == "columns":
            return Int4(values.astype(jnp.int4), scales, zero_points, order)
        if order == "rows":
            return Int4(values.mT.astype(jnp.int4), scales, zero_points, order)
        if values.shape[-2] // scales.shape[-2] % 8:
            # A word must not straddle two blocks, and jax 0.10.2 cannot hand int4 to a CPU's compiled program.
            # None of Qwen's checkpoints has such a shape.
            return Int4(values.mT.astype(jnp.int8), scales, zero_points, "rows")
        nibbles = (values.mT.astype(jnp.int32) + 8).reshape(*values.mT.shape[:-1], -1, 8)
        words = sum(nibbles[..., index] << 4 * index for index in range(8))
        return Int4(jnp.asarray(words), scales.mT, None if zero_points is None else zero_points.mT, order)

    @staticmethod
    def quantise_to_nearest(weight: Float[Array, "*stack inputs outputs"], blocks: int) -> tuple[Array, Array, None]:
        """Quantises to the nearest value, and returns the first arguments of `of`.

        This is for the benchmark's random weights. It is far too coarse for trained ones.
        """
        blocked = in_blocks(weight, blocks).astype(jnp.float32)
        scales = jnp.abs(blocked).max(-2, keepdims=True) / 7
        values = jnp.round(blocked / jnp.where(scales > 0, scales, 1)).astype(jnp.int8)
        return values.reshape(weight.shape), scales[..., 0, :], None

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, `[*stack, inputs, outputs]`, whatever the memory layout."""
        *stack, rows, columns = self.values.shape
        if self.order == "columns":
            return *stack, rows, columns
        return *stack, columns * (8 if self.order == "words" else 1), rows

    @property
    def block(self) -> int:
        """How many inputs share a scale."""
        return self.shape[-2] // self.scales.shape[-1 if self.order == "words" else -2]

    def __getitem__(self, index: Any) -> "Int4":
        return jax.tree.map(lambda leaf: leaf[index], self)

    def map_with_axes(self, function: Callable[[Any, tuple[str, str]], Any]) -> "Int4":
        """Calls `function` with each leaf and the names of its last two axes. Words and blocks count as inputs."""
        by_block = _BY_OUTPUT if self.order == "words" else _BY_INPUT
        return replace(
            self,
            values=function(self.values, _BY_INPUT if self.order == "columns" else _BY_OUTPUT),
            scales=function(self.scales, by_block),
            zero_points=None if self.zero_points is None else function(self.zero_points, by_block),
        )

    def in_order(self, order: Order) -> "Int4":
        """Changes the layout, so that an interpreter can run another platform's kernel. The same layout is free."""
        if order == self.order:
            return self
        values = self.values
        if self.order == "words":
            values = ((values[..., None] >> 4 * jnp.arange(8) & 15) - 8).reshape(*values.shape[:-1], -1)
        unpacked = replace(self, values=values).map_with_axes(lambda x, axes: x if axes == _BY_INPUT else x.mT)
        return Int4.of(unpacked.values, unpacked.scales, unpacked.zero_points, self.scales.dtype, order)

    def astype(self, dtype: DTypeLike) -> Float[Array, "*stack inputs outputs"]:
        if self.order == "words":
            return self.in_order("rows").astype(dtype)
        # A GPU's compiler fuses this into a matmul only if the values keep their own order until the end.
        by_row = self.order == "rows"

        def by_block(x: Array) -> Array:
            return x.mT[..., None].astype(dtype) if by_row else x[..., None, :].astype(dtype)

        values, blocks = self.values.astype(dtype), self.scales.shape[-2]
        values = values.reshape(*values.shape[:-1], blocks, -1) if by_row else in_blocks(values, blocks)
        if self.zero_points is not None:
            values -= by_block(self.zero_points)
        decoded = (values * by_block(self.scales)).reshape(self.values.shape)
        return decoded.mT if by_row else decoded
