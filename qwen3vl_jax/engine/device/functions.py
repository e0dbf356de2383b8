"""The step functions. Each takes the parameters, the state and a batch, and returns the new state and a result."""

from dataclasses import replace
from functools import cached_property
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct, traverse_util
from jax import Array, lax
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Float, Int32

from qwen3vl_jax.engine.device.drafts import DraftRows
from qwen3vl_jax.engine.device.inputs import (
    FROM_MTP,
    CopyBatch,
    DecodeBatch,
    DraftBatch,
    EncodeBatch,
    FullSampleBatch,
    MtpBatch,
    PageBatch,
    PoolBatch,
    PrefillBatch,
    SampleBatch,
    SlotBatch,
    TokenCountBatch,
)
from qwen3vl_jax.engine.device.mtp_functions import MtpFunctions, for_drafting, without_stop_tokens
from qwen3vl_jax.engine.device.paging import paged_batch, state_batch
from qwen3vl_jax.engine.device.sampler import Sampled, sample, sample_full
from qwen3vl_jax.engine.device.state import SamplerState, Slots, State
from qwen3vl_jax.engine.sizes import MAX_DECODE_STEPS, Sizes, engine_cache_spec
from qwen3vl_jax.kernels.dispatch import SEQUENCES
from qwen3vl_jax.kernels.ragged import PagedBatch, StateBatch, put_rows, take_rows
from qwen3vl_jax.model import Qwen3VL
from qwen3vl_jax.model.cache_spec import CacheSpec
from qwen3vl_jax.model.decoder import Tokens
from qwen3vl_jax.model.hidden_window import HiddenWindow
from qwen3vl_jax.model.layers import Params, head_of
from qwen3vl_jax.model.paged_cache import PagedCache
from qwen3vl_jax.model.state_pool import StatePool
from qwen3vl_jax.runtime.platform import Platform
from qwen3vl_jax.sharding import constrain, on_mesh, uninitialised, zeros
from qwen3vl_jax.weights.layout import WeightLayout


@struct.dataclass
class Decoded:
    """The tokens that one dispatch added to each slot."""

    counts: Int32[Array, " slots"]
    tokens: Int32[Array, "slots steps"]
    logprobs: Float[Array, "slots steps"]

    def append(self, slots: Int32[Array, " rows"], sampled: Sampled) -> "Decoded":
        """Adds a token to each of one shard's slots but -1."""
        counts = take_rows(self.counts, slots)
        tokens, logprobs = (
            old.at[slots, counts].set(new, mode="drop", wrap_negative_indices=False)
            for old, new in ((self.tokens, sampled.tokens), (self.logprobs, sampled.logprobs))
        )
        return Decoded(put_rows(self.counts, slots, counts + 1), tokens, logprobs)


_DecodeCarry = tuple[PagedCache, SamplerState, Decoded]
_Pool = TypeVar("_Pool")


