import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from qwen3vl_jax.errors import InputError
from qwen3vl_jax.evaluation.comparison import compare_runs
from qwen3vl_jax.evaluation.metrics import Grade
from qwen3vl_jax.evaluation.reports import content as report
from tests.evaluation.files import b64, dataset, pets
from tests.evaluation.scored_runs import scored_run
from tests.processing.samples import numbered_frames, write_video

MARKUP = '</dd></style>"><script>alert(1)</script><img src=//x> {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.elements, self.text = path.read_text(encoding="utf-8"), [], ""
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_data(self, data):
        self.text += data
        if self.elements:
            self.elements[-1]["text"] += data

    def all(self, tag):
        return [element for element in self.elements if element["tag"] == tag]

    def shown(self, *choices):
        """The ids of the questions that the style sheet leaves once these options are chosen."""
        chosen = [option["id"] for option in self.all("option") if option["text"].split(" (")[0].strip() in choices]
        rules = dict(re.findall(r"body:has\(#(\S+):checked\) article:not\(\.(\S+)\) { display: none }", self.source))
        assert len(chosen) == len(choices)
        return [
            mark["text"].split()[-1]
            for article, mark in zip(self.all("article"), self.all("mark"), strict=True)
            if {rules[choice_id] for choice_id in chosen} <= set(article["class"].split())
        ]

    def shapes(self):
        return [(path["class"], path["d"]) for path in self.all("path")]


def run_page(tmp_path, data, responses):
    return Page(scored_run(tmp_path / "run", data, responses) / "report.html")


def comparison_page(tmp_path, data, responses_a, responses_b):
    a, b = scored_run(tmp_path / "a", data, responses_a), scored_run(tmp_path / "b", data, responses_b)
    compare_runs(str(a), str(b), str(tmp_path / "both.html"))
    return Page(tmp_path / "both.html")


def grounding(tmp_path):
    """One question, whose true box is (100, 200, 500, 600) in thousandths."""
    box = {"bbox_x1": 10, "bbox_y1": 10, "bbox_x2": 50, "bbox_y2": 30, "width": 100, "height": 50}
    return dataset(tmp_path / "RefCOCO.tsv", [{"index": 0, "question": "the dog", "image": b64(0, 50, 100), **box}])


def test_questions_are_filtered_by_outcome_and_category(tmp_path):
    responses = ["B", "A", "A", {"response": "Hm hm hm", "finish_reason": "loop"}, {"error": "Broken"}]
    page = run_page(tmp_path, dataset(tmp_path / "pets.tsv", pets(5)), responses)
    expected = {"right": ["0"], "wrong": ["1", "2"], "unparsed": ["3"], "looped": ["3"], "failed": ["4"]}
    assert {outcome: page.shown(outcome) for outcome in expected} == expected
    assert (page.shown("odd"), page.shown("odd", "wrong")) == (["1", "3"], ["1"])
    assert len(page.all("img")) == 4


def test_a_full_report_keeps_mistakes_of_the_last_category_too(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_NOTABLE", 4)
    rows = [{**row, "category": "first" if row["index"] < 8 else "last"} for row in pets(10)]
    page = run_page(tmp_path, dataset(tmp_path / "pets.tsv", rows), "A" * 10)
    assert page.shown("wrong") == ["0", "1", "8", "9"] and "wrong (4 of 10)" in page.text


@pytest.mark.parametrize("is_comparison", [False, True])
def test_users_text_stays_text_and_the_page_fetches_nothing(tmp_path, is_comparison):
    rows = pets(2, category=f"label {MARKUP}", question=f"question {MARKUP}")
    rows[0]["index"] = f"id {MARKUP}"
    responses = [{"response": f"response {MARKUP}", "reasoning": f"reasoning {MARKUP}"}, {"error": f"error {MARKUP}"}]
    data = dataset(tmp_path / "pets.tsv", rows)
    page = comparison_page(tmp_path, data, responses, "BB") if is_comparison else run_page(tmp_path, data, responses)
    for kind in ("id", "label", "question", "response", "reasoning", "error"):
        assert f"{kind} {MARKUP}" in page.text
    assert not page.all("script") and "alert" not in page.all("style")[0]["text"]
    addresses = [element[name] for element in page.elements for name in ("src", "href") if name in element]
    assert addresses and all(address.startswith("data:image/jpeg;base64,") for address in addresses)
    assert any(meta.get("content", "").startswith("default-src 'none'") for meta in page.all("meta"))


def test_true_and_predicted_boxes_are_drawn_for_both_runs(tmp_path):
    a, b = ([json.dumps({"bbox_2d": box})] for box in ([0, 0, 50, 60], [110, 200, 500, 610]))
    page = comparison_page(tmp_path, grounding(tmp_path), a, b)
    truth = ("truth", "M100 200H500V600H100Z")
    assert page.shapes() == [truth, ("run-0", "M0 0H50V60H0Z"), ("run-1", "M110 200H500V610H110Z")]
    assert Page(tmp_path / "a" / "report.html").shapes() == [truth, ("run-0", "M0 0H50V60H0Z")]


def test_a_predicted_point_is_drawn_as_a_dot(tmp_path):
    data = grounding(tmp_path)
    data.task = replace(data.task, metric=lambda sample, response: Grade("[300.0, 412.5]", 1))
    assert run_page(tmp_path, data, ["There"]).shapes()[1] == ("run-0 point", "M300 412.5h0")


def test_a_video_is_shown_by_one_frame(tmp_path):
    write_video(tmp_path / "abc.mp4", numbered_frames(4))
    row = {"videoID": "abc", "question": "Who?", "options": ["A. Me.", "B. You."], "answer": "B"}
    assert len(run_page(tmp_path, dataset(tmp_path / "videos.parquet", [row]), "A").all("img")) == 1


def test_pictures_are_left_out_once_their_time_is_spent(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(report, "MAX_IMAGE_SECONDS", 0)
    page = run_page(tmp_path, dataset(tmp_path / "pets.tsv", pets(2)), "AB")
    assert (len(page.all("article")), page.all("img")) == (2, []) and "last 2 questions have no" in caplog.text


def test_two_runs_stand_side_by_side_and_are_filtered_by_what_changed(tmp_path):
    a, b = ["A, says one", "B", "B", "A"], ["B, says the other", "A", "B", "A"]
    page = comparison_page(tmp_path, dataset(tmp_path / "pets.tsv", pets(4)), a, b)
    assert [page.shown(outcome) for outcome in ("fixed", "broken", "both right", "both wrong")] == [[i] for i in "0123"]
    assert re.search(r"Which pet\?.*Run A.*says one.*Run B.*says the other", page.source.split("<article")[1], re.S)


def test_a_comparison_takes_moved_data_but_no_other(tmp_path, caplog):
    comparison_page(tmp_path, dataset(tmp_path / "pets.tsv", pets(1)), "A", "B")
    moved = (tmp_path / "pets.tsv").rename(tmp_path / "moved.tsv")
    other = dataset(tmp_path / "other.tsv", pets(2))

    def page(data):
        compare_runs(str(tmp_path / "a"), str(tmp_path / "b"), str(tmp_path / "both.html"), data)
        return Page(tmp_path / "both.html")

    assert page(None).shown("fixed") == ["0"] and "say where the data is now with --data" in caplog.text
    assert "Which pet?" in page(str(moved)).text
    with pytest.raises(InputError, match="is not the data that the runs answered"):
        page(other.pattern)
