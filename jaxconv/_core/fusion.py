"""What is fused into a convolution, and the tensors that this takes and gives.

ffi/core/fusion.h has the formulas, with the same names. `steps.py` has them in JAX.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxconv._core.activations import ACTIVATIONS, activation_named
from jaxconv._core.tensors import Tensor, widened

# Exported programs store the places in these.
PLACES = ("lhs", "rhs", "result")
PAD_MODES = ("constant", "reflect", "edge", "wrap")
NORMS = (None, "rms", "layer")

# A value for each channel of each image, or of the whole batch.
Per = Literal["image", "batch"]

FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prologue:
    """The steps on the layer's input. In the input's gradient they become the gate."""

    affine: Per | None = None
    residual: bool = False
    activation: str | None = None
    keeps: bool = False  # What the multiplication sees is a result too.
    sums: bool = False  # A gate gives the gradients of the scale and the shift.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cotangent:
    """In a gradient: the steps that take the output's cotangent back to that of the sums."""

    affine: Per | None = None  # The statistics' share.
    activation: str | None = None
    keeps: bool = False
    sums: bool = False  # The bias gradient.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Requantise:
    """The step that turns an 8-bit layer's output into its result, which has 8 bits again."""

    quantum: Per
    output_dtype: np.dtype = FLOAT32  # And the residual's.
    keeps: bool = False  # The output is a result too.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fusion:
    """The steps around the multiplication, in their order. `Fusion()` has none."""

    input: str = "lhs"  # Where the call has the layer's input: one of PLACES.
    cotangent: Cotangent | None = None
    prologue: Prologue | None = None
    pad_modes: tuple[str, ...] = ()  # One for each axis, unless all are constant.
    state_frames: int = 0
    segments: bool = False
    input_quantum: Per | None = None  # The input is a float, and is quantised to w's type.
    input_zero_point: bool = False
    scale: Per | None = None
    bias_dtype: np.dtype | None = None
    residual: bool = False
    keeps_sums: bool = False
    norm: str | None = None
    epsilon: float = 0.0
    activation: str | None = None
    residual_is_late: bool = False
    statistics: Per | None = None
    peak: Per | None = None
    requantise: Requantise | None = None

    def __post_init__(self) -> None:
        """Gives the same steps one spelling."""
        if set(self.pad_modes) == {"constant"}:
            vars(self)["pad_modes"] = ()
        if self.prologue == Prologue():
            vars(self)["prologue"] = None
        if self.cotangent == Cotangent():
            vars(self)["cotangent"] = None
        if not (self.cotangent or self.prologue or self.has_boundary):
            vars(self)["input"] = "lhs"
        if not (self.residual and (self.activation or self.norm or self.keeps_sums)):
            vars(self)["residual_is_late"] = False

    @staticmethod
    def of_every_step(dtype: np.dtype) -> "Fusion":
        """Those that every kernel has. Small integers stay exact."""
        return Fusion(bias_dtype=dtype, residual=True, activation="relu")

    @staticmethod
    def of_words(words: Sequence[str], dtype: np.dtype) -> "Fusion":
        """Undoes the `words` of a basic fusion, which say nothing of types."""
        return Fusion(
            bias_dtype=dtype if "bias" in words else None,
            residual="residual" in words,
            activation=next((word for word in words if word in ACTIVATIONS), None),
        )

    def replace(self, **changes: Any) -> "Fusion":
        return dataclasses.replace(self, **changes)

    @property
    def is_basic(self) -> bool:
        """Whether the first version of the call carries it. Only these are tuned on their own."""
        known = {name: getattr(self, name) for name in ("bias_dtype", "residual", "activation")}
        return self == Fusion(**known) and self.activation in (None, "relu", "silu", "gelu")

    @property
    def has_boundary(self) -> bool:
        return bool(self.pad_modes or self.state_frames or self.segments)

    @property
    def is_smooth(self) -> bool:
        """Whether it matters that the sums are rounded after the activation, not before."""
        return activation_named(self.activation).is_smooth

    def words(self) -> list[str]:
        """For `explain` and for the tuning keys. Those are stored, so no spelling may change."""
        words: list[Any] = []
        if back := self.cotangent:
            words += [back.affine and "statistics'", back.activation and f"{back.activation}'"]
            words += [back.keeps and "kept_cotangent", back.sums and "bias_gradient"]
        if front := self.prologue:
            mark = "'" * (self.input == "result")
            steps = [front.affine and "affine", front.residual and "residual", front.activation]
            words += [f"input_{step}{mark}" for step in steps if step]
            words += [front.keeps and "kept_input", front.sums and "affine_gradients"]
        words += [self.pad_modes and f"pad_mode={','.join(self.pad_modes)}"]
        words += [self.state_frames and "state", self.segments and "segments"]
        words += [self.input_quantum and "quantise", self.input_zero_point and "zero_point"]
        words += [self.scale and "image_" * (self.scale == "image") + "scale"]
        words += [self.bias_dtype is not None and "bias"]
        words += [self.residual and not self.residual_is_late and "residual"]
        words += [self.keeps_sums and "kept_sums", self.norm and f"{self.norm}_norm"]
        words += [self.activation, self.residual_is_late and "late_residual"]
        words += [self.statistics and f"statistics={self.statistics}"]
        words += [self.peak and "peak"]
        if last := self.requantise:
            words += [last.keeps and "kept_output", "requantise"]
        return list(filter(None, words))

    def sides(self, *main: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's input and output, or their cotangents, among lhs, rhs and result."""
        source = main[PLACES.index(self.input)]
        return source, next(t for t in main if t.like not in ("w", source.like))

    def before_requantising(self, result: Tensor) -> Tensor:
        last = self.requantise
        return dataclasses.replace(result, dtype=last.output_dtype) if last else result

    def operands(self, lhs: Tensor, rhs: Tensor, result: Tensor) -> list[Tensor]:
        """All that the call takes, in order."""
        source, output = self.sides(lhs, rhs, result)
        front, back = self.prologue or Prologue(), self.cotangent or Cotangent()
        frames = (source.shape[0], self.state_frames, *source.shape[2:])
        quantum = self.requantise and _per(self.requantise.quantum, result)
        return _present(
            lhs=lhs,
            rhs=rhs,
            bias=self.bias_dtype is not None and result.along(-1, dtype=self.bias_dtype),
            residual=self.residual and self.before_requantising(result),
            scale=_per(self.scale, result),
            norm_scale=self.norm and _per("batch", result),
            norm_bias=self.norm and _per("batch", result),
            input_scale=_per(front.affine, source),
            input_shift=_per(front.affine, source),
            input_residual=front.residual and source,
            state=self.state_frames and dataclasses.replace(source, shape=frames),
            segments=self.segments and source.along(0, 1, dtype=FLOAT32),
            input=self.prologue and source is result and source,
            saved=(back.affine or back.activation) and output,
            output_scale=_per(back.affine, output),
            output_shift=_per(back.affine, output),
            input_quantum=_per(self.input_quantum, source),
            input_zero_point=self.input_zero_point and _per("batch", source),
            result_quantum=quantum,
            result_zero_point=quantum,
        )

    def results(self, lhs: Tensor, rhs: Tensor, result: Tensor) -> list[Tensor]:
        """All that the call gives, in order."""
        source, output = self.sides(lhs, rhs, result)
        front, back = self.prologue or Prologue(), self.cotangent or Cotangent()
        return _present(
            result=result,
            kept_input=front.keeps and source,
            kept_sums=self.keeps_sums and self.before_requantising(result),
            mean=_per(self.statistics, result),
            variance=_per(self.statistics, result),
            kept_cotangent=back.keeps and output,
            bias_gradient=back.sums and _per("batch", output),
            residual_gradient=front.residual and source is result and source,
            scale_gradient=front.sums and _per(front.affine, source),
            shift_gradient=front.sums and _per(front.affine, source),
            kept_output=self.requantise
            and self.requantise.keeps
            and self.before_requantising(result),
            peak=_per(self.peak, result),
        )


def _per(per: Per | None, tensor: Tensor) -> Tensor | None:
    axes = (0, -1) if per == "image" else (-1,)
    dtype = FLOAT32 if tensor.dtype.itemsize == 1 else widened(tensor.dtype)
    return None if per is None else tensor.along(*axes, dtype=dtype)


def _present(**tensors: Any) -> list[Tensor]:
    return [Tensor(t.like, t.axes, t.shape, t.dtype, name) for name, t in tensors.items() if t]
