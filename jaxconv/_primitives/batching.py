"""vmap as one convolution: the mapped axis is folded into an axis that the tensors already have.

Which one depends on the tensors that are mapped, the result among them:

    x, y     the batch
    w, y     the output channels, inside each group
    x, w     the input channels, inside each group
    x, w, y  the groups
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core.convolution import TENSORS, Convolution


@dataclasses.dataclass(frozen=True)
class _Fold:
    """An axis of size `outer * inner` becomes one of `outer * mapped * inner`."""

    axis: int
    outer: int = 1

    def shape(self, shape: Sequence[int], size: int) -> tuple[int, ...]:
        return (*shape[: self.axis], shape[self.axis] * size, *shape[self.axis + 1 :])

    def apply(self, array: jax.Array, mapped: int | None, size: int) -> jax.Array:
        array = lax.broadcast(array, (size,)) if mapped is None else jnp.moveaxis(array, mapped, 0)
        shape = array.shape[1:]
        if self.outer == 1:
            return jnp.moveaxis(array, 0, self.axis).reshape(self.shape(shape, size))
        parts = array.reshape(size, *self._parts(shape))
        return jnp.moveaxis(parts, 0, self.axis + 1).reshape(self.shape(shape, size))

    def undo(self, array: jax.Array, shape: Sequence[int], size: int) -> tuple[jax.Array, int]:
        """The array with its mapped axis apart, and where that axis is."""
        if self.outer == 1:
            return array.reshape(*shape[: self.axis], size, *shape[self.axis :]), self.axis
        if self.outer == shape[self.axis]:
            after = self.axis + 1
            return array.reshape(*shape[:after], size, *shape[after:]), after
        parts = array.reshape(self._parts(shape, size)).swapaxes(self.axis, self.axis + 1)
        return parts.reshape(*shape[: self.axis], size, *shape[self.axis :]), self.axis

    def _parts(self, shape: Sequence[int], *between: int) -> tuple[int, ...]:
        inner = shape[self.axis] // self.outer
        return (*shape[: self.axis], self.outer, *between, inner, *shape[self.axis + 1 :])


def _folds(convolution: Convolution, mapped: set[str], lhs_axis: int | None) -> dict[str, _Fold]:
    channels, groups = convolution.params.dimensionality + 1, convolution.params.groups
    if "w" not in mapped:
        # An axis that follows the batch stays there, which needs no copy and keeps its sharding.
        follows = lhs_axis == 1 and not convolution.is_empty
        return dict.fromkeys("xy", _Fold(0, convolution.x_shape[0] if follows else 1))
    if "x" not in mapped:
        return {"w": _Fold(channels, groups), "y": _Fold(channels, groups)}
    if "y" not in mapped:
        return {"x": _Fold(channels, groups), "w": _Fold(channels - 1)}
    return dict.fromkeys("xwy", _Fold(channels))


def batch(
    bind: Callable[..., jax.Array],
    convolution: Convolution,
    size: int,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
) -> tuple[jax.Array, int | None]:
    """`bind(convolution, *operands)` over the mapped `axes`, with the result's mapped axis."""
    if all(axis is None for axis in axes):
        return bind(convolution, *operands), None
    if size == 0:
        return jnp.zeros((0, *convolution.result.shape), convolution.result_dtype), 0
    *factors, result = TENSORS[convolution.operation]
    _, _, bias, residual = convolution.unpack(operands)
    _, _, bias_axis, residual_axis = convolution.unpack(axes)
    mapped = {tensor for tensor, axis in zip(factors, axes, strict=False) if axis is not None}

    # The kernels have one bias for the whole batch, and one residual for each sum.
    if not mapped or (bias_axis is not None and "w" not in mapped):
        bare = convolution.unrounded().without_epilogue()
        sums, axis = batch(bind, bare, size, operands[:2], axes[:2])
        finish = jax.vmap(convolution.finish, (axis, bias_axis, residual_axis))
        return finish(sums, bias, residual), 0

    folds = _folds(convolution, mapped | {result}, axes[0])
    folded = [
        folds[tensor].apply(array, axis, size) if tensor in mapped else array
        for tensor, array, axis in zip(factors, operands, axes, strict=False)
    ]
    if bias is not None:
        by_channel = _Fold(0, folds[result].outer)
        folded.append(by_channel.apply(bias, bias_axis, size) if "w" in mapped else bias)
    if residual is not None:
        folded.append(folds[result].apply(residual, residual_axis, size))
    shapes = convolution.shapes
    shapes |= {tensor: fold.shape(shapes[tensor], size) for tensor, fold in folds.items()}
    together = bind(convolution.with_shapes(shapes), *folded)
    return folds[result].undo(together, convolution.result.shape, size)
