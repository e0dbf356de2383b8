import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from qwen3vl_jax import load
from qwen3vl_jax.checkpoint.safetensors import FileTensor
from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.processing import Processor
from qwen3vl_jax.training.folder import TrainingFolder
from tests.checkpoints import SMALL_ENGINE
from tests.hosts import run_hosts, start_hosts, wait_for_hosts
from tests.training.rows import command, write_one_row, write_rows

SETTINGS = ["--steps", 24, "--batch-size", 6, "--learning-rate", 0.02, "--lora-rank", 2, "--freeze", "vision"]
SETTINGS += ["--validation-rows", 0, "--save-every", 4, "--mesh", "data=1", "--dtype", "float32"]


@pytest.fixture(scope="module")
def unbroken(checkpoint, tmp_path_factory):
    """The flags of a LoRA run that has been finished in `run` and exported to `tuned`, and their folder."""
    folder = tmp_path_factory.mktemp("training")
    flags = ["--model", checkpoint(), "--data", write_rows(folder), *SETTINGS]
    assert command("finetune", *flags, "--output", folder / "run") == 0
    assert command("export", folder / "run", folder / "tuned") == 0
    return flags, folder


def test_the_export_has_learnt_its_answers_and_left_the_frozen_part_alone(checkpoint, unbroken):
    _, folder = unbroken
    before, after = (load_file(model_folder / "model.safetensors") for model_folder in (checkpoint(), folder / "tuned"))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert {"model.visual.merger.linear_fc1.weight", "model.language_model.layers.3.mlp.up_proj.weight"} <= changed
    assert not any(".blocks." in name or "norm" in name for name in changed)
    exported, run = (load(folder / name, **SMALL_ENGINE, prefill_chunk=32) for name in ("tuned", "run"))
    assert exported.generate("Hello", temperature=0, max_new_tokens=8).text == "No."
    assert run.score("Hello", ["No."])[0] == pytest.approx(exported.score("Hello", ["No."])[0], abs=1e-5)


@pytest.mark.slow
def test_a_job_takes_a_runs_max_pixels_unless_it_began_without_them(unbroken, tmp_path):
    run, image = shutil.copytree(unbroken[1] / "run", tmp_path / "run"), str(unbroken[1] / "0.png")

    def prompt_tokens(output, rows):
        (tmp_path / "rows.jsonl").write_text(f"{json.dumps({'image': image, 'question': 'What?'})}\n" * rows)
        flags = ["--max-new-tokens", 1, "--max-num-seqs", 1, "--max-model-len", 256, "--mesh", "tensor=1"]
        assert command("batch", "--model", run, "--data", tmp_path / "rows.jsonl", "--output", output, *flags) == 0
        return [json.loads(line)["prompt_tokens"] for line in (output / "predictions.jsonl").read_text().splitlines()]

    (full,) = prompt_tokens(tmp_path / "earlier", 1)
    (run / "run.json").write_text(json.dumps(json.loads((run / "run.json").read_text()) | {"max_pixels": 2048}))
    assert prompt_tokens(tmp_path / "earlier", 2) == [full, full]
    assert prompt_tokens(tmp_path / "later", 1) == [full - 5]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(unbroken, tmp_path, capsys):
    flags, folder = unbroken
    script = [
        sys.executable,
        Path(__file__).parents[2] / "scripts/finetune.py",
        *map(str, flags),
        "--output",
        tmp_path / "run",
    ]
    with subprocess.Popen(script, stdout=subprocess.DEVNULL) as process:
        while not any((tmp_path / f"run/checkpoints/{step}").exists() for step in (4, 8)):
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert command("finetune", *flags, "--output", tmp_path / "run") == 0
    steps = [json.loads(line)["step"] for line in capsys.readouterr().out.splitlines()]
    assert steps[0] > 1
    assert steps[-1] == 24
    assert command("export", tmp_path / "run", tmp_path / "tuned") == 0
    assert (tmp_path / "tuned/model.safetensors").read_bytes() == (folder / "tuned/model.safetensors").read_bytes()


def test_other_settings_a_foreign_folder_and_a_newer_format_are_refused(unbroken, tmp_path, capsys):
    flags, folder = unbroken
    assert command("finetune", *flags, "--output", folder / "run", "--seed", 1) == 2
    assert "other seed" in capsys.readouterr().err
    assert command("finetune", *flags, "--output", folder) == 2
    assert "not an empty folder" in capsys.readouterr().err
    (tmp_path / "run.json").write_text('{"format_version": 3}')
    assert command("export", tmp_path, tmp_path / "out") == 2
    assert "format version 3" in capsys.readouterr().err


