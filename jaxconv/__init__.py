"""Fast, readable convolution kernels for JAX."""

import importlib
import pkgutil
import sys
from typing import TYPE_CHECKING, Any

# Python started in a checkout finds this folder first, and the extension is in the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxconv._core.params import ConvolutionParams, Operation
from jaxconv._core.schemes import TilingScheme
from jaxconv._lowering import custom_call as _custom_call
from jaxconv._lowering import xla as _xla  # noqa: F401  # Makes a jit context, before threads run.
from jaxconv._lowering.custom_call import DISABLED_SAFETY_CHECKS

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
    "optimize",
    "patch",
    "patch_everywhere",
    "share_tuning",
]

# These load on first use: jax.extend is slow to import, and Flax is optional too.
_LAZY = {
    "autotune": "_tools.autotune",
    "conv": "_frontend.api",
    "conv_general_dilated": "_frontend.drop_in",
    "conv_transpose": "_frontend.api",
    "convs_saveable": "_primitives.primitive",
    "explain": "_tools.explain",
    "optimize": "_optimizer.optimize",
    "patch": "_frontend.patch",
    "patch_everywhere": "_frontend.patch",
    "share_tuning": "_selection.hosts",
}

if TYPE_CHECKING:
    from jaxconv import linen as linen
    from jaxconv import nnx as nnx
    from jaxconv._frontend.api import conv, conv_transpose
    from jaxconv._frontend.drop_in import conv_general_dilated
    from jaxconv._frontend.patch import patch, patch_everywhere
    from jaxconv._optimizer.optimize import optimize
    from jaxconv._primitives.primitive import convs_saveable
    from jaxconv._selection.hosts import share_tuning
    from jaxconv._tools.autotune import autotune
    from jaxconv._tools.explain import explain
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


# Pickles made by the first release look for the public names in these modules.
_FORMER = "_api _drop_in _explain _hosts _params _patch _primitive _schemes _tuning.autotune"
sys.modules.update({f"jaxconv.{name}": sys.modules[__name__] for name in _FORMER.split()})

# Now, so that an exported program can be loaded without a call of ours.
_custom_call.register_handlers()
