"""Embeddings and scores: against the plain modules and Qwen's procedure, through Python, the job and the routes."""

import json

import numpy as np
import pytest
from pyarrow import parquet

from qwen3vl_jax import CheckpointError, InputError, Model, Processor, PromptTooLongError, load, load_params
from qwen3vl_jax.model import Inputs, Qwen3VL
from qwen3vl_jax.retrieval.prompts import RERANKING_INSTRUCTION, RERANKING_SYSTEM
from tests.cases import picture
from tests.checkpoints import SMALL_ENGINE
from tests.processing.samples import numbered_frames, write_video
from tests.retrieval.models import as_embedder, with_answers
from tests.serving.harness import data_url, image_part, in_process
from tests.training.rows import command

ENGINE = SMALL_ENGINE | {"prefill_chunk": 32}
ITEMS = [{"text": "A wall"}, {"text": "Tiles", "image": picture(0, 64, 96), "instruction": " Find it "}]


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    root = tmp_path_factory.mktemp("retrieval")
    return as_embedder(checkpoint(), root / "embedder"), with_answers(checkpoint(), root / "reranker")


@pytest.fixture(scope="module")
def embedder(folders):
    return load(folders[0], **ENGINE)


@pytest.fixture(scope="module")
def reranker(folders):
    return load(folders[1], **ENGINE)


def chat(system, *parts):
    return [{"role": "system", "content": system}, {"role": "user", "content": list(parts)}]


def test_an_embedding_is_the_last_hidden_state_after_the_added_token(checkpoint, embedder):
    config, params = load_params(checkpoint(), dtype="float32")
    processor, image = embedder.processor, ITEMS[1]["image"]
    ids = processor(chat("Find it.", {"image": image}, "Tiles")).token_ids.tolist()
    prompt = processor.from_token_ids([*ids, processor.tokenizer.token_id("<|endoftext|>")], [image])
    hidden = jax_hidden(config, params, prompt)
    for dimensions in (None, 8):
        expected = hidden[:dimensions] / np.linalg.norm(hidden[:dimensions])
        np.testing.assert_allclose(embedder.embed(ITEMS, dimensions=dimensions)[1], expected, atol=1e-5)
    stats = embedder.engine.stats()
    assert (stats["free_pages"], stats["sample_steps"], stats["generated_tokens"]) == (stats["pages"], 0, 0)
    with pytest.raises(CheckpointError, match="can only embed"):
        embedder.generate("Hello")


def jax_hidden(config, params, prompt):
    import jax

    run = jax.jit(lambda params, inputs: Qwen3VL(config).apply({"params": params}, inputs, method="hidden"))
    return np.asarray(run(params, Inputs.pack(config.vision, [prompt])))[-1]


def test_a_score_is_the_sigmoid_of_yes_less_no_and_documents_share_the_query(reranker):
    scores = reranker.rerank("Which?", ["A wall", "Tiles"])
    assert reranker.engine.stats()["cached_prompt_tokens"] > 200
    for text, score in zip(("A wall", "Tiles"), scores, strict=True):
        question = chat(RERANKING_SYSTEM, f"<Instruct>: {RERANKING_INSTRUCTION}<Query>:Which?\n<Document>:{text}")
        (yes,), (no,) = reranker.score(question, ["yes", "no"])
        assert score == pytest.approx(1 / (1 + np.exp(no - yes)), abs=1e-5)


@pytest.mark.parametrize(
    ("items", "settings", "error", "message"),
    [
        (["a", {"image": b"junk"}], {}, InputError, "Item 1.*damaged"),
        ([{}], {}, InputError, "no text, image or video"),
        ([{"img": "a.png"}], {}, InputError, "'img'"),
        (["a" * 2000], {}, PromptTooLongError, "at most"),
        (["a"], {"dimensions": 57}, InputError, "from 1 to 56"),
    ],
)
def test_a_bad_item_is_an_error(embedder, items, settings, error, message):
    with pytest.raises(error, match=message):
        embedder.embed(items, **settings)
    assert not embedder.engine.busy


