import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from qwen3vl_jax.kernels.backends.hopper import INTERPRETED_GPU_JAX
from tests.cases import CHATS, picture
from tests.checkpoints import poisoned_tensors, tiny_config, write_checkpoint
from tests.command_line import main
from tests.hosts import run_hosts
from tests.reference import recorded

ROOT = Path(__file__).parents[2]
SMALL = ["--mesh", "tensor=1", "--max-model-len", "1024", "--max-num-seqs", "1", "--temperature", "0"]


@pytest.fixture
def photo(tmp_path):
    CHATS["one_image"][0]["content"][0]["image"].save(tmp_path / "my phötö.png")
    return tmp_path / "my phötö.png"


@pytest.fixture
def command(capsys, checkpoint):
    def run(*arguments, model=None):
        with pytest.raises(SystemExit) as ended:
            main(["generate", "--model", str(model or checkpoint()), *SMALL, *map(str, arguments)])
        return ended.value.code, *capsys.readouterr()

    return run


def test_the_script_prints_one_json_object_with_the_reference_answer(checkpoint, photo):
    question = ["--image", photo, "--prompt", "What is this?", "--max-new-tokens", "6", "--json"]
    script = [sys.executable, ROOT / "scripts/generate.py", "--model", checkpoint(), *SMALL, *question]
    result, expected = json.loads(subprocess.check_output(script)), recorded("dense", "one_image")
    assert result["prompt_token_ids"] == expected["prompt_token_ids"]
    assert result["token_ids"] == expected["token_ids"][:6]
    np.testing.assert_allclose(result["logprobs"], expected["logprobs"][:6], rtol=0, atol=1e-3)
    assert (result["reasoning"], result["finish_reason"], result["kernels"]) == (None, "length", "xla")
    assert list(result["timings"]) == ["load_s", "compile_s", "first_token_s", "decode_tokens_per_s"]
    assert all(value > 0 for value in result["timings"].values())
    assert (result["draft_tokens"], result["accepted_tokens"]) == (0, 0)


@pytest.mark.slow
def test_two_hosts_check_the_same_drafts_and_give_the_completion_of_one_host_without_drafts(command, checkpoint):
    question = ["--prompt", "Hello", "--max-new-tokens", "60", "--presence-penalty", "-1", "--json"]
    flags = ["--model", str(checkpoint()), *SMALL, *question, "--mesh", "tensor=2", "--speculative-tokens", "3"]
    printed = run_hosts("generate.py", flags, flags)
    first, second = (json.loads(re.search(r'{"text".*}', output)[0]) for output in printed)
    assert first["token_ids"] == second["token_ids"] == json.loads(command(*question)[1])["token_ids"]
    assert 0 < first["accepted_tokens"] <= first["draft_tokens"] == second["draft_tokens"]


def test_nan_logits_are_one_message_and_no_json(command, tmp_path):
    folder = write_checkpoint(tmp_path, tiny_config(), poisoned_tensors())
    status, out, err = command("--prompt", "What is ~?", "--json", model=folder)
    assert (status, out) == (2, "")
    assert "Error: The model's logits are NaN or infinite" in err


def test_messages_stream_the_answer_alone_and_draw_on_the_picture(command, loaded, photo):
    content = [{"type": "image_url", "image_url": {"url": photo.name}}, {"type": "text", "text": "What is this?"}]
    (chat := photo.with_name("chat.json")).write_text(json.dumps([{"role": "user", "content": content}]))
    code, out, err = command("--messages", chat, "--max-new-tokens", 6, "--draw", photo.with_name("out.png"))
    answer = loaded(prefill_chunk=32).processor.tokenizer.decode(recorded("dense", "one_image")["token_ids"][:6])
    assert (code, out) == (0, answer + "\n")
    assert "Loading" in err
    assert Image.open(photo.with_name("out.png")).size == (160, 96)


def test_a_thinking_checkpoint_reasons_apart_from_its_answer(command, checkpoint, photo):
    question = ["--image", photo, "--prompt", "What?", "--max-new-tokens", 6, "--json"]
    result = json.loads(command(*question, model=checkpoint("thinking"))[1])
    assert result["text"] == ""
    assert result["reasoning"]


