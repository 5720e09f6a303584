"""What is installed, and what importing it does."""

import ast
import pathlib
import subprocess
import sys

import pytest

import jaxconv
from jaxconv import _native

PACKAGE = pathlib.Path(jaxconv.__file__).parent


def test_the_package_is_marked_as_typed():
    assert (PACKAGE / "py.typed").exists()


@pytest.mark.skipif(not _native.has_cuda, reason="built without CUDA")
def test_the_stubs_list_what_the_extension_has():
    def check(stub, real):
        named = {
            n.target.id if isinstance(n, ast.AnnAssign) else getattr(n, "name", "_"): n
            for n in stub.body
        }
        assert {n for n in named if n[0] != "_"} == {n for n in dir(real) if n[0] != "_"}
        for name, node in named.items():
            if isinstance(node, ast.ClassDef):
                check(node, getattr(real, name))

    check(ast.parse((PACKAGE / "_native.pyi").read_text()), _native)


def test_importing_from_a_checkout_is_silent_and_light():
    code = """
import sys, jax
before = set(sys.modules)
import jaxconv
added = {name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names
assert added <= {"jaxconv", "jax", "jaxlib"}, added
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
"""
    # As in an interactive Python there, the source folder comes before the installed package.
    root = str(pathlib.Path(__file__).parents[1])
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r}){code}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
