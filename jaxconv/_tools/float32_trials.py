"""The calls in full float32 that `jaxconv check` runs, and their data."""

from collections.abc import Iterable, Iterator

import numpy as np
from jax import lax

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Operation

_FINE = np.float32(1 + 2**-11)  # tf32 has one bit too few.


def with_highest_precision(convolutions: Iterable[Convolution]) -> Iterator[Convolution]:
    """Each of them, and each in float32 once more at the highest precision."""
    for convolution in convolutions:
        yield convolution
        is_depthwise = convolution.w_shape[-2] == 1  # Its kernels are the same at any precision.
        if convolution.lhs_dtype == np.float32 == convolution.rhs_dtype and not is_depthwise:
            yield convolution.replace(precision=(lax.Precision.HIGHEST,) * 2)


def with_low_limbs(convolution: Convolution, operands: list[np.ndarray]) -> list[np.ndarray]:
    """Small integers, changed so that a kernel which loses either operand's low limb is wrong.

    Along an axis of the sum, lhs has low limbs at even places and rhs at odd ones. No two of them
    meet, so the sums are still exact.
    """
    lhs, rhs, *others = operands
    if convolution.operation == Operation.BACKWARD_WEIGHT:
        of_lhs = of_rhs = np.arange(len(lhs)).reshape(-1, *(1,) * (lhs.ndim - 1))
    else:
        depth = lhs.shape[-1] // convolution.params.groups
        of_lhs = np.arange(lhs.shape[-1]) % depth
        is_forward = convolution.operation == Operation.FORWARD
        of_rhs = np.arange(depth)[:, None] if is_forward else of_lhs
    return [np.where(of_lhs % 2, lhs, lhs * _FINE), np.where(of_rhs % 2, rhs * _FINE, rhs), *others]
