"""The CPU's activations and their slopes over the whole range, wherever a kernel applies them."""

import numpy as np
import pytest
from fused import call_of
from harness import layer
from test_cpu_fusion import compiled

from jaxconv import _native
from jaxconv._core.activations import activation_named
from jaxconv._core.fusion import Cotangent, Prologue
from jaxconv._tuning.reference import references

# The slope far below zero, and far above it.
FAR_SLOPES = {
    "relu": (0, 1),
    "relu6": (0, 0),
    "leaky_relu(0.25)": (0.25, 1),
    "hard_swish": (0, 1),
    "silu": (0, 1),
    "gelu": (0, 1),
    "exact_gelu": (0, 1),
    "elu": (0, 1),
    "tanh": (0, 0),
    "sigmoid": (0, 0),
}
every_activation = pytest.mark.parametrize("activation", FAR_SLOPES)


@pytest.fixture(autouse=True)
def _on_this_machine(on_cpu):
    yield
    _native.cpu.configure()


def both_signs(*sizes):
    return np.concatenate([*sizes, *map(np.negative, sizes)]).astype(np.float32).reshape(1, -1, 1)


def identity(x, computes, **steps):
    """The results of multiplying by one on each instruction set, and the reference."""
    call = call_of(layer(x.shape, 1, 1), computes, **steps)
    given = {"lhs": x if computes == "value" else np.ones_like(x), "saved": x, "input": x}
    one = np.ones((1, 1, 1), np.float32)
    operands = [given.get(name, one) for name in call.named(call.operands)]
    program, results = compiled(call), []
    for isa in _native.cpu.instruction_sets():
        _native.cpu.configure(isa=isa)
        results.append(program(operands)["result"])
    return results, references(call, *operands)["result"]


@every_activation
@pytest.mark.parametrize("place", ["epilogue", "prologue"])
def test_an_activation_is_good_to_twenty_bits_and_passes_nan_on(activation, place):
    x = both_signs(np.linspace(0, 120, 7681), np.logspace(-30, 38, 273))
    nan = np.array([0x7FC00000, 0xFFC001FF], np.uint32).view(np.float32)
    x = np.concatenate([x, np.reshape([*nan, np.inf], (1, -1, 1)).astype(np.float32)], 1)
    steps = {"activation": activation}
    results, _ = identity(
        x, "value", **(steps if place == "epilogue" else {"prologue": Prologue(**steps)})
    )
    with np.errstate(over="ignore", invalid="ignore"):
        want = activation_named(activation).reference(x.astype(float))
    bound = 2.0**-20 * (1 if activation == "sigmoid" else np.abs(x[:, :-3]))
    for got in results:
        assert (np.abs(got[:, :-3] - want[:, :-3]) <= bound).all()
        np.testing.assert_array_equal(got[:, -3:], want[:, -3:])


def slopes(x, activation, place):
    steps = {
        "gate": {"prologue": Prologue(activation=activation)},
        "cotangent": {"cotangent": Cotangent(activation=activation)},
    }
    return identity(x, "input_gradient", **steps[place])


@every_activation
@pytest.mark.parametrize("place", ["gate", "cotangent"])
def test_a_slope_is_right_at_its_kinks_and_flat_far_away(activation, place):
    near = both_signs(np.linspace(0, 40, 2561), np.logspace(-30, 0, 31))  # With 0, 3 and 6.
    far = both_signs(np.logspace(2.1, 38, 37), [np.inf])
    results, want = slopes(np.concatenate([near, far], 1), activation, place)
    for got in results:
        np.testing.assert_allclose(got[:, : near.size], want[:, : near.size], 0, 2.0**-20)
        below, above = FAR_SLOPES[activation]
        np.testing.assert_array_equal(got[:, near.size :], np.where(far < 0, below, above))
