"""Turns jaxconv/schemes.toml into compiled, embedded kernels. CMake runs it.

With JAXCONV_KERNEL_CACHE set to a folder, builds share the kernels that they compile.
"""

import argparse
import dataclasses
import hashlib
import itertools
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
INCLUDE = ROOT / "ffi"

FLAGS = [
    "-fatbin",
    "-std=c++20",
    "-O3",
    "--expt-relaxed-constexpr",
    "--compress-mode=none",  # The simulator reads the PTX out of the fatbin.
    "-Xptxas=-v",
]
HOPPER = ["-gencode=arch=compute_90a,code=[sm_90a,compute_90a]"]
EVERY_GPU = ["-gencode=arch=compute_80,code=[sm_80,sm_90,compute_80]"]

# ptxas only mentions these, and each makes a kernel slow or lets it hang.
FAULTS = {
    r"[1-9]\d* bytes spill": "registers spill",
    r"[1-9]\d* bytes stack frame": "an array lives in local memory",
    r"C75\d\d": "wgmma is serialised or setmaxnreg is ignored",
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    symbol: str
    family: Any
    scheme: Any = None
    operations: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()


def list_kernels() -> Iterator[Kernel]:
    # By path: importing the package would need the extension that is being built.
    for family in runpy.run_path(str(ROOT / "jaxconv" / "_schemes.py"))["families"]():
        if not family.schemes:
            yield Kernel(f"jaxconv_{family.name}", family)
        by_operation, by_dtype = (key in family.specialise for key in ("operation", "dtype"))
        for scheme, operations, dtypes in itertools.product(
            family.schemes,
            zip(family.operations) if by_operation else [family.operations],
            zip(family.dtypes) if by_dtype else [family.dtypes],
        ):
            parts = ["jaxconv", scheme.name, *operations * by_operation, *dtypes * by_dtype]
            yield Kernel("_".join(parts), family, scheme, operations, dtypes)


def enumerators(kind: str, names: tuple[str, ...]) -> str:
    return ", ".join(f"{kind}::k{name.title().replace('_', '')}" for name in names)


def scheme_literal(scheme: Any) -> str:
    if scheme is None:
        return "Scheme{}"
    extents = ("{{{}, {}, {}}}".format(*e) for e in (scheme.tile, scheme.partition, scheme.stage))
    rest = (scheme.stages, scheme.swizzle, str(scheme.double_buffered).lower(), scheme.cluster)
    return f"Scheme{{{', '.join(map(str, (*extents, *rest)))}}}"


def kernel_source(kernel: Kernel) -> str:
    family = kernel.family
    arguments = [scheme_literal(kernel.scheme)]
    if "operation" in family.specialise:
        arguments.append(enumerators("Operation", kernel.operations))
    if "dtype" in family.specialise:
        arguments.append(enumerators("Dtype", kernel.dtypes))
    return f"""#include "cuda/kernels/{family.source}"

namespace jaxconv::cuda {{
using Body = {family.struct}{f"<{', '.join(arguments)}>" if kernel.scheme else ""};

extern "C" __global__ void __launch_bounds__(Body::kThreads, Body::kBlocksPerMultiprocessor)
{kernel.symbol}(const __grid_constant__ Body::Arguments arguments) {{
  Body::run(arguments);
}}
}}
"""


def list_source(kernels: list[Kernel]) -> str:
    planners = {k.family.name: k.family.planner for k in kernels if k.family.planner}
    lines = ['#include "cuda/plan.h"', "namespace jaxconv::cuda {"]
    lines += [f'extern "C" const unsigned char {k.symbol}_fatbin[];' for k in kernels]
    lines += [f"Planner {planner};" for planner in sorted(set(planners.values()))]
    lines += ["std::span<const Kernel> all_kernels() {", "static const Kernel kernels[] = {"]
    lines += [
        f'{{"{k.symbol}", "{k.family.name}", "{k.scheme.name if k.scheme else ""}", '
        f"{scheme_literal(k.scheme)}, {{{enumerators('Operation', k.operations)}}}, "
        f"{{{enumerators('Dtype', k.dtypes)}}}, {str(k.family.hopper_only).lower()}, "
        f"{k.symbol}_fatbin}},"
        for k in kernels
    ]
    lines += ["};", "return kernels;", "}", "Planner* planner_of(const Kernel& kernel) {"]
    lines += [f'if (kernel.family == "{name}") return {p};' for name, p in planners.items()]
    return "\n".join([*lines, "return nullptr;", "}", "}", ""])


def embedding_source(kernels: list[Kernel], folder: Path) -> str:
    return "".join(
        f"""asm(R"(.pushsection .rodata
.balign 64
.globl {k.symbol}_fatbin
.hidden {k.symbol}_fatbin
{k.symbol}_fatbin: .incbin "{folder / k.symbol}.fatbin"
.popsection)");
"""
        for k in kernels
    )


def generate(folder: Path) -> None:
    kernels = list(list_kernels())
    sources = {f"{kernel.symbol}.cu": kernel_source(kernel) for kernel in kernels}
    if len(sources) != len(kernels):
        sys.exit("two rows of schemes.toml have the same name")
    sources["kernel_list.cc"] = list_source(kernels)
    sources["fatbins.cc"] = embedding_source(kernels, folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        path = folder / name
        if not path.exists() or path.read_text() != text:  # Or everything would be rebuilt.
            path.write_text(text)
    print(";".join(kernel.symbol for kernel in kernels), end="")


def with_headers(source: Path, found: dict[Path, str]) -> dict[Path, str]:
    """The text of `source` and of all our headers that it includes."""
    if source not in found:
        found[source] = source.read_text()
        for name in re.findall(r'^#include "(.+)"', found[source], re.MULTILINE):
            with_headers(INCLUDE / name, found)
    return found


def find_faults(report: str) -> list[str]:
    return [fault for pattern, fault in FAULTS.items() if re.search(rf"\b{pattern}", report)]


def run_nvcc(command: list[str], source: Path, fatbin: Path) -> None:
    done = subprocess.run(
        [*command, f"-I{INCLUDE}", source, "-o", fatbin], capture_output=True, text=True
    )
    report = done.stdout + done.stderr
    source.with_suffix(".log").write_text(report)
    if faults := ["nvcc failed"] if done.returncode else find_faults(report):
        fatbin.unlink(missing_ok=True)
        sys.exit(f"{report}\n{source.stem}: {'; '.join(faults)}")


def compile_kernel(folder: Path, symbol: str, nvcc: str) -> None:
    kernel = next(kernel for kernel in list_kernels() if kernel.symbol == symbol)
    flags = FLAGS + (HOPPER if kernel.family.hopper_only else EVERY_GPU)
    source, fatbin = folder / f"{symbol}.cu", folder / f"{symbol}.fatbin"
    texts = with_headers(source, {})
    target, *inputs = (str(path).replace(" ", r"\ ") for path in (fatbin, *texts))
    source.with_suffix(".d").write_text(f"{target}: {' '.join(inputs)}\n")

    if not (cache := os.environ.get("JAXCONV_KERNEL_CACHE")):
        return run_nvcc([nvcc, *flags], source, fatbin)
    version = subprocess.check_output([nvcc, "--version"], text=True)
    digest = hashlib.sha256(repr([version, flags, *texts.values()]).encode()).hexdigest()
    cached = Path(cache) / f"{symbol}-{digest[:16]}.fatbin"
    if cached.exists():
        shutil.copyfile(cached, fatbin)
    else:
        run_nvcc([nvcc, *flags], source, fatbin)
        cached.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(fatbin, cached.with_suffix(f".{os.getpid()}")).replace(cached)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["generate", "compile"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--symbol")
    parser.add_argument("--nvcc")
    options = parser.parse_args()
    if options.step == "generate":
        generate(options.folder)
    else:
        compile_kernel(options.folder, options.symbol, options.nvcc)
