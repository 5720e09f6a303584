"""What lies past the edges of a layer's input, and calls that compute or read a part of that."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Pairs

Range = tuple[int, int]  # Begin and end, in the input's positions. They may lie outside it.


def reach(convolution: Convolution) -> Pairs:
    """How many positions before and after the input reach the output, on each axis."""
    params = convolution.params
    sizes = (convolution.x_shape[1:-1], convolution.y_shape[1:-1])
    found = []
    for x, y, window, stride, (low, _) in zip(
        *sizes, params._window, params.stride, params.padding, strict=True
    ):
        if convolution.input.like == "x":
            pair = low, (y - 1) * stride + window - low - x
        else:
            pair = (window - 1 - low) // stride, (x - 1 + low) // stride - (y - 1)
        found.append((jax.core.max_dim(0, pair[0]), jax.core.max_dim(0, pair[1])))
    return tuple(found)


def margins(convolution: Convolution) -> Pairs:
    """As much of the reach as the pad modes fill."""
    pairs = zip(reach(convolution), convolution.pad_modes, strict=True)
    return tuple((0, 0) if mode == "constant" else pair for pair, mode in pairs)


def extended(array: jax.Array, modes: Sequence[str], widths: Pairs) -> jax.Array:
    """A copy with these margins."""
    for mode in dict.fromkeys(modes):
        own = [pair if m == mode else (0, 0) for m, pair in zip(modes, widths, strict=True)]
        array = jnp.pad(array, [(0, 0), *own, (0, 0)], mode)
    return array


def over(convolution: Convolution, ranges: Sequence[Range]) -> Convolution:
    """The call whose input is these positions of this one's, with the same output."""
    source, params = convolution.input, convolution.params
    padding = []
    for (begin, end), size, stride, (low, high) in zip(
        ranges, source.shape[1:-1], params.stride, params.padding, strict=True
    ):
        step = 1 if source.like == "x" else -stride
        padding.append((low + begin * step, high + (size - end) * step))
    shape = (source.shape[0], *(end - begin for begin, end in ranges), source.shape[-1])
    params = dataclasses.replace(params, padding=tuple(padding))
    return convolution.replace(params=params, **{f"{source.like}_shape": shape})


def whole(convolution: Convolution, widths: Pairs | None = None) -> list[Range]:
    """The input's positions, with these margins."""
    image = convolution.input.shape[1:-1]
    pairs = zip(image, widths or [(0, 0)] * len(image), strict=True)
    return [(-low, size + high) for size, (low, high) in pairs]


def is_periodic(convolution: Convolution) -> bool:
    """Whether every pad mode is a wrap that is its own transpose."""
    sizes = (convolution.x_shape[1:-1], convolution.y_shape[1:-1], convolution.params.stride)
    axes = zip(convolution.fusion.pad_modes, *sizes, strict=False)
    return all(
        mode == "constant" or (mode, x, stride) == ("wrap", y, 1) for mode, x, y, stride in axes
    )


def repeated(positions: np.ndarray, size: int, mode: str) -> np.ndarray:
    """The positions of an axis that these, outside it, repeat."""
    if mode == "reflect" and size > 1:
        return size - 1 - np.abs(positions % (2 * size - 2) - (size - 1))
    return positions % size if mode == "wrap" else np.clip(positions, 0, size - 1)
