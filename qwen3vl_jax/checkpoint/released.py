"""Parameters out of tensors under Hugging Face names, in every layout that is released or that transformers saves."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from qwen3vl_jax.checkpoint.names import Parameter, parameters
from qwen3vl_jax.checkpoint.safetensors import Region, whole
from qwen3vl_jax.config import Config
from qwen3vl_jax.errors import CheckpointError

HEAD, EMBEDDING = "lm_head.weight", "model.language_model.embed_tokens.weight"
FP8_BLOCK = (128, 128)


class Weights(Protocol):
    """Somewhere to read parameters from, a part at a time."""

    @property
    def config(self) -> Config: ...

    def read(self, parameter: Parameter, region: Region) -> np.ndarray: ...


class ReleasedWeights:
    """Checks every name and shape before a value is loaded. A tensor is anything with `shape`, `dtype` and slicing."""

    def __init__(
        self, config: Config, tensors: Mapping[str, Any], source: str, block: tuple[int, ...] = FP8_BLOCK
    ) -> None:
        self.tensors, self.source, self.block = tensors, source, block
        if config.text.tie_embeddings and HEAD in tensors and not self._head_is_embedding():
            config = replace(config, text=replace(config.text, tie_embeddings=False))
        self.config = config
        self._transposed = self._experts_are_transposed()
        expected = {name: shape for each in parameters(config) for name, shape in self.stored_shapes(each).items()}
        for name, shape in list(expected.items()):
            if name in tensors and np.dtype(tensors[name].dtype).itemsize == 1:
                blocks = (-(-size // side) for size, side in zip(shape[-2:], block, strict=True))
                expected[_scale_name(name)] = (*shape[:-2], *blocks)
        self._refuse("lacks", expected.keys() - tensors.keys())
        self._refuse("has no use for", tensors.keys() - expected.keys() - {HEAD})
        for name, shape in expected.items():
            if (actual := tuple(tensors[name].shape)) != shape:
                raise CheckpointError(f"{name} in {source} has shape {actual}, but config.json calls for {shape}.")

    def stored_shapes(self, parameter: Parameter) -> dict[str, tuple[int, ...]]:
        """The tensors that make up a parameter, scales aside."""
        name, shape = parameter.hf_name, parameter.hf_shape
        if "experts" not in parameter.axes:
            return {name: shape}
        if parts := self._expert_parts(name):
            each = (shape[2] // len(parts), shape[1])
            return {part.format(expert): each for expert in range(shape[0]) for part in parts}
        return {name: (shape[0], shape[2], shape[1]) if self._transposed else shape}

    def read(self, parameter: Parameter, region: Region) -> np.ndarray:
        name = parameter.hf_name
        if parameter.hf_shape != parameter.shape:
            return self._values(name, whole(parameter.hf_shape)).reshape(parameter.shape)[region]
        if "experts" in parameter.axes and (parts := self._expert_parts(name)):
            experts = range(region[0].start, region[0].stop)
            matrices = [np.concatenate([self._values(part.format(expert)) for part in parts]).T for expert in experts]
            return np.stack(matrices)[(slice(None), *region[1:])]
        if "experts" in parameter.axes and self._transposed:
            return self._values(name, (region[0], region[2], region[1])).mT
        return self._values(name, region)

    def _values(self, name: str, region: Region | None = None) -> np.ndarray:
        """A region of one tensor, with FP8 decoded to float32. The region may cut through a block."""
        region = region or whole(self.tensors[name].shape)
        values = np.asarray(self.tensors[name][region])
        if values.dtype.itemsize > 1:
            return values
        scales = self._values(_scale_name(name))[region[:-2]]
        rows, columns = (
            np.arange(part.start, part.stop) // side for part, side in zip(region[-2:], self.block, strict=True)
        )
        decoded = np.empty(values.shape, np.float32)
        for matrix in np.ndindex(values.shape[:-2]):
            decoded[matrix] = values[matrix].astype(np.float32) * scales[matrix][:, columns][rows]
        return decoded

    def _expert_parts(self, name: str) -> list[str]:
        """Name patterns, if each expert has tensors of its own."""
        prefix, _, kind = name.rpartition(".")
        parts = [f"{prefix}.{{}}.{part}_proj.weight" for part in kind.split("_")[:-1]]
        return parts if parts[0].format(0) in self.tensors else []

    def _experts_are_transposed(self) -> bool:
        """One of the two tensors may be square and tell nothing, but never both."""
        text, prefix = self.config.text, "model.language_model.layers.0.mlp.experts."
        if text.experts is None:
            return False
        hidden, width = text.hidden_size, text.experts.intermediate_size
        name, shape = ("gate_up_proj", (2 * width, hidden)) if hidden == width else ("down_proj", (hidden, width))
        return prefix + name in self.tensors and tuple(self.tensors[prefix + name].shape[1:]) == shape

    def _head_is_embedding(self) -> bool:
        """Some tied checkpoints store a copy. A head that differs was trained apart, and wins over the config's flag."""
        if EMBEDDING not in self.tensors or self.tensors[HEAD].shape != self.tensors[EMBEDDING].shape:
            return False
        rows, width = self.tensors[HEAD].shape
        regions = ((slice(row, min(row + 4096, rows)), slice(0, width)) for row in range(0, rows, 4096))
        return all(self.tensors[HEAD][part].tobytes() == self.tensors[EMBEDDING][part].tobytes() for part in regions)

    def _refuse(self, fault: str, names: set[str]) -> None:
        if names:
            listed = ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            raise CheckpointError(f"{self.source} does not match its config.json: the model {fault} {listed}.")


def _scale_name(name: str) -> str:
    return f"{name}_scale_inv"
