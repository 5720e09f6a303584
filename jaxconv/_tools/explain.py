"""explain(): the convolutions of a function, and what lowering would choose for each."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jaxconv._frontend import arguments, from_lax
from jaxconv._primitives.primitive import conv_p
from jaxconv._selection import hosts
from jaxconv._selection.choice import choose
from jaxconv._selection.target import Target
from jaxconv._system import cards
from jaxconv._system.devices import default_device
from jaxconv._system.settings import keyword
from jaxconv._tools.table import Table
from jaxconv._tools.tracing import Program, avals, trace


@dataclasses.dataclass(frozen=True)
class Row:
    """One convolution. On several devices, the shapes are those of one device's part."""

    operation: str
    shapes: str
    options: str
    implementation: str
    kernel: str = ""
    tiling: str = ""
    workspace_bytes: int = 0
    reason: str = ""  # Why XLA runs it or a named implementation would raise, and what runs apart.


def explain(f: Callable[..., Any], *args: Any, device: str | None = None) -> Table[Row]:
    """Lists the convolutions in `f(*args)`: what would run each, and why. Nothing is run.

    Args:
        f: Any function or model that JAX can trace. Pass `jax.grad(f)` to see the gradients too,
            and `functools.partial(f, **kwargs)` to give it keyword arguments.
        *args: Its arguments. `jax.ShapeDtypeStruct` will do for arrays, among the keywords too.
        device: "cpu", or a GPU such as "h100", "a100" or "b200", to answer for it on any machine.
            By default, the device on which the call would run.
    """
    named = None if device is None else _named_target(device)
    program = trace(f, args)
    target = named or Target(_platform(program))
    target = dataclasses.replace(target, across_hosts=hosts.may_span_hosts(program.devices))
    return Table(tuple(_row(program, equation, target) for equation in program.equations))


def _named_target(device: Any) -> Target:
    if keyword(str(device)) == "cpu":
        return Target("cpu")
    if card := cards.find(str(device)):
        return Target("cuda", card=card)
    raise ValueError(
        f"device is {device!r}. Use one of {('cpu', *cards.CARDS)}, or None for this one."
    )


def _platform(program: Program) -> str | None:
    arrays = [array for array in program.arrays if _is_committed(array)]
    local = next(iter(arrays[0].devices())) if arrays else default_device()
    is_cuda = local.platform == "gpu" and "cuda" in local.client.platform_version.lower()
    return "cuda" if is_cuda else "cpu" if local.platform == "cpu" else None


def _is_committed(value: Any) -> bool:
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and value.committed


def _row(program: Program, equation: core.JaxprEqn, target: Target) -> Row:
    if equation.primitive is not conv_p:
        lhs, rhs, result = avals(equation)
        shapes = "{} * {} -> {}".format(*map(arguments.shown, (lhs, rhs, result)))
        reason = from_lax.unsupported(rhs.shape, equation.params)
        return Row("lax", shapes, "", "xla", reason=reason or "a call of lax, outside patch()")

    instance, dispatch = program.instance(equation), equation.params["dispatch"]
    what = (instance.operation.name.lower(), instance.signature(), instance.options())
    try:
        choice = choose(instance, dispatch, target)
    except ValueError as error:
        return Row(*what, "error", reason=str(error))
    reason = "; ".join(filter(None, [choice.reason, dispatch.note]))
    plan = (choice.kernel, choice.tiling, choice.workspace_bytes)
    return Row(*what, choice.implementation, *plan, reason=reason)
