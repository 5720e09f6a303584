"""Drawn convolutions against the reference, in all three operations.

The long mode is `pytest tests/test_properties.py --property-scale 100`: 20,000 cases on the CPU
and 3,000 in the simulator. It falls into parts with seeds of their own, which `-n` can share out.
"""

import dataclasses
import math

import hypothesis
import jax
import jax.numpy as jnp
from harness import (
    DTYPES,
    FLOAT32,
    assert_same,
    check_drop_in,
    fusing,
    integer_operands,
    layer,
    number_of,
    poisoned,
    random_operands,
    run_only,
)
from hypothesis import strategies as st
from jax import lax

from jaxconv import Operation, TilingScheme, _native
from jaxconv._core.activations import ACTIVATIONS
from jaxconv._primitives.primitive import run
from jaxconv._tuning.reference import error_bound, reference

CASES = {"cpu": 200, "simulator": 30, "cuda": 30, "xla": 10}
MOST_PRODUCTS = {"cpu": 3_000_000, "simulator": 300_000, "cuda": 30_000_000, "xla": 300_000}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("part", range(metafunc.config.getoption("--property-scale")))


def mostly(usual, rare):
    return st.integers(0, 5).flatmap(lambda n: rare if n == 5 else usual)


CHANNELS = st.sampled_from([1, 2, 3, 4, 8, 16, 24, 32, 40, 64, 72, 136]) | st.integers(1, 35)
STEPS = mostly(st.sampled_from([1, 1, 2]), st.integers(3, 10))
PADS = mostly(st.integers(0, 3), st.integers(-4, 12))


