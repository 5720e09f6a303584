"""Finds the convolutions of a function, each as lowering will see it."""

import dataclasses
import functools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.core.primitives import conv_general_dilated_p as lax_conv_p

from jaxconv._core.convolution import Convolution
from jaxconv._frontend import marks
from jaxconv._lowering.instances import Instances
from jaxconv._primitives.primitive import calls_in, conv_p, resampling_p, tangent_p


@dataclasses.dataclass(frozen=True)
class Program:
    """A call, traced as `jit` would trace it."""

    equations: list[core.JaxprEqn]  # The convolutions: ours and lax's.
    arrays: list[Any]  # That it takes.
    devices: int

    def instance(self, equation: core.JaxprEqn) -> Convolution:
        """What one device computes at a time, which is what is planned and tuned."""
        meshes = [aval.sharding.mesh for aval in avals(equation)]
        devices = self.devices
        if mesh := next((mesh for mesh in meshes if mesh.manual_axes), None):
            sizes = mesh.shape.items()
            devices = math.prod(size for axis, size in sizes if axis not in mesh.manual_axes)
        return Instances.cut(equation.params["convolution"], devices).one


def avals(equation: core.JaxprEqn) -> list[Any]:
    return [variable.aval for variable in (*equation.invars, *equation.outvars)]


def convolutions_in(f: Callable[..., Any], *args: Any) -> list[Convolution]:
    program = trace(f, args)
    return [program.instance(e) for e in program.equations if e.primitive is conv_p]


def trace(f: Callable[..., Any], args: Sequence[Any]) -> Program:
    """Traces the arrays in `f` and `args`. The rest, such as a model's settings, stays as it is.

    A model that is a pytree is rebuilt around its traced arrays, so only that copy is updated.
    """
    leaves, structure = jax.tree.flatten((_as_pytree(f), args))
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(traced: dict[int, Any]) -> None:
        f, args = jax.tree.unflatten(structure, [traced.get(*pair) for pair in enumerate(leaves)])
        f(*args)

    closed = jax.make_jaxpr(call)(arrays)
    equations = list(_walk(closed.jaxpr))
    placed = [*arrays.values(), *closed.consts, jax.sharding.get_abstract_mesh()]
    placed += [value for equation in equations for value in equation.params.values()]
    placed += [variable.aval for equation in equations for variable in equation.outvars]
    return Program(
        [equation for equation in equations if equation.primitive in (conv_p, lax_conv_p)],
        list(arrays.values()),
        max(1, *map(_device_count, placed)),
    )


def _as_pytree(f: Callable[..., Any]) -> Any:
    """Opens up the callables that hold arguments."""
    if type(f) is functools.partial:
        return jax.tree_util.Partial(_call, _as_pytree(f.func), *f.args, **f.keywords)
    if isinstance(f, types.MethodType):
        return jax.tree_util.Partial(f.__func__, f.__self__)
    return f


def _call(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return f(*args, **kwargs)


def _walk(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive is lax_conv_p and marks.mark_of(equation.params):
            meaning = functools.partial(marks.meaning, equation.params)
            operands = (jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals(equation)[:2])
            for call in _walk(jax.make_jaxpr(meaning)(*operands).jaxpr):
                if call.primitive is conv_p:  # With this one's variables, which know the mesh.
                    yield equation.replace(primitive=conv_p, params=call.params)
            continue
        yield equation
        if equation.primitive in (resampling_p, tangent_p):
            yield from calls_in(equation)
        for inner in core.jaxprs_in_params(equation.params):
            yield from _walk(inner)


def _device_count(value: Any) -> int:
    """One sharding anywhere in a program, as in `jit(in_shardings=...)`, gives it its devices."""
    if isinstance(value, jax.core.Tracer):
        value = jax.typeof(value)
    if isinstance(value, (jax.Array, jax.ShapeDtypeStruct, jax.core.ShapedArray)):
        value = value.sharding
    if isinstance(value, jax.NamedSharding):
        value = value.mesh
    if isinstance(value, (jax.sharding.Mesh, jax.sharding.AbstractMesh)):
        return value.size
    if isinstance(value, jax.sharding.Sharding):
        return value.num_devices
    return max(map(_device_count, value), default=1) if isinstance(value, tuple) else 1
