"""All that differs between GPUs follows from architectures.toml and the families' targets."""

import types

import kernels
import pytest
from harness import best_plan, layer, needs_cuda_build

from jaxconv import _native
from jaxconv._core.architectures import architectures, facts_of
from jaxconv._core.schemes import families
from jaxconv._system import cards

WIDE = layer((32, 32, 32, 512), 3, 512, "bfloat16", padding=1)


def gpu(architecture):
    """They differ in nothing else, and their memory is never the limit."""
    return _native.cuda.Device(architecture, 100, 227 << 10, 50 << 20, 1e9, 1e15)


@pytest.mark.parametrize(
    ("target", "release", "code"),
    [
        ("sm_90a", (13, 0), "arch=compute_90a,code=[sm_90a,compute_90a]"),
        ("sm_90a", (13, 1), "arch=compute_90a,code=[sm_90a,compute_90a]"),
        ("sm_80", (13, 0), "arch=compute_80,code=[sm_80,sm_90,compute_80]"),
        ("sm_80", (13, 1), "arch=compute_80,code=[sm_80,sm_90,sm_100,sm_110,sm_120,compute_80]"),
    ],
)
def test_a_target_gets_its_ptx_and_the_machine_code_of_the_table(target, release, code):
    family = next(family for family in families() if family.target == target)
    flags = kernels.flags_for(family, types.SimpleNamespace(release=release))
    assert flags == [*kernels.FLAGS, f"-gencode={code}"]


def test_every_target_and_every_supported_card_has_a_row():
    listed = {card.architecture for card in cards.CARDS.values()}
    supported = {number for number in listed if any(f.runs_on(number) for f in families())}
    assert supported | {family.architecture for family in families()} <= architectures().keys()


@pytest.mark.parametrize("architecture", [87, 91, 103, 130])
def test_an_unlisted_gpu_is_not_taken_for_its_neighbour(architecture):
    assert facts_of(architecture).number is None
    assert not facts_of(architecture).by_default


@needs_cuda_build
@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 91, 100, 120, 130])
def test_a_gpu_is_offered_only_kernels_that_it_can_load(architecture):
    offered = {plan["family"] for plan in _native.cuda.plans(WIDE.problem(), gpu(architecture))}
    assert offered <= {family.name for family in families() if family.runs_on(architecture)}
    assert "portable" in offered
    assert ("hopper" in offered) == (architecture == 90)


@needs_cuda_build
def test_a_gpu_that_no_target_covers_is_refused():
    with pytest.raises(ValueError, match="needs sm_80 or later, but the GPU is sm_75"):
        best_plan(WIDE, gpu(75))


@needs_cuda_build
def test_the_estimates_follow_each_rows_rate():
    scheme = next(family for family in families() if family.name == "portable").schemes[0].name
    found = {
        (row.mma_cycles, best_plan(WIDE, gpu(number or 999), scheme, 1)["seconds"])
        for number, row in architectures().items()
    }
    rates, seconds = zip(*sorted(found), strict=True)
    assert len(set(rates)) == len(rates)
    assert list(seconds) == sorted(set(seconds))
