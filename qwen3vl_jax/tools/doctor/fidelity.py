"""Compares the whole engine with XLA in float32, at the model's own widths and a few layers, in a child process.

The engine under test generates from random weights. Two plain XLA engines with the same weights, dequantised, then
score its tokens. One is the float32 reference. The other has the tested dtype and KV cache type, and so shows how much
error those types cause by themselves.
"""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from qwen3vl_jax.checkpoint.names import Parameter
from qwen3vl_jax.engine.engine import Engine
from qwen3vl_jax.engine.request import Generation, Sampling
from qwen3vl_jax.engine.runner import Runner
from qwen3vl_jax.engine.scoring import append_tokens
from qwen3vl_jax.engine.setup import make_steps
from qwen3vl_jax.engine.sizes import Limits
from qwen3vl_jax.engine.steps import Steps
from qwen3vl_jax.kernels.dispatch import Kernels
from qwen3vl_jax.kernels.operation import Kernel
from qwen3vl_jax.processing import Processor, Prompt
from qwen3vl_jax.quantisation.kv_cache import CACHE_DTYPES
from qwen3vl_jax.sharding import on_mesh
from qwen3vl_jax.tools.doctor.child import Stage
from qwen3vl_jax.tools.doctor.devices import DoctorSettings
from qwen3vl_jax.tools.doctor.shorten import shorten_for_comparison
from qwen3vl_jax.tools.random_weights import byte_processor, mean_value, raise_errors, random_array_factory
from qwen3vl_jax.tools.workloads import random_token_ids
from qwen3vl_jax.weights.formats import WeightFormats
from qwen3vl_jax.weights.quantisation import Axes, Quantisation, input_axis

WEIGHT_TYPES = ("none", "int8", "fp8", "int4")
MARGIN = 2.5
"""The kernels' error may be this many times XLA's. Correct kernels round in different places, but about as often."""
FLOOR = 1e-3
"""An error that always passes. It matters in float32, where XLA's own error is zero."""
LIMITS = Limits(max_model_len=256, max_num_seqs=8, prefill_chunk=256)
PROMPT_TOKENS, NEW_TOKENS = (120, 130), (24, 12)
"""Two sequences decode together, and then the first alone. It crosses the end of a page as it decodes."""
TOP_LOGPROBS = 20


class Combination(NamedTuple):
    quantisation: Quantisation | None
    kv_cache_dtype: str

    @property
    def weights(self) -> str:
        return self.quantisation.name if self.quantisation else "unquantised"

    @property
    def cache(self) -> str:
        return "unquantised" if self.kv_cache_dtype == "auto" else self.kv_cache_dtype

    def __str__(self) -> str:
        return f"{self.weights} weights and {self.cache} cache"


@dataclass(frozen=True)
class Errors:
    """Root-mean-square differences from float32's log-probabilities, in nats."""

    kernels: float | None
    """None if it is not finite."""
    xla: float | None

    @property
    def passes(self) -> bool:
        return self.kernels is not None and self.xla is not None and self.kernels <= max(MARGIN * self.xla, FLOOR)

    def __str__(self) -> str:
        kernels, xla = ("not finite" if error is None else f"{error:.1e}" for error in (self.kernels, self.xla))
        return f"{kernels} (XLA {xla})"


@dataclass(frozen=True)
class Fidelity:
    """The result for one combination of a weight type and a cache type."""

    weights: str
    cache: str
    status: str = "not checked"
    errors: dict[str, Errors] = field(default_factory=dict)
    """The errors at the "image" tokens, at the other "prefill" tokens, and at the "decode" tokens."""
    kernels: tuple[str, ...] = ()
    """The chosen kernels that are not XLA's."""
    failure: str | None = None


