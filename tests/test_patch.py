"""patch() sends unedited code to our kernels, and leaves no trace."""

import asyncio
import concurrent.futures
import itertools

import jax
import jax.numpy as jnp
import pytest
from flax_layers import import_or_skip
from harness import assert_same, assert_same_trees, custom_calls, integers, run_only
from jax import lax
from jax.extend.core.primitives import conv_general_dilated_p

import jaxconv
from jaxconv._lowering import xla

pytestmark = pytest.mark.usefixtures("on_cpu")

X, W = integers((2, 6, 7, 4)), integers((3, 3, 4, 4), seed=1)


def plain_lax(x, w):
    return lax.conv_general_dilated(x, w, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


def linen_layer(name):
    linen = pytest.importorskip("flax.linen")
    module = getattr(linen, name)(4, (3, 3), (2, 2), use_bias=False)
    return lambda x, w: module.apply({"params": {"kernel": w}}, x)


def nnx_layer(name):
    nnx = import_or_skip("flax.nnx")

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


@pytest.fixture
def side():
    """Says where a jitted function's convolution runs, through jit's cache as a real call does."""

    @jax.jit
    def traced_side():
        return calls_now() == ["cpu"]

    yield lambda: "cpu" if traced_side() else "xla"
    assert not traced_side()
    assert "bind" not in vars(conv_general_dilated_p)
    with jaxconv.patch():
        assert traced_side()


def held_open(implementation):
    """A generator that waits inside a block."""

    def wait():
        with jaxconv.patch(implementation):
            yield

    generator = wait()
    next(generator)
    return generator


def test_blocks_may_overlap_in_asyncio_tasks(side):
    seen = []

    async def task(turns):
        with jaxconv.patch():
            for _ in range(turns):
                await asyncio.sleep(0)
            seen.append(side())
        seen.append(side())

    async def both():
        await asyncio.gather(task(1), task(2))

    asyncio.run(both())
    assert seen == ["cpu", "cpu", "cpu", "xla"]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_the_newest_open_block_rules_whichever_ends_first(side, order):
    names = dict(enumerate(["cpu", "xla", "cpu"]))
    blocks = [held_open(name) for name in names.values()]
    for ending in order:
        assert side() == names[max(names)]
        blocks[ending].close()
        del names[ending]
    assert side() == "xla"


@pytest.mark.parametrize(("outer", "inner"), [("cpu", "xla"), ("xla", "cpu")])
def test_another_thread_may_end_a_block(side, outer, inner):
    blocks = [held_open(outer), held_open(inner)]
    assert side() == inner
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for expected in (outer, "xla"):
            pool.submit(blocks.pop().close).result()
            assert side() == expected
            assert pool.submit(side).result() == "xla"


def test_a_block_may_end_while_it_is_suspended(side):
    block = held_open("cpu")
    assert side() == "cpu"
    with xla.redirection(None):  # As when a fallback is lowered and garbage is collected.
        block.close()
        assert side() == "xla"
    assert side() == "xla"


@pytest.mark.parametrize(("dtype", "rank"), [("complex64", 1), ("float32", 4), ("float32", 0)])
def test_what_we_lack_still_runs_on_xla(dtype, rank):
    lhs, rhs = integers((2, 3) + (3,) * rank, dtype), integers((4, 3) + (2,) * rank, dtype)
    step = jax.grad(lambda *both: lax.conv(*both, (1,) * rank, "SAME").real.sum(), (0, 1))
    want = step(lhs, rhs)
    with jaxconv.patch():
        assert_same_trees(run_only("xla", step, lhs, rhs), want)
        assert_same_trees(step(lhs, rhs), want)


def test_one_block_may_be_entered_twice():
    block = jaxconv.patch()
    with block:
        with block:
            assert calls_now() == ["cpu"]
        assert calls_now() == ["cpu"]
    assert calls_now() == ["xla"]
