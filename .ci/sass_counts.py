"""Counts the machine instructions that a kernel's warps issue, without a GPU.

    python .ci/sass_counts.py BUILD_FOLDER

The simulator says how often each line of PTX runs, and ptxas says which line each instruction came
from. A basic block is taken to run as often as the median of its lines. It needs ptxas and nvdisasm
(`pip install nvidia-cuda-nvdisasm`) on PATH.
"""

import dataclasses
import functools
import math
import re
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import jax
import numpy as np

from jaxconv import _native
from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import Requantise
from jaxconv._core.params import ConvolutionParams, Operation
from jaxconv._core.tensors import QUANTISED
from jaxconv._primitives.primitive import run
from jaxconv._tools.trials import fused
from jaxconv._tuning.candidates import Candidate

_ENDS_A_BLOCK = ("BRA", "BRX", "EXIT", "CALL", "RET")


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str
    is_predicated: bool
    line: int  # Of the PTX.


@dataclasses.dataclass
class Block:
    label: str = ""
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    jumps_to: str = ""


@functools.cache
def blocks_of(build: Path, symbol: str) -> list[Block]:
    """The kernel's basic blocks for sm_90, in order."""
    fatbin = (build / "ffi/cuda/generated" / f"{symbol}.fatbin").read_bytes()
    [ptx] = (text for text in fatbin.split(b"\0") if b".target sm_" in text)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.ptx").write_bytes(ptx)
        assemble = ["ptxas", "-arch=sm_90a", "-lineinfo", "k.ptx", "-o", "k.cubin"]
        subprocess.run(assemble, cwd=folder, check=True)
        listing = subprocess.check_output(
            ["nvdisasm", "-c", "-gp", "k.cubin"], cwd=folder, text=True
        )
    blocks, line = [Block()], 0
    for text in listing.splitlines():
        if found := re.search(r"//## .* line (\d+)", text):
            line = int(found[1])
        elif found := re.match(r"(\.L\w+):", text):
            blocks.append(Block(found[1]))
        elif found := re.search(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?([\w.]+)(?:.*`\((\S+)\))?", text):
            blocks[-1].instructions.append(Instruction(found[2], bool(found[1]), line))
            if found[2].startswith(_ENDS_A_BLOCK):
                blocks[-1].jumps_to = found[3] or ""
                blocks.append(Block())
    return [block for block in blocks if block.instructions]


def main_loops(blocks: list[Block]) -> set[int]:
    """The indices of the blocks in the innermost loop around each wgmma."""
    starts = {block.label: index for index, block in enumerate(blocks) if block.label}
    loops = [
        range(starts[b.jumps_to], end + 1) for end, b in enumerate(blocks) if b.jumps_to in starts
    ]
    return {
        inside
        for index, block in enumerate(blocks)
        if any(i.opcode[1:5] == "GMMA" and "x8x" not in i.opcode[:11] for i in block.instructions)
        for inside in min((loop for loop in loops if index in loop), key=len, default=())
    }


def issued(
    build: Path,
    convolution: Convolution,
    scheme: str,
    warps: Collection[int],
    blocks: int = 2,
    split_k: int = 1,
    with_main_loops: bool = False,
) -> Counter[str]:
    """By opcode, what these warps of all blocks issue, outside the wgmma loops unless asked."""
    simulator = _native.simulator
    simulator.configure(multiprocessors=blocks, profile=True)
    plan = _native.cuda.plans(convolution.problem(), simulator.device(), scheme, split_k)[0]
    simulator.reset_counters()
    operands = [np.zeros(operand.shape, operand.dtype) for operand in convolution.operands]
    jax.block_until_ready(Candidate("simulator", plan).function(run, convolution)(*operands))
    runs: Counter[int] = Counter()
    for (symbol, warp, line), count in simulator.counters()["executed"].items():
        runs[line] += count * (symbol == plan["symbol"] and warp in warps)

    code, totals = blocks_of(build, plan["symbol"]), Counter[str]()
    left_out = set() if with_main_loops else main_loops(code)
    for block in (block for index, block in enumerate(code) if index not in left_out):
        certain = [i for i in block.instructions if not i.is_predicated] or block.instructions
        times = statistics.median_low(runs[i.line] for i in certain)
        for instruction in block.instructions:
            totals[instruction.opcode] += times
    return +totals


# What a warp stands still for: its stores to have read, a fence, and global loads.
_WAITS = {"store waits": "DEPBAR", "fences": "MEMBAR", "loads": "LDG"}
_SCHEME, _WEIGHTS = "hopper_192x128x64_p192x128_c2", "hopper_weights_192x128x64_p192x128_c2"


def _layer(
    batch: int, channels: int, taps: int, stride: int = 1, operation: int = 0
) -> Convolution:
    """Each image gives a cluster of those schemes one tile, or one for each phase."""
    params = ConvolutionParams((taps, taps), stride, 1, taps // 2, operation=Operation(operation))
    x_shape = (batch, 16 * stride, 24 * stride, channels)
    return Convolution.of(params, x_shape, (taps, taps, channels, 128), "bfloat16")


def print_tiles(build: Path) -> None:
    tiles = {
        "1x1, 64 channels": (lambda n: _layer(n, 64, 1), 1),
        "The same, fused": (lambda n: fused(_layer(n, 64, 1)), 1),
        "3x3, stride 2, backward-data": (lambda n: _layer(n, 128, 3, 2, 1), 4),
        "3x3, 128 channels": (lambda n: _layer(n, 128, 3), 1),
    }
    rows = {}
    for name, (layer, phases) in tiles.items():
        # Two more images, in two blocks. Warps 4 and 8 take their tiles in turn.
        few, more = (issued(build, layer(n), _SCHEME, (4, 8)) for n in (2, 4))
        rows[name] = (more - few, 4 * phases)
    last = issued(build, _layer(1, 384, 1, 1, 2), _WEIGHTS, (4,), blocks=4, split_k=2)
    rows["A split weight gradient's only tile"] = (last, 4)
    for name, (counts, tiles_run) in rows.items():
        kinds = {"instructions": "", **_WAITS}.items()
        sums = (
            f"{sum(n for o, n in counts.items() if o.startswith(start)) / tiles_run:.0f} {kind}"
            for kind, start in kinds
        )
        print(f"{name}: {', '.join(sums)}")


# The family before and after. x, w, the stride and the groups are two multiprocessors' share of a
# model's layer.
_DEPTHWISE = ("depthwise", "depthwise_rolling")
_FAMILIES = {
    "Depthwise 7x7": (_DEPTHWISE, (2, 56, 56, 96), (7, 7, 1, 96), 1, 96),
    "Depthwise 3x3": (_DEPTHWISE, (2, 56, 56, 144), (3, 3, 1, 144), 1, 144),
    "Depthwise 3x3, stride 2": (_DEPTHWISE, (2, 112, 112, 96), (3, 3, 1, 96), 2, 96),
    "Depthwise 1D, 4 taps": (_DEPTHWISE, (1, 248, 1536), (4, 1, 1536), 1, 1536),
    "Groups of 2": (("portable", "grouped"), (1, 28, 56, 128), (3, 3, 2, 128), 1, 64),
    "Three stems": (("portable", "expand"), (1, 112, 112, 9), (7, 7, 3, 192), 2, 3),
}


def _all_issued(build: Path, convolution: Convolution, families: Collection[str]) -> int:
    """By the best plan among these families."""
    _native.simulator.configure(multiprocessors=2)
    plans = _native.cuda.plans(convolution.problem(), _native.simulator.device())
    plan = next(plan for plan in plans if plan["family"] in families)
    return issued(build, convolution, plan["scheme"], range(32), 2, plan["split_k"], True).total()


def print_families(build: Path) -> None:
    def show(name: str, convolution: Convolution, pair: tuple[Collection[str], ...]) -> None:
        _, w_shape, y_shape = convolution.shapes.values()
        floor = math.prod(y_shape) * math.prod(w_shape[:-1]) / 32
        before, after = (_all_issued(build, convolution, one) / floor for one in pair)
        operation = convolution.operation.name.lower()
        print(f"{name}, {operation}: {before:.3f} and {after:.3f} for 32 multiply-adds")

    for name, ((old, new), x, w, stride, groups) in _FAMILIES.items():
        pair = ({old, f"{old}_weight"}, {new, f"{new}_weight", "contract", "correlate"})
        for operation in Operation:
            params = ConvolutionParams(
                w[:-2], stride, 1, w[0] // 2, groups=groups, operation=operation
            )
            show(name, Convolution.of(params, x, w, "bfloat16"), pair)
    params = ConvolutionParams((3, 3), 1, 1, 1, operation=Operation.BACKWARD_WEIGHT)
    wide = Convolution.of(params, (2, 14, 14, 256), (3, 3, 256, 256), "float32")
    show("float32 3x3", wide, ({"portable"}, {"hopper_tf32_weights"}))


def print_8_bits(build: Path) -> None:
    """What a consumer's warp issues for one step, and for the rest of a requantising tile."""
    steps = {"scale": "batch", "bias_dtype": np.dtype("float32"), "activation": "relu"}
    kernels = [("hopper_int8_128x128x64_p128x128_c2", "int8", 128, [4, 8])]
    kernels += [("hopper_8bit_128x256x64_p64x256_c2", t, 256, [4]) for t in QUANTISED[:2]]
    for scheme, dtype, outputs, warps in kernels:
        # Each image gives a cluster one tile.
        one, longer, more = (
            issued(build, call, scheme, warps, with_main_loops=True)
            for batch, inputs in ((2, 128), (2, 256), (4, 128))
            for call in [
                Convolution.of(
                    ConvolutionParams((1,)), (batch, 256, inputs), (1, inputs, outputs), dtype
                ).with_steps(**steps, requantise=Requantise(quantum="batch"))
            ]
        )
        step, tile = ((other.total() - one.total()) / 4 for other in (longer, more))
        wgmmas = sum(n for opcode, n in (longer - one).items() if "GMMA" in opcode) / 4
        print(f"{scheme}, {dtype}: {step:.0f} for a step, {wgmmas:.0f} of them wgmma; ", end="")
        print(f"{tile - step:.0f} for the rest of a tile")


if __name__ == "__main__":
    print_tiles(Path(sys.argv[1]))
    print_families(Path(sys.argv[1]))
    print_8_bits(Path(sys.argv[1]))
