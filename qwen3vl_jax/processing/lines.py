"""The lines of a data file, for evaluation and fine-tuning alike."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from etils.epath import Path

from qwen3vl_jax.config import not_utf8
from qwen3vl_jax.errors import InputError


@contextmanager
def open_data(path: Path, faults: tuple[type[Exception], ...] = (OSError,)) -> Iterator[IO[bytes]]:
    """A failure to open it, or one of `faults` while it is open, is an InputError that names it."""

    def refusal(error: Exception) -> InputError:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        return InputError(f"Cannot read {path}: {reason}. Check the path, or fetch the file again.")

    try:
        raw: Any = path.open("rb")
    except Exception as error:  # A bucket's client raises its own errors, and ImportError if it is not installed.
        raise refusal(error) from None
    try:
        # For each line, a bucket's own `readline` reads five megabytes and seeks back.
        with raw, io.BufferedReader(raw, 2**16) if isinstance(raw, io.IOBase) else raw as stream:  # type: ignore[type-var]
            yield stream
    except faults as error:
        raise refusal(error) from None


def text_lines(stream: IO[bytes], name: object) -> Iterator[str]:
    """Reads no further than the line that it yields, so `stream.tell()` is where the next one begins."""
    for number, line in enumerate(iter(stream.readline, b""), 1):
        try:
            yield line.decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise InputError(not_utf8(name, error, number)) from None


def json_row(line: str) -> dict[str, Any]:
    """With its keys in lower case. A bare list is taken for messages."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        advice = "Write one object a line" + (", as `jq -c '.[]' FILE` does" if line.strip() == "[" else "")
        raise InputError(f"It is not valid JSON ({getattr(error, 'msg', error)}). {advice}.") from None
    return {key.lower(): value for key, value in row.items()} if isinstance(row, dict) else {"messages": row}
