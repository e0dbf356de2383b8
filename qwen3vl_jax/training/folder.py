"""A run's folder: its settings in run.json, and Orbax checkpoints of the trainable parameters."""

import json
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, Protocol

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jaxtyping import PyTree

from qwen3vl_jax.errors import CheckpointError, InputError
from qwen3vl_jax.storage.files import absolute, failing_as, failing_to_write, has_appeared, matching
from qwen3vl_jax.storage.output import RUN, OutputFolder
from qwen3vl_jax.storage.run_settings import BEST, CHECKPOINTS, RUN_FORMAT_VERSION, read_run_settings
from qwen3vl_jax.training.trainable import FlatParams, TrainingLayout

HISTORY, PLOT, EVENTS, MEDIA = "history.jsonl", "loss.svg", "tensorboard", "run.media"
_FREE_IN_AN_EXTENSION = {"steps", "learning_rate", "vision_learning_rate", "warmup"}


class TrainingState(Protocol):
    """What a checkpoint is saved from, and restored into."""

    layout: TrainingLayout
    trainable: FlatParams
    opt_state: PyTree
    opt_state_shapes: PyTree


def read_keep_checkpoints(given: int | str | None) -> int | Literal["all"] | None:
    """Parses the value of `--keep-checkpoints`."""
    if given is None:
        return None
    if (text := str(given).strip().lower()) == "all":
        return "all"
    if not text.isdecimal() or not int(text):
        raise InputError(f"--keep-checkpoints takes a number from 1, or all; not {given!r:.40}.")
    return int(text)


class TrainingFolder(OutputFolder):
    """The `--output` of `finetune`, on a disk or in a bucket. All hosts enter it, and host 0 holds the lock."""

    error = CheckpointError

    def __init__(self, folder: str) -> None:
        super().__init__(absolute(folder), "finetune", (CHECKPOINTS, BEST, HISTORY, PLOT, f"{EVENTS}/", f"{MEDIA}/"))
        self._max_to_keep: int | None = 1

    def claim(self) -> None:
        self.on_first_host(super().claim)

    def on_first_host(self, action: Callable[[], None]) -> None:
        """Runs `action` on host 0 while the others wait. If it fails, every host raises."""
        succeeded = False
        try:
            if jax.process_index() == 0:
                action()
            succeeded = True
        finally:
            succeeded = _on_all_hosts(succeeded)
        if not succeeded:
            raise CheckpointError(f"Host 0 cannot use {self.path}. Its own message says why.")

    def settings(self) -> dict[str, Any]:
        """Reads run.json. Raises `CheckpointError` unless it describes a fine-tuning run of a known format."""
        return read_run_settings(self.path)

    def latest_step(self) -> int:
        """Returns the step of the latest complete checkpoint, or 0."""
        return max(self._steps_in(CHECKPOINTS), default=0)

    def resumed_settings(self) -> dict[str, Any]:
        """Returns the settings with which the checkpoint here was trained, or nothing if there is no checkpoint."""
        return self.settings() if matching(self.path, RUN) and matching(self.path, f"{CHECKPOINTS}/*") else {}

    def base_identity(self) -> dict[str, str] | None:
        """Returns what the run here recorded of its base model's weights, for `identify_weights`."""
        return (self.record() or {}).get("base_identity")

    def start_or_resume(self, settings: dict[str, Any], version_1_digest: str = "", free: Collection[str] = ()) -> int:
        """Starts a run here, or checks that the folder's run has the same settings, or extends a finished run.

        Args:
            settings: The content of run.json.
            version_1_digest: The data's digest as format version 1 computed it.
            free: Settings that may differ from the stored ones, and replace them.

        Returns:
            The step after which the current warm-up and decay began.
        """
        settings = {"format_version": RUN_FORMAT_VERSION, **json.loads(json.dumps(settings)), "first_step": 0}
        stored = self.settings() if self.record() else {}
        # Resuming without the flag must not delete what the run has kept.
        keep = settings["keep_checkpoints"] = settings["keep_checkpoints"] or stored.get("keep_checkpoints", 1)
        self._max_to_keep = None if keep == "all" else keep
        # Until its first checkpoint a run has nothing to lose, and may be started again with other settings.
        if stored and ((step := self.latest_step()) or self._steps_in(BEST)):
            replaced = {name: settings[name] for name in ("keep_checkpoints", *free)}
            continued = self._continued(stored | replaced, settings, step, version_1_digest)
            settings = continued | {"base_identity": settings["base_identity"]} | ({} if step else {"first_step": 0})
        multihost_utils.sync_global_devices("checked")
        if settings != stored and jax.process_index() == 0:
            self.write_json(RUN, settings)
        multihost_utils.sync_global_devices("claimed")
        # Orbax would find this out only at the first checkpoint.
        if not _on_all_hosts(has_appeared(self.path / RUN)):
            raise CheckpointError(
                f"Not all hosts see {self.path}. Give an --output that they share, such as a gs:// path."
            )
        return settings["first_step"]

    @contextmanager
    def checkpoints(self, name: str = CHECKPOINTS) -> Iterator[ocp.CheckpointManager]:
        """Opens the manager of the kept checkpoints or of the best. One is removed only when the next is complete."""
        handlers = {
            item: ocp.StandardCheckpointHandler() for item in ("trained", "moments")[: 1 if name == BEST else 2]
        }
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1 if name == BEST else self._max_to_keep,
            cleanup_tmp_directories=True,
            # The best and the latest checkpoint are saved at once, and Orbax names the hosts' barriers by step alone.
            multiprocessing_options=ocp.options.MultiprocessingOptions(barrier_sync_key_prefix=name),
        )
        with failing_to_write(self.path / name):
            manager = ocp.CheckpointManager(self.path / name, options=options, item_handlers=handlers)
        logging.getLogger("absl").addFilter(quiet := _NoTracebacks())
        unraisable_hook, sys.unraisablehook = sys.unraisablehook, partial(_unless_loop_is_closed, sys.unraisablehook)
        try:
            yield manager
        finally:
            # A save runs in the background. Its failure is raised by the next save, or here.
            with failing_to_write(manager.directory):
                manager.close()
        # After a failure the filter stays, because Orbax's other threads go on failing until the process ends.
        logging.getLogger("absl").removeFilter(quiet)
        sys.unraisablehook = unraisable_hook

    def _steps_in(self, name: str) -> list[int]:
        with failing_as(CheckpointError, f"list {self.path / name}"):
            return ocp.utils.checkpoint_steps(self.path / name) if matching(self.path, f"{name}/*") else []

    def _continued(
        self, stored: dict[str, Any], requested: dict[str, Any], step: int, version_1_digest: str
    ) -> dict[str, Any]:
        """Returns the settings with which the stored run resumes or is extended. Raises if it can do neither."""
        if stored["data"] == version_1_digest:
            requested = requested | {"data": version_1_digest}
        must_match = stored.keys() - {"format_version", "first_step", "base_identity"}
        changed = {name for name in must_match if requested.get(name) != stored[name]}
        if stored.get("base_identity", requested["base_identity"])["values"] != requested["base_identity"]["values"]:
            changed.add("base_weights")
        if not changed:
            return stored
        # An extension that has not reached a checkpoint of its own may be retried with other settings.
        is_finished = step in (stored["steps"], stored["first_step"])
        if is_finished and requested["steps"] > step and changed <= _FREE_IN_AN_EXTENSION:
            return requested | {"first_step": step}
        advice = f" To train further, finish its {stored['steps']} steps, and then give more." * ("steps" in changed)
        raise CheckpointError(
            f"{self.path} holds a run with other {', '.join(sorted(changed))}. Name another --output.{advice}"
        )


