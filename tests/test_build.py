"""What the build asks for, which compilers it takes, and what it does without any."""

import json
import os
import pathlib
import shutil
import subprocess
import sys
import tomllib

import kernels
import pytest
from packaging.requirements import Requirement

ROOT = pathlib.Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the CUDA kernels need Linux")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc on PATH")


def allowed(requirements, name, python="3.13"):
    """The versions of a package that these requirements allow on a Python."""
    (found,) = (
        r
        for r in map(Requirement, requirements)
        if r.name == name and (not r.marker or r.marker.evaluate({"python_version": python}))
    )
    return found.specifier


@pytest.mark.parametrize(
    ("python", "oldest"), [("3.11", "0.10.2"), ("3.14", "0.10.2"), ("3.15", "0.11.1")]
)
def test_each_python_builds_against_its_oldest_jaxlib(python, oldest):
    assert allowed(PROJECT["build-system"]["requires"], "jaxlib", python) == f"=={oldest}"


def test_a_later_python_is_not_held_to_a_jaxlib_that_has_no_wheel_for_it():
    assert "1.0" in allowed(PROJECT["build-system"]["requires"], "jaxlib", "3.16")


def test_the_extras_avoid_the_jax_that_breaks_flax():
    versions = allowed(PROJECT["project"]["optional-dependencies"]["flax"], "jax")
    assert list(versions.filter(["0.10.2", "0.12.1", "0.12.2"])) == ["0.10.2", "0.12.1"]


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def mock_nvcc(folder, release, refuses="nothing", report=""):
    """Refuses the host compilers that match a pattern, and logs what it compiles beside itself."""
    return script(
        folder / "nvcc",
        f"""
        case "$*" in *--version) echo "Cuda compilation tools, release {release}, V"; exit;; esac
        case "$2" in {refuses}) echo 'math.h(1): error: "rsqrt" clashes; sorry'; exit 1;; esac
        case "$*" in *" -M "*) printf '%s\\n' 'null.o: /the\\ toolkit/cuda.h'; exit;; esac
        echo "$*" >>"$0.log"
        echo '{report}'
        for argument; do
          case "$option" in
            -o) echo code >"$argument";;
            -MF) echo "code : /usr/include/math.h $ffi/core/types.h" >"$argument";;
          esac
          case "$argument" in -I*) ffi=${{argument#-I}};; esac
          option=$argument
        done
        """,
    )


def run_tool(name, *arguments, **environment):
    inherited = {k: v for k, v in os.environ.items() if k != "JAXCONV_KERNEL_CACHE"}
    command = [sys.executable, "-B", ROOT / "cmake" / name, *arguments]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True)


