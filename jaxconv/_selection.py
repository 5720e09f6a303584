"""Decides what runs a convolution. A handler cannot fall back, so this happens at lowering."""

import dataclasses
import functools
import os
import warnings
from typing import Any

import jax
from jax import lax

from jaxconv import _native
from jaxconv._convolution import Convolution
from jaxconv._params import is_symbolic
from jaxconv._schemes import TilingScheme
from jaxconv._tuning import cache

IMPLEMENTATIONS = ("cuda", "cpu", "simulator", "xla")
KERNEL_DTYPES = ("bfloat16", "float16", "float32")
HOPPER = 90
H100_KIND = "NVIDIA H100 80GB HBM3"

_PLATFORMS = {"cuda": "cuda", "cpu": "cpu", "simulator": "cpu"}
_MAX_SIZE = 2**31 - 1
_GUESSED_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """What the caller asked for."""

    implementation: str | None = None
    tiling: TilingScheme | None = None
    xla_is_better: str = ""  # Why, if the caller's types show it. Only `None` takes the advice.

    @staticmethod
    def parse(implementation: Any, tiling: Any = None) -> "Dispatch":
        source = "implementation"
        if implementation is None:
            source = "JAXCONV_IMPLEMENTATION"
            implementation = os.environ.get(source) or None
        if implementation is not None and (
            not isinstance(implementation, str) or implementation not in IMPLEMENTATIONS
        ):
            raise ValueError(
                f"{source} is {implementation!r}. Use one of {IMPLEMENTATIONS}, or leave it unset "
                "to let jaxconv choose."
            )
        if tiling is None:
            return Dispatch(implementation)
        _check_tiling(tiling, implementation)
        return Dispatch(implementation or "cuda", tiling)