class StepFunctions:
    """The functions that `Steps` compiles, for one model, weight layout and set of sizes."""

    def __init__(self, model: Qwen3VL, layout: WeightLayout, sizes: Sizes) -> None:
        self.model, self.layout, self.sizes = layout.adapt(model), layout, sizes
        self.config, self.mesh = model.config, layout.mesh
        self._by_shard = model.kernels.by_shard
        self._mtp = MtpFunctions(self.model, sizes)

    @cached_property
    def steps_per_dispatch(self) -> int:
        """The most steps that one call of `decode` runs."""
        return MAX_DECODE_STEPS if Platform.of(self.mesh).loop_decode_steps else 1

    @cached_property
    def cache_spec(self) -> CacheSpec:
        """The cache that the model's layers need on one device."""
        itemsize = self.model.kernels.state_dtype(self.model.dtype).itemsize
        return engine_cache_spec(self.config.text, self.sizes, self.mesh.shape["tensor"], itemsize)

    @cached_property
    def state_shapes(self) -> State:
        text, sizes, dtype = self.config.text, self.sizes, self.model.kernels.state_dtype(self.model.dtype)

        def shape(dtype: DTypeLike, rows: int, *rest: int) -> Array:
            axes = ("sequences", *[None] * len(rest))
            return cast(Array, on_mesh(self.mesh, axes, (sizes.shards * rows, *rest), dtype))

        state_rows, draft_rows = sizes.seqs + sizes.snapshots, sizes.draft_rows if sizes.draft_tokens else 0
        states = StatePool.shapes(text, self.mesh, sizes.shards * state_rows, dtype, sizes.shards * draft_rows)
        window = HiddenWindow.shapes(self.mesh, sizes.shards * state_rows, sizes.mtp_window, text.hidden_size, dtype)
        return State(
            cache=PagedCache.shapes(
                text,
                self.mesh,
                sizes.shards * sizes.pages,
                sizes.page_size,
                sizes.cache_dtype or dtype,
                states,
                window if sizes.uses_mtp else None,
            ),
            features=shape(dtype, sizes.feature_rows, self.config.vision.levels * text.hidden_size),
            hidden=shape(dtype, sizes.chunk, text.hidden_size),
            page_table=shape(jnp.int32, sizes.seqs * sizes.pages_per_seq),
            sampler=SamplerState(
                slots=jax.tree.map(lambda x: shape(x.dtype, *x.shape), Slots.vacant(sizes.seqs)),
                token_counts=shape(jnp.int32, sizes.seqs, text.vocab_size),
                saved_logits=shape(jnp.float32, sizes.sample_rows, text.vocab_size),
            ),
            mtp_drafts=shape(jnp.int32, sizes.seqs, sizes.draft_tokens) if sizes.uses_mtp else None,
        )

    def empty_state(self) -> State:
        """Makes the state of an idle engine. Clearing a CPU's cache would take longer than loading the weights."""
        shapes = self.state_shapes
        if not (self.model.kernels.ignores_unwritten_cache and self.mesh.size == 1):
            return zeros(shapes)
        # The other large arrays are also written before they are read.
        slots, page_table = zeros((shapes.sampler.slots, shapes.page_table))
        large = uninitialised(shapes.replace(page_table=None, sampler=shapes.sampler.replace(slots=None)))
        return large.replace(page_table=page_table, sampler=large.sampler.replace(slots=slots))

    def set_slots(self, params: Params, state: State, batch: SlotBatch) -> tuple[State, None]:
        """Gives slots to new sequences, or vacates them."""
        slots = jax.tree.map(
            lambda new, old: jnp.where(batch.changed, new.T, old.T).T, batch.slots, state.sampler.slots
        )
        return state.replace(sampler=state.sampler.replace(slots=slots)), None

    def set_pages(self, params: Params, state: State, batch: PageBatch) -> tuple[State, None]:
        """Writes newly allocated pages into the page table."""
        return state.replace(page_table=self._by_shard(put_rows)(state.page_table, batch.entries, batch.pages)), None

    def init_token_counts(self, params: Params, state: State, batch: TokenCountBatch) -> tuple[State, None]:
        """Sets the counts of a newly admitted sequence that has penalties."""

        def write(counts: Array, batch: TokenCountBatch) -> Array:
            # An idle shard writes row 0 back. A scatter of one row would be a pass over all the counts on a CPU.
            slot = jnp.maximum(batch.slot[0], 0)
            row = jnp.where(batch.slot[0] < 0, lax.dynamic_slice_in_dim(counts, slot, 1), batch.token_counts)
            return lax.dynamic_update_slice_in_dim(counts, lax.optimization_barrier(row), slot, 0)

        counts = self._by_shard(write)(state.sampler.token_counts, batch)
        return state.replace(sampler=state.sampler.replace(token_counts=counts)), None

    def copy_cache(self, params: Params, state: State, batch: CopyBatch) -> tuple[State, None]:
        """Takes or restores a snapshot: it copies one row of the recurrent states and one page, in every layer."""

        def copy(cache: PagedCache, batch: CopyBatch) -> PagedCache:
            assert cache.states is not None
            states = cache.states.replace(pool=_copy_row(cache.states.pool, cache.states.num_layers, batch.rows))
            window = cache.window and _copy_row(cache.window, cache.window.length, batch.rows)
            return cache.replace(
                pool=_copy_row(cache.pool, cache.num_layers, batch.pages), states=states, window=window
            )

        specs = jax.tree.map(lambda shape: shape.sharding.spec, self.state_shapes.cache)
        cache = self.model.kernels.per_device(copy, (specs, P(SEQUENCES)), specs)(state.cache, batch)
        return state.replace(cache=cache), None

    def encode(self, params: Params, state: State, batch: EncodeBatch) -> tuple[State, None]:
        """Runs the vision tower, and stores its features."""
        features = cast(Array, self.model.apply({"params": params}, batch.patches, method="encode"))
        store = self._by_shard(put_rows)(state.features, batch.rows, lax.collapse(features, 1))
        return state.replace(features=store), None

    def prefill(self, params: Params, state: State, batch: PrefillBatch) -> tuple[State, None]:
        """Runs the decoder over chunks of prompts and any decodes in the same batch, and stores the hidden states."""

        def prepare(
            batch: PrefillBatch, last_tokens: Array, page_table: Array, store: Array
        ) -> tuple[Tokens, PagedBatch]:
            ids, positions, rows = map(jnp.asarray, (batch.token_ids, batch.positions, batch.feature_rows))
            slots, cached, new = map(jnp.asarray, (batch.slots, batch.cached, batch.new))
            paged = paged_batch(self.sizes, page_table, slots, cached, new, tokens=len(ids))
            features = take_rows(store, rows).astype(self.model.dtype)
            features = features.reshape(len(ids), -1, self.config.text.hidden_size)
            ids = jnp.where(ids < 0, last_tokens[-1 - ids], ids)
            return Tokens(ids, positions, jnp.asarray(paged.slot_mapping) >= 0, rows >= 0, features), paged

        def has_stopped(batch: PrefillBatch, paged: PagedBatch, lengths: Array) -> Array:
            # The host plans a decode before it has seen the token at which the slot stopped.
            return (take_rows(batch.token_ids, paged.query_starts[:-1]) < 0) & (take_rows(lengths, batch.slots) == 0)

        last_tokens = state.sampler.slots.last_tokens
        tokens, paged = self._by_shard(prepare)(batch, last_tokens, state.page_table, state.features)
        stopped = self._by_shard(has_stopped)(batch, paged, state.sampler.slots.lengths) if state.cache.states else None
        hidden, cache = self._run_decoder(params, tokens, paged, batch.slots, state.cache, discards=stopped)
        hidden = self._by_shard(lambda old, new: lax.dynamic_update_slice(old, new.astype(old.dtype), (0, 0)))(
            state.hidden, hidden
        )
        return state.replace(cache=cache, hidden=hidden), None

    def decode(self, params: Params, state: State, batch: DecodeBatch, rows: int) -> tuple[State, Decoded]:
        """Runs the decoder, the head and the sampler for every slot that is decoding, `batch.steps` times.

        A shard has at most `rows` such slots. One that needs the full sampler gets no token: its logits are saved, and
        `sample_full` must run before the next step.
        """

        def prepare(table: Slots, page_table: Array) -> tuple[Array, Tokens, PagedBatch]:
            slots = _first_true(jnp.asarray(table.lengths) > 0, rows)
            is_real, cached = slots >= 0, jnp.maximum(take_rows(table.lengths, slots) - 1, 0)
            positions = jnp.tile((cached + take_rows(table.position_offsets, slots))[:, None], 3)
            paged = paged_batch(self.sizes, page_table, slots, cached, is_real.astype(jnp.int32))
            return slots, Tokens(take_rows(table.last_tokens, slots), positions, is_real), paged

        def sample_shard(
            sampler: SamplerState, decoded: Decoded, slots: Array, logits: Array
        ) -> tuple[SamplerState, Decoded]:
            saved_rows = jnp.where(take_rows(sampler.slots.needs_full_sampler, slots), slots, -1)
            sampler, sampled = _sample_or_save(sampler, slots, saved_rows, logits)
            return sampler, decoded.append(jnp.where(saved_rows < 0, slots, -1), sampled)

        def step(params: Params, cache: PagedCache, sampler: SamplerState, decoded: Decoded) -> _DecodeCarry:
            slots, tokens, paged = self._by_shard(prepare)(sampler.slots, state.page_table)
            hidden, cache = self._run_decoder(params, tokens, paged, slots, cache)
            sampler, decoded = self._by_shard(sample_shard)(sampler, decoded, slots, self._logits(params, hidden))
            return cache, sampler, decoded

        def loop_body(_: Array, carry: _DecodeCarry) -> _DecodeCarry:
            # The barrier ties the weights to a value that changes in each iteration. Without it, the compiler would
            # hoist their conversions out of the loop, and so keep a second copy of every weight.
            cache, sampler, decoded = carry
            weights, decoded = lax.optimization_barrier((params, decoded))
            return step(weights, cache, sampler, decoded)

        shape = (self.sizes.shards * self.sizes.seqs, self.steps_per_dispatch)
        no_tokens = Decoded(jnp.zeros(shape[0], jnp.int32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))
        start = state.cache, state.sampler, no_tokens
        loops = self.steps_per_dispatch > 1
        cache, sampler, decoded = lax.fori_loop(0, batch.steps, loop_body, start) if loops else step(params, *start)
        return state.replace(cache=cache, sampler=sampler), decoded

    def draft_mtp(self, params: Params, state: State, batch: MtpBatch) -> tuple[State, Int32[Array, " seqs"]]:
        """Adds one token from the MTP head to each slot's draft, and returns those tokens."""

        def sample_shard(sampler: SamplerState, drafts: Array, batch: MtpBatch, logits: Array) -> tuple[Array, Array]:
            slots, depths = jnp.asarray(batch.slots), jnp.asarray(batch.depths)
            earlier = jnp.where(jnp.arange(drafts.shape[1]) < depths[:, None], take_rows(drafts, slots), -1)
            tokens = _sample_rows(for_drafting(sampler), slots, logits, earlier).tokens
            tokens = without_stop_tokens(tokens, take_rows(sampler.slots.stop_tokens, slots))
            return drafts.at[slots, depths].set(tokens, mode="drop", wrap_negative_indices=False), tokens

        hidden, cache = self._mtp.advance(params, state, batch)
        logits = self._logits(params, hidden)
        drafts, tokens = self._by_shard(sample_shard)(state.sampler, state.mtp_drafts, batch, logits)
        return state.replace(cache=cache, mtp_drafts=drafts), tokens

    def check_drafts(self, params: Params, state: State, batch: DraftBatch, rows: int) -> tuple[State, Decoded]:
        """Runs the decoder, the head and the sampler on each decoding slot's last token and its draft tokens.

        A slot gains the draft tokens that are accepted, and the token sampled after them. One that needs the full
        sampler gains none: each of its rows' logits is saved under the row's number, for `sample_full`. The keys and
        values of rejected tokens lie past the sequence's end, where later steps overwrite them. The recurrent state of
        a slot with a draft stays as it was, until `replay_drafts`.
        """

        def prepare(batch: DraftBatch, table: Slots, page_table: Array) -> tuple[DraftRows, Tokens, PagedBatch]:
            drafts, cached = DraftRows.of(batch, rows), jnp.maximum(table.lengths - 1, 0)
            slots, last_tokens = jnp.asarray(batch.slots), jnp.asarray(table.last_tokens)
            paged = paged_batch(self.sizes, page_table, slots, take_rows(cached, slots), drafts.counts, tokens=rows)
            positions = take_rows(cached + table.position_offsets, drafts.slots) + drafts.depths
            tokens = Tokens(drafts.token_ids(last_tokens), jnp.tile(positions[:, None], 3), drafts.slots >= 0)
            return drafts, tokens, paged

        def sample_shard(
            sampler: SamplerState, batch: DraftBatch, drafts: DraftRows, logits: Array
        ) -> tuple[SamplerState, Decoded]:
            needs_full = sampler.slots.needs_full_sampler
            accepted, sampled = drafts.accept(batch, _sample_rows(sampler, drafts.slots, logits, drafts.drafts))
            sampler = sampler.save_logits(jnp.where(take_rows(needs_full, drafts.slots), jnp.arange(rows), -1), logits)
            slots = jnp.where(take_rows(needs_full, batch.slots), -1, batch.slots)
            kept = jnp.where(jnp.arange(batch.drafts.shape[1]) < accepted[:, None], batch.drafts, -1)
            last = jnp.take_along_axis(sampled.tokens, accepted[:, None], 1, mode="clip")[:, 0]
            by_slot = jax.tree.map(
                lambda x: put_rows(jnp.zeros((self.sizes.seqs, *x.shape[1:]), x.dtype), slots, x),
                Decoded(accepted + 1, sampled.tokens, sampled.logprobs),
            )
            return sampler.append_drafts(slots, kept).append_tokens(slots, last), by_slot

        def fill_in(batch: DraftBatch, mtp_drafts: Array) -> DraftBatch:
            drafted = take_rows(mtp_drafts, batch.slots)[:, : batch.drafts.shape[1]]
            return replace(batch, drafts=jnp.where(batch.drafts == FROM_MTP, drafted, batch.drafts))

        if self.sizes.uses_mtp:
            batch = self._by_shard(fill_in)(batch, state.mtp_drafts)
        drafts, tokens, paged = self._by_shard(prepare)(batch, state.sampler.slots, state.page_table)
        hidden, cache = self._run_decoder(
            params, tokens, paged, batch.slots, state.cache, discards=drafts.counts > 1, records=True
        )
        logits = self._logits(params, hidden)
        with jax.named_scope("sampler"):
            sampler, decoded = self._by_shard(sample_shard)(state.sampler, batch, drafts, logits)
        return state.replace(cache=cache, sampler=sampler), decoded

    def replay_drafts(self, params: Params, state: State, batch: StateBatch) -> tuple[State, None]:
        """Advances recurrent states by those rows of the last `check_drafts` that were accepted."""
        assert state.cache.states is not None
        states = state.cache.states.replay(self.model.kernels, batch, self.model.dtype)
        return state.replace(cache=state.cache.replace(states=states)), None

    def sample(self, params: Params, state: State, batch: SampleBatch) -> tuple[State, Sampled]:
        """Runs the head and the sampler on rows of the last prefill. Their slots then decode."""

        def sample_shard(sampler: SamplerState, batch: SampleBatch, logits: Array) -> tuple[SamplerState, Sampled]:
            slots, saved_rows = jnp.asarray(batch.slots), jnp.asarray(batch.saved_rows)
            table = sampler.slots.replace(lengths=put_rows(sampler.slots.lengths, slots, batch.positions))
            return _sample_or_save(sampler.replace(slots=table), slots, saved_rows, logits)

        hidden = self._by_shard(take_rows)(state.hidden, batch.hidden_rows).astype(self.model.dtype)
        sampler, sampled = self._by_shard(sample_shard)(state.sampler, batch, self._logits(params, hidden))
        return state.replace(sampler=sampler), sampled

    def sample_full(self, params: Params, state: State, batch: FullSampleBatch) -> tuple[State, Sampled]:
        """Runs the full sampler on saved logits, so that only the rows which need it pay for it."""

        def sample_shard(sampler: SamplerState, batch: FullSampleBatch) -> tuple[SamplerState, Sampled]:
            logits = jnp.take(sampler.saved_logits, batch.saved_rows, axis=0, mode="clip")
            slots, allowed, forced = map(jnp.asarray, (batch.slots, batch.allowed, batch.forced))
            bias = jnp.asarray(batch.biased_tokens), jnp.asarray(batch.biases)
            sampled = sample_full(sampler.sampler_inputs(slots, logits), allowed, forced, bias)
            return sampler.append_tokens(slots, sampled.tokens), sampled

        sampler, sampled = self._by_shard(sample_shard)(state.sampler, batch)
        return state.replace(sampler=sampler), sampled

    def pool(self, params: Params, state: State, batch: PoolBatch) -> tuple[State, Float[Array, "rows hidden_plus_2"]]:
        """Returns hidden states of the last prefill, each with two logits. Only those rows of the head are read."""
        hidden = self._by_shard(take_rows)(state.hidden, batch.hidden_rows).astype(jnp.float32)
        (head,) = traverse_util.flatten_dict(head_of(params)).values()
        rows = self.model.kernels.embed(head, jnp.ravel(batch.tokens)).reshape(len(hidden), 2, -1)
        return state, jnp.concatenate([hidden, (rows * hidden[:, None]).sum(-1)], axis=1)

    def _run_decoder(
        self,
        params: Params,
        tokens: Tokens,
        paged: PagedBatch,
        slots: Array | np.ndarray,
        cache: PagedCache,
        *,
        discards: Array | None = None,
        records: bool = False,
    ) -> tuple[Array, PagedCache]:
        decoder = self.model.bind({"params": params}).language_model
        recurrent = self._by_shard(state_batch)(paged, slots, discards) if cache.states else None
        output = decoder.forward(tokens, cache.for_step(paged, recurrent, records))
        cache = output.cache.for_step(None, None)
        if self.sizes.uses_mtp:
            # The head skips a slot that has stopped. Any row of a draft may be accepted, so it takes them all.
            kept = jnp.asarray(slots if records or recurrent is None else recurrent.targets)
            with jax.named_scope("mtp"):
                cache = self._mtp.fill_cache(params, cache, tokens, output.hidden, paged, kept)
        return output.hidden, cache

    def _logits(self, params: Params, hidden: Float[Array, "rows hidden"]) -> Float[Array, "rows vocab"]:
        logits = cast(Array, self.model.apply({"params": params}, hidden, method="logits"))
        # Left to itself, the compiler would gather the head instead of the logits.
        return constrain(logits, self.mesh, "sequences", "vocab")


