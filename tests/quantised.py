"""Quantised calls: makes them and their data, and holds every result to the reference."""

import jax.numpy as jnp
import numpy as np
from fused import run_fused
from harness import FLOAT32, assert_same

from jaxconv import Operation
from jaxconv._core.fusion import Requantise
from jaxconv._tuning.quantised_trials import quantised_operands
from jaxconv._tuning.reference import references

INT32, BFLOAT16 = map(jnp.dtype, ("int32", "bfloat16"))
FP8 = ("float8_e4m3fn", "float8_e5m2")

_SCALED = {"scale": "image", "bias_dtype": FLOAT32}
# What follows the sums: the arguments of `quantised`.
EPILOGUES = {
    "float32": {"result": "float32"},
    "scale": {"result": "float16", "scale": "batch"},
    "image_scale": {"result": "bfloat16", **_SCALED, "residual": True, "activation": "relu"},
    "late_residual": {**_SCALED, "residual": True, "activation": "relu", "residual_is_late": True},
    "requantise": {**_SCALED, "activation": "relu", "requantise": Requantise(quantum="batch")},
    "kept_output": {
        "scale": "batch",
        "residual": True,
        "requantise": Requantise(quantum="image", output_dtype=BFLOAT16, keeps=True),
    },
}


def quantised(forward, dtype="int8", result="float32", transposed=False, lhs=None, **steps):
    """A layer of that geometry in 8 bits. `lhs` is the input's type, if the call quantises it."""
    call = forward.with_operation(Operation.BACKWARD_DATA) if transposed else forward
    return call.with_steps(**steps).replace(
        lhs_dtype=jnp.dtype(lhs or dtype),
        rhs_dtype=jnp.dtype(dtype),
        result_dtype=jnp.dtype(dtype if steps.get("requantise") else result),
    )


def check_quantised(call, implementation, tiling=None, *, apart=False, seed=0, operands=None):
    """Every bit of every result. Unless `apart`, one kernel must do all the steps."""
    operands = operands or quantised_operands(call, seed)
    got = run_fused(call, operands, implementation, tiling, apart)
    for name, want in references(call, *operands).items():
        wrapped = want.astype(np.int64) if got[name].dtype == INT32 else want
        assert_same(got[name], wrapped, f"{name} of {call}, tiling={tiling}")
