from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from qwen3vl_jax.config import Config
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.kernels import xla
from qwen3vl_jax.kernels.backend import Kernels
from qwen3vl_jax.kernels.choose import GPU_JAX, choose_kernels, tried
from qwen3vl_jax.sharding import make_mesh
from tests.checkpoints import tiny_config

CONFIG = Config.from_dict(tiny_config())


def misses_a_key(q, k, v, ranges):
    return xla.range_attention(q, k, v, ranges.replace(end=ranges.end - 1))


def does_not_compile(*arguments):
    raise RuntimeError("ptxas gave up")


def test_a_kernel_that_is_wrong_or_fails_gives_way_to_xla_with_the_reason(caplog):
    broken = Kernels("gpu", misses_a_key, does_not_compile, mesh=make_mesh({}))
    mended = tried(broken, CONFIG, jnp.bfloat16)
    assert mended.name == "xla"
    assert mended.range_attention is not misses_a_key
    assert mended.paged_attention is not does_not_compile
    assert "from the reference" in caplog.text
    assert "ptxas gave up" in caplog.text


def test_right_kernels_stay_unless_they_fail_on_another_host(caplog):
    right = replace(Kernels(mesh=make_mesh({})), name="gpu")
    assert tried(right, CONFIG, jnp.bfloat16) == right
    assert tried(right, CONFIG, jnp.bfloat16, all_agree=lambda passed: False).name == "xla"
    assert "another host" in caplog.text


@pytest.mark.skipif(jax.__version_info__ < GPU_JAX, reason="needs a newer jax")
def test_the_trial_finds_a_decode_kernel_that_fails_only_when_it_refills_a_buffer():
    from qwen3vl_jax.kernels.gpu.decode import KEY_BLOCK, STAGES, _split

    def attention(q, cache, batch, first_page):
        per_page = cache.shape[1] // KEY_BLOCK
        (_, _, keys), _, _ = _split(batch, per_page, batch.pages_per_seq * per_page)
        return jnp.where(keys.max() > STAGES * KEY_BLOCK, jnp.nan, xla.paged_attention(q, cache, batch, first_page))

    assert tried(Kernels("gpu", paged_attention=attention, mesh=make_mesh({})), CONFIG, jnp.bfloat16).name == "xla"


def test_float32_takes_the_xla_path_and_says_so(caplog):
    assert choose_kernels("gpu", CONFIG, make_mesh({}), jnp.float32).name == "xla"
    assert "Using XLA" in caplog.text


@pytest.mark.parametrize(("choice", "message"), [("tpu", "needs a TPU"), ("triton", "auto, xla, gpu, tpu")])
def test_kernels_that_cannot_run_here_are_refused(choice, message):
    with pytest.raises(SetupError, match=message):
        choose_kernels(choice, CONFIG, make_mesh({}), jnp.bfloat16)
