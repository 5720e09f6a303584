"""A benchmark's results, and the tables made from them."""

import copy
import dataclasses
import html
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxconv._system.files import replace_file
from jaxconv._tools.bench import stored
from jaxconv._tools.bench.layers import RANDOM

Row = dict[str, Any]

# Each peer, and the runners of which it is the fastest. "serial" is jaxconv on one thread, and the
# last two are jaxconv in a float type, beside a row in 8 bits.
_PEERS = {
    "lax": ("lax", "lax_fused", "lax_nhwc"),
    "oneDNN": ("onednn",),
    "serial": ("serial",),
    "f32": ("float32",),
    "bf16": ("bfloat16",),
}
# Other ways to run a model than `optimize`, with their titles.
WAYS = {"lax": "lax", "patch": "patch()", "by_hand": "fused by hand", "bare": "bare convolutions"}
# The peers of a deployed model. Like them, "constants" runs `optimize` with constant weights.
ENGINES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}

# A mean over all layers would be carried by those that libraries handle badly, so they stand apart.
ORDINARY, OTHER, WEAK = CLASSES = ("ordinary dense", "other dense", "weak peer")
_WEAK_PEER = {"stem", "grouped", "depthwise", "deeplab_aspp_d24", "sd_vae_to_rgb", "sd_vae_down"}

CLIFF = 0.8  # By default, no layer should have less than this of lax's speed.
_SLOWEST_SHOWN = 5


def label(row: Row) -> str:
    return f"{row['name']} {row['operation']} {row['dtype']}"


def class_of(row: Row) -> str:
    if {row["kind"], row["name"]} & _WEAK_PEER:
        return WEAK
    if row["kind"] in ("wide", "narrow", "strided"):
        return ORDINARY
    return OTHER if row["kind"] in ("3d", "1d", "transposed") else row["kind"]


def seconds(row: Row, who: str = "jaxconv") -> float | None:
    results = (row["results"].get(name, {}) for name in _PEERS.get(who, (who,)))
    return min(filter(None, (result.get("seconds") for result in results)), default=None)


def speedup(row: Row, peer: str, who: str = "jaxconv") -> float | None:
    ours, theirs = seconds(row, who), seconds(row, peer)
    return theirs / ours if ours and theirs else None


def lead_over_engines(row: Row, ours: str = "constants") -> float | None:
    """The faster engine's time over ours."""
    theirs = min(filter(None, (seconds(row, engine) for engine in ENGINES)), default=None)
    return theirs / own if theirs and (own := seconds(row, ours)) else None


def _number(value: float | None, form: str, scale: float = 1) -> str:
    return format(value * scale, form) if value else "-"


def spread(rows: Sequence[Row], peer: str, who: str = "jaxconv") -> Iterator[str]:
    return spread_of([ratio for row in rows if (ratio := speedup(row, peer, who))])


def spread_of(ratios: Sequence[float]) -> Iterator[str]:
    """The geometric mean, the median and the worst of some speed-ups."""
    for statistic in (statistics.geometric_mean, statistics.median, min):
        yield f"{statistic(ratios):.2f}" if ratios else "-"


def escaped(text: str) -> str:
    """As Markdown that shows just this text. An underscore inside a word means nothing there."""
    text = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
    return html.escape(text, quote=False)


def markdown_table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    rule = ["---" if column < text_columns else "--:" for column in range(len(rows[0]))]
    head, *body = ([escaped(cell) for cell in cells] for cells in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rule, *body))


def _aligned(cells: Sequence[str], text_widths: Sequence[int]) -> str:
    text = (cell.ljust(width) for cell, width in zip(cells, text_widths, strict=False))
    return " ".join([*text, *(cell.rjust(10) for cell in cells[len(text_widths) :])])


def _columns(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]


