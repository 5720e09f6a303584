"""Convolution layers for flax.nnx. Parameters and checkpoints are those of Flax's own layers."""

from typing import Any

import jax

from jaxconv._frontend import flax_layers
from jaxconv._frontend.api import ActivationLike
from jaxconv._lowering.replaced import is_beside

# isort: split
import flax.nnx  # After flax_layers, which says what to do if this is missing.

__all__ = ["Conv", "ConvTranspose"]


def _call(layer: Any, inherited: Any, *args: Any, transposed: bool) -> jax.Array:
    function = getattr(inherited, "__func__", None)
    is_flaxs = is_beside(function, flax.nnx.nn.linear.canonicalize_padding)
    return flax_layers.call(
        layer, inherited, function if is_flaxs else None, *args, transposed=transposed
    )


class _WithOurOptions(flax.nnx.Module):
    def __init__(
        self,
        *args: Any,
        activation: ActivationLike = None,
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
        activation: As in `jaxconv.conv`.
        implementation: As in `jaxconv.conv`.
    """

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        # A replacement of Flax's method need not know this argument.
        sharding = () if out_sharding is None else (out_sharding,)
        return _call(self, super().__call__, inputs, *sharding, transposed=False)


class ConvTranspose(_WithOurOptions, flax.nnx.ConvTranspose):
    """`flax.nnx.ConvTranspose` on jaxconv's kernels. It adds the same arguments as `Conv`."""

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _call(self, super().__call__, inputs, transposed=True)
