"""The leading axis of the custom call, whose entries XLA can place on different devices.

Only a program that cannot wait for the partitioner has more than one.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import is_symbolic
from jaxconv._core.tensors import Tensor, widened


@dataclasses.dataclass(frozen=True)
class Instances:
    """`count` equal parts of `whole`: ranges of its batch, or else of its groups."""

    whole: Convolution
    count: int
    by_groups: bool = False

    @staticmethod
    def cut(whole: Convolution, devices: int) -> "Instances":
        # A sharding rule needs static shapes.
        if devices == 1 or whole.is_empty or is_symbolic(whole.shapes):
            return Instances(whole, 1)
        count = math.gcd(whole.x_shape[0], devices)
        if count > 1 or whole.fusion.norm:  # A norm spans the groups.
            return Instances(whole, count)
        # Per-example gradients and ensembles have their mapped axis here.
        return Instances(whole, math.gcd(whole.params.groups, devices), by_groups=True)

    @property
    def one(self) -> Convolution:
        if self.count == 1:
            return self.whole
        shapes = self.whole.shapes
        if self.by_groups:
            shapes = {t: (*shape[:-1], shape[-1] // self.count) for t, shape in shapes.items()}
        else:
            shapes |= {t: (shapes[t][0] // self.count, *shapes[t][1:]) for t in "xy"}
        one = self.whole.with_shapes(shapes)
        if self._is_summed(one.main_tensors[2]):
            return one.replace(result_dtype=widened(one.result_dtype))
        return one

    def _is_summed(self, result: Tensor) -> bool:
        return self.count > 1 and not self.by_groups and not result.has_batch

    def split(self, *operands: jax.Array) -> list[jax.Array]:
        """Gives each operand a leading instance axis."""
        return list(map(self._split, self.whole.operand_tensors, operands))

    def _split(self, tensor: Tensor, array: jax.Array) -> jax.Array:
        if self.count == 1:
            return lax.reshape(array, (1, *array.shape))
        if self.by_groups and tensor.has_channels:
            return jnp.moveaxis(array.reshape(*array.shape[:-1], self.count, -1), -2, 0)
        if tensor.has_batch and not self.by_groups:
            return array.reshape(self.count, -1, *array.shape[1:])
        return lax.broadcast(array, (self.count,))

    def merge(self, *results: jax.Array) -> list[jax.Array]:
        """Takes the instance axis off each result."""
        tensors = self.whole.result_tensors
        parts = {tensor.name: array for tensor, array in zip(tensors, results, strict=True)}
        if self.whole.fusion.statistics and self._is_summed(tensors[-1]):
            # The variance of equal parts is the mean of theirs, plus the variance of their means.
            means = parts["mean"]
            between = jnp.square(means - means.mean(0, keepdims=True))
            parts["variance"] = (parts["variance"] + between) / self.count
            parts["mean"] = means / self.count
        return list(map(self._merge, tensors, parts.values()))

    def _merge(self, tensor: Tensor, array: jax.Array) -> jax.Array:
        if self._is_summed(tensor):
            return array.sum(0).astype(tensor.dtype)
        if self.by_groups and self.count > 1:
            array = jnp.moveaxis(array, 0, -2)
        return array.reshape(tensor.shape)
