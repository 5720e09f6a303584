"""Reads the key under which a convolution is tuned, which is how the records name one."""

import re

import numpy as np
from jax import lax

from jaxconv._core.convolution import DEFAULT_PRECISION, Convolution
from jaxconv._core.fusion import Fusion
from jaxconv._core.params import ConvolutionParams, Operation
from jaxconv._core.tensors import TENSORS
from jaxconv._selection.cache import HIGHEST


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def convolution_of(key: str) -> Convolution:
    words = key.split()
    operation = Operation[words[0].upper()]
    tensors = re.findall(r"(\w+)\[([\d,]+)\]", key)
    shapes = {t: _sizes(shape) for t, (_, shape) in zip(TENSORS[operation], tensors, strict=True)}
    given = {name: _sizes(value) for name, value in re.findall(r"(\w+)=(\S+)", key)}
    padding = tuple(zip(given["padding_low"], given["padding_high"], strict=True))
    geometry = (given["stride"], given["dilation"], padding, given["groups"][0])
    lhs, rhs, result = (np.dtype(name) for name, _ in tensors)
    return Convolution(
        params=ConvolutionParams(shapes["w"][:-2], *geometry, operation=operation),
        x_shape=shapes["x"],
        w_shape=shapes["w"],
        y_shape=shapes["y"],
        lhs_dtype=lhs,
        rhs_dtype=rhs,
        result_dtype=result,
        fusion=Fusion.of_words(words, lhs),
        precision=(lax.Precision.HIGHEST,) * 2 if HIGHEST in words else DEFAULT_PRECISION,
    )
