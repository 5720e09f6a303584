"""Turns a request into the rows of a benchmark. This is the part that uses the device."""

import dataclasses
import fnmatch
import functools
import importlib.util
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv import _native
from jaxconv._core.tensors import QUANTISED
from jaxconv._frontend.drop_in import conv_general_dilated
from jaxconv._optimizer.optimize import optimize
from jaxconv._selection.cache import key_of
from jaxconv._system.devices import cores, on_gpu
from jaxconv._tools import record
from jaxconv._tools.bench import ceilings
from jaxconv._tools.bench.engines import ConstantWeights, installed_engines
from jaxconv._tools.bench.layers import OPERATIONS, RANDOM, Layer, shipped_layers
from jaxconv._tools.bench.models import MODES, Model, shipped_models
from jaxconv._tools.bench.quantised import InFloats, result_dtype
from jaxconv._tools.bench.random_layers import random_layers
from jaxconv._tools.environment import describe_environment
from jaxconv._tools.explain import explain
from jaxconv._tools.tracing import convolutions_in
from jaxconv._tuning.benchmark import (
    HIGHEST_TOLERANCE,
    Benchmark,
    Measurement,
    Runner,
    run_benchmarks,
    tolerance_for,
)
from jaxconv._tuning.candidates import as_chosen
from jaxconv._tuning.timing import TimingBudget

Row = dict[str, Any]

HEADER = "header"

# Roundings add up over many layers, and in a gradient they also flip ReLUs.
_MODEL_SLACK = {"inference": 4, "training": 16}
_BUDGET = TimingBudget(stream_seconds=0.1)
_QUICK_BUDGET = TimingBudget(host_rounds=4, max_seconds=0.05, turn_seconds=0.003)
_DENSE = ("wide", "narrow", "3d")  # Of stride 1, where `optimize` may use Winograd's algorithm.
_SECOND_BUDGET = TimingBudget(host_rounds=20, max_seconds=0.3, turn_seconds=0.005)
_SUSPECT = 0.9  # Of lax's speed.
_FUSION = "xla_gpu_experimental_enable_conv_fusion"


def _usual_dtype() -> str:
    return "bfloat16" if on_gpu() else "float32"


@dataclasses.dataclass(frozen=True)
class Request:
    """What to measure. An empty field stands for the default on the device."""

    patterns: Sequence[str] = ()
    custom: Layer | None = None
    dtypes: Sequence[str] = ()
    operations: Sequence[str] = ()
    implementation: str | None = None
    jobs: int = 1
    seed: int = 0  # Of the random layers.
    precision: str | None = None

    def resolved(self) -> "Request":
        implementation = self.implementation or ("cuda" if on_gpu() else "cpu")
        if (implementation == "cuda") != on_gpu():
            way_out = "set JAX_PLATFORMS=cpu" if on_gpu() else "install jax[cuda13]"
            raise ValueError(
                f"--implementation {implementation} does not run on JAX's device, which is a "
                f"{'GPU' if on_gpu() else 'CPU'}; {way_out}"
            )
        if implementation == "cpu" and (
            fp8 := sorted(set(self.dtypes) & set(QUANTISED) - {"int8"})
        ):
            raise ValueError(f"the CPU kernels take no {fp8[0]}; try --dtype int8")
        return dataclasses.replace(
            self,
            dtypes=list(dict.fromkeys(self.dtypes)) or [_usual_dtype()],
            operations=list(dict.fromkeys(self.operations)),
            implementation=implementation,
        )

    def operations_of(self, work: Layer | Model, dtype: str) -> list[str]:
        """Naming an operation of the layers leaves the models be, and the other way round."""
        every = MODES if isinstance(work, Model) else OPERATIONS
        chosen = [operation for operation in self.operations if operation in every] or list(every)
        if dtype in QUANTISED:  # Such a layer is only ever a value.
            return [o for o in chosen if o == "forward"]
        return [o for o in chosen if isinstance(work, Layer) or o == work.operation]

    def workloads(self, gpu_sized: bool) -> list[Layer | Model]:
        shipped: list[Layer | Model] = [*shipped_layers(gpu_sized), *shipped_models(gpu_sized)]
        if any(pattern.startswith(RANDOM) for pattern in self.patterns):
            shipped += random_layers(self.seed)
        for pattern in self.patterns:
            if not any(_matches(workload, pattern) for workload in shipped):
                kinds, names = (
                    ", ".join(dict.fromkeys(getattr(w, field) for w in shipped if w.kind != RANDOM))
                    for field in ("kind", "name")
                )
                raise ValueError(
                    f"nothing is called {pattern!r}. Kinds: layer, {kinds}, {RANDOM}. "
                    f"Names: {names}"
                )
        patterns = self.patterns or (() if self.custom else ("*",))
        chosen = [w for w in shipped if any(_matches(w, pattern) for pattern in patterns)]
        return [self.custom, *chosen] if self.custom else chosen


