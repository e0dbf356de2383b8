"""The state that stays on the devices between steps. Each array's first axis is split across the shards."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int32, UInt32

from qwen3vl_jax.engine.device.sampler import IN_COMPLETION, NOT_FINITE, SAMPLING_PARAMS, SamplerInputs, count_tokens
from qwen3vl_jax.kernels.ragged import put_rows, take_rows
from qwen3vl_jax.model.paged_cache import PagedCache

MAX_STOP_TOKENS = 8
"""How many stop tokens the devices know for a slot. The host knows all, and ends a completion at any further one."""


class Slots(struct.PyTreeNode):
    """One row for each sequence that may run at once. The host writes a row when its owner changes."""

    lengths: Int32[Array | np.ndarray, " slots"]
    """Includes the last token, which is not in the cache yet. It is zero unless the slot is decoding."""
    last_tokens: Int32[Array | np.ndarray, " slots"]
    position_offsets: Int32[Array | np.ndarray, " slots"]
    """A generated token's M-RoPE position, minus its index in the sequence."""
    max_lengths: Int32[Array | np.ndarray, " slots"]
    stop_tokens: Int32[Array | np.ndarray, "slots stops"]
    sampling_params: Float[Array | np.ndarray, "slots 7"]
    seeds: UInt32[Array | np.ndarray, "slots 3"]
    needs_full_sampler: Bool[Array | np.ndarray, " slots"]

    @staticmethod
    def vacant(count: int) -> "Slots":
        """Makes host arrays for slots that nobody owns."""
        return Slots(
            lengths=np.zeros(count, np.int32),
            last_tokens=np.zeros(count, np.int32),
            position_offsets=np.zeros(count, np.int32),
            max_lengths=np.zeros(count, np.int32),
            stop_tokens=np.full((count, MAX_STOP_TOKENS), -1, np.int32),
            sampling_params=np.zeros((count, len(SAMPLING_PARAMS)), np.float32),
            seeds=np.zeros((count, 3), np.uint32),
            needs_full_sampler=np.zeros(count, bool),
        )


class SamplerState(struct.PyTreeNode):
    """The part of the state that sampling reads and writes. Its methods work on one shard."""

    slots: Slots
    token_counts: Int32[Array, "slots vocab"]
    """The counts that penalties need. A slot without penalties may still hold its last owner's."""
    saved_logits: Float[Array, "rows vocab"]
    """The logits that `decode`, `check_drafts` or `sample` saved for `sample_full`."""

    def sampler_inputs(self, slots: Int32[Array, " rows"], logits: Float[Array, "rows vocab"]) -> SamplerInputs:
        """Gathers the slots' settings. Slot -1 gets zeros, which mean greedy."""
        return SamplerInputs(
            logits=logits,
            token_counts=jnp.take(self.token_counts, slots, axis=0, mode="clip"),
            sampling_params=take_rows(self.slots.sampling_params, slots),
            seeds=take_rows(self.slots.seeds, slots),
            positions=take_rows(self.slots.lengths, slots),
        )

    def save_logits(self, rows: Int32[Array, " rows"], logits: Float[Array, "rows vocab"]) -> "SamplerState":
        if len(rows) == 1:
            # XLA turns a scatter of one row into a selection between whole arrays, which a CPU then carries out.
            rows, logits = jnp.append(rows, -1), jnp.concatenate([logits, logits])
        return self.replace(saved_logits=put_rows(self.saved_logits, rows, logits))

    def append_tokens(self, slots: Int32[Array, " rows"], tokens: Int32[Array, " rows"]) -> "SamplerState":
        """Adds a token to each slot but -1. A slot stops decoding if that token ends its completion."""
        table = self.slots
        lengths = take_rows(table.lengths, slots) + 1
        is_stop = (take_rows(table.stop_tokens, slots) == tokens[:, None]).any(1) | (tokens == NOT_FINITE)
        continues = (lengths > 1) & (lengths < take_rows(table.max_lengths, slots)) & ~is_stop
        # One extra index, which is dropped, keeps a single row from becoming a pass over all the counts.
        indices = jnp.append(slots, -1), jnp.append(tokens, 0)
        return self.replace(
            slots=table.replace(
                lengths=put_rows(table.lengths, slots, jnp.where(continues, lengths, 0)),
                last_tokens=put_rows(table.last_tokens, slots, tokens),
            ),
            token_counts=self.token_counts.at[indices].add(IN_COMPLETION, mode="drop", wrap_negative_indices=False),
        )

    def append_drafts(self, slots: Int32[Array, " rows"], accepted: Int32[Array, "rows drafts"]) -> "SamplerState":
        """Adds tokens, padded with -1, to each slot but -1. `append_tokens` must follow, with the token after them."""
        lengths = put_rows(self.slots.lengths, slots, take_rows(self.slots.lengths, slots) + (accepted >= 0).sum(1))
        counts = count_tokens(self.token_counts, slots, accepted)
        return self.replace(slots=self.slots.replace(lengths=lengths), token_counts=counts)


class State(struct.PyTreeNode):
    cache: PagedCache
    features: Float[Array, "rows levels_times_hidden"]
    hidden: Float[Array, "tokens hidden"]
    """The decoder's output in the last prefill. The head is applied only to the rows that are sampled."""
    page_table: Int32[Array, " slots_times_pages_per_seq"]
    sampler: SamplerState
    mtp_drafts: Int32[Array, "slots drafts"] | None = None
    """The MTP head's latest draft for each slot."""
