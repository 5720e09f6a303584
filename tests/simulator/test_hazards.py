"""Each detector, proved on a small kernel that is right until one line of it is changed."""

import re

import numpy as np
import pytest
from cuda_api import FLOAT32, DriverError
from probes_matrix import descriptor
from ptx_text import MAP, kernel, per_thread, wait

SEEDS = range(6)
TMA_LOAD = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
FULL, EMPTY = "%tile+12288", "%tile+12296"
SHARED_BYTES = 12304


class Pipeline:
    """Warp 4 loads three tiles of ones, one at a time. A warpgroup sums them and stores by TMA."""

    ptx = kernel(
        f"""@%first mbarrier.init.shared.b64 [{FULL}], 1;
        @%first mbarrier.init.shared.b64 [{EMPTY}], 4;
        bar.sync 0;
        mov.u32 %r0, 0; mov.u32 %r1, 0; setp.eq.u32 %p1, %warp, 4; elect.sync _|%p2, -1;
        @!%p1 bra CONSUME;
        @!%p2 ret;
        PRODUCE: xor.b32 %r2, %r1, 1;
        {wait(EMPTY, "%r2")}
        mbarrier.arrive.expect_tx.shared.b64 _, [{FULL}], 8192;
        {TMA_LOAD} [%tile], [%map, {{0, 0}}], [{FULL}];
        {TMA_LOAD} [%tile+4096], [%map, {{0, 32}}], [{FULL}];
        add.u32 %r0, %r0, 1; xor.b32 %r1, %r1, 1; setp.lt.u32 %p0, %r0, 3; @%p0 bra PRODUCE;
        ret;
        CONSUME: bfe.u32 %r3, %tile, 4, 14; cvt.u64.u32 %d0, %r3;
        or.b64 %d0, %d0, {descriptor(0, 0, 1024, 128)};
        STEP:
        {wait(FULL, "%r1")}
        setp.ne.u32 %p3, %r0, 0;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32
            {{%f0, %f1, %f2, %f3}}, %d0, %d0, %p3, 1, 1;
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        @%p2 mbarrier.arrive.shared.b64 _, [{EMPTY}];
        add.u32 %r0, %r0, 1; xor.b32 %r1, %r1, 1; setp.lt.u32 %p0, %r0, 3; @%p0 bra STEP;
        mad.lo.u32 %r4, %thread, 16, %tile;
        st.shared.v4.f32 [%r4+8192], {{%f0, %f1, %f2, %f3}};
        fence.proxy.async;
        bar.sync 1, 128;
        @%first cp.async.bulk.global.shared::cta.bulk_group [%out], [%tile+8192], 2048;
        cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0;""",
        *(MAP, "out"),
    )

    @staticmethod
    def run(driver, ptx):
        ones, out = driver.upload(np.ones((64, 32), "f4")), driver.upload(np.zeros(512, "f4"))
        tensor_map = driver.tensor_map(ones.address, (32, 64), (32, 32), swizzle=128, dtype=FLOAT32)
        driver.launch(ptx, tensor_map, out, block=160, shared=SHARED_BYTES)
        return out.read(), np.full(512, 24)


class Multicast:
    """Twice, block 0 sends a row to both blocks of a cluster, which read it and release it."""

    ptx = kernel(
        f"""@%first mbarrier.init.shared.b64 [{FULL}], 1;
        @%first mbarrier.init.shared.b64 [{EMPTY}], 64;
        fence.mbarrier_init.release.cluster;
        barrier.cluster.arrive.relaxed; barrier.cluster.wait;
        mov.u32 %r0, %cluster_ctarank; setp.eq.u32 %p0, %r0, 0; and.pred %p1, %p0, %first;
        mapa.shared::cluster.u32 %r1, %tile, 0; mad.lo.u32 %r2, %thread, 4, %tile;
        mov.u32 %r3, 0; mov.u32 %r4, 0;
        ROUND:
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [{FULL}], 128;
        @%p1 {BULK_LOAD}.multicast::cluster [%tile], [%data], 128, [{FULL}], 3;
        {wait(FULL, "%r3")}
        ld.shared.u32 %r5, [%r2]; add.u32 %r4, %r4, %r5;
        fence.proxy.async;
        mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%r1+12296];
        @!%p0 bra NEXT;
        {wait(EMPTY, "%r3")}
        NEXT: add.u32 %r3, %r3, 1; setp.lt.u32 %p2, %r3, 2; @%p2 bra ROUND;
        mad.wide.u32 %out, %r0, 128, %out;
        {per_thread("r", 1, to="%out", first=4)}""",
        *("data", "out"),
    )

    @staticmethod
    def run(driver, ptx):
        row = np.arange(32, dtype="u4")
        out = driver.upload(np.zeros(64, "u4"))
        driver.launch(ptx, driver.upload(row), out, grid=2, cluster=2, shared=SHARED_BYTES)
        return out.read(), np.tile(2 * row, 2)


