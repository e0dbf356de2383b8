"""A step's host data as one array, since each transfer to a device costs more than all the bytes of a decode step."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jaxtyping import Int32


def flatten(batch: Any) -> Int32[np.ndarray, " words"]:
    """Every leaf has four bytes an element."""
    return np.concatenate([leaf.reshape(-1).view(np.int32) for leaf in jax.tree.leaves(batch)])


def unflatten(like: Any, words: Int32[Array, " words"]) -> Any:
    leaves, structure = jax.tree.flatten(like)
    parts = lax.split(words, [leaf.size for leaf in leaves])
    shaped = [lax.bitcast_convert_type(part, x.dtype).reshape(x.shape) for part, x in zip(parts, leaves, strict=True)]
    # Otherwise the GPU's compiler wraps each kernel in a fusion that points it into the middle of `words`.
    return jax.tree.unflatten(structure, lax.optimization_barrier(shaped))
