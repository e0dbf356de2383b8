"""The device mesh, and the one table from logical axes to mesh axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import PyTree

from qwen3vl_jax.config import Config
from qwen3vl_jax.errors import SetupError

MESH_AXES = ("data", "expert", "tensor")

RULES: dict[str, tuple[str, ...]] = {
    "embed": ("data",),  # FSDP. An engine's mesh has data=1.
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "experts": ("expert", "tensor"),  # Whole experts, so that no matmul is narrower than the matrix unit.
    "sequences": ("data", "expert"),  # Also their tokens, pages and patches.
}


def mesh_axes(mesh: Mapping[str, int], logical: str | None, size: int) -> tuple[str, ...]:
    """Returns as many of a rule's mesh axes as divide `size`. Along the others the dimension is replicated."""
    axes = RULES[logical] if logical else ()
    while size % math.prod(mesh[axis] for axis in axes):
        axes = axes[:-1]
    return axes


def partition(mesh: Mapping[str, int], logical: Sequence[str | None], shape: Sequence[int]) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes(mesh, name, size) or None for name, size in zip(logical, shape, strict=True)))


def on_mesh(mesh: Mesh, logical: Sequence[str | None], shape: Sequence[int], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        tuple(shape), dtype, sharding=NamedSharding(mesh, partition(mesh.shape, logical, shape))
    )


def shardings(shapes: PyTree) -> Any:
    return jax.tree.map(lambda shape: shape.sharding, shapes)


def device_bytes(shapes: PyTree) -> int:
    """Returns the bytes that one device holds of a tree of sharded shapes."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype) // 8 for x in leaves)


def zeros(shapes: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, _zeros(tuple(leaves))())


@cache
def _zeros(shapes: tuple[jax.ShapeDtypeStruct, ...]) -> Callable:
    """Returns a program in which each device allocates its own shard."""
    return jax.jit(lambda: tuple(jnp.zeros(x.shape, x.dtype) for x in shapes), out_shardings=shardings(shapes))


def uninitialised(shapes: PyTree) -> Any:
    """Makes arrays on one CPU device without writing to them, so that the system provides memory as it is used."""
    leaves, structure = jax.tree.flatten(shapes)
    return jax.tree.unflatten(structure, _uninitialised(tuple(leaves))())


@cache
def _uninitialised(shapes: tuple[jax.ShapeDtypeStruct, ...]) -> Callable:
    # `lax.empty` writes zeros on a CPU.
    return jax.jit(buffer_callback(lambda context, out: None, shapes), out_shardings=shardings(shapes))


def join_shards(shards: Sequence[Any], sharding: NamedSharding) -> Any:
    """Concatenates the shards' trees of host arrays, as arguments for a jitted function. Each host has them all."""
    joined = shards[0] if len(shards) == 1 else jax.tree.map(lambda *parts: np.concatenate(parts), *shards)
    if sharding.is_fully_addressable:
        return joined
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), joined)


def constrain(x: jax.Array, mesh: Mesh, *logical: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, partition(mesh.shape, logical, x.shape)))


def per_device(function: Callable, mesh: Mesh, in_specs: Any, out_specs: Any) -> Callable:
    """Runs `function` on each device's shard. One device skips `shard_map`, which breaks Pallas's interpreter."""
    if mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)


def parse_mesh(given: str | Mapping[str, int]) -> dict[str, int]:
    """Reads `tensor=4,expert=2`, or checks the same as a dictionary."""
    text = given if isinstance(given, str) else ",".join(f"{axis}={size}" for axis, size in given.items())
    shape = dict.fromkeys(MESH_AXES, 1)
    for part in text.split(","):
        name, _, size = (word.strip().lower() for word in part.partition("="))
        if name not in shape or not size.isdecimal() or int(size) < 1:
            raise SetupError(f"Cannot read the mesh {text!r}. Write it as tensor=4,expert=2; the axes are {MESH_AXES}.")
        shape[name] = int(size)
    return shape


def format_mesh(shape: Mapping[str, int]) -> str:
    return ",".join(f"{axis}={shape[axis]}" for axis in reversed(MESH_AXES) if shape[axis] > 1) or "tensor=1"


def mesh_shapes(config: Config, devices: int) -> list[dict[str, int]]:
    """Lists every mesh that runs one replica on exactly this many devices, the best first.

    The best has the largest `tensor` that gives each device KV heads of its own. Past that the cache is replicated.
    """
    shapes = [{"data": 1, "expert": devices // n, "tensor": n} for n in range(1, devices + 1) if devices % n == 0]
    possible = [shape for shape in shapes if _why_impossible(config, shape) is None]
    return sorted(possible, key=lambda shape: (shape["tensor"] > config.text.num_kv_heads, -shape["tensor"]))


def check_mesh(config: Config, shape: Mapping[str, int], devices: int) -> None:
    needed = math.prod(shape.values())
    reason = (
        f"it needs {needed} devices and there are {devices}" if needed > devices else _why_impossible(config, shape)
    )
    if reason:
        count = next(count for count in range(min(needed, devices), 0, -1) if mesh_shapes(config, count))
        working = "; ".join(map(format_mesh, mesh_shapes(config, count)))
        raise SetupError(f"The mesh {format_mesh(shape)} is impossible: {reason}. These would work: {working}.")


def make_mesh(shape: Mapping[str, int], devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Builds a mesh from the first devices. On a whole TPU slice, `tensor` follows the fastest links."""
    sizes = tuple(shape.get(axis, 1) for axis in MESH_AXES)
    chosen = list(devices or jax.devices())[: math.prod(sizes)]
    if chosen[0].platform == "tpu" and len(chosen) == chosen[0].client.device_count():
        grid = mesh_utils.create_device_mesh(sizes, chosen, allow_split_physical_axes=True)
    else:
        grid = np.reshape(chosen, sizes)
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(sizes))


def abstract_mesh(shape: Mapping[str, int]) -> Any:
    """Returns a mesh without devices, for computing shapes."""
    return AbstractMesh(tuple(shape[axis] for axis in MESH_AXES), MESH_AXES)


def _why_impossible(config: Config, shape: Mapping[str, int]) -> str | None:
    text, tensor, expert = config.text, shape["tensor"], shape["expert"]
    if text.num_heads % tensor:
        return f"tensor={tensor} does not divide the {text.num_heads} attention heads"
    if text.num_kv_heads % tensor and tensor % text.num_kv_heads:
        return f"tensor={tensor} is neither a divisor nor a multiple of the {text.num_kv_heads} KV heads"
    if text.linear_attention and text.linear_attention.key_heads % tensor:
        return f"tensor={tensor} does not divide Gated DeltaNet's {text.linear_attention.key_heads} key heads"
    if text.experts and text.experts.count % expert:
        return f"expert={expert} does not divide the {text.experts.count} experts"
    return None