def combinations(settings: DoctorSettings) -> list[Combination]:
    """Lists the user's own types first, then the combinations that differ from them in one type, and then the rest."""
    others = (Quantisation.choose(name, real_values=False) for name in WEIGHT_TYPES)
    given = Combination(settings.quantisation, settings.limits.kv_cache_dtype)
    weights = [given.quantisation, *(other for other in others if Combination(other, "").weights != given.weights)]
    found = [Combination(quantisation, name) for quantisation in weights for name in CACHE_DTYPES]
    return sorted(found, key=lambda other: sum(ours != theirs for ours, theirs in zip(other, given, strict=True)))


def run_comparisons(settings: DoctorSettings, queue: list[Combination], seconds: float) -> Iterator[Stage | Fidelity]:
    """Yields each combination's result in turn. `seconds` is the time limit of each stage."""
    mesh, shapes = settings.open_devices()
    config = shorten_for_comparison(settings.config, mesh)
    processor = byte_processor(config, config.text.vocab_size)
    prompts, steps_for = _prompts(processor), partial(make_steps, config, processor, mesh)

    @cache
    def xla_steps(dtype: DTypeLike, kv_cache_dtype: str, quantisation: Quantisation | None = None) -> Steps:
        return steps_for(dtype, "xla", replace(LIMITS, kv_cache_dtype=kv_cache_dtype), quantisation=quantisation)

    for combination in queue:
        yield Stage(f"generating with {combination}", seconds)
        quantisation, kv_cache_dtype = combination
        limits = replace(LIMITS, kv_cache_dtype=kv_cache_dtype)
        steps = steps_for(shapes.dtype, settings.kernels, limits, quantisation=quantisation)
        run = partial(_run, processor, steps.layout.formats)
        generated = run(steps, prompts, NEW_TOKENS)

        yield Stage(f"computing XLA's references for {combination}", seconds)
        if lossy := [kernel for kernel in steps.model.kernels.chosen if kernel.operation.exact_form]:
            baseline = _with_references_of(lossy, xla_steps(shapes.dtype, kv_cache_dtype, quantisation))
        else:
            baseline = xla_steps(shapes.dtype, kv_cache_dtype)
        whole = [
            append_tokens(prompt, generation.token_ids[:-1])
            for prompt, generation in zip(prompts, generated, strict=True)
        ]
        scored = (run(xla, whole, (1,) * len(whole)) for xla in (xla_steps(jnp.dtype("float32"), "auto"), baseline))
        yield _judge(combination, steps, generated, *scored)


def _with_references_of(lossy: list[Kernel], steps: Steps) -> Steps:
    """Gives XLA the same intended loss of precision as these kernels, such as quantised activations."""
    kernels = steps.model.kernels.using(*(Kernels()[kernel.operation] for kernel in lossy))
    return Steps(steps.model.clone(kernels=kernels), steps.layout, steps.sizes)


def _prompts(processor: Processor) -> list[Prompt]:
    """Makes a prompt with an image, and one of text alone."""
    rng, config = np.random.default_rng(0), processor.config
    marked = [config.vision_start_token_id, config.image_token_id, config.vision_end_token_id]
    image = processor.from_token_ids(marked, images=[rng.integers(0, 256, (256, 256, 3), np.uint8)])
    return [
        append_tokens(image, random_token_ids(processor, rng, PROMPT_TOKENS[0] - len(image.token_ids))),
        processor.from_token_ids(random_token_ids(processor, rng, PROMPT_TOKENS[1])),
    ]


def _run(
    processor: Processor, tested: WeightFormats, steps: Steps, prompts: list[Prompt], new_tokens: tuple[int, ...]
) -> list[Generation]:
    """Loads the weights that `tested` can hold exactly, generates, and frees the devices for the next engine."""
    runner = Runner(steps, steps.layout.pack(partial(_random_weight, tested, steps.layout.formats)))
    engine = Engine(runner, processor.tokenizer, Sampling.from_generation_config({}), ())
    # Greedy decoding with random weights would repeat one token.
    sampling = Sampling(temperature=1, seed=0, ignore_eos=True, prompt_logprobs=True, top_logprobs=TOP_LOGPROBS)
    generations = [
        engine.add(prompt, replace(sampling, max_new_tokens=count, top_k=TOP_LOGPROBS))[0]
        for prompt, count in zip(prompts, new_tokens, strict=True)
    ]
    while engine.busy:
        engine.step()
    engine.release()
    raise_errors(generations)
    return generations


