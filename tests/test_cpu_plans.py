"""What the CPU's planner makes of real layers on many cores, and of odd shapes. Nothing is run."""

import functools
import statistics

import pytest
from harness import every_operation, fusing, layer

from jaxconv import Operation, _native
from jaxconv._tools.bench.layers import shipped_layers


@pytest.fixture(autouse=True)
def _on_this_machine():
    yield
    _native.cpu.configure()


def plan(convolution, **machine):
    _native.cpu.configure(l1_bytes=32 << 10, l2_bytes=1 << 20, **machine)
    return _native.cpu.plan(convolution.problem())


@functools.cache
def real_convolutions():
    """The benchmark's, and the same for one image."""
    found = []
    for work in shipped_layers(gpu_sized=False):
        whole = work.convolution("forward", "float32")
        one = whole.with_shapes({**whole.shapes, **{t: (1, *whole.shapes[t][1:]) for t in "xy"}})
        found += [c.with_operation(o) for c in dict.fromkeys([whole, one]) for o in Operation]
    return found


def assert_even(plans, cores, least_mean):
    assert statistics.mean(one["evenness"] for one in plans) > least_mean
    for one in plans:
        # The less work there is, the less a finer cut is worth its repeated packing.
        is_large = one["cycles"] > 300_000 * cores
        assert one["evenness"] > (0.6 if is_large else 0.4), one
        assert one["threads"] == cores or not is_large, one


@pytest.mark.parametrize("reassociates", [False, True])
@pytest.mark.parametrize("cores", [16, 24, 32, 48, 64])
def test_real_layers_give_many_cores_even_work(cores, reassociates):
    for isa in _native.cpu.instruction_sets():
        calls = (call.replace(reassociates=reassociates) for call in real_convolutions())
        plans = [plan(call, cores=cores, isa=isa) for call in calls]
        assert_even(plans, cores, least_mean=0.88)


def test_evenness_counts_idle_threads_and_short_tasks():
    def evenness(pixels, cores):
        found = plan(layer((1, pixels, 512), 1, 4), cores=cores, wake_cycles=1, kernel="direct_dot")
        return found["tasks"], found["evenness"]

    # No task has less than a tile, which is six pixels.
    assert evenness(24, cores=4) == (4, pytest.approx(1))
    assert evenness(24, cores=8) == (4, pytest.approx(1 / 2))
    assert evenness(21, cores=4) == (4, pytest.approx(21 / 24))


def test_the_short_phases_of_a_stride_leave_no_core_waiting():
    # Its four phases have 4, 2, 2 and 1 taps, so one round of tasks would not do.
    strided = layer((8, 56, 56, 128), 3, 128, stride=2, padding=1)
    assert plan(strided.with_operation(Operation.BACKWARD_DATA), cores=64)["evenness"] > 0.75


def test_phases_without_taps_have_no_tasks_unless_a_step_changes_their_zeros():
    sparse = layer((1, 64, 64, 16), 3, 16, stride=32).with_operation(Operation.BACKWARD_DATA)
    assert plan(sparse, cores=1)["tasks"] == 3 * 3
    assert plan(fusing(sparse, bias_dtype=sparse.lhs_dtype), cores=1)["tasks"] == 32 * 32


@every_operation
def test_a_kernel_that_covers_its_input_costs_no_more_than_its_size(operation):
    def covering(rows):
        return plan(layer((2, rows, 10, 16), (rows, 10), 16).with_operation(operation), cores=1)

    assert " 1 taps" in covering(100)["blocking"]
    assert covering(1000)["cycles"] < 12 * covering(100)["cycles"]


def test_taps_that_read_only_padding_cost_nothing():
    wide, narrow = (layer((4, 1, 1, 512), taps, 512, padding=taps // 2) for taps in (7, 1))
    assert plan(wide, cores=1)["cycles"] < 2 * plan(narrow, cores=1)["cycles"]
