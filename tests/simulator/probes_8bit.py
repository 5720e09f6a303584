"""Probes of what 8-bit layers use: tensor cores, conversions and tensor maps."""

from functools import partial

import numpy as np
import probes_matrix
import probes_scalar
import probes_tma
from cuda_api import UINT8
from probes_matrix import descriptor, plain_tile
from ptx_text import copy_words, kernel, per_thread, registers

# Of each format: its bits of fraction, the byte of one, and that of its largest number.
FP8 = {"e4m3": (3, 0x38, 0x7E), "e5m2": (2, 0x3C, 0x7B)}


def wgmma(driver, a, b, c, dtype, times=1):
    """Adds the product of 64 and 8 rows of 32 bytes to `c`, so many times."""
    sums = registers("r", 4)
    types, scales = ("s32.s8.s8", "") if dtype == "s8" else (f"f32.{dtype}.{dtype}", ", 1, 1")
    multiply = f"wgmma.mma_async.sync.aligned.m64n8k32.{types} {sums}, %a, %b, 1{scales};"
    memory = np.concatenate([plain_tile(a), plain_tile(b)])
    ptx = kernel(
        f"""{copy_words(memory.nbytes // 4, source="%data")}
        {per_thread("r", 4, source="%sums")}
        bfe.u32 %r4, %tile, 4, 14; cvt.u64.u32 %d0, %r4; add.u64 %a, %a, %d0; add.u64 %b, %b, %d0;
        fence.proxy.async; bar.sync 0;
        wgmma.fence.sync.aligned;
        {multiply * times}
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {per_thread("r", 4, to="%sums")}""",
        *("data", "fragments", "sums", "a", "b"),
    )
    tiles = descriptor(0, 128, 256), descriptor(a.nbytes, 128, 256)
    return probes_matrix.run(driver, ptx, memory, a, c, *tiles).view(np.uint32)


def mma(driver, a, b, c):
    """Each of four warps multiplies its 16 rows of `a` by the 8 rows of `b`."""
    per_lane = b.view(np.uint32).reshape(8, 2, 4).transpose(0, 2, 1).ravel()
    sums = registers("r", 4, 8)
    ptx = kernel(
        f"""{per_thread("r", 4, source="%fragments")}
        {per_thread("r", 2, source="%data", first=4)}
        {per_thread("r", 4, source="%sums", first=8)}
        mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32
            {sums}, {registers("r", 4)}, {registers("r", 2, 4)}, {sums};
        {per_thread("r", 4, to="%sums", first=8)}""",
        *("data", "fragments", "sums"),
        target="sm_80",
    )
    return probes_matrix.run(driver, ptx, np.tile(per_lane, 4), a, c).view(np.uint32)


def int8_operands():
    """Some of the sums wrap."""
    random = np.random.RandomState(0)
    a, b = (random.randint(-128, 128, (n, 32)).astype(np.int8) for n in (64, 8))
    a[0] = b[0] = -128
    return a, b, random.choice([0, 1 << 24, 2**31 - 1, -(2**31)], (64, 8)).astype(np.int32)


def fp8_operands(dtype, kind):
    """The bytes of A and B, and float32 sums."""
    random, (fraction, one, largest) = np.random.RandomState(0), FP8[dtype]
    near_one = (one - (2 << fraction), one + (1 << fraction))
    ranges = {"wide": (0, largest), "tiny": (0, 2 << fraction), "special": (0, 127)}

    def draw(rows):
        low, high = ranges.get(kind, near_one)
        magnitudes = random.randint(low, high + 1, (rows, 32))
        magnitudes *= random.rand(rows, 32) < (0.3 if kind in ("sparse", "special") else 1)
        signs = random.randint(0, 1 if kind == "positive" else 2, (rows, 32))
        return (magnitudes | signs << 7).astype(np.uint8)

    sizes = {"large_sums": random.randint(4, 20, (64, 8)), "tiny": -20}
    c = random.uniform(-2, 2, (64, 8)) * 2.0 ** sizes.get(kind, 0) * (random.rand(64, 8) < 0.8)
    return draw(64), draw(8), c.astype(np.float32)


def fp8_sum(driver, dtype, kind, times=1):
    return wgmma(driver, *fp8_operands(dtype, kind), dtype, times)


def fp8_last_bit(driver):
    """Row r adds the term 2^-(r % 16) to a one, which from row 32 on is in the sums and not a term.
    In odd sixteens the small term is negative. So the result says which bits are kept."""
    fraction, one, _ = FP8["e5m2"]
    rows = np.arange(64)
    a, b = np.zeros((64, 32), np.uint8), np.zeros((8, 32), np.uint8)
    b[:, 0], b[:, 31], a[:32, 0] = one, one - (4 << fraction), one
    a[:, 31] = one - ((rows % 16 - 4) << fraction) | rows // 16 % 2 << 7
    return wgmma(driver, a, b, np.repeat(rows[:, None] >= 32, 8, 1).astype(np.float32), "e5m2")


_TO_BYTES = "cvt.rn.satfinite.{}x2.f32 %h2, %r0, %r1; cvt.u32.u16 %r3, %h2;"
# Small integers times 1/16 have ties, and with the awkward operands reach past each type's range.
_SPREAD = "cvt.rn.f32.u32 %r1, %thread; fma.rn.f32 %r1, %r1, 0f3d800000, 0fc0000000;"
STATEMENTS = {
    "dp4a": "dp4a.s32.s32 %r3, %r0, %r1, %r2;",
    "cvt.pack": "cvt.pack.sat.s8.s32.b32 %r3, %r0, %r1, %r2;",
    "cvt.rni.s32.f32": "cvt.rni.s32.f32 %r3, %r0;",
    **{f"cvt.{name}x2": _SPREAD + _TO_BYTES.format(name) for name in FP8},
}

_BYTES = {"data": (np.arange(6400) % 251 + 1).astype(np.uint8), "dtype": UINT8}
FP8_KINDS = ("uniform", "positive", "wide", "sparse", "tiny", "large_sums", "special")

PROBES = {
    "wgmma_s8": lambda driver: wgmma(driver, *int8_operands(), "s8"),
    "mma_s8": lambda driver: mma(driver, *int8_operands()),
    "fp8_last_bit": fp8_last_bit,
    **{
        f"rounding_wgmma_{dtype}_{kind}": partial(fp8_sum, dtype=dtype, kind=kind)
        for dtype in FP8
        for kind in FP8_KINDS
    },
    **{
        f"rounding_wgmma_e4m3_{times}_times": partial(
            fp8_sum, dtype="e4m3", kind="positive", times=times
        )
        for times in (4, 144)
    },
    **{
        f"scalar_{name}": partial(probes_scalar.evaluate, statement=text)
        for name, text in STATEMENTS.items()
    },
    "tiled_bytes": partial(
        probes_tma.load, sizes=(48, 9), box=(128, 16), start=(16, -1), swizzle=128, **_BYTES
    ),
    "im2col_bytes": probes_tma.im2col(
        *((5, 4), (-1, -1), (-1, -1), (128, 1, 0, 0), (1, 2)),
        **{"channels": 160, "box": (128, 24), "swizzle": 128, **_BYTES},
    ),
}
