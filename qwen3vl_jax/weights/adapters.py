"""LoRA on quantised weights. The factors stay separate, since merging them would quantise the weights again."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from qwen3vl_jax.checkpoint.names import Parameter
from qwen3vl_jax.checkpoint.stored import StoredWeights
from qwen3vl_jax.errors import CheckpointError
from qwen3vl_jax.kernels.low_rank import LowRank
from qwen3vl_jax.sharding import on_mesh
from qwen3vl_jax.weights.fused import FUSIONS
from qwen3vl_jax.weights.quantisation import Quantisation, factor_axes


@dataclass(frozen=True)
class AdapterSlots:
    """The space that an engine reserves for LoRA factors. All layers get the same, so that they can be scanned."""

    rank: int = 0
    projections: frozenset[str] = frozenset()

    @staticmethod
    def needed(weights: StoredWeights, quantisation: Quantisation | None) -> "AdapterSlots":
        ranks = [
            (parameter.projection, stored.factors.rank)
            for parameter, stored in weights.stored.items()
            if stored.factors and quantisation and quantisation.covers(parameter.path)
        ]
        names = {name for name, _ in ranks}
        names.update(*(parts for parts in FUSIONS.values() if names.intersection(parts)))
        return AdapterSlots(max((rank for _, rank in ranks), default=0), frozenset(names))

    def require(self, needed: "AdapterSlots") -> None:
        if needed.rank > self.rank or not needed.projections <= self.projections:
            raise CheckpointError(
                f"The new adapter has rank {needed.rank} on {', '.join(sorted(needed.projections))}, and this "
                "quantised engine was loaded without room for that. Load the model again, with the new adapter."
            )

    def shapes(self, parameter: Parameter, mesh: Mesh, dtype: DTypeLike) -> list[jax.ShapeDtypeStruct]:
        """Returns the shapes of `a` and `b`."""
        *rows, columns = parameter.shape
        a = (*(rows[:1] if "experts" in parameter.axes else ()), self.rank, columns)
        pairs = zip(factor_axes(parameter.axes), (a, (*rows, self.rank)), strict=True)
        return [on_mesh(mesh, axes, shape, dtype) for axes, shape in pairs]

    def attach(
        self, value: Any, parameter: Parameter, weights: StoredWeights | None, mesh: Mesh, dtype: DTypeLike
    ) -> LowRank:
        """Puts a parameter's factors on the devices, beside its value. Where `weights` have none, they are zero."""
        shapes = self.shapes(parameter, mesh, dtype)
        if factors := weights and weights.stored[parameter].factors:
            factors = factors.with_rank_and_scale(self.rank, 1.0)
            arrays = [factors.a.astype(dtype), factors.b.astype(dtype)]
        else:
            arrays = [np.zeros(shape.shape, dtype) for shape in shapes]
        a, b = (
            jax.make_array_from_callback(x.shape, shape.sharding, x.__getitem__)
            for x, shape in zip(arrays, shapes, strict=True)
        )
        return LowRank(value, a, b)
