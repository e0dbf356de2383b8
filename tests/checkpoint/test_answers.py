"""FP8 and converted checkpoints give transformers' answers: on one device, on eight, and across two processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from qwen3vl_jax import load
from qwen3vl_jax.checkpoint.convert import convert
from tests.cases import CHATS, NEW_TOKENS
from tests.checkpoint.formats import CHAT, RECORDING, live_answer, read_all
from tests.checkpoints import SMALL_ENGINE
from tests.parity.test_transformers import EIGHT_WITH_EXPERTS, ONE_DEVICE, assert_same_answer, our_answer
from tests.reference import recorded


def recorded_fp8(variant):
    return json.loads(RECORDING.read_text())[variant]


@pytest.mark.parametrize(
    ("variant", "converted", "settings"),
    [("dense", False, ONE_DEVICE), ("moe", False, ONE_DEVICE), ("moe", True, EIGHT_WITH_EXPERTS)],
    ids=["dense", "moe", "converted_moe_on_eight_devices"],
)
def test_fp8_agrees_with_transformers(fp8_checkpoint, tmp_path, variant, converted, settings):
    folder = fp8_checkpoint(variant)
    if converted:
        convert(folder, folder := tmp_path / "converted")
    assert_same_answer(our_answer(load(folder, **SMALL_ENGINE | settings), CHAT), recorded_fp8(variant), CHAT)


@pytest.mark.live
@pytest.mark.parametrize("variant", ["dense", "moe"])
def test_live_transformers_agrees_with_the_fp8_recording(fp8_checkpoint, variant):
    assert_same_answer(recorded_fp8(variant), live_answer(fp8_checkpoint(variant)), CHAT)


def write_messages(folder):
    def saved(picture):
        picture.save(path := folder / f"{id(picture)}.png")
        return str(path)

    (folder / "messages.json").write_text(json.dumps(CHATS[CHAT], default=saved))
    return folder / "messages.json"


def generate_on_two_hosts(folder, scratch):
    """Each host's completion, and how many of the weights' values it read."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = f"generate --json --temperature 0 --max-new-tokens {NEW_TOKENS} --dtype float32 --mesh expert=4,tensor=2"
    command += (
        f" --prefill-chunk 16 --max-model-len 1024 --max-num-seqs 4 --coordinator {coordinator} --num-processes 2"
    )
    arguments = [*command.split(), "--model", str(folder), "--messages", str(write_messages(scratch))]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "JAX_COMPILATION_CACHE_DIR": str(scratch / "cache")}
    outputs, hosts = [scratch / f"host_{index}.txt" for index in range(2)], []
    try:
        for index, delay in enumerate(("0", "0.1")):
            with outputs[index].open("w") as output:
                hosts.append(
                    subprocess.Popen(
                        [sys.executable, "-m", "tests.checkpoint.host", delay, *arguments, "--process-id", str(index)],
                        stdout=output,
                        cwd=Path(__file__).parents[2],
                        env=os.environ | settings,
                    )
                )
        assert [host.wait(timeout=300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    return [tuple(map(json.loads, output.read_text().splitlines())) for output in outputs]


@pytest.mark.parametrize("kind", ["converted_fp8", pytest.param("safetensors", marks=pytest.mark.real)])
@pytest.mark.slow
def test_two_processes_hold_part_of_a_mixture_each_and_agree_with_transformers(
    checkpoint, fp8_checkpoint, tmp_path, kind
):
    folder, expected = checkpoint("moe"), recorded("moe", CHAT)
    if kind == "converted_fp8":
        folder, expected = tmp_path / "converted", recorded_fp8("moe")
        convert(fp8_checkpoint("moe"), folder)
    # A host has both sides of `tensor` and half of `expert`.
    share = sum(x.size // 2 if ".experts." in name else x.size for name, x in read_all(folder).items())
    for completion, values_read in generate_on_two_hosts(folder, tmp_path):
        assert values_read == share
        assert completion["prompt_token_ids"] == expected["prompt_token_ids"]
        assert completion["token_ids"] == expected["token_ids"]
        np.testing.assert_allclose(completion["logprobs"], expected["logprobs"], rtol=0, atol=1e-3)
