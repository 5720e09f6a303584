"""Calls with fused steps: makes them and their data, and holds every result to the reference."""

import functools
import re

import jax
import numpy as np
from harness import FLOAT32, assert_same, integer_operands, poisoned, random_operands, run_only

from jaxconv import Operation
from jaxconv._core import boundary
from jaxconv._core.fusion import Cotangent, Prologue
from jaxconv._primitives.primitive import run
from jaxconv._tuning.reference import references

# Steps of a layer's value, each alone. With these, small integers stay exact.
VALUE_STEPS = {
    "prologue": {"prologue": Prologue(affine="batch", activation="relu")},
    "prologue_per_image": {"prologue": Prologue(affine="image", activation="relu")},
    "kept_input": {
        "prologue": Prologue(affine="batch", residual=True, activation="relu", keeps=True)
    },
    "reflect": {"pad_mode": "reflect"},
    "edge": {"pad_mode": "edge"},
    "wrap": {"pad_mode": "wrap"},
    "state": {"state": True},
    "segments": {"segments": True},
    "scale": {"scale": "batch", "bias_dtype": FLOAT32},
    "late_residual": {"residual": True, "residual_is_late": True, "activation": "relu"},
    "kept_sums": {"keeps_sums": True, "residual": True, "activation": "relu"},
    "statistics": {"statistics": "batch"},
    "statistics_per_image": {"statistics": "image", "residual": True},
}
# These round, so they need `check_steps(..., exact=False)`.
NORM_STEPS = {
    kind: {"norm": kind, "epsilon": 1e-6, "activation": "silu"} for kind in ("rms", "layer")
}
COTANGENT_STEPS = {
    "bias_gradient": {"cotangent": Cotangent(sums=True)},
    "activation": {"cotangent": Cotangent(activation="relu", keeps=True, sums=True)},
    "statistics": {"cotangent": Cotangent(affine="batch", keeps=True)},
    "all": {"cotangent": Cotangent(affine="image", activation="relu", keeps=True, sums=True)},
}
GATE_STEPS = {
    "gate": {"prologue": Prologue(affine="batch", activation="relu", sums=True)},
    "gate_per_image": {"prologue": Prologue(affine="image", activation="relu", sums=True)},
    "gate_with_residuals": {
        "prologue": Prologue(affine="batch", residual=True, activation="relu", sums=True),
        "residual": True,
    },
}


def call_of(forward, computes="value", transposed=False, pad_mode=None, state=False, **steps):
    """One of a layer's calls, with these fields of Fusion.

    Args:
        forward: The plain forward convolution. If `transposed`, the layer is its backward-data.
        computes: "value", "input_gradient" or "weight_gradient".
        pad_mode: For all axes, but the first if there is a state or there are segments.
    """
    if computes == "weight_gradient":
        operation, place = Operation.BACKWARD_WEIGHT, "rhs" if transposed else "lhs"
    else:
        to_x = (computes == "value") == transposed
        operation = Operation.BACKWARD_DATA if to_x else Operation.FORWARD
        place = "lhs" if computes == "value" else "result"
    call = forward.with_operation(operation).replace(result_dtype=forward.result_dtype)
    if pad_mode:
        first = "constant" if state or steps.get("segments") else pad_mode
        steps["pad_modes"] = (first, *[pad_mode] * (call.params.dimensionality - 1))
    if state:
        steps["state_frames"] = boundary.reach(call.with_steps(input=place, segments=True))[0][0]
    return call.with_steps(input=place, **steps)


def operands_of(call, exact=True, seed=0):
    operands = call.named((integer_operands if exact else random_operands)(call, seed))
    if "segments" in operands:
        starts = np.random.default_rng(seed).random(operands["segments"].shape) < 0.2
        starts[:, 0] = False
        operands["segments"] = starts.cumsum(1).astype(np.float32)
    return list(operands.values())


def fused_tensors(lowered):
    """For each of our calls in a program, the attribute that says which tensors it has."""
    return [int(bits) for bits in re.findall(r"\btensors = (\d+)", lowered.as_text())]


def run_fused(call, operands, implementation, tiling=None, apart=False):
    """The results, by name. Unless `apart`, it fails if a kernel does not do every step."""
    f = functools.partial(run, call, implementation=implementation, tiling=tiling)
    if not apart and not call.fusion.is_basic:
        lowered = jax.jit(f).lower(*operands)
        assert fused_tensors(lowered) == [call.steps()["tensors"]], f"{call} was not fused"
        others = set(re.findall(r"stablehlo\.(\w+)", lowered.as_text()))
        assert others <= {"custom_call", "reshape"}, f"{call} runs {others} apart"
    results = jax.tree.leaves(run_only(implementation, f, *operands))
    return {t.name: one for t, one in zip(call.result_tensors, results, strict=True)}


def check_steps(
    call, implementation, tiling=None, *, exact=True, poison=False, apart=False, seed=0
):
    """On small integers, or else on random data and within the roundings of the type."""
    operands = operands_of(call, exact, seed)
    if poison:
        operands[0] = poisoned(operands[0])
    got = run_fused(call, operands, implementation, tiling, apart)
    for name, want in references(call, *operands).items():
        context = f"{name} of {call}, tiling={tiling}"
        if exact and name not in ("mean", "variance"):
            assert_same(got[name], want, context)
            continue
        is_tf32 = call.lhs_dtype == FLOAT32 and implementation in ("cuda", "simulator")
        digits = {"bfloat16": 7, "float16": 10, "float32": 9 if is_tf32 else 18}
        tolerance = 2.0 ** -(18 if exact else digits[call.lhs_dtype.name])
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        found, want = (np.where(np.isfinite(a), a, np.nan) for a in (got[name].astype(float), want))
        np.testing.assert_allclose(found, want, tolerance, tolerance * largest, err_msg=context)
