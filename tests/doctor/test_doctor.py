import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

from qwen3vl_jax.cli.main import main
from qwen3vl_jax.cli.shared_flags import ModelFlags
from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.kernels.dispatch import Kernels
from qwen3vl_jax.kernels.operation import Kernel, find_operation
from qwen3vl_jax.kernels.ops.fp8_matmul import FP8_MATMUL
from qwen3vl_jax.kernels.ops.fused_decode import FUSED_DECODE
from qwen3vl_jax.kernels.ops.single_row_norm import SINGLE_ROW_NORM
from qwen3vl_jax.kernels.selection import shapes_on
from qwen3vl_jax.sharding import make_mesh
from qwen3vl_jax.tools.doctor import examine, shorten
from qwen3vl_jax.tools.doctor.checks import TimeLimits, TrialResult
from qwen3vl_jax.tools.doctor.child import Failure, Stage
from qwen3vl_jax.tools.doctor.devices import DoctorSettings, survey
from qwen3vl_jax.tools.planning.lowering import stand_in_mesh
from qwen3vl_jax.weights.quantisation import Quantisation
from tests.doctor import faults

SETTINGS = DoctorSettings("2B", PRESETS["2B"], ModelFlags().start_jax, mesh="tensor=1", dtype="float32")


@pytest.fixture(autouse=True)
def own_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def survey_offering(*kernels):
    (found,) = survey(replace(SETTINGS, start_jax=lambda: None))
    return replace(found, kernels=list(kernels))