def test_a_row_with_a_missing_picture_is_named_and_a_validation_loss_is_reported(unbroken, tmp_path, capsys, caplog):
    data = write_rows(tmp_path, 9)
    (tmp_path / "3.png").unlink()
    flags = [*unbroken[0], "--data", data, "--output", tmp_path / "run", "--steps", 2, "--validation-rows", 2]
    assert command("finetune", *flags, "--max-unusable", 0.2) == 0
    first, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["held_out_loss"] is None
    assert 0 < last["held_out_loss"] < 10
    assert "rows.jsonl, line 4" in caplog.text


@pytest.fixture
def version_1(checkpoint, tmp_path):
    """The stored run of format version 1, which was trained in float32 with `SETTINGS`."""
    shutil.unpack_archive(Path(__file__).with_name("format_1.zip"), tmp_path / "run")
    (run := tmp_path / "run/run.json").write_text(
        json.dumps(json.loads(run.read_text()) | {"model": str(checkpoint())})
    )
    return run.parent


def test_dtype_auto_resumes_in_the_recorded_dtype_and_another_is_refused(unbroken, version_1, auto_is_bfloat16, capsys):
    run = version_1 / "run.json"
    run.write_text(json.dumps(json.loads(run.read_text()) | {"steps": 25}))
    flags = [*unbroken[0], "--steps", 25, "--output", version_1]
    assert command("finetune", *flags, "--dtype", "bfloat16") == 2
    assert "other dtype" in capsys.readouterr().err
    assert command("finetune", *flags, "--dtype", "auto") == 0
    assert [json.loads(line)["step"] for line in capsys.readouterr().out.splitlines()] == [25]
    assert json.loads(run.read_text())["dtype"] == "float32"


def test_a_recorded_dtype_binds_only_once_there_is_a_checkpoint(version_1):
    assert TrainingFolder(str(version_1)).resumed_settings()["dtype"] == "float32"
    shutil.rmtree(version_1 / "checkpoints")
    assert TrainingFolder(str(version_1)).resumed_settings() == {}


def test_a_finished_run_of_format_version_1_is_extended(unbroken, version_1, capsys):
    assert command("finetune", *unbroken[0], "--steps", 26, "--learning-rate", 1e-3, "--output", version_1) == 0
    assert [json.loads(line)["step"] for line in capsys.readouterr().out.splitlines()] == [25, 26]
    assert TrainingFolder(str(version_1)).settings()["first_step"] == 24


def test_a_run_that_began_without_inline_reasoning_resumes_without_it(checkpoint, tmp_path, monkeypatch, caplog):
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "No.", "reasoning_content": "Hm"}]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": turns}))
    run, decode = tmp_path / "run", Processor.from_folder(checkpoint()).tokenizer.decode
    flags = ["--model", checkpoint(), "--data", tmp_path / "rows.jsonl", *SETTINGS, "--output", run]
    targets = []

    def record_targets(self, *_):
        example = self.split.data[0]
        targets.append(decode(example.prompt.token_ids[example.is_target].tolist()))
        return iter(())

    monkeypatch.setattr("qwen3vl_jax.training.trainer.Trainer.from_setup", lambda *_, **__: None)
    monkeypatch.setattr("qwen3vl_jax.training.run.TrainingRun.take_steps", record_targets)
    assert command("finetune", *flags) == 0
    (run / "checkpoints/4").mkdir(parents=True)
    assert command("finetune", *flags) == 0
    assert "resumes without" not in caplog.text
    settings = json.loads((run / "run.json").read_text())
    del settings["inline_reasoning"]
    (run / "run.json").write_text(json.dumps(settings))
    assert command("finetune", *flags) == command("finetune", *flags) == 0
    assert targets == ["<think>\nHm\n</think>\n\nNo."] * 2 + ["No."] * 2
    assert "resumes without" in caplog.text


def test_a_run_of_format_version_1_still_exports(version_1, tmp_path):
    assert command("export", version_1, tmp_path / "tuned") == 0
    model = load(tmp_path / "tuned", **SMALL_ENGINE, prefill_chunk=32)
    assert model.generate("Hello", temperature=0, max_new_tokens=8).text == "No."


@pytest.mark.parametrize(
    ("gib", "advice"),
    [
        (72, "It would fit with --lora-rank 16, or on 4 such devices."),
        (15, "It would fit on 16 such devices, or on 32"),
    ],
)
def test_a_run_that_is_too_large_is_refused_from_the_config_alone(
    checkpoint, tmp_path, monkeypatch, capsys, gib, advice
):
    """The 8B's full fine-tuning holds 20 bytes for each of 8.77 billion parameters."""
    monkeypatch.setattr("qwen3vl_jax.runtime.memory.free_bytes", lambda mesh: gib << 30)
    processor = Processor.from_folder(checkpoint())
    processor.config = PRESETS["8B"]
    monkeypatch.setattr("qwen3vl_jax.training.setup.read_processor", lambda source: processor)
    flags = ["--model", checkpoint(), "--data", write_rows(tmp_path), "--mesh", "data=1", "--dtype", "bfloat16"]
    assert command("finetune", *flags, "--output", tmp_path / "run") == 2
    message = capsys.readouterr().err
    assert f"take 163.3 GiB of the {gib}.0 GiB" in message
    assert advice in message
    assert not (tmp_path / "run").exists()


