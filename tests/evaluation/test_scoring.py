import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from qwen3vl_jax.errors import InputError, SetupError
from qwen3vl_jax.evaluation.dataset import Dataset
from qwen3vl_jax.evaluation.imported_responses import score_responses
from qwen3vl_jax.evaluation.judge import Judge
from qwen3vl_jax.evaluation.metrics import RULES_VERSION, Grade
from qwen3vl_jax.evaluation.score_run import score_run
from qwen3vl_jax.jobs.folder import RunFolder
from qwen3vl_jax.jobs.progress import describe
from tests.evaluation.files import dataset, pets, predictions, read_json, saved_run, write
from tests.evaluation.scored_runs import by_unit, scored_run


def scored(tmp_path, rows, responses, name="pets.tsv"):
    data = dataset(tmp_path / name, rows)
    return score_run(data, saved_run(tmp_path / "run", data, responses))


def test_failed_and_unparsed_answers_are_wrong_and_counted(tmp_path):
    thinking = {"response": "", "reasoning": "The answer is B", "finish_reason": "length"}
    scores = scored(tmp_path, pets(6), ["B", "A", "a dog", "Hm", {"error": "Broken"}, thinking])
    assert scores == read_json(tmp_path / "run" / "scores.json")
    assert (scores["score"], scores["scored"]) == (33.3333, 6)
    assert [scores["counts"][name] for name in ("samples", "failed", "cut_off", "unparsed")] == [6, 1, 1, 2]
    assert {name: group["score"] for name, group in scores["by"]["category"].items()} == {"even": 66.6667, "odd": 0}


def test_a_saved_errors_url_loses_its_secrets_in_the_results(tmp_path):
    scored(tmp_path, pets(2), ["B", {"error": "https://me:SECRET@a.test/b.png?sig=SECRET: It cannot be fetched."}])
    for name in ("predictions.jsonl", "report.html"):
        text = (tmp_path / "run" / name).read_text()
        assert "a.test/b.png" in text and "SECRET" not in text


def test_the_judges_password_is_sent_and_never_shown(tmp_path, endpoint):
    data = dataset(tmp_path / "a.tsv", pets(1))
    folder = saved_run(tmp_path / "run", data, ["It barks"])
    endpoint.statuses.append(401)
    with pytest.raises(SetupError, match="401") as caught:
        score_run(data, folder, Judge(endpoint.url.replace("//", "//me:SECRET@"), "reader", folder))
    assert "SECRET" not in str(caught.value) and endpoint.asked[0][1] == "Basic bWU6U0VDUkVU"


def test_each_line_has_its_score_and_the_answer_that_was_read(tmp_path):
    scores = scored(tmp_path, pets(4), ["It is a dog.", "A", "Hm", {"error": "Broken"}])
    lines = predictions(tmp_path / "run")
    assert [(line["score"], line["extracted"]) for line in lines] == [(1, "B"), (0, "A"), (0, None), (0, None)]
    assert (lines[1]["labels"], scores["rules_version"]) == ({"category": "odd"}, RULES_VERSION)


def test_a_line_has_a_partial_score_and_none_where_the_answer_is_withheld(tmp_path):
    rows = [{"index": i, "question": "Who?", "answer": answer} for i, answer in enumerate(["Anna", ""])]
    scores = scored(tmp_path, rows, ["Anne", "Bob"], "DocVQA_VAL.tsv")
    lines = predictions(tmp_path / "run")
    assert [(line["score"], line["extracted"]) for line in lines] == [(0.75, "Anne"), (None, "Bob")]
    assert (scores["score"], scores["scored"]) == (75, 1)


def test_loops_and_cut_reasoning_are_counted(tmp_path):
    looped = {"response": "A A A A", "finish_reason": "loop"}
    cut = {"response": "B", "reasoning": "Well", "reasoning_was_cut": True, "finish_reason": "stop"}
    counts = scored(tmp_path, pets(4), [looped, cut, cut, "B"])["counts"]
    assert (counts["looped"], counts["reasoning_cut"], counts["cut_off"]) == (1, 2, 0)


