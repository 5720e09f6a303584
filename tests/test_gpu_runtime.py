"""What only a real GPU shows: CUDA graphs, and the profiler that the benchmark reads."""

import collections
import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxconv
from jaxconv._tuning import timing

pytestmark = [
    pytest.mark.skipif(not timing.on_gpu(), reason="needs a GPU"),
    # Reading an event's statistics warns about one of jaxlib's own types.
    pytest.mark.filterwarnings("ignore:builtin type event_stats"),
]

IN_A_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
    "xla_gpu_graph_min_graph_size": 1,
    "xla_enable_command_buffers_during_profiling": True,
}


def three_operations(implementation):
    def compute(x, w, dy):
        y, pull_back = jax.vjp(lambda x, w: jaxconv.conv(x, w, implementation=implementation), x, w)
        return y, *pull_back(dy)

    return jax.jit(compute)


def small_integers(seed):
    generator = np.random.default_rng(seed)
    shapes = (8, 32, 32, 64), (3, 3, 64, 128), (8, 32, 32, 128)
    return [jax.device_put(generator.integers(-2, 3, s).astype(jnp.bfloat16)) for s in shapes]


def keep_sample(profile, name):
    """Saves the start of each line of the trace, for whoever has to follow a change in XLA."""
    if folder := os.environ.get("JAXCONV_PROBE_OUTPUT"):
        with pathlib.Path(folder, f"{name}.jsonl").open("w") as file:
            for plane in profile.planes:
                for line in plane.lines:
                    for event in list(line.events)[:150]:
                        where = [plane.name, line.name, event.start_ns, event.duration_ns]
                        row = [*where, event.name, dict(event.stats)]
                        print(json.dumps(row, default=str), file=file)


def test_profiler_gives_each_cuda_call_its_own_kernels():
    x, w, _ = small_integers(0)
    ours, theirs = (
        jax.jit(lambda x, w, name=name: jaxconv.conv(x, w, implementation=name)).lower(x, w)
        for name in ("cuda", "xla")
    )
    programs = [theirs.compile(), theirs.compile({"xla_gpu_force_conv_nhwc": True})]
    programs.append(ours.compile())
    calls = [lambda program=program: program(x, w) for program in programs]
    keep_sample(timing.record(calls[:2] * 2), "trace-of-xla")  # Also if our kernel is at fault.
    keep_sample(timing.record(calls * 2), "trace")

    [timings] = timing.time_interleaved([calls], timing.TimingBudget())
    assert [t.clock for t in timings] == ["device"] * 3
    assert all(1e-6 < t.seconds < 1e-3 for t in timings), timings
    launched_ours = [any(name.startswith("jaxconv_") for name in t.kernels) for t in timings]
    assert launched_ours == [False, False, True]


def test_cuda_graph_replays_on_fresh_buffers():
    inputs = [small_integers(seed) for seed in range(6)]
    program = three_operations("cuda").lower(*inputs[0]).compile(IN_A_GRAPH)
    # All inputs and results stay alive, so no two replays see the same addresses.
    results = [program(*operands) for operands in inputs]
    for operands, got in zip(inputs, results, strict=True):
        with jax.default_device(jax.devices("cpu")[0]):
            want = three_operations("xla")(*(np.asarray(a, np.float32) for a in operands))
        for a, b in zip(got, want, strict=True):  # The sums are exact, so both round alike.
            rounded = np.asarray(b).astype(jnp.bfloat16)
            np.testing.assert_array_equal(np.asarray(a, np.float32), rounded.astype(np.float32))

    profile = timing.record([lambda: program(*inputs[0])] * 4)
    keep_sample(profile, "trace-of-graph")
    in_graph = collections.Counter(
        "cuda_graph_id" in dict(event.stats)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        for event in line.events
        if event.name.startswith("jaxconv_")
    )
    assert in_graph[True] >= 3 * 4, f"our kernels, by whether a graph launched them: {in_graph}"
