"""Sizes a model for a slice by the engine's own rules, and optionally compiles it with the real compiler."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from qwen3vl_jax.config import Config
from qwen3vl_jax.engine.fitting import fit_steps
from qwen3vl_jax.engine.setup import default_mesh_shape
from qwen3vl_jax.engine.sizes import Limits, Sizes, cache_bytes, fit_sizes
from qwen3vl_jax.engine.steps import Steps
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.kernels.selection import choose_kernels, shapes_on
from qwen3vl_jax.model import Qwen3VL
from qwen3vl_jax.model.decoder_layer import decoder_cache_spec
from qwen3vl_jax.processing.media.sizing import largest_segment
from qwen3vl_jax.processing.settings import QWEN_DEFAULT_OPTIONS
from qwen3vl_jax.sharding import abstract_mesh, check_mesh, device_bytes, make_mesh
from qwen3vl_jax.tools.planning.slices import Slice
from qwen3vl_jax.tools.planning.topology import gpu_devices, tpu_devices
from qwen3vl_jax.weights.footprint import decode_bytes
from qwen3vl_jax.weights.layout import WeightLayout
from qwen3vl_jax.weights.quantisation import Quantisation


@dataclass(frozen=True)
class Plan:
    """How a model would be laid out on a slice, and whether it fits."""

    config: Config
    slice: Slice
    mesh: dict[str, int]
    dtype: np.dtype
    weight_bytes: int
    """The weights' size. Like the other counts of bytes, it is per device."""
    decode_bytes: int
    """The fewest bytes that a decode step of one sequence reads on the busiest device, excluding the KV cache."""
    sizes: Sizes | None
    """None if the model does not fit."""
    obstacle: str | None = None
    """Why the model does not fit, or None if it does."""
    quantisation: Quantisation | None = None
    limits: Limits = field(default_factory=Limits)
    kernels: str = "auto"
    """The value of `--kernels` with which the steps are compiled."""
    programs: dict[str, dict[str, int]] = field(default_factory=dict)
    """The compiler's memory figures, once compiled."""

    @property
    def cache_bytes(self) -> int:
        return cache_bytes(self.config, self.sizes, self.mesh["tensor"], self.dtype.itemsize) if self.sizes else 0

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent state, which a decode step reads and writes."""
        return decoder_cache_spec(self.config.text, self.mesh["tensor"], self.dtype.itemsize).bytes_per_sequence

    @property
    def max_num_seqs(self) -> int:
        """How many sequences a replica runs at once."""
        return min(self.limits.max_num_seqs, self.sizes.seqs * self.sizes.shards) if self.sizes else 0

    @property
    def free_bytes(self) -> int:
        """The memory that the weights leave on a device."""
        return self.slice.chip.memory - self.weight_bytes

    def fit_sizes(self, working_scale: float = 1) -> Sizes:
        segment, platform = largest_segment(QWEN_DEFAULT_OPTIONS, self.config.vision), self.slice.chip.platform
        return fit_sizes(
            self.config,
            self.limits,
            self.mesh,
            itemsize=self.dtype.itemsize,
            platform=platform,
            free_bytes=self.free_bytes,
            max_segment_tokens=segment,
            working_scale=working_scale,
            has_mtp=self.limits.wants_mtp(self.config),
        )

    def summary(self) -> dict[str, Any]:
        return {
            "topology": str(self.slice),
            "fits": self.obstacle is None,
            "compiled": bool(self.programs),
            "mesh": self.mesh,
            "weight_bytes_per_device": self.weight_bytes,
            "kv_cache_bytes_per_device": self.cache_bytes,
            "kv_cache_tokens": self.sizes.kv_cache_tokens * self.mesh["data"] if self.sizes else 0,
            "max_model_len": self.sizes.max_model_len if self.sizes else 0,
            "max_num_seqs": self.max_num_seqs * self.mesh["data"],
            "state_bytes_per_sequence": self.state_bytes,
            "decode_floor_ms": 1e3 * (self.decode_bytes + 2 * self.state_bytes) / self.slice.chip.bandwidth,
            "obstacle": self.obstacle,
            "programs": self.programs,
        }


def make_plan(
    config: Config,
    slice: Slice,
    mesh: dict[str, int] | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    limits: Limits | None = None,
    quantisation: Quantisation | None = None,
    kernels: str = "auto",
) -> Plan:
    """Sizes the weights, the KV cache and the steps for a slice, without compiling anything."""
    dtype, chip, limits = jnp.dtype(dtype), slice.chip, limits or Limits()
    mesh = mesh or default_mesh_shape(config, slice.devices, chip.platform, chip.memory, quantisation)
    check_mesh(config, mesh, slice.devices)
    layout = WeightLayout(
        config,
        abstract_mesh(mesh | {"data": 1}),
        dtype,
        scan_layers=True,
        quantisation=quantisation,
        has_mtp=limits.wants_mtp(config),
    )
    weights = device_bytes(layout.shapes)
    plan = Plan(
        config,
        slice,
        mesh,
        dtype,
        weight_bytes=weights,
        decode_bytes=decode_bytes(layout),
        sizes=None,
        quantisation=quantisation,
        limits=limits,
        kernels=kernels,
    )
    if weights >= chip.memory:
        return replace(
            plan, obstacle=f"The weights take {weights / 2**30:.1f} of {chip.memory / 2**30:.1f} GiB a device."
        )
    try:
        return replace(plan, sizes=plan.fit_sizes())
    except SetupError as error:
        return replace(plan, obstacle=str(error))


def planned_steps(plan: Plan) -> Steps:
    """Makes the steps that an engine would run on the slice, on devices that exist only for the compiler."""
    return steps_on(make_mesh({**plan.mesh, "data": 1}, compiler_devices(plan.slice)), plan)


def compiler_devices(slice: Slice) -> list[Any]:
    if slice.chip.platform == "tpu":
        return tpu_devices(f"{slice.family}:{slice.chip.grids[slice.count]}")
    return gpu_devices(slice.family, slice.devices)


def steps_on(mesh: Mesh, plan: Plan) -> Steps:
    """Makes the plan's steps on a mesh of devices that cannot run them."""
    assert plan.sizes is not None
    shapes = shapes_on(
        mesh, plan.config, plan.dtype, plan.quantisation, cache_dtype=plan.sizes.cache_dtype, can_run=False
    )
    model = Qwen3VL(plan.config, plan.dtype, choose_kernels(plan.kernels, shapes, mesh))
    layout = WeightLayout(plan.config, mesh, plan.dtype, quantisation=plan.quantisation, has_mtp=plan.sizes.has_mtp)
    return Steps(model, layout, plan.sizes)


def compile_plan(plan: Plan, steps: Steps) -> Plan:
    """Compiles the largest bucket of each step, and shrinks the cache if they need it, as an engine's start does."""
    try:
        steps = fit_steps(steps, plan.free_bytes, plan.fit_sizes)
    except jax.errors.JaxRuntimeError as error:
        return replace(plan, obstacle=f"The compiler refused a step: {str(error).splitlines()[0][:300]}")
    except SetupError as error:
        return replace(plan, obstacle=str(error))
    programs = {}
    for name, size in steps.largest_programs:
        memory = steps.program(name, size).memory_analysis()
        assert memory is not None
        programs[name] = {"argument_bytes": memory.argument_size_in_bytes, "temporary_bytes": memory.temp_size_in_bytes}
    return replace(plan, sizes=steps.sizes, programs=programs)
