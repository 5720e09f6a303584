"""The convolutions that `jaxconv check` runs, and their right results."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxconv import _native
from jaxconv._core import boundary
from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import Cotangent, Fusion, Prologue
from jaxconv._core.params import ConvolutionParams, Operation
from jaxconv._core.schemes import families
from jaxconv._selection.precision import any_scheme
from jaxconv._selection.support import KERNEL_DTYPES
from jaxconv._tools.float32_trials import with_highest_precision, with_low_limbs
from jaxconv._tuning.candidates import Candidate
from jaxconv._tuning.quantised_trials import (
    Shape,
    quantised_layers,
    quantised_layers_to_repeat,
    quantised_operands,
)
from jaxconv._tuning.reference import references

Trial = tuple[Convolution, Candidate]

# From a block's third tile on, it has reused each of its stages, and passed the turn both ways.
SEVERAL_TILES = 3
_DISTINCT = 7  # So many images or groups make up a large example.

# x, w and the geometry. Most sizes are ragged, and between them these reach every kernel.
_SHAPES: tuple[Shape, ...] = (
    ((2, 19, 21, 64), (3, 3, 64, 64), {"padding": 1}),
    ((3, 32, 16, 72), (3, 3, 72, 40), {"padding": 1}),
    ((3, 9, 11, 136), (3, 3, 136, 200), {"padding": 1, "stride": 2}),
    ((1, 5, 9, 10, 32), (3, 3, 3, 32, 32), {"padding": ((2, 0), 1, 1)}),
    ((2, 300, 80), (5, 80, 96), {"padding": 3, "dilation": 2}),
    ((2, 23, 25, 3), (7, 7, 3, 20), {"padding": 3, "stride": 2}),
    ((2, 13, 14, 32), (3, 3, 4, 32), {"padding": 1, "groups": 8}),
    ((10, 91, 96), (20, 48, 96), {"padding": 2, "groups": 2}),
    ((2, 17, 18, 40), (7, 7, 1, 40), {"padding": 3, "groups": 40}),
    ((2, 17, 18, 40), (3, 3, 1, 40), {"padding": 1, "stride": 2, "groups": 40}),
    ((2, 70, 72), (4, 1, 72), {"padding": ((3, 0),), "groups": 72}),
    ((3, 10, 12, 48), (3, 3, 48, 32), {"padding": 1, "stride": 2}),  # Phases of one size.
    ((3, 9, 11, 72), (1, 1, 72, 136), {}),
    ((3, 10, 12, 72), (4, 4, 72, 16), {"padding": 1, "stride": 2}),
    # Some tiles see the image with their last column alone, and others with their first.
    ((1, 8, 32, 8), (3, 3, 8, 8), {"padding": (1, 23), "dilation": (1, 23)}),
    ((2, 9, 16, 12), (3, 3, 3, 96), {"padding": 1, "stride": 2, "groups": 4}),
    ((2, 9, 11, 76), (3, 3, 2, 76), {"padding": 1, "groups": 38}),
    ((2, 7, 8, 72), (3, 3, 24, 9), {"padding": 1, "groups": 3}),
)

# Each kernel takes the first of these that it can, repeated until every block has several tiles.
# They have few channels, so that this stays small on a large GPU.
_SHAPES_TO_REPEAT: tuple[Shape, ...] = (
    ((3, 15, 17, 24), (1, 3, 24, 40), {"padding": (0, 1), "stride": 2}),  # Two phases lack taps.
    # In 3D no tile takes several images, so fewer fill the GPU.
    ((2, 2, 7, 10, 3), (1, 3, 3, 3, 24), {"padding": (0, 1, 1)}),
    ((2, 2, 7, 10, 24), (1, 3, 3, 24, 3), {"padding": (0, 1, 1)}),
    ((3, 16, 8, 16), (3, 3, 16, 24), {"padding": 1}),
    ((8, 38, 16), (12, 16, 24), {"padding": ((11, 0),)}),
    ((2, 13, 14, 16), (3, 3, 4, 16), {"padding": 1, "groups": 4}),
    ((2, 17, 18, 24), (3, 3, 1, 24), {"padding": 1, "groups": 24}),
    ((2, 17, 18, 24), (3, 3, 1, 24), {"padding": 1, "stride": 2, "groups": 24}),
    ((2, 13, 12, 24), (7, 7, 1, 24), {"padding": 3, "groups": 24}),
    ((2, 150, 24), (4, 1, 24), {"padding": ((3, 0),), "groups": 24}),
)

# For the further steps. In the second, each image fills whole tiles.
_SHAPES_FOR_STEPS: tuple[Shape, ...] = (
    ((3, 9, 11, 72), (1, 1, 72, 56), {}),
    ((2, 32, 8, 40), (3, 3, 40, 56), {"padding": 1}),
    ((2, 2, 9, 10, 32), (3, 3, 3, 32, 24), {"padding": ((2, 0), 1, 1)}),
    ((2, 70, 72), (4, 1, 72), {"padding": ((3, 0),), "groups": 72}),
    ((2, 13, 14, 24), (3, 3, 1, 24), {"padding": 1, "groups": 24}),
    ((2, 13, 14, 3), (3, 3, 3, 24), {"padding": 1}),
)

# Fields of Fusion, for each of a layer's calls. Only norms and statistics round small integers.
_AFFINE = Prologue(affine="batch", activation="relu")
_VALUE_STEPS: tuple[dict[str, Any], ...] = (
    {"prologue": _AFFINE, "residual": True, "statistics": "batch"},
    {"prologue": Prologue(affine="image", activation="relu"), "statistics": "image"},
    {"prologue": Prologue(affine="batch", residual=True, activation="relu", keeps=True)},
    {"prologue": Prologue(activation="relu", keeps=True), "norm": "layer", "epsilon": 1e-3},
    {"state_frames": 1, "residual": True, "keeps_sums": True, "norm": "rms", "epsilon": 1e-3},
    {"state_frames": 1, "segments": True},
    {"scale": "batch", "activation": "relu6", "residual": True, "residual_is_late": True},
    {"pad_modes": ("reflect", "wrap", "edge")},
)
_INPUT_GRADIENT_STEPS: tuple[dict[str, Any], ...] = (
    {
        "cotangent": Cotangent(affine="batch", activation="relu", keeps=True, sums=True),
        "prologue": Prologue(affine="batch", residual=True, activation="relu", sums=True),
        "residual": True,
    },
    {"prologue": Prologue(affine="image", activation="relu", sums=True)},
    {"cotangent": Cotangent(activation="relu", keeps=True, sums=True)},
)
_WEIGHT_GRADIENT_STEPS: tuple[dict[str, Any], ...] = (
    {"prologue": _AFFINE},
    {"prologue": Prologue(affine="image", activation="relu")},
    {"state_frames": 1, "segments": True},
)


def _variants(shape: Shape) -> Iterator[Convolution]:
    x, w, geometry = shape
    for dtype, operation in itertools.product(KERNEL_DTYPES, Operation):
        params = ConvolutionParams(w[:-2], **geometry, operation=operation)
        yield Convolution.of(params, x, w, dtype)


def fused(convolution: Convolution) -> Convolution:
    """With every step that can be fused, if the operation takes any."""
    if convolution.operation == Operation.BACKWARD_WEIGHT:
        return convolution
    return convolution.replace(fusion=Fusion.of_every_step(convolution.lhs_dtype))


def with_further_steps(convolution: Convolution) -> Iterator[Convolution]:
    """With steps that only some kernels have. Backward-data is a gradient, and then a layer too."""
    listed = {
        Operation.FORWARD: _VALUE_STEPS,
        Operation.BACKWARD_DATA: (
            *({**steps, "input": "result"} for steps in _INPUT_GRADIENT_STEPS),
            _VALUE_STEPS[0],
        ),
        Operation.BACKWARD_WEIGHT: _WEIGHT_GRADIENT_STEPS,
    }
    plain = convolution.unfused()
    for steps in map(dict, listed[convolution.operation]):
        if "state_frames" in steps:
            steps["state_frames"] = boundary.reach(plain)[0][0]
        if "pad_modes" in steps:
            steps["pad_modes"] = steps["pad_modes"][: plain.params.dimensionality]
        yield plain.with_steps(**steps)


def _with_further_steps(shapes: Sequence[Shape]) -> Iterator[Convolution]:
    for convolution in itertools.chain(*map(_variants, shapes)):
        if convolution.lhs_dtype.name == "bfloat16":
            yield from with_further_steps(convolution)


def _needs_steps(plan: dict[str, Any]) -> bool:
    return any(family.needs_steps for family in families() if family.name == plan["family"])


def _has_common_steps(convolution: Convolution) -> bool:
    """Whether every kernel of its type has them. They treat each image by itself."""
    return convolution.fusion.is_basic or convolution.is_quantised


def _convolutions() -> Iterator[Convolution]:
    for index, shape in enumerate(_SHAPES):
        yield from map(fused, _variants(shape)) if index % 2 else _variants(shape)


def _plans(convolution: Convolution, device: Any, scheme: str = "", split_k: int = 0) -> list[Any]:
    try:
        asked = scheme or any_scheme(convolution)
        return _native.cuda.plans(convolution.problem(), device, asked, split_k)
    except ValueError:
        return []


def _resized(convolution: Convolution, batch: int, groups: int) -> Convolution:
    (_, *x, inputs), (*w, outputs), (_, *y, _) = convolution.shapes.values()
    inputs, outputs = (n // convolution.params.groups * groups for n in (inputs, outputs))
    shapes = {"x": (batch, *x, inputs), "w": (*w, outputs), "y": (batch, *y, outputs)}
    return convolution.with_shapes(shapes)


def with_several_tiles(
    convolution: Convolution, device: Any, scheme: str
) -> tuple[Convolution, dict[str, Any]]:
    """Repeated until a block has several tiles, if this kernel's blocks stay; and its plan."""
    while True:
        plan = _native.cuda.plans(convolution.problem(), device, scheme, 1)[0]
        if not 0 < plan["tiles_per_block"] < SEVERAL_TILES:
            return convolution, plan
        batch, groups = convolution.x_shape[0], convolution.params.groups
        # These kernels' tiles are parts of w, and all others' are pixels.
        if convolution.operation == Operation.BACKWARD_WEIGHT and scheme.startswith("hopper"):
            convolution = _resized(convolution, batch, 2 * groups)
        else:
            convolution = _resized(convolution, 2 * batch, groups)


