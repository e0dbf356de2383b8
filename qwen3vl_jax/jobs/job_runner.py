"""Runs jobs on each host: agrees on the remaining samples, answers them, and waits for the other hosts."""

import gc
import logging
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from jax.sharding import Mesh

from qwen3vl_jax.api import Model, load, start_model
from qwen3vl_jax.checkpoint.opening import open_source
from qwen3vl_jax.engine.steps import Steps
from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.jobs.folder import INT8_VERSION, Record, RunFolder, new_name
from qwen3vl_jax.jobs.interface import Remaining, ResumableJob
from qwen3vl_jax.jobs.progress import Progress
from qwen3vl_jax.jobs.replica_plan import ModelChoices, ReplicaPlan, ReplicaPlanner, agree
from qwen3vl_jax.jobs.workers import run_replicas
from qwen3vl_jax.processing import MediaOptions, Processor
from qwen3vl_jax.processing.processor import read_processor
from qwen3vl_jax.processing.settings import trained_budgets
from qwen3vl_jax.runtime.console import print_status
from qwen3vl_jax.runtime.peers import Peers
from qwen3vl_jax.storage.files import absolute, has_appeared
from qwen3vl_jax.storage.hub import Source
from qwen3vl_jax.storage.output import OutputFolder

OpenJob = Callable[[], ResumableJob]
"""Opens a job's data. It is called once the hosts have joined, so that one which lacks a file can tell the others."""

log = logging.getLogger(__name__)


def run_job(open_job: OpenJob, folder: RunFolder, choices: ModelChoices, host_timeout: float) -> str | None:
    """Answers the samples that `folder` lacks, and those that failed before. Every host calls it, once it has joined.

    Returns:
        The job's summary on host 0, and None on the others.
    """
    with job_runner(folder, host_timeout) as runner:
        return runner.run(open_job, folder, choices)


@contextmanager
def job_runner(output: OutputFolder, host_timeout: float) -> Iterator["JobRunner"]:
    """Claims `output`, which all hosts share. A host counts as lost after `host_timeout` seconds of silence."""
    in_progress: list[RunFolder] = []

    def save() -> None:
        for folder in in_progress[:]:
            folder.save()

    def release() -> None:
        for folder in (*in_progress, output):
            folder.lock.release()

    try:
        with Peers(host_timeout, save=save, before_exit=release) as peers:
            # This comes first, because JAX gives the hosts only minutes to find each other's devices.
            planner = ReplicaPlanner(peers)
            _claim(output, peers)
            yield JobRunner(peers, planner, in_progress)
            release()
            # The others wait while host 0 writes the results. libtpu aborts a process whose slice has lost a worker
            # (SLICE_FAILURE_WORKER_UNAVAILABLE), and JAX's own barrier at exit times out after five minutes.
            peers.gather("written", True)
    finally:
        release()