class Exchange:
    """Two warps copy in a word for each thread, read the other warp's, and reuse the tile."""

    ptx = kernel(
        f"""mad.lo.u32 %r1, %thread, 4, %tile; mad.wide.u32 %d0, %thread, 4, %data;
        griddepcontrol.wait;
        cp.async.ca.shared.global [%r1], [%d0], 4;
        cp.async.commit_group;
        cp.async.wait_group 0;
        bar.sync 0;
        xor.b32 %r2, %r1, 128; ld.shared.u32 %r0, [%r2];
        bar.sync 1;
        st.shared.u32 [%r1], 0;
        {per_thread("r", 1, to="%out")}""",
        *("data", "out"),
    )

    @staticmethod
    def run(driver, ptx):
        data, out = np.arange(64, dtype="u4"), driver.upload(np.zeros(64, "u4"))
        driver.launch(ptx, driver.upload(data), out, block=64, shared=256, overlap=True)
        return out.read(), data ^ 32


class Neighbours:
    """The lanes of one warp hand words to each other in four ways, and then one has TMA store."""

    ptx = kernel(
        """mad.lo.u32 %r1, %thread, 4, %tile; xor.b32 %r2, %r1, 4;
        mad.wide.u32 %d0, %thread, 4, %data;
        and.b32 %r3, %thread, 7; mad.lo.u32 %r3, %r3, 16, %tile;
        cp.async.ca.shared.global [%r1], [%d0], 4; cp.async.wait_all;
        ld.shared.u32 %r0, [%r1];
        COPIED: bar.warp.sync -1;
        ld.shared.u32 %r0, [%r2];
        READ: bar.warp.sync -1;
        st.shared.u32 [%r1], %r0;
        WRITTEN: bar.warp.sync -1;
        ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r3];
        stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r3+128], {%r0};
        SCATTERED: bar.warp.sync -1;
        ld.shared.u32 %r0, [%r1+128]; st.shared.u32 [%r1+256], %r0;
        fence.proxy.async;
        FENCED: bar.warp.sync -1;
        @%first cp.async.bulk.global.shared::cta.bulk_group [%out], [%tile+256], 128;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;
        SENT: bar.warp.sync -1;
        st.shared.u32 [%r1+256], 0;""",
        *("data", "out"),
    )

    @staticmethod
    def run(driver, ptx):
        data, out = np.arange(32, dtype="u4"), driver.upload(np.zeros(32, "u4"))
        driver.launch(ptx, driver.upload(data), out, block=32, shared=384)
        return out.read(), data ^ 1


def resynchronised(label, instead=""):
    return f"{label}: bar.warp.sync -1;", instead


class Budget:
    """One warpgroup gives up registers, and two take them."""

    ptx = kernel(
        f"""setp.lt.u32 %p0, %warp, 4;
        @%p0 setmaxnreg.dec.sync.aligned.u32 40;
        @!%p0 setmaxnreg.inc.sync.aligned.u32 232;
        mov.u32 %r0, 1;
        {per_thread("r", 1, to="%out")}""",
        "out",
        directives=".maxntid 384 .minnctapersm 1",
    )

    @staticmethod
    def run(driver, ptx):
        out = driver.upload(np.zeros(384, "u4"))
        driver.launch(ptx, out, block=384)
        return out.read(), np.ones(384)


