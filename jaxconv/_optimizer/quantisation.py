"""What a tool such as qwix writes around a convolution of 8 bits.

q = round(x / quantum + zero).astype(int8)     the quantum may follow from max(abs(x))
y = (convolve(q, w) - convolve(zero, w)).astype(float) * scales
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._core.fusion import FLOAT32, Per
from jaxconv._core.tensors import FLOATS, QUANTISED
from jaxconv._optimizer.affine import Step, step_of, unspread
from jaxconv._optimizer.calls import Call, Found
from jaxconv._optimizer.graph import Graph, Node, Value
from jaxconv._optimizer.layout import only_reshapes

_LONGEST = 6  # Operations in a quantiser: a division, a sum, two bounds, the rounding and the cast.


@dataclasses.dataclass(frozen=True)
class Quantiser:
    source: Value
    quantum: Step  # A division by it, or a multiplication by its reciprocal.
    zero_point: Step | None
    result: Value

    @property
    def per(self) -> Per:
        steps = filter(None, (self.quantum, self.zero_point))
        return "image" if any(step.images != 1 for step in steps) else "batch"


def _only_saturates(node: Node, dtype: Any) -> Value | None:
    """What it clips, if the cast to `dtype` would do no less."""
    limits: Any = jnp.iinfo(dtype) if dtype == np.int8 else jnp.finfo(dtype)
    if node.op not in ("min", "max"):
        return None
    bound, image = sorted(node.inputs, key=lambda value: value.number is None)
    if bound.number is None or image.shape != node.output.shape:
        return None
    if node.op == "min":
        return image if bound.number == float(limits.max) else None
    return image if bound.number == float(limits.min) else None


def _step_before(value: Value, *ops: str) -> tuple[Value, Step] | None:
    node = value.producer
    for image in node.inputs if node and len(value.users) == 1 else ():
        step = step_of(node, image)  # type: ignore[arg-type]
        if isinstance(step, Step) and step.op in ops and unspread(image)[1] == image.shape:
            return image, step
    return None


def quantiser_of(result: Value) -> Quantiser | None:
    """If one made this value, and nothing else uses what lies on its way."""
    if result.op != "convert_element_type" or result.dtype.name not in QUANTISED:
        return None
    [value], dtype, passed = result.sources, result.dtype, set()
    while (node := value.producer) and len(value.users) == 1:
        is_even = node.params.get("rounding_method") == lax.RoundingMethod.TO_NEAREST_EVEN
        if not (before := node.inputs[0] if is_even else _only_saturates(node, dtype)):
            break
        passed.add(node.op)
        value = before
    # A cast to int8 saturates but truncates. One to float8 rounds but overflows.
    if not ("round" in passed if dtype == np.int8 else passed == {"min", "max"}):
        return None
    value, zero_point = (dtype == np.int8 and _step_before(value, "add")) or (value, None)
    # float8 has a derivative, which would be NaN through the reciprocal of a factor of zero.
    scaled = _step_before(value, "div", *["mul"] * (dtype == np.int8))
    if not scaled or scaled[0].dtype.name not in FLOATS or scaled[0].is_weak:
        return None
    return Quantiser(*scaled, zero_point, result)


def quantisers_after(y: Value) -> Iterator[Quantiser]:
    for use in dict.fromkeys(y.users):
        for _ in range(_LONGEST):
            if len(use.outputs) != 1:
                break
            if (found := quantiser_of(use.output)) and found.source is y:
                yield found
            if len(use.output.users) != 1:
                break
            [use] = use.output.users


def _origin(value: Value) -> Value:
    while (node := value.producer) and len(node.inputs) == 1:
        is_widening = node.op == "convert_element_type" and node.inputs[0].dtype == np.int8
        if not (only_reshapes(node) or (is_widening and value.is_float)):
            break
        value = node.inputs[0]
    return value


def are_one_zero_point(added: Step | None, taken_off: Step | None) -> bool:
    if not (added and taken_off):
        return added is taken_off
    return added.images == 1 and _origin(added.operand) is _origin(taken_off.operand)


def recognise_zero_points(graph: Graph, found: dict[Node, Found]) -> None:
    """Makes one layer of `convolve(q, w) - convolve(zero, w)`."""
    for node, layer in list(found.items()):
        users = node.output.users
        if node not in found or layer.call.result_dtype != np.int32 or len(users) != 1:
            continue
        [use], other = users, users[0].inputs[-1].producer
        if use.op != "sub" or other is node or other not in found or found[other] != layer:
            continue
        assert other
        zero, shape = unspread(other.inputs[0])
        channels = layer.views[0].varying(shape).base
        if set(channels[:-1]) != {1} or other.inputs[1] is not node.inputs[1]:
            continue
        if other.params.get("dimension_numbers") != node.params.get("dimension_numbers"):
            continue
        if not graph.rewire(node, [*node.inputs, zero], node.outputs):
            continue
        found[node] = dataclasses.replace(layer, zero_point=Step("sub", zero, 1, channels[-1]))
        graph.replace(use.output, node.output)
        if other not in graph.nodes:
            del found[other]


def absorb_peak(call: Call) -> None:
    """The largest magnitude, from which dynamic quantisation takes its quantum."""
    draft, graph = call.draft, call.graph
    y = draft.results.get("kept_output", draft.results["result"])
    pixels = tuple(range(1, len(y.shape)))
    maxima = {
        use: tuple(use.params["axes"])
        for magnitude in y.users
        if magnitude.op == "abs" and y.dtype.name in FLOATS
        for use in magnitude.output.users
        if use.op == "reduce_max" and tuple(use.params["axes"]) in (pixels, (0, *pixels))
    }
    if not maxima:
        return
    peak = Value((y.shape[0], y.shape[-1]), FLOAT32)
    call.become(draft.giving(peak=peak).with_steps(peak="image"))
    for use, axes in maxima.items():
        largest = functools.partial(_largest, (0, 1) if 0 in axes else (1,), y.dtype)
        graph.rewire(graph.add("peak", [peak], [], largest), [peak], [use.output])


def _largest(axes: tuple[int, ...], dtype: Any, peak: jax.Array) -> jax.Array:
    return lax.convert_element_type(lax.reduce_max(peak, axes), dtype)
