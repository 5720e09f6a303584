"""What the linen and nnx layers share. Flax names their attributes alike, so `layer` is either.

Flax's own `__call__` always runs, and calls lax. Tools such as qwix replace functions on that path.
They need to see the layer's call as it is, so the epilogue is fused only where none has done so.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import conv_general_dilated_p as lax_conv_p

from jaxconv._core.activations import activation_named
from jaxconv._core.params import MAX_RANK
from jaxconv._frontend import drop_in, from_lax, interception, patch
from jaxconv._frontend.api import FLAX_PADDINGS, conv, conv_transpose, undone_padding
from jaxconv._frontend.fused_arguments import as_activation
from jaxconv._lowering.replaced import is_laxs

try:
    import flax  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("jaxconv.linen and jaxconv.nnx need Flax: pip install flax")
    raise


def call(
    layer: Any,
    inherited: Callable[..., jax.Array],
    flaxs: Callable[..., jax.Array] | None,
    *args: Any,
    transposed: bool,
) -> jax.Array:
    """Runs a layer.

    Args:
        inherited: The `__call__` of its base class, bound.
        flaxs: That as a plain function, or None if it is not Flax's own.
    """
    activation = as_activation(layer.activation, "apply it to the layer's result")
    activate = activation_named(activation).function
    unfused = inherited if flaxs is None else functools.partial(flaxs, layer)
    path = [lax.conv_transpose, lax.conv_general_dilated] if transposed else _path_of_conv(layer)
    if path is None or interception.has_foreign_bind():
        return activate(unfused(*args))
    # Flax's circular padding folds a transposed layer's result before the bias is added.
    folds = transposed and _padding_name(layer) == "CIRCULAR" and not _pad_mode(layer, True)
    if flaxs is None or folds or not all(map(is_laxs, path)):
        with patch.patch(layer.implementation):
            return activate(unfused(*args))
    with contextlib.ExitStack() as contexts:
        stand_in = _Fusing(layer, transposed, contexts)
        y = flaxs(stand_in, *args)
    return y if stand_in.has_activated else activate(y)


def _path_of_conv(layer: Any) -> list[Any] | None:
    """The function of lax that a Conv calls, or None if the user has given it another."""
    hook = layer.conv_general_dilated
    if getattr(layer, "conv_general_dilated_cls", None) is not None:
        return None
    if hook in (None, lax.conv_general_dilated, drop_in.conv_general_dilated):
        return [lax.conv_general_dilated]
    return [hook] if is_laxs(hook) else None


class _Fusing:
    """Stands in for a layer while Flax's own `__call__` runs.

    Flax makes the parameters, and does the reshaping, padding and masking. Its last step before
    the convolution is `promote_dtype`. There we take the bias away, and wait at lax's primitive.
    """

    def __init__(self, layer: Any, transposed: bool, contexts: contextlib.ExitStack) -> None:
        self._layer, self._transposed, self._contexts = layer, transposed, contexts
        self._bias: jax.Array | None = None
        self.use_bias = layer.use_bias
        self.has_activated = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    @property
    def conv_general_dilated(self) -> Any:
        hook = self._layer.conv_general_dilated
        return lax.conv_general_dilated if hook is drop_in.conv_general_dilated else hook

    @property
    def padding(self) -> Any:
        layer, name = self._layer, _padding_name(self._layer)
        if _pad_mode(layer, self._transposed):  # Flax would pad a copy.
            return _numbers_for_pad_mode(layer, self._transposed)
        if self._transposed:
            # With a stride, lax takes these names only in upper case.
            is_strided = set(_per_axis(layer.strides)) != {1}
            return (
                name.upper() if is_strided and name.upper() in ("SAME", "VALID") else layer.padding
            )
        size = _per_axis(layer.kernel_size)
        if name == "CAUSAL" and len(size) == 1 and _per_axis(layer.input_dilation) == (1,):
            # Flax would pad a copy of the input.
            return [((size[0] - 1) * _per_axis(layer.kernel_dilation)[0], 0)]
        return layer.padding

    def promote_dtype(self, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        x, kernel, bias = self._layer.promote_dtype(*args, **kwargs)
        if self.use_bias and self._is_per_channel(bias, kernel):
            self._bias, bias, self.use_bias = bias.reshape(-1), None, False
        self._contexts.enter_context(interception.next_convolution(self._convolve))
        return x, kernel, bias

    def _is_per_channel(self, bias: Any, kernel: jax.Array) -> bool:
        outputs = kernel.shape[-2 if self._transposed and self._layer.transpose_kernel else -1]
        shapes = [(1,) * ones + (outputs,) for ones in range(kernel.ndim)]
        return getattr(bias, "shape", None) in shapes

    def _convolve(self, x: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array:
        layer, bias = self._layer, self._bias
        fused = _fused_form(kernel, params, self._transposed)
        mode = _pad_mode(layer, self._transposed) or "constant"
        if fused is None:
            if mode != "constant":
                x = jnp.pad(x, [(0, 0), *params["padding"], (0, 0)], mode)
                params["padding"] = ((0, 0),) * (x.ndim - 2)
            with patch.patch(layer.implementation):
                y = lax_conv_p.bind(x, kernel, **params)
        else:
            fused = functools.partial(
                fused, x, kernel, pad_mode=mode, implementation=layer.implementation
            )
            asked = params["preferred_element_type"]
            dtype = x.dtype if asked is None else asked
            if not self.use_bias and (bias is None or jnp.result_type(dtype, bias) == dtype):
                if bias is not None and bias.dtype != x.dtype:
                    bias = bias.astype(dtype)
                self.has_activated = True
                return fused(bias=bias, activation=layer.activation)
            y = fused()
        return y if bias is None else y + jnp.expand_dims(bias, range(y.ndim - 1))


def _fused_form(
    kernel: jax.Array, params: dict[str, Any], transposed: bool
) -> Callable[..., jax.Array] | None:
    """`conv` or `conv_transpose` with the params of lax's primitive, if either can take them."""
    if from_lax.unsupported(kernel.shape, params) or params["out_sharding"] is not None:
        return None
    strides, upsampling = params["window_strides"], params["lhs_dilation"]
    padding, dilation = params["padding"], params["rhs_dilation"]
    options = {
        "dilation": dilation,
        "groups": params["feature_group_count"],
        "precision": params["precision"],
        "preferred_element_type": params["preferred_element_type"],
    }
    if set(upsampling) == {1} and not transposed:
        return functools.partial(conv, stride=strides, padding=padding, **options)
    if set(strides) != {1}:
        return None
    # lax pads the upsampled input; conv_transpose takes the padding that it undoes.
    axes = zip(padding, kernel.shape[:-2], dilation, strict=True)
    undone = [
        ((size - 1) * step - low, (size - 1) * step - high) for (low, high), size, step in axes
    ]
    return functools.partial(conv_transpose, stride=upsampling, padding=undone, **options)