def choose(nvccs, host, **environment):
    done = run_tool("toolchain.py", "--nvcc", *nvccs, "--host", host, **environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@on_linux
class TestChoice:
    @pytest.fixture
    def host(self, tmp_path):
        return script(tmp_path / "chosen++", "")

    def test_the_vetted_release_comes_first_with_the_chosen_host(self, tmp_path, host):
        nvccs = [mock_nvcc(tmp_path / r, r) for r in ("12.9", "13.10", "13.0", "14.0")]
        assert choose(nvccs, host) == {"nvcc": nvccs[2], "host": host, "include": "/the toolkit"}

    def test_another_host_comes_before_another_release(self, tmp_path, host):
        older = script(tmp_path / "bin" / "g++-14", "")
        nvccs = [mock_nvcc(tmp_path / r, r, refuses=host) for r in ("13.4", "13.0")]
        found = choose(nvccs, host, PATH=str(tmp_path / "bin"))
        assert (found["nvcc"], found["host"]) == (nvccs[1], older)

    def test_a_later_release_is_the_last_resort(self, tmp_path, host):
        nvccs = [mock_nvcc(tmp_path / "a", "13.0", refuses="*"), mock_nvcc(tmp_path / "b", "13.4")]
        assert choose(nvccs, host)["nvcc"] == nvccs[1]

    def test_without_cuda_13_the_reason_says_so(self, tmp_path, host):
        unrunnable = tmp_path / "for-another-processor"
        unrunnable.touch(mode=0o755)
        nvccs = [tmp_path / "absent", unrunnable, mock_nvcc(tmp_path, "12.9")]
        assert "no nvcc of CUDA 13" in choose(nvccs, host)["why_not"]

    def test_the_reason_quotes_the_compiler(self, tmp_path, host):
        why_not = choose([mock_nvcc(tmp_path, "13.0", refuses="*")], host)["why_not"]
        assert f'nvcc 13.0 fails with {host} (math.h(1): error: "rsqrt" clashes' in why_not
        assert "CUDAHOSTCXX" in why_not


@on_linux
class TestCompiling:
    @pytest.fixture
    def build(self, tmp_path):
        run_tool("kernels.py", "generate", tmp_path).check_returncode()
        return lambda nvcc: run_tool(
            "kernels.py",
            "compile",
            tmp_path,
            "--symbol",
            "jaxconv_reduce",
            "--nvcc",
            nvcc,
            "--host",
            "mine++",
        )

    def test_a_kernel_compiles_again_only_when_it_would_differ(self, tmp_path, build):
        def compiles(folder, release):
            build(mock_nvcc(tmp_path / folder, release)).check_returncode()
            return (tmp_path / folder / "nvcc.log").exists()

        assert compiles("first", "13.0")
        assert not compiles("moved", "13.0")
        assert compiles("upgraded", "13.1")
        with (tmp_path / "jaxconv_reduce.cu").open("a") as source:
            source.write("int edited;\n")
        assert compiles("edited", "13.1")

    def test_checkouts_share_a_kernel_while_the_headers_that_nvcc_read_agree(self, tmp_path):
        def compiles(name, edited=None):
            checkout = tmp_path / name
            for part in ("cmake", "ffi", "jaxconv"):
                others = shutil.ignore_patterns("*.so", "*.cc", "__pycache__")
                shutil.copytree(ROOT / part, checkout / part, ignore=others)
            if edited:
                with (checkout / "ffi" / edited).open("a") as header:
                    header.write("int edited;\n")
            tool, nvcc = checkout / "cmake" / "kernels.py", mock_nvcc(checkout, "13.0")
            run_tool(tool, "generate", checkout).check_returncode()
            options = ["--symbol", "jaxconv_reduce", "--nvcc", nvcc, "--host", "mine++"]
            cache = {"JAXCONV_KERNEL_CACHE": str(tmp_path / "cache")}
            run_tool(tool, "compile", checkout, *options, **cache).check_returncode()
            rule = f"{checkout}/jaxconv_reduce.fatbin: {checkout}/ffi/core/types.h\n"
            assert (checkout / "jaxconv_reduce.d").read_text() == rule
            assert (checkout / "jaxconv_reduce.fatbin").read_text() == "code\n"
            return (checkout / "nvcc.log").exists()

        assert compiles("first")
        assert not compiles("second")
        assert not compiles("third", edited="core/error.h")
        assert compiles("fourth", edited="core/types.h")
        assert not compiles("fifth")

    @pytest.mark.parametrize(("release", "needs_machine_code"), [("13.0", False), ("13.1", True)])
    def test_driver_580_never_has_to_read_later_ptx(
        self, tmp_path, build, release, needs_machine_code
    ):
        build(mock_nvcc(tmp_path, release)).check_returncode()
        command = (tmp_path / "nvcc.log").read_text()
        assert command.startswith("-ccbin mine++ ")
        assert ("sm_100,sm_110,sm_120" in command) == needs_machine_code

    @pytest.mark.parametrize(
        ("release", "report", "message", "stops"),
        [
            ("13.0", "8 bytes spill stores", "registers spill", True),
            ("13.5", "8 bytes spill stores", "registers spill", False),
            ("13.5", "(C7508) setmaxnreg ignored", "setmaxnreg is ignored", True),
        ],
    )
    def test_a_later_release_may_be_slow_but_not_unsafe(
        self, tmp_path, build, release, report, message, stops
    ):
        done = build(mock_nvcc(tmp_path, release, report=report))
        assert message in done.stdout + done.stderr
        assert bool(done.returncode) == stops
        assert (tmp_path / "jaxconv_reduce.fatbin").exists() != stops


def test_a_compilers_rule_is_read_whatever_the_paths():
    rule = "a\\ b.o : /c\\ d/e.h \\\n    /f\\#g$$.h\n"
    assert list(map(pathlib.Path.as_posix, kernels.prerequisites(rule))) == ["/c d/e.h", "/f#g$.h"]


@needs_nvcc
def test_a_kernels_hash_covers_every_header_that_nvcc_reads():
    # They would differ over an #include that depends on __CUDA_ARCH__, say.
    compiler = kernels.Compiler("nvcc", "c++")
    for source, family in {family.source: family for family in kernels.FAMILIES}.items():
        flags = [flag for flag in kernels.flags_for(family, compiler) if flag != "-fatbin"]
        path = kernels.INCLUDE / "cuda" / "families" / source
        rule = compiler.run([*flags, f"-I{kernels.INCLUDE}", "-M", "-w", "-x", "cu", path]).stdout
        assert set(kernels.our_headers(rule)) == set(kernels.headers_of(source, "c++"))


@needs_nvcc
def test_nvcc_works_where_gcc_is_too_new_for_it_and_glibc_has_rsqrt(tmp_path):
    (tmp_path / "math.h").write_text(
        """#include_next <math.h>
        #if defined(__USE_GNU)  // As in glibc 2.42.
        extern "C" double rsqrt(double) noexcept(true);
        #endif"""
    )
    # CUDA's own header sees a future GCC, and the C++ library the real one.
    (tmp_path / "cuda_runtime.h").write_text(
        """#include <stdlib.h>
        #pragma push_macro("__GNUC__")
        #undef __GNUC__
        #define __GNUC__ 99
        #include <crt/host_config.h>
        #pragma pop_macro("__GNUC__")
        #include_next <cuda_runtime.h>"""
    )
    host = script(tmp_path / "new++", f'exec c++ -I{tmp_path} "$@"')
    assert choose(["nvcc"], host)["host"] == host


@on_linux
@pytest.mark.slow
def test_without_a_working_nvcc_the_cpu_kernels_install_and_say_why(tmp_path):
    nvcc, site = mock_nvcc(tmp_path, "13.0", refuses="*"), tmp_path / "site"
    settings = [f"build-dir={tmp_path}/build", f"cmake.define.JAXCONV_NVCC={nvcc}"]
    settings.append("cmake.build-type=Unoptimised")
    install = [sys.executable, "-m", "pip", "install", "-v", "--no-deps", "--target", site, ROOT]
    done = subprocess.run([*install, *(f"-C{s}" for s in settings)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "WITHOUT ITS GPU KERNELS" in done.stdout + done.stderr

    code = """if True:
        import jax.numpy as jnp, jaxconv
        print(jaxconv.conv(jnp.ones((1, 3, 2)), jnp.ones((3, 2, 1)), implementation="cpu").max())
        print(jaxconv._native.has_cuda, jaxconv._native.why_no_cuda)"""
    output = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=site,
        text=True,
        env=os.environ | {"PYTHONPATH": str(site)},
    )
    assert output.startswith("6.0\nFalse nvcc 13.0 fails with")
    assert '"rsqrt" clashes; sorry' in output
