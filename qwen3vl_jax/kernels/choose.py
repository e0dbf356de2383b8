"""The one place that chooses kernels. It goes by the mesh's devices, which may exist only for the compiler."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from qwen3vl_jax.config import Config
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.kernels import cudnn, examples, xla
from qwen3vl_jax.kernels.backend import Kernels

CHOICES = ("auto", "xla", "gpu", "tpu")
GPU_JAX, INTERPRETED_GPU_JAX = (0, 11, 2), (0, 12, 1)

TOLERANCE = {"bfloat16": 2e-2, "float32": 1e-4}
"""On `examples.relative_error`. Two right bfloat16 kernels differ by about 5e-3, and one missed key in 300 by 6e-2."""

_LARGE_RANGES = partial(xla.range_attention, block=xla.ACCELERATOR_BLOCK)
_LARGE_PAGED = partial(xla.paged_attention, block=xla.ACCELERATOR_BLOCK)

log = logging.getLogger(__name__)


def choose_kernels(choice: str, config: Config, mesh: Mesh, dtype: Any, block: int | None = None) -> Kernels:
    """The platform's kernels where they cover this model, else XLA with a warning. `block` is that of FP8 weights."""
    if choice not in CHOICES:
        raise SetupError(f"There are no kernels called {choice!r}. Choose from {', '.join(CHOICES)}.")
    device = mesh.devices.flat[0]
    platform = {"cuda": "gpu"}.get(device.platform, device.platform)
    interpret = (choice, platform) == ("gpu", "cpu")
    if choice not in ("auto", "xla", platform) and not interpret:
        raise SetupError(f"--kernels {choice} needs a {choice.upper()}, but jax runs on {device.device_kind}.")
    if choice == "xla" or (platform == "cpu" and not interpret):
        return xla_kernels(mesh)
    obstacle = _tpu_obstacle(config, mesh) if platform == "tpu" else _gpu_obstacle(config, mesh, dtype, interpret)
    if obstacle and platform == "gpu" and _suits_cudnn(config, device, dtype):
        log.warning("Using cuDNN and XLA in place of the Pallas kernels: %s.", obstacle)
        return replace(xla_kernels(mesh), range_attention=cudnn.range_attention, paged_attention=cudnn.paged_attention)
    if obstacle:
        log.warning("Using XLA in place of the Pallas kernels: %s.", obstacle)
        return xla_kernels(mesh)
    if platform == "tpu":
        from qwen3vl_jax.kernels import tpu

        kernels = Kernels("tpu", tpu.range_attention, tpu.paged_attention, tpu.grouped_matmul, (16, 256), mesh)
    else:
        from jax.experimental.pallas.mosaic_gpu import InterpretGPUParams

        from qwen3vl_jax.kernels import gpu

        mode = InterpretGPUParams() if interpret else None
        ranges, paged, grouped = (
            partial(kernel, interpret=mode) for kernel in (gpu.range_attention, gpu.paged_attention, gpu.grouped_matmul)
        )
        kernels = Kernels("gpu", ranges, paged, grouped, (64, 128), mesh)
    experts = config.text.experts
    if experts and any(size % 128 for size in (experts.intermediate_size, config.text.hidden_size, block or 0)):
        log.warning("Using XLA for the experts: the kernel needs widths and FP8 blocks that are multiples of 128.")
        kernels = replace(kernels, grouped_matmul=xla.grouped_matmul)
    return kernels


def xla_kernels(mesh: Mesh) -> Kernels:
    if mesh.devices.flat[0].platform == "cpu":
        return Kernels(mesh=mesh)
    return Kernels("xla", _LARGE_RANGES, _LARGE_PAGED, tile_heights=(16, 256), mesh=mesh)


def tried(
    kernels: Kernels, config: Config, dtype: Any, all_agree: Callable[[bool], bool] = bool, codes: Any = None
) -> Kernels:
    """Runs each kernel once against the reference, and puts XLA in the place of any that fails on any host.

    `codes` is the type of 8-bit experts.
    """
    mesh, text, vision = kernels.mesh, config.text, config.vision
    assert mesh is not None
    if kernels == xla_kernels(mesh):
        return kernels
    heads, kv_heads = text.num_heads // mesh.shape["tensor"], max(1, text.num_kv_heads // mesh.shape["tensor"])
    trials = {
        "range_attention": examples.range_example([4, 300, 132], 512, 2, vision.head_dim, dtype),
        # With fewer decodes, the GPU's splits would be so short that no buffer is filled twice.
        "paged_attention": examples.paged_example(
            [700] * 4 + [0, 130], [1] * 4 + [70, 33], heads, kv_heads, dtype, seqs=8, tokens=128, head_dim=text.head_dim
        ),
    }
    if text.experts:
        trials["grouped_matmul"] = examples.grouped_example(
            [1, 0], 2, kernels.tile_heights[0], 512, 256, dtype, codes, 4
        )
    for operation, arguments in trials.items():
        arguments = jax.device_put(arguments, mesh.local_devices[0])
        try:
            actual, expected = (jax.jit(getattr(source, operation))(*arguments) for source in (kernels, xla))
            error = examples.relative_error(actual, expected)
            fault = None if error <= TOLERANCE[jnp.dtype(dtype).name] else f"it is {error:.2g} from the reference"
        except Exception as error:  # Mosaic, ptxas and the driver share no exception class.
            fault = f"{type(error).__name__}: {str(error)[:300]}"
        if not all_agree(fault is None):
            log.warning("Using XLA in place of the %s kernel: %s.", operation, fault or "it failed on another host")
            name = "xla" if operation == "paged_attention" else kernels.name
            kernels = replace(kernels, name=name, **{operation: getattr(xla_kernels(mesh), operation)})
    return kernels


def _gpu_obstacle(config: Config, mesh: Mesh, dtype: Any, interpret: bool) -> str | None:
    device, needed = mesh.devices.flat[0], INTERPRETED_GPU_JAX if interpret else GPU_JAX
    if jax.__version_info__ < needed:
        return f"they need jax {'.'.join(map(str, needed))}, and this is {jax.__version__}"
    if interpret and mesh.size > 1:
        return "the interpreter runs on one device"
    if not interpret and getattr(device, "compute_capability", None) != "9.0":
        return f"they are written for Hopper, and this is {device.device_kind}"
    if dtype != jnp.bfloat16:
        return "they run in bfloat16"
    if config.text.head_dim % 16 or max(config.text.head_dim, config.vision.head_dim) > 128:
        return "they need a decoder head size that is a multiple of 16, and no head wider than 128"
    return None


def _suits_cudnn(config: Config, device: Any, dtype: Any) -> bool:
    """From Ampere on."""
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    heads_fit = all(size % 8 == 0 and size <= 128 for size in (config.text.head_dim, config.vision.head_dim))
    return major.isdecimal() and int(major) >= 8 and dtype == jnp.bfloat16 and heads_fit


def _tpu_obstacle(config: Config, mesh: Mesh) -> str | None:
    kv_heads = max(1, config.text.num_kv_heads // mesh.shape["tensor"])
    if config.text.head_dim % 128 or (kv_heads not in (1, 2, 4) and kv_heads % 8):
        return "they need a head size of 128, and 1, 2, 4 or a multiple of 8 KV heads on a chip"
    return None
