"""Which of a call's steps our kernels fuse, and which run apart."""

import dataclasses
import math
from collections.abc import Callable

from jaxconv._core import apart
from jaxconv._core.activations import OTHER_KINKS
from jaxconv._core.convolution import Convolution
from jaxconv._selection.planning import Choice
from jaxconv._selection.support import Declined

# A launch on a GPU takes as long as moving so many bytes, and a call on a CPU as long as this many.
_LAUNCH_BYTES, _CALL_BYTES = 8 << 20, 64 << 10


def _bytes_apart(convolution: Convolution, stages: tuple[str, ...], fixed: int) -> int:
    """What XLA moves for these stages, with `fixed` for each of its passes."""
    source, output = convolution.input.bytes, convolution.output.bytes
    taps, rank = convolution.params.kernel_size[0], convolution.params.dimensionality
    weights = math.prod(convolution.w_shape) * convolution.lhs_dtype.itemsize
    adds = bool(convolution.fusion.prologue and convolution.fusion.prologue.residual)
    moved = {
        "requantise": 8 * output,
        "peak": output + fixed,
        "statistics": 2 * output + fixed,
        "gate": (5 + 3 * adds) * source + fixed,
        "tail": 4 * output,
        "linear": 4 * output,
        "cotangent": 4 * output + fixed,
        "prologue": (2 + adds) * source,
        "segments": taps * (source + 4 * output + fixed),
        "padding": 2 * source,
        "fold": 2 * source,
        "margins": 2 * rank * (weights + 2 * fixed),
        "quantise": 2 * source,
        "zero_point": 4 * output + weights + fixed,
    }
    return sum(moved[name] + fixed for name in stages)


def best(
    convolution: Convolution, plan: Callable[[Convolution], Choice], bandwidth: float | None = None
) -> Choice:
    """The plan that should be fastest, with its passes. It raises Declined if there is none.

    Args:
        bandwidth: Of a GPU's memory. Without it, whatever can be fused is.
    """
    if convolution.fusion.is_basic and not convolution.is_quantised:
        return plan(convolution)
    fixed = _LAUNCH_BYTES if bandwidth else _CALL_BYTES
    moved = {s: _bytes_apart(convolution, s, fixed) for s in apart.choices(convolution)}
    found, least, complaints = None, math.inf, []
    for stages in sorted(moved, key=moved.__getitem__):
        seconds = moved[stages] / bandwidth if bandwidth else 0
        if seconds >= least:
            break
        if _has_foreign_slope(call := apart.remainder(convolution, stages)):
            continue
        try:
            choice = plan(call)
        except Declined as complaint:
            complaints.append(complaint)
            continue
        if (seconds := seconds + choice.plan["seconds"] if bandwidth else 0) < least:
            found, least = dataclasses.replace(choice, apart=stages), seconds
    if found is None:
        raise complaints[-1]
    return dataclasses.replace(found, reason=_reason(convolution, found.apart))


def _has_foreign_slope(call: Convolution) -> bool:
    fusion = call.fusion
    derivatives = [fusion.cotangent, fusion.input == "result" and fusion.prologue]
    return any(steps.activation in OTHER_KINKS for steps in derivatives if steps)


def _reason(convolution: Convolution, stages: tuple[str, ...]) -> str:
    return f"apart: {apart.words_of(convolution, stages)}" if stages else ""
