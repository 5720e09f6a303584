""".ci/gpu, rehearsed in the simulator."""

import collections
import contextlib
import dataclasses
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import fingerprints
import pytest
from gpu_run import ROOT, defaults, extension, journal
from gpu_run.fold import fold
from gpu_run.records import MEASUREMENTS, OUTCOMES, PROBES, Records
from gpu_run.run import OutOfTime, Run
from gpu_run.stages import check, commands, profiles, sweep, timings
from harness import needs_cuda_build

import jaxconv
from jaxconv.__main__ import main
from jaxconv._primitives.primitive import run as compute
from jaxconv._system.devices import cores
from jaxconv._tools import check as check_command
from jaxconv._tools import record
from jaxconv._tools.bench.report import label, speedup

pytestmark = [needs_cuda_build, pytest.mark.usefixtures("on_cpu")]

CARD = "NVIDIA H100 NVL"


def entry(name, card="simulator"):
    value = {"test": "check", "subject": name, "source": "1"}
    where = {"driver": "1", "commit": "2", "extension": "3", "date": "4"}
    return journal.Entry("outcomes", name, value, card=card, **where)


def test_the_journal_outlives_a_torn_line_and_an_emptied_folder(tmp_path):
    first, second, work = (tmp_path / name for name in ("first", "second", "work"))
    journal.Journal([first, work]).add(entry("a"))
    with (work / journal.NAME).open("a") as file:
        file.write("\n" + entry("torn").line()[:40])
    journal.Journal([second, work]).add(entry("b"))
    assert journal.read(second) == journal.read(work) == [entry("a"), entry("b")]


def test_a_rehearsal_never_reaches_the_real_records(tmp_path):
    journal.Journal([tmp_path]).add(entry("a"))
    with pytest.raises(ValueError, match="holds a rehearsal"):
        fold([tmp_path], ROOT)


def test_a_stale_extension_is_built_again_and_a_fresh_one_is_not(tmp_path, monkeypatch, capsys):
    builds = []
    monkeypatch.setattr(extension, "build", lambda work, offline: builds.append(offline))
    extension.require_fresh(tmp_path)
    assert builds == []
    monkeypatch.setattr(fingerprints, "of_extension", lambda: "edited")
    extension.require_fresh(tmp_path)
    assert builds == [True]
    assert "is of other sources" in capsys.readouterr().out


@pytest.fixture
def run(tmp_path):
    """On a card of which nothing is on record."""
    return Run(CARD, "cuda", 1, time.time() + 60, tmp_path, ROOT, Records.load(ROOT), set())


@pytest.fixture
def executed(monkeypatch):
    """The commands that the stages would run. Each gets the answer of `executed.answer`."""

    class Commands(list):
        def answer(self, command):
            return "", None

    def execute(run, command, seconds=0, **settings):
        found.append(command)
        return found.answer(command)

    found = Commands()
    monkeypatch.setattr(Run, "execute", execute)
    return found


def test_a_command_cut_by_the_limit_is_no_failure(run):
    assert run.execute([sys.executable, "-c", "exit(3)"])[1].startswith("exit code 3")
    with pytest.raises(OutOfTime):
        dataclasses.replace(run, deadline=time.time() + 0.2).execute(["sleep", "30"])


def test_a_command_that_hangs_leaves_its_output_and_no_child(run, tmp_path):
    output, failure = run.execute(["sh", "-c", "echo so far; (sleep 1; echo late) & wait"], 0.5)
    assert (output, failure) == ("so far\n", "no answer within 0.5 s: so far\n")
    assert "so far" in (tmp_path / "log.txt").read_text()
    run.execute(["sh", "-c", f"(sleep 0.3; touch {tmp_path}/survivor) &"])
    time.sleep(0.6)
    assert not (tmp_path / "survivor").exists()


def test_a_broken_family_costs_three_trials_and_the_others_pass(run, simulator, monkeypatch):
    tried = collections.Counter()

    def attempt(name, trial, compiling):
        tried[family := trial[1].plan["family"]] += 1
        return "it hangs" if family == "hopper" else None

    monkeypatch.setattr(check_command, "_compile", lambda *trial: None)
    monkeypatch.setattr(check_command, "_try", attempt)
    monkeypatch.setattr(check, "is_in_scope", lambda family, implementation: True)
    run = dataclasses.replace(run, implementation="simulator")
    found = list(check.check(run))
    assert tried["hopper"] == len([finding for finding in found if finding.failure]) == 3
    passed = {finding.value["subject"] for finding in found if not finding.failure}
    assert passed >= {symbol for symbol in record.built_kernels() if "hopper_weights" in symbol}


