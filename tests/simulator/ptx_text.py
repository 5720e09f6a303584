"""Pieces of PTX for small test kernels, which therefore need no compiler."""

MAP = ".align 64 .b8 map[128]"


def kernel(body, *parameters, target="sm_90a", directives=""):
    """Wraps `body` as the kernel `test`.

    A parameter is MAP or the name of a 64-bit value, which becomes a register of that name. The
    body also has %thread, %warp, %first (thread 0), %tile (1024-aligned dynamic shared memory), and
    the scratch registers %p<8>, %h<8>, %r<64>, %f<64> and %d<16>.
    """
    declared = ", ".join(f".param {p}" if p == MAP else f".param .u64 {p}" for p in parameters)
    loads = [
        ".reg .b64 %map; mov.b64 %map, map; cvta.param.u64 %map, %map;"
        if name == MAP
        else f".reg .b64 %{name}; ld.param.u64 %{name}, [{name}];"
        for name in parameters
    ]
    return f""".version 8.4
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 memory[];
.visible .entry test({declared}) {directives}
{{
.reg .pred %p<8>, %first; .reg .b16 %h<8>; .reg .b32 %r<64>, %thread, %warp, %tile;
.reg .f32 %f<64>; .reg .b64 %d<16>;
{" ".join(loads)}
mov.u32 %thread, %tid.x; shr.u32 %warp, %thread, 5; setp.eq.u32 %first, %thread, 0;
mov.u32 %tile, memory;
{body}
ret;
}}
"""


def registers(prefix, count, first=0):
    return "{" + ", ".join(f"%{prefix}{first + i}" for i in range(count)) + "}"


def copy_words(count, *, to=None, source=None):
    """The block copies words from %tile `to` a pointer, or from the pointer `source` to %tile."""
    move = (
        "ld.shared.b32 word, [near]; st.global.b32 [far], word;"
        if to
        else "ld.global.b32 word, [far]; st.shared.b32 [near], word;"
    )
    return f"""{{ .reg .b32 i, near, word, threads; .reg .b64 far; .reg .pred done;
mov.u32 i, %thread; mov.u32 threads, %ntid.x;
COPY: setp.ge.u32 done, i, {count}; @done bra COPIED;
mad.lo.u32 near, i, 4, %tile; mad.wide.u32 far, i, 4, {to or source};
{move}
add.u32 i, i, threads; bra COPY;
COPIED: }}"""


def per_thread(prefix, count, *, to=None, source=None, first=0):
    """Each thread stores, or loads, `count` registers as its own row of an array."""
    moves = [
        f"st.global.b32 [row+{4 * i}], %{prefix}{first + i};"
        if to
        else f"ld.global.b32 %{prefix}{first + i}, [row+{4 * i}];"
        for i in range(count)
    ]
    start = f"mad.wide.u32 row, %thread, {4 * count}, {to or source};"
    return "{ .reg .b64 row; " + "\n".join([start, *moves]) + " }"


def wait(barrier, parity=0):
    return f"""{{ .reg .pred open;
WAIT: mbarrier.try_wait.parity.shared::cta.b64 open, [{barrier}], {parity}; @!open bra WAIT; }}"""
