"""Probes of TMA. Elements are numbered from 1, so a result shows where each came from."""

import math
from functools import partial

import numpy as np
from cuda_api import FLOAT32, TFLOAT32, DriverError
from ptx_text import MAP, copy_words, kernel, per_thread, registers

TILE_BYTES = 4096
UNTOUCHED = 0xEEEE


def _coordinates(rank):
    loads = [f"ld.global.b32 %r{i}, [%place+{4 * i}];" for i in range(9)]
    loads += [f"cvt.u16.u32 %h{i}, %r{5 + i};" for i in range(3)]
    return "\n".join([*loads, "add.u32 %r8, %r8, %tile;"]), f"[%map, {registers('r', rank)}]"


def _place(start, offsets, shift):
    place = np.zeros(10, np.int32)
    place[: len(start)], place[5 : 5 + len(offsets)], place[8] = start, offsets, shift
    return place


def _load_kernel(rank, im2col):
    setup, tensor = _coordinates(rank)
    barrier = f"[%tile+{TILE_BYTES}]"
    mode, offsets = (".im2col", ", " + registers("h", rank - 2)) if im2col else ("", "")
    # The wait is bounded, so that a wrong guess at the byte count cannot hang a GPU.
    return kernel(
        f"""{setup}
        ld.global.b32 %r9, [%place+36];
        {copy_words(TILE_BYTES // 4, source="%out")}
        @%first mbarrier.init.shared.b64 {barrier}, 1;
        fence.proxy.async; bar.sync 0;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, {barrier}, %r9;
        @%first
        cp.async.bulk.tensor.{rank}d.shared::cluster.global{mode}.mbarrier::complete_tx::bytes
            [%r8], {tensor}, {barrier}{offsets};
        mov.u32 %r10, 0;
        POLL: mbarrier.test_wait.parity.shared.b64 %p0, {barrier}, 0;
        add.u32 %r10, %r10, 1; setp.lt.and.u32 %p1, %r10, 100000, !%p0; @%p1 bra POLL;
        selp.u32 %r11, 1, 0, %p0;
        {per_thread("r", 1, to="%landed", first=11)}
        {copy_words(TILE_BYTES // 4, to="%out")}""",
        *(MAP, "place", "out", "landed"),
    )