def _matches(workload: Layer | Model, pattern: str) -> bool:
    if pattern == "layer":
        return isinstance(workload, Layer) and workload.kind != RANDOM
    return workload.kind == pattern or fnmatch.fnmatchcase(workload.name, pattern)


class _Serial(Runner):
    """Keeps our CPU kernels to one thread, which shows what the other threads gain."""

    def compile(self, shapes: Sequence[Any]) -> Callable[..., Any]:
        program = super().compile(shapes)

        def call(*inputs: Any) -> Any:
            _native.cpu.limit_threads(1)
            try:
                return jax.block_until_ready(program(*inputs))
            finally:
                _native.cpu.limit_threads(0)

        return call


@functools.cache
def _xla_knows(option: str) -> bool:
    try:
        jax.jit(jnp.negative).lower(1.0).compile({option: False})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _lax_runners(function: Callable[..., Any], is_3d: bool = False) -> dict[str, Runner]:
    """The peer is the fastest of these."""
    if not on_gpu():
        return {"lax": Runner(function)}
    options: dict[str, dict[str, bool]] = {"lax": {}}
    if _xla_knows(_FUSION):  # Its default differs between releases.
        options = {"lax": {_FUSION: False}, "lax_fused": {_FUSION: True}}
    if is_3d:  # XLA transposes these to channels-first unless told not to.
        options["lax_nhwc"] = options["lax"] | {"xla_gpu_force_conv_nhwc": True}
    return {name: Runner(function, chosen) for name, chosen in options.items()}


def _layer_benchmark(
    name: str, layer: Layer, operation: str, dtype: str, request: Request
) -> Benchmark:
    # A random layer asks whether the default is ever slow, so it may fall back.
    implementation = None if layer.kind == RANDOM else request.implementation
    ours = functools.partial(conv_general_dilated, implementation=implementation)
    peer = layer.function(operation, lax.conv_general_dilated)
    runners = _lax_runners(peer, layer.rank == 3)
    runners["jaxconv"] = Runner(layer.function(operation, ours))
    if not on_gpu() and layer.overpadded:  # lax on a CPU gets this input gradient wrong.
        sound = functools.partial(conv_general_dilated, implementation="xla")
        runners = {"reference": Runner(layer.function(operation, sound), timed=False), **runners}
    if implementation == "cpu" and layer.kind in _DENSE and layer.w[-4:-2] == (3, 3):
        optimized = optimize(layer.function("forward", ours), implementation=implementation)
        runners["optimize"] = Runner(layer.derived(operation, optimized))
    if implementation == "cpu" and cores() > 1:
        runners["serial"] = _Serial(runners["jaxconv"].function)
    if implementation == "cpu" and importlib.util.find_spec("torch"):
        from jaxconv._tools.bench.onednn import OneDnn

        runners["onednn"] = OneDnn(peer, layer=layer, operation=operation, dtype=dtype)
    is_precise = request.precision and dtype == "float32"
    tolerance = HIGHEST_TOLERANCE if is_precise else tolerance_for(dtype)
    return Benchmark(name, layer.operands(operation, dtype), runners, tolerance)


def _quantised_benchmark(name: str, layer: Layer, dtype: str, request: Request) -> Benchmark:
    def forward(convolve: Any, **options: Any) -> Callable[..., Any]:
        return layer.function("forward", functools.partial(convolve, **options))

    implementation = None if layer.kind == RANDOM else request.implementation
    typed = functools.partial(forward, preferred_element_type=result_dtype(dtype))
    runners = _lax_runners(typed(lax.conv_general_dilated), layer.rank == 3)
    if on_gpu():  # There lax may refuse these types.
        sound = Runner(typed(conv_general_dilated, implementation="xla"), timed=False)
        runners = {"reference": sound, **runners}
    runners["jaxconv"] = Runner(typed(conv_general_dilated, implementation=implementation))
    in_floats = forward(conv_general_dilated, implementation=implementation)
    runners[_usual_dtype()] = InFloats(in_floats, dtype=_usual_dtype(), checked=False)
    if implementation == "cpu" and not layer.transposed and importlib.util.find_spec("torch"):
        from jaxconv._tools.bench.onednn import OneDnnInt8

        runners["onednn"] = OneDnnInt8(in_floats, layer=layer, operation="forward", dtype=dtype)
    return Benchmark(name, layer.operands("forward", dtype), runners, tolerance_for(dtype))


def _at_precision(benchmark: Benchmark, precision: str) -> Benchmark:
    def precise(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*inputs: Any) -> Any:
            with jax.default_matmul_precision(precision):
                return function(*inputs)

        return call

    runners = {
        name: dataclasses.replace(runner, function=precise(runner.function))
        for name, runner in benchmark.runners.items()
    }
    return dataclasses.replace(benchmark, runners=runners)


