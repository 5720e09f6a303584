"""Every implementation, with the kernel of its own choice, against the reference."""

import jax.numpy as jnp
import pytest
from harness import (
    DTYPES,
    FLOAT32,
    check_close,
    check_exact,
    every_dtype,
    every_operation,
    fusing,
    layer,
    number_of,
    variant,
    with_some_epilogue,
)

from jaxconv import Operation
from jaxconv._core.activations import ACTIVATIONS

GEOMETRIES = {
    "16x16_16_to_32": layer((2, 16, 16, 16), 3, 32, padding=1),
    "32x32_32_to_16": layer((1, 32, 32, 32), 3, 16, padding=1),
    "pointwise": layer((3, 7, 9, 40), 1, 24),
    "one_pixel": layer((1, 1, 1, 8), 1, 8),
    "1d": layer((3, 45, 24), 5, 40, padding=[(3, 1)]),
    "3d": layer((2, 4, 5, 6, 8), (2, 3, 3), 24, padding=[(1, 0), (1, 1), (0, 2)]),
    "strided": layer((2, 15, 14, 16), 3, 24, stride=2, padding=[(0, 1), (1, 1)]),
    "strided_3d": layer((1, 7, 6, 9, 16), 3, 8, stride=(2, 1, 3), padding=1),
    "stride_over_kernel": layer((2, 14, 17, 8), (1, 2), 16, stride=(2, 5)),
    "stride_over_8": layer((2, 95, 16), 12, 8, stride=10, padding=3),
    "dilated": layer((2, 13, 15, 16), (3, 2), 16, dilation=(2, 5), padding=2),
    "dilated_and_strided": layer((2, 17, 16, 8), 3, 16, stride=(2, 4), dilation=(3, 2), padding=2),
    "cropped": layer((2, 11, 12, 16), (2, 3), 8, padding=[(-2, 3), (1, -3)]),
    "padding_over_kernel": layer((1, 5, 6, 8), 2, 16, padding=[(4, 0), (3, 5)]),
    "all_padding": layer((2, 3, 8), 2, 8, padding=[(-5, 9)]),
    "odd_channels": layer((2, 9, 8, 7), 3, 13, padding=1),
    "stem": layer((2, 21, 19, 3), 7, 16, stride=2, padding=3),
    "patches": layer((2, 16, 24, 3), 8, 24, stride=8),
    "one_channel": layer((2, 12, 13, 1), (3, 5), 1, padding=2),
    "to_rgb": layer((1, 12, 11, 32), 3, 3, padding=1),
    "wide_groups": layer((2, 30, 96), 5, 64, groups=2, padding=2),
    "small_groups": layer((2, 9, 7, 24), 3, 24, groups=6, padding=1),
    "odd_groups": layer((2, 9, 7, 9), 3, 15, groups=3, stride=2, padding=1),
    "groups_to_one": layer((2, 19, 20), 3, 5, groups=5),
    "depthwise": layer((2, 11, 10, 24), 3, 24, groups=24, padding=1),
    "depthwise_strided": layer((2, 13, 12, 16), 5, 16, groups=16, stride=2, padding=2),
    "depthwise_causal": layer((2, 37, 19), 4, 19, groups=19, dilation=2, padding=[(6, 0)]),
    "depthwise_multiplier": layer((2, 8, 9, 5), 3, 15, groups=5, padding=1),
    "depthwise_3d": layer((1, 5, 6, 7, 8), 3, 8, groups=8, padding=1),
}

# One of each kind that has a kernel of its own.
KINDS = ("16x16_16_to_32", "strided", "odd_channels", "stem", "small_groups", "depthwise")


@every_operation
@pytest.mark.parametrize("name", GEOMETRIES)
def test_small_integers_are_exact(implementation, name, operation):
    number = number_of(name, int(operation))
    # The simulator is too slow for the whole grid.
    for dtype in [DTYPES[number % 3]] if implementation == "simulator" else DTYPES:
        convolution = variant(GEOMETRIES[name], operation, dtype)
        check_exact(with_some_epilogue(convolution, number_of(number, dtype)), implementation)


@every_dtype
@every_operation
@pytest.mark.parametrize("name", KINDS[1::2])
def test_random_data_is_within_the_error_bound(implementation, name, operation, dtype):
    check_close(variant(GEOMETRIES[name], operation, dtype), implementation)


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
@pytest.mark.parametrize("operation", list(Operation)[:2], ids=lambda o: o.name.lower())
@pytest.mark.parametrize("name", KINDS[1:])
def test_the_epilogue_runs_in_float32_before_rounding(implementation, name, operation, activation):
    # The bound allows for one rounding to 16 bits, not for two.
    dtype = DTYPES[number_of(name, int(operation), activation) % 3]
    convolution = fusing(
        variant(GEOMETRIES[name], operation, dtype),
        bias_dtype=jnp.dtype(dtype) if activation == "silu" else FLOAT32,
        residual=True,
        activation=activation,
    )
    check_close(convolution, implementation)


@pytest.mark.parametrize("architecture", [80, 89])
@every_operation
@pytest.mark.parametrize("name", KINDS[1:])
def test_the_simulator_posing_as_an_older_gpu_is_exact(simulator, name, operation, architecture):
    simulator.configure(architecture=architecture, multiprocessors=4)
    number = number_of(name, int(operation), architecture)
    convolution = variant(GEOMETRIES[name], operation, DTYPES[number % 3])
    check_exact(with_some_epilogue(convolution, number), "simulator")
