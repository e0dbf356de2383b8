"""Requests in, tokens out. Not thread-safe: one thread adds, steps and cancels."""

import random
import secrets
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

import jax
import numpy as np

from qwen3vl_jax.engine.batches import Pick
from qwen3vl_jax.engine.hosts import least
from qwen3vl_jax.engine.request import Constraint, Delta, Generation, Sampling
from qwen3vl_jax.engine.runner import Pending, Runner
from qwen3vl_jax.engine.scheduler import Scheduler
from qwen3vl_jax.engine.sequence import Sequence
from qwen3vl_jax.engine.updates import NewWeights, checked_loader
from qwen3vl_jax.errors import InputError, PromptTooLongError, SetupError
from qwen3vl_jax.processing import Prompt, ReplyStream, Tokenizer


class Engine:
    """Where a replica spans hosts, each runs its own `Engine` and must make the same calls in the same order."""

    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, defaults: Sampling, stop_token_ids: Collection[int]
    ) -> None:
        self.runner, self.tokenizer, self.defaults = runner, tokenizer, defaults
        self.steps, self.sizes = runner.steps, runner.steps.sizes
        self.stop_token_ids = frozenset({*stop_token_ids, tokenizer.end_of_turn_id})
        self.scheduler = Scheduler(self.sizes)
        self._active: dict[Generation, tuple[Sequence, ReplyStream]] = {}
        self._pending: list[Pending] = []
        self._constrained = self._generated = 0
        self._seeds = random.Random(least(self.steps.mesh, [secrets.randbits(31)])[0])

    @property
    def busy(self) -> bool:
        return bool(self._active)

    def check(self, prompt: Prompt) -> None:
        """Raises what `add` would raise. Safe to call from any thread."""
        length, sizes = len(prompt.token_ids), self.sizes
        if not 0 < length < sizes.max_model_len:
            raise PromptTooLongError(
                f"The prompt has {length} tokens, but the context of {sizes.max_model_len} must hold it and a reply. "
                "Shorten it, lower max_pixels or fps, or raise --max-model-len."
            )
        largest = max((end - start for item in prompt.media for start, end in item.spans), default=0)
        if largest > sizes.block_tokens:
            raise InputError(
                f"A picture or frame takes {largest} tokens, but this checkpoint's budget is {sizes.block_tokens}. "
                "Lower max_pixels."
            )

    def add(
        self, prompt: Prompt, sampling: Sampling | None = None, constraint: Callable[[], Constraint] | None = None
    ) -> list[Generation]:
        """Queues `sampling.n` replies, which share the prompt's pages. `constraint` is called once for each."""
        if self.released:
            raise SetupError("The weights are released. Load some first.")
        self.check(prompt)
        sampling = (sampling or Sampling()).with_defaults(self.defaults)
        top_k = min(sampling.top_k or 0, self.steps.config.text.vocab_size)
        sampling = replace(
            sampling, top_k=top_k, seed=self._seeds.getrandbits(64) if sampling.seed is None else int(sampling.seed)
        )
        ids, longest = prompt.token_ids.tolist(), self.sizes.max_model_len
        max_length = min(len(ids) + (sampling.max_new_tokens or longest), longest)
        sequences = [
            Sequence(prompt, sampling, Generation(ids, index), max_length, constraint() if constraint else None)
            for index in range(sampling.n)
        ]
        for sequence in sequences:
            reply = ReplyStream(
                self.tokenizer, prompt.token_ids, sampling.stop, sampling.skip_special_tokens, sampling.split_reasoning
            )
            self._active[sequence.generation] = sequence, reply
            self._constrained += sequence.constraint is not None
            self.scheduler.add(sequence)
        return [sequence.generation for sequence in sequences]

    def cancel(self, generation: Generation) -> None:
        """Frees its pages at once. A reply that has ended is left as it is."""
        if generation in self._active:
            self._finish(generation, "cancelled")

    def step(self) -> list[Delta]:
        """Dispatches the next step, then reads the tokens of the one before, so that the devices never wait.

        A reply gains at most one token a call. One that a stop token ends costs one more row of work, which is dropped.
        """
        try:
            if self._constrained and self._pending:
                previous, self._pending = self._pending, []
            else:
                previous, self._pending = self._pending, self.runner.run(self.scheduler.schedule())
            return [delta for pending in previous for delta in self._read(pending)]
        except BaseException:
            self._start_afresh()
            raise

    def update_weights(self, new: NewWeights) -> None:
        """Takes a parameter tree from any mesh, tensors under Hugging Face names, or a folder. Nothing compiles again.

        A wrong set is refused, and the old weights stay. The caches are dropped, and replies in progress go on under
        the new weights.
        """
        load = checked_loader(self.steps.packing, new)
        self.scheduler.forget()
        self.runner.reload(load)

    def release(self) -> None:
        """Gives the weights' and the cache's memory back, until `update_weights`."""
        if self.busy:
            raise SetupError("Replies are still in progress. Finish or cancel them before releasing the weights.")
        self.scheduler.forget()
        self.runner.release()

    @property
    def released(self) -> bool:
        return self.runner.params is None

    def warm_up(self) -> None:
        """Compiles every bucket. Afterwards nothing compiles, whatever is asked."""
        self.steps.compile(self.steps.all_programs)

    def stats(self) -> Counter[str]:
        """The present load, and running totals."""
        shards = self.scheduler.shards
        stats = self.scheduler.counts + self.runner.counts
        stats.update(
            waiting=len(self.scheduler.waiting),
            running=sum(len(shard.running) for shard in shards),
            pages=sum(shard.pool.size for shard in shards),
            free_pages=sum(shard.pool.free for shard in shards),
            generated_tokens=self._generated,
            compilations=len(self.steps.programs),
        )
        return stats

    def _start_afresh(self) -> None:
        """After Ctrl-C, say. The caches may list what was never written, and the state may have been donated."""
        for generation in self._active:
            generation.finish_reason = "cancelled"
        self.scheduler, self._active, self._pending, self._constrained = Scheduler(self.sizes), {}, [], 0
        self.runner.state = None

    def _read(self, pending: Pending) -> list[Delta]:
        sampled, deltas = jax.tree.map(np.asarray, pending.sampled), []
        tokens, logprobs = sampled.tokens.tolist(), sampled.logprobs.tolist()
        for shard, picks in enumerate(pending.picks):
            for row, pick in enumerate(picks, shard * len(tokens) // len(pending.picks)):
                generation, count = pick.sequence.generation, pick.sequence.sampling.top_logprobs
                if generation.finish_reason:
                    continue
                if count:
                    top = zip(
                        sampled.top_tokens[row, :count].tolist(), sampled.top_logprobs[row].tolist(), strict=False
                    )
                    (generation.prompt_top_logprobs if pick.is_prompt else generation.top_logprobs).append(dict(top))
                if pick.is_prompt:
                    generation.prompt_logprobs.append(logprobs[row])
                else:
                    generation.logprobs.append(logprobs[row])
                    deltas.append(self._append(pick, tokens[row]))
        self._generated += len(deltas)
        return deltas

    def _append(self, pick: Pick, token: int) -> Delta:
        sequence, generation = pick.sequence, pick.sequence.generation
        reply = self._active[generation][1]
        sequence.tokens.append(token)
        generation.token_ids.append(token)
        is_stop = token in self.stop_token_ids and not sequence.sampling.ignore_eos
        reasoning, text = ("", "") if is_stop else reply.push(token)
        if is_stop or reply.stopped or len(sequence.tokens) == sequence.max_length:
            more_reasoning, more_text = reply.flush()
            self._finish(generation, "stop" if is_stop or reply.stopped else "length")
            return Delta(generation, reasoning + more_reasoning, text + more_text)
        if sequence.constraint:
            sequence.constraint.advance(token)
        return Delta(generation, reasoning, text)

    def _finish(self, generation: Generation, reason: str) -> None:
        sequence, reply = self._active.pop(generation)
        self.scheduler.remove(sequence)
        self._constrained -= sequence.constraint is not None
        generation.text, generation.reasoning = reply.text, reply.reasoning
        generation.finish_reason = reason  # type: ignore[assignment]
