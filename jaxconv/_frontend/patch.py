"""patch() and patch_everywhere(): unedited code's convolutions, each on its own."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from jaxconv._frontend import blocks, explicit_axes, from_lax, marks
from jaxconv._frontend.interception import intercepted, laxs_bind
from jaxconv._lowering import xla
from jaxconv._selection.dispatch import Dispatch


class _Block:
    """What patch() returns. It speaks up if nobody ever uses it."""

    def __init__(self, implementation: str | None) -> None:
        self._implementation, self._is_used = implementation, False
        self._open: list[contextlib.AbstractContextManager[None]] = []

    def __call__(self, function: Any) -> Any:
        self._is_used = True
        return _patched(self._implementation)(function)

    def __enter__(self) -> None:
        self._is_used, context = True, _patched(self._implementation)
        context.__enter__()
        self._open.append(context)

    def __exit__(self, *error: Any) -> None:
        self._open.pop().__exit__(*error)

    def __del__(self) -> None:
        if not self._is_used:
            warnings.warn(
                "jaxconv.patch() did nothing, because it was not entered. Write `with "
                "jaxconv.patch():`, or call jaxconv.patch_everywhere() for the whole process.",
                RuntimeWarning,
                stacklevel=2,
            )


def patch(implementation: str | None = None) -> _Block:
    """Sends the convolutions that this thread calls inside the block to jaxconv.

    It reaches lax, `jnp.convolve`, Flax and Equinox, and their gradients. A function that is
    compiled inside the block is compiled again outside it, and the other way round.

    Blocks may overlap, as in asyncio tasks. The newest one that is open rules the whole thread.

    Args:
        implementation: As in `conv`.
    """
    return _Block(implementation)


def marking(implementation: str | None) -> contextlib.AbstractContextManager[None]:
    """For `optimize`, which has to see lax's equations on explicit mesh axes too."""
    return _patched(implementation, always_marks=True)


@contextlib.contextmanager
def _patched(implementation: str | None, always_marks: bool = False) -> Iterator[None]:
    dispatch = dataclasses.replace(Dispatch.parse(implementation), always_marks=always_marks)
    with intercepted(_bind), blocks.opened(dispatch):
        yield


_everywhere = contextlib.ExitStack()


def patch_everywhere(enabled: bool = True, *, implementation: str | None = None) -> None:
    """Does what `patch` does from now on, in every thread. A `patch` block still rules its own.

    Args:
        enabled: False turns it off again.
        implementation: As in `conv`.
    """
    if not isinstance(enabled, bool):
        raise TypeError(
            f"enabled takes True or False, but is {enabled!r}. Name an implementation by keyword."
        )
    dispatch = Dispatch.parse(implementation)
    with _everywhere.pop_all():  # The old setting ends after the new one has begun.
        if enabled:
            _everywhere.enter_context(intercepted(_bind))
        blocks.set_for_process(dispatch if enabled else None)


def _bind(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    dispatch = blocks.current()
    if dispatch is None or marks.mark_of(params):
        return laxs_bind(lhs, rhs, **params)
    is_unsupported = from_lax.unsupported(rhs.shape, params)
    if dispatch.implementation in (None, "xla") and is_unsupported:
        # Without this, each transformation of lax's primitive would come back here, for ever.
        with xla.redirection(None):
            return laxs_bind(lhs, rhs, **params)
    swap = functools.partial(from_lax.in_place_of, laxs_bind, tuple(params.items()), dispatch)
    asked = params["out_sharding"]
    if explicit_axes.explicit_mesh([lhs, rhs]) or (asked is not None and asked.mesh.explicit_axes):
        # To regroup sharded weights, `optimize` would have to reshape them.
        regroups = params["feature_group_count"] > 1 and any(explicit_axes.spec_of(rhs))
        if not dispatch.always_marks or regroups:
            return swap(lhs, rhs)
    if dispatch.implementation not in (None, "xla"):
        jax.eval_shape(swap, lhs, rhs)  # What it cannot run, it refuses while tracing.
    return marks.bind(dispatch, None, lhs, rhs, **params)
