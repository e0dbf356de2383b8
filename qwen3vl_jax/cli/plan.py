"""`qwen3vl plan`: estimates a model's memory on a slice from its config.json, and a job's minimum time there."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from qwen3vl_jax.cli.flag_groups import Ignoring, warn_ignored
from qwen3vl_jax.cli.help import estimate_option
from qwen3vl_jax.cli.plan_table import format_table
from qwen3vl_jax.cli.shared_flags import IGNORED_IN_PLANNING, Fps, MaxFrames, MaxPixels, MinPixels, ModelFlags
from qwen3vl_jax.cli.terminal import progress_bar, stderr
from qwen3vl_jax.errors import SetupError, needs_extra

if TYPE_CHECKING:
    from qwen3vl_jax.tools.planning.job_estimate import JobEstimate
    from qwen3vl_jax.tools.planning.plan import Plan


@dataclass(frozen=True)
class JobFlags:
    """The flags that describe a job, whose tokens and time are then estimated."""

    data: Annotated[
        str | None,
        estimate_option(help="The data of a batch or evaluate job, to estimate its tokens and minimum time."),
    ] = None
    task: Annotated[
        str | None, estimate_option(help="An evaluate task, or batch. By default, inferred from the name or columns.")
    ] = None
    prompt: Annotated[str | None, estimate_option(help="The --prompt of a batch job.")] = None
    per_page: Annotated[bool, estimate_option("--per-page", help="The --per-page of a batch job.")] = False
    completion_tokens: Annotated[
        int, estimate_option(min=1, help="The mean tokens per completion, including reasoning.")
    ] = 1
    limit: Annotated[int | None, estimate_option(min=1, help="Use only the first N samples.")] = None
    max_pixels: MaxPixels = None
    min_pixels: MinPixels = None
    fps: Fps = None
    max_frames: MaxFrames = None


def plan(
    flags: Annotated[ModelFlags, Ignoring(IGNORED_IN_PLANNING)],
    job: JobFlags,
    topology: Annotated[str | None, Option(help="A slice such as v6e-32 or h100-8, or a chip such as v6e.")] = None,
    compile: Annotated[bool, Option("--compile", help="Compile the real steps, and report their memory.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object per slice.")] = False,
) -> None:
    """Estimate the memory and time that a model needs on a slice.

    Given only a chip type, or no --topology, it finds the smallest slice that fits. --model may be a size, such as 32B
    or 3.5-27B. It needs no accelerator and downloads no weights.
    """
    plan_for = flags.planner()
    from qwen3vl_jax.tools.planning.plan import compile_plan, planned_steps
    from qwen3vl_jax.tools.planning.slices import CHIPS, find_slices

    def smallest(family: str) -> "Plan | None":
        plans = (plan_for(candidate, None) for candidate in find_slices(family))
        return next((found for found in plans if found.obstacle is None), None)

    summaries, families = [], [name for name, chip in CHIPS.items() if chip.platform == "tpu" or not compile]
    candidates = [find_slices(name) for name in ([topology] if topology else families)]
    if flags.mesh and len(candidates[0]) > 1:
        raise SetupError("--mesh needs a whole slice's name, such as --topology v6e-32.")
    if job.data is None:
        warn_ignored("plan without --data", job)
    workload = None if job.data is None else _measure(job.data, job, flags)
    for slices in candidates:
        found = (len(slices) > 1 and smallest(slices[0].family)) or plan_for(slices[-1], flags.mesh)
        if compile and found.sizes:
            found = compile_plan(found, planned_steps(found))
        other = smallest(slices[0].family) if found.sizes is None else None
        summaries.append(found.summary() | {"smallest_that_fits": other and str(other.slice)})
        if workload:
            summaries[-1]["job"] = _job_summary(workload, found)
    print("\n".join(map(json.dumps, summaries)) if as_json else format_table(summaries))


def _measure(data: str, job: JobFlags, flags: ModelFlags) -> "JobEstimate":
    from qwen3vl_jax.config.presets import find_preset
    from qwen3vl_jax.processing import MediaOptions, Processor

    with needs_extra("eval"):
        from qwen3vl_jax.conversations.media_files import names_media_files
        from qwen3vl_jax.evaluation.dataset import Dataset
        from qwen3vl_jax.tools.planning.job_estimate import estimate_job
        from qwen3vl_jax.tools.planning.job_items import batch_items, evaluation_items

    media = MediaOptions(min_pixels=job.min_pixels, max_pixels=job.max_pixels, fps=job.fps, max_frames=job.max_frames)
    if job.task == "batch" or job.prompt or job.per_page or names_media_files(data):
        items, task_media = batch_items(data, job.prompt, job.per_page, job.limit), MediaOptions()
    else:
        dataset = Dataset(data, job.task, job.limit)
        items, task_media = evaluation_items(dataset), dataset.task.media
    model = flags.model
    # Unlike the rest of a plan, this needs the tokenizer and the chat template.
    if Path(model).is_file():
        model = str(Path(model).absolute().parent)
    elif "/" not in model and (size := find_preset(model)) and not Path(model).exists():
        model = f"Qwen/Qwen{size}" if size.startswith("3.5-") else f"Qwen/Qwen3-VL-{size}-Instruct"
    processor = Processor.from_folder(model, flags.revision).with_defaults(task_media).with_defaults(media)
    with progress_bar("Measuring") as progress:
        workload = estimate_job(items, processor, job.completion_tokens, progress)
    if workload.errors:
        count = len(workload.errors)
        stderr.print(f"Warning: {count:,} of the measured samples cannot be read. The first is {workload.errors[0]}")
    return workload


def _job_summary(workload: "JobEstimate", found: "Plan") -> dict[str, Any]:
    from qwen3vl_jax.tools.planning.job_estimate import floor_seconds

    seconds = None if found.obstacle else floor_seconds(workload, found)
    chip_hours = seconds and seconds * found.slice.chips / 3600
    return workload.summary() | {"floor_seconds": seconds, "floor_chip_hours": chip_hours}
