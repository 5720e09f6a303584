"""A convolution in the graph, and the drafts by which it takes in its neighbours."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import FLOAT32
from jaxconv._core.params import Operation, Sizes
from jaxconv._core.tensors import FLOATS, QUANTISED, widened
from jaxconv._frontend import from_lax, layer, marks
from jaxconv._frontend.explicit_axes import Spec, spec_of
from jaxconv._lowering import xla
from jaxconv._lowering.resampling.phases import Resampling
from jaxconv._optimizer.affine import Affine, Step
from jaxconv._optimizer.graph import Graph, Node, Value
from jaxconv._optimizer.layout import Layout
from jaxconv._optimizer.views import View
from jaxconv._selection.dispatch import Dispatch

# What the scale and the shift of each affine chain are called in a call.
_AFFINES = {
    "before": ("input_scale", "input_shift"),
    "after": ("scale", "bias"),
    "after_norm": ("norm_scale", "norm_bias"),
}


@dataclasses.dataclass(frozen=True)
class Draft:
    """A call as it would be. It may still stop halfway, as between two casts."""

    layer: Convolution
    upsample: Sizes
    operands: dict[str, Value]  # Without those of the affine chains. "w" has Flax's layout.
    results: dict[str, Value]
    before: Affine = dataclasses.field(default_factory=Affine)
    after: Affine = dataclasses.field(default_factory=Affine)
    after_norm: Affine = dataclasses.field(default_factory=Affine)
    # The quanta and the zero points, by their names in the call.
    quantisation: dict[str, Step] = dataclasses.field(default_factory=dict)

    def replace(self, **changes: Any) -> "Draft":
        return dataclasses.replace(self, **changes)

    def with_steps(self, **changes: Any) -> "Draft":
        return self.replace(layer=self.layer.with_steps(**changes))

    def taking(self, **operands: Value) -> "Draft":
        return self.replace(operands=self.operands | operands)

    def giving(self, **results: Value) -> "Draft":
        return self.replace(results=self.results | results)

    def quantising(self, **steps: Step | None) -> "Draft":
        given = {name: step for name, step in steps.items() if step}
        return self.replace(quantisation=self.quantisation | given)

    @property
    def inputs(self) -> list[Value]:
        chains = (value for name in _AFFINES for value in getattr(self, name).operands)
        return [*self.operands.values(), *chains, *(s.operand for s in self.quantisation.values())]

    @property
    def is_whole(self) -> bool:
        dtypes = self.operands["lhs"].dtype, self.results["result"].dtype
        return dtypes == (self.layer.lhs_dtype, self.layer.result_dtype)


class Call:
    """The graph always holds its latest draft, so that the rules see who uses what."""

    def __init__(self, graph: Graph, draft: Draft, dispatch: Dispatch, spec: Spec) -> None:
        self.graph, self.draft, self.dispatch, self.spec = graph, draft, dispatch, spec
        self.node = graph.add("layer", draft.inputs, list(draft.results.values()), list)

    def become(self, draft: Draft) -> bool:
        """False if the call would then have to wait for one of its own results."""
        if not self.graph.rewire(self.node, draft.inputs, list(draft.results.values())):
            return False
        self.draft = draft
        return True

    def finish(self, note: str) -> list[Value]:
        """Makes the node runnable. Returns its weights, scales and shifts."""
        graph, draft = self.graph, self.draft
        operands, call = dict(draft.operands), draft.layer
        prepare = functools.partial(layer.weights, call, draft.upsample)
        small = {"rhs": graph.compute("weights", prepare, [operands.pop("w")], (), None)}
        for chain, names in _AFFINES.items():
            image = call.input if chain == "before" else call.output
            dtype = FLOAT32 if call.is_quantised else widened(image.dtype)
            found = getattr(draft, chain).add_to(graph, image.shape, dtype)
            small |= {
                n: found[part]
                for n, part in zip(names, ("scale", "shift"), strict=True)
                if part in found
            }
        small |= {name: step.add_to(graph, FLOAT32) for name, step in draft.quantisation.items()}
        if draft.after.is_per_image and "bias" in small:  # It has one row.
            small["bias"] = graph.compute("reshape", jnp.ravel, [small["bias"]], (), FLOAT32)
        per = "image" if draft.after.is_per_image else "batch"
        bias_dtype = small["bias"].dtype if "bias" in small else None
        call = call.with_steps(scale=per if "scale" in small else None, bias_dtype=bias_dtype)
        dispatch, operands = dataclasses.replace(self.dispatch, note=note), operands | small

        def run(*arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(operands, arrays, strict=True))
            results = layer.run(call, draft.upsample, dispatch, given, self.spec)
            return [results[name] for name in draft.results]

        graph.rewire(self.node, list(operands.values()), self.node.outputs)
        self.node.run = run
        return list(small.values())


def _is_layer(call: Convolution, node: Node) -> bool:
    if isinstance(call, Resampling) or call.is_empty or node.output.is_weak:
        return False
    if call.lhs_dtype.name in QUANTISED:
        is_bare_sum = call.result_dtype == np.int32 and not call.fusion.words()
        has_types = is_bare_sum or call.result_dtype.name in FLOATS
    else:
        has_types = jnp.issubdtype(call.lhs_dtype, jnp.floating) and call.lhs_dtype.itemsize > 1
    return has_types and call.fusion.is_basic and call.operation != Operation.BACKWARD_WEIGHT


@dataclasses.dataclass(frozen=True)
class Found:
    """An equation that is a layer, and the views that it has of its input and its output."""

    call: Convolution
    dispatch: Dispatch
    views: tuple[View, View]
    zero_point: Step | None = None  # Of its input.


def find(node: Node) -> Found | None:
    orders: list[Any]
    if node.op == "jaxconv":
        call, dispatch, orders = node.params["convolution"], node.params["dispatch"], [None, None]
    elif node.op == "conv_general_dilated" and (mark := marks.mark_of(node.params)):
        if mark.gradient or node.params["batch_group_count"] != 1:
            return None
        call, dispatch = from_lax.read(marks.unmarked(node.params), *node.inputs), mark.dispatch
        specs = node.params["dimension_numbers"][::2]
        orders = [np.argsort(from_lax.channels_last(spec)).tolist() for spec in specs]
    else:
        return None
    if not _is_layer(call, node):
        return None
    views = View.of(call.input.shape, orders[0]), View.of(call.output.shape, orders[1])
    return Found(call, dispatch, views)


def _spec(node: Node) -> Spec:
    """How explicit axes shard the equation's result, channels last."""
    assert node.equation
    spec = spec_of(node.equation.outvars[0].aval)
    if numbers := node.params.get("dimension_numbers"):
        return tuple(spec[axis] for axis in from_lax.channels_last(numbers.out_spec))
    return spec


