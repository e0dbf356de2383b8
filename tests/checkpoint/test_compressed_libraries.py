"""Checkpoints that compressed-tensors and auto-round write are decoded here as those libraries decode them."""

import numpy as np
import pytest

from qwen3vl_jax.config.quantisation_scheme import read_scheme
from tests.checkpoint.compressed import compressible_config
from tests.checkpoint.formats import per_expert, read_all, run, transposed
from tests.checkpoints import random_tensors, write_checkpoint
from tests.reference import reference_model

pytestmark = pytest.mark.live

INT4 = {"type": "int", "num_bits": 4}


@pytest.fixture
def auto_round(monkeypatch):
    """Its AWQ writer fails on experts that are loaded a layer at a time."""
    monkeypatch.setenv("AR_DISABLE_META_LOAD", "1")
    pytest.importorskip("auto_round")


def unquantised_checkpoint(folder, moe=False):
    """auto-round reads the experts only as transformers 5 holds them."""
    config = compressible_config(moe, hidden_size=128, intermediate_size=256, moe_intermediate_size=96)
    return write_checkpoint(folder, config, transposed(random_tensors(config, np.float32)))


def write_with_compressed_tensors(source, folder, weights):
    """Returns the quantised matrices as the library decodes them."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    model, group = reference_model(source), {"targets": ["Linear"], "weights": weights}
    config = quantization.QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head", "re:.*visual.*"])
    quantization.apply_quantization_config(model, config)
    quantised = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in quantised.values():
        groups = module.weight.data.unflatten(1, (module.weight_scale.shape[1], -1))
        groups = groups.unflatten(0, (len(module.weight_scale), -1)).transpose(1, 2).flatten(2)
        scales, zero_points = calculate_qparams(groups.amin(-1), groups.amax(-1), module.quantization_scheme.weights)
        module.weight_scale.data.copy_(scales)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zero_points)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": module.weight.detach().numpy() for name, module in quantised.items()}


def write_with_auto_round(source, folder, layout, **scheme):
    """Rounds plainly, which needs no data. Returns the checkpoint's folder."""
    from auto_round import AutoRound

    rounder = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", bits=4, **scheme)
    rounder.quantize_and_save(str(folder), format=layout)
    (config,) = folder.rglob("config.json")
    return config.parent


@pytest.mark.parametrize(
    "weights",
    [
        INT4 | {"strategy": "group", "group_size": 128},
        INT4 | {"strategy": "group", "group_size": 32, "symmetric": False, "actorder": "weight"},
        INT4 | {"strategy": "channel", "symmetric": False},
        {"type": "float", "num_bits": 8, "strategy": "channel"},
        {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [32, 64]},
    ],
    ids=["symmetric_128", "asymmetric_32", "asymmetric_by_channel", "fp8_by_channel", "fp8_by_block"],
)
def test_compressed_tensors_own_files_are_decoded_as_it_decodes_them(tmp_path, weights):
    pytest.importorskip("compressed_tensors")
    from qwen3vl_jax.tools.verification.dequantise import decoded_tensors

    expected = write_with_compressed_tensors(
        unquantised_checkpoint(tmp_path / "unquantised"), tmp_path / "quantised", weights
    )
    actual = read_all(tmp_path / "quantised")
    assert len(expected) == 7
    for_verify = decoded_tensors(tmp_path / "quantised", read_scheme(tmp_path / "quantised/config.json"), "float32")
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values, name)
        np.testing.assert_array_equal(for_verify[name], values, name)


@pytest.mark.parametrize(("moe", "symmetric"), [(False, True), (True, False)], ids=["dense", "experts"])
@pytest.mark.usefixtures("auto_round")
def test_auto_rounds_awq_files_are_decoded_as_it_decodes_them_and_pass_verify(tmp_path, capsys, moe, symmetric):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from safetensors.torch import load_file

    source = unquantised_checkpoint(tmp_path / "unquantised", moe)
    folder = write_with_auto_round(source, tmp_path / "quantised", "auto_awq", group_size=32, sym=symmetric)
    stored = {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}
    actual = per_expert(read_all(folder))
    modules = [name.removesuffix(".qweight") for name in stored if name.endswith(".qweight")]
    assert len(modules) >= (4 + 4 * 3 if moe else 7)
    for module in modules:
        values, zeros, scales = (stored[f"{module}.{key}"] for key in ("qweight", "qzeros", "scales"))
        expected = dequantize_gemm(values, zeros, scales.float(), 4, 32).T.numpy()
        np.testing.assert_array_equal(actual[f"{module}.weight"], expected, module)
    assert run("verify", "--model", folder, "--mesh", "tensor=2") == 0
    assert "stages agree" in capsys.readouterr().out


@pytest.mark.usefixtures("auto_round")
def test_auto_rounds_pack_quantized_experts_pass_verify_once_converted(tmp_path, capsys):
    source = unquantised_checkpoint(tmp_path / "unquantised", moe=True)
    folder = write_with_auto_round(source, tmp_path / "quantised", "llm_compressor", group_size=32, sym=True)
    actual, unquantised = per_expert(read_all(folder)), per_expert(read_all(source))
    errors = [
        np.abs(actual[name] - x).max() / np.abs(x).max() for name, x in unquantised.items() if ".experts." in name
    ]
    assert 0.01 < min(errors) <= max(errors) < 0.13, "each value lies within one of sixteen steps"
    assert run("convert", folder, tmp_path / "converted") == 0
    assert run("verify", "--model", tmp_path / "converted", "--reference", folder, "--mesh", "tensor=1") == 0
    assert "stages agree" in capsys.readouterr().out
