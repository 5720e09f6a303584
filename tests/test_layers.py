"""The package's folders are layers. Imports inside functions and for types count too."""

import ast
import graphlib
import pathlib

import pytest

import jaxconv

PACKAGE = pathlib.Path(jaxconv.__file__).parent

# A folder may import those below it. From _frontend down, this is the path of a call.
LAYERS = (
    "_tools",
    "_optimizer",
    "_frontend",
    "_primitives",
    "_lowering",
    "_tuning",
    "_selection",
    "_core",
    "_system",
)

MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(module):
    """Our modules that it names, and "jaxconv.__init__" if it uses the public names."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                found.add(whole if whole in (*MODULES, "jaxconv._native") else node.module)
    return {*found, *(f"{name}.__init__" for name in found)} & MODULES.keys()


def test_few_modules_are_loose_and_every_folder_is_a_layer():
    assert len(list(PACKAGE.glob("*.py"))) <= 8
    assert {path.parent.name for path in PACKAGE.glob("*/*.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    own = [module for module in MODULES if module.split(".")[1] == layer]
    assert own
    allowed = LAYERS[LAYERS.index(layer) :]
    upward = [
        (m, name) for m in own for name in imported_by(m) if name.split(".")[1] not in allowed
    ]
    assert upward == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: imported_by(module) - {module} for module in MODULES}
    assert "jaxconv._lowering.lower" in graph["jaxconv._primitives.primitive"]
    graphlib.TopologicalSorter(graph).prepare()
