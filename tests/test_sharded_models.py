"""Models through each front end: the unsharded values, on shards, at no more than lax's cost."""

import functools
import os
import pathlib
import subprocess
import sys

import jax
import pytest
from harness import assert_same_trees, integers
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from sharded import compiled, mesh_of, on_one_device, place, run_ours
from sharded_models import SHARDINGS, block, gradient_of, layers, written
from unfused import assert_close_trees, random_like

import jaxconv

pytestmark = pytest.mark.usefixtures("on_cpu")

SHAPES = (2, 16, 8, 8), (3, 3, 8, 8), (3, 3, 8, 8), (8,)
INTEGERS = [integers(shape, seed=seed) for seed, shape in enumerate(SHAPES)]
WAYS, AXIS_TYPES = ("conv", "patch", "optimize"), (AxisType.Auto, AxisType.Explicit)


def cases():
    """Each sharding runs by default with one way and one type of axes."""
    for i, sharding in enumerate(SHARDINGS):
        for way in WAYS:
            for axis_type in AXIS_TYPES:
                is_quick = (way, axis_type) == (WAYS[i % 3], AXIS_TYPES[i % 2])
                name, marks = f"{sharding}-{way}-{axis_type}", [] if is_quick else pytest.mark.slow
                yield pytest.param(sharding, way, axis_type, id=name, marks=marks)


def placed(mesh, arrays, sharding):
    pairs = zip(arrays, [*SHARDINGS[sharding], P()], strict=True)
    return [place(mesh, *pair)[0] for pair in pairs]


@functools.cache
def expected(model):
    arrays = INTEGERS if model is layers else [a / 4 for a in random_like(INTEGERS)]
    return arrays, on_one_device(gradient_of(model), *arrays)


@pytest.mark.parametrize(("sharding", "way", "axis_type"), list(cases()))
def test_two_layers_train_on_shards_with_no_more_gathers_than_lax(sharding, way, axis_type):
    (arrays, want), mesh = expected(layers), mesh_of(axis_type, (2, 2))
    with jax.set_mesh(mesh):
        args = placed(mesh, arrays, sharding)
        got, program = run_ours(gradient_of(written(layers, way)), *args)
        assert program.gathers <= compiled(gradient_of(layers), *args).gathers
    assert_same_trees(got, want)
    assert len(program.calls) == 6
    assert (1, *SHAPES[0]) not in program.calls


@pytest.mark.parametrize(("sharding", "way", "axis_type"), list(cases()))
def test_a_norm_between_a_stride_and_upsampling_trains_on_shards(sharding, way, axis_type):
    (arrays, want), mesh = expected(block), mesh_of(axis_type, (2, 2))
    with jax.set_mesh(mesh):
        got, program = run_ours(gradient_of(written(block, way)), *placed(mesh, arrays, sharding))
    assert_close_trees(got, want)
    assert (1, *SHAPES[0]) not in program.calls


@pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=str)
@pytest.mark.parametrize("sharding", ["tiles", "tensor_parallel"])
def test_optimize_fuses_sharded_layers_and_keeps_their_types(sharding, axis_type):
    mesh, optimized = mesh_of(axis_type, (2, 2)), jaxconv.optimize(layers)
    with jax.set_mesh(mesh):
        args = placed(mesh, INTEGERS, sharding)
        assert jax.make_jaxpr(optimized)(*args).out_avals == jax.make_jaxpr(layers)(*args).out_avals
        assert jaxconv.explain(optimized, *args)[0].options.endswith("bias relu")


@pytest.mark.slow
def test_large_programs_cost_no_more_than_lax_and_less_on_more_devices():
    tests = pathlib.Path(__file__).parent
    # It imports its neighbours.
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONSAFEPATH": ""}
    command = [sys.executable, tests / "sharded_costs.py"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
