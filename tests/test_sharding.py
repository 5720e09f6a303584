"""Four host devices: the values are right, and the compiled program moves only what it must."""

import contextlib
import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, assert_same_trees, integers, needs_cuda_build
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from sharded import compiled, mesh_of, on_one_device, place, run_ours
from unfused import assert_close_trees

import jaxconv
from jaxconv._lowering.sharding import partitioner
from jaxconv._selection import cache
from jaxconv._system import devices
from jaxconv._tools.tracing import convolutions_in

NHWC = ("NHWC", "HWIO", "NHWC")
X, W, BIAS = integers((8, 8, 6, 4)), integers((3, 3, 4, 4), seed=1), integers((4,))
pytestmark = pytest.mark.usefixtures("on_cpu")
both_axis_types = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)


@pytest.fixture(autouse=True)
def _four_devices():
    assert len(jax.devices("cpu")) == 4


def network(x, w, bias, implementation=None):
    options = {"implementation": implementation}
    hidden = jaxconv.conv(x, w, stride=2, bias=bias, activation="relu", **options)
    y = jaxconv.conv_transpose(hidden, w, stride=2, residual=x, **options)
    nchw = ("NCHW", "HWIO", "NCHW")
    y = y.transpose(0, 3, 1, 2)
    y = jaxconv.conv_general_dilated(y, w, (1, 1), "SAME", None, None, nchw, **options)
    return abs(y).sum()


step = jax.grad(network, (0, 1, 2))


@functools.cache
def expected_gradients():
    return on_one_device(functools.partial(step, implementation="xla"), X, W, BIAS)


def run(f, *args):
    """The results, the collectives by kind with their shapes, and our calls' shapes per device."""
    results, program = run_ours(f, *args)
    return results, program.collectives, program.calls


def assert_only_weights_are_reduced(collectives):
    assert set(collectives) == {"all-reduce"}
    sizes = set(map(np.prod, collectives["all-reduce"]))
    assert sizes <= {W.size, BIAS.size}


@both_axis_types
@pytest.mark.parametrize("mesh_is_set", [False, True])
def test_a_data_parallel_step_reduces_only_the_weight_gradients(axis_type, mesh_is_set):
    mesh = mesh_of(axis_type)
    with jax.set_mesh(mesh) if mesh_is_set else contextlib.nullcontext():
        args = place(mesh, X, P("data"), W, P(), BIAS, P())
        got, collectives, calls = run(step, *args)
    assert_same_trees(got, expected_gradients())
    assert_only_weights_are_reduced(collectives)
    assert got[0].sharding.is_equivalent_to(args[0].sharding, 4)
    assert {call[:2] for call in calls} == {(1, 2), (1, 3)}  # Two images, or the weights.


@both_axis_types
def test_the_batch_may_take_one_axis_of_a_larger_mesh(axis_type):
    mesh = mesh_of(axis_type, (2, 2))
    got, collectives, _ = run(step, *place(mesh, X, P("data"), W, P(), BIAS, P()))
    assert_same_trees(got, expected_gradients())
    assert_only_weights_are_reduced(collectives)


@both_axis_types
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["full", "partial"])
def test_a_step_in_shard_map_reduces_only_the_weight_gradients(axis_type, shape):
    mesh = mesh_of(axis_type, shape)

    @jax.shard_map(mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P(), axis_names={"data"})
    def total(x, w, bias):
        return lax.psum(network(x, w, bias), "data")

    with jax.set_mesh(mesh):
        # On explicit axes, shard_map itself gathers an axis that it shares with another.
        batch = mesh.axis_names if axis_type == AxisType.Auto else "data"
        args = place(mesh, X, P(batch), W, P(), BIAS, P())
        got, collectives, calls = run(jax.grad(total, (0, 1, 2)), *args)
    assert_same_trees(got, expected_gradients())
    assert_only_weights_are_reduced(collectives)
    images = 2 if axis_type == AxisType.Auto else len(X) // shape[0]
    assert {call[:2] for call in calls} == {(1, images), (1, 3)}
    assert len(calls) == 9


