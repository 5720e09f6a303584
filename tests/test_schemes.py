"""Every compiled kernel, in each operation and dtype that it serves, on shapes that it accepts."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest
from harness import (
    assert_same,
    check_close,
    check_exact,
    check_example,
    compute,
    every_operation,
    fusing,
    h100,
    integer_operands,
    layer,
    number_of,
    on_cuda_kernels,
    scheme_named,
    variant,
    with_some_epilogue,
)

from jaxconv import Operation, _native
from jaxconv._core.schemes import families
from jaxconv._core.tensors import QUANTISED
from jaxconv._tools.trials import fused, with_further_steps, with_several_tiles
from jaxconv._tuning.reference import reference

ALL_KERNELS = [
    pytest.param(scheme, Operation[name.upper()], dtype, id=f"{scheme.name}-{name}-{dtype}")
    for family in families()
    for scheme in family.schemes
    for name in family.operations
    for dtype in family.dtypes
    if dtype not in QUANTISED  # test_quantised_kernels.py has those.
]
kernels = functools.partial(pytest.mark.parametrize, ("scheme", "operation", "dtype"))
# The others decline a call without further steps. Their own files try more of those.
NEED_STEPS = {family.name for family in families() if family.needs_steps}
KERNELS = [row for row in ALL_KERNELS if row.values[0].kernel not in NEED_STEPS]
every_kernel = kernels(KERNELS)


@functools.cache
def pool(scheme, operation):
    """Shapes of every kind. The dense ones overhang this scheme's tile on all three axes."""
    rows, columns = scheme.stage[0] * scheme.cluster, scheme.stage[1]
    wide = columns // 8 * 8 + 8

    def dense(image, kernel, channels=(72, wide), groups=1, **geometry):
        inputs, outputs = channels[:: -1 if operation == Operation.BACKWARD_DATA else 1]
        shape = (1, *image, inputs * groups)
        one = layer(shape, kernel, outputs * groups, groups=groups, **geometry)
        pixels = np.prod(one.with_operation(operation).result.shape[:-1])
        batch = 3 if operation == Operation.BACKWARD_WEIGHT else max(2, int(rows // pixels) + 1)
        return layer((batch, *shape[1:]), kernel, outputs * groups, groups=groups, **geometry)

    def depthwise(image, kernel, channels=72, multiplier=1, **geometry):
        shape = (3, *image, channels)
        return layer(shape, kernel, channels * multiplier, groups=channels, **geometry)

    return [
        dense((9, 11), 3, (40, wide), padding=1),
        dense((7, 13), (2, 3), dilation=(2, 1), padding=[(2, 0), (0, 3)]),
        dense((15, 13), 3, (24, wide), stride=2, padding=[(0, 1), (1, 1)]),
        dense((9, 7), 1, (200, wide)),
        dense((77,), 4, stride=3, padding=[(3, 1)]),
        dense((3, 5, 6), (2, 1, 2), (24, wide), padding=[(1, 0), (0, 0), (1, 1)]),
        dense((19, 21), 3, (64, 64), padding=1),
        dense((4, 9, 10), 3, (32, 32), padding=[(2, 0), (1, 1), (1, 1)]),
        dense((16, 16), 3, (40, wide), padding=1),
        dense((2, 17, 8), 3, (72, 40), padding=[(2, 0), (0, 1), (1, 1)]),
        dense((45,), 3, (48, 48), groups=3, padding=1),
        layer((11, 41, 2 * 48), 20, 2 * 48, groups=2, padding=10),
        layer((3, 70, 40), 8, 24, padding=[(7, -2)]),
        dense((9, 8), (3, 2), (13, wide - 3), padding=[(-1, 2), (1, 0)]),
        dense((10, 9), 3, (4, 4), groups=18, padding=1),
        dense((11, 9), 3, (8, 8), groups=9, stride=2, padding=1),
        dense((37,), 3, (3, 5), groups=7, padding=1),
        layer((3, 23, 21, 3), 7, 72, stride=2, padding=3),
        layer((3, 16, 24, 3), 8, 72, stride=8),
        layer((3, 300, 1), 10, 72, stride=5),
        layer((2, 13, 18, 40), 3, 3, padding=1),
        layer((2, 13, 18, 3), 3, 40, padding=1),
        layer((2, 15, 12, 24), 4, 4, stride=2, padding=1),
        layer((2, 14, 19, 1), (5, 7), 1, padding=3),
        depthwise((11, 19), 3, padding=1),
        depthwise((13, 18), 3, stride=2, padding=1),
        depthwise((9, 17), 5, 40, padding=2),
        depthwise((9, 17), 7, 40, padding=3),
        depthwise((75,), 4, padding=[(3, 0)]),
        depthwise((9, 10), (2, 3), 13, 2, dilation=2, stride=(1, 3), padding=1),
        depthwise((4, 5, 9), 3, 24, padding=1),
    ]


def device_of(implementation):
    if implementation == "cuda":
        return _native.cuda.local_device()
    # So few that every block takes several tiles.
    _native.simulator.configure(multiprocessors=2)
    return _native.simulator.device()


def plans(convolution, device, tiling):
    try:
        return _native.cuda.plans(convolution.problem(), device, tiling.name, tiling.split_k or 0)
    except ValueError:
        return []


def accepted(implementation, tiling, operation, dtype):
    """The shapes of the pool that this kernel takes, in an order of its own."""
    device = device_of(implementation)
    family = next(family for family in families() if family.name == tiling.kernel)
    if not family.runs_on(device.architecture):
        pytest.skip(f"the kernel needs {family.target}")
    found = []
    for index, shape in enumerate(pool(tiling, operation)):
        number = number_of(tiling.name, int(operation), dtype, index)
        plain = variant(shape, operation, dtype)
        options = [with_some_epilogue(plain, number), plain]
        if family.needs_steps:
            options = sorted(with_further_steps(plain), key=lambda c: number_of(number, c))
        taken = (convolution for convolution in options if plans(convolution, device, tiling))
        found += [(number, convolution) for convolution in itertools.islice(taken, 1)]
    return [convolution for _, convolution in sorted(found, key=lambda pair: pair[0])]


def check_kernel(implementation, scheme, operation, dtype, shapes=slice(None)):
    whole = dataclasses.replace(scheme, split_k=1)
    tiling = whole if accepted(implementation, whole, operation, dtype) else scheme
    convolutions = accepted(implementation, tiling, operation, dtype)
    assert convolutions, "the kernel takes no shape of the pool; add one that it is made for"
    for index, convolution in enumerate(convolutions[shapes]):
        poison = number_of(scheme.name, dtype, index) % 3 == 0
        if convolution.fusion.is_basic:
            check_exact(convolution, implementation, tiling, poison=poison)
        else:
            check_example(convolution, implementation, tiling)
        if implementation == "simulator":
            symbol = plans(convolution, device_of(implementation), tiling)[0]["symbol"]
            assert _native.simulator.counters()["launches"][symbol] > 0


@kernels(ALL_KERNELS)
@on_cuda_kernels
def test_each_kernel_is_exact(implementation, scheme, operation, dtype):
    shapes = slice(1) if implementation == "simulator" else slice(None)
    check_kernel(implementation, scheme, operation, dtype, shapes)


@pytest.mark.slow
@kernels(ALL_KERNELS)
def test_each_kernel_is_exact_on_more_shapes_in_the_simulator(simulator, scheme, operation, dtype):
    check_kernel("simulator", scheme, operation, dtype, slice(1, 3))


def each_family(where=lambda *_: True):
    """One kernel of each family for each operation and width of type."""
    rows = {
        (row.values[0].kernel, row.values[1], row.values[2] == "float32"): row
        for row in sorted(KERNELS, key=lambda row: number_of(row.id))
    }
    return kernels([row for row in rows.values() if where(*row.values)])


def in_three_parts(scheme):
    return dataclasses.replace(scheme, split_k=3)


def splits(scheme, operation, dtype):
    shapes = (variant(shape, operation, dtype) for shape in pool(scheme, operation))
    tiling = in_three_parts(scheme)
    return _native.has_cuda and any(plans(s, h100(), tiling) for s in shapes)


@each_family(where=splits)
@on_cuda_kernels
def test_split_sums_are_exact(implementation, scheme, operation, dtype):
    tiling = in_three_parts(scheme)
    convolutions = accepted(implementation, tiling, operation, dtype)
    assert convolutions
    for convolution in convolutions[: 1 if implementation == "simulator" else None]:
        check_exact(convolution, implementation, tiling)


@every_operation
@on_cuda_kernels
def test_a_long_sum_with_few_tiles_is_split(implementation, operation):
    shape = (1, 4, 4, 512), 3, 64
    if operation == Operation.BACKWARD_DATA:
        shape = (1, 4, 4, 64), 3, 512
    elif operation == Operation.BACKWARD_WEIGHT:
        shape = (16, 24, 24, 16), 1, 16
    convolution = variant(layer(*shape, padding=1), operation, "bfloat16")
    device = _native.cuda.local_device() if implementation == "cuda" else h100()
    offered = _native.cuda.plans(convolution.problem(), device)
    plan = next(plan for plan in offered if plan["split_k"] > 1)
    assert 0 < plan["workspace_bytes"] < 128 << 20
    tiling = scheme_named(plan["scheme"], split_k=plan["split_k"])
    check_exact(with_some_epilogue(convolution, 2), implementation, tiling)


@each_family()
@on_cuda_kernels
def test_each_family_is_close_on_random_data(implementation, scheme, operation, dtype):
    convolution = accepted(implementation, scheme, operation, dtype)[-1]
    if operation != Operation.BACKWARD_WEIGHT:
        convolution = fusing(convolution, activation="gelu")
    check_close(convolution, implementation, scheme)


def on_several_tiles(implementation, scheme, operation, dtype):
    """A fused convolution that gives this kernel's blocks several tiles, and the tiling."""
    whole = dataclasses.replace(scheme, split_k=1)
    shapes = accepted(implementation, whole, operation, dtype)
    # Not a patch embedding: with groups, its windows would not be folded into channels.
    small = next(c for c in shapes if c.params.stride != c.params.kernel_size)
    return with_several_tiles(fused(small), device_of(implementation), scheme.name)[0], whole


def check_several_tiles(implementation, *kernel):
    convolution, tiling = on_several_tiles(implementation, *kernel)
    check_example(convolution, implementation, tiling)


on_a_gpu = pytest.mark.parametrize("implementation", ["cuda"], indirect=True)


@every_kernel
@on_a_gpu
def test_each_kernel_is_exact_when_fused_on_several_tiles(implementation, scheme, operation, dtype):
    check_several_tiles(implementation, scheme, operation, dtype)


def test_the_several_tiles_for_a_gpu_can_be_planned(simulator, monkeypatch):
    monkeypatch.setattr(_native.cuda, "local_device", h100)
    for row in KERNELS:
        convolution, _ = on_several_tiles("cuda", *row.values)
        assert max(map(np.prod, convolution.shapes.values())) < 2**29, convolution


# test_trials.py takes every kernel through several tiles in the simulator, on smaller shapes.
@pytest.mark.slow
@each_family(where=lambda scheme, operation, dtype: dtype != "float32")
def test_each_family_is_exact_when_fused_on_several_tiles(simulator, scheme, operation, dtype):
    check_several_tiles("simulator", scheme, operation, dtype)


@kernels([row for row in KERNELS if row.values[1] == Operation.BACKWARD_WEIGHT])
@on_a_gpu
def test_each_weight_gradient_is_exact_on_a_long_sum(implementation, scheme, operation, dtype):
    # A large batch is drawn from a few images, so that the reference stays cheap.
    small = accepted(implementation, scheme, operation, dtype)[0]
    lhs, rhs = integer_operands(small)
    picks = np.random.default_rng(0).integers(0, len(lhs), 80 * len(lhs))
    shapes = {tensor: (len(picks), *small.shapes[tensor][1:]) for tensor in "xy"}
    large = small.with_shapes({**small.shapes, **shapes})
    counts = np.bincount(picks).reshape(-1, *(1,) * (rhs.ndim - 1))
    want = reference(small, lhs, rhs.astype(float) * counts)
    assert_same(compute(large, (lhs[picks], rhs[picks]), implementation, scheme), want, large)
