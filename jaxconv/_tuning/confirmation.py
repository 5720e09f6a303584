"""Holds an 8-bit CUDA kernel to every bit of the reference, before autotune lets it be the default.

The timing checks only the bare multiplication, and within a tolerance. Its verdict serves the layer
with any epilogue, whose conversions are instructions of their own.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Operation
from jaxconv._selection.precision import precise_plans
from jaxconv._tuning.benchmark import Measurement
from jaxconv._tuning.candidates import Candidate, Run, planning_device
from jaxconv._tuning.quantised_trials import quantised_operands, with_every_epilogue
from jaxconv._tuning.reference import references
from jaxconv._tuning.winners import fastest


def confirmed(
    run: Run,
    convolution: Convolution,
    ours: Sequence[Candidate],
    results: Mapping[str, Measurement],
) -> dict[str, Measurement]:
    """The results, in which the fastest of ours is now either right or a failure."""
    results = dict(results)
    while convolution.is_quantised and (best := fastest(ours, results)) and best.plan:
        kernel = (best.implementation, best.plan["scheme"], min(best.plan["split_k"], 2))
        if not (fault := _fault(run, *kernel, convolution.operation, convolution.rhs_dtype.name)):
            break
        results[best.name] = Measurement(failure=fault)
    return results


@functools.cache
def _fault(
    run: Run, implementation: str, scheme: str, split_k: int, operation: Operation, dtype: str
) -> str | None:
    device = planning_device(implementation)
    for calls in with_every_epilogue(operation, dtype):
        try:
            plans = [precise_plans(call, device, scheme, split_k)[0] for call in calls]
        except ValueError:
            continue
        pairs = zip(calls, plans, strict=True)
        wrong = (c for c, plan in pairs if not _is_right(run, c, Candidate(implementation, plan)))
        return next((f"wrong result in {call}" for call in wrong), None)
    return "no trial can confirm it"


def _is_right(run: Run, call: Convolution, candidate: Candidate) -> bool:
    operands = quantised_operands(call)
    got = jax.tree.leaves(jax.jit(candidate.function(run, call))(*operands))
    pairs = zip(got, references(call, *operands).values(), strict=True)
    return all(np.array_equal(one, want.astype(one.dtype)) for one, want in pairs)
