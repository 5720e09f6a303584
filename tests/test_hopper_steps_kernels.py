"""The Hopper kernels that fuse the further steps: on load, over a state, and on the way out."""

import dataclasses

import numpy as np
import pytest
from fused import call_of, check_steps, operands_of, run_fused
from harness import (
    FLOAT32,
    best_plan,
    h100,
    layer,
    needs_cuda_build,
    number_of,
    on_cuda_kernels,
    scheme_named,
)

from jaxconv import TilingScheme, _native
from jaxconv._core.fusion import Cotangent, Prologue

pytestmark = needs_cuda_build

BFLOAT16 = np.dtype("bfloat16")
CAUSAL = [(2, 0), (1, 1), (1, 1)]


def half(x, kernel, outputs, **geometry):
    return layer(x, kernel, outputs, "bfloat16", **geometry)


def schemes_of(*families):
    return [scheme for scheme in TilingScheme.compiled() if scheme.kernel in families]


def by_name(schemes):
    return pytest.mark.parametrize("scheme", schemes, ids=lambda scheme: scheme.name)


def some_scheme(family, *names):
    return schemes_of(family)[number_of(*names) % len(schemes_of(family))]


def check(call, implementation, scheme, multiprocessors=2, **options):
    """With so few multiprocessors, a block takes several tiles."""
    if implementation == "simulator":
        _native.simulator.configure(multiprocessors=multiprocessors)
    check_steps(call, implementation, scheme, **options)


def affine(per="batch", **fields):
    return Prologue(affine=per, **{"activation": "relu", **fields})


VALUE = {"prologue": affine(keeps=True), "residual": True, "statistics": "batch"}
GRADIENT = {
    "cotangent": Cotangent(affine="batch", activation="relu", keeps=True, sums=True),
    "prologue": affine(residual=True, sums=True),
    "residual": True,
}


@by_name(schemes_of("hopper_fused", "hopper_fused_halo"))
@on_cuda_kernels
def test_each_kernel_computes_a_value_in_ragged_tiles(implementation, scheme):
    forward = half((3, 9, 11, 40), (3, 2), scheme.stage[1] + 8, padding=[(1, 1), (0, 1)])
    call = call_of(forward, **VALUE, bias_dtype=BFLOAT16, scale="batch", keeps_sums=True)
    check(call, implementation, scheme, multiprocessors=2 * scheme.cluster)


@by_name(schemes_of("hopper_gated", "hopper_gated_halo"))
@on_cuda_kernels
def test_each_kernel_computes_an_input_gradient_in_ragged_tiles(implementation, scheme):
    forward = half((3, 9, 11, scheme.stage[1] + 8), (3, 2), 72, padding=[(2, 0), (0, 1)])
    call = call_of(forward, "input_gradient", **GRADIENT)
    check(call, implementation, scheme, multiprocessors=2 * scheme.cluster)


@by_name(schemes_of("hopper_fused_weights", "hopper_fused_halo_weights"))
@pytest.mark.parametrize(("per", "split_k"), [("batch", 1), ("image", 3)])
@on_cuda_kernels
def test_each_kernel_computes_a_weight_gradient(implementation, scheme, per, split_k):
    call = call_of(half((2, 8, 16, 72), 3, 24, padding=1), "weight_gradient", prologue=affine(per))
    check(call, implementation, dataclasses.replace(scheme, split_k=split_k))


STRIDED = half((3, 10, 13, 24), (4, 3), 16, stride=2, padding=1)
MATRIX = half((3, 9, 11, 136), 1, 72)
WHOLE_TILES = half((3, 16, 32, 16), 3, 72, padding=1)
PER_IMAGE = {"prologue": affine("image"), "statistics": "image"}
GATE_PER_IMAGE = {"prologue": affine("image", sums=True), "cotangent": Cotangent(affine="image")}