def _sample_rows(sampler: SamplerState, slots: Array, logits: Array, drafts: Array | None = None) -> Sampled:
    """Samples a token for each row, as if the row's `drafts` had been sampled before it."""

    def at_once(slots: Array, logits: Array, drafts: Array | None) -> Sampled:
        inputs = sampler.sampler_inputs(slots, logits)
        return sample(inputs if drafts is None else inputs.after(drafts))

    def row_by_row(*arrays: Array | None) -> Sampled:
        # One row's temporaries stay in a CPU's cache. Those of all rows are fresh memory, paged in at every dispatch.
        rows = lax.map(lambda row: at_once(*jax.tree.map(lambda x: x[None], row)), arrays)
        return jax.tree.map(jnp.ravel, rows)

    return lax.platform_dependent(slots, logits, drafts, cpu=row_by_row if len(slots) > 1 else at_once, default=at_once)


def _sample_or_save(
    sampler: SamplerState, slots: Array, saved_rows: Array, logits: Array
) -> tuple[SamplerState, Sampled]:
    with jax.named_scope("sampler"):
        sampled = _sample_rows(sampler, slots, logits)
        sampler = sampler.save_logits(saved_rows, logits)
        return sampler.append_tokens(jnp.where(saved_rows < 0, slots, -1), sampled.tokens), sampled


def _copy_row(pool: _Pool, layers: int, rows: Int32[Array | np.ndarray, "2"]) -> _Pool:
    """Copies the first of `rows` to the second, within each layer's range of a pool."""

    def copy(x: Array) -> Array:
        by_layer = x.reshape(layers, -1, *x.shape[1:])
        # Fused with the read, the write could not be in place.
        row = lax.optimization_barrier(lax.dynamic_slice_in_dim(by_layer, rows[0], 1, axis=1))
        return lax.dynamic_update_slice_in_dim(by_layer, row, rows[1], axis=1).reshape(x.shape)

    return jax.tree.map(copy, pool)


def _first_true(mask: Array, count: int) -> Int32[Array, " count"]:
    """Returns the first `count` indices at which `mask` is set, padded with -1."""
    index = jnp.arange(len(mask))
    rank = (mask & (index < index[:, None])).sum(1)
    return jnp.where(mask & (rank == jnp.arange(count)[:, None]), index, -1).max(1)