def load(driver, sizes, box, start, offsets=(), shift=0, data=None, **options):
    """Shared memory after one load, and last whether the expected bytes completed the mbarrier."""
    data = np.arange(1, math.prod(sizes) + 1, dtype=np.uint16) if data is None else data
    tensor = driver.upload(data)
    tensor_map = driver.tensor_map(tensor.address, sizes, box, **options)
    im2col = "corners" in options
    steps = [1] * len(box) if im2col else [1, *options.get("steps", [1] * len(box))[1:]]
    place = _place(start, offsets, shift)
    place[9] = data.itemsize * math.prod(-(-b // s) for b, s in zip(box, steps, strict=True))
    out = driver.upload(np.full(TILE_BYTES // 2, UNTOUCHED, np.uint16))
    landed = driver.upload(np.zeros(32, np.uint32))
    ptx = _load_kernel(len(sizes), im2col)
    driver.launch(ptx, tensor_map, driver.upload(place), out, landed, shared=TILE_BYTES + 8)
    return np.append(out.read(), landed.read()[0]).astype(np.uint16)


def store(driver, sizes, box, start, base=0, **options):
    """Global memory after one store, to a tensor that begins `base` bytes into it."""
    setup, tensor = _coordinates(len(sizes))
    mode = ".im2col_no_offs" if "corners" in options else ""
    ptx = kernel(
        f"""{setup}
        {copy_words(TILE_BYTES // 4, source="%data")}
        fence.proxy.async; bar.sync 0;
        @%first cp.async.bulk.tensor.{len(sizes)}d.global.shared::cta{mode}.bulk_group
            {tensor}, [%r8];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;""",
        *(MAP, "place", "data"),
    )
    out = driver.upload(np.full(8192, UNTOUCHED, np.uint16))
    tensor_map = driver.tensor_map(out.address + base, sizes, box, **options)
    data = driver.upload(np.arange(1, TILE_BYTES // 2 + 1, dtype=np.uint16))
    place = driver.upload(_place(start, (), 0))
    driver.launch(ptx, tensor_map, place, data, shared=TILE_BYTES)
    return out.read()


def im2col(extents, lower, upper, start, offsets, step=1, images=2, channels=8, **options):
    """Loads 24 pixels of 8 channels. `start` begins with the channel and ends with the image."""
    return partial(
        load,
        sizes=(channels, *extents, images),
        start=start,
        offsets=offsets,
        corners=(lower, upper),
        **{"box": (8, 24), "steps": (1, *[step] * len(extents), 1), **options},
    )


def tf32_rounding(dtype):
    tops = [0x3F800000, 0x3F802000, 0xBF800000, 0xBF802000, 0x3FFFE000, 0x7F7FE000, 0, 0x7F800000]
    tails = [0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF, 0x800, 0x1800]
    data = np.array([top | tail for top in tops for tail in tails], np.uint32)
    return partial(load, sizes=(64,), box=(64,), start=(0,), data=data, dtype=dtype)


def accepts(driver, sizes=(64, 8, 8, 2), box=(64, 4, 4, 1), base=0, **options):
    memory = driver.upload(np.zeros(64, np.uint8))
    try:
        driver.tensor_map(memory.address + base, sizes, box, **options)
    except DriverError:
        return np.array([0])
    return np.array([1])


def _corners(rank, lower, upper, size=300, **options):
    sizes = (64, *[size] * (rank - 2), 2)
    corners = ([lower] * (rank - 2), [upper] * (rank - 2))
    return {"sizes": sizes, "box": (64, 64), "corners": corners, **options}


DESCRIPTORS = {
    "plain": {},
    "base_8": {"base": 8},
    "base_16": {"base": 16},
    "base_16_swizzled": {"base": 16, "swizzle": 128},
    "size_0": {"sizes": (64, 0, 8, 2), "strides": (128, 1024, 8192)},
    "size_2^32": {"sizes": (64, 2**32), "box": (64, 4)},
    "size_over_2^32": {"sizes": (64, 2**32 + 1), "box": (64, 4)},
    "stride_24": {"strides": (136, 2048, 16384)},
    "stride_0": {"strides": (128, 0, 8192)},
    "stride_overlaps": {"strides": (16, 1024, 8192)},
    "stride_descends": {"strides": (8192, 1024, 128)},
    "stride_2^40": {"strides": (128, 1024, 2**40)},
    "box_0": {"box": (64, 0, 4, 1)},
    "box_256": {"box": (64, 256, 1, 1)},
    "box_257": {"box": (64, 257, 1, 1)},
    "box_row_8": {"box": (4, 4, 4, 1)},
    "box_row_over_swizzle": {"swizzle": 64},
    "box_row_under_swizzle": {"box": (24, 4, 4, 1), "swizzle": 128},
    "box_224KiB": {"box": (64, 256, 7, 1)},
    "box_228KiB": {"box": (64, 228, 8, 1)},
    "box_256KiB": {"box": (64, 256, 8, 1)},
    "step_0": {"steps": (1, 0, 1, 1)},
    "step_8": {"steps": (1, 8, 1, 1)},
    "step_9": {"steps": (1, 9, 1, 1)},
    "step_inner": {"steps": (2, 1, 1, 1)},
    "rank_6": {"sizes": (64, 2, 2, 2, 2, 2), "box": (64, 1, 1, 1, 1, 1)},
    "im2col_rank_2": _corners(2, 0, 0),
    **{
        f"im2col_rank_{rank}_corners_{lower}_{upper}": _corners(rank, lower, upper)
        for rank, n in ((3, 32768), (4, 128), (5, 16))
        for lower, upper in ((-n, n - 1), (-n - 1, 0), (0, n), (n - 1, n - 1), (-n, -n))
    },
    "im2col_one_position": _corners(4, 2, -1, size=4),
    "im2col_empty": _corners(4, 2, -2, size=4),
    "im2col_inverted": _corners(4, 3, -3, size=4),
    "im2col_all_padding": _corners(4, -6, -6, size=4),
    "im2col_row_8": _corners(4, 0, 0, box=(4, 64)),
    "im2col_row_over_swizzle": _corners(4, 0, 0, swizzle=64),
    "im2col_row_under_swizzle": _corners(4, 0, 0, box=(24, 64), swizzle=128),
    "im2col_channels_256": _corners(4, 0, 0, box=(256, 64)),
    "im2col_channels_264": _corners(4, 0, 0, box=(264, 64)),
    "im2col_pixels_1024": _corners(4, 0, 0, box=(64, 1024)),
    "im2col_pixels_1025": _corners(4, 0, 0, box=(64, 1025)),
    "im2col_256KiB": _corners(4, 0, 0, box=(128, 1024)),
    "im2col_step_9": _corners(4, 0, 0, steps=(1, 9, 1, 1)),
}

SQUARE, PLAIN = (4, 4), ((0, 0), (0, 0))
PHASE = {"sizes": (16, 3, 3, 2), "strides": (64, 448, 1568), "base": 256}  # Of 7x7, stride 2.

PROBES = {
    "im2col_padded": im2col(SQUARE, (-1, -1), (-1, -1), (0, 2, 1, 0), (1, 2)),
    "im2col_strided": im2col((5, 4), (-1, -2), (0, -1), (0, 1, 0, 0), (2, 1), step=2),
    "im2col_cropped": im2col((7, 6), (1, 2), (-3, -2), (0, 2, 3, 0), (2, 1)),
    "im2col_cropped_strided": im2col((9, 8), (2, 1), (-1, 1), (0, 5, 4, 0), (1, 0), step=3),
    "im2col_cropped_past_the_end": im2col((3,), (4,), (5,), (0, 5, 0), (0,)),
    "im2col_only_padding": im2col((3,), (-6,), (-5,), (0, -5, 0), (5,)),
    "im2col_overpadded": im2col((3, 2), (-4, -1), (3, 2), (0, -4, 0, 0), (1, 0)),
    "im2col_1d_far_offset": im2col((400,), (-300,), (-300,), (0, 90, 0), (299,)),
    "im2col_2d_far_offset": im2col((200, 2), (-128, 0), (-127, 0), (0, -121, 0, 0), (255, 0)),
    "im2col_3d": im2col((4, 3, 5), (-1, 1, -2), (-1, 0, -1), (0, 1, 1, 0, 0), (1, 0, 2), step=2),
    "im2col_step_8": im2col((20,), (-3,), (0,), (0, 5, 0), (2,), step=8, images=3),
    "im2col_step_over_extent": im2col((2, 2), *PLAIN, (0, 0, 0, 0), (1, 0), step=4, images=9),
    "im2col_past_last_image": im2col(SQUARE, *PLAIN, (0, 0, 0, 5), (0, 0)),
    "im2col_ragged_channels": im2col(
        SQUARE, *PLAIN, (8, 0, 0, 0), (0, 0), channels=24, box=(32, 24), swizzle=64
    ),
    "im2col_channels_outside": im2col(SQUARE, *PLAIN, (16, 0, 0, 0), (0, 0)),
    "im2col_box_over_tensor": im2col(
        (2, 2), *PLAIN, (0, 0, 0, 0), (0, 0), box=(64, 32), swizzle=128
    ),
    "im2col_overlapping_pixels": im2col(
        (5, 3), *PLAIN, (0, 0, 0, 0), (0, 0), channels=32, box=(32, 24), strides=(16, 128, 384)
    ),
    "im2col_strides_descend": im2col((5, 3), *PLAIN, (0, 0, 0, 0), (0, 0), strides=(48, 16, 240)),
    "im2col_off_lattice": im2col((7, 6), (-1, -1), (0, 0), (0, 0, 2, 0), (0, 0), step=2),
    "im2col_image_step": im2col((3,), (0,), (0,), (0, 0, 0), (0,), images=7, steps=(1, 1, 2)),
    "tiled_negative_start": partial(load, sizes=(16, 5, 4), box=(24, 4, 3), start=(-8, -1, 2)),
    "tiled_box_over_tensor": partial(load, sizes=(8, 3), box=(64, 16), start=(0, 0), swizzle=128),
    "tiled_ragged_row": partial(load, sizes=(11, 4), box=(16, 4), start=(0, 0), strides=(16,)),
    "tiled_steps": partial(load, sizes=(8, 9, 9), box=(8, 7, 5), start=(0, -1, 1), steps=(1, 2, 3)),
    "tiled_5d": partial(load, sizes=(8, 3, 3, 3, 3), box=(8, 2, 2, 2, 2), start=(0, 2, -1, 1, 0)),
    "tiled_strides_descend": partial(
        load, sizes=(8, 3, 5), box=(8, 4, 4), start=(0, 0, -1), strides=(80, 16)
    ),
    "store_strides_descend": partial(
        store, sizes=(8, 3, 5), box=(8, 4, 4), start=(0, 0, 2), strides=(80, 16)
    ),
    "tiled_stride_0": partial(
        load, sizes=(8, 3, 2), box=(8, 3, 2), start=(0, 0, 0), strides=(0, 16)
    ),
    **{
        f"tiled_swizzle_{span}_shift_{shift}": partial(
            load, sizes=(64, 16), box=(span // 2, 16), start=(0, 0), swizzle=span, shift=shift
        )
        for span in (32, 64, 128)
        for shift in (0, 384)
    },
    "tf32_rounding": tf32_rounding(TFLOAT32),
    "float32_unrounded": tf32_rounding(FLOAT32),
    "store_phase": partial(store, box=(16, 4, 2, 2), start=(0, 0, 2, 0), swizzle=32, **PHASE),
    "store_phase_im2col": partial(store, box=(16, 16), start=(0, 1, 1, 0), corners=PLAIN, **PHASE),
    "store_ragged": partial(store, sizes=(40, 5), box=(64, 8), start=(0, 2), swizzle=128),
    "store_ragged_chunk": partial(store, sizes=(11, 4), box=(32, 4), start=(0, 1), strides=(64,)),
    "store_outside": partial(store, sizes=(16, 4), box=(16, 4), start=(16, 8)),
    "store_steps": partial(store, sizes=(8, 9), box=(8, 8), start=(0, 1), steps=(1, 2)),
    **{f"descriptor_{name}": partial(accepts, **options) for name, options in DESCRIPTORS.items()},
}

# A GPU may kill the process for these.
RISKY_PROBES = {
    "im2col_start_below": im2col(SQUARE, (-1, -1), (-1, -1), (0, -3, 0, 0), (0, 0)),
    "im2col_start_above": im2col(SQUARE, (-1, -1), (-1, -1), (0, 3, 1, 0), (0, 0)),
    "im2col_negative_image": im2col(SQUARE, *PLAIN, (0, 0, 0, -1), (0, 0)),
    "im2col_unaligned_channel": im2col(SQUARE, *PLAIN, (4, 0, 0, 0), (0, 0), channels=16),
    "im2col_narrow_rows": im2col(SQUARE, *PLAIN, (0, 0, 0, 0), (0, 0), swizzle=64),
    "im2col_inner_step": im2col((3,), (0,), (0,), (0, 0, 0), (0,), steps=(2, 1, 1)),
    "tiled_narrow_rows": partial(load, sizes=(64, 16), box=(24, 16), start=(0, 0), swizzle=128),
    "tiled_unaligned_start": partial(load, sizes=(64, 4), box=(16, 4), start=(4, 0)),
    "tiled_unaligned_tile": partial(load, sizes=(64, 4), box=(16, 4), start=(0, 0), shift=64),
    "tiled_inner_step": partial(load, sizes=(64, 4), box=(16, 4), start=(0, 0), steps=(2, 1)),
    "store_negative_start": partial(store, sizes=(16, 4), box=(16, 4), start=(0, -1)),
    "store_tf32": partial(store, sizes=(8, 4), box=(8, 4), start=(0, 0), dtype=TFLOAT32),
    "store_narrow_rows": partial(store, sizes=(16, 8), box=(16, 8), start=(0, 0), swizzle=128),
}
