"""patch(): catches convolutions where every library's path ends, at lax's primitive."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core.primitives import conv_general_dilated_p as lax_conv_p

from jaxconv import _xla
from jaxconv._drop_in import conv_general_dilated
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
        return type(lax_conv_p).bind(lax_conv_p, lhs, rhs, **params)
    # The primitive's parameters are the function's arguments.
    return conv_general_dilated(lhs, rhs, **params, implementation=dispatch.implementation)
