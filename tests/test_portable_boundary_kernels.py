"""Pad modes, a state and segments: in the portable kernel's gather, and as a border."""

import dataclasses

import numpy as np
import pytest
from fused import call_of, check_steps, operands_of, run_fused
from harness import (
    DTYPES,
    FLOAT32,
    assert_same,
    best_plan,
    h100,
    layer,
    needs_cuda_build,
    number_of,
    on_cuda_kernels,
    scheme_named,
    variant,
)

from jaxconv import Operation, TilingScheme, _native
from jaxconv._core.fusion import Prologue
from jaxconv._tuning.reference import reference

pytestmark = needs_cuda_build

MODES = ("reflect", "edge", "wrap")
PORTABLE = [scheme for scheme in TilingScheme.compiled() if scheme.kernel == "portable"]
EPILOGUE = {"bias_dtype": FLOAT32, "scale": "batch", "residual": True, "activation": "relu"}

either_way = pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
value_and_weights = pytest.mark.parametrize("computes", ["value", "weight_gradient"])

# In each, the margins reach both x and y.
LAYERS = {
    "1d": layer((2, 15, 8), 5, 12, groups=2, dilation=2, padding=[(4, 4)]),
    "strided": layer((2, 9, 12, 8), (4, 5), 16, stride=(2, 3), padding=[(1, 2), (1, 0)]),
    "3d": layer((1, 2, 3, 4, 3), 3, 5, padding=1),
    "margins_past_the_image": layer((2, 1, 3, 8), (3, 19), 8, padding=[(1, 1), (9, 9)]),
    "cropped": layer((2, 8, 9, 8), 4, 8, padding=[(2, -1), (-2, 2)]),
}
# These keep their length on the first axis.
SEQUENCES = {
    "1d": layer((3, 50, 16), 4, 12, dilation=2, padding=[(4, 2)]),
    "2d": layer((2, 11, 6, 5), 3, 8, stride=(1, 2), padding=1),
    "3d": layer((1, 2, 4, 5, 8), (7, 3, 3), 8, padding=(3, 1, 1)),
}


def typed(forward, *names):
    return variant(forward, Operation.FORWARD, DTYPES[number_of(*names) % 3])


def has_border(plan):
    return any("portable" in symbol for symbol in plan["symbols"][1:])


