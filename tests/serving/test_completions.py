"""Raw completions through the official client."""

import numpy as np
import pytest
from openai.types import Completion

from tests.cases import NEW_TOKENS
from tests.reference import recorded

FIXED = {"ignore_eos": True, "return_token_ids": True}


@pytest.mark.parametrize("as_text", [False, True])
def test_an_echo_has_transformers_log_probabilities(server, tokenizer, as_text):
    expected = recorded("dense", "text")
    text = tokenizer.decode(expected["prompt_token_ids"], skip_special_tokens=False)
    prompt = text if as_text else expected["prompt_token_ids"]
    (choice,) = server.complete(prompt, max_tokens=NEW_TOKENS, echo=True, logprobs=2, **FIXED).choices
    assert (choice.prompt_token_ids, choice.token_ids) == (expected["prompt_token_ids"], expected["token_ids"])
    assert choice.text == text + tokenizer.decode(expected["token_ids"])
    first, *logprobs = choice.logprobs.token_logprobs
    assert first is choice.logprobs.top_logprobs[0] is None
    np.testing.assert_allclose(logprobs, expected["prompt_logprobs"] + expected["logprobs"], rtol=0, atol=1e-3)
    rows = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, choice.logprobs.top_logprobs, strict=True))
    for token, offset, top in rows[1 : len(choice.prompt_token_ids)]:
        assert choice.text.startswith(token, offset)
        assert token in top and len(top) in (2, 3)


def test_a_prompt_can_be_scored_without_a_completion(server):
    expected = recorded("dense", "text")
    response = server.complete(expected["prompt_token_ids"], max_tokens=0, echo=True, logprobs=0, **FIXED)
    (choice,) = response.choices
    assert (response.usage.completion_tokens, choice.token_ids, choice.finish_reason) == (0, [], "length")
    np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], expected["prompt_logprobs"], rtol=0, atol=1e-3)
    assert server.complete("Hello", max_tokens=0, echo=True).choices[0].text == "Hello"


def test_sixteen_tokens_are_the_default(server):
    body = {"prompt": "Hello", "ignore_eos": True, "logprobs": 0}
    response = Completion.model_validate(server.http.post("/v1/completions", json=body).json(), strict=True)
    assert response.usage.completion_tokens == len(response.choices[0].logprobs.tokens) == 16


def test_several_prompts_give_their_choices_in_order(server, tokenizer):
    prompts = ["One", "Another one"]
    alone = [server.complete(prompt, **FIXED).choices[0].completion_token_ids for prompt in prompts]
    for given in (prompts, [tokenizer.encode(prompt) for prompt in prompts]):
        response = server.complete(given, n=2, **FIXED)
        assert [(c.index, c.completion_token_ids) for c in response.choices] == [(i, alone[i // 2]) for i in range(4)]
        assert response.usage.prompt_tokens == sum(len(tokenizer.encode(prompt)) for prompt in prompts)


def test_a_stream_equals_the_whole(server):
    fields = {"temperature": 2, "seed": 3, **FIXED}
    (whole,) = server.complete("Hello", **fields).choices
    *chunks, last = server.complete("Hello", stream=True, stream_options={"include_usage": True}, **fields)
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [token_id for piece in pieces for token_id in piece.completion_token_ids] == whole.completion_token_ids
    assert [piece.prompt_token_ids for piece in pieces] == [whole.prompt_token_ids] + [None] * 15
    assert [piece.finish_reason for piece in pieces] == [None] * 15 + ["length"]
    assert last.usage.completion_tokens == 16


def test_reasoning_stays_in_the_text(server, tokenizer):
    (choice,) = server.complete("<think>\n", **FIXED).choices
    assert choice.text == tokenizer.decode(choice.token_ids) != ""


def test_a_completion_can_be_resumed(server):
    whole = server.complete("Hello", **FIXED).choices[0].token_ids
    assert (
        server.complete("Hello", completion_token_ids=whole[:6], max_tokens=10, **FIXED).choices[0].token_ids
        == whole[6:]
    )
