"""The JAX primitive. Its three operations are each other's transposes, so it has derivatives of
every order, in both modes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxconv import _batching, _lowering
from jaxconv._convolution import TENSORS, Convolution, widened
from jaxconv._schemes import TilingScheme
from jaxconv._selection import KERNEL_DTYPES, Dispatch, refusal, refused

conv_p = Primitive("jaxconv")


def run(
    convolution: Convolution,
    *operands: jax.Array,
    implementation: str | None = None,
    tiling: TilingScheme | None = None,
) -> jax.Array:
    """Runs any of the three operations on `convolution.operands`."""
    return apply(convolution, Dispatch.parse(implementation, tiling), *operands)


def apply(convolution: Convolution, dispatch: Dispatch, *operands: jax.Array) -> jax.Array:
    name = dispatch.implementation
    if name not in (None, "xla") and (reason := refusal(convolution, name)):
        raise refused(name, convolution, reason)
    return _bind(dispatch, convolution, *_varying_alike(operands))


def convs_saveable(primitive: Primitive, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves jaxconv's results, and all that `dots_saveable` does."""
    return primitive is conv_p or jax.checkpoint_policies.dots_saveable(primitive, *args, **params)


def _bind(dispatch: Dispatch, convolution: Convolution, *operands: jax.Array) -> jax.Array:
    return conv_p.bind(*operands, convolution=convolution, dispatch=dispatch)


def _varying_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside shard_map, the transpose of this cast is the all-reduce of the weight gradient."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    everywhere = frozenset().union(*varying)
    return [
        lax.pcast(operand, tuple(sorted(everywhere - own, key=str)), to="varying")
        if own != everywhere
        else operand
        for operand, own in zip(operands, varying, strict=True)
    ]


def _abstract_eval(*avals: Any, convolution: Convolution, dispatch: Dispatch) -> Any:
    expected = [(operand.shape, operand.dtype) for operand in convolution.operands]
    if [(aval.shape, aval.dtype) for aval in avals] != expected:
        raise TypeError(f"{convolution} cannot take {', '.join(map(str, avals))}")
    return avals[0].update(
        shape=convolution.result.shape, dtype=convolution.result_dtype, weak_type=False
    )


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    convolution: Convolution,
    dispatch: Dispatch,
) -> tuple[jax.Array, Any]:
    # The derivative needs the activation's input, which a fused call would not keep.
    affine = convolution.replace(activation=None)
    sums = _bind(dispatch, affine, *primals)
    lhs, rhs = primals[:2]
    d_lhs, d_rhs, d_bias, d_residual = convolution.unpack(
        [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    )

    bilinear = functools.partial(_bind, dispatch, convolution.without_epilogue())
    terms = [] if d_residual is None else [d_residual]
    if d_lhs is not None:
        terms.append(bilinear(d_lhs, rhs))
    if d_rhs is not None:
        terms.append(bilinear(lhs, d_rhs))
    if d_bias is not None:
        # Widened first, so that the transpose sums in float32.
        spread = lax.broadcast(d_bias.astype(widened(sums.dtype)), sums.shape[:-1])
        terms.append(spread.astype(sums.dtype))

    activate = functools.partial(convolution.finish, bias=None, residual=None)
    if not terms or not jnp.issubdtype(sums.dtype, jnp.inexact):
        return activate(sums), ad.Zero(jax.typeof(sums).to_tangent_aval())
    d_sums = functools.reduce(lax.add, terms)
    return jax.jvp(activate, (sums,), (d_sums,)) if convolution.activation else (sums, d_sums)


def _transpose(
    cotangent: Any, *operands: Any, convolution: Convolution, dispatch: Dispatch
) -> list[jax.Array | None]:
    linear = [ad.is_undefined_primal(operand) for operand in operands]
    if convolution.activation or all(linear[:2]):
        raise TypeError(f"{convolution} is not linear, so it has no transpose. Use jax.vjp.")
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)

    *factors, result = TENSORS[convolution.operation]
    known = {**dict(zip(factors, operands, strict=False)), result: cotangent}
    # The kernels multiply in the operands' type; lax multiplies in the cotangent's.
    for_kernels = dispatch.implementation != "xla" and convolution.dtype.name in KERNEL_DTYPES
    dtype = convolution.dtype if for_kernels else convolution.result_dtype
    # A tiling is chosen for one operation's matrices, not for its transposes'.
    dispatch = dataclasses.replace(dispatch, tiling=None)

    def pull_back(tensor: str) -> jax.Array:
        operation = next(o for o, tensors in TENSORS.items() if tensors[2] == tensor)
        arrays = (known[name].astype(dtype) for name in TENSORS[operation][:2])
        transposed = convolution.replace(dtype=dtype).with_operation(operation)
        return _bind(dispatch, transposed, *arrays).astype(convolution.dtype)

    found = [pull_back(t) if wanted else None for t, wanted in zip(factors, linear, strict=False)]
    if convolution.bias_dtype is not None:
        pixels = tuple(range(cotangent.ndim - 1))
        total = cotangent.sum(pixels, widened(cotangent.dtype)) if linear[2] else None
        found.append(None if total is None else total.astype(convolution.bias_dtype))
    if convolution.residual:
        found.append(cotangent if linear[-1] else None)
    return found


def _batch(
    axis_data: Any,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    convolution: Convolution,
    dispatch: Dispatch,
) -> tuple[jax.Array, int | None]:
    bind = functools.partial(_bind, dispatch)
    return _batching.batch(bind, convolution, axis_data.size, operands, axes)


conv_p.def_impl(functools.partial(xla.apply_primitive, conv_p))
conv_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[conv_p] = _jvp
ad.primitive_transposes[conv_p] = _transpose
batching.fancy_primitive_batchers[conv_p] = _batch
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(conv_p, functools.partial(_lowering.lower, _platform), _platform)
