"""No request holds up another, and work for a client that does not read, or has left, stops."""

import asyncio
import json
import threading

from qwen3vl_jax.engine.request import Sampling
from qwen3vl_jax.processing.media.pacing import pace
from qwen3vl_jax.serving import encoding, thread_pool, worker
from qwen3vl_jax.serving.commands import Add, Cancel, EngineRequest, Stop
from qwen3vl_jax.serving.settings import MediaPolicy
from tests.cases import user
from tests.serving.harness import in_process, shown, url_part


def test_a_short_request_is_answered_while_another_asks_for_every_slot(loaded):
    async def scenario(service, client):
        service.start([loaded(prefill_chunk=32)])
        body = {"prompt": "a", "n": 16, "max_tokens": 1000, "ignore_eos": True}
        greedy = asyncio.create_task(client.post("/v1/completions", json=body))
        await shown(client, "replies_running 4.0")
        assert (await client.post("/v1/completions", json={"prompt": "b", "max_tokens": 2})).is_success
        assert service.workers[0].stats["waiting"] >= 12
        greedy.cancel()
        await shown(client, "replies_waiting 0.0")

    in_process(scenario)


def test_an_unread_request_is_paused_and_loses_nothing(loaded, monkeypatch):
    monkeypatch.setattr(worker, "MAX_UNREAD_TOKENS", 8)
    model, settings = loaded(prefill_chunk=32), {"max_new_tokens": 300, "temperature": 0, "ignore_eos": True}
    prompt = model.processor.from_token_ids([5, 6])
    expected = model.generate(prompt, **settings).token_ids

    async def scenario(service, client):
        service.start([model])
        with service.least_loaded().submit([EngineRequest(prompt, Sampling(**settings))], 0) as batches:
            await shown(client, "replies_waiting 1.0")
            while not model.engine.scheduler.paused:
                await asyncio.sleep(0.01)
            await shown(client, "kv_cache_usage_ratio 0.0")
            assert [token.id async for batch in batches for token in batch] == expected

    in_process(scenario)


def test_a_request_that_leaves_just_before_the_stop_is_cancelled(loaded, monkeypatch):
    model = loaded(prefill_chunk=32)
    job = EngineRequest(model.processor.from_token_ids([5, 6]), Sampling(max_new_tokens=9))
    turns = iter([[Add(1, [job])], [Cancel(1), Stop()]])
    monkeypatch.setattr(worker.EngineWorker, "_next_commands", lambda self: next(turns))

    async def scenario(service, client):
        service.start([model])

    in_process(scenario)
    assert not model.engine.stats()["running"]


def test_quick_work_passes_endless_work_which_ends_once_it_is_abandoned(monkeypatch):
    monkeypatch.setattr(thread_pool, "QUICK_SECONDS", 0.01)
    monkeypatch.setattr(thread_pool, "TIME_SLICE_SECONDS", 0.01)
    ended = threading.Semaphore(0)

    def endless():
        try:
            while not threading.Event().wait(0.001):
                pace()
        finally:
            ended.release()

    async def scenario():
        shared = thread_pool.PreprocessingPool()
        slow = [asyncio.create_task(shared.run(endless)) for _ in range(40)]
        await asyncio.sleep(0.3)
        assert await asyncio.wait_for(shared.run(int, "7"), 60) == 7
        for future in slow:
            future.cancel()

    asyncio.run(scenario())
    assert ended.acquire(timeout=60)


def test_json_in_slices_is_the_same_json():
    value = {
        "a": [],
        "b": {},
        "choices": [{"logprobs": {"top": [None, *[{"é": 1.5}] * 1200]}, "ids": list(range(1025))}] * 2,
    }
    assert encoding.large_json(value) == encoding.to_json(value)
    assert json.loads(encoding.large_json({"a": [encoding.Encoded(b'{"b":1}')] * 600})) == {"a": [{"b": 1}] * 600}


def test_a_clients_long_prompt_is_not_queued_on_the_devices_all_at_once(loaded, monkeypatch):
    model, waits = loaded(prefill_chunk=32), []
    for client in (0, 0, 1):
        waits.clear()
        model.engine.add(model.processor.from_token_ids([7 + client] * 160), Sampling(max_new_tokens=1), client=client)
        while model.engine.busy:
            model.engine.step()
        monkeypatch.setattr("jax.block_until_ready", waits.append)
        assert len(waits) == 4 * client


def test_keys_and_salts_share_no_pages_of_the_prefix_cache(loaded):
    async def scenario(service, client):
        service.start([loaded(prefill_chunk=32)])
        hits = []
        for key, salt in (("a", None), ("a", None), ("b", None), ("a", "mine"), ("a", "mine")):
            body = {"prompt": [9] * 40, "max_tokens": 1, "cache_salt": salt}
            response = await client.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"})
            hits.append(response.json()["usage"]["prompt_tokens_details"]["cached_tokens"])
        assert hits == [0, 32, 0, 0, 32]

    in_process(scenario, api_keys=("a", "b"))


def test_bodies_and_downloads_together_stay_within_the_memory_budget(loaded, host):
    body = {"messages": [user(url_part("image", f"{host.url}/picture.png"))], "max_tokens": 1}

    async def scenario(service, client):
        service.byte_budget.remaining = budget = len(host.files["/picture.png"]) + 1000
        waiting = asyncio.create_task(client.post("/tokenize", json={"prompt": "a" * 2000}))
        while service.byte_budget.remaining == budget:
            await asyncio.sleep(0.01)
        assert (await client.post("/tokenize", content=b" " * (budget - 1000))).status_code == 429
        service.start([loaded(prefill_chunk=32)])
        assert (await waiting).is_success and (await client.post("/tokenize", json=body)).is_success
        host.files["/picture.png"] += bytes(1000)
        assert (await client.post("/tokenize", json=body)).status_code == 429
        assert service.byte_budget.remaining == budget

    in_process(scenario, media=MediaPolicy(domains=("127.0.0.1",)))


def test_more_parts_than_the_context_holds_are_refused_before_any_is_fetched(loaded, host):
    async def scenario(service, client):
        service.start([loaded(prefill_chunk=32)])
        body = {"messages": [user(*[url_part("image", f"{host.url}/picture.png")] * 342)]}
        assert "holds at most 341" in (await client.post("/v1/chat/completions", json=body)).text

    in_process(scenario, media=MediaPolicy(domains=("127.0.0.1",)))
    assert host.seen == []
