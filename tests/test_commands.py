"""`jaxconv check` and `jaxconv bench`, as a user runs them."""

import importlib.metadata
import math
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxconv
from jaxconv import TilingScheme
from jaxconv.__main__ import main
from jaxconv._system.devices import cores
from jaxconv._tools import check, record
from jaxconv._tools.bench import ceilings, host, measure
from jaxconv._tools.bench.layers import OPERATIONS, custom_layer, shipped_layers
from jaxconv._tools.bench.measure import Request
from jaxconv._tools.bench.models import shipped_models
from jaxconv._tools.bench.report import Report, speedup
from jaxconv._tuning.benchmark import Benchmark, Runner, run_benchmarks
from jaxconv._tuning.candidates import Candidate

SMALL = ["--x", "2,12,12,8", "--w", "3,3,8,16"]


@pytest.fixture
def without_gpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")  # For the commands' child processes.


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(check, "isolated", lambda work: work(()))


@pytest.mark.slow
def test_check_passes_and_describes_the_machine(without_gpu):
    command = [sys.executable, "-P", "-m", "jaxconv", "check"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"jax: {jax.__version__}" in output
    assert "built in: CPU kernels" in output
    count = len(check.trials("cpu"))
    assert f"cpu: {count} of {count} checks passed" in output


def test_check_has_a_trial_for_every_scheme(simulator):
    found = check.trials("simulator")
    tried = {candidate.tiling.name for _, candidate in found}
    assert tried == {scheme.name for scheme in TilingScheme.compiled()}
    found += check.trials("cpu")
    assert len(set(map(check._name, found))) == len(found)  # Of two with one name, only one runs.


def test_check_says_what_is_on_record_and_starts_with_what_is_not(simulator, monkeypatch):
    sources = record.built_kernels()
    new = [symbol for symbol in sources if "grouped_weight" in symbol]
    where = ("600.1", "abc", "2030")
    outcomes = [
        record.Outcome("Test GPU", "check", symbol, source, True, *where)
        for symbol, source in (sources | {new[0]: "older"}).items()
        if symbol != new[1]
    ]
    monkeypatch.setattr(record, "load", lambda: outcomes)
    mine, theirs = record.summary("Another GPU")
    assert mine.endswith(f"on Another GPU: {len(sources)} never ran")
    tally = f"{len(sources) - 2} passed; 1 passed, but changed since; 1 never ran"
    assert theirs.endswith(f"on Test GPU (driver 600.1): {tally}")

    statuses = record.statuses(outcomes, "Test GPU", "check", sources)
    ordered = check.untested_first(check.trials("simulator"), statuses)
    assert list(dict.fromkeys(c.plan["symbol"] for _, c in ordered))[:2] == [new[1], new[0]]


def test_check_reports_a_wrong_kernel_with_advice(in_process, monkeypatch, capsys):
    class OffByOne(Candidate):
        def function(self, run, convolution):
            right = super().function(run, convolution)
            return lambda *operands: right(*operands).at[0, 1, 2, 3].set(0.5)

    (first, _), second = check.trials("cpu")[:2]
    monkeypatch.setattr(check, "trials", lambda name: [(first, OffByOne(name)), second])
    assert main(["check", "--implementation", "cpu"]) == 1
    output = capsys.readouterr().out
    assert "values are wrong, from (0, 1, 2, 3)" in output
    assert "cpu: 1 of 2 checks passed" in output
    assert "JAXCONV_IMPLEMENTATION=xla" in output


@pytest.mark.skipif(os.path.exists("/proc/driver/nvidia"), reason="there is a driver")
def test_check_says_when_there_is_no_driver(in_process, simulator, capsys):
    assert main(["check", "--implementation", "cuda"]) == 1
    assert "driver" in capsys.readouterr().out.split("FAILED cuda")[1]


def test_bench_measures_a_shape_and_shows_it_again_from_its_file(without_gpu, tmp_path, capsys):
    data, page, chart = (tmp_path / name for name in ("run.json", "run.md", "run.svg"))
    assert main(["bench", *SMALL, "--stride", "2", "--json", str(data)]) == 0
    printed = capsys.readouterr().out
    report = Report.load(data)
    assert [row["operation"] for row in report.rows] == list(OPERATIONS)
    for row in report.rows:
        assert row["flops"] == 2 * (2 * 6 * 6) * (3 * 3 * 8) * 16
        assert row["bytes"] == 4 * (2 * 12 * 12 * 8 + 3 * 3 * 8 * 16 + 2 * 6 * 6 * 16)
        assert row["results"]["jaxconv"]["difference"] < 1e-5
        assert report.roofline_share(row) > 0
        assert report.line(row) in printed
        assert ("vs serial" in printed) == bool(speedup(row, "serial")) == (cores() > 1)

    assert main(["bench", "--load", str(data), "--markdown", str(page), "--chart", str(chart)]) == 0
    assert "| custom | backward_weight | float32 |" in page.read_text(encoding="utf-8")
    assert "speed-up over lax" in chart.read_text(encoding="utf-8")

    capsys.readouterr()
    assert main(["bench", "--load", str(data), "--best"]) == 0
    printed = capsys.readouterr().out
    for row in report.rows:
        ours = row["results"]["jaxconv"]
        assert 0 < ours["best_seconds"] <= ours["seconds"]
        assert f" {ours['best_seconds'] * 1e6:.1f} " in printed
    assert main(["bench", "--load", str(data), "--sustained"]) == 0
    assert f" {ours['sustained_seconds'] * 1e6:.1f} " in capsys.readouterr().out


def test_the_host_cost_is_timed_without_launching_anything(simulator, monkeypatch, capsys):
    monkeypatch.setattr(host, "shipped_layers", lambda gpu_sized: shipped_layers(gpu_sized)[::16])
    simulator.reset_counters()
    host.main()
    assert "Later calls: median" in capsys.readouterr().out
    assert not simulator.counters()["launches"]


def test_the_report_takes_the_faster_lax_and_owns_up_to_failures():
    def row(name, **times):
        results = {
            who: {"seconds": s, "failure": None if s else "broke", "clock": "device", "kernels": {}}
            for who, s in times.items()
        }
        sizes = {"flops": 8e9, "bytes": 1e6, "dtype": "bfloat16"}
        return {"name": name, "kind": "3d", "operation": "forward", **sizes, "results": results}

    header = {"rivals": ["jaxconv", "lax", "lax_nhwc"], "implementation": "cuda", "planned_rows": 4}
    report = Report(
        {**header, "flops_per_second": {"bfloat16": 8e14}, "bytes_per_second": 3e12},
        [
            row("a", jaxconv=20e-6, lax=500e-6, lax_nhwc=160e-6),
            row("b", jaxconv=20e-6, lax=10e-6, lax_nhwc=None),
            row("c", jaxconv=None, lax=10e-6),
        ],
    )
    assert report.cells(report.rows[0])[3:] == ["20.0", "400", "50%", "160.0", "8.00"]
    assert report.summary()[-1] == ["bfloat16", "all", "2", "2.00", "4.25", "0.50"]
    assert "c forward bfloat16: jaxconv failed: broke" in report.notes()
    assert "1 rows are missing" in report.notes()[-1]
    assert not report.succeeded


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet51"], "nothing is called 'resnet51'"),
        (["--x", "2,12,12,8"], "needs both shapes"),
        (["--x", "2,8,12,12", "--w", "3,3,8,16"], "12 channels of --x"),
        (["--x", "2,12,8", "--w", "3,3,8,16"], "same 1 to 3 spatial axes"),
        ([*SMALL, "--stride", "1,1,1"], "--stride has 3 values"),
        ([*SMALL, "--padding", "FULL"], "--padding FULL"),
        ([*SMALL, "--padding", "VALID", "--dilation", "9"], "output is empty"),
        ([*SMALL, "--json", "no/such/folder/run.json"], "folder that exists"),
        ([*SMALL, "--chart", "run.txt"], "must end in"),
        ([*SMALL, "--best"], "then --load FILE"),
        (["--load", __file__], "is not a file that"),
        ([*SMALL, "--implementation", "cuda"], "does not run on JAX's device"),
    ],
)
def test_bench_refuses_bad_input_clearly(without_gpu, capsys, arguments, message):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_bench_does_not_blame_us_where_lax_is_wrong(without_gpu):
    shape = ["--x", "2,11,4", "--w", "3,4,8", "--padding", "4:1", "--input-dilation", "2"]
    assert main(["bench", *shape, "--operation", "backward_data"]) == 0


