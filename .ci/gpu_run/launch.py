"""What compute-sanitizer and ncu watch: python -m gpu_run.launch WHAT IMPLEMENTATION NAME

WHAT is "family", for that family's trials, or "convolution", for one call of a tuning key.
"""

import sys

import jax
import numpy as np

from gpu_run.keys import convolution_of
from gpu_run.stages.check import trials_by_family
from jaxconv._primitives.primitive import run
from jaxconv._tools.check import run_trials

LAUNCHED = "launched:"


def family(implementation: str, name: str) -> int:
    """Prints the kernels that it launched."""
    launched, failures = set(), 0
    for title, (_, candidate), failure in run_trials(
        trials_by_family(implementation).get(name, [])
    ):
        launched |= set(candidate.plan["symbols"])
        if failure:
            failures += 1
            print(f"{title}: {failure}")
    print(LAUNCHED, *sorted(launched))
    return int(bool(failures))


def convolution(implementation: str, key: str) -> int:
    found, generator = convolution_of(key), np.random.default_rng(0)
    operands = [generator.standard_normal(t.shape, "f").astype(t.dtype) for t in found.operands]
    jax.block_until_ready(run(found, *jax.device_put(operands), implementation=implementation))
    return 0


if __name__ == "__main__":
    sys.exit({"family": family, "convolution": convolution}[sys.argv[1]](*sys.argv[2:]))
