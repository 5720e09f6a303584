"""Many threads, many branches, one thread, and many calls."""

import concurrent.futures
import functools
import gc
import os
import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
from harness import assert_same, integer_operands, layer, run_only

from jaxconv import Operation
from jaxconv._primitives.primitive import run
from jaxconv._tuning.reference import reference

# A deadlock holds the main thread in native code, where a signal would not reach it.
pytestmark = pytest.mark.timeout(600, method="thread")


def workload(implementation, count):
    """Different convolutions; on the CPU, large enough to be spread over threads."""
    size, channels = (6, 8) if implementation == "simulator" else (28, 32)
    shapes = [(2, size, size + index, channels) for index in range(count)]
    return [
        layer(shape, 3, channels, padding=1).with_operation(Operation(index % 3))
        for index, shape in enumerate(shapes)
    ]


def test_eight_python_threads_get_their_own_results(implementation):
    def work(convolution):
        operands = integer_operands(convolution)
        want = reference(convolution, *operands)
        for _ in range(3 if implementation == "simulator" else 20):
            assert_same(run(convolution, *operands, implementation=implementation), want)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, workload(implementation, 8)))


def test_parallel_branches_of_one_program_finish(implementation):
    convolutions = workload(implementation, 9)
    operands = list(map(integer_operands, convolutions))

    def branches(operands):
        pairs = zip(convolutions, operands, strict=True)
        return [run(c, *arrays, implementation=implementation) for c, arrays in pairs]

    results = run_only(implementation, branches, operands, calls=9)
    for convolution, arrays, got in zip(convolutions, operands, results, strict=True):
        assert_same(got, reference(convolution, *arrays))


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_a_pool_of_one_thread_is_enough():
    script = """if True:
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, numpy as np, jaxconv

        def loss(x, ws, implementation):
            return sum((jaxconv.conv(x, w, implementation=implementation) ** 2).sum() for w in ws)

        step = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
        names = {"cpu": 32, **({"simulator": 4} if jaxconv._native.has_cuda else {})}
        for name, size in names.items():
            x, w = np.ones((4, size, size, 16), "float32"), np.ones((1, 1, 16, 16), "float32")
            for _, dws in [step(x, [w, w, w], name) for _ in range(4)]:
                assert (np.asarray(dws) == 2 * x.size).all()
    """
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "NPROC": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)


def resident_bytes():
    gc.collect()
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


measures_memory = pytest.mark.skipif(
    sys.platform != "linux" or "asan" in os.environ.get("LD_PRELOAD", ""),
    reason="needs /proc, and an allocator that reuses freed memory",
)


@measures_memory
@pytest.mark.parametrize("implementation", ["cpu", "cuda"], indirect=True)
def test_ten_thousand_calls_over_changing_shapes_leave_memory_flat(implementation):
    calls = []
    for index in range(25):
        shape = (1 + index % 2, 5 + index, 6, 8 + index % 3)
        convolution = layer(shape, 3, 8).with_operation(Operation(index % 3))
        f = jax.jit(functools.partial(run, convolution, implementation=implementation))
        calls.append(functools.partial(f, *jax.device_put(integer_operands(convolution))))

    def memory_after(count):
        for index in range(count):
            np.asarray(calls[index % len(calls)]())
        return resident_bytes()

    before = memory_after(1000)
    assert memory_after(10_000) - before < 4 << 20


@pytest.mark.slow
@measures_memory
def test_ten_thousand_different_convolutions_leave_memory_flat(on_cpu):
    x, w = np.ones((1, 4, 2), np.float32), np.ones((2, 2, 2), np.float32)

    def memory_after(strides):
        for first in strides[::50]:
            convolutions = [layer(x.shape, 2, 2, stride=s) for s in range(first, first + 50)]
            f = jax.jit(lambda x, w, each=convolutions: [run(c, x, w) for c in each])
            assert np.asarray(f(x, w)[-1]).sum() == 8
            jax.clear_caches()  # JAX's own are bounded too, but hold thousands of programs.
        return resident_bytes()

    # The first half fills the caches of plans.
    before = memory_after(range(1, 5001))
    assert memory_after(range(5001, 10_001)) - before < 4 << 20
