"""Writes the parts of README.md and docs/performance.md that follow from the records.

Each stands between two comments that name it: <!-- speed --> and <!-- /speed -->.
"""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import fingerprints

from gpu_run import cost_model, defaults
from gpu_run.records import MEASUREMENTS, Records, listed_rows
from jaxconv._tools import record
from jaxconv._tools.bench.report import (
    CLASSES,
    ENGINES,
    ORDINARY,
    WEAK,
    Report,
    Row,
    class_of,
    escaped,
    lead_over_engines,
    markdown_table,
    seconds,
    speedup,
    spread,
)

Runs = Sequence[tuple[Path, Report]]

_HEADLINE_MODELS = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenet_v2": "MobileNetV2",
    "sd_vae_decoder": "Stable Diffusion's decoder",
}


def cpu_runs(root: Path) -> Runs:
    paths = sorted((root / MEASUREMENTS).glob("*float[13][62].json"), reverse=True)
    reports = ((path.relative_to(root), Report.load(path)) for path in paths)
    return [(path, run) for path, run in reports if run.header["implementation"] == "cpu"]


def texts(root: Path, records: Records) -> Iterator[tuple[Path, str]]:
    gpus, cpus = list(records.reports()), cpu_runs(root)
    pages = {
        "README.md": {"speed": _headline([*gpus, *cpus]), "record": _what_has_run(records)},
        "docs/performance.md": {
            "runs": "\n\n".join(itertools.starmap(_run, [*gpus, *cpus])),
            "tables": _tables(records),
            "cost model": _cost_model(records),
        },
    }
    for page, parts in pages.items():
        text = (root / page).read_text(encoding="utf-8")
        for name, part in parts.items():
            opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
            before, _, after = re.split(f"{opening}|{closing}", text)
            text = f"{before}{opening}\n{part}\n{closing}{after}"
        yield Path(page), text


def _title(report: Report) -> str:
    return f"{report.machine}, {report.dtypes[0]}"


def _peers(report: Report) -> list[str]:
    return [peer for peer in report.peers if any(speedup(row, peer) for row in report.rows)]


def _of_class(report: Report, name: str) -> list[Row]:
    return [row for row in report.rows if class_of(row) == name and seconds(row)]


def _ratio(row: Row | None, peer: str, who: str = "jaxconv") -> str:
    ratio = row and speedup(row, peer, who)
    return "-" if not ratio else f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"


def _peer_title(report: Report, peer: str) -> str:
    name = "cuDNN" if report.header["implementation"] == "cuda" else peer
    return f"{name} in jax {report.header['environment']['jax']}" if peer == "lax" else name


def _headline(runs: Runs) -> str:
    models = [
        ["Unedited model", "Machine", "optimize vs lax", "patch vs lax", "vs the faster engine"]
    ]
    layers = [["Single layers on", "Peer", "Ordinary dense", "Where peers are weak"]]
    for _, report in runs:
        for row in _of_class(report, "model"):
            if name := _HEADLINE_MODELS.get(row["name"]):
                machine = f"{_title(report)}, jax {report.header['environment']['jax']}"
                lead = f"{ratio:.2f}" if (ratio := lead_over_engines(row)) else "-"
                ratios = [_ratio(row, "lax"), _ratio(row, "lax", "patch"), lead]
                models.append([f"{name}, {row['operation']}", machine, *ratios])
        for peer in _peers(report) if _of_class(report, ORDINARY) else ():
            spreads = [" / ".join(spread(_of_class(report, c), peer)) for c in (ORDINARY, WEAK)]
            layers += [[_title(report), _peer_title(report, peer), *spreads]] * (peer != "serial")
    return f"{markdown_table(models, 2)}\n\n{markdown_table(layers, 2)}"


