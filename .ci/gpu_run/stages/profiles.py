"""Reads the hardware's counters for the layers that lose to XLA, the worst first."""

import csv
import sys
from collections.abc import Iterator

from gpu_run.defaults import timed_layers
from gpu_run.journal import Finding
from gpu_run.run import Run
from jaxconv._selection.cache import entries_of_kind
from jaxconv._tools import record
from jaxconv._tools.bench.report import label, speedup

_MOST = 8
_SECTIONS = ("SpeedOfLight", "ComputeWorkloadAnalysis", "MemoryWorkloadAnalysis", "SchedulerStats")
_NCU = ["ncu", "--clock-control", "none", "--kernel-name", "regex:jaxconv_", "--csv"]
_NCU += [word for section in (*_SECTIONS, "WarpStateStats") for word in ("--section", section)]


def metrics(output: str) -> dict[str, dict[str, str]]:
    """Each kernel's, from ncu's CSV, which comes mixed with its messages."""
    found: dict[str, dict[str, str]] = {}
    for row in csv.DictReader(line for line in output.splitlines() if line.startswith('"')):
        if name := row.get("Metric Name"):
            value = f"{row['Metric Value']} {row['Metric Unit']}".strip()
            found.setdefault(row["Kernel Name"], {})[name] = value
    return found


def profiles(run: Run) -> Iterator[Finding]:
    # Where this card has no timing yet, another's stands in.
    cards = [run.card] if run.is_rehearsal else [*run.records.cards(), run.card]
    timed = {key: row for card in cards for key, row in timed_layers(run.records, card).items()}
    ratios = {key: speedup(row, "lax") or 1 for key, row in timed.items()}
    done, sources = run.records.profiles.get(run.card, {}), record.built_kernels()

    for key in sorted((key for key in timed if ratios[key] < 1), key=ratios.__getitem__)[:_MOST]:
        name, tuned = label(timed[key]), entries_of_kind(run.card).get(key)
        earlier = done.get(name)
        is_current = (
            earlier
            and (earlier["kernels"] or run.is_rehearsal)
            and earlier["tuned"] == (tuned and [tuned.scheme, tuned.split_k])
            and earlier["sources"].items() <= sources.items()
        )
        if is_current or ("profiles", name) in run.attempted:
            continue
        launch = [sys.executable, "-m", "gpu_run.launch", "convolution", run.implementation, key]
        output, failure = run.execute(launch if run.is_rehearsal else [*_NCU, *launch], 120)
        kernels = metrics(output)
        if not (kernels or failure or run.is_rehearsal):
            failure = f"ncu gave no counters: {output[-300:]}"
        row = {
            "label": name,
            "tuned": tuned and [tuned.scheme, tuned.split_k],
            "sources": {symbol: sources.get(symbol) for symbol in kernels},
            "kernels": kernels,
        }
        yield Finding("profiles", name, row, failure)
