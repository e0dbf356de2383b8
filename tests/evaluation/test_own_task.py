"""`--task FILE.py:NAME`, with the examples of docs/evaluation.md."""

import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from qwen3vl_jax.errors import InputError
from qwen3vl_jax.evaluation import find_task
from qwen3vl_jax.evaluation.custom_task import prompt_digest, why_response_is_stale
from qwen3vl_jax.evaluation.dataset import Dataset
from qwen3vl_jax.evaluation.tasks import TASKS
from qwen3vl_jax.processing.text.messages import user_turn
from tests.checkpoints import write_checkpoint
from tests.evaluation.files import b64, png, predictions, write
from tests.evaluation.test_job import CONFIG, SMALL

PAGE = (Path(__file__).parents[2] / "docs/evaluation.md").read_text()
(SOURCE,), (TABLE,) = (re.findall(rf"(?s)```{kind}\n(.*?)```", PAGE) for kind in ("python", "csv"))
REFERENCE = (Path(__file__).parents[2] / "docs/evaluation-reference.md").read_text()
_, CHECK, *_, RUN = map(shlex.split, re.findall(r"(?m)^qwen3vl evaluate (.*)", PAGE))
TASK = "counting.py:COUNTING"
ARGUMENTS = ("--data", "shelves.csv", "--output", "runs/shelves")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("counting.py").write_text(SOURCE)
    write(Path("shelves.csv"), [{"id": i, "image": b64(i), "Object": "cups", "count": 4} for i in range(3)])


def edit(old, new):
    source = Path("counting.py").read_text()
    assert old in source
    Path("counting.py").write_text(source.replace(old, new))


def score_responses(evaluate):
    write(Path("theirs.jsonl"), [{"id": i, "response": text} for i, text in enumerate(["5 cups", "9", "Many."])])
    return evaluate(*ARGUMENTS, "--task", TASK, "--responses", "theirs.jsonl")


def test_the_page_lists_every_task_and_its_table_passes_the_check(evaluate):
    assert [task.name for task in TASKS if f"`{task.name}`" not in REFERENCE] == []
    Path("questions.csv").write_text(TABLE)
    for name in ("photo.jpg", "street.jpg"):
        Path(name).write_bytes(png())
    status, printed = evaluate(*CHECK)
    assert status == 0 and "Task vqa: All 2 samples" in printed


@pytest.mark.slow
def test_a_run_resumes_until_its_prompt_changes(evaluate, tmp_path):
    model = write_checkpoint(tmp_path / "model", CONFIG)
    run = [model if word.startswith("Qwen/") else word for word in RUN] + [*SMALL, "--max-new-tokens", "2"]
    run += ["--max-pixels", "4096"]
    assert evaluate(*run, "--limit", "1")[0] == 0
    (first,) = predictions(Path("runs/shelves"))
    status, printed = evaluate(*run)
    assert status == 0 and "counting: " in printed and "3 samples: 0 failed" in printed
    assert predictions(Path("runs/shelves"))[0] == first

    edit("Answer in digits.", "Be brief.")
    status, printed = evaluate(*run)
    assert status == 2 and "line 2: the task's prompt has changed" in printed
    status, printed = evaluate(*ARGUMENTS, "--task", TASK, "--score-only")
    assert status == 0 and "Responses to an earlier prompt: 3." in printed


def test_responses_are_scored_and_scored_again_by_a_changed_metric(evaluate):
    status, printed = score_responses(evaluate)
    assert status == 0 and "counting: 33.33 of 100" in printed and "1 unparsed" in printed
    assert [line["extracted"] for line in predictions(Path("runs/shelves"))] == ["5", "9", None]
    edit("<= 1", "<= 5")
    assert "counting: 66.67 of 100" in evaluate(*ARGUMENTS, "--task", TASK, "--score-only")[1]
    status, printed = evaluate(*ARGUMENTS, "--score-only")
    assert status == 2 and "give --task FILE.py:NAME" in printed


@pytest.mark.parametrize(
    ("result", "message"), [("1 / 0", r"counting\.py, line 14: ZeroDivisionError"), ("100", "a score from 0 to 1")]
)
def test_a_faulty_metric_is_named_and_loses_no_response(evaluate, result, message):
    edit("return Grade(found[0], abs", f"return {result}  # ")
    status, printed = score_responses(evaluate)
    assert status == 2 and re.search(message, printed)
    Path("counting.py").write_text(SOURCE)
    assert "counting: 33.33 of 100" in evaluate(*ARGUMENTS, "--task", TASK, "--score-only")[1]


def test_an_exception_in_read_fails_its_row_alone():
    edit("    prompt =", '    assert row.text("id") != "1", "odd"\n    prompt =')
    assert [sample.error for sample in Dataset("shelves.csv", TASK)] == [
        None,
        "counting.py, line 7: AssertionError: odd",
        None,
    ]


def test_a_lone_answer_is_not_split_into_characters():
    edit('(row.text("count"),)', '"12"')
    assert {sample.answers for sample in Dataset("shelves.csv", TASK)} == {("12",)}


@pytest.mark.parametrize(
    ("reference", "change", "message"),
    [
        ("counting.py", None, "as in my_task.py:TASK"),
        ("gone.py:COUNTING", None, r"Cannot read gone\.py"),
        ("counting.py:COUNT", None, "It defines no COUNT. Its tasks are COUNTING"),
        ("counting.py:read", None, "read is a function"),
        (TASK, ("import re", "import re,"), "line 1: SyntaxError"),
        (TASK, ('"counting"', '"MMMU"'), "a built-in task's"),
        (TASK, ("read, within_one", "read, 'accuracy'"), "its metric must be a function"),
    ],
)
def test_a_task_that_cannot_be_loaded_says_why(reference, change, message):
    if change:
        edit(*change)
    with pytest.raises(InputError, match=message):
        find_task(reference)


def test_a_change_to_the_text_of_a_chat_is_noticed_but_not_where_its_media_lies():
    plain = next(iter(Dataset("shelves.csv", TASK)))

    def asking(text, image):
        return replace(plain, chat=lambda: user_turn(text, [image]))

    saved = {"response": "4", "prompt_digest": prompt_digest(asking("Count.", "a.png"))}
    assert not why_response_is_stale(asking("Count.", "moved/a.png"), saved)
    assert "prompt has changed" in why_response_is_stale(asking("Guess.", "a.png"), saved)
    assert not why_response_is_stale(asking("Guess.", "a.png"), saved | {"prompt_digest": prompt_digest(plain)})
