"""Estimates a job's tokens from its data, and the least time in which a slice could process them."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np
from jaxtyping import Int32

from qwen3vl_jax.config import Config
from qwen3vl_jax.errors import InputError
from qwen3vl_jax.jobs.batch.question import Item
from qwen3vl_jax.model.decoder_layer import decoder_cache_spec
from qwen3vl_jax.processing import Processor
from qwen3vl_jax.processing.text.messages import normalise
from qwen3vl_jax.sharding import abstract_mesh
from qwen3vl_jax.tools.flops import decoder_flops, head_flops, vision_flops
from qwen3vl_jax.tools.planning.plan import Plan
from qwen3vl_jax.weights.footprint import decode_bytes
from qwen3vl_jax.weights.layout import WeightLayout

MEASURED_SAMPLES = 256
"""In a larger job, this many samples are measured and the rest are extrapolated."""


@dataclass(frozen=True)
class PromptCost:
    tokens: int
    vision_tokens: int
    cached_tokens: int
    """The length of the prefix that it shares with the previous sample."""
    new_grids: list[tuple[int, int, int]]
    """The patch grids of the images and videos that the previous sample does not have."""


@dataclass(frozen=True)
class JobEstimate:
    """A job's size, extrapolated from a random sample of its prompts."""

    samples: int
    prompts: list[PromptCost]
    """The cost of each measured sample that could be read."""
    errors: list[str]
    """The error of each measured sample that could not be read."""
    completion_tokens: int
    """The length of each completion."""

    def total(self, amount: Callable[[PromptCost], float]) -> float:
        """Estimates an amount's sum over all samples. One that cannot be read costs nothing."""
        return sum(map(amount, self.prompts)) * self.samples / (len(self.prompts) + len(self.errors))

    def summary(self) -> dict[str, int]:
        return {
            "samples": self.samples,
            "measured_samples": len(self.prompts) + len(self.errors),
            "unreadable_samples": len(self.errors),
            "prompt_tokens": round(self.total(lambda prompt: prompt.tokens)),
            "vision_tokens": round(self.total(lambda prompt: prompt.vision_tokens)),
            "cached_prompt_tokens": round(self.total(lambda prompt: prompt.cached_tokens)),
            "longest_prompt_tokens": max(prompt.tokens for prompt in self.prompts),
            "completion_tokens": round(self.total(lambda _: self.completion_tokens)),
        }


def estimate_job(
    samples: Iterable[Item], processor: Processor, completion_tokens: int, progress: Callable[[int, int], None]
) -> JobEstimate:
    """Counts the samples, and measures the prompts of a seeded random choice of them. No image is resized."""
    count, chosen = _choose_with_predecessors(samples)
    prompts, errors = [], []
    for done, (previous, sample) in enumerate(chosen, 1):
        try:
            prompt = _measure(sample, processor)
        except InputError as error:
            errors.append(f"{sample.place}: {error}" if sample.place else str(error))
        else:
            prompts.append(_cost(prompt, _measure_if_readable(previous, processor), processor.config))
        progress(done, len(chosen))
    if not prompts:
        raise InputError(f"None of the {len(chosen):,} samples that were measured can be read. {''.join(errors[:1])}")
    return JobEstimate(count, prompts, errors, completion_tokens)


def floor_seconds(estimate: JobEstimate, plan: Plan) -> float:
    """Returns the longer of two times at the chip's peak rates: for the job's matmuls, and for its decode steps' reads.

    Both are spread evenly over the plan's devices with nothing repeated, so no mesh of those devices can take less.
    """
    config, chip, devices = plan.config, plan.slice.chip, math.prod(plan.mesh.values())
    # A completion's first token comes from the prefill.
    steps = estimate.completion_tokens - 1

    def flops(prompt: PromptCost) -> float:
        layers = decoder_flops(config, prompt.tokens + steps, prompt.cached_tokens)
        return vision_flops(config, prompt.new_grids) + layers + estimate.completion_tokens * head_flops(config)

    one_device = abstract_mesh(dict.fromkeys(plan.mesh, 1))
    weights = decode_bytes(WeightLayout(config, one_device, plan.dtype, True, plan.quantisation))
    assert plan.sizes is not None
    spec = decoder_cache_spec(config.text, 1, plan.sizes.cache_itemsize(plan.dtype.itemsize))

    def bytes_read(prompt: PromptCost) -> float:
        # The sequences of a step share its read of the weights, and at best that of a common prefix.
        context = prompt.tokens - prompt.cached_tokens + (steps + 1) / 2
        cache = context * spec.bytes_per_token + 2 * spec.bytes_per_sequence  # A state is read and written.
        return steps * (weights / min(plan.max_num_seqs, estimate.samples) + cache)

    return max(estimate.total(flops) / chip.flops, estimate.total(bytes_read) / chip.bandwidth) / devices


@dataclass(frozen=True)
class _MeasuredPrompt:
    token_ids: Int32[np.ndarray, " tokens"]
    media: list[tuple[Any, tuple[int, int, int]]]
    """The identity and the patch grid of each image, page and video."""


def _choose_with_predecessors(samples: Iterable[Item]) -> tuple[int, list[tuple[Item | None, Item]]]:
    """Returns the number of samples and a uniform choice of them, in one pass: reservoir sampling."""
    rng, count = random.Random(0), 0
    chosen: list[Any] = []
    for count, pair in enumerate(pairwise(chain([None], samples)), 1):
        if count <= MEASURED_SAMPLES:
            chosen.append(pair)
        elif (place := rng.randrange(count)) < MEASURED_SAMPLES:
            chosen[place] = pair
    return count, chosen


def _measure(sample: Item, processor: Processor) -> _MeasuredPrompt:
    messages = (question := sample.read()).messages()
    processor = processor.with_defaults(question.media) if question.media else processor
    token_ids, grids = processor.measure(messages, tools=question.tools)
    media = [
        ((part.source, page), grid)
        for part, pages in zip(normalise(messages)[1], grids, strict=True)
        for page, grid in enumerate(pages)
    ]
    return _MeasuredPrompt(token_ids, media)


def _measure_if_readable(sample: Item | None, processor: Processor) -> _MeasuredPrompt | None:
    try:
        return _measure(sample, processor) if sample else None
    except InputError:
        return None


def _cost(prompt: _MeasuredPrompt, previous: _MeasuredPrompt | None, config: Config) -> PromptCost:
    ids, previous = prompt.token_ids, previous or _MeasuredPrompt(prompt.token_ids[:0], [])
    vision_positions = np.flatnonzero(np.isin(ids, [config.image_token_id, config.video_token_id]))
    # The last token is always computed, since the completion begins from its logits.
    cached = _common_length(ids[:-1].tolist(), previous.token_ids.tolist())
    # Different images of one size have the same token ids.
    same_media = prompt.media[: _common_length(prompt.media, previous.media)]
    same_tokens = sum(math.prod(grid) for _, grid in same_media) // config.vision.merge_size**2
    if same_tokens < len(vision_positions):
        cached = min(cached, int(vision_positions[same_tokens]))
    new_grids = [grid for source, grid in prompt.media if (source, grid) not in previous.media]
    return PromptCost(len(ids), len(vision_positions), cached, new_grids)


def _common_length(first: list[Any], second: list[Any]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
