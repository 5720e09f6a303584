"""What a lowering rule knows of the program around it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jaxconv._selection import hosts
from jaxconv._selection.target import Target


def target_of(ctx: mlir.LoweringRuleContext, platform: str | None) -> Target:
    module = ctx.module_context
    return Target(
        platform,
        module.lowering_parameters.for_export,
        across_hosts=hosts.may_span_hosts(sum(map(len, teams_of(ctx)))),
        platforms=(*module.platforms,),
    )


def teams_of(ctx: mlir.LoweringRuleContext) -> tuple[tuple[int, ...], ...]:
    """The program's devices, in a row for each part that shard_map has made of the work."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.SPMDAxisContext):
        return (tuple(range(getattr(context, "num_devices", 1))),)
    sizes = context.mesh.shape
    manual = [i for i, axis in enumerate(sizes) if axis in context.manual_axes]
    devices = np.arange(context.mesh.size).reshape(*sizes.values())
    devices = np.moveaxis(devices, manual, range(len(manual)))
    return tuple(map(tuple, devices.reshape(math.prod(devices.shape[: len(manual)]), -1).tolist()))


def inline(
    ctx: mlir.LoweringRuleContext,
    function: Callable[..., Sequence[jax.Array]],
    avals: Sequence[Any],
    values: Sequence[mlir.ir.Value],
) -> Sequence[mlir.ir.Value]:
    """Emits a JAX function of plain arrays. Their sharding is the partitioner's business."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
        return mlir.lower_fun(function)(ctx.replace(avals_in=plain, tokens_out=None), *values)
