"""Probes of ordinary instructions, on awkward operands. Each lane gets three."""

from functools import partial

import numpy as np
from ptx_text import kernel, per_thread

_AWKWARD = """0 1 2 7 1f 20 21 ff 7fff 8000 ffff 7fffffff 80000000 ffffffff fffffff9 3f800000
bfc00000 40200000 3f808000 3f818000 3f801000 3f803000 7f800000 ff800000 7fc00000 7f7fffff 00400000
477ff000 33000001 4f000000 cf000001 12345678"""

# They read %r0 to %r2, or %h0 and %h1, or %d0 and %d1, and write %r3.
_TERNARY = """mad.lo.s32 mad.hi.u32 mad.hi.s32 prmt.b32 shf.l.wrap.b32 shf.r.clamp.b32 fma.rn.f32
fma.rn.f16x2 fma.rn.bf16x2 fma.rn.relu.bf16x2"""
_BINARY = """sub.s32 mul.hi.s32 mul.hi.u32 div.s32 div.u32 rem.s32 rem.u32 min.s32 max.u32 shl.b32
shr.s32 shr.u32 add.f32 sub.f32 mul.f32 mul.ftz.f32 add.sat.f32 div.rn.f32 min.f32 max.f32
max.NaN.f32 add.f16x2 mul.bf16x2 max.bf16x2 cvt.rn.bf16x2.f32 cvt.rn.f16x2.f32
cvt.rn.relu.bf16x2.f32"""
_UNARY = """abs.s32 neg.s32 popc.b32 clz.b32 brev.b32 bfind.u32 bfind.shiftamt.s32 cvt.s32.s8
cvt.u32.u16 cvt.rna.tf32.f32 cvt.rn.tf32.f32 cvt.rzi.s32.f32 cvt.rni.u32.f32 cvt.rmi.f32.f32
cvt.rn.f32.s32 cvt.rz.f32.u32 cvt.sat.f32.f32 rcp.rn.f32 sqrt.rn.f32"""
_WIDE = "add.s64 mul.lo.s64 mul.hi.u64 mul.hi.s64 div.s64 rem.u64 min.s64"
_NARROW = "add.s16 mul.hi.s16 mul.lo.u16 div.s16 max.s16 min.u16"
_FOLD = "mov.b64 {%r4, %r5}, %d2; mad.lo.u32 %r3, %r5, 3, %r4;"
_COMPARISONS = "lt.s32 hs.u32 ne.f32 neu.f32 ge.f32 ltu.f32 nan.f32"
_SMALL = "and.b32 %r1, %r1, 63; and.b32 %r2, %r2, 63;"

STATEMENTS = {
    **{name: f"{name} %r3, %r0, %r1, %r2;" for name in _TERNARY.split()},
    **{name: f"{name} %r3, %r0, %r1;" for name in _BINARY.split()},
    **{name: f"{name} %r3, %r0;" for name in _UNARY.split()},
    **{name: f"{name} %d2, %d0, %d1; {_FOLD}" for name in _WIDE.split()},
    **{name: f"{name} %h2, %h0, %h1; cvt.u32.u16 %r3, %h2;" for name in _NARROW.split()},
    **{
        f"setp.{name}": f"setp.{name} %p0, %r0, %r1; selp.u32 %r3, 1, 0, %p0;"
        for name in _COMPARISONS.split()
    },
    **{
        f"shfl.{mode}": f"shfl.sync.{mode}.b32 %r3, %r0, %r1, {bounds}, -1;"
        for mode, bounds in (("up", 0x1800), ("down", 0x101F), ("bfly", 31), ("idx", 0x181F))
    },
    "mad.wide.s32": f"mad.wide.s32 %d2, %r0, %r1, %d1; {_FOLD}",
    "shr.s64": f"shr.s64 %d2, %d0, %r1; {_FOLD}",
    "shl.b64": f"shl.b64 %d2, %d0, %r1; {_FOLD}",
    "mul.wide.s16": "mul.wide.s16 %r3, %h0, %h1;",
    "bfe.s32": f"{_SMALL} bfe.s32 %r3, %r0, %r1, %r2;",
    "bfe.u32": f"{_SMALL} bfe.u32 %r3, %r0, %r1, %r2;",
    "bfi.b32": f"{_SMALL} bfi.b32 %r3, %r0, 0x5a5a5a5a, %r1, %r2;",
    "lop3.b32": "lop3.b32 %r3, %r0, %r1, %r2, 0xd8;",
    "decimal_literal": "add.f32 %r3, %r0, -1.5;",
    "cvt.f32.f16": "cvt.f32.f16 %r3, %h0;",
    "vote.ballot": "setp.lt.s32 %p0, %r0, %r1; vote.sync.ballot.b32 %r3, !%p0, -1;",
    "redux.min": "redux.sync.min.s32 %r3, %r0, -1;",
    "movmatrix": "movmatrix.sync.aligned.m8n8.trans.b16 %r3, %r0;",
    **{
        f"stmatrix{first}_ldmatrix{second}": f"""bar.sync 0; mad.lo.u32 %r4, %thread, 16, %tile;
            stmatrix.sync.aligned.m8n8.x2{first}.shared.b16 [%r4], {{%r0, %r1}}; bar.sync 0;
            xor.b32 %r4, %r4, 0x90;
            ldmatrix.sync.aligned.m8n8.x1{second}.shared.b16 {{%r3}}, [%r4];"""
        for first, second in (("", ".trans"), (".trans", ""))
    },
}


def operands():
    awkward = np.array([int(word, 16) for word in _AWKWARD.split()], np.uint32)
    triples = np.random.RandomState(0).choice(awkward, (128, 3))
    triples[:32, 0] = awkward
    return triples


def evaluate(driver, statement):
    ptx = kernel(
        f"""{per_thread("r", 3, source="%operands")}
        cvt.u16.u32 %h0, %r0; cvt.u16.u32 %h1, %r1;
        mov.b64 %d0, {{%r0, %r2}}; mov.b64 %d1, {{%r1, %r0}};
        {statement}
        {per_thread("r", 1, to="%out", first=3)}""",
        *("operands", "out"),
    )
    out = driver.upload(np.zeros(128, np.uint32))
    driver.launch(ptx, driver.upload(operands()), out, block=128, shared=2048)
    return out.read()


PROBES = {f"scalar_{name}": partial(evaluate, statement=text) for name, text in STATEMENTS.items()}
