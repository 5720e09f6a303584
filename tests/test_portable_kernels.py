"""The kernels that work from plain pointers: their own edges, their counts and their banks."""

import dataclasses

import numpy as np
import pytest
from harness import (
    assert_same,
    best_plan,
    check_exact,
    compute,
    counters_and_plan,
    every_operation,
    h100,
    integer_operands,
    layer,
    number_of,
    on_cuda_kernels,
    variant,
    with_some_epilogue,
)

from jaxconv import Operation, TilingScheme, _native
from jaxconv._tools.bench.layers import OPERATIONS, shipped_layers
from jaxconv._tuning.reference import reference

pytestmark = pytest.mark.skipif(not _native.has_cuda, reason="this build has no CUDA kernels")

# The families that run a kind of layer, forward, backward-data and backward-weight.
PORTABLE = ("portable",) * 3
DEPTHWISE = ("depthwise", "depthwise", "depthwise_weight")
ROLLING = ("depthwise_rolling", "depthwise_rolling", "depthwise_rolling_weight")
GROUPED = ("grouped", "grouped", "grouped_weight")
THIN_X = ("expand", "contract", "correlate")
THIN_Y = ("contract", "expand", "correlate")
FAR = 2**31 - 1


def depthwise(x, kernel, multiplier=1, **geometry):
    return layer(x, kernel, x[-1] * multiplier, groups=x[-1], **geometry)


def grouped(x, kernel, width, **geometry):
    return layer(x, kernel, x[-1], groups=x[-1] // width, **geometry)


EDGES = {
    "odd_channels": (PORTABLE, layer((2, 5, 7, 7), 3, 9, padding=1)),
    "pairs_of_channels": (PORTABLE, layer((2, 30, 18), 5, 30, groups=3, padding=[(-2, 3)])),
    "phases_without_taps": (PORTABLE, layer((2, 40, 8), 3, 8, stride=12, dilation=8, padding=5)),
    "stride_past_the_image": (PORTABLE, layer((3, 4, 5, 8), 2, 8, stride=(9, 1000), padding=1)),
    "coordinates_wrap": (
        PORTABLE,
        layer((2, 9, 8), 2, 8, stride=FAR, dilation=FAR, padding=[(FAR, FAR)]),
    ),
    "depthwise_odd_channels": (DEPTHWISE, depthwise((2, 9, 11, 35), 3, padding=1)),
    "depthwise_long_rows": (DEPTHWISE, depthwise((1, 8, 21, 8), (19, 13), padding=(9, 6))),
    "depthwise_subgrids": (DEPTHWISE, depthwise((2, 70, 8), 3, dilation=16, padding=[(32, 0)])),
    "depthwise_dilated_stride": (
        DEPTHWISE,
        depthwise((2, 11, 13, 8), 3, stride=2, dilation=(2, 3)),
    ),
    "depthwise_multiplier": (DEPTHWISE, depthwise((2, 4, 5, 6, 12), 2, 3, stride=(1, 2, 1))),
    "depthwise_upsampling": (DEPTHWISE, depthwise((1, 50, 8), 16, stride=8, padding=4)),
    "odd_number_of_groups": (GROUPED, grouped((2, 7, 9, 20), 3, 4, padding=1)),
    "groups_with_many_taps": (GROUPED, grouped((1, 9, 11, 24), (3, 5), 8, stride=2, padding=2)),
    "groups_on_subgrids": (GROUPED, grouped((1, 3, 7, 9, 16), (2, 3, 3), 4, dilation=2, padding=2)),
    "stem_with_odd_rows": (THIN_X, layer((2, 15, 17, 3), 7, 24, stride=2, padding=3)),
    "video_stem": (THIN_X, layer((1, 4, 9, 16, 3), (3, 5, 5), 16, stride=(1, 2, 2), padding=1)),
    "dilated_stem": (
        THIN_X,
        layer((2, 9, 20, 2), 3, 72, dilation=(2, 3), padding=[(3, -1), (4, 2)]),
    ),
    "stem_with_unordered_terms": (THIN_X, layer((1, 23, 26, 3), 11, 16, stride=4, padding=2)),
    "to_image": (THIN_Y, layer((2, 9, 19, 72), 3, 3, padding=1)),
    "to_five_channels": (THIN_Y, layer((2, 41, 16), 4, 5, dilation=2, padding=[(0, 7)])),
}

# Small copies of the layers that each family is for.
USUAL = {
    "dense": (PORTABLE, layer((2, 10, 12, 64), 3, 128, padding=1)),
    "dense_strided": (PORTABLE, layer((2, 12, 12, 32), 3, 64, stride=2, padding=1)),
    "depthwise_7": (DEPTHWISE, depthwise((1, 14, 28, 64), 7, padding=3)),
    "depthwise_strided": (DEPTHWISE, depthwise((1, 16, 32, 64), 3, stride=2, padding=1)),
    "causal": (DEPTHWISE, depthwise((4, 112, 64), 4, padding=[(3, 0)])),
    "groups_of_4": (GROUPED, grouped((1, 16, 16, 64), 3, 4, padding=1)),
    "stem": (THIN_X, layer((1, 32, 64, 3), 7, 64, stride=2, padding=3)),
    "to_rgb": (THIN_Y, layer((1, 16, 32, 64), 3, 3, padding=1)),
}


def schemes_of(family):
    return [scheme for scheme in TilingScheme.compiled() if scheme.kernel == family]


def one_scheme(family, *names):
    schemes = schemes_of(family)
    return schemes[number_of(*names) % len(schemes)]


@pytest.mark.parametrize("name", EDGES)
@every_operation
@on_cuda_kernels
def test_edges_are_exact_and_keep_nan_in_its_window(implementation, name, operation):
    families, forward = EDGES[name]
    number = number_of(name, int(operation))
    dtype = ("bfloat16", "float16", "float32")[number % 3]
    convolution = with_some_epilogue(variant(forward, operation, dtype), number)
    check_exact(convolution, implementation, one_scheme(families[operation], name), poison=True)


@pytest.mark.parametrize("name", ["odd_channels", "depthwise_subgrids", "to_image"])
@on_cuda_kernels
def test_parts_that_have_nothing_to_sum_are_zero(implementation, name):
    families, forward = EDGES[name]
    convolution = variant(forward, Operation.BACKWARD_WEIGHT, "bfloat16")
    scheme = one_scheme(families[Operation.BACKWARD_WEIGHT], name)
    split_k = 2 if families is PORTABLE else 40
    check_exact(convolution, implementation, dataclasses.replace(scheme, split_k=split_k))


@pytest.mark.parametrize("name", ["dense", "groups_of_4", "stem", "to_rgb"])
@every_operation
@on_cuda_kernels
def test_tf32_operands_are_rounded_to_nearest(implementation, name, operation):
    # Each value lies just below its integer, which truncation would miss.
    families, forward = USUAL[name]
    convolution = variant(forward, operation, "float32")
    operands = integer_operands(convolution)
    nearly = [operand * np.float32(1 - 2**-13) for operand in operands]
    got = compute(convolution, nearly, implementation, one_scheme(families[operation], name))
    assert_same(got, reference(convolution, *operands))


@pytest.mark.parametrize("name", USUAL)
@every_operation
def test_plans_count_what_the_kernels_do(simulator, name, operation):
    families, forward = USUAL[name]
    convolution = variant(forward, operation, "bfloat16")
    counted, plan = counters_and_plan(simulator, convolution, one_scheme(families[operation], name))
    assert counted["matrix_flops"] == plan["issued_flops"]
    # Rows of a thin tensor are copied in whole pieces, which the plan counts on average.
    slack = 0.05 if families in (THIN_X, THIN_Y) else 0
    assert counted["loaded_bytes"] == pytest.approx(plan["loaded_bytes"], rel=slack)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["dense", "depthwise_7", "causal", "groups_of_4", "stem"])
