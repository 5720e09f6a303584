"""Compiles, checks and times several ways to compute one result, on the same random data.

`jaxconv bench` and `autotune` both measure through `run_benchmarks`.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._system.devices import cores, default_device, on_gpu
from jaxconv._tuning.isolation import StepError, describe, step
from jaxconv._tuning.timing import Call, Timing, TimingBudget, time_interleaved, time_stream

_PERIOD = 1_000_003  # Of the random numbers. Prime, so that no two rows of a tensor are alike.
_GPU_L2_BYTES = 64 << 20
_CORE_L2_BYTES = 2 << 20
_MAX_INPUT_SETS = 64
_MAX_BATCH = 6  # All of a batch is lost if the run is cut short.
_COMPILING_SECONDS = 900
_THOROUGH = TimingBudget()
HIGHEST_TOLERANCE = 2.0**-14  # Of a float32 layer. Operands in tf32 would miss it.


@dataclasses.dataclass(frozen=True)
class Random:
    """Stands for an array of normally distributed numbers. In int8 they fill the whole range."""

    shape: tuple[int, ...]
    dtype: Any
    scale: float = 1.0
    seed: int | None = None  # With one, every set of inputs has the same numbers: `constant`.
    mean: float = 0.0

    def constant(self) -> np.ndarray:
        values = np.random.default_rng(self.seed).standard_normal(self.shape, np.float32)
        return _as_type(values * np.float32(self.scale) + np.float32(self.mean), self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize


def _as_type(normal: np.ndarray, dtype: Any) -> np.ndarray:
    if jnp.dtype(dtype) == np.int8:  # Far enough behind the point, the digits are uniform.
        normal = (normal * 2**14).astype(np.int32)
    return normal.astype(jnp.dtype(dtype))


@dataclasses.dataclass(frozen=True)
class Runner:
    """A JAX function. A subclass can stand for another library."""

    function: Callable[..., Any]
    compiler_options: Mapping[str, Any] | None = None
    timed: bool = True  # Or it serves only as the reference.
    checked: bool = True  # Or it computes something else, and is there for its time.

    def compile(self, shapes: Sequence[Any]) -> Callable[..., Any]:
        return jax.jit(self.function).lower(*shapes).compile(dict(self.compiler_options or {}))

    def import_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs

    def export_result(self, result: Any) -> Any:
        return result

    @property
    def copies(self) -> int:
        """How many times one call does the work."""
        return 1


@dataclasses.dataclass(frozen=True)
class Benchmark:
    name: str
    inputs: tuple[Any, ...]  # Pytrees of Random.
    runners: Mapping[str, Runner]  # The first one is the reference.
    tolerance: float  # Of `difference`.

    @property
    def input_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.inputs))

    @property
    def input_sets(self) -> int:
        """How many sets of inputs to rotate, so that each has left the L2 cache by its turn."""
        cache = _GPU_L2_BYTES if on_gpu() else _CORE_L2_BYTES * cores()
        return min(1 + math.ceil(2 * cache / self.input_bytes), _MAX_INPUT_SETS)


@dataclasses.dataclass
class Measurement:
    """One runner's outcome: a time, or else a failure."""

    seconds: float | None = None
    failure: str | None = None
    difference: float | None = None  # From the reference.
    clock: str | None = None
    kernels: dict[str, float] = dataclasses.field(default_factory=dict)
    best_seconds: float | None = None
    sustained_seconds: float | None = None


def is_fault(failure: str | None) -> bool:
    """Whether a failure is that side's own, and not one of the measurement or of the moment."""
    passing = ("RESOURCE_EXHAUSTED", "timing failed", "no reference")
    return failure is not None and not any(words in failure for words in passing)


def submit(threads: ThreadPoolExecutor, work: Callable[..., Any], *args: Any) -> Future[Any]:
    """Runs `work` in another thread, but for this thread's default device."""
    device = default_device()

    def on_device() -> Any:
        with jax.default_device(device):
            return work(*args)

    return threads.submit(on_device)


def tolerance_for(dtype: Any) -> float:
    """A few roundings of the result; float32 is allowed those of tf32 operands."""
    coarse = {"bfloat16": -6, "int8": -6, "float8_e4m3fn": -3, "float8_e5m2": -2}
    return 2.0 ** coarse.get(jnp.dtype(dtype).name, -8)


