"""optimize() fuses what it should, leaves alone what only looks like it, and composes."""

import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import custom_calls
from jax import lax, nn
from optimized import check_same, equations, steps_of
from unfused import assert_close_trees, random_like

import jaxconv
from jaxconv import optimize
from jaxconv._optimizer import activations

pytestmark = pytest.mark.usefixtures("on_cpu")

# As many rows as columns as channels, so that no shape can tell the axes apart.
W, B, X = random_like([np.empty(s, np.float32) for s in [(3, 3, 4, 4), (4,), (2, 4, 4, 4)]])
W = W / 4
AROUND = [(0, 0), (1, 1), (1, 1), (0, 0)]


def conv(x, w, padding="SAME"):
    return lax.conv_general_dilated(x, w, (1, 1), padding, None, None, ("NHWC", "HWIO", "NHWC"))


def first(x, w):
    return lax.conv(x, w.transpose(3, 2, 0, 1), (1, 1), "SAME")


def rms(z, axis=-1):
    return z * lax.rsqrt(jnp.mean(z * z, axis, keepdims=True) + 1e-3)


def twice(x, method):
    return jax.image.resize(x, (len(x), 8, 8, 4), method)


@jax.custom_jvp
def straight_through(x):
    return nn.relu(x)


straight_through.defjvps(lambda tangent, _, x: tangent)


def closed_block(w, b, x):
    h = nn.relu(nn.standardize(conv(x, w), (0, 1, 2)) * b + x)
    return conv(h, w), h


# Each function of w, b and x, and what each of its calls then holds.
FUSED = {
    "bias_relu": (lambda w, b, x: nn.relu(conv(x, w) + b), ["bias relu"]),
    "running_norm": (
        lambda w, b, x: nn.relu6((conv(x, w) - b) / (2 + b * b) + b),
        ["scale bias relu6"],
    ),
    "negated": (lambda w, b, x: b - 2 * conv(x, w), ["scale bias"]),
    "residual": (lambda w, b, x: nn.gelu((x + conv(x, w) + b) / 1.0), ["bias residual gelu"]),
    "late": (lambda w, b, x: x + nn.leaky_relu(conv(x, w), 0.2), ["leaky_relu(0.2) late_residual"]),
    "exact_gelu": (lambda w, b, x: nn.gelu(conv(x, w), False), ["exact_gelu"]),
    "own_silu": (lambda w, b, x: nn.sigmoid(y := conv(x, w)) * y, ["silu"]),
    "others": (
        lambda w, b, x: jnp.tanh(conv(nn.elu(conv(nn.hard_swish(x), w)), w)),
        ["input_hard_swish elu", "tanh"],
    ),
    "maximum": (lambda w, b, x: jnp.maximum(conv(x, w), 0), ["relu(maximum)"]),
    "film": (lambda w, b, x: conv(nn.silu(x * x[:, :1, :1] + b), w), ["input_affine input_silu"]),
    "zeros": (lambda w, b, x: conv(jnp.pad(x * b, AROUND), w), ["input_affine"]),
    "reflect": (
        lambda w, b, x: conv(jnp.pad(x, AROUND, "reflect"), w, "VALID"),
        ["pad_mode=reflect,reflect"],
    ),
    "edge": (lambda w, b, x: conv(jnp.pad(x, AROUND, "edge"), w, "VALID"), ["pad_mode=edge,edge"]),
    "longitude": (
        lambda w, b, x: conv(
            jnp.concatenate([x[:, :, -1:], x, x[:, :, :1]], 2), w, [(1, 1), (0, 0)]
        ),
        ["pad_mode=constant,wrap"],
    ),
    "resize": (lambda w, b, x: conv(twice(nn.relu(x), "nearest"), w) + b, ["input_relu bias"]),
    "repeat": (
        lambda w, b, x: conv(jnp.pad(x.repeat(2, 1).repeat(2, 2), AROUND, "reflect"), w, "VALID"),
        ["pad_mode=edge,edge"],
    ),
    "resize_first": (lambda w, b, x: conv(nn.relu(twice(x, "nearest")), w), ["input_relu"]),
    "summed_bias": (
        lambda w, b, x: conv(x, 2 * w) + conv(x, w).sum((0, 1, 2)) / 8,
        ["statistics=batch", "bias"],
    ),
    "cache": (
        lambda w, b, x: conv(jnp.concatenate([x[:, :2], x], 1), w, [(0, 0), (1, 1)]),
        ["state"],
    ),
    "rms": (
        lambda w, b, x: (nn.silu(rms(z := conv(x, w) + x) * b), z),
        ["residual kept_sums rms_norm silu"],
    ),
    "pooled": (lambda w, b, x: nn.relu(conv(x, w)).mean((1, 2)), ["relu statistics=image"]),
    "transposed": (
        lambda w, b, x: nn.relu(lax.conv_transpose(x * b, w, (2, 2), "SAME") + b),
        ["input_affine bias relu"],
    ),
    "ours": (
        lambda w, b, x: nn.relu(jaxconv.conv_transpose(x, w, bias=b) * b),
        ["scale bias relu"],
    ),
    "closed_block": (
        closed_block,
        ["statistics=batch", "input_affine input_residual input_relu kept_input"],
    ),
}


