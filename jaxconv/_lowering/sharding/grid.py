"""Which device holds which shard, and the collectives between them.

XLA has no named mesh by the time that it partitions a call. So the devices are only numbered, and
every collective lists who takes part.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr

AXIS = "jaxconv_devices"


def trace(function: Callable[..., Any], devices: int, *arrays: Any) -> ClosedJaxpr:
    """A program that each of these devices runs."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.make_jaxpr(function, axis_env=[(AXIS, devices)])(*arrays)


@dataclasses.dataclass(frozen=True)
class Cut:
    """An axis in shards of one length. As in XLA, the last ones may end in arbitrary values."""

    shards: tuple[int, ...]  # The one that each device holds.

    @property
    def count(self) -> int:
        return max(self.shards) + 1

    def length(self, size: int) -> int:
        return -(-size // self.count)

    def divides(self, size: int) -> bool:
        return size % self.count == 0

    def own(self, table: np.ndarray) -> jax.Array:
        """This device's entry, out of one for each shard."""
        if (table == table[0]).all():
            return jnp.asarray(table[0], np.int32)
        shard = jnp.asarray(self.shards, np.int32)[lax.axis_index(AXIS)]
        return jnp.asarray(table, np.int32)[shard]

    def start(self, size: int) -> jax.Array:
        """Where this device's shard begins."""
        return self.own(np.arange(self.count) * self.length(size))


def are_independent(cuts: Iterable[Cut]) -> bool:
    """Whether every combination of their shards is on as many devices as any other."""
    cuts = list(cuts)
    holders = collections.Counter(zip(*(cut.shards for cut in cuts), strict=True))
    return len(holders) == math.prod(cut.count for cut in cuts) and len(set(holders.values())) == 1


@dataclasses.dataclass(frozen=True)
class Grid:
    """Independent cuts. A collective along some joins devices that agree in the others."""

    cuts: tuple[Cut, ...]

    def lines(self, along: Sequence[Cut]) -> list[list[int]]:
        """The devices of each such collective, in the order of their shards."""
        lines: dict[object, dict[tuple[int, ...], int]] = collections.defaultdict(dict)
        replicas: collections.Counter[object] = collections.Counter()
        for device in range(len(self.cuts[0].shards)):
            place = tuple(cut.shards[device] for cut in along)
            others = tuple(cut.shards[device] for cut in self.cuts if cut not in along)
            lines[others, replicas[others, place]][place] = device
            replicas[others, place] += 1
        return [[line[place] for place in sorted(line)] for line in lines.values()]

    def sum(self, array: jax.Array, along: Sequence[Cut]) -> jax.Array:
        return lax.psum(array, AXIS, axis_index_groups=self.lines(along)) if along else array

    def max(self, array: jax.Array, along: Sequence[Cut]) -> jax.Array:
        return lax.pmax(array, AXIS, axis_index_groups=self.lines(along)) if along else array

    def sum_shard(self, array: jax.Array, cut: Cut, axis: int) -> jax.Array:
        """This device's shard of the sum."""
        lines = self.lines([cut])
        return lax.psum_scatter(
            array, AXIS, scatter_dimension=axis, axis_index_groups=lines, tiled=True
        )

    def gather(self, array: jax.Array, cut: Cut, axis: int) -> jax.Array:
        lines = self.lines([cut])
        return lax.all_gather(array, AXIS, axis_index_groups=lines, axis=axis, tiled=True)

    def trade(self, array: jax.Array, cut: Cut, axis: int, other: int) -> jax.Array:
        """Cuts the other axis in place of this one. Some releases of XLA would gather for that."""
        lines = self.lines([cut])
        return lax.all_to_all(array, AXIS, other, axis, axis_index_groups=lines, tiled=True)

    def send(self, array: jax.Array, cut: Cut, moves: Sequence[tuple[int, int]]) -> jax.Array:
        """From the first shard of each move to the second. The others receive zeros."""
        pairs = [(line[sender], line[to]) for line in self.lines([cut]) for sender, to in moves]
        return lax.ppermute(array, AXIS, pairs)
