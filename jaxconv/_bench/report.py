"""A benchmark's results: the JSON file, and the tables made from it."""

import copy
import dataclasses
import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxconv._tuning.cache import replace_file

FORMAT = "jaxconv bench"
VERSION = 1

Row = dict[str, Any]

# Each peer, and the entrants of which it is the fastest. "serial" is jaxconv on one thread.
_PEERS = {"lax": ("lax", "lax_nhwc"), "oneDNN": ("onednn",), "serial": ("serial",)}


def seconds(row: Row, who: str = "jaxconv") -> float | None:
    results = (row["results"].get(name, {}) for name in _PEERS.get(who, (who,)))
    return min(filter(None, (result.get("seconds") for result in results)), default=None)


def speedup(row: Row, peer: str) -> float | None:
    ours, theirs = seconds(row), seconds(row, peer)
    return theirs / ours if ours and theirs else None


def _number(value: float | None, form: str, scale: float = 1) -> str:
    return format(value * scale, form) if value else "-"


def _markdown(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    rule = ["---" if column < text_columns else "--:" for column in range(len(rows[0]))]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (rows[0], rule, *rows[1:]))


def _aligned(cells: Sequence[str], text_widths: Sequence[int]) -> str:
    text = (cell.ljust(width) for cell, width in zip(cells, text_widths, strict=False))
    return " ".join([*text, *(cell.rjust(10) for cell in cells[len(text_widths) :])])


@dataclasses.dataclass
class Report:
    header: dict[str, Any]
    rows: list[Row] = dataclasses.field(default_factory=list)

    @staticmethod
    def load(path: Path) -> "Report":
        try:
            content = json.loads(path.read_bytes())
            if (content.pop("format"), content.pop("version")) == (FORMAT, VERSION):
                rows = content.pop("rows")
                return Report(content, rows)
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        raise ValueError(f"{path} is not a file that `jaxconv bench --json` wrote")

    def save(self, path: Path) -> None:
        header = json.dumps({"format": FORMAT, "version": VERSION, **self.header}, indent=1)
        rows = ",\n".join(map(json.dumps, self.rows))
        replace_file(path, header.removesuffix("\n}") + f',\n "rows": [\n{rows}\n]}}\n')

    def of_best_calls(self) -> "Report":
        """With each side's fastest call in place of its median, where the host timed them."""
        rows = copy.deepcopy(self.rows)
        for result in (result for row in rows for result in row["results"].values()):
            result["seconds"] = result.get("best_seconds") or result["seconds"]
        return Report(self.header, rows)

    @property
    def peers(self) -> list[str]:
        return [peer for peer, names in _PEERS.items() if names[0] in self.header["rivals"]]

    @property
    def dtypes(self) -> list[str]:
        return list(self.header["flops_per_second"])

    @property
    def machine(self) -> str:
        environment = self.header["environment"]
        return environment["processor" if environment["device"] == "cpu" else "device"]

    @property
    def succeeded(self) -> bool:
        return all(map(seconds, self.rows))

    def roofline_share(self, row: Row) -> float | None:
        """The least time that arithmetic or memory traffic allows, over our time."""
        rate, bandwidth = (
            self.header["flops_per_second"][row["dtype"]],
            self.header["bytes_per_second"],
        )
        if (ours := seconds(row)) and rate and bandwidth and "flops" in row:
            return max(row["flops"] / rate, row["bytes"] / bandwidth) / ours
        return None

    def preamble(self) -> list[str]:
        header = self.header
        ceilings = [f"{_number(header['bytes_per_second'], '.0f', 1e-9)} GB/s"]
        for dtype, rate in header["flops_per_second"].items():
            ceilings.append(f"{_number(rate, '.3g', 1e-12)} TFLOP/s in {dtype}")
        facts = {**header["environment"], "implementation": header["implementation"]}
        return [*(f"{k}: {v}" for k, v in facts.items()), f"ceilings: {', '.join(ceilings)}"]

    def titles(self) -> list[str]:
        peers = (title for peer in self.peers for title in (f"{peer} µs", f"vs {peer}"))
        return ["layer", "operation", "dtype", "jaxconv µs", "TFLOP/s", "roofline", *peers]

    def cells(self, row: Row) -> list[str]:
        ours = seconds(row)
        cells = [row["name"], row["operation"], row["dtype"]]
        cells += [
            _number(ours, ".1f", 1e6) if ours else "FAILED",
            _number(ours and row.get("flops", 0) / ours, ".3g", 1e-12),
            _number(self.roofline_share(row), ".0%"),
        ]
        for peer in self.peers:
            cells += [_number(seconds(row, peer), ".1f", 1e6), _number(speedup(row, peer), ".2f")]
        return cells

    def line(self, row: Row | None = None) -> str:
        """One line of the plain table, with our slowest kernel if known; the titles by default."""
        text = _aligned(self.cells(row) if row else self.titles(), (18, 15, 8))
        if row and "flops" in row and (kernels := row["results"]["jaxconv"]["kernels"]):
            text += "  " + max(kernels, key=kernels.get).removeprefix("jaxconv_")[:60]
        return text

    def summary(self) -> list[list[str]]:
        """Speed-ups of the layers, by kind and by operation: geometric mean and worst row."""
        peers = (title for peer in self.peers for title in (f"vs {peer}", "worst"))
        table = [["dtype", "layers", "rows", *peers]]
        for dtype in self.dtypes:
            rows = [r for r in self.rows if r["dtype"] == dtype and "flops" in r and seconds(r)]
            groups: dict[str, list[Row]] = {}
            for field in ("kind", "operation"):
                for row in rows:
                    groups.setdefault(row[field], []).append(row)
            for name, group in {**groups, "all": rows}.items():
                if group:
                    table.append([dtype, name, str(len(group)), *self._statistics(group)])
        return table

    def _statistics(self, rows: Iterable[Row]) -> Iterator[str]:
        for peer in self.peers:
            ratios = [ratio for row in rows if (ratio := speedup(row, peer))]
            for statistic in (statistics.geometric_mean, min):
                yield f"{statistic(ratios):.2f}" if ratios else "-"

    def notes(self) -> list[str]:
        notes = [
            f"{row['name']} {row['operation']} {row['dtype']}: {name} failed: {result['failure']}"
            for row in self.rows
            for name, result in row["results"].items()
            if result["failure"]
        ]
        if missing := self.header["planned_rows"] - len(self.rows):
            notes.append(f"The run ended early: {missing} rows are missing.")
        clocks = [row["results"]["jaxconv"]["clock"] for row in self.rows]
        if self.header["implementation"] == "cuda" and "host" in clocks:
            notes.append(f"{clocks.count('host')} rows were timed on the host, with launch gaps.")
        return notes

    def ending(self) -> list[str]:
        summary = [_aligned(cells, (8, 15)) for cells in self.summary()]
        return [*self.notes(), *(summary if len(summary) > 1 else [])]

    def markdown(self) -> str:
        summary = self.summary()
        parts = [
            "\n".join(f"- {line}" for line in self.preamble()),
            _markdown(summary, 2) if len(summary) > 1 else "",
            _markdown([self.titles(), *map(self.cells, self.rows)], 3),
            "\n".join(f"- {note}" for note in self.notes()),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"
