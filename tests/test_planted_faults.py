"""Faults planted in the kernels' sources, each of which the suite or `jaxconv check` must notice.

Only the one kernel is compiled again, and only to PTX, which the simulator runs in its place.
"""

import dataclasses
import re
import runpy
import subprocess
from pathlib import Path

import jax
import pytest
import test_far_corners as far_corners
import test_hopper_kernels as hopper_kernels
import test_quantised_kernels as quantised
import test_tf32x3_kernels as tf32x3
from harness import check_example, simulated_trials

from jaxconv import Operation

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
KERNELS = ROOT / "ffi" / "cuda"
FORWARD, BACKWARD_DATA, BACKWARD_WEIGHT = Operation
WRONG, RACE = "Arrays are not equal", "race in shared memory"


def check(simulator, symbol):
    """What `jaxconv check` runs on this kernel, from the end: several tiles come last."""
    for convolution, candidate in reversed(simulated_trials()):
        if symbol in candidate.plan["symbols"]:
            simulator.configure(multiprocessors=2)
            check_example(convolution, "simulator", candidate.tiling)


def grazing(axis):
    def test(simulator, symbol):
        name = f"{symbol.removeprefix('jaxconv_')}-{axis}"
        hopper_kernels.test_taps_that_see_just_one_pixel_are_not_skipped("simulator", FORWARD, name)

    return test


def far_corner(name, operation):
    return lambda simulator, _: far_corners.test_the_far_corner_is_right(simulator, name, operation)


def long_sum(scheme, kind):
    return lambda *_: tf32x3.test_the_error_does_not_grow_with_the_sum("simulator", scheme, kind)


def long_sum_of_fp8(*_):
    scheme, dtype = quantised.WIDE, "float8_e4m3fn"
    quantised.test_the_error_of_fp8_does_not_grow_with_the_sum("simulator", scheme, dtype)


@dataclasses.dataclass(frozen=True)
class Edit:
    header: str
    right: str
    wrong: str
    occurrence: int | None = None  # Needed if there are several.

    def text(self):
        text = (KERNELS / self.header).read_text()
        starts = [found.start() for found in re.finditer(re.escape(self.right), text)]
        assert len(starts) == 1 or self.occurrence is not None, "the source has changed"
        start = starts[self.occurrence or 0]
        return text[:start] + self.wrong + text[start + len(self.right) :]


REGION, STAGING = "common/halo/region.cuh", "families/hopper/staging.cuh"
DEPENDENCE = "ptx::wait_for_previous_kernel();"
SHORT_HALO = Edit("common/traversal.h", "+ axes[i].extent", "+ std::max(axes[i].extent - 1, 0)")
NARROW_ELEMENT = Edit("families/hopper/arguments.h", "int64_t(pixel) *", "uint32_t(pixel) *")
TILE_BARRIER = Edit(REGION, "use(tile, stages);\n      __syncthreads();", "use(tile, stages);")

HALO, IM2COL = "hopper_halo_256x32x96_p256x32", "hopper_128x64x64_p128x64"
NARROW_IM2COL, TF32 = "hopper_256x32x64_p256x32", "hopper_tf32_weights_128x128x64_p64x128"
DEPTHWISE, GROUPED = "depthwise_128x32x7_p8x4_bfloat16", "grouped_64x64x16_p32x32_bfloat16"
DEPTHWISE_WEIGHT = "depthwise_weight_16x32x7_p1x4_bfloat16"
PORTABLE = "portable_128x32x32_p32x32_forward_bfloat16"
FUSED, GATED = "hopper_fused_128x64x64_p128x64", "hopper_gated_halo_128x128x96_p128x128_c2"
FUSED_WEIGHTS = "hopper_fused_halo_weights_192x64x64_p192x64"
TF32X3, LIMBS = "hopper_tf32x3_256x64x64_p128x64", "families/hopper/tf32x3.cuh"
PROMOTION = "if (fabsf(sum) < INFINITY) recent -= moved;\n  total = sum;"
EIGHT_BITS = "families/hopper/quantised_accumulator.cuh"
FENCE = "ptx::fence_async_proxy();"
KERNEL_OF_SYNCWARP = {
    **dict.fromkeys([("slabs", 0), ("slabs", 1)], FUSED),
    **dict.fromkeys([("tf32", 0), ("tf32", 1), ("ring", 0)], TF32),
    ("walk", 0): "depthwise_rolling_7x512x9_p7x4",
    ("walk", 1): "depthwise_rolling_weight_112x32x9_p7x4",
}

