"""No client's fault is felt by another."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from tests.cases import user
from tests.serving.harness import HELLO, image_part, schema_format, url_part, wait_for

ENDLESS = {"messages": HELLO, "max_tokens": 1000, "ignore_eos": True}


@contextmanager
def abandoned(server, body, sent=None):
    """A request whose client hangs up when the block ends, perhaps with only part of the body sent."""
    data = json.dumps(body).encode()
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as connection:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data[:sent])
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_running_and_queued_completions(server, stream):
    before = server.wait_until_idle()
    with abandoned(server, ENDLESS | {"n": 128, "stream": stream}):
        wait_for(lambda: server.metrics()["replies_waiting"])
    after = server.wait_until_idle()
    assert after["replies_total cancelled"] - before["replies_total cancelled"] > 64
    assert after["kv_cache_free_pages"] == after["kv_cache_pages"]


def test_slow_downloads_block_nobody(server, host):
    def ask(path):
        return server.chat([user(url_part("image", host.url + path))], return_token_ids=True).choices[0].token_ids

    # More than the server has threads.
    with ThreadPoolExecutor(48) as pool:
        slow = [pool.submit(ask, "/slow") for _ in range(48)]
        wait_for(lambda: len(host.seen) == 48)
        answer = ask("/picture.png")
        waiting = sum(not future.done() for future in slow)
        host.release.set()
    assert waiting == 48
    assert all(future.result() == answer for future in slow)


def test_a_client_that_leaves_ends_its_download(server, host):
    with abandoned(server, {"messages": [user(url_part("image", f"{host.url}/slow"))]}):
        wait_for(lambda: host.seen)
    errors = server.metrics()["request_errors_total 400"]
    assert server.wait_until_idle()["request_errors_total 400"] == errors


def test_a_thousand_requests_from_64_clients_with_a_tenth_of_them_bad(server, host):
    kinds = [
        *({"messages": [user("Tell me " * count)], "max_tokens": 3 + count % 5} for count in (1, 2, 3, 9)),
        *({"messages": [user(image_part(seed, 64, 32 * seed), "What is this?")]} for seed in (2, 3, 4)),
        {"messages": [user(url_part("image", f"{host.url}/picture.png"))]},
        {"messages": [user({"type": "video", "video": [image_part(i)["image_url"]["url"] for i in (5, 6)]})]},
        {"temperature": 1, "seed": 5, "presence_penalty": 1.5},
        {"response_format": schema_format({"enum": ["yes", "no"]})},
    ]
    malformed = [
        {"temperature": -1},
        {"messages": [user(url_part("image", "data:image/png;base64,AAAA"))]},
        {"messages": [user(url_part("video", f"{host.url}/missing"))]},
        {"messages": [user("x" * 2000)]},
        {"response_format": schema_format({"type": "nothing"})},
    ]
    compilations = server.wait_until_idle()["compilations_total"]

    def ask(fields, stream):
        response = server.chat(**fields, stream=stream, return_token_ids=True)
        parts = [chunk.choices[0].delta for chunk in response] if stream else [response.choices[0].message]
        return "".join(part.content for part in parts), [i for part in parts for i in part.completion_token_ids or ()]

    alone = [ask(fields, False) for fields in kinds]
    assert len({tuple(ids) for _, ids in alone}) == len(kinds)

    def client(number):
        draw = random.Random(number)
        if number % 10:
            kind = draw.randrange(len(kinds))
            return ask(kinds[kind], draw.random() < 0.5) == alone[kind]
        if number % 20:
            with pytest.raises(openai.BadRequestError):
                server.chat(**draw.choice(malformed))
        elif number % 40:
            with server.chat(**ENDLESS, stream=True) as stream:
                next(stream)
        else:
            with abandoned(server, ENDLESS, draw.choice([None, 10])):
                pass
        return None

    with ThreadPoolExecutor(64) as pool:
        results = list(pool.map(client, range(1000)))
    assert (results.count(True), results.count(None)) == (900, 100)
    after = server.wait_until_idle()
    assert not [name for name in after if name.startswith("request_errors_total 5")]
    assert after["kv_cache_free_pages"] == after["kv_cache_pages"] > 0
    assert after["compilations_total"] == compilations > 0
    assert "Traceback" not in server.log.read_text()
