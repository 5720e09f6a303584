"""The TMA and wgmma kernels: their own edges, their counts, their banks and their plans."""

import dataclasses
import functools
import math
import runpy
from pathlib import Path

import pytest
from harness import (
    DTYPES,
    FLOAT32,
    best_plan,
    check_exact,
    compute,
    counters_and_plan,
    every_operation,
    fusing,
    h100,
    layer,
    needs_cuda_build,
    number_of,
    on_cuda_kernels,
    random_operands,
    scheme_named,
    variant,
    with_some_epilogue,
)

from jaxconv import Operation, _native
from jaxconv._core.schemes import families
from jaxconv._tools.bench.layers import OPERATIONS, shipped_layers
from jaxconv._tools.trials import fused

pytestmark = needs_cuda_build

# test_hopper_steps_kernels.py and test_quantised_kernels.py have the others.
PLAIN = [
    f
    for f in families()
    if f.name.startswith("hopper") and not f.needs_steps and "int8" not in f.dtypes
]
SCHEMES = [scheme for family in PLAIN for scheme in family.schemes]
LAYERS = {one.name: one for one in shipped_layers(gpu_sized=True)}


def schemes_of(family):
    return [scheme for scheme in SCHEMES if scheme.kernel == family]


def some_scheme(family, *names):
    return schemes_of(family)[number_of(*names) % len(schemes_of(family))]


def im2col_scheme(operation, *names):
    return some_scheme("hopper" + "_weights" * (operation == Operation.BACKWARD_WEIGHT), *names)


EDGES = {
    "patches_of_three_channels": layer((2, 32, 48, 3), 16, 24, stride=16),
    "patches_in_3d": layer((2, 4, 6, 8, 4), 2, 8, stride=2),
    "one_window_with_a_huge_stride": layer((3, 5, 8), 3, 8, stride=12),
    "phases_without_taps": layer((2, 17, 18, 8), 2, 8, stride=(3, 4), dilation=(1, 2), padding=1),
    "cropped": layer((2, 12, 13, 16), 3, 8, padding=[(-2, 1), (3, -4)]),
    "tiles_that_see_only_padding": layer((1, 20, 8), 3, 8, dilation=9, padding=[(1100, 1100)]),
    "causal_in_depth": layer((1, 3, 24, 32, 8), (3, 1, 1), 8, padding=[(2, 0), (0, 0), (0, 0)]),
    "a_matrix_product_in_groups": layer((2, 3, 5, 7, 2 * 48), 1, 2 * 80, groups=2),
    "one_tap_with_padding": layer((2, 9, 7, 16), 1, 8, padding=[(1, 0), (0, -1)]),
    "one_tap_with_a_stride": layer((2, 8, 6, 16), 1, 8, stride=2),
    "groups_that_end_within_a_block": layer((2, 40, 3 * 48), 3, 3 * 80, groups=3, padding=1),
}


@pytest.mark.parametrize("name", EDGES)
@every_operation
@on_cuda_kernels
def test_edges_are_exact(implementation, name, operation):
    convolution = variant(EDGES[name], operation, "bfloat16")
    convolution = with_some_epilogue(convolution, number_of(name))
    check_exact(convolution, implementation, im2col_scheme(operation, name), poison=True)


@pytest.mark.parametrize("name", EDGES)
@on_cuda_kernels
def test_edges_are_exact_in_a_float32_weight_gradient(implementation, name):
    convolution = variant(EDGES[name], Operation.BACKWARD_WEIGHT, "float32")
    check_exact(convolution, implementation, some_scheme("hopper_tf32_weights", name), poison=True)


SWAPPED = {
    "as_high_as_a_region": layer((2, 28, 16, 64), 3, 64, padding=1),
    "ragged_everywhere": layer((1, 37, 11, 24), (3, 2), 40, padding=[(2, 1), (0, 1)]),
    "several_tiles_of_channels": layer((1, 5, 8, 80), 3, 80, padding=1),
    "groups_in_3d": layer((1, 2, 30, 8, 2 * 16), (2, 3, 1), 2 * 48, groups=2, padding=(1, 1, 0)),
}


