"""What the Mosaic GPU kernels need that differs between the versions of jax that they support."""

from typing import Any, TypeAlias

from jax import Array
from jax.experimental.pallas import mosaic_gpu as plgpu

Interpret: TypeAlias = "plgpu.InterpretGPUParams | None"
"""The interpreter's settings, or None to compile. It is quoted because jax 0.10 lacks the class."""


def store(ref: Any, values: Array) -> None:
    """Writes an array in any layout.

    With a plain assignment, jax 0.12 refuses to write part of a sector of global memory, or to shared memory with bank
    conflicts. Its search for another layout may then take minutes.
    """
    if hasattr(plgpu, "store"):
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values
