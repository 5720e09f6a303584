"""The sums in a norm, whichever library wrote it.

BatchNorm, GroupNorm and InstanceNorm are never recognised as such. Any sum over the pixels of
`y * scale + shift`, or of its square, follows from y's mean and variance. What a library does with
those sums stays as it is, and ends in a scale and a shift for the next call's prologue.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax

from jaxconv._core.tensors import widened
from jaxconv._optimizer.affine import ARITHMETIC, Affine, Step, step_of, unspread
from jaxconv._optimizer.calls import Call
from jaxconv._optimizer.graph import Node, Value
from jaxconv._optimizer.layout import only_reshapes


def _is_cast(node: Node, dtype: Any) -> bool:
    """To this type, or to the one in which it is summed."""
    return node.op == "convert_element_type" and node.output.dtype in (dtype, widened(dtype))


def _are_equal(one: Value, other: Value, depth: int = 4) -> bool:
    """As where `(y - mean) * (y - mean)` subtracts twice."""
    if one is other or not (depth and one.producer and other.producer):
        return one is other
    if one.op != other.op or (one.op not in ARITHMETIC and not only_reshapes(one.producer)):
        return False
    pairs = zip(one.sources, other.sources, strict=True)
    is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return is_alike and all(_are_equal(*pair, depth - 1) for pair in pairs)


def _is_square(node: Node) -> bool:
    if node.op == "mul":
        return _are_equal(*node.inputs)  # type: ignore[arg-type]
    return node.op == "square" or (node.op == "integer_pow" and node.params["y"] == 2)


@dataclasses.dataclass(frozen=True)
class _Sum:
    """Over the pixels of `affine(y)`, or of its square."""

    total: Value
    axes: tuple[int, ...]
    affine: Affine
    is_of_squares: bool

    @property
    def is_per_image(self) -> bool:
        return 0 not in self.axes or self.affine.is_per_image

    def evaluate(
        self, pixels: int, mean: jax.Array, variance: jax.Array, *operands: Any
    ) -> jax.Array:
        scale, shift = self.affine.evaluate(mean.shape, mean.dtype, *operands)
        mean = mean if scale is None else lax.mul(mean, scale)
        mean = mean if shift is None else lax.add(mean, shift)
        if self.is_of_squares:
            variance = variance if scale is None else lax.mul(variance, lax.square(scale))
            mean = lax.add(variance, lax.square(mean))
        total = mean * pixels
        if total.ndim > len(self.total.shape):
            total = lax.reduce_sum(total, (0,))
        return lax.convert_element_type(total, self.total.dtype)


def _sums_of(y: Value) -> Iterator[_Sum]:
    pixels = tuple(range(1, len(y.shape) - 1))
    pending = [(y, Affine(), False)]
    while pending:
        value, affine, is_squared = pending.pop()
        for use in dict.fromkeys(value.users):
            if use.op == "reduce_sum" and tuple(use.params["axes"]) in (pixels, (0, *pixels)):
                yield _Sum(use.output, tuple(use.params["axes"]), affine, is_squared)
            elif _is_cast(use, y.dtype):
                pending.append((use.output, affine, is_squared))
            elif not is_squared and _is_square(use):
                pending.append((use.output, affine, True))
            elif not is_squared and isinstance(step := step_of(use, value), Step):
                pending.append((use.output, affine + Affine.of(step), False))


def absorb_statistics(call: Call) -> None:
    y, graph = call.draft.results["result"], call.graph
    sums = list({one.total: one for one in _sums_of(y)}.values())
    if not sums or math.prod(y.shape[1:-1]) == 1:
        return
    per_image = any(one.is_per_image for one in sums)
    shape = (y.shape[0], y.shape[-1]) if per_image else y.shape[-1:]
    statistics = {name: Value(shape, widened(y.dtype)) for name in ("mean", "variance")}
    call.become(
        call.draft.giving(**statistics).with_steps(statistics="image" if per_image else "batch")
    )
    pixels = math.prod(y.shape[per_image:-1])
    for one in sums:
        # The sum stays the same value, because another call's draft may hold it.
        inputs = [*statistics.values(), *one.affine.operands]
        node = graph.add("sum", inputs, [], functools.partial(one.evaluate, pixels))
        graph.rewire(node, inputs, [one.total])


def ends_a_norm(value: Value) -> bool:
    """Whether a scale or a shift made it, before any casts."""
    while value.op == "convert_element_type":
        value = value.sources[0]
    node = value.producer
    return node is not None and any(isinstance(step_of(node, x), Step) for x in node.inputs)


@dataclasses.dataclass(frozen=True)
class RmsNorm:
    result: Value
    epsilon: float
    gain: Affine
    has_other_users: bool  # Of its input.


def _changes_nothing(node: Node, dtype: Any) -> bool:
    adds_zero = node.op in ("add", "sub") and node.inputs[1].number == 0
    return _is_cast(node, dtype) or (adds_zero and node.inputs[0].shape == node.output.shape)


class _RmsMatch:
    """Goes back from a factor to the sum of squares, and notes the nodes that it passes."""

    def __init__(self, z: Value) -> None:
        self.z, self.nodes = z, list[Node]()

    def strip(self, value: Value) -> Value:
        """Goes past what changes no number, and no number's place."""
        while (node := value.producer) and value is not self.z:
            is_whole = value.shape == self.z.shape
            if not (_changes_nothing(node, self.z.dtype) or (only_reshapes(node) and not is_whole)):
                break
            self.nodes.append(node)
            value = node.inputs[0]
        return value

    def operands(self, value: Value, *ops: str) -> list[Value]:
        value = self.strip(value)
        if value.producer is None or value.op not in ops:
            return []
        self.nodes.append(value.producer)
        return value.sources

    def with_number(self, value: Value, *ops: str) -> tuple[Value, float] | None:
        operands = self.operands(value, *ops)
        if operands and operands[0].number is not None and "div" not in ops:
            operands = operands[::-1]
        return (
            (operands[0], operands[1].number)
            if operands and operands[1].number is not None
            else None
        )

    def of_each_pixel(self, value: Value) -> Value | None:
        """What it repeats along the channels, if it does."""
        source, shape = unspread(value)
        if shape != (*self.z.shape[:-1], 1):
            return None
        while value is not source:
            self.nodes.append(value.producer)  # type: ignore[arg-type]
            value = value.sources[0]
        return source

    def epsilon(self, root: Value, op: str) -> float | None:
        """That of `op(mean(z ** 2) + epsilon)`. Haiku repeats the mean, and the others the root."""
        narrow = self.of_each_pixel(root)
        inside = self.operands(narrow or root, op) if narrow or root.shape == self.z.shape else []
        if not inside:
            return None
        added, epsilon = self.with_number(inside[0], "add") or (root, -1.0)
        if not (mean := added if narrow else self.of_each_pixel(added)):
            return None
        total, count = self.with_number(mean, "div") or (root, 0)
        squares = self.operands(total, "reduce_sum")
        if not (squares and count == self.z.shape[-1] and 0 <= epsilon < math.inf):
            return None
        if tuple(self.nodes[-1].params["axes"]) != (len(self.z.shape) - 1,):
            return None
        factors = self.operands(squares[0], "mul", "square", "integer_pow")
        if squares[0].shape != self.z.shape or not factors or not _is_square(self.nodes[-1]):
            return None
        return epsilon if self.strip(factors[0]) is self.z else None


