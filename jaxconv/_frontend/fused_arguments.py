"""Reads the arguments of conv and conv_transpose that ask for fused steps."""

import functools
import math
import numbers
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._core import boundary
from jaxconv._core.activations import ACTIVATIONS, activation_named, with_slope
from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import NORMS, PAD_MODES, Per, Prologue
from jaxconv._core.params import Sizes, entries, is_sequence, is_symbolic
from jaxconv._core.tensors import describe, widened
from jaxconv._frontend.arguments import as_array, shown
from jaxconv._system.settings import keyword

Arrays = dict[str, Any]

_ALIASES = {"swish": "silu", "hard_silu": "hard_swish"}
_FUNCTIONS = [
    *((getattr(jax.nn, name), name) for name in ACTIVATIONS if name and name != "exact_gelu"),
    (lax.tanh, "tanh"),
    (lax.logistic, "sigmoid"),
    (jax.nn.identity, None),
]
_SLOPES = {"leaky_relu": "negative_slope", "elu": "alpha"}  # As jax.nn calls them.
_LARGEST = float(np.finfo(np.float32).max)


def as_activation(value: Any, way_out: str, name: str = "activation") -> str | None:
    """From a name, a function of `jax.nn`, or a `functools.partial` of one."""
    function, keywords = value, {}
    if isinstance(value, functools.partial) and not value.args:
        function, keywords = value.func, value.keywords
    kind: Any = next((kind for known, kind in _FUNCTIONS if known is function), value)
    if isinstance(value, str):
        kind = _ALIASES.get(keyword(value), keyword(value))
        if found := re.fullmatch(r"(leaky_relu|elu) *\( *(-?\d*\.?\d+(e[-+]?\d+)?) *\)", kind):
            kind, keywords = found[1], {_SLOPES[found[1]]: float(found[2])}
    if kind is None or (isinstance(kind, str) and kind in ACTIVATIONS):
        if not keywords:
            return kind
        (parameter, setting), *others = keywords.items()
        if not others and (kind, parameter) == ("gelu", "approximate"):
            return "gelu" if setting else "exact_gelu"
        if not others and parameter == _SLOPES.get(kind or "") and _is_finite(setting):
            return with_slope(str(kind), float(setting))
    raise ValueError(
        f"{name} is {value!r}. Use one of {tuple(ACTIVATIONS)}, a name with a slope such as "
        f"'leaky_relu(0.2)', or one of these functions of jax.nn; or {way_out}."
    )


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and abs(float(value)) <= _LARGEST


def as_pad_modes(pad_mode: Any, rank: int) -> tuple[str, ...]:
    modes = entries(pad_mode) if is_sequence(pad_mode) else [pad_mode] * rank
    if len(modes) != rank or not all(isinstance(m, str) and keyword(m) in PAD_MODES for m in modes):
        raise ValueError(
            f"pad_mode is {pad_mode!r}. Use one of {PAD_MODES}, or one for each of the {rank} "
            "spatial axes."
        )
    return tuple(map(keyword, modes))


def _one_of(name: str, value: Any, words: tuple[str | None, ...]) -> Any:
    word = keyword(value) if isinstance(value, str) else value
    if not (word is None or isinstance(word, str)) or word not in words:
        raise ValueError(f"{name} is {value!r}. Use one of {words}.")
    return word


def _require_floats(name: str, what: str, array: Any) -> None:
    if not jnp.issubdtype(array.dtype, jnp.floating):
        other = ", or pass a floating preferred_element_type" * (what == "a result")
        raise TypeError(
            f"{name} is not defined for {what} of {shown(array)}. Cast x and w to a floating "
            f"type{other}."
        )


def _activation_of(name: str, value: Any, what: str, array: Any) -> str | None:
    activation = as_activation(value, f"apply your own function to {what}", name)
    takes_integers = not activation_named(activation).is_smooth and name == "activation"
    if activation and not (takes_integers and jnp.issubdtype(array.dtype, jnp.integer)):
        _require_floats(f"{name} is {activation!r}, which", what, array)
    return activation


def _factors(name: str, value: Any, like: Any, what: str, per_image: bool = False) -> Any:
    """One real number for each channel of `like`, and perhaps for each image."""
    _require_floats(name, what, like)
    array, shapes = as_array(name, value), [like.shape[-1:], (like.shape[0], like.shape[-1])]
    if array.shape not in shapes[: 1 + per_image]:
        other = f", or {shapes[1]} to differ by image" * per_image
        raise ValueError(
            f"{name} is {shown(array)}, but needs one value for each channel of {what}, "
            f"{shown(like)}: shape {shapes[0]}{other}. Reshape or broadcast it."
        )
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} is {shown(array)}, but must be real. Apply it yourself.")
    return array


def _per(*factors: Any) -> Per | None:
    ranks = [array.ndim for array in factors if array is not None]
    return ("image" if 2 in ranks else "batch") if ranks else None


def read_prologue(
    layer: Convolution, x: Any, scale: Any, shift: Any, activation: Any
) -> tuple[Convolution, Arrays]:
    given = {"input_scale": scale, "input_shift": shift}
    arrays = {n: _factors(n, v, x, "an input", True) for n, v in given.items() if v is not None}
    affine = _per(*arrays.values())
    activation = _activation_of("input_activation", activation, "an input", x)
    return layer.with_steps(prologue=Prologue(affine=affine, activation=activation)), arrays


