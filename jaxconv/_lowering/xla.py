"""The three operations in lax, for what our kernels do not run."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._core import apart
from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import FLOAT32
from jaxconv._core.params import Operation, is_symbolic
from jaxconv._core.steps import Arrays
from jaxconv._core.tensors import FLOATS, widened
from jaxconv._lowering.integer import convolve_tap_by_tap
from jaxconv._lowering.replaced import unseen_convolution

# While this holds a Dispatch, patch() sends lax's convolutions to us. It is part of jit's cache
# key, so nothing that was traced with one value is reused with another.
redirection = jax.make_user_context(None)

_MOST_FILTER_TAPS = 64


def convolve(
    convolution: Convolution, platform: str | None, *operands: jax.Array
) -> list[jax.Array]:
    dtype = _dtype_of_sums(convolution)

    def multiply(bare: Convolution, arrays: Arrays) -> Arrays:
        own = bare.result_dtype if convolution.fusion.input_zero_point else dtype
        return {"result": _multiply(bare, platform, own, arrays["lhs"], arrays["rhs"])}

    stages, arrays = apart.stages_of(convolution), convolution.named(operands)
    results = apart.compute(multiply, stages, convolution, arrays)
    return [results[t.name].astype(t.dtype) for t in convolution.result_tensors]


def _multiply(
    convolution: Convolution, platform: str | None, dtype: np.dtype, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    if convolution.is_empty:
        return jnp.zeros_like(convolution.result)
    arguments = _lax_arguments(convolution)
    if convolution.operation == Operation.BACKWARD_DATA:
        rhs = lax.rev(_groups_to_inputs(rhs, convolution.params.groups), range(rhs.ndim - 2))
    if platform == "cuda" and _has_no_gpu_form(convolution, dtype):
        lhs, params = _padded_beforehand(lhs, arguments)[0], convolution.params
        rhs = rhs if convolution.operation == Operation.FORWARD else rhs.swapaxes(-2, -1)
        strides = arguments["window_strides"]
        return convolve_tap_by_tap(lhs, rhs, strides, params.dilation, params.groups)
    # lax takes no symbolic padding, and on the CPU it gets some negative ones wrong.
    pads = jax.tree.leaves(arguments["padding"])
    if is_symbolic(pads) or (platform == "cpu" and min(pads) < 0):
        lhs, arguments = _padded_beforehand(lhs, arguments)
    arguments |= {"precision": convolution.precision, "preferred_element_type": dtype}
    if platform == "cpu" and _is_small_filter(convolution):
        first = tuple(range(lhs.ndim))
        arguments["dimension_numbers"] = lax.ConvDimensionNumbers(first, first, first)
        x, w = lhs.squeeze(-1)[:, None], rhs.squeeze((-2, -1))[None, None]
        return unseen_convolution(x, w, **arguments).squeeze(1)[..., None]
    return unseen_convolution(lhs, rhs, **arguments)


def _has_no_gpu_form(convolution: Convolution, dtype: np.dtype) -> bool:
    is_value = convolution.operation != Operation.BACKWARD_WEIGHT
    return (
        is_value and convolution.is_quantised and dtype == np.int32 and not convolution.may_be_cast
    )


def _is_small_filter(convolution: Convolution) -> bool:
    """Inside a loop, XLA compiles this to vector code, but only if the one channel comes first."""
    *kernel, inputs, outputs = convolution.w_shape
    is_plain = {inputs, outputs, *convolution.params.stride} == {1} and not is_symbolic(kernel)
    to_weights = convolution.operation == Operation.BACKWARD_WEIGHT
    return is_plain and not to_weights and math.prod(kernel) <= _MOST_FILTER_TAPS


def _dtype_of_sums(convolution: Convolution) -> np.dtype:
    """XLA widens the operands too for a wide result, so it gets one only where the range needs it:
    SiLU and GELU turn a float16 sum that overflows into NaN."""
    fusion = convolution.fusion
    if convolution.is_quantised and fusion.words() and convolution.output_dtype.name in FLOATS:
        return FLOAT32  # These sums may be far larger than the output.
    dtype = convolution.lhs_dtype if convolution.rounded_later else convolution.output_dtype
    may_be_activated = fusion.is_smooth or fusion.norm or convolution.rounded_later
    return widened(dtype) if dtype == np.float16 and may_be_activated else dtype


def transposed_weights(w: jax.Array, groups: int) -> jax.Array:
    """The weights whose backward-data is the input-dilated convolution with `w`."""
    return lax.rev(_groups_to_inputs(w, groups).swapaxes(-2, -1), range(w.ndim - 2))


def _groups_to_inputs(w: jax.Array, groups: int) -> jax.Array:
    """(*kernel, C / groups, K) as (*kernel, C, K / groups)."""
    *kernel, inputs, outputs = w.shape
    w = w.reshape(*kernel, inputs, groups, outputs // groups).swapaxes(-3, -2)
    return w.reshape(*kernel, groups * inputs, outputs // groups)


def _lax_arguments(convolution: Convolution) -> dict[str, Any]:
    """The forms that lax's own gradients have, which XLA recognises and hands to cuDNN."""
    params = convolution.params
    rank = params.dimensionality
    image, weights = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
    if params.operation == Operation.FORWARD:
        return {
            "window_strides": params.stride,
            "padding": params.padding,
            "rhs_dilation": params.dilation,
            "dimension_numbers": lax.ConvDimensionNumbers(image, weights, image),
            "feature_group_count": params.groups,
        }

    lows = [low for low, _ in params.padding]
    axes = zip(convolution.x_shape[1:-1], convolution.y_shape[1:-1], params.stride, strict=True)
    # How many positions of x follow the first one of the last window.
    tails = [x + low - (y - 1) * stride - 1 for (x, y, stride), low in zip(axes, lows, strict=True)]
    spans = zip(params._window, lows, tails, strict=True)
    if params.operation == Operation.BACKWARD_DATA:
        return {
            "window_strides": (1,) * rank,
            "padding": [(window - 1 - low, tail) for window, low, tail in spans],
            "lhs_dilation": params.stride,
            "rhs_dilation": params.dilation,
            "dimension_numbers": lax.ConvDimensionNumbers(image, _swapped(weights), image),
            "feature_group_count": params.groups,
        }
    return {
        "window_strides": params.dilation,
        "padding": [(low, window - 1 - tail) for window, low, tail in spans],
        "rhs_dilation": params.stride,
        "dimension_numbers": lax.ConvDimensionNumbers(*map(_swapped, (image, image, weights))),
        "batch_group_count": params.groups,
    }


def _swapped(spec: Sequence[int]) -> tuple[int, ...]:
    return (spec[1], spec[0], *spec[2:])


def _padded_beforehand(
    lhs: jax.Array, arguments: dict[str, Any]
) -> tuple[jax.Array, dict[str, Any]]:
    padding = arguments["padding"]
    dilation = arguments.get("lhs_dilation", (1,) * len(padding))
    widths = [(low, high, step - 1) for (low, high), step in zip(padding, dilation, strict=True)]
    padded = lax.pad(lhs, jnp.zeros((), lhs.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
    return padded, {**arguments, "padding": "VALID", "lhs_dilation": None}
