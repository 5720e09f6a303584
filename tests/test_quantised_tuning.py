"""Tuning in 8 bits: its data, its reference, and how its verdict lets the CUDA kernels run."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, best_plan, check_example, h100, layer, needs_cuda_build
from quantised import EPILOGUES, FP8, quantised

import jaxconv
from jaxconv._core.schemes import families
from jaxconv._lowering import xla
from jaxconv._primitives.primitive import run
from jaxconv._selection import cache
from jaxconv._selection.cache import Tuned
from jaxconv._system.cards import CARDS
from jaxconv._tuning import benchmark, candidates, confirmation
from jaxconv._tuning.confirmation import confirmed
from jaxconv._tuning.quantised_trials import quantised_layers, quantised_operands
from jaxconv._tuning.reference import reference

FORWARD = layer((2, 9, 8, 12), 3, 10, padding=1)


def drawn(call):
    return benchmark._Noise().draw_sets(candidates.random_operands(call), 1)[0]


def test_random_int8_fills_its_range_evenly():
    spec = benchmark.Random((256, 1024), "int8", seed=1)
    for values in (spec.constant(), drawn(quantised(layer((64, 64, 64), 1, 1)))[0]):
        counts = np.bincount(np.asarray(values).ravel().view(np.uint8), minlength=256)
        assert 0.8 * 1024 < counts.min() <= counts.max() < 1.2 * 1024


@pytest.mark.parametrize("dtype", ["int8", *FP8])
def test_a_requantised_result_of_random_data_neither_vanishes_nor_saturates(dtype):
    call = quantised(FORWARD, dtype, **EPILOGUES["requantise"])
    result = reference(call, *drawn(call))
    assert len(np.unique(result)) > 20
    assert np.mean(result == result.max()) < 0.05


def test_int32_must_be_right_in_every_bit():
    want = jnp.array([2**30, -5], jnp.int32)
    assert benchmark.difference(want, want) == 0
    assert benchmark.difference(want.at[0].add(1), want) == np.inf


@pytest.mark.parametrize("result", ["int32", "float16"])
def test_the_cuda_kernels_pass_the_check_against_xla(simulator, result):
    call = quantised(layer((1, 6, 256), 3, 16), result=result)
    ours = candidates.best_few(call, "simulator")[:1]
    both = candidates.benchmark_of(run, "", call, ours).runners.values()
    want, got = (runner.function(*drawn(call)) for runner in both)
    assert np.isinf(want).any() == (result == "float16")
    assert benchmark.difference(got, want) == 0
    assert benchmark.difference(-got, want) > 1


def test_a_winner_that_requantises_wrongly_is_not_confirmed(simulator):
    def off_by_one(call, *operands, **options):
        results = run(call, *operands, **options)
        return jax.tree.map(lambda y: y + (y.dtype == np.int8), results)

    call = quantised(layer((1, 8, 8, 16), 3, 16, groups=16))
    ours = candidates.best_few(call, "simulator")[:1]
    results = {ours[0].name: benchmark.Measurement(seconds=1.0)}
    assert confirmed(run, call, ours, results) == results
    [verdict] = confirmed(off_by_one, call, ours, results).values()
    assert verdict.seconds is None
    assert verdict.failure.startswith("wrong result")
    assert verdict.failure.endswith("requantise")


@pytest.mark.parametrize("transposed", [False, True])
def test_every_8_bit_kernel_has_a_trial_to_confirm_it(simulator, monkeypatch, transposed):
    monkeypatch.setattr(confirmation, "_is_right", lambda *_: True)
    operation = quantised(FORWARD, transposed=transposed).operation
    for family in families():
        kernels = itertools.product(family.schemes, set(family.dtypes) & {"int8", *FP8}, [1, 2])
        for scheme, dtype, split_k in kernels:
            if split_k == 1 or family.name != "depthwise_int8":  # Which never splits.
                arguments = (run, "simulator", scheme.name, split_k, operation, dtype)
                assert confirmation._fault.__wrapped__(*arguments) is None, arguments


def test_tuning_at_the_highest_precision_would_notice_tf32():
    call = FORWARD.replace(precision=(jax.lax.Precision.HIGHEST,) * 2)
    assert candidates.benchmark_of(run, "", call, [candidates.Candidate("cuda")]).tolerance < 2**-12


def test_xla_is_timed_on_int8_inside_a_loop_that_it_cannot_remove(on_cpu):
    call = quantised(FORWARD, **EPILOGUES["kept_output"])
    runners = candidates.benchmark_of(run, "", call, [candidates.Candidate("cpu")]).runners
    looped = jax.jit(runners[candidates.XLA_IN_A_LOOP].function).lower(*call.operands).compile()
    assert " while(" in looped.as_text()
    operands = drawn(call)
    assert benchmark.difference(looped(*operands), runners["xla"].function(*operands)) < 0.01


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        layer((2, 9, 8, 12), (3, 2), 10, padding=[(2, -1), (0, 1)], stride=(2, 1), groups=2),
        layer((2, 30, 6), 4, 12, dilation=3, stride=2, padding=2, groups=6),
        layer((1, 3, 4, 5, 3000), 1, 2),
    ],
    ids=["grouped", "depthwise", "long"],
)
def test_int32_sums_for_a_gpu_need_no_convolution_of_xla(forward, transposed):
    call = quantised(forward, "int8", "int32", transposed)
    f = jax.jit(functools.partial(xla.convolve, call, "cuda"))
    assert "stablehlo.convolution" not in f.lower(*call.operands).as_text()
    operands = quantised_operands(call)
    assert_same(f(*operands)[0], reference(call, *operands))


def test_a_call_of_lax_keeps_the_form_that_xla_fuses_with_its_cast():
    def f(x, w):
        sums = jax.lax.conv(x, w, (1,), "SAME", preferred_element_type="int32")
        return sums.astype("float32")

    x = np.ones((4, 4, 4), np.int8)
    with jaxconv.patch("xla"):
        lowered = jax.jit(f).trace(x, x).lower(lowering_platforms=("cuda",))
    assert "stablehlo.convolution" in lowered.as_text()


WIDE = layer((8, 32, 32, 256), 3, 256, padding=1)
H100 = CARDS["h100"].kind


@pytest.fixture
def no_measurements(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path / "user"))
    monkeypatch.setattr(cache, "DEFAULT_TABLES", tmp_path)


def row_of(call, device="h100"):
    [row] = jaxconv.explain(functools.partial(run, call), *call.operands, device=device)
    return row


def won_by_ours(call):
    return {cache.key_of(call.as_tuned()): Tuned(False, best_plan(call, h100())["scheme"], 1)}


@needs_cuda_build
@pytest.mark.parametrize("dtype", ["int8", *FP8])
def test_none_waits_for_autotune_on_that_card_and_layer(no_measurements, dtype):
    call = quantised(WIDE, dtype, **EPILOGUES["kept_output"])
    assert row_of(call).implementation == "xla"
    assert "JAXCONV_AUTOTUNE=1" in row_of(call).reason
    cache.store(cache.user_file(H100), H100, won_by_ours(call))
    assert (row_of(call).implementation, row_of(call).reason) == ("cuda", "")
    assert row_of(call, "h200").implementation == "xla"
    assert row_of(quantised(FORWARD, dtype)).implementation == "xla"


@needs_cuda_build
@pytest.mark.parametrize(
    "steps",
    [
        {"input_zero_point": True},
        {"input_quantum": "image", "lhs": "bfloat16", "peak": "image"},
        {"pad_modes": ("reflect", "reflect")},
        {"norm": "rms", "epsilon": 1e-3},
    ],
    ids=["zero_point", "dynamic", "reflect", "norm"],
)
def test_the_verdict_reaches_the_call_that_is_left_when_steps_run_apart(no_measurements, steps):
    call = quantised(WIDE, result="bfloat16", scale="batch", **steps)
    cache.store(cache.user_file(H100), H100, won_by_ours(call.unfused()))
    row = row_of(call)
    assert (row.kernel[:6], row.reason[:6]) == ("hopper", "apart:")
    # That call is lowered by itself, and may have another type.
    for result in ("int32", "float32"):
        assert row_of(quantised(WIDE, result=result)).implementation == "cuda"


@needs_cuda_build
def test_a_win_in_the_default_tables_vouches_for_that_family_and_type(no_measurements):
    path, kind = cache.DEFAULT_TABLES / "nvidia-h200.json", CARDS["h200"].kind
    larger = layer((16, 32, 32, 256), 3, 256, padding=1)
    cache.store(path, kind, won_by_ours(quantised(larger, FP8[0])))
    assert row_of(quantised(WIDE, FP8[0])).implementation == "cuda"
    assert row_of(quantised(WIDE, FP8[1])).implementation == "xla"
    cache.store(path, kind, {cache.key_of(quantised(FORWARD, FP8[0])): Tuned(use_xla=True)})
    assert row_of(quantised(WIDE, FP8[0])).implementation == "xla"  # That one was wrong.


def test_an_exported_program_names_our_kernels_only_for_int8(simulator):
    def export(call):
        f = jax.jit(functools.partial(run, call, implementation="simulator"))
        return jax.export.export(f, disabled_checks=jaxconv.DISABLED_SAFETY_CHECKS)(*call.operands)

    forward = layer((2, 6, 32), 3, 16)
    call = quantised(forward, result="int32")
    exported, operands = export(call), quantised_operands(call)
    simulator.configure(architecture=80)
    assert_same(exported.call(*operands), reference(call, *operands))
    simulator.configure(architecture=90)
    with pytest.raises(ValueError, match="only Hopper has kernels for float8_e5m2"):
        export(quantised(forward, FP8[1]))


def test_the_cpu_passes_the_int8_trials_of_check(on_cpu):
    for call in quantised_layers(["int8"]):
        check_example(call, "cpu", None)
