"""The CPU's compiler copies a weight or the cache at the slightest excuse, which makes decoding ten times slower."""

import re
from dataclasses import replace

import pytest

from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.engine.setup import make_steps
from qwen3vl_jax.engine.sizes import Limits
from qwen3vl_jax.sharding import make_mesh
from qwen3vl_jax.tools.random_weights import byte_processor
from qwen3vl_jax.weights.quantisation import Quantisation
from tests.compiler.hlo import instructions


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_token_copies_no_weight_no_cache_and_no_token_counts(dtype):
    config = replace(PRESETS["2B"], text=replace(PRESETS["2B"].text, num_layers=2))
    steps = make_steps(config, byte_processor(config), make_mesh({}), dtype, limits=Limits(kv_cache_tokens=8192))
    smallest_matrix, counts = 2048 * 2048 * 4, steps.state_shapes.sampler.token_counts
    for name in ("decode", "sample", "sample_full", "remember", "set_slots", "set_pages"):
        program = steps.program(name, 1)
        assert program.memory_analysis().temp_size_in_bytes < smallest_matrix, name
        # The saved logits have the shape of the counts. A pass over either needs no memory, but takes milliseconds.
        for instruction in instructions(program):
            assert instruction.dims != counts.shape or re.search("scatter|dynamic.update.slice", instruction.line), (
                instruction.line[:300]
            )


@pytest.mark.slow
def test_a_step_copies_neither_the_bits_nor_the_scales_of_an_8bit_cache():
    config = replace(PRESETS["2B"], text=replace(PRESETS["2B"].text, num_layers=1))
    limits = Limits(kv_cache_tokens=2**21, kv_cache_dtype="fp8")
    steps = make_steps(config, byte_processor(config), make_mesh({}), "bfloat16", limits=limits)
    for name, size in ("decode", 1), ("prefill", 16):
        scales = steps.state_shapes.cache.pool.scales
        assert steps.program(name, size).memory_analysis().temp_size_in_bytes < 4 * scales.size


@pytest.mark.parametrize(("size", "quantize"), [("30B-A3B", "none"), ("2B", "int8"), ("2B", "fp8")])
def test_one_token_widens_no_stack_of_experts_and_no_8_bit_matrix(size, quantize):
    config = replace(PRESETS[size], text=replace(PRESETS[size].text, num_layers=1))
    settings = {"limits": Limits(kv_cache_tokens=8192), "quantisation": Quantisation.choose(quantize)}
    steps = make_steps(config, byte_processor(config), make_mesh({}), "bfloat16", **settings)
    # That is one of the 30B's experts, twice, in float32.
    assert steps.program("decode", 1).memory_analysis().temp_size_in_bytes < 2 * 2048 * 1536 * 4
