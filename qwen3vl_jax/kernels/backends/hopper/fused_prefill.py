"""All that a step with prefill chunks does between the qkv projection and the output projection, in four launches.

The first applies RMSNorm and the rotary embedding, and writes the cache. The second attends for the chunks. The last
two are `fused_decode`'s, which write the rows of any decodes into the chunks' result.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Float

from qwen3vl_jax.kernels.backends.hopper.attention import prefill_attention
from qwen3vl_jax.kernels.backends.hopper.dependent_launch import launch_dependents, wait_for_inputs
from qwen3vl_jax.kernels.backends.hopper.fused_decode import attend_from_decodes
from qwen3vl_jax.kernels.backends.hopper.new_tokens import (
    STRIP,
    Pair,
    Stored,
    in_every_row,
    join_heads,
    load_norm_weights,
    norm_and_rotate_into,
    with_flat_angles,
)
from qwen3vl_jax.kernels.backends.hopper.softmax import ROWS, Ref, operand_smem
from qwen3vl_jax.kernels.backends.mosaic import Interpret, store
from qwen3vl_jax.kernels.norm_rotary import NormRotary
from qwen3vl_jax.kernels.ragged import PagedBatch
from qwen3vl_jax.quantisation.kv_cache import Pages, QuantisedPages


def fused_prefill(
    q: Array,
    k: Array,
    v: Array,
    norm_rotary: NormRotary,
    cache: Pages,
    batch: PagedBatch,
    first_page: Array,
    interpret: Interpret = None,
    *,
    multiprocessors: int,
    **tiling: Any,
) -> tuple[Array, Pages]:
    """Does the work of `write_and_attend`, for heads of 128 or 256. `tiling` goes to `prefill_attention`."""
    qkv = join_heads(q, k, v)
    rotated, cache = _rotate_and_cache(qkv, norm_rotary, cache, batch, first_page, interpret)
    out = prefill_attention(rotated[: len(q)], cache, batch, first_page, interpret, **tiling)
    return attend_from_decodes(
        qkv,
        norm_rotary,
        cache,
        batch,
        first_page,
        out,
        interpret=interpret,
        multiprocessors=multiprocessors,
        starts_early=True,
    )


def _rotate_and_cache(
    qkv: Float[Array, "tokens kv_heads group_plus_two head_dim"],
    norm_rotary: NormRotary,
    cache: Pages,
    batch: PagedBatch,
    first_page: Array,
    interpret: Any,
) -> tuple[Float[Array, "padded_tokens heads head_dim"], Pages]:
    """Returns the normed and rotated queries, and the cache. A thread block takes one head of 64 tokens."""
    (tokens, kv_heads, parts, head_dim), tiles = qkv.shape, pl.cdiv(len(qkv), ROWS)
    group = parts - 2

    def kernel(qkv_ref: Ref, refs: Ref, slots_ref: Ref, first_page_ref: Ref, cache_ref: Ref, *rest: Ref) -> None:
        q_ref, tile, ready, staged = rest
        launch_dependents(not interpret)
        wait_for_inputs(not interpret)
        part, head, first_row = lax.axis_index("part"), lax.axis_index("head"), lax.axis_index("tile") * ROWS
        rows = pl.ds(first_row, ROWS)
        plgpu.copy_gmem_to_smem(qkv_ref.at[rows, head * parts + part], tile, ready)

        def load_factors(pair: Pair) -> tuple[list[Array], Array, Array]:
            weights = [
                in_every_row(jnp.where(jnp.full(STRIP, part) == group, k_weight, q_weight))
                for q_weight, k_weight in load_norm_weights(refs, cache, pair)
            ]
            cos, sin = (
                plgpu.load(ref.at[rows, pl.ds(pair[1], STRIP)], layout=plgpu.Layout.WGMMA, optimized=False)
                for ref in (refs.cos, refs.sin)
            )
            return weights, cos, sin

        def load_heads(pairs: list[Pair]) -> list[list[Array]]:
            plgpu.barrier_wait(ready)
            return [[tile[:, pl.ds(first, STRIP)].astype(jnp.float32) for first in pair] for pair in pairs]

        pl.when(part <= group)(lambda: norm_and_rotate_into(tile, load_heads, load_factors, norm_rotary.eps))
        pl.when(part > group)(lambda: plgpu.barrier_wait(ready))

        @pl.when(part < group)
        def query() -> None:
            plgpu.copy_smem_to_gmem(tile, q_ref.at[rows, head * group + part])
            plgpu.wait_smem_to_gmem(0)

        @pl.when(part >= group)
        def key_or_value() -> None:
            # Each token has a slot of its own, so the tile is stored again in a layout that can be read by row.
            stored = Stored.of(plgpu.load(tile, layout=plgpu.Layout.WGMMA), cache)
            for ref, value in zip(jax.tree.leaves(staged), jax.tree.leaves(stored), strict=True):
                store(ref, value)
            first_page = first_page_ref[0]

            @pl.loop(0, jnp.minimum(ROWS, tokens - first_row))
            def each_token(row: Array) -> None:
                slot = slots_ref[first_row + row]

                @pl.when(slot >= 0)
                def write() -> None:
                    token = jax.tree.map(lambda ref: ref[row], staged)
                    token.write(cache_ref, first_page, slot, 2 * head + part - group)

    def whole_tiles(x: Array) -> Array:
        return jnp.pad(x, [(0, tiles * ROWS - tokens)] + [(0, 0)] * (x.ndim - 1))

    flat = with_flat_angles(norm_rotary)
    flat = replace(flat, cos=whole_tiles(flat.cos), sin=whole_tiles(flat.sin))
    staged: Ref = Stored(plgpu.SMEM((ROWS, head_dim), qkv.dtype))
    if isinstance(cache, QuantisedPages):
        staged = Stored(plgpu.SMEM((ROWS, head_dim), jnp.int8), plgpu.SMEM((ROWS,), jnp.float32))
    cache_ref = jax.tree.map(jax.new_ref, cache)
    rotated = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((tiles * ROWS, kv_heads * group, head_dim), qkv.dtype),
        scratch_types=[operand_smem(ROWS, head_dim), plgpu.Barrier(), staged],
        grid=(tiles, kv_heads, parts),
        grid_names=("tile", "head", "part"),
        kernel_name="rotate_and_cache",
        compiler_params=plgpu.CompilerParams(approx_math=True),
        interpret=interpret,
    )(whole_tiles(lax.collapse(qkv, 1, 3)), flat, jnp.asarray(batch.slot_mapping), first_page.reshape(1), cache_ref)
    return rotated, jax.tree.map(jax.freeze, cache_ref)
