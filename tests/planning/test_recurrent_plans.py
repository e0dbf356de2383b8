"""Plans for Qwen3.5's sizes. Expected values are worked out from their published shapes, not with the package."""

import pytest

from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.config.presets import find_preset
from qwen3vl_jax.tools.planning.job_estimate import JobEstimate, PromptCost, floor_seconds
from qwen3vl_jax.tools.planning.plan import make_plan
from qwen3vl_jax.tools.planning.slices import find_slices

LAYERS, HEAD = 24.353e9, 248_320 * 5120
"""The 27B's parameters."""
STATE_BYTES = 48 * (48 * 128 * 128 * 4 + 3 * 10_240 * 2)


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("2b", "2B"),
        ("Qwen/Qwen3-VL-4B-Thinking-FP8", "4B"),
        ("3.5-2b", "3.5-2B"),
        ("27B", "3.5-27B"),
        ("Qwen/Qwen3.5-0.8B-Base", "3.5-0.8B"),
        ("qwen3.6-35b-a3b-fp8", "3.5-35B-A3B"),
        ("Qwen/Qwen3.8-27B", "3.5-27B"),
        ("Qwen/Qwen3-VL-27B-Instruct", None),
        ("3.6-2B", None),
        ("Qwen/Qwen3-8B", None),
        ("someone/Qwen3.5-27B", None),
    ],
)
def test_a_size_may_be_spelt_as_a_models_id(name, preset):
    assert find_preset(name) == preset


def test_an_unknown_size_of_a_release_is_told_the_sizes(plan):
    assert "3.5-397B-A17B" in plan("--model", "3.5-7B", "--topology", "h100-1")


def test_the_27b_on_one_h100_runs_as_many_sequences_as_their_states_allow(plan):
    flags = "--model", "Qwen/Qwen3.6-27B", "--topology", "h100-1"
    result = plan(*flags, "--json")
    assert (result["state_bytes_per_sequence"], result["max_num_seqs"]) == (STATE_BYTES, 40)
    assert result["kv_cache_bytes_per_device"] == 60 * STATE_BYTES + result["kv_cache_tokens"] * 16 * 2 * 4 * 256 * 2
    assert result["decode_floor_ms"] == pytest.approx((2 * (LAYERS + HEAD) + 2 * STATE_BYTES) / 3350e6, rel=0.001)
    assert plan(*flags).splitlines()[2].split()[-2] == "40"
    assert "lower --max-num-seqs" in plan(*flags, "--max-num-seqs", 200, "--json")["obstacle"]


@pytest.mark.parametrize(
    ("size", "topology", "tensor"), [("27B", "v6e-8", 4), ("27B", "v5e-8", 8), ("397B-A17B", "v6e-32", 8)]
)
def test_the_default_mesh_replicates_kv_heads_only_if_the_model_needs_the_room(plan, size, topology, tensor):
    result = plan("--model", size, "--topology", topology, "--json")
    assert (result["mesh"]["tensor"], result["max_model_len"] > 60_000) == (tensor, True)


@pytest.mark.parametrize("size", [size for size in PRESETS if size.startswith("3.5")])
def test_every_size_has_its_whole_context_on_sixteen_h100s(size):
    plan = make_plan(PRESETS[size], find_slices("h100-16")[0])
    assert (plan.sizes.max_model_len, plan.max_num_seqs) == (262_144, 128)


@pytest.mark.parametrize(
    ("completion_tokens", "seconds_a_sample"),
    [
        (1, (9000 * (2 * LAYERS + 48 * 6 * 48 * 128**2) + 2 * HEAD + 2 * 9000**2 * 24 * 256 * 16) / 989e12),
        (4001, 4000 * (2 * (LAYERS + HEAD) / 40 + 11_000 * 65_536 + 2 * STATE_BYTES) / 3350e9),
    ],
)
def test_a_jobs_floor_counts_attention_in_one_layer_of_four_and_the_states_traffic(completion_tokens, seconds_a_sample):
    workload = JobEstimate(1000, [PromptCost(9000, 0, 0, [])], [], completion_tokens)
    plan = make_plan(PRESETS["3.5-27B"], find_slices("h100-1")[0])
    assert floor_seconds(workload, plan) == pytest.approx(1000 * seconds_a_sample, rel=0.001)
