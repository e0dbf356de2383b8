"""Whole runs of a tiny model, with the official sampling, in this process and in several."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from qwen3vl_jax.cli.main import main
from qwen3vl_jax.evaluation.official_sampling import official_sampling
from qwen3vl_jax.evaluation.tasks import find_task
from qwen3vl_jax.jobs.folder import RunFolder
from qwen3vl_jax.jobs.predict import with_sample_seed
from qwen3vl_jax.processing import MediaOptions, Processor
from tests.checkpoints import poisoned_tensors, random_tensors, tiny_config, write_checkpoint
from tests.evaluation.files import b64, dataset, pets, png, predictions, read_json, saved_run, write
from tests.hosts import start_hosts
from tests.processing.samples import numbered_frames, write_video

ROOT = Path(__file__).parents[2]
PATIENCE = 600
COUNT, BROKEN, LATE = 12, 2, 9
# Few layers and one size of each bucket, since every process compiles.
CONFIG = tiny_config(text={"num_hidden_layers": 1}, vision={"depth": 1, "deepstack_visual_indexes": [0]})
SMALL = ["--prefill-chunk", "16", "--max-num-seqs", "2", "--max-model-len", "512", "--dtype", "float32"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), CONFIG)


def write_data(folder):
    folder.mkdir(exist_ok=True)
    rows = pets(COUNT)
    for row in rows:
        row["image"] = f"{row['index']}.png"
        (folder / row["image"]).write_bytes(b"torn" if row["index"] == BROKEN else png(row["index"], 64, 96))
    return write(folder / "pets.tsv", rows)


def flags(model, data, output):
    return [*map(str, ["--model", model, "--data", data, "--output", output]), "--max-new-tokens", "6", *SMALL]


def answers(output):
    """An error's text names a path, which differs between tests."""
    return [{**line, "error": "error" in line} for line in predictions(output)]


@pytest.fixture(scope="module")
def alone(model, tmp_path_factory):
    """The folder of a run by one process, with the data beside it."""
    folder = tmp_path_factory.mktemp("alone")
    with pytest.raises(SystemExit, match="0"):
        main(["evaluate", *flags(model, write_data(folder), folder / "run")])
    return folder / "run"


@pytest.fixture
def hosts():
    """Starts a process of one device for each list of flags."""
    started = []

    def start(*each_hosts_flags):
        started.extend(start_hosts("evaluate.py", *each_hosts_flags))
        return started[-len(each_hosts_flags) :]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(process, status=0):
    printed, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, printed
    return printed


def hold_back(data):
    """Makes one picture a pipe that nobody writes, so that the run stops short of it. Returns what undoes that."""
    file = data.parent / f"{LATE}.png"
    content = file.read_bytes()
    file.unlink()
    os.mkfifo(file)
    return lambda: (file.unlink(), file.write_bytes(content))


def wait_for(output, ids, processes):
    deadline = time.monotonic() + PATIENCE
    while not all(map(RunFolder(str(output)).predictions().get, ids)):
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.3)


def test_a_bad_sample_is_recorded_and_the_others_are_answered(alone):
    found = predictions(alone)
    assert [line["id"] for line in found] == [str(index) for index in range(COUNT)]
    assert "pets.tsv, line 4" in found[BROKEN]["error"] and "2.png: It is damaged" in found[BROKEN]["error"]
    assert len({line["response"] for line in found if "response" in line}) == COUNT - 1


def test_the_scores_hold_what_repeats_the_run(alone, model):
    scores = read_json(alone / "scores.json")
    official = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5, "seed": 3407}
    assert scores["settings"]["sampling"].items() >= (official | {"max_new_tokens": 6}).items()
    (attempt,) = scores["attempts"]
    assert attempt.items() >= {"model": str(model), "mesh": "tensor=1", "kernels": "xla", "context": 512}.items()
    assert (scores["scored"], scores["counts"]["failed"]) == (COUNT, 1) and "jax" in attempt["versions"]


@pytest.mark.slow
def test_two_replica_processes_share_the_samples_and_give_the_same_predictions(alone, model, hosts, tmp_path):
    first, second = map(finish, hosts(*[flags(model, write_data(tmp_path), tmp_path / "run")] * 2))
    assert answers(tmp_path / "run") == answers(alone)
    by_host = read_json(tmp_path / "run" / "scores.json")["attempts"][0]["samples_by_host"]
    assert sum(by_host) == COUNT and min(by_host) > 0
    assert "samples/s" in first and "95% interval" in first and "95% interval" not in second


