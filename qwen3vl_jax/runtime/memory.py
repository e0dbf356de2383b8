"""Measures the devices' memory, and explains what to change when something does not fit."""

import os
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import jax
from jax import Device
from jax.sharding import Mesh
from jaxtyping import PyTree

from qwen3vl_jax import GPU_SHARE
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.runtime.hosts import min_across_hosts
from qwen3vl_jax.sharding import device_bytes, format_mesh


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def device_memory() -> int:
    return _limit(jax.local_devices()[0]) or host_memory()


def free_bytes(mesh: Mesh) -> int | None:
    """Returns the free memory of the fullest device on any host, or None on a CPU."""
    if not all(map(_limit, mesh.local_devices)):
        return None
    local = min(_limit(device) - device.memory_stats()["bytes_in_use"] for device in mesh.local_devices)
    return min_across_hosts(mesh, [local >> 20])[0] << 20


def _limit(device: Device) -> int:
    """Returns the bytes that jax may allocate on a device, or 0 if the device reports no limit."""
    stats = {} if device.platform == "cpu" else device.memory_stats() or {}
    limit = stats.get("bytes_limit", 0)
    # With no memory fraction set, jax's pool may grow to the whole GPU, part of which CUDA's context needs.
    # The pool's size alone does not tell: a fixed one may not have been taken yet.
    is_given = any(map(os.environ.get, ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")))
    grows = device.platform == "gpu" and not is_given and stats.get("pool_bytes", limit) < 0.99 * limit
    return int(GPU_SHARE * limit) if grows else limit


def require_room(
    mesh: Mesh,
    what: str,
    shapes: PyTree,
    alternatives: Callable[[list[int]], Iterable[tuple[str, Any]]],
    advice: str = "",
) -> int | None:
    """Checks that `shapes` fit. Returns the bytes left on a device, or None on a CPU.

    `alternatives` takes larger device counts, and yields settings that need less memory, each with its shapes. The
    error names the first two that would fit.
    """
    free = free_bytes(mesh)
    room, sharing = (host_memory(), len(mesh.local_devices)) if free is None else (free, 1)
    if (needed := device_bytes(shapes) * sharing) < room:
        return None if free is None else free - needed
    # A CPU's devices share its memory, so more would not help.
    counts = [] if free is None else [mesh.size << doubling for doubling in range(1, 8)]
    # A fifth is left for the steps' own memory.
    fitting = list(
        islice((setting for setting, other in alternatives(counts) if device_bytes(other) * sharing < 0.8 * room), 2)
    )
    raise SetupError(
        f"On the mesh {format_mesh(mesh.shape)} {what} take {needed / 2**30:.1f} GiB of the "
        f"{room / 2**30:.1f} GiB that {'this host' if free is None else 'a device'} has."
        + (f" It would fit {', or '.join(fitting)}." if fitting else "")
        + advice
    )