def _what_has_run(records: Records) -> str:
    kernels, extension = fingerprints.of_kernels(), fingerprints.of_extension()
    titles = [f"jaxconv check, of {len(kernels)} kernels", "compute-sanitizer", "Files of tests"]
    table = [["Card", "Driver", "Commit", *titles, "Rows timed"]]
    for card in records.cards():
        own = [outcome for outcome in records.outcomes.values() if outcome.card == card]
        drivers, commits = (
            ", ".join(sorted({getattr(o, field) for o in own})) for field in ("driver", "commit")
        )
        files = {outcome.subject: extension for outcome in own if outcome.test == "suite"}
        subjects = {"check": kernels, "sanitizer": kernels, "suite": files}
        tallies = [record.tally(records.statuses(card, *pair)) or "-" for pair in subjects.items()]
        timed = [
            f"{len(report.rows)} of {len(listed_rows())} in {report.dtypes[0]}"
            for _, report in records.reports()
            if report.header["environment"]["device"] == card
        ]
        table.append([card, drivers, commits, *tallies, "; ".join(timed) or "-"])
    return markdown_table(table, len(table[0]))


def _run(path: Path, report: Report) -> str:
    header, environment = report.header, report.header["environment"]
    facts = [f"jax {environment['jax']}"]
    if header["implementation"] == "cuda" and (cudnn := environment.get("nvidia-cudnn-cu13")):
        facts.append(f"cuDNN {cudnn}")
    if "oneDNN" in _peers(report):
        facts.append(f"oneDNN through PyTorch {environment['torch']}")
    facts += [
        f"{title} {environment[name]}" for name, title in ENGINES.items() if environment.get(name)
    ]
    for field in ("driver", "commit"):
        if values := sorted({row["run"][field] for row in report.rows if "run" in row}):
            facts.append(f"{field} {', '.join(values)}")
    facts += [f"compiled in {header['jobs']} threads"] * (header["jobs"] > 1)
    facts.append(report.preamble()[-1])
    link, listed = f"{path.parent.name}/{path.stem}", escaped("; ".join(facts))
    tables = (report.optimized(), 1), (report.models(), 2), (report.engines(), 2)
    parts = [
        f"### {escaped(_title(report))}",
        f"[{len(report.rows)} of {len(listed_rows())} rows]({link}.json); {listed}.",
        _summary(report),
        *(markdown_table(table, texts) for table, texts in tables if table[1:]),
        f"![Speed-up by row]({link}.png)",
    ]
    return "\n\n".join(filter(None, parts))


def _summary(report: Report) -> str:
    views = {f"vs {peer}": (report, peer) for peer in _peers(report)}
    if report.has("sustained_seconds"):
        views["vs lax, sustained"] = (report.by("sustained_seconds"), "lax")
    table = [["Layers", "Rows", "Slower than lax", *views]]
    for name in CLASSES:
        if rows := _of_class(report, name):
            slower = sum((speedup(row, "lax") or 1) < 1 for row in rows)
            cells = [" / ".join(spread(_of_class(r, name), peer)) for r, peer in views.values()]
            table.append([name.capitalize(), str(len(rows)), str(slower), *cells])
    return markdown_table(table, 1) if table[1:] else ""


def _tables(records: Records) -> str:
    table = [["Default table", "Convolutions", "Left to XLA", "Ranked by a sweep"]]
    for card in records.cards():
        if entries := defaults.table(records, card):
            swept = entries.keys() & {row["key"] for row in records.sweep.get(card, {}).values()}
            counts = (len(entries), sum(tuned.use_xla for tuned in entries.values()), len(swept))
            table.append([card, *map(str, counts)])
    return markdown_table(table, 1)


def _cost_model(records: Records) -> str:
    table = [["Card", "Kernels", "Times on record", "Median error", "Worst"]]
    groups: dict[tuple[str, str], list[float]] = {}
    for found in cost_model.comparisons(records):
        kernels = "Hopper" if found.family.startswith("hopper") else "The others"
        groups.setdefault((found.card, kernels), []).append(found.error)
    for names, errors in sorted(groups.items()):
        figures = (f"{statistic(errors):.0%}" for statistic in (statistics.median, max))
        table.append([*names, str(len(errors)), *figures])
    return markdown_table(table, 2)
