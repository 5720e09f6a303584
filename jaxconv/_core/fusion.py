"""What is fused into a convolution. Nothing else in the package knows the steps.

    result = round(activation(multiply(lhs, rhs) + bias + residual))

Each form below is handed the multiplication as a function, and returns a list of results. So a step
may as well come before the multiplication, or give a result of its own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._core.tensors import Tensor, widened

T = TypeVar("T")
Multiply = Callable[[T, T], T]


@dataclasses.dataclass(frozen=True)
class Activation:
    function: Callable[[jax.Array], jax.Array]  # As `jax.nn` has it.
    reference: Callable[[np.ndarray], np.ndarray]
    # If not, it takes integers too, and gives the same whether it comes before rounding or after.
    is_smooth: bool = True
    steepest: float = 1.0  # The largest slope.
    in_kernels: Callable[[jax.Array], jax.Array] | None = None  # Their form, if it is another.


ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(lambda x: x, lambda x: x, is_smooth=False),
    "relu": Activation(jax.nn.relu, lambda x: np.maximum(x, 0), is_smooth=False),
    "silu": Activation(jax.nn.silu, lambda x: x * (1 + np.tanh(x / 2)) / 2, steepest=1.13),
    "gelu": Activation(
        jax.nn.gelu,
        lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
        steepest=1.13,
        # The 1 + tanh of `jax.nn.gelu` cancels to nothing below -5.
        in_kernels=lambda x: (
            x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
        ),
    ),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fusion:
    """The steps around the multiplication. `Fusion()` has none."""

    bias_dtype: np.dtype | None = None
    residual: bool = False
    activation: str | None = None

    @staticmethod
    def of(activation: str | None, bias: Any, residual: Any) -> tuple["Fusion", list[Any]]:
        """What these arguments of `conv` ask for, and the operands that follow lhs and rhs."""
        bias_dtype = None if bias is None else bias.dtype
        fusion = Fusion(bias_dtype=bias_dtype, residual=residual is not None, activation=activation)
        return fusion, [array for array in (bias, residual) if array is not None]

    @staticmethod
    def of_every_step(dtype: np.dtype) -> "Fusion":
        """One under which small integers stay exact."""
        return Fusion(bias_dtype=dtype, residual=True, activation="relu")

    @staticmethod
    def of_words(words: Sequence[str], dtype: np.dtype) -> "Fusion":
        """Undoes `words`, which say nothing of types."""
        return Fusion(
            bias_dtype=dtype if "bias" in words else None,
            residual="residual" in words,
            activation=next((word for word in words if word in ACTIVATIONS), None),
        )

    def words(self) -> list[str]:
        """For `explain` and for the tuning keys. Those are stored, so no spelling may change."""
        words = ("bias" * (self.bias_dtype is not None), "residual" * self.residual)
        return list(filter(None, [*words, self.activation]))

    def operands(self, lhs: Tensor, rhs: Tensor, result: Tensor) -> list[Tensor]:
        """All that the call takes, in order."""
        bias = [] if self.bias_dtype is None else [result.along(-1, dtype=self.bias_dtype)]
        return [lhs, rhs, *bias, *[result] * self.residual]

    def results(self, result: Tensor) -> list[Tensor]:
        """All that the call gives, the convolution's own result first."""
        return [result]

    def _unpack(self, operands: Sequence[T]) -> tuple[T, T, T | None, T | None]:
        """lhs, rhs, bias and residual, with None for what is absent."""
        bias = None if self.bias_dtype is None else operands[2]
        return operands[0], operands[1], bias, operands[-1] if self.residual else None

    def problem_arguments(self, operands: Sequence[Any]) -> dict[str, Any]:
        """For `_native.Problem`, given all operands in the form that it takes."""
        lhs, rhs, bias, _ = self._unpack(operands)
        fused = {"bias": bias, "residual": self.residual, "activation": self.activation}
        return {"lhs": lhs, "rhs": rhs, **fused}

    @property
    def is_smooth(self) -> bool:
        """Whether it matters that the sums are rounded after these steps, not before."""
        return ACTIVATIONS[self.activation].is_smooth

    @property
    def is_linear(self) -> bool:
        return self.activation is None

    def without_activation(self) -> "Fusion":
        return dataclasses.replace(self, activation=None)

    def reference(self, multiply: Multiply[np.ndarray], *operands: np.ndarray) -> list[np.ndarray]:
        """The definition, in NumPy and without rounding."""
        lhs, rhs, *addends = operands
        return [ACTIVATIONS[self.activation].reference(sum(addends, multiply(lhs, rhs)))]

    def apply(
        self, multiply: Multiply[jax.Array], dtype: np.dtype, *operands: jax.Array
    ) -> list[jax.Array]:
        """The steps in JAX, for a result of `dtype`."""
        lhs, rhs, bias, residual = self._unpack(operands)
        return [self._epilogue(dtype, multiply(lhs, rhs), bias, residual)]

    def _epilogue(
        self, dtype: np.dtype, sums: jax.Array, bias: Any = None, residual: Any = None
    ) -> jax.Array:
        if bias is not None or residual is not None or self.is_smooth:
            sums = sums.astype(widened(dtype))
        if bias is not None:
            sums += lax.broadcast(bias.astype(sums.dtype), sums.shape[:-1])
        if residual is not None:
            sums += residual.astype(sums.dtype)
        activation = ACTIVATIONS[self.activation]
        return (activation.in_kernels or activation.function)(sums).astype(dtype)

    def jvp(
        self,
        convolve: Callable[..., Sequence[jax.Array]],
        dtype: np.dtype,
        primals: Sequence[jax.Array],
        tangents: Sequence[jax.Array | None],
    ) -> tuple[list[jax.Array], list[jax.Array | None]]:
        """The results and their tangents. None stands for zero.

        `convolve(fusion, dtype, *operands)` runs this convolution with other steps and result type.
        """
        lhs, rhs, _, residual = self._unpack(primals)
        d_lhs, d_rhs, d_bias, d_residual = self._unpack(tangents)
        # The derivative needs the activation's input, which a fused call would not keep.
        wide = widened(dtype) if self.is_smooth else dtype
        if residual is None or wide == dtype:
            [sums] = convolve(self.without_activation(), wide, *primals)
        else:  # A fused residual must have the result's type.
            [sums] = convolve(Fusion(bias_dtype=self.bias_dtype), wide, *primals[:-1])
            sums += residual.astype(wide)

        terms = [] if d_residual is None else [d_residual.astype(wide)]
        if d_lhs is not None:
            terms += convolve(Fusion(), wide, d_lhs, rhs)
        if d_rhs is not None:
            terms += convolve(Fusion(), wide, lhs, d_rhs)
        if d_bias is not None:
            # Widened first, so that the transpose sums in float32.
            terms.append(lax.broadcast(d_bias.astype(widened(wide)), sums.shape[:-1]).astype(wide))

        activate = functools.partial(self._epilogue, dtype)
        if not terms or not jnp.issubdtype(wide, jnp.inexact):
            return [activate(sums) if self.activation else sums], [None]
        d_sums = functools.reduce(lax.add, terms)
        if self.activation:
            sums, d_sums = jax.jvp(activate, (sums,), (d_sums,))
        return [sums], [d_sums]

    def transpose(
        self,
        pull_back: Callable[[jax.Array], list[jax.Array | None]],
        cotangents: Sequence[jax.Array],
        wanted: Sequence[bool],
    ) -> list[jax.Array | None]:
        """The cotangents of the `wanted` operands, if the steps are linear.

        `pull_back` turns that of the sums into those of lhs and rhs.
        """
        [cotangent] = cotangents
        found = pull_back(cotangent)
        _, _, wants_bias, wants_residual = self._unpack(wanted)
        if self.bias_dtype is not None:
            pixels = tuple(range(cotangent.ndim - 1))
            total = cotangent.sum(pixels, widened(cotangent.dtype)) if wants_bias else None
            found.append(None if total is None else total.astype(self.bias_dtype))
        if self.residual:
            found.append(cotangent if wants_residual else None)
        return found
