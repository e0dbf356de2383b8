"""The form in which the devices hold each weight: fused with its neighbours, padded, or quantised."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from qwen3vl_jax.checkpoint.names import Parameter, ParamPath
from qwen3vl_jax.checkpoint.stored import aligned_empty
from qwen3vl_jax.config import TextConfig
from qwen3vl_jax.kernels.backends import weight_order
from qwen3vl_jax.kernels.backends.cpu.matmul import input_padding
from qwen3vl_jax.kernels.low_rank import LowRank
from qwen3vl_jax.kernels.weight_types import Fused, Padded
from qwen3vl_jax.model.gated_delta_net import by_key_head, conv_by_key_head, split_qkv
from qwen3vl_jax.model.rotary import rotary_order
from qwen3vl_jax.quantisation.eight_bit import RowQuantised
from qwen3vl_jax.weights.fused import FUSIONS
from qwen3vl_jax.weights.quantisation import Axes, Quantisation, is_head, is_quantised


@dataclass(frozen=True)
class HeldWeight:
    """One leaf of the engine's parameter tree, and the public parameters that it is made of."""

    path: ParamPath
    parts: tuple[Parameter, ...]

    @staticmethod
    def alone(parameter: Parameter) -> "HeldWeight":
        return HeldWeight(parameter.path, (parameter,))

    @staticmethod
    def fused(parameters: list[Parameter]) -> "list[HeldWeight]":
        """Returns a layer's weights as `FusedDecoderLayer` reads them: projections that share an input are one."""
        remaining, held = {parameter.path: parameter for parameter in parameters}, []
        for parameter in parameters:
            for name, parts in FUSIONS.items():
                if parameter.path[-2] == parts[0]:
                    fused = tuple(remaining.pop((*parameter.path[:-2], part, "weight")) for part in parts)
                    held.append(HeldWeight((*parameter.path[:-2], name), fused))
        return held + list(map(HeldWeight.alone, remaining.values()))

    @property
    def first_path(self) -> ParamPath:
        """The path of its first public parameter. All parts of a weight are quantised in the same way."""
        return self.parts[0].path

    @property
    def is_fused(self) -> bool:
        return len(self.parts) > 1

    @property
    def axes(self) -> Axes:
        first = self.parts[0].axes
        return (first[0], None, first[1]) if self.is_fused else first


