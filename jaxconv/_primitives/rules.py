"""The rules of both kinds of equation, on arrays by name. A zero is simply absent."""

import functools
from collections.abc import Callable

import jax

from jaxconv._core import apart, steps
from jaxconv._core.apart import Run
from jaxconv._core.convolution import Convolution
from jaxconv._core.steps import Arrays
from jaxconv._primitives import linear, training

# Binds the tangent of a layer: from what is known and what moves, to the results' tangents.
BindTangent = Callable[[Convolution, Arrays, Arrays], Arrays]


def _with_a_stage_apart(run: Run, call: Convolution, fixed: Arrays, others: Arrays) -> Arrays:
    """One step nearer to a multilinear call, whose rules are plain."""
    return apart.compute(run, apart.stages_of(call)[:1], call, {**fixed, **others})


def jvp(
    run: Run, bind_tangent: BindTangent | None, call: Convolution, arrays: Arrays, moving: Arrays
) -> tuple[Arrays, Arrays]:
    if not moving:
        return run(call, arrays), {}
    if bind_tangent and training.suits(call, set(moving)):
        results, known = training.forward(run, call, arrays, set(moving))
        return results, bind_tangent(call, known, moving)
    if linear.is_multilinear(call.fusion):
        return run(call, arrays), {"result": linear.tangent(run, call, arrays, moving)}
    in_jax = functools.partial(_with_a_stage_apart, run, call, arrays)
    return jax.jvp(in_jax, ({name: arrays[name] for name in moving},), (dict(moving),))


def transpose(
    run: Run, call: Convolution, implementation: str | None, known: Arrays, cotangents: Arrays
) -> Arrays:
    fusion = call.fusion
    curved = (fusion.activation, fusion.norm, fusion.input_quantum, fusion.requantise)
    is_curved = any(curved) or cotangents.keys() & {"variance", "peak"}
    if is_curved or not known.keys() & {"lhs", "rhs"}:
        raise TypeError(f"{call} is not linear, so it has no transpose. Use jax.vjp.")
    if not cotangents:
        return {}
    if linear.is_multilinear(fusion):
        return linear.transpose(run, call, implementation, known, cotangents["result"])

    def in_jax(unknown: Arrays) -> Arrays:
        results = _with_a_stage_apart(run, call, known, unknown)
        return {name: results[name] for name in cotangents}

    unknown = {t.name: t.struct for t in call.operand_tensors if t.name not in known}
    return steps.transposed(in_jax, dict(cotangents), unknown)[0]
