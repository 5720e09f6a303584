"""CUTLASS's convolutions give exact results in the simulator, and trip none of its detectors.

We did not write them, and they are right on real GPUs: where they fail, the simulator is wrong.
"""

import ctypes
import dataclasses
import functools
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, linear_transpose
from test_probes import UNCONFIRMED

pytestmark = [pytest.mark.calibration, pytest.mark.timeout(900)]

SOURCES = Path(__file__).parent / "calibration"
TYPES = {"bfloat16": "cutlass::bfloat16_t", "float16": "cutlass::half_t", "float32": "float"}
TYPES |= {"int8": "int8_t", "int32": "int32_t"}


@dataclasses.dataclass(frozen=True)
class Variant:
    operator: str
    rank: int
    dtype: str
    depth: int = 64  # Of a stage, which sets the swizzle.
    cluster: tuple[int, int] = (1, 1)
    result: str = "float32"
    tma_store: bool = False
    architecture: int = 90

    @property
    def is_int8(self):
        return self.dtype == "int8"

    def header(self):
        element = "cutlass::tfloat32_t" if self.dtype == "float32" else TYPES[self.dtype]
        types = f"using Element = {element}; using Sum = {'int32_t' if self.is_int8 else 'float'};"
        if self.architecture < 90:
            return types
        layout = f"cutlass::layout::TensorN{'DHW'[-self.rank :]}C"
        wgrad, depth = self.operator == "Wgrad", f"Shape<_{self.depth}>"
        schedule = "TmaWarpSpecialized" if self.tma_store else "NoSmemWarpSpecialized"
        return f"""
            constexpr auto kOperator = conv::Operator::k{self.operator};
            {types}
            using Result = {TYPES[self.result]};
            using OperandLayout = {layout};
            using ResultLayout = {"cutlass::layout::TensorKCSR" if wgrad else layout};
            using TileShape = Shape<_64, {"Shape<_64>" if wgrad else "_64"}, {depth}>;
            using Cluster = Shape<_{self.cluster[0]}, _{self.cluster[1]}, _1>;
            using Schedule = epilogue::{schedule};"""


VARIANTS = {
    "fprop_1d_tf32": Variant("Fprop", 1, "float32", depth=16),
    "fprop_2d_cluster": Variant("Fprop", 2, "bfloat16", 64, (2, 2), "bfloat16", tma_store=True),
    "fprop_3d": Variant("Fprop", 3, "float16", depth=16),
    "dgrad_2d": Variant("Dgrad", 2, "bfloat16", depth=32),
    "wgrad_2d": Variant("Wgrad", 2, "float16", cluster=(2, 1)),
    "fprop_2d_sm80": Variant("Fprop", 2, "bfloat16", architecture=80),
    "fprop_2d_int8": Variant("Fprop", 2, "int8", 128, (2, 1), "int32"),
    "fprop_2d_int8_sm80": Variant("Fprop", 2, "int8", result="int32", architecture=80),
}

# The last `rank` entries apply: sizes, taps, stride, dilation, low and high padding.
GEOMETRIES = {
    "padded": [(3, 9, 14), (3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1), (1, 1, 1)],
    "strided": [(5, 11, 37), (2, 3, 4), (2, 2, 3), (1, 1, 1), (0, 1, 2), (1, 0, 1)],
    "dilated": [(4, 10, 21), (2, 2, 3), (1, 1, 1), (2, 3, 2), (1, 0, 2), (0, 2, 1)],
    "both": [(5, 12, 30), (2, 3, 2), (1, 3, 2), (3, 2, 3), (2, 2, 0), (1, 1, 3)],
}


