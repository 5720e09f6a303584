"""The CUDA kernels for int8 and fp8. Every check fails unless one kernel does all of the call."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from fused import call_of, run_fused
from harness import (
    assert_same,
    best_plan,
    h100,
    layer,
    needs_cuda_build,
    number_of,
    on_cuda_kernels,
    poisoned,
    random_operands,
)
from quantised import EPILOGUES, FP8, check_quantised, quantised

from jaxconv import TilingScheme, _native
from jaxconv._core.activations import ACTIVATIONS
from jaxconv._core.fusion import Requantise
from jaxconv._core.schemes import families
from jaxconv._tuning.quantised_trials import quantised_operands
from jaxconv._tuning.reference import reference

pytestmark = needs_cuda_build

FAMILIES = {family.name: family for family in families() if "int8" in family.dtypes}
SCHEMES = [scheme for family in FAMILIES.values() for scheme in family.schemes]
[WIDE, TALL, SQUARE], [PING_PONG], [HALO], [PORTABLE], [DEPTHWISE] = (
    f.schemes for f in FAMILIES.values()
)
KERNELS = [(scheme, dtype) for scheme in SCHEMES for dtype in FAMILIES[scheme.kernel].dtypes]
RESULTS = {"int32": {"result": "int32"}, **EPILOGUES}

both_ways = pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])


def named(value):
    return value.name if isinstance(value, TilingScheme) else None


def tiling_for(implementation, scheme, split_k=1):
    if implementation == "cuda":
        if not FAMILIES[scheme.kernel].runs_on(_native.cuda.local_device().architecture):
            pytest.skip(f"the kernel needs {FAMILIES[scheme.kernel].target}")
    else:
        _native.simulator.configure(multiprocessors=2)
    return dataclasses.replace(scheme, split_k=split_k)


def ragged_for(scheme):
    """Several images in a tile, several tiles, and a last step that is short."""
    if scheme == DEPTHWISE:
        return layer((3, 5, 11, 24), 3, 24, padding=1, groups=24)
    return layer((3, 9, 7, 48), (3, 1), 48, padding=(1, 0))


@pytest.mark.parametrize("epilogue", RESULTS)
@pytest.mark.parametrize("scheme", [WIDE, PORTABLE, DEPTHWISE], ids=named)
@on_cuda_kernels
def test_each_epilogue_is_exact(implementation, scheme, epilogue):
    transposed = number_of(scheme.name, epilogue) % 2
    call = quantised(ragged_for(scheme), transposed=transposed, **RESULTS[epilogue])
    check_quantised(call, implementation, tiling_for(implementation, scheme))


@pytest.mark.parametrize("epilogue", ["int32", "image_scale", "kept_output"])
@pytest.mark.parametrize("scheme", [PORTABLE, DEPTHWISE], ids=named)
@on_cuda_kernels
def test_each_result_is_exact_in_runs_that_are_not_whole(implementation, scheme, epilogue):
    call = quantised(layer((3, 9, 7), 3, 21, groups=7), **RESULTS[epilogue])
    check_quantised(call, implementation, tiling_for(implementation, scheme))


@both_ways
@pytest.mark.parametrize(("scheme", "dtype"), [k for k in KERNELS if k[0] != DEPTHWISE], ids=named)
@on_cuda_kernels
def test_each_kernel_is_exact_across_its_tiles(implementation, scheme, dtype, transposed):
    rows, columns = scheme.stage[:2]
    inputs, outputs = (144, columns + 16)[:: -1 if transposed else 1]
    forward = layer((2, rows // 16 + 1, 9, inputs), (3, 1), outputs, padding=(1, 0))
    epilogue = list(EPILOGUES.values())[number_of(scheme.name, dtype, transposed) % len(EPILOGUES)]
    call = quantised(forward, dtype, transposed=transposed, **epilogue)
    check_quantised(call, implementation, tiling_for(implementation, scheme))


GEOMETRIES = {
    "strided": (PING_PONG, layer((2, 9, 11, 16), 3, 32, stride=2, padding=[(0, 1), (1, 1)])),
    "phases_without_taps": (TALL, layer((2, 10, 9, 16), 2, 16, stride=(3, 4), dilation=(1, 2))),
    "groups_in_1d": (PING_PONG, layer((2, 40, 3 * 32), 3, 3 * 96, groups=3, dilation=2, padding=1)),
    "3d": (PING_PONG, layer((1, 3, 5, 6, 16), (2, 1, 2), 16, padding=[(1, 0), (0, 0), (1, 1)])),
    "matrix": (WIDE, layer((2, 5, 7, 112), 1, 80)),
    "patches": (PING_PONG, layer((2, 8, 8, 8), 2, 16, stride=2)),
    "halo_in_3d": (HALO, layer((1, 2, 35, 9, 32), (2, 3, 2), 16, padding=[(1, 0), (0, 1), (1, 1)])),
    "stem": (PORTABLE, layer((2, 13, 11, 3), 7, 20, stride=2, padding=3)),
    "odd_channels": (PORTABLE, layer((2, 9, 8, 13), (3, 2), 67, padding=[(-1, 2), (1, 0)])),
    "groups_of_words": (PORTABLE, layer((1, 3, 4, 5, 24), 2, 40, groups=2, stride=(1, 2, 3))),
    "depthwise": (DEPTHWISE, layer((2, 9, 19, 16), (5, 3), 16, stride=2, padding=2, groups=16)),
    "depthwise_3d": (DEPTHWISE, layer((2, 3, 4, 9, 8), 2, 8, dilation=2, padding=1, groups=8)),
    "multiplier": (DEPTHWISE, layer((2, 37, 5), 4, 15, stride=3, padding=[(3, -1)], groups=5)),
    "far_padding": (DEPTHWISE, layer((2, 5, 6, 8), 3, 8, padding=10**9, stride=10**9, groups=8)),
    **{
        f"groups_of_{n}": (DEPTHWISE, layer((2, 4, 11, 24), (2, 3), 24, padding=1, groups=24 // n))
        for n in (2, 3, 4, 8)
    },
}


@both_ways
@pytest.mark.parametrize("name", GEOMETRIES)
@on_cuda_kernels
def test_each_geometry_is_exact(implementation, name, transposed):
    scheme, forward = GEOMETRIES[name]
    call = quantised(forward, transposed=transposed, **EPILOGUES["scale"])
    check_quantised(call, implementation, tiling_for(implementation, scheme))


@on_cuda_kernels
def test_patches_of_three_channels_reach_tma_with_the_whole_epilogue(implementation):
    call = quantised(layer((2, 32, 48, 3), 16, 32, stride=16), **EPILOGUES["requantise"])
    check_quantised(call, implementation, tiling_for(implementation, PING_PONG))


@pytest.mark.parametrize("architecture", [80, 89])
def test_other_gpus_take_int8_and_leave_fp8(simulator, architecture):
    simulator.configure(architecture)
    check_quantised(quantised(ragged_for(PORTABLE), **EPILOGUES["requantise"]), "simulator")
    with pytest.raises(ValueError, match=f"needs sm_90, but the GPU is sm_{architecture}"):
        check_quantised(quantised(ragged_for(PORTABLE), FP8[0]), "simulator")


@pytest.mark.parametrize("steps", [{"pad_mode": "reflect"}, {"state": True}])
@on_cuda_kernels
def test_the_portable_kernel_has_the_boundary_in_int8(implementation, steps):
    forward = call_of(layer((2, 9, 5, 12), 3, 8, padding=[(2, 0), (1, 1)]), segments=True, **steps)
    check_quantised(quantised(forward, result="int32"), implementation)


@pytest.mark.parametrize(
    ("scheme", "dtype", "outputs"),
    [(PING_PONG, "int8", 16), (SQUARE, FP8[1], 16), (PORTABLE, "int8", 7)],
    ids=named,
)
@on_cuda_kernels
def test_a_split_sum_has_the_whole_epilogue(implementation, scheme, dtype, outputs):
    call = quantised(layer((3, 9, 80), 3, outputs), dtype, **EPILOGUES["kept_output"])
    check_quantised(call, implementation, tiling_for(implementation, scheme, split_k=3))


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("scheme", [PING_PONG, PORTABLE], ids=named)
@on_cuda_kernels
def test_int32_is_exact_where_float32_is_not(implementation, scheme, split_k):
    call = quantised(layer((1, 2, 2560), 1, 16), result="int32")
    operands = [operand & 0x7F | 0x70 for operand in quantised_operands(call)]
    assert (reference(call, *operands) > 2**25).all()
    tiling = tiling_for(implementation, scheme, split_k)
    check_quantised(call, implementation, tiling, operands=operands)


@pytest.mark.parametrize("dtype", ["int8", *FP8])
@on_cuda_kernels
def test_requantising_saturates_and_passes_nan_where_it_can(implementation, dtype):
    steps = {"residual": True, "requantise": Requantise(quantum="batch")}
    call = quantised(layer((1, 8, 16), 1, 16), dtype, **steps)
    a = call.named(quantised_operands(call))
    a["lhs"][:] = 0
    a["residual"][0, :, :] = np.array([np.nan, np.inf, -np.inf, 1e30, -1e6, 2.5, 1e-3, 0])[:, None]
    a["result_quantum"][:2] = 0, np.inf
    with np.errstate(divide="ignore"):
        check_quantised(
            call, implementation, tiling_for(implementation, TALL), operands=list(a.values())
        )


@on_cuda_kernels
def test_every_activation_follows_the_scale(implementation):
    for activation in filter(None, ACTIVATIONS):
        call = quantised(layer((1, 9, 8), 2, 8, groups=8), scale="batch", activation=activation)
        operands = quantised_operands(call)
        tiling = tiling_for(implementation, DEPTHWISE)
        got = run_fused(call, operands, implementation, tiling)["result"]
        np.testing.assert_allclose(got, reference(call, *operands), 1e-5, 1e-5, err_msg=activation)


@both_ways
@pytest.mark.parametrize("dtype", FP8)
@on_cuda_kernels
def test_a_nan_stays_within_its_window_image_and_group(implementation, dtype, transposed):
    call = quantised(layer((2, 5, 6, 64), 3, 64, padding=1, groups=2), dtype, transposed=transposed)
    lhs, rhs = quantised_operands(call)
    operands = [poisoned(lhs), rhs]  # e4m3 has NaN in place of infinity.
    got = run_fused(call, operands, implementation, tiling_for(implementation, TALL))["result"]
    assert 0 < np.isnan(got).mean() < 0.5
    assert_same(got, reference(call, *operands))


def fp8_error(implementation, scheme, call, operands):
    """As a share of the sum of the products' magnitudes."""
    got = run_fused(call, operands, implementation, tiling_for(implementation, scheme))["result"]
    magnitudes = [np.abs(operand.astype(float)) for operand in operands]
    return np.abs(got - reference(call, *operands)) / reference(call, *magnitudes)