def save_checkpoint(checkpoints: ocp.CheckpointManager, step: int, trainer: TrainingState) -> None:
    """Starts saving the latest checkpoint. The names of its two items belong to the stored format."""
    _save(checkpoints, step, {"trained": trainer.trainable, "moments": trainer.opt_state})


class BestCheckpoint:
    """Keeps the parameters with the lowest validation loss.

    The stored loss is read only once, before any save. In a bucket, the other hosts cannot read the metadata of a
    checkpoint that host 0 has just finalised.
    """

    def __init__(self, checkpoints: ocp.CheckpointManager) -> None:
        self._checkpoints = checkpoints
        with failing_as(CheckpointError, f"read {checkpoints.directory}"):
            step = checkpoints.latest_step()
            self._best: dict[str, Any] | None = None if step is None else checkpoints.metadata(step).custom_metadata

    def save_if_best(self, step: int, trainer: TrainingState, loss: float, rows: str) -> None:
        """Saves the parameters unless the same validation `rows`, named by a digest, have had a lower loss."""
        if not self._best or self._best["rows"] != rows or loss < self._best["loss"]:
            self._best = {"loss": loss, "rows": rows}
            _save(self._checkpoints, step, {"trained": trainer.trainable}, custom_metadata=self._best)


def restore_checkpoint(checkpoints: ocp.CheckpointManager, trainer: TrainingState) -> int:
    """Restores the latest checkpoint, on any mesh, and returns its step. Returns 0 if there is no checkpoint."""
    if (step := checkpoints.latest_step()) is None:
        return 0
    del trainer.trainable, trainer.opt_state
    shapes = {"trained": trainer.layout.shapes[0], "moments": trainer.opt_state_shapes}
    args = ocp.args.Composite(**{name: ocp.args.StandardRestore(x) for name, x in shapes.items()})
    with failing_as(CheckpointError, f"read {checkpoints.directory / str(step)}"):
        restored = checkpoints.restore(step, args=args)
    trainer.trainable, trainer.opt_state = restored["trained"], restored["moments"]
    return step


def gather_digests(digest: str) -> list[str]:
    """Returns every host's hexadecimal digest. All digests must have the same length."""
    gathered = multihost_utils.process_allgather(np.frombuffer(bytes.fromhex(digest), np.uint8))
    return [row.tobytes().hex() for row in np.reshape(gathered, (jax.process_count(), -1))]


def _on_all_hosts(condition: bool) -> bool:
    return bool(multihost_utils.process_allgather(np.array(condition)).all())


def _save(checkpoints: ocp.CheckpointManager, step: int, items: dict[str, Any], **options: Any) -> None:
    args = ocp.args.Composite(**{name: ocp.args.StandardSave(x) for name, x in items.items()})
    with failing_to_write(checkpoints.directory):
        checkpoints.save(step, args=args, **options)


def _unless_loop_is_closed(unraisable_hook: Callable, unraisable: Any) -> None:
    """Hides the error that each of TensorStore's pending writes reports after a failed save."""
    if str(unraisable.exc_value) != "Event loop is closed":
        unraisable_hook(unraisable)


class _NoTracebacks(logging.Filter):
    """Hides the traceback that each of Orbax's threads logs for a failed save, before the failure is raised."""

    def filter(self, record: logging.LogRecord) -> bool:
        return not record.exc_info
