"""Which patch() block rules a thread: the newest one that is still open.

JAX's contexts put back the value that they found, which is right only if they nest. Blocks in
asyncio tasks and generators end in any order, and even on another thread.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator

import jax

from jaxconv._lowering import xla
from jaxconv._selection.dispatch import Dispatch

# Reentrant, because the garbage collector may end a generator's block at any moment.
_lock = threading.RLock()
_local = threading.local()


@dataclasses.dataclass
class _Setting:
    """The value of `xla.redirection`, and so a part of jit's cache key."""

    dispatch: Dispatch | None

    def __hash__(self) -> int:
        return 0  # `dispatch` may change while a cache holds this.


class _Blocks:
    """The open blocks of one thread."""

    def __init__(self) -> None:
        self.open: dict[object, Dispatch] = {}
        self.setting = _Setting(None)
        self._context = contextlib.ExitStack()

    @property
    def newest(self) -> Dispatch | None:
        return next(reversed(self.open.values()), None)

    def replace_setting(self) -> None:
        """Only the thread itself can do this."""
        self._context.close()
        self.setting = _Setting(self.newest)
        if self.open:
            self._context.enter_context(xla.redirection(self.setting))


def current() -> Dispatch | None:
    setting = xla.redirection.value
    return None if setting is None else setting.dispatch


def set_for_process(dispatch: Dispatch | None) -> None:
    """For the threads that have no block open."""
    xla.redirection.set_global(None if dispatch is None else _Setting(dispatch))


@contextlib.contextmanager
def opened(dispatch: Dispatch) -> Iterator[None]:
    blocks, block = vars(_local).setdefault("blocks", _Blocks()), object()
    with _lock:
        blocks.open[block] = dispatch
        blocks.replace_setting()
    try:
        yield
    finally:
        with _lock:
            del blocks.open[block]
            is_stale = False
            if xla.redirection.value is blocks.setting:
                blocks.replace_setting()
            else:
                # The setting is another thread's, or suspended, so it can only change in place.
                is_stale = blocks.setting.dispatch != blocks.newest
                blocks.setting.dispatch = blocks.newest
        if is_stale:
            jax.clear_caches()
