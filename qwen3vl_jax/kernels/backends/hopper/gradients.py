"""The gradients of `range_attention`: one kernel for those of the queries, and one for those of the keys and values.

With wide heads the registers hold only one sum, so the keys and the values get a launch each.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from qwen3vl_jax.kernels.backends.hopper.pipeline import (
    TILE,
    ComputeWarpgroup,
    PipelineStep,
    copying_rows,
    over_ranges,
    whole_tiles,
)
from qwen3vl_jax.kernels.backends.hopper.softmax import (
    NARROW_HEAD,
    ROWS,
    Ref,
    Softmax,
    broadcast_rows,
    multiply_add,
    scores_of,
)
from qwen3vl_jax.kernels.backends.mosaic import Interpret
from qwen3vl_jax.kernels.ops.attention_gradients import mean_weight_gradient, queries_of_keys, sum_over_groups
from qwen3vl_jax.kernels.ragged import KeyRanges

COLUMNS = 64
"""A wider tile of scores would not fit into the registers beside two sums."""
WIDE_STAGES = (2, 1)
"""As many tiles of wide heads as fit shared memory. A step holds its first throughout, and its second briefly."""


def attention_gradients(
    q: Array,
    k: Array,
    v: Array,
    ranges: KeyRanges,
    out: Array,
    d_out: Array,
    interpret: Interpret = None,
    *,
    stages: int = 3,
) -> list[Array]:
    """Returns the gradients of q, k and v. The first kernel finds each query's log-sum-exp for the second."""
    (tokens, heads, head_dim), scale = q.shape, q.shape[-1] ** -0.5
    means = jnp.pad(mean_weight_gradient(out, d_out), ((0, 0), (0, -tokens % TILE)))
    q, keys, values, d_out = map(whole_tiles, (q, k, v, d_out))

    def query_kernel(worker: ComputeWarpgroup, means_ref: Ref, dq_ref: Ref, log_totals_ref: Ref) -> None:
        queries, d_outs = worker.resident
        mean = plgpu.load(means_ref.at[worker.head, worker.rows], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)

        def visit(step: PipelineStep, softmax: Softmax) -> Softmax:
            step.wait(0)
            scores = step.masked(scores_of(queries, step.tiles[0]))
            step.wait(1)
            factors = (scores_of(d_outs, step.tiles[1]) - broadcast_rows(mean, scores)) * scale
            step.release(1)
            softmax = softmax.add(scores, head_dim, step.tiles[0], lambda: None, factors)
            step.release(0)
            return softmax

        softmax = worker.loop(visit, Softmax.empty(q.shape[-1]))
        log_totals_ref[worker.head, worker.rows] = softmax.max_score + jnp.log2(jnp.maximum(softmax.total, 0.5))
        worker.store([softmax.result()], [dq_ref])

    def key_kernel(names: str, worker: ComputeWarpgroup, log_totals_ref: Ref, means_ref: Ref, *out_refs: Ref) -> None:
        """Sums the gradients of "k", "v" or "kv". Here a score has a row for each key, and a column for each query."""

        def visit(step: PipelineStep, before: dict[str, Array]) -> dict[str, Array]:
            def by_column(ref: Ref) -> Array:
                columns = ref.at[worker.head, pl.ds(step.first_column, COLUMNS)]
                loaded = plgpu.load(columns, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
                return lax.broadcast_in_dim(loaded, (ROWS, COLUMNS), [1])

            step.wait(0)
            scores = step.masked(scores_of(worker.resident[0], step.tiles[0]))
            weights = jnp.exp2(scores * (scale * math.log2(math.e)) - by_column(log_totals_ref))
            # Narrowed at once: in float32 they would not fit into the registers beside the next tile of scores.
            weights = lax.optimization_barrier(weights.astype(jnp.bfloat16))
            step.wait(1)
            sums = {"v": multiply_add(before["v"], weights, step.tiles[1])} if "v" in names else {}
            if "k" in names:
                factors = (scores_of(worker.resident[1], step.tiles[1]) - by_column(means_ref)) * scale
            step.release(1)
            if "k" in names:
                d_scores = (weights.astype(jnp.float32) * factors).astype(jnp.bfloat16)
                sums["k"] = multiply_add(before["k"], d_scores, step.tiles[0])
            step.release(0)
            return sums

        sums = worker.loop(visit, dict.fromkeys(names, Softmax.empty(q.shape[-1]).acc))
        worker.store([sums[name].astype(jnp.bfloat16) for name in names], out_refs)

    like_q, like_means = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (q, means))
    launches, both_stages = (["kv"], (stages, stages)) if head_dim <= NARROW_HEAD else (["k", "v"], WIDE_STAGES)
    settings: dict[str, Any] = {"heads": heads, "key_tile": COLUMNS, "stages": both_stages, "interpret": interpret}
    fetcher = copying_rows(keys, values, heads, COLUMNS)
    dq, log_totals = over_ranges(
        "attention_dq", query_kernel, ranges, (q, d_out), fetcher, (means,), (like_q, like_means), **settings
    )
    # The fetcher keeps the fewest registers that the chip allows, since the workers' two sums need all the others.
    fetcher, inputs = copying_rows(q, d_out, heads, COLUMNS)._replace(registers=24), (log_totals, means)
    by_head, queries = [], queries_of_keys(ranges)
    for names in launches:
        kernel, results = partial(key_kernel, names), (like_q,) * len(names)
        resident = (keys, values) if "k" in names else (keys,)
        by_head += over_ranges(f"attention_d{names}", kernel, queries, resident, fetcher, inputs, results, **settings)
    return [dq[:tokens, :, :head_dim], *(sum_over_groups(gradient[:tokens, :, :head_dim], k) for gradient in by_head)]
