"""The 8-bit KV cache: what is stored, and every back end's attention over it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qwen3vl_jax.kernels.backends.cuda import cudnn
from qwen3vl_jax.kernels.backends.hopper import GPU_JAX
from qwen3vl_jax.kernels.backends.tpu import OTHER_TILINGS
from qwen3vl_jax.kernels.norm_rotary import NormRotary
from qwen3vl_jax.kernels.ops.paged_attention import paged_example
from qwen3vl_jax.quantisation import kv_cache as pages
from qwen3vl_jax.quantisation.kv_cache import QuantisedPages, write_tokens
from qwen3vl_jax.tools.planning.lowering import stand_in_mesh
from tests.kernels.cases import (
    QUANTISED_CACHE_CASES,
    cpu_kernel,
    gpu_kernel,
    reference,
)
from tests.kernels.test_backends import (
    PLATFORM,
    assert_close,
    assert_gpu_kernel_matches_xla,
    definition,
    lowered_for_cuda,
)

FP8 = jnp.float8_e4m3fn
every_case = pytest.mark.parametrize("example", QUANTISED_CACHE_CASES.values(), ids=QUANTISED_CACHE_CASES)


def decoded(cache):
    values = np.asarray(cache.bits).view(cache.dtype).astype(np.float64).reshape(cache.shape)
    return values * np.asarray(cache.scales).swapaxes(1, 2)[..., None]


def assert_follows_the_definition(attention, q, cache, *rest):
    actual = np.asarray(jax.jit(attention)(q, cache, *rest))
    assert_close("paged_attention", (q,), actual, definition("paged_attention", q, decoded(cache), *rest))


@pytest.mark.parametrize(("dtype", "of_largest", "of_itself"), [(jnp.int8, 1 / 253, 0), (FP8, 2**-10 / 446, 2**-4)])
def test_tokens_of_any_size_are_stored_to_the_nearest_step_in_their_own_place(dtype, of_largest, of_itself):
    rng = np.random.default_rng(0)
    new = (rng.standard_normal((5, 4, 16)) * 10.0 ** rng.integers(-12, 12, (5, 4, 1))).astype(np.float32)
    new[0, 1] = 0
    before = jax.jit(QuantisedPages.of, static_argnums=1)(np.ones((3, 8, 4, 16), np.float32), dtype)
    page, offset = np.array([2, 2, 0, 2, 3]), np.array([0, 1, 7, 2, 4])
    stored, expected = decoded(jax.jit(write_tokens)(before, page, offset, new)), decoded(before)
    expected[page[:4], offset[:4]] = new[:4]
    largest = np.abs(expected).max(-1, keepdims=True)
    assert (np.abs(stored - expected) <= of_largest * largest + of_itself * np.abs(expected)).all()


def test_the_tpus_way_to_write_scales_gives_the_same_as_the_others():
    rng = np.random.default_rng(0)
    old, new = rng.random((3, 2, 8), np.float32), rng.random((5, 2), np.float32)
    arguments = old, np.array([2, 2, 0, 2, 3]), np.array([0, 1, 7, 2, 4]), new
    assert np.array_equal(jax.jit(pages._set_by_page)(*arguments), jax.jit(pages._set_by_element)(*arguments))


@pytest.mark.parametrize("dtype", [jnp.int8, FP8])
def test_a_nan_is_not_rounded_to_a_number(dtype):
    unquantised = np.ones((1, 2, 2, 16), np.float32)
    unquantised[0, 1, 0, 3] = np.nan
    stored = decoded(jax.jit(QuantisedPages.of, static_argnums=1)(unquantised, dtype))
    assert np.array_equal(np.isnan(stored).any(-1), np.isnan(unquantised).any(-1))


def test_evening_out_the_keys_changes_no_score_and_removes_their_outliers():
    rng = np.random.default_rng(0)
    q, k = rng.standard_normal((2, 6, 1, 16), np.float32)
    k_weight = np.array([1, 300, 0, -0.01, 1, 1, 1, 1] * 2, np.float32) * rng.uniform(0.5, 1, 16).astype(np.float32)
    angles = rng.uniform(0, 6, (6, 1, 1, 8)).astype(np.float32) * np.array([[-1], [1]], np.float32)
    uneven = NormRotary(rng.standard_normal(16, np.float32), k_weight, np.cos(angles), np.sin(angles), 1e-6)
    (q1, k1), (q2, k2) = jax.device_get(jax.jit(lambda norm: (norm(q, k), norm.with_even_keys()(q, k)))(uneven))
    np.testing.assert_allclose(q1[:, 0] @ k1[:, 0].T, q2[:, 0] @ k2[:, 0].T, rtol=1e-5)
    assert np.abs(k2).max() < 8 and np.abs(k1).max() > 100


@every_case
@pytest.mark.parametrize(
    ("attention", "dtype"),
    [(reference("paged_attention"), np.float32), (cpu_kernel("paged_attention"), jnp.bfloat16)],
    ids=["xla", "cpu"],
)
def test_xla_follows_the_definition(attention, dtype, example):
    assert_follows_the_definition(attention, *example(dtype))


@pytest.mark.slow
def test_the_windows_given_to_cudnn_follow_the_definition():
    attention = partial(cudnn.paged_attention, implementation="cudnn" if PLATFORM == "gpu" else "xla")
    assert_follows_the_definition(attention, *QUANTISED_CACHE_CASES["fp8_decodes_beside_chunks"](jnp.bfloat16))


@every_case
def test_the_hopper_kernels_match_xla(example):
    assert_gpu_kernel_matches_xla("paged_attention", example(jnp.bfloat16), multiprocessors=2)


@pytest.mark.skipif(PLATFORM != "cpu" or jax.__version_info__ < GPU_JAX, reason="needs a CPU and a newer jax")
def test_two_thread_blocks_of_the_decode_kernel_fit_on_a_multiprocessor():
    from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

    with artificial_shared_memory_limit((228 // 2 - 1) * 1024):
        arguments = paged_example([5], [1], 4, 1, jnp.bfloat16, seqs=1, cache_dtype=jnp.int8)
        assert "decode_attention" in lowered_for_cuda(gpu_kernel("paged_attention"), arguments)


@every_case
@pytest.mark.skipif(PLATFORM == "gpu", reason="needs a TPU or a CPU")
def test_the_tpu_kernel_follows_the_definition(example):
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call
    from jax.experimental.pallas import tpu as pltpu

    from qwen3vl_jax.kernels.backends.tpu.quantised_cache import paged_attention

    interpret = PLATFORM == "cpu" and pltpu.InterpretParams(detect_races=True)
    assert_follows_the_definition(partial(paged_attention, interpret=interpret, keys=256), *example(jnp.bfloat16))
    assert not (interpret and interpret_pallas_call.races.races_found)


@pytest.mark.parametrize("tiling", [{}, *OTHER_TILINGS["tpu_8bit_cache.paged_attention"]], ids=str)
def test_the_tpu_kernel_lowers_with_every_tiling(tiling):
    from qwen3vl_jax.kernels.backends.tpu.quantised_cache import paged_attention

    arguments = QUANTISED_CACHE_CASES["fp8_decodes_beside_chunks"](jnp.bfloat16)
    with jax.sharding.use_abstract_mesh(stand_in_mesh("v6e", {}).abstract_mesh):
        lowered = jax.jit(partial(paged_attention, **tiling)).trace(*arguments).lower(lowering_platforms=("tpu",))
    assert "quantised_paged_attention" in lowered.as_text()
