"""Holds every back end to the XLA reference, and that to the definitions in float64.

On a CPU our Pallas kernels are interpreted, with race detection. On their own platform they run natively. cuDNN and
JAX's paged kernel for TPUs cannot be interpreted, so on a CPU only the arguments that we give them are checked.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qwen3vl_jax.kernels.backends.cuda import cudnn
from qwen3vl_jax.kernels.backends.hopper import GPU_JAX, INTERPRETED_GPU_JAX
from qwen3vl_jax.kernels.backends.tpu import OTHER_TILINGS
from qwen3vl_jax.kernels.dispatch import Kernels
from qwen3vl_jax.kernels.example_arrays import TOLERANCE, relative_error
from qwen3vl_jax.kernels.norm_rotary import NormRotary
from qwen3vl_jax.kernels.operation import Kernel, find_operation
from qwen3vl_jax.kernels.ops.attention_gradients import gradients_example
from qwen3vl_jax.kernels.ops.paged_attention import paged_example
from qwen3vl_jax.kernels.ops.range_attention import range_example
from qwen3vl_jax.model.paged_cache import PagedCache
from qwen3vl_jax.quantisation.eight_bit import Quantised
from qwen3vl_jax.sharding import make_mesh
from qwen3vl_jax.tools.planning.lowering import stand_in_mesh
from tests.kernels.cases import (
    CASES,
    GPU_CASES,
    cpu_kernel,
    fused_decode_example,
    gpu_kernel,
    gpu_tilings,
    grouped_example,
    reference,
    tpu_kernel,
)

PLATFORM = jax.default_backend()
QUICK_CASES = {"size_that_is_no_whole_tile", "decodes_beside_chunks_group_2", "experts_in_fp8_blocks"}
every_case = pytest.mark.parametrize(("operation", "example"), CASES.values(), ids=CASES)


def cases_of(*operations):
    """Parametrises a test that takes seconds for each case on a CPU. There, all but `QUICK_CASES` are slow."""
    cases = [
        pytest.param(*case, id=name, marks=[pytest.mark.slow] if PLATFORM == "cpu" and name not in QUICK_CASES else [])
        for name, case in CASES.items()
        if case[0] in operations
    ]
    return pytest.mark.parametrize(("operation", "example"), cases)


def softmax_attention(q, k, v):
    """One query's heads against all the given keys."""
    k, v = (np.repeat(x.astype(np.float64), len(q) // x.shape[1], axis=1) for x in (k, v))
    weights = np.exp(np.einsum("hd,khd->hk", q, k) / np.sqrt(q.shape[-1]))
    return np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), v)


def definition(operation, first, second, third, fourth=None):
    if operation == "grouped_matmul":
        tiles = first.astype(np.float64).reshape(len(third.groups), -1, first.shape[-1])
        if isinstance(second, Quantised):
            second = second.in_order("columns")
            second = (np.asarray(second.values).astype(np.float64) * np.asarray(second.scales)).reshape(second.shape)
        return np.concatenate(tiles @ second[third.groups])
    out = np.zeros(first.shape)
    if operation == "range_attention":
        for row, (start, end) in enumerate(zip(fourth.start, fourth.end, strict=True)):
            if start < end:
                out[row] = softmax_attention(first[row], second[start:end], third[start:end])
        return out
    for seq, length in enumerate(third.lengths):
        pages = second[fourth + third.pages[third.page_starts[seq] : third.page_starts[seq + 1]]]
        context, end = pages.reshape(-1, *second.shape[2:]), third.query_starts[seq + 1]
        for row in range(third.query_starts[seq], end):
            seen = context[: length - (end - 1 - row)]
            out[row] = softmax_attention(first[row], seen[:, 0::2], seen[:, 1::2])
    return out


def assert_close(operation, arguments, actual, expected):
    rows = len(actual)
    if operation == "grouped_matmul":
        rows = rows // len(arguments[2].groups) * int(arguments[2].live)
    assert actual.shape == expected.shape
    assert actual.dtype == arguments[0].dtype
    assert relative_error(actual[:rows], expected[:rows]) <= TOLERANCE[arguments[0].dtype.name]


@every_case
def test_xla_follows_the_definition(operation, example):
    arguments = example(np.float32)
    assert_close(operation, arguments, jax.jit(reference(operation))(*arguments), definition(operation, *arguments))


@every_case
def test_the_cpus_form_follows_the_definition(operation, example):
    arguments = example(jnp.bfloat16)
    assert_close(operation, arguments, jax.jit(cpu_kernel(operation))(*arguments), definition(operation, *arguments))


