"""Layers of random shapes, odd ones included, which show where the default is slower than lax."""

import math
import random
from collections.abc import Sequence
from typing import TypeVar

from jaxconv._tools.bench.layers import RANDOM, Layer

T = TypeVar("T")

_COUNT = 300
# Less would time JAX's dispatch, and more would keep lax busy for seconds.
_PRODUCTS = range(20_000, 200_000_000)
# lax multiplies the zeros of a stride too, and for the weight gradient all groups by each other.
_MOST_PRODUCTS_IN_LAX = 1_000_000_000
_MOST_ELEMENTS = 4_000_000

_CHANNELS = (1, 1, 1, 2, 3, 3, 4, 5, 8, 8, 13, 16, 24, 32, 48, 64, 100, 128, 256, 512, 1000)
_GROUPS = (2, 3, 4, 7, 8, 16, 32, 96, 500)
_BATCHES = (1, 1, 1, 1, 2, 2, 3, 4, 8, 32, 100, 1000)
_TAPS = (1, 1, 1, 2, 3, 3, 3, 3, 4, 5, 7, 11)
_STEPS = (2, 2, 2, 2, 3, 4, 5, 8, 32)
_LONGEST = {1: 300_000, 2: 700, 3: 64}


class _Dice:
    """Only `random()` is promised to give the same numbers in every Python."""

    def __init__(self, seed: str) -> None:
        self._next = random.Random(seed).random

    def chance(self, share: float) -> bool:
        return self._next() < share

    def pick(self, options: Sequence[T]) -> T:
        return options[int(self._next() * len(options))]

    def up_to(self, most: int) -> int:
        """From 1, with every order of magnitude as likely as any other."""
        return int((most + 1) ** self._next())


def random_layers(seed: int) -> list[Layer]:
    return [_layer(f"{RANDOM}_{number}", _Dice(f"{seed} {number}")) for number in range(_COUNT)]


def _layer(name: str, dice: _Dice) -> Layer:
    rank = dice.pick((1, 1, 2, 2, 2, 3))
    while not (layer := _attempt(dice, name, rank)):
        pass
    return layer


def _attempt(dice: _Dice, name: str, rank: int) -> Layer | None:
    """None if it is empty, or too small or too large."""

    def on_each_axis(options: Sequence[int], share: float) -> tuple[int, ...]:
        if not dice.chance(share):
            return (1,) * rank
        if dice.chance(0.7):
            return (dice.pick(options),) * rank
        return tuple(dice.pick((1, dice.pick(options))) for _ in range(rank))

    groups = dice.pick(_GROUPS) if dice.chance(0.25) else 1
    inputs = 1 if groups > 1 and dice.chance(0.4) else dice.pick(_CHANNELS)
    outputs = inputs if dice.chance(0.3) else dice.pick(_CHANNELS)
    batch, image = dice.pick(_BATCHES), tuple(dice.up_to(_LONGEST[rank]) for _ in range(rank))
    kernel = on_each_axis(_TAPS, 1)
    if dice.chance(0.2):  # A long filter, or one that covers the image.
        kernel = image if dice.chance(0.4) else tuple(map(dice.up_to, image))
    upsampling = on_each_axis(_STEPS, 0.15)
    stride = on_each_axis(_STEPS, 0.35 if max(upsampling) == 1 else 0.1)
    dilation = on_each_axis(_STEPS, 0.15)

    reach = [(taps - 1) * step for taps, step in zip(kernel, dilation, strict=True)]
    same, valid = [(r // 2, r - r // 2) for r in reach], [(0, 0)] * rank
    causal, full = [(reach[0], 0), *same[1:]], [(r, r) for r in reach]
    padding = tuple(dice.pick((same, same, same, valid, valid, valid, causal, full)))
    axes = zip(image, upsampling, padding, reach, stride, strict=True)
    result = [((size - 1) * up + sum(pads) - r) // step + 1 for size, up, pads, r, step in axes]

    x, w = (batch, *image, inputs * groups), (*kernel, inputs, outputs * groups)
    pixels = batch * math.prod(result)
    elements = math.prod(x) + math.prod(w) + pixels * w[-1]
    if min(result) < 1 or pixels * math.prod(w) not in _PRODUCTS or elements > _MOST_ELEMENTS:
        return None
    if max(pixels * groups, math.prod(x[:-1])) * math.prod(w) > _MOST_PRODUCTS_IN_LAX:
        return None
    return Layer(
        name=name,
        kind=RANDOM,
        x=x,
        w=w,
        stride=stride,
        padding=padding,
        lhs_dilation=upsampling,
        rhs_dilation=dilation,
        groups=groups,
    )
