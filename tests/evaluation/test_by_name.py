"""Benchmarks by name and by `hf://` path, from a stand-in for the hub that holds rows in each source's columns."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from qwen3vl_jax.config import Config
from qwen3vl_jax.config.presets import PRESETS
from qwen3vl_jax.errors import InputError
from qwen3vl_jax.evaluation import find_task, official_sampling, published
from qwen3vl_jax.evaluation.data_choices import DataChoices
from qwen3vl_jax.evaluation.dataset import Dataset
from qwen3vl_jax.evaluation.score_run import score_run
from qwen3vl_jax.evaluation.tasks import TASKS
from qwen3vl_jax.storage.hub import locate
from tests.evaluation.files import b64, hub_image, png, read_json, saved_run, shown, write
from tests.evaluation.hub import serving_datasets

IMAGE, ASKED = {"image": hub_image()}, {"question": "Which pet?"}
VOTES = {"question_id": 3, **ASKED, **IMAGE}
MMMU = {"id": "validation_Art_1", "question": "<image 1> Which?", "options": "['cat', 'dog']", "explanation": ""}
MMMU |= {"image_1": hub_image(), "image_2": None, "img_type": "['Photographs']", "answer": "B"}
FIGURE = {"image": "images/1.jpg", "decoded_image": hub_image(), **ASKED}
DOCUMENT = {"questionId": "7", **ASKED, **IMAGE, "answers": ["dog"], "data_split": "val"}
ROWS = {
    "mmmu": MMMU | {"topic_difficulty": "Easy", "question_type": "multiple-choice", "subfield": "Pets"},
    "mmmu_pro": MMMU | {"topic_difficulty": "Easy", "subject": "Art"},
    "mmstar": {"index": 0, "question": "Which?\nOptions: A: cat, B: dog", "image": png(), "answer": "B"}
    | {"category": "a", "l2_category": "b", "meta_info": {"source": "x", "image_path": "images/0.jpg"}},
    "mmbench": {"index": 2, **ASKED, "hint": "nan", "answer": "B", "A": "cat", "B": "dog", "C": "nan", "D": "nan"}
    | {"category": "a", **IMAGE, "source": "scienceqa", "L2-category": "b", "comment": "nan", "split": "dev"},
    "realworldqa": {**IMAGE, "question": "Which?\n\nA. cat\nB. dog", "answer": "B", "image_path": "0.webp"},
    "ai2d": {**ASKED, "options": ["cat", "dog"], "answer": "1", **IMAGE},
    "ocrbench": {"dataset": "IIIT5K", **ASKED, "question_type": "Regular", "answer": ["dog"], **IMAGE},
    "docvqa": DOCUMENT | {"question_types": ["form"], "docId": 1, "ucsf_document_id": "pybv0228"},
    "infovqa": DOCUMENT | {"image_url": "elsewhere/7.png", "operation/reasoning": [], "ocr": "['{}']"},
    "chartqa": {"type": "human_test", **ASKED, "answer": "dog", **IMAGE},
    "textvqa": VOTES | {"image_id": "ab", "flickr_original_url": "x/a.jpg", "answers": ["dog"] * 10, "image_width": 48},
    "vqav2": VOTES | {"multiple_choice_answer": "dog", "answers": [{"answer": "dog"}] * 10, "image_id": 4},
    "mathvista": FIGURE | {"pid": "1", "choices": ["cat", "dog"], "answer": "dog", "query": "Which?", "unit": None},
    "mathvision": FIGURE | {"id": "1", "options": ["cat", "dog"], "answer": "B", "level": 1, "subject": "logic"},
    "pope": {"id": "0", "question_id": "1", **ASKED, "answer": "yes", "image_source": "COCO_1", **IMAGE}
    | {"category": "random"},
    "mme": {"question_id": "color/1.png", **IMAGE, **ASKED, "answer": "Yes", "category": "color"},
    "hallusionbench": {"category": "VS", "subcategory": "chart", "visual_input": "1", "set_id": "0", "figure_id": "1"}
    | {"question_id": "0", **ASKED, "gt_answer_details": "It is.", "gt_answer": "1", "filename": "./VS/0_1.png"}
    | IMAGE,
    "refcoco": {"index": 1, "split": "RefCOCO_val", "image": b64(), "question": "dog", "answer": "[0, 0, 48, 32]"},
    "screenspot_pro": {"img_filename": "os/1.png", "bbox": [0, 0, 48, 32], "instruction": "close", "id": "os_0"}
    | {"img_size": [48, 32], "ui_type": "icon", "group": "OS"},
}
RIGHT = dict.fromkeys(["pope", "mme", "hallusionbench"], "Yes.")
RIGHT |= dict.fromkeys(["refcoco", "screenspot_pro"], "[0, 0, 1000, 1000]")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_datasets(tmp_path / "cache", monkeypatch) as server:
        yield server


def publish(hub, tmp_path, name, rows, **more):
    source = find_task(name).source
    file = source.files.replace("*", "00000")
    return hub.commit(source.repository, {file: write(tmp_path / "upload" / file, rows).read_bytes(), **more})


@pytest.mark.parametrize("name", [task.name for task in TASKS if task.source and task.fetch_by_hand is None])
def test_a_name_downloads_only_its_split_and_its_columns_are_read(hub, tmp_path, name):
    commit = publish(hub, tmp_path, name, [ROWS[name]], **{"data/train-0.parquet": b"x", "images/os/1.png": png()})
    data = DataChoices().open(name.upper())
    (sample,) = data
    assert (data.task.name, data.pattern) == (name, str(data.task.source.at(commit)))
    (image,) = shown(sample)
    assert png() == (image if isinstance(image, bytes) else Path(image).read_bytes())
    assert data.task.metric(sample, RIGHT.get(name, "dog")).score == 1
    assert len(hub.downloads) == 1 + (name == "screenspot_pro") and data.is_as_published


def test_a_run_resumes_with_the_revision_that_it_recorded_and_without_the_hub(hub, evaluate, tmp_path, monkeypatch):
    rows = [ROWS["mmstar"] | {"index": index} for index in range(2)]
    first = publish(hub, tmp_path, "mmstar", rows)
    command = ["--data", "mmstar", "--model", "demo", "--max-new-tokens", 2, "--output", tmp_path / "run"]
    assert evaluate(*command, "--limit", 1)[0] == 0
    second = publish(hub, tmp_path, "mmstar", rows[::-1])
    assert second in DataChoices().open("mmstar").pattern
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, said = evaluate(*command)
    assert status == 0 and "1 of 2 samples to do" in said
    assert evaluate("--data", "mmstar", "--score-only", "--output", tmp_path / "run")[0] == 0
    scores = read_json(tmp_path / "run/scores.json")
    assert (scores["data"], scores["published"]) == (f"hf://datasets/Lin-Chen/MMStar@{first}/mmstar.parquet", None)
    assert len(hub.downloads) == 2


@pytest.mark.slow
def test_a_model_that_joins_a_grid_gets_the_revision_that_the_others_had(hub, evaluate, tmp_path):
    first = publish(hub, tmp_path, "mmstar", [ROWS["mmstar"]])
    command = ["--data", "mmstar", "--max-new-tokens", 2, "--output", tmp_path / "grid"]
    copy = shutil.copytree(locate("demo"), tmp_path / "models/copy")
    assert evaluate(*command, "--model", tmp_path / "models/*")[0] == 0
    publish(hub, tmp_path, "mmstar", [ROWS["mmstar"] | {"answer": "A"}])
    assert evaluate(*command, "--model", "demo")[0] == 0
    assert evaluate(*command, "--model", "demo", copy)[0] == 0
    assert evaluate("--data", "mmstar", "--score-only", "--output", tmp_path / "grid")[0] == 0
    results = read_json(tmp_path / "grid/results.json")
    assert [(result["data"], result["run"]) for result in results] == [
        ("mmstar", "demo/mmstar"),
        ("mmstar", "copy/mmstar"),
    ]
    assert all(first in read_json(tmp_path / "grid" / result["run"] / "scores.json")["data"] for result in results)
    assert len(hub.downloads) == 1


def test_a_path_may_name_a_revision_and_brings_the_images_that_its_table_names(hub):
    line = json.dumps({"image": "photos/a.PNG", **ASKED, "answer": "dog"}).encode()
    first = hub.commit("me/pets", {"test.jsonl": line, "photos/a.PNG": png(), "train.jsonl": b""})
    hub.commit("me/pets", {"test.jsonl": b"{}"})
    (sample,) = DataChoices().open(f"hf://datasets/me/pets@{first}/test.jsonl")
    assert shown(sample)[0].endswith(f"{first}/photos/a.PNG")
    assert sorted(hub.downloads) == ["photos/a.PNG", "test.jsonl"]


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        ("mmstr", "no built-in benchmark.*mmstar"),
        ("vqa", "no built-in benchmark"),
        ("videomme", r"hf download lmms-eval/Video-MME .*\n  unzip .*\nThen give --data 'Video-MME/videomme/test-\*"),
        ("pope", "Cannot download.*hf download lmms-lab-encoder/POPE"),
        ("hf://datasets/me/gated/a.csv", "is gated. Accept its terms at .*datasets/me/gated, run `hf auth login`"),
        ("hf://datasets/me/pets/b-*.csv", "No file matches"),
        ("hf://me/pets", "Write 'hf://datasets/OWNER/NAME"),
    ],
)
def test_data_that_cannot_be_downloaded_says_what_to_do(hub, data, advice):
    for repository in ("me/pets", "me/gated"):
        hub.commit(repository, {"a.csv": b"question\nWhy?"})
    hub.gated.add("me/gated")
    with pytest.raises(InputError, match=advice):
        DataChoices().open(data)


def test_the_list_has_each_tasks_source_metric_and_published_scores(evaluate):
    status, said = evaluate("--list")
    block = said[said.index("ocrbench\n") : said.index("docvqa\n")]
    assert status == 0 and all(f"{task.name}\n" in said for task in TASKS)
    assert all(text in block for text in ("echo840/OCRBench", "contains, out of 1000", "Instruct  2B 858, 4B 881"))


def test_a_published_score_is_that_of_the_same_size_and_variant(monkeypatch):
    def score(config, sampling=official_sampling.INSTRUCT, task="mmstar"):
        monkeypatch.setattr(published, "official_sampling", lambda processor: sampling)
        found = published.published_score(task, SimpleNamespace(config=config))
        return found and (found["model"], found["score"])

    assert score(PRESETS["8B"]) == ("Qwen3-VL-8B-Instruct", 70.9)
    assert score(PRESETS["30B-A3B"], official_sampling.THINKING) == ("Qwen3-VL-30B-A3B-Thinking", 75.5)
    assert score(PRESETS["8B"], task="pope") is None
    assert score(replace(PRESETS["8B"], vision=replace(PRESETS["8B"].vision, deepstack_indexes=()))) is None


def test_qwens_own_configs_get_their_own_size_and_their_successors_none(shared, monkeypatch):
    monkeypatch.setattr(published, "official_sampling", lambda processor: official_sampling.INSTRUCT)
    for folder in (file.parent for file in shared.glob("released/Qwen3*/config.json")):
        found = published.published_score("mmstar", SimpleNamespace(config=Config.from_folder(folder)))
        size = re.match(r"Qwen3-VL-[\dAB-]+-", folder.name)
        assert (found and found["model"]) == (size and f"{size[0]}Instruct"), folder.name


@pytest.mark.parametrize(
    ("file", "choices", "is_shown"),
    [
        ("MMStar/mmstar.parquet", {}, True),
        ("MMStar/mmstar.parquet", {"prompt_template": "{question}"}, False),
        ("MMStar/mmstar.parquet", {"metric": "exact"}, False),
        ("mine.parquet", {"task": "mmstar"}, False),
    ],
)
def test_a_published_score_stands_only_beside_the_benchmarks_own_data_and_prompt(tmp_path, file, choices, is_shown):
    data = Dataset(str(write(tmp_path / file, [ROWS["mmstar"]])), **choices)
    figure = {"model": "Qwen3-VL-8B-Instruct", "score": 70.9, "note": None}
    score_run(data, saved_run(tmp_path / "run", data, ["B"]), published=figure)
    assert ("70.9 for Qwen3-VL-8B-Instruct" in (tmp_path / "run/report.html").read_text()) == is_shown
