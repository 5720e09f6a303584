"""What has been released keeps working. Add to this file; never change what it pins."""

import dataclasses
import inspect
import json
import os
import pathlib
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from harness import assert_same_trees, integers
from programs.export_fixture import program
from programs.export_quantised_fixture import program as in_int8
from programs.export_steps_fixture import program as with_steps
from programs.pickle_fixture import values
from unfused import assert_close_trees

import jaxconv
from jaxconv._core.schemes import retired

DATA = pathlib.Path(__file__).with_name("data")

OPTIONS = (
    "dilation=1, groups=1, bias=None, residual=None, activation=None, precision=None, "
    "preferred_element_type=None, params=None, tiling=None, implementation=None, "
    "pad_mode='constant', upsample=1, input_scale=None, input_shift=None, input_activation=None, "
    "state=None, segment_ids=None, scale=None, residual_after_activation=False, norm=None, "
    "norm_scale=None, norm_bias=None, norm_epsilon=1e-06, statistics=None, "
    "input_zero_point=None, result_quantum=None, result_zero_point=None"
)
SIGNATURES = {
    "conv": f"(x, w, *, stride=1, padding='SAME', {OPTIONS})",
    "conv_transpose": f"(x, w, *, stride=1, padding='SAME', output_padding=0, {OPTIONS})",
    "conv_general_dilated": (
        "(lhs, rhs, window_strides, padding, lhs_dilation=None, rhs_dilation=None, "
        "dimension_numbers=None, feature_group_count=1, batch_group_count=1, precision=None, "
        "preferred_element_type=None, out_sharding=None, *, implementation=None)"
    ),
    "ConvolutionParams": (
        "(kernel_size, stride=1, dilation=1, padding=0, groups=1, dimensionality=None, "
        "operation=<Operation.FORWARD: 0>)"
    ),
    "TilingScheme": (
        "(*, kernel, tile, partition, stage, stages=1, swizzle=0, double_buffered=False, "
        "cluster=1, split_k=None)"
    ),
    "autotune": "(f, *args)",
    "convs_saveable": "(primitive, *args, **params)",
    "explain": "(f, *args, device=None)",
    "optimize": "(f=None, *, implementation=None)",
    "patch": "(implementation=None)",
    "patch_everywhere": "(enabled=True, *, implementation=None)",
    "share_tuning": "()",
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures_are_pinned(name):
    assert signature(getattr(jaxconv, name)) == SIGNATURES[name]


def test_every_public_name_is_pinned():
    assert set(jaxconv.__all__) == {*SIGNATURES, "DISABLED_SAFETY_CHECKS", "Operation"}
    numbers = {operation.name: operation.value for operation in jaxconv.Operation}
    assert numbers == {"FORWARD": 0, "BACKWARD_DATA": 1, "BACKWARD_WEIGHT": 2}
    (row,) = jaxconv.explain(jaxconv.conv, *[integers((1, 1, 1))] * 2)
    columns = "operation shapes options implementation kernel tiling workspace_bytes reason"
    assert list(dataclasses.asdict(row)) == [*columns.split(), "collectives"]


def test_every_released_scheme_is_compiled_or_retired():
    accepted = [vars(scheme) for scheme in (*jaxconv.TilingScheme.compiled(), *retired())]
    for released in json.loads((DATA / "schemes.json").read_text()):
        assert {**released, "split_k": None} in json.loads(json.dumps(accepted))


def test_the_drop_in_has_laxs_signature():
    laxs = signature(jax.lax.conv_general_dilated)
    assert SIGNATURES["conv_general_dilated"] == f"{laxs[:-1]}, *, implementation=None)"


def test_a_program_exported_by_the_first_release_still_runs(implementation):
    loaded = jax.export.deserialize((DATA / f"exported_v1_{implementation}.bin").read_bytes())
    arrays = integers((3, 9, 8, 16)), integers((3, 2, 8, 16)) / 8, integers((16,))
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(lambda *arrays: program(*arrays, "xla"))(*arrays)
    for got, wanted in zip(loaded.call(*arrays), want, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


def test_a_program_exported_with_the_second_version_of_the_call_still_runs(implementation):
    loaded = jax.export.deserialize((DATA / f"exported_v2_{implementation}.bin").read_bytes())
    assert f"jaxconv_{implementation}_v2" in loaded.mlir_module()
    arrays = integers((3, 9, 8, 16)), integers((3, 2, 8, 16)) / 8, integers((16,)) / 2
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(lambda *arrays: with_steps(*arrays, "xla"))(*arrays)
    # In the gradients, a GPU rounds what is no longer an integer to tf32.
    assert_close_trees(loaded.call(*arrays), want, 2e-5 if implementation == "cpu" else 4e-3)


def test_a_program_exported_with_int8_still_runs(implementation):
    loaded = jax.export.deserialize((DATA / f"exported_v2_int8_{implementation}.bin").read_bytes())
    assert f"jaxconv_{implementation}_v2" in loaded.mlir_module()
    arrays = integers((3, 9, 8, 16)), integers((3, 2, 16, 16))
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(lambda *arrays: in_int8(*arrays, "xla"))(*arrays)
    assert_same_trees(loaded.call(*arrays), want)


def test_what_the_first_release_pickled_still_loads():
    loaded, current = pickle.loads((DATA / "values-v1.pickle").read_bytes()), values()
    assert len(loaded) == 10
    assert loaded == {name: current[name] for name in loaded}
    assert pickle.loads(pickle.dumps(current)) == current


def test_importing_is_silent_and_starts_nothing():
    # The device count can only be set before a backend starts.
    script = """if True:
        import sys, jax, jaxconv
        jax.config.update("jax_num_cpu_devices", 3)
        assert len(jax.devices()) == 3
        assert not {"flax", "jax.extend", "matplotlib", "torch"} & set(sys.modules)
        assert set(jaxconv.__all__) <= set(dir(jaxconv))
        from jaxconv import *
        assert "bind" not in vars(jax.lax.conv_general_dilated_p)
    """
    environment = {**os.environ, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_only_one_file_uses_private_jax_modules():
    sources = list(pathlib.Path(jaxconv.__file__).parent.rglob("*.py"))
    assert sources
    assert [source.name for source in sources if "jax._src" in source.read_text()] == ["private.py"]
