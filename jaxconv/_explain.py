"""explain(): the convolutions of a function, and what lowering would choose for each."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core.primitives import conv_general_dilated_p as lax_conv_p

from jaxconv import _arguments, _drop_in
from jaxconv._convolution import Convolution
from jaxconv._instances import Instances
from jaxconv._primitive import calls_of_resampling, conv_p, resampling_p
from jaxconv._selection import Target, choose
from jaxconv._table import Table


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
    reason: str = ""  # Why XLA runs it, or why the named implementation would raise.


def explain(f: Callable[..., Any], *args: Any, device: str | None = None) -> Table[Row]:
    """Lists the convolutions in `f(*args)`: what would run each, and why. Nothing is run.

    Args:
        f: Any function that JAX can trace. Pass `jax.grad(f)` to see the gradients too.
        *args: Its arguments. `jax.ShapeDtypeStruct` will do for arrays.
        device: "cpu", or "h100" to answer for that GPU on any machine. By default, the device
            on which the call would run.
    """
    target = _target(device, args)
    return Table(tuple(_row(equation, target) for equation in _equations(f, args)))


def convolutions_in(f: Callable[..., Any], *args: Any) -> list[Convolution]:
    """Our convolutions in `f(*args)`, each as the instance that lowering plans for."""
    return [_instance(e) for e in _equations(f, args) if e.primitive is conv_p]


def _target(device: Any, args: Sequence[Any]) -> Target:
    if device is None:
        arrays = [a for a in jax.tree.leaves(args) if _is_committed(a)]
        local = next(iter(arrays[0].devices())) if arrays else default_device()
        is_cuda = local.platform == "gpu" and "cuda" in local.client.platform_version.lower()
        return Target("cuda" if is_cuda else "cpu" if local.platform == "cpu" else None)
    targets = {"cpu": Target("cpu"), "h100": Target("cuda", pose_as_h100=True)}
    if str(device).lower() not in targets:
        raise ValueError(
            f"device is {device!r}. Use one of {tuple(targets)}, or None for this one."
        )
    return targets[str(device).lower()]


def _is_committed(value: Any) -> bool:
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and value.committed


def default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _equations(f: Callable[..., Any], args: Sequence[Any]) -> Iterator[core.JaxprEqn]:
    """Traces the arrays among `args`. The rest, such as a model's settings, stays as it is."""
    leaves, structure = jax.tree.flatten(args)
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(traced: dict[int, Any]) -> None:
        f(*jax.tree.unflatten(structure, [traced.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return _walk(jax.make_jaxpr(call)(arrays).jaxpr)


def _walk(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive in (conv_p, lax_conv_p):
            yield equation
        if equation.primitive is resampling_p:
            yield from calls_of_resampling(equation)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _walk(inner)


def _avals(equation: core.JaxprEqn) -> list[Any]:
    return [variable.aval for variable in (*equation.invars, *equation.outvars)]


def _instance(equation: core.JaxprEqn) -> Convolution:
    meshes = [aval.sharding.mesh for aval in _avals(equation)]
    devices = max(
        math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
        for mesh in meshes
    )
    return Instances.cut(equation.params["convolution"], devices).one


def _row(equation: core.JaxprEqn, target: Target) -> Row:
    if equation.primitive is lax_conv_p:
        lhs, rhs, result = _avals(equation)
        shapes = "{} * {} -> {}".format(*map(_arguments.shown, (lhs, rhs, result)))
        reason = _drop_in.unsupported(rhs.shape, equation.params)
        return Row("lax", shapes, "", "xla", reason=reason or "a call of lax, outside patch()")

    instance, dispatch = _instance(equation), equation.params["dispatch"]
    what = (instance.operation.name.lower(), instance.signature(), instance.options())
    try:
        choice = choose(instance, dispatch, target)
    except ValueError as error:
        return Row(*what, "error", reason=str(error))
    plan = (choice.kernel, choice.tiling, choice.workspace_bytes)
    return Row(*what, choice.implementation, *plan, reason=choice.reason)
