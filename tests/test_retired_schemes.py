"""A retired scheme is no longer built, but whatever names it still works."""

import dataclasses
import pathlib
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from harness import (
    assert_same,
    check_exact,
    integer_operands,
    layer,
    needs_cuda_build,
    random_operands,
)

import jaxconv
from jaxconv import _native
from jaxconv._core import schemes
from jaxconv._primitives.primitive import run
from jaxconv._selection import cache
from jaxconv._system.cards import CARDS
from jaxconv._tuning.reference import reference

pytestmark = [needs_cuda_build, pytest.mark.usefixtures("on_cpu")]

ROOT = pathlib.Path(__file__).parents[1]
TABLE = pathlib.Path(schemes.__file__).with_suffix(".toml").read_text()

DENSE = layer((1, 8, 8, 64), 3, 64, "bfloat16", padding=1)
RAGGED = layer((1, 8, 8, 20), 3, 20, "bfloat16", padding=1)  # TMA cannot address its rows.
DEPTHWISE = layer((1, 8, 8, 32), 3, 32, "float32", padding=1, groups=32)


def scheme_of(family, index=0):
    return [s for s in jaxconv.TilingScheme.compiled() if s.kernel == family][index]


def table_without(successors):
    """schemes.toml, with these schemes retired."""
    table = TABLE
    for scheme, successor in successors.items():
        sizes = f"partition = {list(scheme.partition)}, stage = {list(scheme.stage)}"
        row = table.index(sizes, table.index(f"[{scheme.kernel}]"))
        table = f'{table[:row]}successor = "{successor.name}", {table[row:]}'
    return table


@pytest.fixture
def retire(monkeypatch, simulator):
    """Poses as a later release. Only the launches show that the old kernel is not used."""

    def retire(old, successor):
        families, retired = schemes.parse(table_without({old: successor}))
        monkeypatch.setattr(schemes, "_FAMILIES", families)
        monkeypatch.setattr(schemes, "_SUCCESSORS", retired)
        _native.cuda.set_successors(schemes.successors())
        jax.clear_caches()
        simulator.reset_counters()

    released = schemes.successors()
    yield retire
    _native.cuda.set_successors(released)
    jax.clear_caches()


def launched(simulator):
    return {symbol.removeprefix("jaxconv_") for symbol in simulator.counters()["launches"]}


def exported(convolution, tiling):
    f = jax.jit(lambda *a: run(convolution, *a, implementation="simulator", tiling=tiling))
    checks = jaxconv.DISABLED_SAFETY_CHECKS
    program = jax.export.export(f, disabled_checks=checks)(*convolution.operands)
    assert f'scheme = "{tiling.name}"' in program.mlir_module()
    return program


def test_the_build_leaves_out_a_retired_scheme_and_a_retired_family(tmp_path):
    shutil.copytree(ROOT / "cmake", tmp_path / "cmake")
    core = shutil.copytree(ROOT / "jaxconv" / "_core", tmp_path / "jaxconv" / "_core")

    def built():
        command = [sys.executable, "-B", "cmake/kernels.py", "generate", "out"]
        return set(subprocess.check_output(command, cwd=tmp_path, text=True).split(";"))

    before, gone = built(), [scheme_of("hopper"), scheme_of("hopper_series")]
    (core / "schemes.toml").write_text(table_without(dict.fromkeys(gone, scheme_of("hopper", 1))))
    assert built() == before - {f"jaxconv_{scheme.name}" for scheme in gone}
    assert "plan_hopper_series;" not in (tmp_path / "out" / "kernel_list.cc").read_text()


def test_a_successor_must_be_compiled_and_as_precise():
    one, other, depthwise = scheme_of("hopper"), scheme_of("hopper", 1), scheme_of("depthwise")
    for successors in ({one: one}, {one: other, other: scheme_of("hopper", 2)}, {depthwise: one}):
        with pytest.raises(ValueError, match=r"the successor of \w+ is '\w+'. Name a compiled"):
            schemes.parse(table_without(successors))


@pytest.mark.parametrize(("split_k", "is_split"), [(1, False), (3, True), (10**6, False)])
def test_a_tiling_runs_on_its_successor_with_its_split_if_possible(
    simulator, retire, split_k, is_split
):
    simulator.configure(multiprocessors=2)  # So that no split is worth choosing.
    old, new = scheme_of("hopper"), scheme_of("hopper", 1)
    retire(old, new)
    assert old not in jaxconv.TilingScheme.compiled()
    check_exact(DENSE, "simulator", dataclasses.replace(old, split_k=split_k))
    assert launched(simulator) == {new.name, *["dependent_reduce"] * is_split}


def test_the_handler_needs_no_kernel_for_a_retired_name(simulator, retire, monkeypatch):
    new = scheme_of("hopper")
    never_built = dataclasses.replace(new, stage=(1, 2, 3))
    monkeypatch.setattr(schemes, "_SUCCESSORS", {never_built: new.name})
    _native.cuda.set_successors(schemes.successors())
    check_exact(DENSE, "simulator", never_built)
    assert new.name in launched(simulator)


@pytest.mark.parametrize(("convolution", "family"), [(DENSE, "hopper"), (RAGGED, "portable")])
def test_an_old_program_runs_on_the_successor_or_else_on_what_can(
    simulator, retire, convolution, family
):
    old, new = scheme_of("portable"), scheme_of("hopper")
    program = exported(convolution, dataclasses.replace(old, split_k=2))
    retire(old, new)
    operands = integer_operands(convolution)
    assert_same(program.call(*operands), reference(convolution, *operands))
    [kernel] = launched(simulator) - {"reduce", "dependent_reduce"}
    assert kernel.startswith(new.name if family == "hopper" else family)
    assert not kernel.startswith(old.name)


def test_an_old_program_never_loses_the_bits_of_float32(simulator, retire):
    # The successor computes only weight gradients, and tensor cores would be faster at this shape.
    convolution = layer((2, 64, 64, 1), 7, 64, "float32", padding=1)
    assert not _native.cuda.plans(convolution.problem(), simulator.device())[0]["keeps_float32"]
    old = scheme_of("depthwise")
    program = exported(convolution, old)
    retire(old, scheme_of("depthwise_weight"))
    operands = random_operands(convolution)
    np.testing.assert_allclose(
        program.call(*operands), reference(convolution, *operands), rtol=1e-5, atol=1e-5
    )
    assert all(kernel.startswith("depthwise") for kernel in launched(simulator))


def test_a_call_that_needs_float32_carries_a_split_that_its_kernel_takes(simulator, retire):
    old, new = scheme_of("depthwise"), scheme_of("depthwise", 1)
    retire(old, new)
    check_exact(DEPTHWISE, "simulator", dataclasses.replace(old, split_k=2))
    assert launched(simulator) == {f"{new.name}_float32"}


def test_a_tuning_cache_gets_the_successor_but_not_the_victory(
    simulator, retire, monkeypatch, tmp_path
):
    def choice(device):
        [row] = jaxconv.explain(lambda *a: run(DENSE, *a), *DENSE.operands, device=device)
        return row.implementation

    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path))
    old, new = scheme_of("portable"), scheme_of("portable", 1)
    for kind in ("simulator", CARDS["a100"].kind):
        winners = {cache.key_of(DENSE): cache.Tuned(False, old.name, 2)}
        cache.store(cache.user_file(kind), kind, winners)
    assert choice("a100") == "cuda"

    retire(old, new)
    cache._load_revision.cache_clear()
    check_exact(DENSE, "simulator")
    assert launched(simulator) == {f"{new.name}_forward_bfloat16", "reduce"}
    assert choice("a100") == "xla"
