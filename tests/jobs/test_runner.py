"""What must not go silently wrong in `batch` and `evaluate`: edited data, a second job and a full disk."""

import errno
import io
import os
import shutil

import pytest
from etils import epath

from qwen3vl_jax.errors import DataChangedError
from qwen3vl_jax.jobs import job_runner as runner
from qwen3vl_jax.jobs.folder import RunFolder
from qwen3vl_jax.storage.hub import locate
from qwen3vl_jax.storage.tables.rows import Table
from tests.evaluation.files import predictions, read_json, write
from tests.jobs.demo_files import COLOUR, save

COLOURS = ("red", "green", "blue", "yellow")
GREEDY = ["--temperature", 0, "--presence-penalty", 0, "--max-new-tokens", 8]
both_commands = pytest.mark.parametrize("command", ["batch", "evaluate"])


@pytest.fixture
def table(tmp_path):
    """Both commands read it, and the demo model gets every row right."""
    rows = []
    for colour in COLOURS:
        content = [{"type": "image", "image": save(tmp_path / f"{colour}.png", colour).name}, COLOUR]
        rows.append({"id": colour, "messages": [{"role": "user", "content": content}], "answer": colour})
    return write(tmp_path / "rows.jsonl", rows)


def assert_all_answered(tmp_path):
    assert [line["response"] for line in predictions(tmp_path / "run")] == [f"{colour.title()}." for colour in COLOURS]


@both_commands
@pytest.mark.parametrize("edited_after", ["load", "run_replicas"])
def test_data_that_is_edited_meanwhile_stops_the_job(job, table, tmp_path, monkeypatch, command, edited_after):
    original, stage = table.read_text(), getattr(runner, edited_after)

    def then_edit(*arguments, **keywords):
        result = stage(*arguments, **keywords)
        before = table.stat()
        table.write_text(original.replace('"answer": "red"', '"answer": "tan"'))
        os.utime(table, ns=(before.st_atime_ns, before.st_mtime_ns))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(runner, edited_after, then_edit)
        status, said = job(command, table, *GREEDY)
    assert status == 2 and "rows.jsonl was changed while the job ran" in said
    assert not [*tmp_path.glob("run/predictions.jsonl*"), *tmp_path.glob("run/scores.json")]
    table.write_text(original)
    status, said = job(command, table, *GREEDY)
    assert status == 0 and f"{4 * (edited_after == 'load')} of 4 samples to do" in said
    assert_all_answered(tmp_path)
    assert command == "batch" or read_json(tmp_path / "run/scores.json")["score"] == 100


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json", ".parquet", ".xlsx"])
@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_table_of_any_format_gives_the_same_rows_or_fails(tmp_path, suffix, count):
    file = write(tmp_path / f"rows{suffix}", [{"question": "Why?"}] * 2)
    table = Table(epath.Path(file))
    rows = list(table)
    file.write_bytes(file.read_bytes())
    assert list(table) == rows
    write(file, [{"question": "Why?"}] * count) if count else file.write_bytes(b"")
    with pytest.raises(DataChangedError):
        list(table)


def test_evaluate_refuses_data_that_was_edited_between_two_starts(job, table):
    job("evaluate", table, *GREEDY, "--limit", 1)
    table.write_text(table.read_text().replace("circle", "square"))
    for flags in (GREEDY, ["--score-only"]):
        status, said = job("evaluate", table, *flags)
        assert status == 2 and "data_sha256" in said


@pytest.mark.parametrize("command", [["batch"], ["evaluate"], ["evaluate", "--score-only"]])
def test_a_job_is_refused_while_another_holds_the_output(job, table, tmp_path, command):
    with RunFolder(str(tmp_path / "run")).lock:
        claims = list(tmp_path.glob("run/lock/*.json"))
        status, said = job(command[0], table, *command[1:])
        assert status == 2 and "Another job" in said
        assert list(tmp_path.glob("run/*")) == [tmp_path / "run/lock"] and claims[0].exists()


@both_commands
@pytest.mark.parametrize(("name", "left"), [("run.json", 2), ("parts/", 2), ("predictions.jsonl", 0)])
def test_a_full_disk_gives_one_message_and_the_run_resumes(job, table, tmp_path, monkeypatch, command, name, left):
    class Full(io.FileIO):
        def write(self, data):
            super().write(data[:10])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job(command, table, *GREEDY, "--limit", 2)
    kind = type(epath.Path(tmp_path))
    real = kind.open

    def open_on_full_disk(path, mode="r", **keywords):
        is_full = "w" in mode and f"run/{name}" in str(path)
        return io.BufferedWriter(Full(path, "w")) if is_full else real(path, mode, **keywords)

    with monkeypatch.context() as patch:
        patch.setattr(kind, "open", open_on_full_disk)
        status, said = job(command, table, *GREEDY)
    assert status == 2 and said.count("Error") == 1 and "The disk is full. Make room" in said
    assert not list(tmp_path.rglob("*.tmp")) and len(predictions(tmp_path / "run")) == 2
    status, said = job(command, table, *GREEDY)
    assert status == 0 and f"{left} of 4 samples to do" in said
    assert_all_answered(tmp_path)


