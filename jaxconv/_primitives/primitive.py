"""The JAX primitives, and what connects their rules to JAX."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxconv._core import apart
from jaxconv._core.convolution import Convolution
from jaxconv._core.schemes import TilingScheme
from jaxconv._core.steps import Arrays
from jaxconv._lowering import lower
from jaxconv._lowering.context import inline
from jaxconv._lowering.resampling import operations as resampling
from jaxconv._lowering.resampling.phases import Resampling
from jaxconv._lowering.sharding import deferral
from jaxconv._primitives import rules, training
from jaxconv._primitives.batching import batch
from jaxconv._selection.dispatch import Dispatch
from jaxconv._selection.support import refusal, refused

conv_p = Primitive("jaxconv")
# It shares every rule but the lowering, where it becomes calls of conv_p.
resampling_p = Primitive("jaxconv_resampling")
# The tangent of a layer with fused steps. It exists to be transposed: see training.py.
tangent_p = Primitive("jaxconv_tangent")


def run(
    convolution: Convolution,
    *operands: jax.Array,
    implementation: str | None = None,
    tiling: TilingScheme | None = None,
) -> Any:
    """Runs any of the three operations on `convolution.operands`. Several results are a list."""
    results = apply(convolution, Dispatch.parse(implementation, tiling), *operands)
    return results if len(results) > 1 else results[0]


def apply(convolution: Convolution, dispatch: Dispatch, *operands: jax.Array) -> list[jax.Array]:
    name = dispatch.implementation
    if name not in (None, "xla") and (reason := refusal(convolution, name)):
        raise refused(name, convolution, reason)
    return _bind(dispatch, convolution, *operands)


def convs_saveable(primitive: Primitive, *args: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves jaxconv's results, and all that `dots_saveable` does."""
    is_ours = primitive in (conv_p, resampling_p)
    return is_ours or jax.checkpoint_policies.dots_saveable(primitive, *args, **params)


def calls_in(equation: JaxprEqn) -> list[Convolution]:
    """Those that an equation of tangent_p becomes."""
    layer, names = equation.params["convolution"], map(equation.params.get, _NAMES)
    avals: list[Any] = [variable.aval for variable in equation.invars]
    operands = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    return _calls_of(lambda bind, *arrays: _tangents(bind, layer, *names, *arrays), operands)


def plain_calls(whole: Convolution) -> list[Convolution]:
    """Those that a resampling convolution becomes, or else the call itself."""
    if not isinstance(whole, Resampling):
        return [whole]
    return _calls_of(lambda bind, *arrays: _resample(bind, whole, *arrays), whole.operands)


def _calls_of(expand: Callable[..., Any], operands: Sequence[Any]) -> list[Convolution]:
    found = []

    def note(part: Convolution, *_: jax.Array) -> list[jax.Array]:
        found.append(part)
        return [jnp.zeros_like(tensor.struct) for tensor in part.result_tensors]

    jax.eval_shape(functools.partial(expand, note), *operands)
    return found


def _bind(dispatch: Dispatch, convolution: Convolution, *operands: jax.Array) -> list[jax.Array]:
    primitive = resampling_p if isinstance(convolution, Resampling) else conv_p
    return primitive.bind(*_varying_alike(operands), convolution=convolution, dispatch=dispatch)


def _runner(dispatch: Dispatch) -> apart.Run:
    return apart.by_name(functools.partial(_bind, dispatch))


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
    return _result_types(avals, convolution)


def _result_types(avals: Sequence[Any], convolution: Convolution) -> list[Any]:
    is_weak = all(aval.weak_type for aval in avals)
    anywhere = jax.NamedSharding(avals[0].sharding.mesh, jax.P())
    like = functools.partial(avals[0].update, weak_type=is_weak, sharding=anywhere)
    return [like(shape=result.shape, dtype=result.dtype) for result in convolution.result_tensors]


def _nonzero(names: Sequence[str], values: Sequence[Any]) -> dict[str, jax.Array]:
    pairs = zip(names, values, strict=True)
    return {name: value for name, value in pairs if not isinstance(value, ad.Zero)}


def _result_names(convolution: Convolution) -> list[str]:
    return [tensor.name for tensor in convolution.result_tensors]


def _for_gradients(dispatch: Dispatch) -> apart.Run:
    """A tiling is chosen for one operation's matrices, and a note is about one call."""
    return _runner(dataclasses.replace(dispatch, tiling=None, note=""))


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    convolution: Convolution,
    dispatch: Dispatch,
) -> tuple[list[jax.Array], list[Any]]:
    arrays = convolution.named(primals)
    moving = _nonzero(list(arrays), tangents)
    moving.pop("segments", None)
    fuses = not isinstance(convolution, Resampling)
    bind_tangent = functools.partial(_bind_tangent, dispatch) if fuses else None
    results, found = rules.jvp(_runner(dispatch), bind_tangent, convolution, arrays, moving)
    zeros = {name: ad.Zero(jax.typeof(one).to_tangent_aval()) for name, one in results.items()}
    zeros |= {n: one for n, one in found.items() if jnp.issubdtype(results[n].dtype, jnp.inexact)}  # type: ignore[misc]
    names = _result_names(convolution)
    return [results[name] for name in names], [zeros[name] for name in names]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, convolution: Convolution, dispatch: Dispatch
) -> list[jax.Array | None]:
    arrays = convolution.named(operands)
    known = {name: array for name, array in arrays.items() if not ad.is_undefined_primal(array)}
    given = _nonzero(_result_names(convolution), cotangents)
    run = _for_gradients(dispatch)
    found = rules.transpose(run, convolution, dispatch.implementation, known, given)
    return [found.get(name) for name in arrays]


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


