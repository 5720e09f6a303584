"""conv_general_dilated: takes whatever lax accepts."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxconv._core.params import as_integer, as_sizes, entries, is_sequence
from jaxconv._frontend import arguments
from jaxconv._frontend.from_lax import in_place_of
from jaxconv._frontend.patch import patch
from jaxconv._lowering import replaced
from jaxconv._selection.dispatch import Dispatch


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None = None,
    *,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, on jaxconv's kernels. `implementation` is as in `conv`."""
    if not replaced.is_laxs(lax.conv_general_dilated):
        # A tool such as qwix has replaced it, and must see the call, whatever its operands are.
        replacement: Any = lax.conv_general_dilated
        geometry = (window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers)
        with patch(implementation):
            return replacement(
                lhs,
                rhs,
                *geometry,
                feature_group_count=feature_group_count,
                batch_group_count=batch_group_count,
                precision=precision,
                preferred_element_type=preferred_element_type,
                out_sharding=out_sharding,
            )
    lhs, rhs = arguments.as_array("lhs", lhs), arguments.as_array("rhs", rhs)
    if lhs.ndim != rhs.ndim or lhs.ndim < 2:
        raise TypeError(
            f"lhs and rhs need the same number of axes, two or more, but lhs is "
            f"{arguments.shown(lhs)} and rhs is {arguments.shown(rhs)}. Add the missing axes."
        )

    def steps(name: str, value: Any) -> tuple[int, ...]:
        return as_sizes(name, value, lhs.ndim - 2)

    if isinstance(padding, str):
        padding = arguments.padding_mode(padding, ("SAME", "SAME_LOWER", "VALID"))
    keywords = {
        "window_strides": steps("window_strides", window_strides),
        "padding": _frozen("padding", padding),
        "lhs_dilation": None if lhs_dilation is None else steps("lhs_dilation", lhs_dilation),
        "rhs_dilation": None if rhs_dilation is None else steps("rhs_dilation", rhs_dilation),
        "dimension_numbers": _frozen("dimension_numbers", dimension_numbers),
        "feature_group_count": as_integer("feature_group_count", feature_group_count, least=1),
        "batch_group_count": as_integer("batch_group_count", batch_group_count, least=1),
        "precision": tuple(precision) if isinstance(precision, list) else precision,
        "preferred_element_type": preferred_element_type,
        "out_sharding": out_sharding,
    }
    dispatch = Dispatch.parse(implementation)
    return in_place_of(lax.conv_general_dilated, tuple(keywords.items()), dispatch, lhs, rhs)


def _frozen(name: str, value: Any) -> Any:
    """Nested lists and arrays of integers or strings, as something that jit can hash."""
    if value is None or isinstance(value, str):
        return value
    if not is_sequence(value):
        return as_integer(name, value)
    parts = tuple(_frozen(name, part) for part in entries(value))
    is_numbers = isinstance(value, lax.ConvDimensionNumbers)
    return lax.ConvDimensionNumbers(*parts) if is_numbers else parts
