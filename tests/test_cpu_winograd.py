"""Winograd's kernels, which run only where a call allows reassociation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_cpu_fusion as fusion
from fused import COTANGENT_STEPS, GATE_STEPS, NORM_STEPS, VALUE_STEPS, call_of, operands_of
from harness import (
    DTYPES,
    assert_same,
    every_operation,
    integer_operands,
    layer,
    number_of,
    random_operands,
    variant,
)
from jax import lax
from test_cpu_kernels import CRAMPED

import jaxconv
from jaxconv import Operation, _native
from jaxconv._tuning.reference import reference

LAYERS = {
    "odd_image": layer((2, 7, 9, 36), (3, 3), 70, padding=1),
    "whole_vectors": layer((1, 6, 20, 32), (3, 3), 64, padding=1),
    "one_pixel": layer((3, 3, 2, 5), (3, 3), 3, padding=((0, 0), (1, 0))),
    "cropped_and_overpadded": layer((1, 9, 7, 17), (3, 3), 18, padding=((-2, 6), (9, -1))),
    "groups": layer((2, 5, 6, 40), (3, 3), 36, groups=2, padding=1),
    "video": layer((1, 5, 5, 6, 18), (3, 3, 3), 20, padding=((2, 0), (1, 1), (1, 1))),
    "strided_depth": layer(
        (2, 7, 4, 5, 9), (2, 3, 3), 16, stride=(3, 1, 1), dilation=(2, 1, 1), padding=2
    ),
}
# Each phase of their backward-data has 2x2 or 3x3 taps. The first is upsampling before a 3x3.
TRANSPOSED = [
    layer((2, 10, 14, 20), (4, 4), 34, stride=2, padding=1),
    layer((1, 13, 11, 16), (6, 6), 9, stride=2, padding=((2, 3), (4, 0))),
]
SEQUENCES = [fusion.causal((2, 9, 7, 20), (3, 3), 34), fusion.SEQUENCES["video"]]


@pytest.fixture(autouse=True)
def _on_this_machine(on_cpu):
    yield
    _native.cpu.configure()


def every_way(call, operands):
    """The results and the plan of Winograd's kernel, on each instruction set and machine."""
    call = call.replace(reassociates=True)
    kernel = "gradient_winograd" if call.operation == Operation.BACKWARD_WEIGHT else "winograd"
    program = fusion.compiled(call, **CRAMPED, kernel=kernel)
    for isa in _native.cpu.instruction_sets():
        for machine in ({}, CRAMPED):
            _native.cpu.configure(isa=isa, kernel=kernel, **machine)
            plan = _native.cpu.plan(call.problem())
            assert plan["kernel"] == kernel
            yield program(operands), plan


@pytest.fixture
def check(monkeypatch):
    monkeypatch.setattr(fusion, "every_way", every_way)
    return fusion.check


@every_operation
@pytest.mark.parametrize("name", LAYERS)
def test_integers_are_exact(name, operation, check):
    check(variant(LAYERS[name], operation, DTYPES[number_of(name, operation.name) % 3]))


@pytest.mark.parametrize("forward", TRANSPOSED, ids=["2x2", "3x3"])
def test_the_phases_of_a_transposed_layer_are_exact(forward, check):
    check(call_of(forward, transposed=True))
    check(call_of(forward, transposed=True, **VALUE_STEPS["prologue"], statistics="image"))


