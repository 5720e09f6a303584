"""Where a program will run, and which GPU to plan for."""

import dataclasses
import functools
import warnings
from typing import Any

import jax

from jaxconv import _native
from jaxconv._selection import hosts
from jaxconv._selection.support import NO_CUDA, Declined
from jaxconv._system import devices
from jaxconv._system.cards import Card


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a program will run."""

    platform: str | None  # "cpu", "cuda", or None for any other.
    for_export: bool = False
    card: Card | None = None  # In place of this machine's GPU.
    across_hosts: bool = False
    # All that an export is for. lax.platform_dependent lowers each branch for each of them.
    platforms: tuple[str, ...] = ()


def gpu_of(target: Target) -> tuple[Any, str]:
    """The GPU's properties, and the name under which it is tuned."""
    if card := target.card or (hosts.job_card() if target.across_hosts else None):
        return card.device(), card.kind
    return devices.local_gpu(), devices.local_gpu_kind()


def has_driver() -> bool:
    return not isinstance(devices.local_gpu(), str)


def require_working_gpu(target: Target) -> None:
    if _native.has_cuda and has_driver():
        return
    problem = devices.local_gpu() if _native.has_cuda else NO_CUDA.format(_native.why_no_cuda)
    if target.across_hosts:
        raise ValueError(
            f"jaxconv's kernels cannot run in process {jax.process_index()}: {problem}\n"
            "If it fell back to XLA alone, the job's programs would differ. Mend this host, or "
            "set JAXCONV_IMPLEMENTATION=xla on all of them."
        )
    _warn_once(problem)
    raise Declined(problem)


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"jaxconv falls back to XLA: {problem}", stacklevel=2)
