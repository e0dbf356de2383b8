"""Puts parameters on their devices. Each host reads only what its own devices hold."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from jax.typing import DTypeLike

from qwen3vl_jax.checkpoint.names import Parameter, parameters
from qwen3vl_jax.checkpoint.stored import Region, StoredParameter, StoredWeights, Tensor
from qwen3vl_jax.model.layers import Params
from qwen3vl_jax.sharding import on_mesh


@dataclass(frozen=True)
class HostShards:
    """This host's pieces of an array, one for each of its devices."""

    target: jax.ShapeDtypeStruct
    pieces: dict[jax.Device, np.ndarray]

    def to_devices(self) -> jax.Array:
        placed = jax.device_put(list(self.pieces.values()), list(self.pieces))
        return jax.make_array_from_single_device_arrays(self.target.shape, self.target.sharding, placed)


def read_parameter(weights: StoredWeights, mesh: Mesh, dtype: DTypeLike, parameter: Parameter) -> HostShards:
    return _read_shards(partial(weights.read, parameter), on_mesh(mesh, parameter.axes, parameter.shape, dtype))


def load_parameter(weights: StoredWeights, mesh: Mesh, dtype: DTypeLike, parameter: Parameter) -> jax.Array:
    return read_parameter(weights, mesh, dtype, parameter).to_devices()


def load_as(weights: StoredWeights, parameter: Parameter, target: jax.ShapeDtypeStruct) -> jax.Array:
    """Loads a parameter with the dtype and sharding of `target`."""
    return _read_shards(partial(weights.read, parameter), target).to_devices()


def read_quantised(
    stored: StoredParameter, mesh: Mesh, parameter: Parameter, axis: int, blocks: int
) -> tuple[HostShards, HostShards, HostShards | None]:
    """Reads the quantised values, their scales and any zero points.

    The last two have an entry for each of `blocks` equal runs along `axis`, and for every index of the other axes.
    """
    shape = list(parameter.shape)
    steps = [shape[dimension] // blocks if dimension == axis else 1 for dimension in (-2, -1)]
    shape[axis] = blocks

    def by_block(tensor: Tensor) -> HostShards:
        def read(region: Region) -> np.ndarray:
            places = (np.arange(part.start, part.stop) * step for part, step in zip(region[-2:], steps, strict=True))
            return stored.at(tensor, region[:-2], *places)

        return _read_shards(read, on_mesh(mesh, parameter.axes, shape, np.float32))

    assert stored.scales is not None
    values = _read_shards(
        stored.values.__getitem__, on_mesh(mesh, parameter.axes, parameter.shape, stored.values.dtype)
    )
    return values, by_block(stored.scales), by_block(stored.zero_points) if stored.zero_points else None


def load_params(weights: StoredWeights, mesh: Mesh, dtype: DTypeLike) -> Params:
    """Loads the public parameter tree, which has one entry for each layer, for `Qwen3VL.apply`."""
    flat = {
        parameter.path: load_parameter(weights, mesh, weights.dtype_of(parameter, dtype), parameter)
        for parameter in parameters(weights.config)
    }
    return traverse_util.unflatten_dict(flat)


def _read_shards(source: Callable[[Region], np.ndarray], target: jax.ShapeDtypeStruct) -> HostShards:
    sharding = target.sharding
    indexes = sharding.addressable_devices_indices_map(target.shape)
    boxes = [
        tuple(part.indices(size)[:2] for part, size in zip(index, target.shape, strict=True))
        for index in indexes.values()
    ]

    def read(box: Any) -> np.ndarray:
        region = tuple(slice(int(start), int(stop)) for start, stop in box)
        return source(region).astype(target.dtype, copy=False)

    low, high = np.min(boxes, 0)[:, 0], np.max(boxes, 0)[:, 1]
    # On a torus, a host's shards need not be neighbours. Where they are, one read serves them all.
    if math.prod(high - low) == len(set(boxes)) * math.prod(sharding.shard_shape(target.shape)):
        values = read(zip(low, high, strict=True))
        shards = {box: values[tuple(slice(*ends) for ends in box - low[:, None])] for box in boxes}
    else:
        shards = {box: read(box) for box in set(boxes)}
    return HostShards(target, {device: shards[box] for device, box in zip(indexes, boxes, strict=True)})
