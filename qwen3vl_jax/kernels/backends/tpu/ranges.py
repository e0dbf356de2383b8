"""Attention over ranges of keys on a TPU, and its gradients. Arguments are as in `kernels.ops`.

A grid step takes one head of one tile of rows. It fetches the tiles that those rows see, one tile ahead of the
arithmetic. So vector memory holds two such tiles, whatever the size of a frame.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from qwen3vl_jax.kernels.numerics import LOWEST, einsum
from qwen3vl_jax.kernels.ops.attention_gradients import mean_weight_gradient, queries_of_keys, sum_over_groups
from qwen3vl_jax.kernels.ragged import KeyRanges

LANES, SUBLANES = 128, 8
WIDE_HEAD_TILE = 512
"""The most rows of heads of 256 whose tiles, scores and sums fit 16 MiB of vector memory."""

Ref = Any
Softmax = tuple[Array, Array, Array]


class _Streamed(NamedTuple):
    """An array in main memory, of which the kernel fetches a tile at a time."""

    array: Array
    tile_shape: tuple[int, int]
    locate: Callable[[Ref, Any, Array], Ref]
    """Takes the array, the tile's rows and the query head."""


@dataclass(frozen=True)
class _Tiling:
    tokens: int
    heads: int
    head_dim: int
    size: int
    interpret: Any

    @staticmethod
    def of(q: Array, tile_size: int, interpret: Any) -> "_Tiling":
        tokens, heads, head_dim = q.shape
        # In training, the tile size was tuned on the vision tower's smaller heads.
        tile_size = tile_size if head_dim <= LANES else min(tile_size, WIDE_HEAD_TILE)
        return _Tiling(tokens, heads, head_dim, min(tile_size, pl.cdiv(tokens, LANES) * LANES), interpret)

    @property
    def width(self) -> int:
        return pl.cdiv(self.head_dim, LANES) * LANES

    def flat(self, x: Array) -> Array:
        """Lays heads side by side in a row, each padded to whole lanes, so that nothing is transposed."""
        return lax.collapse(jnp.pad(x, ((0, -self.tokens % self.size), (0, 0), (0, self.width - self.head_dim))), 1)

    def unflat(self, x: Array) -> Array:
        return x.reshape(len(x), -1, self.width)[: self.tokens, :, : self.head_dim]

    def resident(self, x: Array) -> tuple[Array, pl.BlockSpec]:
        """Gives a grid step its own tile of `x`."""
        group = self.heads // x.shape[1]
        return self.flat(x), pl.BlockSpec((self.size, self.width), lambda tile, head, *_: (tile, lax.div(head, group)))

    def result(self, dtype: DTypeLike) -> tuple[Any, pl.BlockSpec]:
        shape = (pl.cdiv(self.tokens, self.size) * self.size, self.heads * self.width)
        return jax.ShapeDtypeStruct(shape, dtype), pl.BlockSpec((self.size, self.width), lambda *ids: ids[:2])

    def streamed(self, x: Array) -> _Streamed:
        group, width = self.heads // x.shape[1], self.width

        def locate(ref: Ref, rows: Any, head: Array) -> Ref:
            return ref.at[rows, pl.ds(pl.multiple_of(lax.div(head, group) * width, width), width)]

        return _Streamed(self.flat(x), (self.size, width), locate)

    def scores(self, rows: Array, columns: Array, is_visible: Array) -> Array:
        return jnp.where(is_visible, einsum("qd,kd->qk", rows, columns) * self.head_dim**-0.5, -jnp.inf)

    def empty_softmax(self) -> Softmax:
        return (
            jnp.full((self.size, 1), LOWEST, jnp.float32),
            jnp.zeros((self.size, 1)),
            jnp.zeros((self.size, self.width)),
        )


