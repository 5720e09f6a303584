"""The same bits on every run, one rounding, and NaN that stays where it belongs."""

import numpy as np
import pytest
from harness import (
    DTYPES,
    FLOAT32,
    assert_same,
    check_exact,
    compute,
    every_operation,
    fusing,
    integers,
    layer,
    number_of,
    random_operands,
    run_only,
    variant,
)

import jaxconv
from jaxconv import Operation

KINDS = {
    "dense": layer((3, 7, 9, 24), 3, 16, padding=1),
    "strided": layer((3, 10, 11, 16), 2, 16, stride=3),
    "odd_channels": layer((3, 6, 7, 5), 3, 7, padding=1),
    "stem": layer((3, 14, 15, 3), 5, 16, stride=2, padding=2),
    "wide_groups": layer((3, 21, 48), 3, 48, groups=2, padding=1),
    "small_groups": layer((3, 6, 7, 16), 3, 16, groups=4, padding=1),
    "depthwise": layer((3, 7, 9, 16), 3, 16, groups=16, padding=1),
    "causal": layer((24, 20, 1), 4, 1, padding=[(3, 0)]),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def in_some_dtype(convolution, operation):
    return variant(convolution, operation, DTYPES[number_of(str(convolution), int(operation)) % 3])


@every_operation
@every_kind
def test_nan_and_inf_stay_in_their_window_image_and_group(implementation, kind, operation):
    # The reference multiplies nothing that is outside a window, so equality shows any leak.
    convolution = in_some_dtype(KINDS[kind], operation)
    if operation != Operation.BACKWARD_WEIGHT:
        convolution = fusing(convolution, activation="relu")
    check_exact(convolution, implementation, poison=True)


@every_operation
@pytest.mark.parametrize(
    "convolution",
    [layer((8, 12, 12, 16), 3, 16, padding=1), layer((8, 12, 12, 16), 3, 16, groups=16)],
    ids=["dense", "depthwise"],
)
def test_every_run_and_schedule_gives_the_same_bits(implementation, convolution, operation):
    convolution = variant(convolution, operation, "bfloat16").replace(result_dtype=FLOAT32)
    operands = random_operands(convolution)
    results = set()
    for seed in range(2 if implementation == "simulator" else 6):
        if implementation == "simulator":
            jaxconv._native.simulator.configure(seed=seed)
        results.add(compute(convolution, operands, implementation).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("kind", ["dense", "odd_channels", "depthwise"])
def test_the_result_is_rounded_once(implementation, kind):
    # The sum, 257, is no bfloat16. Rounded before the bias and residual, it would leave 0.
    convolution = KINDS[kind]
    groups = convolution.params.groups
    x = np.ones(convolution.x_shape, "bfloat16")
    w = np.zeros(convolution.w_shape, "bfloat16")
    w[0, 0, 0], w[2, 2, 0] = 256, 1
    y_shape = (3, x.shape[1] - 2, x.shape[2] - 2, w.shape[-1])
    bias, residual = np.full(y_shape[-1], -128, x.dtype), np.full(y_shape, -128, x.dtype)

    def f(x, w, bias, residual):
        options = {"padding": "VALID", "groups": groups, "implementation": implementation}
        return jaxconv.conv(x, w, bias=bias, residual=residual, **options)

    assert_same(run_only(implementation, f, x, w, bias, residual, calls=1), np.ones(y_shape))


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_smooth_activations_survive_extreme_inputs(implementation, activation):
    values = np.array([-3e38, -1e13, -200, 0, 200, 1e13, 3e38, np.inf, np.nan], np.float32)
    x, w = np.zeros((1, 4, 8), np.float32), integers((1, 8, len(values)))

    def f(x, w, bias):
        return jaxconv.conv(x, w, bias=bias, activation=activation, implementation=implementation)

    got = run_only(implementation, f, x, w, values)[0, 0]
    np.testing.assert_allclose(got, np.maximum(values, 0), rtol=1e-6, atol=1e-30)
