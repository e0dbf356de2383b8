"""The backward pass of `range_attention`, which `kernels.training` joins to it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from qwen3vl_jax.kernels.example_arrays import normal
from qwen3vl_jax.kernels.operation import KernelExample, Operation
from qwen3vl_jax.kernels.ops.range_attention import range_attention
from qwen3vl_jax.kernels.ragged import KeyRanges
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.kernels.tiled_attention import range_backward, range_forward


def attention_gradients(
    q: Array, k: Array, v: Array, ranges: KeyRanges, out: Array, d_out: Array, tile_size: int = 256
) -> list[Array]:
    """Returns the gradients of `range_attention`'s q, k and v, given its result and that result's gradient."""
    *_, log_total = range_forward(q, k, v, ranges, tile_size)[1]
    return list(range_backward(tile_size, (q, k, v, ranges, out, log_total), d_out)[:3])


def mean_weight_gradient(out: Array, d_out: Array) -> Float[Array, "heads tokens"]:
    """Returns what the softmax's gradient takes off the gradient of each of a query's attention weights."""
    return (out.astype(jnp.float32) * d_out).sum(-1).T


def queries_of_keys(ranges: KeyRanges) -> KeyRanges:
    """Returns for each key the range of the queries that see it."""

    def count_up_to(bounds: Array) -> Array:
        return jnp.cumsum(jnp.zeros(len(bounds), jnp.int32).at[bounds].add(1, mode="drop"))

    return KeyRanges(*(count_up_to(jnp.asarray(bounds)) for bounds in (ranges.end, ranges.start)))


def sum_over_groups(by_query_head: Array, like: Array) -> Float[Array, "tokens kv_heads head_dim"]:
    return by_query_head.reshape(*like.shape[:2], -1, like.shape[2]).sum(2, jnp.float32).astype(like.dtype)


def gradients_example(
    lengths: Sequence[int], size: int, heads: int, kv_heads: int, head_dim: int, dtype: DTypeLike
) -> tuple:
    """Makes arguments of `attention_gradients`, causal but for 16 keys ahead.

    A query with one key has a gradient of zero, against which no relative error can be measured.
    """
    rng, whole = np.random.default_rng(0), KeyRanges.segments(lengths, size)
    ranges = KeyRanges(whole.start, np.minimum(whole.end, np.arange(size, dtype=np.int32) + 17))
    q, k, v, d_out = (normal(rng, dtype, size, count, head_dim) for count in (heads, kv_heads, kv_heads, heads))
    return q, k, v, ranges, jax.device_get(jax.jit(range_attention)(q, k, v, ranges)), d_out


def _examples(shapes: KernelShapes) -> list[KernelExample]:
    return [KernelExample(gradients_example([20, 530, 70], 640, 2, 1, shapes.config.text.head_dim, shapes.dtype))]


def _workloads(shapes: KernelShapes) -> list[KernelExample]:
    heads = shapes.heads, shapes.kv_heads, shapes.config.text.head_dim
    return [KernelExample(gradients_example([2500, 1000, 500], 4096, *heads, shapes.dtype))]


ATTENTION_GRADIENTS = Operation(
    "attention_gradients", attention_gradients, KernelShapes.describe_heads, _examples, _workloads
)
