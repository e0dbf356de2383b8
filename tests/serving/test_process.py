"""Starting, watching and stopping a server."""

import asyncio
import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from qwen3vl_jax import load
from qwen3vl_jax.cli.main import main
from qwen3vl_jax.serving import app
from tests.cases import picture, user
from tests.checkpoints import SMALL_ENGINE, tiny_config, write_checkpoint
from tests.processing.samples import write_video
from tests.serving.harness import (
    HELLO,
    LOOPBACK_MEDIA,
    PATIENCE,
    SMALL,
    Server,
    image_part,
    in_process,
    schema_format,
    shown,
    url_part,
    wait_for,
)


def test_the_one_model_is_listed_and_answers_to_any_name(server):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 1024)
    assert server.client.models.retrieve("Qwen/Other").id == server.post().json()["model"] == "tiny"
    assert server.http.get("/health").status_code == 200


def test_metrics_count_tokens_and_cache_hits_on_both_ports(server):
    before = server.wait_until_idle()
    usages = [server.chat([user(image_part(77, 256, 256))], max_tokens=5, ignore_eos=True).usage for _ in range(2)]
    server.wait_until_idle()
    grown = server.metrics(server.announced(r"Metrics on (\S+)")) - before
    assert (grown["time_to_first_token_seconds_count"], grown["time_per_output_token_seconds_count"]) == (2, 8)
    assert (grown["prompt_tokens_total"], grown["generation_tokens_total"]) == (2 * usages[0].prompt_tokens, 10)
    assert grown["prefix_cache_hit_tokens_total"] == usages[1].prompt_tokens_details.cached_tokens == 64
    assert (grown["vision_cache_misses_total"], grown["replies_total length"]) == (1, 2)


@pytest.fixture(scope="module")
def guarded(checkpoint, tmp_path_factory):
    """A Thinking checkpoint with a key, the default rules for media, and room for two requests."""
    flags = ["--api-key", "first", "--api-key", "second", "--max-concurrency", "2"]
    with Server(
        checkpoint("thinking"), tmp_path_factory.mktemp("log") / "log", *SMALL, *flags, key="second"
    ) as running:
        yield running


def test_the_key_guards_the_api_but_not_health_or_metrics(guarded):
    wrong = guarded.client.with_options(api_key="secon")
    for call in (wrong.models.list, lambda: wrong.chat.completions.create(model="any", messages=HELLO)):
        with pytest.raises(openai.AuthenticationError, match="API key is missing or wrong"):
            call()
    assert len(guarded.client.with_options(api_key="first").models.list().data) == 1
    with httpx.Client(base_url=guarded.url, trust_env=False) as bare:
        responses = [bare.post("/v1/completions"), bare.get("/v1/models/a"), bare.get("/health"), bare.get("/metrics")]
    assert [response.status_code for response in responses] == [401, 401, 200, 200]


def test_by_default_no_inner_host_or_file_is_read(guarded, host, tmp_path):
    picture(1, 64, 64).save(tmp_path / "a.png")
    for url, reason in ((f"{host.url}/picture.png", "not public"), (tmp_path / "a.png", "Local files are not read")):
        with pytest.raises(openai.BadRequestError, match=reason):
            guarded.chat([user(url_part("image", url))])
    assert host.seen == []


def test_reasoning_comes_apart_from_the_answer(guarded, tokenizer):
    # Tokens are drawn all but evenly, so sooner or later one closes the reasoning.
    fields = {"temperature": 50, "top_k": -1, "top_p": 1, "seed": 0, "max_tokens": 1000, "return_token_ids": True}
    fields["response_format"] = schema_format({"enum": ["yes", "no"]})
    response = guarded.chat(**fields)
    (choice,) = response.choices
    closed = choice.token_ids.index(tokenizer.token_id("</think>"))
    assert response.usage.completion_tokens_details.reasoning_tokens == closed + 1
    thought, _, answer = tokenizer.decode(choice.token_ids).partition("</think>")
    assert choice.message.reasoning_content == choice.message.reasoning == thought.strip("\n") != ""
    assert choice.message.content == answer.lstrip("\n")
    assert json.loads(choice.message.content) in ("yes", "no")
    deltas = [chunk.choices[0].delta for chunk in guarded.chat(**fields, stream=True)]
    assert "".join(delta.reasoning_content or "" for delta in deltas) == choice.message.reasoning_content
    assert "".join(delta.content for delta in deltas) == choice.message.content