def test_the_job_gives_the_same_vectors_and_does_only_what_is_new(folders, embedder, tmp_path, capsys):
    ITEMS[1]["image"].save(tmp_path / "a.png")
    rows = [{"id": "a", **ITEMS[0]}, {"id": "bad", "image": "gone.png"}, {"id": 7, **ITEMS[1], "image": "a.png"}]
    flags = ["--model", folders[0], "--data", tmp_path / "rows.jsonl", "--output", tmp_path / "run", "--dimensions", 8]
    flags += ["--mesh", "tensor=1", "--max-model-len", 1024, "--max-num-seqs", 4, "--prefill-chunk", 32]
    for count in (2, 3):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows[:count])))
        assert command("embed", *flags) == 0
    assert "2 of 3 samples to do" in capsys.readouterr().err
    table = parquet.read_table(tmp_path / "run/embeddings.parquet").to_pydict()
    assert table["id"] == ["a", "7"]
    np.testing.assert_allclose(table["embedding"], embedder.embed(ITEMS, dimensions=8), atol=1e-5)
    assert json.loads((tmp_path / "run/errors.jsonl").read_text())["id"] == "bad"
    assert command("embed", *flags, "--instruction", "Other") == 2


def test_the_embeddings_route_gives_the_same_vectors(embedder):
    expected = embedder.embed(ITEMS)

    async def scenario(service, client):
        import openai

        service.start([embedder])
        api = openai.AsyncOpenAI(base_url="http://localhost/v1", api_key="unused", http_client=client)
        answer = await api.embeddings.create(model="any", input=["A wall", "Other"])
        np.testing.assert_allclose(answer.data[0].embedding, expected[0], atol=1e-5)
        assert answer.usage.prompt_tokens > 50
        item = ITEMS[1] | {"image": data_url(ITEMS[1]["image"])}
        for body in ({"messages": chat("Find it.", image_part(0), "Tiles")}, {"input": [item]}):
            (entry,) = (await client.post("/v1/embeddings", json=body)).json()["data"]
            np.testing.assert_allclose(entry["embedding"], expected[1], atol=1e-5)
        for body in (
            {"input": []},
            {"input": [{"image": "/a.png"}]},
            {"input": "a", "dimensions": 0},
            {"messages": [1]},
        ):
            assert (await client.post("/v1/embeddings", json=body)).status_code == 400
        assert (await client.post("/v1/completions", json={"prompt": "a"})).status_code == 400

    in_process(scenario)


def test_the_rerank_route_gives_the_same_scores_in_falling_order(reranker):
    expected = reranker.rerank("Which?", ITEMS, instruction="Find")

    async def scenario(service, client):
        service.start([reranker])
        body = {
            "query": "Which?",
            "documents": ["A wall", {"content": [image_part(0), "Tiles"]}],
            "instruction": "Find",
        }
        results = (await client.post("/v1/rerank", json=body)).json()["results"]
        assert [result["index"] for result in results] == np.argsort(-expected).tolist()
        assert [result["relevance_score"] for result in results] == pytest.approx(np.sort(expected)[::-1], abs=1e-5)

    in_process(scenario)


def test_vllms_other_routes_and_forms_give_the_same_scores(reranker):
    expected = [*reranker.rerank("Which?", ["A wall", "Tiles"]), *reranker.rerank("Why?", ["Tiles"])]

    async def scenario(service, client):
        service.start([reranker])
        for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
            for document in ("A wall", {"content": [{"type": "text", "text": "A wall"}]}):
                (result,) = (await client.post(route, json={"query": "Which?", "documents": document})).json()[
                    "results"
                ]
                assert result["relevance_score"] == pytest.approx(expected[0], abs=1e-5)
        for route, body, scores in (
            ("/score", {"text_1": "Which?", "text_2": "A wall"}, expected[:1]),
            ("/v1/score", {"queries": "Which?", "items": ["A wall", "Tiles"]}, expected[:2]),
            ("/v1/score", {"queries": ["Which?", "Why?"], "documents": ["A wall", "Tiles"]}, expected[::2]),
        ):
            data = (await client.post(route, json=body)).json()["data"]
            assert [entry["score"] for entry in data] == pytest.approx(scores, abs=1e-5)
        assert (await client.post("/score", json={"data_1": ["a", "b"], "data_2": ["c"] * 3})).status_code == 400

    in_process(scenario)


def test_an_embedding_checkpoint_with_a_head_refuses_to_rerank(folders, reranker, tmp_path):
    """The 2B Embedding ties its head, so only its tokenizer tells it from the Reranker."""
    model = Model(Processor.from_folder(as_embedder(folders[1], tmp_path / "tied")), reranker.engine)
    with pytest.raises(CheckpointError, match="Embedding checkpoint, which cannot rerank"):
        model.rerank("Which?", ["A wall"])

    async def scenario(service, client):
        service.start([model])
        for route, query in (("/score", "queries"), ("/rerank", "query")):
            response = await client.post(route, json={query: "Which?", "documents": "A wall"})
            assert response.status_code == 400 and "cannot rerank" in response.json()["error"]["message"]

    in_process(scenario)


