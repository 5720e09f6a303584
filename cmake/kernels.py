"""Turns jaxconv/_core/schemes.toml into compiled, embedded kernels. CMake runs it.

With JAXCONV_KERNEL_CACHE set to a folder, builds share the kernels that they compile.
"""

import argparse
import dataclasses
import functools
import hashlib
import itertools
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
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

# With this nvcc every kernel fits its registers, and driver 580 can compile the PTX for later GPUs.
VETTED_RELEASE = (13, 0)
# That driver loads a later release's machine code but not its PTX, so those GPUs need their own.
LATER_GPUS = ["-gencode=arch=compute_80,code=[sm_100,sm_110,sm_120]"]

# The host compiler only preprocesses, and these let the vetted nvcc work with today's systems.
HOST_FLAGS = [
    "-allow-unsupported-compiler",  # It knows GCC up to 15.
    "-U_GNU_SOURCE",  # Or glibc 2.42 and later declare an rsqrt that clashes with CUDA's.
    "-D_DEFAULT_SOURCE",
]

# ptxas only mentions these. The first kind makes a kernel slow, and the second may let it hang.
SLOW = {
    r"[1-9]\d* bytes spill": "registers spill",
    r"[1-9]\d* bytes stack frame": "an array lives in local memory",
}
UNSAFE = {r"C75\d\d": "wgmma is serialised or setmaxnreg is ignored"}


@dataclasses.dataclass(frozen=True)
class Compiler:
    nvcc: str
    host: str

    def run(
        self, arguments: Sequence[str | Path], folder: str | None = None
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.nvcc, "-ccbin", self.host, *HOST_FLAGS, *arguments],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    @functools.cached_property
    def version(self) -> str:
        try:
            return self.run(["--version"]).stdout
        except OSError:  # Made for another processor, say.
            return ""

    @property
    def release(self) -> tuple[int, int]:
        found = re.search(r"release (\d+)\.(\d+)", self.version)
        return (int(found[1]), int(found[2])) if found else (0, 0)


@dataclasses.dataclass(frozen=True)
class Kernel:
    symbol: str
    family: Any
    scheme: Any = None
    operations: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()


def list_kernels() -> Iterator[Kernel]:
    # By path: importing the package would need the extension that is being built.
    for family in runpy.run_path(str(ROOT / "jaxconv/_core/schemes.py"))["families"]():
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
    return f"""#include "cuda/families/{family.source}"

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
    lines = ['#include "cuda/planning/plan.h"', "namespace jaxconv::cuda {"]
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


def find_faults(report: str, faults: dict[str, str] = SLOW | UNSAFE) -> list[str]:
    return [fault for pattern, fault in faults.items() if re.search(rf"\b{pattern}", report)]


def run_nvcc(compiler: Compiler, flags: list[str], source: Path, fatbin: Path) -> None:
    done = compiler.run([*flags, f"-I{INCLUDE}", source, "-o", fatbin])
    source.with_suffix(".log").write_text(done.stdout)
    slow = find_faults(done.stdout, SLOW)
    faults = ["nvcc failed"] if done.returncode else find_faults(done.stdout, UNSAFE)
    if compiler.release == VETTED_RELEASE:
        faults += slow
    elif slow:  # Not the fault of whoever is installing, and no reason to stop them.
        print(f"warning: {source.stem}: {'; '.join(slow)}. The kernels are tuned for nvcc 13.0.")
    if faults:
        fatbin.unlink(missing_ok=True)
        sys.exit(f"{done.stdout}\n{source.stem}: {'; '.join(faults)}")


def flags_for(kernel: Kernel, compiler: Compiler) -> list[str]:
    if kernel.family.hopper_only:
        return FLAGS + HOPPER
    return FLAGS + EVERY_GPU + (LATER_GPUS if compiler.release > VETTED_RELEASE else [])


def compile_kernel(folder: Path, symbol: str, compiler: Compiler) -> None:
    kernel = next(kernel for kernel in list_kernels() if kernel.symbol == symbol)
    flags = flags_for(kernel, compiler)
    source, fatbin = folder / f"{symbol}.cu", folder / f"{symbol}.fatbin"
    texts = with_headers(source, {})
    target, *inputs = (str(path).replace(" ", r"\ ") for path in (fatbin, *texts))
    source.with_suffix(".d").write_text(f"{target}: {' '.join(inputs)}\n")

    # Each install has its nvcc in a new place, so the build tool asks again for every kernel.
    digest = hashlib.sha256(repr([compiler.version, flags, *texts.values()]).encode()).hexdigest()
    stamp = source.with_suffix(".digest")
    if fatbin.exists() and stamp.exists() and stamp.read_text() == digest:
        return
    stamp.unlink(missing_ok=True)

    cache = os.path.expanduser(os.environ.get("JAXCONV_KERNEL_CACHE", "").strip())
    cached = Path(cache, f"{symbol}-{digest[:16]}.fatbin") if cache else None
    if cached and cached.exists():
        shutil.copyfile(cached, fatbin)
    else:
        run_nvcc(compiler, flags, source, fatbin)
        if cached:
            cached.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(fatbin, cached.with_suffix(f".{os.getpid()}")).replace(cached)
    stamp.write_text(digest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["generate", "compile"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--symbol")
    parser.add_argument("--nvcc")
    parser.add_argument("--host")
    options = parser.parse_args()
    if options.step == "generate":
        generate(options.folder)
    else:
        compile_kernel(options.folder, options.symbol, Compiler(options.nvcc, options.host))
