"""Between XLA's shardings of a placeholder's arrays and our cuts of a call's tensors.

They differ in two ways. Inside a shard_map, XLA numbers only the devices of one team. And a batch
into which vmap has folded other axes is unfolded again, so that any of them can be sharded.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib import xla_client

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Sizes
from jaxconv._core.tensors import Tensor
from jaxconv._lowering.sharding.grid import Cut
from jaxconv._lowering.sharding.partition import Layout, cuttable_axes, roles
from jaxconv._lowering.sharding.rule import Axes

HloSharding = Any


def axes_of(call: Convolution, tensor: Tensor) -> Axes:
    """As the placeholder has it."""
    named = {i: roles(call)[tensor.like][axis] for i, axis in cuttable_axes(tensor).items()}
    axes = [(named.get(i, ""), size) for i, size in enumerate(tensor.shape)]
    if _further_axes(call, tensor):
        axes[:1] = [(f"batch {i}", size) for i, size in enumerate(call.batch_axes)]
    return axes


def _further_axes(call: Convolution, tensor: Tensor) -> int:
    return len(call.batch_axes[1:]) if tensor.has_batch else 0


class Translation:
    def __init__(self, call: Convolution, teams: np.ndarray, numbers: Sequence[int]) -> None:
        """`numbers` are XLA's, for the devices in each row of `teams`."""
        self._call, self._devices = call, teams[:, np.argsort(numbers)]
        self._unfolded: dict[Cut, Layout] = {}
        self.teams = self._cut(np.arange(len(teams))[:, None])

    def layout(self, tensor: Tensor, sharding: HloSharding | None) -> Layout:
        if sharding is None or not sharding.is_tiled():
            return {}
        counts, more = sharding.tile_assignment_dimensions(), _further_axes(self._call, tensor)
        places = np.unravel_index(np.argsort(sharding.tile_assignment_devices()), counts)
        cuts = {i: self._cut(places[i]) for i in range(len(tensor.shape) + more) if counts[i] > 1}
        layout = {i - more: cut for i, cut in cuts.items() if i > more or not more}
        # Each device's images are one batch, in whatever order.
        sizes = enumerate(self._call.batch_axes if more else ())
        if parts := {i: cuts[i] for i, size in sizes if i in cuts and cuts[i].divides(size)}:
            shards = np.ravel_multi_index([places[i] for i in parts], [counts[i] for i in parts])
            layout[0] = self._cut(shards)
            self._unfolded.setdefault(layout[0], parts)
        return layout

    def sharding(self, tensor: Tensor, layout: Layout) -> HloSharding:
        if not layout:
            return xla_client.HloSharding.replicate()
        cuts, rank = self._cuts(tensor, layout), len(axes_of(self._call, tensor))
        places = [np.array(cuts[axis].shards)[self._devices[0]] for axis in sorted(cuts)]
        counts = [cuts[axis].count if axis in cuts else 1 for axis in range(rank)]
        tiles = np.lexsort(places[::-1]).astype(np.int64).reshape(*counts, -1)
        if tiles.shape[-1] == 1:
            return xla_client.HloSharding.subgroup_with_device_ordering(tiles[..., 0])
        replicas = [xla_client.OpSharding.Type.REPLICATED]
        return xla_client.HloSharding.subgroup_with_device_ordering(tiles, replicas)

    def shard_shape(self, tensor: Tensor, layout: Layout) -> Sizes:
        cuts, axes = self._cuts(tensor, layout), enumerate(axes_of(self._call, tensor))
        return tuple(cuts[i].length(size) if i in cuts else size for i, (_, size) in axes)

    def _cuts(self, tensor: Tensor, layout: Layout) -> Layout:
        if not (more := _further_axes(self._call, tensor)):
            return layout
        others = {axis + more: cut for axis, cut in layout.items() if axis}
        return {**self._unfolded[layout[0]], **others} if 0 in layout else others

    def _cut(self, shards: Any) -> Cut:
        by_device = np.empty(self._devices.size, int)
        by_device[self._devices] = shards
        return Cut(tuple(by_device.tolist()))
