"""Computes our value at each stage of one question about an image, and its error against the reference."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from qwen3vl_jax.checkpoint.load import load_params
from qwen3vl_jax.checkpoint.stored import StoredWeights
from qwen3vl_jax.model import Inputs, Qwen3VL
from qwen3vl_jax.processing import Processor, Prompt

Stages = dict[str, np.ndarray]
"""Values by stage, in the order of computation. Each row of a value is one patch or token."""

TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}


class Comparison(NamedTuple):
    stage: str
    error: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance


def input_stages(processor: Processor, prompt: Prompt) -> Stages:
    """Returns the stages of preprocessing."""
    return {
        "token ids": prompt.token_ids[:, None],
        "pixels": processor.pixel_values(prompt.media[0]),
        "positions": prompt.positions.T,
    }


def model_stages(weights: StoredWeights, processor: Processor, prompt: Prompt, mesh: Mesh, dtype: DTypeLike) -> Stages:
    """Returns the model's stages, from one pass of the Flax modules with XLA's attention and no KV cache."""
    config = weights.config
    model = Qwen3VL(config, dtype, pixel_mean=processor.image_mean, pixel_std=processor.image_std)

    def is_stage(module: Any, method: str) -> bool:
        return module.path in (("visual",), ("language_model", "norm")) and method == "__call__"

    run = jax.jit(
        lambda params, inputs: model.apply({"params": params}, inputs, capture_intermediates=is_stage),
        out_shardings=NamedSharding(mesh, PartitionSpec()),
    )
    logits, sown = jax.device_get(run(load_params(weights, mesh, dtype), Inputs.pack(config.vision, [prompt])))
    vision, text = (sown["intermediates"][name] for name in ("visual", "language_model"))
    (features,) = vision["__call__"]
    return {
        "patch embedding": vision["embedding"][0],
        **{f"vision block {i}": vision[f"blocks_{i}_output"][0] for i in range(config.vision.depth)},
        **{f"deepstack merger {i}": features[:, i + 1] for i in range(config.vision.levels - 1)},
        "merger": features[:, 0],
        **{f"decoder layer {i}": text[f"layers_{i}_output"][0] for i in range(config.text.num_layers)},
        "final norm": text["norm"]["__call__"][0],
        "logits": logits,
    }


def compare(ours: Stages, theirs: Mapping[str, np.ndarray], tolerance: float) -> Iterator[Comparison]:
    """Yields each stage's error. Preprocessing must match exactly, whatever the `tolerance`."""
    for stage, value in ours.items():
        allowed = {"token ids": 0, "positions": 0, "pixels": 0}.get(stage, tolerance)
        yield Comparison(stage, _relative_error(value, theirs[stage]), allowed)


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Averages each row's relative error. In one norm of the whole, a trained model's few huge rows would dominate."""
    if actual.shape != expected.shape:
        return np.inf
    actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    sizes = np.maximum(np.linalg.norm(expected, axis=-1), 1e-6)
    return float(np.mean(np.linalg.norm(actual - expected, axis=-1) / sizes))
