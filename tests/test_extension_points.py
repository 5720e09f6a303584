"""What a later release will add, made here: an activation, a type, a version of the call."""

import functools
import re

import jax
import numpy as np
import pytest
from harness import (
    assert_same,
    compute,
    fusing,
    integer_operands,
    layer,
    needs_cuda_build,
)

import jaxconv
from jaxconv import Operation, _native
from jaxconv._core import versions
from jaxconv._core.activations import ACTIVATIONS, Activation
from jaxconv._primitives import primitive
from jaxconv._selection.cache import key_of
from jaxconv._tuning.reference import reference

pytestmark = pytest.mark.usefixtures("on_cpu")

PLAIN = layer((4, 5, 4), 3, 6, groups=2)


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
    # Until the kernels know it too, it runs apart.
    assert_same(compute(convolution, operands, "cpu"), np.clip(sums, 0, 6))
    assert (
        jaxconv.explain(functools.partial(f, implementation="cpu"), *operands)[0].reason
        == "apart: clipped"
    )


def test_lowering_emits_the_oldest_version_that_carries_a_call():
    operands = integer_operands(PLAIN)
    calls = [fusing(PLAIN, activation=name) for name in ("relu", "relu6")]

    def both(*operands):
        return [primitive.run(call, *operands, implementation="cpu") for call in calls]

    checks = jaxconv.DISABLED_SAFETY_CHECKS
    exported = jax.export.export(jax.jit(both), disabled_checks=checks)(*operands)
    assert re.findall(r"custom_call @jaxconv_cpu_(\w+)", exported.mlir_module()) == ["v1", "v2"]
    for got, call in zip(exported.call(*operands), calls, strict=True):
        assert_same(got, reference(call, *operands))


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
