"""Convolution layers for flax.linen. Parameters and checkpoints are those of Flax's own layers."""

import inspect
from typing import Any

import jax

from jaxconv._frontend import flax_layers
from jaxconv._frontend.api import ActivationLike
from jaxconv._lowering.replaced import is_beside

# isort: split
import flax.linen  # After flax_layers, which says what to do if this is missing.

__all__ = ["Conv", "ConvTranspose"]


def _call(layer: Any, inherited: Any, inputs: jax.Array, *, transposed: bool) -> jax.Array:
    # Without the wrapper that enters a module's scope: our own methods have done that.
    function = inspect.unwrap(
        getattr(inherited, "__func__", inherited),
        stop=lambda wrapper: not is_beside(wrapper, flax.linen.compact),
    )
    is_flaxs = is_beside(function, flax.linen.linear.canonicalize_padding)
    return flax_layers.call(
        layer, inherited, function if is_flaxs else None, inputs, transposed=transposed
    )


class Conv(flax.linen.Conv):
    """`flax.linen.Conv` on jaxconv's kernels, with the bias and an activation fused in.

    Attributes:
        activation: As in `jaxconv.conv`.
        implementation: As in `jaxconv.conv`.
    """

    activation: ActivationLike = None
    implementation: str | None = None

    @flax.linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _call(self, super().__call__, inputs, transposed=False)


class ConvTranspose(flax.linen.ConvTranspose):
    """`flax.linen.ConvTranspose` on jaxconv's kernels. It adds the same attributes as `Conv`."""

    activation: str | None = None
    implementation: str | None = None

    @flax.linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _call(self, super().__call__, inputs, transposed=True)
