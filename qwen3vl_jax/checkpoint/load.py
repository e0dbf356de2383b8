"""Puts parameters on their devices. Each host reads only what its own devices hold."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from qwen3vl_jax.checkpoint.names import Parameter, parameters
from qwen3vl_jax.checkpoint.released import Weights
from qwen3vl_jax.model.layers import Params
from qwen3vl_jax.sharding import on_mesh

Loader = Callable[[Parameter], jax.Array]


def load_parameter(weights: Weights, mesh: Mesh, dtype: Any, parameter: Parameter) -> jax.Array:
    sharding = on_mesh(mesh, parameter.axes, parameter.shape, dtype).sharding
    indexes = sharding.addressable_devices_indices_map(parameter.shape)
    bounds = np.array(
        [
            [part.indices(size)[:2] for part, size in zip(index, parameter.shape, strict=True)]
            for index in indexes.values()
        ]
    )
    low, high = bounds[..., 0].min(0), bounds[..., 1].max(0)
    values = weights.read(parameter, tuple(map(slice, low.tolist(), high.tolist()))).astype(dtype, copy=False)
    pieces = [values[tuple(map(slice, own[:, 0] - low, own[:, 1] - low))] for own in bounds]
    return jax.make_array_from_single_device_arrays(parameter.shape, sharding, jax.device_put(pieces, list(indexes)))


def load_params(weights: Weights, mesh: Mesh, dtype: Any) -> Params:
    """The public parameter tree, one entry a layer, for `Qwen3VL.apply`."""
    flat = {each.path: load_parameter(weights, mesh, dtype, each) for each in parameters(weights.config)}
    return traverse_util.unflatten_dict(flat)
