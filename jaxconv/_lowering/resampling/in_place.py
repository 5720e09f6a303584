"""A few phases: one call for each, which reads x where it lies."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import ConvolutionParams, Operation, Sizes, is_symbolic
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
_MOST_SPREAD = 8


def suits(whole: Resampling, axes: Sequence[Axis]) -> bool:
    # A phase's padding depends on the size of the image, and the kernels take no symbolic one.
    if is_symbolic(whole.x_shape[1:-1]):
        return False
    if _is_sparse(axes):
        return True
    if math.prod(axis.period for axis in axes) > _MOST_PHASES:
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
    if _is_sparse(axes):
        return _spread(run, whole, axes, x, w)
    periods = [ceil_div(axis.outputs, axis.period) for axis in axes]
    shape = (x.shape[0], *periods, w.shape[-1])
    results = []
    for phases in itertools.product(*(axis.phases() for axis in axes)):
        if (part := _part(whole, axes, phases, x.shape, w.shape)) is None:
            results.append(as_bits(jnp.zeros(shape, whole.result_dtype)))
            continue
        y = as_bits(run(part, x, _taps(w, axes, phases)))
        results.append(jnp.pad(y, [(0, n - m) for n, m in zip(shape, y.shape, strict=True)]))
    y = interleave(jnp.concatenate(results, -1), periods, [axis.period for axis in axes])
    return lax.slice(y, (0,) * y.ndim, whole.result.shape).view(whole.result_dtype)


def _spread(
    run: Run, whole: Resampling, axes: Sequence[Axis], x: jax.Array, w: jax.Array
) -> jax.Array:
    spread, zero = [], jnp.zeros((), whole.result_dtype)
    for phases, part in _parts(whole, axes, x.shape, w.shape):
        gaps = [_gaps(a.outputs, p.output, a.period) for a, p in zip(axes, phases, strict=True)]
        y = run(part, x, _taps(w, axes, phases))
        spread.append(lax.pad(y, zero, [(0, 0, 0), *gaps, (0, 0, 0)]))
    return functools.reduce(jnp.add, spread) if spread else jnp.zeros_like(whole.result)


def weight_gradient(
    run: Run, whole: Resampling, axes: Sequence[Axis], x: jax.Array, dy: jax.Array
) -> jax.Array:
    dw, zero = jnp.zeros_like(whole.result), jnp.zeros((), whole.result_dtype)
    for phases, part in _parts(whole, axes, x.shape, dw.shape):
        outputs = [slice(p.output, None, a.period) for a, p in zip(axes, phases, strict=True)]
        gaps = [_gaps(a.taps, p.tap, a.tap_step) for a, p in zip(axes, phases, strict=True)]
        # No two phases share a tap, so these sums do not round.
        dw += lax.pad(run(part, x, dy[:, *outputs]), zero, [*gaps, (0, 0, 0), (0, 0, 0)])
    return dw


def _is_sparse(axes: Sequence[Axis]) -> bool:
    """Whether so few of the phases have taps that each may be spread over the whole result."""
    if any(axis.outputs * axis.stride >= 2**31 for axis in axes):  # Too much for a call's padding.
        return False
    phases = math.prod(axis.period for axis in axes)
    with_taps = math.prod(len(_with_taps(axis)) for axis in axes)
    return with_taps <= _MOST_SPREAD if phases > _MOST_PHASES else with_taps == 1 < phases


def _with_taps(axis: Axis) -> list[Phase]:
    return [phase for phase in axis.phases() if phase.tap < axis.taps]


def _taps(w: jax.Array, axes: Sequence[Axis], phases: Sequence[Phase]) -> jax.Array:
    return w[*(slice(p.tap, None, a.tap_step) for a, p in zip(axes, phases, strict=True))]


def _gaps(size: int, first: int, step: int) -> tuple[int, int, int]:
    """What `lax.pad` needs to put some elements at every `step` positions from `first` on."""
    return first, (size - 1 - first) % step, step - 1


def _parts(
    whole: Resampling, axes: Sequence[Axis], x_shape: Sizes, w_shape: Sizes
) -> Iterator[tuple[tuple[Phase, ...], Convolution]]:
    """Each combination of phases that has taps, with its convolution."""
    for phases in itertools.product(*map(_with_taps, axes)):
        if part := _part(whole, axes, phases, x_shape, w_shape):
            yield phases, part


def _part(
    whole: Resampling, axes: Sequence[Axis], phases: Sequence[Phase], x_shape: Sizes, w_shape: Sizes
) -> Convolution | None:
    """None if it has no taps."""
    kernel, stride, dilation, padding = zip(*map(_geometry, axes, phases), strict=True)
    if 0 in kernel:
        return None
    params = ConvolutionParams(kernel, stride, dilation, padding, whole.params.groups)
    return whole.part(params, x_shape, (*kernel, *w_shape[-2:]))


def _geometry(axis: Axis, phase: Phase) -> tuple[int, int, int, tuple[int, int]]:
    """The taps, stride, dilation and padding of a phase."""
    taps = ceil_div(axis.taps - phase.tap, axis.tap_step)
    outputs = ceil_div(axis.outputs - phase.output, axis.period)
    last = phase.input + (outputs - 1) * axis.phase_stride + (taps - 1) * axis.phase_dilation
    return taps, axis.phase_stride, axis.phase_dilation, (-phase.input, last + 1 - axis.inputs)
