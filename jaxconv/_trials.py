"""The convolutions that `jaxconv check` runs, and their right results."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxconv._convolution import Convolution
from jaxconv._params import ConvolutionParams, Operation
from jaxconv._reference import reference
from jaxconv._selection import KERNEL_DTYPES
from jaxconv._tuning.candidates import Candidate, cuda_plans

# x, w and the geometry. Most sizes are ragged, and between them these reach every kernel.
_SHAPES: tuple[tuple[tuple[int, ...], tuple[int, ...], dict[str, Any]], ...] = (
    ((2, 19, 21, 64), (3, 3, 64, 64), {"padding": 1}),
    ((3, 32, 16, 72), (3, 3, 72, 40), {"padding": 1}),
    ((3, 9, 11, 136), (3, 3, 136, 200), {"padding": 1, "stride": 2}),
    ((1, 5, 9, 10, 32), (3, 3, 3, 32, 32), {"padding": ((2, 0), 1, 1)}),
    ((2, 300, 80), (5, 80, 96), {"padding": 3, "dilation": 2}),
    ((2, 23, 25, 3), (7, 7, 3, 20), {"padding": 3, "stride": 2}),
    ((2, 13, 14, 32), (3, 3, 4, 32), {"padding": 1, "groups": 8}),
    ((10, 91, 96), (20, 48, 96), {"padding": 2, "groups": 2}),
    ((2, 17, 18, 40), (7, 7, 1, 40), {"padding": 3, "groups": 40}),
    ((2, 17, 18, 40), (3, 3, 1, 40), {"padding": 1, "stride": 2, "groups": 40}),
    ((2, 70, 72), (4, 1, 72), {"padding": ((3, 0),), "groups": 72}),
)

Trial = tuple[Convolution, Candidate]


def _convolutions() -> Iterator[Convolution]:
    for (index, (x, w, geometry)), dtype, operation in itertools.product(
        enumerate(_SHAPES), KERNEL_DTYPES, Operation
    ):
        params = ConvolutionParams(w[:-2], **geometry, operation=operation)
        convolution = Convolution.of(params, x, w, dtype)
        if index % 2 and operation != Operation.BACKWARD_WEIGHT:
            epilogue = {"bias_dtype": convolution.dtype, "residual": True, "activation": "relu"}
            convolution = convolution.replace(**epilogue)
        yield convolution


def trials(implementation: str) -> list[Trial]:
    """Each shape as it runs by default, and each kernel on its own, with and without a split."""
    found = []
    covered = set()
    for convolution in _convolutions():
        if implementation == "cpu":
            found.append((convolution, Candidate("cpu")))
            continue
        for rank, plan in enumerate(cuda_plans(convolution, implementation)):
            use = (plan["symbol"], convolution.operation, convolution.dtype, plan["split_k"] > 1)
            if rank == 0 or use not in covered:
                found.append((convolution, Candidate(implementation, plan)))
            covered.add(use)
    return found


@functools.lru_cache(maxsize=1)
def example(convolution: Convolution) -> tuple[list[np.ndarray], np.ndarray]:
    """Small integers. Their sums are exact in any order, so one wrong tap shows."""
    generator = np.random.default_rng(0)
    operands = [generator.integers(-2, 3, t.shape).astype(t.dtype) for t in convolution.operands]
    return operands, reference(convolution, *operands).astype(convolution.result_dtype)