def _random_weight(tested: WeightFormats, loaded: WeightFormats, parameter: Parameter) -> jax.Array:
    """Scales a matrix so that its outputs are as large as its inputs. Every part of a layer then affects the result."""
    # As in a checkpoint, the values are bfloat16 whatever the engine's dtype.
    target = on_mesh(loaded.mesh, parameter.axes, parameter.shape, jnp.bfloat16)
    if len(parameter.shape) == 1 or parameter.path[-1] == "bias":
        deviation, mean = 0.2, mean_value(loaded.text, parameter.hf_name)
    else:
        is_convolution = "patch_embed" in parameter.path
        inputs = np.prod(parameter.shape[1:]) if is_convolution else parameter.shape[input_axis(parameter.axes)]
        # With flatter scores the tower's attention would average its values away, and hide its own errors.
        gain = 1.5 if "qkv" in parameter.path else 1
        if loaded.text.linear_attention and "o_proj" in parameter.path:
            # Attention's gated average is that much smaller than Gated DeltaNet's normed result, which would hide it.
            gain = 16
        deviation, mean = gain * float(inputs) ** -0.5, 0.0
    seed = zlib.crc32(parameter.hf_name.encode()) >> 1
    weight = random_array_factory(target.shape, target.dtype, target.sharding)(seed, deviation, mean)
    if tested.quantisation and tested.is_quantised(parameter.path):
        weight = _dequantised(tested.quantisation, tested.mesh, parameter.axes, weight.astype(tested.dtype))
    # Quantising these float32 values again changes none of them.
    return jax.device_put(
        weight if loaded.is_quantised(parameter.path) else weight.astype(loaded.dtype), target.sharding
    )


@partial(jax.jit, static_argnums=(0, 1, 2))
def _dequantised(quantisation: Quantisation, mesh: Mesh, axes: Axes, weight: jax.Array) -> jax.Array:
    values = quantisation.apply(mesh, axes, weight, weight.dtype).astype(jnp.float32)
    return values if "experts" in axes else values.T


def _judge(
    combination: Combination, steps: Steps, generated: list[Generation], exact: list[Generation], xla: list[Generation]
) -> Fidelity:
    differences: dict[str, list[tuple[float, float]]] = {"image": [], "prefill": [], "decode": []}
    for generations in zip(generated, exact, xla, strict=True):
        prompt = generations[0].prompt_token_ids
        positions = (generation.prompt_top_logprobs + generation.top_logprobs for generation in generations)
        parts = ["image" if token == steps.config.image_token_id else "prefill" for token in prompt]
        parts += ["decode"] * (len(generations[0].token_ids) - 1)
        for part, ours, true, theirs in zip(parts, *positions, strict=True):
            differences[part].append((_mean_square(ours, true), _mean_square(theirs, true)))
    errors = {part: _errors(mean_squares) for part, mean_squares in differences.items()}
    failures = [f"its {part} error is {error}" for part, error in errors.items() if not error.passes]
    return Fidelity(
        combination.weights,
        combination.cache,
        "failed" if failures else "passed",
        errors,
        tuple(kernel.name for kernel in steps.model.kernels.chosen if kernel.backend != "xla"),
        ", and ".join(failures) or None,
    )


def _mean_square(actual: dict[int, float], expected: dict[int, float]) -> float:
    """Compares top log-probabilities. A token that one side omits is at most as likely as that side's last."""
    last = min(expected.values())
    differences = [value - expected.get(token, min(value, last)) for token, value in actual.items()]
    last = min(actual.values())
    differences += [max(value - last, 0) for token, value in expected.items() if token not in actual]
    return float(np.mean(np.square(differences)))


def _errors(mean_squares: list[tuple[float, float]]) -> Errors:
    return Errors(*(float(error) if np.isfinite(error) else None for error in np.sqrt(np.mean(mean_squares, axis=0))))
