"""The two sides of the roofline, measured on the device at hand."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax.numpy as jnp

from jaxconv import _native
from jaxconv._system.devices import cores, on_gpu
from jaxconv._tools.bench.quantised import result_dtype
from jaxconv._tuning.benchmark import Benchmark, Random, Runner, run_benchmarks

_MATRIX_SIDE = 8192
_PEAK_TRIES = 30

# Ways to stream an array, each with how many times its bytes move. Any one of XLA's kernels may
# fall well short of the memory, so the ceiling is the best. A bare copy is the driver's own.
Passes = dict[str, tuple[Callable[..., Any], int]]
_READS: Passes = {
    "row sums": (lambda a: a.sum(1), 1),
    "column sums": (lambda a: a.sum(0), 1),
    "matrix times vector": (lambda a: a @ a[0], 1),
}
_COPIES: Passes = {"copy": (jnp.copy, 2), "negation": (jnp.negative, 2)}


def _seconds(name: str, runner: Runner, *inputs: Random) -> float | None:
    [(_, results)] = run_benchmarks([Benchmark(name, inputs, {name: runner}, tolerance=0)])
    return results[name].seconds


def bytes_per_second() -> float | None:
    """Bytes read plus bytes written, by the fastest pass over an array far beyond the caches."""
    # A CPU would spend its time mapping the pages of so large a result, so it only reads.
    passes = _COPIES | {"row sums": _READS["row sums"]} if on_gpu() else _READS
    array = Random((1 << (15 if on_gpu() else 14), 1 << 12), "float32")
    rates = [
        moves * array.nbytes / seconds
        for name, (function, moves) in passes.items()
        if (seconds := _seconds(name, Runner(function), array))
    ]
    return max(rates, default=None)


def flops_per_second(dtype: str) -> float | None:
    """Of a large cuBLAS product on a GPU; of multiply-adds in registers on a CPU's cores."""
    if on_gpu():
        matrix = Random((_MATRIX_SIDE, _MATRIX_SIDE), dtype)
        # With both operands along the reduction, which tf32 needs for its full speed.
        product = Runner(
            lambda a, b: jnp.matmul(a, b.T, preferred_element_type=result_dtype(dtype)),
            {"xla_gpu_enable_triton_gemm": False},
        )
        seconds = _seconds(f"{dtype} product", product, matrix, matrix)
        return seconds and 2 * _MATRIX_SIDE**3 / seconds
    with ThreadPoolExecutor(cores()) as threads:
        # New threads may share one core for a while, which would halve the peak.
        tries = (threads.map(_native.cpu.fma_peak, [dtype] * cores()) for _ in range(_PEAK_TRIES))
        return max(map(sum, tries))
