import pytest

from qwen3vl_jax.errors import InputError
from qwen3vl_jax.evaluation.imported_responses import score_responses
from qwen3vl_jax.jobs.folder import RunFolder
from tests.evaluation.files import dataset, pets, predictions, read_json, saved_run, write


@pytest.fixture
def score(tmp_path):
    """Scores lines against three questions, whose ids are 0 to 2 and whose answer is B."""

    def run(lines, name="responses.jsonl", rows=None, limit=None):
        data = dataset(tmp_path / "pets.tsv", rows or pets(3), task="choice", limit=limit)
        return score_responses(data, str(write(tmp_path / name, lines)), RunFolder(str(tmp_path / "run")))

    return run


def answered(ids, responses="BAB"):
    return [{"id": sample_id, "response": response} for sample_id, response in zip(ids, responses, strict=False)]


def line_scores(tmp_path):
    return [line["score"] for line in predictions(tmp_path / "run")]


def test_the_command_scores_responses_without_a_model_and_can_score_them_again(tmp_path, evaluate):
    data, responses = write(tmp_path / "pets.tsv", pets(3)), write(tmp_path / "r.jsonl", answered([2, 0, 1]))
    for flags in (["--responses", responses], ["--score-only"]):
        status, printed = evaluate("--data", data, "--output", tmp_path / "run", "--model", "/none", *flags)
        assert status == 0 and "choice: 66.67 of 100" in printed
        assert line_scores(tmp_path) == [0, 1, 1]
    assert read_json(tmp_path / "run" / "scores.json")["settings"]["responses"] == str(responses)


@pytest.mark.parametrize("ids", [[0, 1, 2], ["0", " 1", "2 "], [0.0, 1.0, "2.0"]])
@pytest.mark.parametrize("name", ["r.jsonl", "r.json", "r.csv"])
def test_an_id_may_be_a_number_or_its_text(tmp_path, score, ids, name):
    score(answered(ids), name)
    assert line_scores(tmp_path) == [1, 0, 1]


def test_vlmevalkits_results_go_by_index_although_they_have_an_id(tmp_path, score):
    rows = [{**row, "id": f"validation_{row['index']}"} for row in pets(3)]
    score([{**row, "prediction": letter} for row, letter in zip(rows, "BAB", strict=True)], "r.xlsx", rows)
    assert line_scores(tmp_path) == [1, 0, 1]


def test_a_sample_without_a_line_is_wrong_and_named(score, caplog):
    scores = score(answered([0, 2], "BB"))
    assert (scores["score"], scores["counts"]["failed"]) == (66.6667, 1)
    assert "count as failed, and so as wrong: 1 ('1')" in caplog.text


def test_a_line_without_a_sample_is_left_out_and_named(score, caplog):
    assert score(answered([0, 1, 2, "other"], "BBBA"))["score"] == 100
    assert "are left out: 1 ('other')" in caplog.text


def test_a_limit_needs_only_its_own_responses_and_keeps_the_others(tmp_path, score, evaluate, caplog):
    assert score(answered([0, 1]), limit=1)["score"] == 100 and "count as failed" not in caplog.text
    assert evaluate("--data", tmp_path / "pets.tsv", "--output", tmp_path / "run", "--score-only", "--limit", 2)[0] == 0
    assert line_scores(tmp_path) == [1, 0]


def test_an_id_may_repeat_with_the_same_response_or_after_a_failure(tmp_path, score):
    failure = {"id": 2, "error": "Timeout"}
    score([failure, *answered([0, 1, 2, 0], "BABB"), failure])
    assert line_scores(tmp_path) == [1, 0, 1]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (answered([1, 2, 3]), r"only in the responses: 1 \('3'\). Ids only in the data: 1 \('0'\)"),
        (answered([0, "0"]), r"line 2: the id '0' has another response at .*line 1"),
        ([{"id": 0, "response": "A", "prediction": "B"}], "'response' and its 'prediction' differ"),
        ([{"response": "B"}], 'line 1 has no "id"'),
        ([{"id": 0, "output": "B"}], 'holds no "response"'),
        ([], 'holds no "response"'),
        (answered([0], [["A", "B"]]), "line 1: its response is .* one completion"),
        (answered([0], [{"content": "B"}]), "line 1: its response is .* one completion"),
    ],
)
def test_an_unclear_file_is_refused_and_leaves_the_earlier_scores(tmp_path, score, lines, message):
    score(answered([0, 1, 2]))
    with pytest.raises(InputError, match=message):
        score(lines)
    assert line_scores(tmp_path) == [1, 0, 1] and read_json(tmp_path / "run" / "scores.json")["score"] == 66.6667


