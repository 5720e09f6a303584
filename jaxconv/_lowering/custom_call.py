"""Registers the handlers, and emits the custom call in one of its versions."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.interpreters import mlir

from jaxconv import _native
from jaxconv._core.convolution import Convolution
from jaxconv._core.schemes import successors
from jaxconv._core.versions import oldest_version_for, target_name, targets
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


def _partitioning(
    avals_in: Sequence[jax.core.ShapedArray], avals_out: Sequence[jax.core.ShapedArray]
) -> dict[str, mlir.ir.Attribute]:
    """Tells both of XLA's partitioners that the instance axis, and no other, may be sharded."""
    names = _factor_names()
    instance_axis = next(names)
    whole: dict[str, int] = {}

    def factors(aval: jax.core.ShapedArray) -> str:
        own = {next(names): size for size in aval.shape[1:]}
        whole.update(own)
        return f"[{', '.join([instance_axis, *own])}]"

    operands, results = (", ".join(map(factors, avals)) for avals in (avals_in, avals_out))
    sizes = {instance_axis: avals_in[0].shape[0], **whole}
    rule = (
        f"#sdy.op_sharding_rule<({operands})->({results}) "
        f"{{{', '.join(f'{name}={size}' for name, size in sizes.items())}}} "
        f"need_replication={{{', '.join(whole)}}}, custom>"
    )
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "1"}),
        "sdy.sharding_rule": mlir.ir.Attribute.parse(rule),
    }


def _factor_names() -> Iterator[str]:
    """Shardy insists on these, in this order."""
    yield from "ijklmnopqrstuvwxyz"
    yield from (f"z_{number}" for number in itertools.count(1))
