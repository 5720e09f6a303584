"""Makes convolutions and their data, runs them, and holds the results against the reference."""

import dataclasses
import functools
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxconv import (
    ConvolutionParams,
    Operation,
    TilingScheme,
    _native,
    conv_general_dilated,
    explain,
)
from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import Fusion
from jaxconv._core.versions import targets
from jaxconv._primitives.primitive import run
from jaxconv._system.cards import CARDS
from jaxconv._tools.trials import example, fault_in, trials
from jaxconv._tuning.reference import error_bound, reference

DTYPES = ("bfloat16", "float16", "float32")
FLOAT32 = np.dtype("float32")

every_operation = pytest.mark.parametrize("operation", Operation, ids=lambda o: o.name.lower())
every_dtype = pytest.mark.parametrize("dtype", DTYPES)
needs_cuda_build = pytest.mark.skipif(not _native.has_cuda, reason="this build is CPU-only")
on_cuda_kernels = pytest.mark.parametrize("implementation", ["simulator", "cuda"], indirect=True)


def layer(x, kernel, outputs, dtype="float32", **geometry):
    """The forward convolution of an input of shape `x` to `outputs` channels."""
    params = ConvolutionParams(kernel, dimensionality=len(x) - 2, **geometry)
    w = (*params.kernel_size, x[-1] // params.groups, outputs)
    return Convolution.of(params, x, w, jnp.dtype(dtype))


def variant(convolution, operation, dtype):
    return convolution.with_operand_dtype(jnp.dtype(dtype)).with_operation(operation)


def fusing(convolution, **steps):
    """With these fields of its Fusion changed."""
    return convolution.replace(fusion=dataclasses.replace(convolution.fusion, **steps))


def number_of(*names):
    """A number that is the same in every process, to vary what is tested with."""
    return zlib.crc32(repr(names).encode())


def with_some_epilogue(convolution, number):
    """One of the epilogues that keep integers exact, or a float32 result, or neither."""
    options = [
        {},
        {"result_dtype": FLOAT32},
        {"fusion": Fusion(bias_dtype=FLOAT32, activation="relu")},
        {"fusion": Fusion(bias_dtype=convolution.lhs_dtype, residual=True)},
        {"fusion": Fusion(residual=True), "result_dtype": FLOAT32},
    ]
    if convolution.operation == Operation.BACKWARD_WEIGHT:
        del options[2:]
    return convolution.replace(**options[number % len(options)])


def integers(shape, dtype="float32", seed=0):
    """Their float32 sums are exact in any order, and none is zero, so one wrong tap shows."""
    values = np.array([-2, -1, 1, 2]).astype(jnp.dtype(dtype))
    return values[np.random.default_rng([seed, *shape]).integers(0, 4, shape)]


def integer_operands(convolution, seed=0):
    return [integers(t.shape, t.dtype, 4 * seed + i) for i, t in enumerate(convolution.operands)]


def random_operands(convolution, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(t.shape, np.float32).astype(t.dtype) for t in convolution.operands]


def poisoned(array):
    """With NaN and infinities where one image or group borders on the next."""
    array = array.copy()
    images = array.reshape(len(array), -1, array.shape[-1])
    images[0, -1, -1] = np.nan
    images[-1, 0, 0] = np.inf
    images[-1, images.shape[1] // 2, array.shape[-1] // 2] = -np.inf
    return array


def custom_calls(lowered):
    """The implementation of each of our calls in a lowered program, and "xla" for lax's."""
    found = re.findall(r"custom_call @(jaxconv\w+)|stablehlo\.convolution", lowered.as_text())
    return [targets().get(target, "xla") for target in found]


@functools.cache
def quick_compilation(implementation):
    """XLA's loops around our calls are tiny, and optimising them would take most of the time."""
    if implementation == "cuda":
        return {}
    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda x: x).lower(0).compile(options)
    except jax.errors.JaxRuntimeError:  # Not every release has the second.
        options.popitem()
    return options


def run_only(implementation, f, *args, calls=None):
    """`jit(f)(*args)` in NumPy. It fails unless `implementation` runs every convolution."""
    lowered = jax.jit(f).lower(*args)
    found = custom_calls(lowered)
    assert set(found) == ({implementation} if calls != 0 else set())
    assert calls is None or len(found) == calls
    return jax.tree.map(np.asarray, lowered.compile(quick_compilation(implementation))(*args))


def compute(convolution, operands, implementation, tiling=None):
    def f(*arrays):
        return run(convolution, *arrays, implementation=implementation, tiling=tiling)

    return run_only(implementation, f, *operands, calls=0 if convolution.is_empty else 1)


def assert_same(got, want, context=""):
    """Equal once `want` is rounded, NaN included."""
    got = np.asarray(got)
    assert got.shape == np.shape(want), context
    with np.errstate(over="ignore", invalid="ignore"):
        want = np.asarray(want).astype(got.dtype)
    if got.tobytes() == want.tobytes():
        return
    wide = np.complex128 if np.iscomplexobj(got) else np.float64
    np.testing.assert_array_equal(got.astype(wide), want.astype(wide), err_msg=str(context))


def assert_same_trees(got, want):
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert one.dtype == other.dtype
        assert_same(one, other)


def check_exact(convolution, implementation, tiling=None, *, poison=False, seed=0):
    operands = integer_operands(convolution, seed)
    if poison:
        operands[0] = poisoned(operands[0])
    got = compute(convolution, operands, implementation, tiling)
    assert got.dtype == convolution.result_dtype
    context = f"{convolution}, tiling={tiling}, poison={poison}"
    assert_same(got, reference(convolution, *operands), context)


def check_close(convolution, implementation, tiling=None, *, seed=0):
    operands = random_operands(convolution, seed)
    got = compute(convolution, operands, implementation, tiling).astype(np.float64)
    error = np.abs(got - reference(convolution, *operands))
    bound = error_bound(convolution, *operands, tf32=implementation != "cpu")
    assert (error <= bound).all(), f"{convolution}: {np.max(error / bound):.3g} times the bound"


def check_example(convolution, implementation, tiling):
    """As `jaxconv check` does it, which is quick for a large convolution too."""
    f = functools.partial(run, convolution, implementation=implementation, tiling=tiling)
    results = run_only(implementation, f, *example(convolution)[0])
    fault = fault_in(convolution, jax.tree.leaves(results))
    assert not fault, f"Arrays are not equal in {convolution}: {fault}"


@functools.cache
def simulated_trials():
    return trials("simulator")


def scheme_named(name, **changes):
    scheme = next(scheme for scheme in TilingScheme.compiled() if scheme.name == name)
    return dataclasses.replace(scheme, **changes)


def h100():
    return CARDS["h100"].device()


def best_plan(convolution, device, scheme="", split_k=0):
    return _native.cuda.plans(convolution.problem(), device, scheme, split_k)[0]


def counters_and_plan(simulator, convolution, scheme):
    """What the simulator counts in an exact, unsplit run on one cluster, and what was planned."""
    simulator.configure(multiprocessors=scheme.cluster)
    plan = best_plan(convolution, simulator.device(), scheme.name, split_k=1)
    simulator.reset_counters()
    check_exact(convolution, "simulator", dataclasses.replace(scheme, split_k=1))
    return simulator.counters(), plan


def general_reference(lhs, rhs, cotangent=None, **arguments):
    """lax.conv_general_dilated in float64, or with a cotangent its two gradients.

    It inserts the zeros of an input dilation, so it shares no rewriting with the drop-in.
    """
    rank = lhs.ndim - 2
    numbers = jax.lax.conv_dimension_numbers(lhs.shape, rhs.shape, arguments["dimension_numbers"])
    x_order, y_order = ((spec[0], *spec[2:], spec[1]) for spec in numbers[::2])
    w_order = (*numbers.rhs_spec[2:], *numbers.rhs_spec[1::-1])
    x, w = lhs.astype(np.float64).transpose(x_order), rhs.astype(np.float64).transpose(w_order)
    batch_groups = arguments.get("batch_group_count", 1)
    x = np.concatenate(np.split(x, batch_groups), -1)

    upsampling = arguments.get("lhs_dilation") or (1,) * rank
    sizes = [max(0, (n - 1) * step + 1) for n, step in zip(x.shape[1:-1], upsampling, strict=True)]
    given = (slice(None), *(slice(None, None, step) for step in upsampling))
    dilated = np.zeros((len(x), *sizes, x.shape[-1]))
    dilated[given] = x

    strides, padding = arguments["window_strides"], arguments["padding"]
    dilation = arguments.get("rhs_dilation") or (1,) * rank
    if isinstance(padding, str):
        window = [(k - 1) * d + 1 for k, d in zip(w.shape, dilation, strict=False)]
        padding = jax.lax.padtype_to_pads(sizes, window, strides, padding)
    groups = batch_groups * arguments.get("feature_group_count", 1)
    params = ConvolutionParams(w.shape[:-2], strides, dilation, padding, groups)
    forward = Convolution.of(params, dilated.shape, w.shape, np.float64)
    if cotangent is None:
        return reference(forward, dilated, w).transpose(np.argsort(y_order))

    dy = cotangent.transpose(y_order)
    dx = reference(forward.with_operation(Operation.BACKWARD_DATA), dy, w)[given]
    dw = reference(forward.with_operation(Operation.BACKWARD_WEIGHT), dilated, dy)
    dx = np.concatenate(np.split(dx, batch_groups, -1))
    return dx.transpose(np.argsort(x_order)), dw.transpose(np.argsort(w_order))


def check_drop_in(lhs_shape, rhs_shape, dtype, implementation, **arguments):
    """The drop-in and both its gradients are exact, and `implementation` runs all three."""
    lhs, rhs = integers(lhs_shape, dtype, 1), integers(rhs_shape, dtype, 2)
    want = general_reference(lhs, rhs, **arguments)
    cotangent = integers(want.shape, dtype, 3)

    def value_and_gradients(lhs, rhs, cotangent):
        y, pull_back = jax.vjp(
            lambda *both: conv_general_dilated(*both, **arguments, implementation=implementation),
            lhs,
            rhs,
        )
        return y, *pull_back(cotangent)

    calls = 3 if lhs.size and rhs.size and want.size else 0
    if all(set(arguments.get(steps) or [1]) != {1} for steps in ("lhs_dilation", "window_strides")):
        # As many calls as there are phases. If no tap meets an input there may be none.
        calls = len(explain(value_and_gradients, lhs, rhs, cotangent))
        assert calls or not want.any()
    got = run_only(implementation, value_and_gradients, lhs, rhs, cotangent, calls=calls)
    wanted = (want, *general_reference(lhs, rhs, cotangent, **arguments))
    for name, one, other in zip(("y", "dx", "dw"), got, wanted, strict=True):
        assert one.dtype == lhs.dtype
        assert_same(one, other, name)
