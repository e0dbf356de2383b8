"""`qwen3vl plan`: what a model needs of a slice, from its config.json alone."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from qwen3vl_jax.cli.options import ModelFlags, keep_off_devices, warn_unused
from qwen3vl_jax.errors import SetupError

if TYPE_CHECKING:
    from qwen3vl_jax.planning.plan import Plan
    from qwen3vl_jax.planning.slices import Slice


def plan(
    flags: ModelFlags,
    topology: Annotated[str | None, Option(help="A slice such as v6e-32 or h100-8, or a chip such as v6e.")] = None,
    compile: Annotated[bool, Option("--compile", help="Compile the real steps, and report their memory.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one object for each slice.")] = False,
) -> None:
    """Tell whether a model fits a slice, or find the smallest that would do. --model may be a size, such as 32B."""
    plan_for = planner(flags)
    from qwen3vl_jax.planning.plan import compile_plan, planned_steps
    from qwen3vl_jax.planning.slices import CHIPS, find_slices

    def smallest(family: str) -> "Plan | None":
        plans = (plan_for(each, None) for each in find_slices(family))
        return next((each for each in plans if each.obstacle is None), None)

    summaries, families = [], [name for name, chip in CHIPS.items() if chip.platform == "tpu" or not compile]
    for name in [topology] if topology else families:
        slices = find_slices(name)
        if flags.mesh and len(slices) > 1:
            raise SetupError("--mesh needs a whole slice's name, such as --topology v6e-32.")
        found = (len(slices) > 1 and smallest(name)) or plan_for(slices[-1], flags.mesh)
        if compile and found.sizes:
            found = compile_plan(found, planned_steps(found))
        other = smallest(slices[0].family) if found.sizes is None else None
        summaries.append(found.summary() | {"smallest_that_fits": other and str(other.slice)})
    print("\n".join(map(json.dumps, summaries)) if as_json else _table(summaries))


def planner(flags: ModelFlags) -> "Callable[[Slice, str | None], Plan]":
    """A function of a slice and perhaps a mesh. Call this before jax is imported."""
    warn_unused("planning", flags, used={*flags.settings, "model"} - {"kernels"})
    keep_off_devices()
    from qwen3vl_jax.checkpoint.stored import named_dtype
    from qwen3vl_jax.engine.sizes import Limits
    from qwen3vl_jax.planning.plan import make_plan
    from qwen3vl_jax.sharding import parse_mesh

    config, quantisation = flags.architecture()
    dtype, limits = named_dtype(flags.dtype.replace("auto", "bfloat16")), Limits(**flags.limits)
    return lambda slice, mesh: make_plan(config, slice, parse_mesh(mesh) if mesh else None, dtype, limits, quantisation)


def _table(summaries: list[dict[str, Any]]) -> str:
    from qwen3vl_jax.sharding import format_mesh

    header = [
        "slice",
        "mesh",
        "weights GiB",
        "cache GiB",
        "temporaries GiB",
        "cached tokens",
        "context",
        "decode floor ms",
    ]
    rows, notes = [header, ["---"] * len(header)], ["GiB are per device. Nothing was run."]
    for each in summaries:
        temporaries = max((program["temporary_bytes"] for program in each["programs"].values()), default=None)
        sizes = each["weight_bytes_per_device"], each["kv_cache_bytes_per_device"], temporaries
        rows.append([each["topology"], format_mesh(each["mesh"])])
        rows[-1] += ["not compiled" if size is None else f"{size / 2**30:.1f}" for size in sizes]
        rows[-1] += [f"{each['kv_cache_tokens']:,}", f"{each['max_model_len']:,}", f"{each['decode_floor_ms']:.1f}"]
        if not each["fits"]:
            advice = f" {each['smallest_that_fits']} would do." if each["smallest_that_fits"] else ""
            notes.append(f"It does not fit {each['topology']}. {each['obstacle']}{advice}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
    return "\n".join([*lines, "", *notes])
