"""`chat`, and the flags with which it, `generate` and the jobs shape a prompt."""

import io
import json
import shutil
from itertools import islice

import pytest

from qwen3vl_jax.api import Model
from qwen3vl_jax.engine.engine import Engine
from tests.cases import picture
from tests.command_line import main
from tests.processing.samples import noise, write_video
from tests.tokenizer import write_successor_template


@pytest.fixture
def folder(checkpoint, tmp_path):
    write_successor_template(shutil.copytree(checkpoint(), tmp_path / "model"), "3.8")
    return tmp_path / "model"


@pytest.fixture
def asked(monkeypatch):
    """The prompt, the sampling and the completion of every request."""
    requests, add = [], Engine.add

    def recording(engine, prompt, sampling, *more, **keywords):
        completions = add(engine, prompt, sampling, *more, **keywords)
        requests.append((engine.tokenizer.decode(prompt.token_ids), sampling, completions[0]))
        return completions

    monkeypatch.setattr(Engine, "add", recording)
    return requests


@pytest.fixture
def run(loaded, folder, monkeypatch, capsys, tmp_path):
    """Runs a command with the shared engine, and with `typed` as a pipe on its standard input."""
    monkeypatch.chdir(tmp_path)
    engine = loaded(prefill_chunk=32).engine
    for name in ("qwen3vl_jax.api.load", "qwen3vl_jax.jobs.job_runner.load"):
        monkeypatch.setattr(name, lambda *_, processor, **__: Model(processor, engine))

    def command(name, *arguments, typed=""):
        data = typed if isinstance(typed, bytes) else typed.encode()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
        small = ["--mesh", "tensor=1", "--max-model-len", 1024, "--max-new-tokens", 6]
        with pytest.raises(SystemExit) as ended:
            main([name, "--model", folder, *small, *arguments])
        return ended.value.code, *capsys.readouterr()

    return command


PLAIN = ["--temperature", 0, "--reasoning", "off"]


def test_a_chat_remembers_from_the_cache_until_it_is_reset_and_prints_only_answers(run, asked, tmp_path):
    picture(1, 64, 96).save(tmp_path / "my photo.png")
    typed = "/image 'my photo.png'\nWhat?\n\nWhy?\n/reset\n/usr/bin?\n/exit\nUnread\n"
    status, out, _ = run("chat", *PLAIN, "--system", "Be brief.", typed=typed)
    prompts, _, completions = zip(*asked, strict=True)
    assert (status, out) == (0, "".join(f"{completion.text}\n" for completion in completions))
    assert len(prompts) == 3 and all(prompt.startswith("system\nBe brief.") for prompt in prompts)
    assert prompts[1].startswith(prompts[0] + completions[0].text.strip()) and "What?" not in prompts[2]
    assert completions[1].cached_tokens > len(completions[0].prompt_token_ids) - 16


def test_a_bad_line_costs_one_error_and_nothing_else(run, asked, tmp_path):
    (tmp_path / "notes.png").write_text("No image")
    bad = [b"/image gone.png", b"/video gone.mp4", b"/image notes.png", b"/image", b"/imgae a", b"x" * 2000]
    status, _, err = run("chat", *PLAIN, typed=b"\n".join([b"Hi", *bad, b"Why?"]))
    with_errors = [prompt for prompt, *_ in asked]
    assert (status, err.count("Error: "), err.count("gone."), err.count("notes.png")) == (0, len(bad), 2, 1)
    run("chat", *PLAIN, typed="Hi\r\nWhy?\r\n".encode("utf-8-sig"))
    assert [prompt for prompt, *_ in asked] == with_errors * 2


def test_ctrl_c_stops_an_answer_and_the_chat_keeps_what_was_said(run, asked, monkeypatch):
    def interrupted(deltas):
        monkeypatch.setattr("qwen3vl_jax.cli.chat.printing", iter)
        yield from islice(deltas, 3)
        raise KeyboardInterrupt

    monkeypatch.setattr("qwen3vl_jax.cli.chat.printing", interrupted)
    assert run("chat", *PLAIN, typed="Hi\nWhy?\n")[0] == 0
    (first, _, stopped), (second, _, whole) = asked
    assert (len(stopped.token_ids), len(whole.token_ids)) == (3, 6) and second.startswith(first)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_generate_takes_a_system_message_and_a_prompt_from_standard_input(run, asked, encoding):
    flags = ["--system", "Be brief.", "--prompt", "-", "--chat-template-kwargs", '{"reasoning_effort": "low"}']
    assert run("generate", *flags, typed="Café\r\nWhy?\r\n".encode(encoding))[0] == 0
    assert asked[0][0] == "system\nEffort: low\n\nBe brief.\nuser\nCafé\nWhy?\nassistant\n<think>\n"


@pytest.mark.parametrize("command", [["chat"], ["generate", "--prompt", "-"]])
@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_standard_input_in_another_encoding_is_refused(run, asked, command, encoding):
    status, _, err = run(*command, typed="Café\nWhy?\n".encode(encoding))
    assert status == 2 and "not UTF-8" in err and not asked


def test_max_frames_limits_a_video_in_both_commands(run, asked, tmp_path):
    write_video(tmp_path / "clip.mp4", noise(16, 64, 64), rate=2)
    run("generate", *PLAIN, "--video", "clip.mp4", "--prompt", "What?", "--max-frames", 4)
    run("chat", *PLAIN, "--max-frames", 4, typed="/video clip.mp4\nWhat?")
    assert [prompt.count("seconds") for prompt, *_ in asked] == [2, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "-"], "which is empty"),
        (["--prompt", "a", "--chat-template-kwargs", "{a: 1}"], "takes a JSON object"),
        (["--prompt", "a", "--reasoning", "on", "--chat-template-kwargs", '{"enable_thinking": false}'], "disagree"),
    ],
)
def test_bad_input_is_refused(run, flags, message):
    status, _, err = run("generate", *flags)
    assert status == 2 and message in err


@pytest.mark.parametrize("job", ["batch", "evaluate"])
def test_a_job_records_its_variables_and_a_row_overrides_them(run, asked, tmp_path, job):
    row = {"messages": [{"role": "user", "content": "Hi"}]}
    rows = [row, row | {"chat_template_kwargs": {"enable_thinking": True}}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = [job, "--data", "rows.jsonl", "--output", "run"]
    assert run(*flags, "--reasoning", "off")[0] == 0
    lines = (tmp_path / "run/predictions.jsonl").read_text().splitlines()
    assert ["reasoning" in json.loads(line) for line in lines] == [False, True]
    if job == "evaluate":
        assert {prompt.endswith("<think>\n"): sampling.top_p for prompt, sampling, _ in asked} == {
            False: 0.8,
            True: 0.95,
        }
    status, _, err = run(*flags)
    assert status == 2 and "chat_template_kwargs" in err
    assert run(*flags, "--chat-template-kwargs", '{"enable_thinking": false}')[0] == 0 and len(asked) == 2
