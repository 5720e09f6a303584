"""Runs a layer whose arguments have been read."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core import apart, steps
from jaxconv._core.convolution import Convolution
from jaxconv._core.params import Operation, Sizes
from jaxconv._core.steps import Arrays
from jaxconv._frontend import explicit_axes, upsampling
from jaxconv._lowering import xla
from jaxconv._primitives import primitive
from jaxconv._selection.dispatch import Dispatch

_FACTORS = ("scale", "shift", "norm_bias", "quantum", "zero_point")


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 4), inline=True)
def run(
    layer: Convolution,
    upsample: Sizes,
    dispatch: Dispatch,
    arrays: Arrays,
    spec: explicit_axes.Spec | None = None,
) -> Arrays:
    """The layer's results by name, with the next "state" if there is a state.

    Args:
        layer: It has the shapes of the upsampled input.
        arrays: Its operands by name, before upsampling, with "segment_ids" for its "segments".
            It takes "w" in Flax's layout, or else "rhs" as `weights` has made it.
        spec: How the result is sharded on explicit axes. Without it, that follows from x and "w".
    """
    # Unlike the drop-in's, these results are never weakly typed.
    arrays = {**arrays, "lhs": arrays["lhs"].astype(layer.lhs_dtype)}
    mesh = explicit_axes.explicit_mesh(list(arrays.values()))
    if mesh is None:
        return _compute(layer, upsample, dispatch, arrays)
    x = arrays["lhs"]
    spec = spec or explicit_axes.result_spec(mesh, x, arrays["w"], layer.result.shape)
    specs = {layer.input.like: explicit_axes.spec_of(x), layer.output.like: spec}
    wanted = {t.name: [specs[t.like][axis] for axis in t.axes] for t in layer.result_tensors}
    if "state" in arrays:
        wanted["state"] = list(explicit_axes.spec_of(arrays["state"]))
    shardings = {name: jax.NamedSharding(mesh, jax.P(*own)) for name, own in wanted.items()}
    compute = functools.partial(_compute, layer, upsample, dispatch)
    return explicit_axes.on_auto_axes(compute, [arrays], shardings)


def _compute(layer: Convolution, upsample: Sizes, dispatch: Dispatch, given: Arrays) -> Arrays:
    arrays = dict(given)
    if layer.fusion.segments:
        arrays["segments"] = _numbered(arrays["segment_ids"])
    for tensor in layer.operand_tensors:
        if tensor.name.endswith(_FACTORS):  # In any type, or left out.
            array = arrays.get(tensor.name, jnp.asarray(tensor.name.endswith("scale")))
            arrays[tensor.name] = jnp.broadcast_to(array.astype(tensor.dtype), tensor.shape)
    following = {"state": _next_state(layer, arrays)} if "state" in arrays else {}

    if "w" in arrays:
        arrays["rhs"] = weights(layer, upsample, arrays["w"])
    if set(upsample) != {1} and (reason := upsampling.obstacle(layer, upsample)):
        dispatch = dataclasses.replace(dispatch, note=f"apart: upsample, because {reason}")
        arrays["lhs"] = upsampling.repeated(arrays["lhs"], upsample)
        if frames := layer.fusion.state_frames:
            arrays["state"] = upsampling.repeated(arrays["state"], upsample)[:, -frames:]
    elif set(upsample) != {1}:
        layer = upsampling.of_summed_taps(layer, upsample, arrays["lhs"].shape)
    bind = apart.by_name(lambda call, *operands: primitive.apply(call, dispatch, *operands))
    return {**bind(layer, arrays), **following}


def weights(layer: Convolution, upsample: Sizes, w: jax.Array) -> jax.Array:
    """As the call takes them."""
    sums_taps = set(upsample) != {1} and not upsampling.obstacle(layer, upsample)
    if sums_taps:
        w = upsampling.summed_taps(layer, upsample, w)
    if layer.operation == Operation.BACKWARD_DATA or (
        sums_taps and not upsampling.is_strided(layer)
    ):
        w = xla.transposed_weights(w, layer.params.groups)
    return w


def _numbered(ids: jax.Array) -> jax.Array:
    """Counts the runs of equal ids from zero. float32 tells apart any that share a window."""
    starts = (ids[:, 1:] != ids[:, :-1]).astype(jnp.uint32)
    starts = lax.pad(starts, jnp.uint32(0), [(0, 0, 0), (ids.shape[1] - starts.shape[1], 0, 0)])
    return (lax.cumsum(starts, 1) % 2**24).astype(jnp.float32)


def _next_state(layer: Convolution, arrays: Arrays) -> jax.Array:
    """The last frames that the multiplication saw, as far as they are of the last segment."""
    state, x = arrays["state"], arrays["lhs"]
    frames = state.shape[1]

    def last(array: jax.Array) -> jax.Array:
        length = array.shape[1]
        return lax.slice_in_dim(array, jax.core.max_dim(0, length - frames), length, axis=1)

    new = last(x)
    if layer.fusion.prologue:
        new = steps.prologue(layer.fusion.prologue, new, arrays)
    new = last(jnp.concatenate([state, new], 1))
    if not layer.fusion.segments or 0 in x.shape:
        return new
    segments = last(jnp.pad(last(arrays["segments"]), [(0, 0), (frames, 0)]))
    is_current = segments == arrays["segments"][:, -1:]
    zero = steps.spread(arrays["input_zero_point"], new) if layer.fusion.input_zero_point else 0
    return jnp.where(lax.broadcast_in_dim(is_current, new.shape, (0, 1)), new, zero)
