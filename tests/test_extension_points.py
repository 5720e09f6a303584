"""What a later release will add, made here: an activation, fused steps, a version of the call."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from harness import (
    FLOAT32,
    assert_same,
    compute,
    fusing,
    integer_operands,
    layer,
    needs_cuda_build,
    run_only,
)
from jax.sharding import NamedSharding, PartitionSpec

import jaxconv
from jaxconv import Operation, _native
from jaxconv._core import versions
from jaxconv._core.fusion import ACTIVATIONS, Activation, Fusion
from jaxconv._lowering.instances import Instances
from jaxconv._primitives import primitive
from jaxconv._selection.cache import key_of
from jaxconv._selection.dispatch import Dispatch
from jaxconv._tools.reference import reference

pytestmark = pytest.mark.usefixtures("on_cpu")

PLAIN = layer((4, 5, 4), 3, 6, groups=2)


@dataclasses.dataclass(frozen=True)
class Normalising(Fusion):
    """Scales each image's channels before the multiplication, and sums them after it."""

    def words(self):
        return ["normalising"]

    def operands(self, lhs, rhs, result):
        return [lhs, rhs, lhs.along(0, -1, dtype=FLOAT32)]

    def results(self, result):
        return [result, result.along(0, -1, dtype=FLOAT32)]

    def apply(self, multiply, dtype, lhs, rhs, scale):
        sums = multiply(lhs * scale[:, None], rhs)
        return [sums, sums.sum(1)]


NORMALISING = PLAIN.replace(fusion=Normalising())


def normalising(*operands, implementation=None):
    return primitive.apply(NORMALISING, Dispatch(implementation), *operands)


def expected(x, w, scale):
    y = reference(PLAIN, x * scale[:, None], w)
    return y, y.sum(1)


def test_an_activation_is_one_row(monkeypatch):
    clipped = Activation(jax.nn.relu6, lambda x: np.clip(x, 0, 6), is_smooth=False)
    monkeypatch.setitem(ACTIVATIONS, "clipped", clipped)
    convolution, operands = fusing(PLAIN, activation="clipped"), integer_operands(PLAIN)
    options = {"padding": 0, "groups": 2, "activation": "clipped", "implementation": "xla"}
    f = functools.partial(jaxconv.conv, **options)
    sums = reference(PLAIN, *operands)
    assert sums.max() > 6
    assert_same(f(*operands), np.clip(sums, 0, 6))
    assert_same(reference(convolution, *operands), np.clip(sums, 0, 6))
    assert_same(jax.jvp(f, operands, operands)[1], 2 * sums * ((sums > 0) & (sums < 6)))
    assert key_of(convolution) == f"{key_of(PLAIN)} clipped"
    # Until the kernels know it too, it is never taken for another.
    with pytest.raises(ValueError, match="activation"):
        compute(convolution, operands, "cpu")


def test_steps_that_no_version_carries_run_in_xla_or_are_refused():
    operands = integer_operands(NORMALISING)
    got = run_only("xla", normalising, *operands, calls=1)
    for one, want in zip(got, expected(*operands), strict=True):
        assert_same(one, want)
    with pytest.raises(ValueError, match="cannot fuse normalising"):
        normalising(*operands, implementation="cpu")


@pytest.mark.parametrize(
    "axes", [(0, None, 0), (None, 0, None), (0, 0, 0), (None, None, 0)], ids=str
)
def test_vmap_follows_from_the_axes_of_the_fused_tensors(axes):
    first, second = (integer_operands(NORMALISING, seed) for seed in range(2))
    second = [a if axis is None else b for a, b, axis in zip(first, second, axes, strict=True)]
    pairs = zip(first, second, axes, strict=True)
    operands = [a if axis is None else np.stack([a, b]) for a, b, axis in pairs]
    got = jax.jit(jax.vmap(normalising, axes))(*operands)
    for one, *want in zip(got, expected(*first), expected(*second), strict=True):
        assert_same(one, want)


@pytest.mark.parametrize("by_groups", [False, True])
def test_instances_follow_from_the_axes_of_the_fused_tensors(by_groups):
    instances, operands = Instances(NORMALISING, 2, by_groups), integer_operands(NORMALISING)
    each = functools.partial(primitive.apply, instances.one, Dispatch("xla"))
    got = instances.merge(*jax.vmap(each)(*instances.split(*operands)))
    for one, want in zip(got, expected(*operands), strict=True):
        assert_same(one, want)


class V2(versions.V1):
    name = "v2"

    def carries(self, convolution):
        return True


@pytest.fixture
def second_version(monkeypatch):
    monkeypatch.setattr(versions, "VERSIONS", [versions.V1(), V2()])
    yield
    jax.clear_caches()


def test_lowering_emits_the_oldest_version_that_carries_a_call(second_version):
    @dataclasses.dataclass(frozen=True)
    class Newer(Fusion):
        """Only its type is new, so the first version's handler can serve the second."""

    jax.ffi.register_ffi_target("jaxconv_cpu_v2", _native.cpu.handlers()["jaxconv_cpu_v1"], "cpu")
    operands = integer_operands(PLAIN)

    def both(*operands):
        calls = PLAIN, PLAIN.replace(fusion=Newer())
        return [primitive.run(call, *operands, implementation="cpu") for call in calls]

    checks = list(map(jax.export.DisabledSafetyCheck.custom_call, versions.targets()))
    exported = jax.export.export(jax.jit(both), disabled_checks=checks)(*operands)
    assert re.findall(r"custom_call @jaxconv_cpu_(\w+)", exported.mlir_module()) == ["v1", "v2"]
    for got in exported.call(*operands):
        assert_same(got, reference(PLAIN, *operands))


def test_a_call_may_have_more_operands_and_results(second_version, monkeypatch):
    monkeypatch.setattr(Normalising, "problem_arguments", lambda _, o: {"lhs": o[0], "rhs": o[1]})
    by_batch = NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), ["data"]), PartitionSpec("data"))
    f = functools.partial(normalising, implementation="cpu")
    text = jax.jit(f, out_shardings=by_batch).lower(*NORMALISING.operands).as_text()
    [call] = re.findall(r"custom_call @jaxconv_cpu_v2.* : (.*)", text)
    *shapes, _workspace = re.findall(r"tensor<(\w+)x\w+>", call)
    assert shapes == ["4x1x5x4", "4x3x2x6", "4x1x4", "4x1x3x6", "4x1x6"]


def test_the_safety_checks_cover_every_version():
    disabled = {check.is_custom_call() for check in jaxconv.DISABLED_SAFETY_CHECKS}
    assert disabled == versions.targets().keys()
    assert disabled >= {"jaxconv_cpu_v1", "jaxconv_cuda_v1", "jaxconv_simulator_v1"}


@needs_cuda_build
def test_every_version_has_its_handlers():
    for name in ("cpu", "cuda", "simulator"):
        wanted = {target for target, owner in versions.targets().items() if owner == name}
        assert getattr(_native, name).handlers().keys() == wanted


def test_each_tensor_keeps_its_own_type_and_a_mixture_is_refused():
    mixed = PLAIN.replace(rhs_dtype=np.dtype("float16"))
    to_weights = mixed.with_operation(Operation.BACKWARD_WEIGHT)
    assert [dtype.name for dtype in to_weights.dtypes] == ["float32", "float32", "float16"]
    with pytest.raises(ValueError, match=r"the kernels take .*, not float32 \* float16"):
        compute(mixed, integer_operands(mixed), "cpu")
