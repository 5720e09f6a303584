"""Prints versions and devices, and runs every kernel that this machine can against a reference."""

import argparse
import collections
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxconv import _native
from jaxconv._core.convolution import Convolution
from jaxconv._core.schemes import families
from jaxconv._primitives import primitive
from jaxconv._system.devices import cores, kind_of, on_gpu
from jaxconv._system.settings import keyword
from jaxconv._tools import record
from jaxconv._tools.environment import describe_environment
from jaxconv._tools.trials import Trial, example, fault_in, trials
from jaxconv._tuning.candidates import Candidate
from jaxconv._tuning.isolation import StepError, isolated, step

_ADVICE = """\
Some kernels do not work here. Until that is mended, set JAXCONV_IMPLEMENTATION=xla, which runs lax
instead. Please paste all of this output into a bug report."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--implementation",
        action="append",
        type=keyword,
        choices=["cpu", "cuda", "simulator"],
        help="may be repeated (default: cpu, and cuda if JAX has a GPU)",
    )


def _device(candidate: Candidate) -> Any:
    return jax.local_devices(backend="gpu" if candidate.implementation == "cuda" else "cpu")[0]


def _compile(convolution: Convolution, candidate: Candidate) -> Any:
    with jax.default_device(_device(candidate)):
        return (
            jax.jit(candidate.function(primitive.run, convolution))
            .lower(*convolution.operands)
            .compile()
        )


def _try(name: str, trial: Trial, compiling: Any) -> str | None:
    """What went wrong, if anything."""
    operands, _ = example(trial[0])
    try:
        with step(name):
            on_device = jax.device_put(operands, _device(trial[1]))
            got = [np.asarray(one) for one in jax.tree.leaves(compiling.result()(*on_device))]
    except StepError as error:
        return str(error)
    return fault_in(trial[0], got)


def _name(trial: Trial) -> str:
    convolution, candidate = trial
    prologue = convolution.fusion.prologue
    per_image = " per image" if prologue and prologue.affine == "image" else ""
    highest = " highest" * (lax.Precision.HIGHEST in convolution.precision)
    return f"{candidate.implementation} {convolution}{per_image}{highest}, {candidate.name}"


def untested_first(found: Iterable[Trial], statuses: Mapping[str, str]) -> list[Trial]:
    """Kernels that never ran on this card come first, then those that have changed since."""

    def need(trial: Trial) -> int:
        symbols = trial[1].plan["symbols"]
        return min(list(record.STATUSES).index(statuses[symbol]) for symbol in symbols)

    return sorted(found, key=need)


def run_trials(
    found: Iterable[Trial], is_moot: Callable[[Trial], bool] = lambda trial: False
) -> Iterator[tuple[str, Trial, str | None]]:
    """Yields each trial's name, the trial, and what went wrong in it, if anything."""
    named = {_name(trial): trial for trial in found}
    with ThreadPoolExecutor(min(cores(), 8)) as threads:
        programs = {name: threads.submit(_compile, *trial) for name, trial in named.items()}
        for name, compiling in programs.items():
            if not is_moot(named[name]):
                yield name, named[name], _try(name, named[name], compiling)


def _require(implementation: str) -> None:
    if implementation != "cpu" and not _native.has_cuda:
        raise RuntimeError(f"this build has no CUDA kernels: {_native.why_no_cuda}")
    if implementation == "cuda":
        architecture = _native.cuda.local_device().architecture
        if not on_gpu():
            raise RuntimeError('JAX does not use the GPU; pip install "jax[cuda13]"')
        if not any(family.runs_on(architecture) for family in families()):
            oldest = min(family.architecture for family in families())
            raise RuntimeError(
                f"the kernels need sm_{oldest} or later, but the GPU is sm_{architecture}"
            )


def _examine(chosen: Sequence[str], done: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yields the environment, then (implementation, failure or None) for each trial."""
    if "environment" not in done:
        yield "environment", describe_environment()
    for implementation in dict.fromkeys(chosen or ["cpu", *["cuda"] * on_gpu()]):
        try:
            _require(implementation)
        except RuntimeError as error:
            if implementation not in done:
                yield implementation, (implementation, str(error))
            continue
        found = [trial for trial in trials(implementation) if _name(trial) not in done]
        if implementation != "cpu":
            outcomes, card = record.load(), kind_of(implementation)
            statuses = record.statuses(outcomes, card, "check", record.built_kernels())
            found = untested_first(found, statuses)
        for name, _, failure in run_trials(found):
            yield name, (implementation, failure)


def _introduce(environment: Mapping[str, str]) -> None:
    print(*(f"{key}: {value}" for key, value in environment.items()), "", sep="\n")
    has_gpu = environment["device"] != "cpu"
    if _native.has_cuda:
        print(*record.summary(environment["device"] if has_gpu else None), "", sep="\n")
    if not has_gpu and environment.get("driver", "none") != "none":
        print('There is an NVIDIA driver, but JAX has no GPU: pip install "jax[cuda13]"\n')
    sys.stdout.flush()


def run(options: argparse.Namespace) -> int:
    total: collections.Counter[str] = collections.Counter()
    failed: collections.Counter[str] = collections.Counter()
    for name, outcome in isolated(functools.partial(_examine, options.implementation)):
        if name == "environment":
            _introduce(outcome)
            continue
        implementation, failure = outcome
        total[implementation] += 1
        if failure:
            failed[implementation] += 1
            print(f"FAILED {name}: {failure}", flush=True)
        if sys.stderr.isatty():
            print(f"{total.total()} run", end="\r", file=sys.stderr, flush=True)
    for implementation, count in total.items():
        print(f"{implementation}: {count - failed[implementation]} of {count} checks passed")
    print(_ADVICE if failed else "All is well.")
    return 1 if failed else 0
