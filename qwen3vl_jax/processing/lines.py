"""The lines of a data file, for evaluation and fine-tuning alike."""

import json
from collections.abc import Iterator
from typing import IO, Any

from qwen3vl_jax.config import not_utf8
from qwen3vl_jax.errors import InputError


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
