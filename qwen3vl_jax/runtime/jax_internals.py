"""The only module that uses jax's private names. Each is looked up on use, so a change in jax breaks only its user."""

import hashlib
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from importlib import import_module
from typing import Any

import jax
import numpy as np
from jax import Device

from qwen3vl_jax.errors import SetupError

NEWEST_TESTED_JAX = "0.12.1"
_CACHE_FEATURE = "The compilation cache of a TPU or of several hosts"


def distributed_client() -> Any:
    """Returns the coordination service's client, with its key-value store, or None if this process joined no others."""
    if not jax.distributed.is_initialized():
        return None
    return _private("distributed", "global_state.client", "Running on several hosts")


def distributed_process() -> tuple[int, int]:
    """Returns this process's id and the number of processes, as the coordination service counts them.

    Process 0 runs the coordinator. `jax.process_index()` cannot stand in: it starts the devices, and a TPU slice may
    number its hosts in another order.
    """
    if not jax.distributed.is_initialized():
        return 0, 1
    return (
        _private("distributed", "global_state.process_id", "Running on several hosts"),
        _private("distributed", "global_state.num_processes", "Running on several hosts"),
    )


def cluster_process_id() -> int | None:
    """Returns the id that `jax.distributed.initialize()` would find for this process, or None outside a cluster.

    That function would wait for every other host, though the command may have been started on only one.
    """
    detect = _private("clusters", "ClusterEnv.auto_detect_unset_distributed_params", "--coordinator auto")
    # An address, a count and devices are given so that they are not looked up.
    return detect("unused", 1, None, [], None, None)[2]


def act_as_tpu_host() -> None:
    """Makes jax lower Pallas kernels to a version of Mosaic that the installed libtpu reads.

    JAX checks libtpu's version only on a TPU machine. The public switch, JAX_FORCE_TPU_INIT, is read when jax is
    imported, and would also make it look for a cluster.
    """
    # Assigning to a name that jax no longer has would do nothing, without an error.
    _private("cloud_tpu_init", "running_in_cloud_tpu_vm", "Compiling for a TPU without one")
    vars(import_module("jax._src.cloud_tpu_init"))["running_in_cloud_tpu_vm"] = True


def act_as_gpu_host(device: Device) -> None:
    """Makes jax lower Mosaic GPU kernels for this GPU's architecture, under any mesh of its kind.

    JAX asks the default device for the architecture, and assumes Hopper if that is a CPU.
    """
    module = "jax.experimental.mosaic.gpu.utils"
    infer = _private(module, "_infer_arch", "Compiling for a GPU without one")

    def infer_from_mesh() -> tuple[int, ...]:
        is_target = getattr(jax.sharding.get_abstract_mesh().abstract_device, "device_kind", None) == device.device_kind
        return tuple(map(int, device.compute_capability.split("."))) if is_target else infer()

    vars(import_module(module))["_infer_arch"] = infer_from_mesh


@dataclass(frozen=True)
class Compilation:
    """A program that jax is about to compile. The fields are the parameters of its `compile_or_get_cached`."""

    backend: Any
    computation: Any
    devices: np.ndarray
    compile_options: Any
    host_callbacks: Sequence[Any]
    executable_devices: Any
    pgle_profiler: Any = None

    @property
    def hosts(self) -> list[int]:
        return sorted({device.process_index for device in self.devices.flat})

    @property
    def can_be_saved(self) -> bool:
        """Older releases of jax never save a program with Python callbacks. On a CPU it is tested to work."""
        return not self.host_callbacks or self.backend.platform == "cpu" or jax.__version_info__ >= (0, 12, 1)

    def key(self) -> str:
        """Returns jax's digest of the program, its options and devices, XLA's flags and the compiler's version."""
        get_key = _private("compilation_cache", "get_cache_key", _CACHE_FEATURE)
        return get_key(self.computation, self.devices, self.compile_options, self.backend)

    def name_on_all_hosts(self) -> str:
        """Returns a digest that, unlike `key`, does not depend on a host's processor, flags or installation."""
        text = self.computation.operation.get_asm(enable_debug_info=False)
        # A Pallas kernel's serialized body holds the paths of its source files.
        text = re.sub(r"backend_config = .*", "", text)
        devices = [device.id for device in self.devices.flat]
        return hashlib.sha256(repr((text, devices, self.compile_options.env_option_overrides)).encode()).hexdigest()

    def compile(self) -> Any:
        return _private("compiler", "backend_compile_and_load", _CACHE_FEATURE)(
            self.backend, self.computation, self.executable_devices, self.compile_options, self.host_callbacks
        )

    def load(self, serialized: bytes) -> Any:
        callbacks = [self.host_callbacks] if self.host_callbacks else []
        return self.backend.deserialize_executable(
            serialized, self.executable_devices, self.compile_options, *callbacks
        )


def intercept_compilations(load_or_compile: Callable[[Compilation], Any]) -> None:
    """Puts a function in place of jax's persistent cache, for every program of this process.

    `jax.experimental.serialize_executable` cannot stand in. It gives no key, and it does not see the programs that jax
    compiles by itself, such as those of a `jit` call or of an operation outside `jit`.
    """
    expected = {
        ("compiler", "compile_or_get_cached"): [field.name for field in fields(Compilation)],
        ("compiler", "backend_compile_and_load"): [
            "backend",
            "module",
            "executable_devices",
            "options",
            "host_callbacks",
        ],
        ("compilation_cache", "get_cache_key"): ["module", "devices", "compile_options", "backend"],
    }
    for (module, name), names in expected.items():
        parameters = inspect.signature(_private(module, name, _CACHE_FEATURE)).parameters
        required = [parameter for parameter in parameters.values() if parameter.default is parameter.empty]
        too_many = len(parameters if name == "compile_or_get_cached" else required) > len(names)
        if too_many or list(parameters)[: len(names)] != names:
            raise _missing(module, f"{name}({', '.join(names)})", _CACHE_FEATURE)

    def compile_or_get_cached(*arguments: Any, **keywords: Any) -> Any:
        return load_or_compile(Compilation(*arguments, **keywords))

    vars(import_module("jax._src.compiler"))["compile_or_get_cached"] = compile_or_get_cached


def _private(module: str, attributes: str, feature: str) -> Any:
    try:
        found = import_module(_full_name(module))
        for name in attributes.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError):
        raise _missing(module, attributes, feature) from None
    return found


def _full_name(module: str) -> str:
    return module if module.startswith("jax.") else f"jax._src.{module}"


def _missing(module: str, attributes: str, feature: str) -> SetupError:
    return SetupError(
        f"{feature} needs {_full_name(module)}.{attributes}, which jax {jax.__version__} does not have. "
        f'Upgrade qwen3vl_jax, or run: pip install "jax=={NEWEST_TESTED_JAX}"'
    )