@st.composite
def forward_convolutions(draw, most_products):
    rank = draw(st.integers(1, 3))
    groups = draw(st.sampled_from([1, 1, 1, 2, 3, 8, 19, 32]))
    is_depthwise = groups > 1 and draw(st.booleans())
    inputs = 1 if is_depthwise else draw(CHANNELS)
    outputs = draw(st.sampled_from([1, 1, 2, 3]) if is_depthwise else CHANNELS)
    axes = []
    for _ in range(rank):
        taps = draw(mostly(st.integers(1, 3), st.integers(4, [0, 17, 7, 4][rank])))
        stride, dilation, pads = draw(STEPS), draw(STEPS), (draw(PADS), draw(PADS))
        least = max(1, (taps - 1) * dilation + 1 - sum(pads))
        axes.append(
            [least, draw(st.integers(0, [0, 150, 20, 7][rank])), taps, stride, dilation, pads]
        )
    least, extra, kernel, stride, dilation, padding = zip(*axes, strict=True)
    batch, dtype = draw(st.integers(1, 4)), draw(st.sampled_from(DTYPES))

    # Shrinks the image, then the channels, until the work is small enough.
    while True:
        x = (batch, *map(sum, zip(least, extra, strict=True)), inputs * groups)
        geometry = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
        drawn = layer(x, kernel, outputs * groups, dtype, **geometry)
        pixels = max(math.prod(drawn.y_shape[:-1]), math.prod(x[:-1]) // math.prod(stride))
        work = pixels * math.prod(drawn.w_shape) + 8 * math.prod(x)
        if work <= most_products or (sum(extra), inputs, outputs, groups) == (0, 1, 1, 1):
            return drawn
        if sum(extra) > 2 * rank:
            extra = [size // 2 for size in extra]
        elif groups > 2 or inputs * outputs == 1:
            groups, extra = max(1, groups // 2), [size // 2 for size in extra]
        else:
            inputs, outputs = (max(1, n // 16 * 8 or n // 2) for n in (inputs, outputs))


@st.composite
def with_epilogue(draw, convolution, activations):
    result_dtype = draw(st.sampled_from([convolution.lhs_dtype, FLOAT32]))
    if convolution.operation == Operation.BACKWARD_WEIGHT:
        return convolution.replace(result_dtype=result_dtype)
    return fusing(
        convolution.replace(result_dtype=result_dtype),
        bias_dtype=draw(st.sampled_from([None, *map(jnp.dtype, DTYPES)])),
        residual=draw(st.booleans()),
        activation=draw(st.sampled_from(activations)),
    )


@dataclasses.dataclass
class Operations:
    """The three operations of one convolution, each with an epilogue and a tiling."""

    calls: list
    data: str
    plan_numbers: list

    def check(self, implementation):
        tilings = [
            None if implementation == "cpu" else nth_tiling(call, number, implementation)
            for call, number in zip(self.calls, self.plan_numbers, strict=True)
        ]
        make = random_operands if self.data == "random" else integer_operands
        operands = list(map(make, self.calls))
        if self.data == "poisoned":
            operands = [[poisoned(lhs), *others] for lhs, *others in operands]

        def all_three(operands):
            return [
                run(call, *arrays, implementation=implementation, tiling=tiling)
                for call, arrays, tiling in zip(self.calls, operands, tilings, strict=True)
            ]

        results = run_only(implementation, all_three, operands, calls=3)
        for call, arrays, tiling, got in zip(self.calls, operands, tilings, results, strict=True):
            want = reference(call, *arrays)
            if self.data == "random":
                bound = error_bound(call, *arrays, tf32=implementation != "cpu")
                assert (abs(got.astype(float) - want) <= bound).all(), (call, tiling)
            else:
                assert_same(got, want, (call, tiling))


def nth_tiling(convolution, number, implementation):
    device = _native.cuda.local_device() if implementation == "cuda" else _native.simulator.device()
    plans = _native.cuda.plans(convolution.problem(), device)
    plan = plans[number % len(plans)]
    scheme = next(s for s in TilingScheme.compiled() if s.name == plan["scheme"])
    return dataclasses.replace(scheme, split_k=plan["split_k"])


@st.composite
def operations(draw, forward):
    data = draw(st.sampled_from(["integers", "poisoned", "random"]))
    activations = list(ACTIVATIONS) if data == "random" else [None, "relu"]
    calls = [draw(with_epilogue(forward.with_operation(o), activations)) for o in Operation]
    return Operations(calls, data, [draw(st.integers(0, 200)) for _ in calls])


@dataclasses.dataclass
class DropIn:
    """A call of conv_general_dilated, and its gradients."""

    shapes: list
    dtype: object
    arguments: dict

    def check(self, implementation):
        check_drop_in(*self.shapes, self.dtype, implementation, **self.arguments)


@st.composite
def drop_ins(draw, forward):
    """With its axes in any order, and its input dilated."""
    params = forward.params
    batch, *image, channels = forward.x_shape
    upsampling = [draw(st.sampled_from([1, 1, 2, 3])) for _ in image]
    image = [-(-(size - 1) // step) + 1 for size, step in zip(image, upsampling, strict=True)]
    grouping = draw(st.sampled_from(["feature_group_count"] * 3 + ["batch_group_count"]))
    if grouping == "batch_group_count":
        batch, channels = batch * params.groups, channels // params.groups
    specs = [tuple(draw(st.permutations(range(len(image) + 2)))) for _ in range(3)]
    sizes = (batch, channels, *image), (*forward.w_shape[:-3:-1], *params.kernel_size)
    shapes = [
        [size for _, size in sorted(zip(spec, canonical, strict=True))]
        for spec, canonical in zip(specs, sizes, strict=False)
    ]
    arguments = {
        "window_strides": params.stride,
        "padding": params.padding,
        "lhs_dilation": upsampling,
        "rhs_dilation": params.dilation,
        "dimension_numbers": lax.ConvDimensionNumbers(*specs),
        grouping: params.groups,
    }
    return DropIn(shapes, forward.lhs_dtype, arguments)


@st.composite
def cases(draw, implementation, kinds):
    forward = draw(forward_convolutions(MOST_PRODUCTS[implementation]))
    return forward.w_shape, draw(draw(st.sampled_from(kinds))(forward))


GPUS = st.fixed_dictionaries(
    {
        "architecture": st.sampled_from([90, 90, 90, 80, 89]),
        "multiprocessors": st.sampled_from([2, 4, 132]),
        "seed": st.integers(0, 1000),
    }
)


def check_drawn_cases(implementation, part, kinds):
    started, passed = [], []

    @hypothesis.seed(number_of(implementation, part))
    @hypothesis.settings(
        max_examples=CASES[implementation],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
    )
    @hypothesis.given(cases(implementation, kinds), GPUS)
    def check(drawn, gpu):
        w_shape, case = drawn
        # Hypothesis follows each draw with near copies. They count only while it shrinks a failure.
        hypothesis.assume(started != passed or passed[-1:] != [w_shape])
        started.append(w_shape)
        if implementation == "simulator":
            _native.simulator.configure(**gpu)
        case.check(implementation)
        passed.append(w_shape)

    check()
    assert len(passed) >= CASES[implementation]
    jax.clear_caches()  # No program is used twice.


def test_drawn_convolutions_match_the_reference(implementation, part):
    # XLA has to compile a drop-in's transposes, so those are the rarer kind.
    check_drawn_cases(implementation, part, [operations] * 7 + [drop_ins])


def test_the_fallback_matches_the_reference(on_cpu, part):
    check_drawn_cases("xla", part, [drop_ins])
