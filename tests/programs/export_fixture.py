"""The program in tests/data/exported_v1_*.bin. Those files are never written again; a new version
of the custom call adds new ones: export_fixture.py IMPLEMENTATION FILE"""

import pathlib
import sys

import jax
import jax.numpy as jnp

import jaxconv

SHAPES = ("n, 9, 8, 16", "3, 2, 8, 16", "16")


def program(x, w, bias, implementation):
    """All three operations, each attribute, and each kind of operand."""

    def layer(x, w, **epilogue):
        geometry = {"stride": (2, 1), "dilation": (1, 2), "padding": ((1, 0), (2, -1)), "groups": 2}
        return jaxconv.conv(x, w, **geometry, **epilogue, implementation=implementation)

    y, pull_back = jax.vjp(layer, x, w)
    activated = [layer(x, w, bias=bias, residual=y, activation=a) for a in ("relu", "silu", "gelu")]
    return y, *pull_back(jnp.sign(y)), *activated


def save(program, shapes, implementation, file):
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(s), jnp.float32) for s in shapes]
    exported = jax.export.export(
        jax.jit(lambda *arrays: program(*arrays, implementation)),
        platforms=["cuda" if implementation == "cuda" else "cpu"],
        disabled_checks=jaxconv.DISABLED_SAFETY_CHECKS,
    )
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Or it holds the author's paths.
    pathlib.Path(file).write_bytes(exported(*specs).serialize())


if __name__ == "__main__":
    save(program, SHAPES, *sys.argv[1:])
