"""Carries out of a trace what a function has changed in its arguments."""

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

# Traces a function without arguments, and gives its results.
Run = Callable[[Callable[[], Any]], Any]


def carried(run: Run, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`f(*args, **kwargs)`, with its changes to lists, dicts and nnx's objects."""
    if isinstance(f, types.MethodType):
        return carried(run, f.__func__, (f.__self__, *args), kwargs)
    if type(f) is functools.partial:
        return carried(run, f.func, (*f.args, *args), f.keywords | kwargs)
    given = [f, *args, *kwargs.values()]

    def call(own: list[Any]) -> Any:
        return own[0](
            *own[1 : 1 + len(args)], **dict(zip(kwargs, own[1 + len(args) :], strict=True))
        )

    run = functools.partial(_with_containers, run, given)
    if nnx := sys.modules.get("flax.nnx"):
        return _with_nnx_objects(nnx, run, given, call)
    return run(lambda: call(given))


def _slots(value: Any) -> Iterator[tuple[Any, Any]]:
    """The places in lists and dicts that hold something else."""
    if type(value) in (list, tuple, dict):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            if type(value) is not tuple and type(item) not in (list, dict):
                yield value, key
            yield from _slots(item)


def _with_containers(run: Run, given: list[Any], thunk: Callable[[], Any]) -> Any:
    """Such as a list of cached frames, which each layer overwrites."""
    before = {(id(holder), key): holder[key] for holder, key in _slots(given)}
    changed: list[tuple[Any, Any]] = []

    def and_changes() -> tuple[Any, list[Any]]:
        result = thunk()
        changed.extend((h, k) for h, k in _slots(given) if before.get((id(h), k)) is not h[k])
        return result, [holder[key] for holder, key in changed]

    result, values = run(and_changes)
    for (holder, key), value in zip(changed, values, strict=True):
        holder[key] = value
    return result


def _with_nnx_objects(
    nnx: Any, run: Run, given: list[Any], call: Callable[[list[Any]], Any]
) -> Any:
    """They may only be changed in the trace that made them, so that trace gets copies."""

    def is_object(leaf: Any) -> bool:
        return isinstance(leaf, (nnx.Pytree, nnx.Variable))

    def arrays_of(objects: Any) -> dict[Any, list[int]]:
        flat = nnx.to_flat_state(nnx.state(objects))
        return {path: list(map(id, jax.tree.leaves(one))) for path, one in flat}

    objects = {id(one): one for one in jax.tree.leaves(given, is_object) if is_object(one)}
    if not objects:
        return run(lambda: call(given))
    definition, state = nnx.split(objects)

    def on_copies() -> tuple[Any, Any]:
        copies = nnx.merge(definition, state, copy=True)
        before, held = arrays_of(copies), jax.tree.leaves(copies)  # Held, so that no id is reused.

        def with_copies(argument: Any) -> Any:
            if not any(map(is_object, jax.tree.leaves(argument, is_object))):
                return argument
            return jax.tree.map(
                lambda leaf: copies.get(id(leaf), leaf), argument, is_leaf=is_object
            )

        result = call(list(map(with_copies, given)))
        if nnx.graphdef(copies) != definition:
            raise ValueError(
                "f changes an attribute of an nnx object, and optimize can carry only the values "
                "of its Variables. Make the attribute a Variable, or change it outside f."
            )
        after, flat = arrays_of(copies), nnx.to_flat_state(nnx.state(copies))
        del held
        return result, nnx.from_flat_state([(p, one) for p, one in flat if after[p] != before[p]])

    result, changes = run(on_copies)
    nnx.update(objects, changes)
    return result
