"""Rows as other trainers take them give the tokens and the targets of the same plain messages."""

import json
import re

import pyarrow
import pytest
from pyarrow import parquet

from qwen3vl_jax.errors import InputError
from qwen3vl_jax.processing import Processor
from qwen3vl_jax.training import Example
from qwen3vl_jax.training.dataset import Conversations
from tests.cases import picture
from tests.processing.samples import write_checkpoint

END = "<|im_end|>"
TOOL = {"name": "zoom", "parameters": {"type": "object"}}
CALL = {"name": "zoom", "arguments": {"x": 3}}
WRITTEN_CALL = '<tool_call>\n{"name": "zoom", "arguments": {"x": 3}}\n</tool_call>'
IMAGE = {"type": "image", "image": "a.png"}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def said(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


def chat(*contents, **more):
    return {"messages": [turn(("user", "assistant")[i % 2], content) for i, content in enumerate(contents)], **more}


@pytest.fixture
def read(checkpoint, tmp_path):
    """Returns the text and the learnt text of each of a row's examples, and the keys of its media."""
    picture(0, 64, 96).save(tmp_path / "a.png")

    def read(row, variant="dense", suffix=".jsonl"):
        processor, path = Processor.from_folder(checkpoint(variant)), tmp_path / f"rows{suffix}"
        if suffix == ".parquet":
            parquet.write_table(pyarrow.Table.from_pylist([row]), path)
        else:
            path.write_text(json.dumps([row], indent=2) if suffix == ".json" else json.dumps(row))
        decode = processor.tokenizer.decode
        return [
            (
                decode(example.prompt.token_ids, False),
                decode(example.prompt.token_ids[example.is_target], False),
                [item.key for item in example.prompt.media],
            )
            for example in Conversations(str(path), processor, None, 1024).examples(0)
        ]

    return read


ABOUT_A_PICTURE = chat([IMAGE, "What?"], "Red.")
WITH_SYSTEM = {"messages": [turn("system", "Be brief."), *chat("One?", "1", "Two?", "2")["messages"]]}
WITH_TOOLS = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        turn("user", "Zoom"),
        turn("assistant", "", tool_calls=[CALL]),
        turn("tool", "ok"),
        turn("assistant", "Done."),
    ],
}
PLACEHOLDERS = [{"type": "image", "text": None, "index": 0}, {"type": "text", "text": "What?", "index": None}]
SAME = {
    "tags": (chat("<image>What?", "Red.", images=["a.png"]), ABOUT_A_PICTURE),
    "no tags": (chat("What?", "Red.", image="a.png"), ABOUT_A_PICTURE),
    "image folder": (chat("What?", "Red.", file_name="a.png"), ABOUT_A_PICTURE),
    "trl parts": (chat(PLACEHOLDERS, [{"type": "text", "text": "Red."}], images=[{"path": "a.png"}]), ABOUT_A_PICTURE),
    "alpaca": ({"instruction": "<image>What?", "input": "", "output": "Red.", "images": ["a.png"]}, ABOUT_A_PICTURE),
    "alpaca input": ({"instruction": "Add", "input": "2 2", "output": 4}, chat("Add\n2 2", "4")),
    "frames": (chat("<video>What?", "Red.", videos=[["a.png"] * 2]), chat([{"video": ["a.png"] * 2}, "What?"], "Red.")),
    "history": ({"system": "Be brief.", "history": [["One?", "1"]], "query": "Two?", "response": "2"}, WITH_SYSTEM),
    "system column": (
        {
            "system": "Be brief.",
            "conversations": [said("human", "One?"), said("gpt", "1"), said("human", "Two?"), said("gpt", "2")],
        },
        WITH_SYSTEM,
    ),
    "pairs": ({"conversation": [{"human": "One?", "assistant": "1"}], "id": 7}, chat("One?", "1")),
    "written out": ({"messages": json.dumps(WITH_SYSTEM["messages"])}, WITH_SYSTEM),
    "repeated prompt": (chat("One?", "1", prompt="One?", prompt_id="x"), chat("One?", "1")),
    "llama-factory tools": (
        {
            "tools": json.dumps([TOOL]),
            "conversations": [
                said("human", "Zoom"),
                said("function_call", json.dumps(CALL)),
                said("observation", "ok"),
                said("gpt", "Done."),
            ],
        },
        WITH_TOOLS,
    ),
    "ms-swift tools": (
        {
            "tools": json.dumps(WITH_TOOLS["tools"]),
            "messages": [
                turn("user", "Zoom"),
                turn("tool_call", json.dumps(CALL)),
                turn("tool_response", "ok"),
                turn("assistant", "Done."),
            ],
        },
        WITH_TOOLS,
    ),
}


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize(("row", "plain"), SAME.values(), ids=SAME)
def test_a_layout_gives_the_example_of_the_plain_messages(read, row, plain, suffix):
    assert read(row, suffix=suffix) == read(plain)


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"weight": 0}, {"train": "false"}, {"masked": True}, {"loss_scale": 0.0}]
)
def test_a_turn_that_is_not_to_be_learnt_is_seen_but_not_learnt(read, flag):
    row = chat("2+2?", "Five.", "Again.", "Four.")
    row["messages"][1] |= flag
    ((text, learnt, _),) = read(row)
    assert "Five." in text
    assert learnt == f"Four.{END}"


