"""Differentiation neither changes a value nor loses one to a narrow type."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    FLOAT32,
    assert_same,
    every_operation,
    fusing,
    integer_operands,
    integers,
    layer,
    run_only,
    variant,
)

import jaxconv
from jaxconv._core.activations import ACTIVATIONS
from jaxconv._core.tensors import TENSORS
from jaxconv._primitives.primitive import run
from jaxconv._tools.tracing import convolutions_in
from jaxconv._tuning.reference import reference

LAYERS = {
    "1d": layer((2, 7, 8), 3, 8, stride=2),
    "2d_groups": layer((1, 4, 5, 8), 2, 4, groups=2),
    "3d_depthwise": layer((1, 3, 3, 3, 8), 2, 8, groups=8),
}
smooth = pytest.mark.parametrize("activation", [n for n, a in ACTIVATIONS.items() if a.is_smooth])
also_in_xla = pytest.mark.parametrize(
    "implementation", ["cpu", "simulator", "cuda", "xla"], indirect=True
)


@pytest.mark.parametrize(("operation", "name"), list(zip(jaxconv.Operation, LAYERS, strict=True)))
@also_in_xla
def test_a_cotangent_outside_float16s_range_gives_gradients_inside_it(
    implementation, operation, name
):
    convolution = variant(LAYERS[name], operation, "float16").replace(result_dtype=FLOAT32)
    # One member's cotangent would overflow, and the other's would vanish.
    scales, cotangent_scales = np.float16([2**-12, 2**13]), np.float32([2**17, 2**-26])
    operands = [np.multiply.outer(scales, a) for a in integer_operands(convolution)]
    cotangents = np.multiply.outer(cotangent_scales, integers(convolution.result.shape))

    def gradients(lhs, rhs, cotangent):
        f = functools.partial(run, convolution, implementation=implementation)
        return jax.vjp(f, lhs, rhs)[1](cotangent)

    got = run_only(implementation, jax.vmap(gradients), *operands, cotangents, calls=2)
    for member in range(2):
        members = (array[member] for array in (*operands, cotangents))
        known = dict(zip(TENSORS[operation], members, strict=True))
        for tensor, gradient in zip(TENSORS[operation], got, strict=False):
            other = next(o for o in TENSORS if TENSORS[o][2] == tensor)
            factors = (known[factor] for factor in TENSORS[other][:2])
            assert gradient.dtype == np.float16
            assert_same(gradient[member], reference(convolution.with_operation(other), *factors))


def test_the_mean_of_a_large_result_has_a_gradient(on_cpu):
    x, w = np.ones((1, 768, 768, 3), "float16"), np.ones((1, 1, 3, 64), "float16")

    def loss(w, x):
        return jaxconv.conv(x, w, preferred_element_type=jnp.float32).mean()

    np.testing.assert_allclose(run_only("cpu", jax.grad(loss), w, x), 1 / 64, rtol=2**-7)


@pytest.mark.parametrize("precision", [None, "highest"])
def test_second_derivatives_keep_the_range_at_any_precision(implementation, precision):
    x, w = np.full((1, 4, 4, 8), 2**-10, "float16"), np.full((1, 1, 8, 8), 2**-10, "float16")
    options = {"precision": precision, "implementation": implementation}

    def dw(x):
        f = functools.partial(jaxconv.conv, x, preferred_element_type=jnp.float32, **options)
        return jax.grad(lambda w: 65536 * f(w).sum())(w)

    def derivatives(x):
        return *jax.jvp(dw, (x,), (2 * x,)), jax.vjp(dw, x)[1](w)[0]

    for got, want in zip(run_only(implementation, derivatives, x), (1024, 2048, 512), strict=True):
        assert (got == want).all()


@pytest.mark.parametrize(
    ("dtype", "result_dtype", "scale"),
    [("float16", "bfloat16", 2.0**20), ("float32", "float64", 2.0**130)],
)
def test_results_that_only_xla_gives_keep_their_cotangents_range(dtype, result_dtype, scale):
    x = np.full((1, 1, 1), 2**-10, dtype)
    with jax.enable_x64(result_dtype == "float64"):
        f = functools.partial(jaxconv.conv, x, preferred_element_type=result_dtype)
        assert float(jax.grad(lambda w: scale * f(w).sum())(x)[0, 0, 0]) == scale / 1024


@every_operation
def test_bfloat16_has_the_range_so_its_gradients_stay_narrow(operation):
    convolution = variant(LAYERS["1d"], operation, "bfloat16").replace(result_dtype=FLOAT32)
    f = jax.grad(lambda *both: run(convolution, *both).sum(), (0, 1))
    assert [c.lhs_dtype.name for c in convolutions_in(f, *convolution.operands)] == ["bfloat16"] * 3


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("bias_axis", [None, 0])
def test_a_float16_result_has_float16_gradients_however_it_is_finished(activation, bias_axis):
    def conv(x, w, bias):
        return jaxconv.conv(x, w, bias=bias, activation=activation)

    x, w = (integers(shape, "float16") for shape in ((2, 1, 7, 8), (3, 8, 8)))
    bias = integers((8,) if bias_axis is None else (2, 8), "float16")
    f = jax.grad(lambda *args: jax.vmap(conv, (0, None, bias_axis))(*args).sum(), (0, 1))
    assert [c.lhs_dtype.name for c in convolutions_in(f, x, w, bias)] == ["float16"] * 3


@pytest.mark.parametrize("activation", ["silu", "gelu", "exact_gelu", "hard_swish", "sigmoid"])
@also_in_xla
def test_a_sum_below_float16s_range_is_activated_to_zero(implementation, activation):
    x, w = np.full((1, 2, 8), 300, "float16"), np.full((1, 8, 8), -300, "float16")

    def f(x, w):
        options = {"activation": activation, "implementation": implementation}
        return (jaxconv.conv(x, w, **options) + jaxconv.conv_transpose(x, w, **options)).sum()

    def everything(x, w):
        gradient = jax.value_and_grad(f, (0, 1))
        members = jax.vmap(gradient)(x[None], w[None])
        return f(x, w), jax.jvp(f, (x, w), (x, w)), jax.jvp(gradient, (x, w), (x, w)), members

    for got in jax.tree.leaves(run_only(implementation, everything, x, w)):
        assert got.dtype == np.float16
        assert (got == 0).all()


@pytest.mark.parametrize(
    ("dtype", "activation", "name"),
    [
        ("bfloat16", "silu", "1d"),
        ("bfloat16", "gelu", "2d_groups"),
        ("float16", "silu", "3d_depthwise"),
        ("float16", "gelu", "1d"),
        ("float32", "gelu", "1d"),
    ],
)
@also_in_xla
def test_differentiation_does_not_change_an_activated_value(
    implementation, dtype, activation, name
):
    convolution = variant(LAYERS[name], jaxconv.Operation.FORWARD, dtype)
    convolution = fusing(convolution, bias_dtype=FLOAT32, residual=True, activation=activation)
    x, w, bias, residual = integer_operands(convolution)
    # No narrow type holds these sums, and far below zero their last digits count.
    operands = (x / 4).astype(x.dtype), w, bias / 3 - 3, residual

    def values(*operands):
        f = functools.partial(run, convolution, implementation=implementation)
        return f(*operands), jax.vjp(f, *operands)[0], jax.jvp(f, operands, operands)[0]

    plain, *differentiated = run_only(implementation, values, *operands)
    for got in differentiated:
        assert got.dtype == plain.dtype
        # The kernels' exponential is not XLA's, which may move a value across a rounding boundary.
        if dtype != "float32":
            assert np.mean(got != plain) < 0.02
        tolerance = max(2**-16, float(jnp.finfo(dtype).eps))
        np.testing.assert_allclose(np.float32(got), np.float32(plain), tolerance, 1e-30)


@smooth
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_epilogue_has_the_derivatives_of_a_wide_one(on_cpu, dtype, activation):
    shapes = (2, 7, 4), (1, 4, 4), (4,), (2, 7, 4), (2, 7, 4)
    arrays = [integers(shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]

    def f(x, w, bias, residual):
        return jaxconv.conv(x, w, bias=bias, residual=residual, activation=activation)

    def both_modes(cotangent, *operands):
        return *jax.vjp(f, *operands)[1](cotangent), jax.jvp(f, operands, operands)[1]

    *operands, cotangent = arrays
    wide = run_only("cpu", both_modes, cotangent, *operands)
    narrow = run_only("cpu", both_modes, *(a.astype(dtype) for a in (cotangent, *operands)))
    for got, want in zip(narrow, wide, strict=True):
        assert got.dtype == dtype
        bound = 2 * float(jnp.finfo(dtype).eps) * np.abs(want).max()
        np.testing.assert_allclose(np.float32(got), want, atol=bound, rtol=0)
