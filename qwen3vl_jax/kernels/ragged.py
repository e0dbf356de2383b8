"""The metadata that tells a kernel about sequences of different lengths. It enters a step as data, not as shapes."""

from array import array
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Int32


def padded(values: Any, size: int, fill: int = 0) -> Int32[np.ndarray, " size"]:
    result = np.full(size, fill, np.int32)
    result[: len(values)] = values
    return result


def offsets(counts: Any) -> Int32[np.ndarray, " items_plus_one"]:
    """Returns the cumulative sum of `counts` after a zero: where each packed item starts, and where the last ends."""
    result = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(np.asarray(counts, np.int32), out=result[1:])
    return result


@struct.dataclass
class KeyRanges:
    """Query i attends to the keys from `start[i]` up to, but not including, `end[i]`.

    Neither array ever decreases, so a tile's first and last query tell a kernel which key tiles to visit. A padding
    query has an empty range, and its result is zero.
    """

    start: Int32[Array | np.ndarray, " queries"]
    end: Int32[Array | np.ndarray, " queries"]

    @staticmethod
    def segments(lengths: Sequence[int], size: int, causal: bool = False) -> "KeyRanges":
        """Makes the ranges of packed segments that do not attend to each other, padded to `size` queries."""
        counts = np.asarray(lengths, np.int32)
        bounds = offsets(counts)
        end = np.arange(1, bounds[-1] + 1) if causal else np.repeat(bounds[1:], counts)
        return KeyRanges(padded(np.repeat(bounds[:-1], counts), size, bounds[-1]), padded(end, size, bounds[-1]))


@struct.dataclass
class PagedBatch:
    """The sequences of one step: their new tokens end to end, and the cache pages that hold their contexts.

    The leading sequences that add one token each are *decodes*. The other sequences are prefill *chunks*.
    """

    pages: Int32[Array | np.ndarray, " capacity"]
    """The page table (vLLM's block table), flattened. Each sequence's row has only the pages that are in use."""
    page_starts: Int32[Array | np.ndarray, " seqs_plus_one"]
    query_starts: Int32[Array | np.ndarray, " seqs_plus_one"]
    lengths: Int32[Array | np.ndarray, " seqs"]
    """Each context's length with the new tokens; zero for padding."""
    num_decodes: Int32[Array | np.ndarray, "1"]
    slot_mapping: Int32[Array | np.ndarray, " tokens"]
    """Where each new token is cached, as page * page_size + offset; -1 for padding."""
    chunks: KeyRanges | None
    """The keys that each chunk's tokens attend to, numbered along `pages`. None in a step that only decodes."""
    pages_per_seq: int = struct.field(pytree_node=False)
    """The most pages that one sequence may have."""

    @staticmethod
    def build(
        page_table: Sequence[Sequence[int]],
        cached: Sequence[int] | np.ndarray,
        new: Sequence[int] | np.ndarray,
        *,
        page_size: int,
        pages_per_seq: int,
        seqs: int,
        tokens: int | None = None,
        capacity: int | None = None,
    ) -> "PagedBatch":
        """Describes a step in which sequence i adds `new[i]` tokens to the `cached[i]` tokens that it has.

        The arrays are padded to `seqs` sequences and `tokens` tokens. Leave `tokens` out for a step that only decodes.
        """
        counts = np.asarray(new, np.int32)
        lengths = np.asarray(cached, np.int32) + counts
        live = -(-lengths // page_size)
        page_starts, query_starts = offsets(live), offsets(counts)
        # The engine's rows are arrays already, so they are copied and not converted.
        rows = [array("i", row[:count]) for row, count in zip(page_table, live.tolist(), strict=False)]
        pages = padded(np.frombuffer(b"".join(rows), np.int32), min(seqs * pages_per_seq, capacity or 2**31))
        num_decodes = int(np.cumprod(counts == 1).sum())

        seq = np.repeat(np.arange(len(counts)), counts)
        start = page_starts[seq] * page_size
        key_indices = start + lengths[seq] + np.arange(len(seq)) - query_starts[seq + 1]
        slots = pages[key_indices // page_size] * page_size + key_indices % page_size
        chunks = None
        if tokens is not None:
            end = key_indices + 1
            start[:num_decodes] = end[:num_decodes] = page_starts[num_decodes] * page_size
            last = int(end.max(initial=0))
            chunks = KeyRanges(padded(start, tokens, last), padded(end, tokens, last))
        return PagedBatch(
            pages=pages,
            page_starts=padded(page_starts, seqs + 1, page_starts[-1]),
            query_starts=padded(query_starts, seqs + 1, query_starts[-1]),
            lengths=padded(lengths, seqs),
            num_decodes=np.asarray([num_decodes], np.int32),
            slot_mapping=padded(slots, tokens or seqs, -1),
            chunks=chunks,
            pages_per_seq=pages_per_seq,
        )


@struct.dataclass
class StateBatch:
    """The sequences of one step, as a recurrent layer sees them: their tokens, and their rows in a pool of states.

    The first `num_decodes` sequences have one token each, which are the step's first tokens. No sequence's source is
    another's target. Padding has a count of zero and a target of -1.
    """

    sources: Int32[Array | np.ndarray, " seqs"]
    """The row that holds each sequence's state, or -1 if it starts from zeros."""
    targets: Int32[Array | np.ndarray, " seqs"]
    """The row to which its new state is written, or -1 to discard that."""
    num_decodes: Int32[Array | np.ndarray, "1"]
    starts: Int32[Array | np.ndarray, " seqs"] | None = None
    """Each sequence's first token. They ascend, and there may be gaps. None in a step that only decodes."""
    counts: Int32[Array | np.ndarray, " seqs"] | None = None
    """How many tokens each sequence has. None in a step that only decodes."""


@struct.dataclass
class Tiles:
    """Divides a grouped matmul's rows into equal tiles. Tile i is multiplied by matrix `groups[i]` of a stack."""

    groups: Int32[Array, " tiles"]
    live: Int32[Array, ""]
    """Only this many leading tiles are computed. The other rows of the result are undefined."""


def take_rows(table: Array | np.ndarray, rows: Array | np.ndarray) -> Array:
    """Gathers rows. One that is negative or past the end gives zeros."""
    return jnp.asarray(table).at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def put_rows(table: Array | np.ndarray, rows: Array | np.ndarray, values: Array | np.ndarray) -> Array:
    """Scatters rows in place. One that is negative or past the end is dropped."""
    return jnp.asarray(table).at[rows].set(values.astype(table.dtype), mode="drop", wrap_negative_indices=False)
