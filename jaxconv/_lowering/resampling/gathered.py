"""Many phases: a loop over tiles of the output, with one call whose groups are the phases.

A tile gathers its windows and its taps. Where a phase lacks a tap that others have, both are zero.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import ConvolutionParams, Sizes, is_symbolic
from jaxconv._core.tensors import widened
from jaxconv._lowering.resampling.phases import Axis, Resampling, Run, as_bits, ceil_div, interleave

# In elements. A tile should stay in a CPU's cache, and still be worth a launch on a GPU.
_USUAL_TILE = 2**20
_LEAST_TILE = 2**14
_GUESSED_SIZE = 256
_NOWHERE = -1


def convolve(
    run: Run, whole: Resampling, axes: Sequence[Axis], x: jax.Array, w: jax.Array
) -> jax.Array:
    cuts, part = _plan(whole, axes, x.shape, w.shape)
    periods, phases = [cut.periods for cut in cuts], [cut.phases for cut in cuts]

    def add_tile(tile: _Tile, y: jax.Array) -> jax.Array:
        weights = _take(w[None], tile.taps, len(cuts))[0].swapaxes(1, 2).reshape(part.w_shape)
        sums = run(part, _take(x, tile.inputs, len(cuts)).reshape(part.x_shape), weights)
        zero = jnp.zeros((), tile.taps.dtype)
        start = (zero, *tile.start, zero)
        return lax.dynamic_update_slice(y, as_bits(interleave(sums, periods, phases)), start)

    y = jnp.zeros((x.shape[0], *(cut.covered for cut in cuts), w.shape[-1]), whole.result_dtype)
    y = _for_each_tile(cuts, add_tile, as_bits(y)).view(y.dtype)
    return lax.slice(y, (0,) * y.ndim, whole.result.shape)


def weight_gradient(
    run: Run, whole: Resampling, axes: Sequence[Axis], x: jax.Array, dy: jax.Array
) -> jax.Array:
    cuts, part = _plan(whole, axes, x.shape, whole.w_shape)
    part = part.replace(result_dtype=widened(part.result_dtype))
    *kernel, inputs, outputs = whole.w_shape

    def add_tile(tile: _Tile, dw: jax.Array) -> jax.Array:
        windows = _take(x, tile.inputs, len(cuts)).reshape(part.x_shape)
        sums = run(part, windows, _take(dy, tile.outputs, len(cuts)).reshape(part.y_shape))
        taps, phases = tile.taps.shape
        sums = sums.reshape(taps, inputs, phases, outputs).swapaxes(1, 2)
        # No two phases share a tap, so the order of these sums is fixed.
        return dw.at[tile.taps].add(sums, mode="drop", wrap_negative_indices=False)

    dw = jnp.zeros((math.prod(kernel), inputs, outputs), part.result_dtype)
    dw = _for_each_tile(cuts, add_tile, dw, each_output_once=True)
    return dw.reshape(whole.w_shape).astype(whole.result_dtype)


@dataclasses.dataclass(frozen=True)
class _Cut:
    """An axis in about `pieces` tiles. Each is whole periods, or some phases of one."""

    axis: Axis
    pieces: int = 1

    @property
    def _least_length(self) -> int:
        return ceil_div(_guess(self.axis.outputs), self.pieces)

    @property
    def phases(self) -> int:
        return min(self.axis.period, self._least_length)

    @property
    def periods(self) -> int:
        return ceil_div(self._least_length, self.phases)

    @property
    def taps(self) -> int:
        """The most that a phase has."""
        return ceil_div(self.axis.taps, self.axis.tap_step)

    @property
    def length(self) -> int:
        return self.periods * self.phases

    @property
    def count(self) -> int:
        return ceil_div(self.axis.outputs, self.length)

    @property
    def covered(self) -> int:
        """The last tile overlaps its neighbour, so only a lone one reaches past the outputs."""
        return jax.core.max_dim(self.axis.outputs, self.length)


def _guess(size: int) -> int:
    return _GUESSED_SIZE if is_symbolic(size) else size


def _plan(
    whole: Resampling, axes: Sequence[Axis], x_shape: Sizes, w_shape: Sizes
) -> tuple[list[_Cut], Convolution]:
    """Halves the tile until it is small beside the tensors. Returns its convolution too."""

    def elements(*shapes: Sizes) -> int:
        return sum(math.prod(map(_guess, shape)) for shape in shapes)

    # Each tile gathers the weights anew, so it has to be much larger than they are.
    enough = max(_USUAL_TILE, 16 * elements(w_shape))
    # With its positions and its float32 sums, an element of a tile takes up to 8 bytes.
    affordable = elements(*whole.shapes.values()) * whole.lhs_dtype.itemsize // 8
    most = max(_LEAST_TILE, min(enough, affordable))
    cuts = list(map(_Cut, axes))
    while True:
        taps = math.prod(cut.taps for cut in cuts)
        periods = math.prod(cut.periods for cut in cuts)
        phases = math.prod(cut.phases for cut in cuts)
        part = whole.part(
            ConvolutionParams(taps, stride=taps, groups=phases * whole.params.groups),
            (x_shape[0], periods * taps, phases * x_shape[-1]),
            (taps, w_shape[-2], phases * w_shape[-1]),
        )
        divisible = [i for i, cut in enumerate(cuts) if cut.periods > 1]
        divisible += [i for i, cut in enumerate(cuts) if cut.phases > 1]
        if elements(*part.shapes.values()) <= most or not divisible:
            return cuts, part
        first = divisible[0]
        cuts[first] = _Cut(axes[first], 2 * cuts[first].pieces)


class _Tile(NamedTuple):
    """Positions in the flattened image or kernel, or _NOWHERE for a zero."""

    start: Sequence[jax.Array]  # In the output, on each axis.
    inputs: jax.Array  # (periods, taps, phases)
    taps: jax.Array  # (taps, phases)
    outputs: jax.Array  # (periods, phases)


def _for_each_tile(
    cuts: Sequence[_Cut],
    add_tile: Callable[[_Tile, jax.Array], jax.Array],
    empty: jax.Array,
    each_output_once: bool = False,
) -> jax.Array:
    """With `each_output_once`, a tile has zeros for the outputs that an earlier one had."""
    axes = [cut.axis for cut in cuts]
    dtype = _index_dtype(axes)

    def step(number: jax.Array, total: jax.Array) -> jax.Array:
        along: list[tuple[jax.Array, ...]] = []
        for cut in reversed(cuts):
            number, own = divmod(number, cut.count)
            along.insert(0, _along(cut, own.astype(dtype), each_output_once))
        start, inputs, taps, outputs = zip(*along, strict=True)
        tile = _Tile(
            start,
            _flattened(inputs, [axis.inputs for axis in axes]),
            _flattened(taps, [axis.taps for axis in axes]),
            _flattened(outputs, [axis.outputs for axis in axes]),
        )
        return add_tile(tile, total)

    return lax.fori_loop(0, math.prod(cut.count for cut in cuts), step, empty)


def _index_dtype(axes: Sequence[Axis]) -> np.dtype:
    sizes = [[_guess(size) for size in (a.inputs, a.outputs, a.taps)] for a in axes]
    reaches = [
        (abs(a.low) + _guess(a.outputs) * a.stride + a.taps * a.dilation) // a.upsampling
        for a in axes
    ]
    steps = [max(a.phase_stride, a.phase_dilation) for a in axes]
    largest = max(*map(math.prod, zip(*sizes, strict=True)), *reaches, *steps)
    dtype = np.dtype(np.int32 if largest < 2**31 else np.int64)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"lhs_dilation is {tuple(a.upsampling for a in axes)}, and with these strides and "
            f"sizes positions reach {largest}, past 2^31 - 1. Set jax_enable_x64, or split lhs."
        )
    return dtype


def _along(
    cut: _Cut, number: jax.Array, each_output_once: bool
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The fields of a tile on one axis. Any position outside its tensor stands for a zero."""
    axis, count = cut.axis, functools.partial(jnp.arange, dtype=number.dtype)
    _, first_taps, first_inputs = jnp.asarray(np.array(axis.phases(), number.dtype).T)
    start = jnp.minimum(number * cut.length, cut.covered - cut.length)
    period, phase = divmod(start + count(cut.phases)[None], axis.period)
    periods, taps = period + count(cut.periods)[:, None], count(cut.taps)[:, None]

    outputs = periods * axis.period + phase
    inputs = (first_inputs[phase] + periods * axis.phase_stride)[:, None]
    inputs += taps[None] * axis.phase_dilation
    taps = first_taps[phase] + taps * axis.tap_step
    is_read = taps[None] < axis.taps
    if each_output_once:
        is_new = (outputs >= number * cut.length) & (outputs < axis.outputs)
        is_read, outputs = is_read & is_new[:, None], jnp.where(is_new, outputs, _NOWHERE)
    return start, jnp.where(is_read, inputs, _NOWHERE), taps, outputs