class JobRunner:
    """Runs one job after another. Every host makes the same calls.

    A model stays loaded until a job names another. If that has the same shapes, it takes over the compiled programs.
    """

    def __init__(self, peers: Peers, planner: ReplicaPlanner, in_progress: list[RunFolder]) -> None:
        self.peers, self._planner, self._in_progress = peers, planner, in_progress
        self._sources: dict[str, Source] = {}
        self._budgets: set[MediaOptions] = set()
        """The budgets of the jobs that were checked. Engines are sized for the largest, so that they suit them all."""
        self._plan: ReplicaPlan | None = None
        self._models: dict[Mesh, Model] = {}
        self._steps: dict[Mesh, Steps] = {}
        self._programs_key: Hashable = None

    def check(self, jobs: Sequence[tuple[OpenJob, RunFolder]], choices: ModelChoices) -> None:
        """Refuses what is wrong with one model's jobs, as far as that shows without weights. Call it before `run`."""
        source = self._source(choices)
        processor = read_processor(source).with_template_kwargs(choices.template_kwargs)
        layout = self._planner.predict_layout(choices.resuming(jobs[0][1]), source, processor)
        settings: Record = {"dtype": str(layout.dtype), **choices.cache_settings}
        if choices.quantize != "auto":
            settings["quantize"] = layout.quantisation and layout.quantisation.name
        for open_job, folder in jobs:
            configured, job_settings = _configure(open_job(), processor, folder)
            folder.require(job_settings | settings)
            self._budgets.add(configured.settings.options)

    def try_run(self, open_job: OpenJob, folder: RunFolder, choices: ModelChoices) -> str | None:
        """Claims `folder` and runs a job there. If it fails on any host, all return the error and can run the next."""

        def work() -> None:
            self._in_progress[:] = [folder]
            try:
                _claim(folder, self.peers)
                self.run(open_job, folder, choices)
            except Exception:
                folder.save()
                raise

        error = self.peers.try_together(work)
        folder.lock.release()
        self._in_progress.clear()
        return error

    def run(self, open_job: OpenJob, folder: RunFolder, choices: ModelChoices) -> str | None:
        """Runs a job in a folder that is claimed. Returns its summary on host 0, and None on the others."""
        peers = self.peers
        self._in_progress[:], peers.done = [folder], 0
        job = open_job()
        processor = _processor(self._source(choices), folder).with_template_kwargs(choices.template_kwargs)
        processor, job_settings = _configure(job, processor, folder)
        # What cannot work is refused before the weights are downloaded.
        folder.require(job_settings)
        remaining = job.find_remaining() if peers.index == 0 else Remaining()
        keys = peers.broadcast("remaining", remaining.keys)
        plan = self._plan_for(choices, processor, folder)
        settings = job_settings | plan.settings
        folder.require(settings)
        agree(peers, {**settings, "limits": vars(choices.limits), "data": job.data_digest})

        attempt: Record = {"name": new_name(), "data": job.data, "hosts": peers.count, **plan.described}
        if peers.index == 0:
            if keys and settings["quantize"] == "int8":
                attempt["int8_rounding"] = INT8_VERSION
                remaining.notes += _int8_notes(folder)
            if remaining.notes:
                attempt["note"] = " ".join(remaining.notes)
            for note in remaining.notes:
                log.warning("%s", note)
            folder.begin(settings, data=str(absolute(job.data)), weights=plan.weights)
            to_do = f"{len(keys):,} of {remaining.total:,} samples to do"
            print_status(f"{job.title}: {to_do}, on the mesh {attempt['mesh']}.")
        if keys:
            _begin(peers, folder, attempt)
            progress = Progress(remaining.total, remaining.total - len(keys))
            # A failure in here may leave an engine unusable, so the next job then loads the model again.
            self._plan = None
            self._answer(job, keys, plan=plan, processor=processor, folder=folder, attempt=attempt, progress=progress)
            self._plan = plan
        return job.finish() if peers.index == 0 else None

    def _source(self, choices: ModelChoices) -> Source:
        """Finds a model once, so that all its jobs get the same commit."""
        if choices.model not in self._sources:
            self._sources[choices.model] = Source.find(choices.model, choices.revision, choices.adapter)
        return self._sources[choices.model]

    def _plan_for(self, choices: ModelChoices, processor: Processor, folder: RunFolder) -> ReplicaPlan:
        if self._plan is None or self._plan.choices.model != choices.model:
            # Planning measures the devices' free memory.
            for model in self._models.values():
                model.engine.runner.release()
            self._plan, self._models = None, {}
            others = (
                Processor(processor.config, processor.tokenizer, replace(processor.settings, options=options))
                for options in self._budgets
            )
            largest = max([processor, *others], key=lambda candidate: candidate.max_image_tokens)
            plan = self._planner.plan(choices.resuming(folder), self._source(choices), largest, folder)
            # After a failure, either every host has a plan or none has.
            self.peers.gather("planned", True)
            self._plan = plan
        return self._plan

    def _model(self, plan: ReplicaPlan, mesh: Mesh) -> Model:
        """Returns a replica, and loads it if need be. It is called in that replica's thread."""
        if mesh not in self._models:
            source, choices = plan.source, plan.choices
            if steps := self._steps.get(mesh):
                model = start_model(steps, open_source(source, needs_head=False), plan.processor, source.folder)
            else:
                model = load(
                    source.folder,
                    adapter=source.adapters,
                    mesh=mesh,
                    processor=plan.processor,
                    dtype=plan.settings["dtype"],
                    kernels=choices.kernels,
                    quantize=choices.quantize,
                    **vars(choices.limits),
                )
            self._models[mesh], self._steps[mesh] = model, model.engine.steps
        return self._models[mesh]

    def _answer(
        self,
        job: ResumableJob,
        keys: list[Any],
        *,
        plan: ReplicaPlan,
        processor: Processor,
        folder: RunFolder,
        attempt: Record,
        progress: Progress,
    ) -> None:
        peers, first_load = self.peers, threading.Lock()
        if self._steps and plan.programs_key != self._programs_key:
            self._steps = {}
            gc.collect()  # Compiled programs take device memory, and a `Steps` refers to itself.
        self._programs_key = plan.programs_key

        def answer(mesh: Mesh, samples: Iterator[Any]) -> Iterator[Record]:
            model = self._model(plan, mesh)
            if peers.index == 0 and first_load.acquire(blocking=False):
                attempt.update(kernels=model.engine.steps.model.kernels.name, context=model.engine.sizes.max_model_len)
                folder.write_attempt(attempt)
                progress.restart_clock()
            # Each job has its own budgets. The loaded config has the vocabulary as an adapter resized it.
            job_processor = Processor(model.processor.config, model.processor.tokenizer, processor.settings)
            return job.answer(replace(model, processor=job_processor), samples)

        def report() -> None:
            if peers.index == 0:
                progress.show(peers.done_by_all)

        run_replicas(
            plan.meshes,
            job.samples(keys),
            count=len(keys),
            slots=plan.choices.limits.max_num_seqs,
            answer=answer,
            folder=folder,
            peers=peers,
            report=report,
        )
        attempt["samples_by_host"] = peers.gather("finished", peers.done, report)
        if peers.index == 0:
            folder.write_attempt(attempt)
            progress.show(len(keys), last=True)


