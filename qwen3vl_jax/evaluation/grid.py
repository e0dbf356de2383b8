"""`evaluate` with several `--model` or `--data`: runs every pair in one launch, and gathers the scores."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

from qwen3vl_jax.errors import CheckpointError, InputError, Qwen3VLError, printable
from qwen3vl_jax.evaluation.data_choices import DataChoices
from qwen3vl_jax.evaluation.dataset import Dataset
from qwen3vl_jax.evaluation.grid_folder import PAGE, RESULTS, GridFolder
from qwen3vl_jax.evaluation.reports.overview import Entry, base_models, checkpoint_of, overview_text
from qwen3vl_jax.jobs.folder import Record, RunFolder
from qwen3vl_jax.jobs.interface import ResumableJob
from qwen3vl_jax.jobs.job_runner import JobRunner, job_runner
from qwen3vl_jax.jobs.replica_plan import ModelChoices, agree
from qwen3vl_jax.runtime.console import print_status
from qwen3vl_jax.storage.files import find_files
from qwen3vl_jax.storage.hub import lasting_name
from qwen3vl_jax.storage.output import RUN

_BEING_SAVED = ".orbax-checkpoint-tmp"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Grid:
    """What `evaluate` was asked to do. `make_job` takes a pair's data and folder."""

    models: Sequence[str]
    data: Sequence[str]
    model_choices: ModelChoices
    data_choices: DataChoices
    make_job: Callable[[Dataset, RunFolder], ResumableJob]


def run_grid(grid: Grid, folder: GridFolder, host_timeout: float) -> None:
    """Runs all pairs, a model at a time, and prints the table on host 0. Every host calls it, once it has joined.

    Raises:
        Qwen3VLError: Before any model is loaded if an input is invalid, or at the end if any pair has failed.
    """
    with job_runner(folder, host_timeout) as runner:
        peers, models = runner.peers, _expand_models(grid.models)
        record = folder.lay_out(models, grid.data)
        agree(peers, {"the pairs' folders": [pair["run"] for pair in record["pairs"]]})
        entries = [Entry(**pair) for pair in record["pairs"]]
        datasets = _check(grid, entries, list(record["models"]), folder, runner)
        bases = base_models(models)
        if peers.index == 0:
            folder.write_json(RUN, record | {"bases": bases})
            entries = [_with_earlier_scores(entry, folder, grid.data_choices) for entry in entries]
        for number, entry in enumerate(entries):
            if peers.index == 0:
                print_status(printable(f"Pair {number + 1} of {len(entries)}: {entry.model} on {entry.data}"))
            run = folder.run_folder(entry)
            open_job = partial(grid.make_job, datasets[entry.data], run)
            if error := runner.try_run(open_job, run, replace(grid.model_choices, model=entry.model)):
                entries[number] = replace(entry, scores={}, error=error)
                log.error("%s", error)
            elif peers.index == 0:
                entries[number] = folder.with_scores(entry)
            if peers.index == 0:
                folder.write_results(entries, bases)
        if peers.index == 0:
            _print_table(entries, folder)
    _raise_failures(entries)


def score_saved_grid(data: Sequence[str], folder: GridFolder, score: Callable[[str, RunFolder], Record]) -> None:
    """Scores the latest launch's pairs with this `data` again. `score` takes a pair's data and its claimed folder."""
    with folder:
        entries, rescored = folder.entries(), list[Entry]()
        given = {_data_folder(pair["run"]): pair["data"] for pair in folder.lay_out(["any"], data)["pairs"]}
        for data_folder, name in given.items():
            if not any(_data_folder(entry.run) == data_folder for entry in entries):
                raise InputError(f"{folder.path} holds no runs on {name}. Check --output, or leave out --score-only.")
        for number, entry in enumerate(entries):
            if name := given.get(_data_folder(entry.run), ""):
                try:
                    with folder.run_folder(entry) as run:
                        # A model that a namesake's folder refused must not get the namesake's score.
                        if not entry.error or _was_answered_by(entry.model, run):
                            entries[number] = replace(entry, scores=score(name, run), error=None)
                except Qwen3VLError as error:
                    entries[number] = replace(entry, scores={}, error=str(error))
                rescored.append(entries[number])
        folder.write_results(entries, folder.read_json(RUN)["bases"])
    _print_table(entries, folder)
    _raise_failures(rescored)


def _with_earlier_scores(entry: Entry, folder: GridFolder, choices: DataChoices) -> Entry:
    """A resumed grid shows a pair's earlier scores until it reaches that pair, if they are for the same request."""
    scored = folder.with_scores(entry)
    settings = scored.scores.get("settings", {})
    is_same = (settings.get("limit"), settings.get("metric")) == (choices.limit, choices.metric)
    return scored if is_same and _was_answered_by(entry.model, folder.run_folder(entry)) else entry


def _was_answered_by(model: str, run: RunFolder) -> bool:
    return any(lasting_name(attempt["model"]) == lasting_name(model) for attempt in run.attempts())


def _expand_models(names: Sequence[str]) -> list[str]:
    """Expands the patterns that no shell has, and puts each run's checkpoints together, in the order of their steps."""
    models = [str(path) if "*" in name else name for name in names for path in find_files(name)]
    # A run that is still training may have a checkpoint half written.
    if not (models := [model for model in models if _BEING_SAVED not in model]):
        raise CheckpointError(f"{names[0]} is still being saved. Try again once it is complete.")
    places = [checkpoint_of(model) or (model, 0) for model in models]
    runs = [run for run, _ in places]
    order = sorted(range(len(models)), key=lambda index: (runs.index(runs[index]), places[index][1]))
    return [models[index] for index in order]


def _check(
    grid: Grid, entries: list[Entry], model_folders: list[str], folder: GridFolder, runner: JobRunner
) -> dict[str, Dataset]:
    """Refuses invalid data, models and settings. Returns each data set, which all its pairs share."""
    datasets = {}
    for name, data_folder in {entry.data: _data_folder(entry.run) for entry in entries}.items():
        # A model that joins a grid gets the task and the revision that the others had, even those of earlier launches.
        named = [entry.run for entry in entries if entry.data == name]
        paths = [*named, *(f"{model_folder}/{data_folder}" for model_folder in model_folders)]
        runs = (RunFolder(str(folder.path / path)) for path in paths)
        datasets[name] = grid.data_choices.open(name, next((run for run in runs if run.resumed_settings()), None))
        if runner.peers.index == 0:
            for _ in datasets[name].checked():
                pass
    for model, its_entries in groupby(entries, key=lambda entry: entry.model):
        pairs = [(datasets[entry.data], folder.run_folder(entry)) for entry in its_entries]
        jobs = [(partial(grid.make_job, dataset, run), run) for dataset, run in pairs]
        runner.check(jobs, replace(grid.model_choices, model=model))
    runner.peers.gather("checked", True)
    return datasets


def _data_folder(run: str) -> str:
    return run.partition("/")[2]


def _print_table(entries: list[Entry], folder: GridFolder) -> None:
    lines = [*overview_text(entries), f"Results are in {folder.path}: see {PAGE} and {RESULTS}."]
    print("\n".join(map(printable, lines)), flush=True)


def _raise_failures(entries: list[Entry]) -> None:
    if failures := [f"\n  {entry.model} on {entry.data}: {entry.error}" for entry in entries if entry.error]:
        raise Qwen3VLError(
            f"{len(failures)} of {len(entries)} pairs failed. The same command tries them again.{''.join(failures)}"
        )
