"""The int8 kernels with their fused steps, on every instruction set that this machine has."""

import math
import random

import jax
import numpy as np
import pytest
from harness import FLOAT32, assert_same, custom_calls, layer, number_of
from quantised import BFLOAT16, EPILOGUES, INT32, check_quantised, quantised
from test_cpu_fusion import PAD_MODES, compiled
from test_cpu_kernels import CRAMPED, LAYERS
from test_cpu_plans import assert_even, plan, real_convolutions

from jaxconv import Operation, _native
from jaxconv._core.activations import ACTIVATIONS
from jaxconv._core.fusion import Requantise
from jaxconv._primitives.primitive import run
from jaxconv._selection.thin import thinness
from jaxconv._tuning.quantised_trials import quantised_operands
from jaxconv._tuning.reference import references

# What comes before the sums: the arguments of `quantised`.
INPUTS = {
    "int8": {},
    "zero_point": {"input_zero_point": True},
    "dynamic": {"input_quantum": "image", "lhs": "float32"},
    "static": {"input_quantum": "batch", "input_zero_point": True, "lhs": "bfloat16"},
    "float16": {"input_quantum": "image", "input_zero_point": True, "lhs": "float16"},
}
OUTPUTS = {
    **EPILOGUES,
    "int32": {"result": "int32"},
    "image_peak": {**EPILOGUES["image_scale"], "result": "float32", "peak": "image"},
    "batch_peak": {"result": "bfloat16", "scale": "image", "peak": "batch"},
    "kept_peak": {**EPILOGUES["kept_output"], "peak": "image", "activation": "relu6"},
}
FAR = 2**31 - 2
MORE_LAYERS = {
    "spread_pixels": layer((2, 9, 5, 256), (3, 3), 80, stride=(1, 2), padding=1),
    "strided_pointwise": layer((3, 9, 40, 128), (1, 1), 130, stride=2),
    "many_small_images": layer((37, 2, 1, 70), (1, 1), 65),
    "depthwise_3d": layer((1, 4, 5, 30, 70), (2, 3, 9), 70, groups=70, padding=(1, 1, 4)),
    "depthwise_stride_3": layer((2, 70, 20), 13, 20, groups=20, stride=3, dilation=2, padding=5),
    "depthwise_dilated": layer((1, 90, 130), 6, 130, groups=130, dilation=3, padding=7),
    "taps_mostly_on_padding": layer((1, 33, 33, 64), 3, 16, dilation=24, padding=24),
    "farthest_stride": layer((2, 5, 4, 3), 3, 4, stride=FAR, padding=((1, FAR), (FAR, 1))),
    "farthest_dilation": layer(
        (2, 5, 4, 3), 2, 3, groups=3, dilation=FAR, padding=((FAR, 0), (1, FAR))
    ),
}


@pytest.fixture(autouse=True)
def _on_this_machine(on_cpu):
    yield
    _native.cpu.configure()


def every_way(call, operands):
    """The results and the plan of each kernel, with each kind of product, on each machine."""
    program, problem = compiled(call), call.problem()
    for isa in _native.cpu.instruction_sets():
        # Some processors of these two have dot products of bytes, and others do not.
        for widens in [False, True] if isa in ("avx512", "baseline") else [False]:
            for kernel in _native.cpu.kernels("int8"):
                for machine in ({}, CRAMPED):
                    _native.cpu.configure(isa=isa, kernel=kernel, widens=widens, **machine)
                    if (found := _native.cpu.plan(problem))["kernel"] == kernel:
                        yield program(operands), found


def check(call, operands=None, seed=0):
    operands = operands or quantised_operands(call, seed)
    wanted = references(call, *operands)
    if call.result_dtype == INT32:
        wanted["result"] = wanted["result"].astype(np.int64)
    ways = list(every_way(call, operands))
    assert len(ways) >= 4
    for got, found in ways:
        for name, want in wanted.items():
            assert_same(got[name], want, (name, call, found))
    return wanted


def with_some_steps(forward, transposed, number):
    chosen = random.Random(number)
    steps = chosen.choice(list(INPUTS.values())) | chosen.choice(list(OUTPUTS.values()))
    return quantised(forward, transposed=transposed, **steps)


def by_name(call, **changed):
    """The usual operands, but for these."""
    pairs = zip(call.operand_tensors, quantised_operands(call), strict=True)
    return [np.broadcast_to(changed.get(t.name, a), t.shape).astype(t.dtype) for t, a in pairs]


