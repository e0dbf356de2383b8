"""Splits the parameters into trainable and frozen ones, adds LoRA factors, and merges them back.

Both sets are flat dictionaries of stacked layers, with the keys that `checkpoint.runs` describes.
"""

import re
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from qwen3vl_jax.checkpoint.load import HostShards, load_parameter, read_quantised
from qwen3vl_jax.checkpoint.names import Parameter, parameters
from qwen3vl_jax.checkpoint.runs import stack_indexes, stack_key
from qwen3vl_jax.checkpoint.stored import StoredWeights
from qwen3vl_jax.config import Config
from qwen3vl_jax.errors import InputError
from qwen3vl_jax.kernels.low_rank import LowRank
from qwen3vl_jax.model.layers import Params
from qwen3vl_jax.sharding import shardings, zeros
from qwen3vl_jax.weights.adapters import AdapterSlots
from qwen3vl_jax.weights.quantisation import Quantisation, input_axis, placed

FlatParams = dict[str, Any]
ParameterReader = Callable[[Parameter], Any]
"""Reads one parameter of the base model: in float32, or as its quantised values, scales and zero points."""
PARTS = ("vision", "mergers", "decoder")
LINEAR = (
    *("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("qkv", "proj", "linear_fc1", "linear_fc2"),
)
DELTA_LINEAR = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")


def default_targets(config: Config) -> tuple[str, ...]:
    """Returns what LoRA adapts by default: every projection except the routed experts, their gates and the head."""
    return (*LINEAR, *DELTA_LINEAR) if config.text.linear_attention else LINEAR


def part_of(key: str) -> str:
    """Returns which of `PARTS` a parameter belongs to."""
    return "mergers" if "merger" in key else "vision" if key.startswith("visual") else "decoder"


def read_targets(given: Iterable[str], config: Config) -> list[str]:
    """Parses the values of `--lora-targets`. The result is empty for the default targets."""
    names = re.findall(r"[^\s,]+", given if isinstance(given, str) else ",".join(given))
    linear = default_targets(config)
    groups = {"all-linear": linear, "all": linear, "experts": ("gate_up_experts", "down_experts")}
    if unknown := [name for name in names if name not in (*linear, *groups)]:
        raise InputError(f"--lora-targets takes {', '.join(linear)}, experts and all-linear; not {unknown[0]!r}.")
    targets = {target for name in names for target in groups.get(name, [name])}
    return [] if targets == set(linear) else sorted(targets)


@dataclass(frozen=True)
class TrainingLayout:
    """Which parameters are trainable, and the shape, dtype and sharding of every array."""

    config: Config
    mesh: Mesh
    dtype: np.dtype
    """The dtype of the frozen parameters. Trainable parameters are float32."""
    freeze: Collection[str] = ()
    lora_rank: int = 0
    lora_scale: float = 2.0
    """LoRA's alpha divided by its rank."""
    lora_targets: Collection[str] = ()
    """The projections that LoRA adapts. Empty stands for `default_targets`."""
    quantisation: Quantisation | None = None
    """How the frozen decoder is quantised under LoRA."""

    def __post_init__(self) -> None:
        if not set(self.freeze) < set(PARTS):
            raise InputError(f"--freeze takes some, but not all, of {', '.join(PARTS)}; not {', '.join(self.freeze)}.")
        if self.lora_targets and not set(self.lora_targets) >= set(default_targets(self.config)):
            present = {stack[0].projection for key, stack in self.stacks.items() if self._is_unfrozen(key)}
            if absent := sorted(set(self.lora_targets) - present):
                advice = " A mixture of experts has `experts` in place of the MLP." if self.config.text.experts else ""
                raise InputError(
                    f"--lora-targets names {absent[0]}, which this model lacks or --freeze covers.{advice}"
                )

    @cached_property
    def stacks(self) -> dict[str, list[Parameter]]:
        """For each key, the parameters that are stacked under it, in the order of their layers."""
        stacks: dict[str, list[Parameter]] = {}
        for parameter in sorted(self._indexes, key=self.key_of):
            stacks.setdefault(self.key_of(parameter), []).append(parameter)
        return stacks

    def key_of(self, parameter: Parameter) -> str:
        return stack_key(parameter, len(self.config.text.layer_group))

    @cached_property
    def _indexes(self) -> dict[Parameter, tuple[int, ...]]:
        return stack_indexes(self.config)

    @cached_property
    def shapes(self) -> tuple[FlatParams, FlatParams]:
        """The shapes of the trainable parameters, and those of the frozen parameters."""
        trainable, frozen = {}, {}
        targets = self.lora_targets or default_targets(self.config)
        for key, (first, *rest) in self.stacks.items():
            place = partial(placed, self.mesh, first.axes, layers=1 + len(rest) if self._indexes[first] else None)
            if self._is_unfrozen(key) and not self.lora_rank:
                trainable[key] = place(jax.ShapeDtypeStruct(first.shape, jnp.float32))
                continue
            dtype = jnp.float32 if first.keeps_float32 else self.dtype
            base = jax.eval_shape(partial(self._maybe_quantised, key), jax.ShapeDtypeStruct(first.shape, dtype))
            is_target = first.projection in targets and first.path[-1] != "bias"
            if self._is_unfrozen(key) and is_target:
                factors: list[Any] = AdapterSlots(self.lora_rank).shapes(first, self.mesh, jnp.float32)
                frozen[key], trainable[f"{key}-a"], trainable[f"{key}-b"] = place(LowRank(base, *factors))
            else:
                frozen[key] = place(base)
        return trainable, frozen

    def reader(self, weights: StoredWeights) -> ParameterReader:
        """Returns a reader of the base model. Quantised values are loaded as stored, if this layout uses their type."""
        keeps_stored = self.quantisation == Quantisation.stored(weights)

        def read(parameter: Parameter) -> Any:
            if not (self.quantisation and self._is_quantised(self.key_of(parameter))):
                return load_parameter(weights, self.mesh, jnp.float32, parameter)
            if not keeps_stored:
                # It is quantised from the run's dtype, as in the engine.
                return load_parameter(weights, self.mesh, self.dtype, parameter)
            blocks = self.quantisation.blocks(self.mesh, parameter.axes, parameter.shape)
            parts = read_quantised(weights.stored[parameter], self.mesh, parameter, input_axis(parameter.axes), blocks)
            values, scales, zero_points = jax.tree.map(HostShards.to_devices, parts)
            lacks_zero_points = self.quantisation.has_zero_points and zero_points is None
            return values, scales, jnp.zeros_like(scales) if lacks_zero_points else zero_points

        return read

    def load(self, read: ParameterReader, seed: int) -> tuple[FlatParams, FlatParams]:
        """Puts the trainable and the frozen parameters on the devices, and returns both.

        The LoRA factor that multiplies the inputs is random and the other is zero, so the first step sees the base
        model.
        """

        def make(key: str, target: Any) -> Any:
            if key not in self.stacks:
                rng, is_expert = np.random.default_rng([seed, zlib.crc32(key.encode())]), "_experts-" in key
                bound = target.shape[-2 if is_expert else -1] ** -0.5 if key[-1] == "ab"[is_expert] else 0
                factor = rng.uniform(-bound, bound, target.shape).astype(np.float32)
                return jax.make_array_from_callback(target.shape, target.sharding, factor.__getitem__)
            if not self._indexes[self.stacks[key][0]]:
                return jax.device_put(read(self.stacks[key][0]).astype(target.dtype), target.sharding)
            # A layer at a time, since one stack of experts can be most of a device's memory.
            insert = partial(self._insert_quantised, key) if self._is_quantised(key) else _insert
            stack, insert = zeros(target), jax.jit(insert, donate_argnums=0, out_shardings=shardings(target))
            for parameter in self.stacks[key]:
                stack = jax.block_until_ready(insert(stack, read(parameter), *self._indexes[parameter]))
            return stack

        trainable, frozen = ({key: make(key, target) for key, target in shapes.items()} for shapes in self.shapes)
        return trainable, frozen

    def params(self, trainable: FlatParams, frozen: FlatParams) -> Params:
        """Returns the tree for `Qwen3VL.apply`, with stacked layers. An adapted weight is a `LowRank` leaf."""
        flat = {key: (trainable | frozen)[key] for key in self.stacks}
        for key in flat:
            if f"{key}-a" in trainable:
                flat[key] = LowRank(flat[key], trainable[f"{key}-a"], self.lora_scale * trainable[f"{key}-b"])
        return traverse_util.unflatten_dict(flat, sep="-")

    def merged(self, trainable: FlatParams, frozen: FlatParams) -> Params:
        """Returns the public parameter tree, with quantised weights dequantised and LoRA merged."""
        flat, arrays = {}, trainable | frozen
        for parameter in parameters(self.config):
            key, index = self.key_of(parameter), self._indexes[parameter]
            value = arrays[key][index]
            if self._is_quantised(key):
                value = value.astype(jnp.float32) if "experts" in parameter.axes else value.astype(jnp.float32).T
            if f"{key}-a" in trainable:
                change = jnp.matmul(arrays[f"{key}-b"][index], arrays[f"{key}-a"][index], precision="highest")
                value = value.astype(jnp.float32) + self.lora_scale * change
            flat[parameter.path] = value
        return traverse_util.unflatten_dict(flat)

    def _is_unfrozen(self, key: str) -> bool:
        return part_of(key) not in self.freeze

    def _is_quantised(self, key: str) -> bool:
        """A stack has one type, so it is unquantised if any of its layers is unquantised in the checkpoint."""
        return self.quantisation is not None and all(
            self.quantisation.covers(parameter.path) for parameter in self.stacks[key]
        )

    def _maybe_quantised(self, key: str, value: Any) -> Any:
        if self.quantisation is None or not self._is_quantised(key):
            return value
        return self.quantisation.apply(self.mesh, self.stacks[key][0].axes, value, self.dtype)

    def _insert_quantised(self, key: str, stack: Any, layer: Any, index: int) -> Any:
        return jax.tree.map(partial(_insert, index=index), stack, self._maybe_quantised(key, layer))


def _insert(stack: jax.Array, layer: jax.Array, index: int) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, layer.astype(stack.dtype), index, 0)
