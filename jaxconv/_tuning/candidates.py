"""The ways to run one convolution."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv import _native
from jaxconv._core.convolution import Convolution
from jaxconv._core.schemes import TilingScheme
from jaxconv._selection.choice import choose
from jaxconv._selection.dispatch import Dispatch
from jaxconv._selection.precision import at_needed_precision, precise_plans, tf32_ban
from jaxconv._selection.support import refusal
from jaxconv._selection.target import Target
from jaxconv._tuning.benchmark import HIGHEST_TOLERANCE, Benchmark, Random, Runner, tolerance_for

XLA = "xla"
# On a CPU, XLA has other code for a convolution inside a loop, which can be many times faster.
XLA_IN_A_LOOP = "xla in a loop"

# The primitive's `run`. Its lowering calls the tuner, which therefore cannot import it.
Run = Callable[..., Any]

_INT8_VARIANCE = 256**2 / 12
_FEW_SCHEMES = 4
_SPLITS_NEAR_THE_BEST = 4
_NEAR_THE_BEST = 2.0  # A scheme estimated this far behind the best is timed with one split.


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

    def function(self, run: Run, convolution: Convolution) -> Any:
        return functools.partial(
            run, convolution, implementation=self.implementation, tiling=self.tiling
        )


def planning_device(implementation: str) -> Any:
    return _native.cuda.local_device() if implementation == "cuda" else _native.simulator.device()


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
        is_near = plan["seconds"] <= _NEAR_THE_BEST * plans[0]["seconds"]
        if splits < (_SPLITS_NEAR_THE_BEST if is_near else 1):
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


def benchmark_of(
    run: Run, name: str, convolution: Convolution, ours: Sequence[Candidate]
) -> Benchmark:
    is_for_gpu = any(candidate.implementation == "cuda" for candidate in ours)
    fallback = at_needed_precision(convolution) if is_for_gpu else convolution
    runners = {XLA: Runner(Candidate(XLA).function(run, fallback))}
    if Candidate("cpu") in ours:
        runners[XLA_IN_A_LOOP] = Runner(functools.partial(_in_a_loop, runners[XLA].function))
    runners |= {c.name: Runner(c.function(run, convolution)) for c in ours}
    rounded = convolution.result_dtype if convolution.is_quantised else convolution.lhs_dtype
    is_precise = Candidate("cpu") not in ours and tf32_ban(convolution)
    tolerance = HIGHEST_TOLERANCE if is_precise else tolerance_for(rounded)
    return Benchmark(name, random_operands(convolution), runners, tolerance)


def random_operands(convolution: Convolution) -> tuple[Random, ...]:
    """In 8 bits, the scale brings the sums to about one, and a quantum spreads that over int8."""
    spread: dict[str, dict[str, Any]] = {}
    if convolution.is_quantised:
        is_int8 = convolution.rhs_dtype == jnp.int8
        typical_sum = math.sqrt(convolution.terms) * _INT8_VARIANCE**is_int8
        spread["scale"] = {"scale": 0, "mean": 1 / typical_sum}
        for side in ("input", "result"):
            spread[f"{side}_quantum"] = {"scale": 0, "mean": 1 / 32 if is_int8 else 1}
            spread[f"{side}_zero_point"] = {"scale": 0, "mean": -3 * is_int8}
    tensors = convolution.operand_tensors
    return tuple(Random(t.shape, t.dtype, **spread.get(t.name, {})) for t in tensors)


def _in_a_loop(function: Callable[..., Any], *operands: jax.Array) -> Any:
    """One trip, which XLA can neither count nor move out of the loop."""

    def trip(number: jax.Array, _: Any) -> Any:
        return function(*lax.optimization_barrier((number, operands))[1])

    # The random data has no NaN, and does not start with eight of int8's least.
    start = operands[0].ravel()[:8]
    is_absurd = (start == -128).all() if start.dtype == jnp.int8 else jnp.isnan(start[0])
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *operands))
    return lax.fori_loop(0, 1 + is_absurd.astype(int), trip, zeros)
