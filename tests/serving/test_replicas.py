"""Several engines behind one set of routes."""

import asyncio
import json

import pytest

from qwen3vl_jax import load
from qwen3vl_jax.checkpoint.opening import open_weights
from qwen3vl_jax.errors import CheckpointError
from qwen3vl_jax.storage.hub import locate
from tests.checkpoints import SMALL_ENGINE, poisoned_tensors
from tests.serving.harness import in_process, shown

SHORT = {"prompt": "Hello", "max_tokens": 3, "temperature": 0, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 1000, "n": 128}


@pytest.fixture(scope="module")
def replicas(checkpoint):
    """On one device, so that they compile nothing new. The documented commands show that a mesh is split."""
    return [load(checkpoint(), **SMALL_ENGINE) for _ in range(2)]


@pytest.fixture
def serve(checkpoint):
    return lambda scenario: in_process(scenario, open_new_weights=lambda: open_weights(locate(str(checkpoint()))))


def ask(client, body):
    return asyncio.create_task(client.post("/v1/completions", json=body))


def test_a_request_goes_to_the_least_loaded_and_the_weight_routes_reach_all(replicas, serve):
    async def scenario(service, client):
        service.start(replicas)
        await shown(client, f"kv_cache_pages {2.0 * replicas[0].engine.stats()['pages']}")
        first = (await ask(client, SHORT)).json()["choices"]
        endless = ask(client, ENDLESS)
        await shown(client, "replies_running 4.0")
        for _ in range(2):
            assert (await ask(client, SHORT)).json()["choices"] == first
        assert replicas[1].engine.stats()["generated_tokens"] == 6

        assert (await client.get("/clear_load_weight")).is_success
        assert (await endless).json()["error"]["code"] == "weights_cleared"
        assert [replica.engine.released for replica in replicas] == [True, True]
        assert (await client.get("/update_model_weight")).is_success
        assert [replica.engine.released for replica in replicas] == [False, False]
        assert (await ask(client, SHORT)).json()["choices"] == first

    serve(scenario)


def test_an_update_that_fails_halfway_on_one_replica_stops_all_until_the_next(replicas, serve, monkeypatch):
    runner = replicas[0].engine.runner

    def unreadable(*_):
        runner.release()
        raise CheckpointError("The file is cut short.")

    async def scenario(service, client):
        service.start(replicas)
        endless = ask(client, ENDLESS)
        await shown(client, "replies_running 4.0")
        with monkeypatch.context() as patch:
            patch.setattr(runner, "reload", unreadable)
            assert "cut short" in (await client.get("/update_model_weight")).text
        for response in (await endless, await ask(client, SHORT), await client.get("/health")):
            assert (response.status_code, response.json()["error"]["code"]) == (503, "weights_cleared")
        assert (await client.get("/update_model_weight")).is_success
        assert (await ask(client, SHORT)).is_success and (await client.get("/health")).is_success

    serve(scenario)


def test_a_replica_that_dies_fails_the_health_check_and_the_weight_routes(checkpoint, replicas, serve, monkeypatch):
    dying = load(checkpoint(), **SMALL_ENGINE)
    monkeypatch.setattr(dying.engine, "step", lambda: 1 / 0)

    async def scenario(service, client):
        service.start([replicas[0], dying])
        endless = ask(client, ENDLESS)
        await shown(client, "replies_running 4.0")
        assert (await client.get("/health")).is_success
        responses = [await ask(client, SHORT), await client.get("/health"), await client.get("/update_model_weight")]
        assert [response.json()["error"]["code"] for response in responses] == ["engine_dead"] * 3
        endless.cancel()

    serve(scenario)


def test_nan_logits_fail_only_their_own_request(checkpoint, replicas, serve):
    async def scenario(service, client):
        service.start(replicas[:1])
        expected = (await ask(client, SHORT)).json()["choices"]
        bad = SHORT | {"prompt": ["Hello", "Hello ~"]}
        whole, streamed, good = await asyncio.gather(*(ask(client, x) for x in (bad, bad | {"stream": True}, SHORT)))
        assert (whole.status_code, whole.json()["error"]["code"]) == (500, "non_finite_logits")
        *_, last, done = streamed.text.strip().split("\n\n")
        assert (json.loads(last.removeprefix("data: ")), done) == (whole.json(), "data: [DONE]")
        assert good.json()["choices"] == expected
        assert (await client.get("/health")).is_success
        await shown(client, 'replies_total{finish_reason="error"} 2.0')

    replicas[0].engine.update_weights(poisoned_tensors())
    try:
        serve(scenario)
    finally:
        replicas[0].engine.update_weights(checkpoint())


def test_prompts_are_held_to_the_shortest_context(checkpoint, replicas, serve):
    async def scenario(service, client):
        service.start([replicas[0], load(checkpoint(), **SMALL_ENGINE | {"max_model_len": 512})])
        assert "at most 511" in (await ask(client, {"prompt": [1] * 600})).text

    serve(scenario)
