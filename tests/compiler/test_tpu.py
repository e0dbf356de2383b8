"""Released shapes through the real TPU compiler, at the engine's default sizes. Nothing here runs on a TPU."""

import jax
import jax.numpy as jnp
import pytest

from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.planning.plan import compile_plan, make_plan, planned_steps
from qwen3vl_jax.planning.slices import CHIPS, find_slices
from qwen3vl_jax.planning.topology import tpu_devices
from qwen3vl_jax.sharding import make_mesh, on_mesh
from tests.compiler.hlo import assert_nothing_is_copied_whole, kernels_in, lines_with
from tests.kernels.cases import CASES

pytestmark = pytest.mark.compiler

DEPLOYMENTS = [
    ("8B", "v5e-4"),
    ("8B", "v6e-4"),
    ("4B", "v5e-4"),
    ("32B", "v6e-8"),
    ("30B-A3B", "v5e-16"),
    ("235B-A22B", "v6e-32"),
    ("235B-A22B", "v5p-32"),
]


@pytest.mark.parametrize(("size", "topology"), DEPLOYMENTS)
def test_the_steps_fit_use_the_kernels_and_move_no_weight_or_cache(size, topology):
    plan = make_plan(PRESETS[size], *find_slices(topology))
    steps = planned_steps(plan)
    summary = compile_plan(plan, steps).summary()
    print(size, summary)
    assert (summary["obstacle"], summary["compiled"]) == (None, True)
    programs, experts = {name: program for (name, _), program in steps.programs.items()}, plan.config.text.experts

    for program in programs.values():
        assert_nothing_is_copied_whole(steps, program)
    # Nor is one layer's slice of a stack copied out: the smallest matrix of any of these is larger.
    assert summary["programs"]["decode"]["temporary_bytes"] < 2**23
    assert kernels_in(programs["encode"]) == {"range_attention"}
    for name in ("prefill", "decode"):
        assert kernels_in(programs[name]) == {"ragged_paged_attention", *(["grouped_matmul"] if experts else [])}
        if experts:
            # Outside the kernel the block's only product is the router's, so none runs over all experts.
            (product,) = lines_with(programs[name], ["convolution", "dot"], "/mlp/")
            assert "shard_map" not in product
        else:
            assert len(lines_with(programs[name], ["all-reduce"], "/Layer/")) == 2
            assert not lines_with(programs[name], ["all-gather", "all-to-all", "reduce-scatter"], "/Layer/")

    if (size, topology) == ("8B", "v6e-4"):
        assert (steps.sizes.seqs, steps.sizes.max_model_len) == (128, 262_144)
    if (size, topology) == ("235B-A22B", "v6e-32"):
        assert summary["kv_cache_tokens"] >= 1_500_000


def test_128_sequences_at_the_full_context_compile_for_v5e():
    steps = planned_steps(make_plan(PRESETS["8B"], *find_slices("v5e-8")))
    assert (steps.sizes.seqs, steps.sizes.max_model_len) == (128, 262_144)
    for name, size in (("decode", 128), ("prefill", 128)):
        assert kernels_in(steps.program(name, size)) == {"ragged_paged_attention"}


@pytest.mark.parametrize("topology", ["v4:2x2x1", "v6e:2x2"])
@pytest.mark.parametrize(("operation", "example"), CASES.values(), ids=CASES)
def test_every_interpreted_case_compiles(topology, operation, example):
    from qwen3vl_jax.kernels import tpu

    mesh = make_mesh({}, tpu_devices(topology))
    shapes = jax.tree.map(lambda x: on_mesh(mesh, [None] * x.ndim, x.shape, x.dtype), example(jnp.bfloat16))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        assert kernels_in(jax.jit(getattr(tpu, operation)).lower(*shapes).compile())


@pytest.mark.parametrize("family", [name for name, chip in CHIPS.items() if chip.platform == "tpu"])
def test_the_table_of_chips_agrees_with_the_compiler(family):
    *_, largest = find_slices(family)
    devices = tpu_devices(f"{family}:{largest.chip.grids[largest.count]}")
    assert len(devices) == largest.devices
    four_gib = on_mesh(make_mesh({}, devices), [None, None], (2**17, 2**13), jnp.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match=rf"available HBM \({largest.chip.memory / 2**30:.2f}G"):
        jax.jit(lambda arrays: [x + 1 for x in arrays]).lower([four_gib] * 14).compile()