def assert_gpu_kernel_matches_xla(operation, arguments, **options):
    if PLATFORM == "tpu" or jax.__version_info__ < (GPU_JAX if PLATFORM == "gpu" else INTERPRETED_GPU_JAX):
        pytest.skip("needs a Hopper GPU, or a CPU with a jax that interprets Mosaic GPU")
    from jax.experimental.pallas import mosaic_gpu

    interpret = mosaic_gpu.InterpretGPUParams(detect_races=True) if PLATFORM == "cpu" else None
    actual = jax.device_get(jax.jit(gpu_kernel(operation, interpret=interpret, **options))(*arguments))
    xla = partial(
        reference(operation.rpartition(".")[2]), **{"dtype": jnp.bfloat16} if operation == "int4_matmul" else {}
    )
    expected = jax.jit(xla)(*arguments)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_close(operation, arguments, ours, theirs)
    if interpret:
        from jax._src.pallas.mosaic_gpu.interpret.interpret_pallas_call import get_races

        assert not get_races().races_found


@pytest.mark.parametrize(("operation", "example"), GPU_CASES.values(), ids=GPU_CASES)
def test_gpu_kernel_matches_xla(operation, example):
    assert_gpu_kernel_matches_xla(operation, example(jnp.bfloat16))


@pytest.mark.parametrize(
    ("name", "tiling"),
    [
        (name, tiling)
        for name in ("range_attention", "paged_attention", "fused_decode", "grouped_matmul")
        for tiling in gpu_tilings(name)
    ],
    ids=str,
)
def test_gpu_kernel_matches_xla_with_every_tiling(name, tiling):
    """Each case fills the most buffers that any tiling has, and then fills the first again."""
    arguments = {
        "range_attention": lambda: range_example([400], 400, 1, 64, jnp.bfloat16),
        "paged_attention": lambda: paged_example([400], [9], 1, 1, jnp.bfloat16, seqs=1, tokens=16),
        "fused_decode": lambda: fused_decode_example([450], 1, 1, jnp.bfloat16, seqs=1),
        "grouped_matmul": lambda: grouped_example([1], 1, 64, 896, 128, jnp.bfloat16, jnp.int8),
    }[name]()
    assert_gpu_kernel_matches_xla(name, arguments, multiprocessors=1, **tiling)


