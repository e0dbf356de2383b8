"""`evaluate` with several models and data sets, with tiny models, in this process and in two."""

import json
import shutil

import pytest

from qwen3vl_jax.cli.main import main
from qwen3vl_jax.engine.runner import Runner
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.evaluation.grid import _expand_models
from qwen3vl_jax.evaluation.grid_folder import GridFolder
from qwen3vl_jax.jobs import job_runner
from qwen3vl_jax.weights.layout import WeightLayout
from tests.checkpoints import random_tensors, tiny_config, write_checkpoint
from tests.evaluation.files import pets, predictions, read_json, write
from tests.hosts import run_hosts
from tests.tokenizer import TOKEN_IDS

CONFIG = tiny_config(text={"num_hidden_layers": 1}, vision={"depth": 1, "deepstack_visual_indexes": [0]})
# One bucket for each step, so that the first pair compiles all that any pair needs.
SMALL = [
    "--prefill-chunk",
    16,
    "--max-num-seqs",
    1,
    "--max-model-len",
    256,
    "--dtype",
    "float32",
    "--max-new-tokens",
    4,
]


def questions(path, *texts):
    return write(path, [{"messages": [{"role": "user", "content": text}], "answer": "a"} for text in texts])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """`other` has the shapes of `first`, but its own weights, chat template, stop tokens and default sampling."""
    folder = tmp_path_factory.mktemp("grid")
    write_checkpoint(folder / "first", CONFIG)
    tensors = {name: values[::-1].copy() for name, values in random_tensors(CONFIG).items()}
    write_checkpoint(folder / "other", CONFIG, tensors, thinking=True)
    generation = {"do_sample": True, "min_p": 0.9, "eos_token_id": [TOKEN_IDS["<|im_end|>"], 7]}
    (folder / "other/generation_config.json").write_text(json.dumps(generation))
    shutil.copytree(folder / "first", folder / "torn")
    (folder / "torn/model.safetensors").write_bytes((folder / "first/model.safetensors").read_bytes()[:-100])
    questions(folder / "a.jsonl", "One", "Two", "Three")
    questions(folder / "b.jsonl", "Four", "Five")
    questions(folder / "unreadable.jsonl", [{"type": "image", "image": "missing.png"}])
    return folder


@pytest.fixture
def qwen3vl(files, tmp_path, monkeypatch, capsys):
    """Runs `evaluate` beside the files, into `tmp_path / "grid"`. Returns the exit status and all that it printed."""
    monkeypatch.chdir(files)

    def run(arguments, output="grid"):
        with pytest.raises(SystemExit) as end:
            main(["evaluate", *arguments.split(), *map(str, [*SMALL, "--output", tmp_path / output])])
        return end.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def loads(monkeypatch):
    """The layout of each set of weights that is put on the devices."""
    layouts, load = [], WeightLayout.load
    monkeypatch.setattr(WeightLayout, "load", lambda self, *rest: (layouts.append(self), load(self, *rest))[1])
    return layouts


def results(folder):
    return {(result["model"], result["data"]): result for result in read_json(folder / "results.json")}


