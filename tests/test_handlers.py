"""The native side trusts nothing: hand-made calls, and drivers that are missing or too old."""

import ctypes.util
import dataclasses
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from harness import FLOAT32, assert_same, fusing, integer_operands, layer, needs_cuda_build
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxconv import Operation, _native
from jaxconv._core.versions import V1, target_name
from jaxconv._tuning.reference import reference

GOOD = fusing(layer((2, 6, 7, 8), 3, 16, padding=1), bias_dtype=FLOAT32, residual=True)


@dataclasses.dataclass(eq=False)
class Call:
    """A custom call whose every part a test may change."""

    operands: list
    results: list
    params: dict
    options: dict

    @staticmethod
    def of(convolution):
        operands = [operand[None] for operand in integer_operands(convolution)]
        result = np.zeros((1, *convolution.result.shape), convolution.result_dtype)
        return Call(operands, [result, np.empty((1, 0), np.uint8)], **V1().attributes(convolution))

    def run(self, implementation):
        name = target_name(implementation, V1())
        f = jax.jit(lambda *arrays: call_p.bind(*arrays, call=self, name=name))
        return np.asarray(f(*self.operands)[0][0])


# jax.ffi.ffi_call cannot pass structs of arrays.
call_p = Primitive("hand_made")
call_p.multiple_results = True
call_p.def_abstract_eval(lambda *_, call, name: [jax.typeof(result) for result in call.results])
mlir.register_lowering(
    call_p,
    lambda ctx, *values, call, name: jax.ffi.ffi_lowering(name)(
        ctx, *values, params=call.params, options=call.options
    ),
)


def attribute(group, name, value):
    value = value if isinstance(value, str) else np.int64(value)
    return lambda call: getattr(call, group).update({name: value})


def tensor(group, index, change):
    def apply(call):
        getattr(call, group)[index] = change(getattr(call, group)[index])

    return apply


FAULTS = {
    "operation": (attribute("params", "operation", 3), "operation must be 0 to 2"),
    "other_operation": (attribute("params", "operation", 1), "does not fit"),
    "kernel_size": (attribute("params", "kernel_size", [3, 5]), "kernel_size is 5"),
    "rank": (attribute("params", "kernel_size", [3] * 4), "length of kernel_size"),
    "short_stride": (attribute("params", "stride", [1]), "one value for each"),
    "zero_stride": (attribute("params", "stride", [1, 0]), "stride must be"),
    "wrong_stride": (attribute("params", "stride", [1, 2]), "outputs on axis 1"),
    "huge_dilation": (attribute("params", "dilation", [1, 2**62]), "dilation must be"),
    "huge_padding": (attribute("params", "padding_low", [1, -(2**63)]), "padding must be"),
    "zero_groups": (attribute("params", "groups", 0), "groups must be"),
    "wrong_groups": (attribute("params", "groups", 2), "does not fit"),
    "activation": (attribute("options", "activation", 4), "activation must be"),
    "negative_split": (attribute("options", "split_k", -1), "split_k"),
    "unannounced_bias": (attribute("options", "has_bias", 0), "needs 3 operands"),
    "missing_attribute": (lambda call: call.params.pop("groups"), "(?i)attribute"),
    "missing_operand": (lambda call: call.operands.pop(), "needs 4 operands"),
    "missing_workspace": (lambda call: call.results.pop(), "2 results"),
    "short_x": (tensor("operands", 0, lambda x: x[:, :1]), "needs the batch"),
    "empty_x": (tensor("operands", 0, lambda x: x[:, :0]), "sizes must be"),
    "flat_x": (tensor("operands", 0, lambda x: x.reshape(1, -1)), "must have 4 axes"),
    "integer_x": (tensor("operands", 0, lambda x: x.astype(np.uint32)), "must be bfloat16"),
    "narrow_w": (tensor("operands", 1, lambda w: w.astype(np.float16)), "differ in type"),
    "short_bias": (tensor("operands", 2, lambda b: b[:, 1:]), "bias is"),
    "scalar_bias": (tensor("operands", 2, lambda b: b[0, 0]), "leading axis"),
    "short_residual": (tensor("operands", 3, lambda r: r[..., 1:]), "residual is"),
    "short_result": (tensor("results", 0, lambda y: y[:, :, 1:]), "outputs on axis 0"),
    "narrow_result": (tensor("results", 0, lambda y: y.astype(np.float16)), "must be float32"),
    "instances": (tensor("results", 1, lambda _: np.empty((2, 0), np.uint8)), "2 instances"),
    "workspace_type": (tensor("results", 1, lambda s: s.astype(np.int32)), "workspace must be"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_inconsistent_call_gets_an_error(implementation, fault):
    change, message = FAULTS[fault]
    call = Call.of(GOOD)
    change(call)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call.run(implementation)


@pytest.mark.parametrize("implementation", ["simulator", "cuda"], indirect=True)
@pytest.mark.parametrize(
    "change",
    [attribute("options", "scheme", "no_such_scheme"), attribute("options", "split_k", 2**40)],
    ids=["scheme", "split"],
)
def test_an_impossible_tiling_gets_an_error(implementation, change):
    call = Call.of(GOOD)
    change(call)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="no CUDA kernel"):
        call.run(implementation)


@pytest.mark.parametrize("workspace_bytes", [0, 300, 20_001])
@pytest.mark.parametrize("operation", Operation, ids=lambda o: o.name.lower())
def test_any_workspace_is_enough(implementation, operation, workspace_bytes):
    convolution = layer((4, 12, 12, 16), 3, 16, padding=1).with_operation(operation)
    call = Call.of(convolution)
    call.results[1] = np.empty((1, workspace_bytes), np.uint8)
    assert_same(call.run(implementation), reference(convolution, *integer_operands(convolution)))


# It has a version, and every other function fails.
MOCK_DRIVER = """
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return 999; }
int cuGetProcAddress_v2(const char* name, void** function) { *function = cuInit; return 0; }
"""


@needs_cuda_build
@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="there is a driver")
def test_a_missing_driver_gets_advice():
    with pytest.raises(RuntimeError, match=r"no CUDA driver.*Install NVIDIA driver 580"):
        _native.cuda.local_device()


@needs_cuda_build
@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler for a mock driver")
@pytest.mark.parametrize(
    ("version", "advice"),
    [
        (12040, "supports CUDA 12.4, but the kernels need 13.0. Install NVIDIA driver"),
        (13000, "failed with an unknown error. Run `jaxconv check`"),
    ],
    ids=["old", "failing"],
)
def test_a_bad_driver_gets_advice_and_xla(tmp_path, version, advice):
    library = tmp_path / "libcuda.so.1"
    build = ["cc", "-shared", "-fPIC", f"-DVERSION={version}", "-xc", "-", "-o", library]
    subprocess.run(build, input=MOCK_DRIVER, text=True, check=True)
    program = """if True:
        import jax, jaxconv
        x = jax.ShapeDtypeStruct((8, 8, 8), "bfloat16")
        print(jax.jit(jaxconv.conv).trace(x, x).lower(lowering_platforms=("cuda",)).as_text())
    """
    libraries = os.pathsep.join([str(tmp_path), os.environ.get("LD_LIBRARY_PATH", "")])
    environment = {**os.environ, "LD_LIBRARY_PATH": libraries, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "stablehlo.convolution" in done.stdout
    assert advice in done.stderr
