"""The geometry of a convolution, and the reading of the arguments that spell it."""

import dataclasses
import enum
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

MAX_RANK = 3

Sizes = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]
SizesLike = int | Sequence[int]
PairsLike = int | Sequence[int | Sequence[int]]

_INSTEAD_OF_FRACTIONS = {
    "stride": "Convert it with int(), or use conv_transpose for a fractional stride.",
    "window_strides": "Convert them with int(), or use lhs_dilation for a fractional stride.",
    "padding": 'Pass "SAME", "VALID", or (low, high) for each axis.',
}


class Operation(enum.IntEnum):
    """Which of x, w and y a convolution computes from the other two.

    The three are each other's transposes. Exported programs store the numbers.
    """

    FORWARD = 0  # x, w  -> y
    BACKWARD_DATA = 1  # dy, w -> dx
    BACKWARD_WEIGHT = 2  # x, dy -> dw


@dataclasses.dataclass(frozen=True, init=False)
class ConvolutionParams:
    """The geometry of a convolution, always in the terms of the forward one.

    Output position `o` reads input position `o * stride + tap * dilation - low padding`. One
    integer stands for the same value on every axis.

    Attributes:
        kernel_size: The taps on each spatial axis.
        stride: The step between windows.
        dilation: The step between taps.
        padding: (low, high) on each axis. Negative values crop.
        groups: Into how many independent parts the channels fall.
        dimensionality: The number of spatial axes, 1 to 3. It defaults to `len(kernel_size)`.
        operation: What is computed.
    """

    kernel_size: Sizes
    stride: Sizes
    dilation: Sizes
    padding: Pairs
    groups: int
    dimensionality: int
    operation: Operation

    def __init__(
        self,
        kernel_size: SizesLike,
        stride: SizesLike = 1,
        dilation: SizesLike = 1,
        padding: PairsLike = 0,
        groups: int = 1,
        dimensionality: int | None = None,
        operation: Operation = Operation.FORWARD,
    ) -> None:
        if dimensionality is None:
            dimensionality = len(kernel_size) if is_sequence(kernel_size) else 1  # type: ignore[arg-type]
        rank = as_integer("dimensionality", dimensionality)
        if not 1 <= rank <= MAX_RANK:
            raise ValueError(
                f"dimensionality must be 1 to {MAX_RANK}, but is {rank} (kernel_size="
                f"{kernel_size!r}). Use conv_general_dilated for other ranks."
            )
        if operation not in list(Operation):
            raise ValueError(f"operation must be a jaxconv.Operation, but is {operation!r}.")
        vars(self).update(
            kernel_size=as_sizes("kernel_size", kernel_size, rank),
            stride=as_sizes("stride", stride, rank),
            dilation=as_sizes("dilation", dilation, rank),
            padding=as_pairs("padding", padding, rank),
            groups=as_integer("groups", groups, least=1),
            dimensionality=rank,
            operation=Operation(operation),
        )

    @property
    def _window(self) -> Sizes:
        """How far the taps reach on each axis."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel_size, self.dilation, strict=True))


def is_symbolic(sizes: Any) -> bool:
    """Whether this size, or any in this nest of sizes, is known only when an export is called."""
    return any(map(jax.export.is_symbolic_dim, jax.tree.leaves(sizes)))


def is_sequence(value: Any) -> bool:
    if type(value) in (int, tuple):  # The checks below are slow.
        return type(value) is tuple
    if isinstance(value, (np.ndarray, jax.Array)):
        return value.ndim > 0
    return isinstance(value, (Sequence, Iterator)) and not isinstance(value, (str, bytes))


def entries(sequence: Any) -> list[Any]:
    """Under jit, iterating over a JAX array would trace its entries even where they are known."""
    is_known_array = isinstance(sequence, jax.Array) and not isinstance(sequence, jax.core.Tracer)
    return sequence.tolist() if is_known_array else list(sequence)


def as_integer(name: str, value: Any, least: int | None = None, whole: Any = None) -> int:
    """Reads one integer of the argument `name`, whose full value, if it has more, is `whole`."""
    if type(value) is int and (least is None or value >= least):
        return value
    if is_symbolic(value):
        return value
    shown = value if whole is None else whole
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be known at trace time, but is traced: {shown!r}. Pass Python integers, "
            "or list the argument in jax.jit's static_argnames."
        )
    try:
        integer = operator.index(value)
    except TypeError:
        integer = None
    if integer is None or isinstance(value, bool):
        advice = _INSTEAD_OF_FRACTIONS.get(name, "Convert it with int().")
        raise TypeError(f"{name} takes integers only, but is {shown!r}. {advice}")
    if least is not None and integer < least:
        raise ValueError(f"{name} must be at least {least}, but is {shown!r}. Use {least} or more.")
    return integer


def as_sizes(name: str, value: Any, rank: int, least: int = 1) -> Sizes:
    return tuple(as_integer(name, one, least, value) for one in _per_axis(name, value, rank))


def as_pairs(name: str, value: Any, rank: int) -> Pairs:
    if isinstance(value, str):
        raise TypeError(
            f"{name} takes numbers here, but is {value!r}. Pass (low, high) for each axis, or give "
            "the string to conv, which knows the input's size."
        )
    pairs = []
    for one in _per_axis(name, value, rank):
        pair = entries(one) if is_sequence(one) else (one, one)
        if len(pair) != 2:
            raise ValueError(f"{name} takes (low, high) for each axis, but is {value!r}.")
        pairs.append(
            (as_integer(name, pair[0], None, value), as_integer(name, pair[1], None, value))
        )
    return tuple(pairs)


def _per_axis(name: str, value: Any, rank: int) -> Sequence[Any]:
    if not is_sequence(value):
        return (value,) * rank
    values = entries(value)
    if len(values) != rank:
        entry = "(low, high) pair" if name == "padding" else "integer"
        raise ValueError(
            f"{name} is {value!r}, but the convolution has {rank} spatial "
            f"{'axis' if rank == 1 else 'axes'}. Pass one integer, or one {entry} for each axis."
        )
    return values