@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [(3, 2, "SAME"), (2, 2, "VALID"), (3, 1, [(1, 1), (0, 4)]), (2, 9, [(3, 3), (0, 0)])],
)
def test_max_pooling_is_unrolled_on_a_cpu_and_keeps_its_ties(size, stride, padding):
    def f(w, x):
        y = nn.relu6(conv(x, w) * 100)  # Most windows have several sixes.
        widths = padding if isinstance(padding, str) else [(0, 0), *padding, (0, 0)]
        pooled = lax.reduce_window(
            y, -jnp.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), widths
        )
        return jnp.where(pooled == -jnp.inf, -1, pooled)

    w = jnp.tile(W, 4)
    traced = jax.jit(jaxconv.optimize(f, implementation="xla")).trace(w, X)
    for platform in ("cpu", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("reduce_window" in text) == (platform != "cpu")
    check_same(f, w, X)


def test_unrolled_max_pooling_treats_nan_and_its_padding_as_lax_does():
    def f(x):
        y = conv(x, jnp.ones((1, 1, 1, 16)))
        return lax.reduce_window(y, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME").sum()

    x = jnp.arange(25.0).reshape(1, 5, 5, 1)
    with jax.debug_infs():
        assert jaxconv.optimize(f)(x) == f(x)
    gradients = [jax.jit(jax.grad(one)) for one in (f, jaxconv.optimize(f))]
    for row, column in np.ndindex(5, 5):
        want, got = (gradient(x.at[0, row, column].set(jnp.nan)) for gradient in gradients)
        np.testing.assert_array_equal(got, want)


def test_max_pooling_stays_after_what_is_slow_to_compute_again():
    def text_with(step):
        def f(w, x):
            return lax.reduce_window(
                step(conv(x, w)), -jnp.inf, lax.max, (1, 3, 3, 1), [1] * 4, "SAME"
            )

        return jax.jit(jaxconv.optimize(f)).lower(jnp.tile(W, 4), X).as_text()

    assert "reduce_window" not in text_with(lambda y: nn.relu(nn.standardize(y, (0, 1, 2))))
    assert "reduce_window" in text_with(jnp.sin)


def test_activations_are_still_known_after_a_first_use_under_a_mesh():
    f, steps = FUSED["others"]
    activations._patterns.cache_clear()
    with jax.set_mesh(jax.make_mesh((1,), ("a",))):
        jax.eval_shape(optimize(f), W, B, X)
    assert steps_of(f, W, B, X) == steps


@pytest.mark.parametrize("name", FUSED)
def test_a_pattern_becomes_part_of_its_call(name):
    f, steps = FUSED[name]
    assert steps_of(f, W, B, X) == steps
    check_same(f, W, B, X)


# Each with what its call still holds, and a part of the reason that `explain` gives.
LOOKALIKES = {
    "second_user": (lambda w, b, x: (nn.relu(y := conv(x, w) + b), y), "bias", "second user"),
    "other_axis": (lambda w, b, x: conv(x, w) + b[:, None], "", "pixel to pixel"),
    "floor": (lambda w, b, x: jnp.maximum(conv(x, w), 0.5), "", "max after it"),
    "constant": (lambda w, b, x: conv(jnp.pad(x, AROUND, constant_values=1), w), "", ""),
    "symmetric": (
        lambda w, b, x: conv(jnp.pad(x, [(0, 0), (2, 2), (2, 2), (0, 0)], "symmetric"), w),
        "",
        "",
    ),
    "twice_padded": (lambda w, b, x: conv(jnp.pad(x, AROUND, "wrap"), w), "", "own padding"),
    "tiled": (lambda w, b, x: conv(jnp.tile(x, (1, 2, 2, 1)), w), "", ""),
    "linear": (lambda w, b, x: conv(twice(x, "linear"), w), "", ""),
    "stop_gradient": (lambda w, b, x: lax.stop_gradient(conv(x, w)) + b, "", "stop_gradient"),
    "own_derivative": (lambda w, b, x: straight_through(conv(x, w)), "", ""),
    "rounded": (
        lambda w, b, x: conv(x, w).astype("bfloat16").astype("float32") + b,
        "",
        "rounds to",
    ),
    "other_gate": (lambda w, b, x: nn.sigmoid(conv(x, w)) * x, "sigmoid", "pixel to pixel"),
    "late_scale": (lambda w, b, x: (conv(x, w) + x) * b, "residual", "follows the residual"),
    "shifted_padding": (
        lambda w, b, x: conv(jnp.pad(x, AROUND) + b, w),
        "input_affine",
        "",
    ),
    "rms_of_rows": (lambda w, b, x: rms(conv(x, w), 1), "", ""),
    "reciprocal": (lambda w, b, x: b / (9 + conv(x, w)), "bias", "div after it"),
    "mean_of_one": (lambda w, b, x: (y := conv(x[:1], w)) - y.mean(0), "", ""),
    "mean_of_a_pixel": (lambda w, b, x: conv(x[:, :1, :1], w).mean((1, 2)), "", ""),
    "flipped": (lambda w, b, x: conv(x, w).swapaxes(2, 3) + b, "", ""),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_pattern_stays_outside(name):
    f, steps, reason = LOOKALIKES[name]
    assert steps_of(f, W, B, X) == [steps]
    assert reason in jaxconv.explain(optimize(f), W, B, X)[0].reason
    check_same(f, W, B, X, tolerance=2e-2 if name == "rounded" else 5e-5)


@pytest.mark.parametrize(
    "activation", [nn.relu, nn.relu6, lambda x: jnp.maximum(x, 0), lambda x: jnp.clip(x, 0, 6)]
)
def test_the_slope_at_a_kink_is_the_originals(activation):
    def f(w, x):
        return activation(conv(activation(x), w))

    assert all(steps_of(f, W, X))
    check_same(f, np.sign(W), 2 * np.round(X), tolerance=1e-6)


def block(w, b, x):
    return nn.relu(conv(x, w) + b)


def with_own_rule(w, b, x):
    f = jax.custom_jvp(block)
    f.defjvp(lambda primals, tangents: (f(*primals), 3 * tangents[2]))
    return f(w, b, x)


def mapped(w, b, x):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ["data"])
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    return jax.shard_map(block, mesh=mesh, **specs)(w, b, x)


HOLDERS = {
    "jit": lambda w, b, x: nn.relu(jax.jit(conv)(x, w) + b),
    "scan": lambda w, b, x: lax.scan(
        lambda h, b: (block(w, b, h), h), x, jnp.stack([b, -b]), reverse=True
    ),
    "cond": lambda w, b, x: lax.cond(b[0] < 9, block, lambda w, b, x: x, w, b, x),
    "while": lambda w, b, x: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, block(w, b, c[1])), (0, x)
    )[1],
    "remat": jax.checkpoint(block),
    "custom_jvp": with_own_rule,
    "shard_map": mapped,
}


