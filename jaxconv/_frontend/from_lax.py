"""One convolution of lax, in terms of our three operations."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core.primitives import conv_general_dilated_p as lax_conv_p

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import MAX_RANK, ConvolutionParams, Operation, Sizes, is_symbolic
from jaxconv._frontend import api, arguments, explicit_axes
from jaxconv._lowering import xla
from jaxconv._lowering.resampling.phases import Resampling
from jaxconv._primitives import primitive
from jaxconv._selection.dispatch import Dispatch
from jaxconv._selection.support import refused

_FEW_PIXELS, _MANY_WEIGHTS = 64, 2**12


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def in_place_of(
    original: Callable[..., jax.Array],
    keywords: tuple[tuple[str, Any], ...],
    dispatch: Dispatch,
    lhs: jax.Array,
    rhs: jax.Array,
) -> jax.Array:
    """Replaces `original(lhs, rhs, **keywords)`, which is one convolution of lax."""

    def in_lax(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        with xla.redirection(None):
            return original(lhs, rhs, **dict(keywords))

    # lax reads the arguments itself, so its defaults, padding and errors are ours.
    (equation,) = (e for e in jax.make_jaxpr(in_lax)(lhs, rhs).eqns if e.primitive is lax_conv_p)
    params, result = equation.params, equation.outvars[0].aval
    if reason := unsupported(rhs.shape, params):
        if dispatch.implementation in (None, "xla"):
            return in_lax(lhs, rhs)
        what = f"{arguments.shown(lhs)} * {arguments.shown(rhs)}"
        raise refused(dispatch.implementation, what, reason)

    mesh = explicit_axes.explicit_mesh([lhs, rhs])
    if mesh is None and not result.sharding.mesh.explicit_axes:
        return run(params, dispatch, lhs, rhs)
    sharding = jax.sharding.NamedSharding(mesh or result.sharding.mesh, result.sharding.spec)
    compute = functools.partial(run, params, dispatch)
    return explicit_axes.on_auto_axes(compute, (lhs, rhs), sharding)


def unsupported(rhs_shape: Sequence[int], params: dict[str, Any]) -> str | None:
    """Why a convolution of lax has no form that our primitive takes, if it has none."""
    kernel = [rhs_shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:]]
    if not 1 <= len(kernel) <= MAX_RANK:
        return f"the kernels take 1 to {MAX_RANK} spatial axes, not {len(kernel)}"
    steps = params["lhs_dilation"], params["window_strides"]
    if is_symbolic((kernel, steps, params["rhs_dilation"])) and all(set(s) != {1} for s in steps):
        return "the phases of a strided lhs_dilation depend on a symbolic size"
    return "the kernel has no taps" if 0 in kernel else None


def read(params: dict[str, Any], lhs: Any, rhs: Any) -> Convolution:
    """The call on operands in Flax's layouts. Only their shapes and types are used."""
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    batch, *image, channels = (lhs.shape[axis] for axis in channels_last(lhs_spec))
    w_shape = [rhs.shape[axis] for axis in weights_order(rhs_spec)]
    parts = params["batch_group_count"]
    x_shape = (batch // parts, *image, channels * parts)

    strides, upsampling = params["window_strides"], params["lhs_dilation"]
    groups = params["feature_group_count"] * parts
    forward = ConvolutionParams(
        w_shape[:-2], strides, params["rhs_dilation"], params["padding"], groups
    )
    if set(upsampling) == {1} and not _lies_transposed(forward, rhs_spec, x_shape, w_shape):
        convolution = Convolution.of(forward, x_shape, w_shape, lhs.dtype)
    elif set(strides) == {1}:
        spans = zip(forward._window, forward.padding, strict=True)
        undone = [(window - 1 - low, window - 1 - high) for window, (low, high) in spans]
        backward = dataclasses.replace(forward, stride=upsampling, padding=tuple(undone))
        convolution = api.transposed(backward, x_shape, w_shape, lhs.dtype)
    else:
        plain = Convolution.of(forward, x_shape, w_shape, lhs.dtype)
        convolution = Resampling.upsample(plain, upsampling)
    asked = params["preferred_element_type"]
    return convolution.replace(
        result_dtype=lhs.dtype if asked is None else np.dtype(asked),
        precision=arguments.as_precision(params["precision"] or lax.Precision.DEFAULT),
        may_be_cast=lhs.dtype == np.int8,
    )


def _lies_transposed(
    forward: ConvolutionParams, rhs_spec: Sequence[int], x_shape: Sizes, w_shape: Sequence[int]
) -> bool:
    """Whether a 1x1 layer should run as backward-data, which takes outputs-first weights as they
    lie. For a few pixels, to transpose them would take far longer than to multiply."""
    if is_symbolic((x_shape, w_shape)) or forward != ConvolutionParams((1,) * len(w_shape[:-2])):
        return False
    is_lopsided = math.prod(x_shape[:-1]) <= _FEW_PIXELS and math.prod(w_shape) >= _MANY_WEIGHTS
    return is_lopsided and rhs_spec[0] < rhs_spec[1]


def run(params: dict[str, Any], dispatch: Dispatch, lhs: Any, rhs: Any) -> jax.Array:
    """What lax's primitive gives with these params."""
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    convolution = read(params, lhs, rhs)
    x, w = _transpose(lhs, channels_last(lhs_spec)), lax.transpose(rhs, weights_order(rhs_spec))
    if (parts := params["batch_group_count"]) != 1:
        x = jnp.moveaxis(x.reshape(parts, x.shape[0] // parts, *x.shape[1:]), 0, -2)
        x = x.reshape(convolution.input.shape)
    if convolution.operation == Operation.BACKWARD_DATA:
        w = xla.transposed_weights(w, convolution.params.groups)
    [y] = primitive.apply(convolution, dispatch, x, w)
    return _transpose(y, np.argsort(channels_last(out_spec)).tolist())


def channels_last(spec: Sequence[int]) -> tuple[int, ...]:
    return (spec[0], *spec[2:], spec[1])


def weights_order(spec: Sequence[int]) -> tuple[int, ...]:
    return (*spec[2:], spec[1], spec[0])


def _transpose(array: jax.Array, order: Sequence[int]) -> jax.Array:
    """XLA cancels these between consecutive layers, unless it sees a batch of one inside a vmap."""
    if order[0] != 0 or array.shape[0] != 1 or list(order) == sorted(order):
        return lax.transpose(array, order)
    return lax.transpose(array.squeeze(0), [axis - 1 for axis in order[1:]])[None]
