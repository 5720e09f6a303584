"""Decides what runs a convolution. A handler cannot fall back, so this happens at lowering."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax

from jaxconv import _native
from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Operation, is_symbolic
from jaxconv._core.schemes import TilingScheme
from jaxconv._selection import hosts, precision
from jaxconv._selection.measured import Measured, look_up, tables
from jaxconv._system import devices, settings
from jaxconv._system.cards import CARDS, Card
from jaxconv._system.settings import IMPLEMENTATIONS

KERNEL_DTYPES = ("bfloat16", "float16", "float32")
HOPPER = 90

_PLATFORMS = {"cuda": "cuda", "cpu": "cpu", "simulator": "cpu"}
_MAX_SIZE = 2**31 - 1
_GUESSED_SIZE = 32
_NO_CUDA = "this build of jaxconv has no CUDA kernels: {}"


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """What the caller asked for."""

    implementation: str | None = None
    tiling: TilingScheme | None = None
    xla_is_better: str = ""  # Why, if the caller's types show it. Only `None` takes the advice.

    @staticmethod
    def parse(implementation: Any, tiling: Any = None) -> "Dispatch":
        if implementation is None:
            implementation = settings.implementation()
        elif not isinstance(implementation, str) or implementation not in IMPLEMENTATIONS:
            raise ValueError(
                f"implementation is {implementation!r}. Use one of {IMPLEMENTATIONS}, or leave it "
                "unset to let jaxconv choose."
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
    card: Card | None = None  # In place of this machine's GPU.
    across_hosts: bool = False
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
    plan: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Of the CUDA kernels.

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
        return _NO_CUDA.format(_native.why_no_cuda)
    if dtype not in KERNEL_DTYPES:
        return f"the kernels take {', '.join(KERNEL_DTYPES)}, not {dtype}"
    if result_dtype not in (dtype, "float32"):
        return f"the kernels turn {dtype} into itself or float32, not {result_dtype}"
    is_depthwise = convolution.w_shape[-2] == 1  # Those kernels keep float32.
    if implementation != "cpu" and not is_depthwise and (ban := precision.tf32_ban(convolution)):
        return ban
    for name, value in convolution.geometry().items():
        if is_symbolic(value):
            return f"{name} is {value}, which depends on a symbolic size"
        if any(abs(size) > _MAX_SIZE for size in jax.tree.leaves(value)):
            return f"{name} is {value}, but the limit is 2^31 - 1"
    return None


def unproven(convolution: Convolution, kernel: str, architecture: int) -> str | None:
    """Why `None` leaves to XLA what this CUDA kernel could run, until it is measured faster."""
    is_dense = convolution.params.groups == 1
    to_weights = convolution.operation == Operation.BACKWARD_WEIGHT
    if architecture != HOPPER:
        case = f"on sm_{architecture}"
    elif is_dense and to_weights and kernel == "portable" and convolution.dtype.name == "float32":
        case = "for a dense float32 weight gradient"
    elif is_dense and precision.filters_signals(convolution):
        case = "for one channel of float32"
    else:
        return None
    return f"{case}, ours run only where they were measured to be faster; set JAXCONV_AUTOTUNE=1"


def tunable(convolution: Convolution, dispatch: Dispatch, target: Target) -> str | None:
    """The implementation whose measurements would decide this choice, if any would."""
    name = dispatch.implementation
    if name in ("xla", "cpu") or dispatch.tiling or (name is None and dispatch.xla_is_better):
        return None
    name = name or target.platform
    if name is None or target.for_export or _PLATFORMS[name] != target.platform:
        return None
    return None if convolution.is_empty or refusal(convolution, name) else name


def _choose_freely(convolution: Convolution, dispatch: Dispatch, target: Target) -> Choice:
    if target.platform is None:
        raise _Declined("the kernels run on CPUs and NVIDIA GPUs only")
    if target.for_export:
        raise _Declined("an exported program stays portable unless it names an implementation")
    if target.platform == "cuda" and not target.card:
        _require_working_gpu(target)
    if reason := dispatch.xla_is_better or refusal(convolution, target.platform):
        raise _Declined(reason)
    if convolution.is_empty:
        return _NOTHING_TO_MULTIPLY
    convolution = _with_static_shapes(convolution)

    device, kind = _gpu(target) if target.platform == "cuda" else (None, devices.processor())
    measured = look_up(convolution, tables(target.platform, kind, target.across_hosts, device))
    if measured.winner == "xla":
        raise _Declined(f"XLA was measured to be faster on {measured.kind}")
    if device is None:
        return _plan_cpu(convolution, target)
    choice = _plan_measured(convolution, "cuda", device, measured)
    has_won = measured.winner == "jaxconv" and measured.scheme in ("", choice.scheme)
    if not has_won and (reason := unproven(convolution, choice.kernel, device.architecture)):
        raise _Declined(reason)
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
        return _plan_cpu(convolution, target)

    if name == "simulator":
        device, kind = _native.simulator.device(), name
    elif target.for_export or not (target.card or target.across_hosts or _has_driver()):
        # Only the workspace budget depends on this. The handler reports a missing driver.
        device, kind = CARDS["h100"].device(), ""
    else:
        device, kind = _gpu(target)
    if tiling is not None:
        return _plan_cuda(convolution, name, device, tiling.name, int(tiling.split_k or 0), True)
    measured = Measured()
    if kind and not target.for_export:
        measured = look_up(convolution, tables(name, kind, target.across_hosts, device))
    return _plan_measured(convolution, name, device, measured, is_named=True)


_NOTHING_TO_MULTIPLY = Choice("xla", "a tensor is empty, so there is nothing to multiply")


def _plan_cpu(convolution: Convolution, target: Target) -> Choice:
    devices.instruction_set()  # A bad setting is an error, and no reason to run XLA.
    try:
        plan = _native.cpu.plan(convolution.problem(), any_host=target.across_hosts)
    except ValueError as reason:
        raise _Declined(reason) from None
    tiling = "as each host plans" if target.across_hosts else f"{plan['blocking']} ({plan['isa']})"
    return Choice("cpu", "", plan["kernel"], tiling, plan["workspace_bytes"])


def _plan_measured(
    convolution: Convolution, name: str, device: Any, measured: Measured, is_named: bool = False
) -> Choice:
    if measured.scheme:
        try:
            return _plan_cuda(convolution, name, device, measured.scheme, measured.split_k)
        except _Declined:
            pass  # It was measured with another release.
    return _plan_cuda(convolution, name, device, is_named=is_named)


def _plan_cuda(
    convolution: Convolution,
    name: str,
    device: Any,
    scheme: str = "",
    split_k: int = 0,
    is_named: bool = False,
) -> Choice:
    try:
        plan = precision.precise_plans(convolution, device, scheme, split_k, is_named)[0]
    except ValueError as reason:
        raise _Declined(reason) from None
    if precision.needs_float32(convolution):
        scheme = plan["scheme"]  # The handler knows nothing of precision.
    tiling = plan["scheme"] + f" split_k={plan['split_k']}" * (plan["split_k"] > 1)
    return Choice(name, "", plan["family"], tiling, plan["workspace_bytes"], scheme, split_k, plan)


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
    if card := target.card or (hosts.job_card() if target.across_hosts else None):
        return card.device(), card.kind
    return devices.local_gpu(), devices.local_gpu_kind()


def _has_driver() -> bool:
    return not isinstance(devices.local_gpu(), str)


def _require_working_gpu(target: Target) -> None:
    if _native.has_cuda and _has_driver():
        return
    problem = devices.local_gpu() if _native.has_cuda else _NO_CUDA.format(_native.why_no_cuda)
    if target.across_hosts:
        raise ValueError(
            f"jaxconv's kernels cannot run in process {jax.process_index()}: {problem}\n"
            "If it fell back to XLA alone, the job's programs would differ. Mend this host, or "
            "set JAXCONV_IMPLEMENTATION=xla on all of them."
        )
    _warn_once(problem)
    raise _Declined(problem)


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"jaxconv falls back to XLA: {problem}", stacklevel=2)