WGMMA_WAIT = "wgmma.wait_group.sync.aligned 0;"
RELEASE = f"@%p2 mbarrier.arrive.shared.b64 _, [{EMPTY}];"
COMMIT = "cp.async.bulk.commit_group;"
LOCAL_MAP = ".local .align 64 .b8 copy[128]; mov.u64 %map, copy; cvta.local.u64 %map, %map;"

# A kernel, the message that it earns, and pairs of a right text and a wrong one.
FAULTS = {
    "stage_read_before_its_barrier": (
        *(Pipeline, "wgmma conflicts with the TMA load|TMA load conflicts with the wgmma"),
        *(wait(FULL, "%r1"), "", WGMMA_WAIT, WGMMA_WAIT + wait(FULL, "%r1")),
    ),
    "stage_refilled_without_waiting": (Pipeline, "race|too many", wait(EMPTY, "%r2"), ""),
    "stage_released_before_wgmma_ends": (
        *(Pipeline, "TMA load conflicts with the wgmma"),
        *(RELEASE, "", WGMMA_WAIT, RELEASE + WGMMA_WAIT),
    ),
    "wgmma_group_not_committed": (
        *(Pipeline, "TMA load conflicts with the wgmma", "wgmma.commit_group.sync.aligned;", ""),
    ),
    "too_many_bytes_expected": (Pipeline, "deadlock.*transaction count of 16", "8192;", "8208;"),
    "too_few_bytes_expected": (Pipeline, "wrong transaction count|race", "8192;", "4096;"),
    "no_wgmma_fence": (Pipeline, "missing wgmma.fence", "wgmma.fence.sync.aligned;", ""),
    "accumulator_written_after_the_fence": (
        *(Pipeline, "missing wgmma.fence"),
        *("wgmma.mma_async", "add.f32 %f1, %f1, %f1; wgmma.mma_async"),
    ),
    "accumulator_read_in_flight": (
        *(Pipeline, "accumulator is read while", WGMMA_WAIT),
        "mov.b32 %r9, %f2; add.u32 %r10, %r9, 1;" + WGMMA_WAIT,
    ),
    "accumulator_written_in_flight": (
        *(Pipeline, "register is written while", WGMMA_WAIT, "neg.f32 %f0, %f9;" + WGMMA_WAIT),
    ),
    "warps_with_different_descriptors": (
        *(Pipeline, "warps disagree", "STEP:", "mad.wide.u32 %d0, %warp, 64, %d0; STEP:"),
    ),
    "no_proxy_fence_before_a_store": (Pipeline, "missing fence.proxy", "fence.proxy.async;", ""),
    "no_proxy_fence_before_wgmma": (
        *(Pipeline, "missing fence.proxy.async between the store .* and this wgmma"),
        *("setp.ne.u32 %p3", "@%first st.shared.u32 [%tile], 0; bar.sync 2, 128; setp.ne.u32 %p3"),
    ),
    "no_barrier_before_a_store": (Pipeline, "race in shared memory", "bar.sync 1, 128;", ""),
    "tile_reused_during_a_store": (
        *(Pipeline, "store conflicts with the TMA store", COMMIT),
        COMMIT + "@%first st.shared.u32 [%r4+8192], 0;",
    ),
    "exit_during_a_store": (Pipeline, "exit while the TMA", "cp.async.bulk.wait_group.read 0;", ""),
    "mbarrier_used_before_its_init": (Pipeline, "initialised", "bar.sync 0;", ""),
    "mbarrier_overwritten": (Pipeline, "an mbarrier lives there", "[%r4+8192]", "[%r4+10256]"),
    "misaligned_tile": (Pipeline, "multiple of 128", "[%tile+4096]", "[%tile+4160]"),
    "misaligned_channel": (Pipeline, "multiple of 16 bytes", "{0, 32}", "{2, 32}"),
    "map_in_local_memory": (Pipeline, "__grid_constant__", "PRODUCE:", LOCAL_MAP + "PRODUCE:"),
    "one_warp_releases_for_all": (
        *(Pipeline, "can miss a phase|deadlock"),
        *(f"[{EMPTY}], 4;", f"[{EMPTY}], 1;", RELEASE, RELEASE.replace("%p2", "%first")),
        *("wgmma.mma_async", "@%p1 wgmma.mma_async"),  # It would keep the warps in step.
    ),
    "no_proxy_fence_after_loads": (
        *(Multicast, "missing fence.proxy.async between the load", "fence.proxy.async;", ""),
    ),
    "multicast_before_the_peers_init": (
        *(Multicast, "initialised", "barrier.cluster.arrive.relaxed; barrier.cluster.wait;", ""),
    ),
    "no_init_fence": (Multicast, "initialised", "fence.mbarrier_init.release.cluster;", ""),
    "multicast_outside_the_cluster": (Multicast, "no block of rank 2", "], 3;", "], 7;"),
    "exit_while_a_peer_can_arrive": (
        *(Multicast, "has exited|block exits while", "@!%p0 bra NEXT;"),
        "setp.eq.and.u32 %p3, %r3, 0, %p0; @!%p3 bra NEXT;",
    ),
    "address_without_the_cluster_rank": (
        *(Multicast, "outside shared memory of this block"),
        *("ld.shared.u32 %r5", "and.b32 %r2, %r2, 0xffffff; ld.shared.u32 %r5"),
    ),
    "copy_not_awaited": (Exchange, "conflicts with the cp.async", "wait_group 0", "wait_group 1"),
    "read_after_write_between_warps": (Exchange, "race in shared memory", "bar.sync 0;", ""),
    "write_after_read_between_warps": (Exchange, "race in shared memory", "bar.sync 1;", ""),
    "copy_of_another_lane": (Neighbours, "load conflicts with the cp", *resynchronised("COPIED")),
    "write_after_read_between_lanes": (
        *(Neighbours, "store conflicts with the load", *resynchronised("READ")),
    ),
    "ldmatrix_after_stores": (
        *(Neighbours, "load conflicts with the store", *resynchronised("WRITTEN")),
    ),
    "load_after_stmatrix": (
        Neighbours,
        "load conflicts with the store",
        *resynchronised("SCATTERED"),
    ),
    "one_lane_stores_for_all": (
        *(Neighbours, "TMA store conflicts with the store", *resynchronised("FENCED")),
    ),
    "one_lane_waits_for_all": (
        *(Neighbours, "store conflicts with the TMA store", *resynchronised("SENT")),
    ),
    "one_lane_fences_for_all": (
        *(Neighbours, "missing fence.proxy.async", "fence.proxy", "@%first fence.proxy"),
    ),
    "shuffle_in_place_of_a_barrier": (
        *(Neighbours, "store conflicts with the load"),
        *resynchronised("READ", "shfl.sync.idx.b32 %r9, %r0, 0, 31, -1;"),
    ),
    "barrier_of_the_wrong_lanes": (
        *(Neighbours, "store conflicts with the load"),
        *resynchronised(
            "READ", "and.b32 %r9, %thread, 1; shl.b32 %r9, 0x55555555, %r9; bar.warp.sync %r9;"
        ),
    ),
    "lanes_write_one_word": (
        Neighbours,
        "store conflicts with the store",
        "[%r1], %r0",
        "[%r3], %r0",
    ),
    "one_lane_arrives_for_all": (
        *(
            Multicast,
            "can miss a phase|conflicts with the load",
            f"[{EMPTY}], 64;",
            f"[{EMPTY}], 2;",
        ),
        *("mbarrier.arrive.release", "@%first mbarrier.arrive.release"),
    ),
    "barrier_that_too_few_reach": (Exchange, "deadlock.*named barrier", "sync 1;", "sync 1, 96;"),
    "previous_kernel_not_awaited": (Exchange, "griddepcontrol.wait", "griddepcontrol.wait;", ""),
    "past_a_buffer": (Exchange, "offset 256 of an allocation", "[%d0], 4", "[%d0+4], 4"),
    "past_shared_memory": (Exchange, "outside shared memory", "[%r1], 0", "[%r1+4], 0"),
    "misaligned_load": (Exchange, "misaligned address", "[%r2]", "[%r2+2]"),
    "endless_loop": (Exchange, "endless loop", "bar.sync 1;", "SPIN: bra SPIN;"),
    "register_budget": (Budget, "deadlock.*register budget", "232", "240"),
    "setmaxnreg_that_ptxas_ignores": (Budget, "ptxas ignores", ".minnctapersm 1", ""),
}


