"""Derives a card's default table from its timings and its sweep."""

from collections.abc import Iterator
from pathlib import Path

from gpu_run.records import Records
from jaxconv._selection import cache
from jaxconv._selection.cache import Tuned
from jaxconv._system import cards
from jaxconv._tools.bench.report import Row, seconds
from jaxconv._tuning.benchmark import is_fault

TABLES = Path("jaxconv/_selection/tables")


def timed_layers(records: Records, card: str) -> dict[str, Row]:
    """The rows that are one convolution, by its key."""
    rows = (row for row in records.timings.get(card, {}).values() if row["kind"] != "model")
    return {key: row for row in rows if len(row["plans"]) == 1 for key in row["plans"]}


def table(records: Records, card: str) -> dict[str, Tuned]:
    """Our fastest plan that gave the right result, and whether XLA was faster still."""
    timed = timed_layers(records, card)
    found = {key: _from_timing(row, row["plans"][key]) for key, row in timed.items()}
    entries = {key: tuned for key, tuned in found.items() if tuned}
    for _, row in sorted(records.sweep.get(card, {}).items()):  # A fused row follows its bare one.
        key = row["key"]
        right = [candidate for candidate in row["candidates"] if candidate["seconds"]]
        has_fault = any(is_fault(candidate["failure"]) for candidate in row["candidates"])
        # A win in 8 bits vouches for a whole family, so there no fault may hide behind one.
        if not right or (has_fault and "lax_seconds" in row):
            if has_fault:
                entries[key] = Tuned(use_xla=True)
            continue
        best = min(right, key=lambda candidate: candidate["seconds"])
        plan, earlier = (best["scheme"], best["split_k"]), entries.get(key)
        if key in timed and (theirs := seconds(timed[key], "lax")):
            # A timing has both sides from one run, so it outranks the sweep for its own plan.
            if not earlier or (earlier.scheme, earlier.split_k) != plan:
                entries[key] = Tuned(theirs < best["seconds"], *plan)
        elif "lax_seconds" in row:
            if row["lax_seconds"]:
                entries[key] = Tuned(row["lax_seconds"] < best["seconds"], *plan)
        elif inherited := entries.get(row["bare"]) or _of_relatives(records, card, key):
            entries[key] = Tuned(inherited.use_xla, *plan)
        elif not best["unproven"]:  # An entry would claim that it had beaten XLA.
            entries[key] = Tuned(False, *plan)
    return entries


def _from_timing(row: Row, plan: Row) -> Tuned | None:
    ours, theirs = seconds(row), seconds(row, "lax")
    if ours and theirs:
        return Tuned(theirs < ours, plan["scheme"], plan["split_k"])
    return Tuned(use_xla=True) if is_fault(row["results"]["jaxconv"]["failure"]) else None


def _of_relatives(records: Records, card: str, key: str) -> Tuned | None:
    """The entry of another card of the same chip, which stands until this one is timed."""
    known = cards.find(card)
    for relative in cards.of_chip(known) if known else ():
        if row := timed_layers(records, relative).get(key):
            return _from_timing(row, row["plans"][key])
    return None


def texts(records: Records) -> Iterator[tuple[Path, str]]:
    for card in records.cards():
        if entries := table(records, card):
            yield TABLES / cache.file_name(card), cache.as_text(card, entries)
