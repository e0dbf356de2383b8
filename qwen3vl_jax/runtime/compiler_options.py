"""Chooses XLA's compiler options for the steps on a GPU."""

import os
from typing import Any

import jax
from jax import Device
from jax.sharding import Mesh


def gpu_compiler_options(device: Device, quantisation: Any) -> dict[str, Any]:
    disabled_passes = (
        # It counts the donated cache against a limit already lowered by it, and recomputes for nothing.
        "rematerialization",
        # It turns an update of a few rows into a copy on another stream, which no CUDA graph captures.
        "dynamic-slice-annotator",
    )
    options: dict[str, Any] = {"xla_disable_hlo_passes": ",".join(disabled_passes)}
    is_ampere = str(getattr(device, "compute_capability", "")) in ("8.0", "8.6", "8.7")
    if quantisation and quantisation.block and is_ampere and (0, 11, 2) <= jax.__version_info__ < (0, 12, 1):
        # Only this pass, the default in later releases, fuses the integer dequantisation of FP8 into a matmul.
        options["xla_gpu_experimental_gemm_fusion_v2"] = True
    if quantisation:
        # Triton's matmuls dequantise a weight as they read it. cuBLAS would need it written out first.
        return options | {
            "xla_gpu_cublas_fallback": False,
            "xla_gpu_experimental_enable_subchannel_dequantisation_fusion": True,
            # A split-K matmul can no longer fuse the blocks' scales.
            **({"xla_gpu_experimental_force_split_k": 1} if quantisation.block else {}),
        }
    # cuBLAS needs no tuning for each matmul of each bucket.
    return options | {"xla_gpu_enable_triton_gemm": False}


def gpu_recurrent_options() -> dict[str, Any]:
    """Turns off the tuning of fusions, which takes each alone, with buffers of its own as large as a whole pool."""
    return {"xla_gpu_experimental_enable_fusion_autotuner": False}


def gpu_decode_options(mesh: Mesh) -> dict[str, Any]:
    """Keeps a decode step on several GPUs in one CUDA graph. By default XLA ends the graph at every collective.

    Longer steps keep that default, because they have no launches to save and captured collectives can slow them. So do
    several hosts, on which captured collectives are reported to hang, and a user who sets the same flag in XLA_FLAGS.
    """
    if mesh.size == 1 or mesh.is_multi_process or "xla_gpu_enable_command_buffer=" in os.environ.get("XLA_FLAGS", ""):
        return {}
    # As a compiler option, the list replaces XLA's own. Only XLA_FLAGS understands "+COLLECTIVES".
    defaults = ["CONDITIONAL", "CUBLAS", "CUBLASLT", "CUDNN", "CUSTOM_CALL", "DYNAMIC_SLICE_FUSION", "FUSION"]
    if jax.__version_info__ >= (0, 12, 1):
        defaults.append("COLLECTIVES_KERNEL")
    return {
        "xla_gpu_enable_command_buffer": ",".join([*defaults, "COLLECTIVES"]),
        # A kernel that is fused with a slice of its operand joins a graph only from CUDA 12.9.
        "xla_gpu_enable_dynamic_slice_fusion": False,
    }