def _pad_mode(layer: Any, transposed: bool) -> str | None:
    """The mode that stands for the layer's padding, if our call can have it."""
    name, rank = _padding_name(layer), len(_per_axis(layer.kernel_size))
    if transposed:
        return "wrap" if name == "CIRCULAR" and rank <= MAX_RANK else None
    return FLAX_PADDINGS.get(name) if set(_per_axis(layer.input_dilation)) == {1} else None


def _numbers_for_pad_mode(layer: Any, transposed: bool) -> list[tuple[int, int]]:
    """The padding that lax would be given."""
    sizes = _per_axis(layer.kernel_size)
    dilations, strides = (_per_axis(n, len(sizes)) for n in (layer.kernel_dilation, layer.strides))
    pairs = []
    for size, dilation, stride in zip(sizes, dilations, strides, strict=True):
        span = (size - 1) * dilation
        if not transposed:
            pairs.append((span // 2, span - span // 2))
            continue
        low, high = undone_padding("SAME", span + 1, stride)
        if layer.transpose_kernel and high > 0:
            low, high = high, low
        pairs.append((span - low, span - high))
    return pairs


def _padding_name(layer: Any) -> str:
    return layer.padding if isinstance(layer.padding, str) else ""


def _per_axis(value: int | Sequence[int] | None, rank: int = 1) -> tuple[int, ...]:
    value = 1 if value is None else value
    return (value,) * rank if isinstance(value, int) else tuple(value)