@pytest.mark.slow
def test_one_model_over_two_processes_gives_the_same_predictions_and_fails_alike(alone, model, hosts, tmp_path):
    files = [write_data(tmp_path / name) for name in "ab"]
    (tmp_path / "a" / f"{BROKEN}.png").write_bytes(png())
    for process in hosts(*([*flags(model, data, tmp_path / "run"), "--mesh", "tensor=2"] for data in files)):
        finish(process)
    assert answers(tmp_path / "run") == answers(alone)
    assert "Another host could not read it" in predictions(tmp_path / "run")[BROKEN]["error"]
    assert read_json(tmp_path / "run" / "scores.json")["attempts"][0]["samples_by_host"] == [COUNT, 0]


@pytest.mark.slow
def test_a_killed_host_ends_the_job_and_it_resumes_on_fewer_hosts(alone, model, hosts, evaluate, tmp_path):
    data, output = write_data(tmp_path), tmp_path / "run"
    release = hold_back(data)
    first, second = hosts(*[[*flags(model, data, output), "--host-timeout", "15"]] * 2)
    # The two after the late sample may wait behind it, or go to the other host. The broken one is tried again.
    wait_for(output, range(LATE), [first, second])
    second.kill()
    assert "Error: Host 1 was lost" in finish(first, 2)
    release()
    status, printed = evaluate(*flags(model, data, output), "--mesh", "data=2", "--dtype", "auto")
    assert status == 0 and re.search(f": [234] of {COUNT} samples to do, on the mesh data=2", printed)
    assert answers(output) == answers(alone)


def test_sigterm_ends_a_run_with_a_message(model, hosts, tmp_path):
    hold_back(data := write_data(tmp_path))
    (process,) = hosts(flags(model, data, tmp_path / "run"))
    wait_for(tmp_path / "run", [BROKEN], [process])
    process.terminate()
    assert "Stopped by SIGTERM. What was finished is saved." in finish(process, 128 + signal.SIGTERM)


