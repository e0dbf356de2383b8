"""8-bit weights through the real GPU compiler for Ampere, which has no FP8 instructions."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.engine.sizes import Limits
from qwen3vl_jax.kernels.backends.hopper import GPU_JAX
from qwen3vl_jax.kernels.selection import shapes_on, xla_kernels
from qwen3vl_jax.quantisation.eight_bit import Quantised
from qwen3vl_jax.runtime.compiler_options import gpu_compiler_options
from qwen3vl_jax.sharding import make_mesh, on_mesh
from qwen3vl_jax.tools.planning.plan import make_plan, planned_steps
from qwen3vl_jax.tools.planning.slices import find_slices
from qwen3vl_jax.tools.planning.topology import gpu_devices
from qwen3vl_jax.weights.quantisation import Quantisation
from tests.compiler.hlo import instructions

pytestmark = [pytest.mark.compiler, pytest.mark.skipif(jax.__version_info__ < GPU_JAX, reason="needs a newer jax")]


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("size", "name", "bucket"),
    [("8B", "decode", 1), ("8B", "decode", 8), ("8B", "decode", 32), ("8B", "prefill", 384), ("30B-A3B", "decode", 8)],
)
def test_no_eight_bit_matrix_is_written_out(size, name, bucket, quantize):
    """The experts are decoded one at a time, for the tile that needs each."""
    config = replace(PRESETS[size], text=replace(PRESETS[size].text, num_layers=1))
    # These sizes give no activation as many elements as a weight has.
    limits = Limits(kv_cache_tokens=1280, max_model_len=1280, max_num_seqs=40)
    steps = planned_steps(
        make_plan(config, *find_slices("a100-1"), limits=limits, quantisation=Quantisation.choose(quantize))
    )
    leaves = jax.tree.leaves(steps.layout.shapes["language_model"], lambda leaf: isinstance(leaf, Quantised))
    matrices = {(leaf.values.size, side) for leaf in leaves if isinstance(leaf, Quantised) for side in leaf.shape[-2:]}
    assert len(matrices) >= 4
    for instruction in instructions(steps.program(name, bucket)):
        assert not any((math.prod(instruction.dims), size) in matrices for size in instruction.dims), instruction.line[
            :300
        ]


@pytest.mark.parametrize("card", ["a100", "h100"])
@pytest.mark.parametrize("tokens", [1, 16])
def test_an_int8_head_gives_float32_logits_without_being_written_out(card, tokens):
    mesh, (hidden, vocab) = make_mesh({}, gpu_devices(card)), (4096, 151_936)
    shapes = ((tokens, hidden), jnp.bfloat16), ((vocab, hidden), jnp.int8), ((1, 1, vocab), jnp.float32)
    x, *head = (on_mesh(mesh, [None] * len(shape), shape, dtype) for shape, dtype in shapes)
    lowered = jax.jit(
        lambda x, head: xla_kernels(shapes_on(mesh, PRESETS["8B"], jnp.bfloat16), mesh).matmul(x, head, jnp.float32)
    ).lower(x, Quantised(*head, by_row=True))
    assert lowered.out_info.dtype == jnp.float32
    program = lowered.compile(gpu_compiler_options(mesh.devices.flat[0], Quantisation.choose("int8")))
    assert program.memory_analysis().temp_size_in_bytes < hidden * vocab / 8
