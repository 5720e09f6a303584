"""Keeps the processes of one job to one program. If theirs differed, the job could hang.

A program that may span them depends on nothing that only one host knows: not on its tuning cache,
its driver or its processor. Lowering never waits for another process, which may not be lowering.
"""

import functools
import json
import warnings
from collections.abc import Mapping

import jax
import numpy as np

from jaxconv._selection import cache
from jaxconv._system import cards, devices

_shared: dict[str, dict[str, cache.Tuned]] | None = None  # For each implementation.


def may_span_hosts(device_count: int) -> bool:
    """Whether a program for this many devices may have other processes in it."""
    return device_count > 1 and jax.distributed.is_initialized() and jax.process_count() > 1


def job_card() -> cards.Card:
    """The job's first GPU, of which JAX tells every process the same."""
    first = jax.devices("cuda")[0]
    architecture = round(10 * float(first.compute_capability))
    return cards.like(first.device_kind, architecture, first.core_count)


def share_tuning() -> None:
    """Gives every process of a `jax.distributed` job the measurements that process 0 has saved.

    Programs that span processes use no others, because the processes must all compile the same
    program. Every process must call this at the same point, as with any collective operation.
    With one process it does nothing.
    """
    from jax.experimental.multihost_utils import broadcast_one_to_all

    global _shared
    if jax.process_count() == 1:
        return
    own = {name: cache.user_entries(name, devices.kind_of(name)) for name in ("cpu", "cuda")}
    text = np.frombuffer(json.dumps(own, default=vars).encode(), np.uint8)
    length = int(broadcast_one_to_all(np.int32(text.size)))
    first = json.loads(bytes(broadcast_one_to_all(np.resize(text, length)).astype(np.uint8)))
    _shared = {
        name: {key: cache.Tuned(**entry) for key, entry in entries.items()}
        for name, entries in first.items()
    }
    jax.clear_caches()  # What is compiled already holds the old choices.


def shared_entries(implementation: str) -> Mapping[str, cache.Tuned]:
    if _shared is not None:
        return _shared.get(implementation, {})
    if cache.user_entries(implementation, devices.kind_of(implementation)):
        warn_of_unshared_tuning()
    return {}


@functools.cache
def warn_of_unshared_tuning() -> None:
    warnings.warn(
        "jaxconv neither tunes a program that spans processes nor reads this host's tuning cache "
        "for it, because they must all compile the same program. Call jaxconv.autotune(f, *args) "
        "in process 0, and then jaxconv.share_tuning() in every process.",
        stacklevel=2,
    )