def test_of_a_prompt_and_its_completion_only_the_completion_is_learnt(read):
    *prompt, completion = chat("One?", "1", "Two?", "2")["messages"]
    assert read({"prompt": prompt, "completion": [completion]})[0][1] == f"2{END}"


def test_calls_are_learnt_and_results_are_not(read):
    assert read(WITH_TOOLS)[0][1] == f"{WRITTEN_CALL}{END}Done.{END}"
    calls = [{"type": "function", "function": {"name": "zoom", "arguments": '{"x": 3}'}}]
    assert (
        read({"conversations": [said("human", "Zoom"), said("gpt", "", tool_calls=calls)]})[0][1] == WRITTEN_CALL + END
    )
    parallel = [turn("user", "Zoom"), turn("assistant", "Yes."), *[turn("tool_call", json.dumps(CALL))] * 2]
    assert read({"messages": parallel})[0][1] == f"Yes.\n{WRITTEN_CALL}\n{WRITTEN_CALL}{END}"


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("variant", ["thinking", "dense"])
def test_reasoning_is_a_target_whether_or_not_the_template_renders_it(read, key, variant, caplog):
    row = {"conversations": [said("human", "2+2?"), said("gpt", "Four.", **{key: "Two pairs."})]}
    assert read(row, variant)[0][1] == f"<think>\nTwo pairs.\n</think>\n\nFour.{END}"
    assert not caplog.text


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"content": "Four."}, "Four."),
        ({"content": [{"type": "text", "text": "Fo"}, {"type": "text", "text": "ur."}]}, "Four."),
        ({"tool_calls": [{"function": CALL}]}, ""),
    ],
)
def test_an_instruct_model_gets_a_reasoning_field_as_it_gets_think_tags(read, fields, answer):
    def row(**reply):
        return {"messages": [turn("user", [IMAGE]), {"role": "assistant", **reply}, *chat("Sure?", "Yes.")["messages"]]}

    tagged = fields | {"content": f"<think>\nTwo pairs.\n</think>\n\n{answer}"}
    assert read(row(**fields, reasoning_content="Two pairs.\n")) == read(row(**tagged))


def test_a_thinking_model_sees_each_turn_with_its_own_reasoning_and_no_earlier_one(read):
    answers = "<think>\nTwo pairs.\n</think>\n\nFour.", "<think>\nTwo threes.\n</think>\n\nSix."
    first, second = read(chat("2+2?", answers[0], "3+3?", answers[1]), "thinking")
    assert (first[1], second[1]) == (answers[0] + END, answers[1] + END)
    assert f"assistant\nFour.{END}" in second[0]


