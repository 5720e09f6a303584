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

from jaxconv._core import apart
from jaxconv._core.convolution import Convolution
from jaxconv._frontend import marks
from jaxconv._lowering.sharding import survey
from jaxconv._lowering.sharding.deferral import may_be_ours
from jaxconv._lowering.sharding.partition import Partition
from jaxconv._primitives.primitive import calls_in, conv_p, plain_calls, resampling_p, tangent_p
from jaxconv._selection.dispatch import Dispatch
from jaxconv._selection.target import Target
from jaxconv._system.devices import default_device


@dataclasses.dataclass(frozen=True)
class Call:
    """One of ours, as it was traced."""

    whole: Convolution
    dispatch: Dispatch
    partition: Partition | None = None
    is_spread: bool = False  # Whether XLA has several devices for it.

    def parts(self, target: Target) -> list[Convolution]:
        """What one device computes at a time, which is what is planned and tuned."""
        if not (partition := self.ours_to_divide(target)):
            return plain_calls(self.whole)
        return plain_calls(partition.local(apart.remainder(self.whole, partition.stages)))

    def ours_to_divide(self, target: Target) -> Partition | None:
        return self.partition if may_be_ours(self.whole, self.dispatch, target) else None


@dataclasses.dataclass(frozen=True)
class Program:
    """A function, traced as `jit` would trace it."""

    calls: list[Call | core.JaxprEqn]  # The convolutions: ours, and the equations of lax's.
    arrays: list[Any]  # That it takes.
    devices: int

    @property
    def platform(self) -> str | None:
        arrays = [array for array in self.arrays if _is_committed(array)]
        local = next(iter(arrays[0].devices())) if arrays else default_device()
        is_cuda = local.platform == "gpu" and "cuda" in local.client.platform_version.lower()
        return "cuda" if is_cuda else "cpu" if local.platform == "cpu" else None


def _is_committed(value: Any) -> bool:
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return is_concrete and value.committed


def avals(equation: core.JaxprEqn) -> list[Any]:
    return [variable.aval for variable in (*equation.invars, *equation.outvars)]


def convolutions_in(f: Callable[..., Any], *args: Any) -> list[Convolution]:
    program = trace(f, args)
    ours = (call for call in program.calls if isinstance(call, Call))
    return [part for call in ours for part in call.parts(Target(program.platform))]


def trace(f: Callable[..., Any], args: Sequence[Any]) -> Program:
    """Traces the arrays in `f` and `args`. The rest, such as a model's settings, stays as it is.

    A model that is a pytree is rebuilt around its traced arrays, so only that copy is updated.
    """
    leaves, structure = jax.tree.flatten((_as_pytree(f), args))
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(traced: dict[int, Any]) -> list[jax.Array]:
        f, args = jax.tree.unflatten(structure, [traced.get(*pair) for pair in enumerate(leaves)])
        # XLA drops what no result needs, and a model may keep its results in itself.
        results = jax.tree.leaves((f(*args), f, args))
        return [a for a in results if isinstance(a, jax.Array) and isinstance(a.dtype, np.dtype)]

    closed = jax.make_jaxpr(call)(arrays)
    equations = list(_walk(closed.jaxpr))
    placed = [*arrays.values(), *closed.consts, jax.sharding.get_abstract_mesh()]
    placed += [value for equation in equations for value in equation.params.values()]
    placed += [variable.aval for equation in equations for variable in equation.outvars]
    devices = max(1, *map(_device_count, placed))
    notes = survey.take(closed, list(arrays.values())) if devices > 1 else {}
    calls = [found for equation in equations for found in _calls(equation, devices, notes)]
    return Program(calls, list(arrays.values()), devices)


def _calls(equation: core.JaxprEqn, devices: int, notes: survey.Notes) -> Iterator[Any]:
    if equation.primitive is lax_conv_p:
        yield equation
    if equation.primitive not in (conv_p, resampling_p, tangent_p):
        return
    meshes = [aval.sharding.mesh for aval in avals(equation)]
    if mesh := next((mesh for mesh in meshes if mesh.manual_axes), None):
        devices = mesh.size // math.prod(mesh.shape[axis] for axis in mesh.manual_axes)
    is_tangent, dispatch = equation.primitive is tangent_p, equation.params["dispatch"]
    for whole in calls_in(equation) if is_tangent else [equation.params["convolution"]]:
        # Equal calls take their partitions in turn. XLA may have merged some of them.
        alike = notes.get((whole, dispatch), []) if devices > 1 else []
        partition = alike.pop(0) if len(alike) > 1 else next(iter(alike), None)
        yield Call(whole, dispatch, partition, devices > 1)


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
                if call.primitive in (conv_p, resampling_p):
                    # With this one's variables, which know the mesh.
                    yield equation.replace(primitive=call.primitive, params=call.params)
            continue
        yield equation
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
