"""Every family, on tensors of over 2^32 elements, where no 32-bit offset reaches the end.

A small convolution lies in the far corner of a huge one that is zero elsewhere, and the simulator
runs only the last blocks. Pages that nobody touches cost no memory.
"""

import dataclasses
import math
import mmap

import numpy as np
import pytest
from harness import assert_same, fusing, integer_operands, layer, run_only, variant
from quantised import quantised

from jaxconv import Operation, TilingScheme
from jaxconv._core.fusion import Cotangent, Prologue
from jaxconv._core.schemes import families
from jaxconv._primitives.primitive import run
from jaxconv._tools.trials import fused
from jaxconv._tuning.reference import reference

pytestmark = pytest.mark.slow

FORWARD, BACKWARD_DATA, BACKWARD_WEIGHT = Operation
FAR = 2**32


def many_images(small, tensors="xy"):
    batch = FAR // min(math.prod(small.shapes[t][1:]) for t in tensors) + 64 * small.x_shape[0]
    return small.with_shapes({**small.shapes, **{t: (batch, *small.shapes[t][1:]) for t in "xy"}})


def many_images_of_x(small):
    return many_images(small, "x")


def long_rows(small):
    """Two series, each of over 2^32 bytes."""
    shape = (2, FAR // 2 // small.x_shape[-1] + 2**16, small.x_shape[-1])
    return small.with_shapes({**small.shapes, "x": shape, "y": shape})


def with_channels(small, inputs, outputs, in_group):
    (*x, _), (*w, _, _), (*y, _) = small.shapes.values()
    return small.with_shapes({"x": (*x, inputs), "w": (*w, in_group, outputs), "y": (*y, outputs)})


def many_groups(small):
    """A weight gradient sums over all pixels, so it is the channels that must be many."""
    channels = 2**20 + 2**17
    return with_channels(small, channels, channels, small.w_shape[-2])


def many_thin_groups(small):
    return with_channels(small, 2**20, 2**20, small.w_shape[-2])


def many_inputs(small):
    inputs = FAR // math.prod((*small.w_shape[:-2], small.w_shape[-1])) + 4096
    return with_channels(small, inputs, small.w_shape[-1], inputs)


def many_outputs(small):
    outputs = FAR // math.prod(small.w_shape[:-1]) // 8 * 9
    return with_channels(small, small.x_shape[-1], outputs, small.w_shape[-2])


def wide_dy(small):
    return with_channels(small, small.x_shape[-1], 2**20, small.w_shape[-2])


def wide_x(small):
    return with_channels(small, 2**20, small.w_shape[-1], 2**20)


def series(batch, **geometry):
    return layer((batch, 40, 16), 4, 16, padding=[(3, 0)], **geometry)


def image(channels, outputs=None, kernel=(3, 2), **geometry):
    padding = [(1, 1), (1, 0)]
    return layer((2, 8, 8, channels), kernel, outputs or channels, padding=padding, **geometry)


def all_pixels(channels, outputs=None, **geometry):
    """As many as a sum can take here. Times 2^20 channels, they are past 2^32."""
    return layer((9, 64, 8, channels), (3, 1), outputs or channels, padding=(1, 0), **geometry)


def sparse(channels, outputs, **geometry):
    """The stride leaves so few pixels of y that all the blocks can run."""
    return layer((1, 2**16, 16, channels), 1, outputs, stride=(2**16, 1), **geometry)


BOTH = (FORWARD, BACKWARD_DATA)
STRIDED = layer((2, 8, 8, 64), 2, 8, stride=(2, 3))

# The family or scheme, its operations, a small convolution, and how that grows.
CASES = {
    "im2col": ("hopper", BOTH, image(8), many_images),
    "im2col_rows": ("hopper", [FORWARD], series(1), long_rows),
    "im2col_scattered": ("hopper", [BACKWARD_DATA], STRIDED, many_images_of_x),
    "im2col_by_phase": ("hopper", [BACKWARD_DATA], image(16, stride=2), many_images_of_x),
    "im2col_matrix": ("hopper", BOTH, layer((2, 8, 8, 16), 1, 16), many_images),
    "im2col_outputs": ("hopper", [FORWARD], layer((2, 8, 512), 1, 8), many_outputs),
    "im2col_inputs": (
        "hopper",
        [BACKWARD_DATA, BACKWARD_WEIGHT],
        layer((2, 8, 8), 1, 512),
        many_inputs,
    ),
    "halo": ("hopper_halo", BOTH, image(16), many_images),
    "swapped": ("hopper_swapped", BOTH, image(16), many_images),
    "series": ("hopper_series", BOTH, series(2), many_images),
    "im2col_weights": ("hopper_weights", [BACKWARD_WEIGHT], all_pixels(8), many_groups),
    "tf32_weights": ("hopper_tf32_weights", [BACKWARD_WEIGHT], all_pixels(8), many_groups),
    "tf32x3": ("hopper_tf32x3", BOTH, image(8), many_images),
    "tf32x3_weights": ("hopper_tf32x3_weights", [BACKWARD_WEIGHT], all_pixels(8), many_groups),
    "halo_weights": ("hopper_halo_weights", [BACKWARD_WEIGHT], all_pixels(8), many_groups),
    "series_weights": (
        *("hopper_series_weights", [BACKWARD_WEIGHT]),
        *(layer((16, 288, 8), 2, 8, padding=[(1, 0)]), many_groups),
    ),
    "fused": ("hopper_fused", BOTH, image(8), many_images),
    "fused_halo": ("hopper_fused_halo", [FORWARD], image(16), many_images),
    "gated": ("hopper_gated", [BACKWARD_DATA], image(8), many_images),
    "gated_halo": ("hopper_gated_halo", [BACKWARD_DATA], image(16), many_images),
    "fused_weights": ("hopper_fused_weights", [BACKWARD_WEIGHT], all_pixels(8), many_groups),
    "fused_halo_weights": (
        *("hopper_fused_halo_weights", [BACKWARD_WEIGHT]),
        *(all_pixels(8), many_groups),
    ),
    "hopper_int8": ("hopper_int8", BOTH, image(16), many_images),
    "cooperative_int8": ("hopper_8bit", BOTH, image(16), many_images),
    "halo_int8": ("hopper_int8_halo", BOTH, image(16), many_images),
    "portable_int8": ("portable_int8", BOTH, image(16), many_images),
    "unaligned_int8": ("portable_int8", BOTH, image(7), many_images),
    "depthwise_int8": ("depthwise_int8", BOTH, image(16, groups=16), many_images),
    "bytewise_int8": ("depthwise_int8", BOTH, image(15, groups=5), many_images),
    "portable": ("portable", BOTH, image(8), many_images),
    "portable_rows": ("portable", [FORWARD], series(1), long_rows),
    "portable_unaligned": ("portable", BOTH, image(7), many_images),
    "portable_phases": ("portable", [BACKWARD_DATA], STRIDED, many_images_of_x),
    "portable_outputs": ("portable", [FORWARD], layer((2, 8, 512), 1, 8), many_outputs),
    "portable_inputs": (
        "portable",
        [BACKWARD_DATA, BACKWARD_WEIGHT],
        layer((2, 8, 8), 1, 512),
        many_inputs,
    ),
    "portable_weights": ("portable", [BACKWARD_WEIGHT], all_pixels(8), many_groups),
    "portable_tf32x3": ("portable_tf32x3", BOTH, image(8), many_images),
    "portable_tf32x3_weights": ("portable_tf32x3", [BACKWARD_WEIGHT], all_pixels(8), many_groups),
    "depthwise": ("depthwise", BOTH, image(16, groups=16), many_images),
    "depthwise_rows": ("depthwise", [FORWARD], series(1, groups=16), long_rows),
    "depthwise_unaligned": ("depthwise", BOTH, image(15, groups=15), many_images),
    "depthwise_phases": (
        "depthwise",
        [BACKWARD_DATA],
        image(16, groups=16, stride=2),
        many_images_of_x,
    ),
    "depthwise_weights": (
        "depthwise_weight",
        [BACKWARD_WEIGHT],
        all_pixels(8, groups=8),
        many_groups,
    ),
    "rolling": (
        *("depthwise_rolling_7x512x9_p7x4", BOTH),
        *(image(16, kernel=3, groups=16), many_images),
    ),
    "rolling_phases": (
        *("depthwise_rolling_4x512x9_p4x4", [BACKWARD_DATA]),
        *(image(16, kernel=3, groups=16, stride=2), many_images_of_x),
    ),
    "rolling_rows": ("depthwise_rolling_8x512x4_p8x4", [FORWARD], series(1, groups=16), long_rows),
    "rolling_weights": (
        *("depthwise_rolling_weight_112x32x9_p7x4", [BACKWARD_WEIGHT]),
        *(layer((9, 64, 8, 8), 3, 8, padding=1, groups=8), many_groups),
    ),
    "grouped": ("grouped", BOTH, image(16, groups=4), many_images),
    "grouped_rows": ("grouped", [FORWARD], series(1, groups=4), long_rows),
    "grouped_phases": ("grouped", [BACKWARD_DATA], image(16, groups=2, stride=2), many_images_of_x),
    "grouped_weights": ("grouped_weight", [BACKWARD_WEIGHT], all_pixels(8, groups=2), many_groups),
    "grouped_by_two": ("grouped", BOTH, image(16, groups=8), many_images),
    "expand": ("expand", BOTH, image(16), many_images),
    "expand_groups": ("expand", BOTH, image(24, groups=2), many_images),
    "contract": ("contract", BOTH, image(16), many_images),
    "contract_groups": ("contract", BOTH, image(16, groups=2), many_images),
    "contract_phases": ("contract", [BACKWARD_DATA], image(16, stride=2), many_images_of_x),
    "correlate_wide_x": ("correlate", [BACKWARD_WEIGHT], all_pixels(8, 1), wide_x),
    "correlate_wide_dy": ("correlate", [BACKWARD_WEIGHT], all_pixels(1, 8), wide_dy),
    "correlate_groups": (
        "correlate",
        [BACKWARD_WEIGHT],
        all_pixels(16, groups=2),
        many_thin_groups,
    ),
    "correlate_thin": ("correlate", [BACKWARD_WEIGHT], sparse(16, 8), many_images_of_x),
}

# The further steps of some cases. A second result would not fit in memory.
AFFINE = {"prologue": Prologue(affine="batch", activation="relu")}
GATE = {**AFFINE, "input": "result", "bias_dtype": None, "cotangent": Cotangent(activation="relu")}
STEPS = {
    name: GATE if "gated" in name else AFFINE for name in CASES if name[:5] in ("fused", "gated")
}


def corner(shape):
    return tuple(slice(-size, None) for size in shape)


def in_far_corner(small, shape):
    pages = mmap.mmap(-1, small.itemsize * math.prod(shape), flags=mmap.MAP_PRIVATE)
    array = np.frombuffer(pages, small.dtype).reshape(shape)
    array[corner(small.shape)] = small
    return array


def scheme_for(name, operation):
    family = CASES[name][0]
    if (family, operation) == ("hopper", BACKWARD_WEIGHT):
        family = "hopper_weights"
    schemes = [
        scheme for scheme in TilingScheme.compiled() if family in (scheme.kernel, scheme.name)
    ]
    return dataclasses.replace(
        min(schemes, key=lambda s: (s.stage[1] < 32, math.prod(s.stage))), split_k=1
    )


@pytest.mark.parametrize(
    ("name", "operation"),
    [pytest.param(n, o, id=f"{n}-{o.name.lower()}") for n, case in CASES.items() for o in case[1]],
)
def test_the_far_corner_is_right(simulator, name, operation):
    # With this many multiprocessors, a block of a persistent kernel has few tiles too.
    simulator.configure(
        multiprocessors=1 << 26, last_blocks=1 if operation == BACKWARD_WEIGHT else 8
    )
    _, _, forward, grow = CASES[name]
    dtype = "float32" if "tf32" in name else "bfloat16"
    small = fusing(
        fused(variant(forward, operation, dtype)), activation=None, **STEPS.get(name, {})
    )
    if "int8" in name:
        steps = {"scale": "image", "residual": True}
        small = quantised(forward, "int8", dtype, operation == BACKWARD_DATA, **steps)
    huge, operands = grow(small), integer_operands(small)
    if name == "correlate_wide_x":  # The sums that this spoils are made again, element by element.
        operands[0][-1, -1, -1, -1] = np.inf

    def corner_of_result(*arrays):
        result = run(huge, *arrays, implementation="simulator", tiling=scheme_for(name, operation))
        return result[corner(small.result.shape)]

    spread = [in_far_corner(a, t.shape) for a, t in zip(operands, huge.operands, strict=True)]
    got = run_only("simulator", corner_of_result, *spread, calls=1)
    written = ~np.isnan(got)  # The simulator starts a result as NaN.
    assert written.any(), "nothing was written to the corner"
    assert_same(got[written], reference(small, *operands)[written])


def test_no_family_or_operation_is_left_out():
    tested = {
        (scheme_for(n, o).kernel, o.name.lower()) for n, case in CASES.items() for o in case[1]
    }
    assert tested == {(family.name, o) for family in families() for o in family.operations}
