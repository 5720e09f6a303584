"""The simulator behind a custom call: what it poisons, and running only the end of a launch."""

import dataclasses
import math
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same, compute, integer_operands, layer

from jaxconv import _native
from jaxconv._primitive import run
from jaxconv._reference import reference
from jaxconv._schemes import families


def tiling_for(convolution, simulator, split_k):
    plans = _native.cuda.plans(convolution.problem(), simulator.device(), split_k=split_k)
    scheme = next(s for f in families() for s in f.schemes if s.name == plans[0]["scheme"])
    return dataclasses.replace(scheme, split_k=split_k)


def test_a_result_that_no_block_wrote_is_nan(simulator):
    simulator.configure(last_blocks=1)
    convolution = layer((8, 16, 16, 16), 1, 16, "bfloat16")
    operands = integer_operands(convolution)
    got = compute(convolution, operands, "simulator", tiling_for(convolution, simulator, 1))
    written = ~np.isnan(got)
    assert 0 < written.mean() < 1
    assert_same(got[written], reference(convolution, *operands)[written])


def test_a_sum_over_workspace_that_no_block_wrote_is_nan(simulator):
    simulator.configure(last_blocks=1)
    convolution = layer((1, 4, 4, 1024), 1, 16, "bfloat16")
    tiling = tiling_for(convolution, simulator, 4)
    assert np.isnan(compute(convolution, integer_operands(convolution), "simulator", tiling)).all()
    assert len(simulator.counters()["launches"]) == 2


@pytest.mark.huge
@pytest.mark.parametrize(("channels", "groups"), [(64, 1), (63, 1), (64, 64)])
def test_the_last_tiles_of_a_result_past_two_billion_elements(simulator, channels, groups):
    # With so many multiprocessors, a persistent kernel has one tile for each block.
    simulator.configure(multiprocessors=2**24, last_blocks=4)
    image = (16, 16, channels)
    batch = 2**31 // math.prod(image) + 8
    huge, end = (
        layer((n, *image), 3, channels, "bfloat16", padding=1, groups=groups) for n in (batch, 4)
    )
    pages = mmap.mmap(-1, 2 * math.prod(huge.x_shape), flags=mmap.MAP_PRIVATE)
    x = np.frombuffer(pages, jnp.bfloat16).reshape(huge.x_shape)
    x[-4:], w = integer_operands(end)
    got = np.asarray(jax.jit(lambda x, w: run(huge, x, w, implementation="simulator")[-4:])(x, w))
    written = ~np.isnan(got)
    assert written[-1, -1, -1, -1]
    assert_same(got[written], reference(end, x[-4:], w)[written])
