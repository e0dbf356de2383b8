"""Holds every back end's gradients of attention to the XLA reference, and that to JAX's own differentiation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qwen3vl_jax.kernels.backends.cpu.matmul import weight_gradient
from qwen3vl_jax.kernels.backends.cpu.training_attention import training_attention
from qwen3vl_jax.kernels.backends.cuda import cudnn
from qwen3vl_jax.kernels.backends.hopper import GPU_JAX, INTERPRETED_GPU_JAX
from qwen3vl_jax.kernels.example_arrays import TOLERANCE, relative_error
from qwen3vl_jax.kernels.low_rank import LowRank
from qwen3vl_jax.kernels.training import KEEP_MATMULS, training_kernels
from qwen3vl_jax.sharding import make_mesh
from qwen3vl_jax.tools.planning.lowering import stand_in_mesh
from tests.kernels.cases import (
    GRADIENT_CASES,
    SHAPES,
    gpu_kernel,
    gpu_tilings,
    reference,
    tpu_kernel,
)

PLATFORM = jax.default_backend()
LONGEST = GRADIENT_CASES["group_2_head_128_over_many_tiles"]
every_case = pytest.mark.parametrize("example", GRADIENT_CASES.values(), ids=GRADIENT_CASES)


def assert_matches_xla(kernel, example):
    arguments = example(jnp.bfloat16)
    actual, expected = (
        jax.device_get(jax.jit(function)(*arguments)) for function in (kernel, reference("attention_gradients"))
    )
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in arguments[:3]]
    assert relative_error(actual, expected) <= TOLERANCE["bfloat16"]


@every_case
def test_xla_gives_the_gradients_of_the_definition(example):
    q, k, v, ranges, _, d_out = arguments = example(jnp.float32)
    keys = jnp.arange(len(k))
    mask = (ranges.start[:, None] <= keys) & (keys < ranges.end[:, None])

    def attention(q, k, v):
        with jax.default_matmul_precision("highest"):
            return jax.nn.dot_product_attention(q, k, v, mask=mask) * mask.any(1)[:, None, None]

    expected = jax.jit(lambda *qkv: list(jax.vjp(attention, *qkv)[1](d_out)))(q, k, v)
    assert relative_error(jax.jit(reference("attention_gradients"))(*arguments), expected) <= TOLERANCE["float32"]


@every_case
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.skipif(PLATFORM != "cpu", reason="needs a CPU")
def test_the_cpus_training_attention_matches_xla(example, dtype):
    q, k, v, ranges, out, d_out = arguments = example(jnp.dtype(dtype))

    def result_and_gradients(*qkv):
        result, pull_back = jax.vjp(lambda *qkv: training_attention(*qkv, ranges), *qkv)
        return [result, *pull_back(d_out)]

    actual = jax.jit(result_and_gradients)(q, k, v)
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in (out, q, k, v)]
    assert relative_error(actual, [out, *jax.jit(reference("attention_gradients"))(*arguments)]) <= TOLERANCE[dtype]


@pytest.mark.parametrize("outputs", [(3,), (20,), (2, 3), (2, 20)])
def test_the_cpus_weight_gradient_is_the_same_whichever_side_is_narrower(outputs):
    x, d_out = (np.random.default_rng(0).integers(-9, 9, (5, *shape)).astype("float32") for shape in ((8,), outputs))
    np.testing.assert_array_equal(jax.jit(weight_gradient)(x, d_out), np.einsum("t...,ti->...i", d_out, x))


@pytest.mark.parametrize(("dtype", "kept_as"), [("float32", "float32"), ("bfloat16", "uint16")])
@pytest.mark.skipif(PLATFORM != "cpu", reason="needs a CPU")
def test_a_step_keeps_one_wide_result_of_a_matmul_with_a_lora(dtype, kept_as):
    """`matmul_result_bytes` counts on that."""
    kernels, rng = (
        training_kernels("xla", SHAPES.config, make_mesh({}, jax.devices()[:1]), dtype),
        np.random.default_rng(0),
    )
    x, weight, *factors = (jnp.array(rng.integers(-2, 3, shape), dtype) for shape in ((7, 8), (24, 8), (2, 8), (24, 2)))

    @partial(jax.checkpoint, policy=KEEP_MATMULS)
    def loss(a, b):
        return jnp.sin(kernels.matmul(x, LowRank(weight, a, b))).sum()

    _, pull_back = jax.eval_shape(partial(jax.vjp, loss), *factors)
    assert [kept.dtype for kept in jax.tree.leaves(pull_back) if kept.shape == (7, 24)] == [kept_as]
    expected = jax.jit(jax.grad(lambda a, b: jnp.sin(x @ (weight + b @ a).T).sum(), (0, 1)))(*factors)
    assert relative_error(list(jax.jit(jax.grad(loss, (0, 1)))(*factors)), list(expected)) <= TOLERANCE[dtype]


@every_case
@pytest.mark.slow
@pytest.mark.skipif(PLATFORM == "gpu", reason="needs a TPU or a CPU")
def test_the_tpus_kernels_match_xla(example):
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call
    from jax.experimental.pallas import tpu as pltpu

    interpret = PLATFORM == "cpu" and pltpu.InterpretParams(detect_races=True)
    assert_matches_xla(partial(tpu_kernel("attention_gradients"), interpret=interpret, tile_size=128), example)
    assert not (interpret and interpret_pallas_call.races.races_found)


@every_case
@pytest.mark.skipif(PLATFORM != "cpu", reason="needs a CPU")
def test_the_tpus_kernels_lower(example):
    with jax.sharding.use_abstract_mesh(stand_in_mesh("v6e", {}).abstract_mesh):
        lowered = (
            jax.jit(tpu_kernel("attention_gradients")).trace(*example(jnp.bfloat16)).lower(lowering_platforms=("tpu",))
        )
    assert lowered.as_text().count("@tpu_custom_call") == 2


@pytest.mark.parametrize(
    ("example", "tiling"),
    [
        *((case, {}) for case in GRADIENT_CASES.values()),
        *((LONGEST, x) for x in gpu_tilings("attention_gradients")),
    ],
)
def test_the_hopper_kernels_match_xla(example, tiling):
    if PLATFORM == "tpu" or jax.__version_info__ < (GPU_JAX if PLATFORM == "gpu" else INTERPRETED_GPU_JAX):
        pytest.skip("needs a Hopper GPU, or a CPU with a jax that interprets Mosaic GPU")
    from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import get_races
    from jax.experimental.pallas import mosaic_gpu

    interpret = mosaic_gpu.InterpretGPUParams(detect_races=True) if PLATFORM == "cpu" else None
    assert_matches_xla(gpu_kernel("attention_gradients", interpret=interpret, **tiling), example)
    assert not (interpret and get_races().races_found)


@pytest.mark.slow
def test_the_tiles_given_to_cudnn_have_xlas_gradients(monkeypatch):
    """cuDNN itself runs only on a GPU. Elsewhere JAX's XLA implementation of the same call takes its place."""
    monkeypatch.setattr(cudnn, "TILE", 128)
    assert_matches_xla(
        partial(cudnn.attention_gradients, implementation="cudnn" if PLATFORM == "gpu" else "xla"), LONGEST
    )


@pytest.mark.skipif(PLATFORM != "cpu", reason="needs a CPU")
def test_cudnns_backward_pass_passes_jaxs_checks_and_lowers_for_cuda(monkeypatch):
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)
    traced = jax.jit(cudnn.attention_gradients).trace(*LONGEST(jnp.bfloat16))
    assert "__cudnn$fmhaScaleBiasSoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()
