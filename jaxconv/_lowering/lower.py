"""Turns the primitive into a custom call, or into lax's convolution."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jaxconv._core import apart
from jaxconv._core.convolution import Convolution
from jaxconv._lowering import custom_call, xla
from jaxconv._lowering.instances import Instances
from jaxconv._selection import hosts, precision
from jaxconv._selection.choice import choose, tunable
from jaxconv._selection.dispatch import Dispatch
from jaxconv._selection.target import Target
from jaxconv._system import settings
from jaxconv._tuning import first_use
from jaxconv._tuning.candidates import Run

logger = logging.getLogger("jaxconv")


def lower(
    run: Run,
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    convolution: Convolution,
    dispatch: Dispatch,
) -> Sequence[mlir.ir.Value]:
    module = ctx.module_context
    devices, undivided = _device_counts(module.axis_context)
    instances = Instances.cut(convolution, undivided)
    target = Target(
        platform,
        module.lowering_parameters.for_export,
        across_hosts=hosts.may_span_hosts(devices),
        platforms=(*module.platforms,),
    )
    if settings.autotune() and (implementation := tunable(instances.one, dispatch, target)):
        first_use.tune(run, instances.one.as_tuned(), implementation, target.across_hosts)
    choice = choose(instances.one, dispatch, target)
    # Python shows warnings, but not debug records, without being configured.
    level = logging.WARNING if settings.log() else logging.DEBUG
    logger.log(level, "jaxconv: %s runs on %s", convolution, choice)

    if choice.implementation == "xla":
        if platform == "cuda" and dispatch.implementation is None:
            convolution = precision.at_needed_precision(convolution)
        in_lax = functools.partial(xla.convolve, convolution, platform)
        with xla.redirection(None):
            return inline(ctx, in_lax, ctx.avals_in, operands)
    if choice.apart:
        bind = functools.partial(
            run, implementation=dispatch.implementation, tiling=dispatch.tiling
        )
        around = functools.partial(apart.around, bind, choice.apart, convolution)
        return inline(ctx, around, ctx.avals_in, operands)
    stacked = inline(ctx, instances.split, ctx.avals_in, operands)
    results, avals = custom_call.emit(ctx, instances.one, instances.count, choice, stacked)
    return inline(ctx, instances.merge, avals, results)


def _device_counts(axis_context: Any) -> tuple[int, int]:
    """The program's devices, and over how many XLA may still partition this part of it."""
    if isinstance(axis_context, mlir.SPMDAxisContext):
        sizes = axis_context.mesh.shape.items()
        undivided = math.prod(size for axis, size in sizes if axis not in axis_context.manual_axes)
        return axis_context.mesh.size, undivided
    devices = getattr(axis_context, "num_devices", 1)
    return devices, devices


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
