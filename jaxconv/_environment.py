"""What a benchmark or a bug report must say about the machine."""

import importlib.metadata
import platform
import re
from pathlib import Path

import jax

from jaxconv import _native
from jaxconv._schemes import TilingScheme
from jaxconv._tuning.contest import cores
from jaxconv._tuning.timing import on_gpu

_PACKAGES = ("jaxconv", "jax", "jaxlib", "flax", "torch", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12")


def _search(path: str, pattern: str) -> str | None:
    try:
        found = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return found[1] if found else None


def _driver() -> str:
    try:
        version = _native.cuda.driver_version()
    except RuntimeError as error:
        return f"none ({error})" if on_gpu() else "none"
    release = _search("/proc/driver/nvidia/version", r"\s(\d+\.\d+[.\d]*)\s") or "unknown release"
    return f"{release}, CUDA {version // 1000}.{version % 1000 // 10}"


def describe_environment() -> dict[str, str]:
    """Starts JAX's backend."""
    processor = _search("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    facts = {
        "device": jax.local_devices()[0].device_kind,
        "processor": f"{processor}, {cores()} cores, {_native.cpu.instruction_set()}",
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
    }
    for package in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=package):
            facts.setdefault(package, distribution.version)
    if _native.has_cuda:
        facts["built in"] = f"CPU kernels, {len(TilingScheme.compiled())} CUDA tilings, simulator"
        facts["driver"] = _driver()
    else:
        facts["built in"] = "CPU kernels only (the build found no nvcc)"
    return facts
