"""Max pooling of a layer's result, in a form that XLA's CPU compiler vectorises."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core.params import is_symbolic
from jaxconv._optimizer.graph import Node, Value
from jaxconv._system.devices import default_device

_MOST_TAPS = 9
_LEAST_CHANNELS = 16


def unroll(image: Value) -> None:
    """XLA takes a window one element at a time, but a maximum of slices in whole vectors."""
    for node in image.users:
        if node.op == "reduce_window_max" and _suits(node):
            node.run = _with_derivative_of(node.run, _of_slices(node.params, node.output.shape))


def _suits(node: Node) -> bool:
    params, [x] = node.params, node.inputs
    # Sharded slices would each need an exchange of their own.
    if jax.device_count() > 1 or default_device().platform != "cpu" or is_symbolic(x.shape):
        return False
    return (
        x.dtype == jnp.float32
        and x.shape[-1] >= _LEAST_CHANNELS
        and params["window_dimensions"][-1] == params["window_strides"][-1] == 1
        and math.prod(params["window_dimensions"]) <= _MOST_TAPS
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
        and 0 not in node.output.shape
    )


def _of_slices(params: dict[str, Any], shape: tuple[int, ...]) -> Callable[[jax.Array], jax.Array]:
    def under(x: jax.Array, tap: tuple[int, ...]) -> jax.Array:
        """What this tap reads for each output. Padding the whole of x first would copy it."""
        pieces, widths = [], []
        axes = zip(tap, params["padding"], params["window_strides"], x.shape, shape, strict=True)
        for offset, (low, _), stride, size, outputs in axes:
            positions = range(offset - low, offset - low + outputs * stride, stride)
            before = len(range(positions.start, min(positions.stop, 0), stride))
            inside = range(positions.start + before * stride, min(positions.stop, size), stride)
            pieces.append((inside[0], inside[-1] + 1, stride) if inside else (0, 0, 1))
            widths.append((before, outputs - before - len(inside), 0))
        return lax.pad(lax.slice(x, *zip(*pieces, strict=True)), x.dtype.type(-jnp.inf), widths)

    taps = list(itertools.product(*map(range, params["window_dimensions"])))
    return lambda x: functools.reduce(lax.max, (under(x, tap) for tap in taps))


def _with_derivative_of(original: Callable[..., Any], f: Callable[..., Any]) -> Callable[..., Any]:
    """A maximum shares its slope between equal values, and pooling gives it all to one."""
    pooled = jax.custom_jvp(f)
    pooled.defjvp(lambda primals, tangents: jax.jvp(original, primals, tangents))
    return pooled