def _comparable(array: jax.Array) -> jax.Array:
    """Sums of int8 without a scale overflow float16, which then counts as its largest number."""
    largest = float(jnp.finfo(jnp.float16).max) if array.dtype == np.float16 else np.inf
    return jnp.clip(array.astype(jnp.float32), -largest, largest)


def difference(got: Any, want: Any) -> jax.Array:
    """The largest error, as a share of the largest value. Infinite where anything is NaN, and
    where int32, which is exact, differs at all."""
    errors, sizes = [], []
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        error = jnp.abs(_comparable(a) - _comparable(b))
        is_wrong = a != b if a.dtype == b.dtype == np.int32 else jnp.isnan(error)
        errors.append(jnp.max(jnp.where(is_wrong, jnp.inf, error)))
        sizes.append(jnp.max(jnp.abs(_comparable(b))))
    return jnp.max(jnp.stack(errors)) / jnp.maximum(jnp.max(jnp.stack(sizes)), 1e-30)


class _Noise:
    """Cuts arrays out of one long random sequence, which needs no compilation for each shape."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._period = self._generator.standard_normal(_PERIOD, np.float32)
        self._pools: dict[Any, np.ndarray] = {}

    def draw_sets(self, inputs: Any, count: int) -> list[Any]:
        def again(spec: Random, drawn: jax.Array) -> jax.Array:
            return self._draw(spec) if spec.seed is None else drawn

        first = jax.tree.map(self._draw, inputs)
        return [first, *(jax.tree.map(again, inputs, first) for _ in range(count - 1))]

    def _draw(self, spec: Random) -> jax.Array:
        if spec.seed is not None:
            return jax.device_put(spec.constant())
        dtype, size = jnp.dtype(spec.dtype), math.prod(spec.shape)
        if len(self._pools.get(dtype, ())) < size + _PERIOD:
            self._pools[dtype] = np.tile(_as_type(self._period, dtype), size // _PERIOD + 2)
        start = self._generator.integers(_PERIOD)
        values = self._pools[dtype][start : start + size].reshape(spec.shape)
        if (spec.scale, spec.mean) != (1, 0):
            values = (values.astype(np.float32) * spec.scale + spec.mean).astype(dtype)
        # On a CPU the arrays could otherwise share the pool's memory, and so each other's.
        return jax.device_put(values if on_gpu() else values.copy())


class _Progress:
    """One benchmark, on its way from compilation to results."""

    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark = benchmark
        self.results = {name: Measurement() for name in benchmark.runners}
        self.calls: dict[str, Call] = {}
        self._shapes = jax.tree.map(
            lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype), benchmark.inputs
        )
        self._programs: dict[str, Future[Any]] = {}
        self._compare: Future[Any] | None = None
        self._turns = itertools.count()

    def start_compiling(self, threads: ThreadPoolExecutor) -> None:
        for name, runner in self.benchmark.runners.items():
            self._programs[name] = submit(threads, runner.compile, self._shapes)
        if len(self._programs) > 1:
            self._compare = submit(threads, self._compile_comparison)

    def _compile_comparison(self) -> Any:
        result = jax.eval_shape(next(iter(self.benchmark.runners.values())).function, *self._shapes)
        return jax.jit(difference).lower(result, result).compile()

    def _program(self, name: str) -> Any:
        with step(f"compiling {self.benchmark.name}: {name}", _COMPILING_SECONDS):
            if name in self._programs:
                return self._programs[name].result()
            return self.benchmark.runners[name].compile(self._shapes)

    def check(self, noise: _Noise) -> None:
        """Runs every runner, and fills `calls` with those that agree with the reference."""
        benchmark = self.benchmark
        sets = noise.draw_sets(benchmark.inputs, benchmark.input_sets)
        jax.block_until_ready(sets)  # Or their transfers could end up in the profile.
        expected: list[Any] = []
        for index, (name, runner) in enumerate(benchmark.runners.items()):
            result = self.results[name]
            if index and not expected:
                result.failure = "there is no reference to check it against"
                continue
            try:
                program = self._program(name)
                with step(f"{benchmark.name}: {name}", gpu_seconds=60):
                    own_sets = [runner.import_inputs(inputs) for inputs in sets]
                    if not index:
                        expected = jax.block_until_ready([program(*own) for own in own_sets[:2]])
                    elif runner.checked:
                        # The inputs alternate, because a kernel that leaves its output unwritten
                        # would otherwise inherit the right answer with its predecessor's buffer.
                        got = runner.export_result(program(*own_sets[index % 2]))
                        self._judge(result, got, expected[index % 2])
                        del got
                if runner.timed:
                    self.calls[name] = functools.partial(self._call, program, own_sets)
            except StepError as error:
                result.failure = describe(error)

    def _judge(self, result: Measurement, got: Any, want: Any) -> None:
        found = float((self._compare.result() if self._compare else difference)(got, want))
        if not found <= self.benchmark.tolerance:
            raise ArithmeticError(f"wrong result: off by {found:.2g} of the largest value")
        result.difference = found

    def note(self, name: str, timing: Timing, budget: TimingBudget) -> None:
        result, copies = self.results[name], self.benchmark.runners[name].copies
        result.seconds = timing.seconds / copies
        result.best_seconds = timing.best_seconds and timing.best_seconds / copies
        result.clock, result.kernels = timing.clock, timing.kernels
        if budget.stream_seconds:
            streamed = time_stream(self.calls[name], timing.seconds, budget)
            result.sustained_seconds = streamed / copies

    def _call(self, program: Callable[..., Any], sets: Sequence[Sequence[Any]]) -> Any:
        return program(*sets[next(self._turns) % len(sets)])


def _time(batch: Sequence[_Progress], budget: TimingBudget) -> None:
    """Times the batch in one go, since the profiler is slow to start, or else one by one."""
    try:
        with step(f"timing {[progress.benchmark.name for progress in batch]}", gpu_seconds=60):
            timings = time_interleaved(
                [list(progress.calls.values()) for progress in batch], budget
            )
            for progress, own in zip(batch, timings, strict=True):
                for name, timing in zip(progress.calls, own, strict=True):
                    progress.note(name, timing, budget)
    except StepError as error:
        for progress in batch:
            if len(batch) > 1:
                _time([progress], budget)
                continue
            for name in progress.calls:
                progress.results[name] = Measurement(failure=f"timing failed: {describe(error)}")


def _batches(benchmarks: Iterable[Benchmark]) -> Iterator[list[Benchmark]]:
    """As many benchmarks at a time as a GPU holds with ease; one at a time on a CPU."""
    room = (default_device().memory_stats() or {}).get("bytes_limit", 0) / 4
    batch: list[Benchmark] = []
    for benchmark in benchmarks:
        needed = sum(c.input_bytes * c.input_sets for c in [*batch, benchmark])
        if batch and (needed > room or len(batch) == _MAX_BATCH):
            yield batch
            batch = []
        batch.append(benchmark)
    if batch:
        yield batch


def _compile(batch: Sequence[_Progress], jobs: int) -> None:
    """If the compiler dies here, each runner is compiled in its turn, which finds the culprit."""
    names = [progress.benchmark.name for progress in batch]
    with contextlib.suppress(StepError), step(f"compiling {names}", _COMPILING_SECONDS):
        threads = ThreadPoolExecutor(jobs)
        try:
            for progress in batch:
                progress.start_compiling(threads)
            threads.shutdown()  # Compiling uses the GPU too, so it ends before any timing starts.
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def run_benchmarks(
    benchmarks: Iterable[Benchmark], jobs: int = 1, budget: TimingBudget = _THOROUGH
) -> Iterator[tuple[str, dict[str, Measurement]]]:
    """Yields each benchmark's name and results. Compiles in `jobs` threads."""
    noise = _Noise()
    for some in _batches(benchmarks):
        batch = [_Progress(benchmark) for benchmark in some]
        _compile(batch, jobs)
        for progress in batch:
            progress.check(noise)
        _time(batch, budget)
        for progress in batch:
            progress.calls.clear()  # They hold the inputs, in a cycle.
        yield from ((progress.benchmark.name, progress.results) for progress in batch)
