"""Whether a call waits for XLA's partitioner, or is lowered at once."""

import functools
import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import ConvolutionParams
from jaxconv._lowering.context import inline, target_of, teams_of
from jaxconv._lowering.sharding import partitioner, program, survey
from jaxconv._lowering.sharding.partition import Partition
from jaxconv._selection.choice import choose
from jaxconv._selection.circumstances import circumstances
from jaxconv._selection.dispatch import Dispatch
from jaxconv._selection.support import refusal
from jaxconv._selection.target import Target
from jaxconv._tuning.candidates import Run


def placeholder(
    run: Run,
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[mlir.ir.Value],
    convolution: Convolution,
    dispatch: Dispatch,
) -> Sequence[mlir.ir.Value] | None:
    """Its results, if there are devices to divide the call and ours may run their parts."""
    teams, notes = teams_of(ctx), survey.notes.get()
    if notes is not None and len(teams[0]) == 1:
        zeros = [tensor.struct for tensor in convolution.result_tensors]
        return inline(ctx, lambda *_: list(map(jnp.zeros_like, zeros)), ctx.avals_in, operands)
    if len(teams[0]) == 1:
        return None
    request = partitioner.Request(convolution, dispatch, platform or "cpu", teams)
    if notes is not None:
        note = functools.partial(survey.note, notes, dispatch)
        return partitioner.emit(ctx, request, note, id(notes), operands)

    target, name = target_of(ctx, platform), dispatch.implementation
    if not may_be_ours(convolution, dispatch, target) or obstacle(target):
        return None
    # XLA would wrap an error in its own, so what holds for a part of any size is raised now.
    choose(_one_pixel(convolution), Dispatch(name), target)
    bind = functools.partial(run, implementation=name, tiling=dispatch.tiling)
    decisive = circumstances(name or request.platform, target)
    return partitioner.emit(ctx, request, functools.partial(_compute, bind), decisive, operands)


def _compute(bind: Run, partition: Partition, *shards: jax.Array) -> list[jax.Array]:
    if partition.repeats_work:
        warnings.warn(
            f"jaxconv gathers the weights of {partition.whole}, and the devices repeat each "
            'other\'s work. Shard their last axis instead, or pass implementation="xla".',
            stacklevel=1,
        )
    return program.compute(bind, partition, *shards)


def may_be_ours(convolution: Convolution, dispatch: Dispatch, target: Target) -> bool:
    """False if XLA runs every part of the call, and so may as well partition it."""
    name = dispatch.implementation
    if name == "xla" or target.platform is None or convolution.is_empty:
        return False
    return not refusal(convolution, name or target.platform)


def _one_pixel(convolution: Convolution) -> Convolution:
    shape = (1,) * len(convolution.x_shape)
    params = ConvolutionParams(shape[2:])
    lhs, _, result = convolution.unfused().dtypes
    return Convolution.of(params, shape, shape, lhs, result_dtype=result)


def obstacle(target: Target) -> str | None:
    """Why XLA cannot ask us for the devices' programs, if it cannot."""
    if target.for_export:
        return "the program is exported"
    return None if partitioner.is_available() else f"it does not know jax {jax.__version__}"
