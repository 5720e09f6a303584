"""Thin convolutions, which XLA runs faster on a CPU.

Our kernels pay a little for each pixel that they find, and for each row of weights that they pack
or write. A convolution is thin if it has hardly any multiplications to set against that.
"""

import math

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Operation

# With fewer pixels or rows of weights than this, either side's time is that of making a call.
_MANY = 2000
_FEW = 16  # Channels, which is one vector of AVX-512.


def thinness(convolution: Convolution) -> str | None:
    """Why `None` leaves to XLA what the CPU kernels could run, until they are measured faster."""
    if convolution.is_quantised:
        case = _few_products(convolution)
    else:
        case = _few_channels(convolution) or _few_sums(convolution) or _few_taps(convolution)
    return f"on a CPU, XLA is faster for {case}" if case else None


def _few_products(convolution: Convolution) -> str | None:
    """In int8, XLA is slow at layers of few channels, but for the very thinnest."""
    *kernel, _, outputs = convolution.w_shape
    if _pixels(convolution) < _MANY:
        return None
    if set(kernel) == {1}:
        is_thin = math.prod(convolution.w_shape) <= _FEW and _is_product(convolution)
        return "a 1x1 layer of so few channels" if is_thin else None
    is_filter = convolution.operation == Operation.FORWARD and convolution.x_shape[-1] == 1
    is_thin = is_filter and math.prod(kernel) <= 9 and outputs <= 4
    return "so short a filter of one channel" if is_thin else None


def _few_channels(convolution: Convolution) -> str | None:
    """Other layers of few channels run along the rows of their images, which hides that cost."""
    params, inputs, outputs = convolution.params, convolution.x_shape[-1], convolution.y_shape[-1]
    if convolution.operation == Operation.BACKWARD_WEIGHT or _pixels(convolution) < _MANY:
        return None
    is_dense, is_very_narrow = params.groups == 1, inputs + outputs <= _FEW
    if set(params.kernel_size) != {1}:
        is_tiny = is_dense and math.prod(convolution.y_shape[1:-1]) <= 4
        return "tiny images of so few channels" if is_tiny and is_very_narrow else None
    # XLA makes another pass over memory for the steps that we fuse.
    is_narrow = inputs + outputs <= 2 * _FEW or min(inputs, outputs) == 1
    is_thin = is_very_narrow or (is_narrow and not convolution.fusion.words())
    return "a 1x1 layer of so few channels" if is_thin and _is_product(convolution) else None


def _is_product(convolution: Convolution) -> bool:
    """Whether XLA makes a matrix product or an elementwise one of a 1x1 layer."""
    params, inputs, outputs = convolution.params, convolution.x_shape[-1], convolution.y_shape[-1]
    if set(params.padding) != {(0, 0)}:
        return False
    if set(params.stride) != {1}:
        return convolution.operation == Operation.FORWARD and inputs == 1
    return params.groups == 1 or params.groups == inputs == outputs


def _few_sums(convolution: Convolution) -> str | None:
    params, (*terms, inputs, outputs) = convolution.params, convolution.w_shape
    # Narrower groups share their vectors, and so their costs.
    if (params.groups > 1 and inputs <= 32) or math.prod(terms) * inputs * params.groups < _MANY:
        return None
    pixels, outputs = _pixels(convolution), outputs // params.groups
    if convolution.operation == Operation.FORWARD and pixels == 1 and outputs <= 4:
        return "a few long dot products"
    # With a stride, it may be a transposed layer's, for which lax has a faster form.
    stands_still = set(params.stride) == {1} or set(convolution.y_shape[1:-1]) == {1}
    if convolution.operation != Operation.BACKWARD_WEIGHT or params.groups > 1 or not stands_still:
        return None
    return (
        "the weight gradient of a few long dot products" if pixels <= 16 and outputs <= 8 else None
    )


def _few_taps(convolution: Convolution) -> str | None:
    """Each phase of a stride is a small call of its own. With steps, even one without taps is."""
    params, inputs, outputs = convolution.params, convolution.x_shape[-1], convolution.y_shape[-1]
    if convolution.operation != Operation.BACKWARD_DATA:
        return None
    reached = tuple(map(min, params.kernel_size, params.stride))
    if 2 * math.prod(reached) >= math.prod(params.stride):
        return None
    if convolution.fusion.replace(cotangent=None).words():
        is_thin = inputs < _FEW
    else:
        is_thin = params.groups == 1 and inputs + outputs <= _FEW and reached == params.kernel_size
    is_large = math.prod(convolution.x_shape[:-1]) >= _MANY
    return "a stride that skips most pixels of so few channels" if is_thin and is_large else None


def _pixels(convolution: Convolution) -> int:
    return math.prod(convolution.y_shape[:-1])
