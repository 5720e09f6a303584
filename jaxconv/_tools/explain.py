"""explain(): the convolutions of a function, and what lowering would choose for each."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxconv._core import apart
from jaxconv._core.convolution import Convolution
from jaxconv._frontend import arguments, from_lax
from jaxconv._lowering.sharding import grid, program
from jaxconv._lowering.sharding.deferral import may_be_ours
from jaxconv._lowering.sharding.partition import Partition
from jaxconv._selection import hosts
from jaxconv._selection.choice import choose
from jaxconv._selection.target import Target
from jaxconv._system import cards
from jaxconv._system.settings import keyword
from jaxconv._tools.table import Table
from jaxconv._tools.tracing import Call, avals, trace

_COLLECTIVES = {
    "ppermute": "permute",
    "psum": "all-reduce",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "all-to-all",
}


@dataclasses.dataclass(frozen=True)
class Row:
    """One convolution. On several devices, the shapes are those of one device's part."""

    operation: str
    shapes: str
    options: str
    implementation: str
    kernel: str = ""
    tiling: str = ""
    workspace_bytes: int = 0
    reason: str = ""  # Why XLA runs it or a named implementation would raise, and what runs apart.
    collectives: str = ""


def explain(f: Callable[..., Any], *args: Any, device: str | None = None) -> Table[Row]:
    """Lists the convolutions in `f(*args)`: what would run each, and why. Nothing is run.

    Args:
        f: Any function or model that JAX can trace. Pass `jax.grad(f)` to see the gradients too,
            and `functools.partial(f, **kwargs)` to give it keyword arguments.
        *args: Its arguments. `jax.ShapeDtypeStruct` will do for arrays, among the keywords too.
        device: "cpu", or a GPU such as "h100", "a100" or "b200", to answer for it on any machine.
            By default, the device on which the call would run.
    """
    named = None if device is None else _named_target(device)
    traced = trace(f, args)
    target = named or Target(traced.platform)
    target = dataclasses.replace(target, across_hosts=hosts.may_span_hosts(traced.devices))
    return Table(tuple(row for call in traced.calls for row in _rows(call, target)))


def _named_target(device: Any) -> Target:
    if keyword(str(device)) == "cpu":
        return Target("cpu")
    if card := cards.find(str(device)):
        return Target("cuda", card=card)
    raise ValueError(
        f"device is {device!r}. Use one of {('cpu', *cards.CARDS)}, or None for this one."
    )


def _rows(call: Call | core.JaxprEqn, target: Target) -> Iterator[Row]:
    if not isinstance(call, Call):
        lhs, rhs, result = avals(call)
        shapes = "{} * {} -> {}".format(*map(arguments.shown, (lhs, rhs, result)))
        reason = from_lax.unsupported(rhs.shape, call.params)
        yield Row("lax", shapes, "", "xla", reason=reason or "a call of lax, outside patch()")
        return

    notes, moves = [call.dispatch.note], ""
    if partition := call.ours_to_divide(target):
        notes, moves = [_on_shards(partition), *notes], _collectives(partition)
    elif call.is_spread:
        moves = "not known" if may_be_ours(call.whole, call.dispatch, target) else "XLA's own"
    for part in call.parts(target):
        what = (part.operation.name.lower(), part.signature(), part.options())
        try:
            choice = choose(part, call.dispatch, target)
        except ValueError as error:
            yield Row(*what, "error", reason=str(error))
            continue
        reason = "; ".join(filter(None, [choice.reason, *notes]))
        plan = (choice.kernel, choice.tiling, choice.workspace_bytes)
        yield Row(*what, choice.implementation, *plan, reason=reason, collectives=moves)
        moves = ""  # The phases of a resampling convolution share them.


def _on_shards(partition: Partition) -> str:
    words = apart.words_of(partition.whole, partition.stages)
    return f"with the collectives: {words}" if words else ""


def _collectives(partition: Partition) -> str:
    """XLA's resharding of the operands, and then those of one device's program."""
    whole = partition.whole
    found = [
        f"reshard {tensor}"
        for tensor in whole.main_tensors[:2]
        if partition.given[tensor.like].items() - partition.held(tensor).items()
    ]

    def skip(call: Convolution, *_: jax.Array) -> list[jax.Array]:
        return [jnp.zeros_like(tensor.struct) for tensor in call.result_tensors]

    compute = functools.partial(program.compute, skip, partition)
    shards = map(partition.shard, whole.operand_tensors)
    jaxpr = grid.trace(compute, len(partition.teams.shards), *shards)
    found += [
        f"{_COLLECTIVES[equation.primitive.name]} {arguments.shown(equation.outvars[0].aval)}"
        for equation in jaxpr.eqns
        if equation.primitive.name in _COLLECTIVES
    ]
    counts = collections.Counter(found).items()
    return ", ".join(f"{count} x " * (count > 1) + what for what, count in counts)
