"""What autotune needs for 8 bits: data that means something, and a reference on any device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, layer
from quantised import EPILOGUES, FP8, quantised

from jaxconv._lowering import xla
from jaxconv._primitives.primitive import run
from jaxconv._tools.quantised_trials import quantised_operands
from jaxconv._tools.reference import reference
from jaxconv._tuning import benchmark, candidates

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
