"""Holds the parameters and state, and dispatches the steps that carry out a plan. It never waits for the devices."""

from collections import Counter
from itertools import zip_longest
from typing import Any, NamedTuple

import jax

from qwen3vl_jax.engine.batches import EncodeBatch, ForwardBatch, HistoryBatch, Pick, SampleBatch, picks_of
from qwen3vl_jax.engine.packing import Loader
from qwen3vl_jax.engine.sampling import Sampled
from qwen3vl_jax.engine.scheduler import PlacedBlock, Plan
from qwen3vl_jax.engine.steps import Steps
from qwen3vl_jax.engine.wire import flatten
from qwen3vl_jax.model.layers import Params
from qwen3vl_jax.sharding import join_shards, zeros


class Pending(NamedTuple):
    """Results that the devices may still be working on, with each shard's picks."""

    picks: list[list[Pick]]
    sampled: Sampled


class Runner:
    def __init__(self, steps: Steps, params: Params) -> None:
        self.steps = steps
        self.params: Any = params
        self.state: Any = zeros(steps.state_shapes)
        """Both are None while the memory is released, and the state also after an interrupted step."""
        self.counts: Counter[str] = Counter()
        self._config, self._sizes, self._buckets = steps.config, steps.sizes, steps.sizes.buckets

    def release(self) -> None:
        jax.block_until_ready(self.state)
        self.params = self.state = None

    def reload(self, load: Loader) -> None:
        """The old weights and state go first, so the devices never hold two models."""
        self.release()
        self.params, self.state = self.steps.packing.pack(load), zeros(self.steps.state_shapes)

    def run(self, plans: list[Plan]) -> list[Pending]:
        if self.state is None and self.params is not None:
            self.state = zeros(self.steps.state_shapes)
        penalised = [[each for each in plan.admitted if _has_penalties(each.sampling)] for plan in plans]
        for sequences in zip_longest(*penalised):
            self._send("remember", 1, [HistoryBatch.build(self._config, each) for each in sequences])
        for blocks in zip_longest(*(self._encode_calls(plan.encode) for plan in plans), fillvalue=[]):
            self._encode(blocks)
        if not any(plan.chunks for plan in plans):
            return []
        decode = all(plan.only_decodes for plan in plans)
        name = "decode" if decode else "prefill"
        size = self._bucket(name, [plan.tokens for plan in plans])
        self._send(name, size, [ForwardBatch.build(self._sizes, plan.chunks, size, decode) for plan in plans])
        picks, most = [picks_of(plan.chunks) for plan in plans], self._buckets["sample"][-1]
        return [self._sample([own[i : i + most] for own in picks]) for i in range(0, max(map(len, picks)), most)]

    def _encode_calls(self, blocks: list[PlacedBlock]) -> list[list[PlacedBlock]]:
        """Blocks of any requests share a call, up to the largest bucket."""
        calls: list[list[PlacedBlock]] = []
        room = 0
        for block, rows in blocks:
            if len(rows) > room:
                calls.append([])
                room = self._sizes.block_tokens
            calls[-1].append((block, rows))
            room -= len(rows)
        return calls

    def _encode(self, shards: tuple[list[PlacedBlock], ...]) -> None:
        per_token = self._sizes.patches_per_token
        size = self._bucket("encode", [sum(len(rows) for _, rows in blocks) * per_token for blocks in shards])
        frames = max(block.item.patches.shape[1] for blocks in shards for block, _ in blocks)
        batch = join_shards(
            [EncodeBatch.build(self._config, blocks, size, frames) for blocks in shards], self.steps.by_shard
        )
        # A picture's one frame is sent once, and stands for each frame of the temporal patch.
        sent = jax.device_put(batch.patches.frames, self.steps.by_shard)
        patches = batch.patches.replace(frames=sent * (self._config.vision.temporal_patch_size // frames))
        self.call("encode", size, batch.replace(patches=patches))

    def _sample(self, picks: list[list[Pick]]) -> Pending:
        full = any(pick.is_prompt or pick.sequence.needs_full_sampler for own in picks for pick in own)
        name = "sample_full" if full else "sample"
        size = self._bucket(name, list(map(len, picks)))
        sampled = self._send(name, size, [SampleBatch.build(self._config, own, size, full) for own in picks])
        return Pending(picks, jax.copy_to_host_async(sampled))

    def _bucket(self, name: str, needs: list[int]) -> int:
        size = next(size for size in self._buckets[name] if size >= max(needs))
        self.counts.update(
            {f"{name}_steps": 1, f"{name}_rows": sum(needs), f"{name}_padding": size * len(needs) - sum(needs)}
        )
        return size

    def _send(self, name: str, size: int, shards: list[Any]) -> Any:
        return self.call(name, size, join_shards(list(map(flatten, shards)), self.steps.by_shard))

    def call(self, name: str, size: int, batch: Any) -> Any:
        self.state, result = self.steps.program(name, size)(self.steps.used(name, self.params), self.state, batch)
        return result


def _has_penalties(sampling: Any) -> bool:
    return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)
