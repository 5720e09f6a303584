"""The devices of this process."""

import functools
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

from jaxconv import _native
from jaxconv._system import settings


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def on_gpu() -> bool:
    return default_device().platform == "gpu"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cap_instruction_set() -> None:
    _native.cpu.cap_instruction_set(settings.cpu_isa())


def instruction_set() -> str:
    """That of the CPU kernels. Raises ValueError if JAXCONV_CPU_ISA names none."""
    cap_instruction_set()
    return _native.cpu.instruction_set()


def search_file(path: str, pattern: str) -> str | None:
    """The pattern's group in a file that only some systems have."""
    try:
        found = re.search(pattern, Path(path).read_text(), re.MULTILINE)
    except OSError:
        return None
    return found[1].strip() if found else None


@functools.cache
def _processor_name() -> str:
    def field(name: str) -> str | None:
        return search_file("/proc/cpuinfo", rf"^{name}\s*:(.*)")

    name = field("model name") or platform.processor() or platform.machine()
    # A virtual machine may give every generation one name, and Arm gives none.
    numbers = [field(f) for f in ("cpu family", "model", "CPU implementer", "CPU part")]
    return f"{name} ({'/'.join(filter(None, numbers))})" if any(numbers) else name


def processor() -> str:
    """All that a timing on this CPU depends on."""
    # Tuning caches name a processor that has these by its vectors.
    own = instruction_set()
    vectors = {"amx": "avx512", "avx_vnni": "avx2"}.get(own, own)
    return f"{_processor_name()}, {cores()} cores, {vectors}"


@functools.cache
def local_gpu() -> Any:
    """The first GPU as the planners take it, or what is wrong with its driver."""
    try:
        return _native.cuda.local_device()
    except RuntimeError as error:
        return str(error)


def local_gpu_kind() -> str:
    try:
        return jax.local_devices(backend="cuda")[0].device_kind
    except RuntimeError:  # The program is lowered for a GPU that JAX itself does not drive.
        return "unknown"


def kind_of(implementation: str) -> str:
    """The name under which this process's measurements of an implementation are kept."""
    if implementation == "cuda":
        return local_gpu_kind()
    return processor() if implementation == "cpu" else implementation
