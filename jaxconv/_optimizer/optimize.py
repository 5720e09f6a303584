"""optimize(): traces a function, and runs its rewritten jaxpr instead."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._frontend.patch import marking
from jaxconv._optimizer import state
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

    def optimized(*args: Any, **kwargs: Any) -> Any:
        linen = sys.modules.get("flax.linen")
        if linen and args and isinstance(args[0], linen.Module) and _is_initializing(args[0]):
            return f(*args, **kwargs)  # A method that makes parameters, which no trace may hold.
        return state.carried(functools.partial(_run, implementation), f, args, kwargs)

    return functools.update_wrapper(optimized, f, updated=["__dict__"] * inspect.isfunction(f))


def _is_initializing(module: Any) -> bool:
    return module.scope is not None and module.is_initializing()


def _run(implementation: str | None, thunk: Callable[[], Any]) -> Any:
    """The arguments are simply closed over, so what is not an array stays what it is."""
    forms: list[Any] = []

    def arrays() -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(thunk())
        others = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.Array)}
        for leaf in others.values():
            _refuse_hidden_arrays(leaf)
        forms.append((structure, others))
        return [leaf for i, leaf in enumerate(leaves) if i not in others]

    is_staged = isinstance(lax.iota("int32", 1), jax.core.Tracer)
    with marking(implementation):
        program = Program(jax.make_jaxpr(arrays)(), is_staged)
        if is_staged:
            program.fold_constants()
        results = map(jnp.asarray, program())
    [(structure, others)] = forms
    leaves = [others[i] if i in others else next(results) for i in range(structure.num_leaves)]
    return jax.tree.unflatten(structure, leaves)


def _refuse_hidden_arrays(leaf: Any) -> None:
    fields = getattr(leaf, "__dict__", {})
    if any(isinstance(inner, jax.core.Tracer) for inner in jax.tree.leaves(list(fields.values()))):
        raise TypeError(
            f"f returns a {type(leaf).__name__}, which holds arrays but is no pytree. Register it, "
            "as with jax.tree_util.register_dataclass, or return the arrays."
        )
