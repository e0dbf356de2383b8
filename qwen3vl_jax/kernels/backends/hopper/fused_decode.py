"""All that a decode step does between the qkv projection and the output projection, in two launches.

The first launch applies RMSNorm and the rotary embedding to the queries and the new key, and attends to the keys that
the cache already holds. The second launch merges the splits with the new key's share, and writes the new key and value
to the cache. So neither launch reads global memory that it also writes.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from qwen3vl_jax.kernels.backends.hopper.decode import Partials, attend_to_splits
from qwen3vl_jax.kernels.backends.hopper.dependent_launch import launch_dependents, wait_for_inputs
from qwen3vl_jax.kernels.backends.hopper.new_tokens import (
    STRIP,
    Pair,
    Stored,
    in_every_row,
    join_heads,
    load_norm_weights,
    load_strip,
    norm_and_rotate_into,
    with_flat_angles,
)
from qwen3vl_jax.kernels.backends.hopper.softmax import ROWS, Ref
from qwen3vl_jax.kernels.backends.mosaic import Interpret
from qwen3vl_jax.kernels.backends.splits import merge_splits
from qwen3vl_jax.kernels.norm_rotary import NormRotary
from qwen3vl_jax.kernels.ragged import PagedBatch
from qwen3vl_jax.quantisation.kv_cache import Pages


def fused_decode(
    q: Array, k: Array, v: Array, norm_rotary: NormRotary, cache: Pages, *context: Any, **options: Any
) -> tuple[Array, Pages]:
    """Does the work of `write_and_attend` in a step that only decodes. The rest goes to `attend_from_decodes`."""
    return attend_from_decodes(join_heads(q, k, v), norm_rotary, cache, *context, **options)


def attend_from_decodes(
    qkv: Float[Array, "tokens kv_heads group_plus_two head_dim"],
    norm_rotary: NormRotary,
    cache: Pages,
    batch: PagedBatch,
    first_page: Array,
    out: Float[Array, "tokens heads head_dim"] | None = None,
    *,
    interpret: Interpret = None,
    starts_early: bool = False,
    **tiling: Any,
) -> tuple[Array, Pages]:
    """Returns the attention's result and the updated cache.

    The head size must be 128 or 256, since a warpgroup's 128 threads divide the channels between them.

    Args:
        out: The prefill chunks' result. If given, the decodes' rows are written into it in place.
        starts_early: Whether both launches use programmatic dependent launch.
        tiling: Goes to `attend_to_splits`.
    """
    starts_early = starts_early and not interpret
    group = qkv.shape[2] - 2

    def load_queries(seq: Array, head: Array, q_smem: Ref, _: Ref, qkv_ref: Ref, refs: NormRotary) -> None:
        """Leaves the group's queries in the first rows, and the new key in the next."""
        row = plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, (ROWS, STRIP), 0), plgpu.Layout.WGMMA)

        def projected(first: int) -> Array:
            x = plgpu.layout_cast(jnp.zeros(row.shape, jnp.float32), plgpu.Layout.WGMMA)
            for index in range(group + 1):
                x = jnp.where(row == index, in_every_row(load_strip(qkv_ref.at[seq, head, index], first)), x)
            return x

        def load_factors(pair: Pair) -> tuple[list[Array], Array, Array]:
            weights = [
                jnp.where(row == group, in_every_row(k_weight), in_every_row(q_weight))
                for q_weight, k_weight in load_norm_weights(refs, cache, pair)
            ]
            cos, sin = (in_every_row(load_strip(ref.at[seq], pair[1])) for ref in (refs.cos, refs.sin))
            return weights, cos, sin

        norm_and_rotate_into(
            q_smem, lambda pairs: [list(map(projected, pair)) for pair in pairs], load_factors, norm_rotary.eps
        )

    sources = (qkv, with_flat_angles(norm_rotary))
    options = {"newest_is_cached": False, "starts_early": starts_early, **tiling}
    partials = attend_to_splits(load_queries, sources, group + 1, cache, batch, first_page, interpret, **options)
    return _merge_and_cache(partials, qkv, cache, batch, first_page, out, interpret, starts_early)


def _merge_and_cache(
    partials: Partials,
    qkv: Array,
    cache: Pages,
    batch: PagedBatch,
    first_page: Array,
    out: Array | None,
    interpret: Any,
    starts_early: bool,
) -> tuple[Array, Pages]:
    """Merges the splits and caches the new key and value. A thread block takes one query head of one sequence."""
    (tokens, kv_heads, _, head_dim), group = qkv.shape, qkv.shape[2] - 2

    def kernel(partials: Partials, qkv_ref: Ref, slots_ref: Ref, first_page_ref: Ref, *refs: Ref) -> None:
        cache_ref, out_ref = refs
        launch_dependents(starts_early)
        wait_for_inputs(starts_early)
        seq, head, row = (lax.axis_index(name) for name in ("seq", "head", "row"))
        first, count, slot = partials.first_splits[seq], partials.split_counts[seq], slots_ref[seq]

        def load(split: Array) -> tuple[Array, Array]:
            return partials.lse[split, head, row], partials.out[split, head, row]

        if out is None:

            @pl.when(count == 0)
            def padding() -> None:
                out_ref[seq, head * group + row] = jnp.zeros(head_dim, qkv.dtype)

        @pl.when(count > 0)
        def merge() -> None:
            query = partials.queries[first, head, row].astype(jnp.float32)
            key = Stored.of(partials.queries[first, head, group], cache)
            value = Stored.of(qkv_ref[seq, head, group + 1], cache)
            score = (query * key.dequantised(cache)).sum() * (math.log2(math.e) / head_dim**0.5)
            merged = merge_splits(load, first, count, (score, value.dequantised(cache)))
            out_ref[seq, head * group + row] = merged.astype(qkv.dtype)

            @pl.when((row == 0) & (slot >= 0))
            def write() -> None:
                key.write(cache_ref, first_page_ref[0], slot, 2 * head)
                value.write(cache_ref, first_page_ref[0], slot, 2 * head + 1)

    cache_ref = jax.tree.map(jax.new_ref, cache)
    launch = partial(
        plgpu.kernel,
        kernel,
        grid=(len(batch.lengths), kv_heads, group),
        grid_names=("seq", "head", "row"),
        kernel_name="merge_and_cache",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )
    arguments = partials, qkv, jnp.asarray(batch.slot_mapping), first_page.reshape(1), cache_ref
    if out is None:
        result = launch(out_type=jax.ShapeDtypeStruct((tokens, kv_heads * group, head_dim), qkv.dtype))(*arguments)
    else:
        out_ref = jax.new_ref(out)
        launch(out_type=())(*arguments, out_ref)
        result = jax.freeze(out_ref)
    return result, jax.tree.map(jax.freeze, cache_ref)