@pytest.mark.parametrize("name", HOLDERS)
def test_it_looks_inside(name):
    assert steps_of(HOLDERS[name], W, B, X) == ["bias relu"]
    check_same(HOLDERS[name], W, B, X, orders=0 if name == "while" else 2)


def model(w, b, x):
    h = nn.silu(nn.standardize(conv(x, w) + b, (1, 2)) * b)
    return conv(jnp.pad(h, AROUND, "reflect"), w, "VALID") + x


def step(f):
    return jax.value_and_grad(lambda *args: (f(*args) ** 2).mean(), (0, 1, 2))


def test_its_gradients_are_fused():
    rows = jaxconv.explain(step(optimize(model)), W, B, X)
    assert len(rows) == 6
    assert "input_affine' input_silu' affine_gradients" in rows[2].options
    assert "statistics' kept_cotangent bias_gradient" in rows[4].options


def test_around_a_whole_training_step_all_three_operations_are_ours():
    rows = jaxconv.explain(optimize(step(model)), W, B, X)
    assert sorted(row.operation for row in rows) == sorted(
        2 * ["forward", "backward_data", "backward_weight"]
    )
    check_same(step(model), W, B, X, orders=1)


@pytest.mark.parametrize("axes", [(None, None, 0), (0, 0, None)], ids=str)
def test_vmap_inside_and_outside(axes):
    args = [
        a if axis is None else np.stack([a, a / 2]) for a, axis in zip((W, B, X), axes, strict=True)
    ]
    want = jax.jit(jax.vmap(step(model), axes))(*args)
    assert_close_trees(jax.jit(jax.vmap(step(optimize(model)), axes))(*args), want)
    check_same(jax.vmap(model, axes), *args, orders=1)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch_is_fused_and_not_gathered(kind):
    want = jax.jit(step(model))(W, B, X)
    with jax.set_mesh(jax.make_mesh((2,), ["data"], (kind,), devices=jax.devices("cpu")[:2])):
        args = W, B, jax.device_put(X, jax.P("data"))
        assert "input_silu" in steps_of(model, *args)[1]
        compiled = jax.jit(step(optimize(model))).lower(*args).compile()
        assert_close_trees(compiled(*args), want)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("implementation", [None, "cpu"])
