"""Where a GPU must keep all the bits of float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import custom_calls, integers, needs_cuda_build, run_only

import jaxconv

pytestmark = [needs_cuda_build, pytest.mark.usefixtures("on_cpu")]

X, W = integers((2, 16, 16, 64)), integers((3, 3, 64, 64))
FINE = np.float32(1 + 2**-15)  # tf32 rounds it to 1.


def lowered_for_cuda(f, *args):
    return jax.jit(lambda *arrays: f(*arrays)).trace(*args).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize(("value", "runs"), [("0", "xla"), (" 0 ", "xla"), ("1", "cuda")])
def test_nvidias_switch_turns_tf32_off(monkeypatch, pose, value, runs):
    pose(90)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
    lowered = lowered_for_cuda(jaxconv.conv, X, W)
    assert custom_calls(lowered) == [runs]
    assert ("precision HIGHEST" in lowered.as_text()) == (runs == "xla")
    halves = (array.astype(jnp.bfloat16) for array in (X, W))
    assert custom_calls(lowered_for_cuda(jaxconv.conv, *halves)) == ["cuda"]
    assert jaxconv.explain(jaxconv.conv, X, W, device="cpu")[0].implementation == "cpu"


def test_a_named_implementation_raises_rather_than_use_forbidden_tf32(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    with pytest.raises(ValueError, match="NVIDIA_TF32_OVERRIDE=0 forbids tf32"):
        jaxconv.conv(X, W, implementation="simulator")
    portable = next(s for s in jaxconv.TilingScheme.compiled() if s.kernel == "portable")
    with pytest.raises(ValueError, match="NVIDIA_TF32_OVERRIDE=0 forbids tf32"):
        jaxconv.conv(X, W[:, :, :1], groups=64, implementation="simulator", tiling=portable)


@pytest.mark.parametrize(
    ("x", "w", "groups", "precision"),
    [
        ((1, 300, 1), (64, 1, 1), 1, None),
        ((1, 20, 20, 1), (5, 5, 1, 1), 1, None),
        ((1, 100, 3), (33, 1, 3), 3, None),
        ((1, 12, 12, 1), (3, 3, 1, 8), 1, "highest"),
    ],
    ids=["signal", "image", "mapped_signals", "filter_bank"],
)
def test_the_kernels_keep_float32_in_all_three_operations(implementation, x, w, groups, precision):
    def everything(x, w):
        conv = functools.partial(
            jaxconv.conv,
            padding="VALID",
            groups=groups,
            precision=precision,
            implementation=implementation,
        )
        y, pull_back = jax.vjp(conv, x, w)
        return y, *pull_back(jnp.full_like(y, FINE))

    ones = [np.ones(shape, np.float32) for shape in (x, w)]
    y, dx, dw = run_only(implementation, everything, ones[0] * FINE, ones[1], calls=3)
    # tf32 would give whole numbers, which are 3e-5 away.
    np.testing.assert_allclose(y, np.prod(w[:-2]) * FINE, rtol=1e-5)
    np.testing.assert_allclose(dx.flat[0], w[-1] // groups * FINE, rtol=1e-5)
    np.testing.assert_allclose(dw, np.prod(y.shape[:-1]) * FINE**2, rtol=1e-5)


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (jnp.convolve, [(1000,), (31,)]),
        (jnp.correlate, [(20000,), (10000,)]),
        (jax.scipy.signal.convolve2d, [(64, 64), (5, 5)]),
    ],
    ids=["convolve", "beyond_the_kernels", "convolve2d"],
)
def test_signal_processing_keeps_float32_on_a_gpu(pose, f, shapes):
    pose(90)
    with jaxconv.patch():
        lowered = lowered_for_cuda(f, *map(integers, shapes))
    assert custom_calls(lowered) == ["xla"]
    assert lowered.as_text().count("precision HIGHEST") == 2
