"""Our Flax layers against Flax's own. Integer weights make the comparison exact."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from harness import assert_same_trees, integers, run_only

import jaxconv

pytestmark = pytest.mark.usefixtures("on_cpu")

IMAGES, SIGNALS = (2, 7, 6, 4), (2, 11, 4)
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
    ("ConvTranspose", SIGNALS, {"kernel_size": 3, "strides": 2, "padding": "CIRCULAR"}, False),
]


def small_integers(key, shape, dtype):
    return jnp.asarray(integers(shape, dtype, seed=5))


def linen_layer(module, name, x, **options):
    layer = getattr(module, name)(8, **options)
    return layer.apply, jax.jit(layer.init)(jax.random.key(0), x)


def nnx_layer(module, name, x, **options):
    graph, state = nnx.split(getattr(module, name)(x.shape[-1], 8, **options, rngs=nnx.Rngs(0)))
    return (lambda state, x: nnx.merge(graph, state)(x)), state


both_apis = pytest.mark.parametrize(
    ("make", "ours", "theirs"),
    [(linen_layer, jaxconv.linen, nn), (nnx_layer, jaxconv.nnx, nnx)],
    ids=["linen", "nnx"],
)


def with_gradients(apply):
    def f(parameters, x):
        y, pull_back = jax.vjp(apply, parameters, x)
        return y, pull_back(jnp.asarray(integers(y.shape, y.dtype, seed=6)))

    return f


@both_apis
@pytest.mark.parametrize(("name", "shape", "options", "fused"), CASES, ids=range(len(CASES)))
def test_results_and_gradients_are_flaxs(make, ours, theirs, name, shape, options, fused):
    x = integers(shape)
    options = {**options, "kernel_init": small_integers, "bias_init": small_integers}
    plain, parameters = make(theirs, name, x, **options)
    apply, _ = make(ours, name, x, **options, activation="relu", implementation="cpu")

    want = jax.jit(with_gradients(lambda *args: nn.relu(plain(*args))))(parameters, x)
    assert_same_trees(run_only("cpu", with_gradients(apply), parameters, x, calls=3), want)
    [row] = jaxconv.explain(apply, parameters, x)
    assert ("relu" in row.options) == fused
    assert ("bias" in row.options) == (fused and options.get("use_bias", True))


@both_apis
@pytest.mark.parametrize("name", ["Conv", "ConvTranspose"])
def test_parameters_start_as_flaxs(make, ours, theirs, name):
    def from_key(key, shape, dtype):  # Shows which key it got, and compiles quickly.
        return jnp.full(shape, jax.random.key_data(key)[0] % 2**20, dtype)

    options = {"kernel_size": (3, 2), "kernel_init": from_key, "bias_init": from_key}
    got, want = (make(module, name, integers(IMAGES), **options)[1] for module in (ours, theirs))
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
def test_flaxs_own_layer_takes_our_function(make, ours, theirs):
    x, options = integers(IMAGES), {"kernel_size": (3, 3), "kernel_init": small_integers}
    plain, parameters = make(theirs, "Conv", x, **options)
    hooked, _ = make(
        theirs, "Conv", x, **options, conv_general_dilated=jaxconv.conv_general_dilated
    )
    assert_same_trees(run_only("cpu", hooked, parameters, x, calls=1), plain(parameters, x))


@both_apis
def test_a_hook_of_the_users_is_honoured(make, ours, theirs):
    x = integers(IMAGES)
    options = {"conv_general_dilated": lambda x, *_, **__: jnp.tile(x, 2), "activation": "relu"}
    apply, parameters = make(ours, "Conv", x, kernel_size=(3, 3), **options)
    np.testing.assert_array_equal(apply(parameters, x), np.maximum(np.tile(x, 2), 0))


@both_apis
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Conv", {"activation": "tanh"}, "activation is 'tanh'"),
        ("Conv", {"implementation": "gpu"}, "implementation is 'gpu'"),
        ("ConvTranspose", {"padding": "CIRCULAR", "activation": "tanh"}, "activation is 'tanh'"),
        ("ConvTranspose", {"mask": np.ones(3)}, "mask has shape"),
    ],
)
def test_bad_arguments_are_named(make, ours, theirs, name, options, message):
    def call():
        apply, parameters = make(ours, name, integers(IMAGES), kernel_size=(3, 3), **options)
        apply(parameters, integers(IMAGES))

    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("layer", [jaxconv.nnx.Conv, jaxconv.nnx.ConvTranspose])
def test_layers_reach_each_implementation(layer, implementation):
    options = {"kernel_init": small_integers, "bias_init": small_integers, "activation": "relu"}
    ours, theirs = (
        layer(16, 16, (3, 3), 2, **options, implementation=name, rngs=nnx.Rngs(0))
        for name in (implementation, "xla")
    )
    x = integers((1, 6, 6, 16))
    assert_same_trees(run_only(implementation, lambda x: ours(x), x, calls=1), theirs(x))


def test_without_flax_the_error_says_what_to_install():
    code = "import sys; sys.modules['flax'] = None; import jaxconv; jaxconv.nnx"
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    assert "pip install flax" in done.stderr
