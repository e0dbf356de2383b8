"""`plan --data`: a job's tokens, and the floors of its time and cost."""

import json

import pytest

from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.processing import MediaOptions, Processor
from qwen3vl_jax.tools.planning.job_estimate import JobEstimate, PromptCost, floor_seconds
from qwen3vl_jax.tools.planning.plan import make_plan
from qwen3vl_jax.tools.planning.slices import find_slices
from tests.cases import CHATS, picture, user
from tests.jobs.demo_files import save


@pytest.fixture
def plan_job(plan, checkpoint, tmp_path):
    """Plans a file of these chats."""

    def run(chats, *flags, topology="v5e-4"):
        (data := tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
        return plan("--model", checkpoint(), "--topology", topology, "--data", data, *flags)

    return run


@pytest.fixture
def photo(tmp_path):
    def write(seed, height=320, width=480):
        picture(seed, height, width).save(path := tmp_path / f"{seed}.png")
        return {"type": "image", "image": str(path)}

    return write


@pytest.mark.parametrize("name", CHATS)
def test_a_measured_chat_has_the_tokens_and_grids_of_its_prompt(checkpoint, name):
    processor = Processor.from_folder(checkpoint())
    prompt, (token_ids, grids) = processor(CHATS[name]), processor.measure(CHATS[name])
    assert (token_ids.tolist(), grids) == (prompt.token_ids.tolist(), [[item.grid_thw] for item in prompt.media])


@pytest.mark.parametrize(
    ("flags", "max_pixels", "vision_tokens"), [([], None, 214), (["--max-pixels", 2**16], 2**16, 118)]
)
def test_a_small_jobs_tokens_are_the_processors(plan_job, checkpoint, photo, flags, max_pixels, vision_tokens):
    chats = [[user(photo(0), "What?")], [user("Hello")], [user("Read it.", photo(1, 256, 256))]]
    processor = Processor.from_folder(checkpoint()).with_defaults(MediaOptions(max_pixels=max_pixels))
    job = plan_job(chats, "--completion-tokens", 50, *flags, "--json")["job"]
    assert job["prompt_tokens"] == sum(len(processor(chat).token_ids) for chat in chats)
    assert (job["samples"], job["vision_tokens"], job["completion_tokens"]) == (3, vision_tokens, 150)


def test_a_picture_is_paid_for_once_by_successive_questions_but_not_by_another_of_its_size(plan_job, photo):
    same, other = (plan_job([[user(photo(0), "A")], [user(photo(seed), "B")]], "--json")["job"] for seed in (0, 1))
    assert same["prompt_tokens"] == other["prompt_tokens"]
    # The picture, and the marker that ends it.
    assert same["cached_prompt_tokens"] - other["cached_prompt_tokens"] == 10 * 15 + 1
    assert same["floor_seconds"] < 0.6 * other["floor_seconds"]


def test_a_large_job_is_estimated_from_all_parts_of_its_file(plan_job, checkpoint):
    chats = [[user("x" * (50 + number // 20))] for number in range(2000)]
    processor = Processor.from_folder(checkpoint())
    job = plan_job(chats, "--json")["job"]
    assert (job["samples"], job["measured_samples"]) == (2000, 256)
    # Three standard errors. The first 256 alone would give 38% too little.
    assert job["prompt_tokens"] == pytest.approx(sum(len(processor(chat).token_ids) for chat in chats), rel=0.045)


def test_unreadable_samples_are_counted_and_cost_nothing(plan_job):
    lost, sound = [user({"type": "image", "image": "lost.png"})], [user("Hello")]
    job, alone = (plan_job(chats, "--json")["job"] for chats in ([lost, sound], [sound]))
    assert (job["unreadable_samples"], job["prompt_tokens"]) == (1, alone["prompt_tokens"])
    assert "lost.png" in plan_job([lost])


def test_the_table_says_that_its_figures_are_floors_and_which_prompt_cannot_fit(plan_job):
    printed = plan_job([[user("x" * 300)]], "--max-model-len", 256)
    assert "chip-hours floor" in printed and "are floors" in printed and "--completion-tokens" in printed
    assert "too long for the context on v5e-4" in printed


@pytest.mark.parametrize(("topology", "chips"), [("v6e-8", 8), ("v5p-8", 4), ("tpu7x-8", 4), ("h100-2", 2)])
def test_chip_hours_count_chips_and_not_cores(plan_job, topology, chips):
    job = plan_job([[user("Hello")]], "--json", topology=topology)["job"]
    assert job["floor_chip_hours"] / job["floor_seconds"] == pytest.approx(chips / 3600)


# The 8B has 6.946e9 parameters in 36 layers of 32 heads, 0.622e9 in its head, and 147,456 cached bytes a token.
@pytest.mark.parametrize(
    ("completion_tokens", "seconds_a_sample"),
    [
        (1, (1000 * 2 * 6.946e9 + 2 * 0.622e9 + 2 * 1000**2 * 32 * 128 * 36) / 920e12),
        (2001, 2000 * (2 * 7.568e9 / 128 + 2000 * 147_456) / 1640e9),
    ],
)
def test_short_answers_are_bound_by_matmuls_and_long_ones_by_memory(completion_tokens, seconds_a_sample):
    workload = JobEstimate(10_000, [PromptCost(1000, 0, 0, [])], [], completion_tokens)
    for mesh in ({"data": 4, "expert": 1, "tensor": 1}, {"data": 1, "expert": 1, "tensor": 4}):
        plan = make_plan(PRESETS["8B"], find_slices("v6e-4")[0], mesh)
        assert floor_seconds(workload, plan) == pytest.approx(10_000 * seconds_a_sample / 4, rel=0.001)


@pytest.mark.parametrize(("flags", "samples"), [([], 2), (["--per-page"], 4)])
def test_a_batchs_folder_is_counted_by_file_or_by_page(plan, tmp_path, flags, samples):
    save(tmp_path / "scans/a.pdf", "red", "green", "blue")
    save(tmp_path / "scans/b.png", "red")
    command = ["--model", "demo", "--topology", "v5e-4", "--data", tmp_path / "scans", "--prompt", "Read it."]
    job = plan(*command, *flags, "--json")["job"]
    assert (job["samples"], job["vision_tokens"]) == (samples, 4 * 16)
