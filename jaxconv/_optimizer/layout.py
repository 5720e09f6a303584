"""Keeps images channels-last from layer to layer, and without GroupNorm's reshapes.

Each operation on a view of a channels-last array is moved onto that array, its *base*. The views
that nothing needs any more then drop out, and the rules see one layout.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxconv._optimizer import indices
from jaxconv._optimizer.affine import ARITHMETIC, unspread
from jaxconv._optimizer.graph import Graph, Node, Value
from jaxconv._optimizer.views import View

_OTHERS = """activation abs neg sign max min clamp select_n square integer_pow pow sqrt rsqrt exp
    expm1 log log1p erf erfc sin cos round floor eq ne lt le gt ge and or not copy name pvary
    convert_element_type stop_gradient"""
ELEMENTWISE = frozenset((*ARITHMETIC, *_OTHERS.split()))
# For operations along axes: the params with an entry for each, and the entry that does nothing.
_WINDOW = {"window_dimensions": 1, "window_strides": 1, "padding": (0, 0)}
_WINDOW |= {"base_dilation": 1, "window_dilation": 1}
_ALONG_AXES: dict[str, dict[str, Any]] = {
    "concatenate": {},
    "resize": {},
    "pad": {"padding_config": (0, 0, 0)},
    "slice": {"start_indices": 0, "limit_indices": 1, "strides": 1},
    **dict.fromkeys(("reduce_window_max", "reduce_window_min", "reduce_window_sum"), _WINDOW),
}


def only_reshapes(node: Node) -> bool:
    if node.op not in ("reshape", "squeeze", "broadcast_in_dim") or len(node.inputs) != 1:
        return False
    keeps_size = math.prod(node.inputs[0].shape) == math.prod(node.output.shape)
    return keeps_size and (node.op != "reshape" or node.params.get("dimensions") is None)


def _order(view: View) -> list[int] | None:
    """The axis of the base that each of the view's is, if they are all whole."""
    found = [view.base_axis(axis) for axis in range(len(view.axes))]
    spare = [axis for axis, size in enumerate(view.base) if size == 1]
    spare = spare[max(0, len(spare) - view.shape.count(1)) :]
    if found.count(None) != len(spare) or view.shape.count(1) != len(spare):
        return None
    return [spare.pop(0) if axis is None else axis for axis in found]


def _ordered(
    order: Sequence[int], rank: int, entries: Sequence[Any], nothing: Any
) -> tuple[Any, ...]:
    by_axis = dict(zip(order, entries, strict=True))
    return tuple(by_axis.get(axis, nothing) for axis in range(rank))


def _like(view: View, shape: Sequence[int]) -> View | None:
    """For an array with the same axes, but other sizes."""
    order = _order(view)
    if order is None or 0 in shape or len(shape) != len(order):
        return None
    return View.of(_ordered(order, len(view.base), shape, 1), order)


