"""A dtype or an activation that the CUDA kernels do not handle must fail to compile."""

import re
import shutil
import subprocess
from pathlib import Path

import kernels
import pytest

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc on PATH")

SOURCE = """
#include "cuda/common/epilogue.cuh"
#include "cuda/common/ptx/mma.cuh"
#include "cuda/common/ptx/wgmma.cuh"
#include "cuda/common/vector.cuh"
using namespace jaxconv;
using namespace jaxconv::cuda;

__global__ void use(char* memory, Nonlinearity activation) {
  float sums[4];
  load_vector<Dtype::kNew>(sums, memory);
  ptx::mma<Dtype::kNew>(sums, {}, 0, 0);
  ptx::WgmmaText<Dtype::kNew, false, false> text;
  activate(activation, sums);
  store_vector<Dtype::kNew>(memory, sums);
}
"""


def test_each_choice_objects_to_a_new_enumerator(tmp_path):
    types = (kernels.INCLUDE / "core" / "types.h").read_text()
    for table, row in [("FLOATS", 'ROW(kNew, "new", 2)'), ("ACTIVATIONS", 'ROW(kNew, "new", 99)')]:
        types = types.replace(
            f"#define JAXCONV_{table}(ROW)", f"#define JAXCONV_{table}(ROW) {row}"
        )
    (tmp_path / "core").mkdir()
    (tmp_path / "core" / "types.h").write_text(types)  # It hides the real one.
    (tmp_path / "use.cu").write_text(SOURCE)

    flags = [flag for flag in kernels.FLAGS + kernels.HOST_FLAGS if flag != "-fatbin"]
    command = ["nvcc", *flags, "-ptx", "-I.", f"-I{kernels.INCLUDE}", "use.cu"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    failed = re.findall(r"(\S+)\(\d+\): error: static assertion failed", report)
    assert sorted(Path(path).name for path in failed) == [
        *("activation.cuh", "mma.cuh", "numeric.cuh", "vector.cuh", "vector.cuh")
    ], report
    assert re.search(r"incomplete type.*WgmmaText", report), report
