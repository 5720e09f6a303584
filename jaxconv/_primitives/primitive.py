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

from jaxconv._core.convolution import DEFAULT_PRECISION, Convolution
from jaxconv._core.fusion import Fusion
from jaxconv._core.schemes import TilingScheme
from jaxconv._core.tensors import TENSORS, Tensor, widened
from jaxconv._lowering import lower
from jaxconv._lowering.resampling import operations as resampling
from jaxconv._lowering.resampling.phases import Resampling
from jaxconv._primitives.batching import batch
from jaxconv._selection.dispatch import Dispatch
from jaxconv._selection.support import KERNEL_TYPES, refusal, refused

conv_p = Primitive("jaxconv")
# It shares every rule but the lowering, where it becomes calls of conv_p.
resampling_p = Primitive("jaxconv_resampling")


def run(
    convolution: Convolution,
    *operands: jax.Array,
    implementation: str | None = None,
    tiling: TilingScheme | None = None,
) -> jax.Array:
    """Runs any of the three operations, if it has one result, on `convolution.operands`."""
    [result] = apply(convolution, Dispatch.parse(implementation, tiling), *operands)
    return result


def apply(convolution: Convolution, dispatch: Dispatch, *operands: jax.Array) -> list[jax.Array]:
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


def _bind(dispatch: Dispatch, convolution: Convolution, *operands: jax.Array) -> list[jax.Array]:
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
    expected = [(operand.shape, operand.dtype) for operand in convolution.operand_tensors]
    if [(aval.shape, aval.dtype) for aval in avals] != expected:
        raise TypeError(f"{convolution} cannot take {', '.join(map(str, avals))}")
    like = functools.partial(avals[0].update, weak_type=all(aval.weak_type for aval in avals))
    return [like(shape=result.shape, dtype=result.dtype) for result in convolution.result_tensors]


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    convolution: Convolution,
    dispatch: Dispatch,
) -> tuple[list[jax.Array], list[Any]]:
    def convolve(fusion: Fusion, dtype: np.dtype, *operands: jax.Array) -> list[jax.Array]:
        return _bind(dispatch, convolution.with_fusion(fusion, dtype), *operands)

    given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    results, found = convolution.fusion.jvp(convolve, convolution.result_dtype, primals, given)
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, found, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, convolution: Convolution, dispatch: Dispatch
) -> list[jax.Array | None]:
    linear = [ad.is_undefined_primal(operand) for operand in operands]
    if not convolution.fusion.is_linear or all(linear[:2]):
        raise TypeError(f"{convolution} is not linear, so it has no transpose. Use jax.vjp.")
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)

    product = _product_with_cotangent(convolution, dispatch.implementation)
    # A tiling is chosen for one operation's matrices, not for its transposes'.
    dispatch = dataclasses.replace(dispatch, tiling=None)

    def pull_back(cotangent: jax.Array, factor: Tensor) -> jax.Array:
        known = dict(zip(TENSORS[convolution.operation], (*operands[:2], cotangent), strict=True))
        operation = next(o for o, tensors in TENSORS.items() if tensors[2] == factor.like)
        transposed = product.with_operation(operation)
        arrays = (_cast(known[tensor.like], tensor.dtype) for tensor in transposed.operand_tensors)
        return _cast(_bind(dispatch, transposed, *arrays)[0], factor.dtype)

    def to_factors(cotangent: jax.Array) -> list[jax.Array | None]:
        factors = zip(convolution.main_tensors[:2], linear[:2], strict=True)
        return [pull_back(cotangent, factor) if wanted else None for factor, wanted in factors]

    dense = list(map(ad.instantiate_zeros, cotangents))
    return convolution.fusion.transpose(to_factors, dense, linear)


def _cast(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Unlike `astype`, it leaves a weak type alone."""
    return array if array.dtype == dtype else array.astype(dtype)


def _product_with_cotangent(convolution: Convolution, implementation: str | None) -> Convolution:
    """The convolution with the operand type and the precision that its transposes take."""
    lhs, rhs, result = convolution.dtypes
    if lhs == rhs == result or convolution.rounded_later:
        return convolution
    if implementation == "xla" or (lhs.name, rhs.name) not in KERNEL_TYPES:
        return convolution.with_operand_dtype(result)  # As lax does.
    if lhs == rhs == jnp.bfloat16 and widened(result) == jnp.float32:
        return convolution  # It has float32's range, at twice the speed.
    wide = convolution.with_operand_dtype(widened(result))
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
) -> tuple[list[jax.Array], list[int | None]]:
    bind = functools.partial(_bind, dispatch)
    return batch(bind, convolution, axis_data.size, operands, axes)


def _lower_resampling(
    ctx: mlir.LoweringRuleContext, *operands: Any, convolution: Resampling, dispatch: Dispatch
) -> Sequence[Any]:
    compute = functools.partial(resampling.compute, lambda *a: _bind(dispatch, *a)[0], convolution)
    return lower.inline(ctx, lambda *arrays: [compute(*arrays)], ctx.avals_in, operands)


for _primitive in (conv_p, resampling_p):
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    _primitive.def_abstract_eval(_abstract_eval)
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
    batching.fancy_primitive_batchers[_primitive] = _batch
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(conv_p, functools.partial(lower.lower, run, _platform), _platform)
mlir.register_lowering(resampling_p, _lower_resampling)
