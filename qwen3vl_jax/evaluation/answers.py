"""Finds the answer in a response. Where the response leaves it open, the result is None: nothing is guessed."""

import re
from collections.abc import Mapping

NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"

_STATEMENT = r"(?i:\b(?:answer|correct (?:option|choice))(?: to [^\n.:]{1,40}?)?(?: is| would be| should be|\s*[:=]))"
_CUE = rf"(?:{_STATEMENT}|答案[是为:\uff1a]|\\boxed|<answer>)"
_WRAPPING = r"(?:[\s:\uff1a(\[{$\"']|\\(?:text|textbf|mathrm|mathbf|boxed)\b|\\[(\[]|(?i:option|choice)\b)*"


def choice(response: str, options: Mapping[str, str]) -> str | None:
    """The letter last stated as the answer, else the only letter named, else the only option quoted."""
    text = _plain(response)
    letter = f"[{''.join(options)}]"
    if whole := re.fullmatch(rf"\W*({letter})\W*", text, re.IGNORECASE | re.ASCII):
        return whole[1].upper()
    for stated in reversed(list(re.finditer(rf"{_CUE}{_WRAPPING}({letter})(?![A-Za-z0-9'])", text))):
        rest = text[stated.end() : stated.end() + 200]
        if re.match(rf"\)?(?:(?:,? or |/)\(?{letter}\b|(?:,? and |, )\(?{letter}\)?(?:[.,\n]|$| and ))", rest):
            return None
        if not _is_word(stated[1], rest, options):
            return stated[1]

    words = re.sub(r"[.()\[\],:;!#{}]", " ", text).split()
    named = options.keys() & words
    if leading := re.match(rf"\(?({letter})(?:[.):]\s|\s*\n)", text):
        # A response may open with its answer and then discuss the others, but not if it only lists the options.
        listed = re.findall(rf"(?m)^\(?({letter})[.):]\s", text) + re.findall(rf"\(({letter})\)", text.split("\n")[0])
        return None if set(listed) - {leading[1]} else leading[1]
    if len(named) == 1:
        (only,) = named
        # As in Qwen's rule, an A in a sentence may be the article.
        is_marked = only not in "AI" or len(words) == 1 or re.search(rf"\({only}\)|(?i:option|choice) {only}\b", text)
        if is_marked and not re.search(rf"(?:\bnot|n't)(?: be)? (?:option )?\(?{only}\b", text):
            return only
    return _quoted(text, options)


def _is_word(letter: str, rest: str, options: Mapping[str, str]) -> bool:
    """Such as the A of "the answer is A cat"."""
    follows = re.match(r" (?!because|since|as\b|which)[a-z]", rest)
    return letter in "AI" and bool(follows) and not normal(rest).startswith(normal(options[letter]))


def _quoted(text: str, options: Mapping[str, str]) -> str | None:
    text = normal(text)
    wanted = {letter: normal(option) for letter, option in options.items() if normal(option)}
    found = [letter for letter, option in wanted.items() if option == text]
    # Whole words and numbers only, or "no" would be found in "cannot", and 5 in 2.5.
    found = found or [
        letter
        for letter, option in wanted.items()
        if re.search(rf"(?<![\w.-]){re.escape(option)}(?!\w|[.,]\d)", text) and option not in ("a", "i")
    ]
    return found[0] if len(found) == 1 else None


def number(response: str) -> float | None:
    """The number last stated as the answer, else the last one in bold, else the only one of the last line."""
    text = _plain(response)
    if cues := list(re.finditer(_CUE, text)):
        stated = text[cues[-1].end() :].lstrip(": \n$").split("\n")[0]
        if found := _numbers(re.split(r"\.\s", stated)[0].rpartition("=")[2]):
            return found[0]
    last_line = response.strip().rpartition("\n")[2]
    for part in (*re.findall(r"\*\*(.+?)\*\*", last_line)[-1:], last_line, last_line.rpartition("=")[2]):
        if len(distinct := set(_numbers(_plain(part)))) == 1:
            return distinct.pop()
    return None


def _numbers(text: str) -> list[float]:
    text = re.sub(r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}", r"\1/\2", text.replace("{,}", ","))
    values = []
    for top, bottom in re.findall(rf"(?<![\w^.])({NUMBER})(?:/({NUMBER}))?", text, re.ASCII):
        value, divisor = (float(each.replace(",", "")) for each in (top, bottom or "1"))
        if divisor and abs(value / divisor) < 1e300:
            values.append(value / divisor)
    return values


def number_list(response: str) -> list[float] | None:
    lists = re.findall(r"\[([-\d\s.,]*\d[\s.]*)\]", response)
    return _numbers(lists[-1].replace(",", " ")) if lists else None


def box(response: str) -> list[float] | None:
    """The first four numbers in brackets, with the corners in order and inside the picture."""
    found = re.search(r"\[\s*" + r"[\s,]+".join([r'"?(-?\d+(?:\.\d+)?)"?'] * 4) + r"\s*\]", response)
    if not found:
        return None
    x1, y1, x2, y2 = (min(max(float(value), 0), 1000) for value in found.groups())
    return [min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)]


def conclusions(response: str) -> list[str]:
    """MMMU's rule for open questions: each line's end after a word that may lead to an answer, else everything."""
    lines = response.strip().strip(".").lower().split("\n")
    cues = "could be |so |is |thus |therefore |final |answer |result "
    splits = [re.split(cues + "|=" * (place == len(lines)), line) for place, line in enumerate(lines, 1)]
    ends = [parts[-1].strip() for parts in splits if len(parts) > 1]
    return [end for end in ends if end.strip(":,.!?;'")] or ["\n".join(lines)]


def stated(response: str) -> str:
    """What follows the last "the answer is", else everything."""
    return re.split(_STATEMENT, _plain(response))[-1].lstrip(": \n")


def normal(text: str) -> str:
    """Without letter case, extra spaces or a full stop."""
    return " ".join(text.lower().split()).rstrip(".")


def _plain(response: str) -> str:
    return re.sub(r"[*`]", "", response).replace("\u2212", "-").strip()