def test_a_second_sigterm_does_not_cut_the_saving_short():
    code = """
import signal
from qwen3vl_jax.runtime.peers import Peers

with Peers(60, lambda: (signal.raise_signal(signal.SIGTERM), print("saved", flush=True))):
    signal.raise_signal(signal.SIGTERM)
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (128 + signal.SIGTERM, "saved\n")


def test_the_examples_of_the_evaluation_page_run(model, evaluate, endpoint, tmp_path, monkeypatch):
    page = (ROOT / "docs/evaluation.md").read_text().replace("\\\n", "")
    page = page.replace("Qwen/Qwen3-VL-2B-Instruct", str(model)).replace("http://localhost:8000/v1", endpoint.url)
    answer, *_, judge, _ = map(shlex.split, re.findall(r"(?m)^(?:\w+=\S+ )?qwen3vl evaluate (.*)", page))
    (line,) = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    quick = ["--max-new-tokens", "2", "--max-pixels", str(64 * 96), *SMALL]

    write(tmp_path / "OCRBench.tsv", [{"index": 0, "question": "What?", "answer": "cat", "image": b64(0, 64, 96)}])
    status, printed = evaluate(*answer, *quick)
    assert status == 0 and "of 1000" in printed and "1 samples: 0 failed" in printed

    saved_run(tmp_path / "runs/mmmu", dataset(tmp_path / "MMMU_DEV_VAL.tsv", pets(1)), ["It barks"])
    assert "mmmu: 100.00 of 100" in evaluate(*judge)[1]

    (tmp_path / "cat.jpg").write_bytes(png())
    (sample,) = dataset(tmp_path / "chats.jsonl", [json.loads(line)])
    assert (sample.id, len(Processor.from_folder(model)(sample.messages()).media)) == ("q1", 1)


def test_hosts_that_do_not_share_the_output_folder_all_stop_and_say_so(model, hosts, tmp_path):
    data = write_data(tmp_path)
    for process in hosts(*(flags(model, data, tmp_path / name) for name in "ab")):
        assert "Give an --output that all hosts share" in finish(process, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--seed", "1"], "seed is 3407 there and 1 here"),
        (["--max-pixels", "5000"], "max_image_pixels is"),
        (["--dtype", "bfloat16"], "dtype is float32 there"),
        (["--task", "vqa"], "task is choice there"),
        (["--quantize", "int8"], "quantize is None there"),
    ],
)
def test_resuming_with_other_settings_is_refused_and_changes_nothing(alone, model, evaluate, change, message):
    before = {path: path.read_bytes() for path in alone.rglob("*.*")}
    status, printed = evaluate(*flags(model, alone.parent / "pets.tsv", alone), *change)
    assert status == 2 and message in printed
    assert {path: path.read_bytes() for path in alone.rglob("*.*")} == before


@pytest.fixture
def version_1(alone, model, tmp_path):
    """`version_1(**settings)` makes the stored float32 run one of `model`, and gives the flags that resume it."""

    def adopt(**settings):
        output = shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "run")
        run, ours = read_json(output / "run.json"), read_json(alone / "run.json")["settings"]
        run["settings"] |= {name: ours[name] for name in ("model_fingerprint", "sampling", "media")} | settings
        (output / "run.json").write_text(json.dumps(run))
        return [*flags(model, output / "pets.jsonl", output), "--dtype", "auto"]

    return adopt


def test_dtype_auto_resumes_in_the_recorded_dtype(version_1, auto_is_bfloat16, evaluate, tmp_path, caplog):
    status, printed = evaluate(*version_1())
    assert status == 0 and "1 of 3 samples to do" in printed
    scores = read_json(tmp_path / "run/scores.json")
    assert (scores["settings"]["dtype"], scores["counts"]["failed"]) == ("float32", 0)
    assert "int8 has changed" not in caplog.text and "rounding" not in json.dumps(scores["attempts"])


def test_a_run_without_speculative_tokens_resumes_with_them(version_1, evaluate, tmp_path):
    status, printed = evaluate(*version_1(), "--speculative-tokens", "3")
    assert status == 0 and "1 of 3 samples to do" in printed
    attempts = read_json(tmp_path / "run/scores.json")["attempts"]
    assert [attempt["limits"]["speculative_tokens"] for attempt in attempts if attempt["model"] != "tiny"] == [3]


def test_an_int8_run_of_an_earlier_rounding_resumes_with_a_note(version_1, evaluate, tmp_path, caplog):
    status, printed = evaluate(*version_1(quantize="int8"), "--quantize", "int8")
    assert status == 0 and "1 of 3 samples to do" in printed
    attempts = read_json(tmp_path / "run/scores.json")["attempts"]
    (resumed,) = (attempt for attempt in attempts if attempt["model"] != "tiny")
    assert "quantisation of --quantize int8 has changed" in resumed["note"] and resumed["note"] in caplog.text
    assert resumed["int8_rounding"] == 2
    assert [line["response"] for line in predictions(tmp_path / "run")[:2]] == ["B", "Let me"]
    assert RunFolder(str(tmp_path / "run")).first_version("int8_rounding") == 1


def test_an_int8_run_of_this_rounding_resumes_without_a_note(version_1, evaluate, tmp_path, caplog):
    """The earlier rounding left no response, so the run starts afresh."""
    command = [*version_1(quantize="int8"), "--quantize", "int8", "--dtype", "float32"]
    for name in ("parts", "attempts"):
        shutil.rmtree(tmp_path / "run" / name)
    assert [evaluate(*command, "--limit", limit)[0] for limit in (1, 2)] == [0, 0]
    attempts = read_json(tmp_path / "run/scores.json")["attempts"]
    assert [(attempt["int8_rounding"], attempt.get("note")) for attempt in attempts] == [(2, None)] * 2
    assert "int8 has changed" not in caplog.text


def test_a_model_is_known_by_its_weights_and_not_by_its_path(alone, model, evaluate, tmp_path):
    output = shutil.copytree(alone, tmp_path / "run")
    command = [*flags(shutil.copytree(model, tmp_path / "moved"), alone.parent / "pets.tsv", output), "--limit", "2"]
    status, printed = evaluate(*command)
    assert status == 0 and "0 of 2 samples to do" in printed and len(predictions(output)) == 2
    tensors = random_tensors(CONFIG)
    tensors["model.language_model.layers.0.self_attn.v_proj.weight"] *= 1.01
    write_checkpoint(tmp_path / "moved", CONFIG, tensors)
    status, printed = evaluate(*command)
    assert status == 2 and "model_fingerprint is" in printed


def test_conversations_without_answers_are_batch_inference_and_failures_are_tried_again(model, evaluate, tmp_path):
    chats = [["Hello"], [{"type": "image", "image": "late.png"}, "What is this?"]]
    data = write(tmp_path / "chats.jsonl", [{"messages": [{"role": "user", "content": content}]} for content in chats])
    status, printed = evaluate(*flags(model, data, tmp_path / "run"))
    assert status == 0 and "no answers to score\n2 samples: 1 failed" in printed
    (tmp_path / "late.png").write_bytes(png(0, 64, 96))
    assert "1 of 2 samples to do" in evaluate(*flags(model, data, tmp_path / "run"))[1]
    assert [(line["id"], "response" in line) for line in predictions(tmp_path / "run")] == [(0, True), (1, True)]


def test_a_conversations_tools_reach_the_prompt(model, evaluate, tmp_path):
    row = {"messages": [{"role": "user", "content": "Hello"}]}
    data = write(tmp_path / "chats.jsonl", [row, {**row, "tools": [{"type": "function", "function": {"name": "f"}}]}])
    assert evaluate(*flags(model, data, tmp_path / "run"))[0] == 0
    plain, with_tools = predictions(tmp_path / "run")
    assert with_tools["prompt_tokens"] > plain["prompt_tokens"]


def test_a_thinking_checkpoint_gets_its_own_sampling_and_each_sample_its_own_seed(checkpoint):
    sampling = official_sampling(Processor.from_folder(checkpoint("thinking")))
    assert (sampling.temperature, sampling.top_p, sampling.presence_penalty, sampling.max_new_tokens) == (
        0.6,
        0.95,
        0,
        40960,
    )
    assert with_sample_seed(sampling, 1) == with_sample_seed(sampling, "1") != with_sample_seed(sampling, 2)


def test_a_tasks_budget_replaces_the_checkpoints_and_gives_way_to_the_users(model):
    def processor(task, **flags):
        return Processor.from_folder(model).with_defaults(find_task(task).media).with_defaults(MediaOptions(**flags))

    assert [processor("mmmu").count_image_tokens(side, side) for side in (100, 4000)] == [32**2, 62**2]
    assert processor("mmmu").max_image_tokens == 3920
    assert processor("mmmu", max_pixels=64 * 64).count_image_tokens(100, 100) == 4
    # An hour gives 512 frames of 288 x 160, and ten seconds 20 of 832 x 448.
    clips = [processor("videomme").count_video_tokens(30 * s, 720, 1280, source_fps=30) for s in (3600, 10)]
    assert clips == [256 * 9 * 5, 10 * 26 * 14]


def test_video_mme_is_answered_from_a_table_beside_its_videos(model, evaluate, tmp_path):
    write_video(tmp_path / "abc.mp4", numbered_frames(4))
    row = {"videoID": "abc", "options": ["A. Me.", "B. You."], "answer": "B", "duration": "short"}
    data = write(tmp_path / "test.parquet", [{**row, "question_id": f"001-{i}", "question": "Who?"} for i in (1, 2)])
    assert evaluate(*flags(model, data, tmp_path / "run"))[0] == 0
    scores = read_json(tmp_path / "run" / "scores.json")
    assert (scores["task"], scores["counts"]["failed"], scores["by"]["duration"]["short"]["scored"]) == (
        "videomme",
        0,
        2,
    )
    assert scores["settings"]["media"]["max_frames"] == 512


def test_a_sample_with_nan_logits_is_an_error_line(evaluate, tmp_path):
    model = write_checkpoint(tmp_path / "model", CONFIG, poisoned_tensors(CONFIG))
    data = tmp_path / "rows.jsonl"
    rows = [
        {"id": str(i), "messages": [{"role": "user", "content": text}], "answer": "a"} for i, text in enumerate("a~b")
    ]
    data.write_text("\n".join(map(json.dumps, rows)))
    evaluate(*flags(model, data, tmp_path / "run"), "--mesh", "tensor=1", "--temperature", "0")
    lines = predictions(tmp_path / "run")
    assert ["response" in line for line in lines] == [True, False, True]
    assert "NaN or infinite" in lines[1]["error"]
