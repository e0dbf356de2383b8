"""Whole runs of the demo model over folders."""

import json
import os
import shlex
import shutil

import pytest
from PIL import Image

from tests.evaluation.files import predictions, read_json
from tests.jobs.demo_files import COLOUR, circle, save
from tests.test_docs import examples


@pytest.fixture
def photos(tmp_path):
    for colour in ("red", "blue"):
        save(tmp_path / f"photos/{colour}.png", colour)
    return tmp_path / "photos"


def answers(tmp_path):
    return {line["id"]: line.get("response") for line in predictions(tmp_path / "run")}


def test_each_file_of_a_mixed_folder_gets_one_line(batch, photos, tmp_path):
    save(photos / "2024 [trip]/grün.JPG", "green")
    save(photos / "scan.pdf", "yellow")
    save(photos / "clip.mp4", "purple")
    for name in ("torn.jpg", "torn.mp4", "torn.pdf", "notes.txt", ".DS_Store", "._red.png"):
        (photos / name).write_bytes(b"torn")
    save(photos / ".thumbnails/red.png", "red")
    status, said = batch(photos, "--prompt", COLOUR, "--max-new-tokens", 12)
    assert status == 0 and "8 samples: 3 failed" in said and "Skipped 1 files" in said and "notes.txt" in said
    found = answers(tmp_path)
    assert "urple" in found.pop("clip.mp4")
    assert found == {
        **{"2024 [trip]/grün.JPG": "Green.", "blue.png": "Blue.", "red.png": "Red.", "scan.pdf": "Yellow."},
        **dict.fromkeys(["torn.jpg", "torn.mp4", "torn.pdf"]),
    }
    first, *_, last = predictions(tmp_path / "run")
    assert set(first) == {"id", "response", "finish_reason", "prompt_tokens", "generated_tokens"}
    assert set(last) == {"id", "error"} and "torn.pdf" in last["error"]
    assert read_json(tmp_path / "run/run.json").items() >= {"format_version": 1, "kind": "batch"}.items()


def test_a_second_run_does_only_the_new_the_changed_and_the_failed(batch, photos, tmp_path):
    save(photos / "changed.bmp", "red")
    (photos / "mended.png").write_bytes(b"torn")
    assert "4 of 4 samples to do" in batch(photos, "--prompt", COLOUR)[1]
    for name, colour in {"added.png": "green", "changed.bmp": "orange", "mended.png": "yellow"}.items():
        save(photos / name, colour)
    said = batch(photos, "--prompt", COLOUR)[1]
    assert "3 of 5 samples to do" in said and "1 answered samples have changed" in said
    assert list(answers(tmp_path).values()) == ["Green.", "Blue.", "Orange.", "Yellow.", "Red."]
    assert "0 of 5 samples to do" in batch(photos, "--prompt", COLOUR)[1]
    assert answers(tmp_path)["changed.bmp"] == "Orange."


def test_files_that_were_moved_or_copied_are_not_done_again(batch, photos, tmp_path):
    batch(photos, "--prompt", COLOUR)
    moved = photos.rename(tmp_path / "moved")
    os.utime(moved / "red.png", (1, 1))
    assert "0 of 2 samples to do" in batch(moved, "--prompt", COLOUR)[1]


@pytest.mark.parametrize("has_parts", [True, False])
def test_the_answer_for_a_file_that_is_gone_returns_with_the_file(batch, photos, tmp_path, has_parts):
    batch(photos, "--prompt", COLOUR)
    if not has_parts:
        shutil.rmtree(tmp_path / "run/parts")
    (photos / "blue.png").rename(tmp_path / "blue.png")
    said = batch(photos, "--prompt", COLOUR)[1]
    assert answers(tmp_path) == {"red.png": "Red."} and "1 earlier answers are" in said
    (tmp_path / "blue.png").rename(photos / "blue.png")
    assert "0 of 2 samples to do" in batch(photos, "--prompt", COLOUR)[1]
    assert answers(tmp_path) == {"blue.png": "Blue.", "red.png": "Red."}


def test_per_page_gives_a_line_for_each_page(batch, tmp_path):
    folder = save(tmp_path / "scans/a.pdf", "red", "green", "blue").parent
    save(folder / "b.tif", "yellow", "purple")
    save(folder / "c.png", "orange")
    (folder / "d.pdf").write_bytes(b"%PDF-torn")
    command = [folder, "--prompt", COLOUR, "--per-page"]

    def pages():
        return [(line["id"][0], line.get("page"), line.get("response")) for line in predictions(tmp_path / "run")]

    assert batch(*command)[0] == 0
    kept = [("b", 1, "Yellow."), ("b", 2, "Purple."), ("c", 1, "Orange.")]
    assert pages() == [("a", 1, "Red."), ("a", 2, "Green."), ("a", 3, "Blue."), *kept, ("d", None, None)]
    save(folder / "a.pdf", "blue", "red")
    save(folder / "d.pdf", "green")
    assert "3 of 6 samples to do" in batch(*command)[1]
    assert pages() == [("a", 1, "Blue."), ("a", 2, "Red."), *kept, ("d", 1, "Green.")]


