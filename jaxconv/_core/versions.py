"""The versions of the custom call. Exported programs hold them, so none ever changes its meaning.

Lowering emits the oldest that can carry a convolution, which the most releases can then run.
"""

from typing import Any, Protocol

import numpy as np

from jaxconv import _native
from jaxconv._core.convolution import Convolution


class Version(Protocol):
    @property
    def name(self) -> str: ...

    def carries(self, convolution: Convolution) -> bool: ...

    def attributes(self, convolution: Convolution, scheme: str, split_k: int) -> dict[str, Any]: ...


class V1:
    """The call that ffi/core/call_v1.h describes."""

    name = "v1"

    def carries(self, convolution: Convolution) -> bool:
        is_newer = convolution.reassociates or convolution.is_quantised
        return convolution.fusion.is_basic and not is_newer

    def attributes(
        self, convolution: Convolution, scheme: str = "", split_k: int = 0
    ) -> dict[str, Any]:
        fusion = convolution.fusion
        return {
            "params": {name: np.int64(value) for name, value in convolution.geometry().items()},
            "options": {
                "has_bias": np.int64(fusion.bias_dtype is not None),
                "has_residual": np.int64(fusion.residual),
                "activation": np.int64(_native.activation_number(fusion.activation)),
                "scheme": scheme,
                "split_k": np.int64(split_k),
            },
        }


class V2:
    """The call that ffi/core/call_v2.h describes."""

    name = "v2"

    def carries(self, convolution: Convolution) -> bool:
        return True

    def attributes(
        self, convolution: Convolution, scheme: str = "", split_k: int = 0
    ) -> dict[str, Any]:
        floats = ("slopes", "epsilon")
        return {
            "params": {name: np.int64(value) for name, value in convolution.geometry().items()},
            "steps": {
                name: np.float32(value) if name in floats else np.int64(value)
                for name, value in convolution.steps().items()
            },
            "options": {
                "scheme": scheme,
                "split_k": np.int64(split_k),
                "reassociates": np.int64(convolution.reassociates),
            },
        }


VERSIONS: list[Version] = [V1(), V2()]  # The oldest first.


def oldest_version_for(convolution: Convolution) -> Version:
    return next(version for version in VERSIONS if version.carries(convolution))


def target_name(implementation: str, version: Version) -> str:
    """Under which XLA knows the handler."""
    return f"jaxconv_{implementation}_{version.name}"


def targets() -> dict[str, str]:
    """The implementation behind each name that a call may have, in any build."""
    implementations = ("cpu", "cuda", "simulator")
    return {target_name(name, version): name for version in VERSIONS for name in implementations}
