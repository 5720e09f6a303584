"""When a GPU must multiply all the bits of float32, which most CUDA kernels round to tf32."""

from typing import Any

from jax import lax

from jaxconv import _native
from jaxconv._core.convolution import Convolution
from jaxconv._system import settings


def multiplies_float32(convolution: Convolution) -> bool:
    dtypes = convolution.lhs_dtype.name, convolution.rhs_dtype.name
    return "float32" in dtypes and not convolution.fusion.input_quantum


def tf32_ban(convolution: Convolution) -> str | None:
    """How the user has ruled out tf32, if so."""
    if not multiplies_float32(convolution):
        return None
    if lax.Precision.HIGHEST in convolution.precision:
        cause = "the precision is above tf32"
    elif settings.tf32_is_off():
        cause = "NVIDIA_TF32_OVERRIDE=0 forbids tf32"
    else:
        return None
    return f"{cause}, which is what the CUDA kernels multiply this float32 convolution in"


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


def precise_plans(
    convolution: Convolution, device: Any, scheme: str = "", split_k: int = 0, insist: bool = False
) -> list[dict[str, Any]]:
    """The legal plans that are precise enough, the fastest first. Raises ValueError if none is.

    A caller who insists on our kernels gets tf32 rather than an error, unless it is ruled out.
    """
    plans = _native.cuda.plans(convolution.problem(), device, scheme, split_k)
    if not needs_float32(convolution):
        return plans
    if exact := [plan for plan in plans if plan["keeps_float32"]]:
        return exact
    if (ban := tf32_ban(convolution)) or not insist:
        raise ValueError(ban or "the kernels that take this filter would round it to tf32")
    return plans
