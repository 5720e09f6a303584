"""Times our best few plans for each layer against each other.

In full float32 and in 8 bits it times lax too.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import lax

from gpu_run.journal import Finding
from gpu_run.run import Run
from jaxconv._core.convolution import Convolution
from jaxconv._core.tensors import QUANTISED
from jaxconv._primitives import primitive
from jaxconv._selection.cache import key_of
from jaxconv._selection.choice import unproven
from jaxconv._selection.precision import precise_plans, tf32_ban
from jaxconv._tools import record
from jaxconv._tools.bench.layers import OPERATIONS, Layer, custom_layer
from jaxconv._tools.bench.report import Row
from jaxconv._tools.trials import fused
from jaxconv._tuning.benchmark import Benchmark, Measurement, Runner, run_benchmarks
from jaxconv._tuning.candidates import XLA, Candidate, benchmark_of, best_few, planning_device

# x, w, the stride and the groups, for paths through the kernels that no benchmark layer takes.
_BEYOND_THE_BENCHMARK = {
    "resnext50_g64_of_2": ((128, 56, 56, 128), (3, 3, 2, 128), 1, 64),
    "resnet50_stem_x3": ((32, 224, 224, 9), (7, 7, 3, 192), 2, 3),
    "resnet50_stem_x8": ((16, 224, 224, 24), (7, 7, 3, 512), 2, 8),
}


def _layers(run: Run) -> Iterator[Layer]:
    yield from run.layers()
    if not run.is_rehearsal:
        for name, (x, w, stride, groups) in _BEYOND_THE_BENCHMARK.items():
            layer = custom_layer(x, w, (stride,), "SAME", (1,), (1,), groups)
            yield dataclasses.replace(layer, name=name)


def _in_full_float32(run: Run) -> Iterator[tuple[str, Convolution]]:
    """Wherever a tf32x3 kernel of Hopper's would run, whether or not `None` would choose it."""
    device, highest = planning_device(run.implementation), (lax.Precision.HIGHEST,) * 2
    for layer in run.layers():
        for operation in OPERATIONS:
            convolution = layer.convolution(operation, "float32").replace(precision=highest)
            if precise_plans(convolution, device)[0]["family"].startswith("hopper"):
                yield f"{layer.name} {operation} float32 highest", convolution


def _in_8_bits(run: Run) -> Iterator[tuple[str, Convolution]]:
    """With a bfloat16 result, so that each differs from that type's row only in its operands."""
    for dtype in QUANTISED:
        for layer in run.layers():
            convolution = layer.convolution("forward").with_operand_dtype(jnp.dtype(dtype))
            yield f"{layer.name} forward {dtype}", convolution


def _times_lax(convolution: Convolution) -> bool:
    """No other stage times lax on such a call."""
    return convolution.is_quantised or bool(tf32_ban(convolution))


def _convolutions(run: Run) -> Iterator[tuple[str, Convolution]]:
    def bare(dtype: str) -> Iterator[tuple[str, Convolution]]:
        for layer in _layers(run):
            for operation in OPERATIONS:
                yield f"{layer.name} {operation} {dtype}", layer.convolution(operation, dtype)

    yield from _in_8_bits(run)
    yield from _in_full_float32(run)
    yield from bare("bfloat16")
    for layer in _layers(run):
        yield f"{layer.name} forward bfloat16 fused", fused(layer.convolution("forward"))
    yield from bare("float32")


def _benchmark(name: str, convolution: Convolution, ours: Sequence[Candidate]) -> Benchmark:
    """XLA only vouches for the results: its autotuning would take most of the sweep's time."""
    benchmark = benchmark_of(primitive.run, name, convolution, ours)
    if _times_lax(convolution):
        return benchmark
    reference = Runner(benchmark.runners[XLA].function, {"xla_gpu_autotune_level": 0}, timed=False)
    return dataclasses.replace(benchmark, runners={**benchmark.runners, XLA: reference})


def _is_covered(row: Row | None, ours: Sequence[Candidate]) -> bool:
    timed = [candidate for candidate in row["candidates"] if candidate["seconds"]] if row else []
    plans = (record.describe_plan(candidate.plan).items() for candidate in ours)
    return all(any(plan <= candidate.items() for candidate in timed) for plan in plans)


def sweep(run: Run) -> Iterator[Finding]:
    swept, wanted = run.records.sweep.get(run.card, {}), {}
    for name, convolution in _convolutions(run):
        if ("sweep", name) not in run.attempted:
            ours = best_few(convolution, run.implementation)
            if not _is_covered(swept.get(name), ours):
                wanted[name] = (convolution, ours)
    benchmarks = (_benchmark(name, *both) for name, both in wanted.items())
    for name, results in run_benchmarks(benchmarks, run.jobs):
        convolution, ours = wanted[name]
        row: Row = {
            "label": name,
            "key": key_of(convolution),
            "bare": key_of(convolution.unfused()),
            "candidates": [_describe(convolution, c, results[c.name]) for c in ours],
        }
        if _times_lax(convolution):
            row["lax_seconds"] = results[XLA].seconds
        failures = (f"{who}: {result.failure}" for who, result in results.items() if result.failure)
        finding = Finding("sweep", name, row, "; ".join(failures) or None)
        yield run.timed(finding, [result.clock for result in results.values()])


def _describe(convolution: Convolution, candidate: Candidate, result: Measurement) -> Row:
    architecture = planning_device(candidate.implementation).architecture
    return record.describe_plan(candidate.plan) | {
        "seconds": result.seconds,
        "failure": result.failure,
        "unproven": bool(unproven(convolution, candidate.plan["family"], architecture)),
    }
