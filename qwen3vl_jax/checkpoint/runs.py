"""Reads what a fine-tuning run has trained, and applies it to the run's base model.

A checkpoint is a flat dictionary, with the layers stacked along a leading axis. A key is a parameter's path without its
layer number, such as "language_model-layers-mlp-up_proj-weight". That weight's LoRA factors have the same key with "-a"
and "-b" appended. Where layers repeat in groups, each place in the group has its own stacks, as the scan takes them:
"language_model-layers-layers_3-self_attn-q_proj-weight" holds layers 3, 7, 11 and so on.
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from etils.epath import Path

from qwen3vl_jax.checkpoint.factors import Factors
from qwen3vl_jax.checkpoint.identity import identify_weights
from qwen3vl_jax.checkpoint.names import Parameter, parameters
from qwen3vl_jax.checkpoint.stored import StoredParameter, StoredWeights
from qwen3vl_jax.config import Config
from qwen3vl_jax.errors import CheckpointError
from qwen3vl_jax.storage.files import failing_as
from qwen3vl_jax.storage.hub import Source
from qwen3vl_jax.storage.run_settings import CHECKPOINTS, checkpoint_step, read_run_settings, run_of

_LAYER_NUMBER = re.compile(r"(\w+-(?:blocks|layers))_(\d+)(-.*)")

log = logging.getLogger(__name__)


def stack_key(parameter: Parameter, group_size: int) -> str:
    """Returns the key under which a run stores a parameter, given the size of the decoder's `layer_group`."""
    return _stack_slot(parameter, group_size)[0]


def stack_indexes(config: Config) -> dict[Parameter, tuple[int, ...]]:
    """Returns each parameter's index in its stack, or `()` if it belongs to no layer. Layers come in their order."""
    group_size = len(config.text.layer_group)
    indexes = {parameter: _stack_slot(parameter, group_size)[1] for parameter in parameters(config)}
    return dict(sorted(indexes.items(), key=lambda item: item[1]))


def _stack_slot(parameter: Parameter, group_size: int) -> tuple[str, tuple[int, ...]]:
    name = "-".join(parameter.path)
    if not (layer := _LAYER_NUMBER.fullmatch(name)):
        return name, ()
    stack, number, rest = layer.groups()
    if group_size == 1 or stack != "language_model-layers":
        return stack + rest, (int(number),)
    group, place = divmod(int(number), group_size)
    return f"{stack}-layers_{place}{rest}", (group,)


def saved_checkpoint(run: Path) -> Path:
    """Returns the checkpoint that a folder stands for: RUN is its latest, and RUN/best its best."""
    from orbax.checkpoint import utils

    step, is_whole_run = checkpoint_step(run), run_of(run) == run
    folder = run / CHECKPOINTS if is_whole_run else run if step is None else run.parent
    with failing_as(CheckpointError, f"list {folder}"):
        steps = utils.checkpoint_steps(folder) if folder.exists() else []
    if step is not None and step not in steps:
        raise CheckpointError(f"{run} is incomplete: it is still being saved, or its run was killed meanwhile.")
    if not steps:
        advice = "" if is_whole_run else "The best is chosen by the validation loss, so it needs validation rows."
        raise CheckpointError(f"{run} has no checkpoint yet. {advice or 'Run it further first.'}")
    return folder / str(step or max(steps))


def with_run(base: StoredWeights, run: Path, base_source: Source) -> StoredWeights:
    """Returns the base model as the run has changed it. All trainable parameters are read into host memory."""
    settings, checkpoint = read_run_settings(run), saved_checkpoint(run)
    if int(checkpoint.name) < settings["steps"] and run_of(run) == run:
        log.warning("%s is unfinished: this is its step %s of %d.", run, checkpoint.name, settings["steps"])
    needs_base = settings["lora_rank"] or settings["freeze"]
    if needs_base and not _was_trained_on(base, base_source, settings):
        raise CheckpointError(
            f"{settings['model']} has changed since {run} was trained on it, or another --model was given. "
            "Restore it, or give the run's folder as --model."
        )
    return with_trained(base, _restore(checkpoint / "trained"), settings.get("lora_scale", 1.0), str(run))


def with_trained(base: StoredWeights, trained: Mapping[str, np.ndarray], lora_scale: float, run: str) -> StoredWeights:
    """Returns the base model with a checkpoint's stacks in place of its weights, or beside them as LoRA factors."""
    group_size = len(base.config.text.layer_group)

    def tuned(parameter: Parameter, stored: StoredParameter) -> StoredParameter:
        key, index = _stack_slot(parameter, group_size)
        if key in trained:
            if trained[key].shape[len(index) :] != parameter.shape:
                raise CheckpointError(f"{run} was trained on another architecture. Give its folder as --model.")
            return StoredParameter(trained[key][index], is_replaced=True)
        if f"{key}-a" in trained:
            a, b = (trained[f"{key}-{factor}"][index] for factor in "ab")
            return stored.with_factors(Factors(a, b, lora_scale))
        return stored

    return replace(base, stored={parameter: tuned(parameter, stored) for parameter, stored in base.stored.items()})


def _was_trained_on(base: StoredWeights, source: Source, settings: dict[str, Any]) -> bool:
    """Compares the base with whatever the run recorded of it: a digest of all values, a fingerprint, or nothing."""
    if settings.get("base_weights") not in (None, base.fingerprint()):
        return False
    recorded = settings.get("base_identity")
    return not recorded or identify_weights(base, source, recorded)["values"] == recorded["values"]


def _restore(folder: Path) -> dict[str, Any]:
    """Restores with a handler, because a checkpointer would wait for the other hosts."""
    import orbax.checkpoint as ocp

    with failing_as(CheckpointError, f"read {folder}"):
        handler = ocp.PyTreeCheckpointHandler()
        as_numpy = {key: ocp.RestoreArgs(restore_type=np.ndarray) for key in handler.metadata(folder).tree}
        return handler.restore(folder, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
