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

# By path: importing the package would need the extension that is being built.
FAMILIES, ARCHITECTURES = (
    runpy.run_path(str(ROOT / "jaxconv" / "_core" / file))[function]()
    for file, function in (("schemes.py", "families"), ("architectures.py", "architectures"))
)

FLAGS = [
    "-fatbin",
    "-std=c++20",
    "-O3",
    "--expt-relaxed-constexpr",
    "--compress-mode=none",  # The simulator reads the PTX out of the fatbin.
    "-Xptxas=-v",
]

# With this nvcc every kernel fits its registers, and driver 580 can compile the PTX for later GPUs.
VETTED_RELEASE = (13, 0)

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
    for family in FAMILIES:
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
    planned = [family.name for family in FAMILIES if family.schemes]
    lines = ['#include "cuda/planning/machine_model.h"', "namespace jaxconv::cuda {"]
    lines += [f'extern "C" const unsigned char {k.symbol}_fatbin[];' for k in kernels]
    lines += [f"Planner plan_{name};" for name in planned]
    lines += ["std::span<const Kernel> all_kernels() {", "static const Kernel kernels[] = {"]
    lines += [
        f'{{"{k.symbol}", "{k.family.name}", "{k.scheme.name if k.scheme else ""}", '
        f"{scheme_literal(k.scheme)}, {{{enumerators('Operation', k.operations)}}}, "
        f"{{{enumerators('Dtype', k.dtypes)}}}, "
        f"{{{k.family.architecture}, {k.family.is_specific:d}}}, {k.family.keeps_float32:d}, "
        f"{k.symbol}_fatbin}},"
        for k in kernels
    ]
    lines += ["};", "return kernels;", "}", "Planner* planner_of(const Kernel& kernel) {"]
    lines += [f'if (kernel.family == "{name}") return plan_{name};' for name in planned]
    lines += ["return nullptr;", "}", "Rates rates_of(const Device& device) {"]
    lines += ["switch (device.architecture) {"]
    lines += [
        f"{f'case {number}' if number else 'default'}: return {{{row.mma_cycles}}};"
        for number, row in ARCHITECTURES.items()
    ]
    return "\n".join([*lines, "}", "}", "}", ""])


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
    sources["kernel_list.cc"] = list_source(kernels)
    sources["fatbins.cc"] = embedding_source(kernels, folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        path = folder / name
        if not path.exists() or path.read_text() != text:  # Or everything would be rebuilt.
            path.write_text(text)
    print(";".join(kernel.symbol for kernel in kernels), end="")


def prerequisites(rule: str) -> list[Path]:
    """The files in a rule for make, as a compiler's -M writes it."""
    words = re.findall(r"(?:\\.|[^\s\\])+", rule.partition(": ")[2])
    return [Path(re.sub(r"\\([ #])|\$(?=\$)", r"\1", word)) for word in words]


def our_headers(rule: str) -> list[str]:
    """Those under ffi/, each once, by names that are the same in every checkout."""
    paths = (path.resolve() for path in prerequisites(rule) if path.is_absolute())
    names = (path.relative_to(INCLUDE).as_posix() for path in paths if INCLUDE in path.parents)
    return list(dict.fromkeys(names))


@functools.cache
def headers_of(source: str, host: str) -> list[str]:
    """A family's source and all that it includes of ours, at once and without nvcc."""
    only_ours = ["-M", "-MG", "-nostdinc", "-D__CUDACC__", f"-I{INCLUDE}", "-w", "-x", "c++"]
    command = [host, *only_ours, str(INCLUDE / "cuda" / "families" / source)]
    return our_headers(subprocess.check_output(command, text=True))


def read_headers() -> dict[str, str]:
    paths = (path for suffix in ("h", "cuh") for path in INCLUDE.rglob(f"*.{suffix}"))
    return {path.relative_to(INCLUDE).as_posix(): path.read_text("utf-8") for path in paths}


def find_faults(report: str, faults: dict[str, str] = SLOW | UNSAFE) -> list[str]:
    return [fault for pattern, fault in faults.items() if re.search(rf"\b{pattern}", report)]


def run_nvcc(compiler: Compiler, flags: list[str], source: Path) -> list[str]:
    """Leaves the fatbin beside the source, and returns the headers of ours that nvcc read."""
    fatbin, rule = source.with_suffix(".fatbin"), source.with_suffix(".d")
    done = compiler.run([*flags, f"-I{INCLUDE}", "-MD", "-MF", rule, source, "-o", fatbin])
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
    return our_headers(rule.read_text())


def flags_for(family: Any, compiler: Compiler) -> list[str]:
    """For the PTX of the family's target, and for machine code where the table asks for it."""
    # Driver 580 loads a later release's machine code but not its PTX.
    is_wanted = {"always": True, "never": False, "without_ptx": compiler.release > VETTED_RELEASE}
    codes = [
        f"sm_{number}"
        for number, row in ARCHITECTURES.items()
        if number and family.runs_on(number) and is_wanted[row.machine_code]
    ]
    ptx = family.target.replace("sm_", "compute_")
    code = ",".join([*([family.target] if family.is_specific else codes), ptx])
    return [*FLAGS, f"-gencode=arch={ptx},code=[{code}]"]


def compile_kernel(folder: Path, symbol: str, compiler: Compiler) -> None:
    """Each install has its nvcc in a new place, so the build tool asks again for every kernel.

    A stamp beside each fatbin therefore lists what nvcc read, and hashes all that went into it.
    """
    kernel = next(kernel for kernel in list_kernels() if kernel.symbol == symbol)
    flags = flags_for(kernel.family, compiler)
    source, fatbin, stamp = (folder / f"{symbol}.{kind}" for kind in ("cu", "fatbin", "stamp"))
    cache = os.path.expanduser(os.environ.get("JAXCONV_KERNEL_CACHE", "").strip())
    texts = read_headers()  # Now, so that an edit during the compilation leaves the stamp stale.

    def digest(headers: list[str], texts: dict[str, str]) -> str:
        inputs = [compiler.version, flags, source.read_text(), *map(texts.get, headers)]
        return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]

    for known in (stamp, *(Path(cache).glob(f"{symbol}-*.stamp") if cache else ())):
        if known.exists() and known.with_suffix(".fatbin").exists():
            hashed, *headers = known.read_text().split("\n")
            if hashed == digest(headers, texts):
                break
    else:
        stamp.unlink(missing_ok=True)
        known, headers = stamp, run_nvcc(compiler, flags, source)
        hashed = digest(headers, texts)
    if known != stamp:
        stamp.unlink(missing_ok=True)
        shutil.copyfile(known.with_suffix(".fatbin"), fatbin)
    stamp.write_text("\n".join([hashed, *headers]))

    target, *inputs = (
        str(path).replace(" ", r"\ ") for path in (fatbin, *map(INCLUDE.joinpath, headers))
    )
    source.with_suffix(".d").write_text(f"{target}: {' '.join(inputs)}\n")
    if cache and known == stamp and hashed == digest(headers, read_headers()):
        Path(cache).mkdir(parents=True, exist_ok=True)
        for made in (fatbin, stamp):
            cached = Path(cache, f"{symbol}-{hashed}{made.suffix}")
            shutil.copyfile(made, cached.with_suffix(f".{os.getpid()}")).replace(cached)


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
