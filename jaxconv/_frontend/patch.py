"""patch(): catches convolutions where every library's path ends, at lax's primitive."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core.primitives import conv_general_dilated_p as lax_conv_p

from jaxconv._frontend import blocks, from_lax
from jaxconv._lowering import xla
from jaxconv._selection.dispatch import Dispatch

Bind = Callable[..., jax.Array]

# Reentrant, because the garbage collector may end a generator's block at any moment.
_lock = threading.RLock()
_users = 0
_found_bind: Bind | None = None
_next_bind = contextvars.ContextVar[Bind | None]("jaxconv_next_bind", default=None)


@contextlib.contextmanager
def patch(implementation: str | None = None) -> Iterator[None]:
    """Sends the convolutions that this thread calls inside the block to jaxconv.

    It reaches lax, `jnp.convolve`, Flax and Equinox, and their gradients. A function that is
    compiled inside the block is compiled again outside it, and the other way round.

    Blocks may overlap, as in asyncio tasks. The newest one that is open rules the whole thread.

    Args:
        implementation: As in `conv`.
    """
    dispatch = Dispatch.parse(implementation)
    with _intercepted(), blocks.opened(dispatch):
        yield


@contextlib.contextmanager
def next_convolution(bind: Bind) -> Iterator[None]:
    """Hands the block's first convolution to `bind`. It must not be in a jitted function."""
    token = _next_bind.set(bind)
    try:
        with _intercepted():
            yield
    finally:
        _next_bind.reset(token)


def has_foreign_bind() -> bool:
    """Whether another library shadows the primitive's `bind`, as we do."""
    return vars(lax_conv_p).get("bind", _bind) is not _bind


@contextlib.contextmanager
def _intercepted() -> Iterator[None]:
    """Shadows the primitive's `bind` for as long as any thread is inside a block."""
    global _users, _found_bind
    with _lock:
        _users += 1
        if _users == 1:
            _found_bind = vars(lax_conv_p).get("bind")
            vars(lax_conv_p)["bind"] = _bind
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0:
                del vars(lax_conv_p)["bind"]
                if _found_bind is not None:
                    vars(lax_conv_p)["bind"] = _found_bind


def _bind(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    if (bind := _next_bind.get()) is not None:
        _next_bind.set(None)
        return bind(lhs, rhs, **params)
    dispatch = blocks.current()
    if dispatch is None:
        return _laxs_bind(lhs, rhs, **params)
    if dispatch.implementation in (None, "xla") and from_lax.unsupported(rhs.shape, params):
        # Without this, each transformation of lax's primitive would come back here, for ever.
        with xla.redirection(None):
            return _laxs_bind(lhs, rhs, **params)
    return from_lax.in_place_of(_laxs_bind, tuple(params.items()), dispatch, lhs, rhs)


def _laxs_bind(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    return type(lax_conv_p).bind(lax_conv_p, lhs, rhs, **params)
