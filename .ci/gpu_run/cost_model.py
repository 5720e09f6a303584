"""Holds the cost model's estimates against every time on record."""

import dataclasses
import math
from collections.abc import Iterator

from gpu_run.defaults import timed_layers
from gpu_run.keys import convolution_of
from gpu_run.records import Records
from jaxconv import _native
from jaxconv._system import cards
from jaxconv._tools.bench.report import Row, seconds


@dataclasses.dataclass(frozen=True)
class Comparison:
    card: str
    key: str
    scheme: str
    family: str
    measured: float
    estimated: float

    @property
    def error(self) -> float:
        """By what share the larger of the two times exceeds the smaller."""
        return math.exp(abs(math.log(self.estimated / self.measured))) - 1


def _times(records: Records, card: str) -> Iterator[tuple[str, Row, float | None]]:
    for key, row in timed_layers(records, card).items():
        yield key, row["plans"][key], seconds(row)
    for row in records.sweep.get(card, {}).values():
        yield from ((row["key"], plan, plan["seconds"]) for plan in row["candidates"])


def comparisons(records: Records) -> Iterator[Comparison]:
    """Leaves out the plans that no longer exist, and cards whose figures are not known."""
    for card in filter(None, map(cards.find, records.cards())):
        for key, plan, measured in _times(records, card.kind):
            problem, scheme = convolution_of(key).problem(), plan["scheme"]
            try:
                [today] = _native.cuda.plans(problem, card.device(), scheme, plan["split_k"])[:1]
            except ValueError:
                continue
            if measured:
                times = (measured, today["seconds"])
                yield Comparison(card.kind, key, scheme, today["family"], *times)
