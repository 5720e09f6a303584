"""Full float32 on tensor cores: its error, and what it makes of the ends of float32's range."""

import dataclasses
import functools

import numpy as np
import pytest
from fused import run_fused
from harness import (
    FLOAT32,
    assert_same,
    check_example,
    compute,
    counters_and_plan,
    every_operation,
    fusing,
    layer,
    needs_cuda_build,
    on_cuda_kernels,
    random_operands,
    scheme_named,
)
from jax import lax

from jaxconv import Operation, _native
from jaxconv._core.fusion import Prologue
from jaxconv._core.schemes import families
from jaxconv._tools.trials import fused
from jaxconv._tuning.reference import reference, references

pytestmark = needs_cuda_build

FORWARD, BACKWARD_DATA, BACKWARD_WEIGHT = Operation
BOUND = 2e-6
LARGEST, LEAST = np.finfo(np.float32).max, np.finfo(np.float32).smallest_subnormal
ALL_LOW_BITS = 2**-10 - 2**-23  # The product of two such low limbs is the most that is dropped.

FAMILIES = [family for family in families() if "tf32x3" in family.name]
KERNELS = [
    pytest.param(scheme.name, Operation[name.upper()], id=f"{scheme.name}-{name}")
    for family in FAMILIES
    for scheme in family.schemes
    for name in family.operations
]
every_kernel = pytest.mark.parametrize(("scheme", "operation"), KERNELS)
HOPPER_WEIGHTS, PORTABLE = (
    "hopper_tf32x3_weights_128x64x64_p64x64",
    "portable_tf32x3_128x64x64_p32x32",
)


def highest(convolution, operation=FORWARD):
    return convolution.with_operation(operation).replace(precision=(lax.Precision.HIGHEST,) * 2)


def tiling_for(implementation, scheme, split_k=1):
    is_hopper = implementation != "cuda" or _native.cuda.local_device().architecture == 90
    if scheme.startswith("hopper") and not is_hopper:
        pytest.skip("the kernel needs sm_90a")
    return scheme_named(scheme, split_k=split_k)


def errors(convolution, operands, got):
    """Against float64: of the result as a whole, and of its worst element by its terms' sizes."""
    want, sizes = reference(convolution, *operands), reference(convolution, *map(np.abs, operands))
    error = np.abs(got - want)
    return np.linalg.norm(error) / np.linalg.norm(want), np.max(error / sizes)


def assert_within_bound(convolution, operands, implementation, tiling=None):
    found = errors(convolution, operands, compute(convolution, operands, implementation, tiling))
    assert max(found) <= BOUND, f"the relative errors are {found}"


def data(convolution, kind):
    """With "constant", each channel has one value, so the errors of a sum over pixels add up."""
    operands = random_operands(convolution)
    if kind == "positive":
        return [np.abs(operand) for operand in operands]
    if kind == "constant":
        for operand in operands:
            values = np.abs(operand.flat[: operand.shape[-1]])
            values[:8] = 1 + np.arange(8) / 64 + ALL_LOW_BITS
            operand[...] = values
    return operands


@pytest.mark.parametrize("kind", ["normal", "positive", "constant"])
@every_kernel
@on_cuda_kernels
def test_the_error_is_within_the_bound(implementation, scheme, operation, kind):
    convolution = highest(layer((2, 7, 8, 40), 3, 56, padding=1), operation)
    tiling = tiling_for(implementation, scheme)
    assert_within_bound(convolution, data(convolution, kind), implementation, tiling)


