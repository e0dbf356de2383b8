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
BATCH = ["batch", "--data", "gs://b/*.pdf", "--prompt", FLAGS[4] + " -- ü $HOME \\", "--per-page"]
CREATE = ["--accelerator-type=v6e-16", "--description=it's $(touch pwned)", "--spot"]
# The file `state` holds the slice's state. Each call but `list` takes a line of `script`: its exit status, and the
# states that the next lists show. Like the service, it refuses to create a slice twice or reach one that is not ready.
CLOUD = r"""
read -r state later < state
if [[ $4 == list ]]; then
  [[ -z $later ]] || echo "$later" > state
  [[ $state == DENIED ]] && exit 1
  printf 'pod-2\tPREEMPTED\n'
  [[ $state == MISSING ]] || printf 'pod\t%s\n' "$state"
  exit 0
fi
last=${!#} call=$4
[[ $call == ssh ]] && { [[ $last == *"--coordinator auto" ]] && call=job || call=install; }
echo $call >> calls
case $call/$state in
  create/MISSING) printf "%s\0" "$@" > create.txt ;;
  delete/PREEMPTED | delete/TERMINATED) [[ $last == --quiet ]] && echo MISSING > state; exit ;;
  scp/READY) exit 0 ;;
  job/READY) bash -c "${last#--command=}" ;;
  install/READY) ;;
  *) exit 98 ;;
esac
read -r status states < <(sed -n "$(grep -c -v 'scp\|delete' calls)p" script)
echo "$states" > state
exit "$status"
"""


@pytest.fixture
def launch(tmp_path):
    # The machine's own gcloud must never be reached.
    (tmp_path / "gcloud").write_text("#!/bin/sh\nexit 99\n")
    (tmp_path / "gcloud").chmod(0o755)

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


@pytest.mark.parametrize("flags", [FLAGS, BATCH])
def test_the_tpu_launcher_hands_every_host_the_flags_unchanged(tmp_path, launch, flags):
    stand_ins = {
        "gcloud": f'{RECORD}gcloud.txt; last=${{!#}}; bash -c "${{last#--command=}}"',
        "qwen3vl-env/bin/qwen3vl": f'{RECORD}host.txt; echo "$JAX_COMPILATION_CACHE_DIR"; exit 2',
    }
    result = launch("launch_tpu.sh", ["pod", "zone", *flags], stand_ins, JAX_COMPILATION_CACHE_DIR="gs://b/a b")
    assert " ".join(words(tmp_path / "gcloud.txt")[:-1]) == "compute tpus tpu-vm ssh pod --zone=zone --worker=all"
    assert words(tmp_path / "host.txt") == [*flags, "--coordinator", "auto"]
    assert (result.returncode, result.stdout) == (2, "gs://b/a b\n") and "repeat this command" in result.stderr


@pytest.fixture
def recreating(tmp_path, launch):
    """Runs `--recreate` against `CLOUD`. Returns the exit status, the calls but for `list`, and the messages."""

    def run(state, *script, attempts=3):
        (tmp_path / "state").write_text(state + "\n")
        (tmp_path / "script").write_text("\n".join(script) + "\n")
        (tmp_path / "calls").touch()
        stand_ins = {"gcloud": CLOUD, "sleep": "", "tar": "", "qwen3vl-env/bin/qwen3vl": f"{RECORD}host.txt"}
        arguments = ["pod", "zone", "--recreate", str(attempts), *CREATE, "--", *BATCH]
        result = launch("launch_tpu.sh", arguments, stand_ins)
        return result.returncode, " ".join((tmp_path / "calls").read_text().split()), result.stderr

    return run


def test_a_preempted_slice_is_created_again_and_the_job_goes_on(tmp_path, recreating):
    # The job is preempted, which the state shows late. Then the zone is full. Then the installation is cut off.
    script = ["255 READY DENIED PREEMPTED", "1 MISSING", "0 READY", "255 TERMINATED", "0 READY", "0 READY", "0 READY"]
    status, calls, messages = recreating("READY", *script)
    assert (status, calls) == (0, "job delete create create scp install delete create scp install job"), messages
    assert words(tmp_path / "create.txt") == ["compute", "tpus", "tpu-vm", "create", "pod", "--zone=zone", *CREATE]
    assert words(tmp_path / "host.txt") == [*BATCH, "--coordinator", "auto"] and not (tmp_path / "pwned").exists()


@pytest.mark.parametrize(("state", "first"), [("MISSING", ""), ("PREEMPTED", "delete ")])
def test_a_slice_that_is_not_there_at_the_start_is_created(recreating, state, first):
    assert recreating(state, *["0 READY"] * 3)[:2] == (0, f"{first}create scp install job")


@pytest.mark.parametrize("ending", ["2 READY", "143 READY", "255 DELETING", "255 MISSING", "255 STOPPED", "1 DENIED"])
def test_a_job_that_failed_or_was_ended_by_its_owner_is_not_started_again(recreating, ending):
    status, calls, messages = recreating("READY", ending)
    assert (status, calls) == (int(ending.split()[0]), "job") and "was not preempted" in messages


def test_a_failed_installation_does_not_start_the_job(recreating):
    assert recreating("MISSING", "0 READY", "7 READY")[:2] == (7, "create scp install")


@pytest.mark.parametrize(
    ("script", "calls"),
    [
        (["1 MISSING"] * 9, "create create"),
        (["0 READY", "0 READY", "255 PREEMPTED"] * 9, "create scp install job delete create scp install job"),
    ],
)
def test_the_attempts_to_create_a_slice_are_bounded(recreating, script, calls):
    status, made, messages = recreating("MISSING", *script, attempts=2)
    assert (status, made) == (1, calls) and "Giving up after 2" in messages


