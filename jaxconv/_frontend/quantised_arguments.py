"""Reads the arguments of conv and conv_transpose that only layers of 8 bits take."""

import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import FLOAT32, Requantise
from jaxconv._core.tensors import FLOATS, QUANTISED
from jaxconv._frontend.arguments import as_array, shown

Arrays = dict[str, Any]
NAMES = ("input_zero_point", "result_quantum", "result_zero_point")


def output_dtype(x: Any, asked: np.dtype, given: dict[str, Any]) -> np.dtype:
    """Scaled sums of 8 bits are floats, though the result may be requantised."""
    if x.dtype.name not in QUANTISED:
        return asked
    preferred, residual = given["preferred_element_type"], given["residual"]
    if given["result_quantum"] is None:
        return FLOAT32 if preferred is None and given["scale"] is not None else asked
    if asked != x.dtype:
        raise TypeError(
            f"preferred_element_type is {asked.name}, but with result_quantum the result has the "
            f"dtype of x, {shown(x)}. Drop one."
        )
    own = FLOAT32 if residual is None else as_array("residual", residual).dtype
    if own.name not in FLOATS:
        raise TypeError(
            f"residual is of {own.name}, but is added before the result is requantised. "
            f"Dequantise or cast it to one of {FLOATS}."
        )
    return own


def read(layer: Convolution, x: Any, given: dict[str, Any]) -> tuple[Convolution, Arrays]:
    arrays = {}
    for name in NAMES:
        if given[name] is None:
            continue
        types = QUANTISED if name == "result_quantum" else ("int8",)
        if x.dtype.name not in types:
            raise TypeError(
                f"{name} goes with x and w of {' or '.join(types)}, but x is {shown(x)}. Quantise "
                "them first, or drop it."
            )
        value = (
            _as_quantum(given[name]) if name == "result_quantum" else _as_int8(name, given[name])
        )
        arrays[name] = _spreadable(name, value, x if name == "input_zero_point" else layer.result)
    if "result_zero_point" in arrays and "result_quantum" not in arrays:
        raise ValueError("result_zero_point is given, but result_quantum is None. Pass both.")
    if "input_zero_point" in arrays and layer.result_dtype.name not in ("int32", *FLOATS):
        raise TypeError(
            f"input_zero_point does not go with a result of {shown(layer.result)}. Pass a scale, "
            f"or one of {('int32', *FLOATS)} as preferred_element_type."
        )
    layer = layer.with_steps(input_zero_point="input_zero_point" in arrays)
    if "result_quantum" in arrays:
        per_image = any(array.ndim == 2 for array in arrays.values())
        step = Requantise(
            quantum="image" if per_image else "batch", output_dtype=layer.result_dtype
        )
        layer = layer.with_steps(requantise=step).replace(result_dtype=x.dtype)
    return layer, arrays


def _as_quantum(value: Any) -> Any:
    if isinstance(value, numbers.Real) and not 0 < float(value) < np.inf:
        raise ValueError(f"result_quantum is {value!r}. Use a finite number above zero.")
    array = as_array("result_quantum", value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"result_quantum is {shown(array)}, but must be real.")
    return array


def _as_int8(name: str, value: Any) -> Any:
    if isinstance(value, numbers.Integral):
        if not -128 <= int(value) <= 127:
            raise ValueError(
                f"{name} is {value!r}, but must lie in -128 to 127. For data that was uint8, take "
                "128 off it and off its zero point."
            )
        return np.asarray(value, np.int8)
    array = as_array(name, value)
    if array.dtype != np.int8:
        raise TypeError(f"{name} is {shown(array)}. Pass an integer, or an array of int8.")
    return array


def _spreadable(name: str, array: Any, like: Any) -> Any:
    images, channels = like.shape[0], like.shape[-1]
    shapes = [(), (channels,), *[(images, 1), (images, channels)] * name.startswith("result")]
    if array.shape not in shapes:
        raise ValueError(
            f"{name} is {shown(array)}, but to go with {shown(like)} it needs one of the shapes "
            f"{tuple(shapes)}. Reshape it."
        )
    return array
