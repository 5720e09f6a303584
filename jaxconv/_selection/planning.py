"""Asks the native planners which kernel would run a convolution, and in how much workspace."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxconv import _native
from jaxconv._core.convolution import Convolution
from jaxconv._core.params import is_symbolic
from jaxconv._selection import precision
from jaxconv._selection.measured import Measured
from jaxconv._selection.support import Declined
from jaxconv._selection.target import Target
from jaxconv._system import devices

_GUESSED_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Choice:
    """What will run."""

    implementation: str
    reason: str = ""  # Why XLA, or which steps run apart.
    kernel: str = ""
    tiling: str = ""
    workspace_bytes: int = 0
    scheme: str = ""  # With split_k, what the call carries. By default the handler chooses.
    split_k: int = 0
    plan: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Of the CUDA kernels.
    apart: tuple[str, ...] = ()  # The stages that JAX does. The rest is of the call that is left.

    def __str__(self) -> str:
        if self.implementation == "xla":
            return f"xla: {self.reason}"
        return (
            f"{self.implementation}: {self.kernel} kernel, {self.tiling}, "
            f"{self.workspace_bytes} bytes of workspace"
        ) + f"; {self.reason}" * bool(self.reason)


def plan_cpu(convolution: Convolution, target: Target) -> Choice:
    devices.instruction_set()  # A bad setting is an error, and no reason to run XLA.
    try:
        plan = _native.cpu.plan(convolution.problem(), any_host=target.across_hosts)
    except ValueError as reason:
        raise Declined(reason) from None
    tiling = "as each host plans" if target.across_hosts else f"{plan['blocking']} ({plan['isa']})"
    return Choice("cpu", "", plan["kernel"], tiling, plan["workspace_bytes"])


def plan_measured(
    convolution: Convolution, name: str, device: Any, measured: Measured, is_named: bool = False
) -> Choice:
    if measured.scheme:
        try:
            return plan_cuda(convolution, name, device, measured.scheme, measured.split_k)
        except Declined:
            pass  # It was measured with another release.
    return plan_cuda(convolution, name, device, is_named=is_named)


def plan_cuda(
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
        raise Declined(reason) from None
    # The scheme is all that tells the handler of precision.
    if not scheme and precision.tf32_ban(convolution):
        scheme = precision.any_scheme(convolution)
    elif precision.needs_float32(convolution):
        scheme, split_k = plan["scheme"], split_k and plan["split_k"]
    tiling = plan["scheme"] + f" split_k={plan['split_k']}" * (plan["split_k"] > 1)
    return Choice(name, "", plan["family"], tiling, plan["workspace_bytes"], scheme, split_k, plan)


def with_static_shapes(convolution: Convolution) -> Convolution:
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
    static = Convolution.of(params, x_shape, (*kernel, inputs, outputs), convolution.lhs_dtype)
    return convolution.with_shapes(static.shapes)
