"""What implementation=None chooses on each device, and what explain says about it."""

import functools
import warnings

import jax
import jax.numpy as jnp
import pytest
from harness import custom_calls, integers, needs_cuda_build
from jax import lax

import jaxconv
from jaxconv import _native
from jaxconv._selection import cache
from jaxconv._selection.target import _warn_once
from jaxconv._tools.environment import describe_environment
from jaxconv._tools.tracing import convolutions_in

pytestmark = pytest.mark.usefixtures("on_cpu")

X, W = integers((2, 16, 16, 64)), integers((3, 3, 64, 64))


def lowered_for(platform, **options):
    traced = jax.jit(lambda x, w: jaxconv.conv(x, w, **options)).trace(X, W)
    return traced.lower(lowering_platforms=(platform,))


@pytest.fixture
def remember(monkeypatch, tmp_path):
    """Puts a measurement of conv(X, W) into an empty tuning cache."""
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path))

    def remember(kind, tuned, operation=jaxconv.Operation.FORWARD, channels=64):
        (convolution,) = convolutions_in(jaxconv.conv, X[..., :channels], W[:, :, :channels])
        key = cache.key_of(convolution.with_operation(operation))
        assert cache.store(cache.user_file(kind), kind, {key: tuned})

    return remember


@pytest.mark.parametrize(("architecture", "runs"), [(90, "cuda"), (80, "xla"), (89, "xla")])
def test_by_default_only_hopper_gets_our_kernels(pose, architecture, runs):
    pose(architecture)
    assert custom_calls(lowered_for("cuda")) == [runs]
    assert custom_calls(lowered_for("cuda", implementation="cuda")) == ["cuda"]


def test_an_unsupported_gpu_falls_back_quietly_or_raises(pose):
    turing = _native.cuda.Device(75, 40, 64 << 10, 4 << 20, 1.5e9, 3e11)
    pose(turing)
    with warnings.catch_warnings(action="error"):
        assert custom_calls(lowered_for("cuda")) == ["xla"]
    with pytest.raises(ValueError, match=r"(?s)sm_80 or later.*sm_75.*implementation=None"):
        lowered_for("cuda", implementation="cuda")


def test_a_driver_problem_falls_back_with_one_warning(pose):
    _warn_once.cache_clear()
    pose("the CUDA driver is too old")
    with pytest.warns(UserWarning, match="falls back to XLA: the CUDA driver is too old") as caught:
        assert [custom_calls(lowered_for("cuda", stride=s)) for s in (1, 2)] == [["xla"]] * 2
    assert len(caught) == 1


def test_a_build_without_cuda_says_why_when_a_gpu_needs_it(monkeypatch):
    _warn_once.cache_clear()
    monkeypatch.setattr(_native, "has_cuda", False)
    monkeypatch.setattr(_native, "why_no_cuda", "nvcc fails with g++")
    with pytest.warns(UserWarning, match="no CUDA kernels: nvcc fails with g"):
        assert custom_calls(lowered_for("cuda")) == ["xla"]
    with pytest.raises(ValueError, match="no CUDA kernels: nvcc fails with g"):
        lowered_for("cuda", implementation="cuda")
    assert "nvcc fails with g++" in describe_environment()["built in"]


@pytest.mark.parametrize("platform", ["tpu", "rocm"])
def test_other_platforms_get_plain_convolutions(platform):
    assert custom_calls(lowered_for(platform)) == ["xla"]
    with pytest.raises(ValueError, match="another platform"):
        lowered_for(platform, implementation="cpu")


def test_measurements_overrule_the_default(pose, remember):
    pose(90)
    remember("Test GPU", cache.Tuned(use_xla=True))
    remember("cpu", cache.Tuned(use_xla=True))
    for platform in ("cuda", "cpu"):
        assert custom_calls(lowered_for(platform)) == ["xla"]
        assert custom_calls(lowered_for(platform, implementation=platform)) == [platform]

    pose(80)
    (convolution,) = convolutions_in(jaxconv.conv, X, W)
    slowest = _native.cuda.plans(convolution.problem(), _native.simulator.device())[-1]
    remember("Test GPU", cache.Tuned(False, slowest["scheme"], slowest["split_k"]))
    assert f'scheme = "{slowest["scheme"]}"' in lowered_for("cuda").as_text()


