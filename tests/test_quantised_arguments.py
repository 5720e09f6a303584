"""conv and conv_transpose in 8 bits, as users call them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, assert_same_trees, custom_calls, run_only
from quantised import FP8

import jaxconv
from jaxconv import conv, conv_transpose

pytestmark = pytest.mark.usefixtures("on_cpu")

RNG = np.random.default_rng(0)
X = RNG.integers(-128, 128, (2, 7, 6, 5)).astype(np.int8)
W = RNG.integers(-128, 128, (3, 3, 5, 4)).astype(np.int8)
SCALE = (2.0 ** RNG.integers(-11, -8, (2, 4))).astype(np.float32)
BIAS = RNG.integers(-9, 9, 4).astype(np.float32)

both_layers = pytest.mark.parametrize("function", [conv, conv_transpose])


def sums(function, x=X, w=W, **options):
    """float32 is exact for so few terms."""
    return function(*(jnp.asarray(a, "float32") for a in (x, w)), implementation="xla", **options)


@both_layers
def test_sums_are_exact_in_int32(function):
    f = functools.partial(function, stride=2, preferred_element_type="int32")
    got = run_only("cpu", f, X, W)
    assert got.dtype == np.int32
    assert_same(got, sums(function, stride=2))


@both_layers
@pytest.mark.parametrize("dtype", [None, "bfloat16", "float16"])
def test_a_scale_gives_floats(function, dtype):
    options = {"bias": BIAS, "activation": "relu", "preferred_element_type": dtype}
    got = run_only("cpu", lambda x, w: function(x, w, scale=SCALE, **options), X, W)
    assert got.dtype == jnp.dtype(dtype or "float32")
    assert_same(got, jax.nn.relu(sums(function) * SCALE[:, None, None] + BIAS))


@both_layers
@pytest.mark.parametrize("implementation", ["cpu", "xla"])
@pytest.mark.parametrize("quantum", [0.5, [0.5, 1, 2, 4], [[0.25], [2]]], ids=str)
def test_zero_points_and_requantising(function, implementation, quantum):
    centred = sums(function, X.astype(int) + 7, stride=2)
    residual = jnp.full(centred.shape, 3, jnp.bfloat16)
    options = {"input_zero_point": -7, "result_quantum": quantum, "result_zero_point": 11}
    options |= {"scale": SCALE[0] * 0.25, "residual": residual, "implementation": implementation}
    got = run_only(implementation, lambda x, w: function(x, w, stride=2, **options), X, W)

    y = centred * SCALE[0] * 0.25 + 3
    quantum = np.asarray(quantum)[:, None, None] if np.ndim(quantum) == 2 else np.asarray(quantum)
    assert got.dtype == np.int8
    assert_same(got, np.rint(y / quantum + 11).clip(-128, 127))


def test_an_integer_bias_and_relu_stay_exact():
    bias = np.array([2**30, -(2**30), 1, 0], np.int32)
    f = functools.partial(conv, bias=bias, activation="relu", preferred_element_type="int32")
    assert_same(run_only("cpu", f, X, W), np.maximum(np.asarray(sums(conv), int) + bias, 0))


@pytest.mark.parametrize(
    "options",
    [{"pad_mode": "reflect"}, {"upsample": 2}, {"statistics": "image"}, {"norm": "rms"}],
    ids=lambda options: next(iter(options)),
)
def test_other_steps_go_with_a_zero_point(options):
    f = functools.partial(conv, scale=SCALE[0], input_zero_point=3, **options)
    want = sums(conv, X.astype(int) - 3, scale=SCALE[0], **options)
    for got, one in zip(*map(jax.tree.leaves, (run_only("cpu", f, X, W), want)), strict=True):
        np.testing.assert_allclose(got, one, 1e-5, 1e-5)


def test_a_state_of_another_segment_is_the_zero_point():
    x, w, ids = X[:, :, 0], W[0], np.array([[0] * 7, [0] * 6 + [1]])
    options = {"padding": "CAUSAL", "input_zero_point": 5, "preferred_element_type": "int32"}
    start = np.full((2, 2, 5), 5, np.int8)
    _, state = conv(x, w, state=start, segment_ids=ids, **options)
    got, _ = conv(x, w, state=state, **options)
    joined_ids = np.concatenate([ids, np.repeat(ids[:, -1:], 7, 1)], 1)
    assert_same(got, conv(np.concatenate([x, x], 1), w, segment_ids=joined_ids, **options)[:, 7:])


def test_so_many_terms_that_int32_could_overflow_go_to_xla():
    x, w = np.full((1, 1, 2**17), -128, np.int8), np.full((1, 2**17, 1), -128, np.int8)
    f = functools.partial(conv, preferred_element_type="float32")
    assert run_only("xla", f, x, w) == 2.0**31
    with pytest.raises(ValueError, match="131072 products could overflow int32"):
        f(x, w, implementation="cpu")


def test_a_zero_point_does_not_make_long_sums_wrap():
    x, w = np.full((1, 1, 2**17), -128, np.int8), np.full((1, 2**17, 1), -128, np.int8)
    f = functools.partial(conv, input_zero_point=64, preferred_element_type="float32")
    assert run_only("xla", f, x, w) == 1.5 * 2**31


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_sums_meet_float16_only_after_the_epilogue(implementation):
    x, w = np.full((1, 1, 8), 127, np.int8), np.full((1, 8, 1), 127, np.int8)
    f = functools.partial(conv, x, w, implementation=implementation)
    assert f(bias=np.float32([-129000]), preferred_element_type="float16") == 32
    assert f(residual=np.zeros((1, 1, 1), np.float16), result_quantum=2048) == 63


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_a_zero_point_cancels_exactly(implementation):
    x, w = np.full((1, 1, 20001), -127, np.int8), np.full((1, 20001, 1), 127, np.int8)
    x[0, 0, 0] += 1
    options = {"scale": np.ones(1), "implementation": implementation}
    assert conv(x, w, input_zero_point=-127, **options) == 127


def test_a_result_that_wraps_in_int8_goes_to_xla():
    assert_same(run_only("xla", conv, X, W), np.asarray(sums(conv), np.int32).astype(np.int8))


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_saturates_and_goes_to_xla_on_a_cpu(dtype):
    x, w = (jnp.asarray(a % 5 - 2, dtype) for a in (X, W))
    got = run_only("xla", lambda x, w: conv(x, w, result_quantum=2.0**-13), x, w)
    largest = float(jnp.finfo(dtype).max)
    assert got.dtype == dtype
    assert_same(got, np.clip(sums(conv, x, w) * 2**13, -largest, largest))


def test_floats_take_a_scale_for_each_image():
    def loss(x, scale, function):
        return jnp.sum(function(x, scale) ** 2)

    def ours(x, scale):
        return conv(x, W.astype("float32"), scale=scale, activation="relu")

    def theirs(x, scale):
        return jax.nn.relu(sums(conv, x) * scale[:, None, None])

    x, gradients = X.astype("float32"), jax.value_and_grad(loss, (0, 1))
    got = run_only("cpu", functools.partial(gradients, function=ours), x, SCALE)
    for one, other in zip(*map(jax.tree.leaves, (got, gradients(x, SCALE, theirs))), strict=True):
        np.testing.assert_allclose(one, other, 1e-4, 1e-4)


def test_scale_bias_and_residual_have_derivatives():
    def ours(scale, bias, residual):
        return conv(X, W, scale=scale, bias=bias, residual=residual, activation="relu").sum()

    def theirs(scale, bias, residual):
        return jax.nn.relu(sums(conv) * scale[:, None, None] + bias + residual).sum()

    args = SCALE, BIAS, np.full((2, 7, 6, 4), 0.3, np.float32)
    got = run_only("cpu", jax.grad(ours, (0, 1, 2)), *args)
    assert_same_trees(got, jax.grad(theirs, (0, 1, 2))(*args))


@pytest.mark.parametrize(
    "mapped", ["x", "w", "scale", "zero", "x w scale zero quantum", "x quantum"]
)
def test_vmap(mapped):
    given = {"x": X, "w": W, "scale": SCALE, "zero": np.int8(3), "quantum": np.float32(2)}
    stacks = {name: np.stack([given[name], given[name] // 2 + 1]) for name in mapped.split()}
    if "scale" in stacks:
        stacks["scale"] = np.stack([SCALE, SCALE / 2])

    def f(some):
        x, w, scale, zero, quantum = (given | some).values()
        return conv(x, w, scale=scale, input_zero_point=zero, result_quantum=quantum)

    members = [f({name: stack[i] for name, stack in stacks.items()}) for i in range(2)]
    assert_same(run_only("cpu", jax.vmap(f), stacks), np.stack(members))


def test_an_exported_program_takes_any_batch():
    def f(x):
        return conv(
            x, W, scale=SCALE[0], input_zero_point=1, result_quantum=2, implementation="cpu"
        )

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 7, 6, 5"), X.dtype)
    exported = jax.export.export(jax.jit(f), disabled_checks=jaxconv.DISABLED_SAFETY_CHECKS)(x)
    again = jax.export.deserialize(exported.serialize())
    assert custom_calls(jax.jit(again.call).lower(X)) == ["cpu"]
    assert_same(again.call(X), f(X))


FLOAT = {"x": X.astype("float32"), "w": W.astype("float32")}
FP8_OPERANDS = {"x": jnp.asarray(X, FP8[0]), "w": jnp.asarray(W, FP8[0])}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (FLOAT | {"result_quantum": 1}, TypeError, "result_quantum goes with x and w of int8 or"),
        (FP8_OPERANDS | {"input_zero_point": 1}, TypeError, "x is float8_e4m3fn[2,7,6,5]"),
        ({"result_quantum": 0.0}, ValueError, "result_quantum is 0.0. Use a finite number above"),
        ({"result_quantum": np.ones(2)}, ValueError, "((), (4,), (2, 1), (2, 4))"),
        ({"result_quantum": 1, "result_zero_point": 128}, ValueError, "take 128 off it"),
        ({"result_zero_point": 1}, ValueError, "result_quantum is None"),
        ({"result_quantum": 1, "preferred_element_type": "int32"}, TypeError, "Drop one"),
        ({"input_zero_point": 0.5}, TypeError, "input_zero_point is float32[]. Pass an integer"),
        ({"input_zero_point": 1}, TypeError, "does not go with a result of int8[2,7,6,4]"),
        ({"result_quantum": 1, "residual": X}, TypeError, "residual is of int8, but is added"),
        ({"input_zero_point": np.ones((2, 1), np.int8)}, ValueError, "((), (5,))"),
        ({"scale": BIAS, "preferred_element_type": "int32"}, TypeError, "scale is not defined"),
    ],
    ids=range(12),
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=re.escape(words)):
        conv(**{"x": X, "w": W} | options)