@functools.cache
def build(variant, fallback):
    """The variant's PTX and host library. A build takes half a minute, so it is kept by content."""
    package = importlib.metadata.distribution("nvidia-cutlass")
    cutlass = Path(package.locate_file("cutlass_library/source"))
    source = SOURCES / f"sm{variant.architecture}.cu"
    target = "compute_90a" if variant.architecture == 90 else "compute_80"
    flags = ["-std=c++17", "-shared", "-Xcompiler=-fPIC", "--expt-relaxed-constexpr", "-DNDEBUG"]
    flags += ["-w", "--keep", f"-gencode=arch={target},code={target}"]
    inputs = [package.version, subprocess.check_output(["nvcc", "--version"]), flags]
    inputs += [variant.header(), source.read_text(), (SOURCES / "host.h").read_text()]
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    cache = Path(os.environ.get("JAXCONV_KERNEL_CACHE") or fallback)
    ptx, library = cache / f"cutlass-{digest}.ptx", cache / f"cutlass-{digest}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as name:
            work = Path(name)
            (work / "variant.h").write_text(variant.header())
            includes = [f"-I{path}" for path in (work, cutlass / "include")]
            includes.append(f"-I{cutlass}/tools/util/include")
            subprocess.run(
                ["nvcc", *flags, *includes, source, "-o", "host.so"], cwd=work, check=True
            )
            (work / f"{source.stem}.ptx").replace(ptx)
            (work / "host.so").replace(library)
    return ptx.read_text(), ctypes.CDLL(str(library))


def reference(variant, geometry, channels, filters):
    """Small integer operands, in CUTLASS's order and layouts, and their exact result."""
    size, taps, stride, dilation, low, high = geometry
    axes = "DHW"[-variant.rank :]
    conv = functools.partial(
        lax.conv_general_dilated,
        window_strides=stride,
        padding=list(zip(low, high, strict=True)),
        rhs_dilation=dilation,
        dimension_numbers=(f"N{axes}C", f"O{axes}I", f"N{axes}C"),
    )
    random = np.random.default_rng(0)

    def draw(*shape):
        if variant.is_int8:
            return random.integers(-128, 128, shape, np.int32)
        return random.integers(-3, 4, shape).astype(np.float32)

    x, w = draw(2, *size, channels), draw(filters, *taps, channels)
    y = conv(x, w)
    dy = draw(*y.shape)
    if variant.operator == "Fprop":
        return x, w, y
    if variant.operator == "Dgrad":
        return dy, w, *linear_transpose(lambda x: conv(x, w), x)(dy)
    return dy, x, *linear_transpose(lambda w: conv(x, w), w)(dy)


CASES = [
    (name, geometry)
    for name, variant in VARIANTS.items()
    for geometry, (_, _, stride, *_) in GEOMETRIES.items()
    if variant.operator != "Dgrad" or max(stride) == 1  # CUTLASS has no strided dgrad for Hopper.
]


@pytest.mark.parametrize(("name", "geometry"), CASES)
def test_cutlass_is_exact_and_clean(name, geometry, simulator, driver, tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.fail("the calibration needs nvcc on PATH")
    variant = VARIANTS[name]
    # CUTLASS loads its weights through maps whose strides descend.
    guess = "tiled_strides_descend" in UNCONFIRMED
    simulator.configure(variant.architecture, seed=CASES.index((name, geometry)), unconfirmed=guess)
    ptx, host = build(variant, tmp_path_factory.getbasetemp())
    rows = [row[-variant.rank :] for row in GEOMETRIES[geometry]]
    channels, filters = 144 if variant.is_int8 else 72, 88  # Ragged in every tile.
    *operands, want = reference(variant, rows, channels, filters)
    a, b = (driver.upload(operand.astype(jnp.dtype(variant.dtype))) for operand in operands)
    result = driver.upload(
        np.full(want.shape, -1 if variant.is_int8 else np.nan, jnp.dtype(variant.result))
    )

    described = np.array(
        [2, channels, filters, *(n for row in rows for n in (*row, 0, 0)[:3])], "i4"
    )
    launch = np.zeros(2048, np.uint32)
    pointers = described.ctypes.data, a.address, b.address, result.address, simulator.entry_point()
    host.prepare.restype = ctypes.c_bool
    assert host.prepare(*map(ctypes.c_void_p, (*pointers, launch.ctypes.data)))
    *grid, threads, shared, parameter_bytes = launch[:6].tolist()

    driver.launch(
        ptx,
        launch[6:].view(np.uint8)[:parameter_bytes],
        name=re.search(r"\.entry (\w+)", ptx)[1],
        grid=grid,
        block=threads,
        shared=shared,
        cluster=variant.cluster,
    )
    rounded = np.asarray(want).astype(jnp.dtype(variant.result))
    np.testing.assert_array_equal(result.read().astype(float), rounded.astype(float))
