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
from jax import lax
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jaxlib import xla_client

from jaxconv._core.convolution import Convolution
from jaxconv._core.tensors import Tensor
from jaxconv._lowering.sharding import private
from jaxconv._lowering.sharding.grid import trace
from jaxconv._lowering.sharding.partition import Partition
from jaxconv._lowering.sharding.rule import Axes, sharding_rule
from jaxconv._lowering.sharding.translation import HloSharding, Translation, axes_of
from jaxconv._selection.dispatch import Dispatch

TARGET = "jaxconv_sharded"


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

    call = request.convolution
    inputs = [axes_of(call, tensor) for tensor in call.operand_tensors]
    outputs = [axes_of(call, tensor) for tensor in call.result_tensors]
    # These reshapes cancel those of vmap's rule.
    operands = list(map(_reshaped, operands, map(_shape, inputs)))
    if isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext):
        operands.append(_roll_call(ctx))
        inputs.append([("", len(request.teams[0]))])
    types = [
        mlir.ir.RankedTensorType.get(_shape(axes), mlir.dtype_to_ir_type(tensor.dtype))
        for axes, tensor in zip(outputs, call.result_tensors, strict=True)
    ]
    placeholder = stablehlo.CustomCallOp(
        types,
        operands,
        call_target_name=mlir.ir.StringAttr.get(TARGET),
        backend_config=mlir.ir.StringAttr.get(name),
        api_version=mlir.i32_attr(2),
    )
    placeholder.attributes["sdy.sharding_rule"] = sharding_rule(inputs, outputs)
    return list(map(_reshaped, placeholder.results, (t.shape for t in call.result_tensors)))


def _shape(axes: Axes) -> list[int]:
    return [size for _, size in axes]


def _reshaped(value: mlir.ir.Value, shape: Sequence[int]) -> mlir.ir.Value:
    own = mlir.ir.RankedTensorType(value.type)
    wanted = mlir.ir.RankedTensorType.get(shape, own.element_type)
    return value if own == wanted else stablehlo.reshape(wanted, value)


def _roll_call(ctx: mlir.LoweringRuleContext) -> mlir.ir.Value:
    """An operand whose k-th shard is on a team's k-th device, which XLA may number otherwise."""
    context: Any = ctx.module_context.axis_context
    sizes, kinds = context.mesh.shape, jax.sharding.AxisType
    free = tuple(axis for axis in sizes if axis not in context.manual_axes)
    types = tuple(kinds.Auto if axis in free else kinds.Manual for axis in sizes)

    def make() -> list[jax.Array]:
        entries = jnp.zeros(math.prod(sizes[axis] for axis in free), np.int32)
        return [lax.with_sharding_constraint(entries, jax.P(free))]

    mesh = jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes), types)
    with jax.sharding.use_abstract_mesh(mesh):
        [value] = mlir.lower_fun(make)(ctx.replace(avals_in=[], tokens_out=None))
    return value


def _read(
    request: Request, operands: Sequence[HloSharding], result: HloSharding | None
) -> tuple[Partition, Translation]:
    call, teams = request.convolution, np.array(request.teams)
    has_roll_call = len(operands) > len(call.operand_tensors)
    numbers = operands[-1].tile_assignment_devices() if has_roll_call else teams[0]
    translation = Translation(call, teams, numbers)
    pairs = zip(call.main_tensors, [*operands[:2], result], strict=True)
    given = {tensor.like: translation.layout(tensor, sharding) for tensor, sharding in pairs}
    return Partition(call, given, translation.teams), translation


def _partition(
    _: Any, operands: list[HloSharding], shape: Any, results: HloSharding, name: bytes
) -> tuple[bytes, list[HloSharding], HloSharding]:
    """One device's program, and how XLA must shard its operands and results."""
    request, compute = _requests[name]
    result = results.tuple_elements()[0] if shape.is_tuple() else results
    partition, translation = _read(request, operands, result)
    call, tensors = request.convolution, request.convolution.operand_tensors

    def unfolded(tensor: Tensor) -> jax.ShapeDtypeStruct:
        shape = translation.shard_shape(tensor, partition.held(tensor))
        return jax.ShapeDtypeStruct(shape, tensor.dtype)

    def on_shards(*arrays: jax.Array) -> list[jax.Array]:
        shapes = (partition.shard(tensor).shape for tensor in tensors)
        found = compute(partition, *map(lax.reshape, arrays, shapes))
        return list(map(lax.reshape, found, (unfolded(t).shape for t in call.result_tensors)))

    roll_call = operands[len(tensors) :]
    arrays = [*map(unfolded, tensors), *(np.zeros(1, np.int32) for _ in roll_call)]
    devices = len(partition.teams.shards)
    module = private.module_of(trace(on_shards, devices, *arrays), request.platform, devices)
    wanted = [translation.sharding(tensor, partition.held(tensor)) for tensor in tensors]
    return module, [*wanted, *roll_call], _of_results(shape, partition, translation)


def _of_results(shape: Any, partition: Partition, translation: Translation) -> HloSharding:
    each = [translation.sharding(t, partition.held(t)) for t in partition.whole.result_tensors]
    return xla_client.HloSharding.tuple_sharding(shape, each) if shape.is_tuple() else each[0]


# These two replace the rule under `jax_use_shardy_partitioner=False`.
def _infer(_: Any, operands: list[HloSharding | None], shape: Any, name: bytes) -> HloSharding:
    return _of_results(shape, *_read(_requests[name][0], operands, None))


def _propagate(sharding: HloSharding, *_: Any) -> HloSharding:
    return sharding
