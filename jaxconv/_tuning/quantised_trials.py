"""The quantised convolutions that `jaxconv check` and autotune run, and their data."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import FLOAT32, Requantise
from jaxconv._core.params import ConvolutionParams, Operation
from jaxconv._core.tensors import QUANTISED, Tensor

Shape = tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]]  # x, w and the geometry.

_BFLOAT16 = jnp.dtype("bfloat16")

# Between them, these reach every kernel, every width of copy and every size of small group.
_SHAPES: tuple[Shape, ...] = (
    ((2, 19, 21, 64), (3, 3, 64, 48), {"padding": 1}),
    ((3, 9, 11, 144), (3, 3, 144, 272), {"padding": 1, "stride": 2}),
    ((3, 70, 192), (5, 96, 64), {"padding": 3, "dilation": 2, "groups": 2}),
    ((1, 3, 9, 10, 176), (2, 1, 1, 176, 32), {"padding": ((1, 0), 0, 0)}),
    ((2, 23, 25, 3), (7, 7, 3, 20), {"padding": 3, "stride": 2}),
    ((2, 7, 8, 36), (3, 3, 12, 9), {"padding": 1, "groups": 3}),
    ((2, 17, 18, 40), (3, 3, 1, 40), {"padding": 1, "stride": 2, "groups": 40}),
    ((2, 21, 7), (4, 1, 14), {"padding": ((3, 0),), "groups": 7}),
    *(((2, 5, 11, 24), (3, 2, n, 24), {"padding": 1, "groups": 24 // n}) for n in (2, 4, 8)),
)
# Repeated until every block of a persistent kernel has several tiles.
_SHAPE_TO_REPEAT: Shape = ((3, 16, 8, 16), (3, 1, 16, 16), {"padding": (1, 0)})
_DEPTHWISE: Shape = ((2, 9, 10, 16), (3, 3, 1, 16), {"padding": 1, "groups": 16})

# The result's type, if it is neither that of the sums nor requantised, and fields of Fusion.
_SCALED: dict[str, Any] = {"scale": "image", "bias_dtype": FLOAT32, "activation": "relu"}
_EPILOGUES: tuple[tuple[str | None, dict[str, Any]], ...] = (
    (None, {**_SCALED, "residual": True, "requantise": Requantise(quantum="batch")}),
    (None, {}),
    ("bfloat16", {**_SCALED, "residual": True, "residual_is_late": True}),
    ("float16", {"scale": "batch", "bias_dtype": _BFLOAT16}),
    (
        None,
        {
            "scale": "batch",
            "requantise": Requantise(quantum="image", output_dtype=_BFLOAT16, keeps=True),
        },
    ),
)


def _layer(shape: Shape, operation: Operation, dtype: str, epilogue: int) -> Convolution:
    (x, w, geometry), (result, steps) = shape, _EPILOGUES[epilogue % len(_EPILOGUES)]
    sums = "int32" if dtype == "int8" else "float32"
    result = dtype if "requantise" in steps else result or sums
    params = ConvolutionParams(w[:-2], **geometry, operation=operation)
    layer = Convolution.of(params, x, w, jnp.dtype(dtype), result_dtype=jnp.dtype(result))
    return layer.with_steps(**steps)


_OPERATIONS = (Operation.FORWARD, Operation.BACKWARD_DATA)


def quantised_layers(dtypes: Sequence[str] = QUANTISED) -> Iterator[Convolution]:
    """Each shape, forward and transposed. The epilogues take turns."""
    for dtype in dtypes:
        for turn, (shape, operation) in enumerate(itertools.product(_SHAPES, _OPERATIONS)):
            yield _layer(shape, operation, dtype, turn)


def with_every_epilogue(operation: Operation, dtype: str) -> Iterator[list[Convolution]]:
    """For each shape."""
    for shape in _SHAPES:
        yield [_layer(shape, operation, dtype, index) for index in range(len(_EPILOGUES))]


def quantised_layers_to_repeat() -> Iterator[Convolution]:
    shapes = (_SHAPE_TO_REPEAT, _DEPTHWISE)
    for choices in itertools.product(shapes, _OPERATIONS, QUANTISED):
        yield _layer(*choices, epilogue=0)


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