# The family, and the arguments of `call_of`.
CASES = {
    "end_of_a_bottleneck": (
        *("hopper_fused", MATRIX),
        {"prologue": affine(residual=True, keeps=True), "statistics": "batch"},
    ),
    "strided": ("hopper_fused", STRIDED, {"prologue": affine(), "statistics": "batch"}),
    "transposed": ("hopper_fused", STRIDED, {"transposed": True, **VALUE}),
    "transposed_per_image": (
        *("hopper_fused", half((2, 32, 32, 24), 4, 16, stride=2, padding=1)),
        {"transposed": True, **PER_IMAGE},
    ),
    "phases_without_taps": (
        *("hopper_fused", half((2, 9, 12, 24), 1, 16, stride=(2, 3))),
        {"transposed": True, **VALUE},
    ),
    "patches": ("hopper_fused", half((2, 32, 24, 4), 4, 24, stride=4), {"statistics": "batch"}),
    "late_residual": (
        *("hopper_fused", MATRIX),
        {**VALUE, "activation": "relu", "residual_is_late": True, "bias_dtype": FLOAT32},
    ),
    "per_image": ("hopper_fused", WHOLE_TILES, PER_IMAGE),
    "per_image_in_a_matrix": ("hopper_fused", half((3, 16, 32, 16), 1, 72), PER_IMAGE),
    "per_image_with_a_halo": ("hopper_fused_halo", WHOLE_TILES, PER_IMAGE),
    "one_ragged_image": ("hopper_fused_halo", half((1, 37, 19, 16), 3, 24, padding=1), PER_IMAGE),
    "wide_padding": (
        *("hopper_fused_halo", half((2, 5, 6, 16), 3, 24, padding=[(4, 3), (-1, 9)])),
        {"prologue": affine()},
    ),
    "cached_frames": (
        *("hopper_fused_halo", half((2, 3, 9, 10, 24), 3, 24, padding=CAUSAL)),
        {"state": True, "prologue": affine(keeps=True), "residual": True},
    ),
    "one_new_frame": (
        *("hopper_fused_halo", half((1, 1, 9, 17, 40), 3, 24, padding=CAUSAL)),
        {"state": True},
    ),
    "cached_lines": (
        *("hopper_fused_halo", half((2, 41, 9, 16), 3, 24, padding=[(2, 0), (1, 1)])),
        {"state": True, "prologue": affine()},
    ),
    "cached_frames_with_a_stride": (
        *("hopper_fused", half((2, 4, 12, 13, 16), (3, 1, 3), 24, stride=(2, 1, 1), padding=1)),
        {"state": True, "prologue": affine()},
    ),
    "streaming": (
        *("hopper_fused", half((2, 700, 72), 4, 24, dilation=3, padding=[(9, 0)])),
        {"state": True},
    ),
    "a_state_longer_than_the_input": (
        *("hopper_fused", half((5, 2, 16), 7, 24, padding=[(6, 0)])),
        {"state": True, "prologue": affine()},
    ),
    "streaming_transposed": (
        *("hopper_fused", half((2, 300, 24), 8, 16, stride=4, padding=[(0, 4)])),
        {"transposed": True, "state": True},
    ),
    "gradient_of_a_matrix": ("hopper_gated", MATRIX, {"computes": "input_gradient", **GRADIENT}),
    "strided_gradient": ("hopper_gated", STRIDED, {"computes": "input_gradient", **GRADIENT}),
    "bias_gradient_alone": (
        *("hopper_gated_halo", half((1, 2, 37, 10, 24), 3, 40, padding=CAUSAL)),
        {"computes": "input_gradient", "cotangent": Cotangent(sums=True), "residual": True},
    ),
    "gate_without_an_affine": (
        *("hopper_gated", MATRIX),
        {"computes": "input_gradient", "prologue": Prologue(activation="relu")},
    ),
    "gate_without_an_activation": (
        *("hopper_gated", MATRIX),
        {"computes": "input_gradient", "prologue": affine(activation=None, sums=True)},
    ),
    "gate_per_image": (
        *("hopper_gated", WHOLE_TILES),
        {"computes": "input_gradient", **GATE_PER_IMAGE},
    ),
    "gate_per_image_with_a_halo": (
        *("hopper_gated_halo", WHOLE_TILES),
        {"computes": "input_gradient", **GATE_PER_IMAGE},
    ),
    "weights_of_a_matrix": (
        *("hopper_fused_weights", MATRIX),
        {"computes": "weight_gradient", "prologue": affine()},
    ),
    "strided_weights_in_groups": (
        *("hopper_fused_weights", half((3, 10, 13, 72), 3, 48, stride=2, padding=1, groups=3)),
        {"computes": "weight_gradient", "prologue": affine()},
    ),
}


@pytest.mark.parametrize("name", CASES)
@on_cuda_kernels
def test_steps_are_exact_and_keep_a_nan_in_its_window(implementation, name):
    family, forward, steps = CASES[name]
    call = call_of(forward, **steps)
    # Over the whole batch, a NaN would hide any fault of the statistics.
    check(call, implementation, some_scheme(family, name), poison=call.fusion.statistics != "batch")


@pytest.mark.parametrize("multiprocessors", [1, 3, 7, 132])
@pytest.mark.parametrize("per", ["batch", "image"])
def test_statistics_are_right_however_the_tiles_fall_to_blocks(simulator, per, multiprocessors):
    call = call_of(half((2, 5 * 128, 8), 1, 136), statistics=per)
    check(call, "simulator", scheme_named("hopper_fused_128x64x64_p128x64"), multiprocessors)


