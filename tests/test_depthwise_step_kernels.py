"""The steps that the rolling depthwise kernels fuse around their multiplication."""

import dataclasses

import numpy as np
import pytest
from fused import call_of, check_steps, operands_of, run_fused
from harness import (
    DTYPES,
    FLOAT32,
    assert_same,
    best_plan,
    h100,
    layer,
    needs_cuda_build,
    number_of,
    on_cuda_kernels,
    scheme_named,
    variant,
)

from jaxconv import Operation, _native
from jaxconv._core.activations import ACTIVATIONS
from jaxconv._core.fusion import Cotangent, Prologue
from jaxconv._tuning.reference import references

pytestmark = needs_cuda_build


def depthwise(x, kernel, **geometry):
    return layer(x, kernel, x[-1], groups=x[-1], **geometry)


IMAGES = {
    "3x3": depthwise((3, 11, 19, 24), 3, padding=1),
    "unpadded": depthwise((2, 9, 10, 8), 3),
    "strided": depthwise((3, 14, 22, 24), 3, stride=2, padding=1),
    "strided_same": depthwise((2, 9, 17, 8), 3, stride=2, padding=[(0, 1), (0, 2)]),
}
SERIES = {
    "causal": depthwise((3, 93, 24), 4, padding=[(3, 0)]),
    "centred": depthwise((2, 32, 136), 3, padding=1),
    "shorter_than_its_state": depthwise((5, 1, 8), 4, padding=[(3, 0)]),
}
LAYERS = IMAGES | SERIES

PROLOGUE = Prologue(affine="image", activation="relu6")
THROUGH_RELU = Cotangent(activation="relu", keeps=True, sums=True)
THROUGH_STATISTICS = Cotangent(affine="image", keeps=True, sums=True)
EPILOGUE = {"scale": "batch", "bias_dtype": FLOAT32, "residual": True, "activation": "relu"}
STEPS = {
    "value": (
        "value",
        {"prologue": PROLOGUE, "keeps_sums": True, "statistics": "batch"} | EPILOGUE,
    ),
    "statistics": ("value", {"prologue": Prologue(activation="relu"), "statistics": "image"}),
    "gate": (
        "input_gradient",
        {"cotangent": THROUGH_STATISTICS, "prologue": dataclasses.replace(PROLOGUE, sums=True)},
    ),
    "gate_for_the_batch": ("input_gradient", {"prologue": Prologue(affine="batch", sums=True)}),
    "through_statistics": ("input_gradient", {"cotangent": THROUGH_STATISTICS}),
    "cotangent": ("input_gradient", {"cotangent": THROUGH_RELU}),
    "gateless_residual": ("input_gradient", {"cotangent": THROUGH_RELU, "residual": True}),
    "bias_gradient": ("input_gradient", {"cotangent": Cotangent(sums=True)}),
    "weights": ("weight_gradient", {"prologue": PROLOGUE}),
    "weights_and_bias": ("weight_gradient", {"cotangent": THROUGH_RELU, "prologue": PROLOGUE}),
    "weights_of_a_norm": ("weight_gradient", {"cotangent": THROUGH_STATISTICS}),
}
# Only images have a second operand in the input's gradient, and only a series has the cotangent's
# steps in the weight gradient.
CASES = [
    *((name, steps) for name in IMAGES for steps in STEPS if not steps.startswith("weights_")),
    *((name, steps) for name in SERIES for steps in STEPS if not steps.startswith("gate")),
]


def rolling(call, split_k=None):
    plans = _native.cuda.plans(call.problem(), h100())
    scheme = next(p["scheme"] for p in plans if p["family"].startswith("depthwise_rolling"))
    return scheme_named(scheme, split_k=split_k)


def typed(name, *others):
    return variant(LAYERS[name], Operation.FORWARD, DTYPES[number_of(name, *others) % 3])


@pytest.mark.parametrize(("name", "steps"), CASES)
@on_cuda_kernels
def test_the_steps_are_exact(implementation, name, steps):
    computes, fields = STEPS[steps]
    call = call_of(typed(name, steps), computes, **fields)
    check_steps(call, implementation, rolling(call))


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        *((name, steps) for name in ("3x3", "strided") for steps in ("value", "gate", "weights")),
        *(("causal", steps) for steps in ("value", "cotangent", "weights_and_bias")),
    ],
)
def test_long_bands_are_exact_and_keep_nan_in_its_window(simulator, name, steps):
    simulator.configure(multiprocessors=1)
    computes, fields = STEPS[steps]
    forward = typed(name, "long")
    shapes = {tensor: (20, *forward.shapes[tensor][1:]) for tensor in "xy"}
    call = call_of(forward.with_shapes(forward.shapes | shapes), computes, **fields)
    check_steps(call, "simulator", rolling(call), poison=True)
    assert simulator.counters()["bank_conflicts_by_line"] == {}


