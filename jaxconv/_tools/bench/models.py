"""Whole models to measure, with random weights, written once for any convolution function."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._tuning.benchmark import Random

Conv = Callable[..., jax.Array]


def lax_conv(
    x: jax.Array,
    w: jax.Array,
    *,
    stride: int,
    padding: Any,
    groups: int,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
    activation: str | None = None,
) -> jax.Array:
    """`jaxconv.conv` as one writes it with lax, leaving XLA free to fuse it."""
    layouts = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(
        x, w, (stride, stride), padding, dimension_numbers=layouts, feature_group_count=groups
    )
    return _finish(y if bias is None else y + bias, residual, activation)


def _finish(y: jax.Array, residual: jax.Array | None, activation: str | None) -> jax.Array:
    y = y if residual is None else y + residual
    return getattr(jax.nn, activation)(y) if activation else y


def _standardise(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32), axes).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Net:
    """Builds layers out of `conv`, asking `parameter(shape, scale)` for each weight."""

    conv: Conv
    parameter: Callable[[tuple[int, ...], float], jax.Array]
    batch_norm: bool = False  # For inference it is folded into the weights and the bias.

    def layer(
        self,
        x: jax.Array,
        channels: int,
        size: int,
        activation: str | None = None,
        *,
        stride: int = 1,
        groups: int = 1,
        residual: jax.Array | None = None,
    ) -> jax.Array:
        shape = (size, size, x.shape[-1] // groups, channels)
        w = self.parameter(shape, math.prod(shape[:-1]) ** -0.5)
        bias = self.parameter((channels,), 0.1)
        padding = [(size // 2, size // 2)] * 2
        conv = functools.partial(self.conv, x, w, stride=stride, padding=padding, groups=groups)
        if not self.batch_norm:
            return conv(bias=bias, residual=residual, activation=activation)
        # Residual branches start small, as they do in practice.
        scale = self.parameter((channels,), 0.1) + (residual is None)
        return _finish(_standardise(conv(), (0, 1, 2)) * scale + bias, residual, activation)


def resnet50(net: Net, x: jax.Array) -> jax.Array:
    x = net.layer(x, 64, 7, "relu", stride=2)
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else net.layer(x, 4 * width, 1, stride=stride)
            x = net.layer(x, width, 1, "relu")
            x = net.layer(x, width, 3, "relu", stride=stride)
            x = net.layer(x, 4 * width, 1, "relu", residual=shortcut)
    return x.mean((1, 2)) @ net.parameter((2048, 1000), 2048**-0.5)


def vae_decoder_block(net: Net, x: jax.Array) -> jax.Array:
    """A residual block without normalisation, as in tiny autoencoders."""
    channels = x.shape[-1]
    y = net.layer(net.layer(x, channels, 3, "silu"), channels, 3, "silu")
    return net.layer(y, channels, 3, "silu", residual=x)


def convnext_block(net: Net, x: jax.Array) -> jax.Array:
    channels = x.shape[-1]
    y = _standardise(net.layer(x, channels, 7, groups=channels), (3,))
    return net.layer(net.layer(y, 4 * channels, 1, "gelu"), channels, 1, residual=x)


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    operation: str  # "inference", or "training": the gradient of a loss for every parameter.
    network: Callable[[Net, jax.Array], jax.Array]
    x: tuple[int, ...]
    kind: str = "model"

    def operands(self, dtype: str) -> tuple[Any, ...]:
        parameters = []

        def note(shape: tuple[int, ...], scale: float) -> jax.Array:
            parameters.append(Random(shape, dtype, scale))
            return jnp.zeros(shape, dtype)

        net = Net(lax_conv, note, self.operation == "training")
        jax.eval_shape(lambda x: self.network(net, x), jax.ShapeDtypeStruct(self.x, dtype))
        return parameters, Random(self.x, dtype)

    def function(self, conv: Conv) -> Callable[..., Any]:
        training = self.operation == "training"

        def infer(parameters: Sequence[jax.Array], x: jax.Array) -> jax.Array:
            unused = iter(parameters)
            return self.network(Net(conv, lambda shape, scale: next(unused), training), x)

        def loss(parameters: Sequence[jax.Array], x: jax.Array) -> jax.Array:
            logits = infer(parameters, x).astype(jnp.float32)
            return -jax.nn.log_softmax(logits)[:, 0].mean()

        return jax.grad(loss) if training else infer


def shipped_models(gpu_sized: bool) -> list[Model]:
    batch, side = (128, 512) if gpu_sized else (4, 96)
    return [
        Model("resnet50", "inference", resnet50, (batch, 224, 224, 3)),
        Model("resnet50", "training", resnet50, (batch, 224, 224, 3)),
        Model("vae_decoder_block", "inference", vae_decoder_block, (1, side, side, 128)),
        Model("convnext_block", "inference", convnext_block, (batch, 56, 56, 96)),
    ]
