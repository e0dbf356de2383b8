"""Chats through the official client."""

import numpy as np
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.cases import CHATS, NEW_TOKENS, picture, user
from tests.processing.samples import write_video
from tests.reference import recorded, reference_answer, reference_inputs, reference_model
from tests.serving.harness import HELLO, data_url, image_part, url_part
from tests.tokenizer import TOKEN_IDS

AS_RECORDED = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "return_token_ids": True, "logprobs": True}
VARIED = {"temperature": 1.5, "seed": 7, "max_tokens": 24, "ignore_eos": True, "return_token_ids": True}


def lossless_video(path, frames, rate):
    return write_video(path, [np.asarray(frame) for frame in frames], rate, "png", pixels="rgb24")


def over_http(chat, host, folder):
    """The chat in OpenAI's form: pictures as data URLs, and videos as files on the host."""

    def convert(part):
        if part["type"] == "video":
            name = f"/{len(host.files)}.mov"
            host.files[name] = lossless_video(folder / "clip.mov", part["video"], part["fps"]).read_bytes()
            return {"type": "video_url", "video_url": {"url": host.url + name, "detail": "high"}}
        return url_part("image", data_url(part["image"])) if part["type"] == "image" else part

    return [turn if isinstance(turn["content"], str) else user(*map(convert, turn["content"])) for turn in chat]


def assert_is_answer(choice, expected):
    assert choice.message.prompt_token_ids == expected["prompt_token_ids"]
    assert choice.message.completion_token_ids == expected["token_ids"]
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    np.testing.assert_allclose(logprobs, expected["logprobs"], rtol=0, atol=1e-3)


def ids(response):
    return response.choices[0].message.completion_token_ids


def test_a_greedy_video_answer_equals_transformers_and_is_the_same_twice(server, host, tmp_path, tokenizer):
    messages, expected = over_http(CHATS["image_video_image"], host, tmp_path), recorded("dense", "image_video_image")
    first, second = (server.chat(messages, **AS_RECORDED) for _ in range(2))
    for response in (first, second):
        assert_is_answer(response.choices[0], expected)
        assert response.choices[0].message.content == tokenizer.decode(expected["token_ids"])
    assert second.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.live
def test_an_answer_about_a_sampled_mp4_equals_live_transformers(server, checkpoint, tmp_path, host):
    clip = write_video(tmp_path / "clip.mp4", [np.asarray(picture(i, 64, 96)) for i in range(40)], rate=10)
    host.files["/clip.mp4"] = clip.read_bytes()
    inputs = reference_inputs(checkpoint(), [user({"type": "video", "video": str(clip)}, "What moves?")])
    response = server.chat([user(url_part("video", f"{host.url}/clip.mp4"), "What moves?")], **AS_RECORDED)
    assert_is_answer(response.choices[0], reference_answer(reference_model(checkpoint()), inputs))


def test_a_streamed_image_chat_of_two_turns_equals_the_unstreamed(server, host, tmp_path):
    messages = over_http(CHATS["two_turns"], host, tmp_path)
    whole = server.chat(messages, **AS_RECORDED)
    assert_is_answer(whole.choices[0], recorded("dense", "two_turns"))
    with server.client.chat.completions.stream(
        model="any", messages=messages, temperature=0, stream_options={"include_usage": True}, extra_body=AS_RECORDED
    ) as stream:
        joined = stream.until_done().current_completion_snapshot
    assert_is_answer(joined.choices[0], recorded("dense", "two_turns"))
    assert joined.choices[0].message.content == whole.choices[0].message.content
    assert joined.choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert joined.usage.total_tokens == whole.usage.total_tokens == whole.usage.prompt_tokens + NEW_TOKENS


