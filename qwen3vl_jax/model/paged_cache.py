"""The engine's KV cache: its layout, its sharding and its writes."""

from functools import partial
from typing import Any, ClassVar, Self, cast

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Int32

from qwen3vl_jax.config import FULL_ATTENTION, TextConfig
from qwen3vl_jax.kernels.dispatch import SEQUENCES, Kernels
from qwen3vl_jax.kernels.gated_delta import DeltaInputs, DeltaWeights
from qwen3vl_jax.kernels.norm_rotary import NormRotary
from qwen3vl_jax.kernels.ops.fused_decode import FUSED_DECODE, write_keys
from qwen3vl_jax.kernels.ops.fused_prefill import FUSED_PREFILL
from qwen3vl_jax.kernels.ragged import PagedBatch, StateBatch
from qwen3vl_jax.model.cache import Heads
from qwen3vl_jax.model.hidden_window import HiddenWindow
from qwen3vl_jax.model.state_pool import StatePool
from qwen3vl_jax.quantisation.kv_cache import Pages, QuantisedPages
from qwen3vl_jax.sharding import on_mesh


class PagedCache(struct.PyTreeNode):
    """One pool of pages, in which each attention layer owns an equal, contiguous range.

    A scan over the layers can update one pool in place, but would copy a layer's own array out of a stack.
    """

    pool: Pages
    """The pages of all shards, concatenated."""
    num_layers: int = struct.field(pytree_node=False)
    batch: PagedBatch | None = None
    """The sequences of the current step. None between steps."""
    layer: Int32[Array, ""] | None = None
    """The layer's index among those of its type. It is set only in what `layer_part` returns."""
    states: StatePool | None = None
    """The states of the recurrent layers, if there are any."""
    layer_types: tuple[str, ...] = struct.field(pytree_node=False, default=())
    window: HiddenWindow | None = None
    """Set if there is an MTP head, whose keys and values are then one more layer after the decoder's."""
    attends: bool = struct.field(pytree_node=False, default=True)
    """If false, `attend` only stores keys and values, and its result must not be used."""
    is_differentiable: ClassVar[bool] = False

    @staticmethod
    def shapes(
        config: TextConfig,
        mesh: Mesh,
        pages: int,
        page_size: int,
        dtype: DTypeLike,
        states: StatePool | None = None,
        window: HiddenWindow | None = None,
    ) -> "PagedCache":
        """Describes a cache of `pages` pages a layer, over all shards, with shapes and shardings in place of arrays."""
        heads = 2 * max(config.num_kv_heads, mesh.shape["tensor"])
        layer_types = (*config.layer_types, FULL_ATTENTION) if window else config.layer_types
        layers = layer_types.count(FULL_ATTENTION)
        shape = (layers * pages, page_size, heads, config.head_dim)
        with_pool = partial(PagedCache, num_layers=layers, states=states, layer_types=layer_types, window=window)
        if jnp.dtype(dtype).itemsize > 1:
            return with_pool(cast(Array, on_mesh(mesh, ("sequences", None, "heads", None), shape, dtype)))
        bits = on_mesh(mesh, ("sequences", None, "heads"), (*shape[:2], heads * config.head_dim), jnp.int8)
        scales = on_mesh(mesh, ("sequences", "heads", None), (shape[0], heads, page_size), jnp.float32)
        return with_pool(QuantisedPages(cast(Array, bits), cast(Array, scales), dtype))

    def for_step(self, batch: PagedBatch | None, state_batch: StateBatch | None, records: bool = False) -> "PagedCache":
        return self.replace(batch=batch, states=self.states and self.states.replace(batch=state_batch, records=records))

    def layer_part(self, index: int | Array) -> "PagedCache":
        if len(set(types := self.layer_types)) > 1:
            ranks = [types[:layer].count(layer_type) for layer, layer_type in enumerate(types)]
            index = ranks[index] if isinstance(index, int) else jnp.asarray(ranks)[index]
        return self.replace(layer=jnp.int32(index))

    def with_layer_part(self, index: int | Array, part: "PagedCache") -> "PagedCache":
        return self.replace(pool=part.pool, states=part.states)

    def recur(self, kernels: Kernels, inputs: DeltaInputs, weights: DeltaWeights) -> tuple[Heads, Self]:
        assert self.states is not None and self.layer is not None
        out, states = self.states.recur(kernels, inputs, weights, self.layer)
        return out, self.replace(states=states)

    def attend(self, kernels: Kernels, q: Heads, k: Heads, v: Heads, norm_rotary: NormRotary) -> tuple[Heads, Self]:
        assert self.batch is not None
        attend = kernels[FUSED_DECODE if self.batch.chunks is None else FUSED_PREFILL]
        pages: P | QuantisedPages = P(SEQUENCES, None, "tensor")
        if isinstance(self.pool, QuantisedPages):
            pages = QuantisedPages(pages, P(SEQUENCES, "tensor"), self.pool.dtype)  # type: ignore[arg-type]

        def on_one_device(
            q: Array, k: Array, v: Array, norm_rotary: NormRotary, pool: Any, layer: Array, batch: PagedBatch
        ) -> tuple[Array, Pages]:
            first_page = layer * (pool.shape[0] // self.num_layers)
            return (attend if self.attends else write_keys)(q, k, v, norm_rotary, pool, batch, first_page)

        heads = P(SEQUENCES, "tensor")
        by_token = NormRotary(P(), P(), P(SEQUENCES), P(SEQUENCES), norm_rotary.eps)  # type: ignore[arg-type]
        sharded = kernels.per_device(
            on_one_device, (heads, heads, heads, by_token, pages, P(), P(SEQUENCES)), (heads, pages)
        )
        out, pool = sharded(q, k, v, norm_rotary, self.pool, self.layer, self.batch)
        return out, self.replace(pool=pool)
