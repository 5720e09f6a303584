"""Everything that is known about one call before its data is: the primitive's parameter."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxconv import _native
from jaxconv._core.params import ConvolutionParams, Operation, Sizes

T = TypeVar("T")

# In the order of the native enumeration, whose numbers exported programs store.
ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    None: lambda x: x,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
}

# Which tensors of the forward convolution are an operation's lhs, rhs and result.
TENSORS = {
    Operation.FORWARD: ("x", "w", "y"),
    Operation.BACKWARD_DATA: ("y", "w", "x"),
    Operation.BACKWARD_WEIGHT: ("x", "y", "w"),
}

DEFAULT_PRECISION = (lax.Precision.DEFAULT, lax.Precision.DEFAULT)


def describe(shape: Sequence[int], dtype: DTypeLike) -> str:
    return f"{np.dtype(dtype).name}[{','.join(map(str, shape))}]"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Convolution:
    """One operation on tensors of known shapes: `activation(lhs * rhs + bias + residual)`.

    Shapes are named after the forward convolution, whatever the operation:
        x  (batch, *input, input channels)
        w  (*kernel, input channels / groups, output channels)
        y  (batch, *output, output channels)
    """

    params: ConvolutionParams
    x_shape: Sizes
    w_shape: Sizes
    y_shape: Sizes
    dtype: np.dtype  # Of lhs and rhs.
    result_dtype: np.dtype  # And of the residual.
    bias_dtype: np.dtype | None = None
    residual: bool = False
    activation: str | None = None
    precision: tuple[lax.Precision, lax.Precision] = DEFAULT_PRECISION
    # The result is wider than the operands only until JAX has finished the epilogue.
    rounded_later: bool = False

    @staticmethod
    def of(
        params: ConvolutionParams,
        x_shape: Sequence[int],
        w_shape: Sequence[int],
        dtype: DTypeLike,
        **fields: Any,
    ) -> "Convolution":
        """Works out y's shape. The result has the operands' type unless `fields` say otherwise."""
        axes = zip(x_shape[1:-1], params.padding, params._window, params.stride, strict=True)
        output = [
            jax.core.max_dim(0, (size + low + high - window) // stride + 1)
            for size, (low, high), window, stride in axes
        ]
        return Convolution(
            params=params,
            x_shape=tuple(x_shape),
            w_shape=tuple(w_shape),
            y_shape=(x_shape[0], *output, w_shape[-1]),
            dtype=np.dtype(dtype),
            **{"result_dtype": np.dtype(dtype), **fields},
        )

    @property
    def operation(self) -> Operation:
        return self.params.operation

    @property
    def shapes(self) -> dict[str, Sizes]:
        return {"x": self.x_shape, "w": self.w_shape, "y": self.y_shape}

    @property
    def operands(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        """lhs and rhs, then bias and residual if there are any."""
        result = self.result
        found = [
            jax.ShapeDtypeStruct(self.shapes[t], self.dtype) for t in TENSORS[self.operation][:2]
        ]
        if self.bias_dtype is not None:
            found.append(jax.ShapeDtypeStruct(result.shape[-1:], self.bias_dtype))
        return (*found, result) if self.residual else tuple(found)

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shapes[TENSORS[self.operation][2]], self.result_dtype)

    @property
    def is_empty(self) -> bool:
        """Whether nothing is multiplied."""
        return any(0 in shape for shape in self.shapes.values())

    @property
    def has_smooth_activation(self) -> bool:
        """Whether it matters that the sums are rounded after the activation, not before."""
        return self.activation not in (None, "relu")

    def unpack(self, operands: Sequence[T]) -> tuple[T, T, T | None, T | None]:
        """lhs, rhs, bias and residual, with None for what is absent."""
        bias = None if self.bias_dtype is None else operands[2]
        return operands[0], operands[1], bias, operands[-1] if self.residual else None

    def replace(self, **changes: Any) -> "Convolution":
        return dataclasses.replace(self, **changes)

    def without_epilogue(self) -> "Convolution":
        return self.replace(bias_dtype=None, residual=False, activation=None)

    def unrounded(self) -> "Convolution":
        """The sums and the bias, for a caller that does the rest with `finish`."""
        wide = widened(self.result_dtype)
        rounded_later = self.rounded_later or self.dtype == self.result_dtype != wide
        return self.replace(
            result_dtype=wide, residual=False, activation=None, rounded_later=rounded_later
        )

    def with_operation(self, operation: Operation) -> "Convolution":
        """The transpose that computes another of the tensors, in the operands' type."""
        params = dataclasses.replace(self.params, operation=operation)
        bare = self.without_epilogue()
        return bare.replace(params=params, result_dtype=self.dtype, rounded_later=False)

    def with_shapes(self, shapes: dict[str, Sizes]) -> "Convolution":
        """The same geometry for another batch or other channels, which may change the groups."""
        groups = shapes["x"][-1] // shapes["w"][-2] if shapes["w"][-2] != 0 else self.params.groups
        return self.replace(
            params=dataclasses.replace(self.params, groups=groups),
            **{f"{tensor}_shape": tuple(shape) for tensor, shape in shapes.items()},
        )

    def finish(
        self, sums: jax.Array, bias: jax.Array | None, residual: jax.Array | None
    ) -> jax.Array:
        """The epilogue, in JAX."""
        if bias is None and residual is None and not self.has_smooth_activation:
            return ACTIVATIONS[self.activation](sums).astype(self.result_dtype)
        total = sums.astype(widened(self.result_dtype))
        if bias is not None:
            total += lax.broadcast(bias.astype(total.dtype), total.shape[:-1])
        if residual is not None:
            total += residual.astype(total.dtype)
        activate = _gelu if self.activation == "gelu" else ACTIVATIONS[self.activation]
        return activate(total).astype(self.result_dtype)

    def geometry(self) -> dict[str, Any]:
        """The params as native code takes them."""
        low, high = zip(*self.params.padding, strict=True)
        return {
            "operation": int(self.operation),
            "kernel_size": self.params.kernel_size,
            "stride": self.params.stride,
            "dilation": self.params.dilation,
            "padding_low": low,
            "padding_high": high,
            "groups": self.params.groups,
        }

    def problem_arguments(self) -> dict[str, Any]:
        lhs, rhs, bias, _ = self.unpack([(t.dtype.name, t.shape) for t in self.operands])
        return {
            **self.geometry(),
            "lhs": lhs,
            "rhs": rhs,
            "result": (self.result_dtype.name, self.result.shape),
            "bias": bias,
            "residual": self.residual,
            "activation": self.activation,
        }

    def problem(self) -> _native.Problem:
        return _native.Problem(**self.problem_arguments())

    def signature(self) -> str:
        lhs, rhs, result = (describe(t.shape, t.dtype) for t in (*self.operands[:2], self.result))
        return f"{lhs} * {rhs} -> {result}"

    def options(self) -> str:
        """What differs from a plain, unpadded convolution."""
        plain = ConvolutionParams(self.params.kernel_size)
        words = [
            f"{name}={getattr(self.params, name)}".replace(" ", "")
            for name in ("stride", "dilation", "padding", "groups")
            if getattr(self.params, name) != getattr(plain, name)
        ]
        words += ["bias" * (self.bias_dtype is not None), "residual" * self.residual]
        return " ".join(filter(None, [*words, self.activation]))

    def __repr__(self) -> str:
        return f"{self.operation.name.lower()} {self.signature()} {self.options()}".rstrip()


def _gelu(x: jax.Array) -> jax.Array:
    """In the kernels' form. The 1 + tanh of `jax.nn.gelu` cancels to nothing below -5."""
    return x * jax.nn.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


def widened(dtype: np.dtype) -> np.dtype:
    """The type in which results of `dtype` are summed."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype
