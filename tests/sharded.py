"""Runs programs on several devices, and reads what XLA has compiled for each."""

import collections
import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
from fused import COTANGENT_STEPS, GATE_STEPS, NORM_STEPS, VALUE_STEPS, call_of, operands_of
from harness import assert_same, layer, quick_compilation
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxconv._lowering.sharding.partition import cuttable_axes
from jaxconv._primitives.primitive import run
from jaxconv._tuning.quantised_trials import quantised_operands
from jaxconv._tuning.reference import references

_COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"


def mesh_of(axis_type=AxisType.Auto, shape=(4,)):
    devices = np.reshape(jax.devices("cpu")[: np.prod(shape)], shape)
    names = ("data", "model", "third")[: len(shape)]
    return Mesh(devices, names, axis_types=(axis_type,) * len(shape))


def place(mesh, *arrays_and_specs):
    pairs = zip(arrays_and_specs[::2], arrays_and_specs[1::2], strict=True)
    return [jax.device_put(array, NamedSharding(mesh, spec)) for array, spec in pairs]


def on_one_device(f, *arrays):
    # Sharded lax is no reference: on the CPU it gets some gradients wrong.
    return jax.jit(f)(*jax.device_put(arrays, jax.local_devices(backend="cpu")[0]))


def _shapes(text):
    return [tuple(map(int, filter(None, s.split(",")))) for s in re.findall(r"\[([\d,]*)\]", text)]


@dataclasses.dataclass
class Compiled:
    """One device's program."""

    run: jax.stages.Compiled
    collectives: dict  # The shapes of the results, by kind.
    calls: list  # The shape of each result of our kernels, with the instances first.
    left_to_xla: bool  # Whether it has a convolution of XLA's.

    @property
    def gathers(self):
        return len(self.collectives.get("all-gather", ()))

    @property
    def stays_sharded(self):
        return self.collectives.keys() <= {"collective-permute", "all-reduce"}

    @property
    def temporaries(self):
        return self.run.memory_analysis().temp_size_in_bytes


def compiled(f, *args, quickly=True):
    program = jax.jit(f).lower(*args).compile(quick_compilation("cpu") if quickly else None)
    text, collectives = program.as_text(), collections.defaultdict(list)
    for shapes, kind in re.findall(rf"= (.*?) ({_COLLECTIVES})(?:-start)?\(", text):
        collectives[kind] += _shapes(shapes)
    calls = re.findall(r"= \((\w+\[[\d,]+\]).*custom_call_target=\"jaxconv", text)
    return Compiled(program, dict(collectives), _shapes("".join(calls)), " convolution(" in text)


def run_ours(f, *args):
    """The results and the program. It fails unless our kernels run every convolution."""
    program = compiled(f, *args)
    assert program.calls
    assert not program.left_to_xla
    return program.run(*args), program


