"""autotune(): times the ways to run each convolution of a function, and remembers the winners."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxconv._primitives.primitive import run
from jaxconv._selection import cache
from jaxconv._system.devices import on_gpu
from jaxconv._tools.table import Table
from jaxconv._tools.tracing import convolutions_in
from jaxconv._tuning.benchmark import run_benchmarks
from jaxconv._tuning.candidates import benchmark_of, candidates
from jaxconv._tuning.confirmation import confirmed
from jaxconv._tuning.winners import Row, save_winner


def autotune(f: Callable[..., Any], *args: Any) -> Sequence[Row]:
    """Times XLA and our candidates for each convolution in `f(*args)`, and saves the winners.

    The timing uses random data on the default device, which should be otherwise idle; `f` itself
    is only traced. Later compilations, in this process and in others, use the winners. They are
    kept under JAXCONV_CACHE_DIR, by default ~/.cache/jaxconv.

    Args:
        f: Any function or model that JAX can trace. Pass the training step to tune the gradients
            too, and `functools.partial(f, **kwargs)` to give it keyword arguments.
        *args: Its arguments. `jax.ShapeDtypeStruct` will do for arrays.

    Returns:
        A row for each distinct convolution that our kernels can run. It prints as a table.
    """
    implementation = "cuda" if on_gpu() else "cpu"
    convolutions = {
        cache.key_of(convolution, implementation): (convolution, ours)
        for convolution in dict.fromkeys(call.as_tuned() for call in convolutions_in(f, *args))
        if (ours := candidates(convolution, implementation))
    }
    benchmarks = (benchmark_of(run, key, *both) for key, both in convolutions.items())
    rows = tuple(
        save_winner(*convolutions[key], confirmed(run, *convolutions[key], results))
        for key, results in run_benchmarks(benchmarks)
    )
    jax.clear_caches()  # What is compiled already holds the old choices.
    return Table(rows)