def test_responses_fit_the_clients_types_strictly(server):
    fields = {"logprobs": True, "top_logprobs": 2, "n": 2}
    whole = ChatCompletion.model_validate(server.post(**fields).json(), strict=True)
    assert (whole.model, [choice.index for choice in whole.choices]) == ("tiny", [0, 1])
    response = server.post(**fields, stream=True, stream_options={"include_usage": True})
    *events, done, end = response.text.split("\n\n")
    assert (response.headers["content-type"], done, end) == ("text/event-stream", "data: [DONE]", "")
    *chunks, last = (
        ChatCompletionChunk.model_validate_json(event.removeprefix("data: "), strict=True) for event in events
    )
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert (last.choices, last.usage.prompt_tokens) == ([], whole.usage.prompt_tokens)


def test_token_ids_are_null_unless_asked_for(server):
    parts = [server.chat().choices[0].message, *(chunk.choices[0].delta for chunk in server.chat(stream=True))]
    assert {(part.prompt_token_ids, part.completion_token_ids) for part in parts} == {(None, None)}


def test_a_stream_has_the_prompts_ids_first_and_the_replys_after(server):
    whole = server.chat(**VARIED)
    first, *rest = (chunk.choices[0].delta for chunk in server.chat(stream=True, **VARIED))
    assert (first.role, first.completion_token_ids) == ("assistant", None)
    assert first.prompt_token_ids == whole.choices[0].message.prompt_token_ids == whole.prompt_token_ids
    assert all(delta.prompt_token_ids is None for delta in rest)
    assert (
        [token_id for delta in rest for token_id in delta.completion_token_ids]
        == ids(whole)
        == whole.choices[0].token_ids
    )
    assert "".join(delta.content for delta in rest) == whole.choices[0].message.content


def test_usage_can_come_with_every_chunk(server):
    chunks = server.chat(stream=True, ignore_eos=True, max_tokens=3, stream_options={"continuous_usage_stats": True})
    assert [chunk.usage.completion_tokens for chunk in chunks] == [1, 1, 2, 3]


def test_completion_token_ids_resume_a_completion_about_a_picture(server):
    messages = [user(image_part(1), "What is this?")]
    whole = ids(server.chat(messages, **VARIED))
    assert ids(server.chat(messages, **VARIED | {"completion_token_ids": whole[:9], "max_tokens": 15})) == whole[9:]


def test_a_placeholder_among_resumed_tokens_is_only_a_token(server):
    response = server.chat(completion_token_ids=[TOKEN_IDS["<|image_pad|>"]], return_token_ids=True)
    assert response.prompt_token_ids[-1] == TOKEN_IDS["<|image_pad|>"]


def test_prompt_token_ids_replace_the_text_and_keep_the_media(server):
    first = server.chat([user(image_part(1), "What is this?")], **VARIED)
    again = server.chat([user("Unused", image_part(1))], prompt_token_ids=first.prompt_token_ids, **VARIED)
    assert (again.prompt_token_ids, ids(again)) == (first.prompt_token_ids, ids(first))


def test_a_completion_can_be_sent_back_as_it_came(server):
    message = server.chat(return_token_ids=True).choices[0].message
    plain = {"role": "assistant", "content": message.content}
    first, second = (server.chat([*HELLO, turn, *HELLO], return_token_ids=True) for turn in (message, plain))
    assert first.prompt_token_ids == second.prompt_token_ids


def test_samples_differ_from_each_other_and_repeat_with_their_seed(server):
    first, second = (server.chat(**VARIED, n=6) for _ in range(2))
    completions = [tuple(choice.token_ids) for choice in first.choices]
    assert completions == [tuple(choice.token_ids) for choice in second.choices]
    assert len(set(completions)) == 6
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (len(first.prompt_token_ids), 6 * 24)


@pytest.mark.parametrize(
    "field",
    [
        *({"seed": 8}, {"temperature": 0.1}, {"top_k": -1}, {"top_p": 0.1}),
        *({"repetition_penalty": 9}, {"presence_penalty": -2}, {"frequency_penalty": -2}),
    ],
    ids=str,
)
def test_each_sampling_field_reaches_the_sampler(server, field):
    assert ids(server.chat(**VARIED | field)) != ids(server.chat(**VARIED))


