"""Puts parameters on their devices. Each host reads only what its own devices hold."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from qwen3vl_jax.checkpoint.names import Parameter, parameters
from qwen3vl_jax.checkpoint.stored import Weights
from qwen3vl_jax.model.layers import Params
from qwen3vl_jax.sharding import on_mesh

Loader = Callable[[Parameter], jax.Array]


def load_parameter(weights: Weights, mesh: Mesh, dtype: Any, parameter: Parameter) -> jax.Array:
    sharding = on_mesh(mesh, parameter.axes, parameter.shape, dtype).sharding
    indexes = sharding.addressable_devices_indices_map(parameter.shape)
    boxes = [
        tuple(part.indices(size)[:2] for part, size in zip(index, parameter.shape, strict=True))
        for index in indexes.values()
    ]

    def read(box: Any) -> np.ndarray:
        region = tuple(slice(int(start), int(stop)) for start, stop in box)
        return weights.read(parameter, region).astype(dtype, copy=False)

    low, high = np.min(boxes, 0)[:, 0], np.max(boxes, 0)[:, 1]
    # On a torus, a host's shards need not be neighbours. Where they are, one read serves them all.
    if math.prod(high - low) == len(set(boxes)) * math.prod(sharding.shard_shape(parameter.shape)):
        values = read(zip(low, high, strict=True))
        shards = {box: values[tuple(slice(*ends) for ends in box - low[:, None])] for box in boxes}
    else:
        shards = {box: read(box) for box in set(boxes)}
    placed = jax.device_put([shards[box] for box in boxes], list(indexes))
    return jax.make_array_from_single_device_arrays(parameter.shape, sharding, placed)


def load_params(weights: Weights, mesh: Mesh, dtype: Any) -> Params:
    """The public parameter tree, one entry a layer, for `Qwen3VL.apply`."""
    flat = {each.path: load_parameter(weights, mesh, dtype, each) for each in parameters(weights.config)}
    return traverse_util.unflatten_dict(flat)
