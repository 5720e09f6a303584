"""ONNX Runtime and OpenVINO as peers of the whole models."""

import dataclasses
import importlib.util
import subprocess
import sys

import pytest

from jaxconv._tools.bench.engines import installed_engines
from jaxconv._tools.bench.measure import Request, Task
from jaxconv._tools.bench.models import shipped_models
from jaxconv._tools.bench.report import ENGINES, Report
from jaxconv._tuning import timing
from jaxconv._tuning.benchmark import run_benchmarks
from jaxconv._tuning.timing import TimingBudget

DEPLOYED = {model.name: model for model in shipped_models(False) if model.is_deployable}
needs_engines = pytest.mark.skipif(
    installed_engines().keys() != ENGINES.keys(), reason="pip install --group engines"
)


def benchmark_of(name, dtype="float32"):
    small = (1, 2, 3, 4) if name == "sd_vae_decoder" else (1, 38, 32, 3)
    model = dataclasses.replace(DEPLOYED[name], x=small)
    return Task(model, "inference", dtype, Request(implementation="cpu")).benchmark


@needs_engines
@pytest.mark.parametrize("name", DEPLOYED)
def test_the_engines_compute_the_same_model_in_float32(name):
    whole = benchmark_of(name)
    runners = {who: whole.runners[who] for who in ("lax", *ENGINES)}
    strict = dataclasses.replace(whole, runners=runners, tolerance=1e-4)  # bfloat16 would miss it.
    [(_, results)] = run_benchmarks([strict], budget=TimingBudget(host_rounds=1))
    assert {who: result.failure for who, result in results.items()} == dict.fromkeys(runners)


def test_constant_weights_are_those_that_the_others_get_as_arguments(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    whole = benchmark_of("resnet18")
    assert not whole.runners.keys() & ENGINES
    runners = {who: whole.runners[who] for who in ("jaxconv", "constants")}
    [(_, results)] = run_benchmarks(
        [dataclasses.replace(whole, runners=runners)], budget=TimingBudget(host_rounds=1)
    )
    assert results["constants"].difference < 1e-5


@needs_engines
def test_openvino_is_imported_without_its_telemetry():
    program = (
        "import sys; from jaxconv._tools.bench import engines; engines._import_openvino().Core();"
        "print([name for name in sys.modules if 'telemetry' in name or 'tools.ovc' in name])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr


def test_the_engines_are_peers_only_in_float32_and_at_batch_1():
    assert {model.x[0] for model in DEPLOYED.values()} == {1}
    assert not benchmark_of("resnet18", "bfloat16").runners.keys() & ENGINES


def test_the_report_takes_the_faster_engine_and_names_an_absent_one():
    def row(name, **times):
        results = {who: {"seconds": s, "failure": None, "clock": ""} for who, s in times.items()}
        return {"name": name, "kind": "model", "dtype": "float32", "results": results}

    rows = [
        row("a", jaxconv=4e-3, constants=2e-3, onnxruntime=8e-3, openvino=9e-3),
        row("b", jaxconv=4e-3, constants=2e-3, onnxruntime=2e-3),
    ]
    report = Report({"planned_rows": 2, "implementation": "cpu"}, rows)
    assert report.engines()[1] == ["a", "float32", "2.00", "8.00", "9.00", "4.00", "2.00"]
    assert report.engines()[-1][-2:] == ["2.00 / 2.50 / 1.00", "1.00 / 1.25 / 0.50"]
    assert report.notes() == ["OpenVINO was not measured. It needs: pip install onnx openvino"]


def test_a_turn_waits_until_the_threads_of_the_last_have_stopped(monkeypatch):
    naps = []
    monkeypatch.setattr(timing.time, "sleep", naps.append)
    monkeypatch.setattr(timing.time, "process_time", lambda: sum(naps[:5]))  # Busy for five naps.
    timing._wait_for_idle_threads()
    assert len(naps) == 6
