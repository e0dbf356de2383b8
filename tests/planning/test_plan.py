import re
from pathlib import Path

import pytest


def test_the_235b_on_v6e_32_needs_no_download(plan):
    result = plan("--model", "Qwen/Qwen3-VL-235B-A22B-Instruct", "--topology", "v6e-32", "--json")
    assert (result["fits"], result["compiled"], result["mesh"]) == (True, False, {"data": 1, "expert": 8, "tensor": 4})
    # 454.2 GB of experts over 32 chips, and nearly all of the other 17.1 GB over four.
    assert result["weight_bytes_per_device"] == pytest.approx(454.2e9 / 32 + 17.1e9 / 4, rel=0.01)
    assert result["kv_cache_tokens"] >= 1_500_000


def test_the_floor_of_the_8b_is_its_decoder_and_head_over_the_bandwidth(plan):
    floor = plan("--model", "8b", "--topology", "H100-1", "--json")["decode_floor_ms"]
    assert floor == pytest.approx(15.14e9 / 3350e6, rel=0.001)


def test_a_model_that_does_not_fit_is_told_the_smallest_slice_that_would(plan):
    result = plan("--model", "32B", "--topology", "v5litepod-4", "--json")
    assert (result["fits"], result["kv_cache_tokens"], result["smallest_that_fits"]) == (False, 0, "v5e-8")
    assert "v5e-8 would do" in plan("--model", "32B", "--topology", "v5e-4")
    assert plan("--model", "32B", "--topology", "v5e", "--json")["topology"] == "v5e-8"


@pytest.mark.parametrize(
    ("size", "topology", "context"), [("32B", "v6e-1", 16_384), ("8B", "l4-1", 65_536), ("235B-A22B", "h200-2", 65_536)]
)
def test_four_bits_fit_where_sixteen_do_not(plan, size, topology, context):
    flags = "--model", size, "--topology", topology, "--max-model-len", context, "--json"
    assert [plan(*flags, "--quantize", quantize)["fits"] for quantize in ("int4", "none")] == [True, False]


def test_a_context_that_the_cache_cannot_hold_does_not_fit(plan):
    assert not plan("--model", "8B", "--topology", "v6e-1", "--max-model-len", 262_144, "--json")["fits"]


def test_a_config_file_alone_is_enough_and_replicas_add_up(plan, checkpoint):
    one, four = (
        plan("--model", checkpoint() / "config.json", "--topology", "v5p-8", "--mesh", mesh, "--json")
        for mesh in ("tensor=1", "data=4")
    )
    assert four["kv_cache_tokens"] == 4 * one["kv_cache_tokens"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["v9-8"], "v6e"),
        (["v6e-12"], "v6e-16"),
        (["v6e-4", "--mesh", "tensor=8"], "tensor=4"),
        (["v6e", "--mesh", "tensor=2"], "--mesh"),
    ],
)
def test_an_unknown_slice_or_impossible_mesh_names_what_would_work(plan, arguments, message):
    assert message in plan("--model", "8B", "--topology", *arguments)


def test_the_table_of_slices_is_what_the_command_prints(plan):
    page = (Path(__file__).parents[2] / "docs/performance.md").read_text()
    rows = re.findall(r"^\| (\d+B\S*)(?:, (\w+))? \| (.*)", page, re.MULTILINE)
    assert len(rows) == 10
    for size, quantize, rest in rows:
        listed = rest.replace("|", " ").split()
        printed = plan("--model", size, "--topology", listed[0], "--quantize", quantize or "none").splitlines()[2]
        assert printed.replace("not compiled", "").replace("|", " ").split() == listed


def test_an_unknown_size_is_told_the_sizes(plan):
    assert "235B-A22B" in plan("--model", "235B")