def test_a_full_server_says_429_until_a_place_is_free(guarded):
    endless = {"max_tokens": 1000, "ignore_eos": True, "n": 128, "stream": True}
    guarded.wait_until_idle()
    with (
        guarded.chat(**endless),
        guarded.chat(**endless),
        pytest.raises(openai.RateLimitError, match="max-concurrency"),
    ):
        guarded.chat()
    guarded.wait_until_idle()
    assert guarded.post().status_code == 200


def test_sigterm_finishes_what_is_running_and_queued(checkpoint, tmp_path, host):
    with (
        Server(checkpoint(), tmp_path / "log", *SMALL, *LOOPBACK_MEDIA) as server,
        ThreadPoolExecutor() as pool,
    ):
        downloading = pool.submit(server.chat, [user(url_part("image", f"{host.url}/slow"))], ignore_eos=True)
        wait_for(lambda: host.seen)
        stream = server.chat(max_tokens=100, ignore_eos=True, n=6, stream=True)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert [c.finish_reason for chunk in stream for c in chunk.choices if c.finish_reason] == ["length"] * 6
        server.announced("(Stopping)")
        host.release.set()
        assert downloading.result().usage.completion_tokens == 8
        assert server.process.wait(PATIENCE) == 0


def test_a_second_ctrl_c_does_not_wait(checkpoint, tmp_path, host):
    with Server(checkpoint(), tmp_path / "log", *SMALL, *LOOPBACK_MEDIA) as server, ThreadPoolExecutor() as pool:
        downloading = pool.submit(server.chat, [user(url_part("image", f"{host.url}/slow"))])
        wait_for(lambda: host.seen)
        server.process.send_signal(signal.SIGINT)
        server.announced("(Stopping)")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE) == -signal.SIGINT
        assert isinstance(downloading.exception(), openai.APIConnectionError)


@pytest.mark.parametrize("stream", [False, True])
def test_health_fails_before_warm_up_and_after_the_engine_dies(checkpoint, monkeypatch, stream):
    model = load(checkpoint(), **SMALL_ENGINE)
    monkeypatch.setattr(model.engine, "step", lambda: 1 / 0)

    async def scenario(service, client):
        early = asyncio.create_task(client.post("/v1/completions", json={"prompt": "a", "stream": stream}))
        await shown(client, "requests_in_progress 1.0")
        assert (await client.get("/health")).status_code == 503
        service.start([model])
        assert ((await early).status_code, '"engine_dead"' in (await early).text) == (200 if stream else 503, True)
        assert (await client.get("/health")).status_code == 503
        assert (await client.post("/v1/completions", json={"prompt": "a", "stream": stream})).status_code == 503

    in_process(scenario)


def test_accepted_drafts_are_streamed_with_their_logprobs_and_show_in_the_metrics(loaded):
    model = loaded(prefill_chunk=32, speculative_tokens=5)
    settings = {"temperature": 0, "frequency_penalty": -2, "ignore_eos": True}
    expected = model.generate(model.processor.from_token_ids([5, 6]), max_new_tokens=30, **settings)
    assert expected.accepted_tokens > 10
    before = model.engine.stats()

    async def scenario(service, client):
        service.start([model])
        body = {"prompt": [5, 6], "max_tokens": 30, "logprobs": 1, "stream": True, **settings}
        events = (await client.post("/v1/completions", json=body)).text.split("data: ")[1:-1]
        logprobs = [x for event in events for x in json.loads(event)["choices"][0]["logprobs"]["token_logprobs"]]
        np.testing.assert_allclose(logprobs, expected.logprobs, rtol=0, atol=1e-4)
        metrics = (await client.get("/metrics")).text
        for name in ("draft_tokens", "accepted_tokens"):
            assert f"qwen3vl_{name}_total {before[name] + getattr(expected, name)}.0" in metrics

    in_process(scenario)


def test_a_fault_of_our_own_is_a_500_that_gives_nothing_away():
    async def scenario(service, client):
        service.preprocessor.set_exception(RuntimeError("a secret"))
        response = await client.post("/v1/completions", json={})
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
        assert "secret" not in response.text

    in_process(scenario)


