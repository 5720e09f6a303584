"""Every fused step in every CPU kernel, on every instruction set that this machine has."""

import functools

import jax
import numpy as np
import pytest
from fused import (
    COTANGENT_STEPS,
    GATE_STEPS,
    NORM_STEPS,
    VALUE_STEPS,
    call_of,
    fused_tensors,
    operands_of,
)
from harness import DTYPES, FLOAT32, assert_same, layer, number_of, poisoned, quick_compilation
from test_cpu_kernels import CRAMPED, FLOAT_SETS, LAYERS

from jaxconv import _native
from jaxconv._core.fusion import Cotangent, Prologue
from jaxconv._primitives.primitive import run
from jaxconv._tuning.reference import references

PAD_MODES = ("reflect", "edge", "wrap")


@pytest.fixture(autouse=True)
def _on_this_machine(on_cpu):
    yield
    _native.cpu.configure()


def compiled(call, **machine):
    """It fails unless one kernel does every step."""
    _native.cpu.configure(**machine)
    lowered = jax.jit(functools.partial(run, call, implementation="cpu")).lower(*call.operands)
    assert call.fusion.is_basic or fused_tensors(lowered) == [call.steps()["tensors"]], call
    program = lowered.compile(quick_compilation("cpu"))
    names = [tensor.name for tensor in call.result_tensors]
    return lambda operands: dict(
        zip(names, map(np.asarray, jax.tree.leaves(program(*operands))), strict=True)
    )


def every_way(call, operands):
    """The results and the plan of each kernel that takes the call, on each machine."""
    program, problem = compiled(call, **CRAMPED), call.problem()
    for isa in FLOAT_SETS:
        for kernel in _native.cpu.kernels():
            for machine in ({}, CRAMPED):
                _native.cpu.configure(isa=isa, kernel=kernel, **machine)
                if (plan := _native.cpu.plan(problem))["kernel"] == kernel:
                    yield program(operands), plan


def assert_close(got, want, digits, context):
    largest = np.abs(want[np.isfinite(want)]).max(initial=0)
    got, want = (np.where(np.isfinite(a), a, np.nan) for a in (got.astype(float), want))
    np.testing.assert_allclose(got, want, 2.0**-digits, 2.0**-digits * largest, err_msg=context)


def check(call, *, exact=True, poison=False, seed=0):
    operands = operands_of(call, exact, seed)
    if poison:
        operands[0] = poisoned(operands[0])
    wanted = references(call, *operands)
    digits = 18 if exact else {"bfloat16": 7, "float16": 10, "float32": 18}[call.lhs_dtype.name]
    checked = []
    for got, plan in every_way(call, operands):
        bits = [array.tobytes() for array in got.values()]
        if bits in checked:
            continue
        checked.append(bits)
        for name, want in wanted.items():
            context = f"{name} of {call}, {plan}"
            if exact and name not in ("mean", "variance"):
                assert_same(got[name], want, context)
            else:
                assert_close(got[name], want, digits, context)
    assert checked


