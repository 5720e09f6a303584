"""Whatever intercepts Flax's layers sees ours, and gives the same model."""

import functools

import flax.linen as nn
import harness
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax_layers import EXACT, SIGNALS, Layers, both_apis, both_layers, import_or_skip, slow_but
from harness import assert_same_trees, custom_calls, every_operation, integers, run_only
from jax import lax

import jaxconv

pytestmark = pytest.mark.usefixtures("on_cpu")

OPTIONS = {"kernel_size": 3, "strides": 2, **EXACT}
X = jnp.asarray(np.random.default_rng(0).standard_normal(SIGNALS, np.float32))


def post_training(qwix, **rule):
    return qwix.PtqProvider([qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8", **rule)])


PROVIDERS = {
    "post_training": post_training,
    "training": lambda qwix: qwix.QtProvider([qwix.QtRule(weight_qtype="int8", act_qtype="int8")]),
    "lora": lambda qwix: qwix.LoraProvider(
        [qwix.LoraRule(rank=2, alpha=1.0, lora_b_initializer=nn.initializers.ones)]
    ),
    "on_device": lambda qwix: qwix.OdmlQatProvider(
        [qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")]
    ),
}


def quantised(layers, layer, provider):
    qwix = import_or_skip("qwix")
    if layers.api == "linen":
        return layers.pure(qwix.quantize_model(layer, provider(qwix)), X)
    rngs = import_or_skip("flax.nnx").Rngs(1)
    return layers.pure(qwix.quantize_model(layer, provider(qwix), X, rngs=rngs), X)


def assert_close_trees(got, want):
    """Sums of floats come in another order. Quantisation changes them 100 times as much."""
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert one.dtype == other.dtype
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-5)


@both_apis
@both_layers
@pytest.mark.parametrize("provider", slow_but(PROVIDERS, "post_training"))
def test_qwix_makes_the_same_model_of_our_layers_and_under_patch(api, name, provider):
    theirs, ours = Layers.flaxs_and_ours(api)
    plain, parameters = quantised(theirs, theirs.new(name, X, **OPTIONS), PROVIDERS[provider])
    apply, own = quantised(ours, ours.new(name, X, **OPTIONS), PROVIDERS[provider])
    assert jax.tree.structure(own) == jax.tree.structure(parameters)
    assert_close_trees(own, parameters)

    want = run_only("xla", plain, parameters, X)
    assert np.abs(want - theirs.call(name, X, **OPTIONS)).max() > 1e-3
    assert_close_trees(run_only("cpu", apply, parameters, X), want)
    with jaxconv.patch():
        assert_close_trees(run_only("cpu", plain, parameters, X), want)


@both_apis
@pytest.mark.parametrize("name", slow_but(["Conv", "ConvTranspose"], "Conv"))
def test_quantised_training_has_flaxs_gradients(api, name):
    theirs, ours = Layers.flaxs_and_ours(api)
    training = PROVIDERS["training"]
    plain, parameters = quantised(theirs, theirs.new(name, X, **OPTIONS), training)
    apply, _ = quantised(ours, ours.new(name, X, **OPTIONS, activation="relu"), training)

    def gradients(f):
        return jax.jit(jax.grad(lambda *args: f(*args).sum(), (0, 1)))

    flaxs = gradients(lambda *args: nn.relu(plain(*args)))
    want = flaxs(parameters, X)
    assert_close_trees(gradients(apply)(parameters, X), want)
    with jaxconv.patch():
        assert "cpu" in custom_calls(flaxs.lower(parameters, X))
        assert_close_trees(flaxs(parameters, X), want)


@both_apis
def test_a_layer_that_no_rule_of_qwix_names_runs_on_our_kernels(api):
    theirs, ours = Layers.flaxs_and_ours(api)
    x, layer = integers(SIGNALS), ours.new("Conv", X, **OPTIONS, activation="relu")
    elsewhere = functools.partial(post_training, module_path="elsewhere")
    apply, parameters = quantised(ours, layer, elsewhere)
    want = nn.relu(theirs.call("Conv", x, **OPTIONS))
    assert_same_trees(run_only("cpu", apply, parameters, x, calls=1), want)


@both_apis
@pytest.mark.parametrize("provider", slow_but(PROVIDERS, "post_training"))
def test_qwix_sees_a_layer_that_is_given_our_function(api, provider):
    theirs, ours = Layers.flaxs_and_ours(api)
    plain, parameters = quantised(theirs, theirs.new("Conv", X, **OPTIONS), PROVIDERS[provider])
    want = run_only("xla", plain, parameters, X)
    for layers in (theirs, ours):
        layer = layers.new("Conv", X, **OPTIONS, conv_general_dilated=jaxconv.conv_general_dilated)
        apply, _ = quantised(layers, layer, PROVIDERS[provider])
        assert_close_trees(run_only("cpu", apply, parameters, X), want)


class CompiledInside(nn.Module):
    layer: type

    @nn.compact
    def __call__(self, x):
        return nn.jit(self.layer)(8, **OPTIONS)(x)


@both_layers
def test_qwix_does_not_quantise_our_fallback_again(name, monkeypatch):
    # The model is not jitted, so its layer is lowered while qwix is at work.
    monkeypatch.setenv("JAXCONV_IMPLEMENTATION", "xla")
    qwix = import_or_skip("qwix")
    plain, ours = (
        qwix.quantize_model(CompiledInside(getattr(module, name)), post_training(qwix))
        for module in (nn, jaxconv.linen)
    )
    parameters = jax.jit(plain.init)(jax.random.key(0), X)
    want = plain.apply(parameters, X)
    assert_close_trees(ours.apply(parameters, X), want)
    with jaxconv.patch():
        assert_close_trees(plain.apply(parameters, X), want)


def negated(original):
    @functools.wraps(original)
    def replacement(*args, **kwargs):
        return -original(*args, **kwargs)

    return replacement


@both_apis
@both_layers
@pytest.mark.parametrize("target", ["conv_general_dilated", "conv_transpose", "bind", "__call__"])
def test_a_replaced_function_has_the_same_effect_as_in_flax(api, name, target, monkeypatch):
    theirs, ours = Layers.flaxs_and_ours(api)
    x = integers(SIGNALS)
    plain, parameters = theirs.make(name, x, **OPTIONS)
    apply, _ = ours.make(name, x, **OPTIONS, activation="relu")
    primitive = lax.conv_general_dilated_p
    with monkeypatch.context() as patch:
        if target == "bind":
            patch.setitem(vars(primitive), target, negated(primitive.bind))
            with jaxconv.patch():  # It puts back what it finds.
                pass
            assert "bind" in vars(primitive)
        else:
            owner = getattr(theirs.module, name) if target == "__call__" else lax
            patch.setattr(owner, target, negated(getattr(owner, target)))
        assert_same_trees(apply(parameters, x), nn.relu(plain(parameters, x)))
    [row] = jaxconv.explain(apply, parameters, x)
    assert "bias" in row.options


@every_operation
@pytest.mark.parametrize("padding", [1, [(-1, 2)]], ids=["padded", "cropped"])
def test_the_fallback_passes_a_replacement_of_lax_by(operation, padding, monkeypatch):
    monkeypatch.setattr(lax, "conv_general_dilated", negated(lax.conv_general_dilated))
    forward = harness.layer(SIGNALS, 3, 6, stride=2, dilation=2, padding=padding, groups=2)
    harness.check_exact(forward.with_operation(operation), "xla")


@both_layers
def test_linens_interceptors_see_one_call_of_the_real_layer(name):
    _, ours = Layers.flaxs_and_ours("linen")
    apply, parameters = ours.make(name, X, **OPTIONS)
    seen = []

    def record(call, args, kwargs, context):
        if context.method_name == "__call__":
            seen.append(context.module)
        return call(*args, **kwargs)

    with nn.intercept_methods(record):
        y, state = apply(parameters, X, capture_intermediates=True)
    [layer] = seen
    assert isinstance(layer, getattr(nn, name))
    assert_same_trees(state["intermediates"]["__call__"], [y])
