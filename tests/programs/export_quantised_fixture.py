"""The program in tests/data/exported_v2_int8_*.bin. Those files are never written again.

export_quantised_fixture.py IMPLEMENTATION FILE
"""

import sys

import jax.numpy as jnp

import jaxconv

SHAPES = ("n, 9, 8, 16", "3, 2, 16, 16")


def program(x, w, implementation):
    """Each tensor of a quantised call, as far as the implementation fuses it."""

    def layer(q, **steps):
        return jaxconv.conv(q, w.astype("int8"), **steps, implementation=implementation)

    def block(x):
        y = layer(jnp.round(x * 8).astype("int8"), preferred_element_type="int32").astype("float32")
        return y, jnp.round(y / 4 + 3).astype("int8"), jnp.abs(y).max()

    q, scale = x.astype("int8"), x[:, 0, 0]
    return (
        layer(q, preferred_element_type="int32"),
        layer(q, input_zero_point=5, scale=scale, result_quantum=4, result_zero_point=-9),
        jaxconv.optimize(block)(x),
    )


if __name__ == "__main__":
    from export_fixture import save

    save(program, SHAPES, *sys.argv[1:])
