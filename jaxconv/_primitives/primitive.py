"""The JAX primitive. Its three operations are each other's transposes, so it has derivatives of
every order, in both modes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxconv._core.convolution import DEFAULT_PRECISION, TENSORS, Convolution, widened
from jaxconv._core.schemes import TilingScheme
from jaxconv._lowering import lower
from jaxconv._lowering.resampling import operations as resampling
from jaxconv._lowering.resampling.phases import Resampling
from jaxconv._primitives.batching import batch
from jaxconv._selection.dispatch import Dispatch
from jaxconv._selection.support import KERNEL_DTYPES, refusal, refused

conv_p = Primitive("jaxconv")
# It shares every rule but the lowering, where it becomes calls of conv_p.
resampling_p = Primitive("jaxconv_resampling")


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
    is_ours = primitive in (conv_p, resampling_p)
    return is_ours or jax.checkpoint_policies.dots_saveable(primitive, *args, **params)


def calls_of_resampling(equation: JaxprEqn) -> list[JaxprEqn]:
    """What an equation of resampling_p becomes. These keep its variables, and so its mesh."""
    return [
        equation.replace(primitive=conv_p, params={**equation.params, "convolution": part})
        for part in resampling.parts(equation.params["convolution"])
    ]


def _bind(dispatch: Dispatch, convolution: Convolution, *operands: jax.Array) -> jax.Array:
    primitive = resampling_p if isinstance(convolution, Resampling) else conv_p
    return primitive.bind(*operands, convolution=convolution, dispatch=dispatch)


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
    result, weak_type = convolution.result, all(aval.weak_type for aval in avals)
    return avals[0].update(shape=result.shape, dtype=result.dtype, weak_type=weak_type)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    convolution: Convolution,
    dispatch: Dispatch,
) -> tuple[jax.Array, Any]:
    # The derivative needs the activation's input, which a fused call would not keep.
    affine = convolution.replace(activation=None)
    if convolution.has_smooth_activation and widened(affine.result_dtype) != affine.result_dtype:
        affine = convolution.unrounded()
    sums = _bind(dispatch, affine, *primals[: len(affine.operands)])
    if convolution.residual and not affine.residual:
        sums += primals[-1].astype(sums.dtype)
    lhs, rhs = primals[:2]
    d_lhs, d_rhs, d_bias, d_residual = convolution.unpack(
        [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    )

    bilinear = functools.partial(_bind, dispatch, affine.without_epilogue())
    terms = [] if d_residual is None else [d_residual.astype(sums.dtype)]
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
        result = activate(sums) if convolution.activation else sums
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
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
    product = _product_with_cotangent(convolution, dispatch.implementation)
    # A tiling is chosen for one operation's matrices, not for its transposes'.
    dispatch = dataclasses.replace(dispatch, tiling=None)

    def pull_back(tensor: str) -> jax.Array:
        operation = next(o for o, tensors in TENSORS.items() if tensors[2] == tensor)
        arrays = (_cast(known[name], product.dtype) for name in TENSORS[operation][:2])
        return _cast(_bind(dispatch, product.with_operation(operation), *arrays), convolution.dtype)

    found = [pull_back(t) if wanted else None for t, wanted in zip(factors, linear, strict=False)]
    if convolution.bias_dtype is not None:
        pixels = tuple(range(cotangent.ndim - 1))
        total = cotangent.sum(pixels, widened(cotangent.dtype)) if linear[2] else None
        found.append(None if total is None else total.astype(convolution.bias_dtype))
    if convolution.residual:
        found.append(cotangent if linear[-1] else None)
    return found


def _cast(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Unlike `astype`, it leaves a weak type alone."""
    return array if array.dtype == dtype else array.astype(dtype)


def _product_with_cotangent(convolution: Convolution, implementation: str | None) -> Convolution:
    """The convolution with the operand type and the precision that its transposes take."""
    dtype, result_dtype = convolution.dtype, convolution.result_dtype
    if dtype == result_dtype or convolution.rounded_later:
        return convolution
    if implementation == "xla" or dtype.name not in KERNEL_DTYPES:
        return convolution.replace(dtype=result_dtype)  # As lax does.
    if dtype == jnp.bfloat16 and widened(result_dtype) == jnp.float32:
        return convolution  # It has float32's range, at twice the speed.
    wide = convolution.replace(dtype=widened(result_dtype))
    if implementation in ("cuda", "simulator"):
        # Kernels that were named for float16 must run its gradients too. tf32 has as many digits.
        return wide.replace(precision=DEFAULT_PRECISION)
    return wide


def _batch(
    axis_data: Any,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    convolution: Convolution,
    dispatch: Dispatch,
) -> tuple[jax.Array, int | None]:
    bind = functools.partial(_bind, dispatch)
    return batch(bind, convolution, axis_data.size, operands, axes)


def _lower_resampling(
    ctx: mlir.LoweringRuleContext, *operands: Any, convolution: Resampling, dispatch: Dispatch
) -> Sequence[Any]:
    compute = functools.partial(resampling.compute, functools.partial(_bind, dispatch), convolution)
    return lower._inline(ctx, lambda *arrays: [compute(*arrays)], ctx.avals_in, operands)


for _primitive in (conv_p, resampling_p):
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    _primitive.def_abstract_eval(_abstract_eval)
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
    batching.fancy_primitive_batchers[_primitive] = _batch
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(conv_p, functools.partial(lower.lower, run, _platform), _platform)
mlir.register_lowering(resampling_p, _lower_resampling)
