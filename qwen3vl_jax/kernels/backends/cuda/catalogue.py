"""Lists our kernels for any GPU from Ampere on, with the shapes that they support and their other tilings."""

from functools import partial
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from qwen3vl_jax.kernels.backends.base import unless
from qwen3vl_jax.kernels.backends.cuda import cudnn
from qwen3vl_jax.kernels.backends.cuda.decode import QUERY_ROWS, decode_attention
from qwen3vl_jax.kernels.backends.cuda.fused_decode import fused_decode
from qwen3vl_jax.kernels.backends.mosaic import Interpret
from qwen3vl_jax.kernels.operation import Kernel, Tiling
from qwen3vl_jax.kernels.ops.fused_decode import FUSED_DECODE
from qwen3vl_jax.kernels.ops.paged_attention import PAGED_ATTENTION
from qwen3vl_jax.kernels.ragged import PagedBatch
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.quantisation.kv_cache import Pages


def mma_kernels(shapes: KernelShapes, multiprocessors: int, interpret: Interpret = None) -> list[Kernel]:
    head_dim = shapes.config.text.head_dim
    fits = shapes.dtype == jnp.bfloat16 and head_dim in (128, 256) and shapes.heads <= QUERY_ROWS * shapes.kv_heads
    kernel = partial(
        Kernel,
        "mma",
        # A failure with one kind of cache must not bar the other kind.
        variant="8bit_cache" if shapes.cache_dtype else "",
        obstacle=unless(fits, f"it needs bfloat16, heads of 128 or 256, and at most {QUERY_ROWS} for each KV head"),
        is_experimental=True,
        page_multiple=64,
    )
    options: dict[str, Any] = {"multiprocessors": multiprocessors, "interpret": interpret}
    tilings: list[Tiling] = [{"blocks_per_multiprocessor": 4}, {"blocks_per_multiprocessor": 3, "key_tile": 32}]
    kernels = [kernel(FUSED_DECODE, partial(fused_decode, **options), tilings)]
    if shapes.can_run and head_dim <= 128:
        kernels.append(kernel(PAGED_ATTENTION, partial(_beside_cudnn, **options), tilings))
    return kernels


def _beside_cudnn(
    q: Array,
    cache: Pages,
    batch: PagedBatch,
    first_page: Array,
    implementation: Literal["cudnn", "xla"] = "cudnn",
    **options: Any,
) -> Array:
    """Leaves a step's prefill chunks to cuDNN, and takes its decodes."""
    decode = partial(decode_attention, **options)
    return cudnn.paged_attention(q, cache, batch, first_page, implementation, decode)
