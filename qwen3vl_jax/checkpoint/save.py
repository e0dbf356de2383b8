"""Writes a parameter tree as a checkpoint in Hugging Face's layout."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils.epath import Path
from jax.typing import DTypeLike

from qwen3vl_jax.checkpoint.destination import CheckpointFolder, writing
from qwen3vl_jax.checkpoint.gather import Array, write_on_one_host
from qwen3vl_jax.checkpoint.names import Parameter, mtp_parameters, parameters
from qwen3vl_jax.checkpoint.opening import find_shards, open_weights
from qwen3vl_jax.checkpoint.settings_files import settings_files
from qwen3vl_jax.checkpoint.shards import SHARD_BYTES, write_shards
from qwen3vl_jax.checkpoint.stored import (
    Cast,
    ParameterTensor,
    StoredParameter,
    Tensor,
    cast_dtype,
    check_shapes,
    named_dtype,
)
from qwen3vl_jax.config import Config, read_config
from qwen3vl_jax.config.config_json import MARKER_IDS, with_tied_head
from qwen3vl_jax.errors import CheckpointError
from qwen3vl_jax.processing.processor import Processor, read_processor
from qwen3vl_jax.storage.hub import Source

# numpy's arithmetic gives float64 by default, and jax would read such an array as float32 too.
_STORED_AS = {"bfloat16": "bfloat16", "float16": "float16", "float32": "float32", "float64": "float32"}

log = logging.getLogger(__name__)


def save_params(
    folder: str | os.PathLike[str],
    config: Config,
    params: Mapping[str, Any],
    like: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike | None = None,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes parameters as a checkpoint in Hugging Face's layout, which `load` and transformers both open.

    Values come to the host about 64 MiB at a time. On several hosts, call this on all of them: the first host writes,
    and the others return when it has finished.

    Args:
        folder: A new or empty folder, local or `gs://`. It does not load until it is complete.
        config: The architecture of `params`. It may differ from `like`'s, and config.json will describe it.
        params: A tree from `load_params` or `Qwen3VL.init`, boxed or not, with or without `{"params": ...}` around it.
            Leaves are numpy arrays, or jax arrays with any sharding.
        like: The model whose tokenizer, chat template, processor and generation settings are copied. It takes
            whatever `--model` takes. Of its weights, only Qwen3.5's multi-token head is read and copied, since
            `params` never has one.
        revision: If `like` is a hub id, a branch, tag or commit.
        dtype: `"bfloat16"` or `"float32"`, to cast the tensors. By default each keeps its own.
        overwrite: Whether to replace a checkpoint that `folder` holds. `like` itself is never replaced.
        shard_bytes: The size of a safetensors file, unless one tensor is larger.

    Raises:
        Qwen3VLError: A tensor is missing, unused or misshapen, `like` cannot be read, or `folder` holds other files.
            All of these are found before anything is written.

    Example:
        >>> from qwen3vl_jax import load_params
        >>> config, params = load_params("demo", dtype="float32")
        >>> params["language_model"]["norm"]["weight"] *= 0.5
        >>> save_params("my-model", config, params, like="demo")
    """
    if not isinstance(config, Config):
        raise CheckpointError(f"config is a {type(config).__name__}. Call save_params(folder, config, params).")
    cast_to = None if dtype is None else named_dtype(dtype)
    arrays = _checked_arrays(config, params)
    destination = Path(folder).expanduser()

    def write(tensors: list[Tensor]) -> None:
        stored: list[ParameterTensor] = []
        for parameter, tensor in zip(arrays, tensors, strict=True):
            stored_dtype = np.dtype(_STORED_AS[tensor.dtype.name])
            written_dtype = cast_dtype(parameter, stored_dtype, cast_to or stored_dtype)
            stored.append((parameter, "", Cast(StoredParameter(tensor), written_dtype)))
        source, model_dtype = Source.find(like, revision), _commonest_dtype(stored)
        _warn_of_unsuited_tokenizer(read_processor(source), config, like)
        stored += [(part, "", Cast(value, np.dtype(model_dtype))) for part, value in _mtp_of(source, config).items()]
        files = settings_files(source, config, model_dtype)
        # Nothing tells whether an interrupted save was of the same values, so it starts again.
        output, sources = CheckpointFolder(destination, "save_params"), (source.folder, *source.adapters)
        with writing(output, sources, {"source": "save_params"}, files, overwrite=overwrite, resume=False):
            write_shards(destination, config, stored, shard_bytes)

    write_on_one_host(list(arrays.values()), str(destination), write)


