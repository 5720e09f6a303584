"""optimize() knows each library's layers as that library really writes them."""

import functools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax_layers import import_or_skip
from optimized import check_same, derivatives, image_operations, steps_of
from unfused import assert_close_trees, random_like

import jaxconv

os.environ["KERAS_BACKEND"] = "jax"
pytestmark = pytest.mark.usefixtures("on_cpu")

[X] = random_like([np.empty((2, 6, 10, 8), np.float32)])
NORMS = ["batch", "running", "group", "instance", "rms"]


def disturbed(tree):
    """So that no scale is one and no bias is zero. Variances stay positive."""
    noise = random_like(tree)
    return jax.tree.map(
        lambda a, b: a + np.abs(b) / 8 if a.ndim and b.dtype != jax.dtypes.float0 else a,
        tree,
        noise,
    )


# Each makes convolution, norm, SiLU, convolution, plus its input: as f(parameters, x), and those.


def linen_block(norm, dtype=None):
    nn = pytest.importorskip("flax.linen")
    norms = {
        "batch": functools.partial(nn.BatchNorm, False),
        "running": functools.partial(nn.BatchNorm, True),
        "group": functools.partial(nn.GroupNorm, 2),
        "instance": nn.InstanceNorm,
        "rms": nn.RMSNorm,
    }

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            h = nn.silu(norms[norm](dtype=dtype)(nn.Conv(8, (3, 3), dtype=dtype)(x)))
            return nn.Conv(8, (3, 3), padding="REFLECT", dtype=dtype)(h) + x

    variables = jax.jit(Block().init)(jax.random.key(0), X)
    return functools.partial(Block().apply, mutable=["batch_stats"]), variables


def nnx_block(norm):
    nnx = import_or_skip("flax.nnx")
    rngs = nnx.Rngs(0)
    norms = {
        "batch": nnx.BatchNorm,
        "running": functools.partial(nnx.BatchNorm, use_running_average=True),
        "group": functools.partial(nnx.GroupNorm, num_groups=2),
        "instance": nnx.InstanceNorm,
        "rms": nnx.RMSNorm,
    }
    first, last = (nnx.Conv(8, 8, (3, 3), padding=p, rngs=rngs) for p in ("SAME", "CIRCULAR"))
    definition, state = nnx.split(nnx.Sequential(first, norms[norm](8, rngs=rngs), nnx.silu, last))
    return lambda state, x: nnx.merge(definition, state, copy=True)(x) + x, state


def equinox_block(norm):
    eqx = pytest.importorskip("equinox")
    key = jax.random.key(0)

    class Block(eqx.Module):
        layers: list

        def __init__(self):
            first = eqx.nn.Conv2d(8, 8, 3, padding=1, key=key)
            last = eqx.nn.Conv2d(8, 8, 3, padding=1, padding_mode="REPLICATE", key=key)
            if norm in ("batch", "running"):
                middle = eqx.nn.BatchNorm(8, "batch", inference=norm == "running", mode="batch")
            elif norm == "rms":
                middle = eqx.nn.RMSNorm(8)
            else:
                middle = eqx.nn.GroupNorm(2 if norm == "group" else 8, 8)
            self.layers = [first, middle, last]

        def __call__(self, x, state):
            first, middle, last = self.layers
            if norm == "rms":
                h = jax.vmap(jax.vmap(middle, 1, 1), 1, 1)(first(x))
            else:
                h, state = middle(first(x), state)
            return last(jax.nn.silu(h)) + x

    model, state = eqx.nn.make_with_state(Block)()
    if norm == "running":
        training = eqx.nn.inference_mode(model.layers[1], False)
        update = jax.vmap(training, (0, None), (0, None), axis_name="batch")
        _, state = update(X.transpose(0, 3, 1, 2), state)
    arrays, static = eqx.partition(model, eqx.is_inexact_array)

    def f(arrays, x):
        block = jax.vmap(eqx.combine(arrays, static), (0, None), axis_name="batch")
        return block(x.transpose(0, 3, 1, 2), state).transpose(0, 2, 3, 1)

    return f, arrays


