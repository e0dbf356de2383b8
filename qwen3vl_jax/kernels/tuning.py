"""Stores the results of `qwen3vl doctor`, in one JSON file for each kind of device and set of library versions."""

import hashlib
import json
import logging
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from etils import epath
from jax import Device

from qwen3vl_jax.errors import SetupError
from qwen3vl_jax.storage.atomic import write_atomically
from qwen3vl_jax.storage.files import failing_as

FORMAT_VERSION = 2
"""Version 1 has no times, and is read as it is."""
SHIPPED = Path(__file__).with_name("tuned")
LIBRARIES = (
    "qwen3vl_jax",
    "jax",
    "jaxlib",
    "libtpu",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "nvidia-cuda-nvcc-cu12",
    "nvidia-cuda-nvcc",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    """The result of checking and tuning one kernel at one model's shapes."""

    kernel: str
    shapes: str
    tiling: dict[str, int]
    """The fastest tiling that gave correct results."""
    failure: str | None
    ms: float | None = None
    """The time with that tiling, over the operation's workloads."""

    def __post_init__(self) -> None:
        kinds = {"kernel": str, "shapes": str, "tiling": dict, "failure": str | None, "ms": int | float | None}
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):  # type: ignore[arg-type]
                raise TypeError(f"{name} cannot be {getattr(self, name)!r}")
        if not all(type(size) is int for size in self.tiling.values()):
            raise TypeError(f"the tile sizes {self.tiling} are not whole numbers")


@dataclass(frozen=True)
class TuningFile:
    device_kind: str
    versions: dict[str, str]

    @staticmethod
    def of(device: Device) -> "TuningFile":
        versions = {}
        for name in LIBRARIES:
            with suppress(PackageNotFoundError):
                versions[name] = version(name)
        return TuningFile(device.device_kind, versions | {"runtime": " ".join(device.client.platform_version.split())})

    @property
    def path(self) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        digest = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()[:12]
        return cache / "qwen3vl_jax" / "tuning" / f"{self._stem}-{digest}.json"

    @property
    def _stem(self) -> str:
        return re.sub(r"[^A-Za-z0-9]+", "-", self.device_kind)

    def read(self) -> list[Record]:
        """Returns the stored records, and the shipped ones of every operation and shape that has none stored."""

        def work(record: Record) -> tuple[str, str]:
            return record.kernel.partition(".")[2], record.shapes

        stored, shipped = _read(self.path), _read(SHIPPED / f"{self._stem}.json")
        measured = set(map(work, stored))
        return stored + [record for record in shipped if work(record) not in measured and record.failure is None]

    def update(self, records: list[Record]) -> None:
        """Replaces the stored records of these kernels at these shapes. A reader sees the old file or the new one."""
        merged = {(record.kernel, record.shapes): asdict(record) for record in [*_read(self.path), *records]}
        content = {"version": FORMAT_VERSION, **asdict(self), "records": list(merged.values())}
        with failing_as(SetupError, f"write {self.path}"):
            write_atomically(epath.Path(self.path), json.dumps(content, indent=1).encode())


def _read(path: Path) -> list[Record]:
    """Reads a tuning file. A missing file has no records. A damaged or newer file has none, with a warning."""
    try:
        content = json.loads(path.read_bytes())
        if content["version"] not in (1, FORMAT_VERSION):
            raise ValueError(f"its format is {content['version']!r}, and this release reads up to {FORMAT_VERSION}")
        return [Record(**record) for record in content["records"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        log.warning("Ignoring %s: %s. Run `qwen3vl doctor` to write it again.", path, reason)
        return []