def test_checkpoints_of_one_shape_load_once_compile_once_and_answer_as_alone(
    qwen3vl, tmp_path, loads, compilations, monkeypatch
):
    first, swapped, load, start_model = [], [], job_runner.load, job_runner.start_model

    def load_first(*arguments, **keywords):
        first.append(load(*arguments, **keywords))
        return first[-1]

    def swap(*arguments):
        assert first[0].engine.released
        compilations.clear()
        swapped.append(start_model(*arguments))
        return swapped[0]

    monkeypatch.setattr(job_runner, "load", load_first)
    monkeypatch.setattr(job_runner, "start_model", swap)
    status, printed = qwen3vl("--model first --model other --data a.jsonl --data b.jsonl")
    assert status == 0 and len(loads) == 2 and len(swapped) == 1 and compilations == []
    assert 7 in swapped[0].engine.stop_token_ids
    assert "Sampling of other: " in printed and "temperature 0.6" in printed
    found = results(tmp_path / "grid")
    assert [result["run"] for result in found.values()] == ["first/a", "first/b", "other/a", "other/b"]
    assert qwen3vl("--model other --data b.jsonl", output="alone")[0] == 0
    assert predictions(tmp_path / "grid/other/b") == predictions(tmp_path / "alone")
    assert "reasoning" in predictions(tmp_path / "alone")[0]

    loads.clear()
    status, printed = qwen3vl("--model other first --data b.jsonl a.jsonl")
    assert status == 0 and printed.count(": 0 of ") == 4 and not loads and results(tmp_path / "grid") == found
    status, printed = qwen3vl("--model first other --data a.jsonl --seed 1")
    assert status == 2 and "seed is 3407 there and 1 here" in printed and results(tmp_path / "grid") == found
    assert qwen3vl("--model first --data a.jsonl")[0] == 0 and not loads
    assert qwen3vl("--data a.jsonl --check")[0] == 0


def test_a_failing_pair_loses_no_other_and_a_model_of_another_shape_gets_its_own_programs(qwen3vl, tmp_path, loads):
    small = tiny_config(tied=True, text={"num_hidden_layers": 1}, vision={"depth": 1, "deepstack_visual_indexes": [0]})
    tied = str(write_checkpoint(tmp_path / "tied", small))
    status, printed = qwen3vl(f"--model torn first {tied} --data unreadable.jsonl b.jsonl")
    assert status == 2 and "4 of 6 pairs failed" in printed
    assert [layout.config.text.tie_embeddings for layout in loads] == [False, True]
    found = results(tmp_path / "grid")
    assert [pair for pair in found if found[pair]["score"] is not None] == [("first", "b.jsonl"), (tied, "b.jsonl")]
    assert "model.safetensors" in found["torn", "b.jsonl"]["error"]
    assert "missing.png" in found["first", "unreadable.jsonl"]["error"]
    assert not list(tmp_path.glob("grid/**/lock"))

    lines = [line | {"response": "a"} for line in predictions(tmp_path / "grid/first/b")]
    write(tmp_path / "grid/first/b/predictions.jsonl", lines)
    qwen3vl("--data b.jsonl --score-only")
    assert results(tmp_path / "grid")["first", "b.jsonl"]["score"] == 100 and len(loads) == 2
    assert results(tmp_path / "grid")["torn", "unreadable.jsonl"] == found["torn", "unreadable.jsonl"]


def test_the_pair_after_a_device_error_gets_a_new_engine(qwen3vl, tmp_path, monkeypatch):
    runners, run = [], Runner.run

    def run_unless_first(runner, plans):
        runners.append(runner)
        if runner is runners[0]:
            raise RuntimeError("The device has failed.")
        return run(runner, plans)

    monkeypatch.setattr(Runner, "run", run_unless_first)
    status, printed = qwen3vl("--model first --data a.jsonl b.jsonl")
    assert status == 2 and "1 of 2 pairs failed" in printed
    assert results(tmp_path / "grid")["first", "b.jsonl"]["score"] is not None


