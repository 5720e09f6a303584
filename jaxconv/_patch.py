"""patch(): catches convolutions where every library's path ends, at lax's primitive."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core.primitives import conv_general_dilated_p as lax_conv_p

from jaxconv import _drop_in, _xla
from jaxconv._selection import Dispatch

_lock = threading.Lock()
_open_blocks = 0


@contextlib.contextmanager
def patch(implementation: str | None = None) -> Iterator[None]:
    """Sends the convolutions that this thread calls inside the block to jaxconv.

    It reaches lax, `jnp.convolve`, Flax and Equinox, and their gradients. A function that is
    compiled inside the block is compiled again outside it, and the other way round.

    Args:
        implementation: As in `conv`.
    """
    dispatch = Dispatch.parse(implementation)
    with _intercepted(), _xla.redirection(dispatch):
        yield


@contextlib.contextmanager
def _intercepted() -> Iterator[None]:
    """Shadows the primitive's `bind` for as long as any thread is inside a block."""
    global _open_blocks
    with _lock:
        _open_blocks += 1
        vars(lax_conv_p)["bind"] = _bind
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0:
                del vars(lax_conv_p)["bind"]


def _bind(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    dispatch = _xla.redirection.value
    if dispatch is None:
        return _laxs_bind(lhs, rhs, **params)
    if dispatch.implementation in (None, "xla") and _drop_in.unsupported(rhs.shape, params):
        # Without this, each transformation of lax's primitive would come back here, for ever.
        with _xla.redirection(None):
            return _laxs_bind(lhs, rhs, **params)
    return _drop_in.in_place_of(_laxs_bind, tuple(params.items()), dispatch, lhs, rhs)


def _laxs_bind(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    return type(lax_conv_p).bind(lax_conv_p, lhs, rhs, **params)
