"""Four host devices: the values are right, and the compiled program moves only what it must."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, assert_same_trees, integers, needs_cuda_build
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from sharded import mesh_of, on_one_device, place, run_ours

import jaxconv

NHWC = ("NHWC", "HWIO", "NHWC")
X, W, BIAS = integers((8, 8, 6, 4)), integers((3, 3, 4, 4), seed=1), integers((4,))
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
def test_vmap_over_the_axis_after_the_batch_needs_no_collective(axis_type):
    frames, f = integers((4, 3, *X.shape[1:])), jax.vmap(jaxconv.conv, (1, None), 1)
    got, collectives, calls = run(f, *place(mesh_of(axis_type), frames, P("data"), W, P()))
    assert_same(got, on_one_device(f, frames, W))
    assert (calls, collectives) == ([(1, 3, *X.shape[1:])], {})


@both_axis_types
def test_per_example_gradients_need_no_collective(axis_type):
    f = jax.vmap(jax.grad(lambda x, w, bias: network(x[None], w, bias), 1), (0, None, None))
    got, collectives, calls = run(f, *place(mesh_of(axis_type), X, P("data"), W, P(), BIAS, P()))
    assert_same(got, on_one_device(f, X, W, BIAS))
    assert calls
    assert not collectives


@both_axis_types
@pytest.mark.parametrize(
    ("x_spec", "w_spec"),
    [
        (P("data"), P(None, None, None, "data")),
        (P(None, "data"), P()),
        (P(None, None, None, "data"), P(None, None, "data")),
        (P(), P(None, None, None, "data")),
    ],
    ids=["fsdp", "spatial", "input_channels", "output_channels"],
)
def test_other_shardings_give_right_results(axis_type, x_spec, w_spec):
    f = jax.grad(lambda x, w: (jaxconv.conv(x, w, implementation="cpu") ** 2).sum(), (0, 1))
    got, _, calls = run(f, *place(mesh_of(axis_type), X, x_spec, W, w_spec))
    assert_same_trees(got, on_one_device(f, X, W))
    assert len(calls) == 3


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