def _mtp_of(source: Source, config: Config) -> Mapping[Parameter, StoredParameter]:
    """Returns the source's multi-token head, if it has one that fits `config`. The model is sound without it."""
    wanted = set(mtp_parameters(config))
    if not wanted or wanted != set(mtp_parameters(read_config(source.folder))):
        return {}
    try:
        return open_weights(source.folder, find_shards(source), needs_head=False).mtp
    except CheckpointError as error:
        log.warning("Saving without a multi-token head, since the weights of %s cannot be read: %s", source.name, error)
        return {}


def _checked_arrays(config: Config, params: Mapping[str, Any]) -> dict[Parameter, Array]:
    if not isinstance(params, Mapping):
        raise CheckpointError(f"params is a {type(params).__name__}. Pass the tree that load_params or init returns.")
    tree = params.get("params", params)
    arrays = {name: _unboxed(name, leaf) for name, leaf in _named_leaves(tree)}
    if isinstance(head := tree.get("lm_head"), Mapping) and not head:
        # `load_params` gives this for a checkpoint that can only embed.
        config = with_tied_head(config, True)
    names = {parameter: ".".join(parameter.path) for parameter in parameters(config)}
    shapes = {name: parameter.shape for parameter, name in names.items()}
    check_shapes(arrays, shapes, "params", "the config", "Pass the config that these parameters were made with.")
    return {parameter: arrays[name] for parameter, name in names.items()}


def _named_leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _named_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _unboxed(name: str, leaf: Any) -> Array:
    """Returns the array itself, or the one inside a box such as `nn.Partitioned` or `nnx.Param`."""
    match jax.tree.leaves(leaf):
        case [jax.core.Tracer()]:
            raise CheckpointError(f"{name} in params is being traced. Call save_params outside jit and grad.")
        case [np.ndarray() | jax.Array() as array]:
            pass
        case [jax.ShapeDtypeStruct()]:
            raise CheckpointError(f"{name} in params is a shape without values. Load or initialise the parameters.")
        case _:
            raise CheckpointError(f"{name} in params is a {type(leaf).__name__}. Pass a numpy or jax array.")
    if array.dtype.name not in _STORED_AS:
        raise CheckpointError(f"{name} in params is {array.dtype}. Pass bfloat16, float16 or float32 values.")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise CheckpointError(f"{name} in params was deleted or donated. Pass the tree that the last step returned.")
    return array


def _commonest_dtype(tensors: list[ParameterTensor]) -> str:
    """Returns the dtype for config.json, in which transformers loads the model unless it is told otherwise."""
    values: Counter[str] = Counter()
    for *_, tensor in tensors:
        values[tensor.dtype.name] += math.prod(tensor.shape)
    return values.most_common(1)[0][0]


def _warn_of_unsuited_tokenizer(processor: Processor, config: Config, like: str | os.PathLike[str]) -> None:
    """Warns, but does not fail: the weights are valid, and a new tokenizer may be added afterwards."""
    mismatches = [
        f"its {name} is {getattr(processor.config, name)}, and the config's is {getattr(config, name)}"
        for name in MARKER_IDS
        if getattr(processor.config, name) != getattr(config, name)
    ]
    if (tokens := processor.tokenizer.vocab_size) > config.text.vocab_size:
        mismatches.insert(0, f"it has {tokens:,} tokens, and the config's vocabulary has {config.text.vocab_size:,}")
    if mismatches:
        advice = "Pass the right model as `like`, or replace the saved tokenizer's files."
        log.warning("The tokenizer of %s does not suit these parameters: %s. %s", like, mismatches[0], advice)
