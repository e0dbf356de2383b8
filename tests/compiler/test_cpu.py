"""The CPU's compiler copies a weight or the cache at the slightest excuse, which makes decoding ten times slower."""

from dataclasses import replace

import pytest

from qwen3vl_jax.benchmark.subject import byte_processor
from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.engine.setup import make_steps
from qwen3vl_jax.engine.sizes import Limits
from qwen3vl_jax.sharding import make_mesh


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_token_copies_neither_a_weight_nor_the_cache(dtype):
    config = replace(PRESETS["2B"], text=replace(PRESETS["2B"].text, num_layers=2))
    steps = make_steps(config, byte_processor(config), make_mesh({}), dtype, limits=Limits(kv_cache_tokens=8192))
    smallest_matrix = 2048 * 2048 * 4
    for name in ("decode", "sample"):
        assert steps.program(name, 1).memory_analysis().temp_size_in_bytes < smallest_matrix
