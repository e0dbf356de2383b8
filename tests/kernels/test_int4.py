"""Every back end's matmul by 4-bit weights, dense and experts, against the definition in float64."""

from functools import partial
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qwen3vl_jax.kernels.backends.tpu import OTHER_TILINGS
from qwen3vl_jax.kernels.experts import Stack
from qwen3vl_jax.kernels.ops.int4_matmul import int4_example
from qwen3vl_jax.quantisation.eight_bit import Order
from qwen3vl_jax.quantisation.int4 import Int4
from qwen3vl_jax.tools.planning.lowering import stand_in_mesh
from tests.kernels.cases import INT4_CASES, cpu_kernel, gpu_tilings, reference, tpu_kernel
from tests.kernels.test_backends import PLATFORM, assert_close, assert_gpu_kernel_matches_xla, definition

every_case = pytest.mark.parametrize(("operation", "example"), INT4_CASES.values(), ids=INT4_CASES)


def decoded(values, scales, zero_points):
    """Takes `[*stack, inputs, outputs]` and `[*stack, blocks, outputs]`."""
    blocks = np.arange(values.shape[-2]) // (values.shape[-2] // scales.shape[-2])
    zeros = 0 if zero_points is None else zero_points.astype(np.float64)[..., blocks, :]
    return (values.astype(np.float64) - zeros) * scales.astype(np.float64)[..., blocks, :]


def assert_follows_the_definition(function, operation, example, dtype, order):
    x, weight, *tiles = example(dtype, order="columns")
    unquantised = decoded(*jax.device_get((weight.values, weight.scales, weight.zero_points)))
    expected = definition(operation, x, unquantised, *tiles) if tiles else x.astype(np.float64) @ unquantised
    arguments = example(dtype, order=order)
    actual = jax.jit(function if tiles else partial(function, dtype=dtype))(*arguments)
    assert_close(operation, arguments, np.asarray(actual), expected)


@pytest.mark.parametrize("order", get_args(Order))
def test_every_order_holds_the_same_values_in_half_a_byte_each(order):
    rng = np.random.default_rng(0)
    values, zero_points = (rng.integers(-8, 8, (2, rows, 6), np.int8) for rows in (32, 2))
    scales = rng.uniform(-1, 1, zero_points.shape).astype(np.float32)
    weight = Int4.of(values, scales, zero_points, np.float32, order)
    assert (weight.order, weight.shape, weight.block) == (order, values.shape, 16)
    assert weight.values.size * jax.dtypes.itemsize_bits(weight.values.dtype) == 4 * values.size
    for other in get_args(Order):
        actual = jax.jit(lambda weight, other=other: weight.in_order(other).astype(np.float32))(weight)
        np.testing.assert_allclose(actual, decoded(values, scales, zero_points), rtol=1e-6)


@every_case
def test_xla_follows_the_definition(operation, example):
    function = reference("grouped_matmul") if operation == "grouped_matmul" else reference("int4_matmul")
    assert_follows_the_definition(function, operation, example, np.float32, "rows")


@every_case
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_cpus_form_follows_the_definition(operation, example, dtype):
    assert_follows_the_definition(cpu_kernel(operation), operation, example, dtype, "words")


@every_case
def test_the_hopper_kernel_matches_xla(operation, example):
    assert_gpu_kernel_matches_xla(operation, example(jnp.bfloat16))


@pytest.mark.parametrize("tiling", gpu_tilings("int4_matmul"), ids=str)
def test_the_hopper_kernel_reads_a_layer_of_a_stack_with_every_tiling(tiling):
    x, weight = int4_example(3, 2560, 64, 20, jnp.bfloat16)
    stack = Stack(jax.tree.map(lambda leaf: np.stack([np.zeros_like(leaf), leaf]), weight), np.int32(1))
    assert_gpu_kernel_matches_xla("int4_matmul", (x, stack), multiprocessors=1, **tiling)


@every_case
@pytest.mark.skipif(PLATFORM == "gpu", reason="needs a TPU or a CPU")
def test_the_tpu_kernel_follows_the_definition(operation, example):
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call
    from jax.experimental.pallas import tpu as pltpu

    interpret = PLATFORM == "cpu" and pltpu.InterpretParams(detect_races=True)
    kernel = (
        tpu_kernel("grouped_matmul") if operation == "grouped_matmul" else partial(tpu_kernel("int4_matmul"), rows=128)
    )
    assert_follows_the_definition(partial(kernel, interpret=interpret), operation, example, jnp.bfloat16, "columns")
    assert not (interpret and interpret_pallas_call.races.races_found)


@pytest.mark.parametrize("tiling", [{}, *OTHER_TILINGS["tpu.int4_matmul"]], ids=str)
def test_the_tpu_kernel_lowers_with_every_tiling(tiling):
    from qwen3vl_jax.kernels.backends.tpu.int4 import int4_matmul

    arguments = int4_example(600, 2560, 2048, 80, jnp.bfloat16, "columns")
    with jax.sharding.use_abstract_mesh(stand_in_mesh("v6e", {}).abstract_mesh):
        traced = jax.jit(partial(int4_matmul, dtype=jnp.bfloat16, **tiling)).trace(*arguments)
        assert "int4_matmul" in traced.lower(lowering_platforms=("tpu",)).as_text()
