"""Chooses a kernel for each operation: the fastest that `qwen3vl doctor` measured, or else the back ends' default."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from jax.sharding import Mesh

from qwen3vl_jax.config import Config
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.kernels.backends import INTERPRETING, backends_on, weight_order
from qwen3vl_jax.kernels.dispatch import Kernels
from qwen3vl_jax.kernels.operation import Kernel, Operation, Tiling
from qwen3vl_jax.kernels.ops.attention_gradients import ATTENTION_GRADIENTS
from qwen3vl_jax.kernels.ops.range_attention import RANGE_ATTENTION
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.kernels.trials import check_kernel
from qwen3vl_jax.kernels.tuning import Record, TuningFile
from qwen3vl_jax.runtime.platform import Platform

CHOICES = ("auto", "xla", "gpu", "tpu", "experimental")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidates:
    """The kernels that support a model on a device."""

    baseline: Kernels
    """Plain XLA, in the forms that suit the device."""
    kernels: dict[Operation, list[Kernel]]
    """The other kernels, in rising preference."""
    warnings: list[str]
    """Why a kernel that would have been the default is not among them."""

    def default(self, operation: Operation, experimental: bool = False) -> Kernel:
        """Returns the kernel that runs where nothing has been measured."""
        allowed = [kernel for kernel in self.kernels.get(operation, []) if experimental or not kernel.is_experimental]
        return allowed[-1] if allowed else self.baseline.declared(operation)


def shapes_on(mesh: Mesh, config: Config, dtype: np.dtype, quantisation: Any = None, **details: Any) -> KernelShapes:
    """Describes a model on a mesh. `quantisation` is the weights' `Quantisation`, and `details` are further fields."""
    if quantisation:
        details |= {"quantised_dtype": quantisation.dtype, "block": quantisation.block}
    return KernelShapes(config, mesh.shape["tensor"], dtype, devices=mesh.size, order=weight_order(mesh), **details)


def xla_kernels(shapes: KernelShapes, mesh: Mesh) -> Kernels:
    return Kernels(tuple(backends_on(mesh)[0].kernels(shapes)), mesh, Platform.of(mesh).patches_per_chunk)


def find_candidates(choice: str, shapes: KernelShapes, mesh: Mesh) -> Candidates:
    """Asks the back ends for their kernels. `choice` is the value of `--kernels`."""
    platform = Platform.of(mesh).name
    if choice not in CHOICES:
        raise SetupError(f"There are no kernels called {choice!r}. Choose from {', '.join(CHOICES)}.")
    if choice in ("gpu", "tpu") and choice != platform and not (platform == "cpu" and choice in INTERPRETING):
        kind = mesh.devices.flat[0].device_kind
        raise SetupError(f"--kernels {choice} needs a {choice.upper()}, but jax runs on {kind}.")
    found = Candidates(xla_kernels(shapes, mesh), {}, [])
    for backend in backends_on(mesh, choice)[1:]:
        if obstacle := backend.obstacle(shapes):
            found.warnings.append(f"Not using the {backend.name} kernels: {obstacle}.")
            continue
        for kernel in backend.kernels(shapes):
            if not kernel.operation.tuning_key(shapes):
                continue
            if not kernel.obstacle:
                found.kernels.setdefault(kernel.operation, []).append(kernel)
            elif choice == "experimental" or not kernel.is_experimental:
                found.warnings.append(f"Not using the {kernel.name} kernel: {kernel.obstacle}.")
    return found


def choose_kernels(
    choice: str,
    shapes: KernelShapes,
    mesh: Mesh,
    min_across_hosts: Callable[[Sequence[int]], list[int]] = list,
    check: bool = True,
) -> Kernels:
    """Chooses each operation's kernel and tiling. A kernel that has failed on any host gives way to the next.

    Args:
        choice: The value of `--kernels`. Only "auto" lets measurements choose between kernels.
        min_across_hosts: Makes the hosts of a replica agree, though their tuning files differ.
        check: Whether to run each kernel once against its reference. Kernels that are interpreted, or that `choice`
            names, are not checked.
    """
    found = find_candidates(choice, shapes, mesh)
    for warning in found.warnings:
        log.warning("%s", warning)
    if not found.kernels:
        return found.baseline
    file = TuningFile.of(mesh.devices.flat[0])
    records, chosen = file.read(), found.baseline
    check = check and shapes.can_run and not (Platform.of(mesh).name == "cpu" and choice in INTERPRETING)

    def passes(kernel: Kernel, failure: str | None) -> bool:
        if min_across_hosts([failure is None])[0]:
            return True
        log.warning("Not using the %s kernel: %s.", kernel.name, failure or "it failed on another host")
        return False

    for operation in _needed(found.kernels, shapes):
        kernels = found.kernels[operation]
        kernels[:] = [kernel for kernel in kernels if passes(kernel, _stored_failure(kernel, records, file))]
        while kernels:
            kernel = _agree(found, operation, choice, records, shapes, min_across_hosts)
            if kernel.backend == "xla":
                break
            is_trusted = not check or kernel.backend == choice
            if is_trusted or passes(kernel, check_kernel(kernel, shapes, mesh)):
                chosen = chosen.using(kernel)
                break
            kernels[:] = [other for other in kernels if other.name != kernel.name]
    return replace(chosen, needs_tuning=not records and Platform.of(mesh).name != "cpu")


def with_tiling(kernel: Kernel, tiling: Tiling) -> Kernel:
    return replace(kernel, function=partial(kernel.function, **tiling)) if tiling and kernel.function else kernel


def _needed(operations: Collection[Operation], shapes: KernelShapes) -> list[Operation]:
    if shapes.is_training:
        return [operation for operation in operations if operation in (RANGE_ATTENTION, ATTENTION_GRADIENTS)]
    return [operation for operation in operations if operation != ATTENTION_GRADIENTS]


def _stored_failure(kernel: Kernel, records: list[Record], file: TuningFile) -> str | None:
    """Describes a stored failure. A kernel that failed at one model's shapes is not trusted at any."""
    for record in records:
        if record.kernel == kernel.name and record.failure is not None:
            retry = f"To try it again, run `qwen3vl doctor` with that model, or delete {file.path}"
            return f"it failed with {record.shapes}: {record.failure}. {retry}"
    return None


def _agree(
    found: Candidates,
    operation: Operation,
    choice: str,
    records: list[Record],
    shapes: KernelShapes,
    min_across_hosts: Callable[[Sequence[int]], list[int]],
) -> Kernel:
    """Returns the kernel, with its tiling, that all hosts use. Hosts without results follow one that has them."""
    kernels = [found.baseline.declared(operation), *found.kernels[operation]]
    default = found.default(operation, experimental=choice == "experimental")
    results = {record.kernel: record for record in records if record.shapes == operation.tuning_key(shapes)}
    options = [(kernel, tiling) for kernel in kernels for tiling in kernel.tilings]

    def milliseconds(kernel: Kernel) -> float:
        return (results[kernel.name].ms if kernel.name in results else None) or math.inf

    # A kernel displaces the default only if both were timed.
    best = min(kernels, key=milliseconds) if choice == "auto" and milliseconds(default) < math.inf else default
    tuned = (best, results[best.name].tiling) if best.name in results else None
    (index,) = min_across_hosts([options.index(tuned) if tuned in options else len(options)])
    return with_tiling(*options[index]) if index < len(options) else default
