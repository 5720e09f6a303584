"""What each argument for a fused step means, and what it refuses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, assert_same_trees, integers, run_only
from unfused import assert_close_trees, random_like

import jaxconv
from jaxconv import conv, conv_transpose

pytestmark = pytest.mark.usefixtures("on_cpu")

X, W = integers((2, 6, 5, 4)), integers((3, 3, 4, 8), seed=1)
SERIES, TAPS = integers((2, 12, 8)), integers((4, 1, 8), seed=1)
partial = functools.partial


@pytest.mark.parametrize(
    ("spelling", "function"),
    [
        ("swish", jax.nn.silu),
        (" ReLU6 ", jax.nn.relu6),
        ("hard_silu", jax.nn.hard_swish),
        ("leaky_relu(0.2)", partial(jax.nn.leaky_relu, negative_slope=0.2)),
        ("exact_gelu", partial(jax.nn.gelu, approximate=False)),
        ("elu(.5)", partial(jax.nn.elu, alpha=0.5)),
        ("leaky_relu", jax.nn.leaky_relu),
        ("tanh", jnp.tanh),
        ("sigmoid", jax.nn.sigmoid),
    ],
)
def test_an_activation_is_a_name_or_the_function_itself(spelling, function):
    by_name, by_function = (conv(X, W / 8, activation=a) for a in (spelling, function))
    assert_same(by_name, by_function)
    np.testing.assert_allclose(by_name, function(conv(X, W / 8)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("word", "mode"), [("CIRCULAR", "wrap"), ("reflect", "reflect")])
def test_flaxs_words_pad_by_the_window_whatever_the_stride(word, mode):
    w = integers((4, 3, 4, 8))
    padded = np.pad(X, [(0, 0), (1, 2), (2, 2), (0, 0)], mode)
    options = {"stride": 2, "dilation": (1, 2)}
    assert_same(conv(X, w, padding=word, **options), conv(padded, w, padding=0, **options))


def test_causal_padding_is_of_the_first_axis():
    assert_same(conv(X, W, padding="CAUSAL"), conv(X, W, padding=[(2, 0), (1, 1)]))
    upsampled = conv_transpose(X, W, stride=2, padding="CAUSAL")
    assert_same(upsampled, conv_transpose(X, W, stride=2, padding=[(0, 1), (0, 1)]))


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_may_be_wider_than_the_input(mode):
    padded = np.pad(X, [(0, 0), (13, 2), (0, 11), (0, 0)], mode)
    assert_same(conv(X, W, padding=[(13, 2), (0, 11)], pad_mode=mode), conv(padded, W, padding=0))


@pytest.mark.parametrize("chunk", [1, 2, 4, 12])
@pytest.mark.parametrize("function", [conv, partial(conv_transpose, stride=2)])
def test_chunks_with_a_state_give_what_the_whole_series_does(implementation, function, chunk):
    options = {
        "padding": "CAUSAL",
        "groups": 8,
        "input_activation": "relu",
        "input_shift": TAPS[0, 0],
    }
    layer = partial(function, w=TAPS, implementation=implementation, **options)

    def in_chunks(series):
        state = jnp.zeros((2, 3 if function is conv else 1, 8))
        chunks = series.reshape(2, -1, chunk, 8).swapaxes(0, 1)
        _, ys = jax.lax.scan(lambda state, x: layer(x, state=state)[::-1], state, chunks)
        return ys.swapaxes(0, 1).reshape(2, -1, 8)

    assert_same(run_only(implementation, in_chunks, SERIES), function(SERIES, TAPS, **options))


def test_packed_sequences_do_not_leak_even_a_nan(implementation):
    ids = np.array([[5] * 3 + [2] + [5] * 8, [0] * 7 + [1] * 5])  # The second 5 is another run.
    series = SERIES.copy()
    series[0, 2] = np.nan
    layer = partial(conv, w=TAPS, padding="CAUSAL", groups=8)
    got = run_only(
        implementation, partial(layer, segment_ids=ids, implementation=implementation), series
    )
    for row, cuts in enumerate([[3, 4], [7]]):
        apart = [layer(part[None])[0] for part in np.split(series[row], cuts)]
        assert_same(got[row], np.concatenate(apart))


@pytest.mark.parametrize("per", ["image", "batch"])
def test_statistics_survive_a_mean_of_a_thousand_deviations(implementation, per):
    x, w = random_like(
        [np.empty((2, 32, 48, 16), np.float32), np.empty((1, 1, 16, 32), np.float32)]
    )
    f = partial(
        conv, bias=np.full(32, 4000, np.float32), statistics=per, implementation=implementation
    )
    y, (mean, variance) = run_only(implementation, f, x, w)
    axes = (1, 2) if per == "image" else (0, 1, 2)
    np.testing.assert_allclose(mean, y.astype(float).mean(axes), rtol=1e-6)
    np.testing.assert_allclose(variance, y.astype(float).var(axes), rtol=2e-4)
    assert_same_trees(run_only(implementation, f, x, w), (y, (mean, variance)))


def test_upsampling_is_a_transposed_layer_and_keeps_a_nan_in_its_window():
    x = X.copy()
    x[0, 2, 2, 1] = np.nan
    for dilation, note in [(1, ""), (2, ""), (3, "gaps")]:
        f = partial(conv, upsample=2, dilation=dilation)
        assert_same(f(x, W), conv(x.repeat(2, 1).repeat(2, 2), W, dilation=dilation))
        [row] = jaxconv.explain(f, x, W)
        assert row.operation == ("forward" if note else "backward_data")
        assert note in row.reason
        assert bool(note) == ("apart: upsample" in row.reason)
    assert "float32[4,4,8,4]" in jaxconv.explain(partial(conv, upsample=2), x, W)[0].shapes


def test_upsampled_integers_do_not_overflow_their_taps():
    x, w = np.ones((1, 3, 1), np.int8), np.full((3, 1, 1), 100, np.int8)
    y = conv(x, w, upsample=2, preferred_element_type=np.int32)
    assert y.ravel().tolist() == [200, 300, 300, 300, 300, 200]


LARGE = jax.ShapeDtypeStruct((2, 256, 256, 16), np.float32)


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "REFLECT"},
        {"padding": "CIRCULAR"},
        {"pad_mode": "edge", "stride": 2},
        {"upsample": 2, "padding": "REFLECT"},
        {"input_scale": np.ones(16), "input_activation": "silu"},
        {"padding": "CAUSAL", "state": np.zeros((2, 2, 256, 16), np.float32)},
    ],
    ids=lambda options: "-".join(options),
)
def test_no_copy_of_the_input_is_made_in_either_direction(options):
    w = jax.ShapeDtypeStruct((3, 3, 16, 16), np.float32)

    def layer(x, w):
        return jax.tree.leaves(conv(x, w, **options))[0]

    def gradients(x, w, dy):
        return jax.vjp(layer, x, w)[1](dy)

    for f, arguments in [(layer, ()), (gradients, (jax.eval_shape(layer, LARGE, w),))]:
        memory = jax.jit(f).lower(LARGE, w, *arguments).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 4 * LARGE.size / 4


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
@pytest.mark.parametrize("function", [conv, conv_transpose])
def test_the_margins_gradients_are_added_to_what_they_repeat(function, mode):
    x, w = integers((1, 120, 150, 8)), integers((3, 4, 8, 2))

    def gradients(implementation):
        f = partial(
            function, stride=2, pad_mode=mode, activation="relu", implementation=implementation
        )
        return jax.grad(lambda x, w, b: (f(x, w, bias=b) ** 2).sum(), (0, 2))

    arguments = (x, w / 2, np.ones(2, np.float32))
    assert_same_trees(run_only("cpu", gradients("cpu"), *arguments), gradients("xla")(*arguments))
    assert jax.jit(gradients("cpu")).lower(*arguments).as_text().count("@jaxconv") > 2


@pytest.mark.parametrize("activation", ["relu", "silu", "leaky_relu(0.2)"])
def test_a_training_step_is_three_calls_that_hold_every_step(activation):
    def loss(x, w, bias, scale, shift, residual):
        front = {"input_scale": scale, "input_shift": shift, "input_activation": activation}
        back = {"bias": bias, "residual": residual, "activation": activation}
        y, (mean, variance) = conv(x, w, **front, **back, statistics="batch")
        return (y * residual).sum() + (mean * variance).sum()

    arguments = (X, W, W[0, 0, 0], X[0, 0, 0], X[0, 0, 1], integers((2, 6, 5, 8)))
    rows = jaxconv.explain(jax.grad(loss, range(6)), *arguments)
    assert [row.operation for row in rows] == ["forward", "backward_data", "backward_weight"]
    assert [row.reason for row in rows] == [""] * 3
    assert rows[1].options.endswith(
        f"statistics' {activation}' kept_cotangent bias_gradient input_affine' "
        f"input_{activation}' affine_gradients"
    )
    assert rows[2].options.endswith(f"input_affine input_{activation}")


def test_explain_names_the_steps_that_run_apart():
    wide = jax.ShapeDtypeStruct((1, 1, 4, 1024), "bfloat16")
    f = partial(conv, norm="layer", activation="silu", bias=np.ones(1024, np.float32))
    [row] = jaxconv.explain(f, X.astype("bfloat16"), wide, device="h100")
    assert row.options == "bias layer_norm silu"
    assert (row.implementation, row.reason) == ("cuda", "apart: layer_norm silu")


def test_other_types_go_to_xla_with_every_step():
    options = {"pad_mode": "wrap", "input_shift": X[0, 0, 0], "norm": "rms", "statistics": "image"}
    f = jax.grad(lambda x, w: conv(x, w, activation="tanh", **options)[1][1].sum(), (0, 1))
    want = f(X, W)
    with jax.enable_x64():
        got = run_only("xla", f, X.astype(float), W.astype(float))
    assert_close_trees(jax.tree.map(np.float32, got), want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("result", [None, "float32"])
def test_narrow_types_train_with_every_step(dtype, result):
    def loss(x, w, scale, result=None):
        front = {"input_scale": scale, "input_activation": "silu", "padding": "REFLECT"}
        options = {"scale": scale.repeat(2), "activation": "gelu", "statistics": "image"}
        y, (_, variance) = conv(x, w, **front, **options, preferred_element_type=result)
        return y.astype(np.float32).sum() + variance.sum()

    arguments = (X / 2, W / 8, X[0, 0, 0] / 2)
    narrow = [array.astype(dtype) for array in arguments]
    got = run_only("cpu", jax.grad(partial(loss, result=result), (0, 1, 2)), *narrow)
    assert [one.dtype for one in got] == [narrow[0].dtype] * 3
    want = jax.grad(loss, (0, 1, 2))(*arguments)
    assert_close_trees(jax.tree.map(np.float32, got), want, 3e-2 if dtype == "bfloat16" else 4e-3)


def test_fused_steps_export_for_any_batch_and_length(implementation):
    def layer(x, state, implementation=implementation):
        options = {"input_scale": TAPS[0, 0], "activation": "relu6", "statistics": "image"}
        return conv(
            x,
            TAPS,
            padding="CAUSAL",
            groups=8,
            state=state,
            **options,
            implementation=implementation,
        )

    shapes = jax.export.symbolic_args_specs((SERIES, SERIES[:, :3]), ("n, t, _", "n, _, _"))
    checks = jaxconv.DISABLED_SAFETY_CHECKS
    exported = jax.export.export(jax.jit(layer), disabled_checks=checks)(*shapes)
    assert f"jaxconv_{implementation}_v2" in exported.mlir_module()
    loaded = jax.export.deserialize(exported.serialize())
    for x in (SERIES, SERIES[:1, :2]):
        arguments = (x, SERIES[: len(x), -3:])
        assert_close_trees(loaded.call(*arguments), layer(*arguments, "xla"))


@pytest.mark.parametrize("axes", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("per", ["image", "batch"])
def test_a_sharded_batch_trains_without_a_gather(axes, per):
    kind = jax.sharding.AxisType.Explicit if axes == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((4,), ["data"], (kind,), devices=jax.devices("cpu"))
    x, scale = random_like([integers((8, 6, 5, 4)), integers((4,))])

    def loss(x, w, scale):
        options = {"input_scale": scale, "bias": scale.repeat(2), "activation": "silu"}
        y, (mean, variance) = conv(x, w, padding="REFLECT", statistics=per, **options)
        return (y**2).sum() + (mean * variance).sum()

    def by_shard(x, w, scale):
        return sum(loss(part, w, scale) for part in jnp.split(x, 4))

    f, unsharded = loss, loss
    if axes == "manual":
        specs = {"in_specs": (jax.P("data"), jax.P(), jax.P()), "out_specs": jax.P()}
        f, unsharded = jax.shard_map(lambda *a: jax.lax.psum(loss(*a), "data"), **specs), by_shard
    want = jax.jit(jax.value_and_grad(unsharded, (0, 1, 2)))(x, W / 4, scale)
    with jax.set_mesh(mesh):
        arguments = (jax.device_put(x, jax.P("data")), W / 4, scale)
        compiled = jax.jit(jax.value_and_grad(f, (0, 1, 2))).lower(*arguments).compile()
        assert_close_trees(compiled(*arguments), want)
    assert "jaxconv_cpu" in compiled.as_text()
    assert "all-gather" not in compiled.as_text()


BAD = {
    "pad_mode": ({"pad_mode": "mirror"}, "pad_mode is 'mirror'.*'reflect'"),
    "pad_modes": ({"pad_mode": ["wrap"]}, "pad_mode is.*each of the 2"),
    "two_modes": ({"padding": "CIRCULAR", "pad_mode": "edge"}, "means pad_mode='wrap'.*Drop one"),
    "no_copies": ({"upsample": 0}, "upsample must be at least 1"),
    "half_a_copy": ({"upsample": 1.5}, "upsample takes integers"),
    "upsample_axes": ({"upsample": (2, 2, 2)}, "upsample is.*2 spatial axes"),
    "input_scale": ({"input_scale": np.ones(8)}, r"input_scale is.*\(4,\), or \(2, 4\)"),
    "complex_shift": ({"input_shift": np.ones(4, complex)}, "input_shift is complex.*real"),
    "scale": ({"scale": np.ones((3, 8))}, r"scale is.*shape \(8,\), or \(2, 8\)"),
    "function": ({"input_activation": jnp.sin}, "input_activation is.*Use one of"),
    "keyword": ({"activation": partial(jax.nn.relu, x=1)}, "activation is"),
    "slope": ({"activation": partial(jax.nn.leaky_relu, negative_slope=np.nan)}, "activation is"),
    "state": ({"state": X, "padding": "CAUSAL"}, r"state is.*float32\[2,2,5,4\]"),
    "state_type": ({"state": X[:, :1].astype("float16")}, r"state is float16.*float32\[2,1"),
    "state_and_mode": ({"state": X[:, :1], "pad_mode": "edge"}, r"\('constant', 'edge'\)"),
    "segment_shape": ({"segment_ids": np.ones(6, int)}, r"segment_ids is.*\(2, 6\)"),
    "segment_type": ({"segment_ids": np.ones((2, 6))}, "segment_ids is float32.*integer"),
    "segment_stride": ({"segment_ids": np.ones((2, 6), int), "stride": 2}, "stride 2"),
    "norm": ({"norm": "batch"}, "norm is 'batch'.*'rms'"),
    "stray_gain": ({"norm_scale": np.ones(8)}, "norm_scale is given, but norm is None"),
    "epsilon": ({"norm": "rms", "norm_epsilon": -1}, "norm_epsilon is -1"),
    "statistics": ({"statistics": True}, "statistics is True.*'image'"),
    "late_array": ({"residual_after_activation": X}, "goes in residual"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_argument_is_named_with_the_way_out(name):
    options, message = BAD[name]
    with pytest.raises((TypeError, ValueError), match=message):
        conv(X, W, **options)


@pytest.mark.parametrize(
    "options", [{"scale": np.ones(8)}, {"norm": "rms"}, {"input_activation": "relu"}], ids=str
)
def test_steps_that_need_floats_refuse_integers(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))}.*Cast x and w"):
        conv(X.astype(np.int32), W.astype(np.int32), **options)
