"""Times every legal scheme and XLA on the benchmark's layers: python -m jaxconv._bench.sweep

Writes sweep.json, with each time beside the cost model's estimate, and the default table for this
card, which belongs in jaxconv/_tuning/tables.
"""

import argparse
import collections
import functools
import json
import statistics
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import jaxconv
from jaxconv._bench.command import add_workload_arguments, request_from
from jaxconv._bench.layers import Layer
from jaxconv._bench.measure import HEADER, Request
from jaxconv._convolution import Convolution
from jaxconv._environment import describe_environment
from jaxconv._tuning import cache
from jaxconv._tuning.candidates import XLA, candidates, contest_of, verdict
from jaxconv._tuning.contest import hold
from jaxconv._tuning.isolation import isolated
from jaxconv._tuning.timing import on_gpu

Row = dict[str, Any]


def _convolutions(request: Request) -> Iterator[tuple[str, Convolution]]:
    layers = [work for work in request.workloads(on_gpu()) if isinstance(work, Layer)]
    for dtype in request.dtypes:
        for layer in layers:
            for operation in request.operations:
                yield f"{layer.name} {operation} {dtype}", layer.convolution(operation, dtype)


def measure(request: Request, done: Collection[str]) -> Iterator[tuple[str, Row]]:
    request = request.resolved()
    if HEADER not in done:
        yield HEADER, describe_environment()
    convolutions = {name: c for name, c in _convolutions(request) if name not in done}
    ours = {name: candidates(c, str(request.implementation)) for name, c in convolutions.items()}
    contests = (contest_of(name, c, ours[name]) for name, c in convolutions.items())
    for name, results in hold(contests, request.jobs):
        tuned = verdict(ours[name], results)
        row = {
            "name": name,
            "key": cache.key_of(convolutions[name].problem_arguments()),
            "tuned": tuned and vars(tuned),
            XLA: vars(results[XLA]),
            "candidates": [
                {"name": c.name, **c.plan, "estimate": c.plan.get("seconds")}
                | vars(results[c.name])
                for c in ours[name]
            ],
        }
        yield name, row


def _timed(row: Row) -> list[Row]:
    """In the cost model's order."""
    return [candidate for candidate in row["candidates"] if candidate["seconds"]]


def _best(row: Row) -> Row:
    return min(_timed(row), key=lambda candidate: candidate["seconds"])


def _regret(row: Row) -> float:
    return _timed(row)[0]["seconds"] / _best(row)["seconds"]


def _failures(row: Row) -> list[str]:
    entrants = [{"name": XLA, **row[XLA]}, *row["candidates"]]
    failures = [f"{e['name']}: {e['failure']}" for e in entrants if e["failure"]]
    return failures if row["candidates"] else [*failures, "no kernel takes it"]


def _describe(row: Row) -> str:
    line = f"{row['name']:44}"
    if _timed(row):
        best = _best(row)
        line += f"{best['seconds'] * 1e6:9.1f} µs {row[XLA]['seconds'] / best['seconds']:6.2f}x XLA"
        line += f"  cost model {_regret(row) - 1:+5.0%}  {best['name']}"
    return "\n    FAILED ".join([line, *_failures(row)])


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    if timed := [row for row in rows if _timed(row)]:
        mean = statistics.geometric_mean
        speedup = mean(row[XLA]["seconds"] / _best(row)["seconds"] for row in timed)
        yield f"Over {len(timed)} rows, the best scheme runs at {speedup:.2f} times XLA's speed."
        yield f"The cost model's choice takes {mean(map(_regret, timed)):.2f} times as long."
        wins = collections.Counter(_best(row).get("scheme") for row in timed)
        idle = [s.name for s in jaxconv.TilingScheme.compiled() if s.name not in wins]
        yield f"Never the best: {', '.join(idle) or 'none'}"
    yield f"{sum(len(_failures(row)) for row in rows)} failures"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxconv._bench.sweep", description=__doc__)
    add_workload_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for key, value in isolated(functools.partial(measure, request_from(options))):
        if key == HEADER:
            environment, device = value, value["device"]
            continue
        rows.append(value)
        print(_describe(value), flush=True)
        # Both files are kept up to date, so that an interrupted run keeps what it has.
        everything = json.dumps({"environment": environment, "rows": rows})
        cache.replace_file(options.out / "sweep.json", everything)
        if value["tuned"]:
            winner = {value["key"]: cache.Tuned(**value["tuned"])}
            cache.store(options.out / cache.file_name(device), device, winner)
    print(*_summary(rows), sep="\n")
    return int(any(map(_failures, rows)))


if __name__ == "__main__":
    sys.exit(main())
