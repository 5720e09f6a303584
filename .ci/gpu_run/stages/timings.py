"""Times the benchmark's rows against XLA."""

from collections.abc import Callable, Iterator

from gpu_run.journal import NOTE, Finding
from gpu_run.run import Run
from jaxconv._core.tensors import QUANTISED
from jaxconv._tools.bench.measure import Request, Task, header_for, tasks_of, time_tasks
from jaxconv._tools.bench.report import seconds

_AGAIN = " started again"
_FP8 = "float8_e4m3fn"


def timings(run: Run) -> Iterator[Finding]:
    """The layers and whole models that no card has timed, in bfloat16."""
    timed = {name for rows in run.records.timings.values() for name in rows}
    timed |= {name for kind, name in run.attempted if kind == "timings"}
    # A model that outlasts whole runs must not hold up the later stages.
    timed |= {name.removesuffix(_AGAIN) for _, name in run.attempted if name.endswith(_AGAIN)}
    return _time(run, "bfloat16", lambda task: task.name not in timed)


def retimings(run: Run) -> Iterator[Finding]:
    """The rows that this card has not timed with today's plans and kernels, in every type."""

    def is_wanted(task: Task) -> bool:
        if task.dtype == _FP8 and task.work.kind != "wide":
            return False
        if task.dtype in QUANTISED and not task.row["plans"]:  # Only Hopper has fp8.
            return False
        row = run.records.timings.get(run.card, {}).get(task.name)
        if row and seconds(row):
            return row["plans"] != task.row["plans"]
        return ("timings", task.name) not in run.attempted

    timed_here = run.records.timings.get(run.card, {}).keys()
    for dtype in ("bfloat16", "int8", _FP8, "float32"):
        yield from _time(run, dtype, is_wanted, lambda task: task.name in timed_here)


def _time(
    run: Run,
    dtype: str,
    is_wanted: Callable[[Task], bool],
    is_later: Callable[[Task], bool] = lambda task: False,
) -> Iterator[Finding]:
    request = Request(dtypes=[dtype], implementation=run.implementation, jobs=run.jobs).resolved()
    every = tasks_of(request, [*run.layers(), *run.models()])
    if not (tasks := sorted(filter(is_wanted, every), key=is_later)):
        return
    if ("headers", dtype) not in run.attempted:
        header = header_for(request, tasks)
        header["environment"]["device"] = run.card
        yield Finding("headers", dtype, header)
    yield from _results(run, [task for task in tasks if task.work.kind != "model"])
    # cuDNN tunes a model for minutes, so each goes alone, the smallest first.
    models = [task for task in tasks if task.work.kind == "model"]
    for task in sorted(models, key=lambda task: len(task.row["plans"])):
        first = f"{task.name} started"
        yield Finding(NOTE, task.name + _AGAIN if (NOTE, first) in run.attempted else first, {})
        yield from _results(run, [task])


def _results(run: Run, tasks: list[Task]) -> Iterator[Finding]:
    for name, row in time_tasks(tasks, run.jobs):
        ours = row["results"]["jaxconv"]
        yield run.timed(Finding("timings", name, row, ours["failure"]), [ours["clock"]])
