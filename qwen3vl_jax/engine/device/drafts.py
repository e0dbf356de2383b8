"""Lays one shard's draft tokens out as rows, and accepts those that the sampler picks too.

Each row is sampled just as a decode step would sample it. A row's randomness comes from its seed and position, so
accepting a draft token only where the sampler picks that same token gives the completion that decoding would give.
"""

import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Int32

from qwen3vl_jax.engine.device.inputs import DraftBatch
from qwen3vl_jax.engine.device.paging import offsets
from qwen3vl_jax.engine.device.sampler import Sampled
from qwen3vl_jax.kernels.ragged import take_rows


@struct.dataclass
class DraftRows:
    """A sequence has a row for its last token, and then one for each of its draft tokens."""

    counts: Int32[Array, " seqs"]
    starts: Int32[Array, " seqs"]
    slots: Int32[Array, " rows"]
    """-1 for padding."""
    drafts: Int32[Array, "rows drafts"]
    """The draft tokens up to and including the row's own, padded with -1."""

    @staticmethod
    def of(batch: DraftBatch, rows: int) -> "DraftRows":
        counts = (batch.slots >= 0) + (batch.drafts >= 0).sum(1)
        starts, row = offsets(jnp.asarray(counts)), jnp.arange(rows)
        seq = (starts[1:] <= row[:, None]).sum(1)
        is_real = row < starts[-1]
        is_seen = is_real[:, None] & (jnp.arange(batch.drafts.shape[1]) < (row - starts[seq])[:, None])
        slots = jnp.where(is_real, take_rows(batch.slots, seq), -1)
        drafts = jnp.where(is_seen, take_rows(batch.drafts, seq), -1)
        return DraftRows(jnp.asarray(counts), starts[:-1], slots, drafts)

    @property
    def depths(self) -> Int32[Array, " rows"]:
        """How far each row lies after its sequence's last token."""
        return (self.drafts >= 0).sum(1)

    def token_ids(self, last_tokens: Int32[Array, " slots"]) -> Int32[Array, " rows"]:
        choices = jnp.column_stack([take_rows(last_tokens, self.slots), self.drafts])
        return jnp.where(jnp.arange(choices.shape[1]) == self.depths[:, None], choices, 0).sum(1)

    def accept(self, batch: DraftBatch, sampled: Sampled) -> tuple[Int32[Array, " seqs"], Sampled]:
        """Returns how many of each sequence's draft tokens are accepted, and its rows' samples side by side."""
        rows = self.starts[:, None] + jnp.arange(batch.drafts.shape[1] + 1)
        tokens, logprobs = take_rows(sampled.tokens, rows), take_rows(sampled.logprobs, rows)
        is_accepted = (tokens[:, :-1] == batch.drafts) & (batch.drafts >= 0)
        return jnp.pad(is_accepted, ((0, 0), (0, 1))).argmin(1), Sampled(tokens, logprobs)