def test_names_select_layers_kinds_and_models():
    def names(*patterns):
        return [work.name for work in Request(patterns).workloads(gpu_sized=False)]

    assert len(names("layer")) == len(shipped_layers(True)) == 33
    assert names() == names("layer") + names("model")
    assert names("grouped", "whisper_*2") == [
        "whisper_conv2",
        "resnext50_g32",
        "wav2vec2_positions",
    ]


def test_a_transposed_layer_is_not_credited_with_its_zeros():
    layer = custom_layer((2, 5, 8), (4, 8, 16), (1,), "SAME", (1,), (2,), 1)
    assert layer.y == (2, 10, 16)
    assert layer.flops == 2 * (2 * 5) * math.prod(layer.w)


@pytest.mark.parametrize("model", shipped_models(False), ids=lambda m: f"{m.name}-{m.operation}")
def test_every_convolution_of_a_model_is_ours(model):
    specs = jax.tree.map(
        lambda r: jax.ShapeDtypeStruct(r.shape, r.dtype), model.operands("float32")
    )
    ways = model.functions("cpu")
    ours, theirs, bare = (jaxconv.explain(ways[way], *specs) for way in ("jaxconv", "lax", "bare"))
    assert [row.implementation for row in ours] == ["cpu"] * len(theirs)
    assert len(bare) == len(ours)
    if model.name == "resnet50":
        assert len(ours) == (3 * 53 - 1 if model.operation == "training" else 53)
        assert sum(np.prod(p.shape) for p in specs[0]) == pytest.approx(25.5e6, rel=0.01)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="oneDNN is the peer on CPUs")
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    "layer",
    [
        custom_layer((2, 9, 8), (4, 2, 8), (2,), "3:0", (1,), (1,), 4),
        custom_layer((2, 5, 6, 8), (4, 3, 8, 4), (1,), "2,1:2", (1,), (2,), 1),
        custom_layer((1, 4, 5, 6, 8), (3, 3, 3, 8, 4), (1,), "2:0,1,1", (1,), (1,), 1),
    ],
    ids=["causal", "transposed", "small_3d"],
)
def test_onednn_computes_the_same_layer(layer, operation):
    pytest.importorskip("torch")
    from jaxconv._tools.bench.onednn import OneDnn

    f = layer.function(operation, jax.lax.conv_general_dilated)
    runners = {
        "lax": Runner(f),
        "it": OneDnn(f, layer=layer, operation=operation, dtype="float32"),
    }
    [(_, results)] = run_benchmarks(
        [Benchmark("", layer.operands(operation, "float32"), runners, 1e-5)]
    )
    assert results["it"].seconds, results["it"].failure


