"""Chains of additions and multiplications by what varies only with the channel and the image."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxconv._optimizer.graph import Graph, Node, Value

ARITHMETIC = ("add", "sub", "mul", "div", "add_any")


def unspread(value: Value) -> tuple[Value, tuple[int, ...]]:
    """What a value is a broadcast of, and that one's shape among this one's axes."""
    places = range(len(value.shape))
    source = value
    while source.producer and source.op == "broadcast_in_dim" and len(source.sources) == 1:
        places = [places[axis] for axis in source.producer.params["broadcast_dimensions"]]  # type: ignore[assignment]
        source = source.sources[0]
    sizes = dict(zip(places, source.shape, strict=True))
    return source, tuple(sizes.get(axis, 1) for axis in range(len(value.shape)))


@dataclasses.dataclass(frozen=True)
class Step:
    op: str  # "add", "sub", "mul" or "div", with the image on the left.
    operand: Value
    images: int  # It has so many rows,
    channels: int  # and so many columns, or else one.
    negates: bool = False  # The image was on the right of a subtraction.

    def add_to(self, graph: Graph, dtype: Any) -> Value:
        """As a quantum or a zero point, which a call broadcasts. A quantum divides."""
        shape = (self.channels,) if self.images == 1 else (self.images, self.channels)

        def run(array: jax.Array) -> jax.Array:
            array = lax.reshape(_as_type(array, dtype), shape)
            return lax.reciprocal(array) if self.op == "mul" else array

        return graph.compute("affine", run, [self.operand], shape, dtype)


def step_of(node: Node, image: Value) -> Step | str | None:
    """What a node does to an image, or why it is no such step; None if it is not arithmetic."""
    if (
        node.op not in ARITHMETIC
        or node.inputs.count(image) != 1
        or node.output.shape != image.shape
    ):
        return None
    is_right = node.inputs[1] is image
    operand, shape = unspread(node.inputs[not is_right])
    images, *pixels, channels = shape or (1, 1)
    if any(size != 1 for size in pixels):
        return "its other operand varies from pixel to pixel"
    if node.output.dtype != image.dtype or (is_right and node.op == "div"):
        return None
    return Step(
        node.op.removesuffix("_any"), operand, images, channels, is_right and node.op == "sub"
    )


def _as_type(array: Any, dtype: Any) -> jax.Array:
    is_ready = isinstance(array, jax.Array) and array.dtype == dtype and not array.weak_type
    return array if is_ready else lax.convert_element_type(array, dtype)


@dataclasses.dataclass(frozen=True)
class Affine:
    """image * scale + shift, as the steps that make it."""

    steps: tuple[Step, ...] = ()

    def __add__(self, other: "Affine") -> "Affine":
        return Affine(self.steps + other.steps)

    @staticmethod
    def of(step: Step) -> "Affine":
        does_nothing = step.operand.number == (step.op in ("mul", "div")) and not step.negates
        return Affine(() if does_nothing else (step,))

    @property
    def operands(self) -> list[Value]:
        return [step.operand for step in self.steps]

    @property
    def scales(self) -> bool:
        return any(step.op in ("mul", "div") or step.negates for step in self.steps)

    @property
    def shifts(self) -> bool:
        return any(step.op in ("add", "sub") for step in self.steps)

    @property
    def is_per_image(self) -> bool:
        return any(step.images != 1 for step in self.steps)

    def evaluate(self, shape: Sequence[int], dtype: Any, *arrays: Any) -> tuple[Any, Any]:
        """The scale and the shift, as (C,) or (N or 1, C). None stands for one, or for zero."""
        scale = shift = None
        for step, array in zip(self.steps, arrays, strict=True):
            own = (step.images, step.channels)[2 - len(shape) :]
            array = lax.reshape(_as_type(array, dtype), own)
            if step.channels != shape[-1]:  # A broadcast to all images would lose their sharding.
                array = lax.broadcast_in_dim(array, (*own[:-1], shape[-1]), range(len(own)))
            if step.op in ("mul", "div"):
                combine = lax.mul if step.op == "mul" else lax.div
                if scale is None:
                    scale = array if step.op == "mul" else lax.reciprocal(array)
                else:
                    scale = combine(scale, array)
                shift = None if shift is None else combine(shift, array)
            elif step.negates:
                scale = lax.full_like(array, -1) if scale is None else lax.neg(scale)
                shift = array if shift is None else lax.sub(array, shift)
            else:
                array = array if step.op == "add" else lax.neg(array)
                shift = array if shift is None else lax.add(shift, array)
        return scale, shift

    def add_to(self, graph: Graph, image: Sequence[int], dtype: Any) -> dict[str, Value]:
        """Those of "scale" and "shift" that it has."""
        shape = (image[0], image[-1]) if self.is_per_image else (image[-1],)
        names = [name for name, has in (("scale", self.scales), ("shift", self.shifts)) if has]

        def run(*arrays: jax.Array) -> list[jax.Array]:
            return [one for one in self.evaluate(shape, dtype, *arrays) if one is not None]

        outputs = {name: Value(shape, dtype) for name in names}
        if outputs:
            graph.add("affine", self.operands, list(outputs.values()), run)
        return outputs
