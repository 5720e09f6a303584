"""Nearest upsampling before a layer, as a transposed layer whose taps are sums of the layer's.

Upsampling by 2 before the taps a, b, c gives each input the taps a, a + b, b + c, c.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core import boundary, steps
from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Operation, Sizes, is_symbolic
from jaxconv._lowering.resampling.phases import Resampling


@dataclasses.dataclass(frozen=True)
class _Axis:
    """Copy j of an input meets tap t at the offset `t * dilation + j * spacing`."""

    taps: int
    dilation: int
    copies: int
    spacing: int

    @property
    def step(self) -> int:
        """The dilation of the summed taps."""
        return math.gcd(self.dilation * (self.taps > 1), self.spacing * (self.copies > 1)) or 1

    @property
    def size(self) -> int:
        return ((self.taps - 1) * self.dilation + (self.copies - 1) * self.spacing) // self.step + 1

    @property
    def has_gaps(self) -> bool:
        """A zero tap there would carry a NaN out of its window."""
        pairs = itertools.product(range(self.taps), range(self.copies))
        return len({t * self.dilation + j * self.spacing for t, j in pairs}) < self.size

    def summed(self, w: jax.Array, axis: int) -> jax.Array:
        def moved(copy: int) -> jax.Array:
            widths, shift = [(0, 0, 0)] * w.ndim, self.spacing // self.step
            between = self.dilation // self.step - 1 if self.taps > 1 else 0
            widths[axis] = (copy * shift, (self.copies - 1 - copy) * shift, between)
            return lax.pad(w, jnp.zeros((), w.dtype), widths)

        return functools.reduce(lax.add, map(moved, range(self.copies)))


def _axes(layer: Convolution, factors: Sizes) -> list[_Axis]:
    params = layer.params
    spacing = (1,) * len(factors) if layer.operation == Operation.FORWARD else params.stride
    return list(map(_Axis, params.kernel_size, params.dilation, factors, spacing))


def is_strided(layer: Convolution) -> bool:
    return layer.operation == Operation.FORWARD and set(layer.params.stride) != {1}


def obstacle(layer: Convolution, factors: Sizes) -> str | None:
    """Why the upsampled input of this layer must be stored, if it must."""
    dtype, fusion = layer.lhs_dtype, layer.fusion
    if not jnp.issubdtype(dtype, jnp.inexact) or dtype.itemsize < 2:
        return f"sums of taps do not fit {dtype.name}"
    if is_symbolic(layer.w_shape) or any(axis.has_gaps for axis in _axes(layer, factors)):
        return "the dilation leaves gaps between the summed taps"
    if is_strided(layer) and fusion.has_boundary:
        return "a stride and a boundary come with it"
    for mode, reach, factor in zip(fusion.pad_modes, boundary.reach(layer), factors, strict=False):
        if mode == "reflect" and factor > 1 and (is_symbolic(reach) or max(reach) >= factor):
            return "the reflection reaches past the copies of the last pixel"
    return None


def repeated(array: jax.Array, factors: Sizes) -> jax.Array:
    batch, *image, channels = array.shape
    pairs = itertools.chain(*zip(image, factors, strict=True))
    kept = (0, *range(1, 2 * len(image), 2), 2 * len(image) + 1)
    copies = lax.broadcast_in_dim(array, (batch, *pairs, channels), kept)
    return copies.reshape(batch, *map(math.prod, zip(image, factors, strict=True)), channels)


def summed_taps(layer: Convolution, factors: Sizes, w: jax.Array) -> jax.Array:
    summed = steps.wide(w)
    for index, axis in enumerate(_axes(layer, factors)):
        summed = axis.summed(summed, index)
    return summed.astype(w.dtype)


def of_summed_taps(layer: Convolution, factors: Sizes, x_shape: Sequence[int]) -> Convolution:
    """The layer on x itself, in place of the one on the upsampled x."""
    params, fusion, axes = layer.params, layer.fusion, _axes(layer, factors)
    kernel = tuple(axis.size for axis in axes)
    summed = dataclasses.replace(params, kernel_size=kernel, dilation=[a.step for a in axes])  # type: ignore[arg-type]
    if is_strided(layer):
        pairs = zip(params.padding, factors, strict=True)
        padding = tuple((low + n - 1, high + n - 1) for (low, high), n in pairs)
        plain = layer.replace(
            params=dataclasses.replace(summed, padding=padding),
            x_shape=tuple(x_shape),
            w_shape=(*kernel, *layer.w_shape[-2:]),
        )
        return Resampling.upsample(plain, factors)

    output, padding = layer.output.shape, params.padding
    if layer.operation == Operation.FORWARD:
        spans = zip(params._window, padding, strict=True)
        padding = tuple((window - 1 - low, window - 1 - high) for window, (low, high) in spans)
    stride = tuple(axis.copies * axis.spacing for axis in axes)
    pairs_of_modes = zip(fusion.pad_modes, factors, strict=False)
    modes = tuple("edge" if mode == "reflect" and n > 1 else mode for mode, n in pairs_of_modes)
    return layer.replace(
        params=dataclasses.replace(
            summed, stride=stride, padding=padding, operation=Operation.BACKWARD_DATA
        ),
        x_shape=output,
        w_shape=(*kernel, output[-1] // params.groups, x_shape[-1]),
        y_shape=tuple(x_shape),
        fusion=fusion.replace(pad_modes=modes, state_frames=-(-fusion.state_frames // factors[0])),
    )
