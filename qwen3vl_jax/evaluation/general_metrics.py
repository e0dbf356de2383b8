"""The metrics of `--metric`, which score any task's responses against the table's answers."""

import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rapidfuzz.distance import Levenshtein

from qwen3vl_jax.errors import InputError
from qwen3vl_jax.evaluation import answers
from qwen3vl_jax.evaluation.boxes import four_numbers, iou
from qwen3vl_jax.evaluation.columns import ANSWER_COLUMNS, without_reasoning
from qwen3vl_jax.evaluation.metrics import Grade
from qwen3vl_jax.evaluation.sample import Sample
from qwen3vl_jax.storage.tables.rows import Row, nested_cell


@dataclass(frozen=True)
class GeneralMetric:
    grade: Callable[[Sample, str], Grade | None]
    check: Callable[[Sample], Sample] | None = None
    """Refuses a sample whose answers lack the structure that the metric needs. Without it, answers are plain text."""

    def prepare(self, row: Row) -> Row:
        """Writes a structured answer as JSON text, or the task would take a list for several answers."""
        column = next((name for name in ANSWER_COLUMNS if row.get(name) is not None), None)
        if not (self.check and column):
            return row
        value = nested_cell(row, column) if isinstance(row.get(column), str) else row.get(column)
        are_several = column == "answers" and isinstance(value, list) and not any(map(_is_number, value))
        texts = [item if isinstance(item, str) else _as_json(item) for item in (value if are_several else [value])]
        # An object needs no list around it, so a custom task can read it with `row.text`.
        is_object = column != "answers" and isinstance(value, dict)
        return replace(row, cells={**row.cells, column: texts[0] if is_object else texts})


def exact(sample: Sample, response: str) -> Grade:
    """Scores the same characters, apart from white space at either end."""
    text = _plain(response)
    return Grade(text, text in map(_plain, sample.answers))


def contains_answer(sample: Sample, response: str) -> Grade:
    """Scores a response that has the answer anywhere in it, whatever its letter case and spacing."""
    text, *rights = (" ".join(_plain(item).casefold().split()) for item in (response, *sample.answers))
    return Grade(_plain(response), any(right in text for right in rights))


def character_accuracy(sample: Sample, response: str) -> Grade:
    """Scores 1 less the character error rate, which is the edit distance over the answer's length, and at least 0."""
    text = _plain(response)
    rates = (Levenshtein.distance(text, right) / max(len(right), 1) for right in map(_plain, sample.answers))
    return Grade(text, max(0, 1 - min(rates, default=1)))


def field_accuracy(sample: Sample, response: str) -> Grade | None:
    """Scores the share of leaf fields that are equal, among those in either object."""
    if (given := _leaves(response)) is None:
        return None
    rights = [_leaves(right) or {} for right in sample.answers]
    if sample.row.file.suffix.lower() == ".parquet":
        # Parquet stores a missing field as null, so such a field counts only if the response has it.
        rights = [{path: leaf for path, leaf in right.items() if leaf != "null" or path in given} for right in rights]
    shares = (len(given.items() & right.items()) / len(given.keys() | right.keys()) for right in rights)
    return Grade(_plain(response), max(shares, default=0))


def box_overlap(sample: Sample, response: str) -> Grade | None:
    """Scores 1 if the response's first box overlaps a right one by at least half of their union."""
    box = answers.box(without_reasoning(response))
    return Grade(str(box), any(iou(box, right) >= 0.5 for right in sample.true_boxes)) if box else None


def _with_json_answers(sample: Sample) -> Sample:
    for answer in sample.answers:
        if _leaves(answer) is None:
            raise InputError(f"Its answer {answer!r:.60} is not JSON, which --metric json needs.")
    return sample


def _with_true_boxes(sample: Sample) -> Sample:
    if sample.true_boxes:
        return sample
    boxes = []
    for answer in sample.answers:
        for text in re.findall(r"\[[^][]*\]", answer) or [answer]:
            x1, y1, x2, y2 = four_numbers(text)
            if not (0 <= x1 <= x2 <= 1000 and 0 <= y1 <= y2 <= 1000):
                raise InputError(f"Its box {text:.60} is not [x1, y1, x2, y2] on the model's scale of 0 to 1000.")
            boxes.append((x1, y1, x2, y2))
    return replace(sample, true_boxes=tuple(boxes))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", without_reasoning(text)).replace("\r\n", "\n").strip()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _leaves(text: str) -> dict[tuple[str | int, ...], Any] | None:
    """Returns each leaf by its path, from JSON that is the whole text, in a code block, or after other words."""
    text = _plain(text)
    with suppress(ValueError, RecursionError):
        return _flattened(json.loads(text))
    if start := re.search(r"```(?:json)?\s*(?=[{\[])", text) or re.search(r"(?=[{\[])", text):
        with suppress(ValueError, RecursionError):
            return _flattened(json.JSONDecoder().raw_decode(text, start.end())[0])
    return None


def _flattened(value: Any, path: tuple[str | int, ...] = ()) -> dict[tuple[str | int, ...], Any]:
    if isinstance(value, dict | list) and value:
        children = value.items() if isinstance(value, dict) else enumerate(value)
        return {place: leaf for key, child in children for place, leaf in _flattened(child, (*path, key)).items()}
    # As a number 1 equals 1.0, and as text `true` does not equal 1.
    return {path: value if type(value) in (int, float) else _as_json(value)}


METRICS = {
    "cer": GeneralMetric(character_accuracy),
    "json": GeneralMetric(field_accuracy, _with_json_answers),
    "iou": GeneralMetric(box_overlap, _with_true_boxes),
    "contains": GeneralMetric(contains_answer),
    "exact": GeneralMetric(exact),
}


def find_metric(name: str) -> GeneralMetric:
    if name not in METRICS:
        raise InputError(f"--metric is {name!r:.40}. Give one of {', '.join(METRICS)}.")
    return METRICS[name]