def add(graph: Graph, layout: Layout, node: Node, found: Found) -> Call:
    """In place of that equation."""
    call, (lhs, rhs, *fused) = found.call, node.inputs
    is_exact = call.is_quantised or lax.Precision.HIGHEST in call.precision
    call = call.replace(reassociates=not is_exact)
    if node.op == "conv_general_dilated":
        order = from_lax.weights_order(node.params["dimension_numbers"].rhs_spec)
        rhs = graph.compute(
            "weights", functools.partial(lax.transpose, permutation=order), [rhs], (), None
        )
    elif call.operation == Operation.BACKWARD_DATA:  # This is its own inverse.
        run = functools.partial(xla.transposed_weights, groups=call.params.groups)
        rhs = graph.compute("weights", run, [rhs], (), None)
    result = Value(call.result.shape, call.result_dtype)
    operands = {"lhs": layout.base(lhs, found.views[0]), "w": rhs}
    draft = Draft(call, (1,) * call.params.dimensionality, operands, {"result": result})
    if call.fusion.bias_dtype is not None:
        draft = draft.replace(after=Affine.of(Step("add", fused[0], 1, result.shape[-1])))
    if call.fusion.residual:
        draft = draft.taking(residual=fused[-1])
    if found.zero_point:
        draft = draft.quantising(input_zero_point=found.zero_point).with_steps(
            input_zero_point=True
        )
    added = Call(graph, draft, found.dispatch, _spec(node))
    layout.replace(node.output, result, found.views[1])
    return added
