"""Registers the handlers, and emits the custom call in one of its versions."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.interpreters import mlir

from jaxconv import _native
from jaxconv._core.convolution import Convolution
from jaxconv._core.schemes import successors
from jaxconv._core.versions import oldest_version_for, target_name, targets
from jaxconv._lowering.sharding.rule import sharding_rule
from jaxconv._system import devices

if TYPE_CHECKING:
    from jaxconv._selection.planning import Choice

DISABLED_SAFETY_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, targets()))


def register_handlers() -> None:
    """Starts no backend: JAX queues a registration until its platform is first used."""
    devices.cap_instruction_set()
    found = [("cpu", _native.cpu.handlers())]
    if _native.has_cuda:
        _native.cuda.set_successors(successors())
        found += [("CUDA", _native.cuda.handlers()), ("cpu", _native.simulator.handlers())]
    for platform, handlers in found:
        for target, stages in handlers.items():
            jax.ffi.register_ffi_target(target, stages, platform=platform)
            jax.ffi.register_ffi_target_as_batch_partitionable(target)


def emit(
    ctx: mlir.LoweringRuleContext,
    instance: Convolution,
    count: int,
    choice: "Choice",
    operands: Sequence[mlir.ir.Value],
) -> tuple[list[Any], list[jax.core.ShapedArray]]:
    """Runs `count` instances, which the operands and results hold along their first axis."""
    version = oldest_version_for(instance)
    avals_in, avals_out = (
        [jax.core.ShapedArray((count, *tensor.shape), tensor.dtype) for tensor in tensors]
        for tensors in (instance.operand_tensors, instance.result_tensors)
    )
    avals_out.append(jax.core.ShapedArray((count, choice.workspace_bytes), np.dtype(np.uint8)))
    rule = jax.ffi.ffi_lowering(
        target_name(choice.implementation, version),
        extra_attributes=_partitioning(avals_in, avals_out) if count > 1 else {},
    )
    *results, _ = rule(
        ctx.replace(avals_in=avals_in, avals_out=avals_out),
        *operands,
        **version.attributes(instance, choice.scheme, choice.split_k),
    )
    return results, avals_out[:-1]


def in_own_layouts(*results: jax.Array) -> list[jax.Array]:
    """When XLA reshapes an array, it moves the axes of size one to the front of the layout. To
    return such a result, it would then copy it, though no element has moved."""

    def pinned(array: jax.Array) -> jax.Array:
        would_move = 1 in itertools.dropwhile(lambda size: size == 1, array.shape)
        if not would_move or array.dtype != np.float32:  # XLA may widen others to constrain them.
            return array
        return with_layout_constraint(array, Layout(tuple(range(array.ndim))))

    return list(map(pinned, results))


def _partitioning(
    avals_in: Sequence[jax.core.ShapedArray], avals_out: Sequence[jax.core.ShapedArray]
) -> dict[str, mlir.ir.Attribute]:
    """Tells both of XLA's partitioners that the instance axis, and no other, may be sharded."""
    operands, results = (
        [[("instance", a.shape[0]), *(("", size) for size in a.shape[1:])] for a in avals]
        for avals in (avals_in, avals_out)
    )
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "1"}),
        "sdy.sharding_rule": sharding_rule(operands, results),
    }
