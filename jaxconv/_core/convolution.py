"""Everything that is known about one call before its data is: the primitive's parameter."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxconv._core.activations import activation_named, kind_of
from jaxconv._core.fusion import NORMS, PAD_MODES, PLACES, Fusion
from jaxconv._core.params import ConvolutionParams, Operation, Sizes, is_symbolic
from jaxconv._core.tensors import TENSORS, Tensor
from jaxconv._native import Problem, activation_number, fused_tensors, max_exact_terms

DEFAULT_PRECISION = (lax.Precision.DEFAULT, lax.Precision.DEFAULT)
UNFUSED = Fusion()

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Convolution:
    """One operation on tensors of known shapes, with what is fused into it.

    Shapes are named after the forward convolution, whatever the operation:
        x  (batch, *input, input channels)
        w  (*kernel, input channels / groups, output channels)
        y  (batch, *output, output channels)
    """

    params: ConvolutionParams
    x_shape: Sizes
    w_shape: Sizes
    y_shape: Sizes
    lhs_dtype: np.dtype
    rhs_dtype: np.dtype
    result_dtype: np.dtype
    fusion: Fusion = UNFUSED
    precision: tuple[lax.Precision, lax.Precision] = DEFAULT_PRECISION
    # The result is wider than the operands only until JAX has finished the fused steps.
    rounded_later: bool = False
    # Values may be added before they are multiplied, as in Winograd's algorithm.
    reassociates: bool = False
    # XLA gets int32 sums as lax wrote them, since a GPU has those only with the cast that follows.
    may_be_cast: bool = False
    # The sizes of the axes that vmap has folded into the batch. Any of them may be sharded.
    batch_axes: Sizes = ()

    @staticmethod
    def of(
        params: ConvolutionParams,
        x_shape: Sequence[int],
        w_shape: Sequence[int],
        dtype: DTypeLike,
        **fields: Any,
    ) -> "Convolution":
        """Works out y's shape. All three have `dtype`, unless `fields` say otherwise."""
        axes = zip(x_shape[1:-1], params.padding, params._window, params.stride, strict=True)
        output = [
            jax.core.max_dim(0, (size + low + high - window) // stride + 1)
            for size, (low, high), window, stride in axes
        ]
        fields = dict.fromkeys(("lhs_dtype", "rhs_dtype", "result_dtype"), np.dtype(dtype)) | fields
        return Convolution(
            params=params,
            x_shape=tuple(x_shape),
            w_shape=tuple(w_shape),
            y_shape=(x_shape[0], *output, w_shape[-1]),
            **fields,
        )

    @property
    def operation(self) -> Operation:
        return self.params.operation

    @property
    def shapes(self) -> dict[str, Sizes]:
        return {"x": self.x_shape, "w": self.w_shape, "y": self.y_shape}

    @property
    def dtypes(self) -> tuple[np.dtype, np.dtype, np.dtype]:
        return self.lhs_dtype, self.rhs_dtype, self.result_dtype

    @functools.cached_property
    def main_tensors(self) -> list[Tensor]:
        """lhs, rhs and result."""
        axes, shapes = tuple(range(len(self.x_shape))), self.shapes
        named = zip(TENSORS[self.operation], self.dtypes, PLACES, strict=True)
        return [Tensor(like, axes, shapes[like], dtype, name) for like, dtype, name in named]

    @functools.cached_property
    def input(self) -> Tensor:
        """The layer's input, or its gradient."""
        return self.fusion.sides(*self.main_tensors)[0]

    @functools.cached_property
    def output(self) -> Tensor:
        """The layer's output, or its cotangent."""
        return self.fusion.sides(*self.main_tensors)[1]

    @property
    def pad_modes(self) -> tuple[str, ...]:
        """One for each axis, even if all are constant."""
        return self.fusion.pad_modes or ("constant",) * self.params.dimensionality

    @functools.cached_property
    def operand_tensors(self) -> list[Tensor]:
        """lhs and rhs, then those of the fused steps."""
        return self.fusion.operands(*self.main_tensors)

    @functools.cached_property
    def result_tensors(self) -> list[Tensor]:
        """The result, then those of the fused steps."""
        return self.fusion.results(*self.main_tensors)

    @property
    def operands(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(tensor.struct for tensor in self.operand_tensors)

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shapes[TENSORS[self.operation][2]], self.result_dtype)

    @property
    def terms(self) -> int:
        """How many products one element of the result sums, at most."""
        *kernel, inputs, outputs = self.w_shape
        if self.operation == Operation.BACKWARD_WEIGHT:
            return math.prod(self.y_shape[:-1])
        is_forward = self.operation == Operation.FORWARD
        return math.prod(kernel) * (inputs if is_forward else outputs // self.params.groups)

    @property
    def fits_int32(self) -> bool:
        """Whether no sum of int8 can wrap."""
        return not is_symbolic(self.terms) and self.terms <= max_exact_terms

    @property
    def is_quantised(self) -> bool:
        """Whether it multiplies values of 8 bits."""
        return self.rhs_dtype.itemsize == 1

    @property
    def output_dtype(self) -> np.dtype:
        """The result's, unless that is requantised."""
        return self.fusion.before_requantising(self.main_tensors[2]).dtype

    @property
    def is_empty(self) -> bool:
        """Whether nothing is multiplied."""
        return any(0 in shape for shape in self.shapes.values())

    def replace(self, **changes: Any) -> "Convolution":
        return dataclasses.replace(self, **changes)

    def unfused(self) -> "Convolution":
        lhs = self.rhs_dtype if self.fusion.input_quantum else self.lhs_dtype
        return self.replace(fusion=UNFUSED, lhs_dtype=lhs, result_dtype=self.output_dtype)

    def as_tuned(self) -> "Convolution":
        """The call whose measurements decide for this one."""
        call = self if self.fusion.is_basic else self.unfused()
        return call.replace(reassociates=False, may_be_cast=False)

    def with_steps(self, **changes: Any) -> "Convolution":
        return self.replace(fusion=self.fusion.replace(**changes))

    def named(self, operands: Sequence[T]) -> dict[str, T]:
        return {t.name: one for t, one in zip(self.operand_tensors, operands, strict=True)}

    def with_fusion(self, fusion: Fusion, result_dtype: np.dtype) -> "Convolution":
        """For a caller that does the other steps in JAX, and rounds a wider result itself."""
        is_widened = self.lhs_dtype == self.rhs_dtype == self.result_dtype != result_dtype
        return self.replace(
            fusion=fusion, result_dtype=result_dtype, rounded_later=self.rounded_later or is_widened
        )

    def with_operand_dtype(self, dtype: np.dtype) -> "Convolution":
        return self.replace(lhs_dtype=dtype, rhs_dtype=dtype)

    def with_operation(self, operation: Operation) -> "Convolution":
        """The transpose that computes another tensor. What was the result gets lhs's type."""
        rhs = TENSORS[self.operation][1]
        dtypes = [self.rhs_dtype if name == rhs else self.lhs_dtype for name in TENSORS[operation]]
        return self.replace(
            params=dataclasses.replace(self.params, operation=operation),
            lhs_dtype=dtypes[0],
            rhs_dtype=dtypes[1],
            result_dtype=dtypes[2],
            fusion=UNFUSED,
            rounded_later=False,
        )

    def with_shapes(self, shapes: dict[str, Sizes]) -> "Convolution":
        """The same geometry for another batch or other channels, which may change the groups."""
        groups = shapes["x"][-1] // shapes["w"][-2] if shapes["w"][-2] != 0 else self.params.groups
        return self.replace(
            params=dataclasses.replace(self.params, groups=groups),
            batch_axes=self.batch_axes if shapes["x"][0] == self.x_shape[0] else (),
            **{f"{tensor}_shape": tuple(shape) for tensor, shape in shapes.items()},
        )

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

    def _fused_tensors(self) -> list[Tensor]:
        return [*self.operand_tensors[2:], *self.result_tensors[1:]]

    def steps(self) -> dict[str, Any]:
        """The fusion as native code takes it."""
        fusion, names = self.fusion, fused_tensors()
        activations = [s.activation if s else None for s in (fusion.prologue, fusion.cotangent)]
        activations.append(fusion.activation)
        return {
            "tensors": sum(1 << names.index(tensor.name) for tensor in self._fused_tensors()),
            "input": PLACES.index(fusion.input),
            "pad_modes": list(map(PAD_MODES.index, self.pad_modes)),
            "activations": [activation_number(kind_of(name)) for name in activations],
            "slopes": [activation_named(name).slope for name in activations],
            "residual_is_late": int(fusion.residual_is_late),
            "norm": NORMS.index(fusion.norm),
            "epsilon": fusion.epsilon,
        }

    def problem(self) -> Problem:
        main: dict[str, Any] = {t.name: (t.dtype.name, t.shape) for t in self.main_tensors}
        fused = [(t.dtype.name, t.shape) for t in self._fused_tensors()]
        return Problem(
            **self.geometry(), **main, fused=fused, **self.steps(), reassociates=self.reassociates
        )

    def signature(self) -> str:
        return "{} * {} -> {}".format(*self.main_tensors)

    def options(self) -> str:
        """What differs from a plain, unpadded convolution."""
        plain = ConvolutionParams(self.params.kernel_size)
        words = [
            f"{name}={getattr(self.params, name)}".replace(" ", "")
            for name in ("stride", "dilation", "padding", "groups")
            if getattr(self.params, name) != getattr(plain, name)
        ]
        return " ".join([*words, *self.fusion.words()])

    def __repr__(self) -> str:
        return f"{self.operation.name.lower()} {self.signature()} {self.options()}".rstrip()
