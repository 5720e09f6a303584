"""JAXCONV_AUTOTUNE: measures a convolution when it is first compiled, and saves the winner."""

import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from jaxconv._core.convolution import Convolution
from jaxconv._core.schemes import successors
from jaxconv._selection import cache, hosts
from jaxconv._system import devices
from jaxconv._tuning.benchmark import run_benchmarks
from jaxconv._tuning.candidates import Run, benchmark_of, best_few
from jaxconv._tuning.confirmation import confirmed
from jaxconv._tuning.isolation import describe
from jaxconv._tuning.timing import TimingBudget
from jaxconv._tuning.winners import save_winner

_BUDGET = TimingBudget(host_rounds=5, max_seconds=0.25)
_JOBS = 4

_one_at_a_time = threading.Lock()  # Two measurements would disturb each other.
_tried: set[tuple[Path, str]] = set()  # So that what cannot be saved is not measured every time.


def tune(run: Run, convolution: Convolution, implementation: str, across_hosts: bool) -> None:
    """If measuring fails, it warns and leaves the choice to the defaults."""
    key = cache.key_of(convolution, implementation)
    if across_hosts:
        if key not in hosts.shared_entries(implementation):
            hosts.warn_of_unshared_tuning()
        return
    kind = devices.kind_of(implementation)
    attempt = (cache.user_file(kind), key)
    with _one_at_a_time:
        if _is_tuned(kind, key) or attempt in _tried:
            return
        try:
            # A new thread has none of this one's contexts: its trace, mesh or patch().
            with ThreadPoolExecutor(1) as thread:
                thread.submit(_measure, run, convolution, implementation).result()
        except (RuntimeError, MemoryError) as error:
            warnings.warn(f"jaxconv could not tune {convolution}: {describe(error)}", stacklevel=2)
        if not _is_tuned(kind, key):
            _tried.add(attempt)


def _is_tuned(kind: str, key: str) -> bool:
    tuned = cache.entries_of_kind(kind).get(key)
    return tuned is not None and tuned.scheme not in successors()


def _measure(run: Run, convolution: Convolution, implementation: str) -> None:
    device = jax.local_devices(backend="cuda" if implementation == "cuda" else "cpu")[0]
    if not (ours := best_few(convolution, implementation)):
        return
    start = time.perf_counter()
    print(f"jaxconv: tuning {convolution}", end=": ", file=sys.stderr, flush=True)
    try:
        with jax.default_device(device):
            [(_, results)] = run_benchmarks(
                [benchmark_of(run, "tuning", convolution, ours)], _JOBS, _BUDGET
            )
            results = confirmed(run, convolution, ours, results)
        row = save_winner(convolution, ours, results)
        times = (("ours", row.jaxconv_microseconds), ("XLA", row.xla_microseconds))
        said = ", ".join(f"{who} {took:.0f} us" if took else f"{who} failed" for who, took in times)
        print(f"{row.winner or 'nothing'} wins ({said})", end=" ", file=sys.stderr)
    finally:
        print(f"[{time.perf_counter() - start:.1f} s]", file=sys.stderr, flush=True)
