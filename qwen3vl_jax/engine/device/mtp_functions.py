"""Runs the checkpoint's MTP head on the devices: it fills the head's cache in every step, and drafts on request.

The head's cache is one more layer of the KV cache, so it shares the decoder's pages, prefix hits and snapshots. Its
entry t is made from the hidden state of token t and from token t + 1, and so lags one token behind the decoder's.
A shared page's last entry may thus come from another continuation, which can only cost a rejected draft token.
"""

from dataclasses import replace
from typing import cast

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int32

from qwen3vl_jax.engine.device.inputs import MtpBatch
from qwen3vl_jax.engine.device.paging import paged_batch
from qwen3vl_jax.engine.device.sampler import NOT_FINITE, needs_whole_vocabulary
from qwen3vl_jax.engine.device.state import MAX_STOP_TOKENS, SamplerState, Slots, State
from qwen3vl_jax.engine.sizes import Sizes
from qwen3vl_jax.kernels.ragged import PagedBatch, take_rows
from qwen3vl_jax.model import Qwen3VL
from qwen3vl_jax.model.decoder import Tokens
from qwen3vl_jax.model.hidden_window import HiddenWindow
from qwen3vl_jax.model.layers import Hidden, Params
from qwen3vl_jax.model.mtp import MtpHead
from qwen3vl_jax.model.paged_cache import PagedCache


class MtpFunctions:
    """The parts of the step functions that run the MTP head."""

    def __init__(self, model: Qwen3VL, sizes: Sizes) -> None:
        self._model, self._sizes, self._by_shard = model, sizes, model.kernels.by_shard
        self._head = MtpHead(model.config.text, model.kernels, model.layer_cls)

    def fill_cache(
        self, params: Params, cache: PagedCache, tokens: Tokens, hidden: Hidden, paged: PagedBatch, slots: Array
    ) -> PagedCache:
        """Stores the head's keys and values for the tokens that the decoder has just run, and updates the window.

        The head has one layer, so these depend on no attention and no MLP, and neither is computed. A sequence whose
        slot is -1 is skipped.
        """

        def shift(
            window: HiddenWindow, hidden: Array, positions: Array, paged: PagedBatch, slots: Array
        ) -> tuple[HiddenWindow, Array, Array, PagedBatch]:
            starts, page_size = jnp.asarray(paged.query_starts), self._sizes.page_size
            row = jnp.arange(len(hidden))
            seq = (starts[1:] <= row[:, None]).sum(1)
            slot, remaining = jnp.where(row < starts[-1], take_rows(slots, seq), -1), take_rows(starts, seq + 1) - row
            index = take_rows(paged.lengths, seq) - remaining
            is_first = row == take_rows(starts, seq)
            earlier = window.read(jnp.where(is_first & (index > 0), slot, -1), index - 1)
            previous_hidden, previous_positions = (
                jnp.where(is_first[:, None], old.astype(new.dtype), jnp.roll(new, 1, axis=0))
                for old, new in zip(earlier, (hidden, positions), strict=True)
            )
            page = take_rows(paged.pages, take_rows(paged.page_starts, seq) + (index - 1) // page_size)
            entries = jnp.where((slot >= 0) & (index > 0), page * page_size + (index - 1) % page_size, -1)
            window = window.write(jnp.where(remaining <= window.length, slot, -1), index, hidden, positions)
            return window, previous_hidden, previous_positions, replace(paged, slot_mapping=entries)

        window, hidden, positions, paged = self._by_shard(shift)(cache.window, hidden, tokens.positions, paged, slots)
        cache = self._run(params, cache, tokens._replace(positions=positions), hidden, paged, attends=False)[1]
        return cache.replace(window=window)

    def advance(self, params: Params, state: State, batch: MtpBatch) -> tuple[Hidden, PagedCache]:
        """Runs the head on each slot's last token, or on the last of its `batch.depths` draft tokens."""

        def prepare(
            batch: MtpBatch, table: Slots, page_table: Array, window: HiddenWindow, drafts: Array
        ) -> tuple[Tokens, Array, PagedBatch]:
            slots, depths = jnp.asarray(batch.slots), jnp.asarray(batch.depths)
            # The index of the token before the one that is fed.
            index = jnp.maximum(take_rows(table.lengths, slots) - 2 + depths, 0)
            hidden, positions = window.read(slots, index)
            known = jnp.column_stack([take_rows(table.last_tokens, slots), take_rows(drafts, slots)])
            ids = jnp.take_along_axis(known, depths[:, None], 1, mode="clip")[:, 0]
            paged = paged_batch(self._sizes, page_table, slots, index, (slots >= 0).astype(jnp.int32))
            return Tokens(ids, positions, slots >= 0), hidden.astype(self._model.dtype), paged

        cache = state.cache
        tokens, hidden, paged = self._by_shard(prepare)(
            batch, state.sampler.slots, state.page_table, cache.window, state.mtp_drafts
        )
        hidden, cache = self._run(params, cache, tokens, hidden, paged, attends=True)
        # The result stands in for the decoder's, until verifying the draft overwrites it.
        window = self._by_shard(HiddenWindow.write)(
            cache.window, batch.slots, paged.lengths, hidden, tokens.positions + 1
        )
        return hidden, cache.replace(window=window)

    def _run(
        self, params: Params, cache: PagedCache, tokens: Tokens, hidden: Hidden, paged: PagedBatch, *, attends: bool
    ) -> tuple[Hidden, PagedCache]:
        embeddings = self._model.bind({"params": params}).language_model.embed(tokens)
        layer = self._model.config.text.num_layers
        part = cache.replace(batch=paged, attends=attends).layer_part(layer)
        result = self._head.apply({"params": params["mtp"]}, hidden, tokens.positions, embeddings, tokens.is_real, part)
        hidden, part = cast(tuple[Hidden, PagedCache], result)
        return hidden, cache.with_layer_part(layer, part)


def for_drafting(sampler: SamplerState) -> SamplerState:
    """Returns the settings with which the head's logits are sampled.

    They are the completion's own, with the same random draws, so a head that matches the model is right at any
    temperature. Only the full sampler's draws over the whole vocabulary are not repeated: those rows are greedy.
    """
    settings = jnp.asarray(sampler.slots.sampling_params)
    temperature = jnp.where(needs_whole_vocabulary(settings[:, 0], settings[:, 1]), 0, settings[:, 0])
    return sampler.replace(slots=sampler.slots.replace(sampling_params=settings.at[:, 0].set(temperature)))


def without_stop_tokens(tokens: Int32[Array, " rows"], stop_tokens: Int32[Array, "rows stops"]) -> Array:
    """Replaces what a draft must not hold by the lowest other token. The host has already planned the draft's rows."""
    choices = jnp.column_stack([tokens, jnp.tile(jnp.arange(MAX_STOP_TOKENS + 1), (len(tokens), 1))])
    is_allowed = (choices[..., None] != stop_tokens[:, None]).all(2) & (choices != NOT_FINITE)
    return jnp.take_along_axis(choices, is_allowed.argmax(1, keepdims=True), 1, mode="clip")[:, 0]
