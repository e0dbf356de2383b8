"""Decides what each step does. Plain host code: the same calls in the same order give the same plans on every host."""

from array import array
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from qwen3vl_jax.engine.features import FeatureRows
from qwen3vl_jax.engine.pages import PagePool
from qwen3vl_jax.engine.sequence import Block, Sequence
from qwen3vl_jax.engine.sizes import MOST_SHARING, Sizes

PlacedBlock = tuple[Block, np.ndarray]
"""A block and its rows in the feature store."""


@dataclass(slots=True)
class Chunk:
    """The tokens from `start` to `end` of one sequence."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    """Whether the sequence ends here, so that a token is sampled."""
    scores: range = range(0)
    """The prompt tokens whose successors' log-probabilities are wanted."""
    blocks: tuple[PlacedBlock, ...] = ()


@dataclass
class Plan:
    """One shard's part of a step."""

    chunks: list[Chunk] = field(default_factory=list)
    encode: list[PlacedBlock] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)
    tokens: int = 0
    only_decodes: bool = True
    closed: bool = False
    """Whether something older is waiting for room, so that nothing new may be let in."""


class Shard:
    def __init__(self, sizes: Sizes) -> None:
        self.pool = PagePool(sizes.pages)
        self.features = FeatureRows(sizes.feature_rows)
        self.slots = list(range(sizes.seqs))
        self.running: list[Sequence] = []
        """The oldest first."""

    def has_room(self, needed: int, found: list[int]) -> bool:
        # A spare page for each running sequence, or the newcomer would be preempted at once.
        if self.pool.free_after_sharing(found) < needed - len(found) + len(self.running):
            return False
        repeated = sum(len(each.pages) for each in self.running) - (self.pool.size - self.pool.free)
        return repeated + len(found) <= (MOST_SHARING - 1) * self.pool.size


class Scheduler:
    """First come, first served. Running replies get their next token, and prompts share the rest of the token budget.

    When pages run out, a shard's youngest sequence gives up its own and is computed again later. The oldest is never
    preempted and fits alone, so nothing starves.
    """

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.shards = [Shard(sizes) for _ in range(sizes.shards)]
        self.waiting: deque[Sequence] = deque()
        self.counts: Counter[str] = Counter()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Its pages are free at once: the device runs steps in order, so no later owner can overtake it."""
        if sequence.shard < 0:
            self.waiting.remove(sequence)
            return
        shard = self.shards[sequence.shard]
        shard.running.remove(sequence)
        shard.pool.release(sequence.pages)
        shard.slots.append(sequence.slot)
        sequence.pages, sequence.shard, sequence.slot = array("i"), -1, -1

    def forget(self) -> None:
        """Drops both caches. Whatever was running goes to the head of the queue, to be computed again."""
        for sequence in [sequence for shard in self.shards for sequence in shard.running][::-1]:
            self.remove(sequence)
            self.waiting.appendleft(sequence)
        self.shards = [Shard(self.sizes) for _ in self.shards]

    def schedule(self) -> list[Plan]:
        plans = [self._continue(shard) for shard in self.shards]
        while self.waiting and self._admit(self.waiting[0], plans):
            self.waiting.popleft()
        return plans

    def _continue(self, shard: Shard) -> Plan:
        plan, prefilling = Plan(), []
        shard.features.begin_step()
        for sequence in shard.running:  # Preemption shortens this list, but only behind the present place.
            computed, length = sequence.computed, sequence.length
            if length >= sequence.max_length:
                continue
            if computed < length - 1 or computed < sequence.prompt_length:
                prefilling.append(sequence)
            elif length <= len(sequence.pages) * self.sizes.page_size or self._grow(shard, sequence, plan):
                self._take(shard, plan, Chunk(sequence, computed, length, True))
        for sequence in prefilling:
            self._prefill(shard, plan, sequence)
        return plan

    def _grow(self, shard: Shard, sequence: Sequence, plan: Plan) -> bool:
        while not shard.pool.free:
            youngest = shard.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            self.counts["preemptions"] += 1
            plan.closed = True
            if youngest is sequence:
                return False
        sequence.pages.extend(shard.pool.allocate(1))
        return True

    def _admit(self, sequence: Sequence, plans: list[Plan]) -> bool:
        """Takes pages for the whole prompt, on the shard that has most of it cached or else has least to do."""
        if sequence.length > len(sequence.tokens):  # Just preempted, and its last token is still on the device.
            return False
        page_size = self.sizes.page_size
        # The last token is always computed, for its logits, and so is any whose logits are still to be scored.
        reusable = sequence.scored if sequence.scored < sequence.prompt_length - 1 else sequence.length - 1
        needed, offers = -(-sequence.length // page_size), []
        for index, (shard, plan) in enumerate(zip(self.shards, plans, strict=True)):
            if shard.slots and not plan.closed:
                found = shard.pool.find(sequence.digest(page, page_size) for page in range(reusable // page_size))
                if shard.has_room(needed, found):
                    # A shard whose budget is spent is worth waiting for if it saves half a step's tokens.
                    is_full = plan.tokens == self.sizes.chunk
                    cost = is_full * self.sizes.chunk / 2 - len(found) * page_size
                    offers.append((cost, is_full, len(shard.running), index, found))
        if not offers:
            return False
        _, is_full, _, index, found = min(offers)
        if is_full:
            return False
        shard = self.shards[index]
        sequence.shard, sequence.slot = index, shard.slots.pop()
        sequence.published, sequence.computed = len(found), len(found) * page_size
        sequence.pages.extend(shard.pool.share(found) + shard.pool.allocate(needed - len(found)))
        if sequence.length == sequence.prompt_length:
            sequence.generation.cached_tokens = sequence.computed
            self.counts.update(prompt_tokens=sequence.length, cached_prompt_tokens=sequence.computed)
        shard.running.append(sequence)
        plans[index].admitted.append(sequence)
        self._prefill(shard, plans[index], sequence)
        return True

    def _prefill(self, shard: Shard, plan: Plan, sequence: Sequence) -> None:
        """As much as the budget allows, up to the first block for whose features this step has no room."""
        start, blocks = sequence.computed, []
        end = min(sequence.length, start + self.sizes.chunk - plan.tokens)
        for block in sequence.blocks_in(start, end) if start < end else ():
            acquired = shard.features.acquire((block.item.key, block.number), block.end - block.start)
            if acquired is None:
                end, plan.closed = max(start, block.start), True
                break
            rows, is_new = acquired
            blocks.append((block, rows))
            if is_new:
                plan.encode.append((block, rows))
            self.counts["encoded_blocks" if is_new else "cached_blocks"] += 1
        if start < end:
            scores = range(sequence.scored, min(end, sequence.prompt_length - 1))
            sequence.scored += len(scores)
            plan.only_decodes = False
            self._take(shard, plan, Chunk(sequence, start, end, end == sequence.length, scores, tuple(blocks)))

    def _take(self, shard: Shard, plan: Plan, chunk: Chunk) -> None:
        sequence, page_size = chunk.sequence, self.sizes.page_size
        plan.chunks.append(chunk)
        plan.tokens += chunk.end - chunk.start
        sequence.computed = chunk.end
        sequence.length += chunk.samples
        # A page may be shared in the very step that fills it, since each layer writes all its keys before it attends.
        while (sequence.published + 1) * page_size <= min(chunk.end, len(sequence.tokens)):
            shard.pool.publish(sequence.pages[sequence.published], sequence.digest(sequence.published, page_size))
            sequence.published += 1
