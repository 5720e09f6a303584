"""Very large tensors, and very large geometry on small ones."""

import functools
import math
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    FLOAT32,
    assert_same,
    check_exact,
    compute,
    every_operation,
    integer_operands,
    integers,
    layer,
    variant,
)

import jaxconv
from jaxconv import Operation, _native
from jaxconv._primitive import run
from jaxconv._reference import reference

BILLION = 10**9

ABSURD = {
    "padding": {"padding": BILLION, "stride": BILLION},
    "dilation": {"dilation": BILLION, "padding": BILLION},
    "stride": {"stride": 2**31 - 1},
    "cropping": {"padding": [(-BILLION, BILLION), (BILLION, -BILLION)]},
}


@pytest.mark.timeout(120, method="thread")
@every_operation
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("name", ABSURD)
def test_absurd_geometry_costs_no_more_than_its_output(implementation, name, groups, operation):
    convolution = layer((2, 5, 6, 8), 3, 8, groups=groups, **ABSURD[name])
    check_exact(variant(convolution, operation, "bfloat16"), implementation)


def test_sizes_past_the_limit_are_refused_at_once(on_cpu):
    x, w = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((1, 2**31, 1), (1, 1, 1)))
    with pytest.raises(ValueError, match=r"2147483648.*2\^31 - 1"):
        jax.jit(functools.partial(jaxconv.conv, implementation="cpu")).lower(x, w)
    assert "2^31 - 1" in jaxconv.explain(jaxconv.conv, x, w)[0].reason


def usual_and_tenfold(operation):
    shapes = [(32, 56, 56, 64), (320, 56, 56, 64), (32, 560, 56, 64)]
    return [variant(layer(shape, 3, 64, padding=1), operation, "bfloat16") for shape in shapes]


@every_operation
def test_scratch_memory_grows_no_faster_than_the_work(on_cpu, operation):
    def scratch_bytes(convolution):
        f = jax.jit(functools.partial(run, convolution, implementation="cpu"))
        return f.lower(*convolution.operands).compile().memory_analysis().temp_size_in_bytes

    usual, *tenfold = map(scratch_bytes, usual_and_tenfold(operation))
    assert max(tenfold) <= min(10 * usual, 128 << 20)


@every_operation
def test_planned_gpu_work_grows_no_faster_than_the_problem(simulator, operation):
    h100 = _native.cuda.h100()
    usual, *tenfold = (
        _native.cuda.plans(c.problem(), h100)[0] for c in usual_and_tenfold(operation)
    )
    for plan in tenfold:
        assert plan["seconds"] <= 10.5 * usual["seconds"]  # By the cost model.
        assert plan["workspace_bytes"] < 128 << 20


HUGE = {
    "dense": layer((2, 32, 32, 8), (1, 2), 8, "bfloat16", padding=[0, (1, 0)]),
    "odd_channels": layer((2, 32, 32, 7), (1, 2), 7, "bfloat16", padding=[0, (1, 0)]),
    "depthwise": layer((2, 32, 32, 16), (1, 2), 16, "bfloat16", padding=[0, (1, 0)], groups=16),
}


@pytest.mark.huge
@pytest.mark.parametrize("implementation", ["cpu", "cuda"], indirect=True)
@every_operation
@pytest.mark.parametrize("name", HUGE)
def test_tensors_past_two_billion_elements_are_right(implementation, name, operation):
    # The first and the last image hold the data, and those between are zero.
    small = HUGE[name].with_operation(operation)
    batch = 2**31 // math.prod(small.x_shape[1:]) + 2
    huge = small.with_shapes({**small.shapes, **{t: (batch, *small.shapes[t][1:]) for t in "xy"}})
    to_weights = operation == Operation.BACKWARD_WEIGHT

    def spread(ends):
        return jax.lax.pad(ends, jnp.bfloat16(0), [(0, 0, batch - 2), *[(0, 0, 0)] * 3])

    @jax.jit
    def f(lhs, rhs):
        rhs = spread(rhs) if to_weights else rhs
        result = run(huge, spread(lhs), rhs, implementation=implementation)
        return result if to_weights else jnp.stack([result[0], result[-1]])

    operands = integer_operands(small)
    assert_same(f(*operands), reference(small, *operands))


@pytest.mark.slow
@pytest.mark.parametrize(
    "operation", [Operation.FORWARD, Operation.BACKWARD_WEIGHT], ids=["forward", "weights"]
)
@pytest.mark.parametrize(("channels", "groups", "stride"), [(64, 1, 8), (63, 1, 16), (64, 64, 16)])
def test_the_simulator_reads_past_two_billion_elements(
    simulator, operation, channels, groups, stride
):
    # The strides leave few tiles, and pages that are never written cost no memory.
    image = (64, 64, 64, channels)
    batch = 2**31 // math.prod(image) + 2
    outputs = 8 if groups == 1 else channels
    huge, last = (
        variant(
            layer((n, *image), 1, outputs, stride=stride, groups=groups), operation, "bfloat16"
        ).replace(result_dtype=FLOAT32)
        for n in (batch, 1)
    )
    pages = mmap.mmap(-1, 2 * math.prod(huge.x_shape), flags=mmap.MAP_PRIVATE)
    x = np.frombuffer(pages, jnp.bfloat16).reshape(huge.x_shape)
    x[-1] = integers(image, x.dtype)
    rhs = integers(huge.operands[1].shape, x.dtype)
    got = compute(huge, [x, rhs], "simulator")
    if operation == Operation.FORWARD:
        assert_same(got[-1:], reference(last, x[-1:], rhs))
        assert not got[:-1].any()
    else:
        assert_same(got, reference(last, x[-1:], rhs[-1:]))
