"""Where a GPU must keep all the bits of float32."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import custom_calls, integers, needs_cuda_build, run_only
from jax import lax

import jaxconv
from jaxconv._selection import cache
from jaxconv._system.cards import CARDS
from jaxconv._tools.tracing import convolutions_in
from jaxconv._tuning.candidates import candidates

pytestmark = [needs_cuda_build, pytest.mark.usefixtures("on_cpu")]

X, W = integers((2, 16, 16, 64)), integers((3, 3, 64, 64))
FINE = np.float32(1 + 2**-15)  # tf32 rounds it to 1.
HIGHEST = functools.partial(jaxconv.conv, precision="highest")


def lowered_for_cuda(f, *args):
    return jax.jit(lambda *arrays: f(*arrays)).trace(*args).lower(lowering_platforms=("cuda",))


def schemes_in(lowered):
    return re.findall(r'scheme = "(\w*)"', lowered.as_text())


def kernels_of(f, *args, device="h100"):
    return [row.kernel or row.implementation for row in jaxconv.explain(f, *args, device=device)]


def wide(channels=256, kernel=3):
    shapes = (32, 56, 56, channels), (kernel, kernel, channels, channels)
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def training(conv):
    return jax.value_and_grad(lambda x, w: (conv(x, w) ** 2).sum(), (0, 1))


def in_lax(x, w, precision=None, conv=lax.conv_general_dilated):
    return conv(
        x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), precision=precision
    )


ENTRIES = {
    "conv": jaxconv.conv,
    "drop_in": functools.partial(in_lax, conv=jaxconv.conv_general_dilated),
    "patch": lambda x, w, precision: jaxconv.patch()(in_lax)(x, w, precision),
    "optimize": lambda x, w, precision: jaxconv.optimize(lambda *a: in_lax(*a, precision))(x, w),
}
ALGORITHMS = ["TF32_TF32_F32_X3", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9"]


@pytest.mark.parametrize("precision", ["highest", *ALGORITHMS])
@pytest.mark.parametrize("entry", ENTRIES)
def test_each_way_to_ask_for_float32_reaches_all_three_operations(pose, entry, precision):
    pose(90)
    asked = training(functools.partial(ENTRIES[entry], precision=precision))
    assert schemes_in(lowered_for_cuda(asked, *wide())) == ["full_float32"] * 3
    # lax itself would drop an algorithm, and let XLA take tf32.
    assert lowered_for_cuda(asked, X, W).as_text().count("precision HIGHEST") == 6
    with jax.default_matmul_precision(precision):
        unasked = training(functools.partial(ENTRIES[entry], precision=None))
        assert schemes_in(lowered_for_cuda(unasked, *wide())) == ["full_float32"] * 3


def test_by_default_only_wide_layers_on_hopper_take_the_tf32x3_kernels():
    assert set(kernels_of(training(HIGHEST), *wide())) == {"hopper_tf32x3", "hopper_tf32x3_weights"}
    for narrow in (wide(32), wide(64, 1), wide(255)):
        assert kernels_of(training(HIGHEST), *narrow) == ["xla"] * 3
    assert kernels_of(HIGHEST, *wide(), device="a100") == ["xla"]
    named = functools.partial(HIGHEST, implementation="cuda")
    assert kernels_of(named, *wide(), device="a100") == ["portable_tf32x3"]


def test_the_default_precision_is_never_offered_them(simulator):
    for call in convolutions_in(training(jaxconv.conv), *wide()):
        assert not any(c.plan["keeps_float32"] for c in candidates(call, "simulator"))
    for call in convolutions_in(training(HIGHEST), *wide()):
        assert {c.plan["is_tf32x3"] for c in candidates(call, "simulator")} == {True}


@pytest.mark.parametrize(("architecture", "family"), [(90, "hopper"), (80, "portable")])
def test_an_exported_program_keeps_float32_on_any_gpu(simulator, architecture, family):
    f = jax.jit(functools.partial(HIGHEST, padding="VALID", implementation="simulator"))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 10, 10, 64"), np.float32)
    program = jax.export.export(f, disabled_checks=jaxconv.DISABLED_SAFETY_CHECKS)(x, W)
    simulator.configure(architecture, multiprocessors=2)
    y = program.call(np.full((4, 10, 10, 64), FINE), np.ones_like(W))
    assert (y == 576 * FINE).all()
    assert any(f"{family}_tf32x3" in symbol for symbol in simulator.counters()["launches"])


@pytest.fixture
def remember(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path))

    def remember(f, args, tuned):
        [call], kind = convolutions_in(f, *args), CARDS["h100"].kind
        assert cache.store(cache.user_file(kind), kind, {cache.key_of(call): tuned})

    return remember


def test_each_precision_has_its_own_measurements(remember):
    tf32, tf32x3 = "portable_128x64x64_p64x32", "portable_tf32x3_128x64x64_p32x32"
    remember(jaxconv.conv, (X, W), cache.Tuned(False, tf32, 1))
    assert kernels_of(HIGHEST, X, W) == ["xla"]
    remember(HIGHEST, (X, W), cache.Tuned(False, tf32x3, 1))
    assert kernels_of(HIGHEST, X, W) == ["portable_tf32x3"]
    assert kernels_of(jaxconv.conv, X, W) == ["portable"]

    remember(jaxconv.conv, wide(), cache.Tuned(True))
    remember(HIGHEST, wide(), cache.Tuned(False, tf32, 1))  # No tuning would write this.
    assert kernels_of(HIGHEST, *wide()) == ["hopper_tf32x3"]


def test_a_key_without_a_precision_still_serves_where_the_kernels_are_the_same(remember):
    depthwise = X, W[:, :, :1]
    plain, highest = (functools.partial(f, groups=64) for f in (jaxconv.conv, HIGHEST))
    assert kernels_of(highest, *depthwise)[0].startswith("depthwise")
    remember(plain, depthwise, cache.Tuned(True))
    assert kernels_of(highest, *depthwise) == ["xla"]
    calls = [*convolutions_in(jaxconv.conv, X, W), *convolutions_in(HIGHEST, X, W)]
    assert len({cache.key_of(call, "cpu") for call in calls}) == 1


@pytest.mark.parametrize(
    ("value", "scheme"), [("0", "full_float32"), (" 0 ", "full_float32"), ("1", "")]
)
def test_nvidias_switch_turns_tf32_off(monkeypatch, pose, value, scheme):
    pose(90)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
    assert schemes_in(lowered_for_cuda(jaxconv.conv, *wide())) == [scheme]
    lowered = lowered_for_cuda(jaxconv.conv, X, W)
    assert custom_calls(lowered) == ["xla" if scheme else "cuda"]
    assert ("precision HIGHEST" in lowered.as_text()) == bool(scheme)
    halves = (array.astype(jnp.bfloat16) for array in (X, W))
    assert schemes_in(lowered_for_cuda(jaxconv.conv, *halves)) == [""]
    assert jaxconv.explain(jaxconv.conv, X, W, device="cpu")[0].implementation == "cpu"


def test_the_gradients_of_a_float32_result_of_float16_keep_the_precision(simulator):
    conv = functools.partial(HIGHEST, preferred_element_type=np.float32, implementation="simulator")
    halves = [array.astype(np.float16) for array in (X, W)]
    assert schemes_in(jax.jit(training(conv)).lower(*halves)) == ["", *["full_float32"] * 2]


def test_a_named_tiling_raises_rather_than_use_forbidden_tf32(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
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
        ((1, 12, 12, 16), (3, 3, 16, 8), 1, "highest"),
    ],
    ids=["signal", "image", "mapped_signals", "filter_bank", "dense"],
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
    np.testing.assert_allclose(y, np.prod(w[:-1]) * FINE, rtol=1e-5)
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