def test_an_export_in_many_pieces_is_the_same_and_reads_the_base_once(checkpoint, unbroken, tmp_path, monkeypatch):
    _, folder = unbroken
    sizes, read = [], FileTensor.__getitem__

    def counted(tensor, region):
        sizes.append((values := read(tensor, region)).size)
        return values

    monkeypatch.setattr(FileTensor, "__getitem__", counted)
    fingerprint = json.loads((folder / "run/run.json").read_text())["base_weights"]
    monkeypatch.setattr("qwen3vl_jax.checkpoint.stored.StoredWeights.fingerprint", lambda _: fingerprint)
    monkeypatch.setattr("qwen3vl_jax.checkpoint.stored.PIECE_BYTES", 2**12)
    assert command("export", folder / "run", tmp_path) == 0
    whole, pieced = (load_file(model_folder / "model.safetensors") for model_folder in (folder / "tuned", tmp_path))
    assert len(sizes) > 2 * len(whole)
    assert sum(sizes) == sum(tensor.size for tensor in whole.values())
    for name in whole:
        np.testing.assert_allclose(pieced[name], whole[name], atol=1e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "message"), [("data=2", "Not all hosts see"), ("data=1", "leaves some of the hosts")])
def test_hosts_that_share_no_output_or_no_mesh_are_refused_before_training(unbroken, tmp_path, mesh, message):
    hosts = start_hosts("finetune.py", *([*unbroken[0], "--mesh", mesh, "--output", tmp_path / name] for name in "ab"))
    for host in hosts:
        assert message in host.communicate(timeout=600)[0]
        assert host.returncode == 2


