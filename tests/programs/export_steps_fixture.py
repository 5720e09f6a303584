"""The program in tests/data/exported_v2_*.bin. Those files are never written again.

export_steps_fixture.py IMPLEMENTATION FILE
"""

import sys

import jax
import jax.numpy as jnp

import jaxconv

SHAPES = ("n, 9, 8, 16", "3, 2, 8, 16", "16")
ACTIVATIONS = ("relu6", "leaky_relu(0.25)", "hard_swish", "elu", "tanh", "sigmoid", "exact_gelu")


def program(x, w, gain, implementation):
    """Each attribute and each tensor, as far as the implementation fuses it."""

    def layer(x, w, **steps):
        return jaxconv.conv(x, w, groups=2, **steps, implementation=implementation)

    def blocks(x, w, gain):
        y = jax.nn.standardize(layer(x, w, bias=gain), (0, 1, 2))
        h = jax.nn.relu(y * gain + gain + x)
        return jax.nn.silu(layer(h, w) + gain), h

    segment_ids = jnp.broadcast_to(jnp.arange(9) // 4, x.shape[:2])
    causal = {"padding": "CAUSAL", "state": x[:, :2], "segment_ids": segment_ids}
    late = {"scale": gain, "residual": x, "residual_after_activation": True}
    trained, pull_back = jax.vjp(jaxconv.optimize(blocks), x, w, gain)
    return (
        [layer(x, w, **late, activation=name) for name in ACTIVATIONS],
        [layer(x, w, padding=1, pad_mode=mode) for mode in ("reflect", "edge", "wrap")],
        [layer(x, w, norm=kind, norm_scale=gain, norm_epsilon=0.5) for kind in ("rms", "layer")],
        layer(x, w, **causal, statistics="image"),
        trained,
        pull_back(trained),
    )


if __name__ == "__main__":
    from export_fixture import save

    save(program, SHAPES, *sys.argv[1:])
