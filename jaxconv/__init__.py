"""Fast, readable convolution kernels for JAX."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# Python started in a checkout finds this folder first, and the extension is in the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxconv import (
    _custom_call,
    _xla,  # noqa: F401  # It makes a jit context, which is not safe once threads run.
)
from jaxconv._custom_call import DISABLED_SAFETY_CHECKS
from jaxconv._params import ConvolutionParams, Operation
from jaxconv._schemes import TilingScheme

__all__ = [
    "DISABLED_SAFETY_CHECKS",
    "ConvolutionParams",
    "Operation",
    "TilingScheme",
    "autotune",
    "conv",
    "conv_general_dilated",
    "conv_transpose",
    "convs_saveable",
    "explain",
    "patch",
    "share_tuning",
]

# These load on first use: jax.extend is slow to import, and Flax is optional too.
_LAZY = {
    "autotune": "_tuning.autotune",
    "conv": "_api",
    "conv_general_dilated": "_drop_in",
    "conv_transpose": "_api",
    "convs_saveable": "_primitive",
    "explain": "_explain",
    "patch": "_patch",
    "share_tuning": "_hosts",
}

if TYPE_CHECKING:
    from jaxconv import linen as linen
    from jaxconv import nnx as nnx
    from jaxconv._api import conv, conv_transpose
    from jaxconv._drop_in import conv_general_dilated
    from jaxconv._explain import explain
    from jaxconv._hosts import share_tuning
    from jaxconv._patch import patch
    from jaxconv._primitive import convs_saveable
    from jaxconv._tuning.autotune import autotune
else:

    def __getattr__(name: str) -> Any:
        if name in ("linen", "nnx"):
            return importlib.import_module(f"jaxconv.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'jaxconv' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"jaxconv.{_LAZY[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY})


# Now, so that an exported program can be loaded without a call of ours.
_custom_call.register_handlers()
