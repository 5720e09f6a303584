"""The policy: our kernels or XLA, by what the caller asked for and what has been measured."""

from typing import Any

from jaxconv import _native
from jaxconv._core.architectures import facts_of
from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Operation, is_symbolic
from jaxconv._core.schemes import TilingScheme
from jaxconv._selection import precision, stages
from jaxconv._selection.dispatch import Dispatch
from jaxconv._selection.measured import Measured, has_won_on_record, look_up, tables
from jaxconv._selection.planning import (
    Choice,
    plan_cpu,
    plan_cuda,
    plan_measured,
    with_static_shapes,
)
from jaxconv._selection.support import Declined, refusal, refused
from jaxconv._selection.target import Target, gpu_of, has_driver, require_working_gpu
from jaxconv._selection.thin import thinness
from jaxconv._system import devices
from jaxconv._system.cards import ASSUMED

_PLATFORMS = {"cuda": "cuda", "cpu": "cpu", "simulator": "cpu"}


def choose(convolution: Convolution, dispatch: Dispatch, target: Target) -> Choice:
    """Raises ValueError if a named implementation cannot run the convolution."""
    name = dispatch.implementation
    if name == "xla":
        return Choice("xla", 'implementation="xla"')
    try:
        if name is None:
            return _choose_freely(convolution, dispatch, target)
        return _choose_named(convolution, name, dispatch.tiling, target)
    except Declined as reason:
        if name is None:
            return Choice("xla", str(reason))
        raise refused(name, convolution, str(reason)) from None


def unproven(convolution: Convolution, kernel: str, architecture: int) -> str | None:
    """Why `None` leaves to XLA what this CUDA kernel could run, until it is measured faster."""
    is_dense = convolution.params.groups == 1
    is_float32 = precision.multiplies_float32(convolution)
    to_weights = convolution.operation == Operation.BACKWARD_WEIGHT
    if not facts_of(architecture).by_default:
        case = f"on sm_{architecture}"
    elif is_dense and to_weights and kernel == "portable" and is_float32:
        case = "for a dense float32 weight gradient"
    elif is_dense and precision.filters_signals(convolution):
        case = "for one channel of float32"
    elif convolution.is_quantised and not has_won_on_record(
        kernel, convolution.rhs_dtype.name, architecture
    ):
        return (
            f"no GPU on record has confirmed the {kernel} kernel in {convolution.rhs_dtype}, so it "
            "runs only where autotune has checked and timed it; set JAXCONV_AUTOTUNE=1"
        )
    else:
        return None
    return f"{case}, ours run only where they were measured to be faster; set JAXCONV_AUTOTUNE=1"


def tunable(convolution: Convolution, dispatch: Dispatch, target: Target) -> str | None:
    """The implementation whose measurements would decide this choice, if any would."""
    name = dispatch.implementation
    if name in ("xla", "cpu") or dispatch.tiling:
        return None
    name = name or target.platform
    if name is None or target.for_export or _PLATFORMS[name] != target.platform:
        return None
    return None if convolution.is_empty or refusal(convolution, name) else name


def _choose_freely(convolution: Convolution, dispatch: Dispatch, target: Target) -> Choice:
    if target.platform is None:
        raise Declined("the kernels run on CPUs and NVIDIA GPUs only")
    if target.for_export:
        raise Declined("an exported program stays portable unless it names an implementation")
    if target.platform == "cuda" and not target.card:
        require_working_gpu(target)
    if reason := refusal(convolution, target.platform):
        raise Declined(reason)
    if convolution.is_empty:
        return _NOTHING_TO_MULTIPLY
    convolution = with_static_shapes(convolution)

    device, kind = gpu_of(target) if target.platform == "cuda" else (None, devices.processor())
    sources = tables(target.platform, kind, target.across_hosts, device)
    measured = look_up(convolution, target.platform, sources)
    if measured.winner == "xla":
        raise Declined(f"XLA was measured to be faster on {measured.kind}")
    if device is None:
        choice = stages.best(convolution, lambda call: plan_cpu(call, target))
        if not measured.winner and (reason := thinness(convolution)):
            raise Declined(reason)
        return choice

    def vouched_for(choice: Choice) -> Choice:
        has_won = measured.winner == "jaxconv" and measured.scheme in ("", choice.scheme)
        if not has_won and (reason := unproven(convolution, choice.kernel, device.architecture)):
            raise Declined(reason)
        if not has_won and (reason := precision.slowness(convolution, choice.plan, device)):
            raise Declined(reason)
        return choice

    def plan(call: Convolution) -> Choice:
        choice = plan_measured(call, "cuda", device, measured)
        # Rather than leave all to XLA, run a step apart from the kernel that was checked.
        return vouched_for(choice) if call.is_quantised else choice

    return vouched_for(stages.best(convolution, plan, device.memory_bytes_per_second))


def _choose_named(
    convolution: Convolution, name: str, tiling: TilingScheme | None, target: Target
) -> Choice:
    if reason := refusal(convolution, name):
        raise Declined(reason)
    if _PLATFORMS[name] not in (target.platform, *target.platforms):
        advice = (
            'without an NVIDIA GPU and JAX\'s CUDA plugin, use implementation="simulator"'
            if name == "cuda"
            else 'move the operands with jax.device_put(x, jax.devices("cpu")[0])'
        )
        raise Declined(f"the program is for {target.platform or 'another platform'}; {advice}")
    if convolution.is_empty:
        return _NOTHING_TO_MULTIPLY
    must_travel = target.for_export or is_symbolic(convolution.shapes)
    convolution = with_static_shapes(convolution)
    if name == "cpu":
        return stages.best(convolution, lambda call: plan_cpu(call, target))

    if name == "simulator":
        device, kind = _native.simulator.device(), name
    elif target.for_export or not (target.card or target.across_hosts or has_driver()):
        # Only the workspace budget depends on this. The handler reports a missing driver.
        device, kind = ASSUMED.device(), ""
    else:
        device, kind = gpu_of(target)
    if tiling is not None:
        split_k = int(tiling.split_k or 0)
        return stages.best(
            convolution, lambda c: plan_cuda(c, name, device, tiling.name, split_k, True)
        )
    measured = Measured()
    if kind and not target.for_export:
        measured = look_up(convolution, name, tables(name, kind, target.across_hosts, device))

    def plan(call: Convolution) -> Choice:
        if must_travel and (call.is_quantised or not call.fusion.is_basic):
            _require_portable(call, device)
        return plan_measured(call, name, device, measured, is_named=True)

    return stages.best(convolution, plan, device.memory_bytes_per_second)


def _require_portable(convolution: Convolution, device: Any) -> None:
    """Only the portable kernel is sure to run on another GPU, and at another size."""
    if convolution.is_quantised and convolution.rhs_dtype.name != "int8":
        raise Declined(
            f"only Hopper has kernels for {convolution.rhs_dtype}, but an exported program must "
            "run on any GPU and at any size; name a tiling if it need not"
        )
    family = "portable_int8" if convolution.is_quantised else "portable"
    scheme = next(s.name for s in TilingScheme.compiled() if s.kernel == family)
    try:
        _native.cuda.plans(convolution.problem(), device, scheme, 1)
    except ValueError as reason:
        raise Declined(reason) from None


_NOTHING_TO_MULTIPLY = Choice("xla", "a tensor is empty, so there is nothing to multiply")
