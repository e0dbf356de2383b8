"""Builds the engine's parameter tree on the devices, a layer at a time, so that they never hold two copies."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from qwen3vl_jax.checkpoint.load import HostShards, read_parameter, read_quantised
from qwen3vl_jax.checkpoint.names import Parameter, ParamPath, mtp_parameters, parameters
from qwen3vl_jax.checkpoint.read_ahead import THREADS, ReadAhead
from qwen3vl_jax.checkpoint.stored import StoredWeights, whole
from qwen3vl_jax.config import Config
from qwen3vl_jax.errors import CheckpointError
from qwen3vl_jax.kernels.experts import Stack
from qwen3vl_jax.kernels.low_rank import LowRank
from qwen3vl_jax.model import Qwen3VL
from qwen3vl_jax.model.layers import Params
from qwen3vl_jax.quantisation.int4 import Int4
from qwen3vl_jax.runtime.platform import Platform
from qwen3vl_jax.sharding import shardings, zeros
from qwen3vl_jax.weights.adapters import AdapterSlots
from qwen3vl_jax.weights.formats import HeldWeight, WeightFormats
from qwen3vl_jax.weights.fused import FusedDecoderLayer
from qwen3vl_jax.weights.quantisation import NO_ROUNDING_TO_INT4, Quantisation, input_axis, placed

Loader = Callable[[Parameter], jax.Array | tuple]
"""A function that returns a parameter's values, or its quantised values, their scales and any zero points."""


@dataclass(frozen=True)
class _Group:
    """Weights that one compiled program packs: those of layers of the same form, or one weight outside the layers."""

    layers: list[list[HeldWeight]]
    stack_path: ParamPath | None = None
    """The path of the stack, if the layers are stacked."""


