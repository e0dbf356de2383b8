"""Detects the CPU's instruction sets, and chooses XLA's compiler options for it."""

from functools import cache
from pathlib import Path
from typing import Any

from jax import Device

_BFLOAT16 = ("avx512_bf16", "amx_bf16")
_INT8 = ("avx512_vnni", "amx_int8")
_HARMFUL_PASSES = (
    # Writes out the products before it sums them.
    "tree_reduction_rewriter",
    # Drops barriers before fusing.
    "cse_barrier_expander",
    # In jax 0.10, upcasts a whole bfloat16 stack ahead of the loop that reads one layer of it at a time.
    "while-loop-invariant-code-motion",
)


@cache
def instruction_sets() -> list[str]:
    """Lists the x86 instruction sets that decide a matmul's speed. The list is empty except on Linux."""
    cpuinfo = Path("/proc/cpuinfo")
    present = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    return [name for name in ("avx2", "avx512f", *_BFLOAT16, *_INT8) if name in present]


def has_bfloat16_instructions() -> bool:
    return any(name in _BFLOAT16 for name in instruction_sets())


def has_int8_instructions() -> bool:
    return any(name in _INT8 for name in instruction_sets())


def cpu_compiler_options(device: Device, quantisation: Any) -> dict[str, Any]:
    """Makes a sum over a weight's rows one vectorised loop, which is how the CPU's kernels multiply one token."""
    return {
        # By default sums go to the library too, which reads a weight at a third of the speed.
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_disable_hlo_passes": ",".join(_HARMFUL_PASSES),
        "xla_cpu_prefer_vector_width": 512,
        # The default schedule holds every layer's buffers at once, and the system pages them in for each call.
        "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    }
