"""How the Hopper kernels' results leave, and their residuals arrive."""

import dataclasses

import pytest
from harness import (
    FLOAT32,
    check_exact,
    every_dtype,
    fusing,
    layer,
    needs_cuda_build,
    number_of,
    on_cuda_kernels,
    scheme_named,
    variant,
)

from jaxconv import Operation, TilingScheme
from jaxconv._tools.trials import fused

pytestmark = needs_cuda_build

SCHEMES = [scheme for scheme in TilingScheme.compiled() if scheme.kernel == "hopper"]

# The forward layer, and whether TMA can store its backward-data: bare, and with a residual.
ROUTES = {
    "one_phase": (layer((2, 9, 11, 40), 3, 16, padding=1), True, True),
    "two_phases": (layer((3, 90, 72), 5, 16, stride=2, padding=2), True, True),
    "four_phases": (layer((3, 10, 14, 40), 3, 16, stride=2, padding=1), True, True),
    "phases_without_taps": (layer((2, 6, 20, 24), 1, 16, stride=2), True, True),
    "eight_phases": (layer((2, 4, 6, 6, 24), 3, 8, stride=2, padding=1), True, False),
    "nine_phases": (layer((2, 9, 12, 24), 4, 8, stride=3, padding=1), False, False),
    "phases_of_two_sizes": (layer((2, 9, 12, 40), 3, 16, stride=2, padding=1), False, False),
    "groups_of_whole_buffers": (
        layer((2, 20, 128), 3, 32, stride=2, groups=2, padding=1),
        True,
        True,
    ),
    "narrow_groups": (layer((2, 20, 48), 3, 32, stride=2, groups=2, padding=1), False, False),
}


def routed(name, dtype, is_fused):
    convolution = variant(ROUTES[name][0], Operation.BACKWARD_DATA, dtype)
    scheme = SCHEMES[number_of(name, dtype, is_fused) % len(SCHEMES)]
    return fused(convolution) if is_fused else convolution, dataclasses.replace(scheme, split_k=1)


bare_and_fused = pytest.mark.parametrize("is_fused", [False, True], ids=["bare", "fused"])


@bare_and_fused
@every_dtype
@pytest.mark.parametrize("name", ROUTES)
@on_cuda_kernels
def test_each_route_is_exact(implementation, name, dtype, is_fused):
    convolution, tiling = routed(name, dtype, is_fused)
    check_exact(convolution, implementation, tiling, poison=True)


@bare_and_fused
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ROUTES)
def test_tma_stores_all_that_it_can_and_no_banks_conflict(simulator, name, dtype, is_fused):
    convolution, tiling = routed(name, dtype, is_fused)
    simulator.configure(multiprocessors=tiling.cluster)
    check_exact(convolution, "simulator", tiling)
    counted, result = simulator.counters(), convolution.result
    by_tma, size = ROUTES[name][1 + is_fused], result.size * result.dtype.itemsize
    assert counted["tma_stored_bytes"] == by_tma * size
    assert counted["cp_async_bytes"] == (is_fused and not by_tma) * size
    assert counted["bank_conflicts_by_line"] == {}


@pytest.mark.parametrize("result_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["hopper_128x64x64_p128x64", "hopper_swapped_224x64x192_p224x64"])
def test_only_the_bias_takes_ordinary_loads_and_once_a_tile(simulator, name, result_dtype):
    convolution = layer((3, 16, 8, 16), 3, 64, "bfloat16", padding=1)
    convolution = fusing(convolution, bias_dtype=FLOAT32, residual=True)
    if result_dtype == "float32":
        convolution = convolution.replace(result_dtype=FLOAT32)
    simulator.configure(multiprocessors=1)
    check_exact(convolution, "simulator", scheme_named(name, split_k=1))
    tiles, warps = 3, 4
    assert simulator.counters()["plain_load_bytes"] == tiles * warps * 64 * FLOAT32.itemsize
    assert simulator.counters()["bank_conflicts_by_line"] == {}
