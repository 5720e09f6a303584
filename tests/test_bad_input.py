"""Bad arguments raise at trace time, with the argument's name, its value and the way out."""

import dataclasses
import re

import jax
import numpy as np
import pytest
from harness import integers

import jaxconv
from jaxconv import ConvolutionParams, Operation, TilingScheme

pytestmark = pytest.mark.usefixtures("on_cpu")

X, W = integers((2, 9, 9, 4)), integers((3, 3, 4, 6))
SCHEME = TilingScheme.compiled()[0]
PARAMS = ConvolutionParams((3, 3))

# The arguments, the kind of error, and the parts of its message.
BAD = [
    ({"x": X[0]}, ValueError, "x is float32[9,9,4]", "x[None]"),
    ({"x": X[0, 0], "w": W[0, 0]}, ValueError, "1 to 3 spatial", "conv_general_dilated"),
    ({"x": X[None, None], "w": W[None, None]}, ValueError, "[1,1,2,9,9,4]", "conv_general_dilated"),
    ({"x": X.transpose(0, 3, 1, 2)}, ValueError, "channels last", "[2,4,9,9]", "Transpose x"),
    ({"x": X.transpose(0, 3, 1, 2), "w": W.T}, ValueError, "[2,4,9,9]", "NCHW and OIHW"),
    ({"x": "image.png"}, TypeError, "x must be an array", "'image.png'"),
    ({"w": None}, TypeError, "w must be an array", "None"),
    ({"w": W[:0]}, ValueError, "w is float32[0,3,4,6]", "at least one tap"),
    ({"w": W[:, :, :2]}, ValueError, "float32[3,3,2,6]", "pass groups=2"),
    ({"w": W.astype("bfloat16")}, TypeError, "w is bfloat16[3,3,4,6]", "w.astype(x.dtype)"),
    ({"groups": 3}, ValueError, "groups is 3", "must divide the 4 channels"),
    ({"groups": 4, "w": W[:, :, :1]}, ValueError, "groups is 4", "the 6 output channels"),
    ({"groups": 0}, ValueError, "groups must be at least 1", "is 0"),
    ({"groups": 2.0}, TypeError, "groups takes integers", "2.0"),
    ({"stride": 0}, ValueError, "stride must be at least 1", "is 0"),
    ({"stride": (1, -2)}, ValueError, "stride must be at least 1", "(1, -2)"),
    ({"stride": 0.5}, TypeError, "stride takes integers", "0.5", "conv_transpose"),
    ({"stride": True}, TypeError, "stride takes integers", "True"),
    ({"stride": (1, 1, 1)}, ValueError, "stride is (1, 1, 1)", "2 spatial axes"),
    ({"dilation": 0}, ValueError, "dilation must be at least 1", "is 0"),
    ({"dilation": [1.5, 1]}, TypeError, "dilation takes integers", "[1.5, 1]"),
    ({"padding": "SMAE"}, ValueError, "padding is 'SMAE'", "'SAME'"),
    ({"padding": None}, TypeError, "padding takes integers", "None"),
    ({"padding": [(1, 1, 1), (1, 1)]}, ValueError, "padding takes (low, high)", "(1, 1, 1)"),
    ({"padding": (1, 1, 1, 1)}, ValueError, "padding is (1, 1, 1, 1)", "(low, high) pair"),
    ({"activation": "rleu"}, ValueError, "activation is 'rleu'", "'relu'"),
    ({"activation": jax.nn.softplus}, ValueError, "activation is <", "apply your own"),
    ({"x": X.astype(int), "w": W.astype(int), "activation": "gelu"}, TypeError, "'gelu'", "Cast"),
    ({"implementation": "gpu"}, ValueError, "implementation is 'gpu'", "'cuda'"),
    ({"bias": W[0, 0]}, ValueError, "bias is float32[4,6]", "shape (6,)"),
    ({"bias": 1.0}, ValueError, "bias is float32[]", "shape (6,)"),
    ({"bias": np.ones(6, int)}, TypeError, "bias is int32[6]", 'bias.astype("float32")'),
    ({"residual": X}, ValueError, "residual is float32[2,9,9,4]", "float32[2,9,9,6]"),
    ({"residual": np.ones((2, 9, 9, 6), "float16")}, TypeError, "residual is float16", "cast"),
    ({"precision": "best"}, ValueError, "precision is 'best'", '"highest"'),
    ({"preferred_element_type": "float16"}, TypeError, "type is float16", "at least as wide"),
    ({"preferred_element_type": "wide"}, TypeError, "preferred_element_type must", "'wide'"),
    ({"params": {"stride": 2}}, TypeError, "params must be", "{'stride': 2}"),
    ({"params": PARAMS, "stride": 2}, ValueError, "stride=2", "Drop one"),
    ({"params": ConvolutionParams((5, 5))}, ValueError, "kernel_size=(5, 5)", "Make it (3, 3)"),
    (
        {"params": dataclasses.replace(PARAMS, operation=Operation.BACKWARD_WEIGHT)},
        *(ValueError, "operation=BACKWARD_WEIGHT", "jax.grad"),
    ),
    ({"tiling": "fast"}, TypeError, "tiling must be", "'fast'", "TilingScheme.compiled()"),
    ({"tiling": dataclasses.replace(SCHEME, stages=99)}, ValueError, "stages=99", "compiled()"),
    ({"tiling": dataclasses.replace(SCHEME, split_k=0)}, ValueError, "split_k=0", "positive"),
    ({"tiling": SCHEME, "implementation": "cpu"}, ValueError, SCHEME.name, "drop the tiling"),
    ({"stride": 2**31, "implementation": "cpu"}, ValueError, "2147483648", "2^31 - 1"),
]