@pytest.mark.parametrize("name", SWAPPED)
@pytest.mark.parametrize("scheme", schemes_of("hopper_swapped"), ids=lambda scheme: scheme.name)
@on_cuda_kernels
def test_swapped_operands_are_exact_with_each_channel_its_own_bias(implementation, scheme, name):
    number = number_of(name, scheme.name)
    convolution = variant(SWAPPED[name], Operation(number % 2), DTYPES[number % 3])
    tiling = dataclasses.replace(scheme, split_k=1)
    check_exact(fused(convolution), implementation, tiling, poison=True)


@on_cuda_kernels
def test_the_bias_repeats_where_pixels_are_folded_into_channels(implementation):
    convolution = variant(EDGES["patches_of_three_channels"], Operation.BACKWARD_DATA, "float16")
    scheme = im2col_scheme(Operation.BACKWARD_DATA)
    for split_k in (1, None):
        tiling = dataclasses.replace(scheme, split_k=split_k)
        check_exact(fusing(convolution, bias_dtype=FLOAT32), implementation, tiling)


SERIES = {
    "ragged_in_time_and_batch": layer((11, 37, 2 * 48), 12, 2 * 48, groups=2, padding=[(6, 6)]),
    "one_short_series": layer((1, 5, 16), 4, 8, padding=[(0, 0)]),
    "causal_past_a_patch": layer((8, 70, 24), 48, 40, padding=[(47, 0)]),
    "cropped_and_overpadded": layer((3, 30, 40), 8, 16, padding=[(-4, 21)]),
    "several_blocks_of_channels": layer((2, 21, 16), 4, 136, padding=[(1, 1)]),
}


def series_scheme(operation):
    family = "hopper_series" + "_weights" * (operation == Operation.BACKWARD_WEIGHT)
    return next(scheme for scheme in SCHEMES if scheme.kernel == family)


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("name", SERIES)
@every_operation
@on_cuda_kernels
def test_series_are_exact_and_keep_nan_in_its_window(implementation, name, operation, split_k):
    forward = SERIES[name]
    if name == "several_blocks_of_channels" and operation != Operation.BACKWARD_DATA:
        forward = layer((2, 21, 136), 4, 16, padding=[(1, 1)])
    if name == "one_short_series" and split_k > 1:
        forward = layer((1, 41, 16), 8, 8)
    number = number_of(name, split_k)
    dtypes = DTYPES[:2] if operation == Operation.BACKWARD_WEIGHT else DTYPES
    convolution = variant(forward, operation, dtypes[number % len(dtypes)])
    tiling = dataclasses.replace(series_scheme(operation), split_k=split_k)
    check_exact(with_some_epilogue(convolution, number), implementation, tiling, poison=True)


@pytest.mark.parametrize(
    ("operation", "forward", "reason"),
    [
        (Operation.FORWARD, layer((8, 40, 48), 6, 48), "in multiples of 4"),
        (Operation.FORWARD, layer((8, 40, 48), 8, 48, dilation=2), "undilated"),
        (Operation.FORWARD, layer((8, 40, 8, 48), (8, 1), 48), "one spatial axis"),
        (Operation.BACKWARD_DATA, layer((8, 40, 48), 8, 48, stride=2), "stride of 1"),
        (Operation.BACKWARD_WEIGHT, layer((8, 40, 48), 8, 48), "even length, not 33"),
    ],
)
def test_the_series_kernels_refuse_what_they_would_get_wrong(operation, forward, reason):
    convolution = variant(forward, operation, "bfloat16")
    with pytest.raises(ValueError, match=reason):
        best_plan(convolution, h100(), series_scheme(operation).name)


@on_cuda_kernels
def test_a_halo_reaches_further_than_im2col(implementation):
    convolution = layer((1, 8, 20, 8), 3, 8, "bfloat16", dilation=(1, 150), padding=[1, 150])
    scheme = next(scheme for scheme in SCHEMES if scheme.kernel == "hopper_halo")
    check_exact(convolution, implementation, scheme, poison=True)


