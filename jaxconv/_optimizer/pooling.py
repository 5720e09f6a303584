"""Max pooling, in a form that XLA's CPU compiler vectorises."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core.params import is_symbolic
from jaxconv._optimizer.affine import unspread
from jaxconv._optimizer.graph import Graph, Node, Value

_MOST_TAPS = 9
_LEAST_CHANNELS = 16
_CHEAP_STEPS, _MOST_STEPS = ("add", "sub", "mul", "max", "relu", "relu6"), 5


def unroll(graph: Graph) -> None:
    """XLA takes a window one element at a time, but a maximum of slices in whole vectors."""
    for node in graph.nodes:
        # Explicit axes refuse a slice that the devices do not divide.
        if node.op == "reduce_window_max" and not graph.has_explicit_axes and _suits(node):
            on_cpu = _of_slices(node.params, node.output.shape)
            node.run = functools.partial(lax.platform_dependent, cpu=on_cpu, default=node.run)


def _suits(node: Node) -> bool:
    params, [x] = node.params, node.inputs
    return (
        x.dtype == jnp.float32
        and not is_symbolic(x.shape)
        and x.shape[-1] >= _LEAST_CHANNELS
        and params["window_dimensions"][-1] == params["window_strides"][-1] == 1
        and math.prod(params["window_dimensions"]) <= _MOST_TAPS
        and {*params["base_dilation"], *params["window_dilation"]} == {1}
        and 0 not in node.output.shape
        and _is_cheap(x, _MOST_STEPS)
    )


def _is_cheap(image: Value, steps: int) -> bool:
    """XLA would compute it again for each tap, from the result of a layer."""
    node = image.producer
    if node is None or node.op == "layer":
        return node is not None
    name = node.params["name"] if node.op == "activation" else node.op
    images = (value for value in node.inputs if unspread(value)[1] == image.shape)
    return steps > 0 and name in _CHEAP_STEPS and all(_is_cheap(x, steps - 1) for x in images)


def _of_slices(params: dict[str, Any], shape: tuple[int, ...]) -> Callable[[jax.Array], jax.Array]:
    def under(x: jax.Array, tap: tuple[int, ...], padding: float) -> jax.Array:
        """What this tap reads for each output. Padding the whole of x first would copy it."""
        pieces, widths = [], []
        axes = zip(tap, params["padding"], params["window_strides"], x.shape, shape, strict=True)
        for offset, (low, _), stride, size, outputs in axes:
            positions = range(offset - low, offset - low + outputs * stride, stride)
            before = len(range(positions.start, min(positions.stop, 0), stride))
            inside = range(positions.start + before * stride, min(positions.stop, size), stride)
            pieces.append((inside[0], inside[-1] + 1, stride) if inside else (0, 0, 1))
            widths.append((before, outputs - before - len(inside), 0))
        return lax.pad(lax.slice(x, *zip(*pieces, strict=True)), x.dtype.type(padding), widths)

    taps = list(itertools.product(*map(range, params["window_dimensions"])))

    @jax.custom_jvp
    def pooled(x: jax.Array) -> jax.Array:
        return functools.reduce(lax.max, (under(x, tap, -jnp.inf) for tap in taps))

    @pooled.defjvp
    def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        """A maximum shares its slope between equal values, and pooling gives it to the first."""
        [x], [dx] = primals, tangents
        y = under(x, taps[0], -jnp.inf)
        winner = lax.full_like(y, 0, jnp.int8)
        for number, tap in enumerate(taps[1:], 1):
            rival = under(x, tap, -jnp.inf)
            stays = y >= rival
            winner, y = jnp.where(stays, winner, jnp.int8(number)), jnp.where(stays, y, rival)
        return pooled(x), lax.select_n(winner, *(under(dx, tap, 0) for tap in taps))

    return pooled
