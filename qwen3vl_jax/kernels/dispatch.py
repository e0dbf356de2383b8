"""The chosen kernels, and how they are called across a mesh. The modules are handed these methods."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Float

from qwen3vl_jax.kernels import numerics
from qwen3vl_jax.kernels.backends.cpu.matmul import row_quantised_matmul
from qwen3vl_jax.kernels.experts import Routing, Stack, apply_experts, count_experts
from qwen3vl_jax.kernels.low_rank import LowRank
from qwen3vl_jax.kernels.norm_rotary import rms_norm
from qwen3vl_jax.kernels.operation import Kernel, Operation
from qwen3vl_jax.kernels.ops.add_norm import ADD_NORM, Residual
from qwen3vl_jax.kernels.ops.few_token_matmul import FEW_TOKEN_MATMUL, FEW_TOKENS, Epilogue, apply_epilogue
from qwen3vl_jax.kernels.ops.fp8_matmul import FP8_MATMUL
from qwen3vl_jax.kernels.ops.grouped_matmul import GROUPED_MATMUL
from qwen3vl_jax.kernels.ops.int4_matmul import INT4_MATMUL
from qwen3vl_jax.kernels.ops.paged_attention import PAGED_ATTENTION
from qwen3vl_jax.kernels.ops.plain_matmul import PLAIN_MATMUL
from qwen3vl_jax.kernels.ops.quantised_matmul import QUANTISED_MATMUL
from qwen3vl_jax.kernels.ops.range_attention import RANGE_ATTENTION
from qwen3vl_jax.kernels.ops.single_row_norm import SINGLE_ROW_NORM
from qwen3vl_jax.kernels.ragged import KeyRanges
from qwen3vl_jax.kernels.weight_types import Fused, Padded
from qwen3vl_jax.quantisation.eight_bit import Quantised, RowQuantised
from qwen3vl_jax.quantisation.int4 import Int4
from qwen3vl_jax.sharding import RULES, mesh_axes, per_device

SEQUENCES = RULES["sequences"]

# Outside any `jit`, a kernel's loops would be compiled anew at each call. Inside one, this changes nothing.
_compiled_once = partial(jax.jit, inline=True, static_argnums=0)


@dataclass(frozen=True)
class Kernels:
    """Runs the model's operations with the chosen kernels. The default is XLA on one device.

    On a mesh, the tokens and their metadata are the shards' own arrays, concatenated.
    """

    chosen: tuple[Kernel, ...] = ()
    """At most one kernel for each operation. The other operations run their references."""
    mesh: Mesh | None = None
    patches_per_chunk: int | None = None
    """How many of a shard's patches the vision tower takes at a time, outside attention. None is all of them."""
    mark_costly: Callable[[Array], Array] = numerics.mark_costly
    """Names a result that a training step keeps, if it has room."""
    needs_tuning: bool = False
    """Whether these are an accelerator's defaults, because it has no tuning results."""

    def declared(self, operation: Operation) -> Kernel:
        """Returns an operation's kernel as its back end lists it, with no function if the reference runs."""
        return next((kernel for kernel in self.chosen if kernel.operation == operation), Kernel("xla", operation))

    def __contains__(self, operation: Operation) -> bool:
        return self.declared(operation).function is not None

    def __getitem__(self, operation: Operation) -> Kernel:
        """Returns what computes an operation on one device."""
        kernel = self.declared(operation)
        reference = partial(operation.reference, self) if operation.is_composite else operation.reference
        return kernel if kernel.function else replace(kernel, function=reference)

    def using(self, *kernels: Kernel) -> "Kernels":
        """Returns a copy in which these kernels run their operations."""
        return replace(self, chosen=tuple({kernel.operation: kernel for kernel in (*self.chosen, *kernels)}.values()))

    @property
    def name(self) -> str:
        """What reports say ran the decoder's attention: "gpu" or "tpu" for the Pallas kernels, and otherwise "xla"."""
        backend = self.declared(PAGED_ATTENTION).backend
        return backend if backend in ("gpu", "tpu") else "xla"

    @property
    def page_multiple(self) -> int:
        return math.lcm(*(kernel.page_multiple for kernel in self.chosen))

    @property
    def ignores_unwritten_cache(self) -> bool:
        """Whether the cache may start uninitialised. Only kernels that read pages constrain their size."""
        return self.declared(PAGED_ATTENTION).ignores_unwritten_cache and self.page_multiple == 1

    @property
    def shards(self) -> int:
        """The number of shards among which the tokens are divided."""
        return math.prod(self.mesh.shape[axis] for axis in SEQUENCES) if self.mesh else 1

    @partial(_compiled_once, static_argnums=(0, 3), static_argnames=("dtype", "epilogue"))
    def matmul(
        self,
        x: Float[Array, "tokens inputs"],
        weight: Any,
        dtype: DTypeLike | None = None,
        *,
        epilogue: Epilogue | None = None,
    ) -> Float[Array, "tokens *outputs"]:
        """Multiplies by a weight of any type. Every dense matmul of the model comes through here.

        Args:
            x: The activations.
            weight: An array of shape `[*outputs, inputs]`, or one of the weight types that stands for one.
            dtype: The result's dtype. By default it is that of `x`.
            epilogue: Marks one of a decoder layer's projections, and names the step after it, which a kernel may fuse.
        """
        if epilogue:
            return self._project(x, weight, epilogue)
        dtype = dtype or x.dtype
        if isinstance(weight, LowRank):
            out = self.matmul(x, weight.weight, dtype) + self.matmul(self.matmul(x, weight.a), weight.b, dtype)
            # A training step then keeps this sum, in place of both its terms.
            return self.mark_costly(out)
        if isinstance(weight, Fused):
            return self.matmul(x, lax.collapse(weight.weight, 0, 2), dtype).reshape(len(x), len(weight.weight), -1)
        if isinstance(weight, Quantised):
            return self[QUANTISED_MATMUL](x, weight, dtype).reshape(len(x), *weight.output_shape)
        if isinstance(weight, Int4 | Stack):
            return self._sharded_int4_matmul(x, weight, dtype)
        if isinstance(weight, RowQuantised):
            return row_quantised_matmul(x, weight, dtype)
        return self[PLAIN_MATMUL](x, weight.weight if isinstance(weight, Padded) else weight, dtype)

    def _project(self, x: Array, weight: Any, epilogue: Epilogue) -> Array:
        is_few = len(x) <= FEW_TOKENS * self.shards
        operation = FEW_TOKEN_MATMUL if is_few else FP8_MATMUL
        is_plain = isinstance(weight, jax.Array | Fused)
        # A checkpoint may leave some layers unquantised.
        if operation not in self or not (isinstance(weight, Quantised | Int4) or (is_few and is_plain)):
            return apply_epilogue(self.matmul(x, weight), epilogue)
        groups = None
        if isinstance(weight, Fused):
            groups, weight = len(weight.weight), lax.collapse(weight.weight, 0, 2)
        elif not is_plain:
            groups, weight = weight.groups, replace(weight, groups=None)
        project: Callable[..., Array] = partial(self[operation], epilogue=epilogue)
        if self.mesh is not None and self.mesh.size > 1:
            project = self._on_shards(project, "inputs" if epilogue == "partial" else "outputs")
        out = project(x, weight)
        return out.reshape(len(x), groups, -1) if groups and epilogue == "store" else out

    def _sharded_int4_matmul(self, x: Array, weight: Int4 | Stack, dtype: DTypeLike) -> Array:
        matrix: Int4 = weight.values if isinstance(weight, Stack) else weight
        out = self._on_shards(partial(self[INT4_MATMUL], dtype=dtype), matrix.split, dtype)(x, weight)
        return out.reshape(len(x), matrix.groups, -1) if matrix.groups else out

    def _on_shards(self, matmul: Callable, split: str | None, dtype: DTypeLike | None = None) -> Callable:
        """Hands each device its part of a weight whose "inputs" or "outputs" are split. XLA cannot divide a kernel."""
        inputs, outputs = ("tensor" if split == axis else None for axis in ("inputs", "outputs"))

        def spec(leaf: Array, axes: tuple[str, str]) -> P:
            return P(*[None] * (leaf.ndim - 2), *("tensor" if axis == split else None for axis in axes))

        def specs(weight: Any) -> Any:
            if isinstance(weight, Quantised):
                scales = P(inputs if len(weight.scales) > 1 else None, None, outputs)
                return replace(weight, values=P(outputs, inputs), scales=scales)  # type: ignore[arg-type]
            if isinstance(weight, Stack):
                return Stack(specs(weight.values), P())
            return weight.map_with_axes(spec) if isinstance(weight, Int4) else P(outputs, inputs)

        def local(x: Array, weight: Any) -> Array:
            out = matmul(x, weight)
            out = (out.sum(0) if out.ndim == 3 else out).astype(dtype or x.dtype)
            return lax.psum(out, inputs) if inputs and self.mesh and self.mesh.size > 1 else out

        def sharded(x: Array, weight: Any) -> Array:
            weight = weight.in_order("rows") if isinstance(weight, Quantised) else weight
            return self.per_device(local, (P(SEQUENCES, inputs), specs(weight)), P(SEQUENCES, outputs))(x, weight)

        return sharded

    def add_norm(self, x: Array | Residual, weight: Array, eps: float) -> tuple[Array, Array]:
        """Returns the hidden states after an RMSNorm, and before it."""
        tokens = len(x.stream if isinstance(x, Residual) else x)
        if ADD_NORM not in self or tokens > FEW_TOKENS * self.shards:
            return ADD_NORM.reference(self, x, weight, eps)
        rows = P(SEQUENCES)
        specs = Residual(rows, P(None, SEQUENCES)) if isinstance(x, Residual) else rows  # type: ignore[arg-type]
        return self.per_device(partial(self[ADD_NORM], eps=eps), (specs, P()), rows)(x, weight)

    def rms_norm(self, x: Float[Array, "tokens width"], weight: Array, eps: float) -> Float[Array, "tokens width"]:
        if SINGLE_ROW_NORM not in self or len(x) != self.shards:
            return rms_norm(x, weight, eps)
        return self.per_device(partial(self[SINGLE_ROW_NORM], eps=eps), (P(SEQUENCES), P()), P(SEQUENCES))(x, weight)

    def embed(self, table: Any, ids: Array) -> Float[Array, "tokens hidden"]:
        """Looks tokens up in an embedding table, which is quantised if it is also a quantised head."""
        if len(ids) == 1 and self.mesh is not None and self.mesh.size > 1:
            # The compiler turns a lookup of one token into a slice, for which it gathers a sharded table whole.
            return self.embed(table, jnp.tile(ids, 2))[:1]
        return table.rows(ids) if isinstance(table, RowQuantised) else jnp.take(table, ids, axis=0, mode="clip")

    def state_dtype(self, dtype: DTypeLike) -> Any:
        """Returns the dtype of what is updated in place: the KV cache and the vision features."""
        return jnp.dtype(jnp.float32 if self.declared(PAGED_ATTENTION).float32_state else dtype)

    @_compiled_once
    def attend(self, q: Array, k: Array, v: Array, ranges: KeyRanges) -> Float[Array, "tokens heads head_dim"]:
        heads = P(SEQUENCES, self.axes_of("heads", k.shape[1]) or None)
        return self.per_device(self[RANGE_ATTENTION], (heads, heads, heads, P(SEQUENCES)), heads)(q, k, v, ranges)

    @partial(_compiled_once, static_argnums=(0, 5), static_argnames="differentiable")
    def moe(self, x: Array, routing: Routing, gate_up: Any, down: Any, differentiable: bool = False) -> Array:
        """Applies the experts. Each device runs its own on all of the replica's tokens, and the results are summed."""
        count = count_experts(gate_up)
        sizes = {axis: self.mesh.shape[axis] for axis in self.axes_of("experts", count)} if self.mesh else {}
        axes, parts = tuple(axis for axis, size in sizes.items() if size > 1), math.prod(sizes.values())
        # Gradients cannot pass through a dynamic loop, so training makes room for every token choosing a local expert.
        spread = 1 if differentiable else parts

        def local(x: Array, routing: Routing, gate_up: Any, down: Any) -> Array:
            if "expert" in axes:
                x, routing = lax.all_gather((x, routing), "expert", tiled=True)
            first = lax.axis_index(axes) * (count // parts) if axes else 0
            matmul = self[GROUPED_MATMUL]
            out = apply_experts(x, routing, gate_up, down, matmul, matmul.tile_heights, first, spread)
            if "expert" in axes:
                out = lax.psum_scatter(out, "expert", tiled=True)
            return lax.psum(out, "tensor") if "tensor" in axes else out

        def spec(weights: Any) -> Any:
            if isinstance(weights, LowRank):
                return LowRank(*map(spec, weights))
            return Stack(P(None, axes or None), P()) if isinstance(weights, Stack) else P(axes or None)

        specs = (P(SEQUENCES), P(SEQUENCES), spec(gate_up), spec(down))
        return self.per_device(local, specs, P(SEQUENCES))(x, routing, gate_up, down)

    def by_shard(self, function: Callable) -> Callable:
        """Runs `function` on each shard of the sequences, so that its row and slot numbers are local."""
        return self.per_device(function, P(SEQUENCES), P(SEQUENCES))

    def axes_of(self, logical: str, size: int) -> tuple[str, ...]:
        return mesh_axes(self.mesh.shape, logical, size) if self.mesh else ()

    def per_device(self, function: Callable, in_specs: Any, out_specs: Any) -> Callable:
        """Runs `function` on each device's own piece of its arguments."""
        return per_device(function, self.mesh, in_specs, out_specs) if self.mesh else function
