"""Each folder of ffi/ includes only the layers below it."""

import pathlib
import re

FFI = pathlib.Path(__file__).parents[1] / "ffi"
SOURCES = sorted(path for suffix in ("cc", "cuh", "h") for path in FFI.rglob(f"*.{suffix}"))

# What each layer may include, beside itself. So no family includes another, and none is included.
BELOW = {
    "core": [],
    "cpu": ["core"],
    "cuda/common": ["core"],
    "cuda/runtime": ["core", "cuda/common"],
    "cuda/planning": ["core", "cuda/common", "cuda/runtime"],
    "cuda/families": ["core", "cuda/common", "cuda/runtime", "cuda/planning"],
    "cuda": ["core", "cuda/runtime", "cuda/planning"],
    "simulator": ["cuda/runtime"],  # It knows nothing of convolution.
    ".": ["core"],
}
# These show a layer to Python, and the simulator's runs the CUDA handler.
BINDINGS = {"cpu": ["."], "cuda": ["."], "simulator": [".", "core", "cuda", "cuda/planning"]}


def layer_of(path):
    folder = path.relative_to(FFI).parent
    if folder.parent.as_posix() == "cuda/families":
        return folder.as_posix()
    return next(name for above in (folder, *folder.parents) if (name := above.as_posix()) in BELOW)


def includes(path):
    names = re.findall(r'^#\s*include "(.+)"', path.read_text("utf-8"), re.MULTILINE)
    return [FFI / name for name in names if not name.startswith("xla/") and name != "build_facts.h"]


def test_every_folder_is_a_layer_and_every_include_starts_at_the_top():
    assert {path.parent for path in SOURCES if layer_of(path) == "."} == {FFI}
    assert {path.parent for path in SOURCES if layer_of(path) == "cuda"} == {FFI / "cuda"}
    assert {header for path in SOURCES for header in includes(path)} <= set(SOURCES)


def test_no_file_includes_a_layer_above_or_beside_its_own():
    wrong = []
    for path in SOURCES:
        layer = layer_of(path)
        allowed = [layer, *BELOW["cuda/families" if "families" in layer else layer]]
        allowed += BINDINGS[layer] if path.name == "bindings.cc" else []
        wrong += [(path, header) for header in includes(path) if layer_of(header) not in allowed]
    assert wrong == []


def test_device_code_and_host_code_share_only_plain_headers():
    def is_for_host(path):
        return path.suffix == ".cc" or layer_of(path) in ("cuda/runtime", "cuda/planning")

    for path in SOURCES:
        for header in includes(path):
            assert path.suffix == ".cuh" or header.suffix != ".cuh", (path, header)
            assert path.suffix != ".cuh" or not is_for_host(header), (path, header)