def test_a_portable_float32_weight_gradient_is_left_to_xla_until_ours_wins(pose, remember):
    def runs(dtype="float32", groups=1, channels=62, images=2, **options):
        x = jax.ShapeDtypeStruct((images, *X.shape[1:-1], channels), dtype)
        w = W[:, :, : channels // groups].astype(dtype)
        f = jax.grad(lambda w, x: jaxconv.conv(x, w, groups=groups, **options).sum())
        return custom_calls(jax.jit(f).trace(w, x).lower(lowering_platforms=("cuda",)))

    pose(90)
    assert runs() == ["xla"]
    assert runs("bfloat16") == runs(implementation="cuda") == ["cuda"]
    assert runs(channels=64, images=512) == runs(groups=16, channels=64) == ["cuda"]
    remember("Test GPU", cache.Tuned(use_xla=False), jaxconv.Operation.BACKWARD_WEIGHT, channels=62)
    assert runs() == ["cuda"]


def test_a_measured_tiling_that_no_longer_fits_is_passed_over(pose, remember):
    pose(90)
    depthwise = next(s for s in jaxconv.TilingScheme.compiled() if "depthwise" in s.kernel)
    remember("Test GPU", cache.Tuned(False, depthwise.name, 1))
    assert 'scheme = ""' in lowered_for("cuda").as_text()
    pose(80)  # Its victory was not that of the tiling that would run in its place.
    assert custom_calls(lowered_for("cuda")) == ["xla"]


@needs_cuda_build
@pytest.mark.parametrize(
    ("precision", "runs"),
    [
        *[(p, "cuda") for p in ("fastest", "bfloat16", "high", "tensorfloat32", "bfloat16_3x")],
        ("TF32_TF32_F32", "cuda"),
        (lax.Precision.HIGHEST, "xla"),
        ("float32", "xla"),
        (("default", "highest"), "xla"),
        (lax.DotAlgorithmPreset.F32_F32_F32, "xla"),
        ("TF32_TF32_F32_X3", "xla"),
    ],
    ids=str,
)
def test_on_a_gpu_a_small_layer_above_tf32_is_left_to_xla(precision, runs):
    def drop_in(x, w):
        numbers = ("NHWC", "HWIO", "NHWC")
        return jaxconv.conv_general_dilated(
            x, w, (1, 1), "SAME", None, None, numbers, 1, 1, precision
        )

    for f in (functools.partial(jaxconv.conv, precision=precision), drop_in):
        assert jaxconv.explain(f, X, W, device="h100")[0].implementation == runs
        assert jaxconv.explain(f, X, W, device="cpu")[0].implementation == "cpu"
        halves = (array.astype(jnp.bfloat16) for array in (X, W))
        assert jaxconv.explain(f, *halves, device="h100")[0].implementation == "cuda"


def test_the_default_matmul_precision_reaches_the_gradients_and_the_fallback(pose):
    pose(90)
    step = jax.jit(jax.grad(lambda x, w: (jaxconv.conv(x, w) ** 2).sum(), (0, 1)))
    assert custom_calls(step.trace(X, W).lower(lowering_platforms=("cuda",))).count("cuda") == 2
    with jax.default_matmul_precision("highest"):
        text = step.trace(X, W).lower(lowering_platforms=("cuda",)).as_text()
        assert text.count("precision HIGHEST") == 6
        assert 'scheme = "full_float32"' in lowered_for("cuda", implementation="cuda").as_text()


@needs_cuda_build
def test_explain_answers_for_an_h100_from_shapes_alone():
    x, w = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((64, 56, 56, 64), (3, 3, 64, 64)))
    step = jax.grad(lambda x, w: jaxconv.conv(x, w, stride=2).astype(float).sum(), (0, 1))
    rows = {row.operation: row for row in jaxconv.explain(step, x, w, device="H100")}
    assert set(rows) == {"forward", "backward_data", "backward_weight"}
    assert all(row.implementation == "cuda" and "hopper" in row.kernel for row in rows.values())
    assert rows["backward_weight"].workspace_bytes > 0
    assert "split_k" in rows["backward_weight"].tiling


@needs_cuda_build
def test_explain_finds_every_convolution_and_gives_each_reason():
    def model(arrays, repeats):
        x, w = arrays
        x = lax.fori_loop(0, repeats, lambda _, x: jaxconv.conv(x, w, activation="relu"), x)
        jaxconv.conv(x.astype(int), w.astype(int))
        jaxconv.conv(x, w, implementation="cuda")
        jaxconv.conv_general_dilated(x[0, 0], w[0, 0], (), "VALID")
        return lax.conv_transpose(x, w, (1, 1), "SAME")

    rows = jaxconv.explain(model, (X, W), 3)
    assert [row.implementation for row in rows] == ["cpu", "xla", "error", "xla", "xla"]
    reasons = ("", "not int32", 'implementation="cuda" cannot run', "not 0", "outside patch()")
    assert all(reason in row.reason for reason, row in zip(reasons, rows, strict=True))
    header, first, *others = str(rows).splitlines()
    assert header.split()[:3] == ["operation", "shapes", "options"]
    assert first.index(rows[0].kernel) == header.index("kernel")
    assert "float32[2,16,16,64] * float32[3,3,64,64] -> float32[2,16,16,64]" in first
    assert len(others) == 4
    assert str(jaxconv.explain(jnp.sin, X)) == "no convolutions"
