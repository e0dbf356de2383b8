"""Packs a step's conversations into as few passes as hold them."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from flax import struct
from jaxtyping import Int32

from qwen3vl_jax.config import VisionConfig
from qwen3vl_jax.kernels.ragged import padded
from qwen3vl_jax.model import Inputs
from qwen3vl_jax.training.data import Example


@struct.dataclass
class Batch:
    """One row of packed conversations for each shard, end to end."""

    inputs: Inputs
    targets: Int32[np.ndarray, " tokens"]
    """The next token where it is learnt, and -1 elsewhere."""

    @staticmethod
    def build(config: VisionConfig, rows: Sequence[Sequence[Example]], tokens: int, patches: int) -> "Batch":
        def one(row: Sequence[Example]) -> Batch:
            targets = [np.append(np.where(each.learnt, each.prompt.token_ids, -1)[1:], -1) for each in row]
            inputs = Inputs.pack(config, [each.prompt for each in row], tokens, patches)
            return Batch(inputs, padded(np.concatenate([[], *targets]), tokens, -1))

        return jax.tree.map(lambda *parts: np.concatenate(parts), *map(one, rows))


def pack(config: VisionConfig, examples: Sequence[Example], shards: int, capacity: int) -> Iterator[Batch]:
    """The longest goes first, into the emptiest row. Shapes are rounded up to powers of two, so few are compiled."""
    passes: list[list[list[Example]]] = []
    for example in sorted(examples, key=lambda each: -len(each.learnt)):
        row = min((row for rows in passes for row in rows), key=_tokens, default=None)
        if row is None or _tokens(row) + len(example.learnt) > capacity:
            passes.append([[] for _ in range(shards)])
            row = passes[-1][0]
        row.append(example)
    per_token = config.merge_size**2
    for rows in passes:
        patches = max(sum(np.prod(item.grid_thw) for each in row for item in each.prompt.media) for row in rows)
        tokens = _rounded(max(map(_tokens, rows)))
        yield Batch.build(config, rows, tokens, _rounded(int(patches) // per_token) * per_token)


def _tokens(row: list[Example]) -> int:
    return sum(len(each.learnt) for each in row)


def _rounded(count: int) -> int:
    return max(64, 1 << (count - 1).bit_length())
