"""conv and conv_transpose."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import (
    ConvolutionParams,
    Operation,
    Pairs,
    PairsLike,
    Sizes,
    SizesLike,
    as_sizes,
)
from jaxconv._core.schemes import TilingScheme
from jaxconv._frontend import arguments, fused_arguments, layer, quantised_arguments
from jaxconv._selection.dispatch import Dispatch

ActivationLike = str | Callable[..., jax.Array] | None

# Flax's words for padding, with the pad mode that each implies.
FLAX_PADDINGS = {"CIRCULAR": "wrap", "REFLECT": "reflect", "CAUSAL": None}


def conv(
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: SizesLike = 1,
    padding: str | PairsLike = "SAME",
    dilation: SizesLike = 1,
    groups: int = 1,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    params: ConvolutionParams | None = None,
    tiling: TilingScheme | None = None,
    implementation: str | None = None,
    pad_mode: str | Sequence[str] = "constant",
    upsample: SizesLike = 1,
    input_scale: ArrayLike | None = None,
    input_shift: ArrayLike | None = None,
    input_activation: ActivationLike = None,
    state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    residual_after_activation: bool = False,
    norm: str | None = None,
    norm_scale: ArrayLike | None = None,
    norm_bias: ArrayLike | None = None,
    norm_epsilon: float = 1e-6,
    statistics: str | None = None,
    input_zero_point: ArrayLike | None = None,
    result_quantum: ArrayLike | None = None,
    result_zero_point: ArrayLike | None = None,
) -> Any:
    """A convolution, channels last, with the work around it in the same kernel:

        a = pad(upsample(input_activation(x * input_scale + input_shift)))
        y = activation(norm(convolve(a, w) * scale + bias + residual))

    Args:
        x: The input, `(N, *spatial, C)`, with 1 to 3 spatial axes.
        w: The weights, `(*kernel, C / groups, K)`, of x's dtype.
        stride: The step between windows: one integer, or one for each axis.
        padding: "SAME", "SAME_LOWER", "VALID", Flax's "CIRCULAR", "REFLECT" or "CAUSAL", one
            integer, or an integer or (low, high) for each axis. Negative values crop.
        dilation: The step between taps: one integer, or one for each axis.
        groups: Into how many independent parts the channels fall; C for a depthwise layer.
        bias: `(K,)`, of x's dtype or float32.
        residual: An array of the result's shape and dtype.
        activation: A function of `jax.nn` or its name, such as "relu" or "leaky_relu(0.2)".
        precision: As in lax. On a GPU, float32 is multiplied as tf32 unless this is "highest".
        preferred_element_type: The result's dtype, if not x's.
        params: Replaces stride, padding, dilation and groups.
        tiling: Forces one CUDA kernel. The gradients choose their own.
        implementation: "cuda", "cpu" or "simulator" run those kernels or raise, and "xla" runs
            lax. None, or the value of JAXCONV_IMPLEMENTATION, chooses.
        pad_mode: "constant", "reflect", "edge" or "wrap", as in `jnp.pad`; or one for each axis.
        upsample: How often each pixel is repeated: one integer, or one for each axis.
        input_scale, input_shift: `(C,)`, or `(N, C)` to differ by image.
        input_activation: Like `activation`.
        state: The frames before x on the first spatial axis, read in place of its padding.
        segment_ids: `(N, first spatial axis)`. No window reaches into another run of equal ids.
        scale: `(K,)`, or `(N, K)` to differ by image. With it, int8 and float8 give float32.
        residual_after_activation: Adds the residual last.
        norm: "rms" or "layer", over each pixel's channels.
        norm_scale, norm_bias, norm_epsilon: `(K,)`, `(K,)` and a number, for that norm.
        statistics: "image" or "batch", to get y's mean and variance as `(N, K)` or `(K,)`.
        input_zero_point: The int8 in x that stands for zero: one, or `(C,)`.
        result_quantum, result_zero_point: Requantise y to x's 8 bits, as
            `round(y / result_quantum + result_zero_point)`: one, `(K,)`, `(N, 1)` or `(N, K)`.

    Returns:
        y, of shape `(N, *output, K)`. With `statistics` or `state`, a tuple of y,
        `(mean, variance)` and the next state, without what was not asked for.
    """
    given = dict(locals())
    x, w, shape = _read_factors("conv", x, w, upsample)
    if params is None:
        params = _read_params(w, stride, padding, dilation, groups)
        if isinstance(padding, str):
            word = arguments.padding_mode(padding, ("SAME", "SAME_LOWER", "VALID", *FLAX_PADDINGS))
            params = dataclasses.replace(params, padding=_padding(word, params, shape[1:-1]))
    else:
        others = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        arguments.check_params("conv", params, w, [Operation.FORWARD], others)
    arguments.check_channels("conv", x, w, params.groups)
    padded = [n + sum(pair) for n, pair in zip(shape[1:-1], params.padding, strict=True)]
    _check_cropping(params, padded, x)
    return _call(Convolution.of(params, shape, w.shape, x.dtype), x, w, given)


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: SizesLike = 1,
    padding: str | PairsLike = "SAME",
    output_padding: SizesLike = 0,
    dilation: SizesLike = 1,
    groups: int = 1,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    activation: ActivationLike = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    params: ConvolutionParams | None = None,
    tiling: TilingScheme | None = None,
    implementation: str | None = None,
    pad_mode: str | Sequence[str] = "constant",
    upsample: SizesLike = 1,
    input_scale: ArrayLike | None = None,
    input_shift: ArrayLike | None = None,
    input_activation: ActivationLike = None,
    state: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    residual_after_activation: bool = False,
    norm: str | None = None,
    norm_scale: ArrayLike | None = None,
    norm_bias: ArrayLike | None = None,
    norm_epsilon: float = 1e-6,
    statistics: str | None = None,
    input_zero_point: ArrayLike | None = None,
    result_quantum: ArrayLike | None = None,
    result_zero_point: ArrayLike | None = None,
) -> Any:
    """Upsamples x by `stride`, as `lax.conv_transpose` does, without multiplying any zeros.

    The layouts are those of `conv`: x is `(N, *spatial, C)` and w is `(*kernel, C / groups, K)`.
    As in lax and Flax, the taps are not flipped. The arguments are those of `conv`, and:

    Args:
        padding: "SAME" and "VALID" give lax's sizes. Numbers are the padding of the convolution
            that this one undoes, as in PyTorch: an axis of size n grows to
            `(n - 1) * stride + (kernel - 1) * dilation + 1 - low - high + output_padding`.
        output_padding: How many positions to add at the high end of each axis.
        pad_mode: How x goes on past its edges, as far as that reaches the output.
    """
    given = dict(locals())
    x, w, shape = _read_factors("conv_transpose", x, w, upsample)
    if params is None:
        params = _read_params(w, stride, padding, dilation, groups)
        if isinstance(padding, str):
            word = arguments.padding_mode(padding, ("SAME", "VALID", *FLAX_PADDINGS))
            pads = list(map(functools.partial(undone_padding, word), params._window, params.stride))
            if word == "CAUSAL":
                pads[0] = (0, sum(pads[0]))
            params = dataclasses.replace(params, padding=tuple(pads))
    else:
        others = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        allowed = [Operation.FORWARD, Operation.BACKWARD_DATA]
        arguments.check_params("conv_transpose", params, w, allowed, others)
    arguments.check_channels("conv_transpose", x, w, params.groups)
    extra = as_sizes("output_padding", output_padding, params.dimensionality, least=0)
    less = [(low, high - more) for (low, high), more in zip(params.padding, extra, strict=True)]
    grown = dataclasses.replace(params, padding=tuple(less))
    _check_cropping(params, _upsampled(grown, shape), x)
    return _call(transposed(grown, shape, w.shape, x.dtype), x, w, given)


def transposed(
    params: ConvolutionParams, x_shape: Sequence[int], w_shape: Sequence[int], dtype: Any
) -> Convolution:
    """The backward-data that upsamples x. Its weights are `xla.transposed_weights(w)`."""
    channels, outputs = x_shape[-1], w_shape[-1]
    image = [jax.core.max_dim(0, size) for size in _upsampled(params, x_shape)]
    return Convolution(
        params=dataclasses.replace(params, operation=Operation.BACKWARD_DATA),
        x_shape=(x_shape[0], *image, outputs),
        w_shape=(*params.kernel_size, outputs // params.groups, channels),
        y_shape=tuple(x_shape),
        lhs_dtype=dtype,
        rhs_dtype=dtype,
        result_dtype=dtype,
    )


def _upsampled(params: ConvolutionParams, x_shape: Sequence[int]) -> list[int]:
    axes = zip(x_shape[1:-1], params.stride, params._window, params.padding, strict=True)
    return [
        jax.core.max_dim(0, (size - 1) * stride + 1) + window - 1 - sum(pair)
        for size, stride, window, pair in axes
    ]


def _padding(word: str, params: ConvolutionParams, image: Sequence[int]) -> Pairs:
    if FLAX_PADDINGS.get(word):
        return tuple(((window - 1) // 2, window // 2) for window in params._window)
    if word != "CAUSAL":
        return tuple(lax.padtype_to_pads(image, params._window, params.stride, word))
    return ((params._window[0] - 1, 0), *_padding("SAME", params, image)[1:])


def undone_padding(mode: str, window: int, stride: int) -> tuple[int, int]:
    """The forward padding whose transpose is lax.conv_transpose with this mode."""
    excess = window - stride
    if mode == "VALID" or excess < 0:
        return 0, min(excess, 0)
    return excess // 2, excess - excess // 2


def _read_factors(function: str, x: Any, w: Any, upsample: Any) -> tuple[Any, Any, Sizes]:
    """With the shape of the upsampled x."""
    x, w = arguments.as_array("x", x), arguments.as_array("w", w)
    arguments.check_ranks_and_types(function, x, w)
    factors = (1, *as_sizes("upsample", upsample, x.ndim - 2), 1)
    return x, w, tuple(size * factor for size, factor in zip(x.shape, factors, strict=True))


def _read_params(
    w: Any, stride: Any, padding: Any, dilation: Any, groups: Any
) -> ConvolutionParams:
    numbers = 0 if isinstance(padding, str) else padding
    return ConvolutionParams(w.shape[:-2], stride, dilation, numbers, groups)


def _check_cropping(params: ConvolutionParams, remaining: Sequence[int], x: Any) -> None:
    if any(isinstance(size, int) and size < 0 for size in remaining):
        raise ValueError(
            f"padding is {params.padding}, which crops more than there is: x is "
            f"{arguments.shown(x)}, and sizes {tuple(remaining)} would remain. Crop less."
        )


def _pad_modes(padding: Any, pad_mode: Any, rank: int) -> tuple[str, ...]:
    modes = fused_arguments.as_pad_modes(pad_mode, rank)
    implied = FLAX_PADDINGS.get(padding.upper()) if isinstance(padding, str) else None
    if implied and set(modes) not in ({"constant"}, {implied}):
        raise ValueError(
            f"padding is {padding!r}, which means pad_mode={implied!r}, but pad_mode is "
            f'{pad_mode!r}. Drop one, or use padding="SAME".'
        )
    return (implied,) * rank if implied else modes


def _call(bare: Convolution, x: Any, w: Any, given: dict[str, Any]) -> Any:
    dispatch, rank = Dispatch.parse(given["implementation"], given["tiling"]), x.ndim - 2
    upsample = as_sizes("upsample", given["upsample"], rank)
    modes = _pad_modes(given["padding"], given["pad_mode"], rank)
    asked = arguments.as_result_dtype(given["preferred_element_type"], bare.lhs_dtype)
    call = bare.replace(
        precision=arguments.as_precision(given["precision"]),
        result_dtype=quantised_arguments.output_dtype(x, asked, given),
    )
    call, arrays = fused_arguments.read_epilogue(call, given)
    # Skipping these keeps a plain call quick outside jit.
    front = [given[f"input_{step}"] for step in ("scale", "shift", "activation")]
    if any(step is not None for step in front):
        call, more = fused_arguments.read_prologue(call, x, *front)
        arrays |= more
    state, ids = given["state"], given["segment_ids"]
    if set(modes) != {"constant"} or state is not None or ids is not None:
        call, more = fused_arguments.read_boundary(call, x, upsample, modes, state, ids)
        arrays |= more
    if any(given[name] is not None for name in quantised_arguments.NAMES):
        call, more = quantised_arguments.read(call, x, given)
        arrays |= more

    results = layer.run(call, upsample, dispatch, {"lhs": x, "w": w, **arrays})
    extras: list[Any] = [(results["mean"], results["variance"])] if "mean" in results else []
    extras += [results["state"]] if "state" in results else []
    return (results["result"], *extras) if extras else results["result"]
