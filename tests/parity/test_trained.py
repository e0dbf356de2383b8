"""Trained weights that can see: float32 beside transformers, and each lossy setting beside float32."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.divergence import CACHE_SETTINGS, LOSSY_SETTINGS, Float32Baseline, ask_about, drawn_pictures, load_trained
from tests.reference import reference_inputs, reference_logprobs

pytestmark = [pytest.mark.live, pytest.mark.optimised]

MAX_KL = 0.01


def of_one_size(pictures):
    """Each bucket of these thirty layers takes longer to compile than a picture takes to describe."""
    return [ImageOps.pad(picture, (576, 448), color="white") for picture in pictures]


@pytest.fixture(scope="module")
def float32(seeing):
    return load_trained(seeing, dtype="float32")


@pytest.fixture(scope="module")
def drawings(float32):
    pictures = of_one_size(drawn_pictures())
    return pictures, Float32Baseline(float32, pictures)


@pytest.fixture(scope="module")
def photos(shared, float32):
    pictures = of_one_size(Image.open(shared / "media" / name).convert("RGB") for name in ("rocket.jpg", "chelsea.png"))
    return pictures, Float32Baseline(float32, pictures)


@pytest.fixture(scope="module", params=LOSSY_SETTINGS)
def lossy(seeing, request):
    return load_trained(seeing, **LOSSY_SETTINGS[request.param])


@pytest.mark.parametrize(("kind", "subjects"), [("drawings", ["circle", "house"]), ("photos", ["rocket", "cat"])])
def test_float32_describes_pictures_token_for_token_as_transformers_does(seeing, request, kind, subjects):
    pictures, baseline = request.getfixturevalue(kind)
    for picture, completion, subject in zip(pictures, baseline.completions, subjects, strict=True):
        inputs = reference_inputs(seeing, ask_about(picture))
        logprobs, likeliest = reference_logprobs(
            seeing, "float32", inputs, completion.token_ids, len(completion.token_ids)
        )
        print(f"{completion.text!r} differs by {np.abs(completion.logprobs - logprobs).max():.2g}")
        assert subject in completion.text.lower()
        assert (completion.prompt_token_ids, completion.token_ids) == (inputs["input_ids"][0].tolist(), likeliest)
        np.testing.assert_allclose(completion.logprobs, logprobs, rtol=0, atol=1e-3)


def test_teacher_forcing_gives_the_log_probabilities_that_the_engine_decoded(drawings):
    _, baseline = drawings
    decoded = np.concatenate([completion.logprobs for completion in baseline.completions])
    np.testing.assert_allclose(baseline.logprobs.max(1), decoded, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", ["drawings", "photos"])
def test_a_lossy_setting_stays_near_float32_in_prefill_and_in_decode(lossy, request, kind):
    _, baseline = request.getfixturevalue(kind)
    divergence = baseline.divergence_of(lossy)
    print(divergence)
    assert 0 < divergence.prefill_kl <= MAX_KL
    assert 0 < divergence.decode_kl <= MAX_KL
    # A KL of 0.01 is a standard deviation of 0.14 in the log-probabilities, and so a mean distance of about 0.1.
    assert divergence.decode_difference <= 0.1


@pytest.mark.parametrize("setting", CACHE_SETTINGS)
def test_an_8bit_cache_stays_near_float32_after_a_picture(seeing, drawings, setting):
    # A scan compiles one layer instead of thirty, and the weights' layout has no bearing on the cache.
    model = load_trained(seeing, scan_layers=True, **CACHE_SETTINGS[setting])
    kl, difference = drawings[1].decode_divergence_of(model)
    print(kl, difference)
    assert 0 < kl <= MAX_KL
    assert difference <= 0.1
