"""`conv` and `conv_transpose` as one would write them out with lax, and random layers to try."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv
from jaxconv._core.activations import ACTIVATIONS, activation_named


def _per_pixel(values, like):
    return values.reshape(-1, *[1] * (like.ndim - 2), like.shape[-1])


def _multiply(a, w, transposed, stride, padding, dilation, groups):
    rank = a.ndim - 2
    letters = "DHW"[:rank]
    numbers = (f"N{letters}C", f"{letters}IO", f"N{letters}C")
    if transposed:
        spans = [(k - 1) * d for k, d in zip(w.shape, dilation, strict=False)]
        pairs = zip(spans, padding, stride, strict=True)
        widths = [(span - low, span - high, step - 1) for span, (low, high), step in pairs]
        stride = (1,) * rank
    else:
        widths = [(low, high, 0) for low, high in padding]
    a = lax.pad(a, jnp.zeros((), a.dtype), [(0, 0, 0), *widths, (0, 0, 0)])
    return lax.conv_general_dilated(a, w, stride, "VALID", None, dilation, numbers, groups)


def unfused(x, w, *, transposed, stride, padding, dilation, groups, upsample, pad_mode, **steps):
    """Every argument that has one for each axis must be given so."""
    get = steps.get
    a = x * _per_pixel(get("input_scale"), x) if "input_scale" in steps else x
    a = a + _per_pixel(get("input_shift"), x) if "input_shift" in steps else a
    a = activation_named(get("input_activation")).function(a)
    frames = steps["state"].shape[1] if "state" in steps else 0
    a = jnp.concatenate([steps["state"], a], 1) if frames else a
    seen = a

    # More than any window reaches. What is too much is cropped by the padding.
    margin, padding = 12, list(padding)
    for axis, (factor, mode) in enumerate(zip(upsample, pad_mode, strict=True)):
        a = jnp.repeat(a, factor, 1 + axis)
        more = margin * (mode != "constant")
        a = jnp.pad(a, [(more, more) if i == 1 + axis else (0, 0) for i in range(a.ndim)], mode)
        step = stride[axis] if transposed else -1
        low, high = padding[axis]
        padding[axis] = (low + (more + frames * factor * (axis == 0)) * step, high + more * step)
    multiply = functools.partial(
        _multiply, w=w, transposed=transposed, stride=stride, padding=padding,
        dilation=dilation, groups=groups,
    )  # fmt: skip

    if "segment_ids" in steps:
        ids = np.asarray(steps["segment_ids"])
        runs = np.pad((ids[:, 1:] != ids[:, :-1]).cumsum(1), [(0, 0), (1, 0)])
        runs = np.pad(runs, [(0, 0), (frames, 0)]).reshape(len(ids), -1, *[1] * (a.ndim - 2))
        parts = (multiply(jnp.where(runs == n, a, 0)) for n in range(runs.max() + 1))
        z = sum(jnp.where(runs[:, frames:] == n, part, 0) for n, part in enumerate(parts))
        seen = jnp.where(runs == runs[:, -1:], seen, 0)
    else:
        z = multiply(a)

    is_late, residual = get("residual_after_activation"), get("residual", 0)
    z = z * get("scale", 1) + get("bias", 0) + (0 if is_late else residual)
    if get("norm"):
        z = z - z.mean(-1, keepdims=True) if get("norm") == "layer" else z
        z = z * lax.rsqrt((z**2).mean(-1, keepdims=True) + get("norm_epsilon", 1e-6))
        z = z * get("norm_scale", 1) + get("norm_bias", 0)
    y = activation_named(get("activation")).function(z) + (residual if is_late else 0)

    extras = []
    if get("statistics"):
        axes = tuple(range(get("statistics") == "image", y.ndim - 1))
        extras.append((y.mean(axes), y.var(axes)))
    if "state" in steps:
        extras.append(seen[:, seen.shape[1] - frames :])
    return (y, *extras) if extras else y


@dataclasses.dataclass
class Layer:
    transposed: bool
    options: dict
    arrays: dict  # What has a derivative.

    def ours(self, implementation):
        function = jaxconv.conv_transpose if self.transposed else jaxconv.conv
        return lambda arrays: function(**arrays, **self.options, implementation=implementation)

    def theirs(self, arrays):
        return unfused(**arrays, **self.options, transposed=self.transposed)

    def __repr__(self):
        shapes = {name: array.shape for name, array in self.arrays.items()}
        return f"Layer({self.transposed}, {self.options}, {shapes})"


def random_layer(seed, share=0.35):
    """A small float32 layer, which has each step with the chance `share`."""
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def has():
        return rng.random() < share

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    rank, transposed, has_state, has_segments = pick(1, 1, 2, 2, 3), has(), has(), has() and has()
    groups, inputs, outputs = pick((1, 3, 4), (1, 8, 8), (2, 2, 3), (8, 1, 1), (3, 1, 2))
    axes = []
    for axis in range(rank):
        size, taps, dilation = pick(1, 3, 4, 6), pick(1, 2, 3, 3), pick(1, 1, 1, 2, 3)
        span, is_special = (taps - 1) * dilation, axis == 0 and (has_state or has_segments)
        stride, factor = (1, 1) if axis == 0 and has_segments else (pick(1, 1, 2), 1 + has())
        low = pick(0, span // 2, span)
        mode = pick("reflect", "edge", "wrap") if has() and not is_special else "constant"
        axes.append((size, taps, dilation, stride, factor, (low, span - low), mode))
    sizes, kernel, dilation, stride, upsample, padding, pad_mode = zip(*axes, strict=True)
    x = normal(2, *sizes, groups * inputs)
    arrays = {"x": x, "w": normal(*kernel, inputs, groups * outputs) / math.prod(kernel)}
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options |= {"upsample": upsample, "pad_mode": pad_mode}
    y = jax.eval_shape(Layer(transposed, options, arrays).theirs, arrays)

    if has_state:
        (low, high), factor = padding[0], upsample[0]
        reach = high // stride[0] if transposed else low
        arrays["state"] = normal(2, math.ceil(reach / factor), *x.shape[2:])
    if has_segments:
        options["segment_ids"] = rng.integers(0, 2, x.shape[:2])
    for name in ("input_scale", "input_shift"):
        arrays |= {name: normal(*pick((), (2,)), x.shape[-1])} if has() else {}
    for name in ("input_activation", "activation"):
        options |= {name: pick(*ACTIVATIONS, "relu", "leaky_relu(-0.5)")} if has() or has() else {}
    for name in ("scale", "bias"):
        arrays |= {name: normal(y.shape[-1])} if has() else {}
    if has():
        arrays["residual"], options["residual_after_activation"] = normal(*y.shape), has()
    if has():
        options |= {"norm": pick("rms", "layer"), "norm_epsilon": 0.25}
        arrays |= {name: normal(y.shape[-1]) for name in ("norm_scale", "norm_bias") if has()}
    if has():
        options["statistics"] = pick("image", "batch")
    return Layer(transposed, options, arrays)


def random_like(tree, seed=0):
    rng = np.random.default_rng(seed)

    def draw(a):
        if not jnp.issubdtype(a.dtype, jnp.inexact):
            return np.zeros(a.shape, jax.dtypes.float0)
        return rng.standard_normal(a.shape).astype(a.dtype)

    return jax.tree.map(draw, tree)


def assert_close_trees(got, want, tolerance=2e-5, context=""):
    assert jax.tree.structure(got) == jax.tree.structure(want), context
    for (path, one), other in zip(
        jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True
    ):
        assert (one.shape, one.dtype) == (other.shape, other.dtype), (path, context)
        one, other = (np.asarray(array).astype(np.float64) for array in (one, other))
        atol = tolerance * max(1, np.abs(other).max(initial=0))
        np.testing.assert_allclose(one, other, 0, atol, err_msg=f"{path} of {context}")
