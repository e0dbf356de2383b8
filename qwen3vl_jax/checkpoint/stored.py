"""The interface that every checkpoint format presents: for each parameter, lazily read values and any scales."""

import hashlib
import math
import zlib
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from qwen3vl_jax.checkpoint.factors import Factors
from qwen3vl_jax.checkpoint.names import Parameter
from qwen3vl_jax.config import Config
from qwen3vl_jax.config.config_json import with_tied_head
from qwen3vl_jax.config.quantisation_scheme import FP8_BLOCK
from qwen3vl_jax.errors import CheckpointError, SetupError

Region = tuple[slice, ...]
"""A rectangular part of a tensor: a slice with a start and a stop for every axis."""

SCALE_SUFFIX = "_scale_inv"
PIECE_BYTES = 64 << 20
"""The approximate size of the pieces in which a tensor is copied."""


class Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, region: Region, /) -> np.ndarray: ...


ParameterTensor = tuple[Parameter, str, Tensor]
"""A tensor to write: its parameter, the suffix of its name (such as that of FP8 scales) and its values."""


@dataclass(frozen=True)
class Verbatim:
    """A tensor of another tool's format, which `convert` and `export` copy unchanged."""

    tensor: Tensor
    names: Sequence[str]
    """Its name in the files. A stack of experts has a name for each index of its first axis."""
    axes: tuple[str | None, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.dtype

    def __getitem__(self, region: Region) -> np.ndarray:
        return self.tensor[region]


@dataclass(frozen=True)
class StoredParameter:
    """One parameter in its own axis order, and in the file's dtype. 4-bit values and zero points come as int8."""

    values: Tensor
    scales: Tensor | None = None
    block: tuple[int, int] = (FP8_BLOCK, FP8_BLOCK)
    """The rows and columns of the values that share a scale and a zero point."""
    zero_points: Tensor | None = None
    verbatim: Mapping[str, Verbatim] | None = None
    """The original tensors by suffix, which `convert` and `export` write in place of the fields above."""
    factors: Factors | None = None
    """A LoRA adapter's factors, whose product `read` adds."""
    is_replaced: bool = False
    """Whether the values are an adapter's or a fine-tuning run's, and not the base model's."""

    def with_factors(self, factors: Factors) -> "StoredParameter":
        return replace(self, factors=self.factors.plus(factors) if self.factors else factors)

    def read(self, region: Region) -> np.ndarray:
        """Returns a region's values. Quantised or adapted ones are in float32. The region may cut through a block."""
        values = self._decoded(region)
        return values.astype(np.float32, copy=False) + self.factors.change(region) if self.factors else values

    def _decoded(self, region: Region) -> np.ndarray:
        values = self.values[region]
        if self.scales is None:
            return values
        rows, columns = (np.arange(part.start, part.stop) for part in region[-2:])
        places = region[:-2], rows, columns
        decoded = self.at(self.scales, *places).astype(np.float32, copy=False)
        if values.dtype == np.int8:
            decoded *= values if self.zero_points is None else values - self.at(self.zero_points, *places)
            return decoded
        # Looking up the 256 possible values is several times faster than numpy's cast.
        table = np.arange(256, dtype=np.uint8).view(values.dtype).astype(np.float32)
        for matrix in np.ndindex(values.shape[:-2]):
            decoded[matrix] *= table[values[matrix].view(np.uint8)]
        return decoded

    def at(self, by_block: Tensor, matrices: Region, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns the scale, or the zero point, of each value at the given ascending rows and columns."""
        rows, columns = rows // self.block[0], columns // self.block[1]
        found = by_block[(*matrices, *(slice(int(blocks[0]), int(blocks[-1]) + 1) for blocks in (rows, columns)))]
        return found.take(columns - columns[0], -1).take(rows - rows[0], -2)

    def by_suffix(self) -> Mapping[str, Tensor]:
        """Returns the tensors that `convert` and `export` write, by the suffix of their names."""
        return self.verbatim or {"": self.values, **({} if self.scales is None else {SCALE_SUFFIX: self.scales})}


@dataclass(frozen=True)
class StoredWeights:
    config: Config
    stored: Mapping[Parameter, StoredParameter]
    has_head: bool = True
    """False for a checkpoint that can only embed. `config` then ties the head, as a placeholder for the missing one."""
    mtp: Mapping[Parameter, StoredParameter] = field(default_factory=dict)
    """The multi-token prediction head, if there is one. It changes no answer, so no digest covers it."""

    @staticmethod
    def of(config: Config, stored: Mapping[Parameter, StoredParameter], has_head: bool) -> "StoredWeights":
        """Separates the multi-token head from the parameters of the public tree."""
        mtp = {parameter: value for parameter, value in stored.items() if parameter.path[0] == "mtp"}
        public = {parameter: value for parameter, value in stored.items() if parameter not in mtp}
        return StoredWeights(config, public, has_head, mtp)

    @property
    def all_stored(self) -> Mapping[Parameter, StoredParameter]:
        return ChainMap(self.mtp, self.stored)  # type: ignore[arg-type]

    @property
    def public_config(self) -> Config:
        """The config without the placeholder for a missing head. This is the one to save or to give to users."""
        return self.config if self.has_head else with_tied_head(self.config, False)

    def read(self, parameter: Parameter, region: Region) -> np.ndarray:
        return self.all_stored[parameter].read(region)

    def dtype_of(self, parameter: Parameter, asked: DTypeLike) -> np.dtype:
        return cast_dtype(parameter, self.all_stored[parameter].values.dtype, asked)

    def fingerprint(self, prefix: bytes = b"") -> str:
        """Hashes the first row of up to 256 tensors, in any format, and of every adapted one.

        Stored runs hold the result, so it must not change.
        """

        def row(parameter: Parameter) -> bytes:
            region = (*(slice(0, 1) for _ in parameter.shape[:-1]), slice(0, parameter.shape[-1]))
            return self.read(parameter, region).astype(np.float32).tobytes()

        chosen = sorted(self.stored, key=lambda parameter: zlib.crc32(parameter.hf_name.encode()))[:256]
        chosen += [parameter for parameter, stored in self.stored.items() if stored.factors or stored.is_replaced]
        with ThreadPoolExecutor(8) as pool:
            return hashlib.sha256(b"".join([prefix, *pool.map(row, chosen)])).hexdigest()

    def tensors(self, dtype: DTypeLike | None = None) -> list[ParameterTensor]:
        """Returns all the tensors to write. A `dtype` dequantises values and merges factors."""
        items = self.all_stored.items()
        if dtype:
            return [(parameter, "", Cast(stored, self.dtype_of(parameter, dtype))) for parameter, stored in items]
        return [(parameter, *entry) for parameter, stored in items for entry in stored.by_suffix().items()]


@dataclass(frozen=True)
class Cast:
    """A parameter that is decoded and cast as it is read."""

    stored: StoredParameter
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.values.shape

    def __getitem__(self, region: Region) -> np.ndarray:
        return self.stored.read(region).astype(self.dtype, copy=False)


def cast_dtype(parameter: Parameter, current: DTypeLike, asked: DTypeLike) -> np.dtype:
    """Returns the dtype that a parameter has once the model is cast to `asked`."""
    return np.dtype(current if parameter.keeps_float32 and current == np.float32 else asked)


def named_dtype(choice: Any) -> np.dtype:
    if choice not in ("bfloat16", "float32", jnp.bfloat16, jnp.float32):
        raise SetupError(f"--dtype {choice} is neither bfloat16 nor float32.")
    return jnp.dtype(choice)


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Allocates at a multiple of 64 bytes, so that a CPU device uses the array in place and does not copy it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def whole(shape: tuple[int, ...]) -> Region:
    return tuple(slice(0, size) for size in shape)


def byte_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def pieces(tensor: Tensor, multiple: int = 1) -> list[Region]:
    """Cuts the first axis into runs of about `PIECE_BYTES`, each a multiple of `multiple` rows."""
    rows = tensor.shape[0]
    step = max(1, PIECE_BYTES * rows // byte_count(tensor) // multiple) * multiple
    return [(slice(row, min(row + step, rows)), *whole(tensor.shape[1:])) for row in range(0, rows, step)]


def check_tensors(
    tensors: Mapping[str, Tensor],
    shapes: Mapping[str, tuple[int, ...]],
    source: str,
    block: int,
    compressed: Mapping[str, tuple[int, ...]] | None = None,
) -> None:
    """Checks that the tensors are exactly those of `shapes`, with a scale for each FP8 tensor, and of `compressed`."""
    expected = {**shapes, **(compressed or {})}
    for name, shape in shapes.items():
        if name in tensors and jnp.issubdtype(tensors[name].dtype, jnp.integer):
            raise CheckpointError(f"{name} in {source} is {tensors[name].dtype}, but must hold floating-point values.")
        if name in tensors and tensors[name].dtype.itemsize == 1:
            expected[name + SCALE_SUFFIX] = (*shape[:-2], *(-(-size // block) for size in shape[-2:]))
    check_shapes(
        tensors, expected, source, "its config.json", "Take the weights and config.json from the same checkpoint."
    )


def check_shapes(
    tensors: Mapping[str, Any], expected: Mapping[str, tuple[int, ...]], source: str, config_name: str, advice: str
) -> None:
    """Raises an error that names any missing, unused or misshapen tensor."""
    if missing := expected.keys() - tensors.keys():
        raise CheckpointError(f"{source} lacks {_first_few(missing)}, which {config_name} calls for. {advice}")
    if unused := tensors.keys() - expected.keys():
        raise CheckpointError(f"{source} holds {_first_few(unused)}, for which {config_name} has no use. {advice}")
    for name, shape in expected.items():
        if (actual := tuple(tensors[name].shape)) != shape:
            raise CheckpointError(
                f"{name} in {source} has shape {actual}, but {config_name} calls for {shape}. {advice}"
            )


def _first_few(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
