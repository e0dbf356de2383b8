"""The further fields, parts and routes that OpenAI's and vLLM's clients use."""

import base64
import json
import re

import openai
import pytest

from tests.cases import picture
from tests.checkpoints import SMALL_ENGINE
from tests.processing.samples import encoded
from tests.serving.harness import HELLO, ZOOM, data_url, in_process, url_part, wait_for

FLAT_TOOL = {"type": "function", "name": "zoom", "parameters": ZOOM}


def ids(server, **fields):
    return server.chat(return_token_ids=True, **fields).choices[0].token_ids


def prompt_ids(server, *parts, **fields):
    return server.chat(
        [{"role": "user", "content": list(parts)}], return_token_ids=True, max_tokens=1, **fields
    ).prompt_token_ids


def test_min_p_of_one_is_greedy_in_both_samplers(server):
    hot = {"temperature": 5, "seed": 1, "top_p": 1}
    assert (
        ids(server, **hot, min_p=1, top_k=20)
        == ids(server, **hot, min_p=1, top_k=0)
        == ids(server)
        != ids(server, **hot)
    )


def test_a_bias_forces_or_bans_a_token_and_leaves_its_log_probability(server):
    first = ids(server)[0]
    assert first not in ids(server, logit_bias={str(first): -100})
    choice = server.chat(logit_bias={"65": 100}, logprobs=True, return_token_ids=True).choices[0]
    assert choice.token_ids == [65] * 8
    assert choice.logprobs.content[0].logprob < -1


def test_a_stop_token_ends_a_completion_even_with_ignore_eos(server):
    usual = ids(server)
    assert ids(server, stop_token_ids=[usual[3]], ignore_eos=True) == usual[: usual.index(usual[3]) + 1]


def test_a_bad_word_is_never_completed(server):
    either = {"structured_outputs": {"regex": "[xz]{8}"}, "logit_bias": {str(server_token(server, "x")): 50}}
    assert server.chat(**either).choices[0].message.content == "x" * 8
    assert server.chat(**either, bad_words=["xxx"]).choices[0].message.content == "xxzxxzxx"


def server_token(server, text):
    (token,) = server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    return token


@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"choice": ['a"b', "c|d"]}, r'a"b|c\|d'),
        ({"regex": "[0-9]{3}/x"}, "[0-9]{3}/x"),
        ({"json": '{"enum": [12]}'}, "12"),
        ({"grammar": 'root ::= "a" ("b" | "c")'}, "a[bc]"),
        ({"grammar": 'start: "q" /[0-9]/'}, r"q\d"),
    ],
)
def test_structured_outputs_are_enforced_on_both_routes(server, given, pattern):
    assert re.fullmatch(pattern, server.chat(structured_outputs=given).choices[0].message.content)
    assert re.fullmatch(pattern, server.complete("Hi", structured_outputs=given).choices[0].text)


@pytest.mark.parametrize(
    "fields",
    [
        *(
            {"structured_outputs": constraint}
            for constraint in ({}, {"regex": "("}, {"grammar": "::="}, {"regex": "a", "choice": ["a"]})
        ),
        *({"logit_bias": bias} for bias in ({"a": 1}, {"1": 101}, {"320": 1})),
        *({"min_p": 2}, {"bad_words": [" "]}, {"stop_token_ids": [-1]}, {"reasoning_effort": "some"}),
        {"continue_final_message": True, "add_generation_prompt": True},
        {"media_io_kwargs": {"video": {"backend": "other"}}},
        {"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_id": "a"}}]}]},
    ],
    ids=str,
)
def test_a_bad_value_is_a_400(server, fields):
    assert server.post(**fields).status_code == 400


def test_the_final_message_is_continued_and_the_tokenizer_routes_agree(server, tokenizer):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Good "}], "continue_final_message": True}
    prompt = server.post(**body, return_token_ids=True).json()["prompt_token_ids"]
    counted = server.http.post("/tokenize", json=body | {"model": "any"}).json()
    assert (counted["tokens"], counted["count"], counted["max_model_len"]) == (prompt, len(prompt), 1024)
    assert server.http.post("/detokenize", json={"tokens": prompt}).json()["prompt"].endswith("assistant\nGood ")