def test_a_body_that_stalls_is_given_up(monkeypatch):
    monkeypatch.setattr(app, "MAX_SILENT_SECONDS", 0.01)

    async def stalling():
        yield b"{"
        await asyncio.Event().wait()

    async def scenario(service, client):
        assert (await client.post("/v1/completions", content=stalling())).status_code == 408

    in_process(scenario)


def refusal(capsys, *flags):
    with pytest.raises(SystemExit) as caught:
        main(["serve", "--model", "/nowhere", *flags])
    assert caught.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--limit-mm-per-prompt", "image=4"], "takes a JSON object"),
        (["--limit-mm-per-prompt", '{"images": 4}'], "not images: 4"),
        (["--mm-processor-kwargs", '{"pixels": 4}'], "--mm-processor-kwargs: 'pixels' is not a media option"),
        (["--allowed-media-domains", "a.test,https://b.test"], "not https://b.test"),
        (["--tensor-parallel-size", "2", "--mesh", "tensor=2"], "Give only one"),
        (["--num-processes", "2"], "Several hosts need --coordinator"),
        (["--api-key", ""], "--api-key is empty"),
        *(
            ([flag, ""], f"{flag} is empty")
            for flag in ("--allowed-local-media-path", "--allowed-media-domains", "--allowed-hosts", "--host")
        ),
    ],
)
def test_a_bad_flag_is_one_message(capsys, flags, reason):
    assert reason in refusal(capsys, *flags)


def test_the_keys_variable_is_one_key_and_cannot_be_empty(capsys, monkeypatch):
    started = []
    monkeypatch.setattr("qwen3vl_jax.serving.server.run", lambda settings, *_: started.append(settings.api_keys))
    for blank in ("", " "):
        monkeypatch.setenv("QWEN3VL_API_KEY", blank)
        assert "QWEN3VL_API_KEY is empty" in refusal(capsys)
    monkeypatch.setenv("QWEN3VL_API_KEY", "correct horse")
    for flags in ([], ["--api-key", "other"]):
        with pytest.raises(SystemExit):
            main(["serve", *flags])
    assert started == [("correct horse",), ("other",)]


@pytest.mark.parametrize("flag", ["--port", "--metrics-port"])
def test_a_port_that_is_taken_is_named_before_the_model_loads(capsys, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = [f"{name}={value}" for name, value in {"--port": 0, flag: port}.items()]
        assert f"Cannot listen on 127.0.0.1:{port}" in refusal(capsys, *flags)


def test_a_missing_extra_names_its_install_command(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "qwen3vl_jax.serving.server", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install ".[serve]"' in refusal(capsys)


@pytest.mark.real
def test_fastdeploys_benchmark_setting_starts_and_answers(tmp_path, host):
    folder = write_checkpoint(tmp_path / "model", tiny_config(text={"max_position_embeddings": 262144}))
    flags = ["--max-model-len", "65536", "--max-num-seqs", "128", "--tensor-parallel-size", "2"]
    flags += ["--limit-mm-per-prompt", '{"image": 100, "video": 100}', *LOOPBACK_MEDIA]
    frames = [np.asarray(picture(i, 64, 64)) for i in range(4)]
    host.files["/clip.mp4"] = write_video(tmp_path / "clip.mp4", frames, rate=2).read_bytes()
    media = [
        part for i in range(100) for part in (image_part(i, 64, 64), url_part("video", f"{host.url}/clip.mp4?{i}"))
    ]
    with Server(folder, tmp_path / "log", *flags) as server:
        compilations = server.metrics()["compilations_total"]
        fields = {"temperature": 0.7, "top_p": 0.8, "collect_metrics": False, "ignore_eos": True}
        options = {"include_usage": True, "continuous_usage_stats": True}
        *_, last = server.chat([user(*media, "Describe them.")], stream=True, stream_options=options, **fields)
        assert last.usage.prompt_tokens > 100 * 4 + 100 * 8 and last.usage.completion_tokens == 8
        assert server.chat(n=128, **fields).usage.completion_tokens == 128 * 8
        assert server.client.models.list().data[0].max_model_len == 65536
        assert server.metrics()["compilations_total"] == compilations