@both_commands
def test_check_lists_each_faulty_row_without_a_model(job, table, tmp_path, command):
    status, said = job(command, table, "--check", "--model", "nowhere")
    assert status == 0 and "All 4 samples can be read." in said
    (tmp_path / "green.png").write_bytes((tmp_path / "green.png").read_bytes()[:300])
    (tmp_path / "blue.png").unlink()
    lines = table.read_text().splitlines()
    table.write_text("\n".join([*lines, lines[0], "{"]))
    status, said = job(command, table, "--check", "--model", "nowhere")
    assert status == 2 and "4 of 6 samples cannot be read" in said and not (tmp_path / "run").exists()
    faults = [line.removeprefix(f"{table}, line ") for line in said.splitlines() if line.startswith(str(table))]
    for fault, number, cause in zip(faults, "2356", ["green.png", "blue.png", "is also at", "JSON"], strict=True):
        assert fault.startswith(number) and cause in fault


def test_a_run_with_an_unquantised_cache_is_not_continued_with_an_8bit_one(job, table):
    assert job("evaluate", table, *GREEDY, "--limit", 1)[0] == 0
    status, said = job("evaluate", table, *GREEDY, "--kv-cache-dtype", "int8")
    assert status == 2 and "kv_cache_dtype" in said


@pytest.mark.parametrize("flags", [["batch", "--check"], ["evaluate", "--check"], ["evaluate", "--score-only"]])
def test_what_needs_no_model_is_done_by_the_first_host_of_a_cluster_alone(job, table, monkeypatch, flags):
    job("evaluate", table, *GREEDY)
    slurm = {"JOB_ID": "1", "STEP_NODELIST": "127.0.0.1", "NTASKS": "2", "LOCALID": "0"}
    for host, does_it in [("0", True), ("1", False)]:
        for name, value in (slurm | {"PROCID": host}).items():
            monkeypatch.setenv(f"SLURM_{name}", value)
        status, said = job(flags[0], table, flags[1], "--coordinator", "auto")
        assert status == 0 and ("4 samples" in said) == does_it


@both_commands
@pytest.mark.parametrize("has_parts", [True, False])
def test_a_sample_whose_image_has_changed_is_done_again(job, table, tmp_path, command, has_parts):
    table.write_text(table.read_text().replace('"red.png"', f'"{(tmp_path / "red.png").as_uri()}"'))
    job(command, table, *GREEDY)
    for colour, score in [("blue", 50), ("red", 75)]:
        if not has_parts:
            shutil.rmtree(tmp_path / "run/parts")
        for name in ("red.png", "green.png"):
            save(tmp_path / name, colour)
        assert "2 of 4 samples to do" in job(command, table, *GREEDY)[1]
        assert [line["response"] for line in predictions(tmp_path / "run")[:2]] == [f"{colour.title()}."] * 2
        assert command == "batch" or read_json(tmp_path / "run/scores.json")["score"] == score
    assert "0 of 4 samples to do" in job(command, table, *GREEDY)[1]


def test_a_table_beside_other_images_does_not_get_the_saved_score(job, table, tmp_path):
    assert "100.00 of 100" in job("evaluate", table, *GREEDY)[1]
    for colour in COLOURS:
        save(tmp_path / f"other/{colour}.png", "purple")
    copy = shutil.copy(table, tmp_path / "other")
    status, said = job("evaluate", copy, "--score-only")
    assert status == 2 and "its media is not what the saved response is about" in said
    assert ": 0.00 of 100" in job("evaluate", copy, *GREEDY)[1]


def test_a_checkpoint_may_move_but_no_value_or_default_of_it_may_change(job, table, tmp_path):
    job("batch", table, *GREEDY)
    model = shutil.copytree(locate("demo"), tmp_path / "model")
    assert "0 of 4 samples to do" in job("batch", table, *GREEDY, "--model", model)[1]
    changes = {
        "generation_config.json": ("generation_config.json", lambda old: old.replace(b"false", b"true")),
        "weights": ("model.safetensors", lambda old: old[:-2] + bytes([old[-2] ^ 1, old[-1]])),
    }
    for setting, (name, change) in changes.items():
        (model / name).write_bytes(change(original := (model / name).read_bytes()))
        status, said = job("batch", table, *GREEDY, "--model", model)
        assert status == 2 and f"other settings: {setting} is" in said
        (model / name).write_bytes(original)
