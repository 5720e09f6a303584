"""The rolling depthwise kernels: their edges, epilogues, windows, banks and plans."""

import numpy as np
import pytest
from harness import (
    DTYPES,
    FLOAT32,
    assert_same,
    best_plan,
    check_close,
    check_exact,
    compute,
    counters_and_plan,
    every_dtype,
    every_operation,
    fusing,
    h100,
    integer_operands,
    layer,
    needs_cuda_build,
    number_of,
    on_cuda_kernels,
    scheme_named,
    variant,
    with_some_epilogue,
)

from jaxconv import Operation, _native
from jaxconv._tools.bench.layers import OPERATIONS, shipped_layers
from jaxconv._tools.trials import SEVERAL_TILES, fused
from jaxconv._tuning.reference import reference

pytestmark = needs_cuda_build

FORWARD, BACKWARD_DATA, BACKWARD_WEIGHT = Operation


def depthwise(x, kernel, **geometry):
    return layer(x, kernel, x[-1], groups=x[-1], **geometry)


# One for each filter that has a kernel. Their strips differ in width.
FILTERS = {
    "3x3": depthwise((2, 11, 19, 24), 3, padding=1),
    "3x3_strided": depthwise((2, 14, 22, 24), 3, stride=2, padding=1),
    "7x7": depthwise((2, 10, 17, 24), 7, padding=3),
    "causal": depthwise((2, 93, 24), 4, padding=[(3, 0)]),
}
every_filter = pytest.mark.parametrize("name", FILTERS)

EDGES = {
    "unpadded": depthwise((3, 9, 10, 8), 3),
    "cropped": depthwise((1, 12, 17, 40), 3, padding=[(-2, 1), (-1, -3)]),
    "padded_past_the_window": depthwise((2, 3, 4, 8), 3, padding=[(5, 6), (40, 9)]),
    "one_row": depthwise((5, 1, 8, 8), 3, padding=1),
    "strided_same": depthwise((2, 8, 16, 16), 3, stride=2, padding=[(0, 1), (0, 1)]),
    "strided_odd": depthwise((2, 9, 17, 8), 3, stride=2, padding=[(1, 1), (2, 2)]),
    "strided_with_unread_pixels": depthwise((2, 10, 12, 8), 3, stride=2),
    "strided_cropped": depthwise((1, 13, 15, 8), 3, stride=2, padding=[(-1, 5), (5, -3)]),
    "image_within_the_filter": depthwise((3, 2, 4, 8), 7, padding=3),
    "7x7_uneven": depthwise((1, 9, 8, 72), 7, padding=[(6, 0), (0, 6)]),
    "one_position": depthwise((3, 4, 136), 4),
    "three_taps": depthwise((1, 131, 8), 3, padding=[(2, 0)]),
    "two_taps": depthwise((9, 16, 8), 2, padding=[(0, 1)]),
    "one_tap": depthwise((2, 21, 8), 1),
    "series_padded_past_the_window": depthwise((2, 9, 8), 4, padding=[(45, 37)]),
    "series_cropped": depthwise((2, 50, 8), 4, padding=[(-9, -2)]),
}


def rolling_plans(convolution, device, split_k=0):
    plans = _native.cuda.plans(convolution.problem(), device, "", split_k)
    return [plan for plan in plans if plan["family"].startswith("depthwise_rolling")]


def rolling(convolution, split_k=None):
    """The rolling scheme that takes it. The harness fails if a call with a scheme goes to XLA."""
    return scheme_named(rolling_plans(convolution, h100())[0]["scheme"], split_k=split_k)


@pytest.mark.parametrize("name", EDGES)
@every_operation
@on_cuda_kernels
def test_edges_are_exact(implementation, name, operation):
    number = number_of(name, int(operation))
    convolution = with_some_epilogue(variant(EDGES[name], operation, DTYPES[number % 3]), number)
    check_exact(convolution, implementation, rolling(convolution), poison=True)


