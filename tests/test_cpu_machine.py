"""How the CPU handler uses the machine: its instruction sets, its threads and its caches."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import every_operation, layer

from jaxconv import _native
from jaxconv._system import devices


@pytest.fixture(autouse=True)
def _on_this_machine():
    yield
    _native.cpu.configure()


@every_operation
def test_a_tiny_convolution_wakes_no_thread(operation):
    _native.cpu.configure(cores=64)
    tiny = layer((1, 8, 8, 8), (3, 3), 8, padding=1).with_operation(operation)
    assert _native.cpu.plan(tiny.problem())["threads"] == 1


# Runs independent convolutions side by side in one program, after a step that XLA runs on its
# pool, so that the handlers occupy the very threads that they ask for help.
PARALLEL_BRANCHES = """
import hashlib, os, sys
if sys.argv[1] == "one_thread":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
import jax, numpy as np
from harness import layer, random_operands
from jaxconv import Operation, _native
from jaxconv._primitives.primitive import run

_native.cpu.configure(cores=8, wake_cycles=1000)
layers = [
    layer((2, 20, 20, 24), (3, 3), 40, padding=1),
    layer((2, 20, 20, 21), (3, 3), 3, padding=1),
    layer((2, 20, 20, 48), (7, 7), 48, groups=48, padding=3),
]
branches = [forward.with_operation(operation) for forward in layers for operation in Operation]
operands = [random_operands(branch) for branch in branches]
for pair in operands[::2]:  # Their products are subnormal, and threads must agree on flushing them.
    pair[:] = [array * np.float32(1e-19) for array in pair]

@jax.jit
def program(matrix, operands):
    one = (matrix @ matrix).max() + 1
    return [run(c, a * one, b, implementation="cpu") for c, (a, b) in zip(branches, operands)]

matrix = np.zeros((256, 256), np.float32)
for _ in range(10):
    results = jax.device_get(program(matrix, operands))
    # The sign of a sum that was flushed to zero may depend on the size of the pool.
    print(hashlib.sha256(b"".join((result + 0).tobytes() for result in results)).hexdigest())
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to confine a process")
def test_parallel_branches_finish_with_the_same_bits_on_one_thread_and_on_many():
    # XLA sizes its pool by the cores that the process may use.
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    children = [
        subprocess.Popen(
            [sys.executable, "-c", PARALLEL_BRANCHES, pool],
            env={**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": path},
            stdout=subprocess.PIPE,
            text=True,
        )
        for pool in ("one_thread", "all_threads")
    ]
    try:
        digests = [line for child in children for line in child.communicate(timeout=120)[0].split()]
    finally:
        for child in children:
            child.kill()
    assert len(digests) == 20
    assert len(set(digests)) == 1


@pytest.mark.parametrize(("newer", "released"), [("amx", "avx512"), ("avx_vnni", "avx2")])
def test_a_processor_keeps_the_name_of_its_tuning_cache(newer, released, monkeypatch):
    monkeypatch.setattr(devices, "instruction_set", lambda: newer)
    assert devices.processor().endswith(f"cores, {released}")
