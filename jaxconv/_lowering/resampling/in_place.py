"""A few phases: one call for each, which reads x where it lies."""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import ConvolutionParams, Operation, is_symbolic
from jaxconv._lowering.resampling.phases import (
    Axis,
    Phase,
    Resampling,
    Run,
    as_bits,
    ceil_div,
    interleave,
)

# Past this, a call for each phase would take long to compile.
_MOST_PHASES = 27


def suits(whole: Resampling, axes: Sequence[Axis]) -> bool:
    # A phase's padding depends on the size of the image, and the kernels take no symbolic one.
    if is_symbolic(whole.x_shape[1:-1]) or math.prod(axis.period for axis in axes) > _MOST_PHASES:
        return False
    if whole.operation == Operation.BACKWARD_WEIGHT or is_symbolic(whole.shapes):
        return True
    # Interleaving holds the result twice, in whole periods. For tiny images that is much more.
    batch, *_, channels = whole.result.shape
    pixels = math.prod(ceil_div(axis.outputs, axis.period) * axis.period for axis in axes)
    return batch * pixels * channels <= sum(map(math.prod, whole.shapes.values()))


def convolve(
    run: Run, whole: Resampling, axes: Sequence[Axis], x: jax.Array, w: jax.Array
) -> jax.Array:
    periods = [ceil_div(axis.outputs, axis.period) for axis in axes]
    shape = (x.shape[0], *periods, w.shape[-1])
    results = []
    for phases, part in _parts(whole, axes, x.shape, w.shape):
        if part is None:
            results.append(as_bits(jnp.zeros(shape, whole.result_dtype)))
            continue
        taps = [slice(p.tap, None, a.tap_step) for a, p in zip(axes, phases, strict=True)]
        y = as_bits(run(part, x, w[*taps]))
        results.append(jnp.pad(y, [(0, n - m) for n, m in zip(shape, y.shape, strict=True)]))
    y = interleave(jnp.concatenate(results, -1), periods, [axis.period for axis in axes])
    return lax.slice(y, (0,) * y.ndim, whole.result.shape).view(whole.result_dtype)


def weight_gradient(
    run: Run, whole: Resampling, axes: Sequence[Axis], x: jax.Array, dy: jax.Array
) -> jax.Array:
    dw, zero = jnp.zeros_like(whole.result), jnp.zeros((), whole.result_dtype)
    for phases, part in _parts(whole, axes, x.shape, dw.shape):
        if part is None:
            continue
        outputs = [slice(p.output, None, a.period) for a, p in zip(axes, phases, strict=True)]
        gaps = [
            (phase.tap, (axis.taps - 1 - phase.tap) % axis.tap_step, axis.tap_step - 1)
            for axis, phase in zip(axes, phases, strict=True)
        ]
        # No two phases share a tap, so these sums do not round.
        dw += lax.pad(run(part, x, dy[:, *outputs]), zero, [*gaps, (0, 0, 0), (0, 0, 0)])
    return dw


def _parts(
    whole: Resampling, axes: Sequence[Axis], x_shape: tuple[int, ...], w_shape: tuple[int, ...]
) -> Iterator[tuple[tuple[Phase, ...], Convolution | None]]:
    """Each combination of phases with its convolution, or with None if it has no taps."""
    for phases in itertools.product(*(axis.phases() for axis in axes)):
        kernel, stride, dilation, padding = zip(*map(_geometry, axes, phases), strict=True)
        if 0 in kernel:
            yield phases, None
            continue
        params = ConvolutionParams(kernel, stride, dilation, padding, whole.params.groups)
        yield phases, whole.part(params, x_shape, (*kernel, *w_shape[-2:]))


def _geometry(axis: Axis, phase: Phase) -> tuple[int, int, int, tuple[int, int]]:
    """The taps, stride, dilation and padding of a phase."""
    taps = ceil_div(axis.taps - phase.tap, axis.tap_step)
    outputs = ceil_div(axis.outputs - phase.output, axis.period)
    last = phase.input + (outputs - 1) * axis.phase_stride + (taps - 1) * axis.phase_dilation
    return taps, axis.phase_stride, axis.phase_dilation, (-phase.input, last + 1 - axis.inputs)
