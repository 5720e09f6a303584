"""Arrays whose types carry their sharding.

The primitive knows only auto and manual mesh axes, so a call turns explicit ones to auto for its
duration and states the sharding of its result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def explicit_mesh(arrays: Sequence[Any]) -> Any:
    """The mesh of these arrays, or of the context, if it has explicit axes."""
    meshes = [jax.typeof(array).sharding.mesh for array in arrays]
    return next((m for m in (jax.sharding.get_abstract_mesh(), *meshes) if m.explicit_axes), None)


def on_auto_axes(function: Callable[..., Any], arrays: Sequence[Any], shardings: Any) -> Any:
    mesh = jax.tree.leaves(shardings)[0].mesh
    function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    if mesh.manual_axes:
        # shard_map forgets that a residual was on auto axes, so only the inputs may be saved.
        function = jax.checkpoint(function, prevent_cse=False)
    return function(*arrays)


def spec_of(array: Any) -> tuple[Any, ...]:
    """The mesh axes over which each axis of an array is sharded."""
    partitions = tuple(jax.typeof(array).sharding.spec.partitions)
    return partitions + (None,) * (array.ndim - len(partitions))


def result_sharding(mesh: Any, x: jax.Array, w: jax.Array, shape: Sequence[int]) -> NamedSharding:
    """The batch and image as in x, and the channels as in w, where that is possible."""
    spec: list[Any] = []
    taken: set[Any] = set()
    for size, entry in zip(shape, (*spec_of(x)[:-1], spec_of(w)[-1]), strict=True):
        axes = set(jax.tree.leaves(entry))
        devices = 1
        for axis in axes:
            devices *= mesh.shape[axis]
        fits = not axes & taken and size % devices == 0
        spec.append(entry if fits else None)
        taken |= axes if fits else set()
    return NamedSharding(mesh, PartitionSpec(*spec))