def test_the_version_and_the_list_need_no_measuring(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"jaxconv {importlib.metadata.version('jaxconv')}\n"
    assert main(["bench", "--list"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1 + 33 + 15
    assert main(["bench", "--list", "Mamba_*", "--dtype", "Float32"]) == 0
    listed = capsys.readouterr().out.splitlines()[1].split()
    assert listed == ["mamba_causal", "depthwise", "8,2048,1536", "1,2048,1536", "4,1,1536"]


def test_on_a_gpu_lax_runs_with_and_without_its_fusion(monkeypatch):
    assert measure._xla_knows("xla_gpu_force_conv_nhwc")
    assert not measure._xla_knows("xla_gpu_no_such_option")
    monkeypatch.setattr(measure, "on_gpu", lambda: True)
    monkeypatch.setattr(measure, "_xla_knows", lambda option: True)
    runners = measure._lax_runners(abs)
    assert [e.compiler_options[measure._FUSION] for e in runners.values()] == [False, True]
    results = {name: {"seconds": 3.0 - index} for index, name in enumerate(runners)}
    assert speedup({"results": results | {"jaxconv": {"seconds": 1.0}}}, "lax") == 2


def test_the_bandwidth_is_that_of_the_fastest_pass(monkeypatch):
    times = {"copy": 0.5, "negation": 1.0, "row sums": None}
    monkeypatch.setattr(ceilings, "on_gpu", lambda: True)
    monkeypatch.setattr(ceilings, "_seconds", lambda name, *rest: times[name])
    assert ceilings.bytes_per_second() == 2 * (512 << 20) / 0.5
