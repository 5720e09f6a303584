"""Turns the primitive into a custom call, or into lax's convolution."""

import functools
import logging
import warnings
from collections.abc import Sequence

from jax.interpreters import mlir

from jaxconv._core import apart
from jaxconv._core.convolution import Convolution
from jaxconv._lowering import custom_call, xla
from jaxconv._lowering.context import inline, target_of, teams_of
from jaxconv._lowering.sharding import deferral
from jaxconv._lowering.sharding.instances import Instances
from jaxconv._selection import precision
from jaxconv._selection.choice import choose, tunable
from jaxconv._selection.dispatch import Dispatch
from jaxconv._selection.planning import Choice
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
    if results := deferral.placeholder(run, platform, ctx, operands, convolution, dispatch):
        return results
    target = target_of(ctx, platform)
    instances, choice = _choose(run, convolution, dispatch, target, len(teams_of(ctx)[0]))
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
    if choice.implementation == "cpu" and len(teams_of(ctx)[0]) == 1 and not target.for_export:
        return inline(ctx, custom_call.in_own_layouts, ctx.avals_out, merged)
    return merged


def _choose(
    run: Run, convolution: Convolution, dispatch: Dispatch, target: Target, devices: int
) -> tuple[Instances, Choice]:
    """For a call that does not wait for the partitioner, though it may have several devices."""
    instances = Instances(convolution, 1)
    if devices > 1 and deferral.may_be_ours(convolution, dispatch, target):
        reason = f"jaxconv cannot partition it: {deferral.obstacle(target)}"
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
