"""Speeds up the gradient of a plain Flax model with `jaxconv.patch()`, without editing it."""

import timeit
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxconv


class Autoencoder(nn.Module):
    """Knows nothing of jaxconv."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.gelu(nn.Conv(64, (4, 4), strides=2)(x))
        x += nn.Conv(64, (1, 1))(nn.gelu(nn.Conv(64, (7, 7), feature_group_count=64)(x)))
        return nn.ConvTranspose(3, (4, 4), strides=(2, 2))(x)


@jax.jit
@jax.grad
def gradient(variables: Any, images: jax.Array) -> jax.Array:
    return jnp.square(jnp.asarray(Autoencoder().apply(variables, images)) - images).mean()


def measure(variables: Any, images: jax.Array) -> tuple[np.ndarray, float]:
    """The gradient as one vector, and the best time in milliseconds."""

    def step() -> Any:
        return jax.block_until_ready(gradient(variables, images))

    vector = np.asarray(ravel_pytree(step())[0])
    return vector, min(timeit.repeat(step, number=1, repeat=7)) * 1e3


if __name__ == "__main__":
    images = jax.random.uniform(jax.random.key(0), (8, 64, 64, 3))
    variables = Autoencoder().init(jax.random.key(1), images)

    want, lax_time = measure(variables, images)
    with jaxconv.patch():
        got, our_time = measure(variables, images)
        print(jaxconv.explain(gradient, variables, images))

    difference = np.abs(got - want).max() / np.abs(want).max()
    print(f"\nLargest difference from lax: {difference:.1e} of the largest value")
    print(f"jaxconv {our_time:.2f} ms, lax {lax_time:.2f} ms")