def test_pmap_runs_a_call_on_each_device():
    f = jax.pmap(step, in_axes=(0, None, None), devices=jax.devices("cpu"))
    dx, dw, _ = map(np.asarray, f(X.reshape(4, 2, *X.shape[1:]), W, BIAS))
    assert_same(dx.reshape(X.shape), expected_gradients()[0])
    assert_same(dw.sum(0), expected_gradients()[1])


@both_axis_types
def test_eager_calls_keep_the_batch_sharded(axis_type):
    x, w = place(mesh_of(axis_type), X, P("data"), W, P())
    for y in (
        jaxconv.conv(x, w),
        jaxconv.conv_general_dilated(x, w, (1, 1), "SAME", None, None, NHWC),
    ):
        assert y.sharding.is_equivalent_to(x.sharding, 4)
        assert_same(y, on_one_device(jaxconv.conv, X, W))


@both_axis_types
@pytest.mark.parametrize("sharded", [0, 1])
@pytest.mark.parametrize("mapped", [0, 1])
def test_under_vmap_either_the_batch_or_the_mapped_axis_may_be_sharded(axis_type, mapped, sharded):
    def loss(frames, w):
        layer = functools.partial(jaxconv.conv, w=w, activation="relu")
        return (jax.vmap(layer, mapped, mapped)(frames) ** 2).sum()

    frames, f = integers((4, 4, 3, 2, 4)), jax.grad(loss, (0, 1))
    spec = P(*[None] * sharded, "data")
    got, collectives, calls = run(f, *place(mesh_of(axis_type), frames, spec, W, P()))
    assert_same_trees(got, on_one_device(f, frames, W))
    assert_only_weights_are_reduced(collectives)
    assert calls[0] == (1, 4, 3, 2, 4)


def test_under_vmap_both_may_be_sharded_beside_the_channels():
    def f(frames, w):
        layer = functools.partial(jaxconv.conv, w=w, statistics="image")
        return jax.vmap(layer, 1, 1)(frames)

    frames, mesh = integers((2, 6, 4, 2, 4)), mesh_of(shape=(2, 2))
    want = on_one_device(f, frames, W)
    for spec in (P("model", "data"), P(None, "data", None, None, "model")):
        got, program = run_ours(f, *place(mesh, frames, spec, W, P()))
        assert_close_trees(got, want)
        assert program.stays_sharded


@both_axis_types
@pytest.mark.parametrize("shares_x", [False, True])
def test_the_members_of_an_ensemble_need_no_collective(axis_type, shares_x):
    members, x = integers((4, *W.shape)), X[:2] if shares_x else X.reshape(4, 2, *X.shape[1:])
    f = jax.vmap(jax.grad(network, 1), (None if shares_x else 0, 0, None))
    specs = x, P() if shares_x else P("data"), members, P("data"), BIAS, P()
    got, collectives, _ = run(f, *place(mesh_of(axis_type), *specs))
    assert_same(got, on_one_device(f, x, members, BIAS))
    assert not collectives


@pytest.mark.parametrize("mesh_is_set", [False, True])
def test_per_example_gradients_take_plain_weights_beside_explicit_axes(mesh_is_set):
    mesh = mesh_of(AxisType.Explicit)
    f = jax.vmap(jax.grad(lambda w, x: network(x[None], w, BIAS)), (None, 0))
    [x], w = place(mesh, X, P("data")), jnp.asarray(W)
    with jax.set_mesh(mesh) if mesh_is_set else contextlib.nullcontext():
        got, collectives, _ = run(f, w, x)
    assert_same(got, on_one_device(f, W, X))
    assert not collectives


def test_an_eager_gradient_takes_plain_weights_beside_explicit_axes():
    def gradient(x):
        y, pull_back = jax.vjp(lambda w: jaxconv.conv(x, w), jnp.asarray(W))
        return pull_back(y)[0]

    [x] = place(mesh_of(AxisType.Explicit), X, P(None, "data"))
    assert_same(gradient(x), on_one_device(gradient, X))


@both_axis_types
def test_per_example_gradients_need_no_collective(axis_type):
    f = jax.vmap(jax.grad(lambda x, w, bias: network(x[None], w, bias), 1), (0, None, None))
    got, collectives, calls = run(f, *place(mesh_of(axis_type), X, P("data"), W, P(), BIAS, P()))
    assert_same(got, on_one_device(f, X, W, BIAS))
    assert calls
    assert not collectives


