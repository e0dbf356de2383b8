"""What attention and its gradients share: a thread block's pass over the tiles that its rows see.

A thread block takes one head of one tile of rows. One warpgroup fetches the tiles that those rows see. Each other
warpgroup computes for 64 of the rows. The rows are queries and the tiles keys, except for the gradients of the keys.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from qwen3vl_jax.kernels.backends.hopper.softmax import (
    NARROW_HEAD,
    ROWS,
    Ref,
    broadcast_rows,
    key_indices,
    operand_smem,
)
from qwen3vl_jax.kernels.ragged import KeyRanges

WORKERS = 2
"""The warpgroups that compute. They share each key tile, and one warpgroup's softmax overlaps the other's matmuls."""
TILE = WORKERS * ROWS
REGISTERS = 504
"""The registers that one thread from each of the warpgroups have between them."""


def fitting_tiling(head_dim: int, key_tile: int, stages: int) -> tuple[int, int]:
    """Returns the key tile and stages for `head_dim`. Large heads override a tiling tuned on the vision tower's."""
    return (key_tile, stages) if head_dim <= NARROW_HEAD else (64, 2)


class Buffers(NamedTuple):
    """The key tiles, or the value tiles, that the fetching warpgroup hands to the others."""

    tiles: Ref
    ready: Ref
    free: Ref

    def wait_until_free(self, step: Array) -> Array:
        """Returns the slot of this step's tile."""
        stages = self.tiles.shape[0]
        slot = lax.rem(step, stages)
        pl.when(step >= stages)(lambda: plgpu.barrier_wait(self.free.at[slot]))
        return slot


class Fetcher(NamedTuple):
    """What the fetching warpgroup does."""

    run: Callable[..., None]
    """Takes the query head, the first key tile, the number of tiles, both `Buffers`, `sources` and `scratch`."""
    sources: tuple
    scratch: tuple = ()
    registers: int = 40


class PipelineStep(NamedTuple):
    """One turn of a worker's loop, with one tile from each of the two `Buffers`."""

    first_column: Array
    tiles: tuple[Ref, ...]
    wait: Callable[[int], None]
    release: Callable[[int], None]
    masked: Callable[[Array], Array]
    """Gives the scores that lie outside their row's range the value -inf."""


class ComputeWarpgroup(NamedTuple):
    """What a computing warpgroup is handed."""

    head: Array
    rows: Any
    resident: list[Ref]
    """The warpgroup's own rows, which stay in shared memory."""
    loop: Callable[[Callable[[PipelineStep, Any], Any], Any], Any]
    """Takes a function of a step and a state, and the first state."""
    outgoing: list[Ref]
    """The shared memory through which its results leave. That is `resident`, unless they have fewer channels."""

    def store(self, values: Sequence[Array], refs: Sequence[Ref]) -> None:
        """Writes its rows of the results, without any channels of padding that the results lack."""
        for buffer, value in zip(self.outgoing, values, strict=False):
            buffer[...] = value[:, : buffer.shape[-1]]
        plgpu.commit_smem()
        for buffer, ref in zip(self.outgoing, refs, strict=False):
            plgpu.copy_smem_to_gmem(buffer, ref.at[self.rows, self.head])
        plgpu.wait_smem_to_gmem(0)


def copying(locate: Callable[..., tuple[Ref, Ref]], sources: tuple) -> Fetcher:
    """Copies bfloat16 tiles. `locate(index, head, *sources)` returns one tile's keys and values in global memory."""

    def run(head: Array, first: Array, steps: Array, both: tuple[Buffers, ...], sources: tuple, _: tuple) -> None:
        @pl.loop(0, steps)
        def fetch_tile(step: Array) -> None:
            for source, buffers in zip(locate(first + step, head, *sources), both, strict=True):
                slot = buffers.wait_until_free(step)
                plgpu.copy_gmem_to_smem(source, buffers.tiles.at[slot], buffers.ready.at[slot])

    return Fetcher(run, sources)


def copying_rows(first: Array, second: Array, heads: int, tile: int) -> Fetcher:
    """Copies tiles of two `[tokens, heads, head_dim]` arrays, each of whose heads may serve several of `heads`."""
    group = heads // first.shape[1]

    def locate(index: Array, head: Array, first: Ref, second: Ref) -> tuple[Ref, Ref]:
        where = (pl.ds(index * tile, tile), lax.div(head, group))
        return first.at[where], second.at[where]

    return copying(locate, (first, second))


def whole_tiles(x: Array) -> Array:
    """Pads to multiples of 8 rows, which a copy moves, and of 16 channels, which the tensor cores take."""
    return jnp.pad(x, ((0, -len(x) % 8), (0, 0), (0, -x.shape[-1] % 16)))


