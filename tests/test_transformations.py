"""JAX's transformations give what they give for lax, and every convolution stays ours."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    assert_same,
    assert_same_trees,
    every_operation,
    fusing,
    integer_operands,
    integers,
    layer,
    run_only,
)
from jax import lax

import jaxconv
from jaxconv import Operation
from jaxconv._primitives.primitive import run
from jaxconv._tuning.reference import reference

pytestmark = pytest.mark.usefixtures("on_cpu")

X, W = integers((2, 7, 4)), integers((3, 2, 4), seed=1)
BIAS, RESIDUAL = integers((4,), seed=2), integers((2, 4, 4), seed=3)


def ours(x, w, bias=None, residual=None, activation=None, stride=2):
    epilogue = {"bias": bias, "residual": residual, "activation": activation}
    return jaxconv.conv(x, w, stride=stride, groups=2, **epilogue, implementation="cpu")


def theirs(x, w, bias=0, residual=0, activation=None, stride=2):
    y = lax.conv_general_dilated(x, w, (stride,), "SAME", None, None, ("NWC", "WIO", "NWC"), 2)
    return getattr(jax.nn, activation or "identity")(y + bias + residual)


def loss(conv):
    return lambda *args: (conv(*args) ** 2).sum()


def recurrent(conv):
    def f(x, w):
        return lax.scan(lambda h, _: (conv(h, w, stride=1), None), x, length=2)[0].sum()

    return jax.grad(f, (0, 1))


def second_derivative(conv):
    def size_of_gradients(x, w):
        dx, dw = jax.grad(lambda x, w: (conv(x, w) * RESIDUAL).sum(), (0, 1))(x, w)
        return (dx**2).sum() + (dw**2).sum()

    return jax.grad(size_of_gradients, (0, 1))


TRANSFORMATIONS = {
    "grad": lambda conv: jax.grad(loss(conv), (0, 1)),
    "jvp": lambda conv: lambda x, w: jax.jvp(conv, (x, w), (x[::-1], w[::-1])),
    "linearize": lambda conv: lambda x, w: jax.linearize(conv, x, w)[1](x[::-1], w[::-1]),
    "transpose_x": lambda conv: (
        lambda x, w: jax.linear_transpose(lambda x: conv(x, w), x)(RESIDUAL)
    ),
    "transpose_w": lambda conv: (
        lambda x, w: jax.linear_transpose(lambda w: conv(x, w), w)(RESIDUAL)
    ),
    "grad_of_grad": second_derivative,
    "hessian": lambda conv: jax.hessian(loss(conv), (0, 1)),
    "jacfwd": lambda conv: jax.jacfwd(conv, (0, 1)),
    "scan": recurrent,
    "remat": lambda conv: jax.grad(jax.checkpoint(loss(conv)), (0, 1)),
    "cond": lambda conv: jax.grad(
        lambda x, w: lax.cond(x.sum() < 99, loss(conv), lambda *_: 0.0, x, w)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation_matches_lax(name):
    transform = TRANSFORMATIONS[name]
    assert_same_trees(run_only("cpu", transform(ours), X, W), jax.jit(transform(theirs))(X, W))


@pytest.mark.parametrize("activation", [None, "relu", "silu", "gelu"])
def test_the_epilogue_differentiates_in_both_modes(activation):
    def both_modes(conv, *args):
        f = functools.partial(conv, activation=activation)
        y, pull_back = jax.vjp(f, *args)
        return y, pull_back(RESIDUAL), jax.jvp(f, args, args)[1]

    args = (X / 4, W, BIAS, RESIDUAL)
    got = run_only("cpu", functools.partial(both_modes, ours), *args)
    want = jax.jit(functools.partial(both_modes, theirs))(*args)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), got, want)


def test_under_differentiation_the_epilogue_stays_fused():
    f = loss(functools.partial(ours, activation="silu"))
    rows = jaxconv.explain(jax.grad(f, (0, 1, 2, 3)), X, W, BIAS, RESIDUAL)
    assert sorted(row.operation for row in rows) == ["backward_data", "backward_weight", "forward"]
    assert rows[0].options.endswith("bias residual kept_sums silu")


def test_a_gradient_for_the_bias_alone_needs_no_backward_convolution():
    got = run_only("cpu", jax.grad(loss(ours), 2), X, W, BIAS, calls=1)
    assert_same(got, jax.grad(loss(theirs), 2)(X, W, BIAS))


def test_the_addends_transpose_linearly_but_an_activation_does_not():
    def transposed(conv):
        return jax.linear_transpose(lambda x, b, r: conv(x, W, b, r), X, BIAS, RESIDUAL)(RESIDUAL)

    assert_same_trees(transposed(ours), transposed(theirs))
    with pytest.raises(TypeError, match="not linear"):
        transposed(functools.partial(ours, activation="relu"))


def test_gradients_have_their_operands_dtypes_and_the_bias_sums_in_float32():
    x, w = np.ones((1, 3000, 1), "bfloat16"), np.ones((1, 1, 1), "bfloat16")

    def total(x, w, bias, result_dtype):
        options = {"preferred_element_type": result_dtype, "implementation": "cpu"}
        return jaxconv.conv(x, w, bias=bias, **options).sum()

    for result_dtype in (None, jnp.float32):
        f = jax.grad(functools.partial(total, result_dtype=result_dtype), (0, 1, 2))
        dx, dw, d_bias = run_only("cpu", f, x, w, np.zeros(1, np.float32))
        assert (dx.dtype, dw.dtype, d_bias.dtype) == (x.dtype, w.dtype, np.float32)
        assert d_bias == 3000


@pytest.mark.parametrize(
    ("policy", "forward_calls"),
    [(jaxconv.convs_saveable, 1), (jax.checkpoint_policies.dots_saveable, 2)],
)
def test_the_checkpoint_policy_saves_our_results(policy, forward_calls):
    rows = jaxconv.explain(jax.grad(jax.checkpoint(loss(ours), policy=policy), (0, 1)), X, W)
    assert [row.operation for row in rows].count("forward") == forward_calls


def check_vmap(convolution, axes, implementation="cpu", size=3):
    members = [integer_operands(convolution, seed) for seed in range(size)]
    members = [
        [
            own if axis is not None else first
            for own, first, axis in zip(m, members[0], axes, strict=True)
        ]
        for m in members
    ]
    operands = [
        arrays[0] if axis is None else np.stack(arrays, axis)
        for arrays, axis in zip(zip(*members, strict=True), axes, strict=True)
    ]
    f = jax.vmap(functools.partial(run, convolution, implementation=implementation), axes)
    got = run_only(implementation, f, *operands, calls=1)
    assert_same(got, [reference(convolution, *member) for member in members], axes)
    assert "while" not in jax.jit(f).lower(*operands).as_text()


@every_operation
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize(
    "axes", [(0, None), (1, None), (3, None), (None, 0), (None, 2), (0, 0), (1, 3)], ids=str
)
def test_vmap_on_any_axis_is_one_call(axes, groups, operation):
    convolution = layer((2, 7, 4), 3, 6, stride=2, padding=1, groups=groups)
    check_vmap(convolution.with_operation(operation), axes)


@pytest.mark.parametrize("operation", [Operation.FORWARD, Operation.BACKWARD_DATA])
@pytest.mark.parametrize(
    "axes", list(itertools.product((0, None), (1, None), (1, None), (2, None)))[:-1], ids=str
)
def test_vmap_over_the_epilogue_is_one_call(axes, operation):
    convolution = layer((2, 7, 4), 3, 6, "bfloat16", groups=2).with_operation(operation)
    check_vmap(fusing(convolution, bias_dtype=X.dtype, residual=True, activation="relu"), axes)


@every_operation
def test_an_ensemble_is_one_grouped_call(implementation, operation):
    convolution = layer((2, 5, 6, 8), 3, 8, "bfloat16", padding=1)
    check_vmap(convolution.with_operation(operation), (0, 0), implementation)


def test_nested_vmaps_and_per_example_gradients_match_lax():
    xs, ws = integers((3, *X.shape)), integers((2, *W.shape))

    def gradients(conv):
        return jax.vmap(jax.vmap(jax.grad(loss(conv), (0, 1)), (0, None)), (None, 0))

    got = run_only("cpu", gradients(ours), xs, ws, calls=3)
    assert_same_trees(got, jax.jit(gradients(theirs))(xs, ws))


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap_of_size_zero_is_empty(axes):
    operands = [a if axis is None else a[None][:0] for a, axis in zip((X, W), axes, strict=True)]
    assert jax.vmap(ours, axes)(*operands).shape == (0, *RESIDUAL.shape)


def test_vmap_passes_over_a_convolution_that_it_does_not_map():
    f = jax.vmap(lambda scale, x, w: scale * ours(x, w), (0, None, None))
    assert_same(run_only("cpu", f, BIAS, X, W, calls=1), BIAS[:, None, None, None] * theirs(X, W))
