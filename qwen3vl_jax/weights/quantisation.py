"""Decides which weights the engine quantises to eight or four bits, and quantises and shards them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from qwen3vl_jax.checkpoint.compressed import modules_of
from qwen3vl_jax.checkpoint.names import Parameter, ParamPath, is_projection, parameters
from qwen3vl_jax.checkpoint.stored import StoredWeights
from qwen3vl_jax.config import Config, TextConfig
from qwen3vl_jax.config.quantisation_scheme import FP8_BLOCK, Scheme
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.kernels.backends import weight_order
from qwen3vl_jax.kernels.low_rank import LowRank
from qwen3vl_jax.quantisation.eight_bit import Quantised, in_blocks
from qwen3vl_jax.quantisation.int4 import Int4
from qwen3vl_jax.sharding import mesh_axes, on_mesh
from qwen3vl_jax.weights.fused import FUSIONS

Axes = tuple[str | None, ...]

INT4_BLOCK = 128
"""The block size of `--quantize int4`, which has no zero points, like compressed-tensors' W4A16."""
NO_ROUNDING_TO_INT4 = "quantising to four bits without calibration spoils a model's answers"


def is_quantised(path: ParamPath) -> bool:
    """Tells whether quantisation applies: to the decoder's projections and experts, as in Qwen's FP8 checkpoints."""
    return path[0] == "language_model" and is_projection(path)


def is_head(path: ParamPath, text: TextConfig) -> bool:
    return ("embed_tokens" if text.tie_embeddings else "lm_head") in path


@dataclass(frozen=True)
class Quantisation:
    dtype: DTypeLike
    block: int | None = None
    """How many inputs share a scale. None means all of them."""
    has_zero_points: bool = False
    unquantised: frozenset[ParamPath] = frozenset()
    """The projections that the checkpoint leaves unquantised, and those that are fused with them."""
    has_bfloat16_head: bool = True
    """Whether bfloat16 holds a 4-bit checkpoint's head exactly."""

    @staticmethod
    def choose(choice: str, stored: "Quantisation | None" = None, real_values: bool = True) -> "Quantisation | None":
        """Resolves `--quantize`, given the checkpoint's own quantisation. A plan or benchmark has no `real_values`."""
        is_fp8 = stored is not None and stored.name == "fp8" and not stored.unquantised
        fp8 = stored if is_fp8 else Quantisation(jnp.float8_e4m3fn, FP8_BLOCK)
        choices = {"auto": stored, "int8": Quantisation(jnp.int8), "fp8": fp8, "none": None}
        if not real_values:
            choices["int4"] = Quantisation(jnp.int4, INT4_BLOCK)
        elif choice == "int4":
            raise SetupError(
                f"Only `bench` and `plan` take --quantize int4, because {NO_ROUNDING_TO_INT4}. Use --quantize int8, or "
                "give --model a 4-bit checkpoint (compressed-tensors or AWQ), which needs no --quantize."
            )
        if choice not in choices:
            raise SetupError(f"--quantize takes {', '.join(choices)}; not {choice!r}.")
        return choices[choice]

    @staticmethod
    def declared(config: Config, scheme: Scheme | None) -> "Quantisation | None":
        """Predicts `Quantisation.stored` from config.json alone."""
        if scheme is None:
            return None
        dtype = jnp.float8_e4m3fn if scheme.encoding in ("fp8-blocks", "float-quantized") else jnp.int4
        everywhere = Quantisation(dtype, _common_block(scheme.blocks), scheme.needs_zero_points)
        return everywhere._only(config, lambda parameter: scheme.quantises(modules_of(parameter)[0]))

    @staticmethod
    def stored(weights: StoredWeights) -> "Quantisation | None":
        """Returns the quantisation that keeps a checkpoint's values exactly. Its unquantised layers stay so."""
        projections = {
            parameter: stored for parameter, stored in weights.stored.items() if is_quantised(parameter.path)
        }
        compressed = {parameter: stored for parameter, stored in projections.items() if stored.verbatim}
        if not compressed:
            fp8 = {parameter: stored.block[0] for parameter, stored in projections.items() if stored.scales is not None}
            return Quantisation(jnp.float8_e4m3fn, max(fp8.values(), default=None))._only(
                weights.config, fp8.__contains__
            )
        sizes = [(stored.block[input_axis(x.axes)], x.shape[input_axis(x.axes)]) for x, stored in compressed.items()]
        everywhere = Quantisation(
            jnp.int4 if next(iter(compressed.values())).values.dtype == jnp.int8 else jnp.float8_e4m3fn,
            _common_block([block if block < inputs else None for block, inputs in sizes]),
            any(stored.zero_points is not None for stored in compressed.values()),
        )
        head = next(
            stored for parameter, stored in weights.stored.items() if is_head(parameter.path, weights.config.text)
        )
        if everywhere.name == "int4" and (head.factors or head.values.dtype != jnp.bfloat16):
            everywhere = replace(everywhere, has_bfloat16_head=False)
        return everywhere._only(weights.config, compressed.__contains__)

    def _only(self, config: Config, is_stored_quantised: Callable[[Parameter], bool]) -> "Quantisation | None":
        projections = [parameter for parameter in parameters(config) if is_quantised(parameter.path)]
        unquantised = {parameter.path for parameter in projections if not is_stored_quantised(parameter)}
        for path in list(unquantised):
            unquantised |= {
                (*path[:-2], part, "weight") for parts in FUSIONS.values() if path[-2] in parts for part in parts
            }
        return replace(self, unquantised=frozenset(unquantised)) if len(unquantised) < len(projections) else None

    @property
    def name(self) -> str:
        return "fp8" if self.dtype == jnp.float8_e4m3fn else jnp.dtype(self.dtype).name

    def covers(self, path: ParamPath) -> bool:
        return is_quantised(path) and path not in self.unquantised

    def blocks(self, mesh: Mesh, axes: Axes, shape: tuple[int, ...]) -> int:
        """Counts the blocks along a parameter's inputs. Where a shard would split a block, smaller blocks are used."""
        axis = input_axis(axes)
        if self.block is None and self.name != "int4":
            return 1
        return shape[axis] // math.gcd(self.block or 0, shape[axis] // _shards(mesh, axes[axis], shape[axis]))

    def apply(self, mesh: Mesh, axes: Axes, weight: jax.Array | tuple, dtype: DTypeLike) -> Quantised | Int4:
        """Builds a quantised weight from floats or (values, scales, zero points), in the parameter's axis order."""
        shape = jax.tree.leaves(weight)[0].shape
        if "experts" not in axes:
            weight = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]).T, weight)
        blocks = self.blocks(mesh, axes, shape)
        made: Quantised | Int4
        if self.name == "int4":
            made = self._int4(mesh, axes, weight, blocks, dtype)
        elif isinstance(weight, tuple):
            made = Quantised(in_blocks(weight[0], blocks), in_blocks(weight[1], blocks)).in_order(weight_order(mesh))
        else:
            made = Quantised.of(weight, self.dtype, blocks).in_order(weight_order(mesh))
        return made if "experts" in axes or len(shape) == 2 else replace(made, groups=shape[0])

    def _int4(self, mesh: Mesh, axes: Axes, weight: jax.Array | tuple, blocks: int, dtype: DTypeLike) -> Int4:
        # Only the benchmark's random weights arrive unquantised.
        values, scales, zero_points = weight if isinstance(weight, tuple) else Int4.quantise_to_nearest(weight, blocks)
        if self.has_zero_points and not isinstance(weight, tuple):
            zero_points = jnp.zeros_like(scales)
        made = Int4.of(values, scales, zero_points, dtype, weight_order(mesh))
        if "experts" in axes:
            return made
        inputs, outputs = made.shape
        if axes[-1] != "embed":
            return replace(made, split="inputs") if _shards(mesh, axes[-1], inputs) > 1 else made
        return replace(made, split="outputs") if _shards(mesh, axes[0], outputs) > 1 else made


