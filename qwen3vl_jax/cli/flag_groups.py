"""Lets a command take a dataclass of flags, such as `ModelFlags`, as one parameter."""

import functools
import inspect
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Annotated, Any, get_args

from qwen3vl_jax.cli.terminal import stderr


class Ignoring(tuple[str, ...]):
    """Names the fields of a group that a command ignores: `Annotated[ModelFlags, Ignoring(["adapter"])]`.

    Those flags are hidden from `--help`. They are accepted with a warning, since scripts share flags between commands.
    """


def warn_ignored(command: str, *groups: Any, only: Collection[str] | None = None) -> None:
    """Warns that a command ignores the flags that were given in `groups`, or `only` those of these names."""
    given = [field.name for group in groups for field in fields(group) if getattr(group, field.name) != field.default]
    if ignored := [f"--{name.replace('_', '-')}" for name in given if only is None or name in only]:
        stderr.print(f"Warning: {command} ignores {', '.join(ignored)}.")


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Presents the fields of each dataclass parameter to typer as flags, and passes the dataclass to the command.

    A parameter of the command replaces the field of the same name, which keeps its default.
    """
    signature = inspect.signature(command)
    groups: dict[str, tuple[type, Ignoring]] = {}
    for name, parameter in signature.parameters.items():
        group, *markers = get_args(parameter.annotation) or [parameter.annotation]
        if isinstance(group, type) and is_dataclass(group):
            groups[name] = group, markers[0] if markers else Ignoring()
    flags = [flag for name, flag in signature.parameters.items() if name not in groups]
    replaced = {flag.name for flag in flags}
    for group, ignored in groups.values():
        flags += [
            _hidden(flag) if name in ignored else flag
            for name, flag in inspect.signature(group).parameters.items()
            if name not in replaced
        ]

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, (group, ignored) in groups.items():
            values[name] = group(
                **{field.name: values.pop(field.name) for field in fields(group) if field.name not in replaced}
            )
            warn_ignored(command.__name__, values[name], only=ignored)
        command(**values)

    wrapper.__signature__ = signature.replace(parameters=[flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return wrapper


def _hidden(flag: inspect.Parameter) -> inspect.Parameter:
    value_type, shared_option = get_args(flag.annotation)
    option = copy(shared_option)
    option.hidden = True
    return flag.replace(annotation=Annotated[value_type, option])
