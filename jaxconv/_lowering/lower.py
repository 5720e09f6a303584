"""Turns the primitive into a custom call, or into lax's convolution."""

import dataclasses
import functools
import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxconv._core import apart
from jaxconv._core.convolution import Convolution
from jaxconv._core.params import ConvolutionParams
from jaxconv._lowering import custom_call, xla
from jaxconv._lowering.sharding import partitioner, program, survey
from jaxconv._lowering.sharding.instances import Instances
from jaxconv._lowering.sharding.partition import Partition
from jaxconv._selection import hosts, precision
from jaxconv._selection.choice import choose, tunable
from jaxconv._selection.circumstances import circumstances
from jaxconv._selection.dispatch import Dispatch
from jaxconv._selection.planning import Choice
from jaxconv._selection.support import refusal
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
    if results := sharded(run, platform, ctx, operands, convolution, dispatch):
        return results
    target = _target(ctx, platform)
    instances, choice = _choose(run, convolution, dispatch, target, len(_teams(ctx)[0]))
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
    merged = inline(ctx, instances.merge, avals, results)
    if choice.implementation == "cpu" and len(_teams(ctx)[0]) == 1 and not target.for_export:
        return inline(ctx, custom_call.in_own_layouts, ctx.avals_out, merged)
    return merged


def sharded(
    run: Run,
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[mlir.ir.Value],
    convolution: Convolution,
    dispatch: Dispatch,
) -> Sequence[mlir.ir.Value] | None:
    """A placeholder, if there are devices to divide the call and ours may run their parts."""
    teams, target, name = _teams(ctx), _target(ctx, platform), dispatch.implementation
    request = partitioner.Request(convolution, dispatch, ctx.module_context.platforms[0], teams)
    if (notes := survey.notes.get()) is not None:
        if len(teams[0]) == 1:
            zeros = [tensor.struct for tensor in convolution.result_tensors]
            return inline(ctx, lambda *_: list(map(jnp.zeros_like, zeros)), ctx.avals_in, operands)
        note = functools.partial(survey.note, notes, dispatch)
        return partitioner.emit(ctx, request, note, id(notes), operands)
    if len(teams[0]) == 1 or not may_be_ours(convolution, dispatch, target) or _obstacle(target):
        return None
    assert platform
    # XLA would wrap an error in its own, so what holds for a part of any size is raised now.
    choose(_one_pixel(convolution), Dispatch(name), target)

    def compute(partition: Partition, *shards: jax.Array) -> list[jax.Array]:
        if partition.repeats_work:
            warnings.warn(
                f"jaxconv gathers the weights of {convolution}, and the devices repeat each "
                'other\'s work. Shard their last axis instead, or pass implementation="xla".',
                stacklevel=1,
            )
        bind = functools.partial(run, implementation=name, tiling=dispatch.tiling)
        return program.compute(bind, partition, *shards)

    request = dataclasses.replace(request, platform=platform)
    return partitioner.emit(
        ctx, request, compute, circumstances(name or platform, target), operands
    )


def may_be_ours(convolution: Convolution, dispatch: Dispatch, target: Target) -> bool:
    """False if XLA runs every part of the call, and so may as well partition it."""
    name = dispatch.implementation
    if name == "xla" or target.platform is None or convolution.is_empty:
        return False
    return not refusal(convolution, name or target.platform)


def _one_pixel(convolution: Convolution) -> Convolution:
    shape = (1,) * len(convolution.x_shape)
    params = ConvolutionParams(shape[2:])
    return Convolution.of(params, shape, shape, convolution.lhs_dtype)


def _obstacle(target: Target) -> str | None:
    """Why XLA cannot ask us for the devices' programs, if it cannot."""
    if target.for_export:
        return "the program is exported"
    return None if partitioner.is_available() else f"it does not know jax {jax.__version__}"


def _choose(
    run: Run, convolution: Convolution, dispatch: Dispatch, target: Target, devices: int
) -> tuple[Instances, Choice]:
    instances = Instances(convolution, 1)
    if devices > 1 and may_be_ours(convolution, dispatch, target):  # But not to partition.
        reason = f"jaxconv cannot partition it: {_obstacle(target)}"
        if dispatch.implementation is None:
            return instances, Choice("xla", reason)
        instances = Instances.cut(convolution, devices)
        divided = f" but its {'groups' if instances.by_groups else 'batch'}"
        warnings.warn(
            f"{convolution} will be gathered along every sharded axis"
            f"{divided * (instances.count > 1)}, because {reason}. Use shard_map, or "
            "implementation=None, which leaves the call to XLA.",
            stacklevel=1,
        )
    if settings.autotune() and (implementation := tunable(instances.one, dispatch, target)):
        first_use.tune(run, instances.one.as_tuned(), implementation, target.across_hosts)
    return instances, choose(instances.one, dispatch, target)


def _target(ctx: mlir.LoweringRuleContext, platform: str | None) -> Target:
    module = ctx.module_context
    return Target(
        platform,
        module.lowering_parameters.for_export,
        across_hosts=hosts.may_span_hosts(sum(map(len, _teams(ctx)))),
        platforms=(*module.platforms,),
    )


def _teams(ctx: mlir.LoweringRuleContext) -> tuple[tuple[int, ...], ...]:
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
