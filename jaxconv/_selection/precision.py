"""When a GPU must multiply all the bits of float32, which most CUDA kernels round to tf32."""

import math
from collections.abc import Mapping
from typing import Any

from jax import lax

from jaxconv import _native
from jaxconv._core.convolution import Convolution
from jaxconv._system import settings

_CUDA_CORES = 128  # Of one of Hopper's multiprocessors.
# Over their peak, which no direct convolution reaches. Winograd's algorithm may come near this.
_CLEAR_GAIN = 1.4


def multiplies_float32(convolution: Convolution) -> bool:
    dtypes = convolution.lhs_dtype.name, convolution.rhs_dtype.name
    return "float32" in dtypes and not convolution.fusion.input_quantum


def tf32_ban(convolution: Convolution) -> str | None:
    """How the user has ruled out tf32, if so."""
    if not multiplies_float32(convolution):
        return None
    if lax.Precision.HIGHEST in convolution.precision:
        return "the precision is above tf32"
    return "NVIDIA_TF32_OVERRIDE=0 forbids tf32" if settings.tf32_is_off() else None


def filters_signals(convolution: Convolution) -> bool:
    """float32 with one channel in and out of each group. Tensor cores gain nothing there."""
    one_to_one = convolution.w_shape[-2:] == (1, convolution.params.groups)
    return one_to_one and multiplies_float32(convolution)


def needs_float32(convolution: Convolution) -> bool:
    return filters_signals(convolution) or tf32_ban(convolution) is not None


def at_needed_precision(convolution: Convolution) -> Convolution:
    """For XLA on a GPU, which would otherwise be free to use tf32."""
    if needs_float32(convolution):
        return convolution.replace(precision=(lax.Precision.HIGHEST,) * 2)
    return convolution


def any_scheme(convolution: Convolution) -> str:
    """What stands for a scheme where the selector may choose: only this unlocks the tf32x3 ones."""
    return _native.cuda.FULL_FLOAT32 if tf32_ban(convolution) else ""


def precise_plans(
    convolution: Convolution, device: Any, scheme: str = "", split_k: int = 0, insist: bool = False
) -> list[dict[str, Any]]:
    """The legal plans that are precise enough, the fastest first. Raises ValueError if none is.

    A caller who insists on our kernels gets tf32 rather than an error, unless it is ruled out.
    """
    asked = scheme or any_scheme(convolution)
    plans = _native.cuda.plans(convolution.problem(), device, asked, split_k)
    if not needs_float32(convolution):
        return plans
    if exact := [plan for plan in plans if plan["keeps_float32"]]:
        return exact
    if ban := tf32_ban(convolution):
        raise ValueError(f"{ban}, but the tiling {scheme} rounds float32 to tf32")
    if not insist:
        raise ValueError("the kernels that take this filter would round it to tf32")
    return plans


def slowness(convolution: Convolution, plan: Mapping[str, Any], device: Any) -> str | None:
    """Why `None` leaves to XLA what a tf32x3 kernel could run, until it is measured faster."""
    if not plan["is_tf32x3"]:
        return None
    products = math.prod(convolution.y_shape[:-1]) * math.prod(convolution.w_shape)
    peak = device.multiprocessors * _CUDA_CORES * device.clock_hertz
    if _CLEAR_GAIN * plan["seconds"] <= products / peak:
        return None
    return (
        "in full float32, tensor cores should gain little over CUDA cores on this layer; "
        "JAXCONV_AUTOTUNE=1 measures both"
    )
