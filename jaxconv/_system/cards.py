"""Common NVIDIA GPUs, by their makers' figures: for planning where the driver cannot be asked."""

import dataclasses
import re
from typing import Any

from jaxconv import _native


@dataclasses.dataclass(frozen=True)
class Card:
    kind: str  # As JAX and the driver call it.
    architecture: int
    multiprocessors: int
    shared_kib: int  # The most that one block can have.
    l2_mib: int
    megahertz: int
    gigabytes_per_second: int

    def device(self) -> Any:
        """As the planners take it."""
        sizes = (self.shared_kib << 10, self.l2_mib << 20)
        rates = (self.megahertz * 1e6, self.gigabytes_per_second * 1e9)
        return _native.cuda.Device(self.architecture, self.multiprocessors, *sizes, *rates)


CARDS = {
    "v100": Card("Tesla V100-SXM2-16GB", 70, 80, 96, 6, 1530, 900),
    "t4": Card("Tesla T4", 75, 40, 64, 4, 1590, 320),
    "a100": Card("NVIDIA A100-SXM4-80GB", 80, 108, 163, 40, 1410, 2039),
    "a100-40gb": Card("NVIDIA A100-SXM4-40GB", 80, 108, 163, 40, 1410, 1555),
    "a100-pcie": Card("NVIDIA A100 80GB PCIe", 80, 108, 163, 40, 1410, 1935),
    "a10": Card("NVIDIA A10", 86, 72, 99, 6, 1695, 600),
    "a10g": Card("NVIDIA A10G", 86, 80, 99, 6, 1710, 600),
    "a6000": Card("NVIDIA RTX A6000", 86, 84, 99, 6, 1800, 768),
    "rtx3090": Card("NVIDIA GeForce RTX 3090", 86, 82, 99, 6, 1695, 936),
    "l4": Card("NVIDIA L4", 89, 58, 99, 48, 2040, 300),
    "l40s": Card("NVIDIA L40S", 89, 142, 99, 96, 2520, 864),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", 89, 128, 99, 72, 2520, 1008),
    "h100": Card("NVIDIA H100 80GB HBM3", 90, 132, 227, 50, 1980, 3352),
    "h100-nvl": Card("NVIDIA H100 NVL", 90, 132, 227, 60, 1785, 3938),
    "h100-pcie": Card("NVIDIA H100 PCIe", 90, 114, 227, 50, 1755, 2039),
    "h200": Card("NVIDIA H200", 90, 132, 227, 60, 1980, 4814),
    "gh200": Card("NVIDIA GH200 480GB", 90, 132, 227, 60, 1980, 4023),
    "b200": Card("NVIDIA B200", 100, 148, 227, 126, 1965, 7672),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", 120, 170, 99, 96, 2407, 1792),
}

# Sizes the workspace of a program whose GPU is not known. The handler plans again, on the real one.
ASSUMED = CARDS["h100"]


def find(name: str) -> Card | None:
    """By its short name or its kind, however they are spaced or capitalised."""

    def letters(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|[\W_]", "", text.lower())

    for short, card in CARDS.items():
        if letters(name) in (letters(short), letters(card.kind)):
            return card
    return None


def like(kind: str, architecture: int, multiprocessors: int) -> Card:
    """A card that may not be listed. What is not known of it comes from its nearest relative."""
    nearest = min(CARDS.values(), key=lambda card: abs(card.architecture - architecture))
    return dataclasses.replace(
        find(kind) or nearest, kind=kind, architecture=architecture, multiprocessors=multiprocessors
    )


def of_chip(gpu: Any) -> list[str]:
    """The kinds of card that differ from a GPU only in their memory and clock."""
    chip = (gpu.architecture, gpu.multiprocessors)
    return [c.kind for c in CARDS.values() if (c.architecture, c.multiprocessors) == chip]