@pytest.mark.parametrize(("scheme", "dtype"), [(WIDE, FP8[0]), (TALL, FP8[1])], ids=named)
@on_cuda_kernels
def test_the_error_of_fp8_does_not_grow_with_the_sum(implementation, scheme, dtype):
    # Positive terms are all truncated the same way. Left in the tensor cores, this sum would be off
    # by several percent: see test_a_long_sum_of_fp8_loses_its_small_terms.
    call = quantised(layer((1, 8, 2048), 1, 16), dtype)
    operands = [np.abs(operand) for operand in random_operands(call)]
    error = fp8_error(implementation, scheme, call, operands).max()
    assert error < 2**-9, f"the error is {error:.2g}"


@on_cuda_kernels
def test_the_worst_sum_of_fp8_is_within_the_stated_bound(implementation):
    # Each step starts with a term beside which the other 127 fall just below the last bit.
    call = quantised(layer((1, 1, 256), 1, 16), FP8[0])
    step = np.array([[128] + [1.375] * 127, [64] + [0.6875] * 127])
    lhs, rhs = np.tile(step, 2).astype(jnp.dtype(FP8[0]))
    operands = [lhs.reshape(1, 1, -1), np.repeat(rhs.reshape(1, -1, 1), 16, -1)]
    error = fp8_error(implementation, TALL, call, operands).max()
    assert error <= 132 * 2**-13
    assert implementation == "cuda" or error > 2**-7


