"""Single calls on shards of any size, each against the reference."""

import jax
import numpy as np
import pytest
from fused import COTANGENT_STEPS, GATE_STEPS, NORM_STEPS, VALUE_STEPS, call_of
from harness import FLOAT32, layer, needs_cuda_build
from jax.sharding import PartitionSpec as P
from quantised import quantised
from sharded import check_sharded, mesh_of, random_call, random_specs

from jaxconv._core.fusion import Requantise

pytestmark = pytest.mark.usefixtures("on_cpu")

HEIGHT = dict.fromkeys("xy", P(None, "data"))
INPUTS = {"x": P(None, None, None, "data"), "w": P(None, None, "data")}
OUTPUTS = dict.fromkeys("wy", P(None, None, None, "data"))
SAME = layer((2, 16, 6, 8), 3, 8, padding=1)

every_call = pytest.mark.parametrize("computes", ["value", "input_gradient", "weight_gradient"])


@every_call
def test_a_halo_is_one_row_from_each_neighbour(computes):
    program = check_sharded(call_of(SAME, computes), mesh_of(), HEIGHT)
    moved = {"collective-permute": [(2, 1, 6, 8)] * 2}
    if computes == "weight_gradient":
        assert program.collectives == moved | {"all-reduce": [SAME.w_shape]}
    else:
        assert (program.collectives, program.calls) == (moved, [(1, 2, 4, 6, 8)])


GEOMETRIES = {
    "uneven": layer((1, 13, 3, 2), 3, 2, padding=0),
    "empty_shard": layer((1, 5, 3, 2), 3, 2, padding=1),
    "stride": layer((1, 20, 3, 2), 3, 2, stride=(3, 1), padding=[(1, 2), (1, 1)]),
    "past_the_next_shard": layer((1, 8, 3, 2), 3, 2, dilation=(5, 1), padding=[(5, 5), (1, 1)]),
}


@every_call
@pytest.mark.parametrize("name", GEOMETRIES)
def test_no_geometry_is_gathered(name, computes):
    mode = {"uneven": None, "empty_shard": "wrap", "stride": "reflect"}.get(name, "edge")
    call = call_of(GEOMETRIES[name], computes, pad_mode=mode)
    assert check_sharded(call, mesh_of(), HEIGHT).stays_sharded


def test_a_layer_without_a_halo_moves_nothing():
    call = call_of(layer((1, 16, 3, 2), 1, 2, stride=2), **VALUE_STEPS["prologue"])
    assert not check_sharded(call, mesh_of(), HEIGHT).collectives


@every_call
@pytest.mark.parametrize("groups", [8, 2, 6], ids=["whole", "shared", "straddling"])
def test_groups_need_no_gather(groups, computes):
    call = call_of(layer((1, 4, 3, 24), 3, 24, padding=1, groups=groups), computes)
    program = check_sharded(call, mesh_of(), dict.fromkeys("xwy", P(None, None, None, "data")))
    assert set(program.collectives) == (set() if groups == 8 else {"collective-permute"})


def test_an_activation_comes_after_the_sum_over_input_channels():
    call = call_of(SAME, bias_dtype=FLOAT32, activation="relu", statistics="image")
    assert check_sharded(call, mesh_of(), INPUTS).collectives == {"all-reduce": [SAME.y_shape]}


def test_a_residual_is_not_gathered_to_meet_that_sum():
    call = call_of(SAME, residual=True, activation="relu")
    program = check_sharded(call, mesh_of(), INPUTS | {"y": OUTPUTS["y"]})
    assert set(program.collectives) == {"reduce-scatter"}


def test_a_prologue_runs_before_its_input_is_gathered():
    call = call_of(SAME, **VALUE_STEPS["kept_input"])
    program = check_sharded(call, mesh_of(), OUTPUTS | {"x": INPUTS["x"]})
    assert program.collectives == {"all-gather": [SAME.x_shape]}


