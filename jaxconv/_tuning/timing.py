"""Times functions in turns, so that they share whatever the machine is going through."""

import collections
import contextlib
import dataclasses
import itertools
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxconv._system.devices import on_gpu

Call = Callable[[], Any]

_DEVICE_ROUNDS = 11
_NAP_SECONDS = 0.01
_MOST_NAPS = 25
_MOST_CALLS_IN_A_STREAM = 2000


@dataclasses.dataclass(frozen=True)
class TimingBudget:
    """How thoroughly to time."""

    host_rounds: int = 9
    max_seconds: float = 1.0  # A function that has used this much sits out the other rounds.
    turn_seconds: float = 0.02
    stream_seconds: float = 0.0  # For how long to time a sustained stream of calls as well.


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: float  # The median.
    clock: str  # "device" or "host".
    kernels: dict[str, float] = dataclasses.field(default_factory=dict)  # Of the median call.
    best_seconds: float | None = None  # On the host, which other work can only slow down.


@dataclasses.dataclass(frozen=True, order=True)
class Event:
    """A kernel, copy or fill on the GPU. Times are in nanoseconds."""

    start: float
    end: float
    name: str


def time_interleaved(groups: Sequence[Sequence[Call]], budget: TimingBudget) -> list[list[Timing]]:
    """Times each call of each group. The calls of a group take turns, and have all run before."""
    if on_gpu():
        with contextlib.suppress(LookupError):  # The profiler loses an event now and then.
            return _time_on_device(groups)
        try:
            return _time_on_device(groups)
        except LookupError as error:
            warnings.warn(
                f"Timing with the host's clock, launch gaps included, because {error}. "
                "Is CUPTI installed, and no other profiler running?",
                stacklevel=2,
            )
    return [_time_on_host(calls, budget) for calls in groups]


def time_stream(call: Call, seconds: float, budget: TimingBudget) -> float:
    """The mean time of calls that follow each other without a wait, given that of one alone.

    This pays for the gaps between launches, for dispatch, and for a clock that sags under load.
    """
    calls = min(int(budget.stream_seconds / seconds), _MOST_CALLS_IN_A_STREAM)
    if calls < 2:  # One call is a stream already.
        return seconds
    _wait_for_idle_threads()
    start = time.perf_counter()
    for _ in range(calls):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def _time_on_host(calls: Sequence[Call], budget: TimingBudget) -> list[Timing]:
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(budget.host_rounds):
        for call, seconds in zip(calls, samples, strict=True):
            if sum(seconds) < budget.max_seconds:
                seconds += _take_turn(call, budget)
    return [Timing(statistics.median(s), "host", best_seconds=min(s)) for s in samples]


def _wait_for_idle_threads() -> None:
    """The previous library's threads spin for a while, each library's for another while."""
    for _ in range(_MOST_NAPS):
        used = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - used < _NAP_SECONDS / 4:
            return


def _take_turn(call: Call, budget: TimingBudget) -> list[float]:
    _wait_for_idle_threads()
    seconds: list[float] = []
    while sum(seconds) < (budget.max_seconds if len(seconds) < 3 else budget.turn_seconds):
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return seconds[1:] or seconds  # The first call wakes threads and fills caches.


def _time_on_device(groups: Sequence[Sequence[Call]]) -> list[list[Timing]]:
    schedule = [call for calls in groups for _ in range(_DEVICE_ROUNDS) for call in calls]
    runs = iter(split_at_markers(gpu_events(record(schedule)), len(schedule)))
    timings = []
    for calls in groups:
        rounds = [[next(runs) for _ in calls] for _ in range(_DEVICE_ROUNDS)]
        timings.append([median_run(of_one_call) for of_one_call in zip(*rounds, strict=True)])
    return timings


_marker = jax.jit(lax.population_count)  # A kernel that no convolution resembles.


def record(calls: Iterable[Call]) -> jax.profiler.ProfileData:
    """Profiles the calls, with a marker kernel before, between and after them."""
    operand = jax.device_put(np.ones(32, np.uint32))
    _marker(operand).block_until_ready()

    def settle() -> None:  # The profiler may drop what happens at its very start and end.
        for _ in range(3):
            _marker(operand).block_until_ready()
            time.sleep(0.01)

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.host_tracer_level = 1
    options.enable_hlo_proto = False
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError as error:
            raise LookupError(f"the profiler did not start ({error})") from None
        try:
            settle()
            for call in calls:
                jax.block_until_ready(call())
                _marker(operand)
            settle()
        finally:
            jax.profiler.stop_trace()
        for path in Path(folder).rglob("*.xplane.pb"):
            return jax.profiler.ProfileData.from_serialized_xspace(path.read_bytes())
    raise LookupError("the profiler wrote no trace")


def gpu_events(profile: jax.profiler.ProfileData) -> list[Event]:
    # Lines other than streams repeat the same events under XLA's names.
    return sorted(
        Event(event.start_ns, event.start_ns + event.duration_ns, event.name)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    )


def split_at_markers(events: Sequence[Event], calls: int) -> list[list[Event]]:
    """The events of each call that `record` made. This needs no clock shared with the host."""
    runs = [
        list(run)
        for is_marker, run in itertools.groupby(events, lambda event: event.name == events[0].name)
        if not is_marker
    ]
    if len(runs) != calls:
        raise LookupError(f"the profiler saw {len(runs)} of {calls} calls on the GPU")
    return runs


def busy_seconds(run: Sequence[Event]) -> float:
    """For how long something was running: gaps are free, and overlaps count once."""
    busy, covered = 0.0, run[0].start
    for event in run:
        busy += max(0.0, event.end - max(event.start, covered))
        covered = max(covered, event.end)
    return busy * 1e-9


def median_run(runs: Sequence[Sequence[Event]]) -> Timing:
    run = sorted(runs, key=busy_seconds)[len(runs) // 2]
    kernels: dict[str, float] = collections.defaultdict(float)
    for event in run:
        kernels[event.name[:120]] += busy_seconds([event])  # Template names fill pages.
    return Timing(busy_seconds(run), "device", dict(kernels))