def test_the_engine_is_sized_for_the_largest_budget_of_all_pairs(qwen3vl, tmp_path, monkeypatch):
    def load(folder, processor, **keywords):
        raise SetupError(f"Sized for {processor.max_image_tokens} tokens.")

    monkeypatch.setattr(job_runner, "load", load)
    mmmu = write(tmp_path / "MMMU_DEV_VAL.tsv", pets(1))
    assert "Sized for 256 tokens" in qwen3vl("--model first --data a.jsonl", output="alone")[1]
    qwen3vl(f"--model first --data a.jsonl {mmmu}")
    assert [result["error"] for result in results(tmp_path / "grid").values()] == ["Sized for 3920 tokens."] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model first nowhere --data a.jsonl", "nowhere is neither a folder"),
        ("--model first nowhere/* --data a.jsonl", "No file matches"),
        ("--model first --data a.jsonl missing.csv", "missing.csv"),
        ("--model first --data a.jsonl twice.jsonl", "is also at"),
        ("--model first other --data a.jsonl --mesh tensor=7", "tensor=7"),
        ("--data a.jsonl b.jsonl --responses r.jsonl", "one --data"),
        ("--data a.jsonl b.jsonl --score-only", "holds no runs on a.jsonl"),
    ],
)
def test_bad_input_is_refused_before_any_model_is_loaded(qwen3vl, files, tmp_path, loads, arguments, message):
    write(files / "twice.jsonl", [{"id": 1, "question": "Why?", "answer": "a"}] * 2)
    status, printed = qwen3vl(arguments)
    assert status == 2 and message in printed and not loads and not (tmp_path / "grid").exists()


def test_a_runs_checkpoints_come_in_the_order_of_their_steps_without_one_that_is_being_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("100", "20", "3", "200.orbax-checkpoint-tmp"):
        (tmp_path / "run/checkpoints" / name).mkdir(parents=True)
    expected = ["z", *(f"run/checkpoints/{step}" for step in (3, 20, 100)), "a"]
    assert _expand_models(["z", "run/checkpoints/*", "a"]) == expected
    assert _expand_models(["z", "run/checkpoints/100", "a", "run/checkpoints/20", "run/checkpoints/3"]) == expected


def test_namesakes_get_their_own_folders_and_keep_them(tmp_path):
    folder = GridFolder(str(tmp_path))

    def runs(models, data=("test.csv",)):
        folder.write_json("run.json", record := folder.lay_out(models, data))
        return [pair["run"] for pair in record["pairs"]]

    assert runs(["/a/final", "/b/Final", "/a/../a/final/"]) == ["final/test", "b-final/test"]
    assert runs(["/moved/final"]) == ["final/test"]
    assert runs(["/moved/final", "/b/Final", "/a/final"]) == ["moved-final/test", "b-final/test", "final/test"]
    assert runs(["/r/checkpoints/10", "/lock", ".."], ["/d/test-*.parquet"]) == [
        f"{model}/d-test" for model in ("r-10", "lock-2", "unnamed")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["data=2", "tensor=2"])
def test_two_hosts_go_on_after_a_pair_that_fails_on_one_of_them(qwen3vl, files, tmp_path, mesh):
    def flags(host):
        # Only host 1's copy of this model is damaged.
        copy = shutil.copytree(files / ("first", "torn")[host], tmp_path / f"{host}/copy")
        models = ["--model", files / "first", copy, files / "other"]
        data = ["--data", files / "unreadable.jsonl", files / "a.jsonl"]
        return [*models, *data, *SMALL, "--mesh", mesh, "--output", tmp_path / "pod"]

    for printed in run_hosts("evaluate.py", flags(0), flags(1), status=2):
        assert "4 of 6 pairs failed" in printed and "a.jsonl: Host 1: " in printed
    assert qwen3vl("--model first other --data a.jsonl")[0] == 0
    for run in ("first/a", "other/a"):
        assert predictions(tmp_path / "pod" / run) == predictions(tmp_path / "grid" / run)


@pytest.mark.slow
def test_the_other_hosts_stay_until_host_0_has_scored(files, tmp_path):
    script = tmp_path / "host.py"
    script.write_text("""
import jax
from qwen3vl_jax.cli.main import main
from qwen3vl_jax.evaluation import job

def finish(self):
    raise job.InputError(f"Scored with the hosts joined: {jax.distributed.is_initialized()}.")

job.EvaluationJob.finish = finish
main()
""")
    flags = ["evaluate", "--model", files / "first", "--data", files / "b.jsonl", *SMALL, "--output", tmp_path / "run"]
    for printed in run_hosts(script, flags, flags, status=2):
        assert "Scored with the hosts joined: True." in printed