def test_export_for_any_batch(implementation):
    f = jax.jit(optimize(model, implementation=implementation))
    shapes = jax.export.symbolic_args_specs((W, B, X), ("...", "...", "n, ..."))
    exported = jax.export.export(f, disabled_checks=jaxconv.DISABLED_SAFETY_CHECKS)(*shapes)
    assert ("jaxconv_cpu_v2" in exported.mlir_module()) == (implementation == "cpu")
    assert_close_trees(exported.call(W, B, X[:1]), model(W, B, X[:1]))


def test_it_takes_and_gives_what_the_function_does():
    @optimize(implementation="cpu")
    def f(layers, x, times, *, name, activation=None):
        """Its own words."""
        for layer in layers * times:
            x = conv(x, layer["w"]) if activation is None else activation(conv(x, layer["w"]))
        return {name: x, "times": times, "nothing": None, "function": activation}

    got = f([{"w": W}], X, 2, name="y", activation=nn.relu)
    assert_close_trees(got.pop("y"), nn.relu(conv(nn.relu(conv(X, W)), W)))
    assert got == {"times": 2, "nothing": None, "function": nn.relu}
    assert (f.__name__, f.__doc__) == ("f", "Its own words.")


def test_what_it_writes_into_a_list_is_kept():
    def layer(x, caches):
        before, caches["frames"][0] = caches["frames"][0], x[:, -2:]
        return conv(jnp.concatenate([before, x], 1), W, [(0, 0), (1, 1)])

    def stream(f, x):
        caches = {"frames": [jnp.zeros_like(x[:, :2])]}
        return jnp.concatenate([f(chunk, caches) for chunk in jnp.split(x, 2, 1)], 1)

    with jax.checking_leaks():
        jax.eval_shape(optimize(block), W, B, X)
    assert_close_trees(jax.jit(functools.partial(stream, optimize(layer)))(X), stream(layer, X))


def test_a_broadcast_that_permutes_is_no_reshape():
    def f(w, x):
        return lax.broadcast_in_dim(conv(x[:, :, :2], w), (2, 2, 4, 4), (0, 2, 1, 3))

    check_same(f, W, X, orders=0)  # JAX cannot transpose it.


def test_types_stay_what_they_were():
    def f(w, x, number):
        return conv(x, w), lax.max(number, np.float32(0))

    assert (
        jax.make_jaxpr(optimize(f))(W, X, 1.0).out_avals == jax.make_jaxpr(f)(W, X, 1.0).out_avals
    )
    with jax.set_mesh(jax.make_mesh((2,), ["data"], devices=jax.devices("cpu")[:2])):
        sharded = jax.device_put(X, jax.P("data"))
        assert jax.typeof(optimize(lambda r: conv(X, W) + r)(sharded)) == jax.typeof(sharded)


