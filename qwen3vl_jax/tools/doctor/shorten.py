"""Cuts a model down for the doctor's runs of the engine. No width changes, so the same kernels run."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from qwen3vl_jax.checkpoint.names import parameters
from qwen3vl_jax.config import Config
from qwen3vl_jax.runtime.memory import free_bytes
from qwen3vl_jax.sharding import device_bytes
from qwen3vl_jax.weights.layout import WeightLayout
from qwen3vl_jax.weights.quantisation import Quantisation

CPU_LAYER_PARAMETERS = 2**28
"""On a CPU, decoder layers are dropped until they have at most this many parameters, or no more can be dropped."""
CPU_VOCABULARY = 8192
COMPARED_GROUPS = 2
"""The second group of layers shows whether a kernel finds its own part of the cache and of stacked weights."""


def shorten_to_fit(config: Config, mesh: Mesh, dtype: np.dtype, quantisation: Quantisation | None) -> Config:
    """Drops groups of layers, and then experts, until the weights fit the devices, or are few enough for a CPU."""
    # The rest of the memory is for the cache and the steps.
    group = len(config.text.layer_pattern)
    return _shorten(config, mesh, group, lambda short: _weight_bytes(short, mesh, dtype, quantisation) / 0.7)


def shorten_for_comparison(config: Config, mesh: Mesh) -> Config:
    """Keeps a few layers, and as many experts as leave room to quantise and dequantise them in float32."""
    group = len(config.text.layer_pattern)
    layers = min(config.text.num_layers, COMPARED_GROUPS * group)
    config = _shorten_tower(replace(config, text=replace(config.text, num_layers=layers)))
    # Where even the fewest experts leave no room, a group of several layers has to do alone.
    for fewest_layers in (layers, max(group, COMPARED_GROUPS)):
        config = _shorten(
            config, mesh, fewest_layers, lambda short: 3 * _weight_bytes(short, mesh, jnp.dtype("float32"))
        )
    return config


def differences(whole: Config, short: Config) -> Iterator[str]:
    """Describes what was dropped, such as "8 of 94 decoder layers"."""

    def counts(config: Config) -> dict[str, int]:
        return {
            "decoder layers": config.text.num_layers,
            "vision layers": config.vision.depth,
            "experts": config.text.experts.count if config.text.experts else 0,
            "tokens of the vocabulary": config.text.vocab_size,
        }

    for name, count in counts(whole).items():
        if counts(short)[name] != count:
            yield f"{counts(short)[name]} of {count} {name}"


def _shorten(config: Config, mesh: Mesh, fewest_layers: int, needed_bytes: Callable[[Config], float]) -> Config:
    free, group = free_bytes(mesh), len(config.text.layer_pattern)

    def fits(config: Config) -> bool:
        if free is None:
            in_layers = [parameter for parameter in parameters(config) if parameter.path[1].startswith("layers_")]
            return sum(math.prod(parameter.shape) for parameter in in_layers) <= CPU_LAYER_PARAMETERS
        return needed_bytes(config) <= free

    if free is None:
        config = _shorten_vocabulary(_shorten_tower(config))
    while not fits(config):
        text, experts = config.text, config.text.experts
        if text.num_layers > fewest_layers:
            groups = max(1, text.num_layers * 3 // 4 // group)
            config = replace(config, text=replace(text, num_layers=groups * group))
        elif experts and experts.count // 2 >= max(experts.per_token, mesh.size):
            config = replace(config, text=replace(text, experts=replace(experts, count=experts.count // 2)))
        else:
            break
    return config


def _weight_bytes(config: Config, mesh: Mesh, dtype: np.dtype, quantisation: Quantisation | None = None) -> int:
    return device_bytes(WeightLayout(config, mesh, dtype, True, quantisation).shapes)


def _shorten_tower(config: Config) -> Config:
    """Keeps one vision layer for each DeepStack level."""
    levels = len(config.vision.deepstack_indexes)
    return replace(config, vision=replace(config.vision, depth=max(levels, 1), deepstack_indexes=tuple(range(levels))))


def _shorten_vocabulary(config: Config) -> Config:
    """Cuts the vocabulary, whose random weights take a CPU longest."""
    if config.text.vocab_size <= CPU_VOCABULARY:
        return config
    markers = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    last_ids: dict[str, Any] = {name: CPU_VOCABULARY - place for place, name in enumerate(markers, 1)}
    return replace(config, text=replace(config.text, vocab_size=CPU_VOCABULARY), **last_ids)
