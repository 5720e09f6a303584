"""What is installed."""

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


def test_python_started_in_the_checkout_finds_the_extension():
    # There, the source folder comes before the installed package.
    root = str(pathlib.Path(__file__).parents[1])
    code = f"import sys; sys.path.insert(0, {root!r}); import jaxconv; print(jaxconv.__file__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith(root)


def test_a_build_gives_a_reason_exactly_when_it_lacks_cuda():
    assert _native.why_no_cuda is None if _native.has_cuda else _native.why_no_cuda