def _busy_trials(implementation: str, device: Any) -> list[Trial]:
    """Each kernel in each of its operations, fused, and with several tiles for a block."""
    found: dict[Convolution, list[Trial]] = {}  # Trials that share an example follow each other.
    covered: set[tuple[Any, ...]] = set()
    basic = with_highest_precision(map(fused, itertools.chain(*map(_variants, _SHAPES_TO_REPEAT))))
    for convolution in (
        *basic,
        *_with_further_steps(_SHAPES_TO_REPEAT),
        *quantised_layers_to_repeat(),
    ):
        for plan in _plans(convolution, device, split_k=1):
            if not (_has_common_steps(convolution) or _needs_steps(plan)):
                continue
            uses = {
                (plan["symbol"], convolution.operation),
                (plan["family"], convolution.operation, convolution.dtypes),
            }
            if not uses <= covered:
                covered |= uses
                large, plan = with_several_tiles(convolution, device, plan["scheme"])
                found.setdefault(large, []).append((large, Candidate(implementation, plan)))
    return list(itertools.chain(*found.values()))


def _ragged_trials(implementation: str, device: Any) -> Iterator[Trial]:
    """Each shape by default and in each family; each kernel in each type, split and whole."""
    covered: set[tuple[Any, ...]] = set()
    for convolution in (*with_highest_precision(_convolutions()), *quantised_layers()):
        plans = _plans(convolution, device) + _plans(convolution, device, split_k=2)
        for rank, plan in enumerate(plans):
            uses = {
                (plan["symbol"], convolution.operation, convolution.dtypes, plan["split_k"] > 1),
                (plan["family"], convolution.params, convolution.x_shape),
            }
            if rank == 0 or not uses <= covered:
                yield convolution, Candidate(implementation, plan)
            covered |= uses


