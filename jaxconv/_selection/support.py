"""What the kernels can run, on any device."""

import jax
import numpy as np

from jaxconv import _native
from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Operation, is_symbolic
from jaxconv._core.tensors import FLOATS

# The types of lhs and rhs that the kernels multiply, and those of the outputs that they give.
KERNEL_TYPES = {
    ("bfloat16", "bfloat16"): ("bfloat16", "float32"),
    ("float16", "float16"): ("float16", "float32"),
    ("float32", "float32"): ("float32",),
    ("int8", "int8"): ("int32", *FLOATS),
    ("float8_e4m3fn", "float8_e4m3fn"): FLOATS,
    ("float8_e5m2", "float8_e5m2"): FLOATS,
}
# Those that all three tensors may have at once.
KERNEL_DTYPES = tuple(lhs for (lhs, rhs), gives in KERNEL_TYPES.items() if lhs == rhs in gives)
MAX_SIZE = 2**31 - 1
NO_CUDA = "this build of jaxconv has no CUDA kernels: {}"


class Declined(Exception):
    """Our kernels will not run this convolution, for the reason given."""


def refused(implementation: str, what: object, reason: str) -> ValueError:
    return ValueError(
        f'implementation="{implementation}" cannot run {what}: {reason}\n'
        "With implementation=None and no tiling, XLA runs what our kernels cannot."
    )


def refusal(convolution: Convolution, implementation: str) -> str | None:
    """Why an implementation cannot run a convolution on any device, or None if it may."""
    lhs, rhs, result = (dtype.name for dtype in convolution.unfused().dtypes)
    if implementation != "cpu" and not _native.has_cuda:
        return NO_CUDA.format(_native.why_no_cuda)
    if (lhs, rhs) not in KERNEL_TYPES:
        taken = ", ".join(_factors(*pair) for pair in KERNEL_TYPES)
        return f"the kernels take {taken}, not {_factors(lhs, rhs)}"
    if result not in KERNEL_TYPES[lhs, rhs]:
        given = " or ".join(KERNEL_TYPES[lhs, rhs])
        return f"the kernels turn {_factors(lhs, rhs)} into {given}, not {result}"
    if convolution.is_quantised and (reason := _quantised_refusal(convolution, implementation)):
        return reason
    for name, value in convolution.geometry().items():
        if is_symbolic(value):
            return f"{name} is {value}, which depends on a symbolic size"
        if any(abs(size) > MAX_SIZE for size in jax.tree.leaves(value)):
            return f"{name} is {value}, but the limit is 2^31 - 1"
    return None


def _quantised_refusal(convolution: Convolution, implementation: str) -> str | None:
    if convolution.operation == Operation.BACKWARD_WEIGHT or convolution.fusion.input != "lhs":
        return f"the kernels take {convolution.rhs_dtype} in a layer's value, not in its gradients"
    if implementation == "cpu" and convolution.rhs_dtype != np.int8:
        return f"the CPU kernels take no {convolution.rhs_dtype}"
    return None


def _factors(lhs: str, rhs: str) -> str:
    return lhs if lhs == rhs else f"{lhs} * {rhs}"
