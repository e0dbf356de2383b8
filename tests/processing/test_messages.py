import json
import re

import pytest
import tokenizers

from demo_recipe.files import ADDED_TOKENS, SPECIAL_TOKENS
from qwen3vl_jax.errors import CheckpointError, InputError
from qwen3vl_jax.processing import Processor, read_messages
from qwen3vl_jax.processing.media.pacing import paced_by
from qwen3vl_jax.processing.text.messages import MediaPart, normalise
from tests.processing.samples import TOOL_CHAT, TOOLS, encoded, image, noise, shown, user, video, write_checkpoint
from tests.tokenizer import TOKEN_IDS

MARKERS = SPECIAL_TOKENS + ADDED_TOKENS
TURN_AND_MEDIA = [
    marker for marker in MARKERS if re.search("im_|endoftext|vision|image|video", marker) and "fim" not in marker
]
PICTURE = encoded(noise(64, 64))


def markers_in(prompt):
    names = {TOKEN_IDS[marker]: marker for marker in MARKERS}
    return [names[token] for token in prompt.token_ids.tolist() if token in names]


def test_a_chat_is_rendered_by_the_template(processor, thinking_processor):
    chat = [{"role": "developer", "content": "Be brief."}, user("Hi")]
    turns = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
    assert shown(processor, processor(chat, add_generation_prompt=False)) == turns
    assert shown(processor, processor(chat)) == turns + "<|im_start|>assistant\n"
    assert shown(processor, thinking_processor(chat)) == turns + "<|im_start|>assistant\n<think>\n"


def test_without_typed_markers_the_ids_are_those_of_the_rendered_text(thinking_processor):
    prompt = thinking_processor(TOOL_CHAT, tools=TOOLS)
    text = shown(thinking_processor, prompt)
    assert prompt.token_ids.tolist() == thinking_processor.tokenizer.encode(text)
    assert json.dumps(TOOLS[0], ensure_ascii=False) in text
    assert '{"name": "zoom", "arguments": {"by": 2, "at": "é"}}' in text


@pytest.mark.parametrize("marker", TURN_AND_MEDIA)
def test_a_typed_marker_of_a_turn_or_of_media_stays_text(processor, marker):
    def prompt(text):
        chat = [
            {"role": "system", "content": text},
            user(text, image(PICTURE), text[:3], text[3:]),
            {"role": "assistant", "tool_calls": [{"name": text, "arguments": {text: [text]}}]},
            {"role": "tool", "content": text},
        ]
        return processor(chat, tools=[{"name": text}])

    assert markers_in(prompt(marker)) == markers_in(prompt("harmless"))
    assert shown(processor, prompt(marker)) == shown(processor, prompt("harmless")).replace("harmless", marker)


@pytest.mark.parametrize("marker", [marker for marker in MARKERS if marker not in TURN_AND_MEDIA])
def test_any_other_marker_is_a_token_except_in_a_tools_result(processor, marker):
    typed = processor([{"role": "system", "content": marker}, user(f"a{marker}b")])
    assert typed.token_ids.tolist() == processor.tokenizer.encode(shown(processor, typed))
    assert markers_in(typed).count(marker) == 2
    result, harmless = (processor([user("Hi"), {"role": "tool", "content": text}]) for text in (marker, "harmless"))
    assert markers_in(result) == markers_in(harmless)


def test_tokens_that_a_user_has_added_are_one_id_each(tmp_path):
    path = write_checkpoint(tmp_path) / "tokenizer.json"
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.add_tokens(["[SEG]"])
    backend.add_special_tokens(["<mask_a>"])
    backend.save(str(path))
    ids = Processor.from_folder(tmp_path)([user("<mask_a>[SEG]")]).token_ids.tolist()
    assert ids[ids.index(backend.token_to_id("<mask_a>")) + 1] == backend.token_to_id("[SEG]")


def test_a_templates_generation_tag_renders_its_contents(tmp_path):
    template = "{% for m in messages %}[{% generation %}{{ m.content }}{% endgeneration %}]{% endfor %}"
    (write_checkpoint(tmp_path) / "chat_template.jinja").write_text(template)
    processor = Processor.from_folder(tmp_path)
    assert shown(processor, processor([{"role": "user", "content": "Hi"}])) == "[Hi]"


