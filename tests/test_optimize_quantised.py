"""optimize on models of 8 bits: as qwix writes them, and by hand."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax_layers import import_or_skip
from harness import assert_same_trees, quick_compilation, run_only
from jax import lax
from optimized import check_same, image_operations, steps_of

import jaxconv

pytestmark = pytest.mark.usefixtures("on_cpu")

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((2, 8, 8, 16), np.float32)


class Block(nn.Module):
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x):
        def unit(x, size, groups=1):
            x = nn.Conv(16, (size, size), feature_group_count=groups, dtype=self.dtype)(x)
            return nn.BatchNorm(use_running_average=True, dtype=self.dtype)(x)

        x = nn.relu(unit(x, 1))
        x = nn.relu(x + unit(nn.relu6(unit(x, 3, groups=16)), 3))
        return nn.ConvTranspose(16, (2, 2), 2, dtype=self.dtype)(x)


def by_qwix(x, qtype="int8", **rule):
    qwix = import_or_skip("qwix")
    rule = qwix.QuantizationRule(weight_qtype=qtype, act_qtype=qtype, **rule)
    model = qwix.quantize_model(Block(x.dtype.name), qwix.PtqProvider([rule]))
    return model.apply, jax.jit(model.init)(jax.random.key(0), x)


STATIC = {"act_static_scale": True}
RULES = {"dynamic": {}, "static": STATIC, "minmax": STATIC | {"act_calibration_method": "minmax"}}
STEPS = {
    "dynamic": [
        "quantise image_scale bias relu peak",
        "quantise image_scale bias relu6 peak",
        "quantise image_scale bias residual relu peak",
        "quantise image_scale bias",
    ],
    "static": [
        "quantise scale bias relu kept_output requantise",
        "scale bias relu6 requantise",
        "scale bias residual relu requantise",
        "scale bias",
    ],
}
STEPS["minmax"] = [steps.replace("scale", "zero_point scale") for steps in STEPS["static"]]


def distance(got, want):
    got, want = (np.asarray(one, np.float64) for one in (got, want))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize(
    ("rule", "dtype"), [*((rule, "float32") for rule in RULES), ("dynamic", "bfloat16")]
)
def test_a_model_of_qwix_leaves_no_pass_over_an_image(rule, dtype):
    x = jnp.asarray(IMAGES, dtype)
    apply, variables = by_qwix(x, **RULES[rule])
    assert steps_of(apply, variables, x) == STEPS[rule]
    of_weights, of_the_first_input = {"rev", "reshape", "transpose"}, {"abs"}
    assert image_operations(apply, variables, x) <= of_weights | of_the_first_input

    want = jax.jit(apply).lower(variables, x).compile(quick_compilation("cpu"))(variables, x)
    got = run_only("cpu", jaxconv.optimize(apply), variables, x, calls=4)
    assert got.dtype == want.dtype
    # A value near a tie may round the other way. Quantising itself costs 2e-2.
    assert distance(got, want) < (1e-3 if dtype == "float32" else 3e-2)


def test_fp8_takes_in_the_same_steps():
    apply, variables = by_qwix(IMAGES, jnp.float8_e4m3fn, **STATIC)
    assert steps_of(apply, variables, IMAGES) == STEPS["static"]
    got = run_only("xla", jaxconv.optimize(apply), variables, IMAGES)
    assert distance(got, jax.jit(apply)(variables, IMAGES)) < 1e-3


def test_derivatives_pass_through_the_peak_as_they_did():
    apply, variables = by_qwix(IMAGES)

    def f(x, statistics):
        return apply({**variables, "batch_stats": statistics}, x)

    check_same(f, IMAGES, variables["batch_stats"], tolerance=1e-3)


# By hand, with powers of two, so that every bit must agree.
X = RNG.integers(-300, 300, (2, 6, 5, 4)).astype(np.float32)
W = RNG.integers(-128, 128, (3, 3, 4, 4)).astype(np.int8)
ZERO, OTHER_ZERO = np.int8(-5), np.int8(9)
PER_IMAGE = np.float32([2, 4]).reshape(2, 1, 1, 1)


def convolve(q, layout="NHWC"):
    numbers = (layout, "HWIO", layout)
    return lax.conv_general_dilated(
        q, W, (1, 1), "SAME", dimension_numbers=numbers, preferred_element_type=jnp.int32
    )


def to_int8(x):
    return jnp.round(x).astype(jnp.int8)


def scaled(q):
    return convolve(q).astype(jnp.float32) * 2.0**-8


def centred(q, zero):
    return (convolve(q) - convolve(jnp.broadcast_to(zero, q.shape))).astype(jnp.float32)


def channels_first(x):
    def quantised(x):
        quantum = 2 ** jnp.ceil(jnp.log2(jnp.abs(x).max((1, 2, 3), keepdims=True) / 127))
        return convolve(to_int8(x / quantum), "NCHW").astype(jnp.float32) * quantum

    return quantised(jax.nn.relu(quantised(x.transpose(0, 3, 1, 2))))


def twice_used(x):
    q = to_int8(x / 2)
    return scaled(q), q


CASES = {
    "reciprocal": (
        lambda x: to_int8(scaled(to_int8(x * 0.5)) * 0.25),
        ["quantise scale requantise"],
    ),
    "per_image": (
        lambda x: to_int8(scaled(to_int8(x / PER_IMAGE)) / PER_IMAGE + 3),
        ["quantise scale requantise"],
    ),
    "clipped_as_the_cast_does": (
        lambda x: scaled(jnp.clip(jnp.round(x / 2), -128, 127).astype(jnp.int8)),
        ["quantise scale"],
    ),
    "zero_point": (
        lambda x: centred(to_int8(x / 2 + jnp.asarray(ZERO)), jnp.asarray(ZERO)),
        ["zero_point"],  # Nothing says that the two constants are one.
    ),
    "channels_first": (channels_first, ["quantise image_scale relu peak", "quantise image_scale"]),
    "narrowed": (lambda x: scaled(to_int8(x / 2)).astype(jnp.bfloat16), ["quantise scale"]),
    # What only looks like quantisation.
    "clipped_further": (
        lambda x: scaled(jnp.clip(jnp.round(x / 2), -127, 127).astype(jnp.int8)),
        ["scale"],
    ),
    "truncated": (lambda x: (scaled((x / 2).astype(jnp.int8)) / 2).astype(jnp.int8), ["scale"]),
    "ties_away_from_zero": (lambda x: scaled(lax.round(x / 2).astype(jnp.int8)), ["scale"]),
    "to_uint8": (
        lambda x: jnp.round(scaled(to_int8(x / 2)) / 2).astype("uint8"),
        ["quantise scale"],
    ),
    "quantum_per_pixel": (lambda x: scaled(to_int8(x / (1 + (x > 0)))), ["scale"]),
    "shift_without_zero_point": (lambda x: scaled(to_int8(x / 2 + 3)), ["scale"]),
    "other_zero_point": (lambda x: centred(to_int8(x / 2 + ZERO), OTHER_ZERO), ["zero_point"]),
    "zero_point_per_image": (
        lambda x: centred(to_int8(x / 2), PER_IMAGE.astype(np.int8)),
        ["quantise", ""],
    ),
    "twice_used": (twice_used, ["scale"]),
    "integer_steps": (lambda x: jnp.maximum(convolve(to_int8(x / 2)) * 3 + 1, 0), ["quantise"]),
    "bias_then_image_scale": (
        lambda x: (scaled(to_int8(x / 2)) + 1) * PER_IMAGE,
        ["quantise scale bias"],
    ),
    "weakly_typed": (lambda x: convolve(to_int8(x / 2)) * 0.5 * jnp.bfloat16(2), ["quantise"]),
    "peak_of_each_channel": (
        lambda x: jnp.abs(scaled(to_int8(x / 2))).max((1, 2)),
        ["quantise scale"],
    ),
    "peak_of_the_batch": (lambda x: jnp.abs(scaled(to_int8(x / 2))).max(), ["quantise scale peak"]),
}


@pytest.mark.parametrize("name", CASES)
def test_every_bit_stays(name):
    f, steps = CASES[name]
    assert steps_of(f, X) == steps
    want = jax.jit(f).lower(X).compile(quick_compilation("cpu"))(X)
    assert_same_trees(run_only("cpu", jaxconv.optimize(f), X), want)


def test_sums_that_may_wrap_stay_integers():
    x, w = np.full((1, 1, 2**17), -128, np.int8), np.full((1, 2**17, 1), -128, np.int8)

    def f(x, w):
        return jaxconv.conv(x, w, preferred_element_type="int32").astype("float32")

    assert run_only("cpu", jaxconv.optimize(f), x, w) == -(2.0**31)
    assert "may wrap in int32" in jaxconv.explain(jaxconv.optimize(f), x, w)[0].reason


def test_the_channels_may_be_symbolic():
    def f(x, w):
        return jaxconv.conv(x, w, preferred_element_type="int32").astype("float32")

    [channels] = jax.export.symbolic_shape("c")
    shapes = [jax.ShapeDtypeStruct(s, np.int8) for s in [(2, 6, 5, channels), (3, 3, channels, 4)]]
    exported, x = jax.export.export(jax.jit(jaxconv.optimize(f)))(*shapes), X.astype(np.int8)
    assert_same_trees(exported.call(x, W), f(x, W))


def to_fp8(x):
    return jnp.clip(x, -448, 448).astype(jnp.float8_e4m3fn)


def fp8_sums():
    x, w = (jnp.ones(shape, jnp.float8_e4m3fn) for shape in [(1, 2, 4), (1, 4, 2)])
    return jaxconv.conv(x, w, preferred_element_type="float32")


def test_the_peak_of_requantised_fp8_is_not_the_outputs():
    assert jaxconv.optimize(lambda: jnp.abs(to_fp8(fp8_sums() / 0.125)).max())() == 32


def test_a_factor_of_zero_before_fp8_keeps_its_gradient():
    def f(factors):
        return to_fp8(fp8_sums() * factors).astype("float32").sum()

    assert jax.grad(jaxconv.optimize(f))(jnp.array([0.0, 1.0])).tolist() == [8, 8]
