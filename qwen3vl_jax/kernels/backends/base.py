"""What selection asks of a back end."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from jax import Device

from qwen3vl_jax.kernels.operation import Kernel
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.quantisation.eight_bit import Order


@dataclass(frozen=True)
class Backend(ABC):
    """A family of kernels, for one kind of device."""

    device: Device
    """It may exist only for the compiler."""
    name: ClassVar[str]
    """The first part of its kernels' names."""
    weight_order: ClassVar[Order]
    """The layout of quantised weights that its matmuls read in place."""

    def obstacle(self, shapes: KernelShapes) -> str | None:
        """Returns the reason why none of its kernels can run, such as a jax that is too old to import them."""
        return None

    @abstractmethod
    def kernels(self, shapes: KernelShapes) -> list[Kernel]:
        """Lists its kernels, each with any obstacle of its own. Of two for one operation, the later is preferred."""


def unless(is_supported: bool, obstacle: str) -> str | None:
    """Returns a value for `Kernel.obstacle`."""
    return None if is_supported else obstacle


def experts_obstacle(shapes: KernelShapes) -> str | None:
    """Checks the shapes that the Pallas kernels for the experts need, on a TPU and on a GPU alike."""
    text, unit = shapes.config.text, 32 if shapes.is_int4 else 128
    widths = [text.hidden_size, text.experts.intermediate_size if text.experts else 0]
    fits = not any(width % 128 for width in widths) and (shapes.block or 0) % unit == 0
    return unless(fits, f"it needs widths that are multiples of 128, and quantised blocks of a multiple of {unit}")


def int4_obstacle(shapes: KernelShapes, unit: int) -> str | None:
    fits = not any(width % unit for width in shapes.dense_widths) and (shapes.block or 0) % 32 == 0
    return unless(fits, f"it needs a multiple of {unit} of each width on a device, and blocks of a multiple of 32")


def delta_obstacle(shapes: KernelShapes) -> str | None:
    sizes = shapes.delta_sizes
    return unless(not sizes or sizes.key_dim == sizes.value_dim == 128, "it needs Gated DeltaNet heads of 128")