def test_jpeg_frames_are_a_video_with_the_times_that_the_request_gives(server, tokenizer):
    frames = ",".join(base64.b64encode(encoded(picture(seed, 64, 64), "JPEG")).decode() for seed in range(4))
    part = url_part("video", f"data:video/jpeg;base64,{frames}")

    def times(**video):
        return re.findall(
            r"<([\d.]+) seconds>", tokenizer.decode(prompt_ids(server, part, media_io_kwargs={"video": video}))
        )

    assert times() == ["0.5", "2.5"]
    assert times(fps=10, frames_indices=[0, 20, 40, 80], total_num_frames=90, duration=9) == ["1.0", "6.0"]
    assert times(num_frames=2) == ["1.5"]
    for options, expected in (
        ({}, "0.5 2.5 0.5 2.5"),
        ({"fps": 0.5}, "1.0 5.0 1.0 5.0"),
        ({"fps": [0.5, 0.25]}, "1.0 5.0 2.0 10.0"),
    ):
        prompt = prompt_ids(server, part, part, mm_processor_kwargs={"do_sample_frames": False, **options})
        assert re.findall(r"<([\d.]+) seconds>", tokenizer.decode(prompt)) == expected.split()


def test_a_truncated_prompt_keeps_its_end(server):
    whole = prompt_ids(server, "abcdefgh")
    assert prompt_ids(server, "abcdefgh", truncate_prompt_tokens=15) == whole[-15:]
    assert prompt_ids(server, "abcdefgh", truncate_prompt_tokens=5000) == whole
    for side, expected in ((None, [7, 8]), ("right", [5, 6])):
        fields = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True, "max_tokens": 1}
        assert server.complete([5, 6, 7, 8], **fields).choices[0].prompt_token_ids == expected
    response = server.client.responses.create(model="any", input="x" * 3000, truncation="auto", max_output_tokens=4)
    assert response.usage.input_tokens == 1024 - 4


def test_keywords_that_constrain_nothing_are_accepted_wherever_a_schema_may_stand(server):
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False}
    properties = {"uniqueItems": {"const": {"uniqueItems": False}}, "b": {"anyOf": [{"$ref": "#/$defs/record"}]}}
    schema = record | {"properties": properties, "required": list(properties), "$defs": {"record": record}}
    answer = server.chat(structured_outputs={"json": schema}, max_tokens=400).choices[0].message.content
    assert json.loads(answer) == {"uniqueItems": {"uniqueItems": False}, "b": {}}


def test_a_response_has_the_chats_logprobs_and_ignores_what_changes_nothing(server):
    answer = {"structured_outputs": {"choice": ["aé"]}}
    expected = server.chat(logprobs=True, top_logprobs=2, **answer).choices[0].logprobs.content[:-1]
    request = {"model": "any", "input": "Hello", "temperature": 0, "top_logprobs": 2}
    request["extra_body"] = answer | {"client_metadata": {"a": "b"}, "max_tool_calls": 1}
    request["include"] = ["message.output_text.logprobs", "reasoning.encrypted_content"]
    with server.client.responses.stream(**request) as stream:
        streamed = [entry for event in stream if event.type == "response.output_text.delta" for entry in event.logprobs]
    whole = server.client.responses.create(**request).output[0].content[0].logprobs
    for entries in (whole, streamed):
        assert [(entry.token, len(entry.top_logprobs)) for entry in entries] == [(e.token, 2) for e in expected]
        assert [entry.logprob for entry in entries] == pytest.approx([entry.logprob for entry in expected], abs=1e-4)


def test_a_file_part_is_a_pdf(server):
    data = base64.b64encode(encoded(picture(0, 64, 96), "PDF")).decode()
    expected = prompt_ids(server, url_part("image", url := f"data:application/pdf;base64,{data}"))
    for given in (data, url):
        assert prompt_ids(server, {"type": "file", "file": {"filename": "a.pdf", "file_data": given}}) == expected


