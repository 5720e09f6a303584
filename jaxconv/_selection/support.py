"""What the kernels can run, on any device."""

import jax

from jaxconv import _native
from jaxconv._core.convolution import Convolution
from jaxconv._core.params import is_symbolic
from jaxconv._selection import precision

KERNEL_DTYPES = ("bfloat16", "float16", "float32")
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
    dtype, result_dtype = convolution.dtype.name, convolution.result_dtype.name
    if implementation != "cpu" and not _native.has_cuda:
        return NO_CUDA.format(_native.why_no_cuda)
    if dtype not in KERNEL_DTYPES:
        return f"the kernels take {', '.join(KERNEL_DTYPES)}, not {dtype}"
    if result_dtype not in (dtype, "float32"):
        return f"the kernels turn {dtype} into itself or float32, not {result_dtype}"
    is_depthwise = convolution.w_shape[-2] == 1  # Those kernels keep float32.
    if implementation != "cpu" and not is_depthwise and (ban := precision.tf32_ban(convolution)):
        return ban
    for name, value in convolution.geometry().items():
        if is_symbolic(value):
            return f"{name} is {value}, which depends on a symbolic size"
        if any(abs(size) > MAX_SIZE for size in jax.tree.leaves(value)):
            return f"{name} is {value}, but the limit is 2^31 - 1"
    return None
