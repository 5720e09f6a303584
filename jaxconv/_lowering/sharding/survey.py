"""Finds out how XLA would shard a program's convolutions, for `explain` and `autotune`.

The program is compiled with placeholders that only take notes, and XLA is stopped once it has
partitioned them. So nothing is generated or timed, and no other host is waited for.
"""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxconv._core.convolution import Convolution
from jaxconv._lowering.sharding import partitioner, private
from jaxconv._lowering.sharding.partition import Partition
from jaxconv._selection.dispatch import Dispatch

Notes = dict[tuple[Convolution, Dispatch], list[Partition]]

_STOP = "jaxconv_stop"

notes = contextvars.ContextVar[Notes | None]("jaxconv_survey", default=None)


def take(jaxpr: ClosedJaxpr, arrays: Sequence[Any]) -> Notes:
    """The partitions of the calls that the results need. Without real devices there are none."""
    found: Notes = collections.defaultdict(list)
    if not (partitioner.is_available() and _can_stop()):
        return found
    stop = jax.ffi.ffi_call(_STOP, jax.ShapeDtypeStruct((), jnp.int32))
    with contextlib.suppress(RuntimeError, ValueError):
        # Tracing comes first, since anything that it ran would be cached with the placeholders.
        traced = jax.jit(lambda *arrays: stop(*jaxpr_as_fun(jaxpr)(*arrays))).trace(*arrays)
        token = notes.set(found)
        try:
            lowered = traced.lower()
        finally:
            notes.reset(token)
        lowered.compile()
    return found


def note(found: Notes, dispatch: Dispatch, partition: Partition, *_: jax.Array) -> list[jax.Array]:
    """In place of a device's program."""
    found[partition.whole, dispatch].append(partition)
    return [jnp.zeros_like(partition.shard(t)) for t in partition.whole.result_tensors]


@functools.cache
def _can_stop() -> bool:
    def stop(*_: Any) -> None:
        raise RuntimeError("jaxconv has seen all that it needs")

    return private.register_partitioner(_STOP, lambda own, *_: own, stop, lambda *_: None)
