"""A job's data, model, output and compiled programs in an emulated bucket."""

import json
import socket

import pytest

from tests.buckets.emulator import URL
from tests.checkpoints import tiny_config, write_checkpoint
from tests.evaluation.files import pets, png, write
from tests.hosts import ROOT
from tests.training.rows import write_rows

pytestmark = pytest.mark.slow

COUNT = 6
SMALL = "--prefill-chunk", 16, "--max-num-seqs", 2, "--max-model-len", 512, "--dtype", "float32", "--max-new-tokens", 6

LOCK = """
import sys
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.jobs import folder
from qwen3vl_jax.storage import lock
lock.BEAT_SECONDS = 0.5
try:
    with folder.RunFolder(sys.argv[1]).lock:
        print("Locked", flush=True)
        sys.stdin.read()
except SetupError as error:
    print(error)
"""

REREAD = """
import sys
from qwen3vl_jax.errors import Qwen3VLError
from qwen3vl_jax.evaluation.dataset import Dataset
from qwen3vl_jax.jobs.folder import RunFolder
data, run = Dataset(sys.argv[1], "choice"), RunFolder(sys.argv[2])
for _ in sys.stdin:
    try:
        print(len(list(data)), len(run.attempts()), run.settings(), run.has_responses(), flush=True)
    except Qwen3VLError as error:
        print(error, flush=True)
"""


def lines(content):
    return [json.loads(line) for line in content.splitlines()]