def test_reasoning_is_not_read_as_the_answer(tmp_path, score):
    texts = ["<think>The answer is A</think>\n\nB", "The answer is A\n</think>\n\nB", "<think>The answer is B"]
    score(answered([0, 1, 2], texts))
    assert [(line["reasoning"][-1], line["response"], line["score"]) for line in predictions(tmp_path / "run")] == [
        ("A", "B", 1),
        ("A", "B", 1),
        ("B", "", 0),
    ]


def test_a_response_may_be_a_number_or_null(tmp_path, score):
    rows = [{"index": i, "question": "How many?", "answer": "0"} for i in range(3)]
    data = dataset(tmp_path / "counts.tsv", rows, task="vqa")
    responses = write(tmp_path / "r.jsonl", answered([0, 1, 2], [0, None, ["0"]]))
    assert score_responses(data, str(responses), RunFolder(str(tmp_path / "run")))["counts"]["failed"] == 1
    assert line_scores(tmp_path) == [1, 0, 1]


def test_scores_in_the_file_are_not_believed_and_its_finish_reasons_are_counted(tmp_path, score):
    scores = score([{**line, "score": 1, "finish_reason": "length"} for line in answered([0, 1, 2])])
    assert (line_scores(tmp_path), scores["counts"]["cut_off"]) == ([1, 0, 1], 3)


def test_new_responses_replace_earlier_ones_whole(tmp_path, score):
    score(answered([0, 1, 2], "BBB"), limit=2)
    score(answered([0], "A"))
    assert line_scores(tmp_path) == [0, 0, 0]


def test_the_pages_of_a_batch_are_joined_in_order_and_one_that_is_lost_fails_its_document(tmp_path, score):
    pages = [(0, 2, "So B.", "length"), (0, 1, "A dog.", "stop"), (1, 1, "B", "stop"), (2, 1, "B", "stop")]
    lines = [dict(zip(("id", "page", "response", "finish_reason"), page, strict=True)) for page in pages]
    score([line | {"pages": 2, "generated_tokens": 3} for line in [*lines, {"id": 2, "page": 2, "error": "Torn"}]])
    whole, short, torn = predictions(tmp_path / "run")
    assert (whole["response"], whole["finish_reason"], whole["generated_tokens"]) == ("A dog.\n\nSo B.", "length", 6)
    assert "no line for page 2 of 2" in short["error"] and "Torn" in torn["error"]
    assert line_scores(tmp_path) == [1, 0, 0]


def test_the_summary_says_how_many_samples_have_a_reference_and_whose_metric_it_is(tmp_path, evaluate):
    data = write(tmp_path / "a.csv", [{"question": "Which?", "answer": answer} for answer in ("B", "", "")])
    responses = write(tmp_path / "r.jsonl", answered([0, 1, 2]))
    printed = evaluate("--data", data, "--output", tmp_path / "run", "--responses", responses)[1]
    assert "on the 1 samples that have a reference answer; 2 have none" in printed
    assert all("gives plain accuracy" in text for text in (printed, (tmp_path / "run/report.html").read_text()))


def test_a_models_run_is_never_replaced(tmp_path, score):
    folder = saved_run(tmp_path / "run", dataset(tmp_path / "pets.tsv", pets(3)), "AAA")
    with pytest.raises(InputError, match="holds a model's run"):
        score(answered([0, 1, 2]))
    assert folder.predictions().get(0)["response"] == "A"


def test_the_only_copy_of_earlier_responses_is_not_replaced(tmp_path, score):
    score(answered([0, 1, 2], "AAA"), "first.jsonl")
    assert score(answered([0, 1, 2], "BBB"), "second.jsonl")["score"] == 100
    (tmp_path / "second.jsonl").unlink()
    with pytest.raises(InputError, match=r"only copy of the responses of .*second\.jsonl"):
        score(answered([0, 1, 2], "AAA"), "first.jsonl")
    assert score(answered([0, 1, 2], "BBB"), "moved.jsonl")["score"] == 100
