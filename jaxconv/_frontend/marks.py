"""Convolutions that stay lax's own until they are lowered.

JAX's other tools, such as `jet`, `checkify`, `sparsify` and the checkpoint policies, know only
lax's primitive. So `patch()` keeps that, and marks the equation. The primitive's rules are wrapped
to carry the mark along, and do for any other equation what they always did.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core.primitives import conv_general_dilated_p as lax_conv_p
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import ad, batching, mlir

from jaxconv._core import steps
from jaxconv._frontend import from_lax
from jaxconv._frontend.explicit_axes import explicit_mesh
from jaxconv._frontend.interception import laxs_bind, next_convolution
from jaxconv._lowering import xla
from jaxconv._lowering.context import inline
from jaxconv._selection.dispatch import Dispatch


@dataclasses.dataclass(frozen=True)
class Gradient:
    """What an equation is the transpose of. lax writes it as one more forward convolution."""

    params: tuple[tuple[str, Any], ...]
    operands: tuple[jax.ShapeDtypeStruct, ...]
    of_weights: bool


class Mark(tuple[tuple[int, int], ...]):
    """An equation's `padding`, with what we add to it."""

    dispatch: Dispatch
    gradient: Gradient | None

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, other) is True and vars(self) == getattr(other, "__dict__", {})

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((tuple(self), self.dispatch, self.gradient))


def mark_of(params: dict[str, Any]) -> Mark | None:
    padding = params["padding"]
    return padding if isinstance(padding, Mark) else None


def unmarked(params: dict[str, Any]) -> dict[str, Any]:
    return {**params, "padding": tuple(params["padding"])}


def bind(
    dispatch: Dispatch, gradient: Gradient | None, lhs: jax.Array, rhs: jax.Array, **params: Any
) -> jax.Array:
    _wrap_rules()
    mark = Mark(params["padding"])
    mark.dispatch, mark.gradient = dispatch, gradient
    return laxs_bind(lhs, rhs, **{**params, "padding": mark})


def meaning(params: dict[str, Any], lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """A marked equation, in our primitives."""
    mark = params["padding"]
    if mark.gradient is None:
        return from_lax.run(unmarked(params), mark.dispatch, lhs, rhs)
    forward, (x, w) = dict(mark.gradient.params), mark.gradient.operands
    run = functools.partial(from_lax.run, forward, mark.dispatch)
    if mark.gradient.of_weights:
        return steps.transposed(functools.partial(run, lhs), rhs, w)[0]
    weights = _as_they_were(rhs, forward)
    return steps.transposed(lambda x: run(x, weights), lhs, x)[0]


def _as_they_were(rhs: jax.Array, forward: dict[str, Any]) -> jax.Array:
    """Undoes what lax does to the weights for the input's gradient. XLA cancels the two."""
    outputs, inputs, *taps = forward["dimension_numbers"].rhs_spec
    w, groups = lax.rev(rhs, taps), forward["feature_group_count"]
    if groups == 1:
        return w
    order = (*taps, inputs, outputs)
    w = lax.transpose(w, order)
    w = w.reshape(*w.shape[:-2], groups, w.shape[-2] // groups, w.shape[-1]).swapaxes(-3, -2)
    w = w.reshape(*w.shape[:-2], groups * w.shape[-1])
    return lax.transpose(w, [order.index(axis) for axis in range(w.ndim)])


def _lower(laxs: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Sequence[Any]:
    if not mark_of(params):
        with xla.redirection(None):  # Its rule for complex numbers convolves again.
            return laxs(ctx, *operands, **params)
    [result] = inline(ctx, lambda *both: [meaning(params, *both)], ctx.avals_in, operands)
    return [lower_with_sharding_in_types(ctx, result, ctx.avals_out[0])]


def _transpose(
    laxs: Callable[..., Any], place: int, cotangent: Any, *given: Any, **params: Any
) -> Any:
    """The cotangent of the operand in this place."""
    operands = list(given)
    operands[place] = ad.UndefinedPrimal(given[place].aval)
    mark = mark_of(params)
    if mark is None:
        return laxs(cotangent, *operands, **params)[place]
    avals = [one.aval if ad.is_undefined_primal(one) else jax.typeof(one) for one in operands]
    structs = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
    is_simple = params["batch_group_count"] == 1 and cotangent.dtype == avals[0].dtype
    is_simple &= mark.gradient is None
    if is_simple or explicit_mesh([cotangent]):  # Our primitives do not know such types.
        gradient = (
            Gradient(tuple(unmarked(params).items()), structs, place == 1) if is_simple else None
        )
        with next_convolution(functools.partial(bind, mark.dispatch, gradient)):
            return laxs(cotangent, *operands, **unmarked(params))[place]

    def function(one: jax.Array) -> jax.Array:
        return meaning(params, operands[0], one) if place else meaning(params, one, operands[1])

    return steps.transposed(function, cotangent, structs[place])[0]


def _batch(
    laxs: Callable[..., Any], axis_data: Any, operands: Any, axes: Any, **params: Any
) -> Any:
    mark = mark_of(params)
    if mark is None:
        return laxs(axis_data, operands, axes, **params)
    if all(axis is None for axis in axes):
        return laxs_bind(*operands, **params), None
    ours_copy_less = mark.gradient or axes[1] is not None or axes[0] != 0
    if ours_copy_less and not explicit_mesh(operands):
        return jax.vmap(functools.partial(meaning, params), tuple(axes))(*operands), 0
    with next_convolution(functools.partial(bind, mark.dispatch, None)):
        return laxs(axis_data, operands, axes, **unmarked(params))


@functools.cache
def _wrap_rules() -> None:
    """Once, and for good: an equation outlives the block that marked it."""
    transpose, batchers = ad.primitive_transposes[lax_conv_p], batching.fancy_primitive_batchers
    ad.defbilinear(lax_conv_p, *(functools.partial(_transpose, transpose, i) for i in range(2)))
    batchers[lax_conv_p] = functools.partial(_batch, batchers[lax_conv_p])
    for platform, rules in [(None, mlir._lowerings), *mlir._platform_specific_lowerings.items()]:
        if lax_conv_p in rules:
            wrapped = functools.partial(_lower, rules[lax_conv_p].rule)
            mlir.register_lowering(lax_conv_p, wrapped, platform)
