"""What is installed."""

import pathlib
import subprocess
import sys

import jaxconv
from jaxconv import _native

PACKAGE = pathlib.Path(jaxconv.__file__).parent


def test_the_package_is_marked_as_typed():
    assert (PACKAGE / "py.typed").exists()


def test_python_started_in_the_checkout_finds_the_extension():
    # There, the source folder comes before the installed package.
    root = str(pathlib.Path(__file__).parents[1])
    code = f"import sys; sys.path.insert(0, {root!r}); import jaxconv; print(jaxconv.__file__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith(root)


def test_a_build_gives_a_reason_exactly_when_it_lacks_cuda():
    assert _native.why_no_cuda is None if _native.has_cuda else _native.why_no_cuda