def _flattened(positions: Sequence[jax.Array], sizes: Sequence[int]) -> jax.Array:
    """All combinations of the positions on each axis. The first axis varies slowest."""
    rank = positions[0].ndim
    flat = jnp.zeros((1,) * rank, positions[0].dtype)
    for inner, size in zip(positions, sizes, strict=True):
        shape = [m * n for m, n in zip(flat.shape, inner.shape, strict=True)]
        flat = jnp.expand_dims(flat, range(1, 2 * rank, 2))
        inner = jnp.expand_dims(inner, range(0, 2 * rank, 2))
        is_inside = (flat >= 0) & (inner >= 0) & (inner < size)
        flat = jnp.where(is_inside, flat * size + inner, _NOWHERE).reshape(shape)
    return flat


def _take(array: jax.Array, positions: jax.Array, rank: int) -> jax.Array:
    """Gathers from the `rank` axes that follow the first."""
    pixels = as_bits(lax.collapse(array, 1, 1 + rank))
    if is_symbolic(size := pixels.shape[1]):  # JAX gathers from no axis that may be empty.
        pixels = jnp.pad(
            pixels, [(0, 0), (0, jax.core.max_dim(size, 1) - size), *[(0, 0)] * (pixels.ndim - 2)]
        )
    taken = pixels.at[:, positions].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return taken.view(array.dtype)
