"""Very large tensors, and very large geometry on small ones. See also test_far_corners.py."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest
from harness import (
    assert_same,
    check_exact,
    every_operation,
    h100,
    integer_operands,
    layer,
    variant,
)

import jaxconv
from jaxconv import Operation, _native
from jaxconv._primitives.primitive import run
from jaxconv._tuning.reference import reference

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
    device = h100()
    usual, *tenfold = (
        _native.cuda.plans(c.problem(), device)[0] for c in usual_and_tenfold(operation)
    )
    for plan in tenfold:
        assert plan["seconds"] <= 10.5 * usual["seconds"]  # By the cost model.
        assert plan["workspace_bytes"] < 128 << 20


HUGE = {
    "dense": layer((2, 32, 32, 8), (1, 2), 8, "bfloat16", padding=[0, (1, 0)]),
    "odd_channels": layer((2, 32, 32, 7), (1, 2), 7, "bfloat16", padding=[0, (1, 0)]),
    "depthwise": layer((2, 32, 32, 16), (1, 2), 16, "bfloat16", padding=[0, (1, 0)], groups=16),
}


def with_huge_batch(small):
    """Its last two images lie wholly past element 2^31 of x."""
    batch = 2**31 // math.prod(small.x_shape[1:]) + 3
    return small.with_shapes({**small.shapes, **{t: (batch, *small.shapes[t][1:]) for t in "xy"}})


@pytest.mark.huge
@pytest.mark.parametrize("implementation", ["cpu", "cuda"], indirect=True)
@every_operation
@pytest.mark.parametrize("name", HUGE)
def test_tensors_past_two_billion_elements_are_right(implementation, name, operation):
    # The first and the last image hold the data, and those between are zero.
    small = HUGE[name].with_operation(operation)
    huge = with_huge_batch(small)
    batch = huge.x_shape[0]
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
