"""A decoder layer's projections by FP8 weights for many tokens, with the activations in FP8 too.

Qwen's FP8 checkpoints declare this: each token has a scale for every 128 inputs. It doubles the tensor cores' rate, and
changes the answers, so without a kernel the activations stay as they are.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Float32

from qwen3vl_jax.kernels.example_arrays import normal
from qwen3vl_jax.kernels.numerics import einsum
from qwen3vl_jax.kernels.operation import KernelExample, Operation
from qwen3vl_jax.kernels.ops.few_token_matmul import (
    Epilogue,
    apply_epilogue,
    dense_weight,
    describe_projections,
    few_token_matmul,
)
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.quantisation.eight_bit import Quantised

ACTIVATION_BLOCK = 128
FP8 = jnp.float8_e4m3fn


def quantise_activations(x: Float[Array, "tokens inputs"]) -> tuple[Array, Float32[Array, "tokens blocks"]]:
    blocks = x.reshape(len(x), -1, math.gcd(x.shape[1], ACTIVATION_BLOCK)).astype(jnp.float32)
    largest = float(jnp.finfo(FP8).max)
    scales = jnp.maximum(jnp.abs(blocks).max(-1), 1e-10) / largest
    return jnp.clip(blocks / scales[..., None], -largest, largest).astype(FP8).reshape(x.shape), scales


def fp8_matmul(x: Float[Array, "tokens inputs"], weight: Quantised, epilogue: Epilogue) -> Array:
    values, scales = quantise_activations(x)
    rounded = (values.reshape(*scales.shape, -1).astype(jnp.float32) * scales[..., None]).reshape(x.shape)
    return apply_epilogue(einsum("ti,io->to", rounded, weight.astype(jnp.float32)).astype(x.dtype), epilogue)


def _tuning_key(shapes: KernelShapes) -> str | None:
    return describe_projections(shapes) if shapes.quantised_dtype == FP8 else None


def _example(shapes: KernelShapes, tokens: int, inputs: int, outputs: int) -> KernelExample:
    rng = np.random.default_rng(0)
    # Tokens and blocks of different sizes, so that a scale which is taken from the wrong place shows.
    sizes = rng.uniform(0.2, 2, (tokens, inputs // ACTIVATION_BLOCK)).repeat(ACTIVATION_BLOCK, 1)
    x = (normal(rng, np.float32, tokens, inputs) * sizes).astype(shapes.dtype)
    return KernelExample(
        (x, dense_weight(shapes, rng, inputs, outputs)), lambda kernel, x, weight: kernel(x, weight, "store")
    )


def _examples(shapes: KernelShapes) -> list[KernelExample]:
    return [_example(shapes, 140, 896, 256)]


def _workloads(shapes: KernelShapes) -> list[KernelExample]:
    return [_example(shapes, 2048, *shapes.workload_matrix)]


FP8_MATMUL = Operation("fp8_matmul", fp8_matmul, _tuning_key, _examples, _workloads, exact_form=few_token_matmul)
