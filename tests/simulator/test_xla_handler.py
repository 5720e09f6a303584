"""The simulator behind a custom call: what it poisons, and running only the end of a launch."""

import numpy as np
from harness import assert_same, compute, integer_operands, layer, scheme_named

from jaxconv import _native
from jaxconv._tuning.reference import reference


def tiling_for(convolution, simulator, split_k):
    plans = _native.cuda.plans(convolution.problem(), simulator.device(), split_k=split_k)
    return scheme_named(plans[0]["scheme"], split_k=split_k)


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
