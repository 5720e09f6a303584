"""Convolution layers for flax.nnx. Parameters and checkpoints are those of Flax's own layers."""

import functools
from typing import Any

import jax

from jaxconv import _flax

# isort: split
import flax.nnx  # After _flax, which says what to do if this is missing.

__all__ = ["Conv", "ConvTranspose"]


def _promote(layer: Any, x: jax.Array, kernel: jax.Array) -> Any:
    bias = None if layer.bias is None else layer.bias[...]
    return layer.promote_dtype((x, kernel, bias), dtype=layer.dtype)


class _WithOurOptions(flax.nnx.Module):
    def __init__(
        self,
        *args: Any,
        activation: str | None = None,
        implementation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation
        self.implementation = implementation


class Conv(_WithOurOptions, flax.nnx.Conv):
    """`flax.nnx.Conv` on jaxconv's kernels, with the bias and an activation fused in.

    It takes Flax's arguments, and by keyword:

    Args:
        activation: "relu", "silu", "gelu" or None.
        implementation: As in `jaxconv.conv`.
    """

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if not _flax.FusedConv.suits(self):
            return _flax.activate(self, super().__call__(inputs, out_sharding))
        fused: Any = _flax.FusedConv(self, functools.partial(_promote, self))
        return flax.nnx.Conv.__call__(fused, inputs, out_sharding)


class ConvTranspose(_WithOurOptions, flax.nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose` on jaxconv's kernels. It adds the same arguments as `Conv`."""

    def __call__(self, inputs: jax.Array) -> jax.Array:
        if not _flax.can_fuse_transpose(self):
            return _flax.unfused_transpose(self, flax.nnx.ConvTranspose.__call__, inputs)
        promote = functools.partial(_promote, self)
        return _flax.fused_transpose(self, inputs, self.kernel[...], promote)