def _step_trials(implementation: str, device: Any) -> Iterator[Trial]:
    """Each set of further steps in each family that has them, and in each kernel made for them."""
    covered: set[tuple[Any, ...]] = set()
    for convolution in _with_further_steps(_SHAPES_FOR_STEPS):
        for plan in _plans(convolution, device):
            kernel = plan["symbol" if _needs_steps(plan) else "family"]
            use = (kernel, convolution.operation, *convolution.fusion.words())
            if use not in covered:
                covered.add(use)
                yield convolution, Candidate(implementation, plan)


def trials(implementation: str) -> list[Trial]:
    """What to run. The simulator is left with two multiprocessors: filling more takes too long."""
    if implementation == "cpu":
        further = _with_further_steps(_SHAPES_FOR_STEPS[1:4:2])
        every = (*_convolutions(), *further, *quantised_layers(["int8"]))
        return [(convolution, Candidate("cpu")) for convolution in every]
    if implementation == "cuda":
        device = _native.cuda.local_device()
    else:
        _native.simulator.configure(_native.simulator.device().architecture, multiprocessors=2)
        device = _native.simulator.device()
    kinds = (_ragged_trials, _step_trials, _busy_trials)
    return [trial for kind in kinds for trial in kind(implementation, device)]


def _repeated(array: np.ndarray, picks: np.ndarray, axis: int) -> np.ndarray:
    """Cuts the first or the last axis into _DISTINCT runs, and lines up those picked."""
    if axis == 0:
        return array[picks]
    runs = array.reshape(*array.shape[:-1], _DISTINCT, -1)
    return runs.take(picks, -2).reshape(*array.shape[:-1], -1)


