"""What explain and autotune take, and that they see each convolution as lowering does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import integers, needs_cuda_build
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxconv
from jaxconv import _native
from jaxconv._lowering import custom_call
from jaxconv._system import cards
from jaxconv._tools.tracing import convolutions_in

pytestmark = pytest.mark.usefixtures("on_cpu")

X, W = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((8, 6, 6, 16), (3, 3, 16, 16)))


@needs_cuda_build
@pytest.mark.parametrize("name", cards.CARDS)
def test_explain_answers_for_every_listed_card(name):
    card = cards.CARDS[name]
    [free] = jaxconv.explain(jaxconv.conv, X, W, device=name)
    assert free.implementation == ("cuda" if card.architecture == 90 else "xla")
    assert card.architecture == 90 or f"sm_{card.architecture}" in free.reason
    named = functools.partial(jaxconv.conv, implementation="cuda")
    [row] = jaxconv.explain(named, X, W, device=card.kind)
    assert row.implementation == ("cuda" if card.architecture >= 80 else "error")
    assert ("hopper" in row.kernel) <= (card.architecture == 90)


@needs_cuda_build
def test_cards_are_found_as_people_write_them():
    assert cards.find(" RTX 4090") == cards.find("GeForce RTX-4090") == cards.CARDS["rtx4090"]
    assert [cards.find(name) for name in cards.CARDS] == list(cards.CARDS.values())
    listed, planned = cards.CARDS["h100"].device(), _native.simulator.device()
    fields = [name for name in dir(planned) if not name.startswith("_")]
    assert [getattr(listed, f) for f in fields] == [getattr(planned, f) for f in fields]


def test_keyword_arguments_go_in_through_partial():
    def f(x, *, w, stride, device):
        assert device == "its own"
        return jaxconv.conv(x, w, stride=stride if stride > 1 else 1)

    [row] = jaxconv.explain(functools.partial(f, w=W, stride=2, device="its own"), X, device="cpu")
    assert row.shapes.endswith("bfloat16[8,3,3,16]")


@pytest.mark.parametrize("form", ["model", "method", "partial", "argument"])
def test_a_stateful_nnx_model_is_explained_and_left_as_it_was(form):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.conv = jaxconv.nnx.Conv(4, 4, (3, 3), rngs=rngs)
            self.norm = nnx.BatchNorm(4, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x, scale=1):
            return self.dropout(self.norm(self.conv(x))) * scale

    def state():
        leaves = jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))
        return [np.asarray(leaf).tolist() for leaf in leaves]

    model, x = Block(nnx.Rngs(0)), integers((2, 6, 6, 4))
    before = state()
    f, *args = {
        "model": (model, x),
        "method": (model.__call__, x),
        "partial": (functools.partial(model, scale=2), x),
        "argument": (lambda model, x: model(x), model, x),
    }[form]
    assert [row.implementation for row in jaxconv.explain(f, *args)] == ["cpu"]
    assert state() == before
    model(x)
    assert state() != before


def sharded_programs():
    def loss(w, x):
        return (jaxconv.conv(x, w).astype(jnp.float32) ** 2).sum()

    def placed(spec, sharding):
        return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding)

    step = jax.grad(loss)
    devices = np.array(jax.devices("cpu"))
    auto, explicit = (
        Mesh(devices, "a", axis_types=(t,)) for t in (AxisType.Auto, AxisType.Explicit)
    )
    batch, whole = NamedSharding(auto, P("a")), NamedSharding(auto, P())
    square = Mesh(devices.reshape(2, 2), ("a", "b"))
    pair = NamedSharding(Mesh(devices[:2], "a"), P("a"))
    specs = {"in_specs": (P(), P("a")), "out_specs": P()}
    return {
        "one_device": (step, W, X),
        "in_shardings": (jax.jit(step, in_shardings=(whole, batch)), W, X),
        "two_of_four": (jax.jit(step, in_shardings=(None, pair)), W, X),
        "out_shardings": (jax.jit(step, out_shardings=whole), W, X),
        "constraint": (lambda w, x: step(w, jax.lax.with_sharding_constraint(x, batch)), W, X),
        "arguments": (step, W, placed(X, batch)),
        "arrays": (step, jnp.ones(W.shape, W.dtype), jnp.ones(X.shape, X.dtype, device=batch)),
        "image": (step, W, placed(X, NamedSharding(square, P(None, "a", "b")))),
        "in_a_loop": (
            lambda w, x: jax.lax.fori_loop(0, 2, lambda _, w: step(w, x), w),
            W,
            placed(X, batch),
        ),
        "explicit": (
            jaxconv.conv,
            placed(X, NamedSharding(explicit, P("a"))),
            placed(W, NamedSharding(explicit, P())),
        ),
        "shard_map": (jax.shard_map(step, mesh=auto, **specs), W, X),
        "partly_manual": (  # XLA's CPU compiler crashes on its psum in bfloat16.
            jax.shard_map(step, mesh=square, axis_names={"a"}, **specs),
            jax.ShapeDtypeStruct(W.shape, jnp.float32),
            jax.ShapeDtypeStruct(X.shape, jnp.float32, sharding=NamedSharding(square, P("a", "b"))),
        ),
    }


@pytest.mark.parametrize("name", sharded_programs())
def test_explain_and_autotune_see_the_part_that_is_compiled(name, monkeypatch):
    f, *args = sharded_programs()[name]
    emitted, emit = [], custom_call.emit
    monkeypatch.setattr(custom_call, "emit", lambda *a: emitted.append(a[1]) or emit(*a))
    jax.clear_caches()
    jax.jit(f).lower(*args).compile()
    assert convolutions_in(f, *args) == emitted
    assert [row.shapes for row in jaxconv.explain(f, *args)] == [c.signature() for c in emitted]
    is_whole = emitted[0].x_shape == X.shape
    assert is_whole == (name in ("one_device", "out_shardings"))