@both_axis_types
def test_a_sequence_is_decoded_in_sharded_chunks(axis_type):
    def f(series, taps):
        layer = functools.partial(jaxconv.conv, w=taps, padding="CAUSAL", groups=4)
        first, state = layer(series, state=jnp.zeros((2, 3, 4)), activation="relu")
        return layer(first, state=state)[0]

    series, taps = integers((2, 16, 4)), integers((4, 1, 4))
    got, collectives, calls = run(f, *place(mesh_of(axis_type), series, P(None, "data"), taps, P()))
    assert_same(got, on_one_device(f, series, taps))
    assert calls == [(1, 2, 4, 4)] * 2
    assert all(shape[1] <= 4 for shapes in collectives.values() for shape in shapes)


@pytest.mark.parametrize(("up", "down"), [(2, 3), (29, 31)], ids=["in_place", "gathered"])
def test_resampling_is_divided_like_any_other_call(up, down):
    def f(signal, taps):
        def resample(*both):
            numbers, padding = ("NWC", "WIO", "NWC"), [(20, 18 + up)]
            return jaxconv.conv_general_dilated(*both, (down,), padding, (up,), None, numbers)

        y, pull_back = jax.vjp(resample, signal, taps)
        return y, *pull_back(y)

    signal, taps = integers((1, 8 * down, 2)), integers((40, 2, 2))
    got, program = run_ours(f, *place(mesh_of(), signal, P(None, "data"), taps, P()))
    assert_same_trees(got, on_one_device(f, signal, taps))
    assert program.stays_sharded


def test_what_the_kernels_refuse_is_left_to_xla():
    args = place(mesh_of(), X.astype(np.int32), P(None, "data"), W.astype(np.int32), P())
    program = compiled(jaxconv.conv, *args)
    assert_same(program.run(*args), on_one_device(jaxconv.conv, X, W))
    assert (program.calls, set(program.collectives)) == ([], {"collective-permute"})
    assert jaxconv.explain(jaxconv.conv, *args)[0].collectives == "XLA's own"


def test_without_the_partitioner_none_leaves_it_to_xla_and_a_name_warns(monkeypatch):
    monkeypatch.setattr(partitioner, "is_available", lambda: False)
    args = place(mesh_of(), X, P("data"), W, P())
    assert compiled(lambda *both: jaxconv.conv(*both), *args).calls == []
    with pytest.warns(UserWarning, match="every sharded axis but its batch.*does not know jax"):
        got, collectives, calls = run(functools.partial(jaxconv.conv, implementation="cpu"), *args)
    assert_same(got, on_one_device(jaxconv.conv, X, W))
    assert (collectives, calls) == ({}, [(1, 2, *X.shape[1:])])


@pytest.mark.parametrize("name", [None, "cpu", pytest.param("simulator", marks=needs_cuda_build)])
def test_a_sharded_step_is_exported(name):
    # A name gives each device two instances, so the handler steps through its buffers.
    args = place(mesh_of(shape=(2, 2)), X, P("data"), W, P(), BIAS, P())
    f = jax.jit(functools.partial(step, implementation=name))
    warns = pytest.warns(UserWarning, match="but its batch.*exported.*shard_map")
    with warns if name else contextlib.nullcontext():
        exported = jax.export.export(f, disabled_checks=jaxconv.DISABLED_SAFETY_CHECKS)(*args)
    program = compiled(exported.call, *args)
    assert_same_trees(program.run(*args), expected_gradients())
    assert_only_weights_are_reduced(program.collectives)
    assert {call[0] for call in program.calls} == ({2} if name else set())


def test_an_implementation_for_another_platform_is_refused_before_compiling():
    f = jax.jit(functools.partial(jaxconv.conv, implementation="cuda"))
    with pytest.raises(ValueError, match='implementation="cuda" cannot run'):
        f.lower(*place(mesh_of(), X, P("data"), W, P()))


