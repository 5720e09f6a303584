"""JAXCONV_AUTOTUNE: the first compilation of a convolution measures it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, custom_calls, integers, layer

import jaxconv
from jaxconv._selection import cache
from jaxconv._system import devices
from jaxconv._tuning import benchmark, first_use
from jaxconv._tuning.candidates import best_few
from jaxconv._tuning.reference import reference
from jaxconv._tuning.timing import Timing

pytestmark = pytest.mark.usefixtures("on_cpu")

PLAIN = layer((4, 6, 6, 16), 3, 16, padding=1)
X, W = (integers(operand.shape) for operand in PLAIN.operands)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAXCONV_AUTOTUNE", "1")
    jax.clear_caches()
    yield tmp_path
    jax.clear_caches()


@pytest.fixture
def clock(monkeypatch):
    """Gives XLA the first of `clock.seconds`, and the last candidate the best of our times."""

    def time_interleaved(groups, budget):
        clock.benchmarks += len(groups)
        theirs, ours = clock.seconds
        times = [[theirs, *(ours + i for i in reversed(range(len(g) - 1)))] for g in groups]
        return [[Timing(seconds, "host") for seconds in group] for group in times]

    clock = time_interleaved
    clock.benchmarks, clock.seconds = 0, (2.0, 1.0)
    monkeypatch.setattr(benchmark, "time_interleaved", time_interleaved)
    return clock


def lower(**options):
    jax.clear_caches()
    return jax.jit(lambda x, w: jaxconv.conv(x, w, **options)).lower(X, W)


def saved(implementation="cpu"):
    return cache.entries_of_kind(devices.kind_of(implementation))


def test_a_training_step_is_tuned_aloud_and_stays_right_on_cpu_or_cuda(use_device, capsys):
    name = "cuda" if jax.default_backend() == "gpu" else "cpu"
    use_device(name)
    step = jax.jit(jax.value_and_grad(lambda w, x: jaxconv.conv(x, w).sum()))
    _, dw = step(W, X)
    to_weights = PLAIN.with_operation(jaxconv.Operation.BACKWARD_WEIGHT)
    assert_same(dw, reference(to_weights, X, np.ones(PLAIN.y_shape)))
    assert saved(name).keys() == {cache.key_of(PLAIN), cache.key_of(to_weights)}
    lines = capsys.readouterr().err.splitlines()
    assert [line.split()[2] for line in lines if " wins (" in line] == [
        "forward",
        "backward_weight",
    ]


@pytest.mark.parametrize(("seconds", "runs"), [((1.0, 2.0), "xla"), ((2.0, 1.0), "cpu")])
def test_the_winner_runs_at_once_and_is_measured_once(clock, monkeypatch, seconds, runs):
    clock.seconds = seconds
    assert custom_calls(lower()) == custom_calls(lower()) == [runs]
    monkeypatch.setenv("JAXCONV_AUTOTUNE", "0")
    assert custom_calls(lower()) == [runs]
    assert clock.benchmarks == 1


def test_the_cuda_kernels_best_few_are_ranked(simulator, clock):
    few = best_few(PLAIN, "simulator")
    assert 2 < len(few) <= 6
    lowered = lower(implementation="simulator")
    assert f'scheme = "{few[-1].tiling.name}"' in lowered.as_text()
    assert saved("simulator")[cache.key_of(PLAIN)].split_k == few[-1].tiling.split_k
    assert_same(lowered.compile()(X, W), reference(PLAIN, X, W))
    assert not saved("cpu")


def test_it_works_inside_patch_a_mesh_and_an_eager_gradient(clock):
    def loss(w, x):
        numbers = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers).sum()

    want = jax.grad(loss)(W, X)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "data")
    with jaxconv.patch(), jax.set_mesh(mesh):
        x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
        assert_same(jax.grad(loss)(jnp.asarray(W), x), want)
    assert len(saved()) == clock.benchmarks == 2
    assert all(" float32[1,6,6,16] " in key for key in saved())  # One device's part.


def test_nothing_is_measured_where_no_measurement_would_count(clock, folder):
    for name in ("cpu", "xla"):
        lower(implementation=name)
    jax.jit(jaxconv.conv).lower(X.astype(int), W.astype(int))
    jax.jit(jaxconv.conv).lower(X[:0], W)
    jax.export.export(jax.jit(jaxconv.conv))(X, W)
    jaxconv.explain(jaxconv.conv, X, W)
    assert (clock.benchmarks, list(folder.iterdir())) == (0, [])


def test_another_processor_measures_for_itself(clock, monkeypatch):
    clock.seconds = (1.0, 2.0)
    assert custom_calls(lower()) == ["xla"]
    clock.seconds = (2.0, 1.0)
    monkeypatch.setattr(devices, "_processor_name", lambda: "Another")
    assert custom_calls(lower()) == ["cpu"]
    monkeypatch.setattr(devices, "cores", lambda: 999)
    lower()
    assert clock.benchmarks == 3


def test_a_measurement_that_fails_leaves_the_default_and_is_not_repeated(monkeypatch, recwarn):
    def out_of_memory(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(first_use, "run_benchmarks", out_of_memory)
    assert custom_calls(lower()) == custom_calls(lower()) == ["cpu"]
    [warning] = recwarn
    assert "could not tune" in str(warning.message)
    assert not saved()
