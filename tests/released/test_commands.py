"""The release's commands, run with its flags. What they print and write keeps its keys."""

import base64
import json
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest
from PIL import Image

from qwen3vl_jax import load_params
from qwen3vl_jax.cli.main import main
from tests.released.common import ANSWER, CHAT, ENVIRONMENT, MODEL_FLAGS, PICTURE, QUESTION, ROOT

pytestmark = pytest.mark.slow

SAMPLING = ["--max-new-tokens=32", "--temperature=0", "--top-p=0.9", "--top-k=20", "--presence-penalty=0"]
SAMPLING += ["--repetition-penalty=1", "--seed=1", "--stop=never", "--stop=either"]
MODEL = [*MODEL_FLAGS, "--mesh", "tensor=1"]


@pytest.fixture
def qwen3vl(capsys, monkeypatch, tmp_path):
    """Runs a command in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert ended.value.code == status, printed.err
        return printed.out

    return run


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_generate_prints_the_released_json(release, qwen3vl, tmp_path):
    media = ["--min-pixels=4096", "--max-pixels=16384", "--fps=1", "--draw=boxes.png"]
    result = json.loads(
        qwen3vl("generate", *MODEL, *SAMPLING, *media, "--image", PICTURE, "--prompt", QUESTION, "--json")
    )
    assert result["text"] == ANSWER
    assert (tmp_path / "boxes.png").exists()
    release.assert_keeps_keys("generate --json", result)


def test_generate_shows_a_video_as_the_releases_tokens(release, qwen3vl, tmp_path):
    first, *rest = (Image.new("RGB", (64, 64), (30 * index, 0, 0)) for index in range(8))
    first.save(tmp_path / "video.gif", save_all=True, append_images=rest, duration=250)
    flags = ["--video=video.gif", "--num-frames=4", "--prompt=What?", "--max-new-tokens=1", "--json"]
    ids = json.loads(qwen3vl("generate", *MODEL, *flags, "--max-num-batched-tokens=16"))["prompt_token_ids"]
    assert ids == release.value("generate --video: token ids", lambda: ids)


def test_a_mistake_ends_with_status_2(qwen3vl):
    assert qwen3vl("generate", *MODEL, "--messages", "absent.json", "--num-frames=4", status=2) == ""


def test_evaluate_writes_the_released_files(release, qwen3vl, tmp_path):
    rows = [{"id": name, "messages": CHAT, "answer": ANSWER, "category": "shapes"} for name in "ab"]
    rows.insert(1, rows[0] | {"id": "broken", "messages": [{"role": "user", "content": [{"image": "absent.png"}]}]})
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = ["--data", "rows.jsonl", "--output", "run", "--task", "messages", "--limit", 2]
    budgets = ["--min-pixels=4096", "--max-pixels=16384", "--fps=1", "--max-frames=4", "--host-timeout=30"]
    printed = qwen3vl("evaluate", *MODEL, *SAMPLING, *data, *budgets)
    assert printed.startswith("messages: 50.00 of 100")
    release.assert_keeps_keys("evaluate: predictions.jsonl", read_lines(tmp_path / "run/predictions.jsonl"))
    scores = json.loads((tmp_path / "run/scores.json").read_text())
    for attempt in scores["attempts"]:
        attempt["versions"] = {"jax": attempt["versions"]["jax"]}  # The others depend on what is installed.
    release.assert_keeps_keys("evaluate: scores.json", scores)
    assert (tmp_path / "run/report.html").exists()
    assert qwen3vl("evaluate", *data, "--score-only") == printed

    with socket.create_server(("127.0.0.1", 0)) as probe:
        hosts = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num-processes=1", "--process-id=0"]
    command = [sys.executable, ROOT / "scripts/evaluate.py", *MODEL, *SAMPLING, *data, *budgets, *hosts]
    assert subprocess.check_output(list(map(str, command)), env=ENVIRONMENT, text=True, timeout=600) == printed


class JudgeThatReadsB(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": "B"}}]}).encode())


def test_a_judge_reads_an_answer_that_the_rules_cannot(qwen3vl, tmp_path):
    picture = base64.b64encode(Path(PICTURE).read_bytes()).decode()
    (tmp_path / "rows.tsv").write_text(f"index\timage\tquestion\tA\tB\tanswer\n0\t{picture}\tWhen?\tNever\tSoon\tB\n")
    data = ["--data=rows.tsv", "--output=run", "--task=choice"]
    assert "1 unparsed" in qwen3vl("evaluate", *MODEL, *data, "--max-new-tokens=1", "--stop=A", "--temperature=0")
    with HTTPServer(("127.0.0.1", 0), JudgeThatReadsB) as judge:
        Thread(target=judge.serve_forever, daemon=True).start()
        flags = [f"--judge-url=http://127.0.0.1:{judge.server_port}/v1", "--judge-model=any"]
        printed = qwen3vl("evaluate", *data, "--score-only", *flags)
        judge.shutdown()
    assert printed.startswith("choice: 100.00 of 100")


def test_convert_and_export_write_folders_that_load(qwen3vl, tmp_path):
    import orbax.checkpoint as ocp

    qwen3vl("convert", "demo", "converted", "--dtype", "float32", "--overwrite", "--revision=main")
    qwen3vl("export", "converted", "exported", "--dtype", "bfloat16", "--overwrite", "--shard-gb", 0.003)
    restored = ocp.StandardCheckpointer().restore(tmp_path / "converted/params")
    _, params = load_params("exported")
    assert (restored["lm_head"]["weight"] == params["lm_head"]["weight"]).all()
    assert len(list(tmp_path.glob("exported/*.safetensors"))) > 1


def test_finetune_prints_the_released_json_and_its_run_exports(release, qwen3vl, tmp_path):
    row = {"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "No."}]}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 3)
    printed = qwen3vl(
        *("finetune", "--model=demo", "--dtype=float32", "--mesh=data=1", "--data=rows.jsonl", "--output=run"),
        *("--steps=1", "--batch-size=2", "--learning-rate=1e-3", "--lora-rank=2", "--freeze=vision"),
        *("--freeze=mergers", "--warmup=0", "--weight-decay=0.1", "--max-grad-norm=2", "--max-pixels=16384"),
        *("--held-out=1", "--save-every=1", "--seed=1", "--max-model-len=64"),
    )
    release.assert_keeps_keys("finetune: a step's line", report := json.loads(printed))
    release.assert_same_numbers("finetune: first loss", report["loss"])
    release.assert_keeps_keys("finetune: run.json", json.loads((tmp_path / "run/run.json").read_text()))
    qwen3vl("export", "run", "tuned")
    assert load_params("tuned")[0] == load_params("demo")[0]


def test_plan_prints_the_released_json(release, qwen3vl):
    plans = [qwen3vl("plan", "--model", size, "--topology=v6e-4", "--json") for size in ("2B", "235B-A22B")]
    assert [json.loads(plan)["fits"] for plan in plans] == [True, False]
    release.assert_keeps_keys("plan --json", list(map(json.loads, plans)))


@pytest.mark.live
def test_verify_agrees_with_transformers_and_exits_with_1_if_a_stage_differs(qwen3vl):
    flags = ["--model=demo", "--revision=main", "--reference=demo", f"--image={PICTURE}", f"--prompt={QUESTION}"]
    flags += ["--max-pixels=16384", "--dtype=float32", "--mesh=tensor=1", "--kernels=xla", "--prefill-chunk=16"]
    assert "agree with transformers" in qwen3vl("verify", *flags)
    assert "The first stage that differs" in qwen3vl("verify", *flags, "--tolerance=0", status=1)


def test_bench_prints_and_writes_the_released_json(release, qwen3vl, tmp_path):
    flags = ["--short", "--no-peer", "--kernels-alone", "--output=figures.json", "--trace=trace"]
    printed = qwen3vl("bench", *MODEL, *flags)
    assert list(tmp_path.glob("trace/**/*.xplane.pb"))
    release.assert_keeps_keys("bench: first line", json.loads(printed.splitlines()[0]))
    report = json.loads((tmp_path / "figures.json").read_text())
    release.assert_keeps_keys("bench --output", report)


@pytest.mark.parametrize(
    ("script", "flag"),
    [
        ("scripts/generate.py", "--prompt"),
        ("scripts/evaluate.py", "--score-only"),
        ("scripts/finetune.py", "--held-out"),
        ("scripts/benchmark.py", "--short"),
        ("convert/hf_to_orbax.py", "--overwrite"),
        ("convert/orbax_to_hf.py", "--shard-gb"),
        ("convert/verify.py", "--reference"),
    ],
)
def test_each_script_starts_its_command(script, flag):
    assert flag in subprocess.check_output([sys.executable, ROOT / script, "--help"], env=ENVIRONMENT, text=True)