@dataclasses.dataclass
class Report:
    header: dict[str, Any]
    rows: list[Row] = dataclasses.field(default_factory=list)

    @staticmethod
    def load(path: Path) -> "Report":
        return Report(*stored.load(path))

    def save(self, path: Path) -> None:
        replace_file(path, stored.text_of(self.header, self.rows))

    def by(self, figure: str) -> "Report":
        """With "best_seconds" or "sustained_seconds" in place of each median call's."""
        rows = copy.deepcopy(self.rows)
        if figure == "sustained_seconds":  # A median cannot stand in for it.
            rows = [row for row in rows if row["results"]["jaxconv"].get(figure)]
        for result in (result for row in rows for result in row["results"].values()):
            result["seconds"] = result.get(figure) or result["seconds"]
        return Report(self.header, rows)

    def has(self, figure: str) -> bool:
        return any(row["results"]["jaxconv"].get(figure) for row in self.rows)

    @property
    def peers(self) -> list[str]:
        runners = [*self.header["rivals"], *(name for row in self.rows for name in row["results"])]
        return [peer for peer, names in _PEERS.items() if names[0] in runners]

    @property
    def dtypes(self) -> list[str]:
        of_rows = (row["dtype"] for row in self.rows)
        return list(dict.fromkeys([*self.header["flops_per_second"], *of_rows]))

    @property
    def _dtype_width(self) -> int:
        return max(map(len, ["bfloat16", *self.dtypes]))

    @property
    def machine(self) -> str:
        environment = self.header["environment"]
        return environment["processor" if environment["device"] == "cpu" else "device"]

    @property
    def succeeded(self) -> bool:
        return all(map(seconds, self.rows)) and all(seconds(r, "constants") for r in self._deployed)

    @property
    def _deployed(self) -> list[Row]:
        return [row for row in self.rows if "constants" in row["results"]]

    def roofline_share(self, row: Row) -> float | None:
        """The least time that arithmetic or memory traffic allows, over our time."""
        rate, bandwidth = (
            self.header["flops_per_second"].get(row["dtype"]),
            self.header["bytes_per_second"],
        )
        if (ours := seconds(row)) and rate and bandwidth and row["kind"] != "model":
            return max(row["flops"] / rate, row["bytes"] / bandwidth) / ours
        return None

    def preamble(self) -> list[str]:
        header = self.header
        ceilings = [f"{_number(header['bytes_per_second'], '.0f', 1e-9)} GB/s"]
        for dtype, rate in header["flops_per_second"].items():
            ceilings.append(f"{_number(rate, '.3g', 1e-12)} TFLOP/s in {dtype}")
        facts = {**header["environment"], "implementation": header["implementation"]}
        if "precision" in header:
            facts["precision"] = header["precision"]
        return [*(f"{k}: {v}" for k, v in facts.items()), f"ceilings: {', '.join(ceilings)}"]

    def titles(self) -> list[str]:
        peers = (title for peer in self.peers for title in (f"{peer} µs", f"vs {peer}"))
        return ["layer", "operation", "dtype", "jaxconv µs", "TFLOP/s", "roofline", *peers]

    def cells(self, row: Row) -> list[str]:
        ours = seconds(row)
        cells = [row["name"], row["operation"], row["dtype"]]
        flops = 0 if row["kind"] == "model" else row["flops"]
        cells += [
            _number(ours, ".1f", 1e6) if ours else "FAILED",
            _number(ours and flops / ours, ".3g", 1e-12),
            _number(self.roofline_share(row), ".0%"),
        ]
        for peer in self.peers:
            cells += [_number(seconds(row, peer), ".1f", 1e6), _number(speedup(row, peer), ".2f")]
        return cells

    def line(self, row: Row | None = None) -> str:
        """One line of the plain table, with our slowest kernel if known; the titles by default."""
        text = _aligned(self.cells(row) if row else self.titles(), (18, 15, self._dtype_width))
        if row and row["kind"] != "model" and (kernels := row["results"]["jaxconv"]["kernels"]):
            text += "  " + max(kernels, key=kernels.get).removeprefix("jaxconv_")[:60]
        return text

    def summary(self) -> list[list[str]]:
        """Speed-ups of the layers by class, by kind and by operation, and of the whole models."""
        peers = (title for peer in self.peers for title in (f"vs {peer}", "median", "worst"))
        table = [["dtype", "layers", "rows", *peers]]
        for dtype in self.dtypes:
            rows = [row for row in self.rows if row["dtype"] == dtype and seconds(row)]
            layers = [row for row in rows if row["kind"] != "model"]
            groups = {"whole models": [row for row in rows if row["kind"] == "model"]}
            groups |= {name: [row for row in layers if class_of(row) == name] for name in CLASSES}
            for field in ("kind", "operation"):
                for name in dict.fromkeys(row[field] for row in layers):
                    groups[name] = [row for row in layers if row[field] == name]
            for name, group in {**groups, "all": layers}.items():
                if group:
                    figures = (figure for peer in self.peers for figure in spread(group, peer))
                    table.append([dtype, name, str(len(group)), *figures])
        return table

    def models(self) -> list[list[str]]:
        """The time of each other way to run a model, over that of `optimize`."""
        table = [["model", "operation", "ms", *(f"vs {title}" for title in WAYS.values())]]
        for row in self.rows:
            if row["kind"] == "model" and seconds(row, "patch"):
                ratios = (_number(speedup(row, way), ".2f") for way in WAYS)
                table.append(
                    [row["name"], row["operation"], _number(seconds(row), ".1f", 1e3), *ratios]
                )
        return table

    def engines(self) -> list[list[str]]:
        """The deployed models' times, and the faster engine's over ours."""
        ours = {"constants": "constant weights", "jaxconv": "weights as arguments"}
        times = {"constants": "optimize", **ENGINES}
        leads = (f"lead, {title}" for title in ours.values())
        table = [["model", "dtype", *(f"{title} ms" for title in times.values()), *leads]]
        for row in self._deployed:
            cells = [_number(seconds(row, who), ".2f", 1e3) for who in times]
            cells += [_number(lead_over_engines(row, who), ".2f") for who in ours]
            table.append([row["name"], row["dtype"], *cells])
        if len(compared := [row for row in self._deployed if lead_over_engines(row)]) > 1:
            ratios = ([r for row in compared if (r := lead_over_engines(row, who))] for who in ours)
            spreads = (" / ".join(spread_of(some)) for some in ratios)
            table.append(["mean / median / worst", *[""] * (1 + len(times)), *spreads])
        return table

    def optimized(self) -> list[list[str]]:
        """The dense 3x3 layers under `optimize`, which allows Winograd's algorithm."""
        peers = {"jaxconv": "conv", **{peer: peer for peer in self.peers if peer != "serial"}}
        table = [["3x3 layers under optimize", "rows", *(f"vs {name}" for name in peers.values())]]
        for dtype in self.dtypes:
            rows = [row for row in self.rows if row["dtype"] == dtype and seconds(row, "optimize")]
            rows = [row for row in rows if class_of(row) != WEAK]
            cells = (" / ".join(spread(rows, peer, "optimize")) for peer in peers)
            table += [[dtype, str(len(rows)), *cells]] * bool(rows)
        return table

    def random_rows(self) -> list[Row]:
        """Those that were timed, from the slowest against lax."""
        rows = [row for row in self.rows if row["kind"] == RANDOM and speedup(row, "lax")]
        return sorted(rows, key=lambda row: speedup(row, "lax") or 0)

    def cliffs(self) -> list[Row]:
        return [row for row in self.random_rows() if (speedup(row, "lax") or 0) < CLIFF]

    def slowest(self) -> list[list[str]]:
        """The random layers that are cliffs, or else the nearest to it."""
        table = [["slowest random layers", "arguments", "runs on", "vs lax"]]
        for row in self.random_rows()[: max(len(self.cliffs()), _SLOWEST_SHOWN)]:
            texts = [label(row), row.get("arguments", ""), row.get("runs", "")]
            table.append([*texts, _number(speedup(row, "lax"), ".2f")])
        return table

    def notes(self) -> list[str]:
        notes = [
            f"{label(row)}: {name} failed: {result['failure']}"
            for row in self.rows
            for name, result in row["results"].items()
            if result["failure"]
        ]
        compared = [row["results"] for row in self._deployed if row["dtype"] == "float32"]
        for package, title in ENGINES.items():
            if any(package not in results for results in compared):
                notes.append(f"{title} was not measured. It needs: pip install onnx {package}")
        if (missing := self.header["planned_rows"] - len(self.rows)) > 0:
            notes.append(f"The run ended early: {missing} rows are missing.")
        clocks = [row["results"]["jaxconv"]["clock"] for row in self.rows]
        if self.header["implementation"] == "cuda" and "host" in clocks:
            notes.append(f"{clocks.count('host')} rows were timed on the host, with launch gaps.")
        return notes

    def ending(self) -> list[str]:
        summary = [_aligned(cells, (self._dtype_width, 15)) for cells in self.summary()]
        tables = (
            *map(_columns, (self.models(), self.engines(), self.optimized(), self.slowest())),
            summary,
        )
        return [*self.notes(), *(line for table in tables if table[1:] for line in table)]

    def markdown(self) -> str:
        tables = (self.summary(), self.optimized(), self.models(), self.engines())
        parts = [
            "\n".join(f"- {escaped(line)}" for line in self.preamble()),
            *(markdown_table(table, 2) for table in tables if table[1:]),
            markdown_table(self.slowest(), 3) if self.slowest()[1:] else "",
            markdown_table([self.titles(), *map(self.cells, self.rows)], 3),
            "\n".join(f"- {escaped(note)}" for note in self.notes()),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"
