"""`--system`, `--prompt-template`, `--schema` and `--metric`."""

import json

import pytest

from qwen3vl_jax.errors import InputError
from qwen3vl_jax.evaluation.comparison import compare_runs
from qwen3vl_jax.evaluation.general_metrics import METRICS
from qwen3vl_jax.evaluation.score_run import score_run
from tests.evaluation.files import b64, dataset, pets, png, predictions, read_json, saved_run, shown, write

INVOICE = {"sender": "Acme", "paid": True, "items": [{"n": 1}, {"n": 2}]}


@pytest.mark.parametrize(
    ("metric", "answer", "response", "score"),
    [
        ("cer", "kitten", "sitten", 5 / 6),
        ("cer", "Ab\r\ncafe\u0301", "<think>No.</think> Ab\ncaf\u00e9\n", 1),
        ("cer", "ab", "AB and much more", 0),
        ("cer", ["dog", "cart"], "cat", 3 / 4),
        ("exact", "Red", " Red\n", 1),
        ("exact", "Red", "red", 0),
        ("contains", "New York", "In new\nyork, I think.", 1),
        ("contains", "York", "<think>York?</think>Leeds", 0),
        ("json", INVOICE, f"Here [1]:\n```json\n{json.dumps(INVOICE)}\n```", 1),
        ("json", INVOICE, 'It is {"items": [{"n": 1.0}], "paid": 1, "sender": "Acme", "tax": null}.', 2 / 5),
        ("json", [{"a": 1}, {"a": "2"}], '[{"a": 1}, {"a": 2}]', 1 / 2),
        ("json", {"a": []}, '{"a": []}', 1),
        ("json", INVOICE, '{"items": [{"n": 1}], "sen', None),
        ("json", INVOICE, "[" * 5000, None),
        ("iou", [0, 0, 100, 100], '[{"bbox_2d": [0, 0, 100, 50]}]', 1),
        ("iou", [0, 0, 100, 100], "[0, 0, 100, 49]", 0),
        ("iou", [[0, 0, 9, 9], [500, 500, 600, 600]], "[500, 500, 600, 600]", 1),
        ("iou", [0, 0, 100, 100], "There is none.", None),
    ],
    ids=lambda value: f"{value!s:.20}",
)
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_metric_scores_alike_in_every_format(tmp_path, suffix, metric, answer, response, score):
    if suffix == ".parquet" and isinstance(answer, list) and isinstance(answer[0], dict):
        answer = json.dumps(answer)  # A column has one type.
    data = dataset(tmp_path / f"a{suffix}", [{"question": "What?", "answer": answer}], metric=metric)
    (sample,) = data
    grade = data.task.metric(sample, response)
    assert sample.error is None and (grade and grade.score) == pytest.approx(score)


@pytest.mark.parametrize(
    ("metric", "answer", "error"),
    [("json", "cat", "is not JSON"), ("iou", "[1, 2]", "four numbers"), ("iou", "[0, 0, 1920, 9]", "0 to 1000")],
)
def test_an_answer_that_the_metric_cannot_use_fails_its_row(tmp_path, metric, answer, error):
    (sample,) = dataset(tmp_path / "a.csv", [{"question": "What?", "answer": answer}], metric=metric)
    assert error in sample.error


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_null_field_and_a_missing_one_each_match_their_like(tmp_path, suffix):
    answers = [{"a": 1, "b": None, "c": 2}, {"a": 1}, {"a": 1, "b": 2}]
    data = dataset(tmp_path / f"a{suffix}", [{"question": "What?", "answer": row} for row in answers], metric="json")
    first, *_ = samples = list(data)
    scores = [data.task.metric(sample, json.dumps(row)).score for sample, row in zip(samples, answers, strict=True)]
    assert scores == [1, 1, 1] and data.task.metric(first, '{"a": 1, "b": null, "c": 3, "d": null}').score == 0.5


def test_a_metric_does_not_change_what_a_benchmark_asks(tmp_path):
    rows = [{"question_id": "7", "image": b64(), "bbox": [0, 0, 24, 16], "answer": ["the dog", "left pet"]}]
    plain, with_iou = (dataset(tmp_path / "a.jsonl", rows, task="refcoco", metric=metric) for metric in (None, "iou"))
    assert [sample.prompt for sample in with_iou] == [sample.prompt for sample in plain]
    assert [with_iou.task.metric(sample, "[0, 0, 500, 500]").score for sample in with_iou] == [1, 1]


