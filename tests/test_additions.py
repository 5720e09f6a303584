"""What happens when the native side gets a new dtype, activation, fused tensor or call version."""

import ctypes
import pathlib
import re
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from test_handlers import GOOD, Call, call_p

ROOT = pathlib.Path(__file__).parents[1]
LAST_TENSOR = '"peak",              kResult,  kResult, kFloatPerImage)'
NEW_TENSOR = 'ROW(kNew, "new", kOperand, kInput, kWhole)'

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs c++"),
]


def compile_cxx(*arguments):
    flags = ["-std=c++20", "-Werror=switch", "-isystem", jax.ffi.include_dir()]
    return subprocess.run(["c++", *flags, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("header", "row", "addition", "complaint"),
    [
        ("types.h", 'ROW(kFloat32, "float32", 4)', 'ROW(kNew, "new", 1)', "elements.h.*kNew"),
        ("types.h", 'ROW(kRelu, "relu", 1)', 'ROW(kNew, "new", 99)', "activations.h.*kNew"),
        ("fusion.h", LAST_TENSOR, NEW_TENSOR, "which step a new tensor implies"),
        ("fusion.h", "bool residual_is_late = false;", "float slope;", "fusion.cc.*error"),
    ],
    ids=["dtype", "activation", "tensor", "parameter"],
)
def test_nothing_compiles_until_an_addition_is_known(tmp_path, header, row, addition, complaint):
    text = (ROOT / "ffi/core" / header).read_text()
    assert text.count(row) == 1
    (tmp_path / "core").mkdir()
    (tmp_path / "core" / header).write_text(text.replace(row, f"{row} {addition}"))
    includes = [f"-I{tmp_path}", f"-I{ROOT}/ffi"]
    source = "core/fusion.cc" if header == "fusion.h" else "cpu/kernels/variant.cc"
    run = compile_cxx("-fsyntax-only", *includes, ROOT / "ffi" / source)
    assert run.returncode != 0
    assert re.search(complaint, run.stderr), run.stderr


def test_two_versions_of_the_custom_call_reach_one_backend(tmp_path):
    sources = [ROOT / "tests/programs/second_version.cc", *ROOT.glob("ffi/core/*.cc")]
    run = compile_cxx("-shared", "-fPIC", f"-I{ROOT}/ffi", *sources, "-o", tmp_path / "versions.so")
    assert run.returncode == 0, run.stderr
    library = ctypes.CDLL(tmp_path / "versions.so")
    jax.ffi.register_ffi_target("first_version", jax.ffi.pycapsule(library.first))
    jax.ffi.register_ffi_target("second_version", jax.ffi.pycapsule(library.second))

    call = Call.of(GOOD)
    _, w, _, residual = call.operands
    w[...], residual[...] = 5, 7

    def first(*arrays):
        return call_p.bind(*arrays, call=call, name="first_version")

    def second(*arrays):
        sizes = {name: call.params[name] for name in ("kernel_size", "stride", "dilation")}
        return jax.ffi.ffi_call("second_version", call.results)(
            *arrays,
            **sizes,
            padding=call.params["padding_low"],
            tensors="bias residual",
            activation="silu",
        )

    with jax.default_device(jax.devices("cpu")[0]):
        facts = [np.ravel(jax.jit(f)(*call.operands)[0])[:6] for f in (first, second)]
    np.testing.assert_array_equal(facts, [[9, 1, 0, 1, 5, 7], [9, 1, 2, 1, 5, 7]])
