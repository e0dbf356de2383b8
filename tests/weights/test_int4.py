"""An engine holds a 4-bit checkpoint's own values, and answers as an unquantised model of the decoded weights does."""

import jax
import numpy as np
import pytest

from qwen3vl_jax import load, load_params
from qwen3vl_jax.errors import CheckpointError, SetupError
from qwen3vl_jax.quantisation.int4 import Int4
from tests.checkpoint.compressed import (
    FORMS,
    USUALLY_UNQUANTISED,
    Form,
    compressed,
    compressible_config,
    mixed_checkpoint,
)
from tests.checkpoint.formats import run
from tests.checkpoints import SMALL_ENGINE, write_checkpoint
from tests.training.rows import command, write_one_row
from tests.weights.test_quantisation import quantised_dtypes_of

DENSE, MOE = compressible_config(layers=2), compressible_config(moe=True, layers=2)


def answer(model):
    return model.generate("What is this?", temperature=0, max_new_tokens=4, ignore_eos=True).logprobs


def int4_weights(model):
    leaves = jax.tree.leaves(model.engine.runner.params, lambda leaf: isinstance(leaf, Int4))
    return [leaf for leaf in leaves if isinstance(leaf, Int4)]


def loaded_beside_unquantised(folder, config, stored, decoded, **settings):
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    unquantised = write_checkpoint(
        folder / "unquantised", plain, {name: x.astype(np.float32) for name, x in decoded.items()}
    )
    quantised = load(write_checkpoint(folder / "quantised", config, stored), **SMALL_ENGINE | settings)
    np.testing.assert_allclose(answer(quantised), answer(load(unquantised, **SMALL_ENGINE)), rtol=0, atol=1e-4)
    return quantised


@pytest.mark.slow
@pytest.mark.parametrize(("config", "mesh"), [(DENSE, "data=2,tensor=2"), (MOE, "data=1")], ids=["dense", "moe"])
def test_lora_trains_over_four_bits_as_over_the_decoded_weights_and_runs_on_them(tmp_path, config, mesh):
    loaded_beside_unquantised(tmp_path, *compressed(config, FORMS["awq"]))
    flags = ["--data", write_one_row(tmp_path), "--lora-rank", 2, "--steps", 2, "--learning-rate", 0.01, "--mesh", mesh]
    flags += ["--dtype", "float32", "--lora-targets", "all-linear,experts" if config is MOE else "v_proj,down_proj"]
    for name in ("quantised", "unquantised"):
        assert command("finetune", "--model", tmp_path / name, "--output", tmp_path / f"{name}_run", *flags) == 0
    quantised, unquantised, base = (
        load(tmp_path / name, **SMALL_ENGINE) for name in ("quantised_run", "unquantised_run", "unquantised")
    )
    assert int4_weights(quantised)
    assert np.abs(np.subtract(answer(unquantised), answer(base))).max() > 0.01
    np.testing.assert_allclose(answer(quantised), answer(unquantised), atol=1e-3)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("config", "form", "settings", "count"),
    [
        (MOE, FORMS["awq"], {"mesh": "tensor=2,expert=2", "scan_layers": True}, 4),
        # The shards cut the MLP's groups down to four inputs, and each KV head is on two devices.
        slow(DENSE, FORMS["symmetric"], {"mesh": "tensor=4"}, 8),
        slow(DENSE, FORMS["by_channel"], {"mesh": "tensor=2", "scan_layers": True}, 4),
        slow(DENSE, Form(unquantised=(*USUALLY_UNQUANTISED, r"layers\.0\.mlp\.up_proj")), {"scan_layers": True}, 7),
        slow(MOE, Form(unquantised=(*USUALLY_UNQUANTISED, "self_attn")), {"scan_layers": True}, 2),
    ],
    ids=["awq_experts", "cut_groups", "by_channel", "one_layer_left_unquantised", "only_experts"],
)
def test_the_weights_stay_in_four_bits_and_answer_as_the_decoded_ones(tmp_path, config, form, settings, count):
    assert len(int4_weights(loaded_beside_unquantised(tmp_path, *compressed(config, form), **settings))) == count


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fp8", "fp8_blocks"])
def test_compressed_tensors_fp8_stays_fp8(tmp_path, form):
    model = loaded_beside_unquantised(tmp_path, *compressed(MOE, FORMS[form]), mesh="tensor=2")
    assert quantised_dtypes_of(model) == {"float8_e4m3fn"}


@pytest.mark.slow
def test_new_weights_are_taken_in_the_same_four_bits_and_never_rounded_to_them(tmp_path):
    config, stored, decoded = mixed_checkpoint(DENSE)
    model = loaded_beside_unquantised(tmp_path, config, stored, decoded)
    before = answer(model)
    for unquantised in (decoded, tmp_path / "unquantised", load_params(tmp_path / "unquantised")[1]):
        with pytest.raises(CheckpointError, match="This engine holds 4-bit weights"):
            model.engine.update_weights(unquantised)
    assert answer(model) == before
    flipped = {name: ~x if name.endswith("_packed") else x for name, x in stored.items()}
    model.engine.update_weights(write_checkpoint(tmp_path / "new", config, flipped))
    assert np.abs(np.subtract(answer(model), before)).max() > 0.05
    assert not int4_weights(load(tmp_path / "new", quantize="none", **SMALL_ENGINE))


def test_rounding_to_four_bits_is_refused_with_the_reason(capsys):
    with pytest.raises(SetupError, match=r"Only `bench` and `plan` take --quantize int4, because .* calibration"):
        load("demo", quantize="int4")
    assert run("doctor", "--model", "8B", "--quantize", "int4") == 2
    assert "calibration" in capsys.readouterr().err