def range_attention(
    q: Array,
    k: Array,
    v: Array,
    ranges: KeyRanges,
    interpret: pltpu.InterpretParams | bool = False,
    tile_size: int = 512,
) -> Array:
    """Attends from each query to its range of keys, in tiles of `tile_size` queries and keys."""
    tiling = _Tiling.of(q, tile_size, interpret)

    def kernel(loop: Callable, q_ref: Ref, out_ref: Ref) -> None:
        def visit(state: Softmax, is_visible: Array, keys: Array, values: Array) -> Softmax:
            return _add_to_softmax(state, tiling.scores(q_ref[...], keys, is_visible), values)

        _, total, acc = loop(visit, tiling.empty_softmax())
        out_ref[...] = (acc / jnp.maximum(total, 0.5)).astype(q.dtype)

    streamed = list(map(tiling.streamed, (k, v)))
    (out,) = _over_ranges(
        "range_attention", kernel, tiling, ranges, [tiling.resident(q)], streamed, [tiling.result(q.dtype)]
    )
    return tiling.unflat(out)


def attention_gradients(
    q: Array,
    k: Array,
    v: Array,
    ranges: KeyRanges,
    out: Array,
    d_out: Array,
    interpret: pltpu.InterpretParams | bool = False,
    tile_size: int = 512,
) -> list[Array]:
    """Returns the gradients of q, k and v. The first kernel finds each query's log-sum-exp for the second."""
    tiling, scale = _Tiling.of(q, tile_size, interpret), q.shape[-1] ** -0.5
    means = jnp.pad(mean_weight_gradient(out, d_out), ((0, 0), (0, -len(q) % tiling.size)))[..., None]
    column = pl.BlockSpec((None, tiling.size, 1), lambda tile, head, *_: (head, tile, 0))

    def query_kernel(
        loop: Callable, q_ref: Ref, d_out_ref: Ref, means_ref: Ref, dq_ref: Ref, log_totals_ref: Ref
    ) -> None:
        def visit(state: Softmax, is_visible: Array, keys: Array, values: Array) -> Softmax:
            factors = einsum("qd,kd->qk", d_out_ref[...], values) - means_ref[...]
            return _add_to_softmax(state, tiling.scores(q_ref[...], keys, is_visible), keys, factors)

        max_score, total, acc = loop(visit, tiling.empty_softmax())
        total = jnp.maximum(total, 0.5)
        dq_ref[...], log_totals_ref[...] = (acc * scale / total).astype(q.dtype), max_score + jnp.log(total)

    def key_kernel(loop: Callable, k_ref: Ref, v_ref: Ref, dk_ref: Ref, dv_ref: Ref) -> None:
        """Here a score has a row for each key, and a column for each query."""

        def visit(sums: tuple[Array, Array], is_visible: Array, queries: Array, d_outs: Array, stats: Array) -> Any:
            weights = jnp.exp(tiling.scores(k_ref[...], queries, is_visible) - stats[:1])
            d_scores = weights * (einsum("kd,qd->kq", v_ref[...], d_outs) - stats[1:2])
            dk = sums[0] + einsum("kq,qd->kd", d_scores.astype(q.dtype), queries)
            return dk, sums[1] + einsum("kq,qd->kd", weights.astype(q.dtype), d_outs)

        dk, dv_ref[...] = loop(visit, (jnp.zeros(dk_ref.shape), jnp.zeros(dv_ref.shape)))
        dk_ref[...] = dk * scale

    resident, streamed = (
        [tiling.resident(q), tiling.resident(d_out), (means, column)],
        list(map(tiling.streamed, (k, v))),
    )
    results = [tiling.result(q.dtype), (jax.ShapeDtypeStruct(means.shape, jnp.float32), column)]
    dq, log_totals = _over_ranges("attention_dq", query_kernel, tiling, ranges, resident, streamed, results)

    stats = jnp.pad(jnp.concatenate([log_totals, means], 2).mT, ((0, 0), (0, SUBLANES - 2), (0, 0)))
    streamed = list(map(tiling.streamed, (q, d_out)))
    streamed.append(_Streamed(stats, (SUBLANES, tiling.size), lambda ref, rows, head: ref.at[head, :, rows]))
    resident, results = list(map(tiling.resident, (k, v))), [tiling.result(jnp.float32)] * 2
    by_head = _over_ranges("attention_dkv", key_kernel, tiling, queries_of_keys(ranges), resident, streamed, results)
    return [tiling.unflat(dq), *(sum_over_groups(tiling.unflat(gradient), k) for gradient in by_head)]


