"""Catches convolutions where every library's path ends: at the `bind` of lax's primitive."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core.primitives import conv_general_dilated_p as lax_conv_p

Bind = Callable[..., jax.Array]

# Reentrant, because the garbage collector may end a generator's block at any moment.
_lock = threading.RLock()
_users: list[Bind | None] = []
_found_bind: Bind | None = None
_next_bind = contextvars.ContextVar[Bind | None]("jaxconv_next_bind", default=None)


@contextlib.contextmanager
def intercepted(bind: Bind | None = None) -> Iterator[None]:
    """Shadows the primitive's `bind` for as long as any thread is inside such a block."""
    global _found_bind
    with _lock:
        _users.append(bind)
        if len(_users) == 1:
            _found_bind = vars(lax_conv_p).get("bind")
            vars(lax_conv_p)["bind"] = _bind
    try:
        yield
    finally:
        with _lock:
            _users.remove(bind)
            if not _users:
                del vars(lax_conv_p)["bind"]
                if _found_bind is not None:
                    vars(lax_conv_p)["bind"] = _found_bind


@contextlib.contextmanager
def next_convolution(bind: Bind) -> Iterator[None]:
    """Hands the block's first convolution to `bind`. It must not be in a jitted function."""
    token = _next_bind.set(bind)
    try:
        with intercepted():
            yield
    finally:
        _next_bind.reset(token)


def has_foreign_bind() -> bool:
    """Whether another library shadows the primitive's `bind`, as we do."""
    return vars(lax_conv_p).get("bind", _bind) is not _bind


def _bind(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    if (bind := _next_bind.get()) is not None:
        _next_bind.set(None)
    return (bind or next(filter(None, _users[:]), laxs_bind))(lhs, rhs, **params)


def laxs_bind(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    return type(lax_conv_p).bind(lax_conv_p, lhs, rhs, **params)
