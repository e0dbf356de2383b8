"""Lists the Hopper kernels, with the shapes that each supports and its other tilings."""

from collections.abc import Callable
from functools import partial
from typing import Any

from qwen3vl_jax.kernels.backends.base import delta_obstacle, experts_obstacle, int4_obstacle, unless
from qwen3vl_jax.kernels.backends.hopper import matmuls
from qwen3vl_jax.kernels.backends.hopper.attention import paged_attention
from qwen3vl_jax.kernels.backends.hopper.delta_decode import delta_decode
from qwen3vl_jax.kernels.backends.hopper.delta_prefill import delta_prefill
from qwen3vl_jax.kernels.backends.hopper.fp8 import fp8_matmul
from qwen3vl_jax.kernels.backends.hopper.fused_decode import fused_decode
from qwen3vl_jax.kernels.backends.hopper.fused_prefill import fused_prefill
from qwen3vl_jax.kernels.backends.hopper.gradients import attention_gradients
from qwen3vl_jax.kernels.backends.hopper.norm import add_norm, single_row_norm
from qwen3vl_jax.kernels.backends.hopper.ranges import range_attention
from qwen3vl_jax.kernels.backends.hopper.softmax import NARROW_HEAD, WIDE_HEAD
from qwen3vl_jax.kernels.backends.mosaic import Interpret
from qwen3vl_jax.kernels.operation import Kernel, Operation, Tiling
from qwen3vl_jax.kernels.ops.add_norm import ADD_NORM
from qwen3vl_jax.kernels.ops.attention_gradients import ATTENTION_GRADIENTS
from qwen3vl_jax.kernels.ops.delta_decode import DELTA_DECODE
from qwen3vl_jax.kernels.ops.delta_prefill import DELTA_PREFILL
from qwen3vl_jax.kernels.ops.few_token_matmul import FEW_TOKEN_MATMUL
from qwen3vl_jax.kernels.ops.fp8_matmul import FP8_MATMUL
from qwen3vl_jax.kernels.ops.fused_decode import FUSED_DECODE
from qwen3vl_jax.kernels.ops.fused_prefill import FUSED_PREFILL
from qwen3vl_jax.kernels.ops.grouped_matmul import GROUPED_MATMUL
from qwen3vl_jax.kernels.ops.int4_matmul import INT4_MATMUL
from qwen3vl_jax.kernels.ops.paged_attention import PAGED_ATTENTION
from qwen3vl_jax.kernels.ops.range_attention import RANGE_ATTENTION
from qwen3vl_jax.kernels.ops.single_row_norm import SINGLE_ROW_NORM
from qwen3vl_jax.kernels.ops.single_token_moe import SINGLE_TOKEN_MOE
from qwen3vl_jax.kernels.shapes import KernelShapes

MakeKernel = Callable[..., Kernel]

ATTENTION_TILINGS = {"key_tile": 64, "stages": 4}, {"stages": 3}


def _prefill_tilings(shapes: KernelShapes) -> tuple[Tiling, ...]:
    """The buffers of an 8-bit cache leave no shared memory for a third stage of 128 keys."""
    if shapes.config.text.head_dim > NARROW_HEAD:
        return ()
    return ATTENTION_TILINGS[:1] if shapes.cache_dtype else ATTENTION_TILINGS


def hopper_kernels(shapes: KernelShapes, multiprocessors: int, interpret: Interpret = None) -> list[Kernel]:
    def kernel(operation: Operation, function: Callable, *tilings: Tiling, **traits: Any) -> Kernel:
        return Kernel("gpu", operation, partial(function, interpret=interpret), list(tilings), **traits)

    delta = partial(kernel, obstacle=delta_obstacle(shapes), is_experimental=True)
    return [
        *_attention(kernel, shapes, multiprocessors),
        *_matmuls(kernel, shapes, multiprocessors),
        delta(DELTA_DECODE, delta_decode, {"stages": 2}, {"stages": 6}),
        delta(DELTA_PREFILL, delta_prefill, {"stages": 3}, {"lanes": 2}),
    ]