class Layout:
    def __init__(self, graph: Graph, cuts_axes: bool) -> None:
        """Without `cuts_axes`, it follows only the reshapes that explicit sharding allows."""
        self._graph, self._cuts_axes = graph, cuts_axes
        self._views: dict[Value, View] = {}
        self._bases: dict[tuple[Value, View], Value] = {}
        self._wanted: dict[Value, View] = {}

    def want(self, value: Value, view: View) -> None:
        """A layer will read this value's base. Its producers are told, the last first."""
        self._wanted.setdefault(value, view)

    def pass_wishes_back(self, node: Node) -> None:
        if len(node.outputs) != 1 or not (view := self._wanted.get(node.output)):
            return
        for source in node.inputs:
            own = None
            if node.op == "transpose":
                order = node.params["permutation"]
                own = view.transposed([order.index(axis) for axis in range(len(order))])
            elif only_reshapes(node):
                own = self._reshaped(view, source.shape)
            elif node.op in ELEMENTWISE and unspread(source)[1] == view.shape:
                own = view
            elif node.op in _ALONG_AXES:
                own = _like(view, source.shape)
            if own:
                self.want(source, own)

    def base(self, value: Value, view: View) -> Value:
        if view.is_identity:
            return value
        if (value, view) not in self._bases:
            op = "to_base" if view.moves_data else "reshape"
            self._bases[value, view] = self._graph.compute(
                op, view.to_base, [value], view.base, value.dtype
            )
        return self._bases[value, view]

    def replace(self, value: Value, base: Value, view: View) -> None:
        """With this view of a base."""
        new = base
        if not view.is_identity:
            new = self._graph.compute("from_base", view.from_base, [base], view.shape, value.dtype)
            self._bases[new, view] = base
        self._views[new] = view
        if new is not value:
            self._graph.replace(value, new, drop=False)

    def move(self, node: Node) -> None:
        """Onto the bases of its inputs, if that can be done and is no more work."""
        if len(node.outputs) != 1 or not node.inputs or node.must_run:
            return
        shape = node.output.shape
        images = [v for v in node.inputs if node.op not in ELEMENTWISE or v.shape == shape]
        views = [self._views.get(v) for v in images] + [self._wanted.get(v) for v in images]
        if not (view := next(filter(None, views), None)) or 0 in shape:
            return
        if node.op in ELEMENTWISE:
            self._move_elementwise(node, view)
        elif node.op in _ALONG_AXES:
            self._move_along_axes(node, view)
        elif node.op == "reduce_sum" and node.output.dtype.itemsize >= 4 and self._cuts_axes:
            self._move_sum(node, view)
        elif node.op == "reduce_max" and node.inputs[0].op == "from_base":
            self._move_peak(node, view)
        elif node.op == "transpose":
            self.replace(
                node.output, self.base(images[0], view), view.transposed(node.params["permutation"])
            )
        elif only_reshapes(node) and (own := self._reshaped(view, shape)):
            self.replace(node.output, self.base(images[0], view), own)

    def _reshaped(self, view: View, shape: Sequence[int]) -> View | None:
        cuts = [n for n in view.shape if n != 1] != [n for n in shape if n != 1]
        return None if cuts and not self._cuts_axes else view.reshaped(shape)

    def _move_elementwise(self, node: Node, view: View) -> None:
        if view.is_identity:
            self._views[node.output] = view
            return
        inputs = []
        for value in node.inputs:
            source, shape = unspread(value) if node.op in ARITHMETIC else (value, value.shape)
            if shape == view.shape or (value, view) in self._bases:
                is_free = (value, view) in self._bases or self._wanted.get(value) == view
                if view.moves_data and not (is_free or node.output in self._wanted):
                    return
                inputs.append(self.base(value, view))
            elif source.shape == ():
                inputs.append(source)
            else:
                inputs.append(self._spread(source, shape, view))
        if any(value.shape == view.base for value in inputs):
            self._add(node, inputs, node.run, node.params, view)

    def _spread(self, source: Value, shape: Sequence[int], view: View) -> Value:
        small = view.varying(shape)
        if not small.moves_data and math.prod(small.base) == math.prod(shape):
            run = functools.partial(lax.reshape, new_sizes=small.base)
            return self._graph.compute("reshape", run, [source], small.base, source.dtype)

        def spread(array: jax.Array) -> jax.Array:
            return view.spread_to_base(lax.reshape(array, shape))

        return self._graph.compute("to_base", spread, [source], small.base, source.dtype)

    def _move_along_axes(self, node: Node, view: View) -> None:
        if view.is_identity:
            self._views[node.output] = View.of(node.output.shape)
            return
        images = node.inputs if node.op == "concatenate" else node.inputs[:1]
        views = [_like(view, value.shape) for value in (*images, node.output)]
        if not (order := _order(view)) or None in views:
            return
        bases = [self.base(value, own) for value, own in zip(images, views, strict=False) if own]
        params, result = dict(node.params), views[-1]
        assert result
        for name, nothing in _ALONG_AXES[node.op].items():
            params[name] = params[name] and _ordered(order, len(view.base), params[name], nothing)
        if node.op == "resize":
            resizes = {order[axis]: one for axis, one in params["resizes"].items()}
            self.replace(node.output, indices.add_resize(self._graph, bases[0], resizes), result)
            return
        if node.op == "concatenate":
            params["dimension"] = order[params["dimension"]]
        assert node.equation
        run = functools.partial(node.equation.primitive.bind, **params)
        self._add(node, bases + node.inputs[len(images) :], run, params, result)

    def _add(self, node: Node, inputs: list[Value], run: Any, params: Any, view: View) -> None:
        base = Value(view.base, node.output.dtype)
        self._graph.add(node.op, inputs, [base], run, node.position, params)
        self.replace(node.output, base, view)

    def _move_peak(self, node: Node, view: View) -> None:
        """The largest of each image, or of them all, is the same in any order."""
        axes, rank = node.params["axes"], len(view.base)
        left = [axis for axis in range(len(view.axes)) if axis not in axes]
        keeps_images = len(left) == 1 and view.axes[left[0]] == View.of(view.base).axes[0]
        if view.is_identity or (left and not keeps_images):
            return
        whole = tuple(range(len(left), rank))
        run = functools.partial(lax.reduce_max, axes=whole)
        base, peak = self.base(node.inputs[0], view), node.output
        moved = self._graph.compute("reduce_max", run, [base], peak.shape, peak.dtype, axes=whole)
        self._graph.replace(peak, moved, drop=False)

    def _move_sum(self, node: Node, view: View) -> None:
        """Sums the base over its pixels, or over its channels, and then the little that is left."""
        axes, rank = node.params["axes"], len(view.base)
        summed = {piece.axis for axis in axes for piece in view.axes[axis]}
        left = {p.axis for axis, own in enumerate(view.axes) if axis not in axes for p in own}
        if summed == {rank - 1} and not summed & left:
            whole = [rank - 1]
        elif summed and not left & set(range(1, rank - 1)):
            whole = [axis for axis in range(rank - 1) if axis not in left]
        else:
            return
        if view.is_identity and list(axes) == whole:
            return
        small, dtype = view.only(set(range(rank)) - set(whole)), node.output.dtype
        shape = [size for axis, size in enumerate(view.base) if axis not in whole]
        run = functools.partial(lax.reduce_sum, axes=whole)
        base = self.base(node.inputs[0], view)
        total = self._graph.compute("reduce_sum", run, [base], shape, dtype, axes=tuple(whole))

        def finish(array: jax.Array) -> jax.Array:
            return lax.reduce_sum(small.from_base(lax.reshape(array, small.base)), axes)

        op = "finish_sum" if small.moves_data or summed - set(whole) else "reshape"
        self._graph.replace(
            node.output,
            self._graph.compute(op, finish, [total], node.output.shape, dtype),
            drop=False,
        )
