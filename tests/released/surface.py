"""Describes classes, functions and commands as JSON, and lists the changes that would break their callers."""

import dataclasses
import inspect
import typing
from math import inf

from flax import linen as nn


def describe_signature(function, without=()):
    """Returns the parameters as Python spells them, such as `["question", "*", "images=()", "**sampling"]`."""
    spelt = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in without:
            continue
        if parameter.kind == parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in spelt):
            spelt.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        spelt.append(
            stars
            + parameter.name
            + ("" if parameter.default is parameter.empty else f"={_describe_default(parameter.default)}")
        )
    return spelt


def _describe_default(value):
    if value is None or isinstance(value, int | float | str | tuple):
        return repr(value)
    return getattr(value, "__name__", f"{type(value).__name__}(...)")


def signature_breaks(released, today):
    """Yields each way in which a call that `released` accepted would now fail, or mean something else."""

    def positional(parameters):
        stars = [index for index, text in enumerate(parameters) if text.startswith("*")]
        return [text.partition("=")[0] for text in parameters[: min(stars, default=None)]]

    def defaults(parameters):
        return dict(text.partition("=")[::2] for text in parameters if not text.startswith("*"))

    if positional(today)[: len(positional(released))] != positional(released):
        yield f"the positional parameters were {positional(released)}, and are {positional(today)}"
    if any(text.startswith("**") for text in released) and not any(text.startswith("**") for text in today):
        yield "it takes no other keywords any more"
    before, now = defaults(released), defaults(today)
    for name, default in before.items():
        if name not in now:
            yield f"{name} is gone"
        elif default and now[name] != default:
            yield f"the default of {name} was {default}, and is {now[name] or 'gone'}"
    yield from (f"{name} is new and required" for name, default in now.items() if name not in before and not default)


def describe_object(value, instance=None):
    """Returns each public member's signature, or None for an attribute. The key "()" is the call of `value` itself.

    A dataclass's fields are, in their order, the parameters of that call. `instance` adds what `__init__` sets.
    """
    if not inspect.isclass(value):
        return {"()": describe_signature(value)} if inspect.isfunction(inspect.unwrap(value)) else {}
    if issubclass(value, Exception):
        return {}
    inherited = {name for base in value.__mro__ if not base.__module__.startswith("qwen3vl_jax") for name in vars(base)}
    flax_fields = ("parent", "name") if issubclass(value, nn.Module) else ()
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    members = {"()": describe_signature(value, flax_fields)}
    for name in sorted({*dir(instance or value), *fields} - inherited - set(flax_fields)):
        if not name.startswith("_") or name == "__call__":
            member = getattr(value, name, None)
            members[name] = describe_signature(member) if inspect.isroutine(member) and callable(member) else None
    return members


def object_breaks(released, today):
    for name, signature in released.items():
        if name not in today or (signature is not None and today[name] is None):
            yield f"{name} is gone"
        elif signature is not None:
            yield from (f"{name}: {text}" for text in signature_breaks(signature, today[name]))


def describe_command(command):
    """Describes each spelling of each flag of a typer command. A positional argument's key is its position."""
    described, position, annotations = {}, 0, typing.get_type_hints(command.callback)
    for flag in command.params:
        # Older releases of typer keep a flag's range in its `type`.
        bounds, annotation = getattr(flag, "type", flag), str(annotations[flag.name])
        # A flag that may now be repeated has its default in a sequence.
        default = flag.default[0] if flag.multiple and flag.default else flag.default
        facts = {
            "type": next((name for name in ("bool", "float", "int") if name in annotation), "text"),
            "required": flag.required,
            "default": default if isinstance(default, int | float | str) else None,
            "repeats": flag.multiple,
            "envvar": flag.envvar,
            "min": getattr(bounds, "min", None),
            "max": getattr(bounds, "max", None),
        }
        facts = {name: value for name, value in facts.items() if value is not None and value is not False}
        is_argument = flag.param_type_name == "argument"
        position += is_argument
        described |= dict.fromkeys([f"argument {position}"] if is_argument else flag.opts + flag.secondary_opts, facts)
    return described


def command_breaks(released, today):
    """Yields each way in which a command line that `released` accepted would now fail, or mean something else."""
    for flag, before in released.items():
        if (now := today.get(flag)) is None:
            yield f"{flag} is gone"
            continue
        pinned = ["type", *(["default"] if not before.get("required") else []), *before.keys() & {"repeats", "envvar"}]
        for fact in pinned:
            if before.get(fact) != now.get(fact):
                yield f"the {fact} of {flag} was {before.get(fact)!r}, and is {now.get(fact)!r}"
        if now.get("min", -inf) > before.get("min", -inf) or now.get("max", inf) < before.get("max", inf):
            yield f"{flag} has a narrower range"
    for flag, now in today.items():
        if now.get("required") and not released.get(flag, {}).get("required"):
            yield f"{flag} is newly required"
