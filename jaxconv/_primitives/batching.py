"""vmap as one convolution: the mapped axis is folded into an axis that the tensors already have.

Which one depends on the tensors that are mapped, the result among them:

    x, y     the batch
    w, y     the output channels, inside each group
    x, w     the input channels, inside each group
    x, w, y  the groups
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core import apart
from jaxconv._core.convolution import Convolution
from jaxconv._core.tensors import Tensor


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
        # An axis that follows the batch stays there, which needs no copy.
        follows = lhs_axis == 1 and not convolution.is_empty
        return dict.fromkeys("xy", _Fold(0, convolution.x_shape[0] if follows else 1))
    if "x" not in mapped:
        return {"w": _Fold(channels, groups), "y": _Fold(channels, groups)}
    if "y" not in mapped:
        return {"x": _Fold(channels, groups), "w": _Fold(channels - 1)}
    return dict.fromkeys("xwy", _Fold(channels))


def _fold_of(tensor: Tensor, folds: dict[str, _Fold]) -> _Fold | None:
    """None if the tensor has no axis that could take the mapped one."""
    fold = folds.get(tensor.like)
    if fold is None or fold.axis not in tensor.axes:
        return None
    return dataclasses.replace(fold, axis=tensor.axes.index(fold.axis))


def batch(
    bind: Callable[..., list[jax.Array]],
    convolution: Convolution,
    size: int,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
) -> tuple[list[jax.Array], list[int | None]]:
    """`bind(convolution, *operands)` over the mapped `axes`, with the results' mapped axes."""
    results = convolution.result_tensors
    if all(axis is None for axis in axes):
        return bind(convolution, *operands), [None] * len(results)
    if size == 0:
        return [jnp.zeros((0, *t.shape), t.dtype) for t in results], [0] * len(results)
    tensors = convolution.operand_tensors
    varying = [tensor for tensor, axis in zip(tensors, axes, strict=True) if axis is not None]
    factors = {t.like for t, axis in zip(tensors[:2], axes[:2], strict=True) if axis is not None}
    folds = _folds(convolution, factors | {results[0].like}, axes[0]) if factors else {}
    stuck = [t.name for t in (*varying, *results[1:]) if not _fold_of(t, folds)]
    stages = {
        name for name, stage in apart.STAGES.items() if set(stuck) & set(stage.tensors.split())
    }
    if convolution.fusion.norm and "w" in factors:  # It would span the members' channels.
        stages.add("tail")
    if stages:  # JAX can map any of their tensors.
        in_jax = functools.partial(
            apart.around, bind, apart.stages_of(convolution, stages), convolution
        )
        return jax.vmap(in_jax, tuple(axes))(*operands), [0] * len(results)

    folded = [
        fold.apply(array, axis, size) if (fold := _fold_of(tensor, folds)) else array
        for tensor, array, axis in zip(tensors, operands, axes, strict=True)
    ]
    shapes = convolution.shapes
    shapes |= {name: fold.shape(shapes[name], size) for name, fold in folds.items()}
    call = convolution.with_shapes(shapes)
    if "w" not in folds and 1 not in (size, convolution.x_shape[0]):
        own = convolution.batch_axes or convolution.x_shape[:1]
        call = call.replace(batch_axes=(size, *own) if folds["x"].outer == 1 else (*own, size))
    together = bind(call, *folded)
    undone = [
        fold.undo(array, tensor.shape, size)
        for tensor, array in zip(results, together, strict=True)
        if (fold := _fold_of(tensor, folds))
    ]
    return [array for array, _ in undone], [axis for _, axis in undone]
