"""Has XLA ask us for one device's program, once it knows how a call's tensors are sharded.

Lowering emits a placeholder. XLA spreads the shardings through it by its rule, and then calls
`_partition`, while it compiles.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jaxlib import xla_client

from jaxconv._core.convolution import Convolution
from jaxconv._core.tensors import Tensor
from jaxconv._lowering.sharding import private, program, rule
from jaxconv._lowering.sharding.grid import Cut
from jaxconv._lowering.sharding.partition import Layout, Partition, cuttable_axes, roles
from jaxconv._selection.dispatch import Dispatch

TARGET = "jaxconv_sharded"

HloSharding = Any


@dataclasses.dataclass(frozen=True)
class Request:
    """What a placeholder stands for."""

    convolution: Convolution
    dispatch: Dispatch
    platform: str
    # A row of devices for each part that shard_map has made. XLA partitions one, for them all.
    teams: tuple[tuple[int, ...], ...]


_requests: dict[bytes, tuple[Request, Callable[..., Any]]] = {}


@functools.cache
def is_available() -> bool:
    return private.register_partitioner(TARGET, _propagate, _partition, _infer)


def emit(
    ctx: mlir.LoweringRuleContext,
    request: Request,
    compute: Callable[..., list[jax.Array]],
    circumstances: object,
    operands: Sequence[mlir.ir.Value],
) -> Sequence[mlir.ir.Value]:
    """A placeholder for `compute(partition, *shards)`.

    Its name stands for that program in the persistent cache, so `circumstances` must hold whatever
    else decides it.
    """
    description = repr((dataclasses.astuple(request), circumstances))
    name = hashlib.sha256(description.encode()).hexdigest()
    _requests[name.encode()] = request, compute

    call, role = request.convolution, roles(request.convolution)

    def axes(tensor: Tensor) -> rule.Axes:
        named = {i: role[tensor.like][axis] for i, axis in cuttable_axes(tensor).items()}
        return [(named.get(i), size) for i, size in enumerate(tensor.shape)]

    inputs = list(map(axes, call.operand_tensors))
    if len(request.teams) > 1:
        operands = [*operands, _roll_call(ctx)]
        inputs.append([(None, len(request.teams[0]))])
    types = [
        mlir.ir.RankedTensorType.get(tensor.shape, mlir.dtype_to_ir_type(tensor.dtype))
        for tensor in call.result_tensors
    ]
    placeholder = stablehlo.CustomCallOp(
        types,
        list(operands),
        call_target_name=mlir.ir.StringAttr.get(TARGET),
        backend_config=mlir.ir.StringAttr.get(name),
        api_version=mlir.i32_attr(2),
    )
    outputs = list(map(axes, call.result_tensors))
    placeholder.attributes["sdy.sharding_rule"] = rule.sharding_rule(inputs, outputs)
    return placeholder.results


def _roll_call(ctx: mlir.LoweringRuleContext) -> mlir.ir.Value:
    """An operand whose k-th shard is on a team's k-th device, which XLA may number otherwise."""
    context: Any = ctx.module_context.axis_context
    sizes, kinds = context.mesh.shape, jax.sharding.AxisType
    free = tuple(axis for axis in sizes if axis not in context.manual_axes)
    types = tuple(kinds.Auto if axis in free else kinds.Manual for axis in sizes)

    def make() -> list[jax.Array]:
        entries = jnp.zeros(math.prod(sizes[axis] for axis in free), np.int32)
        return [jax.lax.with_sharding_constraint(entries, jax.P(free))]

    mesh = jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes), types)
    with jax.sharding.use_abstract_mesh(mesh):
        [value] = mlir.lower_fun(make)(ctx.replace(avals_in=[], tokens_out=None))
    return value


class _Numbering:
    """Translates XLA's shardings, which are of one team, into cuts over all devices, and back."""

    def __init__(self, request: Request, operands: Sequence[HloSharding]) -> None:
        teams = np.array(request.teams)
        numbers = operands[-1].tile_assignment_devices() if len(teams) > 1 else teams[0]
        self.devices = teams[:, np.argsort(numbers)]  # By team, and by XLA's number.
        self.teams = self._cut(np.arange(len(teams))[:, None])

    def _cut(self, shards: np.ndarray) -> Cut:
        by_device = np.empty(self.devices.size, int)
        by_device[self.devices] = shards
        return Cut(tuple(by_device.tolist()))

    def layout(self, sharding: HloSharding | None, rank: int) -> Layout:
        if sharding is None or not sharding.is_tiled():
            return {}
        counts = sharding.tile_assignment_dimensions()
        places = np.unravel_index(np.argsort(sharding.tile_assignment_devices()), counts)
        return {axis: self._cut(places[axis]) for axis in range(rank) if counts[axis] > 1}

    def sharding(self, layout: Layout, rank: int) -> HloSharding:
        if not layout:
            return xla_client.HloSharding.replicate()
        places = [np.array(layout[axis].shards)[self.devices[0]] for axis in sorted(layout)]
        counts = [layout[axis].count if axis in layout else 1 for axis in range(rank)]
        tiles = np.lexsort(places[::-1]).astype(np.int64).reshape(*counts, -1)
        replicas = [xla_client.OpSharding.Type.REPLICATED]
        if tiles.shape[-1] == 1:
            tiles, replicas = tiles[..., 0], []
        return xla_client.HloSharding.subgroup_with_device_ordering(tiles, replicas)


def _read(
    request: Request, operands: Sequence[HloSharding], result: HloSharding | None
) -> tuple[Partition, Callable[[Tensor], HloSharding]]:
    numbering, tensors = _Numbering(request, operands), request.convolution.main_tensors
    pairs = zip(tensors, [*operands[:2], result], strict=True)
    given = {t.like: numbering.layout(sharding, len(t.shape)) for t, sharding in pairs}
    partition = Partition(request.convolution, given, numbering.teams)
    return partition, lambda t: numbering.sharding(partition.held(t), len(t.shape))


def _partition(
    _: Any, operands: list[HloSharding], shape: Any, results: HloSharding, name: bytes
) -> tuple[bytes, list[HloSharding], HloSharding]:
    """One device's program, and how XLA must shard its operands and results."""
    request, compute = _requests[name]
    call, devices = request.convolution, len(request.teams) * len(request.teams[0])
    result = results.tuple_elements()[0] if shape.is_tuple() else results
    partition, sharding_of = _read(request, operands, result)
    roll_call = operands[len(call.operand_tensors) :]
    jaxpr = program.trace(compute, partition, *(np.zeros(1, np.int32) for _ in roll_call))
    module = private.module_of(jaxpr, request.platform, devices)
    wanted = [*map(sharding_of, call.operand_tensors), *roll_call]
    return module, wanted, _of_results(shape, call, sharding_of)


def _of_results(shape: Any, call: Convolution, sharding_of: Callable[..., Any]) -> HloSharding:
    each = list(map(sharding_of, call.result_tensors))
    return xla_client.HloSharding.tuple_sharding(shape, each) if shape.is_tuple() else each[0]


# These two replace the rule under `jax_use_shardy_partitioner=False`.
def _infer(_: Any, operands: list[HloSharding | None], shape: Any, name: bytes) -> HloSharding:
    request, _ = _requests[name]
    return _of_results(shape, request.convolution, _read(request, operands, None)[1])


def _propagate(sharding: HloSharding, *_: Any) -> HloSharding:
    return sharding
