"""Released shapes through the real GPU compiler, with no GPU."""

from dataclasses import replace
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import pytest

from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.engine.sizes import Limits, working_bytes
from qwen3vl_jax.kernels.backends.hopper import GPU_JAX
from qwen3vl_jax.kernels.ops.fused_decode import FUSED_DECODE
from qwen3vl_jax.kernels.selection import find_candidates, with_tiling
from qwen3vl_jax.kernels.shapes import KernelShapes
from qwen3vl_jax.sharding import device_bytes, make_mesh, on_mesh
from qwen3vl_jax.tools.benchmark.launches import Launches, layer_launches
from qwen3vl_jax.tools.benchmark.training_step import trace_step
from qwen3vl_jax.tools.planning.plan import compile_plan, make_plan, planned_steps
from qwen3vl_jax.tools.planning.slices import find_slices
from qwen3vl_jax.tools.planning.topology import gpu_devices
from qwen3vl_jax.training import TrainingLayout
from qwen3vl_jax.weights.quantisation import Quantisation
from tests.compiler.hlo import assert_nothing_is_copied_whole, kernels_in
from tests.kernels.cases import GPU_CASES, gpu_kernel, hopper_kernels

pytestmark = [pytest.mark.compiler, pytest.mark.skipif(jax.__version_info__ < GPU_JAX, reason="needs a newer jax")]


def test_the_8b_steps_fit_use_the_kernels_spill_nothing_and_move_no_weight_or_cache(spills):
    plan = make_plan(PRESETS["8B"], *find_slices("h100-1"))
    steps = planned_steps(plan)
    compiled = compile_plan(plan, steps)
    assert compiled.obstacle is None
    others = device_bytes(steps.state_shapes) - plan.cache_bytes
    needed = others + max(program["temporary_bytes"] for program in compiled.programs.values())
    assert needed <= working_bytes(plan.config, plan.sizes, 2), "the reserve for the allocator's gaps is not for this"
    steps.compile([("decode", 1), ("sample", 1)])
    expected = {
        "encode": {"range_attention"},
        "prefill": {"prefill_attention", "decode_attention"},
        "decode": {"decode_attention", "merge_and_cache"},
    }
    for (name, size), program in steps.programs.items():
        norm = {"add_norm"} if (name, size) == ("decode", 1) else set()
        assert kernels_in(program) == expected.get(name, set()) | norm
        assert_nothing_is_copied_whole(steps, program)
    for seqs in (1, 128):
        logits = 4 * seqs * plan.config.text.vocab_size
        assert steps.program("decode", seqs).memory_analysis().temp_size_in_bytes < logits + 2**25
    assert set(spills()) == {0}


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_the_32b_in_eight_bits_has_room_on_one_card_and_no_weight_is_decoded_whole(quantize):
    config, quantisation, (card,) = PRESETS["32B"], Quantisation.choose(quantize), find_slices("h100-1")
    assert make_plan(config, card, quantisation=quantisation).sizes.kv_cache_tokens > 100_000
    shallow = replace(config, text=replace(config.text, num_layers=3))
    steps = planned_steps(make_plan(shallow, card, limits=Limits(kv_cache_tokens=8192), quantisation=quantisation))
    smallest = config.text.hidden_size * config.text.num_heads * config.text.head_dim
    for name, size in (("decode", 1), ("prefill", 128)):
        assert steps.program(name, size).memory_analysis().temp_size_in_bytes < 2 * smallest


@pytest.mark.parametrize("kv_cache_dtype", ["int8", "fp8"])
def test_the_kernels_read_an_8bit_cache_in_place(spills, kv_cache_dtype):
    config = replace(PRESETS["8B"], text=replace(PRESETS["8B"].text, num_layers=2))
    limits = Limits(max_model_len=8192, kv_cache_tokens=701 * 128, kv_cache_dtype=kv_cache_dtype)
    steps = planned_steps(make_plan(config, *find_slices("h100-1"), limits=limits))
    program = steps.program("prefill", 128)
    assert kernels_in(program) == {"prefill_attention", "decode_attention"}
    assert_nothing_is_copied_whole(steps, program)
    assert set(spills()) == {0}