def _common_block(blocks: Sequence[int | None]) -> int | None:
    """Returns a block size that divides all of these. Larger blocks then repeat their scales."""
    return math.gcd(*(block or 0 for block in blocks)) or None


def _shards(mesh: Mesh, axis: str | None, size: int) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes(mesh.shape, axis, size))


def input_axis(axes: Axes) -> int:
    return -2 if "experts" in axes else -1


def factor_axes(axes: Axes) -> tuple[Axes, Axes]:
    """Returns the logical axes of a weight's LoRA factors, `a` and `b`."""
    return (*(axes[:1] if "experts" in axes else ()), None, axes[-1]), (*axes[:-1], None)


def placed(mesh: Mesh, axes: Axes, weight: Any, layers: int | None) -> Any:
    """Returns the shapes and shardings of a weight with these logical axes, stacked if `layers` is given."""

    def place(x: Any, axes: Axes) -> jax.ShapeDtypeStruct:
        return on_mesh(mesh, (None, *axes) if layers else axes, (layers, *x.shape) if layers else x.shape, x.dtype)

    if isinstance(weight, LowRank):
        factors: Any = map(place, weight[1:], factor_axes(axes))
        return LowRank(placed(mesh, axes, weight.weight, layers), *factors)
    if isinstance(weight, Int4):
        stack = ("experts",) if "experts" in axes else ()
        split = axes[-1 if weight.split == "inputs" else 0]
        return weight.map_with_axes(
            lambda x, names: place(x, (*stack, *(split if a == weight.split else None for a in names)))
        )
    if isinstance(weight, Quantised):
        *experts, inputs, outputs = axes if "experts" in axes else (axes[-1], axes[0])
        axes = (*experts, *((None, inputs) if weight.scales.shape[-3] == 1 else (inputs, None)), outputs)
        if weight.by_row:
            values = place(weight.values, (*experts, outputs, inputs))
            return replace(weight, values=values, scales=place(weight.scales, axes))  # type: ignore[arg-type]
    return jax.tree.map(lambda x: place(x, axes), weight)