def _resample(bind: Any, whole: Resampling, *operands: jax.Array) -> list[jax.Array]:
    def multiply(bare: Resampling, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return resampling.compute(lambda *call: bind(*call)[0], bare, lhs, rhs)

    return apart.around(multiply, apart.stages_of(whole), whole, *operands)


def _lower_resampling(
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    convolution: Resampling,
    dispatch: Dispatch,
) -> Sequence[Any]:
    if results := deferral.placeholder(run, platform, ctx, operands, convolution, dispatch):
        return results
    compute = functools.partial(_resample, functools.partial(_bind, dispatch), convolution)
    return inline(ctx, compute, ctx.avals_in, operands)


# The params of tangent_p that name its operands: first what is known, then the tangents.
_NAMES = ("known", "moving")


def _bind_tangent(dispatch: Dispatch, layer: Convolution, known: Arrays, moving: Arrays) -> Arrays:
    names = {"known": tuple(known), "moving": tuple(moving)}
    operands = _varying_alike([*known.values(), *moving.values()])
    tangents = tangent_p.bind(*operands, convolution=layer, dispatch=dispatch, **names)
    found = dict(zip(_result_names(layer), tangents, strict=True))
    if not moving.keys() & training.OF_PROLOGUE:
        found.pop("kept_input", None)
    return found


def _tangents(bind: Any, layer: Convolution, known: Any, moving: Any, *operands: Any) -> list[Any]:
    given = dict(zip(moving, operands[len(known) :], strict=True))
    fixed = dict(zip(known, operands, strict=False))
    found = training.tangents(apart.by_name(bind), layer, fixed, given)
    return [found.get(t.name, jnp.zeros_like(t.struct)) for t in layer.result_tensors]


def _in_jax(convolution: Convolution, dispatch: Dispatch, known: Any, moving: Any) -> Any:
    """What an equation of tangent_p means. Its rules but the transpose are those of this."""
    bind = functools.partial(_bind, dispatch)
    return functools.partial(_tangents, bind, convolution, known, moving)


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {i: one for i, one in enumerate(tangents) if not isinstance(one, ad.Zero)}

    def function(some: dict[int, Any]) -> Any:
        return _in_jax(**params)(*(some.get(*pair) for pair in enumerate(primals)))

    return jax.jvp(function, ({i: primals[i] for i in moving},), (moving,))


def _tangent_transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    convolution: Convolution,
    dispatch: Dispatch,
    known: tuple[str, ...],
    moving: tuple[str, ...],
) -> list[jax.Array | None]:
    pairs = zip(moving, operands[len(known) :], strict=True)
    wanted = {name: one.aval.dtype for name, one in pairs if ad.is_undefined_primal(one)}
    if not (given := _nonzero(_result_names(convolution), cotangents)):
        return [None] * len(operands)
    fixed = dict(zip(known, operands, strict=False))
    found = training.gradients(_for_gradients(dispatch), convolution, fixed, given, set(wanted))
    gradients = [found[name].astype(wanted[name]) if name in wanted else None for name in moving]
    return [None] * len(known) + gradients


def _tangent_batch(_: Any, operands: Sequence[Any], axes: Sequence[Any], **params: Any) -> Any:
    if all(axis is None for axis in axes):
        results = tangent_p.bind(*operands, **params)
        return results, [None] * len(results)
    results = jax.vmap(_in_jax(**params), tuple(axes))(*operands)
    return results, [0] * len(results)


def _lower_tangent(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Sequence[Any]:
    return inline(ctx, _in_jax(**params), ctx.avals_in, operands)


for _primitive in (conv_p, resampling_p):
    _primitive.multiple_results = True
    _primitive.def_impl(functools.partial(xla.apply_primitive, _primitive))
    _primitive.def_abstract_eval(_abstract_eval)
    ad.primitive_jvps[_primitive] = _jvp
    ad.primitive_transposes[_primitive] = _transpose
    batching.fancy_primitive_batchers[_primitive] = _batch
for _platform in (None, "cpu", "cuda"):
    mlir.register_lowering(conv_p, functools.partial(lower.lower, run, _platform), _platform)
    mlir.register_lowering(resampling_p, functools.partial(_lower_resampling, _platform), _platform)

tangent_p.multiple_results = True
tangent_p.def_impl(functools.partial(xla.apply_primitive, tangent_p))
tangent_p.def_abstract_eval(lambda *avals, convolution, **_: _result_types(avals, convolution))
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _tangent_transpose
batching.fancy_primitive_batchers[tangent_p] = _tangent_batch
mlir.register_lowering(tangent_p, _lower_tangent)