def test_a_truncated_item_gives_what_its_beginning_does(embedder, reranker):
    for model, route, body, name in (
        (embedder, "/v1/embeddings", {}, "input"),
        (reranker, "/v1/rerank", {"query": "Which?", "return_documents": False}, "documents"),
    ):

        async def scenario(service, client, model=model, route=route, body=body, name=name):
            service.start([model])
            short = (await client.post(route, json=body | {name: "A wall"})).json()
            long = body | {name: "A wall" + "x" * 5000}
            cut = await client.post(route, json=long | {"truncate_prompt_tokens": short["usage"]["prompt_tokens"]})
            values = [
                entry.get("embedding") or entry["relevance_score"]
                for answer in (short, cut.json())
                for entry in answer.get("data") or answer["results"]
            ]
            np.testing.assert_allclose(*values, atol=1e-5)
            longest = await client.post(route, json=long | {"truncate_prompt_tokens": -1})
            assert longest.json()["usage"]["prompt_tokens"] == 1023

        in_process(scenario)


@pytest.mark.live
def test_results_are_those_of_qwens_procedure(folders, tmp_path, monkeypatch):
    """The procedure is written anew here. The sizes and the frames are chosen by qwen-vl-utils itself."""
    import torch
    import transformers
    from qwen_vl_utils import vision_process

    frames = [picture(seed, 100, 150) for seed in range(7)]
    clip = str(write_video(tmp_path / "clip.mp4", numbered_frames(57), rate=10))

    def read_with_pyav(part):
        decoded, _ = transformers.video_utils.load_video(clip, backend="pyav")
        indices = (
            torch.linspace(0, len(decoded) - 1, vision_process.smart_nframes(part, len(decoded), 10)).round().long()
        )
        metadata = {"fps": 10, "frames_indices": indices.tolist(), "total_num_frames": len(decoded)}
        return torch.from_numpy(decoded).permute(0, 3, 1, 2)[indices], metadata, 1

    monkeypatch.setitem(vision_process.VIDEO_READER_BACKENDS, vision_process.get_video_reader_backend(), read_with_pyav)
    large = picture(1, 600, 700)
    cases = [
        ({"text": "A wall"}, [{"type": "text", "text": "A wall"}]),
        ({"text": "Tiles", "image": large}, [{"type": "image", "image": large}, {"type": "text", "text": "Tiles"}]),
        ({"video": frames[:3]}, [{"type": "video", "video": frames[:3], "total_pixels": 7680 * 1024}]),
        ({"video": clip}, [{"type": "video", "video": clip, "fps": 1, "max_frames": 64}]),
    ]

    def last_hidden(folder, model, messages):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        options = {"image_patch_size": 16, "return_video_metadata": True, "return_video_kwargs": True}
        images, videos, keywords = vision_process.process_vision_info(messages, **options)
        videos, metadata = map(list, zip(*videos, strict=True)) if videos else (None, None)
        keywords |= {"images": images, "videos": videos, "video_metadata": metadata, "do_resize": False}
        with torch.no_grad():
            return model.model(**processor(text=[text], return_tensors="pt", **keywords)).last_hidden_state[0, -1]

    model = transformers.AutoModelForImageTextToText.from_pretrained(folders[1], dtype="float32")
    embedder, reranker = (load(folder, **SMALL_ENGINE) for folder in folders)
    yes, no = map(reranker.processor.tokenizer.token_id, ("yes", "no"))
    head = {"type": "text", "text": f"<Instruct>: {RERANKING_INSTRUCTION}<Query>:Which?\n<Document>:"}
    for item, parts in cases:
        hidden = last_hidden(folders[0], model, chat("Represent the user's input.", *parts))
        np.testing.assert_allclose(embedder.embed([item])[0], hidden / hidden.norm(), atol=1e-3)
        logits = model.lm_head(last_hidden(folders[1], model, chat(RERANKING_SYSTEM, head, *parts))).detach()
        expected = float((logits[yes] - logits[no]).sigmoid())
        assert reranker.rerank("Which?", [item])[0] == pytest.approx(expected, abs=1e-3)