def lowered_for_cuda(function, arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.skipif(PLATFORM != "cpu" or jax.__version_info__ < GPU_JAX, reason="needs a CPU and a newer jax")
def test_two_thread_blocks_of_the_decode_kernel_fit_on_a_multiprocessor():
    """A multiprocessor has 228 KiB of shared memory, and keeps 1 KiB of it for each thread block."""
    from jax.experimental.mosaic.gpu.core import artificial_shared_memory_limit

    from qwen3vl_jax.kernels.backends.hopper.decode import resident_thread_blocks

    assert [resident_thread_blocks(*tiling, 128) for tiling in ((64, 3), (64, 4), (128, 3))] == [2, 1, 1]
    with artificial_shared_memory_limit((228 // 2 - 1) * 1024):
        arguments = fused_decode_example([5], 4, 1, jnp.bfloat16, seqs=1)
        assert "decode_attention" in lowered_for_cuda(gpu_kernel("fused_decode"), arguments)


@cases_of("range_attention", "paged_attention")
def test_the_tiles_and_masks_given_to_cudnn_follow_the_definition(operation, example, monkeypatch):
    """cuDNN itself runs only on a GPU. Elsewhere JAX's XLA implementation of the same call takes its place."""
    # Some cases need more keys than the largest of these windows.
    monkeypatch.setattr(cudnn, "TILE", 128)
    monkeypatch.setattr(cudnn, "WINDOWS", (384, 1024))
    arguments, implementation = example(jnp.bfloat16), "cudnn" if PLATFORM == "gpu" else "xla"
    actual = jax.jit(partial(getattr(cudnn, operation), implementation=implementation))(*arguments)
    assert_close(operation, arguments, actual, definition(operation, *arguments))


@pytest.mark.skipif(PLATFORM != "cpu" or jax.device_count() < 2, reason="needs two CPU devices")
@pytest.mark.parametrize("tensor", [1, 2])
def test_the_calls_to_cudnn_pass_jaxs_checks_and_lower_for_cuda(tensor, monkeypatch):
    """The XLA implementation skips these checks. With no GPU, JAX makes those for a card older than Hopper."""
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)
    mesh = make_mesh({"tensor": tensor}, jax.devices()[:tensor])
    kernels = Kernels(
        tuple(
            Kernel("cudnn", find_operation(name), getattr(cudnn, name))
            for name in ("range_attention", "paged_attention")
        ),
        mesh,
    )
    q, cache, batch, _ = paged_example([200, 0], [1, 18], 8, 2, jnp.bfloat16, seqs=2, tokens=19)
    part, k, turn = PagedCache(cache, 1, batch).layer_part(0), q[:, :2], jnp.ones((len(q), 1, 2, q.shape[-1] // 2))
    norm_rotary = NormRotary(q[0, 0], q[0, 0], turn, turn, 1e-6)
    for function, arguments in (
        (kernels.attend, range_example([36, 4, 160], 204, 2, 72, jnp.bfloat16)),
        (partial(PagedCache.attend, kernels=kernels, q=q, k=k, v=k, norm_rotary=norm_rotary), (part,)),
    ):
        assert "__cudnn$fmhaScaleBiasSoftmax" in lowered_for_cuda(function, arguments)


def reference_ragged_paged_attention(*arguments, num_kv_pages_per_block, num_queries_per_block, **options):
    """JAX's own checks and reference for the kernel that the interpreter cannot run. Padding rows are left as NaN."""
    from jax.experimental.pallas.ops.tpu import ragged_paged_attention as library

    tile_sizes = {"num_kv_pages_per_block": num_kv_pages_per_block, "num_queries_per_block": num_queries_per_block}
    library.dynamic_validate_inputs(*arguments, **options, **tile_sizes)
    out = library.ref_ragged_paged_attention(*arguments, **options)
    return jnp.full_like(arguments[0], jnp.nan).at[: len(out)].set(out)


@cases_of("paged_attention")
@pytest.mark.skipif(PLATFORM != "cpu", reason="needs a CPU")
def test_the_page_table_given_to_the_tpus_paged_kernel_is_valid_and_right_for_jaxs_reference(operation, example):
    """This checks our conversion of the batch. The kernel itself is not run."""
    arguments = example(jnp.bfloat16)
    actual = tpu_kernel("paged_attention")(*arguments, kernel=reference_ragged_paged_attention)
    assert_close(operation, arguments, actual, definition(operation, *arguments))


@cases_of("paged_attention")
@pytest.mark.skipif(PLATFORM != "tpu", reason="needs a TPU")
def test_the_tpus_paged_kernel_follows_the_definition(operation, example):
    arguments = example(jnp.bfloat16)
    assert_close(
        operation, arguments, jax.jit(tpu_kernel("paged_attention"))(*arguments), definition(operation, *arguments)
    )


@cases_of("range_attention", "grouped_matmul")
@pytest.mark.skipif(PLATFORM == "gpu", reason="needs a TPU or a CPU")
def test_tpu_kernel_matches_xla(operation, example):
    from jax._src.pallas.mosaic.interpret import interpret_pallas_call
    from jax.experimental.pallas import tpu as pltpu

    kernel, arguments = tpu_kernel(operation), example(jnp.bfloat16)
    if PLATFORM == "tpu":
        actual = jax.jit(kernel)(*arguments)
    else:
        actual = np.asarray(jax.jit(partial(kernel, interpret=pltpu.InterpretParams(detect_races=True)))(*arguments))
        assert not interpret_pallas_call.races.races_found
    assert_close(operation, arguments, actual, jax.jit(reference(operation))(*arguments))


@pytest.mark.skipif(PLATFORM != "cpu", reason="needs a CPU")
@pytest.mark.parametrize(
    ("name", "tiling"),
    [
        (name, tiling)
        for name in OTHER_TILINGS
        if name.startswith("tpu.") and "int4" not in name and "delta" not in name
        for tiling in OTHER_TILINGS[name]
    ],
    ids=str,
)
def test_every_tpu_tiling_lowers_and_changes_the_kernel(name, tiling):
    kernel, arguments = (
        tpu_kernel(name.removeprefix("tpu.")),
        {
            "tpu.range_attention": lambda: range_example([1100], 1152, 1, 72, jnp.bfloat16),
            "tpu.attention_gradients": lambda: gradients_example([600], 640, 2, 1, 72, jnp.bfloat16),
            "tpu.paged_attention": lambda: paged_example([1000], [130], 4, 1, jnp.bfloat16, seqs=1, tokens=256),
            "tpu.grouped_matmul": lambda: grouped_example([0], 1, 16, 2048, 1024, jnp.bfloat16),
        }[name](),
    )
    with jax.sharding.use_abstract_mesh(stand_in_mesh("v6e", {}).abstract_mesh):
        default, tuned = (jax.jit(partial(kernel, **options)).trace(*arguments) for options in ({}, tiling))
        assert "tpu_custom_call" in tuned.lower(lowering_platforms=("tpu",)).as_text()
    assert str(tuned.jaxpr) != str(default.jaxpr)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_tpus_paged_kernel_is_traced_at_the_highest_precision_only_for_float32(dtype):
    program = str(jax.make_jaxpr(tpu_kernel("paged_attention"))(*paged_example([5], [1], 2, 1, dtype, seqs=1)))
    assert program.count("precision=(Precision.HIGHEST") == (2 if dtype == jnp.float32 else 0)
