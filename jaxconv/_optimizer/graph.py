"""A jaxpr as a graph that rules can edit, and that can be run again."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

# These hand a uniform value on.
_KEEP_NUMBERS = ("broadcast_in_dim", "convert_element_type", "pvary", "reshape", "squeeze")


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    producer: "Node | None" = None
    users: list["Node"] = dataclasses.field(default_factory=list)  # Once for each use.
    number: float | None = None  # Of every element, if that is known.
    is_weak: bool = False

    @property
    def op(self) -> str | None:
        return self.producer.op if self.producer else None

    @property
    def sources(self) -> list["Value"]:
        return self.producer.inputs if self.producer else []

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and jnp.issubdtype(self.dtype, jnp.floating)


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    op: str  # The name of a primitive, or of a pattern that has been recognised.
    inputs: list[Value]
    outputs: list[Value]
    params: dict[str, Any]
    run: Callable[..., Any]  # From the inputs to an array, or to a list of them.
    position: float  # In the program. No node uses one that comes later.
    equation: core.JaxprEqn | None = None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def must_run(self) -> bool:
        return self.op == "return" or bool(self.equation and self.equation.effects)


def _value_of(aval: Any) -> Value:
    is_plain = type(aval) is jax.core.ShapedArray and isinstance(aval.dtype, np.dtype)
    return Value(aval.shape, aval.dtype, is_weak=aval.weak_type) if is_plain else Value((), None)


def bind(equation: core.JaxprEqn, scope: Any, *inputs: Any) -> Any:
    """As `jax.core.eval_jaxpr` runs an equation."""
    source = equation.source_info
    names = source_info_util.current_name_stack() + scope + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        return equation.primitive.bind(
            *inputs, **equation.primitive.get_bind_params(equation.params)
        )


class Graph:
    """Nodes that nobody uses are dropped at once, so `users` counts only what is needed."""

    def __init__(self, jaxpr: Any, consts: Sequence[Any], inlines: Callable[[core.JaxprEqn], bool]):
        self.nodes: dict[Node, None] = {}
        self.constants: dict[Value, Any] = {}
        self.inputs = [_value_of(variable.aval) for variable in jaxpr.invars]
        self.has_explicit_axes = False
        self._has_our_mesh: dict[Any, bool] = {}
        self._inlines, self._mesh = inlines, jax.sharding.get_abstract_mesh()
        results = self._read(jaxpr, consts, self.inputs, source_info_util.NameStack())
        self.end = self.add("return", results, [], lambda *_: [], len(self.nodes))
        self.drop_unused()

    def _read(
        self, jaxpr: Any, consts: Sequence[Any], inputs: list[Value], scope: Any
    ) -> list[Value]:
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, consts, strict=True):
            values[variable] = self._constant(variable.aval, array)

        def find(atom: Any) -> Value:
            return (
                self._constant(atom.aval, atom.val)
                if isinstance(atom, core.Literal)
                else values[atom]
            )

        for equation in jaxpr.eqns:
            operands = list(map(find, equation.invars))
            if equation.primitive.name == "jit" and self._inlines(equation):
                inner, names = equation.params["jaxpr"], scope + equation.source_info.name_stack
                results = self._read(inner.jaxpr, inner.consts, operands, names)
            else:
                results = [_value_of(variable.aval) for variable in equation.outvars]
                run = functools.partial(bind, equation, scope)
                node = self.add(
                    equation.primitive.name,
                    operands,
                    results,
                    run,
                    len(self.nodes),
                    equation.params,
                )
                node.equation = equation
                node.op = node.op if self._is_ordinary(equation) else "foreign"
                if node.op in _KEEP_NUMBERS and operands[0].number is not None:
                    _convert_number(operands[0].number, node.output)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(find, jaxpr.outvars))

    def _is_ordinary(self, equation: Any) -> bool:
        """Whether it does only what its primitive's name says. If not, no rule may touch it."""
        if (context := equation.ctx) not in self._has_our_mesh:
            with context.manager:
                self._has_our_mesh[context] = jax.sharding.get_abstract_mesh() == self._mesh
        places = list(equation.params.get("broadcast_dimensions", ()))
        if not self._has_our_mesh[context] or context.xla_metadata or places != sorted(places):
            return False
        result = equation.outvars[0].aval if len(equation.outvars) == 1 else None
        if type(result) is not jax.core.ShapedArray or not result.sharding.mesh.explicit_axes:
            return True
        self.has_explicit_axes = True
        # Such as a sum that is sharded because its other operand is.
        alike = (v.aval for v in equation.invars if getattr(v.aval, "shape", None) == result.shape)
        is_moved = any(aval.sharding.spec != result.sharding.spec for aval in alike)
        return not (is_moved and equation.primitive.name in ("add", "add_any", "sub", "mul", "div"))

    def _constant(self, aval: Any, array: Any) -> Value:
        value = _value_of(aval)
        self.constants[value] = array
        if value.dtype is not None and value.shape == () and not isinstance(array, jax.Array):
            _convert_number(array, value)
        return value

    def add(
        self,
        op: str,
        inputs: Iterable[Value],
        outputs: list[Value],
        run: Callable[..., Any],
        position: float | None = None,
        params: dict[str, Any] | None = None,
    ) -> Node:
        """By default, as early as its inputs allow."""
        node = Node(op, list(inputs), outputs, params or {}, run, 0)
        node.position = _earliest(node.inputs) if position is None else position
        self.nodes[node] = None
        for value in node.inputs:
            value.users.append(node)
        for value in outputs:
            value.producer = node
        return node

    def compute(
        self,
        op: str,
        run: Callable[..., Any],
        inputs: Sequence[Value],
        shape: Sequence[int],
        dtype: Any,
        **params: Any,
    ) -> Value:
        return self.add(op, inputs, [Value(tuple(shape), dtype)], run, None, params).output

    def replace(self, old: Value, new: Value, drop: bool = True) -> None:
        for user in dict.fromkeys(old.users):
            user.inputs = [new if value is old else value for value in user.inputs]
        new.users += old.users
        old.users = []
        if drop and old.producer:
            self.drop_if_unused(old.producer)

    def rewire(self, node: Node, inputs: list[Value], outputs: list[Value]) -> bool:
        """Gives a node other inputs, and makes it the producer of these values.

        Their users then wait for it. False, with nothing changed, if one cannot: because it has
        an effect, or because the node needs it.
        """
        position = max(node.position, _earliest(inputs))
        taken = [value for value in outputs if value.producer not in (None, node)]
        pending, waiting = [user for value in outputs for user in value.users], set()
        while pending:
            user = pending.pop()
            if user.position > position or user in waiting or user is node:
                continue
            if user.must_run and user is not self.end:
                return False
            waiting.add(user)
            pending += [later for value in user.outputs for later in value.users]
        if any(value in outputs or value.producer in waiting for value in inputs):
            return False

        former = [value.producer for value in (*taken, *node.inputs) if value.producer]
        for value in taken:
            assert value.producer
            value.producer.outputs = [v for v in value.producer.outputs if v is not value]
        for value in node.inputs:
            value.users.remove(node)
        for value in inputs:
            value.users.append(node)
        for value in outputs:
            value.producer = node
        node.inputs, node.outputs = list(inputs), list(outputs)
        for one in (node, *waiting):
            one.position = position
        for one in former:
            self.drop_if_unused(one)
        return True

    def drop_unused(self) -> None:
        for node in reversed(list(self.nodes)):
            self.drop_if_unused(node)

    def drop_if_unused(self, node: Node) -> None:
        pending = [node]
        while pending:
            node = pending.pop()
            if node not in self.nodes or node.must_run or any(v.users for v in node.outputs):
                continue
            del self.nodes[node]
            for value in node.inputs:
                value.users.remove(node)
                pending += [value.producer] if value.producer else []

    def in_order(self) -> Iterator[Node]:
        """By position, and each after its inputs."""
        done: set[Node] = set()
        for first in sorted(self.nodes, key=lambda node: node.position):
            pending = [first]
            while pending:
                node = pending[-1]
                waits = [v.producer for v in node.inputs if v.producer and v.producer not in done]
                if waits and node not in done:
                    pending += waits
                    continue
                if pending.pop() not in done:
                    done.add(node)
                    yield node

    def ancestors(self, values: Iterable[Value]) -> set[Node]:
        found: set[Node] = set()
        pending = list(values)
        while pending:
            if (node := pending.pop().producer) and node not in found:
                found.add(node)
                pending += node.inputs
        return found


def _earliest(inputs: Iterable[Value]) -> float:
    return max((value.producer.position for value in inputs if value.producer), default=-1)


def _convert_number(number: Any, value: Value) -> None:
    if value.dtype is not None and not np.iscomplexobj(number) and value.dtype.kind != "c":
        with np.errstate(all="ignore"):
            value.number = float(np.asarray(number).astype(value.dtype))


def run(nodes: Sequence[Node], arrays: dict[Value, Any], wanted: Sequence[Value]) -> list[Any]:
    """Outside jit, each array is freed after its last use."""
    arrays, kept = dict(arrays), set(wanted)
    last_user = {value: node for node in nodes for value in node.inputs}
    for node in nodes:
        results = node.run(*(arrays[value] for value in node.inputs))
        several = isinstance(results, (list, tuple))
        arrays.update(zip(node.outputs, results if several else [results], strict=True))
        for value in {v for v in node.inputs if last_user[v] is node} - kept:
            del arrays[value]
    return [arrays[value] for value in wanted]
