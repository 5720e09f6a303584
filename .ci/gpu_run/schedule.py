"""Runs the stages, the most valuable first, and writes down each result as it comes."""

import argparse
import contextlib
import dataclasses
import datetime
import functools
import os
import signal
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import fingerprints

from gpu_run import defaults
from gpu_run.journal import Entry, Finding, Journal
from gpu_run.records import Records
from gpu_run.run import REHEARSAL_CARD, OutOfTime, Run, checked_out_commit
from gpu_run.stages import check, commands, profiles, sweep, timings
from jaxconv._selection import cache
from jaxconv._system.files import replace_file
from jaxconv._tools.environment import describe_environment
from jaxconv._tuning.isolation import StepError, isolated

Stage = Callable[[Run], Iterator[Finding]]


def _keyed(stage: Stage, run: Run, done: Collection[Any]) -> Iterator[tuple[Any, Finding]]:
    run = dataclasses.replace(run, attempted={*run.attempted, *done})
    return (((finding.kind, finding.name), finding) for finding in stage(run))


def _in_a_child(stage: Stage) -> Stage:
    """This process stays off the GPU, so that a fault there costs one result."""
    return lambda run: (finding for _, finding in isolated(functools.partial(_keyed, stage, run)))


STAGES: dict[str, Stage] = {
    "check": _in_a_child(check.check),
    "runtime": commands.runtime,
    "timings": _in_a_child(timings.timings),
    "sweep": _in_a_child(sweep.sweep),
    "suite": commands.suite,
    "sanitizer": commands.sanitizer,
    "probes": commands.probes,  # After those, since some of them fault on purpose.
    "profiles": profiles.profiles,
    "retimings": _in_a_child(timings.retimings),
}


def _environment(done: Collection[str]) -> Iterator[tuple[str, dict[str, str]]]:
    yield "environment", describe_environment()


def _card_and_driver(rehearse: bool) -> tuple[str, str]:
    if rehearse:
        return REHEARSAL_CARD, "none"
    [(_, environment)] = isolated(_environment)
    if environment["device"] == "cpu":
        raise ValueError("JAX finds no GPU. Without one, pass --rehearse")
    return environment["device"], environment["driver"].split(",")[0]


def _prepare_environment(work: Path, rehearse: bool) -> None:
    for name in ("JAXCONV_AUTOTUNE", "JAXCONV_IMPLEMENTATION", "NVIDIA_TF32_OVERRIDE"):
        os.environ.pop(name, None)
    os.environ["PATH"] += f"{os.pathsep}/usr/local/cuda/bin"
    os.environ["JAXCONV_CACHE_DIR"] = str(work / "tuning")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(work / "xla")  # It keeps cuDNN's autotuning too.
    os.environ |= {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "HF_HUB_OFFLINE": "1"}
    if rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"


def _use_winners_so_far(run: Run) -> None:
    path = cache.user_file(run.card)
    path.parent.mkdir(exist_ok=True)
    replace_file(path, cache.as_text(run.card, defaults.table(run.records, run.card)))


@contextlib.contextmanager
def _until(deadline: float) -> Iterator[None]:
    def ring(*_: Any) -> None:
        raise OutOfTime

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, max(deadline - time.time(), 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run_stages(
    out: Path, chosen: Sequence[str], deadline: float, options: argparse.Namespace
) -> int:
    if unknown := set(chosen) - STAGES.keys():
        raise ValueError(f"no stage is called {min(unknown)!r}. Use any of {' '.join(STAGES)}")
    _prepare_environment(options.work, options.rehearse)
    card, driver = _card_and_driver(options.rehearse)
    commit, extension = options.commit or checked_out_commit(), fingerprints.of_extension()
    print(f"{card}, driver {driver}, commit {commit}", flush=True)

    journal = Journal([out, options.work])
    implementation = "simulator" if options.rehearse else "cuda"
    folders = (out.resolve(), options.repository.resolve())
    records = Records.load(options.repository)
    run = Run(card, implementation, options.jobs, deadline, *folders, records, set())
    failures: list[str] = []

    def note(entry: Entry) -> None:
        records.add(entry)
        if (entry.card, entry.extension) == (card, extension):
            run.attempted.add((entry.kind, entry.name))
            failures.extend([f"{entry.name}: {entry.failure}"] * bool(entry.failure))

    def perform(name: str) -> None:
        start, before = time.time(), len(journal.entries)
        _use_winners_so_far(run)
        try:
            for finding in STAGES[name](run):
                date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
                where = {"card": card, "driver": driver, "commit": commit, "extension": extension}
                fields: dict[str, Any] = vars(finding) | where
                note(journal.add(Entry(**fields, date=date)))
                if finding.failure:
                    print(f"{name}: {finding.name}: {finding.failure[:200]}", flush=True)
        except (StepError, ValueError) as error:  # The later stages may still work.
            failures.append(f"the stage {name}: {error}")
        finally:
            count = len(journal.entries) - before
            print(f"{name}: {count} results in {time.time() - start:.0f} s", flush=True)

    for entry in journal.entries:
        note(entry)
    try:
        with _until(deadline):
            for name in chosen or STAGES:
                perform(name)
        ending = "Nothing is left of these stages."
    except OutOfTime:
        ending = "Out of time. Run this again to go on."
    print(*(f"FAILED {failure}" for failure in failures[:20]), sep="\n")
    print(f"{len(failures)} failures. {ending} Then: .ci/gpu fold {out}")
    return int(bool(failures))
