"""4-bit weights through the real GPU compiler: by our kernel on Hopper, and inside XLA's matmuls on Ampere and Ada."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.engine.sizes import Limits
from qwen3vl_jax.kernels.backends.hopper import GPU_JAX
from qwen3vl_jax.quantisation.int4 import Int4
from qwen3vl_jax.tools.planning.plan import make_plan, planned_steps
from qwen3vl_jax.tools.planning.slices import find_slices
from qwen3vl_jax.weights.quantisation import Quantisation
from tests.compiler.hlo import instructions, kernels_in
from tests.compiler.test_h100 import compile_for_h100
from tests.kernels.cases import INT4_CASES, gpu_kernel

pytestmark = [pytest.mark.compiler, pytest.mark.skipif(jax.__version_info__ < GPU_JAX, reason="needs a newer jax")]

SYMMETRIC_128, ASYMMETRIC_32 = Quantisation(jnp.int4, 128), Quantisation(jnp.int4, 32, has_zero_points=True)


@pytest.mark.parametrize(
    ("size", "topology", "quantisation", "name", "bucket"),
    [
        ("8B", "l4-1", SYMMETRIC_128, "decode", 1),
        ("8B", "l4-1", ASYMMETRIC_32, "decode", 32),
        ("8B", "a100-1", ASYMMETRIC_32, "decode", 1),
        ("8B", "a100-1", SYMMETRIC_128, "prefill", 384),
        ("30B-A3B", "a100-1", ASYMMETRIC_32, "decode", 8),
        ("8B", "h100-1", ASYMMETRIC_32, "decode", 1),
        ("235B-A22B", "h200-2", SYMMETRIC_128, "prefill", 384),
    ],
    ids=lambda value: str(getattr(value, "block", value)),
)
def test_no_4bit_matrix_is_written_out(spills, size, topology, quantisation, name, bucket):
    config = replace(PRESETS[size], text=replace(PRESETS[size].text, num_layers=1))
    # These sizes give no activation as many elements as a weight has.
    limits = Limits(kv_cache_tokens=1280, max_model_len=1280, max_num_seqs=40)
    steps = planned_steps(make_plan(config, *find_slices(topology), limits=limits, quantisation=quantisation))
    leaves = jax.tree.leaves(steps.layout.shapes["language_model"], lambda leaf: isinstance(leaf, Int4))
    local = [x.values.sharding.shard_shape(x.values.shape) for x in leaves if isinstance(x, Int4)]
    matrices = {(math.prod(shape[start:]), side) for shape in local for start in (0, -2) for side in shape[-2:]}
    assert len(local) == 4
    program = steps.program(name, bucket)
    for instruction in instructions(program):
        # XLA copies a tile's expert out of the stack, still in four bits.
        is_one_packed_expert = (
            config.text.experts and " s4[" in instruction.line.split("(")[0] and instruction.dims not in local
        )
        is_matrix = any((math.prod(instruction.dims), side) in matrices for side in instruction.dims)
        assert is_one_packed_expert or not is_matrix, instruction.line[:300]
    assert ("streaming_matmul" in kernels_in(program)) == topology.startswith("h")
    assert not any(spills())


@pytest.mark.parametrize(("operation", "example"), INT4_CASES.values(), ids=INT4_CASES)
def test_every_interpreted_case_compiles_without_spills(spills, operation, example):
    assert "streaming_matmul" in kernels_in(compile_for_h100(gpu_kernel(operation), example(jnp.bfloat16)))
    assert set(spills()) == {0}
