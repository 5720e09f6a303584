"""Finds padding and nearest upsampling, whatever operations spell them.

Each only picks positions of its input, one axis at a time. So we work out which positions some
operations pick, and compare those with what `jnp.pad` and `jnp.repeat` would.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._core.fusion import PAD_MODES
from jaxconv._core.params import is_symbolic
from jaxconv._optimizer.graph import Graph, Node, Value

# For each axis that changes, the position of the source that each one has, or ZERO.
Picks = dict[int, np.ndarray]
ZERO = -1
_WIDEST = 1 << 12  # Of the padding that is looked for.
_DEEPEST = 8  # Of the operations behind one part of a concatenation.


@dataclasses.dataclass(frozen=True)
class Resize:
    """What happens to one axis: it is upsampled, then padded."""

    factor: int = 1
    low: int = 0
    high: int = 0
    mode: str = "constant"

    def picks(self, size: int) -> np.ndarray:
        zeros = {"constant_values": ZERO} if self.mode == "constant" else {}
        return np.pad(
            np.arange(size).repeat(self.factor), (self.low, self.high), self.mode, **zeros
        )  # type: ignore[call-overload]


@functools.lru_cache(maxsize=256)
def _classify(picked: bytes, size: int) -> Resize | None:
    picks = np.frombuffer(picked, np.int64)
    for factor in range(len(picks) // size, 0, -1):
        spare = len(picks) - size * factor
        if spare > min(_WIDEST, 2 * size * factor):
            break
        starts = np.flatnonzero(
            (picks[: spare + 1] == 0) & (picks[len(picks) - spare - 1 :] == size - 1)
        )
        for low, mode in itertools.product(starts.tolist(), PAD_MODES):
            resize = Resize(factor, low, spare - low, mode)
            # A whole second copy is a tiling.
            is_tiling = mode == "wrap" and max(low, spare - low) >= size * factor
            if not is_tiling and np.array_equal(resize.picks(size), picks):
                return resize
    return None


def classify(picks: np.ndarray, size: int) -> Resize | None:
    return _classify(picks.astype(np.int64).tobytes(), size) if size else None


def then(first: np.ndarray | None, second: np.ndarray) -> np.ndarray:
    return second if first is None else np.where(second == ZERO, ZERO, first[second])


def combined(first: Resize, second: Resize, size: int) -> Resize | None:
    """The one that does both to an axis of this size, if there is one."""
    if second == Resize():
        return first
    picks = first.picks(size)
    return classify(then(picks, second.picks(len(picks))), size)


def resized(array: jax.Array, resizes: dict[int, Resize]) -> jax.Array:
    for axis, resize in resizes.items():
        widths = [(resize.low, resize.high) if i == axis else (0, 0) for i in range(array.ndim)]
        array = jnp.repeat(array, resize.factor, axis) if resize.factor > 1 else array
        array = jnp.pad(array, widths, resize.mode) if resize.low or resize.high else array
    return array


Found = tuple[Value, Picks] | None


def _slice(graph: Graph, node: Node) -> Found:
    source, params = node.inputs[0], node.params
    strides = params["strides"] or [1] * len(source.shape)
    bounds = enumerate(zip(params["start_indices"], params["limit_indices"], strides, strict=True))
    changed = {axis: bound for axis, bound in bounds if bound != (0, source.shape[axis], 1)}
    if is_symbolic(changed):
        return None
    return source, {axis: np.arange(*bound) for axis, bound in changed.items()}


def _rev(graph: Graph, node: Node) -> Found:
    sizes = {axis: node.output.shape[axis] for axis in node.params["dimensions"]}
    if is_symbolic(sizes):
        return None
    return node.inputs[0], {axis: np.arange(size)[::-1] for axis, size in sizes.items()}


def _repeat(graph: Graph, node: Node) -> Found:
    """A reshape of a broadcast, in which each axis has only taken in new ones."""
    wide = source = node.inputs[0]
    places = list(range(len(wide.shape)))  # Where the source's axes are in the wide array.
    while len(source.shape) > len(node.output.shape) and source.op == "broadcast_in_dim":
        assert source.producer
        places = [places[axis] for axis in source.producer.params["broadcast_dimensions"]]
        source = source.sources[0]
    if source is wide or len(places) != len(node.output.shape) or node.params["dimensions"]:
        return None
    rest, picks = [axis for axis, size in enumerate(wide.shape) if size != 1], {}
    for axis, (size, before) in enumerate(zip(node.output.shape, source.shape, strict=True)):
        own: list[int] = []
        while rest and math.prod(wide.shape[i] for i in own) != size:
            own.append(rest.pop(0))
        sizes = [wide.shape[i] for i in own]
        if math.prod(sizes) != size or (before != 1 and places[axis] not in own):
            return None
        if size != before and is_symbolic(sizes):
            return None
        if size != before:
            positions = np.arange(before).reshape([before if i == places[axis] else 1 for i in own])
            picks[axis] = np.broadcast_to(positions, sizes).ravel()
    return source, picks


_IN_NUMPY: dict[str | None, Callable[..., Any]] = {
    "add": np.add,
    "mul": np.multiply,
    "div": np.true_divide,
    "floor": np.floor,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "convert_element_type": np.asarray,
}


def _known(graph: Graph, value: Value, depth: int = 2 * _DEEPEST) -> np.ndarray | None:
    """The numbers of a vector of indices, as `jax.image.resize` computes them."""
    if is_symbolic(value.shape) or sum(size != 1 for size in value.shape) > 1 or depth == 0:
        return None
    if value.number is not None:
        return np.full(value.shape, value.number, value.dtype)
    if isinstance(graph.constants.get(value), np.ndarray):
        return np.asarray(graph.constants[value])
    if value.op == "iota" and len(value.shape) == 1:
        return np.arange(value.shape[0]).astype(value.dtype)
    only_reshapes = value.op == "broadcast_in_dim" and math.prod(
        value.sources[0].shape
    ) == math.prod(value.shape)
    if not only_reshapes and (
        value.op not in _IN_NUMPY or (value.op == "div" and not value.is_float)
    ):
        return None
    inputs = [_known(graph, source, depth - 1) for source in value.sources]
    if any(array is None for array in inputs):
        return None
    return _IN_NUMPY.get(value.op, np.asarray)(*inputs).astype(value.dtype).reshape(value.shape)


def _gather(graph: Graph, node: Node) -> Found:
    source, numbers = node.inputs[0], node.params["dimension_numbers"]
    if len(numbers.start_index_map) != 1 or len(node.output.shape) != len(source.shape):
        return None
    [axis] = numbers.start_index_map
    others = tuple(i for i in range(len(source.shape)) if i != axis)
    is_take = (numbers.offset_dims, numbers.collapsed_slice_dims) == (others, (axis,))
    if not is_take or any(node.output.shape[i] != source.shape[i] for i in others):
        return None
    picks = _known(graph, node.inputs[1])
    if picks is None or picks.size == 0 or picks.min() < 0 or picks.max() >= source.shape[axis]:
        return None
    return source, {axis: picks.ravel().astype(np.int64)}


def _resize(graph: Graph, node: Node) -> Found:
    source, resizes = node.inputs[0], node.params["resizes"]
    if is_symbolic([source.shape[axis] for axis in resizes]):
        return None
    return source, {axis: one.picks(source.shape[axis]) for axis, one in resizes.items()}


_PICKERS = {"slice": _slice, "rev": _rev, "reshape": _repeat, "gather": _gather, "resize": _resize}


def _origins(graph: Graph, value: Value) -> Iterator[tuple[Value, Picks]]:
    """What a value could be said to pick from, the nearest first."""
    picks: Picks = {}
    for _ in range(_DEEPEST):
        yield value, picks
        if not (value.producer and value.op in _PICKERS):
            return
        if not (found := _PICKERS[value.op](graph, value.producer)):
            return
        value, earlier = found
        picks = earlier | {axis: then(earlier.get(axis), own) for axis, own in picks.items()}


def _concatenate(graph: Graph, node: Node) -> Found:
    axis = node.params["dimension"]
    if is_symbolic(node.output.shape[axis]):
        return None
    parts = [part for part in node.inputs if part.shape[axis]] or node.inputs
    origins = [{} if part.number == 0 else dict(_origins(graph, part)) for part in parts]
    for source in next(filter(None, origins), ()):
        if is_symbolic(source.shape[axis]):
            return None
        if all(not own or (source in own and own[source].keys() <= {axis}) for own in origins):
            whole = np.arange(source.shape[axis])
            pairs = zip(parts, origins, strict=True)
            picks = [
                own[source].get(axis, whole) if own else np.full(part.shape[axis], ZERO)
                for part, own in pairs
            ]
            return source, {axis: np.concatenate(picks)}
    return None


def _resizes(graph: Graph, node: Node) -> tuple[Value, dict[int, Resize]] | None:
    if node.op == "pad":
        config = node.params["padding_config"]
        if node.inputs[1].number != 0 or is_symbolic(config):
            return None
        if any(min(low, high) < 0 or between for low, high, between in config):
            return None
        return node.inputs[0], {i: Resize(1, *row[:2]) for i, row in enumerate(config) if any(row)}
    finder = {"concatenate": _concatenate, "reshape": _repeat, "gather": _gather}[node.op]
    if not (found := finder(graph, node)):
        return None
    source, picks = found
    resizes = {axis: classify(own, source.shape[axis]) for axis, own in picks.items()}
    if None in resizes.values():
        return None
    return source, {axis: one for axis, one in resizes.items() if one and one != Resize()}


def add_resize(graph: Graph, source: Value, resizes: dict[int, Resize]) -> Value:
    if not resizes:
        return source
    shape = list(source.shape)
    for axis, one in resizes.items():
        shape[axis] = shape[axis] * one.factor + one.low + one.high
    run = functools.partial(resized, resizes=resizes)
    return graph.compute("resize", run, [source], shape, source.dtype, resizes=resizes)


_MOVES = (*_PICKERS, "pad", "concatenate", "broadcast_in_dim", "squeeze", "transpose")
_ON_THE_WAY = (*_MOVES, "convert_element_type", "activation")


def recognise(graph: Graph, images: list[Value]) -> None:
    """Makes one node of each padding and upsampling that leads to one of these."""
    leading: set[Node] = set()
    while images:
        node = images.pop().producer
        if node and node not in leading and node.op in _ON_THE_WAY:
            leading.add(node)
            images += node.inputs
    for node in sorted(leading, key=lambda node: node.position):
        is_last_step = (
            node.op in ("pad", "concatenate", "reshape", "gather") and node in graph.nodes
        )
        if is_last_step and node.output.is_float and (found := _resizes(graph, node)):
            graph.replace(node.output, add_resize(graph, *found))
