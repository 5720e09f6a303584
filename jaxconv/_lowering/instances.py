"""Cuts a convolution into independent instances, which XLA can then place on different devices."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core.convolution import TENSORS, Convolution, widened
from jaxconv._core.params import Operation, is_symbolic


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
        if count > 1:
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
        return one.replace(result_dtype=widened(one.result_dtype)) if self._are_summed else one

    @property
    def _are_summed(self) -> bool:
        to_weights = self.whole.operation == Operation.BACKWARD_WEIGHT
        return to_weights and self.count > 1 and not self.by_groups

    def split(self, *operands: jax.Array) -> list[jax.Array]:
        """Gives each operand a leading instance axis."""
        lhs, rhs, result = TENSORS[self.whole.operation]
        tensors = [lhs, rhs] + ["bias"] * (self.whole.bias_dtype is not None)
        tensors += [result] * self.whole.residual
        return list(map(self._split, tensors, operands))

    def _split(self, tensor: str, array: jax.Array) -> jax.Array:
        if self.count == 1:
            return lax.reshape(array, (1, *array.shape))
        if self.by_groups:
            return jnp.moveaxis(array.reshape(*array.shape[:-1], self.count, -1), -2, 0)
        if tensor in ("x", "y"):
            return array.reshape(self.count, -1, *array.shape[1:])
        return lax.broadcast(array, (self.count,))

    def merge(self, results: jax.Array) -> jax.Array:
        if self._are_summed:
            return results.sum(0).astype(self.whole.result_dtype)
        if self.by_groups and self.count > 1:
            results = jnp.moveaxis(results, 0, -2)
        return results.reshape(self.whole.result.shape)
