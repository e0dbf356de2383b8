"""Picks tokens on the device. Each row's settings are data, and its randomness comes from its own seed and position."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jaxtyping import Bool, Float, Int32, UInt32

from qwen3vl_jax.engine.request import MAX_TOP_LOGPROBS

CANDIDATES = 32
"""A row that is greedy, or whose top-k is at most this, never looks further."""

IN_PROMPT, IN_REPLY = 1, 2
"""For each token, a history holds IN_PROMPT if the prompt has it, plus IN_REPLY each time it was sampled."""


@struct.dataclass
class Settings:
    knobs: Float[Array, "rows 6"]
    """Temperature, top-k, top-p, and the presence, frequency and repetition penalties."""
    streams: UInt32[Array, "rows 4"]
    """The seed's two halves, the sample's index, and the position."""
    forced: Int32[Array, " rows"] | None = None
    """A token to score instead of sampling one, or -1."""
    allowed: UInt32[Array, "rows words"] | None = None
    """A bit for each token. This and `forced` are given only to the full sampler."""


def settings_row(s: Any, index: int) -> bytes:
    """What stays the same for a reply: the knobs and the first three streams. `s` is its complete `Sampling`."""
    knobs = (s.temperature, s.top_k, s.top_p, s.presence_penalty, s.frequency_penalty, s.repetition_penalty)
    return (
        np.array(knobs, np.float32).tobytes() + np.array([*divmod(s.seed % 2**64, 2**32), index], np.uint32).tobytes()
    )


@struct.dataclass
class Sampled:
    tokens: Int32[Array, " rows"]
    logprobs: Float[Array, " rows"]
    top_tokens: Int32[Array, "rows top"] | None = None
    top_logprobs: Float[Array, "rows top"] | None = None


def sample(logits: Float[Array, "rows vocab"], history: Int32[Array, "rows vocab"], settings: Settings) -> Sampled:
    """Penalties, then temperature, top-k and top-p, in transformers' order.

    A row gets the same token from the usual sampler and from the full one, which adds what is rarely needed.
    """
    temperature, k, p, presence, frequency, repetition = (knob[:, None] for knob in settings.knobs.T)
    scores = jnp.where(history > 0, jnp.where(logits > 0, logits / repetition, logits * repetition), logits)
    scores -= presence * (history >= IN_REPLY) + frequency * (history // IN_REPLY)
    if settings.allowed is not None:
        bits = (settings.allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
        scores = jnp.where(lax.collapse(bits, 1)[:, : logits.shape[1]] == 1, scores, -jnp.inf)
    keys = jax.vmap(_key)(settings.streams)

    def tempered(scores: Array) -> Array:
        return (scores - scores.max(1, keepdims=True)) / jnp.maximum(temperature, 1e-6)

    best, candidates = top_k(scores, min(CANDIDATES, logits.shape[1]))
    rank = jnp.arange(best.shape[1])
    best = jnp.where(rank < jnp.where(temperature > 0, jnp.maximum(k, 1), 1), tempered(best), -jnp.inf)
    chances = jax.nn.softmax(best)
    best = jnp.where((jnp.cumsum(chances, 1) - chances < p) | (rank == 0), best, -jnp.inf)
    tokens = jnp.take_along_axis(candidates, jax.vmap(jax.random.categorical)(keys, best)[:, None], 1)

    log_total = jax.nn.logsumexp(logits, 1, keepdims=True)
    top_tokens = top_logprobs = None
    if settings.forced is not None:
        scores = _keep_best(tempered(scores), jnp.ones_like, jnp.where(k > 0, k, jnp.inf))
        scores = _keep_best(scores, jax.nn.softmax, jnp.where(p < 1, p, jnp.inf))
        anywhere = jax.vmap(jax.random.categorical)(keys, scores)[:, None]
        tokens = jnp.where(needs_whole_vocabulary(temperature, k), anywhere, tokens)
        tokens = jnp.where(settings.forced[:, None] >= 0, settings.forced[:, None], tokens)
        top_logprobs, top_tokens = top_k(logits - log_total, min(MAX_TOP_LOGPROBS, logits.shape[1]))
    return Sampled(tokens[:, 0], (jnp.take_along_axis(logits, tokens, 1) - log_total)[:, 0], top_tokens, top_logprobs)


def needs_whole_vocabulary(temperature: Array | float, k: Array | int) -> Bool[Array, "..."] | bool:
    return (temperature > 0) & ((k <= 0) | (k > CANDIDATES))


def top_k(x: Float[Array, "rows vocab"], k: int, block: int = 64) -> tuple[Array, Array]:
    """Exact, without sorting the vocabulary: the k best values lie in the k blocks with the best maxima."""
    if x.shape[1] <= k * block:
        return lax.top_k(x, k)
    blocks = jnp.pad(x, ((0, 0), (0, -x.shape[1] % block)), constant_values=-jnp.inf).reshape(len(x), -1, block)
    _, chosen = lax.top_k(blocks.max(-1), k)
    values, places = lax.top_k(lax.collapse(jnp.take_along_axis(blocks, chosen[..., None], 1), 1), k)
    return values, jnp.take_along_axis(chosen, places // block, 1) * block + places % block


def _keep_best(scores: Float[Array, "rows vocab"], weigh: Callable[[Array], Array], target: Array) -> Array:
    """Keeps the fewest best scores whose weights reach the target, and any that tie with them.

    Scores are at most zero, so the bits of their magnitudes order them. The cut is found bit by bit, with no sort.
    """
    depth, weights = lax.bitcast_convert_type(jnp.abs(scores), jnp.int32), weigh(scores)

    def refine(bit: Array, cut: Array) -> Array:
        deeper = cut | (1 << (30 - bit))
        return jnp.where(jnp.where(depth < deeper, weights, 0).sum(1, keepdims=True) < target, deeper, cut)

    return jnp.where(depth <= lax.fori_loop(0, 31, refine, jnp.zeros((len(scores), 1), jnp.int32)), scores, -jnp.inf)


def _key(stream: UInt32[Array, "4"]) -> Array:
    key = jax.random.wrap_key_data(stream[:2], impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(key, stream[2]), stream[3])
