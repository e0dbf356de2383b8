"""Turns one shard's plan into the padded numpy arrays that a step takes."""

from typing import Any, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Int32

from qwen3vl_jax.config import Config
from qwen3vl_jax.engine.sampling import IN_PROMPT, IN_REPLY, Settings, needs_whole_vocabulary
from qwen3vl_jax.engine.scheduler import Chunk, PlacedBlock
from qwen3vl_jax.engine.sequence import Sequence
from qwen3vl_jax.engine.sizes import Sizes
from qwen3vl_jax.kernels.ragged import PagedBatch, padded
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
        positions: list[int] = []
        for sequence, start, end, *_ in chunks:
            token_ids += sequence.tokens[start:end]
            if end > len(sequence.tokens):
                token_ids.append(-1 - sequence.slot)
            positions += range(start + sequence.position_offset, end + sequence.position_offset)
        all_positions = padded(positions, size)[:, None].repeat(3, axis=1)
        feature_rows, row = None if decode else padded([], size, -1), 0
        for sequence, start, end, _, _, blocks in () if decode else chunks:
            of_prompt = sequence.prompt.positions[:, start:end].T
            all_positions[row : row + len(of_prompt)] = of_prompt
            for block, rows in blocks:
                first, last = max(block.start, start), min(block.end, end)
                feature_rows[row + first - start : row + last - start] = rows[first - block.start : last - block.start]  # type: ignore[index]
            row += end - start
        paged = PagedBatch.build(
            [chunk.sequence.pages for chunk in chunks],
            [chunk.start for chunk in chunks],
            [chunk.end - chunk.start for chunk in chunks],
            page_size=sizes.page_size,
            pages_per_seq=sizes.pages_per_seq,
            seqs=min(size, sizes.seqs),
            tokens=None if decode else size,
        )
        return ForwardBatch(padded(token_ids, size), all_positions, feature_rows, paged)


class Pick(NamedTuple):
    """One row of the sampler's work."""

    sequence: Sequence
    row: int
    """Among the step's hidden states."""
    position: int
    """Of the token to sample, or of the prompt token to score."""

    @property
    def is_prompt(self) -> bool:
        return self.position < self.sequence.prompt_length

    @property
    def needs_full_sampler(self) -> bool:
        sampling: Any = self.sequence.sampling
        rare = self.is_prompt or sampling.top_logprobs or self.sequence.constraint
        return bool(rare or needs_whole_vocabulary(sampling.temperature, sampling.top_k))


def picks_of(chunks: list[Chunk]) -> list[Pick]:
    picks, row = [], 0
    for sequence, start, end, samples, scores, _ in chunks:
        if scores:
            picks += [Pick(sequence, row + index - start, index + 1) for index in scores]
        row += end - start
        if samples:
            picks.append(Pick(sequence, row - 1, end))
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
        if picks:
            settings = [_settings(pick) for pick in picks]
            knobs[: len(picks)], streams[: len(picks)] = zip(*settings, strict=True)
        if full:
            forced = padded([pick.sequence.tokens[pick.position] if pick.is_prompt else -1 for pick in picks], size)
            allowed = np.full((size, -(-config.text.vocab_size // 32)), 2**32 - 1, np.uint32)
            for row, pick in zip(allowed, picks, strict=False):
                if pick.sequence.constraint and not pick.is_prompt:
                    words = pick.sequence.constraint.allowed()[: len(row)]
                    row[: len(words)], row[len(words) :] = words, 0
        slots = padded([-1 if pick.is_prompt else pick.sequence.slot for pick in picks], size, -1)
        return SampleBatch(padded([pick.row for pick in picks], size), slots, Settings(knobs, streams, forced, allowed))


def _settings(pick: Pick) -> tuple[tuple, tuple]:
    s: Any = pick.sequence.sampling
    knobs = (s.temperature, s.top_k, s.top_p, s.presence_penalty, s.frequency_penalty, s.repetition_penalty)
    return knobs, ((s.seed >> 32) % 2**32, s.seed % 2**32, pick.sequence.generation.index, pick.position)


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
