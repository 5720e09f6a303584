"""patch() sends unedited code to our kernels, and leaves no trace."""

import concurrent.futures

import jax
import jax.numpy as jnp
import pytest
from harness import assert_same, assert_same_trees, custom_calls, integers, run_only
from jax import lax
from jax.extend.core.primitives import conv_general_dilated_p

import jaxconv

pytestmark = pytest.mark.usefixtures("on_cpu")

X, W = integers((2, 6, 7, 4)), integers((3, 3, 4, 4), seed=1)


def plain_lax(x, w):
    return lax.conv_general_dilated(x, w, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def linen_layer(name):
    linen = pytest.importorskip("flax.linen")
    module = getattr(linen, name)(4, (3, 3), (2, 2), use_bias=False)
    return lambda x, w: module.apply({"params": {"kernel": w}}, x)


def nnx_layer(name):
    nnx = pytest.importorskip("flax.nnx")

    def f(x, w):
        options = {"use_bias": False, "kernel_init": lambda *_: w, "rngs": nnx.Rngs(0)}
        return getattr(nnx, name)(4, 4, (3, 3), (2, 2), **options)(x)

    return f


def equinox_layer(name):
    equinox = pytest.importorskip("equinox")

    def f(x, w):
        module = getattr(equinox.nn, name)(4, 4, 3, 2, use_bias=False, key=jax.random.key(0))
        module = equinox.tree_at(lambda m: m.weight, module, w.transpose(3, 2, 0, 1))
        return jax.vmap(module)(x.transpose(0, 3, 1, 2))

    return f


MODELS = {
    "lax": (lambda: plain_lax, "forward"),
    "lax_transpose": (
        lambda: lambda x, w: lax.conv_transpose(x, w, (2, 2), "SAME"),
        "backward_data",
    ),
    "convolve": (lambda: lambda x, w: jnp.convolve(x.ravel(), w.ravel()), "forward"),
    "linen": (lambda: linen_layer("Conv"), "forward"),
    "linen_transpose": (lambda: linen_layer("ConvTranspose"), "backward_data"),
    "nnx": (lambda: nnx_layer("Conv"), "forward"),
    "nnx_transpose": (lambda: nnx_layer("ConvTranspose"), "backward_data"),
    "equinox": (lambda: equinox_layer("Conv2d"), "forward"),
    "equinox_transpose": (lambda: equinox_layer("ConvTranspose2d"), "backward_data"),
}


@pytest.mark.parametrize("name", MODELS)
def test_unedited_code_runs_all_three_of_our_operations(name):
    make, first_operation = MODELS[name]
    model = make()
    step = jax.grad(lambda x, w: (model(x, w) ** 2).sum(), (0, 1))
    want = run_only("xla", step, X, W)
    with jaxconv.patch():
        assert_same_trees(run_only("cpu", step, X, W, calls=3), want)
        operations = [row.operation for row in jaxconv.explain(step, X, W)]
    assert operations[0] == first_operation
    assert sorted(operations) == ["backward_data", "backward_weight", "forward"]


def test_no_compiled_function_crosses_the_edge_of_the_block(simulator):
    jitted = jax.jit(plain_lax)

    def launches(f):
        simulator.reset_counters()
        assert_same(f(X, W), want)
        return sum(simulator.counters()["launches"].values())

    want = jitted(X, W)
    for f in (jitted, plain_lax):
        assert launches(f) == 0
        with jaxconv.patch("simulator"):
            assert launches(f) > 0
        assert launches(f) == 0


def calls_now():
    return custom_calls(jax.jit(plain_lax).lower(X, W))


def test_blocks_nest_and_an_exception_undoes_them():
    before = dict(vars(conv_general_dilated_p))

    def fail_inside():
        with jaxconv.patch():
            with jaxconv.patch("xla"):
                assert calls_now() == ["xla"]
            assert calls_now() == ["cpu"]
            raise KeyError

    with pytest.raises(KeyError):
        fail_inside()
    assert calls_now() == ["xla"]
    assert vars(conv_general_dilated_p) == before
    assert "bind" not in before


def test_other_threads_are_left_alone():
    def patched_calls():
        with jaxconv.patch():
            return calls_now()

    with jaxconv.patch(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(calls_now).result() == ["xla"]
        assert pool.submit(patched_calls).result() == ["cpu"]
        assert calls_now() == ["cpu"]


@pytest.mark.parametrize(("dtype", "rank"), [("complex64", 1), ("float32", 4), ("float32", 0)])
def test_what_we_lack_still_runs_on_xla(dtype, rank):
    lhs, rhs = integers((2, 3) + (3,) * rank, dtype), integers((4, 3) + (2,) * rank, dtype)
    step = jax.grad(lambda *both: lax.conv(*both, (1,) * rank, "SAME").real.sum(), (0, 1))
    want = step(lhs, rhs)
    with jaxconv.patch():
        assert_same_trees(run_only("xla", step, lhs, rhs), want)
        assert_same_trees(step(lhs, rhs), want)
