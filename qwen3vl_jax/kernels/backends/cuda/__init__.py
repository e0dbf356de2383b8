"""What runs on any GPU: XLA in the forms that its GPU compiler fuses, cuDNN, and our decode kernels."""

import jax
import jax.numpy as jnp
from jax import Device

from qwen3vl_jax.kernels.backends.base import Backend, unless
from qwen3vl_jax.kernels.backends.cuda import cudnn
from qwen3vl_jax.kernels.backends.cuda.quantised import emulated_fp8_matmul, quantised_matmul
from qwen3vl_jax.kernels.backends.xla import ACCELERATOR_KERNELS
from qwen3vl_jax.kernels.operation import Kernel
from qwen3vl_jax.kernels.ops.attention_gradients import ATTENTION_GRADIENTS
from qwen3vl_jax.kernels.ops.paged_attention import PAGED_ATTENTION
from qwen3vl_jax.kernels.ops.quantised_matmul import QUANTISED_MATMUL
from qwen3vl_jax.kernels.ops.range_attention import RANGE_ATTENTION
from qwen3vl_jax.kernels.ops.tanh_gelu import TANH_GELU
from qwen3vl_jax.kernels.shapes import KernelShapes


def compute_capability(device: Device) -> tuple[int, ...]:
    """Returns a GPU's compute capability, or an empty tuple if the device is not NVIDIA's."""
    parts = str(getattr(device, "compute_capability", "")).split(".")
    return tuple(map(int, parts)) if all(part.isdecimal() for part in parts) else ()


class CudaXla(Backend):
    name, weight_order = "xla", "rows"

    def kernels(self, shapes: KernelShapes) -> list[Kernel]:
        return [*ACCELERATOR_KERNELS, Kernel("xla", QUANTISED_MATMUL, quantised_matmul)]


class Cuda(Backend):
    """Serves NVIDIA's GPUs from Ampere on."""

    name, weight_order = "cudnn", "rows"

    def obstacle(self, shapes: KernelShapes) -> str | None:
        return unless(compute_capability(self.device) >= (8, 0), f"{self.device.device_kind} is older than Ampere")

    def kernels(self, shapes: KernelShapes) -> list[Kernel]:
        def cudnn_obstacle(*head_dims: int, largest: int = 128) -> str | None:
            fits = shapes.dtype == jnp.bfloat16 and all(size % 8 == 0 and size <= largest for size in head_dims)
            return unless(fits, f"it needs bfloat16, and a head size that is a multiple of 8 up to {largest}")

        uncached, cached = cudnn_obstacle(*shapes.uncached_head_dims), cudnn_obstacle(shapes.config.text.head_dim)
        # JAX passes heads of 256 to cuDNN from Hopper on. We give it those only where no gradient follows.
        paged = (
            cudnn_obstacle(shapes.config.text.head_dim, largest=256)
            if compute_capability(self.device) >= (9, 0)
            else cached
        )
        kernels = [
            Kernel("cudnn", RANGE_ATTENTION, cudnn.range_attention, obstacle=uncached),
            Kernel("cudnn", PAGED_ATTENTION, cudnn.paged_attention, obstacle=paged),
            Kernel("cudnn", ATTENTION_GRADIENTS, cudnn.attention_gradients, obstacle=uncached or cached),
        ]
        if not shapes.can_run:  # cuDNN compiles only with a card at hand.
            kernels = []
        if shapes.dtype == jnp.bfloat16:
            # XLA makes a GELU in the matmul's own dtype an epilogue of cuBLASLt, which computes it in float32.
            kernels.append(Kernel("cublas", TANH_GELU, jax.nn.gelu, is_experimental=True))
        # From Ada (8.9) on, GPUs have FP8 instructions. An older XLA cannot fuse this form.
        lacks_fp8 = compute_capability(self.device) < (8, 9)
        if shapes.quantised_dtype == jnp.float8_e4m3fn and lacks_fp8 and jax.__version_info__ >= (0, 11, 2):
            kernels.append(Kernel("ampere", QUANTISED_MATMUL, emulated_fp8_matmul))
        if jax.__version_info__ >= (0, 11, 2):  # An older jax cannot import these.
            from qwen3vl_jax.kernels.backends.cuda.catalogue import mma_kernels

            kernels += mma_kernels(shapes, self.device.core_count)
        return kernels
