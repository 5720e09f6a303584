"""The two sides of the roofline, measured on the device at hand."""

from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp

from jaxconv import _native
from jaxconv._tuning.contest import Contest, Entrant, Random, cores, hold
from jaxconv._tuning.timing import on_gpu

_MATRIX_SIDE = 8192
_PEAK_TRIES = 30


def _seconds(name: str, entrant: Entrant, *inputs: Random) -> float | None:
    [(_, results)] = hold([Contest(name, inputs, {name: entrant}, tolerance=0)])
    return results[name].seconds


def bytes_per_second() -> float | None:
    """Bytes read plus bytes written, by a pass over an array far larger than the caches."""
    if on_gpu():
        array = Random((1 << 28,), "bfloat16")
        seconds = _seconds("bandwidth", Entrant(jnp.negative), array)
        return seconds and 2 * array.nbytes / seconds
    # A CPU would spend its time mapping the pages of so large a result, so this one only reads.
    array = Random((1 << 14, 1 << 12), "float32")
    seconds = _seconds("bandwidth", Entrant(lambda a: a.sum(1)), array)
    return seconds and array.nbytes / seconds


def flops_per_second(dtype: str) -> float | None:
    """Of a large cuBLAS product on a GPU; of multiply-adds in registers on a CPU's cores."""
    if on_gpu():
        matrix = Random((_MATRIX_SIDE, _MATRIX_SIDE), dtype)
        # With both operands along the reduction, which tf32 needs for its full speed.
        product = Entrant(lambda a, b: a @ b.T, {"xla_gpu_enable_triton_gemm": False})
        seconds = _seconds(f"{dtype} product", product, matrix, matrix)
        return seconds and 2 * _MATRIX_SIDE**3 / seconds
    with ThreadPoolExecutor(cores()) as threads:
        # New threads may share one core for a while, which would halve the peak.
        tries = (threads.map(_native.cpu.fma_peak, [dtype] * cores()) for _ in range(_PEAK_TRIES))
        return max(map(sum, tries))