def test_times_by_the_hosts_clock_stay_out_of_a_gpus_records(run):
    finding = journal.Finding("timings", "row", {})
    assert run.timed(finding, ["device", None]) == finding
    assert run.timed(finding, ["host"]).kind == journal.NOTE


def test_the_full_size_work_is_planned_and_skips_what_any_card_has_timed(run, monkeypatch):
    run.attempted.add(("headers", "bfloat16"))
    run = dataclasses.replace(run, implementation="simulator")
    monkeypatch.setattr(Run, "is_rehearsal", False)
    planned, benchmarks = [], []
    monkeypatch.setattr(timings, "time_tasks", lambda tasks, jobs: planned.extend(tasks) or ())
    monkeypatch.setattr(sweep, "run_benchmarks", lambda held, jobs: benchmarks.extend(held) or ())
    notes = [*timings.timings(run), *sweep.sweep(run)]
    assert {finding.kind for finding in notes} <= {journal.NOTE}

    timed = {label(r) for rows in run.records.timings.values() for r in rows.values()}
    timed = {name for name in timed if name.endswith("bfloat16")}
    assert len(timed | {task.name for task in planned}) == len(timed) + len(planned) == 114
    for _ in range(2):  # A model that was cut twice gives way.
        run.attempted.update((finding.kind, finding.name) for finding in notes)
        notes = list(timings.timings(run))
    assert notes == []
    highest = [benchmark for benchmark in benchmarks if benchmark.name.endswith("highest")]
    int8, fp8 = ([b for b in benchmarks if f"forward {t}" in b.name] for t in ("int8", "float8"))
    assert len(benchmarks) - len(highest) - len(int8) - len(fp8) == 108 + 36 + 108
    assert (len(int8), len(fp8)) == (33, 2 * 25)
    assert {b.runners["xla"].timed for b in highest + int8 + fp8} == {True}
    assert all(any("hopper_tf32x3" in name for name in b.runners) for b in highest)
    swept = {benchmark.name: benchmark.runners for benchmark in benchmarks}
    # The simulator has an H100's chip, so its present plans are the H100's.
    for layer in run.layers()[:18:6]:
        [now] = jaxconv.explain(
            functools.partial(compute, layer.convolution("forward"), implementation="cuda"),
            *layer.convolution("forward").operands,
            device="h100",
        )
        scheme, _, split = now.tiling.partition(" split_k=")
        assert f"{scheme}/{split or 1}" in swept[f"{layer.name} forward bfloat16"]


def test_the_sanitizer_vouches_only_for_what_it_launched(run, executed):
    def answer(command):
        if command[-1] == "portable":
            return "Invalid __global__ read at jaxconv_portable", "exit code 1"
        if command[-1] == "expand":
            return "Error: Device not supported", "exit code 255"
        return "launched: jaxconv_reduce\n" if command[-1] == "hopper" else "launched:\n", None

    executed.answer = answer
    findings = list(commands.sanitizer(run))
    assert [f.name for f in findings if f.kind == journal.NOTE] == ["sanitizer expand"]
    found = {f.value["subject"]: f.failure for f in findings if f.kind == "outcomes"}
    assert {command[0] for command in executed} == {"compute-sanitizer"}
    portable = {s for s in record.built_kernels() if re.match(r"jaxconv_portable_\d", s)}
    assert {symbol for symbol in found if found[symbol]} == portable
    assert found.keys() - portable == {"jaxconv_reduce"}


def test_the_suite_runs_the_files_that_test_the_cuda_kernels(run, executed):
    listing = "tests/test_api.py::a[cuda]\n" + "tests/test_schemes.py::b[cuda]\n" * 500
    executed.answer = lambda command: (listing, None)
    assert {f.value["subject"] for f in commands.suite(run)} == set(re.findall(r"\S+py", listing))
    collecting, *running = executed
    assert "tests/test_kernels.py" in collecting
    assert "tests/test_gpu_runtime.py" not in collecting
    workers = {command[-1]: int(command[command.index("-n") + 1]) for command in running}
    assert workers == {"tests/test_api.py": 1, "tests/test_schemes.py": min(8, cores())}