def test_a_unit_counts_once_and_is_right_only_if_all_its_samples_are(tmp_path):
    data = by_unit(dataset(tmp_path / "pets.tsv", pets(6)), 3)
    scores = read_json(scored_run(tmp_path / "run", data, "BBB" + "BAB") / "scores.json")
    assert (scores["score"], scores["scored"], scores["counts"]["samples"]) == (66.6667, 3, 6)
    assert [line["score"] for line in predictions(tmp_path / "run")] == [1, 1, 1, 1, 0, 1]


def test_a_mean_over_categories_weighs_each_category_alike(tmp_path):
    data = dataset(tmp_path / "pets.tsv", pets(3))
    data.task = replace(data.task, mean_over="category")
    assert read_json(scored_run(tmp_path / "run", data, "ABA") / "scores.json")["score"] == 50


@pytest.mark.parametrize("score", [100, -1, float("nan")])
def test_a_metric_that_leaves_the_range_of_scores_is_refused(tmp_path, score):
    data = dataset(tmp_path / "pets.tsv", pets(1))
    data.task = replace(data.task, metric=lambda sample, response: Grade(response, score))
    with pytest.raises(InputError, match=r"line 2: the metric of choice gave .* from 0 to 1"):
        scored_run(tmp_path / "run", data, "B")


def test_mmmu_reports_its_validation_split_and_ocrbench_counts_to_a_thousand(tmp_path):
    rows = pets(3, split="validation")
    rows[0]["split"] = "dev"
    scores = scored(tmp_path, rows, "ABB", "MMMU_DEV_VAL.tsv")
    assert (scores["split"], scores["score"], scores["by"]["split"]["dev"]["score"]) == ("validation", 100, 0)
    assert scored(tmp_path / "ocr", pets(2), "AB", "OCRBench.tsv")["score"] == 500


@pytest.mark.parametrize("response", ["", {"error": "Broken"}])
def test_a_run_without_any_text_is_a_failure_and_not_a_score(tmp_path, response):
    with pytest.raises(InputError, match="No sample was answered"):
        scored(tmp_path, pets(2), [response] * 2)
    assert read_json(tmp_path / "run" / "scores.json")["score"] is None


def test_an_unfinished_run_is_not_scored(tmp_path):
    with pytest.raises(InputError, match=r"no prediction for .*pets\.tsv, line 4"):
        scored(tmp_path, pets(3), "BB")
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"run.json", "parts"}


@pytest.mark.parametrize(
    ("name", "cells", "response", "submission"),
    [
        ("MMMU_TEST", {"id": "test_Art_1", "A": "cat", "B": "dog"}, "It is a dog.", {"test_Art_1": "B"}),
        ("DocVQA_TEST", {}, "May 3", [{"questionId": 57, "answer": "May 3"}]),
        (
            "MathVista_test",
            {"answer_type": "integer"},
            "So 4.",
            {"57": {"pid": "57", "query": "What?", "response": "So 4.", "extraction": "4"}},
        ),
    ],
)
def test_a_split_without_answers_gives_the_benchmarks_submission(tmp_path, name, cells, response, submission):
    scores = scored(tmp_path, [{"index": 57, "question": "What?", **cells}], [response], f"{name}.tsv")
    assert (scores["score"], read_json(tmp_path / "run" / "submission.json")) == (None, submission)


def test_a_run_of_format_version_1_is_scored_again_without_a_model(tmp_path, evaluate):
    old = shutil.copytree(Path(__file__).parent / "version_1", tmp_path / "old")
    status, printed = evaluate("--data", old / "pets.jsonl", "--output", old, "--score-only", "--model", "/none")
    assert status == 0 and "choice: 33.33 of 100" in printed and "3 samples: 1 failed, 1 cut off, 1 unparsed" in printed
    assert [(line["id"], line.get("response")) for line in predictions(old)] == [(0, "B"), (1, "Let me"), (2, None)]
    assert read_json(old / "scores.json")["attempts"][0]["hosts"] == 1


def test_a_finished_run_is_scored_again_without_its_parts(tmp_path):
    before = scored(tmp_path, pets(2), "AB")
    shutil.rmtree(tmp_path / "run" / "parts")
    assert scored(tmp_path, pets(2), []) == before