@pytest.mark.parametrize("steps", ["value", "cotangent", "weights_and_bias"])
@pytest.mark.parametrize("name", SERIES)
@on_cuda_kernels
def test_a_series_has_a_state_and_segments(implementation, name, steps):
    computes, fields = STEPS[steps]
    state = computes != "input_gradient"
    call = call_of(typed(name, steps), computes, state=state, segments=True, **fields)
    check_steps(call, implementation, rolling(call), poison=True)


@pytest.mark.parametrize("computes", ["value", "input_gradient", "weight_gradient"])
@on_cuda_kernels
def test_one_boundary_is_found_wherever_it_lies_in_a_row(implementation, computes):
    # Most rows then take the path that looks only at their ends.
    forward = depthwise((25, 24, 8), 4, dtype="bfloat16", padding=[(3, 0)])
    call = call_of(forward, computes, state=computes != "input_gradient", segments=True)
    operands = call.named(operands_of(call))
    operands["segments"] = np.triu(np.ones((25, 24), np.float32), 1)
    got = run_fused(call, list(operands.values()), implementation, rolling(call))
    assert_same(got["result"], references(call, *operands.values())["result"])


@pytest.mark.parametrize("steps", ["value", "cotangent"])
def test_a_transposed_series_has_the_steps_too(simulator, steps):
    computes, fields = STEPS[steps]
    forward = depthwise((2, 21, 8), 4, padding=[(0, 3)])
    call = call_of(forward, computes, True, state=steps == "value", segments=True, **fields)
    check_steps(call, "simulator", rolling(call))


@pytest.mark.parametrize("split_k", [1, 3, 40])
def test_a_bias_gradient_goes_with_a_split_weight_gradient(simulator, split_k):
    call = call_of(typed("causal"), "weight_gradient", cotangent=THROUGH_RELU)
    check_steps(call, "simulator", rolling(call, split_k))


@pytest.mark.parametrize("activation", [*filter(None, ACTIVATIONS), "elu(0.5)"])
@on_cuda_kernels
def test_a_slope_is_accurate_and_is_flat_far_out(implementation, activation):
    sizes = np.concatenate([np.linspace(0, 12, 385), np.geomspace(12, 3e38, 126), [np.inf]])
    x = np.array([*sizes, *-sizes], np.float32).reshape(1, -1, 4)
    steps = {"cotangent": Cotangent(activation=activation, keeps=True)}
    call = call_of(depthwise(x.shape, 1), "input_gradient", **steps)
    operands = [np.ones_like(x), np.ones(call.w_shape, np.float32), x]
    got = run_fused(call, operands, implementation, rolling(call))["kept_cotangent"]
    want = references(call, *operands[:2], np.clip(x, -1e3, 1e3))["kept_cotangent"]
    np.testing.assert_allclose(got, want, 0, 2.0**-20)


@on_cuda_kernels
def test_statistics_stay_accurate_when_the_mean_is_large(implementation):
    call = call_of(depthwise((2, 40, 37, 8), 3, padding=1), bias_dtype=FLOAT32, statistics="image")
    x, w, bias = operands_of(call, exact=False)
    got = run_fused(call, [x, w, bias + 3000], implementation, rolling(call))
    y = got["result"].astype(float)
    np.testing.assert_allclose(got["mean"], y.mean((1, 2)), 1e-6)
    np.testing.assert_allclose(got["variance"], y.var((1, 2)), 1e-4)


def test_a_cotangent_that_no_window_covers_is_not_kept_in_part():
    call = call_of(
        depthwise((2, 9, 8), 4, padding=[(9, 0)]), "input_gradient", cotangent=THROUGH_RELU
    )
    with pytest.raises(ValueError, match="only if every pixel lies under a window"):
        best_plan(call, h100())


GATED_DELTANET = {
    "value": {"state": True, "bias_dtype": FLOAT32, "activation": "silu", "keeps_sums": True},
    "input_gradient": {"cotangent": Cotangent(activation="silu", keeps=True, sums=True)},
    "weight_gradient": {"state": True},
}


@pytest.mark.parametrize("computes", GATED_DELTANET)
def test_a_causal_layer_with_silu_trains_in_the_rolling_kernels(simulator, computes):
    steps = {"segments": True, **GATED_DELTANET[computes]}
    large = depthwise((4, 4096, 8192), 4, dtype="bfloat16", padding=[(3, 0)])
    assert "rolling" in best_plan(call_of(large, computes, **steps), h100())["family"]
    call = call_of(typed("causal"), computes, **steps)
    check_steps(call, "simulator", rolling(call), exact=False)
