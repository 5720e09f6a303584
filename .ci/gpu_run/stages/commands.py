"""The stages that run other programs and time nothing: the tests, the sanitizer, the probes."""

import collections
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import fingerprints
from kernels import list_kernels

from gpu_run import ROOT
from gpu_run.journal import NOTE, Finding
from gpu_run.launch import LAUNCHED
from gpu_run.records import PROBES, read_probes
from gpu_run.run import Run
from gpu_run.stages.check import is_in_scope, outcome
from jaxconv._system.devices import cores
from jaxconv._tools import record

_RUNTIME = "tests/test_gpu_runtime.py"
_REHEARSED = ["tests/test_compatibility.py"]
_TESTS_FOR_A_WORKER, _MOST_WORKERS = 40, 8
_SANITIZER_SECONDS = 300
_PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_PYTEST += ["--timeout=120", "--timeout-method=thread"]
_NO_TESTS = "exit code 5:"
_SANITIZER = ["compute-sanitizer", "--kernel-name", "kns=jaxconv_", "--report-api-errors", "no"]
_SANITIZER += ["--print-limit", "20", "--error-exitcode", "1"]


def _side_by_side(
    work: Callable[[str], list[Finding]], names: Iterable[str], cores_each: int
) -> Iterator[Finding]:
    threads = ThreadPoolExecutor(max(1, cores() // cores_each))
    try:
        for finished in as_completed([threads.submit(work, name) for name in names]):
            yield from finished.result()
    finally:
        threads.shutdown(cancel_futures=True)


def _missing_files(run: Run, files: Iterable[str]) -> list[str]:
    return list(run.missing("suite", dict.fromkeys(files, fingerprints.of_extension())))


def runtime(run: Run) -> Iterator[Finding]:
    """CUDA graphs, and the profiler that all timings rest on. These need the GPU to themselves."""
    for file in _missing_files(run, [_RUNTIME]):
        _, failure = run.execute([*_PYTEST, file], JAXCONV_PROBE_OUTPUT=str(run.out))
        yield outcome("suite", file, fingerprints.of_extension(), failure)


def suite(run: Run) -> Iterator[Finding]:
    """The tests of the CUDA kernels, file by file, the longest first."""
    source = fingerprints.of_extension()
    files = [f"tests/{path.name}" for path in ROOT.glob("tests/test_*.py")]
    files = _missing_files(run, _REHEARSED if run.is_rehearsal else set(files) - {_RUNTIME})
    if not files:
        return
    selection = [*_PYTEST, "-k", run.implementation]
    listing, failure = run.execute([*selection, "--collect-only", *files])
    counts = collections.Counter(re.findall(r"^(\S+\.py)::", listing, re.MULTILINE))
    if failure and not failure.startswith(_NO_TESTS):
        yield Finding(NOTE, "collecting the tests", {}, failure)

    def test(file: str) -> list[Finding]:
        workers = ["-n", str(min(1 + counts[file] // _TESTS_FOR_A_WORKER, _MOST_WORKERS, cores()))]
        workers += ["-p", "replace_lost_workers", "--max-worker-restart=20"]
        return [outcome("suite", file, source, run.execute([*selection, *workers, file])[1])]

    yield from _side_by_side(test, [file for file, _ in counts.most_common()], 4)


def sanitizer(run: Run) -> Iterator[Finding]:
    """The trials of each family of kernels under memcheck, which needs a GPU."""
    sources = record.built_kernels()
    missing = run.missing("sanitizer", sources)
    families = {k.symbol: k.family.name for k in list_kernels() if k.scheme}

    def sanitize(family: str) -> list[Finding]:
        launch = [sys.executable, "-m", "gpu_run.launch", "family", run.implementation, family]
        # XLA's own allocator would hide an overrun inside its pool.
        output, failure = run.execute(
            launch if run.is_rehearsal else [*_SANITIZER, *launch],
            _SANITIZER_SECONDS,
            XLA_PYTHON_CLIENT_ALLOCATOR="platform",
        )
        if failure and ("jaxconv_" not in output or "not supported" in output):
            return [Finding(NOTE, f"sanitizer {family}", {}, f"it could not run: {failure}")]
        if failure:
            symbols = [symbol for symbol in families if families[symbol] == family]
        else:  # Those that only assist are among them.
            symbols = output.partition(LAUNCHED)[2].partition("\n")[0].split()
        return [outcome("sanitizer", symbol, sources[symbol], failure) for symbol in symbols]

    # A kernel that only assists has no trials of its own, so a change to it needs every family's.
    needs_all = any(s not in families and status != "never" for s, status in missing.items())
    wanted = [family for symbol, family in families.items() if needs_all or symbol in missing]
    in_scope = (f for f in dict.fromkeys(wanted) if is_in_scope(f, run.implementation))
    untried = (family for family in in_scope if (NOTE, f"sanitizer {family}") not in run.attempted)
    return _side_by_side(sanitize, untried, 2)


def probes(run: Run) -> Iterator[Finding]:
    """The small kernels that compare the simulator with the hardware."""
    folder = ROOT / PROBES.parent
    source = fingerprints.digest(p.read_text("utf-8") for p in sorted(folder.glob("probe*.py")))
    if not run.missing("probes", {"probes": source}):
        return
    with tempfile.TemporaryDirectory() as scratch:
        command = [
            sys.executable,
            str(folder / "probe.py"),
            scratch,
            *["--simulator"] * run.is_rehearsal,
        ]
        output, failure = run.execute(command, PYTHONSAFEPATH="")
        found = {} if failure else read_probes(Path(scratch, PROBES.name))["results"]
    known = read_probes(run.repository / PROBES)["results"]
    new = {name: {"result": found[name], "on": run.card} for name in found.keys() - known.keys()}
    yield Finding("probes", "probes", new)

    def differs(name: str) -> bool:  # A refusal is text, whose words depend on the driver.
        is_refused = all(isinstance(results[name], str) for results in (found, known))
        return not is_refused and found[name] != known[name]

    if different := sorted(filter(differs, found.keys() & known.keys())):
        failure = f"these differ from the record: {' '.join(different)}"
    elif ": no result" in output:
        failure = "some ran out of time"
    yield outcome("probes", "probes", source, failure)
