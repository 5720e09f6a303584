"""Derivatives of the multiplication itself. Its three operations are each other's transposes, with
any boundary."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core import boundary, steps
from jaxconv._core.apart import Run
from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import PLACES, Fusion
from jaxconv._core.steps import Arrays
from jaxconv._core.tensors import TENSORS, widened
from jaxconv._selection.support import KERNEL_DTYPES


def boundary_of(fusion: Fusion) -> Fusion:
    kept = ("input", "pad_modes", "state_frames", "segments")
    return Fusion(**{name: getattr(fusion, name) for name in kept})


def is_multilinear(fusion: Fusion) -> bool:
    """Whether it only adds to the product."""
    return fusion.replace(bias_dtype=None, residual=False) == boundary_of(fusion)


def product_tangents(
    run: Run, convolution: Convolution, known: Arrays, tangents: Arrays
) -> list[jax.Array]:
    """The terms of the tangent of its multiplication."""
    bare = convolution.replace(fusion=boundary_of(convolution.fusion))
    terms = []
    for place in PLACES[:2]:
        call, moved = bare, {place: tangents[place]} if place in tangents else {}
        if place == bare.fusion.input and "state" in tangents:
            moved = {place: jnp.zeros_like(bare.input.struct), **moved, "state": tangents["state"]}
        elif place == bare.fusion.input:
            call = bare.with_steps(state_frames=0)
        if moved:
            terms.append(run(call, {**known, **moved})["result"])
    return terms


def tangent(run: Run, convolution: Convolution, known: Arrays, tangents: Arrays) -> jax.Array:
    """Of the result of a multilinear call."""
    terms = product_tangents(run, convolution, known, tangents)
    if "residual" in tangents:
        terms.append(tangents["residual"])
    if "bias" in tangents:
        # Widened first, so that the transpose sums in float32.
        dtype = convolution.result_dtype
        bias = tangents["bias"].astype(widened(dtype))
        terms.append(lax.broadcast(bias, convolution.result.shape[:-1]).astype(dtype))
    return functools.reduce(lax.add, terms)


def transposed(convolution: Convolution, like: str, **own_steps: object) -> Convolution:
    """The call that computes x, w or y from the other two, across the same boundary."""
    operation = next(o for o, tensors in TENSORS.items() if tensors[2] == like)
    place = PLACES[TENSORS[operation].index(convolution.input.like)]
    fusion = convolution.fusion
    call = convolution.with_operation(operation).with_steps(
        input=place,
        pad_modes=fusion.pad_modes,
        state_frames=fusion.state_frames * (place != "result"),
        segments=fusion.segments,
        **own_steps,
    )
    only_wraps = call.fusion == Fusion(input="result", pad_modes=fusion.pad_modes)
    return call.with_steps(input="lhs") if only_wraps and boundary.is_periodic(call) else call


def factors_for(call: Convolution, by_likeness: Arrays) -> dict[str, jax.Array]:
    """Its lhs and rhs, out of x, w and y."""
    return {t.name: _cast(by_likeness[t.like], t.dtype) for t in call.main_tensors[:2]}


def state_gradient(run: Run, convolution: Convolution, known: Arrays, tensors: Arrays) -> jax.Array:
    """From w and the cotangent of the sums, which are among `tensors` as x, w or y."""
    output, ranges = convolution.output, boundary.whole(convolution)
    if convolution.fusion.segments:
        first = lax.broadcast_in_dim(known["segments"] == 0, output.shape, (0, 1))
        tensors = {**tensors, output.like: jnp.where(first, tensors[output.like], 0)}
    ranges[0] = (-convolution.fusion.state_frames, 0)
    of_state = boundary.over(convolution, ranges).with_steps(segments=False)
    call = transposed(of_state, convolution.input.like)
    return run(call, factors_for(call, tensors))["result"]


def transpose(
    run: Run,
    convolution: Convolution,
    implementation: str | None,
    known: Arrays,
    cotangent: jax.Array,
) -> Arrays:
    """The cotangents of those operands of a multilinear call that are not `known`."""
    product = _product_with_cotangent(convolution, implementation)
    arrays = {**known, "result": cotangent}
    tensors = {t.like: arrays[t.name] for t in convolution.main_tensors if t.name in arrays}
    found = {}
    for tensor in convolution.operand_tensors:
        if tensor.name in known:
            continue
        if tensor.name == "residual":
            gradient = cotangent
        elif tensor.name == "bias":
            gradient = cotangent.sum(steps.pixel_axes(cotangent, "batch"), widened(cotangent.dtype))
        elif tensor.name == "state":
            gradient = state_gradient(run, product, known, tensors)
        else:
            call = transposed(product, tensor.like)
            own = {**known, **factors_for(call, tensors)}
            if call.fusion.state_frames:
                own["state"] = _cast(known["state"], call.input.dtype)
            gradient = run(call, own)["result"]
        found[tensor.name] = _cast(gradient, tensor.dtype)
    return found


def _cast(array: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Unlike `astype`, it leaves a weak type alone."""
    return array if array.dtype == dtype else array.astype(dtype)


def _product_with_cotangent(convolution: Convolution, implementation: str | None) -> Convolution:
    """The convolution with the operand type that its transposes take."""
    lhs, rhs, result = convolution.dtypes
    if lhs == rhs == result or convolution.rounded_later:
        return convolution
    if implementation == "xla" or lhs != rhs or lhs.name not in KERNEL_DTYPES:
        return convolution.with_operand_dtype(result)  # As lax does.
    if lhs == rhs == jnp.bfloat16 and widened(result) == jnp.float32:
        return convolution  # It has float32's range, at twice the speed.
    return convolution.with_operand_dtype(widened(result))
