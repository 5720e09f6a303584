"""Every step in JAX, as XLA's path has them, against the definition."""

import pytest
from fused import COTANGENT_STEPS, GATE_STEPS, NORM_STEPS, VALUE_STEPS, call_of, check_steps
from harness import layer

pytestmark = pytest.mark.usefixtures("on_cpu")

LAYER = layer(
    (2, 9, 7, 4), 3, 6, padding=[(2, 0), (2, 3)], dilation=(1, 2), stride=(1, 2), groups=2
)
either_way = pytest.mark.parametrize("transposed", [False, True])
BOUNDARIES = {
    "reflect": {"pad_mode": "reflect"},
    "edge": {"pad_mode": "edge"},
    "wrap": {"pad_mode": "wrap"},
    "segments": {"segments": True, "pad_mode": "reflect"},
}


def causal(transposed):
    """LAYER, padded so that the layer's input reaches back."""
    if not transposed:
        return LAYER
    return layer((2, 9, 7, 4), 3, 6, padding=[(0, 2), (1, 0)], stride=(1, 2), groups=2)


@either_way
@pytest.mark.parametrize("name", [*VALUE_STEPS, *NORM_STEPS])
def test_a_step_of_the_value(name, transposed):
    call = call_of(causal(transposed), "value", transposed, **(VALUE_STEPS | NORM_STEPS)[name])
    check_steps(call, "xla", exact=name in VALUE_STEPS, apart=True)


@either_way
@pytest.mark.parametrize("name", [*COTANGENT_STEPS, *GATE_STEPS, *BOUNDARIES])
def test_a_step_of_the_inputs_gradient(name, transposed):
    steps = (COTANGENT_STEPS | GATE_STEPS | BOUNDARIES)[name]
    check_steps(
        call_of(causal(transposed), "input_gradient", transposed, **steps), "xla", apart=True
    )


@either_way
@pytest.mark.parametrize("name", BOUNDARIES)
def test_all_steps_of_the_weight_gradient(name, transposed):
    steps = BOUNDARIES[name] | COTANGENT_STEPS["all"] | VALUE_STEPS["prologue_per_image"]
    call = call_of(causal(transposed), "weight_gradient", transposed, state=True, **steps)
    check_steps(call, "xla", apart=True)
