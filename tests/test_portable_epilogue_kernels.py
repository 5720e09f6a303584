"""The epilogue that all CUDA kernels share, through each kind of fragment."""

import dataclasses

import numpy as np
import pytest
from fused import call_of, check_steps, run_fused
from harness import DTYPES, FLOAT32, layer, needs_cuda_build, number_of, on_cuda_kernels, variant

from jaxconv import Operation, TilingScheme
from jaxconv._core.activations import ACTIVATIONS, activation_named

pytestmark = needs_cuda_build

DEPTHWISE = layer((2, 6, 9, 16), 3, 16, groups=16, padding=1)
# The start of a scheme's name, its split_k, and a layer for it.
KERNELS = {
    "portable": ("portable_128x32", 1, layer((2, 5, 7, 8), 3, 24, padding=1)),
    "unaligned": ("portable_128x64", 1, layer((2, 5, 7, 7), 3, 9, padding=1)),
    "split": ("portable_128x32", 2, layer((2, 5, 7, 16), 3, 9, padding=1)),
    "depthwise": ("depthwise_224x32", 1, DEPTHWISE),
    "rolling": ("depthwise_rolling_7x512", 1, DEPTHWISE),
    "rolling_7": ("depthwise_rolling_7x256", 1, layer((1, 8, 9, 8), 7, 8, groups=8, padding=3)),
    "grouped": ("grouped_64x64", 1, layer((2, 5, 7, 16), 3, 16, groups=4, padding=1)),
    "expand": ("expand", 1, layer((2, 5, 7, 3), 3, 24, padding=1)),
    "contract": ("contract", 1, layer((2, 5, 7, 24), 3, 3, padding=1)),
    "hopper": ("hopper_128x192", 1, layer((2, 5, 7, 16), 1, 200)),
    "swapped": ("hopper_swapped_224", 1, layer((1, 6, 8, 16), 3, 56, padding=1)),
}
WITHOUT_KEPT_SUMS = ("hopper", "swapped", "rolling_7")
RARE = [name for name in ACTIVATIONS if name not in (None, "relu", "silu", "gelu")]


def scheme_for(name):
    start, split_k, _ = KERNELS[name]
    scheme = next(s for s in TilingScheme.compiled() if s.name.startswith(start))
    return dataclasses.replace(scheme, split_k=split_k)


def value_of(name, seed, **steps):
    dtype = DTYPES[number_of(name, seed) % 3]
    return call_of(variant(KERNELS[name][2], Operation.FORWARD, dtype), **steps)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("name", KERNELS)
def test_the_steps_come_in_their_order(simulator, name, is_late):
    steps = {"scale": "batch", "bias_dtype": FLOAT32, "residual": True, "residual_is_late": is_late}
    call = value_of(
        name, is_late, **steps, activation="relu6", keeps_sums=name not in WITHOUT_KEPT_SUMS
    )
    check_steps(call, "simulator", scheme_for(name), poison=True)


@pytest.mark.parametrize("name", KERNELS)
def test_values_that_rotate_through_an_activation_return_to_their_places(simulator, name):
    call = value_of(name, 0, activation="exact_gelu", residual=True, residual_is_late=True)
    check_steps(call, "simulator", scheme_for(name), exact=False)


@pytest.mark.parametrize("activation", [*RARE, "leaky_relu(-2.0)", "elu(0.5)"])
@on_cuda_kernels
def test_an_activation_is_accurate_over_all_of_float32(implementation, activation):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 500), np.linspace(0, 8, 521), [3, np.inf]])
    x = np.array([*sizes, *-sizes, np.nan, 6], np.float32).reshape(1, -1, 4)
    call = call_of(layer(x.shape, 1, 4, groups=4), activation=activation)
    scheme = next(s for s in TilingScheme.compiled() if s.kernel == "depthwise")
    got = run_fused(call, [x, np.ones(call.w_shape, np.float32)], implementation, scheme)["result"]
    with np.errstate(invalid="ignore"):
        want = activation_named(activation).reference(x.astype(float))
    is_finite = np.isfinite(x)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite])
    bound = 2.0**-20 * (1 if activation == "sigmoid" else np.abs(x[is_finite]))
    assert (np.abs(got[is_finite] - want[is_finite]) <= bound).all()
