"""Halo exchange: each device gets a range of an axis, of which it holds the middle itself.

    shards     |0 1 2 3|4 5 6 7|8 9 . .|      ten positions on three devices
    windows   z 0 1 2 3 4                     z is a zero, or what the pad mode repeats
                      3 4 5 6 7 8
                              7 8 9 z z z

All devices run one program, so what differs between them is looked up in tables. That also covers
uneven shards, pad modes, and halos that reach past the next shard.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._core import boundary
from jaxconv._lowering.sharding.grid import Cut, Grid

_NOWHERE = 2**31 - 1  # Reading there gives zero, and what is added there is dropped.


@dataclasses.dataclass(frozen=True)
class _Route:
    """The rims' positions that travel the same number of shards, which is one collective."""

    moves: list[tuple[int, int]]  # Holder and user. There are none if they are the same.
    rows: np.ndarray  # For each holder: where the positions are in its shard.
    columns: np.ndarray  # For each user: where they go in its rim.


@dataclasses.dataclass(frozen=True)
class Window:
    """`length` positions for each shard of an axis. Its rim is all that lies around its middle."""

    cut: Cut
    size: int
    starts: tuple[int, ...]
    length: int
    mode: str = "constant"
    margins: tuple[int, int] = (0, 0)  # How far the mode fills.
    blank: tuple[int, int] = (0, 0)  # Zeros that come before and after it.

    @staticmethod
    def every(step: int, cut: Cut, size: int, begin: int, end: int) -> "Window":
        return Window(cut, size, tuple(begin + i * step for i in range(cut.count)), end - begin)

    @property
    def shard(self) -> int:
        return self.cut.length(self.size)

    @property
    def offsets(self) -> np.ndarray:
        """Where each window starts, counted from its shard."""
        return np.array(self.starts) - self.shard * np.arange(self.cut.count)

    @property
    def is_the_shard(self) -> bool:
        return self.length == self.shard and not self.offsets.any() and self.blank == (0, 0)

    @property
    def overlaps(self) -> bool:
        return self.mode != "constant" or bool((np.diff(self.starts) < self.length).any())

    @functools.cached_property
    def middle(self) -> tuple[int, int]:
        """The range of the window that every device finds in its own shard."""
        begin = max(0, -self.offsets.min())
        end = min(self.length, self.shard - self.offsets.max(), self.size - max(self.starts))
        return (int(begin), int(end)) if begin < end else (0, 0)

    @functools.cached_property
    def rims(self) -> np.ndarray:
        """Their positions on the axis, for each shard."""
        begin, end = self.middle
        return np.add.outer(self.starts, np.r_[:begin, end : self.length])

    @functools.cached_property
    def routes(self) -> list[_Route]:
        count, (before, after) = self.cut.count, self.margins
        is_filled = (self.rims >= -before) & (self.rims < self.size + after)
        holders, rows = divmod(boundary.repeated(self.rims, self.size, self.mode), self.shard)
        hops = (np.arange(count)[:, None] - holders) % count
        routes = []
        for hop in map(int, np.unique(hops[is_filled])):
            travels = is_filled & (hops == hop)
            tables = np.full((2, count, travels.sum(1).max()), _NOWHERE)
            moves = [((user - hop) % count, user) for user in range(count) if travels[user].any()]
            for holder, user in moves:
                [columns] = travels[user].nonzero()
                tables[0, holder, : len(columns)] = rows[user, columns]
                tables[1, user, : len(columns)] = columns
            routes.append(_Route(moves if hop else [], *tables))
        return routes


def fetch(
    grid: Grid, window: Window, shard: jax.Array, axis: int, state: jax.Array | None = None
) -> jax.Array:
    """This device's window. A `state` holds the positions just before the axis."""
    cut, (begin, end) = window.cut, window.middle
    arrived, places = [], np.full(window.rims.shape, _NOWHERE)
    if state is not None:
        frames = window.rims + state.shape[axis]
        arrived, places = [state], np.where((frames >= 0) & (window.rims < 0), frames, places)
    for route in window.routes:
        users, slots = (route.columns != _NOWHERE).nonzero()
        places[users, route.columns[users, slots]] = slots + sum(a.shape[axis] for a in arrived)
        rows = _take(shard, cut.own(route.rows), axis)
        arrived.append(grid.send(rows, cut, route.moves) if route.moves else rows)
    rim = _take(lax.concatenate(arrived, axis) if arrived else shard, cut.own(places), axis)
    head, tail = jnp.split(rim, [begin], axis)
    middle = lax.dynamic_slice_in_dim(shard, cut.own(window.offsets + begin), end - begin, axis)
    return _padded(lax.concatenate([head, middle, tail], axis), window.blank, axis)


def put_back(grid: Grid, window: Window, array: jax.Array, axis: int) -> jax.Array:
    """The transpose of `fetch`: adds each position of the windows to the shard that holds it."""
    cut, (begin, end) = window.cut, window.middle
    array = _padded(array, (-window.blank[0], -window.blank[1]), axis)
    head, middle, tail = jnp.split(array, [begin, end], axis)
    shard = jnp.zeros((*array.shape[:axis], window.shard, *array.shape[axis + 1 :]), array.dtype)
    shard = lax.dynamic_update_slice_in_dim(shard, middle, cut.own(window.offsets + begin), axis)
    for route in window.routes:
        rows = _take(lax.concatenate([head, tail], axis), cut.own(route.columns), axis)
        if route.moves:
            rows = grid.send(rows, cut, [(user, holder) for holder, user in route.moves])
        shard = shard.at[(slice(None),) * axis + (cut.own(route.rows),)].add(rows, mode="drop")
    return shard


def _take(array: jax.Array, rows: jax.Array, axis: int) -> jax.Array:
    return jnp.take(array, rows, axis, mode="fill", fill_value=0)


def _padded(array: jax.Array, widths: tuple[int, int], axis: int) -> jax.Array:
    config = [(*widths, 0) if other == axis else (0, 0, 0) for other in range(array.ndim)]
    return lax.pad(array, jnp.zeros((), array.dtype), config) if any(widths) else array
