"""Checks jaxconv against lax, then times both, on layers and models or on a shape of yours."""

import argparse
import functools
import importlib.util
import itertools
import sys
from pathlib import Path
from typing import Any

from jaxconv._core.tensors import QUANTISED
from jaxconv._selection.support import KERNEL_DTYPES
from jaxconv._system.settings import keyword
from jaxconv._tools.bench.layers import OPERATIONS, Layer, custom_layer
from jaxconv._tools.bench.measure import HEADER, Request, measure
from jaxconv._tools.bench.models import MODES
from jaxconv._tools.bench.report import Report
from jaxconv._tuning.isolation import isolated

_CHART_SUFFIXES = (".svg", ".png", ".pdf")


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(_positive, text.split(",")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", type=keyword, metavar="NAME", help="a layer or model, a pattern such "
        "as 'sd_*', or a kind such as depthwise, layer, model or random (default: all but "
        "random)")  # fmt: skip
    add("--seed", type=int, default=0, metavar="N", help="of the random layers (default: 0)")
    add("--list", action="store_true", help="show what the names stand for, and measure nothing")
    add("--dtype", action="append", type=keyword, choices=[*KERNEL_DTYPES, *QUANTISED], default=[],
        help="may be repeated (default: bfloat16 on a GPU, float32 on a CPU); the 8-bit types "
        "have only the layers' forward rows")  # fmt: skip
    add("--precision", type=keyword, choices=["highest"],
        help="of float32 on both sides (default: JAX's)")  # fmt: skip
    add("--operation", action="append", type=keyword, choices=[*OPERATIONS, *MODES], default=[],
        help="of the layers or of the models; may be repeated (default: all of each)")  # fmt: skip
    add("--implementation", type=keyword, choices=["cuda", "cpu", "simulator"],
        help="(default: the device's)")  # fmt: skip
    add("--jobs", type=_positive, default=1, metavar="N",
        help="compile in N threads: quicker, but they can disturb cuDNN's autotuning")  # fmt: skip

    add = parser.add_argument_group("a layer of your own").add_argument
    add("--x", type=_sizes, metavar="N,*SPATIAL,C")
    add("--w", type=_sizes, metavar="*KERNEL,C/GROUPS,K")
    add("--stride", type=_sizes, metavar="SIZES")
    add(
        "--padding", type=str.strip, help="SAME (the default), VALID, or sizes such as 1 or 2:0,1:1"
    )
    add("--dilation", type=_sizes, metavar="SIZES")
    add("--input-dilation", type=_sizes, metavar="SIZES", help="the stride of a transposed layer")
    add("--groups", type=_positive, metavar="N")

    add = parser.add_argument_group("files").add_argument
    add("--json", type=Path, metavar="FILE", help="write every measurement")
    add("--markdown", type=Path, metavar="FILE", help="write the tables")
    add("--chart", type=Path, metavar="FILE", help=f"draw to {', '.join(_CHART_SUFFIXES)}")
    add("--load", type=Path, metavar="FILE", help="show an earlier --json instead of measuring")

    add = parser.add_mutually_exclusive_group().add_argument
    add("--sustained", action="store_true", help="with --load: show each side's time in a stream "
        "of calls, instead of its median call")  # fmt: skip
    add("--best", action="store_true", help="with --load, on a CPU: show each side's fastest call "
        "instead of its median, which says more on a noisy machine")  # fmt: skip


def request_from(options: argparse.Namespace) -> Request:
    defaults: dict[str, Any] = {
        "stride": (1,),
        "padding": "SAME",
        "dilation": (1,),
        "input_dilation": (1,),
        "groups": 1,
    }
    given = {name: value for name in ("x", "w", *defaults) if (value := getattr(options, name))}
    if given and not (options.x and options.w):
        raise ValueError("a layer of your own needs both shapes: --x 8,56,56,64 --w 3,3,64,64")
    request = Request(
        patterns=options.names,
        custom=custom_layer(**defaults | given) if given else None,
        dtypes=options.dtype,
        operations=options.operation,
        implementation=options.implementation,
        jobs=options.jobs,
        seed=options.seed,
        precision=options.precision,
    )
    request.workloads(gpu_sized=False)  # Refuses a misspelt name at once.
    return request


def _refuse_overwriting(options: argparse.Namespace) -> None:
    paths = {f: p for f in ("load", "json", "markdown", "chart") if (p := getattr(options, f))}
    for (flag, path), (other, twin) in itertools.combinations(paths.items(), 2):
        both_exist = path.exists() and twin.exists()
        is_same = path.samefile(twin) if both_exist else path.resolve() == twin.resolve()
        if is_same and (flag, other) != ("load", "json"):  # That writes back what it read.
            raise ValueError(f"--{other} {twin} would overwrite --{flag} {path}; name another file")


def _check_outputs(options: argparse.Namespace) -> None:
    """Fails now rather than after minutes of measuring."""
    for flag in ("json", "markdown", "chart"):
        path = getattr(options, flag)
        if path and not (path.is_file() if path.exists() else path.parent.is_dir()):
            raise ValueError(f"--{flag} {path} must name a file in a folder that exists")
    _refuse_overwriting(options)
    if options.chart and options.chart.suffix.lower() not in _CHART_SUFFIXES:
        raise ValueError(f"--chart {options.chart} must end in {', '.join(_CHART_SUFFIXES)}")
    if options.chart and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--chart needs matplotlib: pip install matplotlib")


def _measure_aloud(request: Request, json_file: Path | None) -> Report:
    print("Measuring the device's ceilings, then each row in turn.", file=sys.stderr, flush=True)
    for key, value in isolated(functools.partial(measure, request)):
        if key == HEADER:
            report = Report(value)
            print(*report.preamble(), "", f"{'':7} {report.line()}", sep="\n", flush=True)
            continue
        report.rows.append(value)
        progress = f"{len(report.rows)}/{report.header['planned_rows']}"
        print(f"{progress:7} {report.line(value)}", flush=True)
        if json_file:  # After every row, so that an interrupted run keeps what it has.
            report.save(json_file)
    return report


def _list(request: Request) -> None:
    print(f"{'name':18} {'kind':10} {'x on a GPU':21} {'x on a CPU':19} w")
    for large, small in zip(request.workloads(True), request.workloads(False), strict=True):
        shapes = [",".join(map(str, x)) for x in (large.x, small.x)]
        rest = ",".join(map(str, large.w)) if isinstance(large, Layer) else f"({large.operation})"
        print(f"{large.name:18} {large.kind:10} {shapes[0]:21} {shapes[1]:19} {rest}")


def run(options: argparse.Namespace) -> int:
    if options.list:
        _list(request_from(options))
        return 0
    _check_outputs(options)
    view = "best" if options.best else "sustained" if options.sustained else None
    if options.load:
        report = Report.load(options.load)
        if options.sustained and not report.has("sustained_seconds"):
            raise ValueError(f"{options.load} has no sustained times; measure again")
        if options.json:
            report.save(options.json)
        report = report.by(f"{view}_seconds") if view else report
        print(*report.preamble(), "", report.line(), *map(report.line, report.rows), sep="\n")
    elif view:
        raise ValueError(
            f"--{view} shows an earlier run: measure with --json FILE, then --load FILE"
        )
    else:
        report = _measure_aloud(request_from(options), options.json)
    print("", *report.ending(), sep="\n")
    if options.markdown:
        options.markdown.write_text(report.markdown(), encoding="utf-8")
    if options.chart:
        from jaxconv._tools.bench.chart import draw

        draw(report, options.chart)
    return 0 if report.succeeded else 1
