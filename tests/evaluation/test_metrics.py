import json
from string import ascii_uppercase

import pytest

from qwen3vl_jax.evaluation import answers, metrics
from qwen3vl_jax.evaluation.sample import Sample
from qwen3vl_jax.evaluation.tasks import chartqa, docvqa, mathvision, mathvista, mmmu, ocrbench, refcoco
from qwen3vl_jax.storage.tables.rows import Row


def score(metric, response, *rights, options=None, category="", prompt="", **cells):
    sample = Sample(Row(None, "", cells), prompt, answers=rights, options=options or {}, labels={"category": category})
    grade = metric(sample, response)
    return grade and grade.score


def test_real_mmmu_responses_are_read_as_they_were_meant(shared):
    # Model-labelled. 8 lists three options and 22 trails off.
    letters = dict(zip([1, 3, 7, 9, 10, 13, 14, 15, 17, 18, 19, 20, 23, 28], "AAAAADBCABABBB", strict=True))
    read, right = {}, []
    for row in json.loads((shared / "media" / "mmmu_val_electronics_responses.json").read_bytes()):
        number = int(row["id"].rpartition("_")[2])
        if "index2ans" in row:
            read[number] = answers.choice(row["response"], row["index2ans"])
        if score(mmmu.mmmu_accuracy, row["response"], row["answer"], options=row.get("index2ans")):
            right.append(number)
    assert read == letters | dict.fromkeys([8, 22])
    # 21 answers 1 for 0.9965, which MMMU's rounding accepts.
    assert right == [1, 10, 17, 18, 19, 21]


@pytest.mark.parametrize(
    ("response", "rights", "expected"),
    [
        ("So the current is 2.828 A.", ["2.83"], 1),
        ("We start from 2.83, and the result is 4.", ["2.83"], 0),
        ("x = 1,200", ["1200"], 1),
        ("120", ["-120"], 0),
        ("The city is Tampa, Florida.", ["Miami", "Tampa"], 1),
        ("It is the cathode.", ["C"], 0),
        ("That cannot be known.", ["50"], None),
        ("The voltage is 4.\n\n**Final Answer:** 6 V", ["4"], 0),
        ("The voltage is 4.\n\n**Final Answer:** 6 V", ["6"], 1),
        (r"$$\boxed{\dfrac{24}{7}}$$", ["3.43"], 1),
        (r"$$\boxed{\dfrac{24}{7}}$$", ["24/7"], 1),
        ("**Answer:** Tampa", ["tampa"], 1),
    ],
)
def test_mmmu_finds_an_open_answer_in_the_conclusion(response, rights, expected):
    assert score(mmmu.mmmu_accuracy, response, *rights) == expected


@pytest.mark.parametrize(
    ("response", "rights", "expected"),
    [
        ("COCA  cola", ["Coca Cola"], 1),
        ("CocaCola", ["Coca Cola", "Coca Cola Company"], 8 / 9),
        ("Coca cola co", ["Coca Cola Company"], 12 / 17),
        ("Cola", ["Coca Cola"], 0),
        ("1234", ["1299"], 0.5),
    ],
)
def test_anls_is_the_best_similarity_from_a_half_up(response, rights, expected):
    assert score(docvqa.anls, response, *rights) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("response", "right", "expected"),
    [
        *[("105", "100", 1), ("95", "100", 1), ("105.1", "100", 0), ("-98", "-100", 1)],
        *[("50%", "0.5", 1), ("50%", "50", 0), ("0", "0", 1), ("0.0", "0", 0), ("yes", "Yes", 1), ("Yes.", "Yes", 0)],
    ],
)
def test_relaxed_accuracy_allows_numbers_five_percent(response, right, expected):
    assert score(chartqa.relaxed_accuracy, response, right) == expected


def test_ocrbench_looks_for_the_answer_and_minds_case_only_in_formulas():
    formulas = "Handwritten Mathematical Expression Recognition"
    assert score(ocrbench.contains, 'It says "OPEN\nLATE".', "closed", "Open late") == 1
    assert score(ocrbench.contains, "openlate", "open late") == 0
    assert score(ocrbench.contains, "$x^{2}+Y$", "x ^ { 2 } + Y\n", category=formulas) == 1
    assert score(ocrbench.contains, "$x^{2}+y$", "x ^ { 2 } + Y\n", category=formulas) == 0


@pytest.mark.parametrize(
    ("response", "right", "kind", "expected"),
    [
        ("3 + 4 = 7\n\nThe answer is 1,007.", "1007", "integer", 1),
        ("Of the 9 bars, **2** are taller.", "2", "integer", 1),
        ("Answer: 2.9", "2", "integer", 1),
        ("Final answer: -2", "2", "integer", 0),
        (r"So $\boxed{\frac{5}{4}}$ in 3 steps", "1.2", "float", 1),
        ("The spring is compressed by 1.24 cm.", "1.2", "float", 1),
        ("The spring is compressed by 1.26 cm.", "1.2", "float", 0),
        ("It peaks in [2014,2016].", "[2014, 2016]", "list", 1),
        ("Either 3 or 4.", "4", "integer", None),
        ("It peaks between 2014 and 2016.", "[2014, 2016]", "list", 1),
        ("The list:\n```python\n[2014, 2015]\n```", "[2014, 2016]", "list", 0),
        (r"\boxed{0.3 / 0.1}", "3", "integer", 1),
    ],
)
def test_mathvista_compares_at_the_questions_precision(response, right, kind, expected):
    assert score(mathvista.mathvista_accuracy, response, right, answer_type=kind, precision="1.0") == expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ('```json\n[{"bbox_2d": [0, 0, 100, 50], "label": "cat 2"}]\n```', 1),
        ("[0, 0, 100, 49]", 0),
        ("[50, 0, 150, 100]", 0),
        ("[100,100,0,0]", 1),
        ('[{"bbox_2d": [200, 200, 300, 300]}, {"bbox_2d": [0, 0, 100, 100]}]', 0),
        ("There are 0 cats, 0 dogs, 100 hens and 100 ducks.", None),
    ],
)
def test_the_first_box_must_reach_an_iou_of_a_half(response, expected):
    assert score(refcoco.box_accuracy, response, "[0, 0, 100, 100]") == expected