def run_two_hosts(bucket, *arguments, **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        joining = "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-processes", 2, "--process-id"
    hosts = [bucket.start(*arguments, *joining, index, **variables) for index in range(2)]
    return [bucket.finish(host) for host in hosts]


@pytest.fixture
def model(tmp_path):
    config = tiny_config(text={"num_hidden_layers": 1}, vision={"depth": 1, "deepstack_visual_indexes": [0]})
    return write_checkpoint(tmp_path / "model", config)


def test_a_run_that_the_bucket_cut_off_is_finished_by_two_hosts_from_a_converted_model(bucket, model, tmp_path):
    rows = [row | {"image": f"{row['index']}.png"} for row in pets(COUNT)]
    table = write(tmp_path / "data/pets.tsv", rows)
    for row in rows:
        (table.parent / row["image"]).write_bytes(png(row["index"], 64, 96))
    bucket.run("evaluate", "--model", model, "--data", table, "--output", tmp_path / "local", *SMALL)

    bucket.run("convert", model, f"{URL}/model")
    data = f"{bucket.upload(table.parent, 'data')}/pets.tsv"
    command = "evaluate", "--model", f"{URL}/model", "--data", data, "--output", f"{URL}/run", *SMALL
    bucket.refuses = lambda method, name: method == "POST" and name.startswith("run/predictions.jsonl")
    assert f"Cannot write {URL}/run/predictions.jsonl" in bucket.run(*command, "--limit", 2, status=2)

    bucket.refuses = lambda method, name: False
    assert f"{COUNT - 2} of {COUNT} samples to do" in run_two_hosts(bucket, "-m", "qwen3vl_jax", *command)[0]
    run = bucket.read("run")
    assert lines(run["predictions.jsonl"]) == lines((tmp_path / "local/predictions.jsonl").read_bytes())
    assert json.loads(run["scores.json"])["score"] == json.loads((tmp_path / "local/scores.json").read_bytes())["score"]
    assert b"data:image/jpeg" in run["report.html"]
    assert not [name for name in run if name.startswith("lock/") or name.endswith(".tmp")]


def test_two_hosts_fine_tune_into_a_bucket_and_keep_the_best_checkpoint(bucket, model, tmp_path):
    flags = "--batch-size", 2, "--save-every", 1, "--max-model-len", 256, "--lora-rank", 2, "--validation-rows", 1
    command = "finetune", "--model", model, "--data", write_rows(tmp_path, 3), "--output", f"{URL}/run", *flags
    for steps in (2, 3):
        printed = run_two_hosts(bucket, "-m", "qwen3vl_jax", *command, "--steps", steps)[0]
        assert f'{{"step": {steps}' in printed and "Done." in printed
    losses = {line["step"]: line["held_out_loss"] for line in lines(bucket.read("run")["history.jsonl"])[1:]}
    assert {name.split("/")[0] for name in bucket.read("run/best")} - {""} == {str(min(losses, key=losses.get))}


def test_a_batch_over_a_folder_does_again_only_the_files_that_are_new_or_changed(bucket, model):
    files = {"a.png": png(0), "more/b é #1?.png": png(1), "torn.png": b"torn", ".hidden.png": png(2)}
    for name, content in files.items():
        bucket.write(f"photos/{name}", content)
    command = "batch", "--model", model, "--data", f"{URL}/photos", "--prompt", "What?", "--output", f"{URL}/run"

    def answered():
        return {line["id"]: "response" in line for line in lines(bucket.read("run")["predictions.jsonl"])}

    bucket.run(*command, *SMALL)
    assert answered() == {"a.png": True, "more/b é #1?.png": True, "torn.png": False}
    for seed, name in enumerate(("a.png", "new.png", "torn.png"), 3):
        bucket.write(f"photos/{name}", png(seed))
    assert "3 of 4 samples to do" in bucket.run(*command, *SMALL)
    assert answered() == dict.fromkeys(("a.png", "more/b é #1?.png", "new.png", "torn.png"), True)


def test_a_second_job_is_refused_while_the_first_lives_and_takes_over_once_it_is_killed(bucket):
    with bucket.start("-c", LOCK, f"{URL}/run") as first:
        try:
            assert first.stdout.readline() == "Locked\n"
            assert f"Another job (process {first.pid} on" in bucket.finish(bucket.start("-c", LOCK, f"{URL}/run"))
        finally:
            first.kill()
    assert bucket.read("run")
    assert bucket.finish(bucket.start("-c", LOCK, f"{URL}/run")).endswith("Locked\n")
    assert not bucket.read("run")


def test_a_host_sees_what_others_wrote_since_it_last_looked(bucket, tmp_path):
    """gcsfs keeps listings and sizes for as long as its process lives."""

    def look():
        print(file=host.stdin, flush=True)
        return host.stdout.readline().strip()

    def write_run(task):
        bucket.write("run/run.json", json.dumps({"format_version": 1, "settings": {"task": task}}).encode())

    bucket.write("data/pets.tsv", write(tmp_path / "pets.tsv", pets(2)).read_bytes())
    write_run("first")
    with bucket.start("-c", REREAD, f"{URL}/data/*.tsv", f"{URL}/run") as host:
        assert look() == "2 0 {'task': 'first'} False"
        write_run("the second")
        bucket.write("run/attempts/1.json", b"{}")
        bucket.write("run/predictions.jsonl", b'{"id": 0, "response": "B"}\n')
        assert look() == "2 1 {'task': 'the second'} True"
        bucket.write("data/pets.tsv", write(tmp_path / "pets.tsv", pets(3, answer="A")).read_bytes())
        assert "pets.tsv was changed while the job ran" in look()


def test_a_warm_start_from_a_bucket_compiles_nothing_on_either_host(bucket):
    def compiled():
        printed = run_two_hosts(bucket, ROOT / "tests/runtime/counting_host.py", f"{URL}/cache", "arithmetic")
        reports = [json.loads(output.partition("REPORT")[2].splitlines()[0]) for output in printed]
        assert [report["results"] for report in reports] == [[42, 6]] * 2
        return [len(report["compiled"]) for report in reports]

    assert compiled() == [2, 2]
    assert compiled() == [0, 0]


def test_one_process_keeps_its_programs_in_a_bucket_and_gives_xla_no_path_there(bucket):
    """The GPU's autotuner would be given the cache's folder, and opens only local files."""
    code = """
import jax, numpy
from jax._src.compiler import get_compile_options
from qwen3vl_jax.runtime.compilation_cache import use_compilation_cache
jax.monitoring.register_event_listener(print)
use_compilation_cache()
print("Result", jax.jit(lambda x: 2 * x)(numpy.int32(21)))
print("XLA has a path:", b"gs://" in get_compile_options(1, 1).SerializeAsString())
"""
    variables = {"JAX_COMPILATION_CACHE_DIR": f"{URL}/cache", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    cold, warm = (bucket.finish(bucket.start("-c", code, **variables)) for _ in range(2))
    assert "cache_hits" not in cold and "cache_hits" in warm and "cache_misses" not in warm
    assert "Result 42\nXLA has a path: False" in warm