GOOD, BAD = (chat("One?", "1", "Two?", answer)["messages"] for answer in ("2", "3"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": GOOD[:3], "chosen": GOOD[3:], "rejected": BAD[3:]},
        {"prompt": "Two?", "chosen": GOOD, "rejected": BAD, "messages": GOOD, "score_chosen": 9},
        {"conversations": GOOD[:3], "chosen": said("gpt", "2"), "rejected": said("gpt", "3")},
        {"history": [["One?", "1"]], "instruction": "Two?", "chosen": "2", "rejected": "3"},
        {"messages": GOOD, "rejected_response": "3"},
        {"messages": GOOD, "rejected_messages": BAD},
    ],
)
def test_a_preference_gives_the_chosen_and_the_rejected_answer(read, row):
    chosen, rejected = read(row)
    assert (chosen[0], rejected[0]) == (read({"messages": GOOD})[0][0], read({"messages": BAD})[0][0])
    assert (chosen[1], rejected[1]) == (f"2{END}", f"3{END}")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [turn("user", "?"), {"role": "assistant", "contnet": "4"}]}, "'contnet'.*'content'"),
        ({"messages": [turn("user", "?"), {"role": "assistant", "text": "4"}]}, "no content, only 'text'"),
        ({"messages": [turn("user", "?"), turn("assistant", "4", loss_scale=0.5)]}, "'loss_scale' is 0.5"),
        ({"messages": [turn("user", "?", loss=True), turn("assistant", "4")]}, "Only an assistant's turn"),
        (chat("?", "4", sample_weight=2), "'sample_weight'"),
        (chat("?", "4", photo="a.png"), "'photo' holds media"),
        (chat("?", "4", kto_tag=False), "KTO"),
        (chat("<audio>?", "4", audios=["a.wav"]), "no sound"),
        (chat("<|vision_start|>a.png<|vision_end|> What?", "Red."), "would see no image"),
        (chat("<img>a.png</img> What?", "Red."), "would see no image"),
        (chat("<image>What?", "Red."), "more <image> tags"),
        (chat("<image>What?", "Red.", images=["a.png"] * 2), "more images than"),
        (chat("?", ""), "An answer is empty"),
        (chat("?", "4", tools="[{"), "tools is not valid JSON"),
        (WITH_SYSTEM | {"system": "Other."}, "differ"),
        ({"prompt": "?", "rejected": "5"}, 'no "chosen"'),
    ],
)
def test_what_cannot_be_followed_is_an_error_that_names_it(read, row, message):
    with pytest.raises(InputError, match=rf"rows.jsonl, line 1.*{message}"):
        read(row)


def test_keys_that_only_describe_a_row_are_listed_once(read, caplog):
    read(chat("?", "4", id=1, image_id=2, language="en"))
    assert re.findall(r"not used: (.*)", caplog.text) == ["['id', 'image_id', 'language']."]


def test_the_targets_are_found_under_a_template_that_is_not_qwens(tmp_path):
    turns = "{% for m in messages %}{{ m.role | capitalize }}: "
    turns += "{{ m.content if m.content is string else m.content[0].text }}<|file_sep|>\n{% endfor %}"
    (write_checkpoint(tmp_path) / "chat_template.jinja").write_text(
        turns + "{{ 'Assistant:' if add_generation_prompt }}"
    )
    processor = Processor.from_folder(tmp_path)
    (example,) = Example.from_row(processor, chat("a<|file_sep|>\nAssistant: b", "Two.", "More?", "Four."))
    learnt = example.prompt.token_ids[example.is_target]
    assert processor.tokenizer.decode(learnt, skip_special_tokens=False) == " Two.<|file_sep|> Four.<|file_sep|>"
