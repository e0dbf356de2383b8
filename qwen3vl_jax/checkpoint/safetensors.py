"""Reads parts of tensors from safetensors files by byte range, which also works for FP8 and on object stores."""

import json
import math
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from etils.epath import Path

from qwen3vl_jax.config import read_json
from qwen3vl_jax.errors import CheckpointError

Region = tuple[slice, ...]
"""A box in a tensor: a start and a stop for every axis."""

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}
INDEX = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, region: Region) -> np.ndarray:
        """Reads only the rows that the region touches."""
        rows = np.empty((region[0].stop - region[0].start, *self.shape[1:]), self.dtype)
        with self.path.open("rb") as file:
            file.seek(self.offset + region[0].start * math.prod(self.shape[1:]) * self.dtype.itemsize)
            if file.readinto(rows.reshape(-1).view(np.uint8)) != rows.nbytes:  # type: ignore[attr-defined]
                raise CheckpointError(f"{self.path} was cut short while it was being read.")
        return rows[(slice(None), *region[1:])]


def whole(shape: tuple[int, ...]) -> Region:
    return tuple(slice(0, size) for size in shape)


def read_folder(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in _shards(folder):
        for name, tensor in read_header(path).items():
            if name in tensors:
                raise CheckpointError(f"{name} is in both {tensors[name].path} and {path}. Remove the stale file.")
            tensors[name] = tensor
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        prefix = file.read(8)
        if prefix == b"version ":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.")
        size = int.from_bytes(prefix, "little")  # type: ignore[arg-type]
        try:
            header = json.loads(file.read(size if size < _MAX_HEADER_BYTES else 0))
            header.pop("__metadata__", None)
            expected = 8 + size + max((entry["data_offsets"][1] for entry in header.values()), default=0)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CheckpointError(f"{path} is cut short or is not a safetensors file. Download it again.") from None
    if (actual := path.stat().length) < expected:
        raise CheckpointError(f"{path} is cut short: it has {actual:,} of {expected:,} bytes. Download it again.")
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise CheckpointError(f"{name} in {path} is {entry['dtype']}. Only {', '.join(DTYPES)} can be read.")
    return {
        name: StoredTensor(
            path, 8 + size + entry["data_offsets"][0], tuple(entry["shape"]), np.dtype(DTYPES[entry["dtype"]])
        )
        for name, entry in header.items()
    }


def _shards(folder: Path) -> list[Path]:
    """An index may be stale, so it only chooses among files. What they hold is read from their own headers."""
    present = {path.name for path in folder.glob("*.safetensors") if not path.name.startswith(".")}
    if "model.safetensors" in present:
        return [folder / "model.safetensors"]
    listed = set(read_json(folder / INDEX).get("weight_map", {}).values()) if (folder / INDEX).exists() else set()
    names = listed if listed and listed <= present else present
    if not names:
        raise CheckpointError(f"{folder} holds no .safetensors file. Download the checkpoint's weights into it.")
    for match in filter(None, (re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.safetensors", name) for name in names)):
        series = {f"{match[1]}-{number + 1:05}-of-{match[2]}.safetensors" for number in range(int(match[2]))}
        if missing := sorted(series - present):
            raise CheckpointError(f"{folder} lacks the shard {missing[0]}. Download it again.")
    return [folder / name for name in sorted(names)]
