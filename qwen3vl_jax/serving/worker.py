"""The one thread that drives the engine, and the queues between it and the event loop."""

import asyncio
import logging
import queue
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from qwen3vl_jax.engine.engine import Engine
from qwen3vl_jax.engine.request import Delta, Generation
from qwen3vl_jax.serving.errors import RequestError
from qwen3vl_jax.serving.grammar import GrammarConstraint
from qwen3vl_jax.serving.jobs import Job
from qwen3vl_jax.serving.metrics import Metrics

log = logging.getLogger(__name__)


class Token(NamedTuple):
    """One token of one choice. The generation's lists only grow, so another thread may read them up to `place`."""

    choice: int
    generation: Generation
    place: int
    reasoning: str
    text: str
    finish_reason: str | None

    @property
    def id(self) -> int:
        return self.generation.token_ids[self.place]


@dataclass(eq=False)
class _Request:
    jobs: Sequence[Job]
    arrived: float
    loop: asyncio.AbstractEventLoop
    tokens: asyncio.Queue[Token | RequestError | None] = field(default_factory=asyncio.Queue)
    generations: list[Generation] = field(default_factory=list)


@dataclass
class _Reply:
    request: _Request
    choice: int
    last_token_at: float


class Worker:
    def __init__(self, metrics: Metrics) -> None:
        self.failed = self.released = False
        self._metrics = metrics
        self._inbox: queue.SimpleQueue[Callable[[Engine], None] | None] = queue.SimpleQueue()
        self._replies: dict[Generation, _Reply] = {}
        self._requests: set[_Request] = set()

    @contextmanager
    def submit(self, jobs: Sequence[Job], arrived: float) -> Iterator[AsyncIterator[list[Token]]]:
        """Gives the tokens, as many at a time as are ready. Leaving the block cancels whatever is unfinished."""
        request = _Request(jobs, arrived, asyncio.get_running_loop())
        # In this order, a failure is either seen here or finds the request in the set.
        self._requests.add(request)
        try:
            self.check()
            self._inbox.put(partial(self._add, request))
            yield self._follow(request)
        finally:
            self._requests.remove(request)
            if not self.failed:
                self._inbox.put(partial(self._cancel, request))

    def fault(self) -> RequestError | None:
        if self.failed:
            return RequestError(
                503, "The engine has failed. The server's log has the cause; restart it.", "engine_dead"
            )
        return RequestError(503, "The weights are cleared. GET /update_model_weight.") if self.released else None

    def check(self) -> None:
        if fault := self.fault():
            raise fault

    async def change_weights(self, change: Callable[[Engine], None]) -> None:
        """Runs `change` between two steps. What it raises is raised here."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def order(engine: Engine) -> None:
            try:
                try:
                    change(engine)
                finally:
                    self.released = engine.released
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        if self.failed:
            self.check()
        self._inbox.put(order)
        await asyncio.wrap_future(done)

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self, engine: Engine) -> None:
        """Until `stop`, or until the engine fails: its state is donated to each step, so it cannot go on after that."""
        try:
            while self._obey(engine):
                deltas = engine.step() if engine.busy else []
                self._metrics.engine = engine.stats()
                self._deliver(deltas)
        except Exception:
            log.exception("The engine has failed. /health now fails, and so does every request.")
            self.failed = True
            for request in list(self._requests):
                request.loop.call_soon_threadsafe(request.tokens.put_nowait, self.fault())

    async def _follow(self, request: _Request) -> AsyncIterator[list[Token]]:
        constraints = [constraint for job in request.jobs for constraint in job.constraints]
        unfinished = sum(job.sampling.n for job in request.jobs)
        while unfinished:
            ready = [await request.tokens.get(), *(request.tokens.get_nowait() for _ in range(request.tokens.qsize()))]
            tokens = [token for token in ready if isinstance(token, Token)]
            if isinstance(ready[-1], RequestError):
                raise ready[-1]
            for token in tokens:
                if token.finish_reason:
                    unfinished -= 1
                    if constraints and isinstance(grammar := constraints[token.choice], GrammarConstraint):
                        grammar.check()
            yield tokens

    def _obey(self, engine: Engine) -> bool:
        """Carries out what is in the inbox. Returns whether to go on."""
        with suppress(queue.Empty):
            # An idle wait still ends now and then, since signal handlers run only in this thread.
            order = self._inbox.get(block=not engine.busy, timeout=0.5)
            while order:
                order(engine)
                order = self._inbox.get_nowait()
            return False
        return True

    def _add(self, request: _Request, engine: Engine) -> None:
        if self.released:
            request.loop.call_soon_threadsafe(request.tokens.put_nowait, self.fault())
            return
        for job in request.jobs:
            constraint = iter(job.constraints).__next__ if job.constraints else None
            request.generations += engine.add(job.prompt, job.sampling, constraint)
        for choice, generation in enumerate(request.generations):
            self._replies[generation] = _Reply(request, choice, request.arrived)

    def _cancel(self, request: _Request, engine: Engine) -> None:
        for generation in request.generations:
            if self._replies.pop(generation, None):
                engine.cancel(generation)
                self._metrics.replies.labels("cancelled").inc()

    def _deliver(self, deltas: list[Delta]) -> None:
        now, sent = time.monotonic(), []
        for generation, reasoning, text in deltas:
            reply, place = self._replies[generation], len(generation.token_ids) - 1
            (self._metrics.next_token if place else self._metrics.first_token).observe(now - reply.last_token_at)
            reply.last_token_at = now
            sent.append(
                (reply.request, Token(reply.choice, generation, place, reasoning, text, generation.finish_reason))
            )
            if generation.finish_reason:
                del self._replies[generation]
                self._metrics.replies.labels(generation.finish_reason).inc()
        if sent:
            # One wake-up a step, since a server has one event loop.
            sent[0][0].loop.call_soon_threadsafe(_put_all, sent)


def _put_all(sent: list[tuple[_Request, Token]]) -> None:
    for request, token in sent:
        request.tokens.put_nowait(token)