def test_a_lora_step_of_the_8b_has_fused_attention_both_ways_and_spills_nothing(spills):
    text, vision = (
        replace(PRESETS["8B"].text, num_layers=2),
        replace(PRESETS["8B"].vision, depth=2, deepstack_indexes=(0,)),
    )
    layout = TrainingLayout(
        replace(PRESETS["8B"], text=text, vision=vision),
        make_mesh({}, gpu_devices("h100", 1)),
        jnp.bfloat16,
        lora_rank=16,
    )
    program = trace_step(layout, 1024, 256)[1].lower().compile()
    assert kernels_in(program) == {"range_attention", "attention_dq", "attention_dkv"}
    assert set(spills()) == {0}


def test_the_experts_of_the_30b_are_multiplied_by_the_kernel_on_two_cards(spills):
    config = replace(PRESETS["30B-A3B"], text=replace(PRESETS["30B-A3B"].text, num_layers=2))
    steps = planned_steps(make_plan(config, *find_slices("h100-2")))
    program = steps.program("decode", 8)
    assert kernels_in(program) == {"decode_attention", "merge_and_cache", "grouped_matmul"}
    assert_nothing_is_copied_whole(steps, program)
    assert set(spills()) == {0}


@pytest.mark.parametrize("seqs", [1, 8, 128])
def test_a_layer_of_the_8b_takes_nine_launches_and_the_decode_step_is_one_cuda_graph(seqs):
    per_layer, step = layer_launches(make_plan(PRESETS["8B"], *find_slices("h100-1")), seqs)
    assert 4 < per_layer <= 9
    assert step.is_one_graph, step


def test_one_sequence_on_two_cards_gathers_no_weight():
    config = replace(PRESETS["8B"], text=replace(PRESETS["8B"].text, num_layers=1))
    steps = planned_steps(make_plan(config, *find_slices("h100-2")))
    program = steps.program("decode", 1)
    assert kernels_in(program) == {"add_norm", "decode_attention", "merge_and_cache"}
    assert_nothing_is_copied_whole(steps, program)


def test_copies_count_as_launches_and_a_thunk_outside_the_graph_is_seen():
    graph = "000: kCommandBuffer [source]\n    001: kCopy [source]\n    002: kMemzero [sink]\n"
    assert Launches.parse(graph) == Launches(total=2, graphs=1, outside_graphs=0)
    assert not Launches.parse(graph + "003: kWhile [sink]\n    004: kCustomKernel [sink]\n").is_one_graph


def compile_for_h100(kernel, arguments):
    mesh = make_mesh({}, gpu_devices("h100"))
    shapes = jax.tree.map(lambda x: on_mesh(mesh, [None] * x.ndim, x.shape, x.dtype), arguments)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(kernel).lower(*shapes).compile()


@pytest.mark.parametrize(("operation", "example"), GPU_CASES.values(), ids=GPU_CASES)
def test_every_interpreted_case_compiles_without_spills(spills, operation, example):
    assert kernels_in(compile_for_h100(gpu_kernel(operation), example(jnp.bfloat16)))
    assert set(spills()) == {0}


@pytest.mark.parametrize("operation", ["range_attention", "paged_attention", "fused_decode", "grouped_matmul"])
def test_every_tiling_compiles_without_spills_at_the_largest_models_shapes(spills, operation):
    shapes = KernelShapes(PRESETS["235B-A22B"], 4, jnp.bfloat16, jnp.float8_e4m3fn, 128, workload_elements=2**23)
    kernel = hopper_kernels(shapes=shapes)[f"gpu.{operation}"]
    for example, tiling in product(kernel.operation.workloads(shapes), kernel.tilings):
        assert kernels_in(compile_for_h100(partial(example.run, with_tiling(kernel, tiling)), example.arguments))
        assert set(spills()) == {0}, tiling


def test_the_splits_follow_the_cards_count_of_multiprocessors():
    shapes = KernelShapes(PRESETS["8B"], 1, jnp.bfloat16)
    kernel = find_candidates("auto", shapes, make_mesh({}, gpu_devices("h100"))).default(FUSED_DECODE)
    arguments = FUSED_DECODE.examples(shapes)[0].arguments
    for function, count in ((kernel, 132), (partial(kernel, multiprocessors=114), 114)):
        assert f"f32[{2 * count // 8 + 7},8,64]" in str(jax.make_jaxpr(function)(*arguments))
