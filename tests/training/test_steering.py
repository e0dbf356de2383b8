"""What a run shows of itself, how it is continued, and how it fails."""

import json
import resource
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from qwen3vl_jax.checkpoint.runs import saved_checkpoint
from qwen3vl_jax.storage.files import absolute
from tests.training.rows import command

LORA = ["--lora-rank", 2, "--freeze", "vision", "--mesh", "data=1", "--dtype", "float32", "--batch-size", 2]


def write(path, *rows):
    path.write_text(json.dumps(list(rows)))
    return path


@pytest.fixture
def finetune(checkpoint, tmp_path):
    data = write(tmp_path / "rows.json", *({"instruction": text, "output": "No."} for text in ("Hello", "What?")))
    flags = ["finetune", "--model", checkpoint(), "--data", data, "--output", tmp_path / "run", *LORA]

    def run(*more):
        return command(*flags, *more)

    run.flags = flags
    return run


def history(tmp_path):
    return list(map(json.loads, (tmp_path / "run/history.jsonl").read_text().splitlines()))


def saved_step(folder):
    return int(saved_checkpoint(absolute(str(folder))).name)


def test_a_dry_run_shows_the_targets_and_the_faults_and_reads_no_weights(finetune, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("qwen3vl_jax.training.setup.open_source", None)
    rows = [{"instruction": "Hi\x1b[2J", "output": "No."}, {"instruction": "?", "output": "A.", "images": ["gone.png"]}]
    assert finetune("--data", write(tmp_path / "two.json", *rows), "--dry-run") == 2
    assert "1 of the 2 rows that were read" in capsys.readouterr().err
    assert finetune("--data", tmp_path / "two.json", "--dry-run", "--max-unusable", 0.5) == 0
    out = capsys.readouterr().out
    assert "Hi\\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦No.<|im_end|>⟧" in out
    for expected in ("1 usable rows", "left out: 1.", "two.json, item 2", "1 steps of 2 rows", "GiB a device"):
        assert expected in out
    assert not (tmp_path / "run").exists()


def test_a_run_whose_images_are_missing_is_refused_before_its_weights_load(finetune, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("qwen3vl_jax.training.setup.open_source", None)
    rows = [{"instruction": "?", "output": "A.", "images": ["gone.png"] * bool(number)} for number in range(18)]
    assert finetune("--data", write(tmp_path / "gone.json", *rows)) == 2
    assert "cannot be used, which is more than 5%" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_keeps_its_history_and_its_best_checkpoint_and_can_be_extended(finetune, tmp_path, capsys):
    # What helps with this row is learnt first. Then its own answer grows ever less likely.
    validation = write(tmp_path / "validation.json", {"instruction": "Hello", "output": "No!?"})
    flags = ["--eval-data", validation, "--save-every", 3, "--learning-rate", 0.02]
    assert finetune(*flags, "--steps", 18) == 0
    losses = {line["step"]: line["held_out_loss"] for line in history(tmp_path) if line["held_out_loss"]}
    best = min(losses, key=losses.get)
    assert list(losses) == list(range(0, 19, 3))
    assert 0 < best == saved_step(tmp_path / "run/best") < saved_step(tmp_path / "run") == 18
    assert f"lowest at step {best}" in capsys.readouterr().err
    for name, choice in {"best": ["--best"], "latest": []}.items():
        assert command("export", tmp_path / "run", tmp_path / name, "--adapter", *choice) == 0
    assert len({(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("best", "latest")}) == 2

    assert finetune(*flags, "--steps", 24, "--learning-rate", 0.003, "--warmup", 0.34) == 0
    assert [line["step"] for line in history(tmp_path)] == list(range(25))
    rates = [line["learning_rate"] for line in history(tmp_path)[19:]]
    assert rates[:3] == pytest.approx([0.001, 0.002, 0.003])
    assert rates[-1] < 0.001
    assert saved_step(tmp_path / "run/best") == best
    assert len(ElementTree.parse(tmp_path / "run/loss.svg").findall("{*}polyline")) == 2
    assert finetune(*flags, "--steps", 20) == 2


@pytest.mark.live
def test_tensorboard_reads_the_events(finetune, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert finetune("--steps", 2) == finetune("--steps", 3) == 0
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (x["step"], pytest.approx(x["loss"])) for x in history(tmp_path)
    ]


@pytest.mark.parametrize("rate", [1e12, pytest.param(1e3, marks=pytest.mark.slow)])
def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(finetune, tmp_path, capsys, rate):
    assert finetune("--steps", 1, "--save-every", 1, "--learning-rate", rate) == 2
    assert "No checkpoint was saved. Try a --learning-rate" in capsys.readouterr().err
    assert command("export", tmp_path / "run", tmp_path / "tuned") == 2
    assert finetune("--steps", 2) == 0
    assert finetune("--steps", 4, "--save-every", 1, "--learning-rate", rate) == 2
    assert "The checkpoint of step 2 is kept" in capsys.readouterr().err
    assert saved_step(tmp_path / "run") == 2
    assert finetune("--steps", 3) == 0


@pytest.mark.slow
def test_preferences_are_trained_with_dpo(finetune, tmp_path):
    pairs = [{"prompt": text, "chosen": "No.", "rejected": "A wall."} for text in ("Hello", "What?")]
    assert finetune("--data", write(tmp_path / "pairs.json", *pairs), "--steps", 6, "--learning-rate", 0.01) == 0
    first, *_, last = (line["loss"] for line in history(tmp_path))
    assert first == pytest.approx(np.log(2))
    assert last < 0.3


@pytest.mark.slow
def test_a_full_disk_ends_in_one_message_and_leaves_the_last_checkpoint_whole(finetune, tmp_path):
    assert finetune("--steps", 2) == 0
    # A limit on a file's size stands in for the full disk. It lets the small files through, and no checkpoint.
    limit = f"import resource, runpy; resource.setrlimit({resource.RLIMIT_FSIZE}, (12_000, 12_000))"
    limit += "; import jax; jax.config.update('jax_persistent_cache_min_compile_time_secs', 1e9)"
    script = [sys.executable, "-B", "-c", f"{limit}; runpy.run_module('qwen3vl_jax', run_name='__main__')"]
    ended = subprocess.run([*script, *map(str, finetune.flags), "--steps", "4"], capture_output=True, text=True)
    assert ended.returncode == 2, ended.stderr
    assert ended.stderr.count("The disk is full") == 1
    assert "Traceback" not in ended.stderr, ended.stderr
    assert saved_step(tmp_path / "run") == 2
    assert finetune("--steps", 4) == 0