@pytest.mark.parametrize(("state", "expected"), [("MISSING", (2, "create")), ("DENIED", (1, ""))])
def test_a_wrong_flag_or_an_expired_login_ends_the_launcher_at_once(recreating, state, expected):
    assert recreating(state, "2 MISSING")[:2] == expected


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "x --spot -- batch",
        "a[$(touch${IFS}pwned)] --spot -- batch",
        "3 -- batch",
        "3 --spot batch",
        "3 --spot -- stop",
    ],
)
def test_recreate_needs_a_count_the_slices_flags_and_a_job(launch, arguments):
    result = launch("launch_tpu.sh", ["pod", "zone", "--recreate", *arguments.split()], {})
    assert result.returncode == 2 and result.stderr.startswith("Usage: ")


def test_a_host_runs_one_job_at_a_time_and_stop_ends_it(launch):
    again = f"bash {SCRIPTS / 'launch_tpu.sh'} pod zone"
    stand_ins = {
        "gcloud": 'last=${!#}; bash -c "${last#--command=}" 9>&-',
        "qwen3vl-env/bin/qwen3vl": f"trap 'echo saved; exit 143' TERM; {again} evaluate; {again} stop; echo missed",
    }
    result = launch("launch_tpu.sh", ["pod", "zone", "evaluate"], stand_ins)
    assert (result.returncode, result.stdout) == (143, "saved\n") and "still running" in result.stderr
    assert launch("launch_tpu.sh", ["pod", "zone", "stop"], {}).returncode == 0


def test_the_commands_of_the_accelerators_page_run_against_stand_ins(tmp_path, launch):
    examples = re.findall(r"```sh\n(.*?)```", (SCRIPTS.parent / "docs/accelerators.md").read_text(), re.DOTALL)
    (tmp_path / "scripts").symlink_to(SCRIPTS)
    (tmp_path / "page.sh").write_text("set -e\n" + "".join(examples))
    stand_ins = {
        "gcloud": 'last=${!#}; if [[ $last == *"--coordinator auto" ]]; then bash -c "${last#--command=}"; fi',
        **dict.fromkeys(("ssh-add", "docker", "kubectl"), ""),
        "sbatch": 'while [[ $1 == --* ]]; do shift; done; SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=2 "$@"',
        "scontrol": "echo n1",
        "srun": 'while [[ $1 == --* ]]; do shift; done; SLURM_PROCID=0 "$@"',
        **dict.fromkeys(("qwen3vl", "qwen3vl-env/bin/qwen3vl"), f"echo >> calls; {RECORD}$(grep -c '' calls).txt"),
    }
    result = launch(tmp_path / "page.sh", [], stand_ins, SLURM_JOB_NODELIST="n1")
    assert result.returncode == 0, result.stderr
    calls = [words(path) for path in sorted(tmp_path.glob("*.txt"))]
    parsed = [get_command(app).commands[command].make_context(command, flags).params for command, *flags in calls]
    assert [command for command, *_ in calls] == [*["plan"] * 3, "doctor", "convert", "plan", *["evaluate"] * 3]
    outputs = [launched["output"] for launched in parsed if launched.get("coordinator")]
    assert outputs == ["gs://BUCKET/runs/ocrbench-235b", "gs://BUCKET/runs/ocrbench", "runs/mmstar"]


def test_the_tpu_launcher_installs_the_checkout_with_its_extras(tmp_path, launch):
    stand_ins = {
        "gcloud": 'last=${!#}; if [[ $4 == scp ]]; then cp "$5" ~; else bash -c "${last#--command=}"; fi',
        "python3": 'mkdir -p "$7/bin" && cp ~/uv "$7/bin"',
        "uv": f"{RECORD}uv.txt",
    }
    assert launch("launch_tpu.sh", ["pod", "zone", "install"], stand_ins).returncode == 0
    assert words(tmp_path / "uv.txt")[-1].endswith("[tpu,eval,serve]")
    with tarfile.open(tmp_path / "qwen3vl.tar.gz") as archive:
        assert {"pyproject.toml", "qwen3vl_jax/cli/evaluate.py"} <= set(archive.getnames())


@pytest.mark.parametrize("flags", [FLAGS, BATCH])
def test_the_slurm_launcher_numbers_one_process_a_node(tmp_path, launch, flags):
    stand_ins = {
        "scontrol": 'test "$*" = "show hostnames n[1-2]" && printf "n1\\nn2\\n"',
        "srun": 'echo "${@:1:4}"; shift 4; for i in 0 1; do SLURM_PROCID=$i "$@"; done',
        "qwen3vl": f"{RECORD}host$SLURM_PROCID.txt",
    }
    job = {"SLURM_JOB_ID": "123456", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NUM_NODES": "2"}
    assert launch("launch_slurm.sh", flags, stand_ins, **job).stdout.split() == [
        "--nodes=2",
        "--ntasks=2",
        "--kill-on-bad-exit=1",
        "--wait=0",
    ]
    for host in "01":
        joining = ["--coordinator", "n1:23456", "--num-processes", "2", "--process-id", host]
        assert words(tmp_path / f"host{host}.txt") == [*flags, *joining]


@pytest.mark.parametrize("script", ["launch_tpu.sh", "launch_slurm.sh"])
def test_a_launcher_without_arguments_shows_its_usage(launch, script):
    result = launch(script, [], {})
    assert result.returncode == 2 and result.stderr.startswith("Usage: ")
