"""Finds an nvcc and a host compiler that can compile the kernels together. CMake runs it.

Prints JSON: `nvcc`, `host` and `include`, or else `why_not`.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # PYTHONSAFEPATH may have left it out.
from kernels import (
    FAMILIES,
    VETTED_RELEASE,
    Compiler,
    flags_for,
    headers_of,
    prerequisites,
    read_headers,
)

# Where the chosen compiler is too new for nvcc, a system often has an older one beside it.
OTHER_HOSTS = ("g++", *(f"g++-{version}" for version in range(16, 11, -1)), "clang++")


def installed(programs: Iterable[str]) -> list[str]:
    """Those that exist, each once."""
    found: dict[str, str] = {}
    for path in filter(None, map(shutil.which, programs)):
        found.setdefault(os.path.realpath(path), path)
    return list(found.values())


def system_includes(host: str) -> str:
    """None of our own code, since a mistake in that must fail the build."""
    texts, used = read_headers(), ""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):  # nvcc will say why.
        for source in {family.source for family in FAMILIES}:
            used += "".join(texts[name] for name in headers_of(source, host))
    return "".join(sorted(set(re.findall(r"#include <.+>\n", used))))


def complaint(compiler: Compiler) -> str | None:
    """Why this pair cannot compile the system headers that the kernels use."""
    with tempfile.TemporaryDirectory() as folder:
        trial = system_includes(compiler.host) + "__global__ void trial() {}\n"
        Path(folder, "trial.cu").write_text(trial)
        done = compiler.run([*flags_for(FAMILIES[0], compiler), "trial.cu"], folder)
    if done.returncode == 0:
        return None
    lines = done.stdout.strip().splitlines() or [f"exit status {done.returncode}"]
    return next((line for line in lines if re.search(r"\b(error|fatal)\b", line)), lines[0])


def include_folder(compiler: Compiler) -> str:
    """Where cuda.h is. nvcc may be a link or a wrapper script, so only it can say."""
    included = compiler.run(["-M", "-x", "cu", "-include", "cuda.h", os.devnull]).stdout
    return next(str(path.parent) for path in prerequisites(included) if path.name == "cuda.h")


def choose(nvccs: Iterable[str], hosts: Iterable[str]) -> dict[str, str]:
    """The first pair that works, with the releases nearest to the vetted one first."""
    pairs = itertools.starmap(Compiler, itertools.product(installed(nvccs), installed(hosts)))
    candidates = [pair for pair in pairs if pair.release[0] == VETTED_RELEASE[0]]
    complaints = []
    for compiler in sorted(candidates, key=lambda pair: pair.release):
        if (found := complaint(compiler)) is None:
            include = include_folder(compiler)
            return {"nvcc": compiler.nvcc, "host": compiler.host, "include": include}
        release = "{}.{}".format(*compiler.release)
        complaints.append(f"nvcc {release} fails with {compiler.host} ({found.strip()})")
    if not complaints:
        return {
            "why_not": "the build found no nvcc of CUDA 13. Reinstall jaxconv with pip's build "
            "isolation, which fetches one, or with one on PATH"
        }
    return {
        "why_not": f"{complaints[0]}. Reinstall jaxconv with CUDAHOSTCXX set to a compiler that "
        "nvcc can use, such as GCC 12 to 16"
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvcc", nargs="+", required=True, help="the candidates")
    parser.add_argument("--host", nargs="+", required=True, help="the preferred host compilers")
    options = parser.parse_args()
    print(json.dumps(choose(options.nvcc, [*options.host, *OTHER_HOSTS])))
