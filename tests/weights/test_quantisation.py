import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qwen3vl_jax import load
from qwen3vl_jax.checkpoint.names import parameters
from qwen3vl_jax.config import Config
from qwen3vl_jax.kernels.example_arrays import relative_error
from qwen3vl_jax.quantisation.eight_bit import Quantised
from qwen3vl_jax.weights.quantisation import is_quantised
from tests.checkpoint.formats import FP8, small_config, with_fp8
from tests.checkpoint.formats import quantised as as_fp8
from tests.checkpoints import SMALL_ENGINE, random_tensors, write_checkpoint
from tests.kernels.cases import cpu_kernel, reference


def quantised_dtypes_of(model):
    return {x.dtype.name for x in jax.tree.leaves(model.engine.runner.params) if x.dtype.itemsize == 1}


@pytest.mark.parametrize(("dtype", "blocks", "step"), [(jnp.int8, 1, 1 / 254), (FP8, 3, 1 / 28)])
def test_each_matmul_uses_weights_that_are_within_half_a_step(dtype, blocks, step):
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(768, 5)).astype(np.float32), rng.normal(size=(20, 768)).astype(np.float32)
    weight[:256] *= 100
    weight[:, 2] = 0
    made = Quantised.of(weight, dtype, blocks)
    decoded = np.asarray(made.astype(np.float32))
    error, largest = (np.abs(array).reshape(blocks, -1, 5).max(1) for array in (decoded - weight, weight))
    assert (error <= 1.001 * step * largest).all()
    for matmul in (reference("quantised_matmul"), cpu_kernel("quantised_matmul")):
        assert relative_error(matmul(jnp.asarray(x), made, jnp.float32), x @ decoded) < 1e-5


@pytest.mark.parametrize(
    ("moe", "settings"),
    [(False, {"mesh": "tensor=4"}), (True, {"mesh": "tensor=2,expert=2", "scan_layers": True})],
)
def test_int8_answers_as_an_unquantised_model_of_the_rounded_weights(tmp_path, moe, settings):
    config = small_config(moe=moe, text={"num_hidden_layers": 2})
    tensors = random_tensors(config)
    rounded = dict(tensors)
    for parameter in parameters(Config.from_dict(config)):
        if is_quantised(parameter.path) or "lm_head" in parameter.path:
            step = np.abs(tensors[parameter.hf_name]).max(1, keepdims=True) / 127
            rounded[parameter.hf_name] = np.round(tensors[parameter.hf_name] / step) * step
    quantised = load(
        write_checkpoint(tmp_path / "quantised", config, tensors), quantize="int8", **SMALL_ENGINE | settings
    )
    unquantised = load(write_checkpoint(tmp_path / "unquantised", config, rounded), **SMALL_ENGINE)
    assert (quantised_dtypes_of(quantised), quantised_dtypes_of(unquantised)) == ({"int8"}, set())

    def answer(model):
        return model.generate("What is this?", temperature=0, max_new_tokens=4, ignore_eos=True).logprobs

    np.testing.assert_allclose(answer(quantised), answer(unquantised), rtol=0, atol=1e-4)
    quantised.engine.update_weights({name: values[::-1].copy() for name, values in tensors.items()})
    assert quantised_dtypes_of(quantised) == {"int8"}
    assert np.abs(np.subtract(answer(quantised), answer(unquantised))).max() > 0.05


def test_fp8_stays_fp8_unless_asked_even_if_the_checkpoint_exempts_a_projection(tmp_path):
    config, name = with_fp8(small_config(), 8), "model.language_model.layers.0.mlp.up_proj.weight"
    stored, decoded = as_fp8(random_tensors(config), 8)
    folder = write_checkpoint(tmp_path / "whole", config, stored)
    assert quantised_dtypes_of(load(folder, **SMALL_ENGINE)) == {"float8_e4m3fn"}
    assert quantised_dtypes_of(load(folder, quantize="none", **SMALL_ENGINE)) == set()
    del stored[f"{name}_scale_inv"]
    partly = write_checkpoint(tmp_path / "partly", config, stored | {name: decoded[name]})
    assert quantised_dtypes_of(load(partly, **SMALL_ENGINE)) == {"float8_e4m3fn"}