both_ways = pytest.mark.parametrize("transposed", [False, True], ids=["forward", "transposed"])


@both_ways
@pytest.mark.parametrize("name", LAYERS | MORE_LAYERS)
def test_each_layer_is_exact(name, transposed):
    forward = (LAYERS | MORE_LAYERS)[name]
    check(quantised(forward, result="int32", transposed=transposed))
    check(with_some_steps(forward, transposed, number_of(name, transposed)))


@pytest.mark.parametrize("name", ["wide", "ragged_depthwise"])
@pytest.mark.parametrize("steps", INPUTS | OUTPUTS)
def test_each_step_is_exact(steps, name):
    check(quantised(LAYERS[name], **(INPUTS | OUTPUTS)[steps]))


@pytest.mark.parametrize("outputs", ["int32", "requantise", "kept_peak"])
def test_pixels_that_no_tap_reaches_take_the_steps_of_a_zero(outputs):
    forward = LAYERS["stride_past_the_kernel"]
    check(quantised(forward, transposed=True, **INPUTS["static"], **OUTPUTS[outputs]))


def test_a_zero_is_requantised_to_the_zero_point_even_with_no_other_step():
    forward = LAYERS["stride_past_the_kernel"]
    check(quantised(forward, transposed=True, requantise=Requantise(quantum="batch")))


def test_a_scale_and_a_bias_repeat_where_pixels_fold_into_channels():
    check(quantised(LAYERS["patches"], transposed=True, scale="batch", bias_dtype=BFLOAT16))


@both_ways
@pytest.mark.parametrize("mode", PAD_MODES)
def test_pad_modes(mode, transposed):
    for name in ("stem", "ragged_depthwise"):
        steps = {**INPUTS["static"], "pad_modes": (mode, "constant" if transposed else mode)}
        check(quantised(LAYERS[name], transposed=transposed, **steps))


@pytest.mark.parametrize("steps", [{"segments": True}, {"state_frames": 3}], ids=str)
def test_a_state_and_segments_run_apart(steps):
    call = quantised(LAYERS["multiplier"], input_zero_point=True, **steps)
    check_quantised(call, "cpu", apart=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation):
    call = quantised(LAYERS["pointwise"], scale="image", activation=activation)
    operands = by_name(call, scale=2.0**-14)
    want = references(call, *operands)["result"]
    for got, found in every_way(call, operands):
        np.testing.assert_allclose(got["result"], want, 2.0**-19, 2.0**-19, err_msg=str(found))


@pytest.mark.parametrize("name", ["late_layer", "depthwise"])
@pytest.mark.parametrize(
    ("x", "w", "zero_point"), [(-128, -128, 0), (127, -128, -128), (-128, 127, 127), (127, 127, 0)]
)
def test_no_product_saturates(x, w, zero_point, name):
    call = quantised(LAYERS[name], result="int32", input_zero_point=True)
    check(call, by_name(call, lhs=x, rhs=w, input_zero_point=zero_point))


@both_ways
def test_int32_sums_wrap_as_in_lax(transposed):
    inputs, outputs = (2, 50_000) if transposed else (50_000, 2)
    call = quantised(layer((1, 4, inputs), 3, outputs, padding=1), "int8", "int32", transposed)
    assert check(call, by_name(call, lhs=-128, rhs=-128))["result"].max() > 2**31


def test_the_longest_sum_of_a_float_result_is_exact():
    call = quantised(layer((1, 2, 2**16), 1, 2), input_zero_point=True)
    wanted = check(call, by_name(call, lhs=127, rhs=-128, input_zero_point=-128))
    assert wanted["result"].max() == -255 * 2**23


def awkward_floats():
    ties = np.arange(-131, 131) + 0.5
    return np.array([*ties, 0.49999997, 3e9, -3e9, 3e38, -3e38, np.inf, -np.inf, np.nan, -np.nan])


@pytest.mark.parametrize("channels", [1, 271])
def test_quantising_rounds_to_even_saturates_and_makes_zero_of_nan(channels):
    x = awkward_floats().reshape(1, -1, channels)
    forward = layer(x.shape, 1, channels, groups=channels)
    call = quantised(forward, result="int32", lhs="float32", input_quantum="batch")
    check(call, by_name(call, lhs=x, rhs=1, input_quantum=1))


