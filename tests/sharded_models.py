"""Small models on lax, each also written with `conv`, and the ways to shard them."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxconv

# Of the images, and of the weights of the first layer and of the others.
SHARDINGS = {
    "batch": (P("data"), P(), P()),
    "height": (P(None, ("data", "model")), P(), P()),
    "tiles": (P(None, "data", "model"), P(), P()),
    "width_and_outputs": (P(None, None, "data", "model"), *[P(None, None, None, "model")] * 2),
    "tensor_parallel": (P("data"), P(None, None, None, "model"), P(None, None, "model")),
    "fsdp": (P("data"), *[P(None, None, None, "data")] * 2),
}


def _lax(x, w, stride=1, padding="SAME"):
    letters = "DHW"[-(x.ndim - 2) :]
    numbers = (f"N{letters}C", f"{letters}IO", f"N{letters}C")
    # On explicit axes lax asks for the result's sharding. This is what `conv` gives.
    *image, inputs = jax.typeof(x).sharding.spec
    *taps, outputs = jax.typeof(w).sharding.spec
    spec = P(*image, None if outputs in image else outputs)
    asked = {"out_sharding": spec} if any([*taps, outputs, inputs]) else {}
    strides = (stride,) * len(letters)
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=numbers, **asked)


def _normalised(y):
    mean = y.mean((1, 2), keepdims=True)
    return (y - mean) * lax.rsqrt(jnp.square(y - mean).mean((1, 2), keepdims=True) + 1e-3)


def layers(x, w, v, bias):
    return _lax(jax.nn.relu(_lax(x, w) + bias), v)


def fused_layers(x, w, v, bias):
    return jaxconv.conv(jaxconv.conv(x, w, bias=bias, activation="relu"), v)


def block(x, w, v, bias):
    """A stride, an instance norm, upsampling and a residual."""
    y = jax.nn.silu(_normalised(jnp.tanh(_lax(x, w, 2) + bias)))
    batch, height, width, channels = y.shape
    copies = lax.broadcast_in_dim(y, (batch, height, 2, width, 2, channels), (0, 1, 3, 5))
    shape, sharding = (batch, 2 * height, 2 * width, channels), jax.typeof(y).sharding
    y = lax.reshape(copies, shape, out_sharding=sharding if sharding.mesh.explicit_axes else None)
    return _lax(y, v) + x


def fused_block(x, w, v, bias):
    y, (mean, variance) = jaxconv.conv(
        x, w, stride=2, bias=bias, activation="tanh", statistics="image"
    )
    scale = lax.rsqrt(variance + 1e-3)
    norm = {"input_scale": scale, "input_shift": -mean * scale, "input_activation": "silu"}
    return jaxconv.conv(y, v, upsample=2, residual=x, **norm)


def written(model, way):
    """The model on "lax", or through "conv", "patch" or "optimize"."""
    if way == "conv":
        return {layers: fused_layers, block: fused_block}[model]
    return {"lax": model, "patch": jaxconv.patch()(model), "optimize": jaxconv.optimize(model)}[way]


def gradient_of(f):
    return jax.grad(lambda *arrays: jnp.square(f(*arrays)).sum(), (0, 1, 2, 3))
