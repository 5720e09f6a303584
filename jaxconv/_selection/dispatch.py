"""What the caller asks for: an implementation, and perhaps a tiling."""

import dataclasses
from typing import Any

from jaxconv._core.schemes import TilingScheme, retired
from jaxconv._selection.support import MAX_SIZE
from jaxconv._system import settings
from jaxconv._system.settings import IMPLEMENTATIONS


@dataclasses.dataclass(frozen=True)
class Dispatch:
    """What the caller asked for."""

    implementation: str | None = None
    tiling: TilingScheme | None = None
    always_marks: bool = False  # Under `optimize`: see _frontend/patch.py.
    note: str = ""  # For `explain`: what the caller has left outside the call, and why.

    @staticmethod
    def parse(implementation: Any, tiling: Any = None) -> "Dispatch":
        if implementation is None:
            implementation = settings.implementation()
        elif not isinstance(implementation, str) or implementation not in IMPLEMENTATIONS:
            raise ValueError(
                f"implementation is {implementation!r}. Use one of {IMPLEMENTATIONS}, or leave it "
                "unset to let jaxconv choose."
            )
        if tiling is None:
            return Dispatch(implementation)
        _check_tiling(tiling, implementation)
        return Dispatch(implementation or "cuda", tiling)


def _check_tiling(tiling: Any, implementation: str | None) -> None:
    advice = "Take one from jaxconv.TilingScheme.compiled(), or pass None."
    if not isinstance(tiling, TilingScheme):
        raise TypeError(f"tiling must be a TilingScheme, but is {tiling!r}. {advice}")
    if dataclasses.replace(tiling, split_k=None) not in (*TilingScheme.compiled(), *retired()):
        raise ValueError(f"tiling is {tiling!r}, for which no kernel was compiled. {advice}")
    split = tiling.split_k
    if split is not None and not (hasattr(split, "__index__") and 1 <= split <= MAX_SIZE):
        raise ValueError(f"tiling has split_k={split!r}. Use a positive integer, or None.")
    if implementation in ("cpu", "xla"):
        raise ValueError(
            f"tiling is {tiling.name}, a CUDA kernel, but implementation is {implementation!r}. "
            'Use "cuda" or "simulator", or drop the tiling.'
        )
