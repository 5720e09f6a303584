"""Finds activations, by comparing with what JAX itself traces for each way to write them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._core.activations import ACTIVATIONS, OTHER_KINKS, activation_named, with_slope
from jaxconv._optimizer.graph import Graph, Node, Value

_SLOPE = 0.3046875  # In a pattern, it stands for any number.

_SPELLINGS: list[tuple[str, Callable[..., jax.Array]]] = [
    *((name, row.function) for name, row in ACTIVATIONS.items() if name and not row.slope),
    ("leaky_relu", lambda x: jax.nn.leaky_relu(x, _SLOPE)),
    ("elu", lambda x: jax.nn.elu(x, _SLOPE)),
    ("hard_swish", lambda x: x * jax.nn.relu6(x + 3) / 6),
    ("exact_gelu", lambda x: x * (jax.lax.erf(x / math.sqrt(2)) + 1) / 2),
    ("exact_gelu", lambda x: 0.5 * x * (1 + jax.lax.erf(x / math.sqrt(2)))),
    *((str(name), function) for name, function in OTHER_KINKS.items()),
]
_COMMUTE = ("add", "mul", "max", "min")


@functools.cache
def _patterns() -> dict[str | None, list[tuple[str, Value]]]:
    """By their last operation, the longest first."""
    graphs = []
    for name, function in _SPELLINGS:
        # The first caller's mesh would add operations, which later programs do not have.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((2,), jnp.float32))
            graphs.append((name, Graph(traced.jaxpr, traced.consts, lambda _: True)))
    found: dict[str | None, list[tuple[str, Value]]] = {}
    for name, graph in sorted(graphs, key=lambda pair: -len(pair[1].nodes)):
        found.setdefault(graph.end.inputs[0].op, []).append((name, graph.end.inputs[0]))
    return found


def _identity(node: Node) -> Any:
    """What, beside its operation, two nodes must share."""
    if node.op != "custom_jvp_call":
        return node.params.get("y"), node.params.get("accuracy"), len(node.inputs)
    # Somebody's own derivative for the same function is defined elsewhere, or calls ours.
    body, rule = node.params["call_jaxpr"].jaxpr, node.params["jvp_jaxpr_fun"]
    operations = [equation.primitive for equation in body.eqns]
    return (
        body.debug_info.func_src_info,
        rule.debug_info.func_src_info,
        operations,
        len(node.inputs),
    )


def _matches(pattern: Value, value: Value, found: dict[str, Any]) -> bool:
    if pattern.number == _SLOPE:
        return value.number is not None and found.setdefault("slope", value.number) == value.number
    if pattern.number is not None:
        if value.number is None or not value.is_float:
            return False
        return abs(value.number - pattern.number) <= jnp.finfo(value.dtype).eps / 2 * abs(
            pattern.number
        )
    if pattern.producer is None:
        return found.setdefault("x", value) is value
    if value.producer is None or value.op != pattern.op:
        return False
    if _identity(value.producer) != _identity(pattern.producer):
        return False
    for sources in (value.sources, value.sources[::-1])[: 1 + (pattern.op in _COMMUTE)]:
        trial = dict(found)
        if all(_matches(*pair, trial) for pair in zip(pattern.sources, sources, strict=True)):
            found |= trial
            return True
    return False


def recognise(graph: Graph) -> None:
    """Makes each activation one node. The last comes first, since one may contain another."""
    patterns = _patterns()
    for node in reversed(list(graph.nodes)):
        if node.op not in patterns or node not in graph.nodes or len(node.outputs) != 1:
            continue
        y = node.output
        for name, pattern in patterns[node.op] if y.is_float else ():
            found: dict[str, Any] = {}
            if not _matches(pattern, y, found) or not math.isfinite(found.get("slope", 0)):
                continue
            x = found["x"]
            if (x.shape, x.dtype) == (y.shape, y.dtype) and not x.is_weak:
                if "slope" in found:
                    name = with_slope(name, _as_written(found["slope"], y.dtype))
                run, new = activation_named(name).function, Value(y.shape, y.dtype)
                graph.add("activation", [x], [new], run, node.position, {"name": name})
                graph.replace(y, new)
                break


def _as_written(number: float, dtype: Any) -> float:
    """0.2, and not the float32 next to it."""
    return float(str(jnp.dtype("float32").type(number))) if dtype.itemsize <= 4 else number
