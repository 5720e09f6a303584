"""What has run on which GPU: record.json holds each kernel's latest outcome on each card."""

import collections
import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxconv import _native
from jaxconv._system.files import read_json

FILE = Path(__file__).with_name("record.json")

# The status of a subject on a card, from the most to the least in need of a run.
STATUSES = {
    "never": "never ran",
    "failed": "failed",
    "changed": "passed, but changed since",
    "passed": "passed",
}


@dataclasses.dataclass(frozen=True, order=True)
class Outcome:
    card: str
    test: str  # "check", "sanitizer" or "suite".
    subject: str  # A kernel, or for the suite a file of tests.
    source: str  # The hash of that kernel's source, or of the whole extension's.
    passed: bool
    driver: str
    commit: str
    date: str


def load(path: Path = FILE) -> list[Outcome]:
    return [Outcome(**outcome) for outcome in read_json(path)]


def as_text(outcomes: Iterable[Outcome]) -> str:
    return "[\n" + ",\n".join(json.dumps(vars(outcome)) for outcome in sorted(outcomes)) + "\n]\n"


def built_kernels() -> dict[str, str]:
    """The hash of each kernel's source, as it was compiled."""
    return json.loads(_native.cuda.fingerprints())["kernels"]


def describe_plan(plan: Mapping[str, Any]) -> dict[str, Any]:
    """What a timing is of. It is out of date when any of this has changed."""
    sources = built_kernels()
    source = "+".join(sources[symbol] for symbol in plan["symbols"])
    return {"scheme": plan["scheme"], "split_k": plan["split_k"], "source": source}


def statuses(
    outcomes: Iterable[Outcome], card: str, test: str, sources: Mapping[str, str]
) -> dict[str, str]:
    """The status of each subject of `sources`, as a key of STATUSES."""
    found = dict.fromkeys(sources, "never")
    for outcome in outcomes:
        if (outcome.card, outcome.test) == (card, test) and outcome.subject in sources:
            is_current = outcome.source == sources[outcome.subject]
            if outcome.passed:
                found[outcome.subject] = "passed" if is_current else "changed"
            else:
                found[outcome.subject] = "failed"
    return found


def tally(found: Mapping[str, str]) -> str:
    counts = collections.Counter(found.values())
    return "; ".join(f"{counts[s]} {STATUSES[s]}" for s in reversed(STATUSES) if counts[s])


def summary(own_card: str | None) -> list[str]:
    """A line for each card on record, and for the user's."""
    outcomes, sources = load(), built_kernels()
    lines = []
    for card in dict.fromkeys(filter(None, [own_card, *(outcome.card for outcome in outcomes)])):
        drivers = sorted({outcome.driver for outcome in outcomes if outcome.card == card})
        where = f"{card} (driver {', '.join(drivers)})" if drivers else card
        found = tally(statuses(outcomes, card, "check", sources))
        lines.append(f"On record for the {len(sources)} CUDA kernels on {where}: {found}")
    return lines
