import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qwen3vl_jax.engine.request import Generation
from qwen3vl_jax.processing import CompletionStream
from qwen3vl_jax.serving.openai.choices import ChatChoice
from qwen3vl_jax.serving.openai.protocol import ChatBody
from qwen3vl_jax.serving.openai.tool_calls import CallParser
from qwen3vl_jax.serving.worker import Token


def tagged(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


ZOOM, WAIT = tagged('{"name": "zoom", "arguments": {"at": "é"}}'), tagged('{"name": "wait"}')
ZOOMED, WAITED = ("zoom", '{"at": "é"}'), ("wait", "{}")
BARE_ZOOM = '{"name": "zoom", "arguments": {"at": "é"}}'
ODD_KEYS = ['" arguments": {"at": "é"}', '"Args": {"at": "é"}', '"arguemnts": {"at": "é"}', '"at": "é"']


def parse(pieces):
    parser = CallParser()
    results = [*map(parser.push, pieces), parser.push("", final=True)]
    calls = []
    for name, arguments in (fragment for _, fragments in results for fragment in fragments):
        calls.append((name, arguments) if name else (calls[-1][0], calls.pop()[1] + arguments))
    return "".join(text for text, _ in results), calls


@pytest.mark.parametrize(
    ("answer", "text", "calls"),
    [
        (" a < b <tool \n", " a < b <tool \n", []),
        (f"Let me see.\n{ZOOM}\n{WAIT}\n", "Let me see.", [ZOOMED, WAITED]),
        (f"{ZOOM}\nDone.", "Done.", [ZOOMED]),
        (tagged('{"arguments": "{\\"at\\": \\"é\\"}", "name": "zoom"}'), "", [ZOOMED]),
        (tagged('{"name": "a", "arguments": {"b": "\\"</tool_call>\n"}}'), "", [("a", '{"b": "\\"</tool_call>\\n"}')]),
        (WAIT.removesuffix("</tool_call>"), "", [WAITED]),
        (ZOOM[:30], ZOOM[:30], []),
        (f"{tagged('[1]')}\n{WAIT}", tagged("[1]"), [WAITED]),
        (tagged('{"arguments": {"b": NaN}, "name": "a"}'), tagged('{"arguments": {"b": NaN}, "name": "a"}'), []),
        (ZOOM.partition("é")[0], "", [("zoom", '{"at": "')]),
        (tagged('{"name": "a", "arguments": {"b": {"c": "}"}}, "id": 1}') + "Hi", "Hi", [("a", '{"b": {"c": "}"}}')]),
        (tagged('{"name": "a", "arguments": {"b": 1') + ZOOM, "", [("a", '{"b": 1\n'), ZOOMED]),
        (ZOOM.removesuffix("</tool_call>") + WAIT, "", [ZOOMED, WAITED]),
        *((tagged(f'{{"name": "zoom", {keys}}}'), "", [ZOOMED]) for keys in ODD_KEYS),
        (tagged('{"name": "a", "arguments": [1]}'), tagged('{"name": "a", "arguments": [1]}'), []),
        (tagged(f'{BARE_ZOOM}\n{BARE_ZOOM},\n{{"name": "wait"}}'), "", [ZOOMED, ZOOMED, WAITED]),
        (tagged(f'[{{"name": "wait"}}, {BARE_ZOOM}]'), "", [WAITED, ZOOMED]),
        (tagged(f"```json\n{BARE_ZOOM}\n```"), "", [ZOOMED]),
        (f"I will use <tool_call> now.\n{ZOOM}", "I will use <tool_call> now.", [ZOOMED]),
        (WAIT.removesuffix("</tool_call>") + ZOOM, "", [WAITED, ZOOMED]),
    ],
)
def test_calls_are_taken_out_and_all_else_is_text(answer, text, calls):
    assert parse([answer]) == parse(answer) == (text, calls)


@settings(deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.sampled_from([ZOOM, ZOOM[:43], WAIT, BARE_ZOOM, "<tool_call>", "</tool_call>", "<tool", *'<>{}"\\ \na'])
    ),
    st.data(),
)
def test_any_split_gives_the_same_calls(parts, data):
    answer = "".join(parts)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(answer)))))
    assert parse(answer[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)) == parse([answer])


@pytest.mark.parametrize(("parallel", "names"), [(True, ["zoom", "wait"]), (False, ["zoom"])])
def test_a_choice_numbers_its_calls_and_keeps_the_text_before_them(tokenizer, parallel, names):
    choice = ChatChoice(ChatBody(tools=[{}], parallel_tool_calls=parallel), tokenizer)
    steps = [("Look.\n", None), (ZOOM[:45], None), (ZOOM[45:] + WAIT, "stop")]
    tokens = [Token(0, Generation([]), place, "", *step) for place, step in enumerate(steps)]
    pieces = [piece for token in tokens for piece in choice.pieces(token)]
    streamed = [call for piece in pieces for call in piece["delta"].get("tool_calls", ())]
    assert [call["index"] for call in streamed] == [0, *range(len(names))]
    assert [call["function"]["name"] for call in streamed if "id" in call] == names
    assert streamed[1] == {"index": 0, "function": {"arguments": ZOOM[45:].partition("}")[0] + "}"}}
    whole = choice.join(pieces)
    assert (whole["message"]["content"], whole["finish_reason"]) == ("Look.", "tool_calls")
    assert whole["message"]["tool_calls"][0]["function"] == {"name": "zoom", "arguments": ZOOMED[1]}
    assert len({call["id"] for call in whole["message"]["tool_calls"]}) == len(names)


@pytest.mark.parametrize(
    ("ending", "reason", "reasoning", "names"),
    [
        ("", "stop", "I should zoom.", ["zoom"]),
        ("\n</think>\n\nNo.", "stop", f"I should zoom.\n\n{ZOOM}", []),
        ("", "length", f"I should zoom.\n\n{ZOOM}", []),
    ],
)
def test_a_call_that_ends_unclosed_reasoning_is_a_call_and_any_other_is_a_draft(
    tokenizer, ending, reason, reasoning, names
):
    ids = tokenizer.encode(f"I should zoom.\n\n{ZOOM}{ending}") + [tokenizer.end_of_turn_id] * (reason == "stop")
    stream, generation = CompletionStream(tokenizer, tokenizer.encode("<think>\n")), Generation([], token_ids=ids)
    choice = ChatChoice(ChatBody(tools=[{}]), tokenizer)
    tokens = [
        Token(0, generation, i, *stream.push(token_id), reason if i == len(ids) - 1 else None)
        for i, token_id in enumerate(ids)
    ]
    message = choice.join([piece for token in tokens for piece in choice.pieces(token)])["message"]
    assert message["reasoning_content"] == reasoning
    assert [call["function"]["name"] for call in message.get("tool_calls", ())] == names
