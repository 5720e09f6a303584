"""Environment variables work as people type them, or are refused by name."""

import logging
import os
import subprocess
import sys

import jax
import pytest
from harness import custom_calls, integers

import jaxconv
from jaxconv import _native
from jaxconv._system import devices, settings

pytestmark = pytest.mark.usefixtures("on_cpu")

X, W = integers((1, 4, 4, 8)), integers((3, 3, 8, 8))


@pytest.fixture(autouse=True)
def _uncapped_afterwards():
    yield
    _native.cpu.cap_instruction_set("")


def lower():
    jax.clear_caches()
    return jax.jit(jaxconv.conv).lower(X, W)


@pytest.mark.parametrize(("value", "runs"), [(" XLA\r", "xla"), ("Cpu", "cpu"), ("  ", "cpu")])
def test_the_implementation_takes_any_case_and_spaces(monkeypatch, value, runs):
    monkeypatch.setenv("JAXCONV_IMPLEMENTATION", value)
    assert custom_calls(lower()) == [runs]


@pytest.mark.parametrize(
    ("value", "is_on"),
    [*[(v, True) for v in ("1", " TRUE ", "On")], *[(v, False) for v in ("false", "0 ", "No", "")]],
)
def test_a_switch_means_what_it_says(monkeypatch, caplog, value, is_on):
    monkeypatch.setenv("JAXCONV_LOG", value)
    with caplog.at_level(logging.WARNING, "jaxconv"):
        lower()
    assert ("runs on cpu" in caplog.text) == is_on


def test_the_environment_caps_the_instruction_set(monkeypatch):
    widest_first = ["amx", "avx512_bf16", "avx512", "avx_vnni", "avx2", "baseline"]
    for i, cap in enumerate(widest_first):
        monkeypatch.setenv("JAXCONV_CPU_ISA", f" {cap.upper()} ")
        allowed = [isa for isa in widest_first[i:] if isa in _native.cpu.instruction_sets()]
        [row] = jaxconv.explain(jaxconv.conv, X, W)
        assert row.tiling.endswith(f"({allowed[0]})")
        vectors = {"amx": "avx512", "avx_vnni": "avx2"}.get(allowed[0], allowed[0])
        assert devices.processor().endswith(vectors)


def test_the_cap_holds_for_a_process_that_only_loads_programs():
    code = "import jaxconv; print(jaxconv._native.cpu.instruction_set())"
    environment = os.environ | {"JAXCONV_CPU_ISA": "Baseline"}
    output = subprocess.check_output([sys.executable, "-P", "-c", code], env=environment, text=True)
    assert output == "baseline\n"


@pytest.mark.parametrize(
    ("name", "value", "way_out"),
    [
        ("JAXCONV_IMPLEMENTATION", "gpu", "cuda"),
        ("JAXCONV_CPU_ISA", "avx3", "avx2"),
        ("JAXCONV_LOG", "loud", "true"),
        ("JAXCONV_AUTOTUNE", "2", "off"),
    ],
)
def test_a_bad_value_is_an_error_and_no_fallback(monkeypatch, name, value, way_out):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'.*{way_out}"):
        lower()


@pytest.mark.parametrize(
    ("own", "xdg", "folder"),
    [(" ~/Tune ", "", "Tune"), ("", "~/caches", "caches/jaxconv"), (" ", "", ".cache/jaxconv")],
)
def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path, own, xdg, folder):
    for name, value in {"HOME": tmp_path, "JAXCONV_CACHE_DIR": own, "XDG_CACHE_HOME": xdg}.items():
        monkeypatch.setenv(name, str(value))
    assert settings.cache_folder() == tmp_path / folder
