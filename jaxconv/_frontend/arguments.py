"""Reads the arguments of conv and conv_transpose. Each error gives the rule, the value and the
way out."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._core.params import MAX_RANK, ConvolutionParams, Operation
from jaxconv._core.tensors import describe

_PRESETS_UP_TO_TF32 = ("DEFAULT", "ANY_F8", "F16_F16_F16", "F16_F16_F32", "BF16_BF16", "TF32_TF32")


def as_array(name: str, value: Any) -> Any:
    """Leaves NumPy arrays where they are: jit moves them to the device of the others."""
    if isinstance(value, jax.Array):
        return value
    try:
        if isinstance(value, np.ndarray):
            jax.typeof(value)
            return value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers, but is {value!r:.200}.") from error


def shown(array: Any) -> str:
    return describe(array.shape, array.dtype)


def check_ranks_and_types(function: str, x: Any, w: Any) -> None:
    if not 3 <= x.ndim <= MAX_RANK + 2 or w.ndim != x.ndim:
        advice = (
            "Add a batch axis with x[None]."
            if x.ndim == w.ndim - 1
            else "Reshape them, or use conv_general_dilated for other ranks."
        )
        raise ValueError(
            f"{function} takes x as (N, *spatial, C) and w as (*kernel, C/groups, K), with 1 to "
            f"{MAX_RANK} spatial axes, but x is {shown(x)} and w is {shown(w)}. {advice}"
        )
    if 0 in w.shape[:-2]:
        raise ValueError(f"w is {shown(w)}, but needs at least one tap on each spatial axis.")
    if x.dtype != w.dtype:
        raise TypeError(
            f"x and w must have one dtype, but x is {shown(x)} and w is {shown(w)}. Cast one, as "
            "in w.astype(x.dtype)."
        )


def check_channels(function: str, x: Any, w: Any, groups: int) -> None:
    channels, (inputs, outputs) = x.shape[-1], w.shape[-2:]
    if channels != inputs * groups and x.shape[1] == inputs * groups:
        raise ValueError(
            f"{function} expects channels last, and w takes {inputs * groups} input channels, but "
            f"x is {shown(x)}. Transpose x, or use conv_general_dilated for NCHW."
        )
    if channels % groups != 0 or outputs % groups != 0:
        raise ValueError(
            f"groups is {groups}, but must divide the {channels} channels of x, {shown(x)}, and "
            f"the {outputs} output channels of w, {shown(w)}. Both are on the last axis."
        )
    if channels != inputs * groups:
        advice = f"Give w {channels // groups} input channels"
        if x.shape[1] == w.shape[1] * groups:
            advice = f"{function} expects channels last: use conv_general_dilated for NCHW and OIHW"
        elif inputs != 0 and channels % inputs == 0:
            advice += f", or pass groups={channels // inputs}"
        raise ValueError(
            f"x is {shown(x)}, with {channels} channels on its last axis, but w, {shown(w)}, takes "
            f"{inputs * groups} with groups={groups}. {advice}."
        )


def check_params(
    function: str, params: Any, w: Any, allowed: Sequence[Operation], others: dict[str, Any]
) -> None:
    """`others` are the arguments that `params` replaces."""
    if not isinstance(params, ConvolutionParams):
        raise TypeError(f"params must be a jaxconv.ConvolutionParams or None, but is {params!r}.")
    for name, value in others.items():
        default = "SAME" if name == "padding" else 1
        if type(value) is not type(default) or value != default:
            raise ValueError(
                f"params replaces {name}, but {name}={value!r} is given too. Drop one."
            )
    if params.kernel_size != w.shape[:-2]:
        raise ValueError(
            f"params has kernel_size={params.kernel_size}, but w is {shown(w)}. Make it "
            f"{w.shape[:-2]}."
        )
    if params.operation not in allowed:
        raise ValueError(
            f"params has operation={params.operation.name}, which {function} does not compute. "
            "Use conv for FORWARD, conv_transpose for BACKWARD_DATA and jax.grad for the weights."
        )


def padding_mode(padding: str, modes: Sequence[str]) -> str:
    if padding.upper() not in modes:
        raise ValueError(
            f"padding is {padding!r}. Use one of {tuple(modes)}, an integer, or (low, high) for "
            "each axis."
        )
    return padding.upper()


def as_precision(precision: Any) -> tuple[lax.Precision, lax.Precision]:
    """Takes what lax takes. An algorithm counts as the precision that is at least as good."""
    default = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    asked = default if precision is None else precision
    if isinstance(asked, str) and asked in lax.DotAlgorithmPreset.__members__:
        asked = lax.DotAlgorithmPreset[asked]
    if isinstance(asked, lax.DotAlgorithmPreset):
        coarse = asked.name.startswith(_PRESETS_UP_TO_TF32) and "_X" not in asked.name
        asked = lax.Precision.DEFAULT if coarse else lax.Precision.HIGHEST
    elif isinstance(asked, lax.DotAlgorithm):
        coarse = np.dtype(asked.lhs_precision_type).itemsize < 4
        single = asked.num_primitive_operations == 1
        asked = lax.Precision.DEFAULT if coarse and single else lax.Precision.HIGHEST
    try:
        lhs, rhs = asked if isinstance(asked, (tuple, list)) else (asked, asked)
        return lax.Precision(lhs), lax.Precision(rhs)
    except (TypeError, ValueError):
        raise ValueError(
            f'precision is {precision!r}. Use None, "default", "high", "highest", a lax.Precision, '
            "a pair of these, or a lax.DotAlgorithmPreset."
        ) from None


def as_result_dtype(preferred_element_type: Any, dtype: np.dtype) -> np.dtype:
    if preferred_element_type is None:
        return dtype
    try:
        result = jax.dtypes.canonicalize_dtype(preferred_element_type)
    except TypeError:
        raise TypeError(
            f"preferred_element_type must be a dtype or None, but is {preferred_element_type!r}."
        ) from None
    kinds = (jnp.signedinteger, jnp.integer, jnp.floating, jnp.complexfloating)
    keeps_kind = all(jnp.issubdtype(result, k) for k in kinds if jnp.issubdtype(dtype, k))
    to_float = jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(result, jnp.floating)
    if result.itemsize < dtype.itemsize or not (keeps_kind or to_float):
        raise TypeError(
            f"preferred_element_type is {result.name}, which cannot hold sums of {dtype.name}. Use "
            "a type of the same kind that is at least as wide, and cast the result."
        )
    return np.dtype(result)