@pytest.mark.parametrize("computes", ["value", "input_gradient"])
def test_from_a_sharded_batch_to_a_sharded_image_nothing_is_gathered(computes):
    steps = {"value": VALUE_STEPS["kept_sums"], "input_gradient": GATE_STEPS["gate"]}[computes]
    call = call_of(layer((4, 8, 3, 2), 3, 2, padding=1), computes, **steps)
    program = check_sharded(call, mesh_of(), HEIGHT | {"x": P("data")})
    assert ("all-to-all" in program.collectives, program.gathers) == (True, 0)


@pytest.mark.parametrize("name", NORM_STEPS)
def test_a_norm_spans_uneven_shards_of_the_channels(name):
    call = call_of(layer((2, 4, 3, 2), 3, 7), **NORM_STEPS[name])
    assert check_sharded(call, mesh_of(), OUTPUTS).stays_sharded


@pytest.mark.parametrize("height", [16, 13])
@pytest.mark.parametrize("computes", ["value", "input_gradient"])
def test_sums_over_pixels_are_of_all_shards(computes, height):
    steps = {"value": VALUE_STEPS["statistics_per_image"]}
    steps["input_gradient"] = COTANGENT_STEPS["all"] | GATE_STEPS["gate_with_residuals"]
    call = call_of(layer((2, height, 3, 2), 3, 2, padding=1), computes, **steps[computes])
    assert check_sharded(call, mesh_of(), HEIGHT).stays_sharded


@every_call
def test_packed_sequences_with_a_state_cross_shards(computes):
    causal = layer((2, 14, 8), 4, 8, padding=[(3, 0)], groups=8)
    call = call_of(causal, computes, state=computes != "input_gradient", segments=True)
    assert check_sharded(call, mesh_of(), HEIGHT).stays_sharded


def test_a_halo_stays_within_its_part_of_a_shard_map():
    mesh, specs = mesh_of(shape=(2, 2)), HEIGHT
    program = check_sharded(call_of(SAME), mesh, specs, manual="model")
    assert program.calls == [(1, 2, 8, 6, 8)]


def test_sharded_taps_are_not_gathered_silently():
    with pytest.warns(UserWarning, match="gathers the weights.*Shard their last axis"):
        check_sharded(layer((1, 8, 2), 4, 2), mesh_of(), {"w": P("data")})


STATIC = {"input_zero_point": True, "requantise": Requantise(quantum="batch", keeps=True)}
QUANTISED_STEPS = {
    "int32": {"result": "int32", "input_zero_point": True},
    "static": STATIC | {"scale": "batch", "residual": True, "peak": "batch"},
    "dynamic": {"lhs": "float32", "input_quantum": "image", "scale": "image", "peak": "image"},
}
CUTS = {"batch": dict.fromkeys("xy", P("data")), "height": HEIGHT, "in": INPUTS, "out": OUTPUTS}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize(
    ("steps", "size"), [("int32", 8), ("static", 7), ("dynamic", 8), ("dynamic", 7)]
)
def test_quantised_layers(steps, size, cut):
    forward = layer((size, size, 3, size), 3, size, padding=1)
    call = quantised(forward, transposed=steps == "int32", **QUANTISED_STEPS[steps])
    assert not check_sharded(call, mesh_of(), CUTS[cut]).gathers


def check_random(seed, implementation):
    rng = np.random.default_rng(seed)
    call, mesh = random_call(rng), mesh_of(shape=[(4,), (2, 2), (3,)][seed % 3])
    check_sharded(call, mesh, random_specs(rng, call, mesh.axis_names), implementation)


@pytest.mark.filterwarnings("ignore:jaxconv gathers the weights")
class TestRandomCalls:
    @pytest.mark.parametrize("seed", range(20))
    def test_a_few(self, seed):
        check_random(seed, "cpu")

    @pytest.mark.slow
    @pytest.mark.parametrize("seed", range(20, 300))
    def test_many(self, seed):
        check_random(seed, "cpu")
        jax.clear_caches()

    @needs_cuda_build
    @pytest.mark.slow
    @pytest.mark.parametrize("seed", range(300, 340))
    def test_in_the_simulator(self, seed):
        check_random(seed, "simulator")
