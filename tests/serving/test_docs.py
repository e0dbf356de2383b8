"""The examples of docs/serving.md, but for those of `test_clients.py`."""

import re
import shlex
from pathlib import Path

import pytest

from tests.cases import picture
from tests.command_line import main

PAGE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()


def test_the_python_examples_get_an_answer_and_run_an_agent(server, tmp_path, monkeypatch, capsys):
    example = "".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    picture(1, 64, 96).save("photo.jpg")
    names = {}
    exec(example.replace("http://127.0.0.1:8000", server.url), names)
    names["client"].close()
    assert names["completion"].usage.completion_tokens > 0
    assert capsys.readouterr().out.startswith(names["completion"].choices[0].message.content + "\nscroll {")
    assert [message["role"] for message in names["messages"][::2]] == ["user", "tool", "tool"]


def test_the_commands_load_their_replicas_on_devices_of_their_own(checkpoint, monkeypatch):
    devices = []

    def load_only(settings, load, tell):
        devices.append([[device.id for device in replica.engine.steps.mesh.local_devices] for replica in load()])
        return True

    monkeypatch.setattr("qwen3vl_jax.serving.server.run", load_only)
    # The command sets this unless it is set, and it should not outlive the test.
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.75")
    for command in re.findall(r"^qwen3vl (serve .*)", PAGE, re.MULTILINE):
        with pytest.raises(SystemExit, match="0"):
            main(
                [*shlex.split(command), "--model", str(checkpoint()), "--max-model-len", "1024", "--max-num-seqs", "4"]
            )
    assert devices == [[[0, 1]], [[0, 1], [2, 3]]]
