"""The commands of guidellm and lmms-eval in docs/serving.md, against the demo model. Each must be on the PATH."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from demo_recipe.scenes import random_scene
from qwen3vl_jax.storage.hub import locate
from tests.serving.harness import PATIENCE, Server

pytestmark = pytest.mark.real

PAGE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text().replace("\\\n", "")
TASK = """
task: shapes
dataset_path: json
dataset_kwargs: {data_files: {test: shapes.jsonl}}
test_split: test
output_type: generate_until
doc_to_visual: !function pictures.of
doc_to_text: question
doc_to_target: answer
generation_kwargs: {max_new_tokens: 8, temperature: 0}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    flags = ["--mesh", "tensor=1", "--max-num-seqs", "4", "--prefill-chunk", "32", "--max-model-len", "256"]
    with Server("demo", tmp_path_factory.mktemp("demo") / "log", *flags) as running:
        yield running


@pytest.fixture
def client(request, tmp_path):
    def run(program):
        if not shutil.which(program):
            pytest.skip(f"{program} is not on the PATH")
        server, (line,) = request.getfixturevalue("demo"), re.findall(f"^{program} (?:run|--).*", PAGE, re.M)
        offline = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")
        environment = os.environ | offline | {"HF_HOME": str(tmp_path / "home")}
        command = shlex.split(line.replace("http://127.0.0.1:8000", server.url))
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=PATIENCE)

    return run


def test_guidellm_gets_every_completion_at_the_length_that_it_asks_for(client, tmp_path):
    shutil.copytree(locate("demo"), tmp_path / "qwen3vl_jax/demo")
    client("guidellm")
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    assert benchmark["requests"]["errored"] == []
    assert [request["output_metrics"]["text_tokens"] for request in benchmark["requests"]["successful"]] == [16] * 8


def test_lmms_eval_gets_the_right_answers(client, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for index in range(8):
        (scene := random_scene(rng)).draw().save(tmp_path / f"{index}.png")
        rows.append({"path": f"{index}.png", "question": "Count the shapes.", "answer": str(len(scene.shapes))})
    (tmp_path / "shapes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tasks := tmp_path / "tasks").mkdir()
    (tasks / "shapes.yaml").write_text(TASK)
    (tasks / "pictures.py").write_text("from PIL import Image\ndef of(row): return [Image.open(row['path'])]")
    client("lmms-eval")
    (results,) = (tmp_path / "results").rglob("*results.json")
    assert json.loads(results.read_text())["results"]["shapes"]["exact_match,none"] == 1