def _attention(kernel: MakeKernel, shapes: KernelShapes, multiprocessors: int) -> list[Kernel]:
    head_dim, tilings = shapes.config.text.head_dim, ATTENTION_TILINGS
    is_wide, fits = (
        head_dim == WIDE_HEAD,
        all(size <= NARROW_HEAD or size == WIDE_HEAD for size in shapes.uncached_head_dims),
    )
    uncached = unless(fits, "it needs a head size of 256, or of at most 128")
    is_narrow = head_dim % 16 == 0 and head_dim <= NARROW_HEAD
    cached = unless(is_narrow or is_wide, "it needs a head size of 256, or a multiple of 16 up to 128")
    gradient_tilings = () if is_wide else ({"stages": 2}, {"stages": 4})
    kernels = [
        kernel(RANGE_ATTENTION, range_attention, *tilings, obstacle=uncached),
        kernel(ATTENTION_GRADIENTS, attention_gradients, *gradient_tilings, obstacle=uncached or cached),
        kernel(
            PAGED_ATTENTION,
            partial(paged_attention, multiprocessors=multiprocessors),
            *_prefill_tilings(shapes),
            # A failure with one kind of cache must not bar the other kind.
            variant="8bit_cache" if shapes.cache_dtype else "",
            obstacle=cached,
            page_multiple=128,
        ),
    ]
    if all(size % 8 == 0 for size in shapes.uncached_head_dims) and shapes.config.vision.head_dim % 16:
        unpadded, traits = partial(range_attention, stores_padding=False), {"obstacle": uncached, "variant": "unpadded"}
        kernels.append(kernel(RANGE_ATTENTION, unpadded, *tilings, is_experimental=True, **traits))
    return kernels + (_fused_attention(kernel, shapes, multiprocessors) if head_dim in (NARROW_HEAD, WIDE_HEAD) else [])


def _fused_attention(kernel: MakeKernel, shapes: KernelShapes, multiprocessors: int) -> list[Kernel]:
    decode = partial(fused_decode, multiprocessors=multiprocessors)
    is_wide = shapes.config.text.head_dim == WIDE_HEAD
    tilings = [{"stages": 2}] if is_wide else [{"key_tile": 128}, {"stages": 2}, {"stages": 6}]
    variant = "early_8bit_cache" if shapes.cache_dtype else "early"
    experimental = partial(kernel, variant=variant, is_experimental=True, page_multiple=128)
    defaults = [] if shapes.cache_dtype else [kernel(FUSED_DECODE, decode, *tilings, page_multiple=128)]
    return [
        *defaults,
        experimental(FUSED_DECODE, partial(decode, starts_early=True), *tilings),
        experimental(FUSED_PREFILL, partial(fused_prefill, multiprocessors=multiprocessors), *_prefill_tilings(shapes)),
    ]


def _matmuls(kernel: MakeKernel, shapes: KernelShapes, multiprocessors: int) -> list[Kernel]:
    text, buffers = shapes.config.text, ({"buffer_kib": 48}, {"buffer_kib": 192})
    splits = {"blocks_per_multiprocessor": 1}, {"blocks_per_multiprocessor": 6, "buffer_kib": 32}
    experimental, few_tokens = partial(kernel, is_experimental=True), _few_tokens_obstacle(shapes)
    int4, dense, moe = (
        partial(function, multiprocessors=multiprocessors)
        for function in (matmuls.int4_matmul, matmuls.few_token_matmul, matmuls.single_token_moe)
    )
    experts, short_tiles = experts_obstacle(shapes), partial(matmuls.grouped_matmul, dependent_launch=True)
    router = unless(not text.experts or text.experts.count % 128 == 0, "it needs a multiple of 128 experts")
    fp8_fits = not any(size % 128 for size in (*shapes.dense_widths, shapes.block or 0))
    kernels = [
        kernel(GROUPED_MATMUL, matmuls.grouped_matmul, *buffers, obstacle=experts, tile_heights=(64, 128)),
        experimental(GROUPED_MATMUL, short_tiles, *buffers, variant="early", obstacle=experts, tile_heights=(8, 128)),
        kernel(INT4_MATMUL, int4, *splits, obstacle=int4_obstacle(shapes, 64)),
        experimental(FEW_TOKEN_MATMUL, dense, *splits, buffers[0], obstacle=few_tokens),
        experimental(SINGLE_TOKEN_MOE, moe, *buffers, obstacle=few_tokens or experts or router),
        experimental(
            FP8_MATMUL,
            fp8_matmul,
            {"stages": 3},
            obstacle=few_tokens or unless(fp8_fits, "it needs widths and blocks that are multiples of 128"),
        ),
    ]
    if text.hidden_size % 128 == 0:
        kernels += [kernel(SINGLE_ROW_NORM, single_row_norm), experimental(ADD_NORM, add_norm, obstacle=few_tokens)]
    return kernels


def _few_tokens_obstacle(shapes: KernelShapes) -> str | None:
    unit = 32 if shapes.is_int4 else 64
    if shapes.is_scanned:
        return "it fetches weights before the previous kernel has ended, and with scanned layers that one copies them"
    is_divided = shapes.mlp_size % shapes.tensor == 0
    fits = is_divided and not any(width % 64 for width in shapes.dense_widths) and (shapes.block or 0) % unit == 0
    return unless(fits, f"it needs a multiple of 64 of each width on a device, and blocks of a multiple of {unit}")