def tiles_along_each_axis(scheme):
    """The pixels that a cluster's tile can be, a kernel, and the axis on which taps are skipped."""
    rows, blocks = scheme.stage[0], scheme.cluster
    return {
        "hopper": [
            ((rows * blocks,), (3,), 0),
            ((8, rows * blocks // 8), (3, 1), 0),
            ((2, 2, rows * blocks // 4), (3, 1, 1), 0),
        ],
        "hopper_halo": [
            ((blocks, rows // 8, 8), (3, 3, 1), 0),
            ((rows * blocks // 8, 8), (3, 1), 0),
            ((rows // 8, 8 * blocks), (3, 3), 1),
        ],
        "hopper_swapped": [((rows // 8, 8), (3, 1), 0), ((rows // 8, 8), (3, 3), 1)],
        "hopper_series": [((rows * blocks // 8,), (8,), 0)],
    }.get(scheme.kernel, [])


GRAZED = {
    f"{scheme.name}-axis_{axis}_of_{len(tile)}": (scheme, tile, kernel, axis)
    for scheme in {(s.kernel, s.cluster): s for s in SCHEMES}.values()
    for tile, kernel, axis in tiles_along_each_axis(scheme)
}


@pytest.mark.parametrize("name", GRAZED)
@pytest.mark.parametrize("operation", list(Operation)[:2], ids=lambda o: o.name.lower())
@on_cuda_kernels
def test_taps_that_see_just_one_pixel_are_not_skipped(implementation, operation, name):
    # Of five tiles in a row, the first ends on the source's first pixel with its last tap, and the
    # third begins on the source's last pixel with its first tap.
    scheme, tile, kernel, axis = GRAZED[name]
    side, reach = tile[axis], kernel[axis] - 1
    source, result, padding = list(tile), list(tile), [(k // 2, k // 2) for k in kernel]
    source[axis], result[axis] = side + 2 - reach, 5 * side
    padding[axis] = (side - 1 + reach, 3 * side - 1 + reach)
    if operation == Operation.BACKWARD_DATA:
        source = result
        padding = [[k - 1 - pad for pad in pads] for k, pads in zip(kernel, padding, strict=True)]
    forward = layer((1, *source, 8), kernel, 8, padding=padding)
    convolution = variant(forward, operation, "bfloat16")
    check_exact(convolution, implementation, dataclasses.replace(scheme, split_k=1))

    unskipped = variant(
        layer((1, *result, 8), kernel, 8, padding=[((k - 1) // 2, k // 2) for k in kernel]),
        operation,
        "bfloat16",
    )
    plans = (best_plan(c, h100(), scheme.name, 1) for c in (convolution, unskipped))
    assert next(plans)["issued_flops"] < 0.7 * next(plans)["issued_flops"]


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: scheme.name)
def test_plans_count_what_the_kernel_does_and_no_banks_conflict(simulator, scheme):
    forward = layer((1, 2, 16, 8, 40), (2, 3, 1), 48, padding=[(1, 0), (1, 1), (0, 0)])
    if "series" in scheme.kernel:
        forward = layer((9, 50, 40), 20, 48, padding=[(19, 0)])
    number = number_of(scheme.name)
    operation = Operation.BACKWARD_WEIGHT if "weights" in scheme.kernel else Operation(number % 2)
    convolution = variant(forward, operation, "float32" if "tf32" in scheme.kernel else "bfloat16")
    if number // 2 % 2:
        convolution = convolution.replace(result_dtype=FLOAT32)
    counted, plan = counters_and_plan(simulator, convolution, scheme)
    assert counted["matrix_flops"] == pytest.approx(plan["issued_flops"], rel=1e-9)
    assert counted["tma_bytes"] == pytest.approx(plan["loaded_bytes"], rel=1e-9)
    assert counted["bank_conflicts_by_line"] == {}


@pytest.mark.parametrize(
    ("channels", "outputs", "stay"),
    [(64, 64, True), (256, 40, True), (192, 64, False), (64, 192, False)],
)
def test_weights_load_once_if_each_stage_always_holds_the_same(simulator, channels, outputs, stay):
    scheme = scheme_named("hopper_128x64x64_p128x64", split_k=1)
    convolution = layer((20, 128, channels), 1, outputs, "bfloat16")
    simulator.configure(multiprocessors=2)
    plan = best_plan(convolution, simulator.device(), scheme.name, split_k=1)
    check_exact(convolution, "simulator", scheme)
    loaded = simulator.counters()["tma_bytes"]
    assert loaded == plan["loaded_bytes"]
    steps = 20 * channels // 64 * math.ceil(outputs / 64)
    assert (loaded < steps * (128 + 64) * 128) == stay


@pytest.mark.parametrize(
    ("dtype", "launches"),
    [("bfloat16", ["dependent_reduce"]), ("float32", ["transpose", "dependent_reduce"])],
)
def test_a_split_gives_the_same_bits_in_any_order_of_blocks(simulator, dtype, launches):
    scheme = scheme_named("hopper_128x64x64_p128x64", split_k=2)
    convolution = layer((3, 9, 9, 64), 3, 32, dtype)
    operands, results = random_operands(convolution), []
    for seed in (1, 2):
        simulator.configure(seed=seed)
        results.append(compute(convolution, operands, "simulator", scheme).tobytes())
    assert results[0] == results[1]
    assert set(simulator.counters()["launches"]) == {
        f"jaxconv_{k}" for k in (scheme.name, *launches)
    }


@functools.cache
def full_size(name, operation):
    return LAYERS[name].convolution(operation)


@pytest.mark.parametrize(
    ("name", "x"), [("resnet50_3x3_64", (1, 56, 56, 64)), ("nnunet_32", (1, 3, 64, 16, 32))]
)
def test_a_halo_loads_far_less_input_than_im2col(simulator, name, x):
    offered = _native.cuda.plans(full_size(name, "forward").problem(), h100())
    part = layer(x, 3, x[-1], "bfloat16", padding=1)

    def input_bytes(family):
        best = next(plan["scheme"] for plan in offered if plan["family"] == family)
        scheme = next(scheme for scheme in SCHEMES if scheme.name == best)
        counted, _ = counters_and_plan(simulator, part, scheme)
        # A cluster multiplies each weight that it loads, fill included, by all its rows.
        weights = counted["matrix_flops"] / (scheme.stage[0] * scheme.cluster)
        weights *= x[-1] / scheme.stage[1]
        return counted["tma_bytes"] - counted["tma_fill_bytes"] - weights

    assert input_bytes("hopper") >= 2.5 * input_bytes("hopper_halo")


def is_bound_by_compute(one):
    # An H100 multiplies about this many times faster than it moves bytes.
    return one.flops / (2 * one.elements) > 270


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("name", [name for name in LAYERS if is_bound_by_compute(LAYERS[name])])
def test_most_tensor_core_slots_are_useful(name, operation):
    plan = best_plan(full_size(name, operation), h100())
    assert LAYERS[name].flops / plan["issued_flops"] * plan["wave_fill"] >= 0.8


def test_taps_that_see_only_padding_are_skipped():
    plan = best_plan(full_size("wan_vae_96", "forward"), h100())
    assert plan["issued_flops"] < 0.76 * LAYERS["wan_vae_96"].flops


@pytest.mark.parametrize(
    ("report", "faults"),
    [
        ("0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", 0),
        ("120 bytes stack frame, 280 bytes spill stores, 440 bytes spill loads", 2),
        ("ptxas info : (C7511) Potential Performance Loss: wgmma.mma_async instructions are", 1),
        ("ptxas info : (C7508) Potential Performance Loss: 'setmaxnreg' ignored", 1),
    ],
)
def test_the_build_refuses_what_ptxas_only_mentions(report, faults):
    tool = runpy.run_path(str(Path(__file__).parents[1] / "cmake" / "kernels.py"))
    assert len(tool["find_faults"](report)) == faults
