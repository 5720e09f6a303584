"""jax.export and the persistent compilation cache."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from harness import assert_same, assert_same_trees, integers
from jax import export

import jaxconv

pytestmark = pytest.mark.usefixtures("on_cpu")

X, W = integers((3, 9, 8, 8)), integers((3, 3, 8, 8))


def exported(f, *shapes, platforms=("cpu",), dtype=jnp.float32):
    scope = export.SymbolicScope()
    specs = [jax.ShapeDtypeStruct(export.symbolic_shape(s, scope=scope), dtype) for s in shapes]
    checks = jaxconv.DISABLED_SAFETY_CHECKS
    return export.export(jax.jit(f), platforms=platforms, disabled_checks=checks)(*specs)


def targets(program):
    return re.findall(r"custom_call @(jaxconv\w+)", program.mlir_module())


def step(implementation):
    def loss(x, w):
        hidden = jaxconv.conv(x, w, stride=2, padding=1, implementation=implementation)
        return jaxconv.conv_transpose(hidden, w, stride=2, implementation=implementation).sum()

    return jax.grad(loss, (0, 1))


def test_a_named_implementation_exports_with_a_symbolic_batch_and_height(implementation):
    platform = "cuda" if implementation == "cuda" else "cpu"
    program = exported(step(implementation), "n, h + 1, 8, 8", "3, 3, 8, 8", platforms=[platform])
    assert set(targets(program)) == {f"jaxconv_{implementation}_v1"}
    loaded = export.deserialize(program.serialize())
    for x in (X, X[:1, :4]):
        with jax.default_device(jax.devices("cpu")[0]):
            want = jax.jit(step("xla"))(x, W)
        assert_same_trees(loaded.call(x, W), want)


def test_the_gpu_kernels_export_on_any_machine(simulator):
    shapes = "n, 56, 56, 64", "3, 3, 64, 64"
    program = exported(step("cuda"), *shapes, platforms=["cuda"], dtype=jnp.bfloat16)
    text = program.mlir_module()
    assert set(targets(program)) == {"jaxconv_cuda_v1"}
    assert "stablehlo.convolution" not in text
    assert set(re.findall(r"operation = (\d)", text)) == {"0", "1", "2"}
    assert set(re.findall(r'scheme = "(.*?)"', text)) == {""}  # The GPU that runs it chooses.


def test_one_program_can_hold_the_kernels_of_two_platforms(simulator):
    def f(x, w):
        branches = {
            name: functools.partial(jaxconv.conv, implementation=name) for name in ("cpu", "cuda")
        }
        return jax.lax.platform_dependent(x, w, **branches)

    program = exported(f, "n, 9, 8, 8", "3, 3, 8, 8", platforms=["cpu", "cuda"])
    assert set(targets(program)) == {"jaxconv_cpu_v1", "jaxconv_cuda_v1"}
    assert_same(program.call(X, W), jaxconv.conv(X, W))


def test_by_default_an_export_is_portable():
    def f(x, w):
        return jaxconv.conv(x, w, stride=2, activation="relu")

    program = exported(f, "n, h, 8, 8", "3, 3, 8, 8", platforms=["cpu", "cuda", "tpu"])
    assert not targets(program)
    assert_same(program.call(X, W), f(X, W))


def test_padding_that_depends_on_a_symbolic_size_is_refused_by_name():
    f = functools.partial(jaxconv.conv, stride=2, implementation="cpu")
    with pytest.raises(ValueError, match="depends on a symbolic size"):
        exported(f, "n, h, 8, 8", "3, 3, 8, 8")


def test_the_drop_in_and_vmap_export_with_a_symbolic_batch():
    def one(x, w):
        return jaxconv.conv_general_dilated(x[None], w, (1, 1), "SAME", implementation="cpu")[0]

    f = jax.vmap(one, (0, None))
    program = exported(f, "n, 9, 8, 8", "4, 9, 3, 3")
    w = integers((4, 9, 3, 3))
    assert targets(program) == ["jaxconv_cpu_v1"]
    assert_same(program.call(X, w), f(X, w))


def test_a_serialised_program_differentiates():
    def f(x, w):
        return jaxconv.conv(x, w, activation="relu", implementation="cpu").sum()

    loaded = export.deserialize(exported(f, "n, 9, 8, 8", "3, 3, 8, 8").serialize(vjp_order=1))
    assert_same_trees(jax.grad(loaded.call, (0, 1))(X, W), jax.grad(f, (0, 1))(X, W))


def test_the_persistent_cache_hits_in_another_process(tmp_path):
    program = """if True:
        import jax, numpy as np, jaxconv
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P(None, "data"))
        x, w = np.ones((4, 10, 8), "float32"), np.ones((3, 8, 8), "float32")
        step = jax.jit(jax.grad(lambda w, x: jaxconv.conv(x, w, implementation="cpu").sum()))
        for placed in (x, jax.device_put(x, sharding)):
            assert np.asarray(step(w, placed))[1, 0, 0] == 40
    """
    environment = {
        **os.environ,
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
        for _ in range(2)
    )
    assert first.count("cache_misses") == second.count("cache_hits") >= 2
    assert "cache_misses" not in second
