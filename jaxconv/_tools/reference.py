"""The three operations by their definition, in NumPy and float64."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import ACTIVATIONS
from jaxconv._core.params import Operation
from jaxconv._core.tensors import TENSORS
from jaxconv._selection.precision import multiplies_float32


def reference(convolution: Convolution, *operands: Any) -> np.ndarray:
    """The result before it is rounded. Padding is skipped, not multiplied."""

    def multiply(lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
        sums = np.zeros(convolution.result.shape)
        if not convolution.is_empty:
            tensors = dict(zip(TENSORS[convolution.operation], (lhs, rhs, sums), strict=True))
            _accumulate(convolution, **tensors)
        return sums

    arrays = [np.asarray(operand).astype(np.float64) for operand in operands]
    with np.errstate(invalid="ignore", over="ignore"):
        [result] = convolution.fusion.reference(multiply, *arrays)
    return result


def error_bound(convolution: Convolution, *operands: Any, tf32: bool = False) -> np.ndarray:
    """How far each element of a correct result may lie from the reference."""
    magnitudes = [np.abs(np.asarray(operand).astype(np.float64)) for operand in operands]
    fusion = convolution.fusion
    scale = reference(convolution.replace(fusion=fusion.without_activation()), *magnitudes)
    # Each addition is off by at most one float32 ulp of the running sum: tensor cores truncate.
    relative = (_terms(convolution) + 2) * 2.0**-23
    if tf32 and multiplies_float32(convolution):
        relative += 2 * 2.0**-10 + 2.0**-20  # Both factors keep ten bits.
    bound = ACTIVATIONS[fusion.activation].steepest * relative * scale
    if fusion.is_smooth:
        bound += 2.0**-20 * scale  # Exponentials are good to a few ulps.
    bits, tiniest = {"bfloat16": (8, -133), "float16": (11, -24), "float32": (24, -126)}[
        convolution.result_dtype.name
    ]
    rounding = 2.0**-bits * (np.abs(reference(convolution, *operands)) + bound)
    return bound + rounding + 2.0**tiniest


def _terms(convolution: Convolution) -> int:
    """How many products one element of the result sums, at most."""
    *kernel, inputs, outputs = convolution.w_shape
    if convolution.operation == Operation.BACKWARD_WEIGHT:
        return int(np.prod(convolution.y_shape[:-1]))
    forward = convolution.operation == Operation.FORWARD
    return int(np.prod(kernel)) * (inputs if forward else outputs // convolution.params.groups)


def _accumulate(convolution: Convolution, x: np.ndarray, w: np.ndarray, y: np.ndarray) -> None:
    """Adds each tap's matrix products to whichever of the three tensors is the result."""
    groups = convolution.params.groups

    def matrices(array: np.ndarray) -> np.ndarray:  # (groups, rows, channels of a group)
        return array.reshape(-1, groups, array.shape[-1] // groups).swapaxes(0, 1)

    def add(target: np.ndarray, products: np.ndarray) -> None:
        target += products.swapaxes(0, 1).reshape(target.shape)

    for tap, inputs, outputs in _taps(convolution):
        x_part, y_part = x[:, *inputs], y[:, *outputs]
        if convolution.operation == Operation.FORWARD:
            add(y_part, matrices(x_part) @ matrices(w[tap]))
        elif convolution.operation == Operation.BACKWARD_DATA:
            add(x_part, matrices(y_part) @ matrices(w[tap]).mT)
        else:
            add(w[tap], matrices(x_part).mT @ matrices(y_part))


def _taps(convolution: Convolution) -> Iterator[tuple[tuple[Any, ...], ...]]:
    """Each tap, with the input positions that it reads and the outputs that read them."""
    params = convolution.params
    per_axis = []
    for axis, (low, _) in enumerate(params.padding):
        size, outputs = convolution.x_shape[1 + axis], convolution.y_shape[1 + axis]
        stride = params.stride[axis]
        found = []
        for tap in range(params.kernel_size[axis]):
            offset = tap * params.dilation[axis] - low  # Output o reads o * stride + offset.
            first = max(0, -(offset // stride))
            last = min(outputs - 1, (size - 1 - offset) // stride)
            if first <= last:
                inputs = slice(first * stride + offset, last * stride + offset + 1, stride)
                found.append((tap, inputs, slice(first, last + 1)))
        per_axis.append(found)
    return (tuple(zip(*parts, strict=True)) for parts in itertools.product(*per_axis))
