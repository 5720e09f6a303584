"""Arrays whose types carry their sharding.

The primitive knows only auto and manual mesh axes, so a call turns explicit ones to auto for its
duration and states the sharding of its result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Spec = tuple[Any, ...]  # The mesh axes over which each axis of an array is sharded.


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
    return function(*jax.tree.map(functools.partial(_on_mesh, mesh), arrays))


def _on_mesh(mesh: Any, array: jax.Array) -> jax.Array:
    """`reshard` would send a plain array's gradient off the mesh, which fails if `vmap` has given
    that a sharded axis. A product leaves it there, and XLA drops the factor."""
    if not jax.typeof(array).sharding.mesh.empty or not jnp.issubdtype(array.dtype, jnp.inexact):
        return array
    return array * lax.full_like(array, 1, shape=(), sharding=jax.NamedSharding(mesh, jax.P()))


def spec_of(array: Any) -> Spec:
    """Of an array, or of its type."""
    aval = array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)
    partitions = tuple(aval.sharding.spec.partitions)
    return partitions + (None,) * (array.ndim - len(partitions))


def result_spec(mesh: Any, x: jax.Array, w: jax.Array, shape: Sequence[int]) -> Spec:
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
    return tuple(spec)