def test_a_thinking_checkpoint_answers_by_the_schema_once_its_budget_is_spent(command, checkpoint, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"enum": ["café", "tea"]}', encoding="utf-8-sig")
    question = ["--prompt", "What?", "--schema", schema, "--reasoning-budget", 3, "--stop-on-loop"]
    code, out, err = command(*question, model=checkpoint("thinking"))
    assert code == 0 and json.loads(out) in ("café", "tea")
    assert "reasoning was cut off after 3 tokens" in err


@pytest.mark.parametrize(
    ("content", "message"), [("{'type': 'object'}", "not valid JSON"), ('{"name": "Ann"}', "not a JSON schema")]
)
def test_a_bad_schema_file_is_named_before_the_model_is_looked_for(command, tmp_path, content, message):
    (schema := tmp_path / "schema.json").write_text(content)
    code, _, err = command("--prompt", "?", "--schema", schema, model="/no/such/folder")
    assert code == 2 and "schema.json" in err and message in err


@pytest.mark.skipif(jax.__version_info__ < INTERPRETED_GPU_JAX, reason="this jax cannot interpret Mosaic GPU")
def test_gpu_kernels_answer_a_whole_request_as_xla_does(command, tmp_path):
    text = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = tiny_config(text=text, vision={"depth": 2, "num_heads": 1, "deepstack_visual_indexes": [0]})
    folder = write_checkpoint(tmp_path / "model", config)
    picture(1, 96, 128).save(tmp_path / "photo.png")
    question = [
        "--image",
        tmp_path / "photo.png",
        "--prompt",
        "?",
        "--max-new-tokens",
        3,
        "--dtype",
        "bfloat16",
        "--json",
    ]
    gpu, xla = (
        json.loads(command(*question, "--kernels", name, "--max-model-len", 256, model=folder)[1])
        for name in ("gpu", "xla")
    )
    assert (gpu["kernels"], gpu["token_ids"]) == ("gpu", xla["token_ids"])
    # A logit near 3 moves in bfloat16 steps of 1/64.
    np.testing.assert_allclose(gpu["logprobs"], xla["logprobs"], rtol=0, atol=3 / 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--prompt"),
        (["--prompt", "?", "--image", "nowhere.jpg"], "nowhere.jpg"),
        (["--messages", "nowhere.json"], "nowhere.json"),
        (["--prompt", "?", "--model", "/no/such/folder"], "/no/such/folder"),
        (["--prompt", "?", "--top-p", "2"], "top_p"),
        (["--prompt", "?", "--schema", "nowhere.json"], "nowhere.json"),
        (["--prompt", "?", "--reasoning-budget", "-1"], "reasoning_budget"),
        (["--prompt", "?", "--dtype", "float16"], "float16"),
        (["--prompt", "?", "--mesh", "tensor=3"], "would work"),
        (["--prompt", "?", "--draw", "out.png"], "needs an image"),
        (["--prompt", "?", "--process-id", "1"], "--coordinator"),
        (["--prompt", "x" * 2000], "at most 1023"),
    ],
)
def test_a_mistake_is_one_message_and_status_two(command, arguments, message):
    code, out, err = command(*arguments)
    assert (code, out) == (2, "")
    assert message in err
    assert "Traceback" not in err


def test_when_the_hub_refuses_the_error_says_how_to_use_a_local_folder(command, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError("403 Forbidden")

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    code, _, err = command("--prompt", "?", model="Qwen/Qwen3-VL-2B-Instruct")
    assert code == 2
    assert all(part in err for part in ("403", "--local-dir FOLDER", "--model FOLDER"))


def test_a_drawing_never_replaces_its_picture(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    picture(1, 64, 64).save(tmp_path / "a.png")
    for source in (tmp_path / "a.png", (tmp_path / "a.png").as_uri()):
        code, _, err = command("--prompt", "?", "--image", source, "--draw", "~/a.png")
        assert code == 2
        assert "would overwrite the input" in err
