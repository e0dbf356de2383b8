"""The cache of several hosts, on two CPU processes, and of a TPU, for which CPU devices stand in."""

import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.runtime import compilation_cache
from qwen3vl_jax.runtime.jax_internals import Compilation, intercept_compilations
from qwen3vl_jax.sharding import make_mesh, on_mesh
from tests.checkpoints import tiny_config, write_checkpoint
from tests.hosts import run_hosts

ARITHMETIC = [42, 6]
OWN, SHARED = "jit_double", "jit__lambda"
"""The names of a program that each host runs alone, and of one with a collective."""


def start(caches, work="arithmetic", **variables):
    """Returns each host's results, the names of what each compiled, and all that they printed."""
    printed = run_hosts(Path(__file__).with_name("counting_host.py"), *([c, work] for c in caches), variables=variables)
    reports = [json.loads(re.search("REPORT (.*)", output)[1]) for output in printed]
    return [report["results"] for report in reports], [report["compiled"] for report in reports], "".join(printed)


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disks")
    assert start([folder / "0", folder / "1"])[:2] == ([ARITHMETIC] * 2, [[SHARED, OWN]] * 2)
    return folder


@pytest.fixture
def disks(filled, tmp_path):
    return [shutil.copytree(filled / host, tmp_path / host) for host in "01"]


def entry(disk, name):
    [path] = disk.glob(f"{name}-*")
    return path


@pytest.mark.slow
def test_damaged_entries_are_replaced_and_hosts_load_a_shared_program_only_from_one_build(filled, disks):
    local, shared = entry(disks[0], OWN), entry(disks[1], SHARED)
    # A whole entry under another's name, and one that is half written.
    local.write_bytes(entry(disks[0], SHARED).read_bytes())
    shared.write_bytes(shared.read_bytes()[:200])
    results, compiled, printed = start(disks)
    assert (results, compiled) == ([ARITHMETIC] * 2, [[SHARED, OWN], [SHARED]]) and "is damaged" in printed

    shutil.copy(entry(filled / "1", SHARED), disks[1])
    assert start(disks)[:2] == ([ARITHMETIC] * 2, [[SHARED], [SHARED]])


@pytest.mark.slow
def test_entries_of_other_compiler_flags_are_not_used_and_an_unwritable_folder_is_a_warning(disks, tmp_path):
    (file := tmp_path / "file").touch()
    results, compiled, printed = start([disks[0], file], XLA_FLAGS="--xla_backend_optimization_level=0")
    assert (results, compiled) == ([ARITHMETIC] * 2, [[SHARED, OWN]] * 2) and printed.count("cannot be saved") == 1


@pytest.mark.slow
def test_a_warm_start_compiles_nothing_for_a_replica_or_for_a_model_over_both_hosts(tmp_path):
    config = tiny_config(text={"num_hidden_layers": 1}, vision={"depth": 1, "deepstack_visual_indexes": [0]})
    model, caches = write_checkpoint(tmp_path / "model", config), [tmp_path / "0", tmp_path / "1"]
    cold, compiled, _ = start(caches, model)
    assert all(names.count("jit_decode") == 2 for names in compiled)
    assert cold == [[cold[0][0]] * 2] * 2
    assert start(caches, model)[:2] == (cold, [[], []])


def test_a_jax_whose_compiler_has_changed_is_left_alone_with_a_message(monkeypatch):
    def changed(backend, computation, devices):
        pytest.fail("It was called.")

    monkeypatch.setattr("jax._src.compiler.compile_or_get_cached", changed)
    with pytest.raises(SetupError, match=r"compile_or_get_cached.*pip install"):
        intercept_compilations(Compilation.compile)
    assert jax._src.compiler.compile_or_get_cached is changed


@pytest.fixture
def cpu_as_tpu(monkeypatch, tmp_path):
    """Turns the cache on as for a TPU, in an empty folder."""
    monkeypatch.setattr(compilation_cache, "_PLATFORM_THAT_NEEDS_DEVICE_0", "cpu")
    # Setting a name to its own value makes monkeypatch restore it.
    monkeypatch.setattr("jax._src.compiler.compile_or_get_cached", jax._src.compiler.compile_or_get_cached)
    monkeypatch.setattr(compilation_cache, "_replace_jaxs_cache", compilation_cache._replace_jaxs_cache.__wrapped__)
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.use_compilation_cache()
    yield tmp_path
    jax.config.update("jax_compilation_cache_dir", before)


@pytest.mark.parametrize(("ids", "is_loaded"), [([0], True), ([0, 1], True), ([1], False), ([2, 3], False)])
def test_a_tpu_replica_without_device_0_compiles_on_every_start(cpu_as_tpu, monkeypatch, ids, is_loaded):
    loaded, load = [], Compilation.load
    monkeypatch.setattr(Compilation, "load", lambda *arguments: loaded.append(True) or load(*arguments))
    mesh = make_mesh({"tensor": len(ids)}, [jax.devices()[id] for id in ids])
    for _ in range(2):
        program = jax.jit(lambda x: 2 * x).lower(on_mesh(mesh, [None], (1,), np.int32)).compile()
        assert program(np.array([21], np.int32)).tolist() == [42]
    assert len(loaded) == len(list(cpu_as_tpu.iterdir())) == is_loaded
