"""Turns one shard's plan into the padded numpy arrays that a step takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import struct
from jaxtyping import Int32

from qwen3vl_jax.config import Config
from qwen3vl_jax.engine.sampling import IN_PROMPT, IN_REPLY, Settings
from qwen3vl_jax.engine.scheduler import Chunk, PlacedBlock
from qwen3vl_jax.engine.sequence import Sequence
from qwen3vl_jax.engine.sizes import MOST_SHARING, Sizes
from qwen3vl_jax.kernels.ragged import PagedBatch, offsets, padded
from qwen3vl_jax.model import Patches


@struct.dataclass
class EncodeBatch:
    patches: Patches
    rows: Int32[np.ndarray, " tokens"]
    """Where in the feature store each result goes; -1 for padding."""

    @staticmethod
    def build(config: Config, blocks: list[PlacedBlock], size: int, frames: int) -> "EncodeBatch":
        pixels = [(block.item.patches[block.number], block.item.grid_thw[1:]) for block, _ in blocks]
        rows = np.concatenate([np.empty(0, np.int32), *(rows for _, rows in blocks)])
        tokens = size // config.vision.merge_size**2
        return EncodeBatch(Patches.pack(config.vision, pixels, size, frames), padded(rows, tokens, -1))


@struct.dataclass
class ForwardBatch:
    token_ids: Int32[np.ndarray, " tokens"]
    """-1 - slot stands for the token last sampled in that slot, which the host has not seen yet."""
    positions: Int32[np.ndarray, "tokens 3"]
    feature_rows: Int32[np.ndarray, " tokens"] | None
    """-1 for text. None in a decode step."""
    paged: PagedBatch

    @staticmethod
    def build(sizes: Sizes, chunks: list[Chunk], size: int, decode: bool) -> "ForwardBatch":
        token_ids: list[int] = []
        for chunk in chunks:
            known = chunk.sequence.tokens
            token_ids += known[chunk.start : chunk.end]
            if chunk.end > len(known):
                token_ids.append(-1 - chunk.sequence.slot)
        starts = np.array([chunk.start for chunk in chunks], np.int32)
        counts = np.array([chunk.end for chunk in chunks], np.int32) - starts
        firsts = starts + [chunk.sequence.position_offset for chunk in chunks] - offsets(counts)[:-1]
        all_positions = padded(firsts.repeat(counts) + np.arange(len(token_ids)), size)[:, None].repeat(3, axis=1)
        feature_rows, row = None if decode else padded([], size, -1), 0
        for chunk in () if decode else chunks:
            start, end = chunk.start, chunk.end
            of_prompt = chunk.sequence.prompt.positions[:, start:end].T
            all_positions[row : row + len(of_prompt)] = of_prompt
            for block, rows in chunk.blocks:
                first, last = max(block.start, start), min(block.end, end)
                feature_rows[row + first - start : row + last - start] = rows[first - block.start : last - block.start]  # type: ignore[index]
            row += end - start
        paged = PagedBatch.build(
            [chunk.sequence.pages for chunk in chunks],
            starts,
            counts,
            page_size=sizes.page_size,
            pages_per_seq=sizes.pages_per_seq,
            seqs=min(size, sizes.seqs),
            tokens=None if decode else size,
            capacity=MOST_SHARING * sizes.pages,
        )
        return ForwardBatch(padded(token_ids, size), all_positions, feature_rows, paged)


@dataclass(slots=True)
class Pick:
    """One row of the sampler's work."""

    sequence: Sequence
    row: int
    """Among the step's hidden states."""
    position: int
    """Of the token to sample, or of the prompt token to score."""
    is_prompt: bool = False


def picks_of(chunks: list[Chunk]) -> list[Pick]:
    picks, row = [], 0
    for chunk in chunks:
        if chunk.scores:
            picks += [Pick(chunk.sequence, row + index - chunk.start, index + 1, True) for index in chunk.scores]
        row += chunk.end - chunk.start
        if chunk.samples:
            picks.append(Pick(chunk.sequence, row - 1, chunk.end))
    return picks


@struct.dataclass
class SampleBatch:
    rows: Int32[np.ndarray, " rows"]
    slots: Int32[np.ndarray, " rows"]
    """-1 where nothing is to be remembered: on padding, and on a prompt token."""
    settings: Settings

    @staticmethod
    def build(config: Config, picks: list[Pick], size: int, full: bool) -> "SampleBatch":
        knobs: Any = np.ones((size, 6), np.float32)
        streams: Any = np.zeros((size, 4), np.uint32)
        forced: Any = None
        allowed: Any = None
        fixed = np.frombuffer(b"".join([pick.sequence.sampler_row for pick in picks]), np.uint32).reshape(-1, 9)
        knobs[: len(picks)], streams[: len(picks), :3] = fixed[:, :6].view(np.float32), fixed[:, 6:]
        streams[: len(picks), 3] = [pick.position for pick in picks]
        if full:
            forced = padded([pick.sequence.tokens[pick.position] if pick.is_prompt else -1 for pick in picks], size)
            allowed = np.full((size, -(-config.text.vocab_size // 32)), 2**32 - 1, np.uint32)
            for row, pick in zip(allowed, picks, strict=False):
                if pick.sequence.constraint and not pick.is_prompt:
                    words = pick.sequence.constraint.allowed()[: len(row)]
                    row[: len(words)], row[len(words) :] = words, 0
        slots = padded([-1 if pick.is_prompt else pick.sequence.slot for pick in picks], size, -1)
        return SampleBatch(padded([pick.row for pick in picks], size), slots, Settings(knobs, streams, forced, allowed))


@struct.dataclass
class HistoryBatch:
    """The tokens so far of a newly admitted sequence. Only one with penalties needs them."""

    slot: Int32[np.ndarray, "1"]
    history: Int32[np.ndarray, "1 vocab"]

    @staticmethod
    def build(config: Config, sequence: Sequence | None) -> "HistoryBatch":
        history = np.zeros(config.text.vocab_size, np.int32)
        if sequence:
            history[sequence.prompt.token_ids] = IN_PROMPT
            np.add.at(history, np.array(sequence.tokens[sequence.prompt_length :], int), IN_REPLY)
        return HistoryBatch(np.array([sequence.slot if sequence else -1], np.int32), history[None])
