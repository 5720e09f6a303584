"""Counts the bytes that the benchmark's models move outside our kernels. Nothing is run.

    python -m jaxconv._tools.bench.traffic [NAME...]

Each operation of the compiled program, after XLA's fusion, is charged its operands and results.
The CUDA kernels are planned for an H100, but what lies between them is compiled for this CPU.
"""

import fnmatch
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxconv._tools.bench.models import shipped_models

_FREE = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "custom-call")
_INSTRUCTION = re.compile(r"(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:,|$)", re.MULTILINE)


def _bytes_of(shapes: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\w*\[([\d,]*)\]", shapes)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sizes.split(","))))
        for bits, sizes in arrays
    )


def bytes_outside(f: Callable[..., Any], *args: Any) -> int:
    text = jax.jit(f).lower(*args).compile().as_text() or ""
    instructions = _INSTRUCTION.findall(text.partition("\nENTRY")[2])
    sizes = {name: _bytes_of(shapes) for name, shapes, _, _ in instructions}
    total = 0
    for name, _, operation, operands in instructions:
        read = [sizes[operand] for operand in set(re.findall(r"%[\w.-]+", operands))]
        if "dynamic-update-slice" in name:  # In place.
            total += 2 * (sum(read) - max(read))
        elif operation not in _FREE:
            total += sizes[name] + sum(min(n, sizes[name]) if "slice" in name else n for n in read)
    return total


def main(patterns: Sequence[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    print(f"{'model':28} {'kernels':8} {'patch, MB':>10} {'optimize':>10} {'share':>6}")
    for implementation, dtype in (("cpu", "float32"), ("simulator", "bfloat16")):
        for model in shipped_models(gpu_sized=implementation == "simulator"):
            if not any(fnmatch.fnmatchcase(model.name, p) for p in patterns or ["*"]):
                continue
            shapes = jax.tree.map(
                lambda r: jax.ShapeDtypeStruct(r.shape, r.dtype), model.operands(dtype)
            )
            ways = model.functions(implementation)
            before, after = (
                bytes_outside(ways[way], *shapes) / 1e6 for way in ("patch", "jaxconv")
            )
            title, kernels = (
                f"{model.name} {model.operation}",
                implementation.replace("simulator", "cuda"),
            )
            print(
                f"{title:28} {kernels:8} {before:10.1f} {after:10.1f} {after / before:6.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
