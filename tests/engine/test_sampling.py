import jax
import numpy as np
import pytest

from qwen3vl_jax import Sampling
from qwen3vl_jax.engine.sampling import IN_PROMPT, IN_REPLY, Settings, sample, top_k
from qwen3vl_jax.errors import InputError

ROWS, VOCAB = 4000, 70
LOGITS = np.random.default_rng(0).standard_normal(VOCAB, np.float32) * 1.5
HISTORY = np.zeros(VOCAB, np.int32)
HISTORY[np.argsort(-LOGITS)[[0, 1, 3, 60]]] = IN_PROMPT, IN_PROMPT + IN_REPLY, 3 * IN_REPLY, IN_REPLY
jitted = jax.jit(sample)


def draw(knobs, full=True, allowed=None):
    streams = np.zeros((ROWS, 4), np.uint32)
    streams[:, 1], streams[:, 3] = np.divmod(np.arange(ROWS), 50)
    words = np.tile(np.array(allowed or [2**32 - 1] * 3, np.uint32), (ROWS, 1))
    extras = (np.full(ROWS, -1, np.int32), words) if full else ()
    settings = Settings(np.tile(np.float32(knobs), (ROWS, 1)), streams, *extras)
    return jax.device_get(jitted(np.tile(LOGITS, (ROWS, 1)), np.tile(HISTORY, (ROWS, 1)), settings))


def chances(temperature, k, p, presence, frequency, repetition):
    scores = np.where(HISTORY > 0, LOGITS * np.where(LOGITS > 0, 1 / repetition, repetition), LOGITS)
    scores -= presence * (HISTORY >= IN_REPLY) + frequency * (HISTORY // IN_REPLY)
    order = np.argsort(-scores)[: 1 if temperature == 0 else k or None]
    weights = np.exp(scores[order] / (temperature or 1))
    weights[1:] *= np.cumsum(weights)[:-1] / weights.sum() < p
    return np.bincount(order, weights / weights.sum(), VOCAB)


NARROW = [
    (0, 0, 1, 0, 0, 1),
    (0, 20, 0.8, 1.5, 0.5, 3),
    (0.7, 20, 0.8, 1.5, 0, 1),
    (2, 3, 1, 0, 0.4, 1.3),
    (1, 5, 0, 0, 0, 1),
]
WIDE = [(1, 0, 1, 0, 0, 1), (3, 40, 1, 0, 0, 1), (2, 0, 0.9, 1, 0, 1.2), (4, 50, 0.7, 0, 0, 1), (1, 0, 0, 0, 0, 1)]


@pytest.mark.parametrize("knobs", NARROW + WIDE)
def test_tokens_come_as_often_as_the_settings_say(knobs):
    expected, counts = ROWS * chances(*knobs), np.bincount(draw(knobs).tokens, minlength=VOCAB)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 1).all()


@pytest.mark.parametrize("knobs", NARROW)
def test_a_neighbour_that_needs_the_full_sampler_changes_no_token(knobs):
    np.testing.assert_array_equal(draw(knobs, full=False).tokens, draw(knobs).tokens)


def test_logprobs_are_taken_before_temperature_and_penalties():
    sampled, logprobs = draw((2, 0, 1, 1, 1, 2)), LOGITS - np.log(np.exp(LOGITS).sum())
    np.testing.assert_allclose(sampled.logprobs, logprobs[sampled.tokens], atol=1e-5)
    np.testing.assert_array_equal(sampled.top_tokens[0], np.argsort(-LOGITS)[:20])
    np.testing.assert_allclose(sampled.top_logprobs[0], np.sort(logprobs)[::-1][:20], atol=1e-5)


@pytest.mark.parametrize("k", [0, 20])
def test_only_allowed_tokens_are_sampled(k):
    assert set(draw((5, k, 1, 0, 0, 1), allowed=[1 << 31, 0b101, 1 << 5]).tokens) == {31, 32, 34, 69}


def test_top_k_by_blocks_is_exact_even_when_the_best_lie_together():
    rows = np.random.default_rng(1).standard_normal((3, 151_936 + 5), np.float32)
    rows[1, 640:680] += 9
    rows[2, -3:] += 9
    values, places = jax.jit(top_k, static_argnums=1)(rows, 32)
    np.testing.assert_array_equal(places, np.argsort(-rows)[:, :32])
    np.testing.assert_array_equal(values, -np.sort(-rows)[:, :32])


@pytest.mark.parametrize(
    "bad", [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 1.5}, {"top_k": 2.5}, {"n": 0}, {"stop": [1]}]
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Sampling(**bad)


def test_a_checkpoint_that_does_not_sample_is_greedy_unless_asked():
    defaults = Sampling.from_generation_config({"temperature": 0.7, "top_p": 0.8})
    assert Sampling().with_defaults(defaults).temperature == 0
    assert Sampling(temperature=0.3).with_defaults(defaults).top_p == 0.8