def test_an_image_of_zeros_may_have_a_quantum_of_zero():
    call = quantised(LAYERS["wide"], result="int32", **INPUTS["dynamic"])
    for got, found in every_way(call, by_name(call, lhs=0, input_quantum=0)):
        assert not got["result"].any(), found


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_requantising_does_likewise_and_the_peak_keeps_nan(dtype):
    bias = awkward_floats()
    steps = Requantise(quantum="batch", output_dtype=dtype, keeps=True)
    forward = layer((2, 3, 1), 1, len(bias))
    call = quantised(forward, bias_dtype=FLOAT32, peak="batch", requantise=steps)
    wanted = check(call, by_name(call, lhs=0, bias=bias, result_quantum=1, result_zero_point=0))
    assert np.isnan(wanted["peak"][-1])


def random_layer(chosen):
    rank, groups = chosen.randint(1, 3), chosen.choice([1, 1, 1, 2, 5, 19, 70])
    widths = [1, 1, 1, 2, 3, 4, 9] if groups > 2 else [1, 3, 8, 16, 33, 64, 100, 130]
    inputs, outputs = chosen.choices(widths, k=2)

    def each(*values):
        return tuple(chosen.choices(values, k=rank))

    kernel, dilation = each(*range(1, (12, 6, 4)[rank - 1])), each(1, 1, 1, 2, 3, 11)
    padding = tuple(zip(each(-1, 0, 1, 2, 7), each(-1, 0, 1, 3), strict=True))
    least = (
        max((k - 1) * d + 1 - sum(p), 1) for k, d, p in zip(kernel, dilation, padding, strict=True)
    )
    image = [size + chosen.randrange((70, 20, 7)[rank - 1]) for size in least]
    geometry = {"stride": each(1, 1, 2, 3, 5), "dilation": dilation, "padding": padding}
    x = (chosen.randint(1, 3), *image, groups * inputs)
    return layer(x, kernel, groups * outputs, groups=groups, **geometry)


@pytest.mark.parametrize("seed", range(40))
def test_random_layers_with_random_steps(seed):
    chosen = random.Random(seed)
    forward = random_layer(chosen)
    while max(math.prod(forward.x_shape), math.prod(forward.y_shape)) > 200_000:
        forward = random_layer(chosen)
    check(with_some_steps(forward, seed % 2 == 1, seed), seed=seed)


def test_each_instruction_set_multiplies_in_its_own_way():
    ways = {"amx": "in matrices", "avx_vnni": "in bytes", "avx2": "widened"}
    problem = quantised(LAYERS["wide"]).problem()
    for isa in _native.cpu.instruction_sets():
        _native.cpu.configure(isa=isa)
        assert _native.cpu.plan(problem)["blocking"].endswith(ways.get(isa, ("bytes", "widened")))
        _native.cpu.configure(isa=isa, widens=True)
        assert _native.cpu.plan(problem)["blocking"].endswith("widened")


def test_depthwise_layers_have_their_kernel_and_narrow_groups_are_bundled():
    assert plan(quantised(LAYERS["depthwise"]))["kernel"] == "int8_depthwise"
    grouped = layer((8, 56, 56, 128), 3, 128, groups=64, padding=1)
    assert "groups as one" in plan(quantised(grouped))["blocking"]


@pytest.mark.parametrize("cores", [16, 48])
def test_real_layers_give_many_cores_even_work_and_need_no_workspace(cores):
    layers = [call for call in real_convolutions() if call.operation == Operation.FORWARD]
    for isa in _native.cpu.instruction_sets():
        calls = (quantised(one, "int8", "int32", way) for one in layers for way in (False, True))
        plans = [plan(call, cores=cores, isa=isa) for call in calls]
        assert_even(plans, cores, least_mean=0.85)
        assert {one["workspace_bytes"] for one in plans} == {0}


@pytest.mark.parametrize(
    ("forward", "is_ours"),
    [
        (layer((1, 64, 64, 8), 1, 8), True),
        (layer((3000, 2, 2, 3), 3, 3, padding=1), True),
        (layer((1, 4000, 1), 4000, 1), True),
        (layer((1, 64, 64, 3), 1, 3), False),
        (layer((1, 4000, 1), 5, 1), False),
    ],
    ids=str,
)
def test_only_the_very_thinnest_layers_go_to_xla(forward, is_ours):
    assert thinness(forward) or not is_ours  # In floats, they would go.
    call = quantised(forward, result="int32")
    lowered = jax.jit(lambda *arrays: run(call, *arrays)).lower(*call.operands)
    assert custom_calls(lowered) == ["cpu" if is_ours else "xla"]
