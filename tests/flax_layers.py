"""One way to make a layer of linen or of nnx, Flax's or ours."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from harness import integers

import jaxconv

IMAGES, SIGNALS = (2, 7, 6, 4), (2, 11, 4)

both_layers = pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
both_apis = pytest.mark.parametrize("api", ["linen", "nnx"])


def import_or_skip(module):
    """flax.nnx needs private parts of JAX, so some pairs of releases fail to import it."""
    return pytest.importorskip(module, exc_type=ImportError)


def slow_but(cases, *quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def small_integers(key, shape, dtype):
    return jnp.asarray(integers(shape, dtype, seed=5))


EXACT = {"kernel_init": small_integers, "bias_init": small_integers}


@dataclasses.dataclass
class Layers:
    api: str
    module: object

    @classmethod
    def flaxs_and_ours(cls, api):
        return cls(api, import_or_skip(f"flax.{api}")), cls(api, getattr(jaxconv, api))

    def new(self, name, x, **options):
        """A layer with 8 output channels."""
        if self.api == "linen":
            return getattr(self.module, name)(8, **options)
        rngs = import_or_skip("flax.nnx").Rngs(0)
        return getattr(self.module, name)(x.shape[-1], 8, **options, rngs=rngs)

    def pure(self, layer, x):
        """The layer as a function of its parameters and x, and those parameters."""
        if self.api == "linen":
            return layer.apply, jax.jit(layer.init)(jax.random.key(0), x)
        nnx = import_or_skip("flax.nnx")
        graph, state = nnx.split(layer)
        return (lambda state, x: nnx.merge(graph, state, copy=True)(x)), state

    def make(self, name, x, **options):
        return self.pure(self.new(name, x, **options), x)

    def call(self, name, x, **options):
        apply, parameters = self.make(name, x, **options)
        return apply(parameters, x)


def with_gradients(apply):
    def f(parameters, x):
        y, pull_back = jax.vjp(apply, parameters, x)
        return y, pull_back(jnp.asarray(integers(y.shape, y.dtype, seed=6)))

    return f
