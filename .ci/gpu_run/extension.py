"""Finds or builds an extension that was compiled from the sources as they are now.

The Python code always comes from the checkout, so only the extension can be stale.
"""

import os
import subprocess
import sys
from pathlib import Path

from gpu_run import ROOT

_ASK = """
import json, jax.numpy
from jaxconv import _native
jax.numpy.ones(1)  # This fails if the extension was built for a newer jaxlib.
print(json.loads(_native.cuda.fingerprints())["extension"], _native.__file__)
"""


def put_on_path(work: Path) -> None:
    """For this process and those that it starts."""
    folders = [str(folder) for folder in (ROOT, work / "site", ROOT / ".ci", ROOT / "cmake")]
    (work / "site").mkdir(parents=True, exist_ok=True)
    sys.path[:0] = folders
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*folders, *inherited])


def flaw() -> str | None:
    """Why the extension that Python finds will not do."""
    import fingerprints

    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    asked = subprocess.run(
        [sys.executable, "-c", _ASK], env=environment, capture_output=True, text=True
    )
    if asked.returncode:
        return f"no extension with CUDA kernels loads ({asked.stderr.strip()[-200:]})"
    digest, path = asked.stdout.strip().split(maxsplit=1)
    return None if digest == fingerprints.of_extension() else f"{path} is of other sources"


def require_fresh(work: Path) -> None:
    if problem := flaw():
        print(f"Building, because {problem}. `.ci/gpu build` does so beforehand.", flush=True)
        build(work, offline=True)


def build(work: Path, offline: bool) -> None:
    """Offline, it takes nvcc and jaxlib's headers from the machine."""
    site, log = work / "site", work / "build.log"
    command = [sys.executable, "-m", "pip", "install", "--verbose", "--no-deps", "--upgrade"]
    if offline:
        command += ["--no-index", "--no-build-isolation", f"-Cbuild-dir={work / 'cmake'}"]
    with log.open("w") as file:
        built = subprocess.run([*command, "--target", site, ROOT], stdout=file, stderr=file)
    if built.returncode:
        raise ValueError(f"the build failed:\n{log.read_text(errors='replace')[-3000:]}")
    for copy in (site / "jaxconv").rglob("*.py"):
        copy.unlink()
    if problem := flaw():
        raise ValueError(f"after a build, {problem}. Delete what hides {site}.")
    print(f"The extension is in {site}.", flush=True)