def haiku_block(norm):
    hk = import_or_skip("haiku")

    def block(x, is_training=norm == "batch"):
        h = hk.Conv2D(8, 3)(x)
        if norm in ("batch", "running"):
            h = hk.BatchNorm(True, True, 0.9)(h, is_training)
        else:
            norms = {"group": lambda: hk.GroupNorm(2), "rms": lambda: hk.RMSNorm(-1)}
            h = norms.get(norm, lambda: hk.InstanceNorm(True, True))()(h)
        h = jnp.pad(jax.nn.silu(h), [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap")
        return hk.Conv2D(8, 3, padding="VALID")(h) + x

    model = hk.without_apply_rng(hk.transform_with_state(block))
    parameters, state = jax.jit(lambda: model.init(jax.random.key(0), X, True))()
    return lambda parameters, x: model.apply(parameters, disturbed(state), x), parameters


def keras_block(norm):
    layers = (keras := import_or_skip("keras")).layers
    norms = {
        "group": lambda: layers.GroupNormalization(2),
        "instance": lambda: layers.GroupNormalization(-1),
        "rms": layers.RMSNormalization,
    }
    x = keras.Input(X.shape[1:])
    h = layers.Activation("silu")(
        norms.get(norm, layers.BatchNormalization)()(layers.Conv2D(8, 3, padding="same")(x))
    )
    model = keras.Model(x, layers.Conv2D(8, 3)(layers.ZeroPadding2D(1)(h)) + x)
    fixed = disturbed([variable.value for variable in model.non_trainable_variables])

    def f(trainable, x):
        return model.stateless_call(trainable, fixed, x, training=norm == "batch")

    return f, [variable.value for variable in model.trainable_variables]


LIBRARIES = {
    "linen": linen_block,
    "nnx": nnx_block,
    "equinox": equinox_block,
    "haiku": haiku_block,
    "keras": keras_block,
}
FIRST_CALL = {
    "batch": "bias statistics=(batch|image)",
    "running": "scale bias silu",
    "group": "bias statistics=image",
    "instance": "bias statistics=image",
    "rms": "bias rms_norm silu",
}


def check_steps(f, parameters, norm, x=X):
    first, last = steps_of(f, parameters, x)
    assert re.fullmatch(FIRST_CALL[norm], first)
    prologue = "input_affine input_silu " * ("statistics" in first)
    assert re.fullmatch(rf"{prologue}(pad_mode=\S+ )?bias residual", last)
    assert image_operations(f, parameters, x) <= {"transpose", "reshape"}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_block_is_two_calls_and_nothing_else(library, norm):
    f, parameters = LIBRARIES[library](norm)
    check_steps(f, parameters, norm)
    check_same(f, disturbed(parameters), X, tolerance=2e-4, orders=1)


@pytest.mark.parametrize("norm", NORMS)
def test_mixed_precision_is_no_further_from_float32_than_it_was(norm):
    (narrow, parameters), (wide, _) = linen_block(norm, jnp.bfloat16), linen_block(norm)
    x, parameters = X.astype(jnp.bfloat16), disturbed(parameters)
    check_steps(narrow, parameters, norm, x)

    def flat(f, x):
        found = jax.tree.leaves(jax.jit(derivatives(f, 1))(parameters, x))
        return np.concatenate([np.ravel(np.float32(leaf)) for leaf in found])

    want = flat(wide, np.float32(x))
    ours, theirs = (np.linalg.norm(flat(f, x) - want) for f in (jaxconv.optimize(narrow), narrow))
    assert ours < 1.25 * theirs


def test_an_nnx_models_state_changes_as_it_would_have():
    nnx = import_or_skip("flax.nnx")

    def make():
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Conv(8, 8, (3, 3), rngs=rngs),
            nnx.BatchNorm(8, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        return nnx.Sequential(*layers)

    plain, itself, as_argument = make(), make(), make()
    step = nnx.jit(jaxconv.optimize(lambda model, x: model(x)))
    for _ in range(2):
        want = plain(X)
        assert_close_trees((jaxconv.optimize(itself)(X), step(as_argument, X)), (want, want))
    for model in (itself, as_argument):
        assert_close_trees(*(nnx.state(one, nnx.BatchStat) for one in (model, plain)))
    itself.eval()
    assert_close_trees(jax.jit(jaxconv.optimize(itself))(X), itself(X))


def test_a_change_that_it_cannot_carry_is_refused():
    nnx = import_or_skip("flax.nnx")

    def count(layer, x):
        layer.calls = 1
        return layer(x)

    with pytest.raises(ValueError, match="changes an attribute"):
        jaxconv.optimize(count)(nnx.Conv(8, 8, (3, 3), rngs=nnx.Rngs(0)), X)


def test_it_decorates_a_linen_method():
    nn = pytest.importorskip("flax.linen")

    class Layer(nn.Module):
        @jaxconv.optimize
        @nn.compact
        def __call__(self, x):
            return nn.relu(nn.Conv(4, (1, 1))(x))

    [row] = jaxconv.explain(Layer().apply, Layer().init(jax.random.key(0), X), X)
    assert (row.implementation, row.options) == ("cpu", "bias relu")