def _claim(folder: OutputFolder, peers: Peers) -> None:
    if peers.index == 0:
        folder.claim()
    peers.gather("locked", True)


def _configure(job: ResumableJob, processor: Processor, folder: RunFolder) -> tuple[Processor, Record]:
    """Adds the template's variables to the job's settings, if this start or the recorded one has any."""
    processor, settings = job.configure(processor)
    if processor.settings.template_kwargs or folder.resumed_settings().get("chat_template_kwargs"):
        settings = settings | {"chat_template_kwargs": processor.settings.template_kwargs or None}
    return processor, settings


def _processor(source: Source, folder: RunFolder) -> Processor:
    """A job that began before a fine-tuning run's --max-pixels was applied keeps the budgets that it recorded."""
    recorded = folder.resumed_settings().get("media")
    if recorded and "max_pixels" not in recorded and folder.kind != "embed" and trained_budgets(source).max_pixels:
        source = replace(source, adapters=())
    return read_processor(source)


def _int8_notes(folder: RunFolder) -> list[str]:
    if (first := folder.first_version("int8_rounding")) == INT8_VERSION:
        return []
    return [
        f"The quantisation of --quantize int8 has changed since this run was begun, from version {first} to "
        f"{INT8_VERSION}. Its saved responses are kept. For a score of one version alone, choose another --output."
    ]


def _begin(peers: Peers, folder: RunFolder, attempt: Record) -> None:
    if peers.index == 0:
        folder.write_attempt(attempt)
    name = peers.gather("attempt", attempt["name"])[0]
    if not has_appeared(folder.path / f"attempts/{name}.json"):
        raise SetupError(
            f"This host does not see what host 0 wrote in {folder.path}. "
            "Give an --output that all hosts share, such as a gs:// path."
        )
    peers.gather("begun", True)