def causal(x, kernel, outputs, dilation=1, **geometry):
    """As long as its input on the first axis, with windows that reach past both of its ends."""
    reach = [(size - 1) * dilation for size in kernel]
    padding = tuple((each - each // 3, each // 3) for each in reach)
    return layer(x, kernel, outputs, padding=padding, dilation=dilation, **geometry)


# These can take a state and segments too.
SEQUENCES = {
    "dense_1d": causal((3, 29, 20), (4,), 34),
    "depthwise_1d": causal((2, 45, 48), (4,), 48, groups=48),
    "dilated_groups_1d": causal((2, 31, 24), (3,), 24, groups=6, dilation=5),
    "video": causal((2, 5, 4, 7, 18), (3, 3, 3), 16),
    "few_channels_2d": causal((2, 11, 37, 2), (3, 5), 2),
}
SHAPES = {**LAYERS, **SEQUENCES}


def shapes_for(steps, *names):
    """A few shapes and types for each step, so that all of them get their turn."""
    shapes = list((SEQUENCES if {"state", "segments"} & set(steps) else SHAPES).values())
    first = number_of(*names)
    for i in range(3):
        yield shapes[(first + 7 * i) % len(shapes)].with_operand_dtype(np.dtype(DTYPES[i]))


each_direction = pytest.mark.parametrize("transposed", [False, True], ids=["conv", "transposed"])


@each_direction
@pytest.mark.parametrize("step", VALUE_STEPS)
def test_each_step_of_a_value_is_exact_and_keeps_nan_in_its_window(step, transposed):
    for forward in shapes_for(VALUE_STEPS[step], step, transposed):
        call = call_of(forward, transposed=transposed, **VALUE_STEPS[step])
        check(call, poison="statistics" not in step)


@each_direction
@pytest.mark.parametrize("kind", NORM_STEPS)
def test_a_norm_sees_whole_pixels(kind, transposed):
    for name in ("wide", "few_outputs", "ragged_depthwise", "uneven_groups"):
        steps = {**NORM_STEPS[kind], "keeps_sums": True, "residual": True}
        check(call_of(LAYERS[name], transposed=transposed, **steps), exact=False)


@each_direction
@pytest.mark.parametrize("step", [*COTANGENT_STEPS, *GATE_STEPS, "segments"])
def test_each_step_of_an_input_gradient_is_exact(step, transposed):
    steps = {**VALUE_STEPS, **COTANGENT_STEPS, **GATE_STEPS}[step]
    for forward in shapes_for(steps, step, transposed):
        check(call_of(forward, "input_gradient", transposed, **steps))


@each_direction
@pytest.mark.parametrize(
    "step", [*COTANGENT_STEPS, "prologue", "prologue_per_image", *PAD_MODES, "state", "segments"]
)
def test_each_step_of_a_weight_gradient_is_exact(step, transposed):
    steps = {**VALUE_STEPS, **COTANGENT_STEPS}[step]
    for forward in shapes_for(steps, step, transposed):
        check(call_of(forward, "weight_gradient", transposed, **steps))


@pytest.mark.parametrize("name", ["whole_vectors", "depthwise", "few_outputs", "long_filter"])
@pytest.mark.parametrize("activation", ["relu6", "leaky_relu(0.25)", "hard_swish"])
def test_a_scale_and_an_activation_are_right_in_registers(name, activation):
    steps = {"scale": "batch", "bias_dtype": FLOAT32, "activation": activation}
    check(call_of(LAYERS[name], **steps), exact=activation != "hard_swish", poison=True)


def test_a_scale_repeats_where_pixels_are_folded_into_channels():
    steps = {"scale": "batch", "bias_dtype": FLOAT32, **VALUE_STEPS["late_residual"]}
    check(call_of(LAYERS["patches"], transposed=True, **steps))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_steps_of_a_video_block_go_together(dtype):
    steps = {"prologue": Prologue(affine="image", activation="silu"), "state": True}
    steps |= {"pad_mode": "reflect", "bias_dtype": FLOAT32, "residual": True}
    steps |= {**NORM_STEPS["rms"], "residual_is_late": True, "statistics": "image"}
    check(call_of(SEQUENCES["video"].with_operand_dtype(np.dtype(dtype)), **steps), exact=False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_1x1_layer_takes_its_steps_tile_by_tile(dtype):
    forward = layer((3, 5, 7, 300), (1, 1), 140, dtype, groups=2)
    check(call_of(forward, **VALUE_STEPS["kept_input"], statistics="image"))
    steps = {**COTANGENT_STEPS["all"], **GATE_STEPS["gate_with_residuals"]}
    check(call_of(forward, "input_gradient", **steps))


@pytest.mark.parametrize("channels", [1, 20])
@pytest.mark.parametrize("per", ["image", "batch"])
def test_statistics_are_accurate_when_the_mean_dwarfs_the_deviation(per, channels):
    call = call_of(layer((2, 60, 70, channels), (1, 1), channels, groups=channels), statistics=per)
    x = np.random.default_rng(0).normal(1000, 1, call.x_shape).astype(np.float32)
    x[:, 0, 0] = 950  # The first pixel is no guide to the mean.
    operands = [x, np.ones(call.w_shape, np.float32)]
    want = references(call, *operands)
    for got, plan in every_way(call, operands):
        np.testing.assert_allclose(got["mean"], want["mean"], 2e-7, err_msg=str(plan))
        np.testing.assert_allclose(got["variance"], want["variance"], 1e-5, err_msg=str(plan))


def test_statistics_keep_nan_and_infinity_in_their_image_and_channel():
    call = call_of(layer((3, 9, 5), 1, 5, groups=5), statistics="image")
    x, w = operands_of(call)
    x[0, 0, 0], x[1, 4, 2] = np.inf, np.nan
    want = references(call, x, w)
    for got, plan in every_way(call, [x, w]):
        for name in ("mean", "variance"):
            np.testing.assert_allclose(got[name], want[name], 1e-6, 1e-6, err_msg=str(plan))


SUMMING_CALLS = {
    "statistics": ("value", VALUE_STEPS["statistics"]),
    "gate": ("input_gradient", {**COTANGENT_STEPS["all"], **GATE_STEPS["gate_per_image"]}),
    "bias_gradient": ("weight_gradient", COTANGENT_STEPS["all"]),
}


@pytest.mark.parametrize("name", ["wide", "pointwise", "depthwise"])
@pytest.mark.parametrize("sums", SUMMING_CALLS)
def test_sums_have_the_same_bits_with_any_pool_and_any_workspace(sums, name):
    computes, steps = SUMMING_CALLS[sums]
    call = call_of(LAYERS[name], computes, **steps)
    operands = operands_of(call, exact=False)
    starved, program = compiled(call, cores=1), compiled(call, **CRAMPED)
    want = program(operands)
    try:
        _native.cpu.limit_threads(1)
        runs = [program(operands), starved(operands)]
    finally:
        _native.cpu.limit_threads(0)
    if computes == "weight_gradient":
        del runs[1]["result"]  # Its splits are as many as the workspace holds.
    for got in runs:
        for tensor, array in got.items():
            assert array.tobytes() == want[tensor].tobytes(), tensor


@pytest.mark.parametrize("computes", ["value", "input_gradient", "weight_gradient"])
def test_a_nan_stays_in_its_segment(computes):
    for forward in SEQUENCES.values():
        call = call_of(forward, computes, segments=True)
        operands = call.named(operands_of(call))
        operands["segments"][:] = np.arange(call.x_shape[1]) // 2
        operands["lhs"][:, 1, ..., 0] = np.nan
        want = references(call, *operands.values())["result"]
        for got, plan in every_way(call, list(operands.values())):
            assert_same(got["result"], want, plan)


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (call_of(LAYERS["wide"], "input_gradient", pad_mode="reflect"), "pad modes"),
        (call_of(layer((1, 4, 8), 1, 4097), **NORM_STEPS["rms"]), "more than 4096 channels"),
        (call_of(layer((1, 4, 66), 1, 8, groups=2), **NORM_STEPS["rms"]), "such wide groups"),
    ],
    ids=["fold", "wide_norm", "grouped_norm"],
)
def test_what_no_kernel_fuses_is_refused_on_every_machine(call, complaint):
    for machine in ({}, CRAMPED, {"isa": "baseline"}):
        _native.cpu.configure(**machine)
        with pytest.raises(ValueError, match=complaint):
            _native.cpu.plan(call.problem())


def random_layer(rng, is_sequence):
    rank = rng.integers(1, 4)
    groups, inputs, outputs = rng.choice(
        [
            (1, 1, 1),
            (1, 3, 20),
            (1, 34, 2),
            (1, 32, 32),
            (2, 18, 5),
            (5, 4, 4),
            (32, 1, 1),
            (9, 1, 2),
        ]
    )
    image = rng.integers(1, (40, 12, 6)[rank - 1], rank)
    kernel = rng.integers(1, 5, rank) if rng.random() < 0.85 else np.ones(rank, int)
    stride, dilation = rng.choice([1, 1, 1, 2, 3, 5], (2, rank))
    reach = (kernel - 1) * dilation
    low, high = rng.integers(-1, reach + 2), rng.integers(-1, reach + 2)
    high = np.maximum(high, reach + 1 - image - low)
    if is_sequence:
        stride[0], low[0] = 1, rng.integers(0, reach[0] + 1)
        high[0] = reach[0] - low[0]
    return layer(
        (int(rng.integers(1, 5)), *image.tolist(), int(groups * inputs)),
        tuple(kernel.tolist()),
        int(groups * outputs),
        rng.choice(DTYPES),
        groups=int(groups),
        stride=tuple(stride.tolist()),
        dilation=tuple(dilation.tolist()),
        padding=tuple(zip(low.tolist(), high.tolist(), strict=True)),
    )


def random_call(seed):
    """Any steps that go together and keep small integers exact."""
    rng = np.random.default_rng(seed)

    def maybe(*values):
        return values[rng.integers(len(values))] if rng.random() < 0.5 else None

    def flag(chance=0.4):
        return bool(rng.random() < chance)

    computes = ("value", "input_gradient", "weight_gradient")[seed % 3]
    is_value, is_gate = computes == "value", computes == "input_gradient"
    steps = {"segments": flag(0.3)}
    affine, activation = maybe("batch", "image"), maybe("relu", "relu6")
    if flag(0.6):
        steps["prologue"] = Prologue(
            affine=affine,
            residual=flag(),
            activation=activation,
            keeps=is_value and flag(),
            sums=is_gate and bool(affine) and flag(0.7),
        )
    if not is_gate:
        steps |= {"pad_mode": maybe(*PAD_MODES), "state": flag()}
    if computes != "weight_gradient":
        steps["residual"] = flag()
    if is_value:
        steps |= {
            "scale": "batch" if flag() else None,
            "bias_dtype": maybe(FLOAT32),
            "keeps_sums": flag(),
        }
        steps |= {"activation": maybe("relu", "relu6"), "residual_is_late": flag()}
        steps["statistics"] = maybe("batch", "image")
    elif flag(0.7):
        steps["cotangent"] = Cotangent(
            affine=maybe("batch", "image"), activation=maybe("relu"), keeps=flag(), sums=flag()
        )
    return call_of(random_layer(rng, steps["segments"]), computes, flag(), **steps)


@pytest.mark.parametrize("seed", range(60))
def test_random_steps_on_random_layers_are_exact(seed):
    check(random_call(seed), seed=seed)