def _add_to_softmax(state: Softmax, scores: Array, values: Array, factors: Array | None = None) -> Softmax:
    """Adds a tile to an online softmax. `factors` scale the weights in the sum of `values`, but not in the total."""
    max_score, total, acc = state
    new_max = jnp.maximum(max_score, scores.max(1, keepdims=True))
    weights, rescale = jnp.exp(scores - new_max), jnp.exp(max_score - new_max)
    scaled = weights if factors is None else weights * factors
    acc = acc * rescale + einsum("qk,kd->qd", scaled.astype(values.dtype), values)
    return new_max, total * rescale + weights.sum(1, keepdims=True), acc


def _over_ranges(
    name: str,
    body: Callable[..., None],
    tiling: _Tiling,
    ranges: KeyRanges,
    resident: Sequence[tuple[Array, pl.BlockSpec]],
    streamed: Sequence[_Streamed],
    results: Sequence[tuple[Any, pl.BlockSpec]],
) -> Sequence[Array]:
    """Runs `body(loop, *resident, *results)` at each grid step.

    `loop(visit, state)` calls `visit(state, is_visible, *streamed)` for each tile that the step's rows see.
    """
    size = tiling.size
    start, end = (jnp.pad(x, (0, -tiling.tokens % size), "edge") for x in (ranges.start, ranges.end))
    first_tiles, last_ends = start[::size] // size, end[size - 1 :: size]
    step_counts = jnp.where(start[::size] < last_ends, -(-last_ends // size) - first_tiles, 0)

    def kernel(first_tiles_ref: Ref, step_counts_ref: Ref, start_ref: Ref, end_ref: Ref, *refs: Ref) -> None:
        resident_refs, sources, result_refs, buffers, semaphores = refs
        tile, head = pl.program_id(0), pl.program_id(1)
        first_tile, steps = first_tiles_ref[tile], step_counts_ref[tile]

        def copies(step: Array | int) -> list[Any]:
            rows, slot = pl.ds(pl.multiple_of((first_tile + step) * size, size), size), step % 2
            return [
                pltpu.make_async_copy(
                    source.locate(sources[i], rows, head), buffers[i].at[slot], semaphores.at[slot, i]
                )
                for i, source in enumerate(streamed)
            ]

        def fetch(step: Array | int) -> None:
            @pl.when(step < steps)
            def _() -> None:
                for copy in copies(step):
                    copy.start()

        def loop(visit: Callable, state: Any) -> Any:
            def take_step(step: Array, state: Any) -> Any:
                fetch(step + 1)
                for copy in copies(step):
                    copy.wait()
                column = (first_tile + step) * size + lax.broadcasted_iota(jnp.int32, (size, size), 1)
                is_visible = (start_ref[...] <= column) & (column < end_ref[...])
                return visit(state, is_visible, *(buffer[step % 2] for buffer in buffers))

            fetch(0)
            return lax.fori_loop(0, steps, take_step, state)

        body(loop, *resident_refs, *result_refs)

    bounds, in_hbm = pl.BlockSpec((size, 1), lambda tile, *_: (tile, 0)), pl.BlockSpec(memory_space=pl.ANY)
    buffers = [pltpu.VMEM((2, *source.tile_shape), source.array.dtype) for source in streamed]
    (outputs,) = pl.pallas_call(
        kernel,
        out_shape=[[shape for shape, _ in results]],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(len(start) // size, tiling.heads),
            in_specs=[bounds, bounds, [spec for _, spec in resident], [in_hbm] * len(streamed)],
            out_specs=[[spec for _, spec in results]],
            scratch_shapes=[buffers, pltpu.SemaphoreType.DMA((2, len(streamed)))],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        name=name,
        interpret=tiling.interpret,
    )(
        first_tiles,
        step_counts,
        start[:, None],
        end[:, None],
        [x for x, _ in resident],
        [source.array for source in streamed],
    )
    return outputs