@dataclass(frozen=True)
class WeightLayout:
    """The shapes and shardings in which an engine holds a model, and the code that packs stored weights into them."""

    config: Config
    mesh: Mesh
    dtype: np.dtype
    scan_layers: bool | None = None
    """Whether to stack the layers and scan over them. None uses the platform's default."""
    quantisation: Quantisation | None = None
    adapter_slots: AdapterSlots = AdapterSlots()  # noqa: RUF009
    has_mtp: bool = False
    """Whether the tree also holds the checkpoint's multi-token prediction head, under "mtp"."""

    @property
    def parameters(self) -> list[Parameter]:
        return parameters(self.config) + (mtp_parameters(self.config) if self.has_mtp else [])

    @property
    def stacked(self) -> bool:
        """Whether the layers are scanned. They are not if their groups differ in which weights are quantised."""
        text, size = self.config.text, len(self.config.text.layer_group)
        unquantised = self.quantisation.unquantised if self.quantisation else ()
        counts = Counter((int(path[1].removeprefix("layers_")) % size, path[2:]) for path in unquantised)
        if any(layers < text.num_layers // size for layers in counts.values()):
            return False
        return Platform.of(self.mesh).scan_layers if self.scan_layers is None else self.scan_layers

    @cached_property
    def formats(self) -> WeightFormats:
        return WeightFormats(self.config.text, self.mesh, self.dtype, self.quantisation)

    def adapt(self, model: Qwen3VL) -> Qwen3VL:
        """Returns the model with the layers that read this layout's tree."""
        return model.clone(layer_driver="scan" if self.stacked else "jit_loop", layer_cls=FusedDecoderLayer)

    @cached_property
    def shapes(self) -> Params:
        """What `pack` returns, as `ShapeDtypeStruct`s with shardings."""
        flat: dict[ParamPath, Any] = {}
        for group, shapes in zip(self._groups, self._group_shapes, strict=True):
            for layer in group.layers[: 1 if group.stack_path else None]:
                flat |= _by_path(group, layer, shapes)
        return traverse_util.unflatten_dict(flat)

    def load(self, weights: StoredWeights, on_loaded: Callable[[Parameter], None]) -> Params:
        """Reads and packs stored weights, and reports each parameter that is done."""
        if self.formats.is_made_by_numpy and not self.stacked:
            return self._load_on_host(weights, on_loaded)
        read = self.loader(weights)

        def read_and_report(parameter: Parameter) -> Any:
            value = read(parameter)
            on_loaded(parameter)
            return value

        return self.pack(read_and_report)

    def loader(self, weights: StoredWeights) -> Loader:
        """Returns a loader for one call of `pack`. Quantised values stay as stored, if the engine holds that form."""
        quantisation = self.quantisation
        keeps_stored = quantisation == Quantisation.stored(weights)
        if not keeps_stored:
            self.refuse_rounding_to_int4()
        self.adapter_slots.require(AdapterSlots.needed(weights, quantisation))
        bare = {
            parameter: replace(stored, factors=None)
            for parameter, stored in weights.stored.items()
            if self._has_slot(parameter)
        }
        merged = replace(weights, stored={**weights.stored, **bare})

        def read(parameter: Parameter) -> HostShards | tuple:
            if not (quantisation and keeps_stored and quantisation.covers(parameter.path)):
                return read_parameter(merged, self.mesh, self.formats.read_dtype(parameter), parameter)
            blocks = quantisation.blocks(self.mesh, parameter.axes, parameter.shape)
            return read_quantised(weights.stored[parameter], self.mesh, parameter, input_axis(parameter.axes), blocks)

        parts = (part for weight in self._weights for part in weight.parts)
        ahead = ReadAhead(read, (part for part in parts if part in weights.all_stored))
        return lambda parameter: self._with_factors(
            jax.tree.map(HostShards.to_devices, ahead(parameter)), parameter, weights
        )

    def _has_slot(self, parameter: Parameter) -> bool:
        is_adapted = parameter.projection in self.adapter_slots.projections and parameter.path[0] != "mtp"
        return is_adapted and self.formats.is_quantised(parameter.path)

    def _with_factors(self, value: Any, parameter: Parameter, weights: StoredWeights | None = None) -> Any:
        if isinstance(value, LowRank) or not self._has_slot(parameter):
            return value
        return self.adapter_slots.attach(value, parameter, weights, self.mesh, self.dtype)

    def refuse_rounding_to_int4(self) -> None:
        if self.quantisation and self.quantisation.name == "int4":
            raise CheckpointError(
                f"This engine holds 4-bit weights, and {NO_ROUNDING_TO_INT4}. Give it a 4-bit checkpoint with the same "
                "group size, symmetry and unquantised layers, or load the model with --quantize none or int8."
            )

    def pack(self, load: Loader, mtp: Params | None = None) -> Params:
        """Builds the tree. If `mtp` is given, that is its MTP head, already packed."""

        def read(layer: list[HeldWeight]) -> list[list[Any]]:
            return [[self._with_factors(load(part), part) for part in weight.parts] for weight in layer]

        flat: dict[ParamPath, Any] = {}
        # Each layer is packed, and its parts freed, before the next is placed. Otherwise a GPU's allocator puts packed
        # weights in those holes, and wastes gigabytes on the difference.
        for group, shapes, packer in zip(self._groups, self._group_shapes, self._packers, strict=True):
            if mtp and group.layers[0][0].path[0] == "mtp":
                continue
            if group.stack_path:
                stack = zeros(shapes)
                for index, layer in enumerate(group.layers):
                    stack = jax.block_until_ready(packer(stack, read(layer), index))
                flat |= _by_path(group, group.layers[0], stack)
            else:
                for layer in group.layers:
                    flat |= _by_path(group, layer, jax.block_until_ready(packer(read(layer))))
        return traverse_util.unflatten_dict(flat) | ({"mtp": mtp} if mtp else {})

    def _load_on_host(self, weights: StoredWeights, on_loaded: Callable[[Parameter], None]) -> Params:
        """Loads with numpy. Each thread fuses a weight once it has read the parts, so that their memory is reused."""

        def make(weight: HeldWeight) -> Any:
            parts = [
                weights.read(part, whole(part.shape)).astype(self.formats.read_dtype(part), copy=False)
                for part in weight.parts
            ]
            return self.formats.make(weight, parts)

        flat = {}
        with ThreadPoolExecutor(THREADS) as threads:
            for weight, values in zip(self._weights, threads.map(make, self._weights), strict=True):
                flat[weight.path] = values
                for part in weight.parts:
                    on_loaded(part)
        return jax.device_put(traverse_util.unflatten_dict(flat), shardings(self.shapes))

    @property
    def _weights(self) -> list[HeldWeight]:
        return [weight for group in self._groups for layer in group.layers for weight in layer]

    @cached_property
    def _groups(self) -> list[_Group]:
        outside, towers = [], dict[ParamPath, dict[int, list[Parameter]]]()
        for parameter in self.parameters:
            name, _, number = parameter.path[1].rpartition("_")
            if name in ("blocks", "layers"):
                towers.setdefault((parameter.path[0], name), {}).setdefault(int(number), []).append(parameter)
            else:
                outside.append(_Group([[HeldWeight.alone(parameter)]]))
        groups = dict[tuple, _Group]()
        for path, layers in towers.items():
            size = len(self.config.text.layer_group) if path[0] == "language_model" else 1
            is_stacked = self.stacked and path[0] != "mtp"
            for index, layer in sorted(layers.items()):
                stack_path = (path if size == 1 else (*path, f"layers_{index % size}")) if is_stacked else None
                form = path, stack_path, *((part.path[2:], self.formats.is_quantised(part.path)) for part in layer)
                groups.setdefault(form, _Group([], stack_path)).layers.append(HeldWeight.fused(layer))
        return [*outside, *groups.values()]

    @cached_property
    def _group_shapes(self) -> list[list[Any]]:
        """For each group, the shapes of one layer's weights, or of their stacks."""

        def as_loaded(part: Parameter) -> Any:
            unquantised = jax.ShapeDtypeStruct(part.shape, self.dtype)
            if not self._has_slot(part):
                return unquantised
            factors = self.adapter_slots.shapes(part, self.mesh, self.dtype)
            return LowRank(unquantised, *(jax.ShapeDtypeStruct(factor.shape, factor.dtype) for factor in factors))  # type: ignore[arg-type]

        def shape(weight: HeldWeight, layers: int | None) -> Any:
            parts = list(map(as_loaded, weight.parts))
            made = (
                parts[0]
                if self.formats.is_as_stored(weight)
                else jax.eval_shape(partial(self.formats.make, weight), parts)
            )
            return placed(self.mesh, weight.axes, made, layers)

        return [
            [shape(weight, len(group.layers) if group.stack_path else None) for weight in group.layers[0]]
            for group in self._groups
        ]

    @cached_property
    def _packers(self) -> list[Callable]:
        """The packing program of each group. They are cached, so that new weights are packed without compiling."""
        return [
            self._packer(group, shardings(shapes))
            for group, shapes in zip(self._groups, self._group_shapes, strict=True)
        ]

    def _packer(self, group: _Group, placement: Any) -> Callable:
        weights = group.layers[0]

        def make(parts: list[list[Any]]) -> list[Any]:
            return list(map(self.formats.make, weights, parts))

        def insert(stack: list[Any], parts: list[list[Any]], index: int) -> list[Any]:
            return jax.tree.map(partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0), stack, make(parts))

        if group.stack_path:
            return jax.jit(insert, out_shardings=placement, donate_argnums=0)
        if all(map(self.formats.is_as_stored, weights)):
            return make
        return jax.jit(make, out_shardings=placement)


def _by_path(group: _Group, layer: list[HeldWeight], values: list[Any]) -> dict[ParamPath, Any]:
    pairs = zip((weight.path for weight in layer), values, strict=True)
    if not group.stack_path:
        return dict(pairs)
    return {group.stack_path + path[2:]: _in_stack(x, path[-1].endswith("_experts")) for path, x in pairs}


def _in_stack(weight: Any, is_experts: bool) -> Any:
    """Wraps the weights that a kernel indexes by layer itself, so that the scan does not slice them."""
    if isinstance(weight, LowRank):
        return weight._replace(weight=_in_stack(weight.weight, is_experts))
    return Stack(weight) if is_experts or isinstance(weight, Int4) else weight
