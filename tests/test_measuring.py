"""The machinery under bench, check and autotune: the profiler's events, and isolation."""

import functools
import os
import time

import jax
import numpy as np
import pytest

from jaxconv._tuning import isolation, timing
from jaxconv._tuning.benchmark import Benchmark, Random, Runner, run_benchmarks
from jaxconv._tuning.isolation import StepError, isolated, step
from jaxconv._tuning.timing import Event, TimingBudget


def profile_of(*events):
    """A trace as XLA writes it for a GPU, from (name, start, duration) in microseconds."""
    names = list(dict.fromkeys(name for name, _, _ in events))
    listed = " ".join(
        f"events {{ metadata_id: {names.index(name) + 1} offset_ps: {start * 10**6} "
        f"duration_ps: {duration * 10**6} }}"
        for name, start, duration in events
    )
    metadata = " ".join(
        f'event_metadata {{ key: {number} value {{ id: {number} name: "{name}" }} }}'
        for number, name in enumerate(names, 1)
    )
    return jax.profiler.ProfileData.from_text_proto(
        f'planes {{ name: "/device:GPU:0" lines {{ id: 1 name: "Stream #13(Compute)" {listed} }}'
        f' lines {{ id: 2 name: "XLA Ops" {listed} }} {metadata} }}'
        f'planes {{ name: "/host:CPU" lines {{ name: "Stream" {listed} }} {metadata} }}'
    )


def test_a_call_is_charged_its_kernels_but_not_the_gaps_between_them():
    profile = profile_of(
        *[("marker", start, 1) for start in (0, 5, 500, 900, 950)],
        *[("pad", 10, 3), ("cudnn", 200, 40), ("ours", 600, 20), ("reduce", 615, 10)],
    )
    theirs, ours = timing.split_at_markers(timing.gpu_events(profile), calls=2)
    assert timing.median_run([theirs]).kernels == pytest.approx({"pad": 3e-6, "cudnn": 40e-6})
    assert timing.busy_seconds(theirs) == pytest.approx(43e-6)
    assert timing.busy_seconds(ours) == pytest.approx(25e-6)  # They overlap.


def test_a_trace_that_lost_events_is_not_used():
    with pytest.raises(LookupError, match="1 of 2 calls"):
        timing.split_at_markers([Event(0, 1, "marker"), Event(2, 3, "a"), Event(4, 5, "b")], 2)


def test_each_call_gets_its_own_events(monkeypatch):
    def record(calls):
        events = [("marker", 0, 1)]
        for index, call in enumerate(calls, 1):
            events += [("kernel", 100 * index, call()), ("marker", 100 * index + 50, 1)]
        return profile_of(*events)

    monkeypatch.setattr(timing, "on_gpu", lambda: True)
    monkeypatch.setattr(timing, "record", record)
    groups = timing.time_interleaved([[lambda: 3, lambda: 5], [], [lambda: 7]], TimingBudget())
    assert [[round(t.seconds * 1e6) for t in group] for group in groups] == [[3, 5], [], [7]]


@pytest.mark.skipif(timing.on_gpu(), reason="needs a profiler that sees no GPU")
def test_without_device_events_the_host_clock_takes_over_and_says_so(monkeypatch):
    monkeypatch.setattr(timing, "on_gpu", lambda: True)
    with pytest.warns(UserWarning, match="host's clock"):
        [[measured]] = timing.time_interleaved([[lambda: time.sleep(0.002)]], TimingBudget())
    assert measured.clock == "host"
    assert measured.seconds >= 0.002


def test_so_it_does_under_the_users_own_profiler(monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "on_gpu", lambda: True)
    with jax.profiler.trace(tmp_path), pytest.warns(UserWarning, match="did not start"):
        [[measured]] = timing.time_interleaved(
            [[lambda: time.sleep(0.002)]], TimingBudget(host_rounds=1)
        )
    assert measured.clock == "host"


def test_a_stream_waits_only_for_its_last_call(monkeypatch):
    events = []
    monkeypatch.setattr(jax, "block_until_ready", lambda result: events.append("wait"))
    monkeypatch.setattr(time, "perf_counter", lambda: 0.5 * len(events))
    assert (
        timing.time_stream(lambda: events.append("call"), 0.25, TimingBudget(stream_seconds=1))
        == 0.625
    )
    assert events == ["call"] * 4 + ["wait"]


def test_failing_runners_leave_the_others_their_times():
    runners = {
        "reference": Runner(lambda x: x * 2),
        "raises": Runner(lambda x: x.reshape(7)),
        "wrong": Runner(lambda x: x * 2.1),
        "right": Runner(lambda x: x + x),
    }
    benchmark = Benchmark("double", (Random((512, 512), "float32"),), runners, 1e-3)
    [(_, results)] = run_benchmarks([benchmark], 2)
    assert [bool(result.seconds) for result in results.values()] == [True, False, False, True]
    assert "reshape" in results["raises"].failure
    assert "wrong result" in results["wrong"].failure


def test_every_call_gets_other_random_data():
    seen = []

    class Spy(Runner):
        def compile(self, shapes):
            return lambda x: seen.append(np.asarray(x)) or x

    benchmark = Benchmark("spy", (Random((512, 512), "float32"),), {"spy": Spy(lambda x: x)}, 0)
    list(run_benchmarks([benchmark]))
    assert seen[-1].std() == pytest.approx(1, abs=0.05)
    assert not np.array_equal(seen[-1], seen[-2])


def hazardous(done):
    isolation.on_gpu = lambda: True  # Only a GPU's steps have a time limit.
    actions = {
        "before": int,
        "crashes": functools.partial(os._exit, 7),
        "raises": lambda: 1 / 0,
        "hangs": functools.partial(time.sleep, 600),
        "after": int,
    }
    for name in (name for name in actions if name not in done):
        try:
            with step(name, gpu_seconds=1 if name == "hangs" else 300):
                actions[name]()
            yield name, "fine"
        except StepError as error:
            yield name, str(error)


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_one_step():
    assert list(isolated(hazardous)) == [
        ("before", "fine"),
        ("crashes", "the process ended with code 7"),
        ("raises", "division by zero"),
        ("hangs", "no answer within 1 s"),
        ("after", "fine"),
    ]


class Crashing(Runner):
    def compile(self, shapes):
        os._exit(9)


def with_a_crashing_compiler(done):
    runners = {"reference": Runner(abs), "crashes": Crashing(abs), "right": Runner(abs)}
    return run_benchmarks([Benchmark("abs", (Random((512, 512), "float32"),), runners, 0)])


@pytest.mark.slow
def test_a_compiler_that_dies_costs_one_runner():
    [(_, results)] = isolated(with_a_crashing_compiler)
    assert [bool(result.seconds) for result in results.values()] == [True, False, True]
    assert results["crashes"].failure == "the process ended with code 9"