def planted(ptx, *edits):
    for right, wrong in zip(edits[::2], edits[1::2], strict=True):
        assert ptx.count(right) == 1
        ptx = ptx.replace(right, wrong)
    return ptx


@pytest.mark.parametrize("subject", [Pipeline, Multicast, Exchange, Neighbours, Budget])
def test_the_right_kernel_is_clean_in_any_order(subject, simulator, driver):
    for seed in range(50):
        simulator.configure(seed=seed)
        np.testing.assert_array_equal(*subject.run(driver, subject.ptx))


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_reported_in_any_order(name, simulator, driver):
    subject, message, *edits = FAULTS[name]
    for seed in SEEDS[: 1 if name == "endless_loop" else None]:
        simulator.configure(seed=seed)
        with pytest.raises(DriverError, match=f"(?s){message}") as caught:
            subject.run(driver, planted(subject.ptx, *edits))
        assert re.search(r"kernel test, block .*, thread \d+, PTX line \d+", str(caught.value))


def test_a_race_names_both_sides(driver):
    ptx = planted(Exchange.ptx, "bar.sync 1;", "")
    with pytest.raises(DriverError) as caught:
        Exchange.run(driver, ptx)
    lines = re.findall(r"PTX line (\d+)", str(caught.value))
    named = " ".join(ptx.splitlines()[int(line) - 1] for line in lines)
    assert "ld.shared" in named
    assert "st.shared" in named
    warps = {int(thread) // 32 for thread in re.findall(r"thread (\d+)", str(caught.value))}
    assert warps == {0, 1}


def test_shared_addresses_hold_the_cluster_rank_as_on_hopper(driver):
    ptx = kernel(
        """mov.u32 %r0, %ctaid.x; mad.wide.u32 %out, %r0, 4, %out; st.global.u32 [%out], %tile;""",
        "out",
    )
    out = driver.upload(np.zeros(4, "u4"))
    driver.launch(ptx, out, grid=4, cluster=2, block=1)
    np.testing.assert_array_equal(out.read(), [1024, 2**24 + 1024] * 2)


@pytest.mark.parametrize("source", ["ld.shared.b32 %r0, [%tile];", "mov.b32 %r0, %r1;"])
def test_what_nobody_wrote_is_nan_in_every_format(source, driver):
    out = driver.upload(np.zeros(32, "f4"))
    driver.launch(kernel(source + per_thread("r", 1, to="%out"), "out"), out, shared=16)
    assert np.isnan(out.read()).all()
    assert np.isnan(out.read().view("f2")).all()


def test_the_seed_decides_the_order_of_blocks_and_warps(simulator, driver):
    # Warps append their numbers to a list, in a race through global memory.
    ptx = kernel(
        """bar.sync 0; mov.u32 %r0, %ctaid.x; mad.lo.u32 %r0, %r0, 4, %warp;
        ld.global.u32 %r1, [%out]; add.u32 %r1, %r1, 1; st.global.u32 [%out], %r1;
        mad.wide.u32 %d0, %r1, 4, %out; st.global.u32 [%d0], %r0;""",
        "out",
    )

    def order(seed):
        simulator.configure(seed=seed)
        out = driver.upload(np.zeros(21, "u4"))
        driver.launch(ptx, out, grid=5, block=128)
        return out.read()[1:]

    orders = np.array([order(seed) for seed in SEEDS])
    np.testing.assert_array_equal(order(0), orders[0])
    np.testing.assert_array_equal(np.sort(orders), np.tile(np.arange(20), (len(SEEDS), 1)))
    assert len(np.unique(orders // 4, axis=0)) > 1
    assert len(np.unique(orders % 4, axis=0)) > 1
