"""Two processes of one job, on this machine."""

import os
import pathlib
import socket
import subprocess
import sys
import types

import jax
import pytest

import jaxconv
from jaxconv._selection import hosts
from jaxconv._system import cards


def run_together(script, *settings, arguments=()):
    """What each process prints, given its own environment variables."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, pathlib.Path(__file__).with_name("programs") / script, address]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([*command, str(rank), *arguments], env=os.environ | own, **pipes)
        for rank, own in enumerate(settings)
    ]
    try:
        outputs = [worker.communicate(timeout=600) for worker in workers]
        assert [worker.returncode for worker in workers] == [0, 0], [e for _, e in outputs]
        return [output for output, _ in outputs]
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize(
    "which", [[], pytest.param(["all"], marks=pytest.mark.slow)], ids=["two", "all"]
)
def test_two_processes_train_together(which):
    run_together("two_processes.py", {}, {}, arguments=which)


def test_unlike_hosts_lower_the_same_programs(tmp_path):
    outputs = run_together(
        "unlike_hosts.py",
        {"JAXCONV_CACHE_DIR": str(tmp_path / "first")},
        {"JAXCONV_CACHE_DIR": str(tmp_path / "second"), "JAXCONV_AUTOTUNE": "1"},
    )
    first, second = (
        [s.split() for s in o.splitlines() if s.startswith("program")] for o in outputs
    )
    assert first == second
    assert [calls for _, calls, _ in first[:2]] == ["2", "1"]  # Untuned, then as process 0 found.


def test_one_process_has_nothing_to_share():
    jaxconv.share_tuning()
    assert hosts._shared is None


@pytest.mark.parametrize(
    ("kind", "capability", "cores", "like"),
    [("NVIDIA H200", "9.0", 132, "h200"), ("NVIDIA H20", "9.0", 78, "h100")],
)
def test_the_jobs_card_comes_from_what_jax_tells_every_host(
    monkeypatch, kind, capability, cores, like
):
    first = types.SimpleNamespace(device_kind=kind, compute_capability=capability, core_count=cores)
    monkeypatch.setattr(jax, "devices", lambda platform: [first])
    card = hosts.job_card()
    assert (card.kind, card.architecture, card.multiprocessors) == (kind, 90, cores)
    assert card.l2_mib == cards.CARDS[like].l2_mib