@pytest.mark.parametrize(("scheme", "dtype"), [k for k in KERNELS if k[1] != FP8[1]], ids=named)
def test_plans_count_the_work_and_nothing_meets_in_a_bank(simulator, scheme, dtype):
    forward = ragged_for(scheme) if scheme == DEPTHWISE else layer((1, 32, 8, 64), (3, 1), 64)
    call = quantised(forward, dtype, **EPILOGUES["requantise"])
    check_quantised(call, "simulator", tiling_for("simulator", scheme))
    counters, plan = simulator.counters(), best_plan(call, simulator.device(), scheme.name, 1)
    assert counters["matrix_flops"] == plan["issued_flops"]
    assert counters["bank_conflicts"] == 0
    if scheme.kernel.startswith("hopper"):
        assert counters["tma_bytes"] == plan["loaded_bytes"]


@pytest.mark.parametrize(
    ("forward", "family"),
    [
        (layer((32, 64, 64, 512), 3, 512, padding=1), "hopper"),
        (layer((128, 56, 56, 64), 3, 64, padding=1), "hopper_int8_halo"),
        (layer((128, 224, 224, 3), 7, 64, stride=2, padding=3), "portable_int8"),
        (layer((128, 56, 56, 144), 3, 144, padding=1, groups=144), "depthwise_int8"),
        (layer((128, 56, 56, 128), 3, 128, padding=1, groups=32), "depthwise_int8"),
    ],
)
def test_each_kind_of_layer_gets_its_kernel(forward, family):
    call = quantised(forward, **EPILOGUES["requantise"])
    assert best_plan(call, h100())["family"].startswith(family)
