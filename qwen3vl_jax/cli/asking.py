"""What `generate` and `chat` share: reading standard input, loading one replica, and printing an answer."""

import io
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from qwen3vl_jax.cli.help import media_option
from qwen3vl_jax.cli.shared_flags import ModelFlags
from qwen3vl_jax.cli.terminal import stderr
from qwen3vl_jax.errors import InputError

if TYPE_CHECKING:
    from qwen3vl_jax.api import Model
    from qwen3vl_jax.engine.request import Delta, Generation
    from qwen3vl_jax.processing import Processor

System = Annotated[str | None, Option(help="The system message.")]
NumFrames = Annotated[int | None, media_option(help="Frames to sample from each video, instead of --fps.")]


def input_lines() -> Iterator[str]:
    """Yields the lines of standard input as they come."""
    try:
        yield from io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("Standard input is not UTF-8. Convert it to UTF-8.") from None


def load_replica(flags: ModelFlags, revision: str | None, processor: "Processor") -> "Model":
    """Loads the model on one replica of the mesh, which is all that one question at a time can use."""
    from qwen3vl_jax.sharding import parse_mesh

    flags.start_jax()
    mesh = parse_mesh(flags.mesh) | {"data": 1} if flags.mesh else None
    return flags.load(revision=revision, processor=processor, mesh=mesh)


def printing(deltas: Iterable["Delta"]) -> Iterator["Delta"]:
    """Prints each delta and passes it on. Reasoning goes to standard error, so standard output holds only answers."""
    thinking = False
    for delta in deltas:
        print(delta.reasoning, end="\n\n" if thinking and delta.text else "", file=sys.stderr, flush=True)
        print(delta.text, end="", flush=True)
        thinking = not delta.text and (thinking or bool(delta.reasoning))
        yield delta


def report_truncation(completion: "Generation", reasoning_budget: int | None) -> None:
    if completion.reasoning_was_cut:
        stderr.print(f"The reasoning was cut off after {reasoning_budget} tokens.")
    if completion.finish_reason == "length":
        stderr.print(f"The completion was cut off after {len(completion.token_ids)} tokens.")
    if completion.finish_reason == "loop":
        stderr.print(f"The completion kept repeating itself, and was stopped after {len(completion.token_ids)} tokens.")
