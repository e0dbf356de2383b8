"""Tables, whose rows bring their own prompts and settings."""

import base64
import hashlib
import json

import pytest

from qwen3vl_jax.errors import InputError
from qwen3vl_jax.jobs.batch.data import open_batch_data
from tests.cases import user
from tests.evaluation.files import predictions, write
from tests.jobs.demo_files import COLOUR, png, save


def questions(path, prompt=None, system=None):
    return [item.read() for item in open_batch_data(str(path), prompt, system)]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet", ".json", ".jsonl"])
def test_each_row_has_its_own_prompt_and_settings(batch, tmp_path, suffix):
    save(tmp_path / "media/red.png", "red")
    save(tmp_path / "media/clip.mp4", "blue")
    rows = [
        ("a", "media/red.png", None, None),
        ("b", "media/red.png", "How many shapes are there?", None),
        ("c", "media/clip.mp4", "Which way does the shape move?", None),
        ("d", "media/red.png", "Describe this image.", 2),
        ("e", "media/gone.png", None, None),
    ]
    columns = ("id", "File", "Prompt", "max_new_tokens")
    table = write(tmp_path / f"rows{suffix}", [dict(zip(columns, row, strict=True)) for row in rows])
    status, said = batch(table, "--prompt", COLOUR)
    assert status == 0 and "5 samples: 1 failed, 1 cut off" in said
    lines = predictions(tmp_path / "run")
    assert [line["id"] for line in lines] == list("abcde")
    assert [line["response"] for line in lines[:3]] == ["Red.", "1", "Right."]
    assert lines[3]["generated_tokens"] == 2
    assert f"rows{suffix}, " in lines[4]["error"] and "gone.png" in lines[4]["error"]


def test_an_edited_table_has_only_its_new_and_changed_rows_done(batch, tmp_path):
    rows = [{"id": name, "image": save(tmp_path / f"{name}.png", name).name} for name in ("red", "green", "blue")]
    batch(write(tmp_path / "rows.csv", rows), "--prompt", COLOUR)
    rows = [row | {"prompt": "", "note": "new"} for row in [{"id": "new", "image": "red.png"}, *rows]]
    rows[2]["prompt"] = "How many shapes are there?"
    save(tmp_path / "blue.png", "yellow")
    said = batch(write(tmp_path / "rows.csv", rows), "--prompt", COLOUR)[1]
    assert "3 of 4 samples to do" in said and "are not used: note." in said
    assert [line["response"] for line in predictions(tmp_path / "run")] == ["Red.", "Red.", "1", "Yellow."]


def test_rows_may_hold_messages_base64_and_schemas_and_a_broken_row_is_an_error_line(batch, tmp_path):
    save(tmp_path / "blue.png", "blue")
    (tmp_path / "seven.json").write_text('{"const": 7}')
    rows = [
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "blue.png"}, COLOUR]}]},
        {"image": base64.b64encode(png("green")).decode(), "prompt": COLOUR},
        {"prompt": "Hello", "schema": {"const": 6}},
        {"prompt": "Hello", "schema": "seven.json"},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join([*map(json.dumps, rows), '{"prompt": ']))
    assert batch(tmp_path / "rows.jsonl")[0] == 0
    lines = predictions(tmp_path / "run")
    assert [(line["id"], line.get("response")) for line in lines] == list(
        enumerate(["Blue.", "Green.", "6", "7", None])
    )
    assert "line 5" in lines[4]["error"]
    assert "1 of 5 samples to do" in batch(tmp_path / "rows.jsonl")[1]


def test_per_page_divides_each_rows_document(batch, tmp_path):
    save(tmp_path / "a.pdf", "red", "blue")
    table = write(tmp_path / "rows.jsonl", [{"id": 7, "pdf": "a.pdf"}, {"id": 8, "pdf": ["a.pdf", "a.pdf"]}])
    batch(table, "--prompt", COLOUR, "--per-page")
    first, second, refused = predictions(tmp_path / "run")
    assert [(line["id"], line["page"], line["response"]) for line in (first, second)] == [
        (7, 1, "Red."),
        (7, 2, "Blue."),
    ]
    assert "--per-page needs one document a row" in refused["error"]


def test_a_rows_budget_replaces_the_jobs(batch, tmp_path):
    row = {"image": save(tmp_path / "red.png", "red").name}
    batch(
        write(tmp_path / "rows.jsonl", [row, row | {"max_pixels": 64 * 64}]), "--prompt", COLOUR, "--max-new-tokens", 1
    )
    whole, small = predictions(tmp_path / "run")
    assert whole["prompt_tokens"] - small["prompt_tokens"] == 16 - 4


def test_rows_draw_their_own_samples_unless_they_share_a_seed(batch, tmp_path):
    rows = [{"prompt": "Hello", "seed": seed} for seed in (None, None, 5, 5)]
    batch(write(tmp_path / "rows.jsonl", rows), "--temperature", 100, "--max-new-tokens", 8)
    first, second, third, fourth = (line["response"] for line in predictions(tmp_path / "run"))
    assert first != second and third == fourth


def test_an_id_that_comes_twice_stops_the_job_and_check_lists_it(batch, tmp_path):
    table = write(tmp_path / "rows.csv", [{"id": 1, "prompt": "Hi", "top_p": top_p} for top_p in (1, 1, 1)])
    status, said = batch(table)
    assert status == 2 and "line 3: The id '1' is also at" in said and not (tmp_path / "run").exists()
    assert "2 of 3 samples cannot be read" in batch(table, "--check")[1]


