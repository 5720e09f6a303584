"""conv, conv_transpose and ConvolutionParams: what their arguments mean."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, custom_calls, integers, layer, run_only
from jax import lax

import jaxconv
from jaxconv import ConvolutionParams, Operation
from jaxconv._tuning.reference import reference

pytestmark = pytest.mark.usefixtures("on_cpu")

NHWC = ("NHWC", "HWIO", "NHWC")
X, W = integers((2, 8, 9, 4)), integers((3, 2, 4, 6))


def on_our_cpu(function, *arrays, **options):
    return run_only("cpu", functools.partial(function, **options), *arrays, calls=1)


@pytest.mark.parametrize(
    ("options", "strides", "padding", "dilation"),
    [
        ({}, (1, 1), "SAME", (1, 1)),
        ({"stride": 2}, (2, 2), "SAME", (1, 1)),
        ({"stride": [2, 3], "padding": "same_lower"}, (2, 3), "SAME_LOWER", (1, 1)),
        ({"dilation": np.int32(3), "padding": "valid"}, (1, 1), "VALID", (3, 3)),
        ({"stride": np.array([1, 2]), "padding": 2}, (1, 2), [(2, 2)] * 2, (1, 1)),
        ({"dilation": jnp.array([2, 1]), "padding": (1, 0)}, (1, 1), [(1, 1), (0, 0)], (2, 1)),
        ({"padding": np.array([[0, 2], [1, -1]])}, (1, 1), [(0, 2), (1, -1)], (1, 1)),
        ({"padding": [[3, 0], 1]}, (1, 1), [(3, 0), (1, 1)], (1, 1)),
        ({"params": ConvolutionParams((3, 2), 2, (1, 2), 1)}, (2, 2), [(1, 1)] * 2, (1, 2)),
    ],
)
def test_conv_reads_its_geometry_as_lax_does(options, strides, padding, dilation):
    want = lax.conv_general_dilated(X, W, strides, padding, None, dilation, NHWC)
    assert_same(on_our_cpu(jaxconv.conv, X, W, **options), want)


def test_eager_jitted_and_unjitted_calls_agree(implementation):
    conv = functools.partial(jaxconv.conv, implementation=implementation)
    want = reference(layer(X.shape, (3, 2), 6, padding=[(1, 1), (0, 1)]), X, W)
    assert_same(conv(X, W), want)
    assert_same(run_only(implementation, conv, X, W), want)
    with jax.disable_jit():
        assert_same(conv(X, W), want)


def test_lists_and_float64_arrays_are_ordinary_operands():
    got = jaxconv.conv([[[1.0], [2.0], [3.0]]], np.ones((2, 1, 1)), padding="VALID", bias=[0.5])
    assert got.dtype == jnp.float32
    assert got.ravel().tolist() == [3.5, 5.5]


@pytest.mark.parametrize("function", [jaxconv.conv, jaxconv.conv_transpose])
@pytest.mark.parametrize("activation", ["relu", "silu", "gelu"])
@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_the_epilogue_is_that_of_jax_nn(function, activation, implementation):
    function = functools.partial(function, stride=2, implementation=implementation)
    sums = np.asarray(function(X / 4, W))
    bias, residual = integers((6,)), integers(sums.shape)

    def fused(x, w, bias, residual):
        return function(x, w, bias=bias, residual=residual, activation=activation)

    got = run_only(implementation, fused, X / 4, W, bias, residual, calls=1)
    want = getattr(jax.nn, activation)(sums + bias + residual)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=2e-6)


def test_preferred_element_type_keeps_the_float32_sums():
    x, w = (X * 129).astype("float16"), (W * 33).astype("float16")
    got = on_our_cpu(jaxconv.conv, x, w, preferred_element_type=jnp.float32)
    assert got.dtype == np.float32
    assert_same(got, lax.conv_general_dilated(X, W, (1, 1), "SAME", None, None, NHWC) * 129 * 33)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (3, 2), (4, 1)])
def test_conv_transpose_with_a_string_is_laxs(padding, stride, dilation):
    want = lax.conv_transpose(X, W, (stride,) * 2, padding, (dilation,) * 2)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    assert_same(on_our_cpu(jaxconv.conv_transpose, X, W, **options, implementation="cpu"), want)


@pytest.mark.parametrize(("padding", "output_padding"), [(0, 0), (1, 1), (4, 2)])
def test_conv_transpose_with_numbers_is_pytorchs(implementation, padding, output_padding):
    # PyTorch's definition: each input scatters the kernel, and the padding is then cut off.
    groups, stride, dilation, size, taps = 2, 3, 2, 7, 4
    x, torch_weight = integers((2, size, 6)), integers((6, 5, taps))
    full = np.zeros((2, (size - 1) * stride + (taps - 1) * dilation + 1 + output_padding, 10))
    for position, channel, tap in np.ndindex(size, 6, taps):
        outputs = slice(channel // 3 * 5, channel // 3 * 5 + 5)
        products = np.outer(x[:, position, channel], torch_weight[channel, :, tap])
        full[:, position * stride + tap * dilation, outputs] += products

    w = torch_weight.reshape(groups, 3, 5, taps).transpose(3, 1, 0, 2).reshape(taps, 3, 10)[::-1]
    upsample = functools.partial(
        jaxconv.conv_transpose,
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        dilation=dilation,
        groups=groups,
        implementation=implementation,
    )
    got = run_only(implementation, upsample, x, w, calls=1)
    assert_same(got, full[:, padding : full.shape[1] - padding])
    assert [row.operation for row in jaxconv.explain(upsample, x, w)] == ["backward_data"]


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "y_shape"),
    [
        ((0, 5, 4), (3, 4, 2), (0, 7, 2)),
        ((2, 5, 0), (3, 0, 2), (2, 7, 2)),
        ((2, 5, 4), (3, 4, 0), (2, 7, 0)),
        ((2, 0, 4), (3, 4, 2), (2, 2, 2)),
        ((2, 1, 4), (9, 4, 2), (2, 0, 2)),
    ],
)
def test_empty_tensors_leave_the_epilogue(x_shape, w_shape, y_shape):
    bias = np.arange(-1.0, w_shape[-1] - 1, dtype=np.float32)
    conv = functools.partial(jaxconv.conv, padding=2, bias=bias, activation="relu")
    x, w = integers(x_shape), integers(w_shape)
    assert_same(conv(x, w, implementation="cpu"), np.broadcast_to(np.maximum(bias, 0), y_shape))
    dx, dw = jax.grad(lambda x, w: conv(x, w).sum(), (0, 1))(x, w)
    assert_same(dx, np.zeros(x_shape))
    assert_same(dw, np.zeros(w_shape))


def test_params_are_frozen_values_whatever_their_spelling():
    params = ConvolutionParams([3, 3], stride=np.int64(2), padding=[1, (1, 1)])
    same = ConvolutionParams(3, (2, 2), padding=1, dimensionality=2, operation=0)
    assert params == same
    assert hash(params) == hash(same)
    assert dataclasses.astuple(params) == (
        *((3, 3), (2, 2), (1, 1), ((1, 1), (1, 1))),
        *(1, 2, Operation.FORWARD),
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.groups = 2


def test_the_environment_sets_the_default_implementation(monkeypatch):
    def calls(**options):
        return custom_calls(jax.jit(lambda x, w: jaxconv.conv(x, w, **options)).lower(X, W))

    assert calls() == ["cpu"]
    monkeypatch.setenv("JAXCONV_IMPLEMENTATION", "xla")
    assert calls() == ["xla"]
    assert calls(implementation="cpu") == ["cpu"]


def test_the_log_names_each_choice_only_when_asked(monkeypatch, caplog):
    jax.jit(lambda x, w: jaxconv.conv(x, w)).lower(X, W)
    assert not caplog.messages
    monkeypatch.setenv("JAXCONV_LOG", "1")
    jax.jit(lambda x, w: (jaxconv.conv(x, w), jaxconv.conv(x > 0, w > 0))).lower(X, W)
    ours, theirs = caplog.messages
    assert "forward float32[2,8,9,4] * float32[3,2,4,6]" in ours
    assert "runs on cpu" in ours
    assert "runs on xla" in theirs
    assert "not bool" in theirs