# A kernel, the edit, what it must earn, and the tests that must each say so.
FAULTS = {
    "short_halo": (HALO, SHORT_HALO, WRONG, grazing("axis_1_of_2"), grazing("axis_0_of_2"), check),
    "short_series": (
        *("hopper_series_256x48x256_p256x48_c2", SHORT_HALO, WRONG, grazing("axis_0_of_1")),
    ),
    "short_im2col_tile": (
        *(NARROW_IM2COL, Edit("common/traversal.h", "rows - 1", "rows - 2")),
        *(WRONG, grazing("axis_0_of_1")),
    ),
    "short_source": (
        *(NARROW_IM2COL, Edit("common/traversal.h", "last_offset + 1", "last_offset + 2")),
        *(WRONG, grazing("axis_0_of_3")),
    ),
    "short_region": (
        *(DEPTHWISE, Edit(REGION, "height.value - line", "height.value - line - 1")),
        *(WRONG, check),
    ),
    "short_window": (
        *(
            PORTABLE,
            Edit("families/portable/im2col.cuh", "< source_size(i)", "< source_size(i) - (i == 2)"),
        ),
        *(WRONG, check),
    ),
    "narrow_scatter": (
        far_corners.scheme_for("im2col_scattered", BACKWARD_DATA).name,
        *(NARROW_ELEMENT, "nothing was written", far_corner("im2col_scattered", BACKWARD_DATA)),
    ),
    "narrow_unaligned_row": (
        *(PORTABLE, Edit("common/writer.cuh", "int64_t(row.index)", "uint32_t(row.index)")),
        *("nothing was written", far_corner("portable_unaligned", FORWARD)),
    ),
    "narrow_region_line": (
        *(
            DEPTHWISE_WEIGHT,
            Edit(REGION, "lines * line_bytes", "uint32_t(lines * line_bytes)"),
        ),
        *(WRONG, far_corner("depthwise_weights", BACKWARD_WEIGHT)),
    ),
    "narrow_row": (
        "contract_256x32x64_p32x32_bfloat16",
        Edit(
            "common/vector.cuh",
            "row_address(source.data + byte, row, source.row_bytes)",
            "source.data + byte + row * source.row_bytes",
        ),
        *(WRONG, far_corner("contract", FORWARD)),
    ),
    "narrow_line": (
        *(DEPTHWISE, Edit(REGION, "int64_t(region.size[kWidth])", "region.size[kWidth]")),
        *(WRONG, far_corner("depthwise_rows", FORWARD)),
    ),
    "narrow_second_sum": (
        "correlate_128x64x16_p32x64_bfloat16",
        Edit("families/thin/correlate.cuh", "int64_t(x.index)", "uint32_t(x.index)"),
        *(WRONG, far_corner("correlate_wide_x", BACKWARD_WEIGHT)),
    ),
    "grouped_barrier": (GROUPED, TILE_BARRIER, RACE, check),
    "depthwise_weight_barrier": (DEPTHWISE_WEIGHT, TILE_BARRIER, RACE, check),
    "contract_barrier": (
        "contract_256x32x64_p32x32_bfloat16",
        # It still follows the weights, for the first tile.
        Edit(
            "families/thin/contract.cuh",
            "__syncthreads();",
            "if (index == first_tile) __syncthreads();",
            0,
        ),
        *(RACE, check),
    ),
    "expand_barrier": (
        "expand_256x64x16_p32x64_bfloat16",
        Edit(
            REGION,
            "break;\n      await_copies();",
            "break; ptx::cp_async_commit(); ptx::cp_async_wait<0>();"
            "if (index == first) __syncthreads();",
        ),
        *(RACE, check),
    ),
    "no_turns": (
        *(IM2COL, Edit("families/hopper/accumulator.cuh", "ring.await_turn(consumer());", "")),
        *("jaxconv simulator", check),
    ),
    "early_reduce": (
        *("dependent_reduce", Edit("families/reduce/reduce.cuh", DEPENDENCE, "")),
        *("before griddepcontrol.wait", check),
    ),
    "early_weights": (
        *(IM2COL, Edit("families/hopper/pipeline.cuh", DEPENDENCE, "")),
        *("before griddepcontrol.wait", check),
    ),
    "busy_buffers": (
        *(IM2COL, Edit(STAGING, "      await_free_buffers();\n      for_each", "for_each")),
        *(RACE, check),
    ),
    "busy_ring": ("hopper_256x128x64_p128x128_c2", Edit(STAGING, "ring.drain();", ""), RACE, check),
    "unfenced_transpose": (
        *(TF32, Edit("families/hopper/weight_gradient.cuh", "ptx::fence_async_proxy();", "", 0)),
        *("missing fence.proxy.async", check),
    ),
    "unfenced_prologue": (
        *(FUSED, Edit("families/hopper/fused.cuh", FENCE, "")),
        *("missing fence.proxy.async", check),
    ),
    "unfenced_weight_prologue": (
        *(FUSED_WEIGHTS, Edit("families/hopper/fused_weight_gradient.cuh", FENCE, "")),
        *("missing fence.proxy.async", check),
    ),
    "early_merge": (
        *("dependent_merge", Edit("families/reduce/merge.cuh", DEPENDENCE, "")),
        *("before griddepcontrol.wait", check),
    ),
    "unfenced_limbs": (
        *(TF32X3, Edit("families/hopper/convolve.cuh", FENCE, "")),
        *("missing fence.proxy.async", check),
    ),
    "no_low_limb_of_a": (TF32X3, Edit(LIMBS, "add<kCount>(low_, b_high);", ""), WRONG, check),
    "no_low_limb_of_b": (
        *(tf32x3.HOPPER_WEIGHTS, Edit(LIMBS, "add<kCount>(high_, b_low);", ""), WRONG, check),
    ),
    **{
        f"{name}_in_{scheme.partition('_')[0]}": (
            *(scheme + suffix, Edit("common/limbs.cuh", PROMOTION, wrong)),
            *("the relative errors are", long_sum(scheme, kind)),
        )
        for name, wrong, kind in [
            ("no_promotion", "total = recent;", "positive"),
            ("no_compensation", "recent = 0, total = sum;", "constant"),
        ]
        for scheme, suffix in [(tf32x3.HOPPER_WEIGHTS, ""), (tf32x3.PORTABLE, "_backward_weight")]
    },
    "no_promotion_of_fp8": (
        quantised.WIDE.name,
        Edit(
            EIGHT_BITS,
            "k_block ? ptx::wgmma_fp8<kDtype, true>(piece, a, b)",
            "true ? ptx::wgmma_fp8<kDtype, true>((float (&)[64])sums[64 * p], a, b)",
        ),
        *("the error is", long_sum_of_fp8),
    ),
    "no_turns_in_int8": (
        *(quantised.PING_PONG.name, Edit(EIGHT_BITS, "ring.await_turn(Own::consumer());", "")),
        *("jaxconv simulator", check),
    ),
    "early_quantised_reduce": (
        *("dependent_quantised_reduce", Edit("families/reduce/quantised.cuh", DEPENDENCE, ";")),
        *("before griddepcontrol.wait", check),
    ),
    "summed_halo": (
        *(GATED, Edit("families/hopper/sight.cuh", ">= kHeight", "> kHeight")),
        *(WRONG, check),
    ),
    **{
        f"syncwarp_{index}_of_{path.stem}": (
            KERNEL_OF_SYNCWARP.get((path.stem, index), IM2COL),
            Edit(str(path.relative_to(KERNELS)), "__syncwarp();", "void();", index),
            *(f"{RACE}|can miss a phase", check),
        )
        for path in sorted(KERNELS.rglob("*.cuh"))
        for index in range(path.read_text().count("__syncwarp();"))
    },
}