@on_cuda_kernels
def test_statistics_stay_accurate_far_from_zero(implementation):
    # In bfloat16 the neighbours of 1,024 lie 4 and 8 away, so few results may differ from it.
    call = call_of(half((2, 2000, 8), 1, 16), bias_dtype=FLOAT32, statistics="batch")
    x, w, _ = operands_of(call, exact=False)
    operands = x, (np.sign(w) / 4).astype(BFLOAT16), np.full(16, 1024, FLOAT32)
    if implementation == "simulator":
        _native.simulator.configure(multiprocessors=2)
    got = run_fused(call, operands, implementation, some_scheme("hopper_fused"))
    y = got["result"].astype(float).reshape(-1, 16)
    assert (y.mean(0) > 1000 * y.std(0)).all()
    assert y.std(0).all()
    np.testing.assert_allclose(got["mean"], y.mean(0), 2**-22)
    np.testing.assert_allclose(got["variance"], y.var(0), 2**-14)


def test_sums_have_the_same_bits_in_any_order_of_the_warps(simulator):
    call = call_of(MATRIX, "input_gradient", **GRADIENT)
    operands, found = operands_of(call, exact=False), set()
    for seed in range(2):
        simulator.configure(multiprocessors=2, seed=seed)
        got = run_fused(call, operands, "simulator", some_scheme("hopper_gated"))
        found.add(b"".join(one.tobytes() for one in got.values()))
    assert len(found) == 1


@by_name(schemes_of("hopper_fused", "hopper_fused_halo"))
@on_cuda_kernels
def test_a_norm_takes_just_the_channels_of_its_pixel(implementation, scheme):
    number = number_of(scheme.name)
    forward = half((2, 7, 9, 16), (3, 1), scheme.stage[1] - 24 * (number // 2 % 2), padding=(1, 0))
    norm = {"norm": ("rms", "layer")[number % 2], "epsilon": 0.5, "activation": "silu"}
    call = call_of(forward, **norm, residual=True, keeps_sums=True, bias_dtype=FLOAT32)
    check(call, implementation, scheme, exact=False, poison=True)


@pytest.mark.parametrize(
    ("computes", "family"),
    [
        ("value", "hopper_fused_halo"),
        ("input_gradient", "hopper_gated"),
        ("weight_gradient", "hopper_fused_weights"),
    ],
)
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@on_cuda_kernels
def test_smooth_activations_are_close(implementation, activation, computes, family):
    steps = {"prologue": affine(activation=activation)}
    if computes == "input_gradient":
        steps["cotangent"] = Cotangent(activation=activation, keeps=True)
    call = call_of(half((2, 7, 9, 24), 3, 24, padding=1), computes, **steps)
    check(call, implementation, some_scheme(family, activation), exact=False)


@by_name(schemes_of("hopper_fused", "hopper_fused_halo"))
def test_no_banks_conflict(simulator, scheme):
    call = call_of(half((1, 16, 8, 64), (3, 1), scheme.stage[1], padding=(1, 0)), prologue=affine())
    check(call, "simulator", scheme)
    assert simulator.counters()["bank_conflicts_by_line"] == {}


def test_a_state_costs_no_more_products_than_its_frames_in_the_input(simulator):
    def flops(call):
        simulator.reset_counters()
        check(call, "simulator", scheme_named("hopper_fused_halo_128x128x96_p128x128_c2"))
        return simulator.counters()["matrix_flops"]

    cached = half((1, 3, 16, 16, 16), (3, 3, 1), 8, padding=[(2, 0), (1, 1), (0, 0)])
    joined = half((1, 5, 16, 16, 16), (3, 3, 1), 8, padding=[(0, 0), (1, 1), (0, 0)])
    assert flops(call_of(cached, state=True)) == flops(call_of(joined, prologue=affine()))


KEEPS = {"prologue": affine(keeps=True)}
REFUSALS = {
    "more steps": call_of(MATRIX, residual=True),
    "whole tiles": call_of(MATRIX, statistics="image"),
    "norm over up to": call_of(MATRIX, norm="rms"),
    "one group": call_of(half((2, 9, 32), 1, 32, groups=2), statistics="batch"),
    "operands' type": call_of(MATRIX, statistics="batch").replace(result_dtype=FLOAT32),
    "keeps or sums": call_of(half((2, 9, 16), 1, 16, stride=2), **KEEPS),
    "keeps or sums only": call_of(half((2, 9, 16), 3, 16), **KEEPS),
    "keeps or sums only a": call_of(half((2, 9, 16), 2, 16, dilation=2, padding=1), **KEEPS),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_says_why(reason):
    with pytest.raises(ValueError, match=reason):
        best_plan(REFUSALS[reason], h100(), "hopper_fused_128x64x64_p128x64")
