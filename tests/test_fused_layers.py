"""Any combination of steps is what lax gives for them written out, under every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import quick_compilation, run_only
from unfused import assert_close_trees, random_layer, random_like

pytestmark = pytest.mark.usefixtures("on_cpu")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        count = metafunc.function.cases * metafunc.config.getoption("--property-scale")
        metafunc.parametrize("seed", [metafunc.function.first + n for n in range(count)])


def seeds(first, cases):
    def mark(test):
        test.first, test.cases = first, cases
        return test

    return mark


def dot(tree, seed):
    """A number that depends on every element."""
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(random_like(tree, seed)), strict=True)
    return sum((one * other).sum() for one, other in pairs)


def check(layer, transform, implementation="cpu", tolerance=3e-5):
    got = run_only(implementation, transform(layer.ours(implementation)), layer.arrays)
    lowered = jax.jit(transform(layer.theirs)).lower(layer.arrays)
    want = lowered.compile(quick_compilation("cpu"))(layer.arrays)
    assert_close_trees(got, want, tolerance, layer)


def value_and_gradients(f):
    return lambda arrays: (f(arrays), jax.grad(lambda arrays: dot(f(arrays), 1))(arrays))


def some_of(arrays, seed):
    rng = np.random.default_rng(seed)
    return [name for name in sorted(arrays) if rng.random() < 0.4] or ["w"]


@seeds(0, 24)
def test_values_and_gradients(seed):
    check(random_layer(seed), value_and_gradients)


@seeds(10_000, 6)
def test_values_and_gradients_in_xla(seed):
    check(random_layer(seed), value_and_gradients, "xla")


@seeds(20_000, 10)
def test_both_modes_for_some_operands(seed):
    def both_modes(f):
        def derivatives(arrays):
            some = {name: arrays[name] for name in some_of(arrays, seed)}
            results, tangents = jax.jvp(lambda s: f(arrays | s), (some,), (random_like(some),))
            return results, tangents, jax.grad(lambda s: dot(f(arrays | s), 1))(some)

        return derivatives

    check(random_layer(seed), both_modes)


@seeds(30_000, 6)
def test_second_derivatives(seed):
    def second(f):
        gradient = jax.grad(lambda arrays: dot(jax.tree.map(jnp.sin, f(arrays)), 1))
        if seed % 3 == 0:
            return jax.grad(lambda arrays: dot(gradient(arrays), 2))
        if seed % 3 == 1:
            return lambda arrays: jax.jvp(gradient, (arrays,), (random_like(arrays),))[1]
        return jax.grad(lambda a: dot(jax.jvp(f, (a,), (random_like(a),))[1], 2))

    check(random_layer(seed), second, tolerance=2e-4)


@seeds(40_000, 12)
def test_vmap_over_some_operands(seed):
    def mapped(f):
        def members(arrays):
            some = {name: arrays[name] for name in some_of(arrays, seed)}
            stacked = jax.tree.map(lambda a, b: jnp.stack([a, b], -1), some, random_like(some))
            if seed % 2:
                return jax.vmap(lambda s: value_and_gradients(f)(arrays | s), -1)(stacked)
            return value_and_gradients(jax.vmap(lambda s: f(arrays | s), -1))(stacked)

        return members

    check(random_layer(seed), mapped)


@seeds(50_000, 3)
def test_the_pull_back_transposes_to_the_tangent(seed):
    def twice_transposed(f):
        def tangent(arrays):
            results, pull_back = jax.vjp(f, arrays)
            return jax.linear_transpose(pull_back, results)((random_like(arrays),))

        return tangent

    check(random_layer(seed), twice_transposed)