def test_per_page_turns_a_photo_upright_once_and_answers_a_video_whole(batch, tmp_path):
    folder = save(tmp_path / "media/clip.mp4", "red").parent
    exif = Image.Exif()
    exif[0x0112] = 3
    circle("red", left=10).rotate(180).save(folder / "turned.jpg", exif=exif)
    batch(folder, "--prompt", "Locate the red circle.", "--per-page", "--max-new-tokens", 40)
    clip, photo = predictions(tmp_path / "run")
    assert "response" in clip and "page" not in clip
    assert json.loads(photo["response"])["bbox_2d"][0] <= 100


def test_without_per_page_a_document_is_one_question_about_all_its_pages(batch, tmp_path):
    folder = save(tmp_path / "scans/1.pdf", "red").parent
    save(folder / "3.pdf", "red", "red", "red")
    batch(folder, "--prompt", COLOUR, "--max-new-tokens", 1)
    one, three = predictions(tmp_path / "run")
    assert three["prompt_tokens"] - one["prompt_tokens"] == 2 * (16 + 2) and "page" not in three


def test_a_schema_is_enforced(batch, photos, tmp_path):
    schema = {"type": "object", "properties": {"ok": {"const": 7}}, "required": ["ok"], "additionalProperties": False}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    assert batch(photos, "--prompt", COLOUR, "--schema", tmp_path / "schema.json")[0] == 0
    assert [json.loads(answer) for answer in answers(tmp_path).values()] == [{"ok": 7}] * 2


def test_the_summary_counts_loops(batch, photos, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"type": "string", "pattern": "^[~]{900}$"}))
    said = batch(photos, "--prompt", COLOUR, "--schema", tmp_path / "schema.json", "--stop-on-loop")[1]
    assert "2 samples: 0 failed, 0 cut off, 2 stopped in a loop" in said
    assert {line["finish_reason"] for line in predictions(tmp_path / "run")} == {"loop"}


@pytest.mark.slow
def test_the_summary_counts_cut_reasoning(batch, checkpoint, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Why?"}')
    flags = ["--model", checkpoint("thinking"), "--reasoning-budget", 2, "--max-new-tokens", 8]
    assert "1 with their reasoning cut" in batch(tmp_path / "rows.jsonl", *flags)[1]
    (line,) = predictions(tmp_path / "run")
    assert line["reasoning_was_cut"] and line["response"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--prompt", "Why?"], "prompt is What colour"),
        (["--per-page"], "per_page is False there"),
        (["--system", "Be brief."], "system is None there"),
        (["--temperature", "1"], "temperature is None there"),
    ],
)
def test_other_settings_are_refused_and_change_nothing(batch, photos, tmp_path, change, message):
    batch(photos, "--prompt", COLOUR)
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")}
    status, said = batch(photos, "--prompt", COLOUR, *change)
    assert status == 2 and message in said
    assert {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*")} == before


def test_a_limit_is_a_trial_that_the_whole_run_goes_on_from(batch, photos, tmp_path):
    batch(photos, "--prompt", COLOUR, "--limit", 1)
    assert answers(tmp_path) == {"blue.png": "Blue."}
    assert "1 of 2 samples to do" in batch(photos, "--prompt", COLOUR)[1]


def test_the_output_may_lie_in_the_data(batch, photos):
    for left in (2, 0):
        said = batch(photos, "--prompt", COLOUR, "--output", photos / "answers")[1]
        assert f"{left} of 2 samples to do" in said and "Skipped" not in said


def test_a_run_without_any_answer_fails(batch, tmp_path):
    (tmp_path / "torn.png").write_bytes(b"torn")
    status, said = batch(tmp_path / "torn.png", "--prompt", COLOUR)
    assert status == 2 and "No sample was answered" in said and answers(tmp_path) == {"torn.png": None}


def test_a_folder_needs_a_prompt(batch, photos, tmp_path):
    status, said = batch(photos)
    assert status == 2 and "Give --prompt" in said and not (tmp_path / "run").exists()


def test_check_lists_every_fault_without_a_model(batch, photos, tmp_path):
    assert batch(photos, "--check", "--model", "nowhere") == (0, "All 2 samples can be read.\n")
    (photos / "cut.png").write_bytes((photos / "red.png").read_bytes()[:300])
    (photos / "empty.mp4").touch()
    status, said = batch(photos, "--check", "--model", "nowhere")
    assert status == 2 and "cut.png: " in said and "empty.mp4: " in said and "2 of 4 samples cannot be read" in said
    assert not (tmp_path / "run").exists()


def test_the_examples_of_the_batch_page_run(batch, tmp_path, monkeypatch):
    for name in ("photos/2024/a.jpg", "photos/clip.mp4", "scans/may/a.pdf"):
        save(tmp_path / name, "red")
    (tmp_path / "rows.csv").write_text(examples("docs/batch.md", "csv")[0])
    monkeypatch.chdir(tmp_path)
    for _, _, _, data, *flags in map(shlex.split, examples("docs/batch.md", "sh")[0].splitlines()):
        assert batch(data, *flags, "--max-new-tokens", 12)[0] == 0
    assert [line["response"] for line in predictions(tmp_path / "runs/rows")] == ["1", "Right."]
    assert (
        predictions(tmp_path / "runs/photos")[0].keys()
        == json.loads(examples("docs/batch.md", "json")[0].split("\n")[0]).keys()
    )


def test_a_files_name_cannot_steer_the_terminal(batch, photos):
    (photos / "[bold]torn\x1b[2J.png").write_text("junk")
    status, said = batch(photos, "--check")
    assert status == 2 and "[bold]torn\\x1b[2J.png" in said and "\x1b" not in said
