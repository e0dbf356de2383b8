"""A whole fine-tuning run. A step's conversations follow from the seed and its number, so resuming needs only that."""

import logging
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from qwen3vl_jax.errors import InputError
from qwen3vl_jax.training.data import Conversations, Example
from qwen3vl_jax.training.folder import RunFolder, restore, save
from qwen3vl_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


class Report(NamedTuple):
    step: int
    loss: float
    tokens_per_s: float
    held_out_loss: float | None
    """Taken whenever a checkpoint is saved."""


def train(
    trainer: Trainer,
    data: Conversations,
    folder: RunFolder,
    *,
    steps: int,
    batch_size: int,
    held_out: int,
    save_every: int,
    seed: int,
) -> Iterator[Report]:
    """A row whose media cannot be read, or that is too long, is named in a warning and left out of its step."""
    spare, rows = np.split(np.random.default_rng(seed).permutation(len(data)), [held_out])

    @lru_cache(2)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch + 1]).permutation(rows)

    def read(index: int) -> Example | None:
        try:
            return data[index]
        except InputError as error:
            log.warning("Leaving out %s", error)
            return None

    with ThreadPoolExecutor() as workers, folder.checkpoints() as checkpoints:

        def start_reading(step: int) -> Iterable[Example | None]:
            places = range(step * batch_size, (step + 1) * batch_size) if step < steps else ()
            return workers.map(read, [order(place // len(rows))[place % len(rows)] for place in places])

        first = restore(checkpoints, trainer)
        ahead, checks = start_reading(first), [each for each in workers.map(read, spare) if each]
        fruitless = 0
        for step in range(first + 1, steps + 1):
            start = time.perf_counter()
            examples, ahead = [each for each in ahead if each], start_reading(step)
            fruitless = 0 if examples else fruitless + batch_size
            if fruitless >= min(len(rows), 100):
                raise InputError(f"{fruitless} rows of {data.path} in a row could not be used. See the warnings above.")
            loss = trainer.step(examples)
            rate = sum(len(each.learnt) for each in examples) / (time.perf_counter() - start)
            if saving := step % save_every == 0 or step == steps:
                save(checkpoints, step, trainer)
            yield Report(step, loss, rate, trainer.loss(checks) if saving and checks else None)
