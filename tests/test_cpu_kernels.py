"""Every CPU kernel, on every instruction set that this machine has.

The handler plans when it is called, so one compiled program serves all of them.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    DTYPES,
    FLOAT32,
    assert_same,
    custom_calls,
    every_dtype,
    every_operation,
    fusing,
    integer_operands,
    layer,
    number_of,
    poisoned,
    random_operands,
    variant,
    with_some_epilogue,
)

from jaxconv import Operation, _native
from jaxconv._core.fusion import Fusion
from jaxconv._primitives.primitive import run
from jaxconv._tuning.reference import error_bound, reference

# On this machine even a small layer is cut along every axis, split, and shared between threads.
CRAMPED = {"l1_bytes": 1024, "l2_bytes": 8192, "cores": 8, "wake_cycles": 1}

# AVX-VNNI adds nothing to AVX2 but int8.
FLOAT_SETS = [isa for isa in _native.cpu.instruction_sets() if isa != "avx_vnni"]

LAYERS = {
    "wide": layer((2, 7, 8, 36), (3, 3), 70, padding=1),
    "whole_vectors": layer((1, 6, 20, 32), (3, 3), 64, padding=1),
    "late_layer": layer((1, 3, 4, 320), (3, 3), 144, padding=1),
    "pointwise": layer((3, 5, 3, 50), (1, 1), 18),
    "strided_3d": layer((1, 5, 6, 9, 6), (2, 3, 3), 10, stride=(1, 2, 3), padding=1),
    "stem": layer((2, 15, 17, 3), (7, 7), 20, stride=2, padding=3),
    "patches": layer((2, 8, 12, 3), (4, 4), 17, stride=4),
    "few_outputs": layer((1, 9, 14, 21), (3, 3), 3, padding=1),
    "stride_and_dilation": layer((2, 41, 4), 5, 6, stride=4, dilation=6, padding=((9, 2),)),
    "cropped_and_overpadded": layer((1, 9, 7, 5), (2, 3), 7, padding=((-2, 6), (40, -1))),
    "far_dilation": layer((1, 9, 9, 8), (3, 3), 9, dilation=(7, 50), padding=((7, 7), (50, 50))),
    "wide_groups": layer((1, 30, 36), 9, 51, groups=3, padding=4),
    "small_groups": layer((2, 6, 9, 36), (3, 3), 36, groups=9, padding=1),
    "groups_of_2": layer((1, 7, 15, 32), (3, 3), 32, groups=16, stride=2, padding=1),
    "groups_of_8": layer((1, 3, 5, 9, 88), (2, 3, 3), 88, groups=11, dilation=2, padding=2),
    "groups_of_16": layer((2, 23, 48), 3, 48, groups=3, padding=1),
    "uneven_groups": layer((1, 21, 35), 3, 14, groups=7, stride=2, padding=1),
    "depthwise": layer((2, 9, 16, 64), (3, 3), 64, groups=64, padding=1),
    "ragged_depthwise": layer((1, 11, 13, 37), (7, 5), 37, groups=37, stride=2, padding=3),
    "multiplier": layer((2, 19, 11), 4, 33, groups=11, padding=((3, 0),)),
    "long_filter": layer((1, 300, 1), 129, 1, padding=64),
    "stride_past_the_kernel": layer((2, 6, 45, 3), (2, 3), 5, stride=(9, 7), dilation=2, padding=4),
    "kernel_covers_input": layer((3, 4, 7, 5), (4, 7), 19),
    "kernel_nearly_covers_input": layer((2, 90, 6), 88, 17),
    "kernel_outgrows_input": layer((2, 2, 3, 6), (7, 9), 18, dilation=(1, 2), padding=(3, 8)),
    "long_rows_of_2": layer((2, 5, 70, 2), (2, 3), 3, stride=(1, 2), padding=1),
    "long_rows_of_5": layer((1, 330, 5), 3, 6, padding=((2, 0),)),
    "two_pixels": layer((1, 2, 70), 3, 96, padding=1),
    "filter_as_big_as_image": layer((1, 12, 20, 1), (11, 19), 1, padding=((5, 5), (9, 9))),
}


@pytest.fixture(autouse=True)
def _on_this_machine(on_cpu):
    yield
    _native.cpu.configure()


def compiled(convolution):
    _native.cpu.configure(**CRAMPED)  # For a workspace with room for splits.
    lowered = jax.jit(lambda *arrays: run(convolution, *arrays, implementation="cpu")).lower(
        *convolution.operands
    )
    assert custom_calls(lowered) == ["cpu"]
    return lowered.compile()


def every_way(convolution, operands):
    """The result and the plan of each kernel that takes the convolution, on each machine."""
    program = compiled(convolution)
    for isa in FLOAT_SETS:
        for kernel in _native.cpu.kernels():
            for machine in ({}, CRAMPED):
                _native.cpu.configure(isa=isa, kernel=kernel, **machine)
                plan = _native.cpu.plan(convolution.problem())
                assert plan["isa"] == isa
                if plan["kernel"] == kernel:
                    yield np.asarray(program(*operands)), plan


@every_operation
@pytest.mark.parametrize("name", LAYERS)
def test_integers_are_exact_and_nan_stays_in_its_window(name, operation):
    number = number_of(name, operation.name)
    # bfloat16 has paths of its own where the processor multiplies pairs, so it always runs.
    for dtype in ("bfloat16", "float16" if number % 4 == 0 else "float32"):
        convolution = variant(LAYERS[name], operation, dtype)
        if number % 3 == 0 or dtype != "float32":
            convolution = with_some_epilogue(convolution, number)
        operands = integer_operands(convolution)
        operands[0] = poisoned(operands[0]) if "filter" not in name else operands[0]
        want = reference(convolution, *operands)
        results = list(every_way(convolution, operands))
        assert len(results) >= 4
        for got, plan in results:
            assert_same(got, want, (convolution, plan))


def test_the_layers_above_make_the_planner_choose_every_kernel():
    _native.cpu.configure(isa="baseline")
    chosen = {
        _native.cpu.plan(forward.with_operation(operation).problem())["kernel"]
        for forward in LAYERS.values()
        for operation in Operation
    }
    assert chosen == {name for name in _native.cpu.kernels() if "winograd" not in name}


@pytest.mark.parametrize("dtype", DTYPES[::2])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_smooth_activations_are_within_the_bound(activation, dtype):
    convolution = variant(LAYERS["ragged_depthwise"], Operation.BACKWARD_DATA, dtype)
    convolution = fusing(convolution, bias_dtype=FLOAT32, residual=True, activation=activation)
    operands = random_operands(convolution)
    want, bound = reference(convolution, *operands), error_bound(convolution, *operands)
    for got, plan in every_way(convolution, operands):
        assert (np.abs(got.astype(np.float64) - want) <= bound).all(), plan


def identity(count, dtype, **fields):
    """Multiplies `count` values by one."""
    return layer((1, count, 1), 1, 1, dtype).replace(**fields), np.ones((1, 1, 1), jnp.dtype(dtype))


@pytest.mark.parametrize("activation", ["relu", "silu", "gelu"])
def test_activations_follow_jax_over_the_whole_range(activation):
    sizes = [*np.linspace(0, 120, 961), *np.logspace(-30, 38, 69), np.inf, np.nan]
    x = np.array([sizes, np.negative(sizes)], np.float32).reshape(1, -1, 1)
    convolution, one = identity(x.size, "float32", fusion=Fusion(activation=activation))
    want = np.asarray(getattr(jax.nn, activation)(x))
    for got, plan in every_way(convolution, [x, one]):
        # JAX forms 1 + tanh in GELU, which cancels to an absolute error for negative x.
        atol = 2e-6 if activation == "gelu" else 1e-35
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=atol, err_msg=str(plan))


def every_value(dtype):
    """All 16-bit patterns but the subnormal bfloat16, which XLA has the processor flush."""
    bits = np.arange(2**16, dtype=np.uint16)
    if dtype == "bfloat16":
        bits = bits[(bits & 0x7F80 != 0) | (bits & 0x7F == 0)]
    return bits.view(jnp.dtype(dtype))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_16_bit_value_is_read_exactly(dtype):
    x = every_value(dtype).reshape(1, -1, 1)
    convolution, one = identity(x.size, dtype, result_dtype=FLOAT32)
    program = compiled(convolution)
    for isa in _native.cpu.instruction_sets():
        _native.cpu.configure(isa=isa)
        with np.errstate(invalid="ignore"):  # Signalling NaN.
            assert_same(program(x, one), x, isa)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_results_round_to_the_nearest_and_ties_to_even(dtype):
    # The bias carries float32 values to the rounding: every tie, its neighbours, and the extremes.
    with np.errstate(invalid="ignore", over="ignore"):
        values = every_value(dtype).astype(np.float32)
        finite = np.sort(values[np.isfinite(values)])
        ties = (finite[:-1].astype(np.float64) / 2 + finite[1:] / 2).astype(np.float32)
    ties = ties[np.abs(ties) > 2.0**-126]
    beyond = np.array([65519.996, 65520, 1e5, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan], np.float32)
    nan_with_low_bits = np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    neighbours = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    bias = np.concatenate([ties, *neighbours, beyond, nan_with_low_bits])

    convolution = fusing(layer((1, 1, 1), 1, len(bias), dtype), bias_dtype=FLOAT32)
    x, w = (np.zeros(operand.shape, operand.dtype) for operand in convolution.operands[:2])
    program = compiled(convolution)
    for isa in _native.cpu.instruction_sets():
        _native.cpu.configure(isa=isa)
        assert_same(program(x, w, bias)[0, 0], bias, isa)


@pytest.mark.parametrize(
    ("name", "operation"), [*(("wide", one) for one in Operation), ("stem", Operation.FORWARD)]
)
def test_bfloat16_is_multiplied_in_pairs_where_the_processor_can(name, operation):
    problem = variant(LAYERS[name], operation, "bfloat16").problem()
    for isa in _native.cpu.instruction_sets():
        _native.cpu.configure(isa=isa)
        assert ("pairs" in _native.cpu.plan(problem)["blocking"]) == (isa in ("amx", "avx512_bf16"))


@every_dtype
def test_a_weight_gradient_is_right_with_less_workspace_than_it_asked_for(dtype):
    convolution = variant(LAYERS["stem"], Operation.BACKWARD_WEIGHT, dtype)
    operands = integer_operands(convolution)
    program, budget = compiled(convolution), _native.cpu.plan(convolution.problem())
    _native.cpu.configure(**{**CRAMPED, "cores": 1024})
    assert _native.cpu.plan(convolution.problem())["workspace_bytes"] > budget["workspace_bytes"]
    assert_same(program(*operands), reference(convolution, *operands))
