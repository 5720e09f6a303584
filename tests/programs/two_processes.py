"""One of two processes that share a training step: two_processes.py ADDRESS RANK"""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxconv

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)

rng = np.random.default_rng(0)
x, w = (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((8, 6, 6, 4), (3, 3, 4, 4)))


def step(implementation):
    def loss(w, x):
        return (jaxconv.conv(x, w, implementation=implementation) ** 2).sum()

    return jax.jit(jax.grad(loss))


mesh = jax.make_mesh((4,), ("data",))
args = [
    jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)
    for array, spec in ((w, P()), (x, P("data")))
]
compiled = step("cpu").lower(*args).compile()
assert "all-reduce" in compiled.as_text()
assert "all-gather" not in compiled.as_text()
np.testing.assert_array_equal(compiled(*args).addressable_data(0), step("xla")(w, x))
jax.distributed.shutdown()