def test_samples_of_a_scored_prompt_share_one_scoring(server):
    fields = {"echo": True, "logprobs": 1, "temperature": 1, "seed": 3, "max_tokens": 4}
    before = server.wait_until_idle()["prefix_cache_hit_tokens_total"]
    scored = server.complete(list(range(1, 200)), n=3, **fields).choices
    assert server.wait_until_idle()["prefix_cache_hit_tokens_total"] - before == 2 * 192
    assert len({tuple(choice.logprobs.token_logprobs[:199]) for choice in scored}) == 1
    plain = server.complete(list(range(1, 200)), n=3, **fields | {"logprobs": None}).choices
    assert [choice.text for choice in scored] == [choice.text for choice in plain]


def test_a_response_is_the_chats_answer_whole_and_streamed(server):
    url = data_url(picture(0, 64, 96))
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    request = {"model": "any", "instructions": "Be brief.", "input": [{"role": "user", "content": parts}]}
    request |= {"temperature": 0, "max_output_tokens": 8}
    chat = server.chat(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [url_part("image", url), "What?"]}]
    )
    whole = server.client.responses.create(**request)
    with server.client.responses.stream(**request) as stream:
        events = list(stream)
    streamed = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert whole.output_text == streamed == events[-1].response.output_text == chat.choices[0].message.content
    assert (whole.status, whole.usage.input_tokens) == ("incomplete", chat.usage.prompt_tokens)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    openai.types.responses.Response.model_validate(whole.model_dump())


def test_a_responses_call_goes_back_in_with_its_result(server):
    request = {
        "model": "any",
        "tools": [FLAT_TOOL],
        "tool_choice": {"type": "function", "name": "zoom"},
        "temperature": 0,
    }
    with server.client.responses.stream(input="Hello", **request) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, re.sub(r"\s", "", call.arguments)[:6]) == ("zoom", '{"by":')
    history = [*HELLO, call.model_dump(), {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}]
    second = server.client.responses.create(input=history, max_output_tokens=1, **request)
    turns = [
        {"role": "assistant", "tool_calls": [{"name": "zoom", "arguments": call.arguments}]},
        {"role": "tool", "content": "ok"},
    ]
    tools = [{"type": "function", "function": {"name": "zoom", "parameters": ZOOM}}]
    assert second.usage.input_tokens == server.chat([*HELLO, *turns], tools=tools).usage.prompt_tokens
    with pytest.raises(openai.BadRequestError, match="Nothing is stored"):
        server.client.responses.create(model="any", input="Hi", previous_response_id=second.id)


def test_each_request_has_one_log_line_without_its_content(server):
    server.wait_until_idle()
    server.http.post("/v1/completions?key=secret", json={"prompt": [1] * 77, "max_tokens": 3, "user": "secret"})
    wait_for(
        lambda: re.search(
            r"POST /v1/completions 200 [\d.]+s prompt_tokens=77 completion_tokens=\d\n", server.log.read_text()
        )
    )
    assert "secret" not in server.log.read_text()


def test_only_the_allowed_origins_pass_cors():
    async def scenario(service, client):
        for origin, status in (("https://a.example", 200), ("https://b.example", 400)):
            headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
            assert (await client.options("/v1/chat/completions", headers=headers)).status_code == status

    in_process(scenario, allowed_origins=("https://a.example",), api_keys=("key",))


def test_an_effort_ends_the_reasoning_and_stop_strings_can_spare_it(loaded):
    model = loaded("thinking", prefill_chunk=32)
    assert model.engine.sizes.max_model_len == SMALL_ENGINE["max_model_len"]

    async def scenario(service, client):
        service.start([model])

        async def ask(**fields):
            body = {"messages": HELLO, "max_tokens": 6, "temperature": 0, **fields}
            return (await client.post("/v1/chat/completions", json=body)).json()["choices"][0]

        message = (await ask(reasoning_effort="none", structured_outputs={"choice": ["A"]}))["message"]
        assert (message["reasoning_content"], message["content"]) == (None, "A")
        forced = await ask(logit_bias={str(model.processor.tokenizer.token_id("x")): 100}, stop="xx")
        assert (forced["message"]["reasoning_content"], forced["finish_reason"]) == ("x" * 6, "length")

    in_process(scenario, stop_in_reasoning=False)
