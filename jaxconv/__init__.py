"""Fast, readable convolution kernels for JAX."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

# Python started in a checkout finds this folder first, and the extension is in the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxconv import _custom_call
from jaxconv._api import conv, conv_transpose
from jaxconv._custom_call import DISABLED_SAFETY_CHECKS
from jaxconv._drop_in import conv_general_dilated
from jaxconv._explain import explain
from jaxconv._params import ConvolutionParams, Operation
from jaxconv._patch import patch
from jaxconv._primitive import convs_saveable
from jaxconv._schemes import TilingScheme
from jaxconv._tuning.autotune import autotune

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
]

if TYPE_CHECKING:
    from jaxconv import linen as linen
    from jaxconv import nnx as nnx
else:

    def __getattr__(name: str) -> Any:
        # These import Flax, which is optional and slow to load.
        if name in ("linen", "nnx"):
            return importlib.import_module(f"jaxconv.{name}")
        raise AttributeError(f"module 'jaxconv' has no attribute {name!r}")


# Now, so that an exported program can be loaded without a call of ours.
_custom_call.register_handlers()