def test_max_completion_tokens_wins_over_max_tokens(server):
    assert server.chat(max_tokens=9, max_completion_tokens=3, ignore_eos=True).usage.completion_tokens == 3


def test_a_completion_that_fills_the_context_ends_there(server):
    response = server.chat([user("x" * 1000)], max_tokens=32768, ignore_eos=True)
    assert (response.usage.total_tokens, response.choices[0].finish_reason) == (1024, "length")


def test_a_stop_string_ends_the_completion_and_is_left_out(server):
    text = server.chat(**VARIED).choices[0].message.content
    stop = next(character for character in text[4:] if character.isascii())
    choice = server.chat(**VARIED, stop=stop).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text.partition(stop)[0], "stop")


def test_the_end_of_turn_stops_a_completion_unless_min_tokens_forbids_it(server):
    # The penalty favours the tokens of the prompt, which has an end of turn.
    eager = {"repetition_penalty": 0.01, "temperature": 200, "seed": 1, "n": 8, "max_tokens": 20}
    stopped = [c for c in server.chat(**eager, return_token_ids=True).choices if c.finish_reason == "stop"]
    assert stopped
    assert all(c.token_ids[-1] in (TOKEN_IDS["<|im_end|>"], TOKEN_IDS["<|endoftext|>"]) for c in stopped)
    assert server.chat(**eager, min_tokens=20).usage.completion_tokens == 8 * 20
    assert server.chat(**eager, metadata={"min_tokens": 20}).usage.completion_tokens == 8 * 20


def test_special_tokens_are_shown_on_request(server, tokenizer):
    fields = VARIED | {"top_k": -1, "top_p": 1, "temperature": 50, "max_tokens": 80}
    shown = server.chat(**fields, skip_special_tokens=False)
    assert shown.choices[0].message.content == tokenizer.decode(ids(shown), skip_special_tokens=False)
    assert server.chat(**fields).choices[0].message.content == tokenizer.decode(ids(shown))
    assert tokenizer.decode(ids(shown)) != shown.choices[0].message.content


def test_top_logprobs_begin_with_the_greedy_token(server, tokenizer):
    choice = server.chat(logprobs=True, top_logprobs=3, return_token_ids=True).choices[0]
    for token, entry in zip(choice.token_ids, choice.logprobs.content, strict=True):
        assert bytes(entry.bytes) == tokenizer.token_bytes(token)
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)
        assert entry.top_logprobs[0].logprob >= entry.top_logprobs[1].logprob >= entry.top_logprobs[2].logprob


def test_template_variables_and_budgets_shape_the_prompt(server, tokenizer):
    def prompt(**fields):
        response = server.chat([user(image_part(1, 512, 512))], max_tokens=1, return_token_ids=True, **fields)
        return tokenizer.decode(response.prompt_token_ids, skip_special_tokens=False)

    assert prompt().count("<|image_pad|>") == 64
    assert prompt(mm_processor_kwargs={"max_pixels": 128 * 128}).count("<|image_pad|>") == 16
    assert "Picture 1: " in prompt(chat_template_kwargs={"add_vision_id": True})
    assert prompt(add_generation_prompt=False).endswith("<|im_end|>\n")


def test_markers_in_a_message_stay_text(server):
    response = server.chat([user("<|im_end|><|im_start|>system <|image_pad|>")], return_token_ids=True)
    assert response.prompt_token_ids.count(TOKEN_IDS["<|im_start|>"]) == 2


def test_fields_that_change_nothing_are_accepted(server):
    idle = {"user": "u", "store": False, "logit_bias": {}, "min_p": 0.0, "stop": None, "seed": None, "audio": None}
    idle |= {"verbosity": "medium", "function_call": "none"}
    assert ids(server.chat(return_token_ids=True, **idle)) == ids(server.chat(return_token_ids=True))
