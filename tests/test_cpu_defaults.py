"""The shapes on which a CPU's default would be slower than lax, if it took no care."""

import functools

import jax
import jax.numpy as jnp
import pytest
from harness import assert_same, custom_calls, fusing, integer_operands, integers, layer
from jax import lax

import jaxconv
from jaxconv import Operation
from jaxconv._primitives.primitive import run
from jaxconv._selection import cache
from jaxconv._tuning.reference import reference

pytestmark = pytest.mark.usefixtures("on_cpu")


def to_data(convolution):
    return convolution.with_operation(Operation.BACKWARD_DATA)


def to_weights(convolution):
    return convolution.with_operation(Operation.BACKWARD_WEIGHT)


def with_bias(convolution):
    return fusing(convolution, bias_dtype=convolution.lhs_dtype)


def explained(convolution):
    [row] = jaxconv.explain(functools.partial(run, convolution), *convolution.operands)
    return row


THIN = [
    (layer((4, 32, 32, 3), 1, 3), "1x1"),
    (layer((4, 32, 32, 1), 1, 1), "1x1"),
    (to_data(layer((1, 4096, 16), 1, 16)), "1x1"),
    (with_bias(layer((1, 4096, 8), 1, 8)), "1x1"),
    (layer((1, 4096, 3), 1, 3, groups=3), "1x1"),
    (layer((1, 4096, 48), 1, 1), "1x1"),
    (layer((1, 9000, 1), 1, 2, stride=4), "1x1"),
    (layer((500, 2, 2, 1), 3, 8, padding=1), "tiny images"),
    (layer((1, 5000, 1), 5000, 1), "dot products"),
    (layer((1, 1, 4800), 1, 100, groups=100), "dot products"),
    (to_weights(layer((2, 1000, 3), 998, 2)), "dot products"),
    (to_data(layer((1, 64, 64, 1), 3, 1, stride=8)), "stride"),
    (with_bias(to_data(layer((1, 64, 64, 1), 3, 16, stride=8))), "stride"),
]


@pytest.mark.parametrize(("convolution", "reason"), THIN, ids=str)
def test_xla_runs_a_thin_convolution_unless_ours_are_named(convolution, reason):
    assert reason in explained(convolution).reason
    operands = integer_operands(convolution)
    for name, runs in ((None, "xla"), ("cpu", "cpu")):
        lowered = jax.jit(functools.partial(run, convolution, implementation=name)).lower(*operands)
        assert custom_calls(lowered) == [runs]
        assert_same(lowered.compile()(*operands), reference(convolution, *operands))


@pytest.mark.parametrize(
    "convolution",
    [
        layer((1, 8, 8, 3), 1, 3),
        layer((4, 32, 32, 3), 3, 3),
        layer((4, 32, 32, 32), 1, 16),
        layer((4, 32, 32, 8), 1, 8, groups=2),
        with_bias(layer((1, 4096, 48), 1, 1)),
        to_weights(layer((4, 32, 32, 3), 1, 3)),
        with_bias(layer((1, 4096, 16), 1, 16)),
        layer((1, 5000, 1), 4900, 1),
        layer((1, 7, 512), 7, 512),
        layer((1, 4, 1536), 4, 1536, groups=1536),
        to_weights(layer((1, 32, 1024), 2, 1, stride=8)),
        to_data(layer((1, 5000, 1), 5000, 1)),
        to_data(layer((1, 64, 64, 1), 3, 16, stride=8)),
        to_data(layer((1, 64, 64, 1), 3, 1, stride=2)),
    ],
    ids=str,
)
def test_its_neighbours_stay_with_our_kernels(convolution):
    assert explained(convolution).implementation == "cpu"


def test_a_measurement_outranks_the_rule(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path))
    convolution, _ = THIN[0]
    winner = {cache.key_of(convolution): cache.Tuned(use_xla=False)}
    assert cache.store(cache.user_file("cpu"), "cpu", winner)
    assert explained(convolution).implementation == "cpu"


@pytest.mark.parametrize(
    "way", [jaxconv.patch, lambda: jaxconv.optimize], ids=["patch", "optimize"]
)
def test_outputs_first_weights_of_a_small_1x1_layer_are_not_transposed(way):
    def steps(x, w):
        def step(state, _):
            return jnp.clip(lax.conv(state, w, (1,), "SAME"), -2, 2), None

        return lax.scan(step, x, length=3)[0]

    x, w = integers((2, 128, 1)), integers((128, 128, 1))
    lowered = jax.jit(way()(steps)).lower(x, w)
    assert custom_calls(lowered) == ["cpu"]
    program = lowered.compile()
    assert program.memory_analysis().temp_size_in_bytes < w.nbytes / 4
    assert_same(program(x, w), steps(x, w))

    def gradients(function):
        return jax.grad(lambda *both: function(*both).sum(), (0, 1))(x, w)

    def one_step(x, w):
        return lax.conv(x, w, (1,), "SAME") ** 2

    jax.tree.map(assert_same, gradients(way()(one_step)), gradients(one_step))


@pytest.mark.parametrize(
    "convolution", [layer((4, 32, 32, 3), 3, 1), layer((4, 64, 3, 3), 3, 16)], ids=str
)
def test_a_result_with_an_axis_of_size_one_is_not_copied(convolution):
    lowered = jax.jit(functools.partial(run, convolution)).lower(*convolution.operands)
    assert custom_calls(lowered) == ["cpu"]
    assert lowered.compile().memory_analysis().temp_size_in_bytes < convolution.output.bytes / 4
