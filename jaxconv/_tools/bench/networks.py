"""Real networks and blocks of them, written once for any convolution function."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core.activations import activation_named
from jaxconv._tools.bench.written_out import affine, rms_norm, touched

Conv = Callable[..., Any]

EPSILON = 1e-5
NORM_GROUPS = 32


@dataclasses.dataclass(frozen=True)
class Pending:
    """An image whose norm has its statistics, and leaves the rest to whoever reads it."""

    x: jax.Array
    steps: dict[str, Any] = dataclasses.field(default_factory=dict)  # Of a prologue.


@dataclasses.dataclass(frozen=True)
class Net:
    """Builds layers out of `conv`, asking `parameter(shape, scale)` for each weight."""

    conv: Conv
    parameter: Callable[[tuple[int, ...], float], jax.Array]
    is_training: bool = False
    is_bare: bool = False  # It leaves out the steps between the layers too.

    def layer(self, x: jax.Array | Pending, channels: int, size: int, **arguments: Any) -> Any:
        """With "SAME" sizes. `bias=True` asks for one."""
        x = x if isinstance(x, Pending) else Pending(x)
        rank = x.x.ndim - 2
        defaults: dict[str, Any] = {"stride": 1, "groups": 1, "padding": [(size // 2,) * 2] * rank}
        arguments = defaults | arguments
        shape = (*[size] * rank, x.x.shape[-1] // arguments["groups"], channels)
        w = self.parameter(shape, math.prod(shape[:-1]) ** -0.5)
        if arguments.get("bias") is True:
            arguments["bias"] = self.parameter((channels,), 0.1)
        return self.conv(x.x, w, **x.steps, **arguments)

    def gain(self, channels: int, start: float = 1) -> jax.Array:
        return self.parameter((channels,), 0.1) + start

    def normed(
        self, y: jax.Array, mean: jax.Array, variance: jax.Array, activation: Any, start: float = 1
    ) -> Pending:
        scale = self.gain(y.shape[-1], start) * lax.rsqrt(variance + EPSILON)
        shift = self.parameter(y.shape[-1:], 0.1) - mean * scale
        return Pending(
            y, {"input_scale": scale, "input_shift": shift, "input_activation": activation}
        )

    def stored(self, x: jax.Array | Pending, residual: jax.Array | None = None) -> jax.Array:
        if not isinstance(x, Pending):
            return x
        if self.is_bare:
            return touched(x.x, residual)
        y = affine(x.x, x.steps["input_scale"], x.steps["input_shift"])
        y = y if residual is None else y + residual
        return activation_named(x.steps["input_activation"]).function(y)

    def with_batch_norm(
        self,
        x: Any,
        channels: int,
        size: int,
        activation: Any = None,
        residual: Any = None,
        **geometry: Any,
    ) -> jax.Array | Pending:
        start = float(residual is None)  # Residual branches start small, as they do in practice.
        if not self.is_training:
            running = {"scale": self.gain(channels, start), "bias": True}
            return self.layer(
                x, channels, size, **running, residual=residual, activation=activation, **geometry
            )
        y, (mean, variance) = self.layer(x, channels, size, statistics="batch", **geometry)
        pending = self.normed(y, mean, variance, activation, start)
        return pending if residual is None else self.stored(pending, residual)

    def group_normed(self, y: jax.Array, statistics: tuple[jax.Array, jax.Array]) -> Pending:
        means, variances = (one.reshape(len(y), NORM_GROUPS, -1) for one in statistics)
        mean = means.mean(-1, keepdims=True)
        variance = (variances + jnp.square(means - mean)).mean(-1, keepdims=True)
        mean, variance = (
            jnp.broadcast_to(a, means.shape).reshape(len(y), -1) for a in (mean, variance)
        )
        return self.normed(y, mean, variance, "silu")

    def max_pooled(self, x: jax.Array) -> jax.Array:
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    def logits(self, x: jax.Array) -> jax.Array:
        return x.mean((1, 2)) @ self.parameter((x.shape[-1], 1000), x.shape[-1] ** -0.5)

    def cached_frames(self, x: jax.Array, frames: int) -> jax.Array:
        return self.parameter((len(x), frames, *x.shape[2:]), 1.0)


def _bottleneck(net: Net, x: jax.Array, width: int, stride: int = 1) -> jax.Array:
    shortcut = None if net.is_bare else x
    if x.shape[-1] != 4 * width:
        shortcut = net.stored(net.with_batch_norm(x, 4 * width, 1, stride=stride))
    y = net.with_batch_norm(x, width, 1, "relu")
    y = net.with_batch_norm(y, width, 3, "relu", stride=stride)
    return net.stored(net.with_batch_norm(y, 4 * width, 1, "relu", shortcut))


def _basic_block(net: Net, x: jax.Array, width: int, stride: int) -> jax.Array:
    shortcut = None if net.is_bare else x
    if x.shape[-1] != width:
        shortcut = net.stored(net.with_batch_norm(x, width, 1, stride=stride))
    y = net.with_batch_norm(x, width, 3, "relu", stride=stride)
    return net.stored(net.with_batch_norm(y, width, 3, "relu", shortcut))


def _resnet(
    net: Net, x: jax.Array, block: Callable[..., jax.Array], depths: tuple[int, ...]
) -> jax.Array:
    x = net.max_pooled(net.stored(net.with_batch_norm(x, 64, 7, "relu", stride=2)))
    for stage, depth in enumerate(depths):
        for index in range(depth):
            x = block(net, x, 64 << stage, 2 if stage and not index else 1)
    return net.logits(x)


def resnet18(net: Net, x: jax.Array) -> jax.Array:
    return _resnet(net, x, _basic_block, (2, 2, 2, 2))


def resnet50(net: Net, x: jax.Array) -> jax.Array:
    return _resnet(net, x, _bottleneck, (3, 4, 6, 3))


def bottleneck_blocks(net: Net, x: jax.Array) -> jax.Array:
    """Three of ResNet's, as in its first stage."""
    for _ in range(3):
        x = _bottleneck(net, x, x.shape[-1] // 4)
    return x


def _inverted_residual(net: Net, x: Any, channels: int, stride: int = 1, expansion: int = 6) -> Any:
    inputs = (x.x if isinstance(x, Pending) else x).shape[-1]
    residual = None
    if (inputs, stride) == (channels, 1):
        x = net.stored(x)
        residual = None if net.is_bare else x
    width = expansion * inputs
    x = net.with_batch_norm(x, width, 1, "relu6") if expansion > 1 else x
    x = net.with_batch_norm(x, width, 3, "relu6", stride=stride, groups=width)
    return net.with_batch_norm(x, channels, 1, residual=residual)


def mobilenet_v2(net: Net, x: jax.Array) -> jax.Array:
    y = _inverted_residual(net, net.with_batch_norm(x, 32, 3, "relu6", stride=2), 16, expansion=1)
    stages = (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for channels, blocks, stride in stages:
        for block in range(blocks):
            y = _inverted_residual(net, y, channels, stride if block == 0 else 1)
    return net.logits(net.stored(net.with_batch_norm(y, 1280, 1, "relu6")))


def mobilenet_block(net: Net, x: jax.Array) -> jax.Array:
    return net.stored(_inverted_residual(net, x, x.shape[-1]))


def sd_vae_decoder(net: Net, x: jax.Array) -> jax.Array:
    """Stable Diffusion's, without its one attention layer."""
    options = {"bias": True, "statistics": "image"}
    x, statistics = net.layer(x, 512, 3, **options)
    for stage, (channels, blocks) in enumerate([(512, 5), (512, 3), (256, 3), (128, 3)]):
        if stage:
            x, statistics = net.layer(x, x.shape[-1], 3, upsample=2, **options)
        for _ in range(blocks):
            y = net.group_normed(
                *net.layer(net.group_normed(x, statistics), channels, 3, **options)
            )
            shortcut = x if x.shape[-1] == channels else net.layer(x, channels, 1, bias=True)
            x, statistics = net.layer(y, channels, 3, residual=shortcut, **options)
    return net.layer(net.group_normed(x, statistics), 3, 3, bias=True)


def vae_decoder_block(net: Net, x: jax.Array) -> jax.Array:
    """A residual block without normalisation, as in tiny autoencoders."""
    y = x
    for residual in (None, None, x):
        y = net.layer(y, x.shape[-1], 3, bias=True, residual=residual, activation="silu")
    return y


def wan_blocks(net: Net, x: jax.Array) -> Any:
    """Two residual blocks of Wan's decoder, on one chunk of a video. It also gives their caches."""
    channels, caches = x.shape[-1], []
    causal = {"padding": [(2, 0), (1, 1), (1, 1)], "bias": True}
    for _ in range(2):
        gain = net.gain(channels)
        y = x if net.is_bare else jax.nn.silu(rms_norm(x, gain))
        norm = {"norm": "rms", "norm_scale": net.gain(channels), "activation": "silu"}
        for steps in (norm, {"residual": x}):
            y, cache = net.layer(y, channels, 3, state=net.cached_frames(x, 2), **causal, **steps)
            caches.append(cache)
        x = y
    return x if net.is_bare else (x, caches)


def convnext_block(net: Net, x: jax.Array) -> jax.Array:
    channels = x.shape[-1]
    y = net.layer(x, channels, 7, groups=channels, bias=True)
    y = y if net.is_bare else jax.nn.standardize(y.astype(jnp.float32)).astype(y.dtype)
    y = net.layer(y, 4 * channels, 1, bias=True, activation="gelu")
    return net.layer(y, channels, 1, bias=True, residual=x)


def deltanet_conv(net: Net, x: jax.Array) -> Any:
    """Gated DeltaNet's short convolution. In inference it goes on from a state."""
    state = {} if net.is_training else {"state": net.cached_frames(x, 3)}
    channels = x.shape[-1]
    return net.layer(x, channels, 4, padding=[(3, 0)], groups=channels, activation="silu", **state)


def periodic_stencil(net: Net, x: jax.Array) -> jax.Array:
    """Two steps of a learned solver on a torus."""
    for _ in range(2):
        y = net.layer(x, x.shape[-1], 3, pad_mode="wrap", bias=True, activation="tanh")
        x = net.layer(y, x.shape[-1], 3, pad_mode="wrap", residual=x)
    return x
