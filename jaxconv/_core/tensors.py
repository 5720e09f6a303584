"""The operands and results of a call, each in terms of x, w or y."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxconv._core.params import Operation, Sizes

# Which tensors of the forward convolution are an operation's lhs, rhs and result.
TENSORS = {
    Operation.FORWARD: ("x", "w", "y"),
    Operation.BACKWARD_DATA: ("y", "w", "x"),
    Operation.BACKWARD_WEIGHT: ("x", "y", "w"),
}


# The types that kernels multiply as they are, and those whose sums need a scale.
FLOATS = ("bfloat16", "float16", "float32")
QUANTISED = ("int8", "float8_e4m3fn", "float8_e5m2")


@dataclasses.dataclass(frozen=True)
class Tensor:
    """An array with some or all of the axes of x, w or y.

    That is all that vmap and partitioning need to know: they do to each axis what they do to it
    in `like`.
    """

    like: str  # "x", "w" or "y".
    axes: Sizes  # Which of its axes.
    shape: Sizes
    dtype: np.dtype
    name: str = ""  # In a call: "lhs", "rhs", "result", or that of a fused tensor.

    def along(self, *axes: int, dtype: np.dtype) -> "Tensor":
        """One that has only these axes of this one."""
        kept, shape = (tuple(values[axis] for axis in axes) for values in (self.axes, self.shape))
        return Tensor(self.like, kept, shape, dtype)

    @property
    def has_batch(self) -> bool:
        return self.like != "w" and 0 in self.axes

    @property
    def has_channels(self) -> bool:
        return self.name != "segments"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def struct(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    def __str__(self) -> str:
        return describe(self.shape, self.dtype)


def describe(shape: Sequence[int], dtype: DTypeLike) -> str:
    return f"{np.dtype(dtype).name}[{','.join(map(str, shape))}]"


def widened(dtype: np.dtype) -> np.dtype:
    """The type in which results of `dtype` are summed."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype
