"""The benchmark's random layers."""

import dataclasses
import math

import pytest

from jaxconv.__main__ import main
from jaxconv._tools.bench import command, measure
from jaxconv._tools.bench.measure import Request
from jaxconv._tools.bench.random_layers import random_layers
from jaxconv._tools.bench.report import Report
from jaxconv._tuning.benchmark import Measurement

LAYERS = random_layers(0)


def test_a_seed_gives_the_same_layers_and_another_gives_others():
    assert random_layers(0) == LAYERS
    assert not set(LAYERS) & set(random_layers(1))


@pytest.mark.parametrize(
    "is_odd",
    [
        lambda layer: layer.rank == 3,
        lambda layer: layer.transposed,
        lambda layer: max(layer.stride) >= 8,
        lambda layer: max(layer.rhs_dilation) > 1,
        lambda layer: layer.groups > 1 and layer.w[-2] == 1,
        lambda layer: layer.x[-1] <= 3 and layer.w[-1] <= 3,
        lambda layer: math.prod(layer.w[:-2]) > 200,
        lambda layer: max(layer.x[1:-1]) > 10_000,
        lambda layer: math.prod(layer.y[:-1]) <= 4,
    ],
)
def test_odd_layers_are_among_them(is_odd):
    assert sum(map(is_odd, LAYERS)) >= 5


def test_they_run_only_when_they_are_named():
    def kinds(*patterns):
        return {work.kind for work in Request(patterns).workloads(gpu_sized=False)}

    assert "random" not in kinds() | kinds("*")
    assert kinds("random") == kinds("random_1?") == {"random"}


def test_the_arguments_of_a_layer_describe_it_again(monkeypatch):
    asked = []
    monkeypatch.setattr(command, "_list", asked.append)
    for layer in LAYERS[:30]:
        assert main(["bench", "--list", *layer.arguments().split()]) == 0
        assert dataclasses.replace(asked[-1].custom, name=layer.name, kind="random") == layer


def test_a_run_says_what_ran_and_lists_the_slowest(monkeypatch, tmp_path, capsys, on_cpu):
    monkeypatch.setattr(command, "isolated", lambda work: work(()))
    monkeypatch.setattr(measure.ceilings, "bytes_per_second", lambda: 1e10)
    path = tmp_path / "run.json"
    assert main(["bench", "random_1", "--seed", "3", "--json", str(path)]) == 0
    report = Report.load(path)
    assert report.header["seed"] == 3
    assert [sorted(row["results"]) for row in report.rows] == [["jaxconv", "lax"]] * 3
    assert all(row["runs"] for row in report.rows)
    assert capsys.readouterr().out.count(random_layers(3)[1].arguments()) == 3

    for row, ratio in zip(report.rows, (2, 0.5, 0.9), strict=True):
        row["results"]["lax"]["seconds"] = ratio * row["results"]["jaxconv"]["seconds"]
    assert report.cliffs() == [report.rows[1]]
    assert [cells[-1] for cells in report.slowest()[1:]] == ["0.50", "0.90", "2.00"]


def test_a_row_that_looks_slow_is_timed_again(monkeypatch, on_cpu):
    ours = iter([2.0, 1.5, 0.5])

    def run_benchmarks(benchmarks, jobs, budget):
        for one in benchmarks:
            yield one.name, {"lax": Measurement(1.0), "jaxconv": Measurement(next(ours))}

    monkeypatch.setattr(measure, "run_benchmarks", run_benchmarks)
    request = Request(["random_[12]"], operations=["forward"]).resolved()
    rows = measure.time_tasks(measure.tasks_of(request, request.workloads(gpu_sized=False)), 1)
    assert [row["results"]["jaxconv"]["seconds"] for _, row in rows] == [1.5, 0.5]


def test_an_operation_of_the_models_leaves_the_layers_be():
    request = Request(["resnet18", "mamba_causal"], dtypes=["float32"], operations=["training"])
    tasks = measure.tasks_of(request, request.workloads(gpu_sized=False))
    assert [task.operation for task in tasks] == [*measure.OPERATIONS, "training"]
