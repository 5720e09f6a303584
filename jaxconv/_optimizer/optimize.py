"""optimize(): traces a function, and runs its rewritten jaxpr instead."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._frontend.patch import marking
from jaxconv._optimizer.programs import Program
from jaxconv._selection.dispatch import Dispatch


def optimize(f: Callable[..., Any] | None = None, *, implementation: str | None = None) -> Any:
    """Returns `f` with the work around each convolution fused into jaxconv's kernels.

    That is padding, nearest upsampling, bias, scale, residuals, activations, and batch, group,
    instance and RMS norms. Only the rounding changes. `explain` shows what each call took in.

    `f` must be one that `jax.jit` could trace, but any of its arguments may be static. Apply `jit`
    and `grad` to the result. Without `f`, this gives a decorator.

    Args:
        implementation: As in `conv`.
    """
    Dispatch.parse(implementation)
    if f is None:
        return functools.partial(optimize, implementation=implementation)
    if not callable(f):
        raise TypeError(
            f"f must be a function or a model that can be called, but is {f!r:.200}. For a linen "
            "module, pass its `apply`; name an implementation by keyword."
        )

    @functools.wraps(f, updated=())
    def optimized(*args: Any, **kwargs: Any) -> Any:
        run = functools.partial(_run, implementation)
        if nnx := sys.modules.get("flax.nnx"):
            return _with_nnx_state(nnx, run, f, args, kwargs)
        return run(lambda: f(*args, **kwargs))

    return optimized


def _run(implementation: str | None, thunk: Callable[[], Any]) -> Any:
    """The arguments are simply closed over, so what is not an array stays what it is."""
    leaves: list[Any] = []
    structures = []

    def arrays() -> list[jax.Array]:
        found, structure = jax.tree.flatten(thunk())
        leaves.extend(found)
        structures.append(structure)
        return [leaf for leaf in found if isinstance(leaf, jax.Array)]

    is_staged = isinstance(lax.iota("int32", 1), jax.core.Tracer)
    with marking(implementation):
        program = Program(jax.make_jaxpr(arrays)(), is_staged)
        if is_staged:
            program.fold_constants()
        results = iter(program())
    found = [jnp.asarray(next(results)) if isinstance(leaf, jax.Array) else leaf for leaf in leaves]
    return jax.tree.unflatten(structures[0], found)


def _with_nnx_state(nnx: Any, run: Any, f: Any, args: Any, kwargs: Any) -> Any:
    """nnx's objects may only be changed in the trace that made them, so that trace gets copies."""

    def is_object(leaf: Any) -> bool:
        return isinstance(leaf, (nnx.Pytree, nnx.Variable))

    call: Any = f
    if isinstance(f, types.MethodType):
        call, args = f.__func__, (f.__self__, *args)
    elif type(f) is functools.partial:
        return _with_nnx_state(nnx, run, f.func, (*f.args, *args), f.keywords | kwargs)
    leaves, structure = jax.tree.flatten((call, args, kwargs), is_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_object(leaf)}
    if not objects:
        return run(lambda: call(*args, **kwargs))
    definition, state = nnx.split(objects)

    def on_copies() -> tuple[Any, Any]:
        copies = nnx.merge(definition, state, copy=True)
        before = {path: jax.tree.leaves(one) for path, one in nnx.to_flat_state(nnx.state(copies))}
        g, own, keywords = jax.tree.unflatten(
            structure, [copies.get(*pair) for pair in enumerate(leaves)]
        )
        result = g(*own, **keywords)
        changed = [
            (path, one)
            for path, one in nnx.to_flat_state(nnx.state(copies))
            if list(map(id, jax.tree.leaves(one))) != list(map(id, before.get(path, ())))
        ]
        return result, nnx.from_flat_state(changed)

    result, changes = run(on_copies)
    nnx.update(objects, changes)
    return result
