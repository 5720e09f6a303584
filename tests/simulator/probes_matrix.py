"""Probes of the tensor cores: where wgmma finds its operands, and how sums are rounded."""

from functools import partial

import numpy as np
from ptx_text import copy_words, kernel, per_thread, registers

OPERAND_BYTES = 32768
FIRST_NORMAL = 0x0400  # In float16.


def descriptor(start, leading, stride, span=0, base_offset=0):
    mode = (0, 128, 64, 32).index(span)
    return start >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | base_offset << 49 | mode << 62


def plain_tile(matrix):
    """Rows of 32 bytes, in the order that descriptor(start, 128, 256) reads."""
    chunks = np.ascontiguousarray(matrix).view(np.uint8).reshape(-1, 8, 2, 16)
    return chunks.transpose(0, 2, 1, 3).ravel()


def to_fragments(words):
    """The registers of each thread, for a matrix with 16 rows to a warp and 4 words to a step."""
    rows, width = words.shape
    steps = words.reshape(rows // 16, 2, 8, width // 4, 4)
    return np.ascontiguousarray(steps.transpose(0, 2, 4, 3, 1)).reshape(2 * rows, -1)


def from_fragments(fragments):
    threads = len(fragments)
    steps = fragments.reshape(threads // 32, 8, 4, -1, 2).transpose(0, 4, 1, 3, 2)
    return np.ascontiguousarray(steps).reshape(threads // 2, -1)


def run(driver, ptx, memory, a, c, *descriptors):
    # An accumulator's step is two floats where an operand's is one word.
    sums = driver.upload(to_fragments(c.view(np.uint64)))
    inputs = driver.upload(memory), driver.upload(to_fragments(a.view(np.uint32)))
    driver.launch(
        ptx, *inputs, sums, *map(np.uint64, descriptors), block=2 * len(c), shared=memory.nbytes
    )
    return from_fragments(sums.read()).view(np.float32)


def wgmma(driver, memory, a, b, c, dtype="f16", transposed=(0, 0), scales="1, 1"):
    """`b` is a descriptor of `memory`. So is `a`, or else it is a matrix for the registers."""
    columns, in_registers = c.shape[1], isinstance(a, np.ndarray)
    flags = "" if dtype == "tf32" else "".join(f", {t}" for t in transposed[in_registers:])
    shape = f"m64n{columns}k{8 if dtype == 'tf32' else 16}"
    ptx = kernel(
        f"""{copy_words(memory.nbytes // 4, source="%data")}
        {per_thread("r", 4, source="%fragments")}
        {per_thread("f", columns // 2, source="%sums")}
        bfe.u32 %r4, %tile, 4, 14; cvt.u64.u32 %d0, %r4; add.u64 %a, %a, %d0; add.u64 %b, %b, %d0;
        fence.proxy.async; bar.sync 0;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.{shape}.f32.{dtype}.{dtype} {registers("f", columns // 2)},
            {registers("r", 4) if in_registers else "%a"}, %b, 1, {scales}{flags};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {per_thread("f", columns // 2, to="%sums")}""",
        *("data", "fragments", "sums", "a", "b"),
    )
    fragments = a if in_registers else np.zeros((64, 8), np.uint32)
    return run(driver, ptx, memory, fragments, c, 0 if in_registers else a, b)


def mma(driver, a, b, c, dtype):
    """Each of four warps multiplies its 16 rows of `a` by the 8 rows of `b`."""
    halves = a[0].nbytes // 16
    per_lane = b.view(np.uint32).reshape(8, halves, 4).transpose(0, 2, 1).ravel()
    sums = registers("f", 4)
    ptx = kernel(
        f"""{per_thread("r", 2 * halves, source="%fragments")}
        {per_thread("r", halves, source="%data", first=4)}
        {per_thread("f", 4, source="%sums")}
        mma.sync.aligned.m16n8k{a.shape[1]}.row.col.f32.{dtype}.{dtype}.f32
            {sums}, {registers("r", 2 * halves)}, {registers("r", halves, 4)}, {sums};
        {per_thread("f", 4, to="%sums")}""",
        *("data", "fragments", "sums"),
        target="sm_80",
    )
    return run(driver, ptx, np.tile(per_lane, 4), a, c)


def addresses(driver, operand, transposed, **layout):
    """The index in shared memory of each element of a 64 x 16 operand, found with an identity."""
    numbered = np.arange(OPERAND_BYTES // 2, dtype=np.uint16) + FIRST_NORMAL
    identity = np.eye(64, 16, dtype=np.float16)
    memory = np.concatenate([numbered.view(np.uint8), plain_tile(identity)])
    probed, other = descriptor(**layout), descriptor(OPERAND_BYTES, 128, 256)
    zeros = np.zeros((64, 64), np.float32)
    if operand == "a":
        found = wgmma(driver, memory, probed, other, zeros, transposed=(transposed, 0))
    else:
        found = wgmma(driver, memory, other, probed, zeros, transposed=(0, transposed)).T
    return found[:, :16].astype(np.float16).view(np.uint16) - FIRST_NORMAL


def _layouts():
    """Names give the start, the leading and the stride offsets, and the base offset."""
    for transposed, major in enumerate(("k", "mn")):
        plain = [(0, 0, 128, 256, 0), (0, 48, 1040, 160, 0), (0, 16, 16, 16, 0)]
        swizzled = [
            (span, *rest)
            for span in (32, 64, 128)
            for rest in (
                (0, 16 * span, 8 * span, 0),
                (span, 16 * span, 8 * span, 0),
                (3 * span, span, 10 * span, 0),
                (13 * span + (span - 32) * (not transposed), 19 * span, 9 * span, 0),
                (5 * span, 0, 0, 0),
                (2 * span + 16, 16 * span + 16, 8 * span + 32, 0),
                (384, 16 * span, 8 * span, 3),
                (0, 16 * span, 10 * span, 5),
            )
        ]
        for layout in plain + swizzled:
            fields = zip(("span", "start", "leading", "stride", "base_offset"), layout, strict=True)
            options = {"transposed": transposed, **dict(fields)}
            for operand in "ab":
                name = "_".join(map(str, ("wgmma", operand, major, *layout)))
                yield name, partial(addresses, operand=operand, **options)


def _values(random, shape, kind, dtype):
    """float32 values of a kind, within the range of `dtype`."""
    low, high = (-24, 14) if dtype == "f16" else (-135, 126)
    exponents = {"wide": (-12, 12), "tiny": (low // 2 - 6, low // 2 + 6), "extreme": (low, high)}
    values = random.uniform(-2, 2, shape) * 2.0 ** random.randint(
        *exponents.get(kind, (0, 1)), shape
    )
    if kind == "positive":
        values = 2 - abs(values) / 64
    if kind in ("sparse", "extreme", "special"):
        values *= random.rand(*shape) < 0.3
    if kind == "special":
        rare = random.rand(*shape) < 0.04
        values[rare] = random.choice([np.inf, -np.inf, np.nan, -0.0], rare.sum())
    return values.astype(np.float32)


def _encoded(values, dtype):
    if dtype == "bf16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(np.float16) if dtype == "f16" else values


def operands(dtype, kind, depth):
    random = np.random.RandomState(0)
    a, b = (_encoded(_values(random, (n, depth), kind, dtype), dtype) for n in (64, 8))
    c = _values(random, (64, 8), kind, dtype)
    c[random.rand(64, 8) < (0.9 if kind == "tiny" else 0.2)] = 0
    return a, b, c


def rounding(driver, instruction, dtype, kind, depth):
    a, b, c = operands(dtype, kind, depth)
    if instruction == "mma":
        return mma(driver, a, b, c, dtype).view(np.uint32)
    scales = "-1, 1" if kind == "sparse" else "1, 1"
    found = wgmma(driver, plain_tile(b), a, descriptor(0, 128, 256), c, dtype, scales=scales)
    return found.view(np.uint32)


_SHAPES = [("f16", 16), ("bf16", 16), ("tf32", 8)]
PROBES = {
    **dict(_layouts()),
    **{
        f"rounding_{instruction}_{dtype}_k{depth}_{kind}": partial(
            rounding, instruction=instruction, dtype=dtype, kind=kind, depth=depth
        )
        for instruction, shapes in (("wgmma", _SHAPES), ("mma", [*_SHAPES, ("bf16", 8)]))
        for dtype, depth in shapes
        for kind in ("uniform", "wide", "positive", "sparse", "tiny", "extreme", "special")
    },
}
