"""Control flow, the driver's checks, posing as other GPUs, and the counters."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import probes_tma
import pytest
from cuda_api import DriverError
from ptx_text import kernel, per_thread
from test_hazards import Exchange, Multicast, Pipeline

THREADS = np.arange(40)


def evaluate(driver, body, target="sm_90a", threads=THREADS.size, **options):
    """%r0 of each thread, after `body`."""
    out = driver.upload(np.zeros(threads, "u4"))
    ptx = kernel(body + per_thread("r", 1, to="%out"), "out", target=target)
    driver.launch(ptx, out, block=threads, **options)
    return out.read()


def test_lanes_leave_a_loop_one_by_one(driver):
    body = """mov.u32 %r0, 0; mov.u32 %r1, 0;
        LOOP: add.u32 %r0, %r0, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, %thread;
        @%p0 bra LOOP;"""
    np.testing.assert_array_equal(evaluate(driver, body), np.cumsum(THREADS))


def test_a_shuffle_waits_for_lanes_that_branched_past_it(driver):
    body = """mov.u32 %r1, %thread; and.b32 %r2, %thread, 1; setp.eq.u32 %p0, %r2, 1;
        @%p0 bra ASIDE;
        BACK: shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1; bra END;
        ASIDE: add.u32 %r1, %r1, 100; bra BACK;
        END:"""
    np.testing.assert_array_equal(evaluate(driver, body), (THREADS ^ 1) + 100 * (1 - THREADS % 2))


def test_an_indexed_branch_sends_each_lane_its_own_way(driver):
    body = """rem.u32 %r1, %thread, 3; mov.u32 %r0, 0;
        WAYS: .branchtargets C, A, B; brx.idx %r1, WAYS;
        A: add.u32 %r0, %r0, 1; B: add.u32 %r0, %r0, 10; C:"""
    np.testing.assert_array_equal(evaluate(driver, body), np.array([0, 11, 10])[THREADS % 3])


def test_a_barrier_counts_votes_and_does_not_wait_for_warps_that_exited(driver):
    body = """setp.eq.u32 %p0, %warp, 1; @%p0 ret;
        setp.lt.u32 %p1, %thread, 70; bar.red.popc.u32 %r0, 0, %p1;"""
    np.testing.assert_array_equal(evaluate(driver, body, threads=96), np.repeat([38, 0, 38], 32))


def test_local_memory_is_private_and_generic_addresses_reach_it(driver):
    body = """.local .align 4 .b8 depot[8]; mov.u64 %d0, depot; cvta.local.u64 %d1, %d0;
        st.u32 [%d1+4], %thread; ld.local.u32 %r0, [depot+4];"""
    np.testing.assert_array_equal(evaluate(driver, body), THREADS)


def test_cp_async_fills_what_its_source_lacks_with_zeros(driver):
    body = """mad.lo.u32 %r1, %thread, 4, %tile; rem.u32 %r2, %thread, 5;
        mad.wide.u32 %d0, %thread, 4, %out; st.global.u32 [%d0], 0x01010101;
        cp.async.ca.shared.global [%r1], [%d0], 4, %r2; cp.async.wait_all;
        ld.shared.u32 %r0, [%r1];"""
    want = 0x01010101 >> 8 * (4 - THREADS % 5)
    np.testing.assert_array_equal(evaluate(driver, body, shared=160), want)


def test_every_unknown_instruction_is_listed_at_loading(driver):
    with pytest.raises(
        DriverError, match=r"(?s)add.cc.u32: unknown modifier .cc.*sad.u32: unknown"
    ):
        evaluate(driver, "ret; sad.u32 %r0, %r0, %r0, %r0; add.cc.u32 %r0, %r0, %r0;")


# Assertions of public GPU tests in Triton and CubeCL. Pixels count from 1, and 0 is fill.
@pytest.mark.parametrize(
    ("images", "side", "lower", "upper", "start", "offsets", "rows"),
    [
        (1, 4, -1, -1, (-1, -1), (0, 0), [0, 0, 0, 0, 0, 1, 2, 3, 0, 5, 6, 7, 0, 9, 10, 11]),
        (1, 4, -1, -1, (-1, -1), (1, 1), range(1, 17)),
        (2, 4, 0, 0, (3, 1), (0, 0), range(8, 24)),
        (2, 4, -1, -1, (2, 1), (0, 0), [7, 0, 9, 10, 11, 0, 0, 0, 0, 0, 17, 18, 19, 0, 21, 22]),
        (1, 3, -1, 0, (-1, -1), (1, 0), [0, 0, 0, 0, 1, 2, 3, 0, 4, 5, 6, 0, 7, 8, 9, 0]),
        (1, 3, -1, 0, (-1, -1), (0, 1), [0, 1, 2, 3, 0, 4, 5, 6, 0, 7, 8, 9, 0, 0, 0, 0]),
    ],
)
def test_published_im2col_examples(images, side, lower, upper, start, offsets, rows, driver):
    probe = probes_tma.im2col(
        (side, side), [lower] * 2, [upper] * 2, (0, *start, 0), offsets, images=images, box=(8, 16)
    )
    last_channels = probe(driver)[7:128:8]
    np.testing.assert_array_equal(last_channels // 8, list(rows))


def test_an_im2col_offset_that_would_spill_into_the_next_axis_is_refused(driver):
    with pytest.raises(DriverError, match="offset 32 does not fit in 5 bits"):
        probes_tma.im2col((4, 4, 4), [0] * 3, [0] * 3, [0] * 5, (32, 0, 0))(driver)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": 0}, "a grid side of 0"),
        ({"grid": 3, "cluster": 2}, "clusters of 2 do not divide 3"),
        ({"grid": 16, "cluster": 16}, "a cluster of 16"),
        ({"threads": 1056}, "1056 threads"),
    ],
)
def test_a_launch_that_a_gpu_refuses_is_refused(options, message, driver):
    with pytest.raises(DriverError, match=message):
        evaluate(driver, "", **options)


@pytest.mark.parametrize(("architecture", "kibibytes"), [(80, 163), (89, 99), (90, 227)])
def test_each_gpu_has_its_own_shared_memory(architecture, kibibytes, simulator, driver):
    simulator.configure(architecture, multiprocessors=7)
    device = simulator.device()
    assert (device.architecture, device.multiprocessors) == (architecture, 7)
    assert device.shared_bytes == kibibytes << 10
    evaluate(driver, "", "sm_80", shared=device.shared_bytes)
    with pytest.raises(DriverError, match="dynamic shared memory"):
        evaluate(driver, "", "sm_80", shared=device.shared_bytes + 1)


@pytest.mark.parametrize("architecture", [80, 89])
def test_older_gpus_lack_what_hopper_added(architecture, simulator, driver):
    simulator.configure(architecture)
    with pytest.raises(DriverError, match=f"sm_90a does not run on sm_{architecture}"):
        evaluate(driver, "")
    with pytest.raises(DriverError, match=r"elect\.sync: needs sm_90"):
        evaluate(driver, "elect.sync _|%p0, -1;", "sm_80")
    with pytest.raises(DriverError, match="needs sm_90"):
        evaluate(driver, "", "sm_80", grid=2, cluster=2)
    with pytest.raises(DriverError, match="tensor maps need sm_90"):
        driver.tensor_map(256, (8,), (8,))


def test_an_unknown_gpu_is_refused(simulator):
    with pytest.raises(ValueError, match="architecture must be one of 80, 89, 90, but is 75"):
        simulator.configure(75)


def test_only_the_last_blocks_of_a_huge_grid_run(simulator, driver):
    simulator.configure(last_blocks=3)
    ptx = kernel(
        """mov.u32 %r0, %ctaid.x; and.b32 %r1, %r0, 7; mad.wide.u32 %d0, %r1, 4, %out;
        st.global.u32 [%d0], %r0;""",
        "out",
    )
    out = driver.upload(np.zeros(8, "u4"))
    driver.launch(ptx, out, grid=2**30)
    np.testing.assert_array_equal(out.read(), [0] * 5 + [2**30 - 3, 2**30 - 2, 2**30 - 1])


@pytest.mark.parametrize(
    ("subject", "want"),
    [
        (Pipeline, {"tma_bytes": 3 * 8192, "matrix_flops": 3 * 2 * 64 * 8 * 8}),
        (Multicast, {"tma_bytes": 2 * 128, "loaded_bytes": 2 * 128}),
        (Exchange, {"cp_async_bytes": 256, "loaded_bytes": 256, "bank_conflicts": 0}),
    ],
)
def test_counters_add_up_over_threads(subject, want, simulator, driver):
    with ThreadPoolExecutor(8) as pool:
        for got, right in pool.map(lambda _: subject.run(driver, subject.ptx), range(16)):
            np.testing.assert_array_equal(got, right)
    counters = simulator.counters()
    assert counters["launches"] == {"test": 16}
    assert {name: counters[name] / 16 for name in want} == want


@pytest.mark.parametrize(
    ("access", "stride", "conflicts"),
    [
        ("ld.shared.u32 %r0, [%r1]", 4, 0),
        ("ld.shared.u32 %r0, [%r1]", 0, 0),
        ("ld.shared.u16 %h0, [%r1]", 2, 0),
        ("ld.shared.u32 %r0, [%r1]", 8, 1),
        ("st.shared.u32 [%r1], 0", 128, 31),
        ("st.shared.u32 [%r1], 0", 132, 0),
        ("ld.shared.v4.u32 {%r0, %r2, %r3, %r4}, [%r1]", 16, 0),
        ("ld.shared.v4.u32 {%r0, %r2, %r3, %r4}, [%r1]", 32, 4),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r0, %r2}, [%r1]", 128, 14),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r0, %r2}, [%r1]", 144, 0),
    ],
)
def test_bank_conflicts_are_extra_passes(access, stride, conflicts, simulator, driver):
    evaluate(
        driver, f"mad.lo.u32 %r1, %thread, {stride}, %tile; {access};", threads=32, shared=8192
    )
    assert simulator.counters()["bank_conflicts"] == conflicts