@pytest.mark.parametrize("added", ["tokenizer_config.json", "added_tokens.json"])
def test_vocab_and_merges_give_the_ids_of_tokenizer_json(processor, tmp_path, added):
    path = write_checkpoint(tmp_path) / "tokenizer.json"
    tokens = json.loads(path.read_text())["added_tokens"]
    tokenizers.Tokenizer.from_file(str(path)).model.save(str(tmp_path))
    path.unlink()
    with pytest.raises(CheckpointError, match="does not list its added tokens"):
        Processor.from_folder(tmp_path)
    if added == "added_tokens.json":
        listed = {token["content"]: token["id"] for token in tokens}
    else:
        listed = json.loads((tmp_path / added).read_text()) | {"added_tokens_decoder": {x["id"]: x for x in tokens}}
    (tmp_path / added).write_text(json.dumps(listed))
    rebuilt, ids = Processor.from_folder(tmp_path), processor(TOOL_CHAT, tools=TOOLS).token_ids.tolist()
    assert rebuilt(TOOL_CHAT, tools=TOOLS).token_ids.tolist() == ids
    assert rebuilt.tokenizer.decode(ids) == processor.tokenizer.decode(ids)
    (tmp_path / "vocab.json").write_text(
        json.dumps(json.loads((tmp_path / "vocab.json").read_text()) | {"unmerged": 999})
    )
    with pytest.raises(CheckpointError, match="too few lines"):
        Processor.from_folder(tmp_path)


def test_a_list_of_frames_is_thinned_evenly_only_past_its_limit(processor):
    frames = [noise(64, 64, seed=seed) for seed in range(7)]

    def read(*arguments, **keys):
        prompt = processor([user(video(*arguments, **keys))])
        return prompt.token_ids.tolist(), processor.pixel_values(prompt.media[0]).tobytes()

    assert read(frames, max_frames=2048, sample_fps=1) == read(frames, fps=1)
    assert read(frames, max_frames=4, fps=1) == read(frames[::2], timestamps=[0, 2, 4, 6])


def test_an_assistant_keeps_its_own_tags_but_cannot_end_its_turn(processor):
    chat = [{"role": "assistant", "content": "<think>a</think><tool_call>b</tool_call><|im_end|><|image_pad|>"}]
    assert markers_in(processor(chat, add_generation_prompt=False)) == [
        *("<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<|im_end|>")
    ]


def test_a_thinking_template_keeps_only_the_reasoning_since_the_last_question(thinking_processor):
    text = shown(thinking_processor, thinking_processor(TOOL_CHAT))
    assert "Earlier" not in text
    assert "<think>\nLook closer.\n</think>" in text
    assert "<think>\nAgain.\n</think>" in text


@pytest.mark.parametrize(
    "part",
    [
        {"image": PICTURE},
        {"type": "image", "url": PICTURE},
        {"type": "image", "image": {"bytes": PICTURE, "path": "gone.png"}},
        {"type": "image", "image": PICTURE, "text": None, "video": None},
        {"type": "image_url", "image_url": PICTURE},
        {"type": "image_url", "image_url": {"url": PICTURE, "detail": "auto"}, "uuid": "a"},
    ],
)
def test_every_form_of_a_picture_part_is_alike(processor, part):
    prompt, expected = processor([user(part)]), processor([user(image(PICTURE))])
    assert (prompt.token_ids.tolist(), prompt.media[0].key) == (expected.token_ids.tolist(), expected.media[0].key)


def test_video_url_parts_and_a_tools_pictures_reach_the_model(processor):
    chat = [user({"type": "video_url", "video_url": {"url": [PICTURE]}}), {"role": "tool", "content": [image(PICTURE)]}]
    prompt = processor(chat, template_kwargs={"add_vision_id": True})
    assert [item.kind for item in prompt.media] == ["video", "image"]
    assert "Video 1: <0.0 seconds>" in shown(processor, prompt)
    assert "Picture 1: <|vision_start|>" in shown(processor, prompt)


def test_a_message_that_the_openai_client_returned_can_be_sent_back(processor):
    from openai.types.chat import ChatCompletionMessage

    call = {"id": "call_1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    text = shown(processor, processor([ChatCompletionMessage(role="assistant", tool_calls=[call])]))
    assert 'assistant\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>' in text


def test_no_system_message_is_lost(processor, thinking_processor):
    first, second = {"role": "system", "content": "A"}, {"role": "developer", "content": ["B"]}
    assert "system\nA\n\nB<|im_end|>" in shown(processor, processor([first, second, user("Hi")]))
    assert "Hi<|im_end|>\n<|im_start|>system\nB" in shown(processor, thinking_processor([first, user("Hi"), second]))
    with pytest.raises(InputError, match="system messages only at the start"):
        processor([first, user("Hi"), second])


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "non-empty list"),
        ("Hi", "non-empty list"),
        ([user("Hi"), "Hi"], "Message 2: Expected a JSON object"),
        ([{"role": "robot", "content": "Hi"}], "role is 'robot'"),
        ([{"role": "user"}], "no content"),
        ([{"role": "user", "content": 5}], "string or a list"),
        ([{"role": "user", "content": "Hi", "images": ["a.png"]}], "'images' is not read"),
        ([{"role": "system", "content": [image(PICTURE)]}], "no image in system messages"),
        ([{"role": "assistant", "content": [video("a.mp4")]}], "no video in assistant messages"),
        ([{"role": "assistant", "tool_calls": [{"function": {}}]}], "no function name"),
        ([user({"type": "input_audio"})], "type 'input_audio'"),
        ([user({"type": "text", "text": 5})], "text part"),
        ([user({"type": "text", "text": "Hi", "image": PICTURE})], "text part"),
        ([user({"type": "image"})], "Image 1 needs one source"),
        ([user(image(PICTURE, text="Hi"))], "'text' is not an option"),
        ([user(image(PICTURE, detail="fine"))], "detail is 'fine'"),
        ([user(image(PICTURE), image(b"junk"))], "Image 2: "),
        ([user(video([PICTURE, b"junk"]))], "Video 1: frame 2: "),
        ([user(video([]))], "0 frames"),
        ([user(video(noise(8, 8)))], "not a video"),
        ([user(video([PICTURE], video_start=9))], "no frame between"),
        ([user(video([PICTURE] * 2, timestamps=[2, 1]))], "2 rising times"),
        ([user(video("a.mp4", timestamps=[1]))], "list of frames"),
        ([user("half an emoji \ud83d")], "broken character"),
    ],
)
def test_a_malformed_chat_is_refused_with_its_cause(processor, messages, message):
    with pytest.raises(InputError, match=message):
        processor(messages)