def read_boundary(
    layer: Convolution, x: Any, upsample: Sizes, modes: tuple[str, ...], state: Any, ids: Any
) -> tuple[Convolution, Arrays]:
    arrays, reach = {}, boundary.reach(layer)
    # A mode that fills nothing would only keep the call from kernels that lack it.
    modes = tuple(m if pair != (0, 0) else "constant" for m, pair in zip(modes, reach, strict=True))
    for mode, size in zip(modes, x.shape[1:-1], strict=True):
        if mode != "constant" and size == 0:
            raise ValueError(
                f"pad_mode is {mode!r}, but x is {shown(x)} and has nothing to repeat. "
                'Use "constant".'
            )
    if state is not None:
        arrays["state"] = _as_state(state, x, reach[0][0], upsample[0])
        layer = layer.with_steps(state_frames=reach[0][0])
        modes = (modes[0] if reach[0][1] != 0 else "constant", *modes[1:])
    if ids is not None:
        arrays["segment_ids"] = _as_segment_ids(ids, layer, x, upsample[0])
        layer = layer.with_steps(segments=True)
    if arrays and modes[0] != "constant":
        raise ValueError(
            f"pad_mode is {modes[0]!r} on the first spatial axis, which has {' and '.join(arrays)} "
            f"too. Pass one mode for each axis, as in pad_mode={('constant', *modes[1:])}."
        )
    return layer.with_steps(pad_modes=modes), arrays


def _as_state(value: Any, x: Any, reach: int, factor: int) -> Any:
    state = as_array("state", value)
    if is_symbolic(reach):
        raise ValueError(
            f"state needs a known length, but that is {reach}. Give numbers as padding."
        )
    shape = (x.shape[0], math.ceil(reach / factor), *x.shape[2:])
    if (state.shape, state.dtype) != (shape, x.dtype):
        raise (ValueError if state.shape != shape else TypeError)(
            f"state is {shown(state)}, but must be {describe(shape, x.dtype)}: it takes the place "
            f"of the padding before x, {shown(x)}, on the first spatial axis. Start from zeros of "
            'that shape, or from input_zero_point, with padding="CAUSAL".'
        )
    return state


def _as_segment_ids(value: Any, layer: Convolution, x: Any, factor: int) -> Any:
    ids = as_array("segment_ids", value)
    if ids.shape != x.shape[:2] or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise (ValueError if ids.shape != x.shape[:2] else TypeError)(
            f"segment_ids is {shown(ids)}, but needs an integer for each image and position on the "
            f"first spatial axis of x, {shown(x)}: shape {x.shape[:2]}."
        )
    stride, length = layer.params.stride[0], layer.output.shape[1]
    if (stride, factor, length) != (1, 1, x.shape[1]):
        raise ValueError(
            f"segment_ids needs one output for each of the {x.shape[1]} positions, but there are "
            f'{length}, with stride {stride} and upsample {factor}. Use padding="CAUSAL" or '
            '"SAME", and 1 for both on the first spatial axis.'
        )
    return ids


def read_epilogue(layer: Convolution, given: dict[str, Any]) -> tuple[Convolution, Arrays]:
    result, arrays = layer.result, {}
    activation = _activation_of("activation", given["activation"], "a result", result)
    if given["bias"] is not None:
        arrays["bias"] = _as_bias(given["bias"], layer)
    if given["residual"] is not None:
        arrays["residual"] = _as_residual(given["residual"], result)
    for name in ("scale", "norm_scale", "norm_bias"):
        if given[name] is not None:
            arrays[name] = _factors(name, given[name], result, "a result", name == "scale")

    norm, epsilon = _one_of("norm", given["norm"], NORMS), given["norm_epsilon"]
    statistics = _one_of("statistics", given["statistics"], (None, "image", "batch"))
    if norm or statistics:
        _require_floats("norm" if norm else "statistics", "a result", result)
    if not norm and (stray := sorted(arrays.keys() & {"norm_scale", "norm_bias"})):
        raise ValueError(f'{stray[0]} is given, but norm is None. Pass norm="rms" or norm="layer".')
    if not _is_finite(epsilon) or epsilon < 0:
        raise ValueError(f"norm_epsilon is {epsilon!r}. Use a Python number, zero or more.")
    is_late = given["residual_after_activation"]
    if not isinstance(is_late, (bool, np.bool_)):
        raise TypeError(
            f"residual_after_activation takes True or False, but is {is_late!r:.100}. The array "
            "goes in residual."
        )
    return layer.with_steps(
        scale=_per(arrays.get("scale")),
        bias_dtype=arrays["bias"].dtype if "bias" in arrays else None,
        residual="residual" in arrays,
        norm=norm,
        epsilon=float(epsilon) if norm else 0.0,
        activation=activation,
        residual_is_late=bool(is_late),
        statistics=statistics,
    ), arrays


def _as_bias(value: Any, layer: Convolution) -> Any:
    bias, result = as_array("bias", value), layer.result
    if bias.shape != result.shape[-1:]:
        raise ValueError(
            f"bias is {shown(bias)}, but needs one value for each output channel: shape "
            f"{result.shape[-1:]}. Reshape it, or pass a full-size array as residual."
        )
    if bias.dtype not in (layer.lhs_dtype, result.dtype, widened(result.dtype)):
        raise TypeError(
            f"bias is {shown(bias)}, but the result is {shown(result)}. Cast it with "
            f'bias.astype("{result.dtype.name}").'
        )
    return bias


def _as_residual(value: Any, result: Any) -> Any:
    residual = as_array("residual", value)
    if (residual.shape, residual.dtype) != (result.shape, result.dtype):
        raise (ValueError if residual.shape != result.shape else TypeError)(
            f"residual is {shown(residual)}, but must match the result, {shown(result)}. Broadcast "
            "or cast it, or add it afterwards."
        )
    return residual