def _model_benchmark(name: str, model: Model, dtype: str, request: Request) -> Benchmark:
    functions = model.functions(request.implementation)
    runners = _lax_runners(functions.pop("lax"))
    runners |= {name: Runner(f, checked=name != "bare") for name, f in functions.items()}
    if model.is_deployable and request.implementation == "cpu":
        deployed = {"constants": ConstantWeights} | (
            installed_engines() if dtype == "float32" else {}
        )
        for way, kind in deployed.items():
            runners[way] = kind(functions["jaxconv"], model=model, dtype=dtype)
    tolerance = tolerance_for(dtype) * _MODEL_SLACK[model.operation]
    return Benchmark(name, model.operands(dtype), runners, tolerance)


@dataclasses.dataclass(frozen=True)
class Task:
    """A row, before it has results."""

    work: Layer | Model
    operation: str
    dtype: str
    request: Request

    @property
    def name(self) -> str:
        return f"{self.work.name} {self.operation} {self.dtype}"

    @functools.cached_property
    def benchmark(self) -> Benchmark:
        name, work, dtype, request = self.name, self.work, self.dtype, self.request
        if isinstance(work, Model):
            found = _model_benchmark(name, work, dtype, request)
        elif dtype in QUANTISED:
            found = _quantised_benchmark(name, work, dtype, request)
        else:
            found = _layer_benchmark(name, work, self.operation, dtype, request)
        return _at_precision(found, request.precision) if request.precision else found

    @functools.cached_property
    def row(self) -> Row:
        work = self.work
        row: Row = {"name": work.name, "kind": work.kind, "operation": self.operation}
        row |= {"dtype": self.dtype, "x": work.x}
        if isinstance(work, Layer):
            element, result = (
                jnp.dtype(t).itemsize for t in (self.dtype, result_dtype(self.dtype))
            )
            size = work.elements * element + math.prod(work.y) * (result - element)
            row |= {"w": work.w, "flops": work.flops, "bytes": size}
            if work.kind == RANDOM:
                calls = explain(self.benchmark.runners["jaxconv"].function, *self._shapes)
                runs = sorted({call.kernel or call.implementation for call in calls})
                return row | {"arguments": work.arguments(), "runs": " ".join(runs)}
        return row if self.request.implementation == "cpu" else row | self._what_runs()

    @property
    def _shapes(self) -> Any:
        return jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype), self.benchmark.inputs)

    def _what_runs(self) -> Row:
        """The plans of the CUDA kernels, from which the default tables are made."""
        try:
            found = convolutions_in(self.benchmark.runners["jaxconv"].function, *self._shapes)
            plans = {key_of(c): as_chosen(c, str(self.request.implementation)).plan for c in found}
        except ValueError:  # The row will fail, and say why.
            return {"plans": {}}
        return {"plans": {key: record.describe_plan(plan) for key, plan in plans.items() if plan}}


def tasks_of(request: Request, workloads: Sequence[Layer | Model]) -> list[Task]:
    return [
        Task(work, operation, dtype, request)
        for dtype in request.dtypes
        for work in workloads
        for operation in request.operations_of(work, dtype)
    ]


def header_for(request: Request, tasks: Sequence[Task]) -> Row:
    return {
        "environment": describe_environment(),
        "implementation": request.implementation,
        "jobs": request.jobs,
        **({"seed": request.seed} if any(task.work.kind == RANDOM for task in tasks) else {}),
        **({"precision": request.precision} if request.precision else {}),
        "planned_rows": len(tasks),
        "rivals": sorted({name for task in tasks for name in task.benchmark.runners}),
        "bytes_per_second": ceilings.bytes_per_second(),
        "flops_per_second": {dtype: ceilings.flops_per_second(dtype) for dtype in request.dtypes},
    }


def _looks_slow(results: Mapping[str, Measurement]) -> bool:
    ours, theirs = results["jaxconv"].seconds, results["lax"].seconds
    return bool(ours and theirs and theirs < _SUSPECT * ours)


def time_tasks(tasks: Sequence[Task], jobs: int) -> Iterator[tuple[str, Row]]:
    rows = {task.name: task.row for task in tasks}
    by_name = {task.name: task for task in tasks}
    for is_random, some in itertools.groupby(tasks, lambda task: task.work.kind == RANDOM):
        budget = _QUICK_BUDGET if is_random else _BUDGET
        for name, results in run_benchmarks((task.benchmark for task in some), jobs, budget):
            if is_random and _looks_slow(results):  # Among so many, some do by chance.
                [(_, results)] = run_benchmarks([by_name[name].benchmark], jobs, _SECOND_BUDGET)
            yield name, {**rows[name], "results": {n: vars(r) for n, r in results.items()}}


def measure(request: Request, done: Collection[str]) -> Iterator[tuple[str, Row]]:
    """Yields the report's header and then its rows, leaving out what is `done`."""
    request = request.resolved()
    tasks = tasks_of(request, request.workloads(on_gpu()))
    if not tasks and set(request.dtypes) <= set(QUANTISED):
        raise ValueError(f"in {request.dtypes[0]}, only the forward rows of layers are measured")
    if HEADER not in done:
        yield HEADER, header_for(request, tasks)
    yield from time_tasks([task for task in tasks if task.name not in done], request.jobs)
