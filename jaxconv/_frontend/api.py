"""conv and conv_transpose."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import ConvolutionParams, Operation, PairsLike, SizesLike, as_sizes
from jaxconv._core.schemes import TilingScheme
from jaxconv._frontend import arguments, explicit_axes
from jaxconv._lowering import xla
from jaxconv._primitives import primitive
from jaxconv._selection.dispatch import Dispatch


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
    activation: str | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    params: ConvolutionParams | None = None,
    tiling: TilingScheme | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Computes `activation(x * w + bias + residual)` in one kernel, channels last.

    Args:
        x: The input, `(N, *spatial, C)`, with 1 to 3 spatial axes.
        w: The weights, `(*kernel, C / groups, K)`, of x's dtype.
        stride: The step between windows: one integer, or one for each axis.
        padding: "SAME", "SAME_LOWER", "VALID", one integer, or an integer or (low, high) for
            each axis. Negative values crop.
        dilation: The step between taps: one integer, or one for each axis.
        groups: Into how many independent parts the channels fall; C for a depthwise layer.
        bias: `(K,)`, of x's dtype or float32.
        residual: An array of the result's shape and dtype.
        activation: Its name in `jax.nn`, such as "relu", "silu" or "gelu".
        precision: As in lax. On a GPU, float32 is multiplied as tf32 unless this is "highest".
        preferred_element_type: The result's dtype, if not x's.
        params: Replaces stride, padding, dilation and groups.
        tiling: Forces one CUDA kernel. The gradients choose their own.
        implementation: "cuda", "cpu" or "simulator" run those kernels or raise, and "xla" runs
            lax. None, or the value of JAXCONV_IMPLEMENTATION, chooses.

    Returns:
        An array of shape `(N, *output, K)`.
    """
    x, w = _read_factors("conv", x, w)
    if params is None:
        params = _read_params(w, stride, padding, dilation, groups)
        if isinstance(padding, str):
            mode = arguments.padding_mode(padding, ("SAME", "SAME_LOWER", "VALID"))
            pads = lax.padtype_to_pads(x.shape[1:-1], params._window, params.stride, mode)
            params = dataclasses.replace(params, padding=tuple(pads))
    else:
        others = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        arguments.check_params("conv", params, w, [Operation.FORWARD], others)
    arguments.check_channels("conv", x, w, params.groups)
    padded = [n + sum(pair) for n, pair in zip(x.shape[1:-1], params.padding, strict=True)]
    _check_cropping(params, padded, x)

    bare = Convolution.of(params, x.shape, w.shape, x.dtype)
    fused = {"bias": bias, "residual": residual, "activation": activation}
    dispatch = Dispatch.parse(implementation, tiling)
    return _call(bare, dispatch, x, w, precision, preferred_element_type, fused)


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
    activation: str | None = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    params: ConvolutionParams | None = None,
    tiling: TilingScheme | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Upsamples x by `stride`, as `lax.conv_transpose` does, without multiplying any zeros.

    The layouts are those of `conv`: x is `(N, *spatial, C)` and w is `(*kernel, C / groups, K)`.
    As in lax and Flax, the taps are not flipped. The arguments are those of `conv`, and:

    Args:
        padding: "SAME" and "VALID" give lax's sizes. Numbers are the padding of the convolution
            that this one undoes, as in PyTorch: an axis of size n grows to
            `(n - 1) * stride + (kernel - 1) * dilation + 1 - low - high + output_padding`.
        output_padding: How many positions to add at the high end of each axis.
    """
    x, w = _read_factors("conv_transpose", x, w)
    if params is None:
        params = _read_params(w, stride, padding, dilation, groups)
        if isinstance(padding, str):
            mode = arguments.padding_mode(padding, ("SAME", "VALID"))
            pads = map(functools.partial(_undone_padding, mode), params._window, params.stride)
            params = dataclasses.replace(params, padding=tuple(pads))
    else:
        others = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        allowed = [Operation.FORWARD, Operation.BACKWARD_DATA]
        arguments.check_params("conv_transpose", params, w, allowed, others)
    arguments.check_channels("conv_transpose", x, w, params.groups)
    extra = as_sizes("output_padding", output_padding, params.dimensionality, least=0)
    less = [(low, high - more) for (low, high), more in zip(params.padding, extra, strict=True)]
    grown = dataclasses.replace(params, padding=tuple(less))
    _check_cropping(params, _upsampled(grown, x.shape), x)

    bare = transposed(grown, x.shape, w.shape, x.dtype)
    fused = {"bias": bias, "residual": residual, "activation": activation}
    dispatch = Dispatch.parse(implementation, tiling)
    return _call(bare, dispatch, x, w, precision, preferred_element_type, fused)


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


def _undone_padding(mode: str, window: int, stride: int) -> tuple[int, int]:
    """The forward padding whose transpose is lax.conv_transpose with this mode."""
    excess = window - stride
    if mode == "VALID" or excess < 0:
        return 0, min(excess, 0)
    return excess // 2, excess - excess // 2


def _read_factors(function: str, x: Any, w: Any) -> tuple[Any, Any]:
    x, w = arguments.as_array("x", x), arguments.as_array("w", w)
    arguments.check_ranks_and_types(function, x, w)
    return x, w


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


def _call(
    bare: Convolution,
    dispatch: Dispatch,
    x: Any,
    w: Any,
    precision: Any,
    preferred_element_type: Any,
    fused: dict[str, Any],
) -> jax.Array:
    bare = bare.replace(
        precision=arguments.as_precision(precision),
        result_dtype=arguments.as_result_dtype(preferred_element_type, bare.lhs_dtype),
    )
    fusion, operands = arguments.as_fusion(bare, **fused)
    return _convolve(bare.replace(fusion=fusion), dispatch, x, w, *operands)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _convolve(convolution: Convolution, dispatch: Dispatch, *operands: jax.Array) -> jax.Array:
    def compute(dispatch: Dispatch, x: jax.Array, w: jax.Array, *fused: jax.Array) -> jax.Array:
        if convolution.operation == Operation.BACKWARD_DATA:
            w = xla.transposed_weights(w, convolution.params.groups)
        [result] = primitive.apply(convolution, dispatch, x, w, *fused)
        return result

    # Unlike the drop-in's, these results are never weakly typed.
    operands = (operands[0].astype(convolution.lhs_dtype), *operands[1:])
    mesh = explicit_axes.explicit_mesh(operands)
    if mesh is None:
        return compute(dispatch, *operands)
    x, w = operands[:2]
    sharding = explicit_axes.result_sharding(mesh, x, w, convolution.result.shape)
    dispatch = explicit_axes.advise(dispatch, explicit_axes.spec_of(x), sharding.spec.partitions)
    return explicit_axes.on_auto_axes(functools.partial(compute, dispatch), operands, sharding)