def test_the_worst_losers_are_profiled_once(run, executed):
    kernel = "jaxconv_reduce"
    csv = (
        '==PROF== Connected to process 7\n"ID","Kernel Name","Metric Name","Metric Unit",'
        f'"Metric Value"\n"0","{kernel}","Duration","ns","41,216"\n"0","{kernel}","","",""\n'
    )
    executed.answer = lambda command: (csv, None)
    found = list(profiles.profiles(run))
    assert {command[0] for command in executed} == {"ncu"}
    assert found[0].value["kernels"] == {kernel: {"Duration": "41,216 ns"}}
    rows = {name: row for rows in run.records.timings.values() for name, row in rows.items()}
    ratios = [speedup(rows[finding.name], "lax") for finding in found]
    assert ratios == sorted(ratios)
    assert ratios[-1] < 1
    run.records.profiles[CARD] = {finding.name: finding.value for finding in found}
    assert list(profiles.profiles(run)) == []


@pytest.mark.slow
def test_a_run_is_killed_resumed_and_folded(tmp_path, capsys):
    copy = tmp_path / "repository"
    for path in ("README.md", "docs", OUTCOMES, PROBES, defaults.TABLES):
        (copy / path).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, copy / path)

    def start(*arguments, machine):
        command = [sys.executable, ROOT / ".ci/gpu", *arguments, "--rehearse", "--jobs", "2"]
        command += ["--repository", copy, "--work", tmp_path / machine]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)

    def finish(*arguments, machine):
        process = start(*arguments, machine=machine)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return output

    def results(folder):
        return [(entry.kind, entry.name) for entry in journal.read(tmp_path / folder)]

    def kill_after_a_result(kind, folder, machine):
        process = start(tmp_path / folder, machine=machine)
        try:
            while kind not in dict(results(folder)):
                assert process.poll() is None, process.communicate()[0]
                time.sleep(0.05)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    # Twice on one machine, whose OUTDIR is new each time.
    kill_after_a_result("outcomes", "first", machine="a")
    kill_after_a_result("sweep", "second", machine="a")
    assert results("second")[: len(results("first"))] == results("first")
    assert len(set(results("second"))) == len(results("second"))
    assert "Out of time" in finish(tmp_path / "second", "--limit", "0", machine="a")

    # Then on another, which knows only the repository.
    assert fold([tmp_path / "second"], copy) == 0
    assert "0 failures. Nothing is left" in finish(tmp_path / "third", machine="b")
    again = {kind for kind, _ in set(results("second")) & set(results("third"))}
    assert again <= {
        "headers",
        "notes",
        "timings",
    }  # A row is timed again if the sweep changed its plan.
    finish("fold", tmp_path / "third", tmp_path / "first", machine="b")

    records = Records.load(copy)
    passed = {(o.test, o.subject) for o in records.outcomes.values() if o.card == "simulator"}
    assert {test for test, _ in passed} == {"check", "sanitizer", "suite", "probes"}
    assert {("check", "jaxconv_reduce"), ("sanitizer", "jaxconv_reduce")} <= passed
    assert (len(records.timings["simulator"]), len(records.sweep["simulator"])) == (9, 11)
    assert records.profiles["simulator"]
    table = defaults.table(records, "simulator")
    for key, row in defaults.timed_layers(records, "simulator").items():
        assert table[key].scheme == row["plans"][key]["scheme"]
    assert (copy / defaults.TABLES / "simulator.json").exists()
    assert (copy / "README.md").read_text(encoding="utf-8").count("| simulator") == 5
    assert main(["bench", "--load", str(copy / MEASUREMENTS / "simulator-float32.json")]) == 0

    capsys.readouterr()
    fold([tmp_path / "second", tmp_path / "third"], copy)
    assert "wrote" not in capsys.readouterr().out
    finish(tmp_path / "fourth", "check", "timings", "sweep", "suite", "sanitizer", machine="c")
    assert results("fourth") == []
