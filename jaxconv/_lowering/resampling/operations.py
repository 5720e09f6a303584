"""The three operations of a resampling convolution, in terms of plain ones."""

import jax
import jax.numpy as jnp

from jaxconv._core.params import Operation
from jaxconv._lowering import xla
from jaxconv._lowering.resampling import gathered, in_place
from jaxconv._lowering.resampling.phases import Resampling, Run


def compute(run: Run, whole: Resampling, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    if whole.is_empty:
        return jnp.zeros_like(whole.result)
    axes = whole.axes
    if whole.operation == Operation.BACKWARD_DATA:
        axes = [axis.transposed() for axis in axes]
        rhs = xla.transposed_weights(rhs, whole.params.groups)
    method = in_place if in_place.suits(whole, axes) else gathered
    if whole.operation == Operation.BACKWARD_WEIGHT:
        return method.weight_gradient(run, whole, axes, lhs, rhs)
    return method.convolve(run, whole, axes, lhs, rhs)
