"""The kernels of a training step: fused attention with its gradients, and matmuls that can be differentiated."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike

from qwen3vl_jax.config import Config
from qwen3vl_jax.kernels import numerics
from qwen3vl_jax.kernels.backends.cpu import kept
from qwen3vl_jax.kernels.backends.cpu.matmul import weight_gradient as cpu_weight_gradient
from qwen3vl_jax.kernels.backends.cpu.training_attention import training_attention
from qwen3vl_jax.kernels.dispatch import Kernels
from qwen3vl_jax.kernels.numerics import einsum
from qwen3vl_jax.kernels.ops.attention_gradients import ATTENTION_GRADIENTS
from qwen3vl_jax.kernels.ops.grouped_matmul import GROUPED_MATMUL
from qwen3vl_jax.kernels.ops.int4_matmul import INT4_MATMUL
from qwen3vl_jax.kernels.ops.plain_matmul import PLAIN_MATMUL
from qwen3vl_jax.kernels.ops.quantised_matmul import QUANTISED_MATMUL
from qwen3vl_jax.kernels.ops.range_attention import RANGE_ATTENTION
from qwen3vl_jax.kernels.ragged import KeyRanges
from qwen3vl_jax.kernels.selection import choose_kernels, shapes_on
from qwen3vl_jax.runtime.platform import Platform

KEEP_MATMULS = jax.checkpoint_policies.save_only_these_names(numerics.COSTLY)
"""A rematerialisation policy under which only what lies between the dense matmuls is computed again."""


def training_kernels(
    choice: str,
    config: Config,
    mesh: Mesh,
    dtype: np.dtype,
    min_across_hosts: Callable[[Sequence[int]], list[int]] = list,
    can_run: bool = True,
) -> Kernels:
    """Chooses the attention kernels as an engine does, and takes XLA for the rest.

    A quantised weight is dequantised where it is used. That costs little beside a matmul of thousands of tokens.
    """
    shapes = shapes_on(mesh, config, dtype, is_training=True, can_run=can_run)
    chosen = choose_kernels(choice, shapes, mesh, min_across_hosts)
    is_cpu = Platform.of(mesh).name == "cpu"
    multiply = _with_input_dtype_gradients(chosen[PLAIN_MATMUL], cpu_weight_gradient if is_cpu else _weight_gradient)
    mark_costly: Callable[[Array], Array] = kept.mark_costly if is_cpu else numerics.mark_costly

    attention = _with_gradients(chosen[RANGE_ATTENTION], chosen[ATTENTION_GRADIENTS])
    if is_cpu and chosen[RANGE_ATTENTION].backend == "xla":
        attention = training_attention

    def matmul(x: Array, weight: Array, dtype: DTypeLike) -> Array:
        return mark_costly(multiply(x, weight, dtype))

    def dequantising_matmul(x: Array, weight: Any, dtype: DTypeLike) -> Array:
        return matmul(x, weight.astype(x.dtype).T, dtype)

    functions: dict[Any, Callable] = {
        RANGE_ATTENTION: attention,
        PLAIN_MATMUL: matmul,
        QUANTISED_MATMUL: dequantising_matmul,
        INT4_MATMUL: dequantising_matmul,
        GROUPED_MATMUL: lambda x, weights, tiles: chosen[GROUPED_MATMUL](x, weights.astype(x.dtype), tiles),
    }
    kernels = (replace(chosen[operation], function=function) for operation, function in functions.items())
    # Gradients cannot pass through the vision tower's loop over chunks, whose length depends on the data.
    return replace(chosen.using(*kernels), mark_costly=mark_costly, patches_per_chunk=None)


def _with_gradients(attention: Callable[..., Array], gradients: Callable[..., list[Array]]) -> Callable[..., Array]:
    @jax.custom_vjp
    def attend(q: Array, k: Array, v: Array, ranges: KeyRanges) -> Array:
        return attention(q, k, v, ranges)

    def forward(*arguments: Any) -> tuple[Array, tuple]:
        out = numerics.mark_costly(attention(*arguments))
        return out, (*arguments, out)

    attend.defvjp(forward, lambda saved, d_out: (*gradients(*saved, d_out), None))
    return attend


def _weight_gradient(x: Array, d_out: Array) -> Array:
    return einsum("t...,ti->...i", d_out, x)


def _with_input_dtype_gradients(
    matmul: Callable[..., Array], weight_gradient: Callable[..., Array]
) -> Callable[..., Array]:
    """Keeps the backward matmuls in the input's dtype. JAX's own rule would upcast a copy of the weight."""

    @partial(jax.custom_vjp, nondiff_argnums=(2,))
    def multiply(x: Array, weight: Array, dtype: DTypeLike) -> Array:
        return matmul(x, weight, dtype)

    def backward(_: Any, saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
        (x, weight), outputs = saved, "po"[-(saved[1].ndim - 1) :]
        d_out = d_out.astype(x.dtype)
        d_x = einsum(f"t{outputs},{outputs}i->ti", d_out, weight.astype(x.dtype))
        return d_x.astype(x.dtype), weight_gradient(x, d_out).astype(weight.dtype)

    multiply.defvjp(lambda x, weight, dtype: (matmul(x, weight, dtype), (x, weight)), backward)
    return multiply
