"""All that jaxconv takes from JAX's private modules. Without it, XLA partitions lax's convolution.

The public `custom_partitioning` is made of the same parts. But it names each call by an address, so
its programs miss the persistent cache and differ between hosts, and no lowering rule can emit it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr
from jax.interpreters import mlir
from jaxlib import xla_client

from jaxconv._lowering.sharding.grid import AXIS


def register_partitioner(target: str, *callbacks: Callable[..., Any]) -> bool:
    """With every backend. False if JAX has changed what this file needs."""
    try:
        from jax._src.xla_bridge import register_plugin_callbacks

        module_of(jax.make_jaxpr(lambda: ())(), "cpu", 1)
        register = functools.partial(
            xla_client.register_custom_call_partitioner, target, *callbacks
        )
        register()
        register_plugin_callbacks(register)
    except (ImportError, AttributeError, TypeError):
        return False
    return True


def module_of(jaxpr: ClosedJaxpr, platform: str, devices: int) -> bytes:
    """The program of each of these devices, which are numbered along AXIS."""
    from jax._src.interpreters.mlir import build_mlir_module_helper

    mesh: Any = jax.sharding.AbstractMesh((devices,), (AXIS,))
    context = mlir.SPMDAxisContext(mesh, frozenset([AXIS]))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        module = build_mlir_module_helper(
            jaxpr, name="jaxconv_shard", platforms=[platform], backend=None, axis_context=context
        )
    return mlir.module_to_bytecode(module)
