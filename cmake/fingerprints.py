"""Hashes the source of each kernel, and of the whole extension, which carries these hashes.

They tell which kernels have changed since a GPU ran them, and whether a build is stale.
"""

import functools
import hashlib
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # PYTHONSAFEPATH may have left it out.
from kernels import ROOT, headers_of, kernel_source, list_kernels, read_headers

_BUILT_FROM = (
    "CMakeLists.txt",
    "cmake/*.cmake",
    "cmake/*.py",
    *(f"ffi/**/*.{suffix}" for suffix in ("cc", "cuh", "h", "txt")),
    "jaxconv/_core/architectures.*",
    "jaxconv/_core/schemes.*",
)


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps(list(texts)).encode()).hexdigest()[:12]


@functools.cache
def _code(text: str) -> str:
    """Without comments and layout, which change nothing that a GPU has vouched for."""
    return " ".join(re.sub(r"//.*", "", text).split())


def of_kernels(host: str = "c++") -> dict[str, str]:
    texts, found = read_headers(), {}
    for kernel in list_kernels():
        headers = [texts[name] for name in headers_of(kernel.family.source, host)]
        found[kernel.symbol] = digest(map(_code, [kernel_source(kernel), *headers]))
    return found


@functools.cache
def of_extension() -> str:
    paths = sorted(path for pattern in _BUILT_FROM for path in ROOT.glob(pattern))
    return digest(path.read_text(encoding="utf-8") for path in paths)


def write_source(path: Path, host: str) -> None:
    content = json.dumps({"extension": of_extension(), "kernels": of_kernels(host)})
    function = f'const char* fingerprints() {{ return R"({content})"; }}'
    text = f"namespace jaxconv::cuda {{\n{function}\n}}\n"
    if not path.exists() or path.read_text() != text:  # Or every build would link again.
        path.write_text(text)


if __name__ == "__main__":
    write_source(Path(sys.argv[1]), sys.argv[2])
