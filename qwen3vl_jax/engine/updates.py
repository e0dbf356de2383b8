"""New weights for a running engine, checked in full before the old ones are touched."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from flax import traverse_util

from qwen3vl_jax.checkpoint.names import Parameter, parameters
from qwen3vl_jax.checkpoint.released import released_weights
from qwen3vl_jax.checkpoint.stored import StoredWeights, check_tensors
from qwen3vl_jax.engine.packing import Loader, Packing
from qwen3vl_jax.errors import CheckpointError
from qwen3vl_jax.sharding import on_mesh


def checked_loader(packing: Packing, new: StoredWeights | Mapping[str, Any]) -> Loader:
    """Takes a checkpoint's weights, a parameter tree on any mesh, or tensors under Hugging Face names."""
    if isinstance(new, Mapping) and any(isinstance(value, Mapping) for value in new.values()):
        flat = traverse_util.flatten_dict(nn.meta.unbox(new), sep="/")
        check_tensors(flat, {"/".join(each.path): each.shape for each in parameters(packing.config)}, "The new tree", 1)

        def move(each: Parameter) -> jax.Array:
            target = on_mesh(packing.mesh, each.axes, each.shape, packing.dtype).sharding
            # Always a copy: a trainer donates its own arrays to its next step.
            return jax.device_put(flat["/".join(each.path)].astype(packing.dtype), target, may_alias=False)

        return move
    if isinstance(new, Mapping):
        new = released_weights(
            packing.config, {name: np.asarray(x) for name, x in new.items()}, "The new set of tensors"
        )
    if new.config != packing.config:
        raise CheckpointError("The new weights are of another architecture, or differ in whether the head is tied.")
    return packing.loader(new)
