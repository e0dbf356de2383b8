"""The launchers, with scripts that stand in for gcloud, Slurm and qwen3vl."""

import os
import re
import subprocess
import tarfile
from pathlib import Path

import pytest
from typer.main import get_command

from qwen3vl_jax.cli.main import app

SCRIPTS = Path(__file__).parents[2] / "scripts"
FLAGS = ["evaluate", "--data", "my data/*.parquet", "--stop", "it's $(touch pwned); `x`\n\"", "--stop", ""]
RECORD = 'printf "%s\\0" "$@" > '


@pytest.fixture
def launch(tmp_path):
    def run(script, arguments, stand_ins, **variables):
        for name, body in stand_ins.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#!/usr/bin/env bash\n{body}\n")
            path.chmod(0o755)
        environment = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}", "HOME": str(tmp_path), **variables}
        command = ["bash", SCRIPTS / script, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return run


def words(path):
    return path.read_text().split("\0")[:-1]


def test_the_tpu_launcher_hands_every_host_the_flags_unchanged(tmp_path, launch):
    stand_ins = {
        "gcloud": f'{RECORD}gcloud.txt; last=${{!#}}; bash -c "${{last#--command=}}"',
        "qwen3vl-env/bin/qwen3vl": f'{RECORD}host.txt; echo "$JAX_COMPILATION_CACHE_DIR"; exit 2',
    }
    result = launch("launch_tpu.sh", ["pod", "zone", *FLAGS], stand_ins, JAX_COMPILATION_CACHE_DIR="gs://b/a b")
    assert " ".join(words(tmp_path / "gcloud.txt")[:-1]) == "compute tpus tpu-vm ssh pod --zone=zone --worker=all"
    assert words(tmp_path / "host.txt") == [*FLAGS, "--coordinator", "auto"]
    assert (result.returncode, result.stdout) == (2, "gs://b/a b\n") and "repeat this command" in result.stderr


def test_a_host_runs_one_job_at_a_time_and_stop_ends_it(launch):
    again = f"bash {SCRIPTS / 'launch_tpu.sh'} pod zone"
    stand_ins = {
        "gcloud": 'last=${!#}; bash -c "${last#--command=}" 9>&-',
        "qwen3vl-env/bin/qwen3vl": f"trap 'echo saved; exit 143' TERM; {again} evaluate; {again} stop; echo missed",
    }
    result = launch("launch_tpu.sh", ["pod", "zone", "evaluate"], stand_ins)
    assert (result.returncode, result.stdout) == (143, "saved\n") and "still running" in result.stderr
    assert launch("launch_tpu.sh", ["pod", "zone", "stop"], {}).returncode == 0


def test_the_commands_of_the_pod_page_run_against_stand_ins(tmp_path, launch):
    examples = re.findall(r"```sh\n(.*?)```", (SCRIPTS.parent / "docs/pods.md").read_text(), re.DOTALL)
    (tmp_path / "scripts").symlink_to(SCRIPTS)
    (tmp_path / "page.sh").write_text("set -e\n" + "".join(examples))
    stand_ins = {
        "gcloud": 'last=${!#}; if [[ $last == *"--coordinator auto" ]]; then bash -c "${last#--command=}"; fi',
        "ssh-add": "",
        "sbatch": 'while [[ $1 == --* ]]; do shift; done; SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=2 "$@"',
        "scontrol": "echo n1",
        "srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_PROCID=0 "$@"',
        "qwen3vl": f"{RECORD}slurm.txt",
        "qwen3vl-env/bin/qwen3vl": f"{RECORD}tpu.txt",
    }
    result = launch(tmp_path / "page.sh", [], stand_ins, SLURM_JOB_NODELIST="n1")
    assert result.returncode == 0, result.stderr
    for name, output in (("tpu.txt", "gs://BUCKET/runs/ocrbench"), ("slurm.txt", "runs/mmstar")):
        command, *flags = words(tmp_path / name)
        assert get_command(app).commands[command].make_context(command, flags).params["output"] == output


def test_the_tpu_launcher_installs_the_checkout_with_its_extras(tmp_path, launch):
    stand_ins = {
        "gcloud": 'last=${!#}; if [[ $4 == scp ]]; then cp "$5" ~; else bash -c "${last#--command=}"; fi',
        "python3": 'mkdir -p "$7/bin" && cp ~/uv "$7/bin"',
        "uv": f"{RECORD}uv.txt",
    }
    assert launch("launch_tpu.sh", ["pod", "zone", "install"], stand_ins).returncode == 0
    assert words(tmp_path / "uv.txt")[-1].endswith("[tpu,eval]")
    with tarfile.open(tmp_path / "qwen3vl.tar.gz") as archive:
        assert {"pyproject.toml", "qwen3vl_jax/cli/evaluate.py"} <= set(archive.getnames())


def test_the_slurm_launcher_numbers_one_process_a_node(tmp_path, launch):
    stand_ins = {
        "scontrol": 'test "$*" = "show hostnames n[1-2]" && printf "n1\\nn2\\n"',
        "srun": 'echo "${@:1:4}"; shift 4; for i in 0 1; do SLURM_PROCID=$i "$@"; done',
        "qwen3vl": f"{RECORD}host$SLURM_PROCID.txt",
    }
    job = {"SLURM_JOB_ID": "123456", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NUM_NODES": "2"}
    assert launch("launch_slurm.sh", FLAGS, stand_ins, **job).stdout.split() == [
        "--nodes=2",
        "--ntasks=2",
        "--kill-on-bad-exit=1",
        "--wait=0",
    ]
    for host in "01":
        joining = ["--coordinator", "n1:23456", "--num-processes", "2", "--process-id", host]
        assert words(tmp_path / f"host{host}.txt") == [*FLAGS, *joining]


@pytest.mark.parametrize("script", ["launch_tpu.sh", "launch_slurm.sh"])
def test_a_launcher_without_arguments_shows_its_usage(launch, script):
    result = launch(script, [], {})
    assert result.returncode == 2 and result.stderr.startswith("Usage: ")
