"""The probes in the simulator: against a GPU's record, and against the manuals."""

import json
import lzma
import math
from fractions import Fraction
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import probes_matrix
import probes_scalar
import pytest
from cuda_api import DriverError
from probe import PROBES, RECORD
from probes_tma import UNTOUCHED

RESULTS = json.loads(lzma.decompress(Path(__file__).with_name(RECORD).read_bytes()))["results"]


# The probes that the simulator refuses, and what its `refuse_unconfirmed` calls name.
UNCONFIRMED = {
    "im2col_inner_step": "an element stride on the channels of an im2col map",
    "im2col_strides_descend": "an im2col map whose strides descend",
    "store_strides_descend": "a store through a map whose strides descend",
    "store_tf32": "a store through a tf32 map",
    "tiled_strides_descend": "a load through a map whose strides descend",
}


@pytest.mark.parametrize("name", RESULTS)
def test_the_simulator_gives_the_bits_that_a_gpu_gave(name, simulator, driver):
    simulator.configure(unconfirmed=name in UNCONFIRMED)  # The record then judges the guess.
    result = RESULTS[name]
    if isinstance(result, str):
        with pytest.raises(DriverError, match="in kernel test"):
            PROBES[name](driver)
    else:
        np.testing.assert_array_equal(PROBES[name](driver).ravel(), result)


def test_every_probe_that_no_gpu_has_run_is_ready_for_one(simulator, driver):
    simulator.configure(unconfirmed=True)
    for name in PROBES.keys() - RESULTS.keys():
        assert PROBES[name](driver).size


@pytest.mark.parametrize("name", sorted(PROBES.keys() - RESULTS.keys() | UNCONFIRMED.keys()))
def test_the_simulator_refuses_just_what_the_record_leaves_open(name, driver):
    assert name in UNCONFIRMED, "no GPU has run this: call refuse_unconfirmed, and list it above"
    use = UNCONFIRMED[name]
    assert name not in RESULTS, (
        f'the record now holds {name}: in ffi/simulator, remove refuse_unconfirmed("{use}"), or '
        "make it a fault if the GPU faulted; then take it out of UNCONFIRMED"
    )
    with pytest.raises(DriverError, match=f"no GPU has confirmed what happens with {use}"):
        PROBES[name](driver)


def test_a_swizzle_follows_the_address_and_not_the_tile(driver):
    first_row = PROBES["tiled_swizzle_128_shift_384"](driver)[192:256]
    np.testing.assert_array_equal(first_row[::8] // 8, np.arange(8) ^ 3)


def test_a_store_overwrites_the_rest_of_a_ragged_chunk(driver):
    written = PROBES["store_ragged_chunk"](driver)[:160].reshape(5, 32) != UNTOUCHED
    np.testing.assert_array_equal(written.sum(axis=1), [0, 16, 16, 16, 0])  # Rows have 11 elements.


def test_a_tf32_map_rounds_to_nearest_even(driver):
    rounded = PROBES["tf32_rounding"](driver)[:32].view(np.uint32)
    steps = (rounded - 0x3F800000) / 0x2000
    np.testing.assert_array_equal(steps, [0, 0, 0, 0, 1, 1, 0, 1, 1, 1, 1, 2, 2, 2, 1, 2])


def exponent(value, lowest):
    return max(math.frexp(value)[1] - 1, lowest)


def truncated_sum(a, b, c, lowest, bits):
    """One block of a tensor core's sum, in exact arithmetic."""
    pairs = [(x, y) for x, y in zip(a, b, strict=True) if x and y]
    exponents = [exponent(x, lowest) + exponent(y, lowest) for x, y in pairs]
    unit = Fraction(2) ** (max([*exponents, exponent(c, -126) if c else -999]) - bits)
    total = unit * sum(int(Fraction(term) / unit) for term in [c, *(x * y for x, y in pairs)])
    unit = Fraction(2) ** (exponent(total, -126) - 23)
    return float(int(total / unit) * unit)


@pytest.mark.parametrize("kind", ["uniform", "wide", "positive", "sparse", "tiny"])
@pytest.mark.parametrize(("dtype", "architecture"), [("f16", 90), ("bf16", 80), ("tf32", 90)])
def test_tensor_cores_truncate(dtype, architecture, kind, simulator, driver):
    simulator.configure(architecture)
    depth, lowest = (8 if dtype == "tf32" else 16), (-14 if dtype == "f16" else -126)
    block, bits = (depth, 25) if architecture == 90 else (depth // 2, 24)
    a, b, c = probes_matrix.operands(dtype, kind, depth)
    got = probes_matrix.mma(driver, a, b, c, dtype)
    if dtype == "tf32":
        a, b = ((x.view(np.uint32) >> 13 << 13).view(np.float32) for x in (a, b))
    a, b = ((x.view(jnp.bfloat16) if dtype == "bf16" else x).astype(float).tolist() for x in (a, b))
    for row, column in np.ndindex(24, 8):
        want = float(c[row, column])
        for k in range(0, depth, block):
            want = truncated_sum(a[row][k:][:block], b[column][k:][:block], want, lowest, bits)
        assert got[row, column] == want


def pair(dtype):
    def function(a, b, _):
        return np.stack([b, a], axis=1).astype(dtype).view(np.uint32)[:, 0]

    return function


NUMPY = {
    "add.f32": ("f4", lambda a, b, _: a + b),
    "div.rn.f32": ("f4", lambda a, b, _: a / b),
    "sqrt.rn.f32": ("f4", lambda a, *_: np.sqrt(a)),
    "cvt.rmi.f32.f32": ("f4", lambda a, *_: np.floor(a)),
    "cvt.rn.f32.s32": ("i4", lambda a, *_: a.astype("f4")),
    "cvt.rn.bf16x2.f32": ("f4", pair(jnp.bfloat16)),
    "cvt.rn.f16x2.f32": ("f4", pair(np.float16)),
    "cvt.f32.f16": ("u4", lambda a, *_: a.astype("u2").view("f2").astype("f4")),
    "mad.hi.s32": ("i4", lambda a, b, c: (a.astype("i8") * b >> 32).astype("i4") + c),
    "shr.s32": ("i4", lambda a, b, _: a >> np.minimum(b.view("u4"), 31).astype("i4")),
    "lop3.b32": ("u4", lambda a, b, c: c & b | ~c & a),
}


@pytest.mark.parametrize("name", NUMPY)
def test_ordinary_instructions_agree_with_numpy(name, driver):
    dtype, function = NUMPY[name]
    with np.errstate(all="ignore"):
        want = function(*probes_scalar.operands().view(dtype).T)
    got = PROBES[f"scalar_{name}"](driver)
    view = {"cvt.rn.bf16x2.f32": jnp.bfloat16, "cvt.rn.f16x2.f32": "f2"}.get(name, want.dtype)
    np.testing.assert_array_equal(
        got.view(view).astype(float), want.copy().view(view).astype(float)
    )
