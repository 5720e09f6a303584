"""Which taps of a resampling convolution meet which inputs.

Output o meets input i through tap t where `i * upsampling = o * stride + t * dilation - low`.
Outputs that lie a period apart meet the same taps. Each such *phase* is a plain convolution. For an
upsampling of 2, a stride of 3 and three taps:

    y[2q]     = x[3q] w[0] + x[3q + 1] w[2]
    y[2q + 1] = x[3q + 2] w[1]
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxconv._core.convolution import Convolution
from jaxconv._core.params import ConvolutionParams, Operation, Sizes, is_symbolic
from jaxconv._core.tensors import widened

# Runs a plain convolution on its two operands.
Run = Callable[[Convolution, jax.Array, jax.Array], jax.Array]


class Phase(NamedTuple):
    """The first output of a phase, its first tap, and the input that this tap reads for it."""

    output: int
    tap: int  # The size of the kernel, if no tap meets an input.
    input: int


@dataclasses.dataclass(frozen=True)
class Axis:
    """One spatial axis of a resampling convolution."""

    inputs: int
    outputs: int
    taps: int
    upsampling: int
    stride: int
    dilation: int
    low: int

    @property
    def period(self) -> int:
        """How many phases there are."""
        period = self.upsampling // math.gcd(self.upsampling, self.stride)
        return period if is_symbolic(self.outputs) else min(period, self.outputs)

    @property
    def tap_step(self) -> int:
        """How far apart in the kernel the taps of a phase are."""
        return min(self.upsampling // math.gcd(self.upsampling, self.dilation), self.taps)

    @property
    def phase_stride(self) -> int:
        return self.stride // math.gcd(self.upsampling, self.stride)

    @property
    def phase_dilation(self) -> int:
        return self.dilation // math.gcd(self.upsampling, self.dilation)

    def phases(self) -> list[Phase]:
        common = math.gcd(self.upsampling, self.dilation)
        modulus = self.upsampling // common
        inverse = pow(self.phase_dilation, -1, modulus)

        def phase(output: int) -> Phase:
            start = output * self.stride - self.low
            tap = -start // common * inverse % modulus
            if start % common != 0 or tap >= self.taps:
                return Phase(output, self.taps, 0)
            return Phase(output, tap, (start + tap * self.dilation) // self.upsampling)

        return list(map(phase, range(self.period)))

    def transposed(self) -> "Axis":
        """The axis that takes dy to dx, with the taps in reverse."""
        low = (self.taps - 1) * self.dilation - self.low
        return Axis(
            self.outputs, self.inputs, self.taps, self.stride, self.upsampling, self.dilation, low
        )


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Resampling(Convolution):
    """A convolution whose x has `upsampling - 1` zeros between neighbours. Its steps run apart."""

    upsampling: Sizes

    @staticmethod
    def upsample(plain: Convolution, upsampling: Sequence[int]) -> "Resampling":
        """The forward convolution `plain`, on a dilated x."""
        batch, *image, channels = plain.x_shape
        steps = zip(image, upsampling, strict=True)
        dilated = [jax.core.max_dim(0, (size - 1) * step + 1) for size, step in steps]
        whole = Convolution.of(
            plain.params, (batch, *dilated, channels), plain.w_shape, plain.lhs_dtype
        )
        fields = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}
        fields["y_shape"] = whole.y_shape
        return Resampling(**fields, upsampling=tuple(upsampling))

    @property
    def axes(self) -> list[Axis]:
        params = self.params
        sizes = (self.x_shape[1:-1], self.y_shape[1:-1], params.kernel_size)
        lows = [low for low, _ in params.padding]
        return list(map(Axis, *sizes, self.upsampling, params.stride, params.dilation, lows))

    def options(self) -> str:
        return f"{super().options()} lhs_dilation={str(self.upsampling).replace(' ', '')}"

    def part(self, params: ConvolutionParams, x_shape: Sizes, w_shape: Sizes) -> Convolution:
        """A plain convolution with the types of this one, which computes some of its result."""
        if self.operation == Operation.BACKWARD_WEIGHT:
            params = dataclasses.replace(params, operation=self.operation)
        kept = ("rhs_dtype", "result_dtype", "precision", "reassociates")
        fields = {name: getattr(self, name) for name in kept}
        return Convolution.of(params, x_shape, w_shape, self.lhs_dtype, **fields)


def interleave(y: jax.Array, periods: Sequence[int], phases: Sequence[int]) -> jax.Array:
    """(N, *periods, phases * K) as (N, *image, K)."""
    rank, batch, channels = len(periods), y.shape[0], y.shape[-1] // math.prod(phases)
    pairs = [1 + axis + side for axis in range(rank) for side in (0, rank)]
    y = y.reshape(batch, *periods, *phases, channels).transpose(0, *pairs, 2 * rank + 1)
    return y.reshape(batch, *map(math.prod, zip(periods, phases, strict=True)), channels)


def as_bits(array: jax.Array) -> jax.Array:
    """To move a part of a narrow floating array, XLA's CPU compiler would widen all of it."""
    is_narrow = widened(array.dtype) != array.dtype and jnp.finfo(array.dtype).bits >= 8
    return array.view(f"uint{8 * array.dtype.itemsize}") if is_narrow else array


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step
