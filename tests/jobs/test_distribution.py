"""The distribution of samples, with replicas that are simulated a tick at a time."""

import random
from types import SimpleNamespace

import pytest

from qwen3vl_jax.jobs.distribution import LARGEST_GROUP, Groups, SampleDistributor
from qwen3vl_jax.runtime.peers import LocalCounters

SLOTS, LOW_WATER, HIGH_WATER = 16, 64, 96
"""As in `engine.feed`, a replica asks for samples in bursts."""


def samples(count, group=lambda number: None):
    rng = random.Random(0)
    return [SimpleNamespace(number=n, group=group(n), steps=rng.randint(5, 20)) for n in range(count)]


def simulate(work, ticks_per_step):
    """Each replica is a host, and advances `SLOTS` samples in a step. Returns the ticks, and what each one finished."""
    add, hosts = LocalCounters().add, range(len(ticks_per_step))
    distributors = [SampleDistributor(Groups(work), add, len(work), len(hosts), SLOTS) for _ in hosts]
    offers, held, finished, tick = list(map(iter, distributors)), [{} for _ in hosts], [[] for _ in hosts], 0
    while sum(map(len, finished)) < len(work):
        tick += 1
        assert tick < 100_000, "samples were lost"
        for host in (host for host in hosts if tick % ticks_per_step[host] == 0):
            room = HIGH_WATER if len(held[host]) <= LOW_WATER else 0
            while len(held[host]) < room and (sample := next(offers[host], None)):
                held[host][sample.number] = sample.steps
            for number in list(held[host])[:SLOTS]:
                held[host][number] -= 1
                if not held[host][number]:
                    del held[host][number]
                    finished[host].append(number)
                    distributors[host].finish_one()
    return tick, finished


@pytest.mark.parametrize("count", [1, 2, 17, 300])
@pytest.mark.parametrize("ticks_per_step", [[1], [1, 1], [3, 1, 7]])
def test_each_sample_goes_to_exactly_one_replica(count, ticks_per_step):
    _, finished = simulate(samples(count), ticks_per_step)
    assert sorted(number for taken in finished for number in taken) == list(range(count))


@pytest.mark.parametrize("ticks_per_step", [[1, 3], [3, 1], [1, 1, 1, 3]])
def test_a_replica_at_a_third_of_the_speed_costs_under_15_percent(ticks_per_step):
    work = samples(300 * len(ticks_per_step))
    ideal = simulate(work, [1])[0] / sum(1 / ticks for ticks in ticks_per_step)
    assert simulate(work, ticks_per_step)[0] < 1.15 * ideal


def test_a_small_job_is_spread_over_all_replicas():
    assert list(map(len, simulate(samples(8), [1] * 4)[1])) == [2] * 4


def test_samples_that_show_the_same_media_stay_together_up_to_a_limit():
    _, finished = simulate(samples(90, lambda number: f"video {number // 3}"), [1, 2])
    first, second = ({number // 3 for number in taken} for taken in finished)
    assert first and second and not first & second
    _, finished = simulate(samples(2 * LARGEST_GROUP, lambda number: "one video"), [1, 1])
    assert list(map(len, finished)) == [LARGEST_GROUP] * 2
