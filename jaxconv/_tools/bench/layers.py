"""Single layers to measure. layers.json lists some from real models, in lax's terms."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax import lax

from jaxconv._core.convolution import Convolution
from jaxconv._frontend.drop_in import conv_general_dilated
from jaxconv._tools.tracing import convolutions_in
from jaxconv._tuning.benchmark import Random

Shape = tuple[int, ...]

RANDOM = "random"  # The kind of the layers of random_layers.py.

# The operands and the result of each operation.
OPERATIONS = {
    "forward": ("x", "w", "y"),
    "backward_data": ("y", "w", "x"),
    "backward_weight": ("x", "y", "w"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layer:
    """A channels-last call of `lax.conv_general_dilated`."""

    name: str
    kind: str
    x: Shape
    w: Shape
    stride: Shape
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: Shape
    rhs_dilation: Shape
    groups: int

    @property
    def rank(self) -> int:
        return len(self.x) - 2

    @property
    def transposed(self) -> bool:
        return max(self.lhs_dilation) > 1

    @property
    def overpadded(self) -> bool:
        """Whether some window holds nothing but padding."""
        axes = zip(self.padding, self.w[:-2], self.rhs_dilation, strict=True)
        return any(max(pair) > (size - 1) * step for pair, size, step in axes)

    @functools.cached_property
    def y(self) -> Shape:
        operands = (jax.ShapeDtypeStruct(shape, "float32") for shape in (self.x, self.w))
        return jax.eval_shape(self.function("forward", lax.conv_general_dilated), *operands).shape

    @property
    def flops(self) -> int:
        """Of each operation. Taps on padding count; the zeros of input dilation do not."""
        pixels = math.prod(self.y[:-1])
        if self.transposed:
            pixels = math.prod(self.x[:-1]) // math.prod(self.stride)
        return 2 * pixels * math.prod(self.w)

    @property
    def elements(self) -> int:
        """What each operation must read or write."""
        return sum(map(math.prod, (self.x, self.w, self.y)))

    def arguments(self) -> str:
        """Those of `jaxconv bench` that describe it."""
        steps = {
            "stride": self.stride,
            "dilation": self.rhs_dilation,
            "input-dilation": self.lhs_dilation,
            "groups": (self.groups,),
        }
        flags: dict[str, Any] = {"x": self.x, "w": self.w}
        flags["padding"] = [f"{low}:{high}" for low, high in self.padding]
        flags |= {flag: sizes for flag, sizes in steps.items() if max(sizes) > 1}
        return " ".join(f"--{flag} {','.join(map(str, sizes))}" for flag, sizes in flags.items())

    def operands(self, operation: str, dtype: str) -> tuple[Random, ...]:
        return tuple(Random(getattr(self, name), dtype) for name in OPERATIONS[operation][:2])

    def convolution(self, operation: str, dtype: str = "bfloat16") -> Convolution:
        """What jaxconv makes of one operation."""
        shapes = (jax.ShapeDtypeStruct(o.shape, dtype) for o in self.operands(operation, dtype))
        [found] = convolutions_in(self.function(operation, conv_general_dilated), *shapes)
        return found

    def function(self, operation: str, convolve: Any) -> Callable[..., jax.Array]:
        """Computes `operation` the way training does: gradients come from JAX's transposition."""
        spatial = "DHW"[-self.rank :]
        forward = functools.partial(
            convolve,
            window_strides=self.stride,
            padding=self.padding,
            lhs_dilation=self.lhs_dilation,
            rhs_dilation=self.rhs_dilation,
            dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
            feature_group_count=self.groups,
        )
        return self.derived(operation, forward)

    def derived(self, operation: str, forward: Any) -> Callable[..., jax.Array]:
        """`operation`, from a function that computes this layer."""

        def backward_data(dy: jax.Array, w: jax.Array) -> jax.Array:
            x = jax.ShapeDtypeStruct(self.x, w.dtype)
            return jax.linear_transpose(lambda x: forward(x, w), x)(dy)[0]

        def backward_weight(x: jax.Array, dy: jax.Array) -> jax.Array:
            w = jax.ShapeDtypeStruct(self.w, x.dtype)
            return jax.linear_transpose(lambda w: forward(x, w), w)(dy)[0]

        gradients: dict[str, Any] = {
            "backward_data": backward_data,
            "backward_weight": backward_weight,
        }
        return forward if operation == "forward" else gradients[operation]


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def shipped_layers(gpu_sized: bool) -> list[Layer]:
    layers = []
    for row in json.loads(Path(__file__).with_name("layers.json").read_text()):
        small = row.pop("x_cpu")
        row["x"] = row["x"] if gpu_sized else small
        layers.append(Layer(**{key: _as_tuples(value) for key, value in row.items()}))
    return layers


def custom_layer(
    x: Shape,
    w: Shape,
    stride: Shape,
    padding: str,
    dilation: Shape,
    input_dilation: Shape,
    groups: int,
) -> Layer:
    """The layer that the command line describes. Raises ValueError, naming the flag at fault."""
    rank = len(x) - 2
    if not 1 <= rank <= 3 or len(w) != len(x):
        raise ValueError(
            f"--x {x} and --w {w} must be N,*spatial,C and *kernel,C/groups,K with the same 1 to 3 "
            "spatial axes, as in --x 8,56,56,64 --w 3,3,64,64"
        )
    if groups < 1 or x[-1] != w[-2] * groups or w[-1] % groups:
        raise ValueError(
            f"with --groups {groups}, --w {w} does not fit the {x[-1]} channels of --x: it must "
            "end in C/groups,K, and groups must divide both C and K"
        )

    def per_axis(flag: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(values) not in (1, rank):
            raise ValueError(f"{flag} has {len(values)} values; give one, or one for each axis")
        return values * (rank // len(values))

    stride, dilation = per_axis("--stride", stride), per_axis("--dilation", dilation)
    upsample = per_axis("--input-dilation", input_dilation)
    if padding.upper() in ("SAME", "VALID"):
        sizes = [size * factor for size, factor in zip(x[1:-1], upsample, strict=True)]
        window = [(k - 1) * d + 1 for k, d in zip(w[:-2], dilation, strict=True)]
        pads = lax.padtype_to_pads(sizes, window, stride, padding.upper())
        # Input dilation puts no zeros after the last element; make up for them.
        pairs = tuple(
            (int(lo), int(hi) + u - 1) for (lo, hi), u in zip(pads, upsample, strict=True)
        )
    else:
        pairs = per_axis("--padding", tuple(map(_padding_pair, padding.split(","))))
    layer = Layer(
        name="custom",
        kind="custom",
        x=x,
        w=w,
        stride=stride,
        padding=pairs,
        lhs_dilation=upsample,
        rhs_dilation=dilation,
        groups=groups,
    )
    if 0 in layer.y:
        raise ValueError(f"--w {w} is larger than the padded --x {x}, so the output is empty")
    return layer


def _padding_pair(text: str) -> tuple[int, int]:
    sides = text.split(":")
    if len(sides) > 2 or not all(side.isdecimal() for side in sides):
        raise ValueError(f"--padding {text} must be SAME, VALID, or sizes such as 1 or 2:0,1:1")
    return int(sides[0]), int(sides[-1])
