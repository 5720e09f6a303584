"""Times what the CUDA handler does on the host for each call: python -m jaxconv._tools.bench.host

Needs no GPU. The driver is one that returns at once, so its own time is left out.
"""

import statistics

from jaxconv import _native
from jaxconv._tools.bench.layers import OPERATIONS, shipped_layers

_CALLS = 20_000


def main() -> None:
    first, later = {}, {}
    for layer in shipped_layers(gpu_sized=True):
        for operation in OPERATIONS:
            name, problem = f"{layer.name} {operation}", layer.convolution(operation).problem()
            first[name] = _native.simulator.host_seconds(problem, 1)
            later[name] = _native.simulator.host_seconds(problem, _CALLS)
    for title, times in (("First call, which plans", first), ("Later calls", later)):
        worst = max(times, key=times.__getitem__)
        median = statistics.median(times.values())
        print(f"{title}: median {median * 1e6:.2f} µs, worst {times[worst] * 1e6:.2f} µs ({worst})")


if __name__ == "__main__":
    main()