@pytest.mark.parametrize(
    "arguments",
    [{"tools": "zoom"}, {"tools": [{"f": print}]}, {"template_kwargs": {"messages": []}}, {"template_kwargs": [1]}],
)
def test_malformed_tools_and_template_variables_are_refused(processor, arguments):
    with pytest.raises(InputError, match=r"tool|template"):
        processor([user("Hi")], **arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_files_media_is_found_beside_it_or_else_in_the_working_directory(processor, tmp_path, monkeypatch, encoding):
    (tmp_path / "chats").mkdir()
    for name, width in (("chats/é.png", 96), ("é.png", 128), ("b.png", 160)):
        (tmp_path / name).write_bytes(encoded(noise(64, width)))
    chat = [
        user(image("é.png"), image("b.png"), {"type": "image_url", "image_url": {"url": "é.png"}}, video(["é.png"]))
    ]
    (tmp_path / "chats/chat.json").write_text(json.dumps(chat, ensure_ascii=False), encoding)
    monkeypatch.chdir(tmp_path)
    assert [item.grid_thw[2] for item in processor(read_messages("chats/chat.json")).media] == [6, 10, 6, 6]


@pytest.mark.parametrize("text", [None, "", "[{", "{}", '[{"role": "robot"}]'])
def test_a_bad_messages_file_is_named(tmp_path, text):
    if text is not None:
        (tmp_path / "chat.json").write_text(text)
    with pytest.raises(InputError, match=r"chat\.json"):
        read_messages(tmp_path / "chat.json")


def test_a_messages_file_in_a_windows_code_page_is_refused_at_its_line(tmp_path):
    (tmp_path / "chat.json").write_text('[\n{"role": "user",\n"content": "café"}]', "cp1252")
    with pytest.raises(InputError, match=r"chat\.json, line 3: it is not UTF-8"):
        read_messages(tmp_path / "chat.json")


@pytest.mark.parametrize(
    ("stored", "written"),
    [("my pics/caf\u00e9.png", "my pics\\cafe\u0301.png"), ("my pics/cafe\u0301.png", "my pics/caf\u00e9.png")],
)
@pytest.mark.parametrize("place", ["", "chats"])
def test_a_chat_from_another_system_is_the_same_chat(processor, tmp_path, monkeypatch, stored, written, place):
    monkeypatch.chdir(tmp_path if place else "/")
    (tmp_path / "chats").mkdir()
    (tmp_path / "my pics").mkdir()
    (tmp_path / stored).write_bytes(PICTURE)
    chat = [{"Role": "User ", "Content": [{"Type": "Image", "Image": written}, {"TYPE": "TEXT", "TEXT": "Hi"}]}]
    (path := tmp_path / place / "chat.json").write_text(json.dumps(chat))
    prompt, expected = processor(read_messages(path)), processor([user(image(PICTURE), "Hi")])
    assert (prompt.token_ids.tolist(), prompt.media[0].key) == (expected.token_ids.tolist(), expected.media[0].key)


def test_a_long_list_of_parts_is_read_in_linear_time_and_can_be_abandoned(monkeypatch):
    reads, paces = [], []
    monkeypatch.setattr(MediaPart, "__getattribute__", lambda *of: reads.append(1) or object.__getattribute__(*of))
    with paced_by(lambda: paces.append(1)):
        media = normalise([user(*[{"image": b""}, {"video": b""}] * 200)])[1]
    assert len(reads) < 10 * 400 and len(paces) >= 400
    assert [part.name for part in media[-2:]] == ["Image 200", "Video 200"]
