"""Random graphs of convolutions, patterns and near misses mean what they meant, and so do both of
their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from optimized import check_same, steps_of
from unfused import random_like

pytestmark = pytest.mark.usefixtures("on_cpu")

GRAPHS = 24
ACTIVATIONS = [nn.relu, nn.relu6, nn.silu, nn.gelu, nn.elu, nn.hard_swish, nn.sigmoid, jnp.tanh]
ACTIVATIONS += [lambda x: nn.leaky_relu(x, 0.3), lambda x: jnp.maximum(x, 0), jnp.sin, nn.softplus]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(GRAPHS * metafunc.config.getoption("--property-scale")))


class Builder:
    """Applies random operations to an image of 4 channels, in one layout."""

    def __init__(self, seed, parameters):
        self.rng, self.parameters, self.earlier = np.random.default_rng(seed), parameters, []
        self.letters = self.pick("NHWC", "NHWC", "NCHW", "HNCW")
        self.n, self.h, self.w, self.c = map(self.letters.index, "NHWC")

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def along(self, x, *axes):
        shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        values = jnp.resize(self.parameters[1][self.rng.integers(4) :], tuple(shape))
        return self.pick(values, values, jnp.broadcast_to(values, x.shape))

    def conv(self, x):
        groups, taps = self.pick(1, 1, 4), self.pick(1, 2, 3, 3)
        w = self.parameters[0][:taps, :taps, : 4 // groups] / taps
        numbers, is_large = (
            (self.letters, "HWIO", self.letters),
            min(x.shape[self.h], x.shape[self.w]) > 4,
        )
        padding = self.pick("SAME", "SAME", "VALID" if is_large else "SAME")
        if groups == 1 and self.rng.random() < 0.15:
            return lax.conv_transpose(x, w, (1, 1 if is_large else 2), padding, None, numbers)
        stride = self.pick(1, 1, 2 if is_large else 1)
        return lax.conv_general_dilated(x, w, (stride, 1), padding, None, None, numbers, groups)

    def arithmetic(self, x):
        axes = self.pick([self.c], [self.c], [self.c], [self.n, self.c], [], [self.w], [self.n])
        y = self.along(x, *axes)
        return self.pick(x + y, y + x, x - y, y - x, x * y, x / (2 + y * y), x * 0.5)

    def activation(self, x):
        return self.pick(*ACTIVATIONS)(x)

    def residual(self, x):
        other = self.pick(*[one for one in self.earlier if one.shape == x.shape])
        return self.pick(x + other, other + x, x + other, x - other, x * jnp.tanh(other))

    def norm(self, x):
        shape, axes = (
            x.shape,
            self.pick((self.n, self.h, self.w), (self.h, self.w), (self.c,), (self.w,), None),
        )
        if axes is None:
            x = x.reshape(*shape[: self.c], 2, 2, *shape[self.c + 1 :])
            axes = (self.c + 1, *(axis + (axis > self.c) for axis in (self.h, self.w)))
        centred = self.pick(x, x - x.mean(axes, keepdims=True))
        square = self.pick(x.var(axes, keepdims=True), (centred**2).mean(axes, keepdims=True))
        return self.pick(
            centred * lax.rsqrt(square + 0.5), centred / jnp.sqrt(square + 0.5)
        ).reshape(shape)

    def pad(self, x):
        axes = self.pick([self.h, self.w], [self.h, self.w], [self.w])
        widths = [
            self.pick((1, 1), (2, 0), (1, 2)) if axis in axes else (0, 0) for axis in range(4)
        ]
        return jnp.pad(x, widths, self.pick("constant", "reflect", "edge", "wrap", "symmetric"))

    def upsample(self, x):
        if x.size > 400:
            return x
        axes = self.pick([self.h, self.w], [self.h])
        shape = [size * (1 + (axis in axes)) for axis, size in enumerate(x.shape)]
        tiled = jnp.concatenate([x, x], self.h)
        return self.pick(jax.image.resize(x, shape, "nearest"), x.repeat(2, self.w), tiled)

    def other(self, x):
        crop = lax.slice_in_dim(x, x.shape[self.h] > 4, None, axis=self.h)
        return self.pick(lax.stop_gradient(x) + x, jnp.flip(x, self.c), crop, jax.jit(nn.relu)(x))

    def build(self, x):
        x = jnp.einsum(f"NHWC->{self.letters}", x)
        before = [
            self.norm,
            self.arithmetic,
            self.residual,
            self.activation,
            self.upsample,
            self.pad,
        ]
        after = [self.arithmetic, self.arithmetic, self.residual, self.activation, self.other]
        for _ in range(self.pick(2, 3)):
            steps = [*(s for s in before if self.rng.random() < 0.45), self.conv]
            steps += [s for s in after if self.rng.random() < 0.4]
            for step in steps:
                self.earlier.append(x)
                x = (
                    self.pick(*before, *after)
                    if step != self.conv and self.rng.random() < 0.15
                    else step
                )(x)
        return x, [one for one in self.earlier if self.rng.random() < 0.08]


def graph(seed):
    def f(parameters, x):
        return Builder(seed, parameters).build(x)

    shapes = (3, 3, 4, 4), (9,), (1 + seed % 2, 4, 4, 4)
    w, values, x = random_like([np.empty(shape, np.float32) for shape in shapes], seed)
    return f, (w / 2, values), x


def test_a_random_graph(seed):
    check_same(*graph(seed), tolerance=2e-4, context=seed)


def test_the_graphs_reach_the_rules():
    words = {
        word.partition("=")[0]
        for seed in range(GRAPHS)
        for call in steps_of(*graph(seed))
        for word in call.split()
    }
    assert words >= {
        "scale",
        "bias",
        "residual",
        "statistics",
        "input_affine",
        "pad_mode",
        "kept_input",
    }
