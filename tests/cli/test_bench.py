import json
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from qwen3vl_jax.cli.main import main
from qwen3vl_jax.config import PRESETS
from qwen3vl_jax.tools.benchmark.profiling import KernelTime, Profile, device_events
from qwen3vl_jax.tools.random_weights import A_LOG, mean_value
from qwen3vl_jax.tools.roofline import Roofline


@pytest.mark.live
@pytest.mark.optimised
def test_the_benchmark_reports_each_figure_beside_its_floor_and_transformers(checkpoint, tmp_path):
    limits = ["--mesh", "tensor=1", "--dtype", "float32", "--prefill-chunk", "64", "--max-model-len", "512"]
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "--model", str(checkpoint()), *limits, "--output", str(tmp_path / "figures.json")])
    figures = {figure["name"]: figure for figure in json.loads((tmp_path / "figures.json").read_text())["figures"]}
    assert list(figures) == [
        "demo model's answer, cold start",
        "demo model's answer, warm start",
        "processor, 1080p",
        "processor, 12 MP",
        "loading from disk",
        "photo, first token",
        "photo, each further token",
        "vision tower on the photo",
        "prefill of 64 tokens",
        "decode step, 8 x 32 tokens",
        "host's part of a decode step, 64 sequences",
        "31 requests beside top_logprobs",
        "31 requests beside top-p without top-k",
        *(["31 requests beside a schema"] if find_spec("llguidance") else []),
    ]
    assert all(figure["ms"] for figure in figures.values())
    assert all(figure["floor_ms"] for figure in list(figures.values())[4:10])
    assert figures["processor, 1080p"]["sent_bytes"] == 1088 * 1920 * 3
    assert list(figures["processor, 1080p"]["others"]) == ["transformers, which sends 50.1 MB"]
    assert list(figures["photo, first token"]["others"]) == ["transformers float32"]


@pytest.mark.parametrize(("size", "in_decoder"), [("2B", 1), ("3.5-2B", 0)])
def test_every_random_norm_multiplies_by_about_one(size, in_decoder):
    means = {
        "visual.merger.norm.weight": 1,
        "visual.blocks.0.norm1.bias": 0,
        "language_model.norm.weight": in_decoder,
        "language_model.layers.3.self_attn.k_norm.weight": in_decoder,
        "language_model.layers.0.linear_attn.norm.weight": 1,
        "language_model.layers.0.linear_attn.A_log": A_LOG,
    }
    assert {name: mean_value(PRESETS[size].text, f"model.{name}") for name in means} == means


def test_compiling_is_timed_for_the_mesh_and_dtype_that_are_asked_for(capsys):
    """In bfloat16, or on the default mesh, this would fit."""
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--model", "8B", "--topology", "v6e-4", "--mesh", "data=4", "--dtype", "float32"])
    assert "The weights take 32.7 of 31.2 GiB" in capsys.readouterr().err


@pytest.mark.slow
def test_speculation_is_timed_beside_plain_decoding_and_only_on_real_weights(checkpoint, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--model", "8B", "--speculative-tokens", "3"])
    assert "needs a trained --model" in capsys.readouterr().err
    flags = ["--mesh", "tensor=1", "--prefill-chunk", "64", "--output", str(tmp_path / "figures.json")]
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "--model", str(checkpoint()), "--speculative-tokens", "3", *flags])
    figures = json.loads((tmp_path / "figures.json").read_text())["figures"]
    assert [figure["name"] for figure in figures] == [
        f"{kind}, each token, with drafts" for kind in ("copying", "free text")
    ]
    assert all(figure["ms"] > 0 and list(figure["others"].values()) > [0] for figure in figures)


@pytest.mark.slow
def test_a_profile_gives_each_steps_time_by_kernel_and_720p_has_a_first_token(
    checkpoint, tmp_path, capsys, monkeypatch
):
    # These would take most of the test's time.
    monkeypatch.setattr("qwen3vl_jax.tools.benchmark.overhead.engine_figures", lambda *_: ())
    monkeypatch.setattr("qwen3vl_jax.tools.roofline.Roofline.measure", lambda _: Roofline(1e6, 1e6))
    limits = ["--mesh", "tensor=1", "--max-num-seqs", "8", "--max-model-len", "1024", "--prefill-chunk", "64"]
    flags = ["--short", "--no-peer", "--no-kernels-alone", "--profile", "--output", str(tmp_path / "figures.json")]
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "--model", str(checkpoint()), *limits, *flags])
    report, printed = json.loads((tmp_path / "figures.json").read_text()), capsys.readouterr().out
    assert "720p, first token" in [figure["name"] for figure in report["figures"]]
    names = ["encode, the photo", "prefill, 64 tokens", "decode, 8 x 32 tokens"]
    assert [profile["name"] for profile in report["profiles"]] == names
    for profile in report["profiles"]:
        costliest = profile["kernels"][0]
        assert costliest["us"] > 0 and costliest["launches"] >= 1
        assert f"{costliest['us']:.1f}" in printed.split(profile["name"] + ":")[1].splitlines()[2]


def test_a_profile_is_refused_where_no_engine_step_would_run(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--model", "8B", "--topology", "h100-1", "--profile"])
    assert "--profile does not go with" in capsys.readouterr().err


def plane(name, lines):
    """A made-up plane of a trace, whose events each last a microsecond."""
    events = {line: [SimpleNamespace(name=name, duration_ns=1000.0) for name in names] for line, names in lines.items()}
    return SimpleNamespace(name=name, lines=[SimpleNamespace(name=line, events=events[line]) for line in lines])


@pytest.mark.parametrize(
    ("platform", "lines"),
    [
        ("gpu", {"Stream #13(Compute)": ["fusion_1", "norm", "fusion_2_1"], "XLA Ops": ["fusion.1"]}),
        (
            "tpu",
            {
                "XLA Ops": ["%while.2 = () while()", "%fusion.1 = f32[] fusion()", "%norm = f32[8] x()", "%fusion.7"],
                "XLA Modules": ["jit_decode(1)"],
            },
        ),
    ],
)
def test_an_accelerators_kernels_count_once_on_one_device_and_for_one_step(platform, lines):
    names = ["/host:CPU", *(f"/device:{platform.upper()}:{index}" for index in (0, 1))]
    profile = Profile.of("decode", device_events([plane(name, lines) for name in names], platform), steps=2)
    assert profile.kernels == [KernelTime("fusion", launches=1, us=1), KernelTime("norm", launches=0.5, us=0.5)]
