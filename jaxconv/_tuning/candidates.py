"""The ways to run one convolution, and the choice among them once they are timed."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxconv import _native
from jaxconv._convolution import Convolution
from jaxconv._precision import at_needed_precision, precise_plans
from jaxconv._primitive import run
from jaxconv._schemes import TilingScheme
from jaxconv._selection import Dispatch, Target, choose, refusal
from jaxconv._tuning.cache import Tuned
from jaxconv._tuning.contest import Contest, Entrant, Random, Result, is_fault, tolerance_for

XLA = "xla"

_FEW_SCHEMES = 4
_SPLITS_OF_A_CONTENDER = 4
_CONTENDER_MARGIN = 2.0  # A scheme estimated this far behind the best is timed with one split.


@dataclasses.dataclass(frozen=True)
class Candidate:
    implementation: str
    plan: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # From _native.cuda.plans.

    @property
    def name(self) -> str:
        return "{scheme}/{split_k}".format(**self.plan) if self.plan else self.implementation

    @property
    def tiling(self) -> TilingScheme | None:
        for scheme in TilingScheme.compiled():
            if scheme.name == self.plan.get("scheme"):
                return dataclasses.replace(scheme, split_k=self.plan["split_k"])
        return None

    def function(self, convolution: Convolution) -> Any:
        return functools.partial(
            run, convolution, implementation=self.implementation, tiling=self.tiling
        )


def planning_device(implementation: str) -> Any:
    return _native.cuda.local_device() if implementation == "cuda" else _native.simulator.device()


def cuda_plans(convolution: Convolution, implementation: str) -> list[dict[str, Any]]:
    """The legal plans on the GPU or in the simulator, the cost model's favourite first."""
    try:
        return _native.cuda.plans(convolution.problem(), planning_device(implementation))
    except ValueError:
        return []


def candidates(convolution: Convolution, implementation: str) -> list[Candidate]:
    """Every legal scheme with its likeliest splits, the cost model's favourite first."""
    if convolution.is_empty or refusal(convolution, implementation):
        return []
    if implementation == "cpu":
        return [Candidate("cpu")]
    try:
        plans = precise_plans(convolution, planning_device(implementation))
    except ValueError:
        return []
    chosen: dict[tuple[str, int], Candidate] = {}
    for plan in plans:
        splits = sum(scheme == plan["scheme"] for scheme, _ in chosen)
        contends = plan["seconds"] <= _CONTENDER_MARGIN * plans[0]["seconds"]
        if splits < (_SPLITS_OF_A_CONTENDER if contends else 1):
            chosen.setdefault((plan["scheme"], plan["split_k"]), Candidate(implementation, plan))
    return list(chosen.values())


def best_few(convolution: Convolution, implementation: str) -> list[Candidate]:
    """What would run now, and the cost model's best schemes, the first with a second split."""
    every = candidates(convolution, implementation)
    if implementation == "cpu" or not every:
        return every
    by_scheme: dict[str, list[Candidate]] = {}
    for candidate in every:
        by_scheme.setdefault(candidate.plan["scheme"], []).append(candidate)
    favourite, *others = list(by_scheme.values())[:_FEW_SCHEMES]
    few = [as_chosen(convolution, implementation), *favourite[:2], *(o[0] for o in others)]
    return list({candidate.name: candidate for candidate in few}.values())


def as_chosen(convolution: Convolution, implementation: str) -> Candidate:
    """What a call that names the implementation runs, by the measurements so far."""
    target = Target("cuda" if implementation == "cuda" else "cpu")
    return Candidate(implementation, choose(convolution, Dispatch(implementation), target).plan)


def contest_of(name: str, convolution: Convolution, ours: Sequence[Candidate]) -> Contest:
    is_for_gpu = any(candidate.implementation == "cuda" for candidate in ours)
    fallback = at_needed_precision(convolution) if is_for_gpu else convolution
    return Contest(
        name,
        tuple(Random(operand.shape, operand.dtype) for operand in convolution.operands),
        {XLA: Entrant(Candidate(XLA).function(fallback))}
        | {c.name: Entrant(c.function(convolution)) for c in ours},
        tolerance_for(convolution.dtype),
    )


def fastest(ours: Sequence[Candidate], results: Mapping[str, Result]) -> Candidate | None:
    timed = [(s, index) for index, c in enumerate(ours) if (s := results[c.name].seconds)]
    return ours[min(timed)[1]] if timed else None


def verdict(ours: Sequence[Candidate], results: Mapping[str, Result]) -> Tuned | None:
    """What to remember. Nothing, if XLA failed: then no result could be checked."""
    if not (theirs := results[XLA].seconds):
        return None
    if not (best := fastest(ours, results)):
        return Tuned(use_xla=True) if any(is_fault(results[c.name].failure) for c in ours) else None
    use_xla = theirs < (results[best.name].seconds or 0)
    return Tuned(use_xla, best.plan.get("scheme", ""), best.plan.get("split_k", 0))
