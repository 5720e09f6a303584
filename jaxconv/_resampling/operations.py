"""The three operations of a resampling convolution, in terms of plain ones."""

import functools
import math

import jax
import jax.numpy as jnp

from jaxconv import _xla
from jaxconv._convolution import Convolution
from jaxconv._params import Operation, is_symbolic
from jaxconv._resampling import gathered, in_place
from jaxconv._resampling.phases import Resampling, Run

# Past this, a call for each phase would take long to compile.
_MOST_PHASES_IN_PLACE = 16


def compute(run: Run, whole: Resampling, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    if whole.is_empty:
        return jnp.zeros_like(whole.result)
    axes = whole.axes
    if whole.operation == Operation.BACKWARD_DATA:
        axes = [axis.transposed() for axis in axes]
        rhs = _xla.transposed_weights(rhs, whole.params.groups)
    are_few = math.prod(axis.period for axis in axes) <= _MOST_PHASES_IN_PLACE
    # A phase's padding depends on the size of the image, and the kernels take no symbolic one.
    method = in_place if are_few and not is_symbolic(whole.x_shape[1:-1]) else gathered
    if whole.operation == Operation.BACKWARD_WEIGHT:
        return method.weight_gradient(run, whole, axes, lhs, rhs)
    return method.convolve(run, whole, axes, lhs, rhs)


def parts(whole: Resampling) -> list[Convolution]:
    """The plain convolutions that `compute` calls."""
    found = []

    def note(part: Convolution, *_: jax.Array) -> jax.Array:
        found.append(part)
        return jnp.zeros_like(part.result)

    jax.eval_shape(functools.partial(compute, note, whole), *whole.operands)
    return found
