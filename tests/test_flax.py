"""Our Flax layers against Flax's own. Integer weights make the comparison exact."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax_layers import (
    EXACT,
    IMAGES,
    SIGNALS,
    Layers,
    both_apis,
    both_layers,
    slow_but,
    small_integers,
    with_gradients,
)
from harness import assert_same_trees, integers, run_only

import jaxconv

pytestmark = pytest.mark.usefixtures("on_cpu")

MASK = np.tril(np.ones((3, 3), np.float32))[..., None, None] * np.ones((4, 8), np.float32)

# The layer, x's shape, the arguments, and whether the bias and the activation are fused.
CASES = [
    ("Conv", IMAGES, {"kernel_size": (3, 3), "strides": 2}, True),
    ("Conv", IMAGES, {"kernel_size": (3, 2), "padding": [(2, 0), 1], "use_bias": False}, True),
    ("Conv", IMAGES, {"kernel_size": (3, 4), "padding": "CIRCULAR", "kernel_dilation": 2}, True),
    ("Conv", IMAGES, {"kernel_size": (3, 3), "padding": "REFLECT", "mask": MASK}, True),
    ("Conv", IMAGES[1:], {"kernel_size": (3, 3), "feature_group_count": 4}, True),
    ("Conv", (2, *IMAGES), {"kernel_size": (1, 1), "dtype": jnp.bfloat16}, True),
    ("Conv", (1, *IMAGES), {"kernel_size": (2, 3, 3), "padding": "valid"}, True),
    ("Conv", SIGNALS, {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": (2,)}, True),
    ("Conv", SIGNALS, {"kernel_size": 3, "padding": [(2, 1)], "input_dilation": 2}, True),
    ("Conv", SIGNALS, {"kernel_size": 3, "padding": 1, "input_dilation": 2, "strides": 3}, False),
    ("ConvTranspose", IMAGES, {"kernel_size": (3, 4), "strides": (2, 3)}, True),
    ("ConvTranspose", IMAGES, {"kernel_size": (3, 3), "padding": "VALID", "mask": MASK}, True),
    ("ConvTranspose", IMAGES[1:], {"kernel_size": (2, 3), "transpose_kernel": True}, True),
    ("ConvTranspose", (2, *SIGNALS), {"kernel_size": 2, "strides": 3, "use_bias": False}, True),
    (
        "ConvTranspose",
        SIGNALS,
        {"kernel_size": 3, "strides": 2, "padding": [(1, 3)], "kernel_dilation": 2},
        True,
    ),
    (
        "ConvTranspose",
        SIGNALS,
        {"kernel_size": 4, "dtype": jnp.float16, "preferred_element_type": jnp.float32},
        True,
    ),
    ("ConvTranspose", SIGNALS, {"kernel_size": 3, "strides": 2, "padding": "CIRCULAR"}, True),
    (
        "ConvTranspose",
        SIGNALS,
        {"kernel_size": 5, "strides": 2, "padding": "CIRCULAR", "transpose_kernel": True},
        True,
    ),
    ("ConvTranspose", SIGNALS, {"kernel_size": 2, "strides": 3, "padding": "CIRCULAR"}, True),
    ("ConvTranspose", IMAGES, {"kernel_size": (2, 3), "padding": "SAME_LOWER"}, True),
    ("ConvTranspose", SIGNALS, {"kernel_size": 4, "padding": "same"}, True),
]


def check_against_flax(api, name, x, options, edit=lambda layer: None):
    """Compares results and gradients, and returns what our kernel has fused."""
    theirs, ours = Layers.flaxs_and_ours(api)
    options = {**EXACT, **options}
    layers = (
        theirs.new(name, x, **options),
        ours.new(name, x, **options, activation="relu", implementation="cpu"),
    )
    for layer in layers:
        edit(layer)
    (plain, parameters), (apply, _) = theirs.pure(layers[0], x), ours.pure(layers[1], x)

    want = run_only("xla", with_gradients(lambda *args: nn.relu(plain(*args))), parameters, x)
    # With a stride, each phase of a dilated input is a call.
    calls = None if {"input_dilation", "strides"} <= options.keys() else 3
    assert_same_trees(run_only("cpu", with_gradients(apply), parameters, x, calls=calls), want)
    row = jaxconv.explain(apply, parameters, x)[0]
    return {part for part in ("bias", "relu") if part in row.options}


@both_apis
@pytest.mark.parametrize(("name", "shape", "options", "fused"), CASES, ids=range(len(CASES)))
def test_results_and_gradients_are_flaxs(api, name, shape, options, fused):
    everything = {"bias", "relu"} if options.get("use_bias", True) else {"relu"}
    found = check_against_flax(api, name, integers(shape), options)
    assert found == (everything if fused else set())


# The dtype of x and the kernel, what promote_dtype makes of the bias, and what is then fused.
BIASES = {
    "wider": ("bfloat16", lambda bias: bias + 2**-12, set()),
    "narrower": ("float32", lambda bias: bias.astype("bfloat16"), {"bias", "relu"}),
    "other_half": ("bfloat16", lambda bias: bias.astype("float16"), set()),
    "integer": ("float32", lambda bias: bias.astype("int32"), {"bias", "relu"}),
    "weak": ("bfloat16", lambda bias: jnp.full(8, 2.0), {"bias", "relu"}),
    "more_axes": ("float32", lambda bias: bias[None, None], {"bias", "relu"}),
    "one_value": ("float32", lambda bias: bias[:1], set()),
}


@both_apis
@both_layers
@pytest.mark.parametrize("kind", slow_but(BIASES, "wider", "narrower", "more_axes"))
def test_any_bias_is_added_as_flax_adds_it(api, name, kind):
    factors, change, fused = BIASES[kind]

    def promote_dtype(*arrays, dtype):
        x, kernel, bias = arrays if api == "linen" else arrays[0]
        return x.astype(factors), kernel.astype(factors), change(bias)

    options = {"kernel_size": 3, "promote_dtype": promote_dtype}
    assert check_against_flax(api, name, integers(SIGNALS), options) == fused


@both_apis
def test_a_bias_may_differ_between_positions(api):
    options = {"kernel_size": 3, "bias_init": lambda *_: jnp.asarray(integers((11, 8)))}
    assert check_against_flax(api, "Conv", integers(SIGNALS), options) == set()


@both_layers
@pytest.mark.parametrize(
    ("attribute", "value", "fused"),
    [("use_bias", False, {"relu"}), ("padding", "VALID", {"bias", "relu"})],
)
def test_an_nnx_layer_follows_later_changes(name, attribute, value, fused):
    def edit(layer):
        setattr(layer, attribute, value)

    assert check_against_flax("nnx", name, integers(SIGNALS), {"kernel_size": 3}, edit) == fused


@both_apis
def test_a_strided_transpose_takes_padding_in_lower_case(api):
    theirs, ours = Layers.flaxs_and_ours(api)
    x, options = integers(SIGNALS), {"kernel_size": 4, "strides": 2, **EXACT}
    plain, parameters = theirs.make("ConvTranspose", x, **options, padding="SAME")
    apply, _ = ours.make("ConvTranspose", x, **options, padding="same")
    assert_same_trees(run_only("cpu", apply, parameters, x, calls=1), plain(parameters, x))


@both_apis
def test_four_spatial_axes_run_on_xla(api):
    theirs, ours = Layers.flaxs_and_ours(api)
    x, options = integers((2, 3, 3, 3, 3, 4)), {"kernel_size": (2, 1, 2, 2), **EXACT}
    plain, parameters = theirs.make("Conv", x, **options)
    apply, _ = ours.make("Conv", x, **options, activation="relu")
    assert_same_trees(run_only("xla", apply, parameters, x), nn.relu(plain(parameters, x)))


@both_apis
@both_layers
def test_only_the_layers_own_convolution_gets_its_bias(api, name):
    def smoothing(*arrays, dtype):
        x, kernel, bias = arrays if api == "linen" else arrays[0]
        return x, kernel, jnp.convolve(bias, jnp.ones(3), "same")

    theirs, ours = Layers.flaxs_and_ours(api)
    x, options = integers(SIGNALS), {"kernel_size": 3, "promote_dtype": smoothing, **EXACT}
    plain, parameters = theirs.make(name, x, **options)
    # Without jit, the fallback calls lax while the layer is still running.
    apply, _ = ours.make(name, x, **options, activation="relu", implementation="xla")
    assert_same_trees(apply(parameters, x), nn.relu(plain(parameters, x)))


@both_apis
@both_layers
def test_a_call_that_fails_leaves_lax_alone(api, name):
    _, ours = Layers.flaxs_and_ours(api)
    x = integers(SIGNALS)
    with pytest.raises(RuntimeError, match="padding type"):
        ours.call(name, x, kernel_size=3, padding="WIDE", **EXACT)
    assert "bind" not in vars(jax.lax.conv_general_dilated_p)
    with jaxconv.patch("xla"):
        np.testing.assert_array_equal(jnp.convolve(jnp.ones(2), jnp.ones(2)), [1, 2, 1])


@both_apis
@both_layers
def test_parameters_start_as_flaxs(api, name):
    theirs, ours = Layers.flaxs_and_ours(api)

    def from_key(key, shape, dtype):  # Shows which key it got, and compiles quickly.
        return jnp.full(shape, jax.random.key_data(key)[0] % 2**20, dtype)

    options = {"kernel_size": (3, 2), "kernel_init": from_key, "bias_init": from_key}
    got, want = (module.make(name, integers(IMAGES), **options)[1] for module in (ours, theirs))
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_same_trees(got, want)


def test_a_linen_checkpoint_has_the_same_keys_and_shared_layers_work():
    class Model(nn.Module):
        layers: object

        @nn.compact
        def __call__(self, x):
            twice = self.layers.Conv(4, (3, 3))
            return self.layers.ConvTranspose(2, (2, 2))(twice(twice(x)))

    x, key = integers(IMAGES), jax.random.key(0)
    got, want = (jax.eval_shape(Model(layers).init, key, x) for layers in (jaxconv.linen, nn))
    assert got == want


@both_apis
def test_flaxs_own_layer_takes_our_function(api):
    theirs, _ = Layers.flaxs_and_ours(api)
    x, options = integers(IMAGES), {"kernel_size": (3, 3), "kernel_init": small_integers}
    plain, parameters = theirs.make("Conv", x, **options)
    hooked, _ = theirs.make("Conv", x, **options, conv_general_dilated=jaxconv.conv_general_dilated)
    assert_same_trees(run_only("cpu", hooked, parameters, x, calls=1), plain(parameters, x))


@both_apis
def test_a_hook_of_the_users_is_honoured(api):
    _, ours = Layers.flaxs_and_ours(api)
    x = integers(IMAGES)
    options = {"conv_general_dilated": lambda x, *_, **__: jnp.tile(x, 2), "activation": "relu"}
    apply, parameters = ours.make(
        "Conv", x, kernel_size=(3, 3), kernel_init=small_integers, **options
    )
    np.testing.assert_array_equal(apply(parameters, x), np.maximum(np.tile(x, 2), 0))


@both_apis
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Conv", {"activation": "mish"}, "activation is 'mish'"),
        ("ConvTranspose", {"padding": "SAME_LOWER", "strides": 2}, "String padding"),
        ("Conv", {"implementation": "gpu"}, "implementation is 'gpu'"),
        ("ConvTranspose", {"padding": "CIRCULAR", "activation": "mish"}, "activation is 'mish'"),
        ("ConvTranspose", {"mask": np.ones(3)}, "Mask needs to have the same shape"),
    ],
)
def test_bad_arguments_are_named(api, name, options, message):
    _, ours = Layers.flaxs_and_ours(api)
    with pytest.raises(ValueError, match=message):
        ours.call(name, integers(IMAGES), kernel_size=(3, 3), **options, **EXACT)


@both_apis
@both_layers
def test_layers_reach_each_implementation(api, name, implementation):
    theirs, ours = Layers.flaxs_and_ours(api)
    x, options = integers((1, 6, 6, 16)), {"kernel_size": (3, 3), "strides": 2, **EXACT}
    plain, parameters = theirs.make(name, x, **options)
    layer = ours.new(name, x, **options, activation="relu", implementation=implementation)
    apply = layer.apply if api == "linen" else lambda _, x: layer(x)
    want = nn.relu(plain(parameters, x))
    assert_same_trees(run_only(implementation, apply, parameters, x, calls=1), want)


def test_without_flax_the_error_says_what_to_install():
    code = "import sys; sys.modules['flax'] = None; import jaxconv; jaxconv.nnx"
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert "pip install flax" in done.stderr
