"""Seeded requests of every kind, some of which are abandoned."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.serving.harness import TOOLS, image_part


def mixed_request(seed):
    rng = random.Random(seed)
    content = [image_part(seed % 5, 64, rng.choice((64, 96)))] * (seed % 3 == 0) + [f"{seed} " * rng.randint(1, 30)]
    chat = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": rng.randint(1, 12)}
    variants = [
        {"temperature": 0.7, "seed": seed, "n": 2},
        {"structured_outputs": {"regex": "[a-f]+"}, "bad_words": ["ab"]},
        {"tools": TOOLS[1:], "tool_choice": "required"},
        {"logprobs": True, "top_logprobs": 2, "presence_penalty": 1},
        {},
    ]
    if seed % 7 == 1:
        return "/v1/embeddings", {"input": [{"content": content}, "Hello"], "dimensions": 4}
    if seed % 7 == 2:
        return "/v1/chat/completions", chat | {"stream": True, "max_tokens": 500, "ignore_eos": True}
    return "/v1/chat/completions", chat | rng.choice(variants) | {"return_token_ids": True}


def answers(http, count):
    """Returns each request's token ids or embedding. A stream is left after its first line."""

    def ask(seed):
        path, body = mixed_request(seed)
        with http.stream("POST", path, json=body) as response:
            assert response.status_code == 200, response.read()
            if body.get("stream"):
                return [bool(next(response.iter_lines()))]
            response.read()
        answer = response.json()
        return (
            answer["data"][0]["embedding"]
            if "data" in answer
            else [x for choice in answer["choices"] for x in choice["token_ids"]]
        )

    with ThreadPoolExecutor(8) as clients:
        return list(clients.map(ask, range(count)))
