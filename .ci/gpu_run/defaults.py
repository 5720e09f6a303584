"""Derives a card's default table from its timings and its sweep."""

from collections.abc import Iterator
from pathlib import Path

from gpu_run.records import Records
from jaxconv._selection import cache
from jaxconv._selection.cache import Tuned
from jaxconv._system import cards
from jaxconv._tools.bench.report import Row, seconds

TABLES = Path("jaxconv/_selection/tables")


def timed_layers(records: Records, card: str) -> dict[str, Row]:
    """The rows that are one convolution, by its key."""
    rows = (row for row in records.timings.get(card, {}).values() if row["kind"] != "model")
    return {key: row for row in rows if len(row["plans"]) == 1 for key in row["plans"]}


def table(records: Records, card: str) -> dict[str, Tuned]:
    """Our fastest plan that gave the right result, and whether XLA was faster still."""
    timed = timed_layers(records, card)
    entries = {key: _from_timing(row, row["plans"][key]) for key, row in timed.items()}
    for row in records.sweep.get(card, {}).values():
        key = row["key"]
        right = [candidate for candidate in row["candidates"] if candidate["seconds"]]
        if not right:
            if row["has_reference"]:
                entries[key] = Tuned(use_xla=True)
            continue
        best = min(right, key=lambda candidate: candidate["seconds"])
        plan = (best["scheme"], best["split_k"])
        if key in timed and (theirs := seconds(timed[key], "lax")):
            # A timing has both sides from one run, so it outranks the sweep for its own plan.
            if (entries[key].scheme, entries[key].split_k) != plan:
                entries[key] = Tuned(theirs < best["seconds"], *plan)
        elif (use_xla := _of_relatives(records, card, key)) is not None:
            entries[key] = Tuned(use_xla, *plan)
        elif not best["unproven"]:  # An entry would claim that it had beaten XLA.
            entries[key] = Tuned(False, *plan)
    return entries


def _from_timing(row: Row, plan: Row) -> Tuned:
    ours, theirs = seconds(row), seconds(row, "lax")
    if not (ours and theirs):
        return Tuned(use_xla=True)
    return Tuned(theirs < ours, plan["scheme"], plan["split_k"])


def _of_relatives(records: Records, card: str, key: str) -> bool | None:
    """Whether XLA won on another card of the same chip. That stands until this one is timed."""
    known = cards.find(card)
    for relative in cards.of_chip(known) if known else ():
        if row := timed_layers(records, relative).get(key):
            return _from_timing(row, row["plans"][key]).use_xla
    return None


def texts(records: Records) -> Iterator[tuple[Path, str]]:
    for card in records.cards():
        if entries := table(records, card):
            yield TABLES / cache.file_name(card), cache.as_text(card, entries)
