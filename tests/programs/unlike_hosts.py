"""One of two processes whose hosts differ: unlike_hosts.py ADDRESS RANK

It prints the hash of each program that it lowers, with what the program runs.
"""

import hashlib
import sys
import warnings

import jax
import jax.numpy as jnp
import pytest

import jaxconv
from jaxconv import _native
from jaxconv._selection import cache, hosts
from jaxconv._system import cards, devices
from jaxconv._tools.tracing import convolutions_in

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.sharding.Mesh(jax.devices(), "data")
shardings = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))
w, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((3, 3, 16, 16), (8, 32, 32, 16)))
gradient = jax.grad(lambda w, x: (jaxconv.conv(x, w) ** 2).sum())
step = jax.jit(gradient, in_shardings=shardings)


def report(platform="cpu"):
    jax.clear_caches()
    if platform == "cpu":
        lowered = step.lower(w, x)
        text = lowered.as_text() + lowered.compile().as_text()
    else:  # Nothing is compiled without a GPU, so the program has to be divided already.
        specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
        divided = jax.jit(jax.shard_map(gradient, mesh=mesh, **specs))
        text = divided.trace(w, x).lower(lowering_platforms=(platform,)).as_text()
    print("program", text.count('target="jaxconv'), hashlib.sha256(text.encode()).hexdigest())


# Each host has another processor, and has measured that XLA wins another convolution.
_native.cpu.configure(cores=[1, 48][rank])
kind, lost = devices.processor(), convolutions_in(step, w, x)[rank]
cache.store(cache.user_file(kind), kind, {cache.key_of(lost): cache.Tuned(use_xla=True)})
with pytest.warns(UserWarning, match="share_tuning"):
    report()
assert len(cache.entries_of_kind(kind)) == 1  # JAXCONV_AUTOTUNE has added nothing.

jaxconv.share_tuning()
report()
assert [row.implementation for row in jaxconv.explain(step, w, x)] == ["xla", "cpu"]
ones = jax.jit(lambda: (jnp.ones(w.shape), jnp.ones(x.shape)), out_shardings=shardings)
dw = step(*ones())
assert dw.addressable_data(0)[1, 1, 0, 0] == 2 * 8 * 16 * (30 * 30 * 9 + 4 * 30 * 6 + 4 * 4)

if _native.has_cuda:
    warnings.simplefilter("ignore")
    hosts.job_card = lambda: cards.CARDS["h100"]
    devices.local_gpu = cards.CARDS[["h100", "a100"][rank]].device
    report("cuda")
    devices.local_gpu = lambda: "the CUDA driver is too old"
    with pytest.raises(ValueError, match=f"(?s)in process {rank}: .*too old.*on all of them"):
        step.trace(w, x).lower(lowering_platforms=("cuda",))
jax.distributed.shutdown()