@dataclass(frozen=True)
class WeightFormats:
    text: TextConfig
    mesh: Mesh
    dtype: np.dtype
    quantisation: Quantisation | None

    @property
    def kv_heads(self) -> int:
        """The KV heads on all devices together. With more devices than heads, each gets a copy of the one it uses."""
        return max(self.text.num_kv_heads, self.mesh.shape["tensor"])

    @property
    def is_made_by_numpy(self) -> bool:
        """Whether to build the weights on the host.

        A CPU device uses numpy's arrays in place. Those get huge pages, and fill several times faster than XLA's.
        """
        return self._has_cpu_layout and self.mesh.size == 1 and not self.quantisation

    def is_quantised(self, path: ParamPath) -> bool:
        if not self.quantisation:
            return False
        if path[0] == "mtp":
            # However the MTP head is stored, it is held in eight bits beside an 8-bit decoder, and else unquantised.
            return self.quantisation.name != "int4" and is_quantised(("language_model", *path[1:]))
        return self.quantisation.covers(path) or (is_head(path, self.text) and self._is_cpu_int8)

    def is_as_stored(self, weight: HeldWeight) -> bool:
        is_converted = self.is_quantised(weight.first_path) or self._is_bfloat16_head(weight)
        return not (weight.is_fused or self._padding(weight) or is_converted or self._is_float32(weight.first_path))

    def read_dtype(self, parameter: Parameter) -> Any:
        return jnp.float32 if self._is_float32(parameter.path) else self.dtype

    def make(self, weight: HeldWeight, parts: list[Any]) -> Any:
        """Builds a weight from JAX or numpy arrays: each part's values, or (quantised values, scales, zero points)."""
        if self.is_as_stored(weight):
            return parts[0]
        if self._is_float32(weight.first_path):
            return self._as_the_kernels_take(weight.path[-2], parts[0].astype(jnp.float32))
        if self._is_bfloat16_head(weight):
            return parts[0].astype(jnp.bfloat16)
        if isinstance(parts[0], LowRank):
            return LowRank(self.make(weight, [part.weight for part in parts]), *self._join_factors(weight, parts))
        if self.quantisation and self.quantisation.has_zero_points:
            parts = [_with_zero_points(part) for part in parts]
        joined = jax.tree.map(partial(self._join, weight, self._padding(weight)), *parts)
        if not (self.quantisation and self.is_quantised(weight.first_path)):
            return Fused(joined) if weight.is_fused else Padded(joined)
        if self._is_cpu_int8 and "experts" not in weight.axes:
            return RowQuantised.of(joined)
        return self.quantisation.apply(self.mesh, weight.axes, joined, self.dtype)

    @property
    def _has_cpu_layout(self) -> bool:
        """Whether this is a CPU's layout: weights are padded or `RowQuantised`, and int8 covers the head too."""
        return weight_order(self.mesh) == "words"

    @property
    def _is_cpu_int8(self) -> bool:
        return self._has_cpu_layout and self.quantisation is not None and self.quantisation.name == "int8"

    def _is_float32(self, path: ParamPath) -> bool:
        """Whether this is a layer's zero-centred norm, or one of Gated DeltaNet's small parameters."""
        if path[0] not in ("language_model", "mtp") or not path[1].startswith("layers_"):
            return False
        if path[2] == "linear_attn":
            return "_proj" not in path[3]
        return self.text.zero_centred_norms and path[-2].endswith("norm")

    def _as_the_kernels_take(self, module: str, x: Any) -> Any:
        """Does once what the public modules do to such a parameter in each call."""
        if module == "conv1d" and self.text.linear_attention:
            return conv_by_key_head(self.text.linear_attention, x)
        if module in ("q_norm", "k_norm"):
            return 1 + rotary_order(self.text, x, 0)
        return 1 + x if module.endswith("layernorm") else x

    def _is_bfloat16_head(self, weight: HeldWeight) -> bool:
        """Whether this is a head to keep in bfloat16. In float32, a CPU reads it slower than a whole 4-bit decoder."""
        stays_exact = self.quantisation and self.quantisation.name == "int4" and self.quantisation.has_bfloat16_head
        return bool(stays_exact) and self._has_cpu_layout and is_head(weight.path, self.text)

    def _padding(self, weight: HeldWeight) -> int:
        *_, module, name = weight.first_path
        is_projection = name == "weight" and module.endswith(("_proj", "_proj_qkv", "_fc1", "_fc2"))
        is_in_blocks = self.is_quantised(weight.first_path) and not self._is_cpu_int8
        if not (is_projection and self._has_cpu_layout and self.mesh.size == 1) or is_in_blocks:
            return 0
        return input_padding(weight.parts[0].shape[-1], self.dtype)

    def _join_factors(self, weight: HeldWeight, parts: list[LowRank]) -> tuple[Any, Any]:
        """Joins LoRA factors. Each part of a fused weight gets its own ranks, which the others multiply by zero."""
        if not weight.is_fused:
            return parts[0].a, parts[0].b
        rank, count = len(parts[0].a), len(parts)
        spread = [jnp.pad(part.b, ((0, 0), (i * rank, (count - 1 - i) * rank))) for i, part in enumerate(parts)]
        return jnp.concatenate([part.a for part in parts]), self._join(weight, 0, *spread)

    def _join(self, weight: HeldWeight, padding: int, *parts: Any) -> Any:
        """Interleaves the fused parts in groups, so that each device's slices of all the parts are contiguous."""
        text, inputs = self.text, parts[0].shape[-1]
        if weight.path[-1] == "qkv_proj":
            q, k, v = (x.reshape(-1, text.head_dim, inputs) for x in parts)
            q, gates = (q[::2], [q[1::2]]) if text.has_attention_gate else (q, [])
            q, k = (rotary_order(text, x, axis=1) for x in (q, k))
            if (copies := self.kv_heads // text.num_kv_heads) > 1:
                k, v = (x.repeat(copies, axis=0) for x in (k, v))
            parts = tuple(x.reshape(self.kv_heads, -1, inputs) for x in (q, k, v, *gates))
        elif weight.is_fused and "linear_attn" in weight.path and (sizes := text.linear_attention):
            if weight.path[-1] == "in_proj_qkvz":
                parts = (*split_qkv(sizes, parts[0], axis=0), parts[1])
            parts = tuple(by_key_head(sizes, parts, axis=0))
        elif weight.is_fused:
            groups = math.gcd(len(parts[0]), self.mesh.shape["tensor"])
            parts = tuple(x.reshape(groups, -1, inputs) for x in parts)
        return _concatenated(parts, padding)


def _with_zero_points(part: Any) -> Any:
    """Fills in missing zero points with zeros, since a checkpoint may have them in only some matrices."""
    return (*part[:2], jnp.zeros_like(part[1])) if isinstance(part, tuple) and part[2] is None else part


def _concatenated(parts: tuple[Any, ...], padding: int) -> Any:
    """Concatenates matrices by rows, with `padding` zeros after each row."""
    *stack, _, inputs = parts[0].shape
    if not isinstance(parts[0], np.ndarray):
        return jnp.pad(jnp.concatenate(parts, -2), [*[(0, 0)] * (len(stack) + 1), (0, padding)])
    joined = aligned_empty((*stack, sum(part.shape[-2] for part in parts), inputs + padding), parts[0].dtype)
    # numpy copies integers in bulk, and bfloat16 one value at a time.
    bits = joined.view(f"u{joined.itemsize}")
    np.concatenate([part.view(bits.dtype) for part in parts], -2, out=bits[..., :inputs])
    bits[..., inputs:] = 0
    return joined
