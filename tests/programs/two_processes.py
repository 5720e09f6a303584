"""One of two processes that share training steps: two_processes.py ADDRESS RANK [all]"""

import itertools
import pathlib
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

sys.path.insert(0, str(pathlib.Path(__file__).parents[1]))
from harness import integers
from sharded import compiled, mesh_of, on_one_device, run_ours
from sharded_models import SHARDINGS, gradient_of, layers, written

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)

shapes = (2, 8, 8, 4), (3, 3, 4, 4), (3, 3, 4, 4), (4,)
arrays = [integers(shape, seed=seed) for seed, shape in enumerate(shapes)]
want = jax.tree.map(np.asarray, on_one_device(gradient_of(layers), *arrays))
cases = [("batch", "conv", AxisType.Explicit), ("width_and_outputs", "optimize", AxisType.Auto)]
if sys.argv[3:]:
    ways, kinds = ("conv", "patch", "optimize"), (AxisType.Auto, AxisType.Explicit)
    cases = list(itertools.product(SHARDINGS, ways, kinds))

for sharding, way, axis_type in cases:
    mesh = mesh_of(axis_type, (2, 2))  # "data" spans the processes.
    args = [
        jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)
        for array, spec in zip(arrays, [*SHARDINGS[sharding], P()], strict=True)
    ]
    with jax.set_mesh(mesh):
        gradients, program = run_ours(gradient_of(written(layers, way)), *args)
        assert program.gathers <= compiled(gradient_of(layers), *args).gathers
    for got, whole in zip(gradients, want, strict=True):
        for shard in got.addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[shard.index])
jax.distributed.shutdown()