def test_settings_are_read_as_spreadsheets_write_them(tmp_path):
    (tmp_path / "rows.csv").write_text(
        'Prompt;Temperature;Max Tokens;stop on loop;stop;fps;seed\nHi;0,7;64.0;TRUE;"\n";0,5;18446744073709551615\n'
    )
    (question,) = questions(tmp_path / "rows.csv")
    expected = {"temperature": 0.7, "max_new_tokens": 64, "stop_on_loop": True, "stop": ("\n",), "seed": 2**64 - 1}
    assert (question.sampling, question.media.fps) == (expected, 0.5)


def test_a_row_may_show_several_pictures_and_a_video_after_a_system_message(tmp_path):
    row = {"image": "a.png", "image_10": "c.png", "image_2": "b.png", "video": "d.mp4", "url": "http://origin/a"}
    rows = [row, {"files": ["a.png", "b.MOV"], "system": "Own."}, {"messages": [user("Hi")]}]
    first, second, chat = questions(write(tmp_path / "rows.jsonl", rows), "Why?", "Common.")
    assert (first.images, first.videos) == (["a.png", "b.png", "c.png"], ["d.mp4"])
    assert (second.images, second.videos) == (["a.png"], ["b.MOV"])
    assert [question.messages()[0]["content"] for question in (first, second, chat)] == ["Common.", "Own.", "Common."]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Hi", "temperature": "warm"}, "temperature must be a number"),
        ({"prompt": "Hi", "max_new_tokens": "1,024"}, "max_new_tokens must be a number"),
        ({"prompt": "Hi", "max_new_tokens": "2.000"}, "may mark thousands or decimals"),
        ({"prompt": "Hi", "max_new_tokens": 2, "max_tokens": 3}, "'max_new_tokens' and its 'max_tokens' differ"),
        ({"prompt": "Hi", "top_p": 2}, "top_p must be a number from 0 to 1"),
        ({"prompt": "Hi", "stop_on_loop": "perhaps"}, "true or false"),
        ({"prompt": "Hi", "schema": "{type"}, "schema is not valid JSON"),
        ({"prompt": "Hi", "image": ""}, "names no image"),
        ({"prompt": "", "image": "a.png"}, "prompt is empty"),
        ({"messages": [user("Hi"), {"role": "assistant", "content": "Ho"}]}, "nothing to answer"),
        ({"image": "a.png"}, "Give --prompt"),
        ({"photo": "a.png"}, "has no column file, image"),
    ],
)
def test_a_fault_is_named(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        questions(write(tmp_path / "rows.csv", [{"id": 1, **row}], ";"))


@pytest.mark.parametrize(
    ("more", "is_same"),
    [({}, True), ({"image_2": "b.png"}, True), ({"pdf": "b.pdf"}, False), ({"images": ["a.png", "b.png"]}, False)],
)
def test_a_row_keeps_its_digest_of_reader_version_2_unless_it_now_shows_other_media(tmp_path, more, is_same):
    row = {"image": "a.png", "prompt": "Why?", **more}
    (question,) = questions(write(tmp_path / "rows.jsonl", [row]))
    assert (question.digest == hashlib.sha256(ascii((sorted(row.items()), {})).encode()).hexdigest()[:32]) == is_same


def test_an_input_follows_its_instruction(tmp_path):
    rows = [{"instruction": "Add", "input": text} for text in ("2 2", "")]
    assert [question.prompt for question in questions(write(tmp_path / "rows.csv", rows))] == ["Add\n2 2", "Add"]


@pytest.mark.parametrize("command", ["batch", "evaluate"])
def test_parquets_padding_does_not_reach_the_prompt(job, tmp_path, command):
    def row(key):
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": "go", "arguments": {key: "x"}}]}
        tool = {"type": "function", "function": {"name": "go", "parameters": {"properties": {key: {"type": "string"}}}}}
        return {
            "messages": [{"role": "user", "content": "?"}, call, {"role": "tool", "content": "ok"}],
            "tools": [tool],
        }

    counts = []
    for suffix in ("parquet", "jsonl"):
        table = write(tmp_path / f"rows.{suffix}", [row("box"), row("word")])
        job(command, table, "--output", tmp_path / suffix, "--max-new-tokens", 1)
        counts.append([line["prompt_tokens"] for line in predictions(tmp_path / suffix)])
    assert counts[0] == counts[1]


def test_check_finds_a_row_without_a_prompt(batch, tmp_path):
    save(tmp_path / "a.png", "red")
    table = write(tmp_path / "rows.csv", [{"image": "a.png", "prompt": text} for text in ("Why?", "")])
    assert "line 3: Its prompt is empty" in batch(table, "--check")[1]
    assert batch(table, "--check", "--prompt", "How?")[0] == 0


def test_a_row_whose_budget_is_over_the_jobs_fails_alone(batch, tmp_path):
    row = {"image": save(tmp_path / "red.png", "red").name}
    batch(write(tmp_path / "rows.jsonl", [row | {"min_pixels": 960 * 960}, row]), "--prompt", COLOUR)
    large, usual = predictions(tmp_path / "run")
    assert "max_pixels" in large["error"] and usual["response"] == "Red."