def check_gather(call, implementation, *names):
    """With one of the portable kernel's plans that have no border."""
    plans = _native.cuda.plans(call.problem(), h100())
    plans = [p for p in plans if p["family"] == "portable" and not has_border(p)]
    plan = plans[number_of(*names) // 3 % len(plans)]
    scheme = scheme_named(plan["scheme"], split_k=plan["split_k"])
    check_steps(call, implementation, scheme, poison=True)


@either_way
@value_and_weights
@pytest.mark.parametrize("name", LAYERS)
@on_cuda_kernels
def test_the_gather_has_the_pad_modes(implementation, name, computes, transposed):
    for mode in MODES:
        forward = typed(LAYERS[name], name, mode)
        check_gather(call_of(forward, computes, transposed, mode), implementation, name, mode)


@either_way
@value_and_weights
@pytest.mark.parametrize("name", ["1d", "strided", "3d"])
@on_cuda_kernels
def test_the_gather_has_a_state(implementation, name, computes, transposed):
    call = call_of(typed(LAYERS[name], name), computes, transposed, "reflect", state=True)
    assert call.fusion.state_frames
    check_gather(call, implementation, name)


@either_way
@pytest.mark.parametrize("computes", ["value", "input_gradient", "weight_gradient"])
@pytest.mark.parametrize("name", SEQUENCES)
@on_cuda_kernels
def test_the_gather_keeps_segments_apart(implementation, name, computes, transposed):
    steps = {} if computes == "input_gradient" else {"state": True, "pad_mode": "wrap"}
    call = call_of(typed(SEQUENCES[name], name), computes, transposed, segments=True, **steps)
    check_gather(call, implementation, name, computes)


@value_and_weights
def test_a_split_sum_has_the_boundary(simulator, computes):
    forward = typed(SEQUENCES["1d"], computes)
    call = call_of(forward, computes, state=True, segments=True)
    check_steps(call, "simulator", dataclasses.replace(PORTABLE[-1], split_k=2))


# A layer, and the families of its forward, backward-data and backward-weight.
BORDERED = {
    "hopper": (layer((2, 9, 12, 16), 3, 24, padding=1), ("hopper", "hopper", "hopper_weights")),
    "hopper_strided": (LAYERS["strided"], ("hopper", "hopper", "hopper_weights")),
    "hopper_3d": (layer((2, 4, 5, 6, 8), 3, 8, padding=1), ("hopper", "hopper", "hopper_weights")),
    "all_border": (LAYERS["margins_past_the_image"], ("hopper", "hopper", "hopper_weights")),
    "stem": (
        layer((2, 15, 17, 3), 7, 24, stride=2, padding=3),
        ("expand", "contract", "correlate"),
    ),
    "grouped": (
        layer((2, 7, 9, 16), 3, 16, groups=4, padding=1),
        ("grouped", "grouped", "grouped_weight"),
    ),
    "rolling": (
        layer((2, 8, 11, 8), 3, 8, groups=8, padding=1),
        ("depthwise_rolling", "depthwise_rolling", "depthwise_rolling_weight"),
    ),
    "multiplier": (
        layer((2, 9, 11, 5), (3, 4), 15, groups=5, stride=(1, 2), padding=1),
        ("depthwise", "depthwise", "depthwise_weight"),
    ),
}


def bordered_scheme(call, family):
    plans = _native.cuda.plans(call.problem(), h100())
    plan = next(plan for plan in plans if plan["family"] == family)
    assert has_border(plan)
    return scheme_named(plan["scheme"])


@either_way
@value_and_weights
@pytest.mark.parametrize("name", BORDERED)
def test_a_border_gives_any_family_pad_modes_and_a_state(simulator, name, computes, transposed):
    forward, families = BORDERED[name]
    number = number_of(name, computes, transposed)
    forward = variant(
        forward, Operation.FORWARD, DTYPES[number % (2 if "hopper" in families else 3)]
    )
    steps = EPILOGUE if computes == "value" else {}
    for mode, state in [(MODES[number // 3 % 3], False), ("edge", True)]:
        call = call_of(forward, computes, transposed, mode, state, **steps)
        check_steps(call, "simulator", bordered_scheme(call, families[call.operation]), poison=True)


def test_the_margins_terms_join_a_split_weight_gradient(simulator):
    simulator.configure(multiprocessors=4)
    call = call_of(
        layer((8, 9, 12, 16), 3, 16, "bfloat16", padding=1), "weight_gradient", False, "wrap"
    )
    scheme = dataclasses.replace(bordered_scheme(call, "hopper_weights"), split_k=3)
    check_steps(call, "simulator", scheme)


@value_and_weights
@on_cuda_kernels
def test_the_border_of_a_stencil_keeps_all_the_bits_of_float32(implementation, computes):
    call = call_of(layer((1, 12, 14, 1), 3, 1, padding=1), computes, pad_mode="wrap")
    operands = [
        operand + np.float32(2**-12) * (i == 0) for i, operand in enumerate(operands_of(call))
    ]
    scheme = bordered_scheme(call, "depthwise" if computes == "value" else "depthwise_weight")
    got = run_fused(call, operands, implementation, scheme)
    assert_same(got["result"], reference(call, *operands))


@value_and_weights
def test_a_large_layer_keeps_its_kernel_and_pays_little_for_its_border(computes):
    forward = layer((1, 1024, 1024, 128), 3, 128, "bfloat16", padding=1)
    plain, padded = (
        best_plan(call_of(forward, computes, False, m), h100()) for m in (None, "reflect")
    )
    assert padded["scheme"] == plain["scheme"]
    assert plain["seconds"] < padded["seconds"] < 1.15 * plain["seconds"]


@pytest.mark.parametrize("steps", [{"statistics": "batch"}, {"prologue": Prologue(affine="batch")}])
def test_a_border_refuses_what_it_would_falsify(steps):
    call = call_of(BORDERED["rolling"][0], pad_mode="reflect", **steps)
    with pytest.raises(ValueError, match="portable kernel cannot fuse"):
        best_plan(call, h100())