@pytest.mark.slow
def test_sigterm_on_one_host_makes_all_save_and_end_and_all_leave_out_a_row_that_one_cannot_read(unbroken, tmp_path):
    flags = [*unbroken[0], "--mesh", "data=2", "--steps", 10**6, "--save-every", 10**6, "--output", tmp_path / "run"]
    flags += ["--max-unusable", 0.2]
    for name in "ab":
        (tmp_path / name).mkdir()
        write_rows(tmp_path / name)
    (tmp_path / "b/3.png").unlink()
    hosts = start_hosts("finetune.py", *([*flags, "--data", tmp_path / name / "rows.jsonl"] for name in "ab"))
    try:
        first = [json.loads(next(line for line in host.stdout if line.startswith("{"))) for host in hosts]
        hosts[1].terminate()
        printed = [host.communicate(timeout=600)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [(line["loss"], line["rows_left_out"]) for line in first] == [(first[0]["loss"], 1)] * 2
    assert [host.returncode for host in hosts] == [130, 130], printed
    (step,) = {re.search(r"Stopped after step (\d+)", output)[1] for output in printed}
    assert (tmp_path / "run/checkpoints" / step).is_dir()


@pytest.mark.slow
def test_two_hosts_save_the_best_and_the_latest_checkpoint_at_once_though_one_has_a_slow_disk(unbroken, tmp_path):
    flags = [*unbroken[0], "--data", write_rows(tmp_path, 9), "--validation-rows", 2, "--mesh", "data=2"]
    flags += ["--steps", 2, "--save-every", 1, "--output", tmp_path / "run"]
    printed = run_hosts(Path(__file__).with_name("slow_disk.py"), flags, flags)
    assert printed[1].count("The disk is slow.") == 4
    for name in ("best", "checkpoints"):
        assert [path.name for path in (tmp_path / "run" / name).iterdir()] == ["2"]


@pytest.mark.slow
def test_when_one_host_cannot_write_it_names_the_cause_and_all_end(unbroken, tmp_path):
    flags = [*unbroken[0], "--mesh", "data=2", "--save-every", 1, "--output", tmp_path / "run"]
    hosts = start_hosts(Path(__file__).with_name("full_disk.py"), flags, flags)
    printed = wait_for_hosts(hosts)
    assert "No space left on device" in printed[0]
    assert hosts[0].returncode == 2, printed
    assert hosts[1].returncode != 0


def test_a_run_that_could_use_no_row_fails_and_can_be_tried_again_in_another_way(unbroken, tmp_path, capsys):
    flags = [*unbroken[0], "--data", write_rows(tmp_path, 24), "--output", tmp_path / "run", "--steps", 2]
    assert command("finetune", *flags, "--save-every", 1, "--max-model-len", 4) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "6 of the 6 rows that were read" in err and "more than 5%" in err
    assert command("finetune", *flags) == 0
    assert [json.loads(line)["step"] for line in capsys.readouterr().out.splitlines()] == [1, 2]
    assert command("finetune", *flags) == 0


def test_a_base_that_has_changed_is_neither_exported_with_nor_trained_on(checkpoint, unbroken, tmp_path, capsys):
    flags, folder = unbroken
    shutil.copytree(folder / "run", tmp_path / "run")
    (run := tmp_path / "run/run.json").write_text(run.read_text().replace(str(checkpoint()), str(folder / "tuned")))
    assert command("export", tmp_path / "run", tmp_path / "out") == 2
    assert "has changed since" in capsys.readouterr().err
    assert command("finetune", *flags, "--model", folder / "tuned", "--output", tmp_path / "run") == 2
    assert "other base_weights" in capsys.readouterr().err


def test_a_folder_of_the_wrong_kind_is_named_for_what_it_is(unbroken, tmp_path, capsys):
    flags, folder = unbroken
    data, evaluation = write_one_row(tmp_path), tmp_path / "evaluation"
    shutil.copytree(Path(__file__).parents[1] / "evaluation/version_1", evaluation)
    for arguments, message in [
        (["generate", "--model", evaluation, "--prompt", "?"], "holds an evaluation"),
        (["evaluate", "--model", "demo", "--data", data, "--output", folder / "run"], "holds a fine-tuning run"),
        (["evaluate", "--model", "demo", "--data", data, "--output", folder / "tuned"], "holds config.json"),
        (["export", evaluation, tmp_path / "out"], "holds an evaluation"),
        (["finetune", *flags, "--output", evaluation], "holds an evaluation"),
    ]:
        assert command(*arguments) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_ctrl_c_saves_though_it_has_also_ended_whoever_read_the_output(unbroken, tmp_path):
    (process,) = start_hosts(
        "finetune.py", [*unbroken[0], "--steps", 10**6, "--save-every", 10**6, "--output", tmp_path]
    )
    try:
        next(line for line in process.stdout if line.startswith("{"))
        # Stopped, so that it meets the closed pipe and the signal together.
        process.send_signal(signal.SIGSTOP)
        process.stdout.close()
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        process.wait(600)
    finally:
        process.kill()
    assert [path for path in (tmp_path / "checkpoints").iterdir() if path.name.isdecimal()]


def test_a_second_run_is_refused_before_the_first_has_a_checkpoint(unbroken, tmp_path, capsys):
    with TrainingFolder(str(tmp_path)):
        record = shutil.copy(unbroken[1] / "run/run.json", tmp_path)
        assert command("finetune", *unbroken[0], "--lora-alpha", 32, "--output", tmp_path) == 2
    assert "Another job" in capsys.readouterr().err
    assert Path(record).read_bytes() == (unbroken[1] / "run/run.json").read_bytes()


def test_the_best_checkpoint_alone_binds_the_settings(unbroken, tmp_path, capsys):
    run = shutil.copytree(unbroken[1] / "run", tmp_path / "run")
    shutil.rmtree(run / "best")
    (run / "checkpoints").rename(run / "best")
    assert command("finetune", *unbroken[0], "--lora-alpha", 32, "--output", run) == 2
    assert "other lora_scale" in capsys.readouterr().err


def test_a_base_that_differs_in_its_last_value_is_another(checkpoint, unbroken, tmp_path, capsys):
    base, run = shutil.copytree(checkpoint(), tmp_path / "base"), shutil.copytree(unbroken[1] / "run", tmp_path / "run")
    (run / "run.json").write_text((run / "run.json").read_text().replace(str(checkpoint()), str(base)))
    assert command("export", run, tmp_path / "same", "--adapter") == 0
    tensors = load_file(base / "model.safetensors")
    tensors["model.language_model.layers.0.mlp.up_proj.weight"][-1, -1] += 1
    save_file(tensors, base / "model.safetensors")
    assert command("finetune", *unbroken[0], "--model", base, "--output", run) == 2
    assert "other base_weights" in capsys.readouterr().err
    assert command("export", run, tmp_path / "other", "--adapter") == 2
    assert "has changed since" in capsys.readouterr().err


def test_a_run_is_not_resumed_beside_other_images(unbroken, tmp_path, capsys):
    run = shutil.copytree(unbroken[1] / "run", tmp_path / "run")
    flags = [*unbroken[0], "--data", write_rows(tmp_path), "--output", run]
    assert command("finetune", *flags) == 0
    shutil.copy(tmp_path / "0.png", tmp_path / "3.png")
    assert command("finetune", *flags, "--steps", 25) == 2
    assert f"trained on other media than {tmp_path}/rows.jsonl, line 4 has now" in capsys.readouterr().err
    assert json.loads((run / "run.json").read_text())["steps"] == 24