def some_layer(steps, *names):
    shapes = SEQUENCES if {"state", "segments"} & set(steps) else [*LAYERS.values(), *SEQUENCES]
    number = number_of(*names)
    return shapes[number % len(shapes)].with_operand_dtype(np.dtype(DTYPES[number // 64 % 3]))


ALL_STEPS = {**VALUE_STEPS, **GATE_STEPS, **{f"dy_{n}": s for n, s in COTANGENT_STEPS.items()}}
OF_COTANGENTS = [name for name in ALL_STEPS if name.startswith("dy_")]
FUSED = {
    "value": list(VALUE_STEPS),
    "input_gradient": [*OF_COTANGENTS, *GATE_STEPS, "segments"],
    "weight_gradient": [*OF_COTANGENTS, "prologue_per_image", "reflect", "state", "segments"],
}


@pytest.mark.parametrize(("computes", "step"), [(c, s) for c in FUSED for s in FUSED[c]])
def test_each_fused_step_is_exact(computes, step, check):
    steps, transposed = ALL_STEPS[step], number_of(step, computes) % 3 == 0
    check(call_of(some_layer(steps, computes, step), computes, transposed, **steps))


@pytest.mark.parametrize("kind", NORM_STEPS)
def test_a_norm_sees_whole_pixels(kind, check):
    check(call_of(LAYERS["odd_image"], **NORM_STEPS[kind], residual=True), exact=False)


@every_operation
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_what_is_not_finite_gives_the_results_of_the_direct_sum(operation, value, side):
    call = variant(layer((2, 7, 9, 20), (3, 3), 18), operation, "float32")
    operands = integer_operands(call)
    operands[side][1, 2, 2, 3] = value
    _native.cpu.configure()
    want = fusion.compiled(call)(operands)["result"]
    assert np.isfinite(want).any()
    for got, plan in every_way(call, operands):
        inside = ~np.isfinite(reference(call, *operands))
        assert_same(got["result"][inside], want[inside], plan)
        if side == 0 or operation != Operation.BACKWARD_DATA:  # Else it may meet padding.
            assert_same(got["result"], want, plan)


def test_a_sum_of_inputs_that_overflows_does_not_spoil_a_finite_result():
    call = layer((1, 6, 6, 16), (3, 3), 16)
    x, w = np.full(call.x_shape, 2.0**127, "f"), np.full(call.w_shape, 2.0**-100, "f")
    for got, plan in every_way(call, [x, w]):
        assert_same(got["result"], np.full(call.y_shape, 144 * 2.0**27), plan)


def test_a_huge_value_stays_in_its_window():
    call = LAYERS["whole_vectors"]
    x, w = random_operands(call)
    spiked = x.copy()
    spiked[0, 3, 8] = 1e30
    both = zip(every_way(call, [x, w]), every_way(call, [spiked, w]), strict=True)
    for (calm, plan), (got, _) in both:
        changed = (calm["result"] != got["result"]).any(-1)[0]
        assert np.argwhere(changed).tolist() == [[h, w] for h in (2, 3, 4) for w in (7, 8, 9)], plan


@every_operation
def test_the_error_is_within_its_bound_and_near_that_of_the_direct_sum(operation):
    call = variant(layer((2, 10, 11, 48), (3, 3), 48), operation, "float32")
    lhs, rhs = operands = random_operands(call)
    want = reference(call, lhs, rhs)
    if operation == Operation.BACKWARD_WEIGHT:
        terms, sizes = 2 * 8 * 9, [np.abs(lhs).max((0, 1, 2)) + 0 * lhs, np.abs(rhs)]
    else:
        terms, sizes = 9 * 48, [np.abs(lhs), np.abs(rhs).max((0, 1)) + 0 * rhs]
    bound = 16 * (terms + 2) * 2.0**-23 * reference(call, *sizes)
    direct = np.linalg.norm(fusion.compiled(call)(operands)["result"] - want)
    for got, plan in every_way(call, operands):
        assert (np.abs(got["result"] - want) <= bound).all(), plan
        assert np.linalg.norm(got["result"] - want) < 3 * direct, plan


@pytest.mark.parametrize("sums", fusion.SUMMING_CALLS)
def test_the_bits_are_the_same_with_any_pool(sums):
    computes, steps = fusion.SUMMING_CALLS[sums]
    for call in (call_of(LAYERS["odd_image"], computes, **some) for some in ({}, steps)):
        operands = operands_of(call, exact=False)
        try:
            runs = []
            for threads in (0, 1):
                _native.cpu.limit_threads(threads)
                runs.append([got for got, _ in every_way(call, operands)])
        finally:
            _native.cpu.limit_threads(0)
        for many, one in zip(*runs, strict=True):
            assert all(many[name].tobytes() == one[name].tobytes() for name in many)


def kernels_of(wrap, **options):
    def loss(x, w):
        numbers = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=numbers, **options)
        return jnp.square(jax.nn.relu(y)).sum()

    x, w = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [(4, 28, 28, 128), (3, 3, 128, 128)])
    return sorted(row.kernel for row in jaxconv.explain(jax.grad(wrap(loss), (0, 1)), x, w))


def test_only_optimize_allows_it_and_never_at_the_highest_precision():
    direct = ["direct_outer", "direct_outer", "gradient_outer"]
    assert kernels_of(jaxconv.optimize) == ["gradient_winograd", "winograd", "winograd"]
    assert kernels_of(jaxconv.patch()) == direct
    assert kernels_of(jaxconv.optimize, precision="highest") == direct
    with jax.default_matmul_precision("float32"):
        assert kernels_of(jaxconv.optimize) == direct
