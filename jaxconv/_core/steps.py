"""The arithmetic of the fused steps, in JAX. Each takes a call's arrays by their names.

What has a derivative of its own is written so that JAX can also transpose it.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._core.activations import activation_named
from jaxconv._core.fusion import Cotangent, Fusion, Per, Prologue
from jaxconv._core.tensors import widened

Arrays = Mapping[str, jax.Array]
Mean = Callable[[jax.Array], jax.Array]


def wide(array: jax.Array) -> jax.Array:
    return array.astype(widened(array.dtype))


def saved(arrays: Arrays) -> jax.Array:
    """The kept sums. Those that overflowed float16 have the slope of its largest numbers."""
    z, largest = wide(arrays["saved"]), float(jnp.finfo(jnp.float16).max)
    if arrays["saved"].dtype != jnp.float16:
        return z
    return jnp.where(jnp.isinf(z), largest * jnp.sign(z), z)


def spread(values: jax.Array, over: jax.Array) -> jax.Array:
    """(C,) or (N, C), for each pixel."""
    axes = (0, over.ndim - 1)[-values.ndim :]
    return lax.broadcast_in_dim(values.astype(over.dtype), over.shape, axes)


def pixel_axes(array: jax.Array, per: Per | None) -> tuple[int, ...]:
    return tuple(range(per == "image", array.ndim - 1))


def _before_activation(steps: Prologue, x: jax.Array, arrays: Arrays) -> jax.Array:
    u = wide(x)
    if steps.affine:
        u = u * spread(arrays["input_scale"], u) + spread(arrays["input_shift"], u)
    return u + wide(arrays["input_residual"]) if steps.residual else u


def prologue(steps: Prologue, x: jax.Array, arrays: Arrays) -> jax.Array:
    u = _before_activation(steps, x, arrays)
    return activation_named(steps.activation)(u).astype(x.dtype)


def linear(fusion: Fusion, sums: jax.Array, arrays: Arrays) -> jax.Array:
    """The epilogue's first steps."""
    z = wide(sums)
    if fusion.scale:
        z *= spread(arrays["scale"], z)
    if fusion.bias_dtype is not None:
        z += spread(arrays["bias"], z)
    is_early = fusion.residual and not fusion.residual_is_late
    return z + arrays["residual"].astype(z.dtype) if is_early else z


def channel_mean(z: jax.Array) -> jax.Array:
    return z.mean(-1)


def tail(fusion: Fusion, z: jax.Array, arrays: Arrays, mean: Mean = channel_mean) -> jax.Array:
    """The epilogue's other steps. Channels that are sharded need another `mean`."""
    if fusion.norm or fusion.is_smooth or fusion.residual_is_late:
        z = wide(z)
    if fusion.norm == "layer":
        z -= mean(z)[..., None]
    if fusion.norm:
        z *= lax.rsqrt(mean(jnp.square(z))[..., None] + fusion.epsilon)
        z = z * spread(arrays["norm_scale"], z) + spread(arrays["norm_bias"], z)
    z = activation_named(fusion.activation)(z)
    return z + arrays["residual"].astype(z.dtype) if fusion.residual_is_late else z


def statistics(per: Per, y: jax.Array) -> dict[str, jax.Array]:
    """In two passes, since a mean of squares would cancel."""
    y, axes = wide(y), pixel_axes(y, per)
    mean = y.mean(axes)
    return {"mean": mean, "variance": jnp.square(y - spread(mean, y)).mean(axes)}


def peak(per: Per, y: jax.Array) -> jax.Array:
    return jnp.abs(wide(y)).max(pixel_axes(y, per), initial=0)


def to_8_bits(
    x: jax.Array, quantum: jax.Array, zero_point: jax.Array | None, dtype: np.dtype
) -> jax.Array:
    x = x.astype(jnp.float32)
    x *= spread(1 / quantum, x)
    if zero_point is not None:
        x += spread(zero_point, x)
    if dtype == np.int8:
        return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN).astype(dtype)  # It saturates.
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(x, -largest, largest).astype(dtype)


def cotangent(steps: Cotangent, dy: jax.Array, arrays: Arrays) -> dict[str, jax.Array]:
    dz = wide(dy)
    if steps.affine or steps.activation:
        y, slope_times = jax.linearize(activation_named(steps.activation), saved(arrays))
        if steps.affine:
            dz += y * spread(arrays["output_scale"], y) + spread(arrays["output_shift"], y)
        dz = slope_times(dz)
    dz = dz.astype(dy.dtype)
    return {"kept_cotangent": dz, "bias_gradient": wide(dz).sum(pixel_axes(dz, "batch"))}


def gate(steps: Prologue, da: jax.Array, arrays: Arrays) -> dict[str, jax.Array]:
    x = arrays["input"]
    u = _before_activation(steps, x, arrays)
    du = jax.linearize(activation_named(steps.activation), u)[1](da.astype(u.dtype))
    axes = pixel_axes(du, steps.affine)
    return {
        "result": du * spread(arrays["input_scale"], du) if steps.affine else du,
        "residual_gradient": du,
        "scale_gradient": (du * wide(x)).sum(axes),
        "shift_gradient": du.sum(axes),
    }


def transposed(function: Callable[..., Any], cotangents: Any, *arguments: Any) -> Any:
    """Of a linear function. Inside shard_map, its arguments vary as the cotangents do."""
    like = jax.typeof(jax.tree.leaves(cotangents)[0])
    anywhere = like.update(sharding=jax.NamedSharding(like.sharding.mesh, jax.P()), weak_type=False)
    types = jax.tree.map(lambda a: anywhere.update(shape=a.shape, dtype=a.dtype), arguments)
    return jax.linear_transpose(function, *types)(cotangents)
