"""Convolution layers for flax.linen. Parameters and checkpoints are those of Flax's own layers."""

import functools
import inspect
from typing import Any

import jax

from jaxconv import _flax

# isort: split
import flax.linen  # After _flax, which says what to do if this is missing.

__all__ = ["Conv", "ConvTranspose"]

# Without the wrapper that enters a module's scope: our own methods have done that.
_flax_conv: Any = inspect.unwrap(flax.linen.Conv.__call__)
_flax_conv_transpose: Any = inspect.unwrap(flax.linen.ConvTranspose.__call__)


def _promote(layer: Any, x: jax.Array, kernel: jax.Array) -> Any:
    bias = None
    if layer.use_bias:
        bias = layer.param("bias", layer.bias_init, (layer.features,), layer.param_dtype)
    return layer.promote_dtype(x, kernel, bias, dtype=layer.dtype)


class Conv(flax.linen.Conv):
    """`flax.linen.Conv` on jaxconv's kernels, with the bias and an activation fused in.

    Attributes:
        activation: "relu", "silu", "gelu" or None.
        implementation: As in `jaxconv.conv`.
    """

    activation: str | None = None
    implementation: str | None = None

    @flax.linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        if not _flax.FusedConv.suits(self):
            return _flax.activate(self, _flax_conv(self, inputs))
        return _flax_conv(_flax.FusedConv(self, functools.partial(_promote, self)), inputs)


class ConvTranspose(flax.linen.ConvTranspose):
    """`flax.linen.ConvTranspose` on jaxconv's kernels. It adds the same attributes as `Conv`."""

    activation: str | None = None
    implementation: str | None = None

    @flax.linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        if not _flax.can_fuse_transpose(self):
            return _flax.unfused_transpose(self, _flax_conv_transpose, inputs)
        channels = (inputs.shape[-1], self.features)[:: -1 if self.transpose_kernel else 1]
        shape = _flax.per_axis(self.kernel_size, 1) + channels
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        return _flax.fused_transpose(self, inputs, kernel, functools.partial(_promote, self))
