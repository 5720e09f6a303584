"""Thin convolutions, which XLA runs faster on a CPU.

Our kernels pay a little for each pixel that they find, and for each row of weights that they pack
or write. A convolution is thin if it has hardly any multiplications to set against that.
"""

import math

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Operation

# With fewer pixels or rows of weights than this, either side's time is that of making a call.
_MANY = 2048


def thinness(convolution: Convolution) -> str | None:
    """Why `None` leaves to XLA what the CPU kernels could run, until they are measured faster."""
    case = _few_channels(convolution) or _few_sums(convolution) or _few_taps(convolution)
    return f"on a CPU, XLA is faster for {case}" if case else None


def _few_channels(convolution: Convolution) -> str | None:
    params, (*kernel, inputs, outputs) = convolution.params, convolution.w_shape
    is_pointwise = {*kernel, *params.stride, params.groups} == {1} and set(params.padding) == {
        (0, 0)
    }
    # XLA makes another pass over memory for the steps that we fuse.
    most = 16 if convolution.fusion.words() else 32
    if convolution.operation == Operation.BACKWARD_WEIGHT or _pixels(convolution) < _MANY:
        return None
    return "a 1x1 layer of so few channels" if is_pointwise and inputs + outputs <= most else None


def _few_sums(convolution: Convolution) -> str | None:
    *terms, outputs = convolution.w_shape
    if convolution.params.groups > 1 or math.prod(terms) < _MANY:
        return None
    pixels = _pixels(convolution)
    if convolution.operation == Operation.FORWARD and pixels == 1 and outputs <= 4:
        return "a few long dot products"
    if convolution.operation == Operation.BACKWARD_WEIGHT and pixels <= 16 and outputs <= 8:
        return "the weight gradient of a few long dot products"
    return None


def _few_taps(convolution: Convolution) -> str | None:
    """Without steps, the kernels clear the pixels that no tap reaches, and need not find them."""
    params, fusion = convolution.params, convolution.fusion
    if convolution.operation != Operation.BACKWARD_DATA or convolution.x_shape[-1] >= 16:
        return None
    reached = math.prod(map(min, params.kernel_size, params.stride)) / math.prod(params.stride)
    has_steps = fusion.replace(cotangent=None).words()
    if has_steps and reached < 1 / 2 and math.prod(convolution.x_shape[:-1]) >= _MANY:
        return "steps on few channels of pixels that a stride mostly skips"
    return None


def _pixels(convolution: Convolution) -> int:
    return math.prod(convolution.y_shape[:-1])
