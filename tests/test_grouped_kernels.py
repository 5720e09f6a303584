"""Groups of 2 channels, and thin layers with groups, which is what `vmap` makes of a stem."""

import numpy as np
import pytest
from harness import (
    assert_same,
    best_plan,
    check_exact,
    check_example,
    compute,
    counters_and_plan,
    every_dtype,
    every_operation,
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
from jaxconv._tools.trials import SEVERAL_TILES, fused, with_several_tiles
from jaxconv._tuning.reference import reference

pytestmark = needs_cuda_build

# The schemes for forward, backward-data and backward-weight. A call that names one runs or raises.
EXPAND, CONTRACT = "expand_256x64x16_p32x64", "contract_256x32x64_p32x32"
SMALL_GROUPS = ("grouped_64x64x16_p32x32",) * 2 + ("grouped_weight_80x64x16_p80x8",)
STEM = (EXPAND, CONTRACT, "correlate_320x64x16_p80x64")
SHORT_STEM = (EXPAND, CONTRACT, "correlate_128x64x16_p32x64")
TO_IMAGE = (CONTRACT, EXPAND, "correlate_128x64x16_p32x64")

both_widths = pytest.mark.parametrize("dtype", ["bfloat16", "float32"])


def grouped(image, kernel, groups, inputs, outputs, **geometry):
    return layer((*image, groups * inputs), kernel, groups * outputs, groups=groups, **geometry)


KINDS = {
    "groups_of_2": (SMALL_GROUPS, grouped((1, 8, 16), 3, 32, 2, 2, padding=1)),
    "stems": (SHORT_STEM, grouped((1, 8, 32), 3, 4, 3, 16, stride=2, padding=1)),
    "to_images": (TO_IMAGE, grouped((1, 4, 16), 3, 4, 16, 3, padding=1)),
}

EDGES = {
    "ragged_octet": (SMALL_GROUPS, grouped((2, 5, 7), 3, 37, 2, 2, padding=1)),
    "one_group_of_2": (SMALL_GROUPS, grouped((2, 41), 4, 1, 2, 2, padding=[(3, 0)])),
    "phases": (SMALL_GROUPS, grouped((1, 9, 11), (3, 5), 12, 2, 2, stride=2, padding=2)),
    "subgrids": (SMALL_GROUPS, grouped((1, 3, 5, 6), (2, 3, 3), 8, 2, 2, dilation=2, padding=2)),
    "two_stems": (STEM, grouped((2, 11, 16), 7, 2, 3, 24, stride=2, padding=3)),
    "three_stems": (SHORT_STEM, grouped((2, 7, 16), 3, 3, 3, 8, stride=2, padding=1)),
    "odd_lines": (SHORT_STEM, grouped((2, 5, 9), 3, 5, 3, 8, padding=[(2, -1), (3, 2)])),
    "two_slices": (STEM, grouped((1, 6, 9), 3, 4, 3, 72, dilation=(1, 2), padding=2)),
    "whole_copies": (STEM, grouped((1, 3, 4, 7), 2, 3, 8, 24, stride=(1, 1, 2), padding=1)),
    "from_one": (SHORT_STEM, grouped((2, 83), 10, 10, 1, 24, stride=5)),
    "from_two": (SHORT_STEM, grouped((2, 5, 6), 3, 5, 2, 8, padding=1)),
    "to_three": (TO_IMAGE, grouped((2, 5, 9), 3, 4, 72, 3, padding=1)),
    "to_five": (TO_IMAGE, grouped((2, 21), 4, 7, 16, 5, dilation=2, padding=[(0, 7)])),
    "to_four": (TO_IMAGE, grouped((2, 4, 5), 2, 3, 8, 4, padding=1)),
}


@pytest.mark.parametrize("name", EDGES)
@every_operation
@on_cuda_kernels
def test_edges_are_exact_and_keep_nan_in_its_window(implementation, name, operation):
    schemes, forward = EDGES[name]
    number = number_of(name, int(operation))
    for dtype in (("bfloat16", "float16")[number % 2], "float32"):
        convolution = with_some_epilogue(variant(forward, operation, dtype), number)
        check_exact(convolution, implementation, scheme_named(schemes[operation]), poison=True)


@every_dtype
@pytest.mark.parametrize("name", KINDS)
@every_operation
@on_cuda_kernels
def test_fused_calls_are_exact_on_several_tiles(implementation, name, operation, dtype):
    schemes, forward = KINDS[name]
    if implementation == "cuda":
        device = _native.cuda.local_device()
    else:
        _native.simulator.configure(multiprocessors=1)
        device = _native.simulator.device()
    small = fused(variant(forward, operation, dtype))
    convolution, plan = with_several_tiles(small, device, schemes[operation])
    assert plan["tiles_per_block"] >= SEVERAL_TILES
    check_example(convolution, implementation, scheme_named(schemes[operation], split_k=1))


@both_widths
@pytest.mark.parametrize("name", KINDS)
@every_operation
@on_cuda_kernels
def test_groups_that_are_all_nan_leave_the_others_exact(implementation, name, operation, dtype):
    # Every third, so that a spoilt group takes each place in a word, an instruction and an octet.
    schemes, forward = KINDS[name]
    convolution = variant(forward, operation, dtype)
    operands = integer_operands(convolution)
    for operand in operands:
        operand.reshape(*operand.shape[:-1], forward.params.groups, -1)[..., 1::3, :] = np.nan
    want = reference(convolution, *operands)
    assert np.isfinite(want).mean() > 0.6
    assert_same(
        compute(convolution, operands, implementation, scheme_named(schemes[operation])), want
    )


@pytest.mark.parametrize("name", KINDS)
@on_cuda_kernels
def test_split_weight_gradients_are_exact(implementation, name):
    schemes, forward = KINDS[name]
    convolution = variant(forward, Operation.BACKWARD_WEIGHT, "bfloat16")
    check_exact(convolution, implementation, scheme_named(schemes[-1], split_k=3))


@every_operation
@on_cuda_kernels
def test_groups_of_2_round_tf32_to_nearest(implementation, operation):
    # Each value lies just below its integer, which truncation would miss.
    schemes, convolution = KINDS["groups_of_2"]
    convolution = convolution.with_operation(operation)
    operands = integer_operands(convolution)
    nearly = [operand * np.float32(1 - 2**-13) for operand in operands]
    got = compute(convolution, nearly, implementation, scheme_named(schemes[operation]))
    assert_same(got, reference(convolution, *operands))


@both_widths
@pytest.mark.parametrize("name", KINDS)
@every_operation
def test_plans_count_what_the_kernels_do(simulator, name, operation, dtype):
    schemes, forward = KINDS[name]
    convolution = variant(forward, operation, dtype)
    counted, plan = counters_and_plan(simulator, convolution, scheme_named(schemes[operation]))
    assert counted["matrix_flops"] == plan["issued_flops"]
    assert counted["loaded_bytes"] == plan["loaded_bytes"]


FULL_SIZE = {
    "groups_of_2": (SMALL_GROUPS, grouped((128, 56, 56), 3, 64, 2, 2, padding=1)),
    "strided_groups_of_2": (SMALL_GROUPS, grouped((128, 56, 56), 3, 64, 2, 2, stride=2, padding=1)),
    "two_stems": (STEM, grouped((64, 224, 224), 7, 2, 3, 64, stride=2, padding=3)),
    "three_stems": (STEM, grouped((32, 224, 224), 7, 3, 3, 64, stride=2, padding=3)),
    "eight_stems": (STEM, grouped((16, 224, 224), 7, 8, 3, 64, stride=2, padding=3)),
    "short_stems": (SHORT_STEM, grouped((16, 224, 224), 3, 8, 3, 32, stride=2, padding=1)),
    "to_images": (TO_IMAGE, grouped((1, 512, 512), 3, 4, 128, 3, padding=1)),
}


@every_dtype
@pytest.mark.parametrize("name", FULL_SIZE)
@every_operation
def test_full_size_layers_leave_the_portable_kernel(name, operation, dtype):
    schemes, forward = FULL_SIZE[name]
    plan = best_plan(variant(forward, operation, dtype), h100())
    assert plan["family"] == scheme_named(schemes[operation]).kernel


@pytest.mark.slow
@both_widths
@pytest.mark.parametrize("name", FULL_SIZE)
@every_operation
def test_full_size_plans_have_no_bank_conflicts(simulator, name, operation, dtype):
    convolution = variant(FULL_SIZE[name][1], operation, dtype)
    simulator.configure(last_blocks=2)  # Neighbouring groups start in different halves of a word.
    compute(convolution, [np.zeros(t.shape, t.dtype) for t in convolution.operands], "simulator")
    counted = simulator.counters()
    assert counted["matrix_flops"] > 0
    assert counted["bank_conflicts_by_line"] == {}
