"""What a benchmark or a bug report must say about the machine."""

import importlib.metadata
import platform

from jaxconv import _native
from jaxconv._core.schemes import TilingScheme
from jaxconv._system.devices import default_device, on_gpu, processor, search_file

_PEERS = ("torch", "onnxruntime", "openvino", "nvidia-cudnn-cu13", "nvidia-cudnn-cu12")
_PACKAGES = ("jaxconv", "jax", "jaxlib", "flax", *_PEERS)


def version_of(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)


def _driver() -> str:
    try:
        version = _native.cuda.driver_version()
    except RuntimeError as error:
        return f"none ({error})" if on_gpu() else "none"
    release = search_file("/proc/driver/nvidia/version", r"\s(\d+\.\d+[.\d]*)\s")
    return f"{release or 'unknown release'}, CUDA {version // 1000}.{version % 1000 // 10}"


def describe_environment() -> dict[str, str]:
    """Starts JAX's backend."""
    facts = {
        "device": default_device().device_kind,
        "processor": processor(),
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
    }
    facts |= {package: version for package in _PACKAGES if (version := version_of(package))}
    if _native.has_cuda:
        facts["built in"] = f"CPU kernels, {len(TilingScheme.compiled())} CUDA tilings, simulator"
        facts["driver"] = _driver()
    else:
        facts["built in"] = f"CPU kernels ONLY, because {_native.why_no_cuda}"
    return facts