def _check_tiling(tiling: Any, implementation: str | None) -> None:
    advice = "Take one from jaxconv.TilingScheme.compiled(), or pass None."
    if not isinstance(tiling, TilingScheme):
        raise TypeError(f"tiling must be a TilingScheme, but is {tiling!r}. {advice}")
    if dataclasses.replace(tiling, split_k=None) not in TilingScheme.compiled():
        raise ValueError(f"tiling is {tiling!r}, for which no kernel was compiled. {advice}")
    split = tiling.split_k
    if split is not None and not (hasattr(split, "__index__") and 1 <= split <= _MAX_SIZE):
        raise ValueError(f"tiling has split_k={split!r}. Use a positive integer, or None.")
    if implementation in ("cpu", "xla"):
        raise ValueError(
            f"tiling is {tiling.name}, a CUDA kernel, but implementation is {implementation!r}. "
            'Use "cuda" or "simulator", or drop the tiling.'
        )


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a program will run."""

    platform: str | None  # "cpu", "cuda", or None for any other.
    for_export: bool = False
    pose_as_h100: bool = False
    # All that an export is for. lax.platform_dependent lowers each branch for each of them.
    platforms: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Choice:
    """What will run."""

    implementation: str
    reason: str = ""  # Why XLA.
    kernel: str = ""
    tiling: str = ""
    workspace_bytes: int = 0
    scheme: str = ""  # With split_k, what the call carries. By default the handler chooses.
    split_k: int = 0

    def __str__(self) -> str:
        if self.implementation == "xla":
            return f"xla: {self.reason}"
        return (
            f"{self.implementation}: {self.kernel} kernel, {self.tiling}, "
            f"{self.workspace_bytes} bytes of workspace"
        )


class _Declined(Exception):
    """Our kernels will not run this convolution, for the reason given."""


def choose(convolution: Convolution, dispatch: Dispatch, target: Target) -> Choice:
    """Raises ValueError if a named implementation cannot run the convolution."""
    name = dispatch.implementation
    if name == "xla":
        return Choice("xla", 'implementation="xla"')
    try:
        if name is None:
            return _choose_freely(convolution, dispatch, target)
        return _choose_named(convolution, name, dispatch.tiling, target)
    except _Declined as reason:
        if name is None:
            return Choice("xla", str(reason))
        raise refused(name, convolution, str(reason)) from None


def refused(implementation: str, what: object, reason: str) -> ValueError:
    return ValueError(
        f'implementation="{implementation}" cannot run {what}: {reason}\n'
        "With implementation=None and no tiling, XLA runs what our kernels cannot."
    )


def refusal(convolution: Convolution, implementation: str) -> str | None:
    """Why an implementation cannot run a convolution on any device, or None if it may."""
    dtype, result_dtype = convolution.dtype.name, convolution.result_dtype.name
    if implementation != "cpu" and not _native.has_cuda:
        return "this build of jaxconv has no CUDA kernels; reinstall it on Linux, with nvcc"
    if dtype not in KERNEL_DTYPES:
        return f"the kernels take {', '.join(KERNEL_DTYPES)}, not {dtype}"
    if result_dtype not in (dtype, "float32"):
        return f"the kernels turn {dtype} into itself or float32, not {result_dtype}"
    highest = lax.Precision.HIGHEST in convolution.precision
    if implementation != "cpu" and dtype == "float32" and highest:
        return "the precision is above tf32, which is what the CUDA kernels multiply float32 in"
    for name, value in convolution.geometry().items():
        if is_symbolic(value):
            return f"{name} is {value}, which depends on a symbolic size"
        if any(abs(size) > _MAX_SIZE for size in jax.tree.leaves(value)):
            return f"{name} is {value}, but the limit is 2^31 - 1"
    return None


def _choose_freely(convolution: Convolution, dispatch: Dispatch, target: Target) -> Choice:
    if target.platform is None:
        raise _Declined("the kernels run on CPUs and NVIDIA GPUs only")
    if target.for_export:
        raise _Declined("an exported program stays portable unless it names an implementation")
    if reason := dispatch.xla_is_better or refusal(convolution, target.platform):
        raise _Declined(reason)
    if convolution.is_empty:
        return _NOTHING_TO_MULTIPLY
    convolution = _with_static_shapes(convolution)
    if target.platform == "cpu":
        _consult(convolution, "cpu")
        return _plan_cpu(convolution)

    device, kind = _gpu(target)
    tuned = _consult(convolution, kind)
    choice = _plan_tuned(convolution, device, tuned)
    if device.architecture != HOPPER and tuned is None:
        raise _Declined(
            f"the GPU is sm_{device.architecture}, where ours run only if autotune prefers them"
        )
    return choice


def _choose_named(
    convolution: Convolution, name: str, tiling: TilingScheme | None, target: Target
) -> Choice:
    if reason := refusal(convolution, name):
        raise _Declined(reason)
    if _PLATFORMS[name] not in (target.platform, *target.platforms):
        advice = (
            'without an NVIDIA GPU and JAX\'s CUDA plugin, use implementation="simulator"'
            if name == "cuda"
            else 'move the operands with jax.device_put(x, jax.devices("cpu")[0])'
        )
        raise _Declined(f"the program is for {target.platform or 'another platform'}; {advice}")
    if convolution.is_empty:
        return _NOTHING_TO_MULTIPLY
    convolution = _with_static_shapes(convolution)
    if name == "cpu":
        return _plan_cpu(convolution)

    if name == "simulator":
        device, kind = _native.simulator.device(), None
    elif target.for_export or (not target.pose_as_h100 and isinstance(_local_gpu(), str)):
        # Only the workspace budget depends on this. The handler reports a missing driver.
        device, kind = _native.cuda.h100(), None
    else:
        device, kind = _gpu(target)
    if tiling is not None:
        return _plan_cuda(convolution, name, device, tiling.name, int(tiling.split_k or 0))
    tuned = cache.lookup(kind, convolution.problem_arguments()) if kind else None
    return dataclasses.replace(_plan_tuned(convolution, device, tuned), implementation=name)


_NOTHING_TO_MULTIPLY = Choice("xla", "a tensor is empty, so there is nothing to multiply")


def _consult(convolution: Convolution, device_kind: str) -> cache.Tuned | None:
    tuned = cache.lookup(device_kind, convolution.problem_arguments())
    if tuned and tuned.use_xla:
        raise _Declined(f"XLA was measured to be faster on {device_kind}")
    return tuned


def _plan_cpu(convolution: Convolution) -> Choice:
    try:
        plan = _native.cpu.plan(convolution.problem())
    except ValueError as reason:
        raise _Declined(reason) from None
    tiling = f"{plan['blocking']} ({plan['isa']})"
    return Choice("cpu", "", plan["kernel"], tiling, plan["workspace_bytes"])


def _plan_tuned(convolution: Convolution, device: Any, tuned: cache.Tuned | None) -> Choice:
    if tuned and tuned.scheme:
        try:
            return _plan_cuda(convolution, "cuda", device, tuned.scheme, tuned.split_k)
        except _Declined:
            pass  # It was measured with another release.
    return _plan_cuda(convolution, "cuda", device)


def _plan_cuda(
    convolution: Convolution, name: str, device: Any, scheme: str = "", split_k: int = 0
) -> Choice:
    try:
        plan = _native.cuda.plans(convolution.problem(), device, scheme, split_k)[0]
    except ValueError as reason:
        raise _Declined(reason) from None
    tiling = plan["scheme"] + f" split_k={plan['split_k']}" * (plan["split_k"] > 1)
    return Choice(name, "", plan["family"], tiling, plan["workspace_bytes"], scheme, split_k)


def _with_static_shapes(convolution: Convolution) -> Convolution:
    """A likely member of a symbolic family. Its workspace is only a budget, so any will do."""
    if not is_symbolic(convolution.shapes):
        return convolution

    def guess(size: int, least: int = 0) -> int:
        return _GUESSED_SIZE + least if is_symbolic(size) else size

    params = convolution.params
    *kernel, inputs, outputs = convolution.w_shape
    inputs, outputs = guess(inputs), guess(outputs // params.groups) * params.groups
    axes = zip(convolution.x_shape[1:-1], params._window, params.padding, strict=True)
    image = [guess(size, max(0, window - sum(pads))) for size, window, pads in axes]
    x_shape = (guess(convolution.x_shape[0]), *image, inputs * params.groups)
    static = Convolution.of(params, x_shape, (*kernel, inputs, outputs), convolution.dtype)
    return convolution.with_shapes(static.shapes)


def _gpu(target: Target) -> tuple[Any, str]:
    """The GPU's properties, and the name under which it is tuned."""
    if target.pose_as_h100:
        return _native.cuda.h100(), H100_KIND
    device = _local_gpu()
    if isinstance(device, str):
        _warn_once(device)
        raise _Declined(device)
    return device, _local_gpu_kind()


@functools.cache
def _local_gpu() -> Any:
    """The first GPU, or what is wrong with its driver."""
    try:
        return _native.cuda.local_device()
    except RuntimeError as error:
        return str(error)


def _local_gpu_kind() -> str:
    try:
        return jax.local_devices(backend="cuda")[0].device_kind
    except RuntimeError:  # The program is lowered for a GPU that JAX itself does not drive.
        return "unknown"


@functools.cache
def _warn_once(driver_problem: str) -> None:
    warnings.warn(f"jaxconv falls back to XLA: {driver_problem}", stacklevel=2)
