"""Registers the handlers, and emits the custom call that ffi/call.h describes."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.interpreters import mlir

from jaxconv import _native
from jaxconv._core.convolution import ACTIVATIONS, Convolution
from jaxconv._core.schemes import successors
from jaxconv._system import devices

if TYPE_CHECKING:
    from jaxconv._selection.planning import Choice

TARGETS = {
    "cpu": "jaxconv_cpu_v1",
    "cuda": "jaxconv_cuda_v1",
    "simulator": "jaxconv_simulator_v1",
}

DISABLED_SAFETY_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, TARGETS.values()))


def register_handlers() -> None:
    """Starts no backend: JAX queues a registration until its platform is first used."""
    devices.cap_instruction_set()
    handlers: dict[str, tuple[Any, str]] = {"cpu": (_native.cpu.handler(), "cpu")}
    if _native.has_cuda:
        _native.cuda.set_successors(successors())
        handlers["cuda"] = (_native.cuda.handlers(), "CUDA")
        handlers["simulator"] = (_native.simulator.handler(), "cpu")
    for name, (handler, platform) in handlers.items():
        jax.ffi.register_ffi_target(TARGETS[name], handler, platform=platform)
        jax.ffi.register_ffi_target_as_batch_partitionable(TARGETS[name])


def attributes(instance: Convolution, scheme: str = "", split_k: int = 0) -> dict[str, Any]:
    return {
        "params": {name: np.int64(value) for name, value in instance.geometry().items()},
        "options": {
            "has_bias": np.int64(instance.bias_dtype is not None),
            "has_residual": np.int64(instance.residual),
            "activation": np.int64(list(ACTIVATIONS).index(instance.activation)),
            "scheme": scheme,
            "split_k": np.int64(split_k),
        },
    }


def emit(
    ctx: mlir.LoweringRuleContext,
    instance: Convolution,
    count: int,
    choice: "Choice",
    operands: Sequence[mlir.ir.Value],
) -> tuple[Any, jax.core.ShapedArray]:
    """Runs `count` instances, which the operands hold along their first axis."""
    workspace = jax.ShapeDtypeStruct((choice.workspace_bytes,), np.uint8)
    avals_in, avals_out = (
        [jax.core.ShapedArray((count, *tensor.shape), tensor.dtype) for tensor in tensors]
        for tensors in (instance.operands, (instance.result, workspace))
    )
    rule = jax.ffi.ffi_lowering(
        TARGETS[choice.implementation],
        extra_attributes=_partitioning(avals_in, avals_out) if count > 1 else {},
    )
    result, _ = rule(
        ctx.replace(avals_in=avals_in, avals_out=avals_out),
        *operands,
        **attributes(instance, choice.scheme, choice.split_k),
    )
    return result, avals_out[0]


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
