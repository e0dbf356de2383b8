"""Attention without a cache, in which each query sees one range of keys: the vision tower's, and training's."""

from typing import Any

import jax
from jax import Array

from qwen3vl_jax.kernels.backends.hopper.pipeline import (
    ComputeWarpgroup,
    Fetcher,
    PipelineStep,
    copying_rows,
    fitting_tiling,
    over_ranges,
    whole_tiles,
)
from qwen3vl_jax.kernels.backends.hopper.softmax import Ref, Softmax, scores_of
from qwen3vl_jax.kernels.backends.mosaic import Interpret
from qwen3vl_jax.kernels.ragged import KeyRanges


def range_attention(
    q: Array,
    k: Array,
    v: Array,
    ranges: KeyRanges,
    interpret: Interpret = None,
    *,
    key_tile: int = 128,
    stages: int = 2,
    stores_padding: bool = True,
) -> Array:
    """Attends from each query to its range of keys. `stages` tiles of `key_tile` keys are in flight at a time.

    Heads are padded to a multiple of 16 channels. If the kernel `stores_padding`, another launch has to cut it off.
    Otherwise the head size must be a multiple of 8.
    """
    tokens, heads, head_dim = q.shape
    key_tile, stages = fitting_tiling(head_dim, key_tile, stages)
    q, k, v = map(whole_tiles, (q, k, v))
    fetcher, out_width = copying_rows(k, v, heads, key_tile), None if stores_padding else head_dim
    out = attend(q, ranges, fetcher, head_dim, key_tile, stages, "range_attention", interpret, out_width)
    return out[:tokens, :, :head_dim]


def attend(
    q: Array,
    ranges: KeyRanges,
    fetcher: Fetcher,
    head_dim: int,
    key_tile: int,
    stages: int,
    name: str,
    interpret: Any,
    out_width: int | None = None,
) -> Array:
    """Attends to the keys and values that `fetcher` brings. By default the result has as many channels as `q`."""

    def kernel(worker: ComputeWarpgroup, out_ref: Ref) -> None:
        def visit(step: PipelineStep, softmax: Softmax) -> Softmax:
            step.wait(0)
            scores = scores_of(worker.resident[0], step.tiles[0])
            step.release(0)
            softmax = softmax.add(step.masked(scores), head_dim, step.tiles[1], lambda: step.wait(1))
            step.release(1)
            return softmax

        worker.store([worker.loop(visit, Softmax.empty(q.shape[-1])).result()], [out_ref])

    out = jax.ShapeDtypeStruct((*q.shape[:2], out_width or q.shape[2]), q.dtype)
    settings: dict[str, Any] = {
        "heads": q.shape[1],
        "key_tile": key_tile,
        "stages": (stages, stages),
        "interpret": interpret,
    }
    return over_ranges(name, kernel, ranges, (q,), fetcher, (), (out,), **settings)[0]
