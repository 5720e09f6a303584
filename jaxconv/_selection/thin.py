"""Thin convolutions, which XLA runs faster on a CPU.

Our kernels pay a little for each pixel that they find, and for each row of weights that they pack
or write. A convolution is thin if it has hardly any multiplications to set against that.
"""

import math

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Operation

# With fewer pixels or rows of weights than this, either side's time is that of making a call.
_MANY = 2000


def thinness(convolution: Convolution) -> str | None:
    """Why `None` leaves to XLA what the CPU kernels could run, until they are measured faster."""
    case = _few_channels(convolution) or _few_sums(convolution) or _few_taps(convolution)
    return f"on a CPU, XLA is faster for {case}" if case else None


def _few_channels(convolution: Convolution) -> str | None:
    """Other layers of few channels run along the rows of their images, which hides that cost."""
    params, (*kernel, inputs, outputs) = convolution.params, convolution.w_shape
    is_forward = convolution.operation == Operation.FORWARD
    if convolution.operation == Operation.BACKWARD_WEIGHT or params.groups > 1:
        return None
    if _pixels(convolution) < _MANY:
        return None
    is_pointwise = set(kernel) == {1} and set(params.padding) == {(0, 0)}
    if is_pointwise and (set(params.stride) == {1} or (is_forward and inputs == 1)):
        # XLA makes another pass over memory for the steps that we fuse.
        most = 16 if convolution.fusion.words() else 32
        return "a 1x1 layer of so few channels" if inputs + outputs <= most else None
    is_tiny = math.prod(convolution.y_shape[1:-1]) <= 4 and math.prod(kernel) > 1
    return "tiny images of so few channels" if is_tiny and inputs + outputs <= 16 else None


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
