"""What works on lax's convolution still works under patch(), and runs on our kernels."""

import concurrent.futures
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, assert_same_trees, custom_calls, integers, run_only
from jax import lax
from jax.experimental import checkify, jet, roofline, sparse

import jaxconv

pytestmark = pytest.mark.usefixtures("on_cpu")

X, W = integers((2, 4, 9)), integers((6, 2, 3), seed=1)


def layer(x, w):
    return lax.conv_general_dilated(x, w, (2,), "SAME", feature_group_count=2)


def step(x, w):
    return jax.grad(lambda *both: (layer(*both) ** 2).sum(), (0, 1))(x, w)


def calls_now(f=layer):
    return custom_calls(jax.jit(f).lower(X, W))


def test_sparse_convolution():
    x, w = integers((1, 1, 9)) * (np.arange(9) % 2), integers((1, 1, 3))
    dense = functools.partial(lax.conv_general_dilated, window_strides=(1,), padding="SAME")
    with jaxconv.patch():
        x_sparse, w_sparse = (sparse.BCOO.fromdense(a, n_batch=2) for a in (x, w))
        direct = sparse.bcoo_conv_general_dilated(x_sparse, w_sparse, **dense.keywords)
        transformed = sparse.sparsify(dense)(x_sparse, w_sparse)
    assert_same(direct.todense(), dense(x, w))
    assert_same(transformed.todense(), dense(x, w))


def test_jet():
    def series(x, w):
        return jet.jet(layer, (x, w), ([x, 2 * x], [w, -w]))

    with jaxconv.patch():
        got = run_only("cpu", series, X, W)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), got, series(X, W))


@pytest.mark.parametrize("f", [layer, step])
def test_roofline_counts_the_same_flops(f):
    want = roofline.roofline(f)(X, W)[1].unfused_flops
    with jaxconv.patch():
        assert roofline.roofline(f)(X, W)[1].unfused_flops == want > 0


def test_checkify_sees_a_nan_that_the_convolution_makes():
    checked = checkify.checkify(layer, errors=checkify.nan_checks)
    with jaxconv.patch():
        assert calls_now(checked) == ["cpu"]
        error, _ = jax.jit(checked)(np.full_like(X, np.inf), 0 * W)
    assert "conv_general_dilated" in error.get()


@pytest.mark.parametrize("policy", [jax.checkpoint_policies.dots_saveable, jaxconv.convs_saveable])
def test_a_checkpoint_policy_saves_the_result(policy):
    f = jax.grad(jax.checkpoint(lambda *both: jnp.sin(layer(*both)).sum(), policy=policy), (0, 1))
    with jaxconv.patch():
        assert [row.operation for row in jaxconv.explain(f, X, W)].count("forward") == 1


def test_a_block_inside_a_function_holds_for_what_is_done_to_it_later():
    inside = jaxconv.patch()(layer)

    def derivatives(f, x, w):
        gradient = jax.grad(lambda x, w: (f(x, w) ** 2).sum(), (0, 1))
        second = jax.grad(lambda *both: sum((g**2).sum() for g in gradient(*both)), (0, 1))
        each = jax.vmap(gradient, (0, None))(x[:, None], w)
        return gradient(x, w), second(x / 2, w / 2), each

    got = run_only("cpu", functools.partial(derivatives, inside), X, W)
    assert_same_trees(got, derivatives(layer, X, W))
    assert calls_now() == ["xla"]


def test_the_gradients_read_the_weights_as_they_are():
    with jaxconv.patch():
        assert "reverse(" not in jax.jit(step).lower(X, W).compile().as_text()


def test_one_switch_reaches_every_thread_and_a_block_overrules_it():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(calls_now).result() == ["xla"]
        jaxconv.patch_everywhere()
        try:
            assert calls_now() == pool.submit(calls_now).result() == ["cpu"]
            with jaxconv.patch("xla"):
                assert (calls_now(), pool.submit(calls_now).result()) == (["xla"], ["cpu"])
            jaxconv.patch_everywhere(implementation="xla")
            assert pool.submit(calls_now).result() == ["xla"]
            jaxconv.patch_everywhere()
            assert calls_now(step) == ["cpu"] * 3
        finally:
            jaxconv.patch_everywhere(False)
        assert calls_now() == pool.submit(calls_now).result() == ["xla"]
    assert "bind" not in vars(lax.conv_general_dilated_p)
    with pytest.raises(TypeError, match="by keyword"):
        jaxconv.patch_everywhere("cpu")


def test_a_block_that_is_never_entered_says_so():
    def forget():
        jaxconv.patch()
        gc.collect()

    with pytest.warns(RuntimeWarning, match="patch_everywhere"):
        forget()