def check_long_sum(implementation, scheme, kind, terms, split_k=1):
    convolution = highest(layer((terms // 1000, 1000, 64), 1, 64), BACKWARD_WEIGHT)
    tiling = tiling_for(implementation, scheme, split_k)
    assert_within_bound(convolution, data(convolution, kind), implementation, tiling)


@pytest.mark.parametrize("kind", ["positive", "constant"])
@pytest.mark.parametrize("scheme", [HOPPER_WEIGHTS, PORTABLE])
@on_cuda_kernels
def test_the_error_does_not_grow_with_the_sum(implementation, scheme, kind):
    # test_planted_faults.py shows that this length tells a sum which is not promoted, or not well.
    terms = 2000 if scheme == PORTABLE else 8000  # 250 promotions.
    check_long_sum(implementation, scheme, kind, 400_000 if implementation == "cuda" else terms)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "split_k"), [("positive", 1), ("constant", 132)])
def test_the_error_is_within_the_bound_on_200_000_terms(simulator, kind, split_k):
    check_long_sum("simulator", HOPPER_WEIGHTS, kind, 200_000, split_k)


@pytest.mark.parametrize("kind", ["positive", "constant"])
def test_the_tensor_cores_before_hopper_keep_the_bound_too(simulator, kind):
    simulator.configure(architecture=80)
    check_long_sum("simulator", PORTABLE, kind, 2000)


def products_of(values, implementation, scheme, operation):
    """Each of the values times each, as a convolution whose sums have one term that is not 0."""
    count = len(values)
    first = np.zeros((count, 8), np.float32)
    first[:, 0] = values
    if operation == FORWARD:
        forward, operands = layer((1, count, 8), 1, count), (first, first.T)
    elif operation == BACKWARD_DATA:
        forward, operands = layer((1, count, count), 1, 8), (first, first)
    else:
        forward, operands = layer((1, 8, count), 1, count), (first.T, first.T)
    tiling = tiling_for(implementation, scheme)
    return compute(
        highest(forward, operation), [a[None] for a in operands], implementation, tiling
    )[0]


@every_kernel
@on_cuda_kernels
def test_the_ends_of_the_range_behave_as_in_float32(implementation, scheme, operation):
    sizes = [0, 1, 0.3, 1.9999999, 1e30, 3e38, LARGEST, 1e-30, 1e-38, 1e-41, LEAST, np.inf]
    low_payload = np.uint32(0x7F800001).view(np.float32)  # Cut to tf32, it would be an infinity.
    values = np.float32([*sizes, *np.negative(sizes), np.nan, 0, 0.5, 3])
    values[len(sizes) * 2 + 1] = low_payload
    got = products_of(values, implementation, scheme, operation)
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        want = np.outer(wide, wide)
        is_finite = np.isfinite(want.astype(np.float32))
        # tf32 has nothing between 0 and 2^-136, and the smallest of three products may underflow.
        allowed = BOUND * np.abs(want) + 2.0**-136 * np.add.outer(abs(wide), abs(wide)) + 2.0**-147
        assert_same(got[~is_finite], want[~is_finite])
        assert (np.abs(got - want) <= allowed)[is_finite].all()
    assert (got[0][is_finite[0]] == 0).all()


@every_kernel
@on_cuda_kernels
def test_infinities_last_through_a_sum_and_stay_in_their_window(implementation, scheme, operation):
    convolution = highest(layer((3, 7, 6, 80), 3, 80, groups=2), operation)
    lhs, rhs = data(convolution, "positive")
    lhs[0, 0, 0, 0], lhs[0, 1, 2, 1], lhs[2, -1, -1, 40] = np.inf, -np.inf, np.nan
    lhs[1, 2, 2, 39] = np.inf  # Beside the next group.
    got = compute(convolution, (lhs, rhs), implementation, tiling_for(implementation, scheme))
    want = reference(convolution, lhs, rhs)
    assert np.isposinf(want).any()
    np.testing.assert_allclose(got, want, BOUND)


@every_kernel
@on_cuda_kernels
def test_a_sum_that_overflows_is_infinite(implementation, scheme, operation):
    convolution = highest(layer((1, 64, 64), 1, 64), operation)
    lhs, rhs = (np.full(t.shape, -2.5e18, np.float32) for t in convolution.operands)
    got = compute(convolution, (lhs, -rhs), implementation, tiling_for(implementation, scheme))
    assert np.isneginf(got).all()


SHAPES = {
    "strided": layer((2, 9, 10, 24), 3, 40, stride=2, padding=1),
    "3d": layer((2, 3, 4, 5, 16), 2, 16, padding=1, dilation=(1, 2, 1)),
    "patches": layer((2, 8, 12, 3), 4, 16, stride=4),
    "odd_channels": layer((2, 9, 7, 13), (3, 2), 7, padding=1),
    "small_groups": layer((2, 6, 7, 12), 3, 18, groups=3, padding=1),
}


@every_operation
@pytest.mark.parametrize("name", SHAPES)
@on_cuda_kernels
def test_every_layer_has_a_kernel_that_keeps_low_limbs(implementation, name, operation):
    check_example(fused(highest(SHAPES[name], operation)), implementation, None)


@pytest.mark.parametrize(
    ("operation", "steps", "apart"),
    [
        (FORWARD, {"scale": "batch", "bias_dtype": FLOAT32, "residual": True}, False),
        (FORWARD, {"pad_modes": ("reflect", "wrap")}, False),
        (BACKWARD_WEIGHT, {"pad_modes": ("edge", "reflect")}, False),
        (FORWARD, {"prologue": Prologue(affine="batch", activation="relu")}, True),
    ],
    ids=["epilogue", "border", "weights_border", "prologue"],
)
@pytest.mark.parametrize("family", ["hopper", "portable"])
@on_cuda_kernels
def test_steps_cost_no_bits(implementation, family, operation, steps, apart):
    call = fusing(highest(layer((2, 6, 7, 32), 3, 32, padding=1), operation), **steps)
    name = next(k.values[0] for k in KERNELS if family in k.id and k.values[1] == operation)
    operands = data(call, "positive")
    got = run_fused(call, operands, implementation, tiling_for(implementation, name), apart)
    np.testing.assert_allclose(got["result"], references(call, *operands)["result"], BOUND)


@every_operation
def test_the_portable_plan_counts_what_its_kernel_does(simulator, operation):
    convolution = highest(layer((2, 8, 8, 32), 3, 64, padding=1), operation)
    counted, plan = counters_and_plan(simulator, convolution, scheme_named(PORTABLE))
    assert counted["matrix_flops"] == plan["issued_flops"]
    assert counted["bank_conflicts_by_line"] == {}


@every_kernel
def test_the_same_bits_come_in_any_order_of_warps(simulator, scheme, operation):
    convolution = highest(layer((3, 10, 10, 24), 3, 24, padding=1), operation)
    tiling = dataclasses.replace(scheme_named(scheme), split_k=2)
    run = functools.partial(compute, convolution, random_operands(convolution), "simulator", tiling)
    results = []
    for seed in (1, 2):
        simulator.configure(multiprocessors=2, seed=seed)
        results.append(run())
    assert_same(*results)