@every_operation
def test_there_are_no_bank_conflicts(simulator, name, operation, dtype):
    families, forward = USUAL[name]
    # Slices of 16 channels read four rows at once, and conflict where those are not neighbours.
    for scheme in (s for s in schemes_of(families[operation]) if s.stage[1] > 16):
        counted, _ = counters_and_plan(simulator, variant(forward, operation, dtype), scheme)
        assert counted["bank_conflicts_by_line"] == {}


BOUND_BY_MEMORY = [
    one
    for one in shipped_layers(gpu_sized=True)
    if one.groups >= 32 or (min(one.w[-2:]) <= 3 and one.name != "vit_b16_patches")
]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("one", BOUND_BY_MEMORY, ids=lambda one: one.name)
def test_the_plans_of_the_benchmark_have_no_bank_conflicts(simulator, one, operation, dtype):
    convolution = one.convolution(operation, dtype)
    simulator.configure(last_blocks=1)
    simulator.reset_counters()
    compute(convolution, [np.zeros(t.shape, t.dtype) for t in convolution.operands], "simulator")
    counted = simulator.counters()
    assert counted["loaded_bytes"] > 0 == counted["tma_bytes"]
    assert counted["bank_conflicts_by_line"] == {}


FULL_SIZE = {
    "depthwise_5": (DEPTHWISE, depthwise((64, 28, 28, 192), 5, padding=2)),
    "depthwise_strided": (ROLLING, depthwise((64, 56, 56, 144), 3, stride=2, padding=1)),
    "dilated_causal": (DEPTHWISE, depthwise((8, 32000, 512), 3, dilation=128, padding=[(256, 0)])),
    "groups_of_8": (GROUPED, grouped((128, 28, 28, 256), 3, 8, padding=1)),
    "stem": (THIN_X, layer((128, 224, 224, 3), 3, 32, stride=2, padding=1)),
    "to_rgb": (THIN_Y, layer((4, 512, 512, 64), 3, 3, padding=1)),
}


@pytest.mark.parametrize("name", FULL_SIZE)
@every_operation
def test_layers_bound_by_memory_get_their_family_and_load_little(name, operation):
    families, forward = FULL_SIZE[name]
    convolution = variant(forward, operation, "bfloat16")
    plan = best_plan(convolution, h100())
    assert plan["family"] == families[operation]
    assert plan["loaded_bytes"] < 2 * sum(2 * np.prod(t.shape) for t in convolution.operands)


def test_more_pixels_than_32_bits_count_are_refused():
    convolution = layer((2**16, 2**15 + 1, 3), 1, 3, "bfloat16")
    with pytest.raises(ValueError, match=r"at most \d+ pixels.*Split the batch"):
        best_plan(convolution, h100())