def assert_raises(function, arguments, kind, *parts):
    with pytest.raises(kind) as raised:
        jax.eval_shape(lambda: function(**arguments))
    for part in parts:
        assert part in str(raised.value)


@pytest.mark.parametrize("function", [jaxconv.conv, jaxconv.conv_transpose])
@pytest.mark.parametrize("row", BAD, ids=lambda row: "_".join(row[0]))
def test_a_bad_argument_is_named(function, row):
    changes, *expected = row
    assert_raises(function, {"x": X, "w": W, **changes}, *expected)


@pytest.mark.parametrize(
    ("function", "changes", "part"),
    [
        (jaxconv.conv, {"padding": -5}, "crops more than there is"),
        (jaxconv.conv_transpose, {"padding": 6}, "crops more than there is"),
        (jaxconv.conv_transpose, {"output_padding": -1}, "output_padding must be at least 0"),
    ],
)
def test_sizes_cannot_become_negative(function, changes, part):
    assert_raises(function, {"x": X, "w": W, **changes}, ValueError, part)


@pytest.mark.parametrize(
    ("changes", "kind", "part"),
    [
        (
            {"window_strides": (0, 1)},
            ValueError,
            "window_strides must be at least 1, but is (0, 1)",
        ),
        (
            {"lhs_dilation": (1, 0.5)},
            TypeError,
            "lhs_dilation takes integers only, but is (1, 0.5)",
        ),
        ({"rhs_dilation": (-1, 1)}, ValueError, "rhs_dilation must be at least 1, but is (-1, 1)"),
        ({"padding": "FULL"}, ValueError, "padding is 'FULL'"),
        ({"implementation": "cudnn"}, ValueError, "implementation is 'cudnn'"),
    ],
)
def test_the_drop_in_names_its_own_arguments(changes, kind, part):
    plain = {"lhs": X, "rhs": X, "window_strides": (1, 1), "padding": "SAME"}
    assert_raises(jaxconv.conv_general_dilated, {**plain, **changes}, kind, part)


@pytest.mark.parametrize("name", ["stride", "dilation", "padding", "groups"])
@pytest.mark.parametrize("value", [1, np.array([1, 1])], ids=["scalar", "array"])
def test_traced_geometry_is_refused(name, value):
    with pytest.raises(TypeError, match=f"{name} must be known at trace time.*static_argnames"):
        jax.jit(lambda value: jaxconv.conv(X, W, **{name: value}))(value)


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        ({"kernel_size": (3,) * 4}, "dimensionality must be 1 to 3, but is 4"),
        ({"kernel_size": (3, 3), "dimensionality": 3}, "kernel_size is (3, 3)"),
        ({"kernel_size": 0}, "kernel_size must be at least 1"),
        ({"kernel_size": 3, "padding": "SAME"}, "give the string to conv"),
        ({"kernel_size": 3, "operation": "forward"}, "must be a jaxconv.Operation"),
    ],
)
def test_params_check_themselves(arguments, part):
    with pytest.raises((TypeError, ValueError), match=re.escape(part)):
        ConvolutionParams(**arguments)


def test_a_misspelt_default_implementation_names_the_variable(monkeypatch):
    monkeypatch.setenv("JAXCONV_IMPLEMENTATION", "CPUs")
    with pytest.raises(ValueError, match="JAXCONV_IMPLEMENTATION is 'CPUs'"):
        jaxconv.conv(X, W)


def test_patch_and_explain_check_their_arguments():
    with pytest.raises(ValueError, match="implementation is 'fast'"), jaxconv.patch("fast"):
        pass
    with pytest.raises(ValueError, match=r"device is 'tpu'.*'h100'"):
        jaxconv.explain(jaxconv.conv, X, W, device="tpu")


@pytest.mark.parametrize(
    "options", [{"implementation": "cuda"}, {"tiling": SCHEME}], ids=["name", "tiling"]
)
def test_gpu_kernels_do_not_fall_back_on_a_cpu(options):
    with pytest.raises(ValueError, match=r'implementation="simulator"|no CUDA kernels'):
        jaxconv.conv(X, W, **options)


def test_a_tiling_that_does_not_fit_raises_with_the_reason(simulator):
    hopper = next(scheme for scheme in TilingScheme.compiled() if scheme.kernel == "hopper")
    with pytest.raises(ValueError, match=rf"(?s)tiling {hopper.name}.*the hopper kernel \w+"):
        jaxconv.conv(X[..., :3], W[:, :, :3], tiling=hopper, implementation="simulator")