def _gain(value: Value, z: Value) -> Affine | None:
    """As a factor for each channel, if it is one."""
    source, shape = unspread(value)
    if shape != (*[1] * (len(z.shape) - 1), z.shape[-1]):
        return None
    return Affine.of(Step("mul", source, 1, z.shape[-1]))


def _products(z: Value) -> Iterator[tuple[list[Node], Value, Affine]]:
    """The ways from z to a product, each with the other factor and any gain on the way."""
    pending = [(z, list[Node](), Affine())]
    while pending:
        value, way, gain = pending.pop()
        for use in dict.fromkeys(value.users):
            if len(use.outputs) != 1 or use.output.shape != z.shape or use.inputs.count(value) != 1:
                continue
            if use.op == "mul" or (use.op == "div" and use.inputs[0] is value):
                factor = use.inputs[use.inputs[0] is value]
                if use.op == "mul" and (more := _gain(factor, z)):
                    pending.append((use.output, [*way, use], gain + more))
                else:
                    yield [*way, use], factor, gain
            elif _changes_nothing(use, z.dtype):
                pending.append((use.output, [*way, use], gain))


def rms_norm_of(z: Value) -> RmsNorm | None:
    """z * rsqrt(mean(z ** 2) + epsilon) over the channels. Flax puts the gain into the factor."""
    for way, factor, gain in _products(z) if z.shape[-1] > 1 else ():
        match, product = _RmsMatch(z), way[-1]
        match.nodes += way
        if product.op == "mul" and factor.producer and factor.op == "mul":
            if not (more := _gain(factor.sources[1], z)):
                continue
            match.nodes.append(factor.producer)
            factor, gain = factor.sources[0], gain + more
        epsilon = match.epsilon(factor, "rsqrt" if product.op == "mul" else "sqrt")
        inside = set(match.nodes)
        users = {user for node in inside - {product} for user in node.output.users}
        if epsilon is not None and users <= inside:
            return RmsNorm(product.output, epsilon, gain, not set(z.users) <= inside)
    return None
