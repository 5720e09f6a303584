"""`jaxconv bench` in 8 bits, and in float32 at the highest precision."""

import dataclasses

import jax
import pytest

from jaxconv import _native
from jaxconv._tools.bench import measure
from jaxconv._tools.bench.layers import custom_layer
from jaxconv._tools.bench.measure import Request, Task
from jaxconv._tools.bench.report import Report, speedup
from jaxconv._tuning.benchmark import run_benchmarks
from jaxconv._tuning.timing import TimingBudget


def small_layer(rank=2, stride=1, input_dilation=1, groups=1):
    x, w = (2, *[6] * rank, 8), (*[3] * rank, 8 // groups, 16)
    return custom_layer(x, w, (stride,), "SAME", (1,), (input_dilation,), groups)


@pytest.mark.parametrize(
    "geometry",
    [{"stride": 2, "groups": 2}, {"rank": 1}, {"rank": 3}, {"input_dilation": 2}],
    ids=str,
)
def test_an_int8_row_is_exact_on_every_side_and_has_our_float32_beside_it(
    geometry, on_cpu, tmp_path
):
    task = Task(small_layer(**geometry), "forward", "int8", Request(implementation="cpu"))
    runners = dict(task.benchmark.runners)
    if "avx_vnni" not in _native.cpu.instruction_sets():
        runners.pop("onednn", None)  # Without VNNI, its products saturate.
    benchmark = dataclasses.replace(task.benchmark, runners=runners, tolerance=0)
    [(_, results)] = run_benchmarks([benchmark], budget=TimingBudget(host_rounds=1))
    assert {who: result.failure for who, result in results.items()} == dict.fromkeys(runners)

    row = task.row | {"results": {who: vars(result) for who, result in results.items()}}
    header = {"environment": {"device": "cpu", "processor": "any"}, "implementation": "cpu"}
    Report(header, [row]).save(tmp_path / "run.json")
    report = Report.load(tmp_path / "run.json")
    assert speedup(report.rows[0], "f32")
    assert "vs f32" in report.titles()


def test_the_bytes_of_an_int8_row_count_its_int32_result():
    task = Task(small_layer(), "forward", "int8", Request(implementation="cpu"))
    assert task.row["bytes"] == 2 * 6 * 6 * (8 + 4 * 16) + 3 * 3 * 8 * 16


def test_8_bit_types_have_only_the_forward_rows_of_layers():
    request = Request(["resnet18", "dcgan_up"], dtypes=["int8", "float8_e4m3fn"])
    tasks = measure.tasks_of(request, request.workloads(gpu_sized=False))
    assert [task.name for task in tasks] == [f"dcgan_up forward {t}" for t in request.dtypes]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request(dtypes=["float8_e5m2"]), "the CPU kernels take no float8_e5m2"),
        (Request(["resnet18"], dtypes=["int8"]), "only the forward rows of layers"),
    ],
)
def test_what_cannot_be_measured_is_refused(request_, message, on_cpu):
    with pytest.raises(ValueError, match=message):
        next(measure.measure(request_, ()))


@pytest.mark.parametrize("operation", measure.OPERATIONS)
def test_the_precision_reaches_the_peer_and_tightens_the_check(operation):
    def lowered(precision):
        request = Request(implementation="cpu", precision=precision)
        benchmark = Task(small_layer(), operation, "float32", request).benchmark
        shapes = [jax.ShapeDtypeStruct(one.shape, one.dtype) for one in benchmark.inputs]
        return jax.jit(benchmark.runners["lax"].function).lower(
            *shapes
        ).as_text(), benchmark.tolerance

    (usual, loose), (highest, tight) = lowered(None), lowered("highest")
    assert "HIGHEST" in highest
    assert "HIGHEST" not in usual
    assert tight < 2.0**-12 < loose
