"""The quantised convolutions that `jaxconv check` runs, and their data."""

import numpy as np

from jaxconv._core.convolution import Convolution
from jaxconv._core.tensors import Tensor


def quantised_operands(call: Convolution, seed: int = 0) -> list[np.ndarray]:
    """With these, float32 is exact in every step. int8 has its whole range, so that a sum which
    saturates shows; some results saturate, and some are ties."""
    generator, is_int8 = np.random.default_rng(seed), call.rhs_dtype == np.int8
    largest = 127 if is_int8 else 2

    def draw(tensor: Tensor) -> np.ndarray:
        def integers(low: int, high: int) -> np.ndarray:
            return generator.integers(low, high + 1, tensor.shape)

        if tensor.name == "segments":  # They count up from zero.
            return np.cumsum((integers(0, 4) == 0) & (np.arange(tensor.shape[1]) > 0), 1)
        if tensor.name == "scale":
            return 2.0 ** (integers(-1, 1) - (10 if is_int8 else 0))
        if tensor.name.endswith("quantum"):
            return 2.0 ** integers(-1, 1)
        if tensor.name == "result_zero_point":
            return integers(-largest, largest) * is_int8
        return integers(-largest - is_int8, largest)

    return [draw(tensor).astype(tensor.dtype) for tensor in call.operand_tensors]
