"""Prints versions and devices, and runs every kernel that this machine can against a reference."""

import argparse
import collections
import functools
import sys
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxconv import _native
from jaxconv._convolution import Convolution
from jaxconv._environment import describe_environment
from jaxconv._trials import Trial, example, trials
from jaxconv._tuning.candidates import Candidate
from jaxconv._tuning.contest import cores
from jaxconv._tuning.isolation import StepError, isolated, step
from jaxconv._tuning.timing import on_gpu

_ADVICE = """\
Some kernels do not work here. Until that is mended, set JAXCONV_IMPLEMENTATION=xla, which runs lax
instead. Please paste all of this output into a bug report."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--implementation",
        action="append",
        choices=["cpu", "cuda", "simulator"],
        help="may be repeated (default: cpu, and cuda if JAX has a GPU)",
    )


def _device(candidate: Candidate) -> Any:
    return jax.local_devices(backend="gpu" if candidate.implementation == "cuda" else "cpu")[0]


def _compile(convolution: Convolution, candidate: Candidate) -> Any:
    with jax.default_device(_device(candidate)):
        return jax.jit(candidate.function(convolution)).lower(*convolution.operands).compile()


def _try(name: str, trial: Trial, compiling: Any) -> str | None:
    """What went wrong, if anything."""
    operands, want = example(trial[0])
    try:
        with step(name):
            on_device = jax.device_put(operands, _device(trial[1]))
            got = np.asarray(compiling.result()(*on_device))
    except StepError as error:
        return str(error)
    if not (wrong := np.argwhere(got != want).tolist()):
        return None
    first = tuple(wrong[0])
    return (
        f"{len(wrong)} of {want.size} values are wrong, from {first} to {tuple(wrong[-1])}; "
        f"the first is {got[first]}, not {want[first]}"
    )


def _require(implementation: str) -> None:
    if implementation != "cpu" and not _native.has_cuda:
        raise RuntimeError("this build has no CUDA kernels; reinstall jaxconv on Linux")
    if implementation == "cuda":
        architecture = _native.cuda.local_device().architecture
        if not on_gpu():
            raise RuntimeError('JAX does not use the GPU; pip install "jax[cuda13]"')
        if architecture < 80:
            raise RuntimeError(f"the kernels need sm_80 or later, but the GPU is sm_{architecture}")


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
        named = {f"{c.implementation} {k}, {c.name}": (k, c) for k, c in trials(implementation)}
        with ThreadPoolExecutor(min(cores(), 8)) as threads:
            programs = {n: threads.submit(_compile, *t) for n, t in named.items() if n not in done}
            for name, compiling in programs.items():
                yield name, (implementation, _try(name, named[name], compiling))


def run(options: argparse.Namespace) -> int:
    total: collections.Counter[str] = collections.Counter()
    failed: collections.Counter[str] = collections.Counter()
    for name, outcome in isolated(functools.partial(_examine, options.implementation)):
        if name == "environment":
            print(*(f"{key}: {value}" for key, value in outcome.items()), "", sep="\n", flush=True)
            if outcome["device"] == "cpu" and outcome.get("driver", "none") != "none":
                print('There is an NVIDIA driver, but JAX has no GPU: pip install "jax[cuda13]"\n')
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