def test_without_options_accuracy_wants_the_same_words():
    found = [
        score(metrics.accuracy, text, "Downhill") for text in ("downhill.", "Answer: **Downhill**", "not downhill")
    ]
    assert found == [1, 1, 0]


def test_mathvista_agrees_with_its_own_verdicts_on_bards_responses(shared):
    lines = (shared / "media" / "mathvista_testmini_bard.jsonl").read_bytes().splitlines()
    agreed = 0
    for row in map(json.loads, lines):
        options = dict(zip(ascii_uppercase, row["choices"] or [], strict=False))
        rights = [letter for letter, text in options.items() if text == row["answer"]] or [row["answer"]]
        cells = {"answer_type": row["answer_type"], "precision": row["precision"]}
        ours = score(
            mathvista.mathvista_accuracy, row["response"], *rights, options=options, prompt=row["query"], **cells
        )
        agreed += bool(ours) == row["official_right"]
    assert len(lines) == 1000
    assert agreed >= 970


@pytest.mark.parametrize("response", ["I can't process this file.", "The answer is (C) Cannot be determined."])
def test_a_refusal_is_unparsed_where_mathvista_would_take_the_nearest_option(response):
    assert score(mathvista.mathvista_accuracy, response, "B", options={"A": "Yes", "B": "No"}) is None


def test_the_hint_and_the_options_are_not_taken_for_the_question():
    prompt = "Hint: Give an integer, e.g., 1, 2, 3.\nQuestion: How many bars are below 40?"
    assert (
        score(mathvista.mathvista_accuracy, "Below 40 we see 3 bars.", "3", prompt=prompt, answer_type="integer") == 1
    )
    prompt = "Question: Is the cup full?\nChoices:\n(A) Yes\n(B) No\n(C) Who could tell?"
    assert score(metrics.accuracy, "The cup is not full.", "B", prompt=prompt, options={"A": "Yes", "B": "No"}) == 1


@pytest.mark.parametrize(
    ("response", "right", "expected"),
    [
        (r"\boxed{0.75}", r"$\boxed{\frac{3}{4}}$", 1),
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
        (r"\boxed{3.46}", r"2\sqrt{3}", 1),
        (r"\boxed{3.5}", r"2\sqrt{3}", 0),
        (r"\boxed{x = 96\,\text{cm}^2}", "96", 1),
        (r"\boxed{8\sqrt3}", r"8\sqrt{3}{squareinches}", 1),
        (r"\boxed{\left(3, -\frac{8}{2}\right)}", "(3,-4)", 1),
        (r"\boxed{(-4, 3)}", "(3,-4)", 0),
        (r"\boxed{2 : 4}", "1:2", 1),
        (r"\boxed{\pi - \tan^{-1}(\dfrac{1}{d})}", r"$\pi-\tan ^{-1}\left(\frac{1}{d}\right)$", 1),
        (r"\boxed{2x}", "2", 0),
        (r"\boxed{2\sin(1)}", "2", 0),
        (r"\boxed{2 \text{ or } 3}", "2", 0),
        ("The cat walks 7 steps in all.", "7", 1),
        ("Sorry.", "7", None),
    ],
)
def test_mathvision_accepts_the_same_formula_or_the_same_value_to_two_decimals(response, right, expected):
    assert score(mathvision.mathvision, response, right) == expected


def test_mathvision_accepts_an_options_letter_or_its_value():
    options = {"A": r"$4 \mathrm{~kg}$", "B": r"$8 \mathrm{~kg}$"}
    found = [score(mathvision.mathvision, rf"\boxed{{{text}}}", "B", options=options) for text in ("B", "8", "A", "9")]
    assert found == [1, 1, 0, None]


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("I think it is the last.\n\nAnswer: J", "J"),
        ("Answer: I", "I"),
        ("Answer: I think that option C fits.", "C"),
        ("D. 1-III, 2-I", "D"),
        ("Answer: $H$", "H"),
        ("Answer: K", None),
    ],
)
def test_mmmu_pro_reads_ten_options_and_tells_the_letter_i_from_the_word(response, letter):
    options = {letter: f"text {number}" for number, letter in enumerate("ABCDEFGHIJ")}
    grade = metrics.accuracy(Sample(Row(None, "", {}), answers=("J",), options=options), response)
    assert grade == (letter and (letter, letter == "J"))


@pytest.mark.parametrize("repeated", ["(", "9", "[1 ", r"\boxed{", "answer is ", " \n"])
def test_an_answer_is_found_after_100000_characters_of_repetition(repeated):
    """A pattern that backtracks, or a parser that recurses without a bound, would never finish this."""
    noise = repeated * (100_000 // len(repeated))
    assert score(metrics.accuracy, noise + "\nAnswer: B", "B", options={"A": "10", "B": "cat"}) == 1
    assert not score(metrics.accuracy, noise, "B", options={"A": "10", "B": "cat"})
    for metric in (mathvista.mathvista_accuracy, mathvision.mathvision, mmmu.mmmu_accuracy):
        assert score(metric, noise + "\nAnswer: 7", "7") == 1
        assert not score(metric, noise, "7")