@functools.lru_cache(maxsize=1)
def example(convolution: Convolution) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Operands and results. Small integers sum exactly in any order, so one wrong tap shows."""
    generator = np.random.default_rng(0)
    batch, groups = convolution.x_shape[0], convolution.params.groups
    # A large one is drawn from a few images or groups, so that its reference stays cheap.
    to_weights = convolution.operation == Operation.BACKWARD_WEIGHT
    count, axis = (groups, -1) if to_weights else (batch, 0)
    if count > 2 * _DISTINCT and _has_common_steps(convolution):
        few = (batch, _DISTINCT) if to_weights else (_DISTINCT, groups)
        operands, wanted = example(_resized(convolution, *few))
        repeat = functools.partial(
            _repeated, picks=generator.integers(0, _DISTINCT, count), axis=axis
        )
        pairs = zip(operands, convolution.operands, strict=True)
        return [a if a.shape == t.shape else repeat(a) for a, t in pairs], list(map(repeat, wanted))
    operands = (
        quantised_operands(convolution)
        if convolution.is_quantised
        else _small_integers(convolution)
    )
    results = references(convolution, *operands)
    return operands, [results[t.name].astype(t.dtype) for t in convolution.result_tensors]


def _small_integers(convolution: Convolution) -> list[np.ndarray]:
    generator, operands = np.random.default_rng(0), []
    for tensor in convolution.operand_tensors:
        values = generator.integers(-2, 3, tensor.shape)
        if tensor.name == "segments":  # They count up from zero.
            values = np.cumsum((values == 0) & (np.arange(tensor.shape[1]) > 0), 1)
        operands.append(values.astype(tensor.dtype))
    if lax.Precision.HIGHEST in convolution.precision:
        operands = with_low_limbs(convolution, operands)
    return operands


def fault_in(convolution: Convolution, results: Sequence[np.ndarray]) -> str | None:
    """What is wrong with these results of the example, if anything."""
    wanted = example(convolution)[1]
    for tensor, got, want in zip(convolution.result_tensors, results, wanted, strict=True):
        is_right = got == want
        if tensor.name in ("mean", "variance"):
            is_right = np.isclose(got, want, 2**-16, 2**-16)
        elif tensor.name == "result" and convolution.fusion.norm:  # It may round the other way.
            is_right = np.isclose(got.astype(float), want.astype(float), 2**-7, 2**-16)
        if wrong := np.argwhere(~is_right).tolist():
            first, of = tuple(wrong[0]), f" of {tensor.name}" * (tensor.name != "result")
            return (
                f"{len(wrong)} of {want.size} values{of} are wrong, from {first} to "
                f"{tuple(wrong[-1])}; the first is {got[first]}, not {want[first]}"
            )
    return None