def test_a_gpu_gets_its_own_kernels_between_the_collectives(pose):
    pose(90)
    structs = [jax.ShapeDtypeStruct(a.shape, jnp.bfloat16) for a in (X, W)]
    shardings = [jax.NamedSharding(mesh_of(), spec) for spec in (P(None, "data"), P())]
    traced = jax.jit(jaxconv.conv, in_shardings=shardings).trace(*structs)
    [name] = re.findall(r'config = "(\w+)"', traced.lower(lowering_platforms=("cuda",)).as_text())
    x, w = (sharding._to_xla_hlo_sharding(4) for sharding in shardings)
    shape = types.SimpleNamespace(is_tuple=lambda: False)
    module, *wanted = partitioner._partition(None, [x, w], shape, x, name.encode())
    assert wanted == [[x, w], x]
    assert b"jaxconv_cuda_v1" in module
    assert b"collective_permute" in module


def test_new_measurements_change_a_programs_key_in_the_persistent_cache(tmp_path, monkeypatch):
    def text():
        jax.clear_caches()
        return jax.jit(jaxconv.conv).lower(*args).as_text()

    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path))
    args, kind = place(mesh_of(), X, P(None, "data"), W, P()), devices.processor()
    before = text()
    assert text() == before
    [part] = convolutions_in(jaxconv.conv, *args)
    cache.store(cache.user_file(kind), kind, {cache.key_of(part): cache.Tuned(use_xla=True)})
    assert text() != before
    program = compiled(jaxconv.conv, *args)
    assert (program.calls, set(program.collectives)) == ([], {"collective-permute"})
    assert_same(program.run(*args), on_one_device(jaxconv.conv, X, W))


def test_explain_shows_a_devices_shapes_and_the_collectives():
    def f(x, w):
        return jaxconv.conv(x, w, input_activation="relu", activation="relu", statistics="batch")

    mesh = mesh_of(shape=(2, 2))
    [row] = jaxconv.explain(f, *place(mesh, X, P(None, "data"), W, P(None, None, "model")))
    assert row.shapes == "float32[8,6,6,2] * float32[3,3,2,4] -> float32[8,4,6,4]"
    assert row.reason == "with the collectives: input_relu relu statistics=batch"
    moves = "permute float32[8,1,6,2], all-reduce float32[8,4,6,4], 2 x all-reduce float32[4]"
    assert row.collectives == moves
    [row] = jaxconv.explain(jaxconv.conv, *place(mesh, X, P("data"), W, P(None, None, "data")))
    assert row.collectives == "reshard float32[3,3,4,4]"


def test_the_drop_in_takes_out_sharding_and_asks_for_it_as_lax_does():
    mesh = mesh_of(AxisType.Explicit)
    conv = functools.partial(
        jaxconv.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=NHWC
    )
    with jax.set_mesh(mesh):
        x, w = place(mesh, X, P("data"), W, P(None, None, None, "data"))
        with pytest.raises(Exception, match="out_sharding"):
            conv(x, w)
        got, _, calls = run(functools.partial(conv, out_sharding=P("data")), x, w)
    assert jax.typeof(got).sharding.spec == P("data", None, None, None)
    assert calls == [(1, 2, 8, 6, 4)]
    assert_same(got, on_one_device(conv, X, W))


def test_the_parts_of_a_weight_gradient_are_added_before_rounding():
    # Each device's part is 257 or -256; rounded to bfloat16 they would cancel.
    x = np.array([[256, 1], [-256, 0], [256, 1], [-256, 0]], jnp.bfloat16)[..., None]
    w = np.ones((1, 1, 1), jnp.bfloat16)
    f = jax.grad(lambda x, w: jaxconv.conv(x, w).astype(jnp.float32).sum(), 1)
    assert run(f, *place(mesh_of(AxisType.Auto), x, P("data"), w, P()))[0].item() == 2


@needs_cuda_build
def test_the_simulator_runs_on_shards():
    args = place(mesh_of(AxisType.Auto, (2, 2)), X, P("data", "model"), W, P(), BIAS, P())
    got, collectives, _ = run(functools.partial(step, implementation="simulator"), *args)
    assert_same_trees(got, expected_gradients())
    assert "all-gather" not in collectives