def test_a_custom_task_reads_a_json_answer_as_text(tmp_path):
    (tmp_path / "own.py").write_text(
        "from qwen3vl_jax.evaluation import Sample, Task\n"
        "OWN = Task('own', lambda row: [Sample(row, 'Read it.', answers=(row.text('answer'),))])"
    )
    data = dataset(tmp_path / "a.jsonl", [{"answer": INVOICE}], task=f"{tmp_path}/own.py:OWN", metric="json")
    (sample,) = data
    assert sample.error is None and data.task.metric(sample, json.dumps(INVOICE)).score == 1


def test_a_template_is_the_whole_prompt_and_a_table_then_needs_no_question(tmp_path, caplog):
    rows = [{"image": b64(), "field": "total", "answer": "3", "system": system} for system in ("", "Own.")]
    common, with_system = dataset(
        tmp_path / "a.csv", rows, prompt_template='Read {field} as {"v": 1}.', system="Common."
    )
    content = [{"type": "image", "image": png()}, {"type": "text", "text": 'Read total as {"v": 1}.'}]
    assert common.messages() == [{"role": "system", "content": "Common."}, {"role": "user", "content": content}]
    assert with_system.messages()[0]["content"] == "Own." and "not used" not in caplog.text


def test_a_template_keeps_a_tasks_options_and_the_media_that_it_finds(tmp_path):
    (choice,) = dataset(tmp_path / "a.tsv", pets(1), prompt_template="{question} A={A} B={B}")
    assert (choice.prompt, choice.answers, choice.options["B"]) == ("Which pet? A=cat B=dog", ("B",), "dog")
    (tmp_path / "abc.mp4").touch()
    row = {"videoID": "abc", "question": "Who?", "options": ["A. Me.", "B. You."], "answer": "B"}
    (video,) = dataset(tmp_path / "Video-MME.jsonl", [row], prompt_template="{question} {options}")
    assert shown(video) == [str(tmp_path / "abc.mp4")]
    assert video.messages()[0]["content"][1:] == [{"type": "text", "text": 'Who? ["A. Me.", "B. You."]'}]


def test_a_run_is_held_to_its_prompts_and_may_be_scored_by_another_metric(evaluate, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"const": {"a": 1, "b": 2}}')
    table = write(tmp_path / "a.jsonl", [{"name": "x", "answer": '{"a": 1, "b": 3}'}])
    run = ["--data", table, "--output", tmp_path / "run"]
    asked = ["--model", "demo", "--prompt-template", "Describe {name}.", "--schema", schema, "--temperature", 0]
    status, said = evaluate(*run, *asked, "--system", "Be brief.", "--metric", "json")
    assert status == 0 and "50.00 of 100" in said
    assert json.loads(predictions(tmp_path / "run")[0]["response"]) == {"a": 1, "b": 2}
    status, said = evaluate(*run, *asked)
    assert status == 2 and "system is Be brief. there and None here" in said
    assert "50.00 of 100" in evaluate(*run, "--score-only")[1]
    assert "vqa: 0.00 of 100" in evaluate(*run, "--score-only", "--metric", "exact")[1]
    assert read_json(tmp_path / "run/scores.json")["metric"] == "exact"
    evaluate(*run, "--score-only", "--task", "vqa")
    assert read_json(tmp_path / "run/scores.json")["metric"] == "accuracy"
    assert f"Give one of {', '.join(METRICS)}" in " ".join(evaluate(*run, "--metric", "bleu")[1].split())


def test_runs_with_different_metrics_are_told_to_take_the_same_one(tmp_path):
    for name, metric in (("a", None), ("b", "cer")):
        data = dataset(tmp_path / "a.csv", [{"question": "What?", "answer": "cat"}], metric=metric)
        score_run(data, saved_run(tmp_path / name, data, ["cap"]))
    with pytest.raises(InputError, match=r"/a --metric cer\n.*/b --metric cer"):
        compare_runs(str(tmp_path / "a"), str(tmp_path / "b"))
