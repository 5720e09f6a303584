"""How an array's axes relate to those of a channels-last array with the same elements.

Transposes and reshapes cut and join axes. A view keeps track of the pieces: GroupNorm's
(N, G, C/G * H * W) has [N], [G] and [C/G, H, W], where G and C/G are pieces of the channels.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import lax

from jaxconv._core.params import Sizes, is_symbolic


class Piece(NamedTuple):
    axis: int  # Of the channels-last array.
    step: int  # How far along that axis its neighbours are.
    size: int  # Never 1.


@dataclasses.dataclass(frozen=True)
class View:
    base: Sizes  # The channels-last shape.
    axes: tuple[tuple[Piece, ...], ...]

    @staticmethod
    def of(base: Sequence[int], order: Sequence[int] | None = None) -> "View":
        """Whose axis i is axis order[i] of the base."""
        order = range(len(base)) if order is None else order
        return View(tuple(base), tuple((Piece(i, 1, base[i]),) * int(base[i] != 1) for i in order))

    @property
    def shape(self) -> Sizes:
        return tuple(math.prod(piece.size for piece in pieces) for pieces in self.axes)

    @property
    def pieces(self) -> list[Piece]:
        return [piece for pieces in self.axes for piece in pieces]

    @property
    def is_identity(self) -> bool:
        return self == View.of(self.base)

    def base_axis(self, axis: int) -> int | None:
        """The axis of the base that this one is, whole."""
        pieces = self.axes[axis]
        return (
            pieces[0].axis
            if len(pieces) == 1 and pieces[0].size == self.base[pieces[0].axis]
            else None
        )

    def transposed(self, order: Sequence[int]) -> "View":
        return View(self.base, tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        rest, axes = _joined(self.pieces), []
        for size in shape:
            own = []
            while size != 1:
                piece = rest.pop(0)
                if not _divides(piece.size, size):
                    if not _divides(size, piece.size):
                        return None
                    inner = piece.size // size
                    rest.insert(0, piece._replace(size=inner))
                    piece = Piece(piece.axis, piece.step * inner, size)
                own.append(piece)
                size //= piece.size
            axes.append(tuple(own))
        return View(self.base, tuple(axes))

    def only(self, kept: set[int]) -> "View":
        """Of a base whose other axes have one position."""
        base = tuple(size if axis in kept else 1 for axis, size in enumerate(self.base))
        return View(base, tuple(tuple(p for p in own if p.axis in kept) for own in self.axes))

    def _in_base_order(self, pieces: list[Piece]) -> list[int]:
        return sorted(range(len(pieces)), key=lambda i: (pieces[i].axis, -pieces[i].step))

    @property
    def moves_data(self) -> bool:
        pieces = self.pieces
        return self._in_base_order(pieces) != list(range(len(pieces)))

    def from_base(self, array: jax.Array) -> jax.Array:
        if self.moves_data:
            pieces = _joined(self.pieces)
            order = self._in_base_order(pieces)
            array = lax.reshape(array, [pieces[i].size for i in order])
            array = lax.transpose(array, [order.index(i) for i in range(len(order))])
        return lax.reshape(array, self.shape)

    def to_base(self, array: jax.Array) -> jax.Array:
        if self.moves_data:
            pieces = _joined(self.pieces)
            array = lax.reshape(array, [piece.size for piece in pieces])
            array = lax.transpose(array, self._in_base_order(pieces))
        return lax.reshape(array, self.base)

    def spread_to_base(self, array: jax.Array) -> jax.Array:
        """An operand that is broadcast against this view, as one to broadcast against the base."""
        pairs = list(zip(self.axes, array.shape, strict=True))
        own = [piece.size if size != 1 else 1 for pieces, size in pairs for piece in pieces]
        small = self.varying(array.shape)
        kept = [p.size if small.base[p.axis] != 1 else 1 for p in self.pieces]
        array = lax.broadcast_in_dim(lax.reshape(array, own), kept, range(len(own)))
        return small.to_base(lax.reshape(array, small.shape))

    def varying(self, shape: Sequence[int]) -> "View":
        """With only the axes of the base along which an operand of this shape varies."""
        pairs = zip(self.axes, shape, strict=True)
        return self.only({piece.axis for pieces, size in pairs if size != 1 for piece in pieces})


def _divides(part: int, whole: int) -> bool:
    return part == whole or (not is_symbolic((part, whole)) and whole % part == 0)


def _joined(pieces: list[Piece]) -> list[Piece]:
    """With neighbours that are still in their order as one."""
    joined: list[Piece] = []
    for piece in pieces:
        if joined and joined[-1][:2] == (piece.axis, piece.step * piece.size):
            piece = piece._replace(size=joined.pop().size * piece.size)
        joined.append(piece)
    return joined
