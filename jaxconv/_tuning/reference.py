"""The three operations and their fused steps by their definition, in NumPy and float64."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxconv._core import boundary
from jaxconv._core.activations import activation_named, kind_of
from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import Cotangent, Per, Prologue
from jaxconv._core.params import Operation
from jaxconv._core.tensors import TENSORS
from jaxconv._selection.precision import multiplies_float32

Arrays = dict[str, np.ndarray]


def reference(convolution: Convolution, *operands: Any) -> np.ndarray:
    """The result before it is rounded. Zero padding is skipped, not multiplied."""
    return references(convolution, *operands)["result"]


def references(convolution: Convolution, *operands: Any) -> Arrays:
    """All the results, by name. Only what one step hands to another is rounded."""
    fusion = convolution.fusion
    a = convolution.named([np.asarray(operand).astype(np.float64) for operand in operands])
    with np.errstate(invalid="ignore", over="ignore"):
        if fusion.cotangent:
            _cotangent(fusion.cotangent, convolution, a)
        if fusion.prologue and fusion.input != "result":
            u = _before_activation(a[fusion.input], a)
            u = activation_named(fusion.prologue.activation).reference(u)
            a["kept_input"] = a[fusion.input] = _rounded(u, convolution.input.dtype)
        for name in a.keys() & {"lhs", "state"}:
            if fusion.input_quantum:
                a[name] = _in_8_bits(a[name], a, "input", convolution.rhs_dtype)
            if fusion.input_zero_point:
                a[name] = a[name] - a["input_zero_point"]
        a["result"] = _multiply(convolution, a)
        _epilogue(convolution, a)
        if fusion.prologue and fusion.input == "result":
            _gate(fusion.prologue, a)
    return {tensor.name: a[tensor.name] for tensor in convolution.result_tensors}


def _rounded(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return array.astype(dtype).astype(np.float64)


def _spread(values: np.ndarray, over: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (over.ndim - 2), over.shape[-1])


def _in_8_bits(array: np.ndarray, a: Arrays, side: str, dtype: np.dtype) -> np.ndarray:
    array = array / _spread(a[f"{side}_quantum"], array)
    if f"{side}_zero_point" in a:
        array = array + _spread(a[f"{side}_zero_point"], array)
    if dtype == np.int8:
        return np.rint(np.nan_to_num(array)).clip(-128, 127)
    largest = float(jnp.finfo(dtype).max)
    return _rounded(array.clip(-largest, largest), dtype)


def _affine(array: np.ndarray, a: Arrays, side: str) -> np.ndarray:
    return array * _spread(a[f"{side}_scale"], array) + _spread(a[f"{side}_shift"], array)


def _before_activation(x: np.ndarray, a: Arrays) -> np.ndarray:
    return (_affine(x, a, "input") if "input_scale" in a else x) + a.get("input_residual", -0.0)


def _pixels(array: np.ndarray, per: Per | None) -> tuple[int, ...]:
    return tuple(range(per == "image", array.ndim - 1))


def _times_slope(cotangent: np.ndarray, name: str | None, x: np.ndarray) -> np.ndarray:
    """At a kink, the slope is the one that `jax.nn` takes."""
    activation, kind = activation_named(name), kind_of(name)
    if kind is None:
        return cotangent
    if kind in ("relu", "relu6"):
        return np.where((x > 0) & ((x < 6) | (kind == "relu")), cotangent, 0)
    if kind == "leaky_relu":
        return cotangent * np.where(x >= 0, 1, activation.slope)
    if kind == "elu":
        return cotangent * np.where(x > 0, 1, activation.slope * np.exp(x))
    if kind == "hard_swish":
        return cotangent * np.select([x <= -3, x >= 3], [0, 1], x / 3 + 0.5)
    step = 2.0**-16 * np.maximum(1, np.abs(x))
    return (
        cotangent * (activation.reference(x + step) - activation.reference(x - step)) / (2 * step)
    )


def _cotangent(steps: Cotangent, convolution: Convolution, a: Arrays) -> None:
    output = convolution.output
    dz = a[output.name]
    if steps.affine:
        dz = dz + _affine(activation_named(steps.activation).reference(a["saved"]), a, "output")
    if steps.activation:
        dz = _times_slope(dz, steps.activation, a["saved"])
    a["kept_cotangent"] = a[output.name] = dz = _rounded(dz, output.dtype)
    a["bias_gradient"] = dz.sum(_pixels(dz, "batch"))


def _gate(steps: Prologue, a: Arrays) -> None:
    x = a["input"]
    a["residual_gradient"] = du = _times_slope(
        a["result"], steps.activation, _before_activation(x, a)
    )
    a["scale_gradient"] = (du * x).sum(_pixels(x, steps.affine))
    a["shift_gradient"] = du.sum(_pixels(x, steps.affine))
    if steps.affine:
        du = du * _spread(a["input_scale"], x)
    a["result"] = du


def _epilogue(convolution: Convolution, a: Arrays) -> None:
    fusion, residual = convolution.fusion, a.get("residual", -0.0)
    early, late = (-0.0, residual) if fusion.residual_is_late else (residual, -0.0)
    scale = _spread(a["scale"], a["result"]) if fusion.scale else 1
    a["kept_sums"] = z = a["result"] * scale + a.get("bias", -0.0) + early
    if fusion.norm:
        z = z - z.mean(-1, keepdims=True) if fusion.norm == "layer" else z
        z = z / np.sqrt((z**2).mean(-1, keepdims=True) + fusion.epsilon)
        z = z * a["norm_scale"] + a["norm_bias"]
    a["kept_output"] = a["result"] = activation_named(fusion.activation).reference(z) + late
    y = _rounded(a["result"], convolution.output_dtype) if fusion.peak or fusion.statistics else z
    if fusion.peak:
        a["peak"] = np.abs(y).max(_pixels(y, fusion.peak), initial=0)
    if fusion.requantise:
        a["result"] = _in_8_bits(a["result"], a, "result", convolution.result_dtype)
    if fusion.statistics:
        a["mean"], a["variance"] = (f(y, _pixels(y, fusion.statistics)) for f in (np.mean, np.var))


def _multiply(convolution: Convolution, a: Arrays) -> np.ndarray:
    """A boundary is a larger input, whose positions repeat those of the state and the input."""
    fusion, source = convolution.fusion, convolution.input
    sums = np.zeros(convolution.result.shape)
    if convolution.is_empty and not fusion.state_frames:
        return sums
    tensors = dict(zip(TENSORS[convolution.operation], (a["lhs"], a["rhs"], sums), strict=True))
    if not fusion.has_boundary:
        _accumulate(convolution, **tensors)
        return sums

    widths, frames = list(boundary.margins(convolution)), fusion.state_frames
    array = tensors[source.like]
    array = np.concatenate([a["state"], array], 1) if frames else array
    modes = fusion.pad_modes or ("constant",) * len(widths)
    axes = zip(array.shape[1:-1], widths, modes, strict=True)
    places: Any = (slice(None), *np.ix_(*(np.pad(np.arange(n), pair, m) for n, pair, m in axes)))  # type: ignore[call-overload]
    tensors[source.like] = array[places]
    widths[0] = (widths[0][0] + frames, widths[0][1])
    segments = dict.fromkeys("xy", a.get("segments"))
    if fusion.segments:
        segments[source.like] = np.pad(a["segments"], [(0, 0), widths[0]])
    larger = boundary.over(convolution, boundary.whole(convolution, tuple(widths)))
    _accumulate(larger, **tensors, segments=segments if fusion.segments else None)
    if fusion.input == "result":
        np.add.at(sums, places, tensors[source.like])
    return sums


def error_bound(convolution: Convolution, *operands: Any, tf32: bool = False) -> np.ndarray:
    """How far each element of a correct result may lie from the reference."""
    magnitudes = [np.abs(np.asarray(operand).astype(np.float64)) for operand in operands]
    fusion = convolution.fusion
    scale = reference(convolution.replace(fusion=fusion.replace(activation=None)), *magnitudes)
    # Each addition is off by at most one float32 ulp of the running sum: tensor cores truncate.
    relative = (convolution.terms + 2) * 2.0**-23
    if tf32 and multiplies_float32(convolution):
        relative += 2 * 2.0**-10 + 2.0**-20  # Both factors keep ten bits.
    bound = activation_named(fusion.activation).steepest * relative * scale
    if fusion.is_smooth:
        # Exponentials are good to a few ulps. Only the sigmoid is not small where the sums are.
        bound += 2.0**-20 * (scale + (fusion.activation == "sigmoid"))
    bits, tiniest = {"bfloat16": (8, -133), "float16": (11, -24), "float32": (24, -126)}[
        convolution.result_dtype.name
    ]
    rounding = 2.0**-bits * (np.abs(reference(convolution, *operands)) + bound)
    return bound + rounding + 2.0**tiniest


def _accumulate(
    convolution: Convolution, x: np.ndarray, w: np.ndarray, y: np.ndarray, segments: Any = None
) -> None:
    """Adds each tap's matrix products to whichever of the three tensors is the result."""
    groups = convolution.params.groups

    def matrices(array: np.ndarray) -> np.ndarray:  # (groups, rows, channels of a group)
        return array.reshape(-1, groups, array.shape[-1] // groups).swapaxes(0, 1)

    def add(target: np.ndarray, products: np.ndarray) -> None:
        target += products.swapaxes(0, 1).reshape(target.shape)

    for tap, inputs, outputs in _taps(convolution):
        x_part, y_part = x[:, *inputs], y[:, *outputs]
        x_factor, y_factor = x_part, y_part
        if segments:
            joined = segments["x"][:, inputs[0]] == segments["y"][:, outputs[0]]
            joined = np.expand_dims(joined, tuple(range(2, x.ndim)))
            x_factor, y_factor = np.where(joined, x_part, 0), np.where(joined, y_part, 0)
        if convolution.operation == Operation.FORWARD:
            add(y_part, matrices(x_factor) @ matrices(w[tap]))
        elif convolution.operation == Operation.BACKWARD_DATA:
            add(x_part, matrices(y_factor) @ matrices(w[tap]).mT)
        else:
            add(w[tap], matrices(x_factor).mT @ matrices(y_factor))


def _taps(convolution: Convolution) -> Iterator[tuple[tuple[Any, ...], ...]]:
    """Each tap, with the input positions that it reads and the outputs that read them."""
    params = convolution.params
    per_axis = []
    for axis, (low, _) in enumerate(params.padding):
        size, outputs = convolution.x_shape[1 + axis], convolution.y_shape[1 + axis]
        stride = params.stride[axis]
        found = []
        for tap in range(params.kernel_size[axis]):
            offset = tap * params.dilation[axis] - low  # Output o reads o * stride + offset.
            first = max(0, -(offset // stride))
            last = min(outputs - 1, (size - 1 - offset) // stride)
            if first <= last:
                inputs = slice(first * stride + offset, last * stride + offset + 1, stride)
                found.append((tap, inputs, slice(first, last + 1)))
        per_axis.append(found)
    return (tuple(zip(*parts, strict=True)) for parts in itertools.product(*per_axis))
