"""Whole models to measure, with random weights, and the ways to run each."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._frontend.api import conv
from jaxconv._frontend.patch import patch
from jaxconv._optimizer.optimize import optimize
from jaxconv._tools.bench import networks
from jaxconv._tools.bench.networks import Conv, Net
from jaxconv._tools.bench.written_out import bare_conv, lax_conv
from jaxconv._tuning.benchmark import Random

Function = Callable[..., Any]

MODES = ("inference", "training")  # The operations of a model.


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    operation: str  # "inference", or "training": the gradient of a loss for every parameter.
    network: Callable[[Net, jax.Array], Any]
    x: tuple[int, ...]
    kind: str = "model"

    @property
    def is_deployable(self) -> bool:
        """Whether it is a whole model in inference, which people would export to an engine."""
        return self.operation == "inference" and self.network in _WHOLE

    def operands(self, dtype: str) -> tuple[Any, ...]:
        parameters: list[Random] = []

        def note(shape: tuple[int, ...], scale: float) -> jax.Array:
            seed = len(parameters) if self.is_deployable else None
            parameters.append(Random(shape, dtype, scale, seed))
            return jnp.zeros(shape, dtype)

        net = Net(lax_conv, note, self.operation == "training")
        jax.eval_shape(lambda x: self.network(net, x), jax.ShapeDtypeStruct(self.x, dtype))
        return parameters, Random(self.x, dtype)

    def functions(self, implementation: str | None) -> dict[str, Function]:
        """Of the parameters and x. The first three run one and the same unedited model."""
        unedited = self._forward(lax_conv)
        ways = {
            "lax": unedited,
            "jaxconv": optimize(unedited, implementation=implementation),
            "patch": patch(implementation)(unedited),
            "by_hand": self._forward(functools.partial(conv, implementation=implementation)),
            "bare": self._forward(
                functools.partial(bare_conv, implementation=implementation), True
            ),
        }
        return ways if self.operation == "inference" else {n: _step(f) for n, f in ways.items()}

    def _forward(self, conv: Conv, is_bare: bool = False) -> Function:
        def forward(parameters: Sequence[jax.Array], x: jax.Array) -> Any:
            unused, is_training = iter(parameters), self.operation == "training"
            return self.network(Net(conv, lambda *_: next(unused), is_training, is_bare), x)

        return forward


def _step(forward: Function) -> Function:
    def gradients(parameters: Sequence[jax.Array], x: jax.Array) -> Any:
        if jax.eval_shape(forward, parameters, x).ndim == 2:
            return jax.grad(lambda p: _loss(forward(p, x)))(parameters)
        # A block passes a gradient back to its input. Its own result stands in for the cotangent.
        y, pull_back = jax.vjp(forward, parameters, x)
        return pull_back(y)

    return gradients


def _loss(logits: jax.Array) -> jax.Array:
    return -jax.nn.log_softmax(logits.astype(jnp.float32))[:, 0].mean()


_WHOLE = (networks.resnet18, networks.resnet50, networks.mobilenet_v2, networks.sd_vae_decoder)
# Each network with its operations, and its input on a GPU and on a CPU.
_SHIPPED = (
    *(
        (network, [operation], (128, 224, 224, 3), (batch, 224, 224, 3))
        for network in (networks.resnet18, networks.resnet50, networks.mobilenet_v2)
        for operation, batch in zip(MODES, (1, 4), strict=True)
    ),
    (networks.sd_vae_decoder, MODES[:1], (1, 128, 128, 4), (1, 16, 16, 4)),
    (networks.vae_decoder_block, MODES[:1], (1, 512, 512, 128), (1, 96, 96, 128)),
    (networks.wan_blocks, MODES[:1], (1, 4, 240, 416, 192), (1, 4, 32, 48, 96)),
    (networks.bottleneck_blocks, MODES[1:], (128, 56, 56, 256), (4, 56, 56, 256)),
    (networks.mobilenet_block, MODES[:1], (128, 56, 56, 24), (4, 56, 56, 24)),
    (networks.convnext_block, MODES[:1], (128, 56, 56, 96), (4, 56, 56, 96)),
    (networks.deltanet_conv, MODES, (4, 4096, 8192), (2, 1024, 2048)),
    (networks.periodic_stencil, MODES[:1], (8, 512, 512, 32), (1, 256, 256, 32)),
)


def shipped_models(gpu_sized: bool) -> list[Model]:
    return [
        Model(network.__name__, operation, network, large if gpu_sized else small)
        for network, operations, large, small in _SHIPPED
        for operation in operations
    ]
