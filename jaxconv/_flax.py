"""What the linen and nnx layers share. Flax names their attributes alike, so `layer` is either."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._api import conv, conv_transpose
from jaxconv._convolution import ACTIVATIONS
from jaxconv._drop_in import conv_general_dilated
from jaxconv._params import MAX_RANK
from jaxconv._patch import patch

try:
    from flax.linen.linear import canonicalize_padding
except ModuleNotFoundError as error:
    error.add_note("jaxconv.linen and jaxconv.nnx need Flax: pip install flax")
    raise

# Gives x, the kernel and the layer's bias (or None) their common dtype.
Promote = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array, jax.Array | None]]


def per_axis(value: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    value = 1 if value is None else value
    return (value,) * rank if isinstance(value, int) else tuple(value)


def activate(layer: Any, y: jax.Array) -> jax.Array:
    if layer.activation not in tuple(ACTIVATIONS):
        raise ValueError(
            f"activation is {layer.activation!r}. Use one of {tuple(ACTIVATIONS)}, or apply it to "
            "the layer's result."
        )
    return ACTIVATIONS[layer.activation](y)


def _lax_to_undone(padding: Any, kernel_size: Sequence[int], dilation: Sequence[int]) -> Any:
    """Flax pads the upsampled input; `conv_transpose` takes the padding that it undoes."""
    if isinstance(padding, str):
        return padding
    axes = zip(padding, kernel_size, dilation, strict=True)
    return [((size - 1) * step - low, (size - 1) * step - high) for (low, high), size, step in axes]


class FusedConv:
    """Stands in for a Conv layer while Flax's own `__call__` runs.

    Flax does the reshaping, padding and masking. It sees a layer without a bias, whose two hooks
    fetch the bias and pass it to the kernel along with the activation.
    """

    use_bias = False
    bias = None

    def __init__(self, layer: Any, promote: Promote) -> None:
        self._layer, self._promote = layer, promote
        self._bias: jax.Array | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    @staticmethod
    def suits(layer: Any) -> bool:
        """Whether the layer leaves the convolution to us, rather than to a hook of the user's."""
        stock = (None, lax.conv_general_dilated, conv_general_dilated)
        has_class = getattr(layer, "conv_general_dilated_cls", None) is not None
        return layer.conv_general_dilated in stock and not has_class

    @property
    def padding(self) -> Any:
        layer = self._layer
        size = per_axis(layer.kernel_size, 1)
        is_causal = isinstance(layer.padding, str) and layer.padding == "CAUSAL"
        if is_causal and len(size) == 1 and per_axis(layer.input_dilation, 1) == (1,):
            # Flax would pad a copy of the input.
            return [((size[0] - 1) * per_axis(layer.kernel_dilation, 1)[0], 0)]
        return layer.padding

    def promote_dtype(self, *arrays: Any, dtype: Any) -> tuple[jax.Array, jax.Array, None]:
        x, kernel, _ = arrays[0] if len(arrays) == 1 else arrays  # nnx passes them as one tuple.
        x, kernel, self._bias = self._promote(x, kernel)
        return x, kernel, None

    def conv_general_dilated(
        self, x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any
    ) -> jax.Array:
        layer = self._layer
        upsampling, dilation = options["lhs_dilation"], options["rhs_dilation"]
        fused = {
            "dilation": dilation,
            "groups": options["feature_group_count"],
            **_kernel_options(layer, self._bias),
        }
        if 1 <= x.ndim - 2 <= MAX_RANK and options.get("out_sharding") is None:
            if set(upsampling) == {1}:
                return conv(x, kernel, stride=strides, padding=padding, **fused)
            if set(strides) == {1} and not isinstance(padding, str):
                undone = _lax_to_undone(padding, kernel.shape[:-2], dilation)
                return conv_transpose(x, kernel, stride=upsampling, padding=undone, **fused)
        y = conv_general_dilated(
            x, kernel, strides, padding, **options, implementation=layer.implementation
        )
        if self._bias is not None:
            y += lax.broadcast(self._bias, y.shape[:-1])
        return activate(layer, y)


def _kernel_options(layer: Any, bias: jax.Array | None) -> dict[str, Any]:
    return {
        "bias": bias,
        "activation": layer.activation,
        "precision": layer.precision,
        "preferred_element_type": getattr(layer, "preferred_element_type", None),
        "implementation": layer.implementation,
    }


def can_fuse_transpose(layer: Any) -> bool:
    """Circular padding folds the result before the bias is added."""
    is_circular = isinstance(layer.padding, str) and layer.padding == "CIRCULAR"
    return not is_circular and 1 <= len(per_axis(layer.kernel_size, 1)) <= MAX_RANK


def unfused_transpose(layer: Any, flax_call: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    with patch(layer.implementation):
        return activate(layer, flax_call(layer, x))


def fused_transpose(layer: Any, x: jax.Array, kernel: jax.Array, promote: Promote) -> jax.Array:
    """A ConvTranspose layer's call. Flax has no hook in it."""
    rank = kernel.ndim - 2
    if layer.mask is not None:
        if layer.mask.shape != kernel.shape:
            raise ValueError(
                f"mask has shape {layer.mask.shape}. Give it the kernel's, {kernel.shape}."
            )
        kernel = kernel * layer.mask
    x, kernel, bias = promote(x, kernel)
    if layer.transpose_kernel:
        kernel = jnp.flip(kernel, range(rank)).swapaxes(-2, -1)
    dilation = per_axis(layer.kernel_dilation, rank)
    batch, image = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    y = conv_transpose(
        x.reshape(math.prod(batch), *image),
        kernel,
        stride=per_axis(layer.strides, rank),
        padding=_lax_to_undone(
            canonicalize_padding(layer.padding, rank), kernel.shape[:-2], dilation
        ),
        dilation=dilation,
        **_kernel_options(layer, bias),
    )
    return y.reshape(*batch, *y.shape[1:])
