"""Functions of lax and Flax that a tool such as qwix has replaced while a model runs."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax


def is_beside(function: Any, neighbour: Any) -> bool:
    """Whether the code of two functions is from one file.

    Identity would not show a replacement: qwix keeps the function, and swaps its code.
    """
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename == neighbour.__code__.co_filename


def is_laxs(function: Any) -> bool:
    """Whether this is one of lax's convolutions, as JAX wrote it."""
    return is_beside(function, lax.conv_dimension_numbers)


def unseen_convolution(
    lhs: jax.Array, rhs: jax.Array, *, padding: str | Sequence[tuple[int, int]], **arguments: Any
) -> jax.Array:
    """`lax.conv_general_dilated` for our fallback, whose padding is numbers or "VALID".

    The fallback may be lowered in the middle of a model's call. A replacement has had its turn by
    then, and would quantise the convolution a second time.
    """
    if is_laxs(lax.conv_general_dilated):  # The primitive's params change between JAX's releases.
        return lax.conv_general_dilated(lhs, rhs, padding=padding, **arguments)
    rank = lhs.ndim - 2
    params = {"feature_group_count": 1, "batch_group_count": 1, "out_sharding": None, **arguments}
    for name in ("window_strides", "lhs_dilation", "rhs_dilation"):
        params[name] = tuple(arguments.get(name) or (1,) * rank)
    pairs = ((0, 0),) * rank if padding == "VALID" else tuple(padding)
    return lax.conv_general_dilated_p.bind(lhs, rhs, padding=pairs, **params)