def check_sharded(call, mesh, specs, implementation="cpu", manual=None):
    """Holds each result to the reference, with x, w and y sharded so, evenly or not.

    Args:
        manual: A mesh axis of size 2. The call is in a shard_map over it, whose halves differ.
    """

    def spec_of(tensor):
        spec, axes = dict(enumerate(specs.get(tensor.like, ()))), cuttable_axes(tensor)
        return [spec.get(axes.get(i)) for i in range(len(tensor.shape))]

    def constrained(array, tensor):
        own = jax.sharding.get_abstract_mesh() if manual else mesh
        return lax.with_sharding_constraint(array, NamedSharding(own, P(*spec_of(tensor))))

    def evened(array, tensor):
        """An uneven result would be gathered on its way out."""
        counts = [math.prod(map(mesh.shape.get, jax.tree.leaves(s))) for s in spec_of(tensor)]
        widths = [(0, -size % count) for size, count in zip(array.shape, counts, strict=True)]
        return constrained(jnp.pad(constrained(array, tensor), widths), tensor)

    def f(*inverses):
        # XLA fills up uneven shards with zeros, which would hide a fault. These become infinite.
        operands = [
            constrained(a, t) if is_given(t) else constrained(1 / constrained(a, t), t)
            for a, t in zip(inverses, call.operand_tensors, strict=True)
        ]
        results = jax.tree.leaves(run(call, *operands, implementation=implementation))
        return list(map(evened, results, call.result_tensors))

    def inverted(operands):
        pairs = zip(operands, call.operand_tensors, strict=True)
        return [a if is_given(t) else 1 / a for a, t in pairs]

    def is_given(tensor):
        return tensor.name == "segments" or (call.is_quantised and tensor.name != "scale")

    draw = quantised_operands if call.is_quantised else operands_of
    halves = [draw(call, seed=seed) for seed in range(2 if manual else 1)]
    if manual:
        both = map(np.concatenate, zip(*map(inverted, halves), strict=True))
        over = {"in_specs": P(manual), "out_specs": P(manual), "axis_names": {manual}}
        results, program = run_ours(jax.shard_map(f, mesh=mesh, **over), *both)
    else:
        results, program = run_ours(f, *inverted(halves[0]))
    expected = [references(call, *operands) for operands in halves]
    for tensor, got in zip(call.result_tensors, results, strict=True):
        parts = np.split(np.asarray(got), len(halves))
        got = np.stack([part[*map(slice, tensor.shape)] for part in parts])
        want = np.stack([half[tensor.name] for half in expected])
        context = f"{tensor.name} of {call}, {dict(mesh.shape)}, {specs}"
        if call.fusion.norm or tensor.name in ("mean", "variance"):
            bound = 2.0**-18
            np.testing.assert_allclose(got, want, bound, bound * abs(want).max(), err_msg=context)
        else:
            assert_same(got, want, context)
    return program


def random_call(rng):
    """One of the three calls of a small layer, with any geometry and some steps."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    computes, transposed = pick("value", "input_gradient", "weight_gradient"), pick(False, True)
    tables = {
        "value": [VALUE_STEPS, VALUE_STEPS, VALUE_STEPS | NORM_STEPS],
        "input_gradient": [COTANGENT_STEPS, GATE_STEPS],
        "weight_gradient": [COTANGENT_STEPS, {"": VALUE_STEPS["prologue_per_image"]}],
    }
    steps = {"pad_mode": pick(None, None, "reflect", "edge", "wrap")}
    steps |= pick({}, {}, {}, {"segments": True}, {"state": computes != "input_gradient"})
    for table in tables[computes]:
        steps |= pick({}, pick(*table.values()), pick(*table.values()))
    axes = []
    for axis in range(pick(1, 2, 2, 3)):
        size, taps, dilation = pick(3, 7, 8, 8, 13, 16), pick(1, 2, 3, 3, 5), pick(1, 1, 1, 2, 4)
        span, stride = (taps - 1) * dilation, pick(1, 1, 2, 3)
        low = pick(-1, 0, span // 2, span // 2, span, span + 2)
        high = max(pick(-1, 0, span - low, span - low, 3), span + 1 - size - low)
        if axis == 0 and steps.get("segments"):
            stride, high = 1, span - low
        axes.append((size, taps, dilation, stride, (low, high)))
    sizes, kernel, dilation, stride, padding = zip(*axes, strict=True)
    groups, inputs, outputs = pick((1, 4, 8), (1, 3, 5), (2, 2, 4), (8, 1, 1), (3, 4, 2), (5, 1, 1))
    geometry = {"stride": stride, "dilation": dilation, "padding": padding, "groups": groups}
    forward = layer((pick(1, 3, 4), *sizes, groups * inputs), kernel, groups * outputs, **geometry)
    return call_of(forward, computes, transposed, **steps)


def random_specs(rng, call, mesh_axes):
    """Mostly those that belong together, and some that conflict."""
    last = len(call.x_shape) - 1
    alike = [{"x": axis, "y": axis} for axis in (0, *range(1, last), *range(1, last))]
    alike += [{"x": last, "w": last - 1}, {"w": last, "y": last}, dict.fromkeys("xwy", last)]
    specs = {like: [()] * (last + 1) for like in "xwy"}
    for name in rng.permutation(mesh_axes).tolist():
        axes = alike[rng.integers(len(alike))]
        if rng.random() < 0.3:
            axes = axes | {"xwy"[rng.integers(3)]: rng.integers(last + 1)}
        for like, axis in axes.items():
            specs[like][axis] += (name,)
    return {like: [names or None for names in spec] for like, spec in specs.items()}
