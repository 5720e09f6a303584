"""`jaxconv.conv` with its steps as one writes them in plain JAX, and without them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core.activations import activation_named
from jaxconv._frontend.api import conv

_GEOMETRY = ("stride", "padding", "groups", "upsample")


def affine(x: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
    """In the type of the scale, which is (C,) or (N, C)."""
    shape = (-1, *[1] * (x.ndim - 2), x.shape[-1])
    return (x * scale.reshape(shape) + shift.reshape(shape)).astype(x.dtype)


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + 1e-6) * scale).astype(
        x.dtype
    )


def lax_conv(
    x: jax.Array, w: jax.Array, *, stride: int, padding: Any, groups: int, **steps: Any
) -> Any:
    """For the steps that the benchmark's models have. XLA is free to fuse them."""
    rank, padding = x.ndim - 2, list(padding)
    if "input_scale" in steps:
        x = affine(x, steps["input_scale"], steps["input_shift"])
    x = activation_named(steps.get("input_activation")).function(x)
    if factor := steps.get("upsample"):
        x = jax.image.resize(
            x, (len(x), *(factor * n for n in x.shape[1:-1]), x.shape[-1]), "nearest"
        )
    if "state" in steps:
        x, padding[0] = jnp.concatenate([steps["state"], x], 1), (0, 0)
    seen = x
    if "pad_mode" in steps:
        x, padding = jnp.pad(x, [(0, 0), *padding, (0, 0)], steps["pad_mode"]), [(0, 0)] * rank
    image = "DHW"[:rank]
    layouts = (f"N{image}C", f"{image}IO", f"N{image}C")
    y = lax.conv_general_dilated(x, w, (stride,) * rank, padding, None, None, layouts, groups)
    if "scale" in steps:
        y *= steps["scale"]
    for addend in ("bias", "residual"):
        y = y + steps[addend] if steps.get(addend) is not None else y
    if "norm" in steps:
        y = rms_norm(y, steps["norm_scale"])
    y = activation_named(steps.get("activation")).function(y)
    if per := steps.get("statistics"):  # As Flax has them.
        wide, axes = y.astype(jnp.float32), tuple(range(per == "image", y.ndim - 1))
        mean = wide.mean(axes)
        return y, (mean, jnp.maximum(0, jnp.square(wide).mean(axes) - jnp.square(mean)))
    return (y, seen[:, -steps["state"].shape[1] :]) if "state" in steps else y


@jax.custom_vjp
def touched(y: jax.Array, residual: jax.Array | None) -> jax.Array:
    """Keeps the layers of a residual in a bare model, forward and back, for one element's work."""
    first = (0,) * y.ndim
    return y if residual is None else y.at[first].add(residual[first])


touched.defvjp(
    lambda y, residual: (touched(y, residual), None if residual is None else ()),
    lambda has_residual, dy: (dy, None if has_residual is None else dy),
)


def bare_conv(x: jax.Array, w: jax.Array, *, implementation: str | None, **arguments: Any) -> Any:
    """The multiplication alone, with stand-ins for the other results."""
    geometry = {name: arguments[name] for name in _GEOMETRY if name in arguments}
    y = touched(conv(x, w, **geometry, implementation=implementation), arguments.get("residual"))
    if per := arguments.get("statistics"):
        ones = jnp.ones((len(y), y.shape[-1])[per == "batch" :], jnp.float32)
        return y, (ones, ones)
    return (y, arguments["state"]) if "state" in arguments else y
