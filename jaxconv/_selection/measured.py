"""What has been measured of a convolution: by the user first, then in the default tables."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from jaxconv._core.convolution import Convolution
from jaxconv._core.schemes import TilingScheme, successors
from jaxconv._core.tensors import FLOATS
from jaxconv._selection import cache, hosts
from jaxconv._system import cards

Entries = Mapping[str, cache.Tuned]


@dataclasses.dataclass(frozen=True)
class Measured:
    kind: str = ""  # Of the device that measured it.
    winner: str = ""  # "xla", "jaxconv", or nothing if there is no measurement.
    scheme: str = ""  # Our best; empty leaves the choice to the cost model.
    split_k: int = 0


def tables(
    implementation: str, kind: str, across_hosts: bool, gpu: Any = None
) -> Iterator[tuple[str, Entries]]:
    """Kinds of device with their entries, in order of precedence."""
    if across_hosts:
        yield "the job's first host", hosts.shared_entries(implementation)
    else:
        yield kind, cache.user_entries(implementation, kind)
    if gpu is None:
        return
    # What another card of the same chip measured is a better guide than the cost model.
    for card in dict.fromkeys([kind, *cards.of_chip(gpu)]):
        yield card, cache.default_entries(card)


def _deciding_for(convolution: Convolution) -> list[Convolution]:
    """The calls whose measurements count for this one, the nearest first."""
    bare = convolution.unfused()
    # Steps that run apart change the type of an 8-bit layer's result after it was tuned.
    others = [bare.replace(result_dtype=jnp.dtype(name)) for name in FLOATS if bare.is_quantised]
    return [convolution.as_tuned(), bare, *others]


def has_won_on_record(family: str, dtype: str, architecture: int) -> bool:
    """Whether the default tables of an architecture have the family right and faster than XLA in
    this type, and none of ours wrong in it."""
    kinds = (card.kind for card in cards.CARDS.values() if card.architecture == architecture)
    found = [t for k in kinds for key, t in cache.default_entries(k).items() if f" {dtype}[" in key]
    own = {scheme.name for scheme in TilingScheme.compiled() if scheme.kernel == family}
    has_won = any(tuned.scheme in own and not tuned.use_xla for tuned in found)
    return has_won and all(tuned.scheme for tuned in found)


def look_up(
    convolution: Convolution, implementation: str, sources: Iterator[tuple[str, Entries]]
) -> Measured:
    keys = [cache.key_of(c, implementation) for c in _deciding_for(convolution)]
    if convolution.w_shape[-2] == 1:  # The depthwise kernels are the same at every precision.
        keys += [key.removesuffix(f" {cache.HIGHEST}") for key in keys]
    for kind, entries in sources:
        # An epilogue hardly changes which tiling is best. Where XLA won without it, XLA is at
        # least no slower than the program was without jaxconv.
        if tuned := next(filter(None, map(entries.get, keys)), None):
            winner = "xla" if tuned.use_xla else "jaxconv"
            if winner == "jaxconv" and tuned.scheme in successors():
                winner = ""  # Its successor has won nothing.
            return Measured(kind, winner, tuned.scheme, tuned.split_k)
    return Measured()
