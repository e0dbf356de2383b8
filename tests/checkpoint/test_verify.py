"""`verify` passes a sound checkpoint, and names the first stage of one that is not."""

import sys

import numpy as np
import pytest

from qwen3vl_jax.checkpoint.convert import convert
from qwen3vl_jax.tools.verification.stages import compare
from tests.cases import picture
from tests.checkpoint.formats import run, small_config
from tests.checkpoints import random_tensors, tiny_config, write_checkpoint
from tests.hosts import ROOT, run_hosts


def agreement(ours, theirs):
    return {result.stage: result.agrees for result in compare(ours, theirs, 1e-3)}


def test_one_wrong_row_shows_beside_a_huge_one():
    theirs = np.ones((100, 8))
    theirs[0] *= 1e6
    ours = theirs.copy()
    ours[7] = 0
    assert agreement({"a": theirs * 1.0001, "b": ours}, {"a": theirs, "b": theirs}) == {"a": True, "b": False}


def test_nan_another_shape_and_one_other_token_all_differ():
    ids = np.full((500, 1), 151_655)
    ours = {"a": np.full((2, 2), np.nan), "b": np.ones((1, 2)), "token ids": ids + (np.arange(500) == 9)[:, None]}
    assert not any(agreement(ours, {"a": np.ones((2, 2)), "b": np.ones((2, 2)), "token ids": ids}).values())


def test_without_torch_the_message_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    for name in ("verify", "reference"):
        monkeypatch.delitem(sys.modules, f"qwen3vl_jax.tools.verification.{name}", raising=False)
    assert run("verify") == 2
    assert ".[verify]" in capsys.readouterr().err


@pytest.mark.live
def test_a_sound_checkpoint_agrees_on_a_picture_that_is_resized(checkpoint, tmp_path, capsys):
    picture(1, 211, 333).save(tmp_path / "picture.png")
    arguments = ["--image", tmp_path / "picture.png", "--max-pixels", 30_000, "--mesh", "tensor=1"]
    assert run("verify", "--model", checkpoint("tied_yarn"), *arguments) == 0
    assert "All 21 stages agree" in capsys.readouterr().out


@pytest.mark.live
def test_a_converted_fp8_mixture_agrees_on_eight_devices(fp8_checkpoint, tmp_path, capsys):
    convert(fp8_checkpoint("moe"), tmp_path / "converted")
    assert run("verify", "--model", tmp_path / "converted", "--mesh", "expert=4,tensor=2") == 0
    assert "All 21 stages agree" in capsys.readouterr().out


@pytest.mark.live
@pytest.mark.parametrize(
    ("tensor", "stage"),
    [
        ("model.visual.pos_embed.weight", "patch embedding"),
        ("model.visual.blocks.2.attn.proj.weight", "vision block 2"),
        ("model.visual.deepstack_merger_list.1.linear_fc2.weight", "deepstack merger 1"),
        ("model.language_model.layers.2.self_attn.k_proj.weight", "decoder layer 2"),
        ("lm_head.weight", "logits"),
    ],
)
def test_the_first_stage_that_differs_is_named(checkpoint, tmp_path, capsys, tensor, stage):
    tensors = random_tensors(tiny_config())
    write_checkpoint(tmp_path, tiny_config(), tensors | {tensor: np.roll(tensors[tensor], 1, axis=0)})
    assert run("verify", "--model", tmp_path, "--reference", checkpoint("dense"), "--mesh", "tensor=1") == 1
    assert capsys.readouterr().out.endswith(f"is: {stage}\n")


@pytest.mark.live
def test_a_fault_in_cached_decoding_alone_is_named(checkpoint, monkeypatch, capsys):
    from qwen3vl_jax.processing import Prompt

    monkeypatch.setattr(Prompt, "next_position", property(lambda prompt: len(prompt.token_ids)))
    assert run("verify", "--model", checkpoint("dense"), "--mesh", "tensor=1") == 1
    assert capsys.readouterr().out.endswith("is: engine decode\n")


@pytest.mark.live
def test_a_reference_of_another_shape_is_refused(checkpoint, tmp_path, capsys):
    assert run("verify", "--model", checkpoint("dense"), "--reference", write_checkpoint(tmp_path, small_config())) == 2
    assert "describes another model" in capsys.readouterr().err


@pytest.mark.live
def test_bfloat16_agrees_within_its_own_bound(checkpoint, capsys):
    assert run("verify", "--model", checkpoint("moe"), "--mesh", "tensor=1", "--dtype", "bfloat16") == 0
    assert "All 21 stages agree" in capsys.readouterr().out


@pytest.mark.live
def test_a_model_over_two_hosts_is_verified(checkpoint):
    flags = ["--model", checkpoint(), "--mesh", "tensor=2", "--max-pixels", 96 * 96]
    for printed in run_hosts(ROOT / "convert/verify.py", flags, flags):
        assert "stages agree with transformers" in printed
