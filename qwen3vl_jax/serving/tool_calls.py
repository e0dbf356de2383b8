"""Takes the tool calls out of an answer as it is written."""

import json
import re
from typing import NamedTuple

OPEN, CLOSE = "<tool_call>", "</tool_call>"

# Up to the first closing tag that is not inside a JSON string.
_CALL = re.compile(rf'{OPEN}((?:[^"<]++|"(?:[^"\\]++|\\.)*+"|(?!{CLOSE})<)*+){CLOSE}', re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


class CallParser:
    """However the answer is split, the same text and calls come out.

    A call is released only when it is whole, so one that is cut off or malformed can still be given as text.
    White space beside a call is the template's layout, and is dropped.
    """

    def __init__(self) -> None:
        self._held = ""
        self._space = ""
        self._after_call = False

    def push(self, text: str, final: bool = False) -> tuple[str, list[Call]]:
        in_call = self._held.startswith(OPEN)
        self._held += text
        if in_call and not final and ">" not in text:
            return "", []
        released, calls = "", list[Call]()
        while (start := self._held.find(OPEN)) >= 0:
            released += self._release(start)
            match = _CALL.match(self._held)
            if not match and not final:
                return released, calls
            # A reply may end, or meet a stop string, just before the closing tag.
            end, inside = (match.end(), match[1]) if match else (len(self._held), self._held[len(OPEN) :])
            if call := _read(inside):
                calls.append(call)
                self._held, self._space, self._after_call = self._held[end:], "", True
            else:
                released += self._release(end)
        start = self._held.rfind("<")
        may_open = not final and start >= 0 and OPEN.startswith(self._held[start:])
        released += self._release(start if may_open else len(self._held))
        return released + (self._space if final else ""), calls

    def _release(self, end: int) -> str:
        text, self._held = self._space + self._held[:end], self._held[end:]
        if self._after_call:
            text = text.lstrip()
            self._after_call = not text
        kept = text.rstrip()
        self._space = text[len(kept) :]
        return kept


def _read(text: str) -> Call | None:
    try:
        # Models put real line breaks in strings, and sometimes quote the whole of the arguments.
        call = json.loads(text, strict=False)
        name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments, strict=False)
        if isinstance(name, str) and isinstance(arguments, dict):
            return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    return None
