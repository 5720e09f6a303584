"""Turns a request into the rows of a benchmark. This is the part that uses the device."""

import dataclasses
import fnmatch
import functools
import importlib.util
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxconv
from jaxconv import _native
from jaxconv._bench import ceilings
from jaxconv._bench.layers import OPERATIONS, Layer, shipped_layers
from jaxconv._bench.models import Model, lax_conv, shipped_models
from jaxconv._environment import describe_environment
from jaxconv._tuning.contest import Contest, Entrant, cores, hold, tolerance_for
from jaxconv._tuning.timing import on_gpu

HEADER = "header"

# Roundings add up over many layers, and in a gradient they also flip ReLUs.
_MODEL_SLACK = {"inference": 4, "training": 16}


@dataclasses.dataclass(frozen=True)
class Request:
    """What to measure. An empty field stands for the default on the device."""

    patterns: Sequence[str] = ()
    custom: Layer | None = None
    dtypes: Sequence[str] = ()
    operations: Sequence[str] = ()
    implementation: str | None = None
    jobs: int = 1

    def resolved(self) -> "Request":
        implementation = self.implementation or ("cuda" if on_gpu() else "cpu")
        if (implementation == "cuda") != on_gpu():
            way_out = "set JAX_PLATFORMS=cpu" if on_gpu() else "install jax[cuda13]"
            raise ValueError(
                f"--implementation {implementation} does not run on JAX's device, which is a "
                f"{'GPU' if on_gpu() else 'CPU'}; {way_out}"
            )
        return dataclasses.replace(
            self,
            dtypes=list(dict.fromkeys(self.dtypes)) or ["bfloat16" if on_gpu() else "float32"],
            operations=list(dict.fromkeys(self.operations or OPERATIONS)),
            implementation=implementation,
        )

    def workloads(self, gpu_sized: bool) -> list[Layer | Model]:
        shipped: list[Layer | Model] = [*shipped_layers(gpu_sized), *shipped_models(gpu_sized)]
        for pattern in self.patterns:
            if not any(_matches(workload, pattern) for workload in shipped):
                kinds, names = (
                    ", ".join(dict.fromkeys(getattr(workload, field) for workload in shipped))
                    for field in ("kind", "name")
                )
                raise ValueError(
                    f"nothing is called {pattern!r}. Kinds: layer, {kinds}. Names: {names}"
                )
        patterns = self.patterns or (() if self.custom else ("*",))
        chosen = [w for w in shipped if any(_matches(w, pattern) for pattern in patterns)]
        return [self.custom, *chosen] if self.custom else chosen


def _matches(workload: Layer | Model, pattern: str) -> bool:
    if pattern == "layer":
        return isinstance(workload, Layer)
    return workload.kind == pattern or fnmatch.fnmatchcase(workload.name, pattern)


class _Serial(Entrant):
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


def _layer_contest(
    name: str, layer: Layer, operation: str, dtype: str, request: Request
) -> Contest:
    ours = functools.partial(jaxconv.conv_general_dilated, implementation=request.implementation)
    peer = layer.function(operation, lax.conv_general_dilated)
    entrants = {"lax": Entrant(peer), "jaxconv": Entrant(layer.function(operation, ours))}
    if not on_gpu() and layer.overpadded:  # lax on a CPU gets this input gradient wrong.
        sound = functools.partial(jaxconv.conv_general_dilated, implementation="xla")
        entrants = {"reference": Entrant(layer.function(operation, sound)), **entrants}
    if on_gpu() and layer.rank == 3:  # XLA transposes these to channels-first unless told not to.
        entrants["lax_nhwc"] = Entrant(peer, {"xla_gpu_force_conv_nhwc": True})
    if request.implementation == "cpu" and cores() > 1:
        entrants["serial"] = _Serial(entrants["jaxconv"].function)
    if request.implementation == "cpu" and importlib.util.find_spec("torch"):
        from jaxconv._bench.onednn import OneDnn

        entrants["onednn"] = OneDnn(peer, layer=layer, operation=operation, dtype=dtype)
    return Contest(name, layer.operands(operation, dtype), entrants, tolerance_for(dtype))


def _model_contest(name: str, model: Model, dtype: str, request: Request) -> Contest:
    ours = functools.partial(jaxconv.conv, implementation=request.implementation)
    entrants = {"lax": Entrant(model.function(lax_conv)), "jaxconv": Entrant(model.function(ours))}
    tolerance = tolerance_for(dtype) * _MODEL_SLACK[model.operation]
    return Contest(name, model.operands(dtype), entrants, tolerance)


def _rows(request: Request) -> Iterator[tuple[dict[str, Any], Contest]]:
    for dtype in request.dtypes:
        for work in request.workloads(on_gpu()):
            for operation in [work.operation] if isinstance(work, Model) else request.operations:
                name = f"{work.name} {operation} {dtype}"
                row: dict[str, Any] = {
                    "name": work.name,
                    "kind": work.kind,
                    "operation": operation,
                    "dtype": dtype,
                    "x": work.x,
                }
                if isinstance(work, Model):
                    yield row, _model_contest(name, work, dtype, request)
                else:
                    size = work.elements * jnp.dtype(dtype).itemsize
                    row |= {"w": work.w, "flops": work.flops, "bytes": size}
                    yield row, _layer_contest(name, work, operation, dtype, request)


def measure(request: Request, done: Collection[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the report's header and then its rows, leaving out what is `done`."""
    request = request.resolved()
    rows = {contest.name: (row, contest) for row, contest in _rows(request)}
    if HEADER not in done:
        header = {
            "environment": describe_environment(),
            "implementation": request.implementation,
            "jobs": request.jobs,
            "planned_rows": len(rows),
            "rivals": sorted({name for _, contest in rows.values() for name in contest.entrants}),
            "bytes_per_second": ceilings.bytes_per_second(),
            "flops_per_second": {d: ceilings.flops_per_second(d) for d in request.dtypes},
        }
        yield HEADER, header
    remaining = [contest for name, (_, contest) in rows.items() if name not in done]
    for name, results in hold(remaining, request.jobs):
        yield name, {**rows[name][0], "results": {n: vars(r) for n, r in results.items()}}
