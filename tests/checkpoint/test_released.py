"""Names and shapes against the released checkpoints' own configs, indexes and listings."""

import json
from types import SimpleNamespace

import numpy as np

from qwen3vl_jax.checkpoint.hugging_face import hf_weights
from qwen3vl_jax.checkpoint.names import parameters
from qwen3vl_jax.config import PRESETS, Config


def test_every_released_config_is_a_preset(shared):
    paths = list(shared.glob("released/Qwen3-VL-*/config.json"))
    assert paths
    for path in paths:
        size = next(size for size in PRESETS if path.parent.name.startswith(f"Qwen3-VL-{size}-"))
        assert Config.from_folder(path.parent) == PRESETS[size], path


def test_every_released_index_lists_our_names_and_their_size(shared):
    paths = list(shared.glob("released/*/model.safetensors.index.json"))
    assert paths
    for path in paths:
        index, ours = json.loads(path.read_text()), parameters(Config.from_folder(path.parent))
        assert index["weight_map"].keys() == {parameter.hf_name for parameter in ours}, path
        assert index["metadata"]["total_size"] == sum(2 * np.prod(parameter.shape) for parameter in ours), path


def test_every_released_listing_opens_and_would_be_exported_as_it_is(shared):
    paths = list(shared.glob("released/*/tensors.json"))
    assert paths
    for path in paths:
        listed = {name: (tuple(x["shape"]), np.dtype(x["dtype"])) for name, x in json.loads(path.read_text()).items()}
        tensors = {name: SimpleNamespace(shape=shape, dtype=dtype) for name, (shape, dtype) in listed.items()}
        weights = hf_weights(Config.from_folder(path.parent), tensors, str(path))
        exported = {
            parameter.hf_name + suffix: (parameter.in_files(x.shape), x.dtype)
            for parameter, suffix, x in weights.tensors()
        }
        assert exported == listed