@every_filter
@every_operation
@every_dtype
def test_long_bands_are_exact_when_fused_and_have_no_bank_conflicts(
    simulator, name, operation, dtype
):
    # On one multiprocessor, with work for all its blocks, no band is cut short.
    forward = FILTERS[name]
    shapes = {tensor: (12, *forward.shapes[tensor][1:]) for tensor in "xy"}
    convolution = fused(variant(forward.with_shapes(forward.shapes | shapes), operation, dtype))
    counted, plan = counters_and_plan(simulator, convolution, rolling(convolution))
    assert counted["launches"] == {plan["symbol"]: 1}
    assert counted["bank_conflicts_by_line"] == {}


@every_filter
@pytest.mark.parametrize("split_k", [1, 2, 90])
def test_a_weight_gradient_is_exact_with_several_tiles_or_none_for_a_block(
    simulator, name, split_k
):
    forward = FILTERS[name]
    shapes = {tensor: (33, *forward.shapes[tensor][1:]) for tensor in "xy"}
    convolution = variant(forward.with_shapes(forward.shapes | shapes), BACKWARD_WEIGHT, "bfloat16")
    [plan] = rolling_plans(convolution, simulator.device(), split_k)
    assert split_k == 90 or plan["tiles_per_block"] >= SEVERAL_TILES
    check_exact(convolution, "simulator", rolling(convolution, split_k))


@every_filter
@pytest.mark.parametrize("activation", ["silu", "gelu"])
@on_cuda_kernels
def test_a_float32_result_takes_every_step(implementation, name, activation):
    operation = FORWARD if activation == "silu" else BACKWARD_DATA
    convolution = fused(variant(FILTERS[name], operation, "float16")).replace(result_dtype=FLOAT32)
    check_close(fusing(convolution, activation=activation), implementation, rolling(convolution))


@every_filter
@every_operation
@on_cuda_kernels
def test_a_nan_stays_in_its_window_and_channel(implementation, name, operation):
    # Each pixel along the image's edges is NaN in one channel, so that some taps never meet it.
    forward = FILTERS[name]
    channels = 2 * sum(forward.x_shape[1:-1]) // 8 * 8 + 8
    shapes = {tensor: (*shape[:-1], channels) for tensor, shape in forward.shapes.items()}
    convolution = variant(forward.with_shapes(shapes), operation, "bfloat16")
    lhs, rhs = integer_operands(convolution)
    is_edge = np.ones(lhs.shape[1:-1], bool)
    is_edge[(slice(1, -1),) * is_edge.ndim] = is_edge.ndim == 1
    for channel, pixel in enumerate(np.argwhere(is_edge)):
        lhs[(0, *pixel, channel)] = np.nan
    got = compute(convolution, (lhs, rhs), implementation, rolling(convolution))
    assert_same(got, reference(convolution, lhs, rhs))


@every_filter
@every_operation
def test_plans_count_what_the_kernels_load(simulator, name, operation):
    convolution = variant(FILTERS[name], operation, "bfloat16")
    counted, plan = counters_and_plan(simulator, convolution, rolling(convolution))
    assert counted["loaded_bytes"] == plan["loaded_bytes"]


@pytest.mark.parametrize(
    "forward",
    [
        depthwise((2, 9, 9, 12), 3),
        depthwise((2, 9, 9, 8), 3, dilation=2),
        depthwise((2, 9, 9, 8), 3, stride=(1, 2)),
        depthwise((2, 9, 9, 8), (3, 7)),
        depthwise((2, 9, 9, 8), (1, 4)),
        depthwise((2, 3, 9, 9, 8), (1, 3, 3)),
        depthwise((2, 20, 8), 5),
        layer((2, 9, 9, 8), 3, 16, groups=8),
    ],
    ids=["channels", "dilation", "strides", "oblong", "flat", "3d", "five_taps", "multiplier"],
)
@every_operation
def test_other_layers_are_left_to_other_kernels(forward, operation):
    assert not rolling_plans(variant(forward, operation, "bfloat16"), h100())


@pytest.mark.parametrize(
    "one",
    [one for one in shipped_layers(gpu_sized=True) if one.kind == "depthwise"],
    ids=lambda one: one.name,
)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_benchmark_gets_the_rolling_kernels(one, operation):
    convolution = one.convolution(operation, "bfloat16")
    assert best_plan(convolution, h100())["family"].startswith("depthwise_rolling")
