"""int8 with int32 sums on a GPU, where XLA has no such convolution, but has the matrix product."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def convolve_tap_by_tap(
    x: jax.Array, w: jax.Array, strides: Sequence[int], dilation: Sequence[int], groups: int
) -> jax.Array:
    """Of an input that is padded already. One loop serves all the taps, however many."""
    *kernel, inputs, outputs = w.shape
    reach = [n - (k - 1) * d for n, k, d in zip(x.shape[1:-1], kernel, dilation, strict=True)]
    w = w.reshape(math.prod(kernel), inputs, groups, outputs // groups)

    def product(tap: jax.Array) -> jax.Array:
        starts = (i * d for i, d in zip(jnp.unravel_index(tap, kernel), dilation, strict=True))
        zero = jnp.zeros_like(tap)
        seen = lax.dynamic_slice(x, (zero, *starts, zero), (x.shape[0], *reach, x.shape[-1]))
        seen = lax.slice(seen, (0,) * x.ndim, seen.shape, (1, *strides, 1))
        pixels = seen.shape[:-1]
        seen = seen.reshape(*pixels, groups, inputs)
        sums = jnp.einsum("...gi,igo->...go", seen, w[tap], preferred_element_type=np.int32)
        return sums.reshape(*pixels, outputs)

    first = product(jnp.int32(0))
    return lax.fori_loop(jnp.int32(1), w.shape[0], lambda tap, sums: sums + product(tap), first)
