"""autotune(): times the ways to run each convolution of a function, and remembers the winners."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxconv._core.convolution import Convolution
from jaxconv._selection import cache
from jaxconv._system.devices import kind_of, on_gpu
from jaxconv._tools.table import Table
from jaxconv._tools.tracing import convolutions_in
from jaxconv._tuning.candidates import XLA, Candidate, candidates, contest_of, fastest, verdict
from jaxconv._tuning.contest import Result, hold


@dataclasses.dataclass(frozen=True)
class Row:
    """One convolution. The times are None where that side could not run it."""

    convolution: str
    winner: str  # "xla", "cpu", or a scheme and its split, as in "name/4".
    jaxconv_microseconds: float | None  # Of our fastest candidate.
    xla_microseconds: float | None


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
        cache.key_of(convolution): (convolution, ours)
        for convolution in dict.fromkeys(convolutions_in(f, *args))
        if (ours := candidates(convolution, implementation))
    }
    contests = (contest_of(key, *both) for key, both in convolutions.items())
    rows = tuple(conclude(*convolutions[key], results) for key, results in hold(contests))
    jax.clear_caches()  # What is compiled already holds the old choices.
    return Table(rows)


def conclude(
    convolution: Convolution, ours: Sequence[Candidate], results: Mapping[str, Result]
) -> Row:
    """Saves the winner, and warns of those that failed."""
    _warn_of_failures(convolution, results)
    best, tuned = fastest(ours, results), verdict(ours, results)
    if tuned:
        kind = kind_of(ours[0].implementation)
        cache.store(cache.user_file(kind), kind, {cache.key_of(convolution): tuned})
    winner = "" if not tuned else best.name if best and not tuned.use_xla else XLA
    seconds = (results[best.name].seconds if best else None, results[XLA].seconds)
    return Row(str(convolution), winner, *(s and round(s * 1e6, 1) for s in seconds))


def _warn_of_failures(convolution: object, results: Mapping[str, Result]) -> None:
    if failures := [f"{name}: {r.failure}" for name, r in results.items() if r.failure]:
        message = f"autotune rejected these for {convolution}; `jaxconv check` may tell more:"
        warnings.warn("\n  ".join([message, *failures]), stacklevel=3)
