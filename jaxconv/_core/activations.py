"""The activations. One with another slope than its default is named like "leaky_relu(0.2)"."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Activation:
    function: Callable[[jax.Array], jax.Array]  # As `jax.nn` has it.
    reference: Callable[[np.ndarray], np.ndarray]
    # If not, it takes integers too, and gives the same whether it comes before rounding or after.
    is_smooth: bool = True
    steepest: float = 1.0  # The largest slope.
    in_kernels: Callable[[jax.Array], jax.Array] | None = None  # Their form, if it is another.
    slope: float = 0.0  # Just below zero, where that is a parameter.

    def __call__(self, x: jax.Array) -> jax.Array:
        return (self.in_kernels or self.function)(x)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _leaky_relu(slope: float) -> Activation:
    return Activation(
        functools.partial(jax.nn.leaky_relu, negative_slope=slope),
        lambda x: np.where(x >= 0, x, slope * x),
        steepest=max(1, abs(slope)),
        slope=slope,
    )


def _elu(slope: float) -> Activation:
    return Activation(
        functools.partial(jax.nn.elu, alpha=slope),
        lambda x: np.where(x > 0, x, slope * np.expm1(np.minimum(x, 0))),
        steepest=max(1, abs(slope)),
        slope=slope,
    )


ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(lambda x: x, lambda x: x, is_smooth=False),
    "relu": Activation(jax.nn.relu, lambda x: np.maximum(x, 0), is_smooth=False),
    "silu": Activation(jax.nn.silu, lambda x: x * _sigmoid(x), steepest=1.13),
    "gelu": Activation(
        jax.nn.gelu,
        lambda x: x * _sigmoid(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
        steepest=1.13,
        # The 1 + tanh of `jax.nn.gelu` cancels to nothing below -5.
        in_kernels=lambda x: (
            x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
        ),
    ),
    "relu6": Activation(jax.nn.relu6, lambda x: np.clip(x, 0, 6), is_smooth=False),
    "leaky_relu": _leaky_relu(0.01),
    "hard_swish": Activation(
        jax.nn.hard_swish, lambda x: x * np.clip(x + 3, 0, 6) / 6, steepest=1.5
    ),
    "elu": _elu(1.0),
    "tanh": Activation(jax.nn.tanh, np.tanh),
    "sigmoid": Activation(jax.nn.sigmoid, _sigmoid),
    "exact_gelu": Activation(
        functools.partial(jax.nn.gelu, approximate=False),
        lambda x: x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
        steepest=1.13,
    ),
}
_WITH_SLOPE: dict[str | None, Callable[[float], Activation]] = {
    "leaky_relu": _leaky_relu,
    "elu": _elu,
}


# The same values as the activation that they are named after, with half the slope at a kink.
# No kernel has their derivatives.
OTHER_KINKS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    "relu(maximum)": lambda x: jnp.maximum(x, 0),
    "relu6(clip)": lambda x: jnp.clip(x, 0, 6),
    "relu6(minimum)": lambda x: jnp.minimum(jax.nn.relu(x), 6),
}


def with_slope(kind: str, slope: float) -> str:
    return kind if slope == ACTIVATIONS[kind].slope else f"{kind}({slope!r})"


def kind_of(name: str | None) -> str | None:
    """Its key in ACTIVATIONS."""
    return name and name.partition("(")[0]


def activation_named(name: str | None) -> Activation:
    if name is None or name in ACTIVATIONS:
        return ACTIVATIONS[name]
    if name in OTHER_KINKS:
        return dataclasses.replace(ACTIVATIONS[kind_of(name)], function=OTHER_KINKS[name])
    return _WITH_SLOPE[kind_of(name)](float(name.partition("(")[2][:-1]))
