"""Picks the fastest candidate once they are timed, and saves it."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

from jaxconv._core.convolution import Convolution
from jaxconv._selection import cache
from jaxconv._selection.cache import Tuned
from jaxconv._system.devices import kind_of
from jaxconv._tuning.benchmark import Measurement, is_fault
from jaxconv._tuning.candidates import XLA, XLA_IN_A_LOOP, Candidate


@dataclasses.dataclass(frozen=True)
class Row:
    """One convolution. The times are None where that side could not run it."""

    convolution: str
    winner: str  # "xla", "cpu", or a scheme and its split, as in "name/4".
    jaxconv_microseconds: float | None  # Of our fastest candidate.
    xla_microseconds: float | None


def save_winner(
    convolution: Convolution, ours: Sequence[Candidate], results: Mapping[str, Measurement]
) -> Row:
    """Saves the winner, and warns of those that failed."""
    _warn_of_failures(convolution, results)
    best, tuned = fastest(ours, results), cache_entry(ours, results)
    if tuned:
        implementation = ours[0].implementation
        kind, key = kind_of(implementation), cache.key_of(convolution, implementation)
        cache.store(cache.user_file(kind), kind, {key: tuned})
    winner = "" if not tuned else best.name if best and not tuned.use_xla else XLA
    seconds = (results[best.name].seconds if best else None, _xla_seconds(results))
    return Row(str(convolution), winner, *(s and round(s * 1e6, 1) for s in seconds))


def _warn_of_failures(convolution: object, results: Mapping[str, Measurement]) -> None:
    if failures := [f"{name}: {r.failure}" for name, r in results.items() if r.failure]:
        message = f"autotune rejected these for {convolution}; `jaxconv check` may tell more:"
        warnings.warn("\n  ".join([message, *failures]), stacklevel=3)


def _xla_seconds(results: Mapping[str, Measurement]) -> float | None:
    """An entry serves the convolution wherever it stands, so ours must beat XLA at its best."""
    times = (results[name].seconds for name in (XLA, XLA_IN_A_LOOP) if name in results)
    return min(filter(None, times), default=None)


def fastest(ours: Sequence[Candidate], results: Mapping[str, Measurement]) -> Candidate | None:
    timed = [(s, index) for index, c in enumerate(ours) if (s := results[c.name].seconds)]
    return ours[min(timed)[1]] if timed else None


def cache_entry(ours: Sequence[Candidate], results: Mapping[str, Measurement]) -> Tuned | None:
    """What to remember. Nothing, if XLA failed: then no result could be checked."""
    if not (theirs := _xla_seconds(results)):
        return None
    if not (best := fastest(ours, results)):
        return Tuned(use_xla=True) if any(is_fault(results[c.name].failure) for c in ours) else None
    use_xla = theirs < (results[best.name].seconds or 0)
    return Tuned(use_xla, best.plan.get("scheme", ""), best.plan.get("split_k", 0))