def test_a_linear_function_still_transposes():
    def f(x):
        return (y := conv(x, W)) - y.mean((1, 2), keepdims=True)

    assert_close_trees(*(jax.linear_transpose(g, X)(X) for g in (optimize(f), f)))


def test_a_tiny_scale_keeps_its_float16_gradient():
    x, w, scale = (a.astype("float16") for a in (X, W / 16, np.full(4, 1e-6)))
    f = jax.grad(lambda x, g: (g(x).astype("float32") * 2**15).sum())
    got, want = (f(x, g(lambda x: conv(x, w) * scale)) for g in (optimize, lambda same: same))
    assert_close_trees(got * 64, want * 64, 5e-3)


def test_padding_of_a_symbolic_size_is_left_alone():
    def f(x):
        return conv(jnp.concatenate([jnp.pad(x, AROUND), jnp.pad(2 * x, AROUND)], -1), W)

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, h, v, 2"), "float32")
    assert jax.eval_shape(optimize(f), x) == jax.eval_shape(f, x)


def test_effects_keep_their_order():
    seen = []

    def f(w, b, x):
        h = nn.relu(x * b)
        jax.debug.callback(lambda _: seen.append("first"), h, ordered=True)
        jax.debug.callback(lambda _: seen.append("second"), x, ordered=True)
        return conv(h, w) + jnp.sin(x)

    assert_close_trees(jax.jit(optimize(f))(W, B, X), conv(nn.relu(X * B), W) + np.sin(X))
    jax.effects_barrier()
    assert seen == ["first", "second"]


def test_a_jitted_model_is_compiled_once_outside_jit(caplog):
    f, want = optimize(jax.jit(model)), model(W, B, X)
    with jax.log_compiles():
        for _ in range(2):
            assert_close_trees(f(W, B, X), want)
    assert len(re.findall(r"Compiling \S*model", caplog.text)) == 1


def channels_first(w, b, x):
    h = nn.relu(first(x, w) + b[:, None, None])
    h = lax.reduce_window(h, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 1, 1), "SAME")
    h = jnp.concatenate([first(h, w)[:, :1], jnp.sin(h)[:, 1:]], 1)
    groups = nn.standardize(first(h, w).reshape(2, 2, -1), 2).reshape(h.shape)
    return first(jnp.pad(groups, [(0, 0), (0, 0), (1, 0), (0, 1)], "wrap") * b[:, None, None], w)


def test_a_channels_first_model_is_transposed_only_at_its_ends():
    jaxpr = jax.make_jaxpr(optimize(channels_first))(W, B, X).jaxpr
    moved = [e.outvars[0].aval.shape for e in equations(jaxpr) if e.primitive.name == "transpose"]
    assert [shape for shape in moved if shape[0] == 2 and len(shape) > 2] == [
        (2, 4, 4, 4),
        (2, 4, 5, 5),
    ]
    check_same(channels_first, W, B, X)


def test_work_on_the_weights_leaves_loops_and_is_done_once_for_constants():
    def f(w, b, x):
        return lax.scan(lambda h, _: (first(h, w) * jnp.exp(b)[:, None, None], None), x, length=3)[
            0
        ]

    [loop] = (e for e in jax.make_jaxpr(optimize(f))(W, B, X).eqns if e.primitive.name == "scan")
    inside = [(e.primitive.name, e.outvars[0].aval.shape) for e in loop.params["jaxpr"].eqns]
    assert {shape for _, shape in inside} == {X.shape}
    check_same(f, W, B, X)

    constant = jax.jit(optimize(lambda x: first(x, jnp.asarray(W) / 2) * jnp.exp(B)[:, None, None]))
    assert not re.search(r"exponential|divide", constant.lower(X).as_text())
    assert custom_calls(constant.lower(X)) == ["cpu"]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"f must be a function.*'cpu'.*by keyword"):
        optimize("cpu")
    with pytest.raises(TypeError, match=r"returns a SimpleNamespace.*no pytree"):
        optimize(lambda x: types.SimpleNamespace(sample=conv(x, W)))(X)
    with pytest.raises(ValueError, match="implementation is 'gpu'"):
        optimize(block, implementation="gpu")