def test_a_conversation_with_a_letter_for_an_answer_is_multiple_choice(tmp_path):
    row = {"messages": [{"role": "user", "content": "Which barks?\nA. cat\nB. dog"}], "answer": "B"}
    assert scored(tmp_path, [row] * 2, ["B. dog", "A. cat"], "chats.jsonl")["score"] == 50


def test_other_data_is_not_scored_against_a_run(tmp_path):
    folder = saved_run(tmp_path / "run", dataset(tmp_path / "a.tsv", pets(1)), "B")
    with pytest.raises(InputError, match="data_sha256 is"):
        score_run(dataset(tmp_path / "a.tsv", pets(1, question="Other?")), folder)


def test_progress_takes_its_speed_from_this_attempt_alone():
    assert describe(1100, 2000, 1000, 40) == "1,100 of 2,000 samples, 2.50 samples/s, 0:06:00 left"


def test_the_judge_reads_only_unparsed_answers_and_each_once(tmp_path, endpoint, evaluate, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sesame")
    responses = ["A", 'It "barks"}', "Hm", ""]
    saved_run(tmp_path / "run", dataset(tmp_path / "a.tsv", pets(4)), responses)
    for _ in range(2):
        flags = ["--score-only", "--judge-url", endpoint.url, "--judge-model", "reader"]
        assert evaluate("--data", tmp_path / "a.tsv", "--output", tmp_path / "run", *flags)[0] == 0
        scores = read_json(tmp_path / "run" / "scores.json")
        assert (scores["score"], scores["counts"]["judged"], scores["counts"]["unparsed"]) == (25, 1, 2)
    assert sorted(case["response"] for *_, case in endpoint.asked) == ["Hm", responses[1]]
    assert {request[:3] for request in endpoint.asked} == {("/v1/chat/completions", "Bearer sesame", "reader")}
    assert not any(b"sesame" in path.read_bytes() for path in (tmp_path / "run").rglob("*.json*"))


def test_scoring_without_the_judges_flags_keeps_its_verdicts_until_they_are_deleted(tmp_path, endpoint):
    data = dataset(tmp_path / "pets.jsonl", pets(1))
    folder = saved_run(tmp_path / "run", data, ["It barks"])
    score_run(data, folder, Judge(endpoint.url, "reader", folder))
    for expected in [(1, "B", True), (0, None, None)]:
        assert score_run(data, folder)["score"] == 100 * expected[0]
        (line,) = predictions(tmp_path / "run")
        assert (line["score"], line["extracted"], line.get("judged")) == expected
        folder.remove("verdicts")


def test_a_judged_score_is_not_replaced_by_one_that_the_judge_has_read_only_in_part(tmp_path, endpoint):
    data = dataset(tmp_path / "pets.jsonl", pets(2))
    folder = saved_run(tmp_path / "run", data, ["It barks", "It growls"])
    score_run(Dataset(data.pattern, limit=1), folder, Judge(endpoint.url, "reader", folder))
    with pytest.raises(InputError, match="judge reader, which has not read 1 of"):
        score_run(data, folder)
    assert read_json(tmp_path / "run/scores.json")["score"] == 100


def test_the_same_responses_keep_their_verdicts_and_others_start_afresh(tmp_path, endpoint):
    data, folder = dataset(tmp_path / "pets.jsonl", pets(1)), RunFolder(str(tmp_path / "run"))
    for text, judge, score in [
        ("barks", Judge(endpoint.url, "reader", folder), 100),
        ("barks", None, 100),
        ("?", None, 0),
    ]:
        responses = write(tmp_path / "theirs.jsonl", [{"id": 0, "response": f"It {text}"}])
        assert score_responses(data, str(responses), folder, judge)["score"] == score


def test_a_busy_judge_is_asked_again_and_a_refusal_loses_nothing(tmp_path, endpoint):
    data = dataset(tmp_path / "a.tsv", pets(1))
    folder = saved_run(tmp_path / "run", data, ["It barks"])
    endpoint.statuses += [401, 429, 503]
    with pytest.raises(SetupError, match=r"401.*--score-only"):
        score_run(data, folder, Judge(endpoint.url, "reader", folder))
    assert len(predictions(tmp_path / "run")) == len(endpoint.asked) == 1
    assert score_run(data, folder, Judge(endpoint.url, "reader", folder))["score"] == 100
