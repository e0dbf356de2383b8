from dataclasses import dataclass, field
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from qwen3vl_jax.config import Config
from qwen3vl_jax.engine.sizes import Limits
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.jobs import replica_meshes as replicas
from qwen3vl_jax.sharding import make_mesh
from tests.checkpoints import tiny_config

# The 8B's decoder: 14 GiB of weights, and 9 GiB of cache for the wanted context.
TEXT = {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 151936}
TEXT |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262144}
CONFIG = Config.from_dict(tiny_config(text=TEXT, rope={"mrope_section": [24, 20, 20]}))


@dataclass(frozen=True)
class Device:
    id: int
    process_index: int
    platform: str = field(default="gpu")


@pytest.fixture
def layout(monkeypatch):
    """The ids of each replica's devices, on two hosts of four."""

    def placed(shape, devices):
        mesh = make_mesh(shape, jax.devices())
        return SimpleNamespace(mesh=mesh, ids=[device.id for device in devices])

    monkeypatch.setattr(replicas, "make_mesh", placed)
    layout = replicas.WeightLayout
    monkeypatch.setattr(
        replicas, "WeightLayout", lambda config, at, *more, **named: layout(config, at.mesh, *more, **named)
    )

    def find(mesh=None, gib=80, platform="gpu"):
        devices = [Device(index, index // 4, platform) for index in range(8)]
        needs = replicas.Needs(CONFIG, "auto", Limits(), 1024)
        return [replica.ids for replica in replicas.replica_meshes(needs, devices, mesh, gib << 30)]

    return find


@pytest.mark.parametrize(("gib", "size"), [(40, 1), (32, 2), (16, 4), (9, 4), (8, 8), (5, 8)])
def test_replicas_are_the_smallest_that_have_a_roomy_cache_and_span_hosts_only_if_they_must(layout, gib, size):
    assert layout(gib=gib) == np.arange(8).reshape(-1, size).tolist()


def test_a_cpu_host_runs_one_replica(layout):
    assert layout(platform="cpu") == [[0], [4]]


def test_a_given_mesh_is_spread_evenly_over_the_hosts(layout):
    assert layout("data=4") == [[0], [1], [4], [5]]
    assert layout("data=2,tensor=2") == [[0, 1], [4, 5]]
    assert layout("tensor=4") == [[0, 1, 4, 5]]
    with pytest.raises(SetupError, match="data=3 does not divide evenly over 2 hosts"):
        layout("data=3")