def compile_with(edit, symbol, folder):
    """The kernel's PTX. The edited header hides the real one."""
    tool = runpy.run_path(str(ROOT / "cmake" / "kernels.py"))
    kernel = next(kernel for kernel in tool["list_kernels"]() if kernel.symbol == symbol)
    header, source = folder / "cuda" / edit.header, folder / "kernel.cu"
    header.parent.mkdir(parents=True)
    header.write_text(edit.text())
    source.write_text(tool["kernel_source"](kernel))
    flags = [flag for flag in tool["FLAGS"] + tool["HOST_FLAGS"] if flag != "-fatbin"]
    flags += ["-ptx", f"-arch={kernel.family.target.replace('sm_', 'compute_')}"]
    includes = [f"-I{folder}", f"-I{tool['INCLUDE']}"]
    subprocess.run(["nvcc", *flags, *includes, source], cwd=folder, check=True)
    return source.with_suffix(".ptx").read_text()


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_noticed(name, simulator, tmp_path, request):
    kernel, edit, message, *tests = FAULTS[name]
    symbol = f"jaxconv_{kernel}"
    request.addfinalizer(lambda: simulator.substitute_kernels({}))
    simulator.substitute_kernels({symbol: compile_with(edit, symbol, tmp_path)})
    for test in tests:
        with pytest.raises((AssertionError, jax.errors.JaxRuntimeError), match=message):
            test(simulator, symbol)