def over_ranges(
    name: str,
    body: Callable[..., None],
    ranges: KeyRanges,
    resident: tuple[Array, ...],
    fetcher: Fetcher,
    inputs: tuple[Array, ...],
    results: tuple[Any, ...],
    *,
    heads: int,
    key_tile: int,
    stages: tuple[int, int],
    interpret: Any,
) -> Any:
    """Runs `body(worker, *inputs, *results)` in each computing warpgroup, with its rows of `resident`.

    `stages` gives the number of tiles in each of the two `Buffers`.
    """
    tokens, resident_heads, width = resident[0].shape
    tiles = pl.cdiv(tokens, TILE)

    def kernel(
        resident_refs: tuple, start_ref: Ref, end_ref: Ref, sources: tuple, input_refs: tuple, *refs: Ref
    ) -> None:
        *result_refs, resident_smem, unpadded_smem, resident_ready, both, scratch = refs
        head, worker = lax.axis_index("head"), lax.axis_index("worker")
        # A causal sequence's last tiles of queries are its longest, so they go first.
        first_query = (tiles - 1 - lax.axis_index("tile")) * TILE
        start, end = start_ref[first_query], end_ref[first_query + TILE - 1]
        first_key_tile = lax.div(start, key_tile)
        steps = jnp.where(start < end, lax.div(end + key_tile - 1, key_tile) - first_key_tile, 0)

        @pl.when(worker == WORKERS)
        def fetch() -> None:
            plgpu.set_max_registers(fetcher.registers, action="decrease")
            fetcher.run(head, first_key_tile, steps, both, sources, scratch)

        @pl.when(worker < WORKERS)
        def compute() -> None:
            plgpu.set_max_registers((REGISTERS - fetcher.registers) // WORKERS, action="increase")
            first_row = first_query + worker * ROWS
            rows, buffers = pl.ds(first_row, ROWS), [smem.at[worker] for smem in resident_smem]
            for ref, buffer in zip(resident_refs, buffers, strict=True):
                plgpu.copy_gmem_to_smem(
                    ref.at[rows, lax.div(head, heads // resident_heads)], buffer, resident_ready.at[worker]
                )
            row_start, row_end = (
                plgpu.load(ref.at[rows], layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
                for ref in (start_ref, end_ref)
            )
            common_start, common_end = start_ref[first_row + ROWS - 1], end_ref[first_row]
            plgpu.barrier_wait(resident_ready.at[worker])

            def make_step(step: Array) -> PipelineStep:
                slots, first_key = [lax.rem(step, count) for count in stages], (first_key_tile + step) * key_tile

                def mask(scores: Array) -> Array:
                    key = key_indices(scores)
                    visible = (broadcast_rows(row_start - first_key, key) <= key) & (
                        key < broadcast_rows(row_end - first_key, key)
                    )
                    return jnp.where(visible, scores, -jnp.inf)

                def release(part: int) -> None:
                    pl.when(step + stages[part] < steps)(lambda: plgpu.barrier_arrive(both[part].free.at[slots[part]]))

                all_visible = (common_start <= first_key) & (first_key + key_tile <= common_end)
                return PipelineStep(
                    first_key,
                    tuple(ring.tiles.at[slot] for ring, slot in zip(both, slots, strict=True)),
                    lambda part: plgpu.barrier_wait(both[part].ready.at[slots[part]]),
                    release,
                    lambda scores: lax.cond(all_visible, lambda scores: scores, mask, scores),
                )

            def loop(visit: Callable[[PipelineStep, Any], Any], state: Any) -> Any:
                return lax.fori_loop(0, steps, lambda step, state: visit(make_step(step), state), state)

            outgoing = [smem.at[worker] for smem in unpadded_smem] or buffers
            body(ComputeWarpgroup(head, rows, buffers, loop, outgoing), *input_refs, *result_refs)

    def buffers_of(count: int) -> Buffers:
        ready, free = plgpu.Barrier(num_barriers=count), plgpu.Barrier(num_arrivals=WORKERS, num_barriers=count)
        return Buffers(operand_smem(count, key_tile, width), ready, free)

    # Rows of such a width cannot be swizzled. With 72 channels they do not conflict on the banks either.
    unpadded = [out for out in results if out.ndim == 3 and out.shape[2] < width]
    # No sum here crosses warps, and wide heads leave no room for the shared memory that is set aside for those.
    reductions: dict[str, Any] = {"reduction_scratch_bytes": 0} if width > NARROW_HEAD else {}
    bounds = (jnp.pad(x, (0, tiles * TILE - len(x)), "edge") for x in (ranges.start, ranges.end))
    return plgpu.kernel(
        kernel,
        out_type=results,
        scratch_types=[
            [operand_smem(WORKERS, ROWS, width)] * len(resident),
            [plgpu.SMEM((WORKERS, ROWS, out.shape[2]), out.dtype) for out in unpadded],
            plgpu.Barrier(num_arrivals=len(resident), num_barriers=WORKERS),
            tuple(map(buffers_of, stages)),
            fetcher.scratch,
        ],
        grid=(tiles, heads),
        grid_names=("tile", "head"),
        num_threads=WORKERS + 1,
        thread_name="worker",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True, **reductions),
        interpret=interpret,
    )(resident, *bounds, fetcher.sources, inputs)
