"""The probes in the simulator: against a GPU's record, and against the manuals."""

import json
import lzma
import math
from fractions import Fraction
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import probes_8bit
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
# No GPU has run these either, but the manual or MMA-Sim says what they give, and the simulator
# follows. Kernels that rely on them are not the default until a card has checked them.
AWAITED = probes_8bit.PROBES.keys() - RESULTS.keys()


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


@pytest.mark.parametrize(
    "name", sorted(PROBES.keys() - RESULTS.keys() - AWAITED | UNCONFIRMED.keys())
)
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


def truncated_sum(a, b, c, lowest, bits, sum_bits=23):
    """One block of a tensor core's sum, in exact arithmetic."""
    pairs = [(x, y) for x, y in zip(a, b, strict=True) if x and y]
    exponents = [exponent(x, lowest) + exponent(y, lowest) for x, y in pairs]
    unit = Fraction(2) ** (max([*exponents, exponent(c, -126) if c else -999]) - bits)
    total = unit * sum(int(Fraction(term) / unit) for term in [c, *(x * y for x, y in pairs)])
    unit = Fraction(2) ** (exponent(total, -126) - sum_bits)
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


FP8 = {"e4m3": jnp.float8_e4m3fn, "e5m2": jnp.float8_e5m2}


def fp8_values(dtype, kind):
    a, b, c = probes_8bit.fp8_operands(dtype, kind)
    return *(x.view(FP8[dtype]).astype(float) for x in (a, b)), c.astype(float)


@pytest.mark.parametrize("kind", probes_8bit.FP8_KINDS)
@pytest.mark.parametrize("dtype", FP8)
def test_terms_and_sums_of_fp8_keep_13_bits(dtype, kind, driver):
    a, b, c = fp8_values(dtype, kind)
    got = PROBES[f"rounding_wgmma_{dtype}_{kind}"](driver).view(np.float32)
    for row, column in np.ndindex(24, 8):
        with np.errstate(invalid="ignore"):
            want = (a[row] * b[column]).sum()
        if np.isfinite(want):
            lowest = jnp.finfo(FP8[dtype]).minexp
            want = truncated_sum(
                a[row].tolist(), b[column].tolist(), c[row, column], lowest, 13, 13
            )
        np.testing.assert_equal(float(got[row, column]), want)


def test_the_last_bit_of_fp8_shows_in_its_probe(driver):
    small = (PROBES["fp8_last_bit"](driver).view(np.float32)[:, 0] - 1).reshape(4, 16)
    kept = 2.0 ** -np.arange(16) * (np.arange(16) <= 13)
    np.testing.assert_array_equal(small, [kept, -kept] * 2)


def test_a_long_sum_of_fp8_loses_its_small_terms(driver):
    a, b, c = fp8_values("e4m3", "positive")

    def loss(times):
        got = PROBES[f"rounding_wgmma_e4m3_{times}_times"](driver).view(np.float32)
        return np.median(1 - got / (c + times * a @ b.T))

    assert 0 < loss(4) < 2**-9
    assert loss(144) > 2**-5


@pytest.mark.parametrize("instruction", ["wgmma", "mma"])
def test_sums_of_int8_are_exact_and_wrap(instruction, driver):
    a, b, c = (x.astype(np.int64) for x in probes_8bit.int8_operands())
    want = c + a @ b.T
    assert (want != want.astype(np.int32)).any()
    np.testing.assert_array_equal(PROBES[f"{instruction}_s8"](driver), want.astype(np.uint32))


@pytest.mark.parametrize("dtype", FP8)
def test_a_conversion_to_fp8_rounds_to_nearest_even_and_saturates(dtype, driver):
    largest = float(jnp.finfo(FP8[dtype]).max)
    pairs = np.stack([np.arange(128) / 16 - 2, probes_scalar.operands()[:, 0].view("f4")], 1)
    got = PROBES[f"scalar_cvt.{dtype}x2"](driver).astype(np.uint16).view(FP8[dtype])
    want = pairs.clip(-largest, largest).astype(FP8[dtype]).ravel()
    np.testing.assert_array_equal(got.astype(float), want.astype(float))


def bytes_of(words):
    return words.copy().view("i1").reshape(-1, 4).astype("i4")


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
    "dp4a": ("i4", lambda a, b, c: (bytes_of(a) * bytes_of(b)).sum(1, "i4") + c),
    "cvt.pack": (
        "i4",
        lambda a, b, c: c << 16 | (a.clip(-128, 127) & 255) << 8 | b.clip(-128, 127) & 255,
    ),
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
