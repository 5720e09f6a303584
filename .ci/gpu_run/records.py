"""All that the repository knows from GPUs."""

import dataclasses
import json
import lzma
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpu_run.journal import NOTE, Entry
from jaxconv._selection import cache
from jaxconv._system import cards
from jaxconv._system.files import read_json
from jaxconv._tools import record
from jaxconv._tools.bench import stored
from jaxconv._tools.bench.layers import OPERATIONS, shipped_layers
from jaxconv._tools.bench.models import shipped_models
from jaxconv._tools.bench.report import Report, Row, label

MEASUREMENTS = Path("docs/measurements")
OUTCOMES = Path("jaxconv/_tools/record.json")
PROBES = Path("tests/simulator/probes.json.xz")

_LISTS = ("sweep", "profiles")


def slug(card: str) -> str:
    short = (name for name, known in cards.CARDS.items() if known.kind == card)
    return next(short, Path(cache.file_name(card)).stem)


def listed_rows() -> list[tuple[str, str]]:
    """The name and the operation of each row of a whole benchmark, in order."""
    layers = [(layer.name, operation) for layer in shipped_layers(True) for operation in OPERATIONS]
    return layers + [(model.name, model.operation) for model in shipped_models(True)]


def read_probes(path: Path) -> dict[str, Any]:
    return json.loads(lzma.decompress(path.read_bytes()))


@dataclasses.dataclass
class Records:
    """Each holds only the latest of its results. Rows are found by card, and then by label."""

    outcomes: dict[tuple[str, str, str], record.Outcome]
    headers: dict[tuple[str, str], Row] = dataclasses.field(default_factory=dict)  # Card, dtype.
    timings: dict[str, dict[str, Row]] = dataclasses.field(default_factory=dict)
    sweep: dict[str, dict[str, Row]] = dataclasses.field(default_factory=dict)
    profiles: dict[str, dict[str, Row]] = dataclasses.field(default_factory=dict)
    new_probes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def load(root: Path) -> "Records":
        records = Records({(o.card, o.test, o.subject): o for o in record.load(root / OUTCOMES)})
        for path in sorted((root / MEASUREMENTS).glob("*.json")):
            if (kind := path.stem.rpartition("-")[2]) in _LISTS:
                content = read_json(path)
                getattr(records, kind)[content["card"]] = {r["label"]: r for r in content["rows"]}
            elif (report := Report.load(path)).header["implementation"] != "cpu":
                card = report.header["environment"]["device"]
                records.headers[card, kind] = report.header
                records.timings.setdefault(card, {}).update((label(r), r) for r in report.rows)
        return records

    def add(self, entry: Entry) -> None:
        card, run = entry.card, {"driver": entry.driver, "commit": entry.commit, "date": entry.date}
        if entry.kind == "outcomes":
            outcome = record.Outcome(card, **entry.value, passed=not entry.failure, **run)
            key = (card, outcome.test, outcome.subject)
            if key not in self.outcomes or self.outcomes[key].date < entry.date:
                self.outcomes[key] = outcome
        elif entry.kind == "probes":
            self.new_probes |= entry.value
        elif entry.kind == "headers":
            _keep_latest(self.headers, (card, entry.name), entry.value | {"run": run})
        elif entry.kind != NOTE:
            rows = getattr(self, entry.kind).setdefault(card, {})
            _keep_latest(rows, entry.name, entry.value | {"run": run})

    def statuses(self, card: str, test: str, sources: dict[str, str]) -> dict[str, str]:
        return record.statuses(self.outcomes.values(), card, test, sources)

    def cards(self) -> list[str]:
        return sorted({*(card for card, _, _ in self.outcomes), *self.timings, *self.sweep})

    def reports(self) -> Iterator[tuple[Path, Report]]:
        order = {row: place for place, row in enumerate(listed_rows())}
        for (card, dtype), header in sorted(self.headers.items()):
            rows = [row for row in self.timings.get(card, {}).values() if row["dtype"] == dtype]
            rows.sort(key=lambda row: order.get((row["name"], row["operation"]), len(order)))
            runners = sorted({name for row in rows for name in row["results"]})
            report = Report(header | {"planned_rows": len(order), "rivals": runners}, rows)
            if rows:
                yield MEASUREMENTS / f"{slug(card)}-{dtype}.json", report

    def texts(self) -> Iterator[tuple[Path, str]]:
        """The files, but for the probes'."""
        yield OUTCOMES, record.as_text(self.outcomes.values())
        for path, report in self.reports():
            yield path, stored.text_of(report.header, report.rows)
        for kind in _LISTS:
            for card, rows in getattr(self, kind).items():
                header = {"format": f"jaxconv {kind}", "version": 1, "card": card}
                text = stored.lines_of(header, [rows[name] for name in sorted(rows)])
                yield MEASUREMENTS / f"{slug(card)}-{kind}.json", text


def _keep_latest(held: dict[Any, Row], key: Any, new: Row) -> None:
    if key not in held or held[key].get("run", {}).get("date", "") < new["run"]["date"]:
        held[key] = new