def test_the_demo_is_ok_and_the_parent_opens_no_device():
    code = (
        "from qwen3vl_jax.cli.main import main; from jax._src import xla_bridge\n"
        "try: main(['doctor', '--model', 'demo', '--json', '--mesh', 'tensor=1'])\n"
        "finally: assert not xla_bridge.backends_are_initialized()"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    assert ended.returncode == 0, ended
    report = json.loads(ended.stdout)
    assert (report["ok"], report["backend"], report["devices"]["platform"]) == (True, "xla", "cpu")
    assert report["answer"]["text"].startswith("A red circle")
    assert report["fidelity"] == []
    assert report["speed"]["bandwidth_share"] > 0


def test_kernels_that_hang_crash_or_are_wrong_are_survived_blamed_and_stored():
    expected = {
        "hangs": "while running hangs.single_row_norm with the default tiles, it hung for 3 s",
        "crashes": "while running crashes.single_row_norm with the default tiles, it crashed (Killed)",
        "right": None,
        "wrong": "it is 0.1 from the reference",
        "loses_the_context": "while running loses_the_context.single_row_norm with the default tiles, it raised",
    }
    found = survey_offering(*(Kernel(name, SINGLE_ROW_NORM, getattr(faults, name)) for name in expected))
    doctor = examine.Doctor(SETTINGS, TimeLimits(interpret=3), lambda stage: None)
    doctor.check_kernels(found)
    stored = {record.kernel.partition(".")[0]: record.failure for record in found.tuning_file.read()}
    assert stored.keys() == expected.keys()
    for name, reason in expected.items():
        assert stored[name].startswith(reason) if reason else stored[name] is None
    report = doctor.report
    assert [kernel.status for kernel in report.kernels] == ["failed", "failed", "passed", "failed", "failed"]
    assert len(report.problems) == 4
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in str(report)
    assert json.loads(json.dumps(report.summary(), allow_nan=False))["ok"] is False


def test_nan_is_a_failure_that_json_can_hold():
    trial = examine.Trial(Kernel("nan", SINGLE_ROW_NORM, faults.gives_nan), {})
    *_, outcome = examine.run_trials(replace(SETTINGS, start_jax=lambda: None), [trial], TimeLimits(), interpreted=True)
    assert outcome == TrialResult(None, None, "it is nan from the reference")


def test_a_kernel_is_checked_and_timed_at_full_size_with_its_cache_donated(monkeypatch):
    monkeypatch.setattr("qwen3vl_jax.tools.doctor.devices.shapes_on", partial(shapes_on, workload_elements=2**18))
    text = replace(SETTINGS.config.text, num_heads=1, num_kv_heads=1)
    settings = replace(SETTINGS, config=replace(SETTINGS.config, text=text), start_jax=lambda: None)

    def wrong_at_full_size(q, *rest):
        out, cache = Kernels()[FUSED_DECODE](q, *rest)
        return out * (2 if len(q) == 32 else 1), cache

    queue = [
        examine.Trial(Kernel("gpu", FUSED_DECODE, function), {})
        for function in (Kernels()[FUSED_DECODE], wrong_at_full_size)
    ]
    right, wrong = (
        result for result in examine.run_trials(settings, queue, TimeLimits(), False) if isinstance(result, TrialResult)
    )
    assert (right.failure, right.error, right.ms is None) == (None, 0, False)
    assert (wrong.failure, wrong.ms) == ("it is 1 from the reference", None)


def test_a_lossy_kernel_is_raced_against_the_exact_matmul_and_not_against_its_own_reference(monkeypatch):
    monkeypatch.setattr("qwen3vl_jax.tools.doctor.devices.shapes_on", partial(shapes_on, workload_elements=1))
    config = replace(SETTINGS.config, text=replace(SETTINGS.config.text, hidden_size=128))
    settings = replace(SETTINGS, config=config, start_jax=lambda: None, quantisation=Quantisation.choose("fp8"))
    tokens = []

    def exact_form(kernels, x, *arguments):
        tokens.append(len(x))
        return FP8_MATMUL.exact_form(kernels, x, *arguments)

    trial = examine.Trial(Kernel("xla", replace(FP8_MATMUL, exact_form=exact_form)), {})
    *_, outcome = examine.run_trials(settings, [trial], TimeLimits(), interpreted=False)
    assert (outcome.failure, outcome.ms is None, tokens) == (None, False, [140, 2048])


def test_xla_is_raced_too_and_every_time_is_stored(monkeypatch):
    def child(work, arguments, deadline):
        yield from (TrialResult(0, {"gpu": 2.0, "xla": 1.5}[trial.kernel.backend]) for trial in arguments[1])

    monkeypatch.setattr(examine, "run_in_child", child)
    mesh = stand_in_mesh("v6e", {})
    monkeypatch.setattr(
        DoctorSettings, "open_devices", lambda _: (mesh, shapes_on(mesh, SETTINGS.config, jnp.dtype("bfloat16")))
    )
    (found,) = survey(SETTINGS)
    assert {"tpu.paged_attention", "xla.paged_attention"} <= {kernel.name for kernel in found.kernels}
    found = replace(found, kernels=[Kernel(name, FUSED_DECODE) for name in ("gpu", "xla")])
    doctor = examine.Doctor(SETTINGS, TimeLimits(), lambda stage: None)
    doctor.check_kernels(found)
    assert [record.ms for record in found.tuning_file.read()] == [2, 1.5]
    assert [kernel["fastest"] for kernel in doctor.report.summary()["kernels"]] == [False, True]


def tune(monkeypatch, behave, limits=TimeLimits()):  # noqa: B008
    """Runs the parent's part as on a GPU. `behave(trial)` gives what a child would report."""

    def child(work, arguments, deadline):
        for trial in arguments[1]:
            yield (event := behave(trial))
            if isinstance(event, Failure) or event.failure:
                return

    monkeypatch.setattr(examine, "run_in_child", child)
    tilings = {
        "fused_decode": [{"key_tile": 128}, {"stages": 2}, {"stages": 6}],
        "range_attention": [{"stages": 3}, {"stages": 4}],
    }
    found = survey_offering(*(Kernel("gpu", find_operation(name), faults.right, tilings[name]) for name in tilings))
    found.facts["devices"]["platform"] = "gpu"
    doctor = examine.Doctor(SETTINGS, limits, lambda stage: None)
    doctor.check_kernels(found)
    return doctor.report, {record.kernel: (record.tiling, record.failure) for record in found.tuning_file.read()}


def test_the_fastest_right_tiling_is_stored_and_a_failed_kernel_is_not_tuned(monkeypatch):
    def behave(trial):
        if trial.kernel.operation.name == "range_attention":
            return TrialResult(0.5, None, "it is wrong")
        if trial.tiling == {"key_tile": 128}:
            return Failure(Stage("running", 20, trial), "it hung")
        return TrialResult(1e-3, ms=trial.tiling.get("stages", 3))

    report, stored = tune(monkeypatch, behave)
    assert stored == {"gpu.fused_decode": ({"stages": 2}, None), "gpu.range_attention": ({}, "it is wrong")}
    assert [len(kernel.outcomes) for kernel in report.kernels] == [4, 1]
    assert (len(report.problems), len(report.notes)) == (1, 1)
    assert "stages=2: error 1.0e-03, 2 ms (fastest)" in str(report)


def test_a_kernel_is_not_blamed_for_its_reference(monkeypatch):
    report, stored = tune(monkeypatch, lambda trial: Failure(Stage("computing the reference", 20), "it crashed"))
    assert (stored, len(report.problems)) == ({}, 2)


def test_checking_goes_before_tuning_when_time_is_short(monkeypatch):
    report, stored = tune(monkeypatch, lambda trial: TrialResult(1e-3, 1.0), TimeLimits(tuning=0))
    assert stored == {"gpu.fused_decode": ({}, None), "gpu.range_attention": ({}, None)}
    assert (report.problems, report.notes) == ([], ["There was no time to try 5 more tilings."])


def test_slow_checks_cost_no_kernel_its_race_and_leave_tuning_its_own_time(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(examine, "time", clock)

    def behave(trial):
        clock.now += 100
        return TrialResult(1e-3, 1.0)

    report, _ = tune(monkeypatch, behave, TimeLimits(tuning=250))
    assert [len(kernel.outcomes) for kernel in report.kernels] == [3, 2]


def test_the_exit_status_is_not_zero_unless_all_is_ok(monkeypatch, capsys):
    monkeypatch.setattr(examine, "run_in_child", lambda *_: (Failure(Stage("starting", 1), "it hung") for _ in "1"))
    with pytest.raises(SystemExit, match="1"):
        main(["doctor", "--model", "8B"])
    assert "The devices could not be used: it hung" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("size", "free", "expected"),
    [
        ("8B", 72 << 30, []),
        ("235B-A22B", 72 << 30, ["8 of 94 decoder layers"]),
        ("8B", None, ["1 of 36 decoder layers", "3 of 27 vision layers", "8192 of 151936 tokens of the vocabulary"]),
    ],
)
def test_a_model_is_shortened_only_if_it_is_too_large_or_too_slow(monkeypatch, size, free, expected):
    monkeypatch.setattr(shorten, "free_bytes", lambda mesh: free)
    short = shorten.shorten_to_fit(PRESETS[size], make_mesh({}), jnp.dtype(jnp.bfloat16), None)
    assert list(shorten.differences(PRESETS[size], short)) == expected


@pytest.mark.parametrize(
    ("size", "free", "experts"), [("8B", 21 << 30, []), ("235B-A22B", 60 << 30, ["64 of 128 experts"])]
)
def test_the_compared_model_keeps_two_layers_and_its_vocabulary(monkeypatch, size, free, experts):
    monkeypatch.setattr(shorten, "free_bytes", lambda mesh: free)
    layers, *rest = shorten.differences(PRESETS[size], shorten.shorten_for_comparison(PRESETS[size], make_mesh({})))
    assert layers.startswith("2 of") and rest == ["3 of 27 vision layers", *experts]


@pytest.mark.parametrize(
    ("size", "free", "to_run", "to_compare"),
    [("3.5-2B", None, 4, 4), ("3.5-9B", 75 * 2**30, 32, 8), ("3.5-27B", 30 * 2**30, 16, 4)],
)
def test_a_shortened_model_keeps_whole_groups_of_layers(monkeypatch, size, free, to_run, to_compare):
    monkeypatch.setattr(shorten, "free_bytes", lambda mesh: free)
    config, mesh = PRESETS[size], make_mesh({})
    assert shorten.shorten_to_fit(config, mesh, jnp.dtype(jnp.bfloat16), None).text.num_layers == to_run
    assert shorten.shorten_for_comparison(config, mesh).text.num_layers == to_compare
