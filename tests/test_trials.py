"""What `jaxconv check` tries: that it leaves out no kernel, and that its answers are right."""

import math

import pytest
from harness import (
    assert_same,
    check_example,
    h100,
    layer,
    needs_cuda_build,
    number_of,
    simulated_trials,
    variant,
)

from jaxconv import Operation, _native
from jaxconv._core.schemes import families
from jaxconv._tools.trials import SEVERAL_TILES, example, fused, trials
from jaxconv._tuning.reference import reference

pytestmark = needs_cuda_build

# The blocks of these families take one tile and leave.
ONE_TILE = ("portable", "portable_tf32x3", "portable_int8", "depthwise", "depthwise_int8")

# Each compiled kernel, in each of its operations. Without a dtype, one kernel serves them all.
USES = [
    (scheme, Operation[operation.upper()], dtype)
    for family in families()
    for scheme in family.schemes
    for operation in family.operations
    for dtype in (family.dtypes if "dtype" in family.specialise else [None])
]


def is_busy(convolution, plan):
    several = plan["tiles_per_block"] >= SEVERAL_TILES or plan["family"] in ONE_TILE
    is_fused = convolution == fused(convolution) or not convolution.fusion.is_basic
    return several and plan["split_k"] == 1 and is_fused


def busy_trial(found, scheme, operation, dtype):
    matching = [
        (convolution, candidate)
        for convolution, candidate in found
        if (candidate.plan["scheme"], convolution.operation) == (scheme.name, operation)
        and dtype in (None, convolution.lhs_dtype.name)
        and is_busy(convolution, candidate.plan)
    ]
    assert matching, f"no fused trial gives {scheme.name} several tiles in {operation.name} {dtype}"
    return matching[-1]


def test_on_a_large_gpu_every_kernel_is_tried_fused_and_on_several_tiles(monkeypatch):
    monkeypatch.setattr(_native.cuda, "local_device", h100)
    found = trials("cuda")
    for use in USES:
        busy_trial(found, *use)
    # So that it stays quick: each example is made once, and each result is compared.
    sizes = [sum(math.prod(t.shape) for t in (*c.operands, c.result)) for c, _ in found]
    assert max(sizes) < 2**26
    assert sum(sizes) < 2**31


def one_of_each_family_is_quick():
    quick = {(use[0].kernel, use[1]): use for use in sorted(USES, key=number_of)}
    marks = {use: () if use in quick.values() else pytest.mark.slow for use in USES}
    return [
        pytest.param(*u, marks=marks[u], id=f"{u[0].name}-{u[1].name.lower()}-{u[2]}") for u in USES
    ]


@pytest.mark.parametrize(("scheme", "operation", "dtype"), one_of_each_family_is_quick())
def test_each_kernel_passes_its_trial_on_several_tiles(simulator, scheme, operation, dtype):
    convolution, candidate = busy_trial(simulated_trials(), scheme, operation, dtype)
    simulator.configure(multiprocessors=2)
    check_example(convolution, "simulator", candidate.tiling)
    assert simulator.counters()["launches"][candidate.plan["symbol"]] == 1


def test_each_step_of_the_kernels_that_are_made_for_steps_is_tried(simulator):
    tried = {
        word
        for convolution, candidate in simulated_trials()
        if candidate.plan["family"] in ("hopper_fused", "hopper_gated")
        for word in convolution.fusion.words()
    }
    value = {"input_affine", "input_residual", "kept_input", "state", "kept_sums", "rms_norm"}
    value |= {"layer_norm", "statistics=batch", "statistics=image"}
    gradient = {"statistics'", "kept_cotangent", "bias_gradient", "affine_gradients"}
    assert value | gradient <= tried


@pytest.mark.slow
def test_the_trials_of_further_steps_pass(simulator):
    found = [trial for trial in simulated_trials() if not trial[0].fusion.is_basic]
    simulator.configure(multiprocessors=2)
    for convolution, candidate in found:
        check_example(convolution, "simulator", candidate.tiling)


@pytest.mark.parametrize("operation", Operation)
def test_a_repeated_example_has_the_right_result(operation):
    forward = layer((30, 5, 6, 40), 3, 60, groups=20, stride=(1, 2), padding=1)
    convolution = fused(variant(forward, operation, "bfloat16"))
    operands, [want] = example(convolution)
    assert [(a.shape, a.dtype) for a in operands] == [
        (t.shape, t.dtype) for t in convolution.operands
    ]
    assert_same(want, reference(convolution, *operands))
