"""Runs a jaxpr with its convolutions fused, and those of the jaxprs inside it."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxconv._optimizer import graph as graphs
from jaxconv._optimizer import pooling
from jaxconv._optimizer.graph import Graph, Node
from jaxconv._optimizer.layout import ELEMENTWISE
from jaxconv._optimizer.rewrite import rewrite
from jaxconv._primitives.primitive import convs_saveable

# A jitted function without convolutions is opened only if it might be one of the steps.
_LONGEST_STEP = 400
# Whose jaxprs we can replace by others with the same meaning.
_HOLDERS = ("jit", "cond", "while", "scan", "remat2", "custom_jvp_call", "custom_vjp_call")
# What may be computed while tracing. That rules out whatever needs a named axis.
_OTHER_FOLDS = """weights affine to_base transpose reshape squeeze broadcast_in_dim rev pad slice
    concatenate reduce_sum dot_general"""
_FOLDS = ELEMENTWISE - {"pvary"} | {*_OTHER_FOLDS.split()}

_summaries = weakref.WeakKeyDictionary[Any, tuple[bool, int]]()
_rewritten = weakref.WeakKeyDictionary[Any, Any]()


def _summary(jaxpr: Any) -> tuple[bool, int]:
    """Whether it convolves, and how many equations it has."""
    if jaxpr not in _summaries:
        convolves, count = False, len(jaxpr.eqns)
        for equation in jaxpr.eqns:
            convolves |= equation.primitive.name in ("conv_general_dilated", "jaxconv")
            for inside, more in map(_summary, core.jaxprs_in_params(equation.params)):
                convolves, count = convolves or inside, count + more
        _summaries[jaxpr] = convolves, count
    return _summaries[jaxpr]


def _inlines(is_staged: bool, equation: core.JaxprEqn) -> bool:
    """Outside jit, a jitted model must stay one program."""
    params = equation.params
    placed = (*params["in_shardings"], *params["out_shardings"])
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in placed):
        return False
    if any((*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])):
        return False
    convolves, count = _summary(params["jaxpr"].jaxpr)
    return is_staged if convolves else count <= _LONGEST_STEP


def _is_concrete(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer)


class Program:
    """A jaxpr, rewritten."""

    def __init__(self, jaxpr: Any, is_staged: bool = True) -> None:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        self._graph = graph = Graph(jaxpr, consts, functools.partial(_inlines, is_staged))
        weights = rewrite(graph)
        if is_staged:
            pooling.unroll(graph)
        self._nodes = list(graph.in_order())
        self._for_weights = graph.ancestors(weights)
        self._known = dict(graph.constants)
        for node in self._nodes:
            if any(_summary(inner)[0] for inner in core.jaxprs_in_params(node.params)):
                _rewrite_inside(node)

    def fix(self, arguments: Sequence[Any] = ()) -> None:
        """Gives it its first arguments, and does now the work on weights that needs no others."""
        self._known.update(zip(self._graph.inputs, arguments, strict=False))
        self._graph.inputs = self._graph.inputs[len(arguments) :]
        self.fold_constants()
        self._run_early(lambda *_: True)

    def fold_constants(self) -> None:
        """Does the work on constant weights while tracing, so that no run repeats it."""
        constants = (v for v, array in self._known.items() if v.shape and _is_concrete(array))
        if any(constants):  # Numbers alone are quicker to trace than to compile and run.
            with jax.ensure_compile_time_eval():
                self._run_early(
                    lambda node, arrays: node.op in _FOLDS and all(map(_is_concrete, arrays))
                )

    def _run_early(self, suits: Callable[[Node, Iterable[Any]], bool]) -> None:
        left = []
        for node in self._nodes:
            given = {value: self._known[value] for value in node.inputs if value in self._known}
            is_ready = given.keys() >= {*node.inputs} and not node.must_run
            if is_ready and node in self._for_weights and suits(node, given.values()):
                results = graphs.run([node], given, node.outputs)
                self._known.update(zip(node.outputs, results, strict=True))
            else:
                left.append(node)
        self._nodes = left

    def __call__(self, *arguments: Any) -> list[Any]:
        arrays = self._known | dict(zip(self._graph.inputs, arguments, strict=True))
        return graphs.run(self._nodes, arrays, self._graph.end.inputs)


def _rewrite_inside(node: Node) -> None:
    equation = node.equation
    assert equation
    if node.op in _LOOPS_AND_MAPS and (run := _LOOPS_AND_MAPS[node.op](equation)):
        node.run = run
    elif node.op in _HOLDERS:
        params = {name: _with_new_jaxprs(value) for name, value in equation.params.items()}
        if params.get("policy") is jax.checkpoint_policies.dots_saveable:
            params["policy"] = convs_saveable
        node.run = functools.partial(graphs.bind, equation.replace(params=params), node.run.args[1])  # type: ignore[attr-defined]


def _with_new_jaxprs(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_with_new_jaxprs, param))
    if not isinstance(param, (core.Jaxpr, core.ClosedJaxpr)):
        return param
    jaxpr = getattr(param, "jaxpr", param)
    if not _summary(jaxpr)[0]:
        return param
    if param not in _rewritten:  # The same one each time, or jit would compile it again.
        new = jax.make_jaxpr(Program(param))(*(variable.aval for variable in jaxpr.invars))
        is_closed = isinstance(param, core.ClosedJaxpr)
        if len(new.consts) > len(getattr(param, "consts", ())):
            return param
        _rewritten[param] = new if is_closed else new.jaxpr
    return _rewritten[param]


def _fixed(jaxpr: Any, arguments: Sequence[Any]) -> Program:
    program = Program(jaxpr)
    program.fix(arguments)
    return program


def _scan(equation: core.JaxprEqn) -> Callable[..., Any] | None:
    params, body = equation.params, equation.params["jaxpr"].jaxpr
    if (len(body.invars), len(body.outvars)) != (len(equation.invars), len(equation.outvars)):
        return None

    def count_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim != b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carries = len(body.outvars) - count_stacked(equation.outvars, body.outvars)
    consts = len(body.invars) - count_stacked(equation.invars, body.invars) - carries

    def run(*arrays: Any) -> list[Any]:
        program = _fixed(params["jaxpr"], arrays[:consts])

        def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            results = program(*carry, *xs)
            return results[:carries], results[carries:]

        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, xs = list(arrays[consts : consts + carries]), list(arrays[consts + carries :])
        carry, ys = lax.scan(step, carry, xs, **options)
        return [*carry, *ys]

    return run


def _while(equation: core.JaxprEqn) -> Callable[..., Any] | None:
    params = equation.params
    if params["cond_jaxpr"].out_avals[0].ndim:  # Under vmap, each member has its own condition.
        return None
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def run(*arrays: Any) -> list[Any]:
        goes_on = _fixed(params["cond_jaxpr"], arrays[:first])
        step = _fixed(params["body_jaxpr"], arrays[first:last])
        return lax.while_loop(lambda c: goes_on(*c)[0], lambda c: step(*c), list(arrays[last:]))

    return run


def _shard_map(equation: core.JaxprEqn) -> Callable[..., Any]:
    params = equation.params
    return jax.shard_map(
        lambda *arrays: tuple(Program(params["jaxpr"])(*arrays)),
        axis_names=params["newly_manual_axes"],
        **{name: params[name] for name in ("mesh", "in_specs", "out_specs", "check_vma")},
    )


# These are traced again. For loops, that lets the work on the weights move out.
_LOOPS_AND_MAPS = {"scan": _scan, "while": _while, "shard_map": _shard_map}
