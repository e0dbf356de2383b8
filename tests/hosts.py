"""Commands that join each other on this machine, as the hosts of a pod would."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.command_line import overridden

ROOT = Path(__file__).parents[1]


def start_hosts(script, *each_hosts_flags, variables=None):
    """Starts a process of one device for each list of flags. Standard error goes with standard output.

    `script` is a name in scripts/, or a whole path. `variables` are added to each process's environment.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        joining = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-processes", len(each_hosts_flags)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    environment |= variables or {}
    processes = []
    for index, flags in enumerate(each_hosts_flags):
        command = [sys.executable, ROOT / "scripts" / script, *overridden(flags)]
        command += [*joining, "--process-id", index] if len(each_hosts_flags) > 1 else []
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(list(map(str, command)), env=environment, **output))
    return processes


def wait_for_hosts(processes, timeout=600):
    """Returns what each host printed. If one does not end in time, all are killed."""
    try:
        return [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def run_hosts(script, *each_hosts_flags, variables=None, status=0, timeout=600):
    """Returns what each host printed, once all have ended with this status."""
    processes = start_hosts(script, *each_hosts_flags, variables=variables)
    printed = wait_for_hosts(processes, timeout)
    assert [process.returncode for process in processes] == [status] * len(processes), "\n".join(printed)
    return printed
