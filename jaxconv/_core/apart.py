"""Runs some of a call's steps in JAX, around a call that has the rest.

Steps come off in stages, the outermost first. That serves where a kernel lacks a step, where XLA
runs the convolution, and for the derivatives and batches that no fused call has.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._core import boundary, steps
from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import FLOAT32
from jaxconv._core.params import Operation, is_symbolic
from jaxconv._core.steps import Arrays
from jaxconv._core.tensors import widened

# Runs a call. It picks its operands from the arrays, and gives its results, all by name.
Run = Callable[[Convolution, Arrays], Arrays]


@dataclasses.dataclass(frozen=True)
class Stage:
    is_in: Callable[[Convolution], object]
    inner: Callable[[Convolution], Convolution]  # What is left. The largest, if several calls are.
    compute: Callable[[Run, Convolution, Convolution, Arrays], Arrays]
    tensors: str = ""  # The names of those that go with it.
    needs: tuple[str, ...] = ()  # The stages around it, which must come off too.


def _without(**defaults: object) -> Callable[[Convolution], Convolution]:
    return lambda whole: whole.with_steps(**defaults)


def _without_requantising(whole: Convolution) -> Convolution:
    return whole.with_steps(requantise=None).replace(result_dtype=FLOAT32)


def _requantise(run: Run, whole: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    residual = {"residual": steps.wide(arrays["residual"])} if whole.fusion.residual else {}
    results = run(inner, {**arrays, **residual})
    y, quantum, zero = results["result"], arrays["result_quantum"], arrays["result_zero_point"]
    result = steps.to_8_bits(y, quantum, zero, whole.result_dtype)
    return {**results, "kept_output": y, "result": result}


def _peak(run: Run, whole: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    assert whole.fusion.peak
    results = run(inner, arrays)
    y = results["result"].astype(whole.result_dtype)
    return {**results, "peak": steps.peak(whole.fusion.peak, y)}


def _statistics(run: Run, whole: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    assert whole.fusion.statistics
    results = run(inner, arrays)
    y = results["result"].astype(whole.result_dtype)
    return {**results, **steps.statistics(whole.fusion.statistics, y)}


def _gate(run: Run, whole: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    assert whole.fusion.prologue
    results = run(inner, arrays)
    return {**results, **steps.gate(whole.fusion.prologue, results["result"], arrays)}


def _has_tail(whole: Convolution) -> object:
    return whole.fusion.activation or whole.fusion.norm or whole.fusion.keeps_sums


def _without_tail(whole: Convolution) -> Convolution:
    fusion, dtype = whole.fusion, whole.result_dtype
    # A norm's model rounds here too, and wide sums would make ours the slower.
    if dtype == np.float16 if fusion.norm else fusion.is_smooth or fusion.residual_is_late:
        dtype = widened(dtype)
    # A fused residual must have the result's type.
    residual = fusion.residual and not fusion.residual_is_late and dtype == whole.result_dtype
    bare = {"keeps_sums": False, "norm": None, "epsilon": 0.0, "activation": None}
    return whole.with_fusion(fusion.replace(**bare, residual=residual), dtype)


def tail(
    run: Run,
    whole: Convolution,
    inner: Convolution,
    arrays: Arrays,
    mean: steps.Mean = steps.channel_mean,
) -> Arrays:
    fusion, results = whole.fusion, run(inner, arrays)
    z = results["result"]
    if fusion.residual and not (fusion.residual_is_late or inner.fusion.residual):
        z = steps.wide(z) + steps.wide(arrays["residual"])
    return {**results, "kept_sums": z, "result": steps.tail(fusion, z, arrays, mean)}


def _has_linear(whole: Convolution) -> object:
    return whole.fusion.scale or whole.fusion.bias_dtype is not None or whole.fusion.residual


def _without_linear(whole: Convolution) -> Convolution:
    bare = whole.fusion.replace(scale=None, bias_dtype=None, residual=False)
    return whole.with_fusion(bare, widened(whole.result_dtype))


def _linear(run: Run, whole: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    results = run(inner, arrays)
    return {**results, "result": steps.linear(whole.fusion, results["result"], arrays)}


def _cotangent(run: Run, whole: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    assert whole.fusion.cotangent
    place = whole.output.name
    found = steps.cotangent(whole.fusion.cotangent, arrays[place], arrays)
    return {**found, **run(inner, {**arrays, place: found["kept_cotangent"]})}


def _prologue(run: Run, whole: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    assert whole.fusion.prologue
    place = whole.fusion.input
    kept = steps.prologue(whole.fusion.prologue, arrays[place], arrays)
    return {"kept_input": kept, **run(inner, {**arrays, place: kept})}


def _one_tap(whole: Convolution, tap: int = 0) -> Convolution:
    """The call of one of the first axis's taps, for all positions."""
    params = whole.params
    (low, high), step, taps = params.padding[0], params.dilation[0], params.kernel_size[0]
    padding = ((low - tap * step, high - (taps - 1 - tap) * step), *params.padding[1:])
    params = dataclasses.replace(params, kernel_size=(1, *params.kernel_size[1:]), padding=padding)
    one = whole.replace(params=params, w_shape=(1, *whole.w_shape[1:]))
    frames = whole.fusion.state_frames and boundary.reach(one)[0][0]
    steps_left = one.fusion.replace(segments=False, state_frames=frames)
    return one.with_fusion(steps_left, widened(one.result_dtype))


def _segments(run: Run, whole: Convolution, _: Convolution, arrays: Arrays) -> Arrays:
    """A call for each tap. Its output is dropped where the tap reaches another segment."""
    segments, place = arrays["segments"], whole.output.name
    parts = []
    for tap in range(whole.params.kernel_size[0]):
        one = _one_tap(whole, tap)
        shift = one.params.padding[0][0] * (1 if whole.input.like == "x" else -1)
        # The state is part of segment zero.
        joined = lax.pad(segments, np.float32(0), [(0, 0, 0), (shift, -shift, 0)]) == segments
        mask = lax.broadcast_in_dim(joined, whole.output.shape, (0, 1))
        own = dict(arrays)
        if whole.operation != Operation.BACKWARD_WEIGHT:
            own["rhs"] = arrays["rhs"][tap : tap + 1]
        if one.fusion.state_frames:
            own["state"] = arrays["state"][:, -one.fusion.state_frames :]
        if place != "result":
            own[place] = jnp.where(mask, arrays[place], 0)
        part = run(one, own)["result"]
        parts.append(jnp.where(mask, part, 0) if place == "result" else part)
    if whole.operation == Operation.BACKWARD_WEIGHT:
        return {"result": jnp.concatenate(parts)}
    return {"result": functools.reduce(lax.add, map(steps.wide, parts))}


def _without_padding(whole: Convolution) -> Convolution:
    ranges = boundary.whole(whole, boundary.margins(whole))
    ranges[0] = (ranges[0][0] - whole.fusion.state_frames, ranges[0][1])
    return boundary.over(whole, ranges).with_steps(pad_modes=(), state_frames=0)


def _padding(run: Run, whole: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    fusion, source = whole.fusion, arrays[whole.fusion.input]
    if fusion.state_frames:
        source = jnp.concatenate([arrays["state"], source], 1)
    if fusion.pad_modes:
        source = boundary.extended(source, fusion.pad_modes, boundary.margins(whole))
    return run(inner, {**arrays, fusion.input: source})


def _folded(array: jax.Array, whole: Convolution, widths: boundary.Pairs) -> jax.Array:
    """Adds the gradient of each margin to the positions that it repeats."""
    image = [n - sum(pair) for n, pair in zip(array.shape[1:-1], widths, strict=True)]
    inside = jax.ShapeDtypeStruct((array.shape[0], *image, array.shape[-1]), array.dtype)
    extend = functools.partial(boundary.extended, modes=whole.fusion.pad_modes, widths=widths)
    return steps.transposed(extend, array, inside)[0]


def _fold(run: Run, whole: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    results = run(inner, arrays)
    return {**results, "result": _folded(results["result"], whole, boundary.margins(whole))}


def _without_margins(whole: Convolution) -> Convolution:
    back = whole.fusion.cotangent
    return whole.with_steps(pad_modes=(), cotangent=back and dataclasses.replace(back, keeps=True))


def _margins(run: Run, whole: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    """Like `_fold`, with a small call for each margin and no padded array."""
    results = run(inner, arrays)
    dx, factors = results["result"], {**arrays, "lhs": results.get("kept_cotangent", arrays["lhs"])}
    widths = list(boundary.margins(whole))
    for axis, (low, high) in enumerate(list(widths)):
        widths[axis] = (0, 0)  # The corners go with the first axis that has them.
        size, mode = dx.shape[1 + axis], whole.fusion.pad_modes[axis]
        for begin, end in ((-low, 0), (size, size + high)):
            if begin == end:
                continue
            ranges = boundary.whole(whole, tuple(widths))
            ranges[axis] = (begin, end)
            margin = run(boundary.over(whole, ranges).unfused(), factors)["result"]
            sources = boundary.repeated(np.arange(begin, end), size, mode)
            dx = _added(dx, _folded(margin, whole, tuple(widths)), sources, 1 + axis)
    return {**results, "result": dx}


def _added(array: jax.Array, update: jax.Array, places: np.ndarray, axis: int) -> jax.Array:
    """In a form that XLA runs in place."""
    first, last = int(places.min()), int(places.max())
    part = lax.slice_in_dim(array, first, last + 1, axis=axis)
    part = part.at[(slice(None),) * axis + (places - first,)].add(update.astype(array.dtype))
    return lax.dynamic_update_slice_in_dim(array, part, first, axis)


def _without_quantising(whole: Convolution) -> Convolution:
    return whole.with_steps(input_quantum=None).replace(lhs_dtype=whole.rhs_dtype)


def _quantise(run: Run, whole: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    zero_point = arrays["input_zero_point"] if whole.fusion.input_zero_point else None
    lhs = steps.to_8_bits(arrays["lhs"], arrays["input_quantum"], zero_point, inner.lhs_dtype)
    return run(inner, {**arrays, "lhs": lhs})


def _without_zero_point(whole: Convolution) -> Convolution:
    """Its two sums may all but cancel, so they are exact where they can be."""
    dtype = np.dtype(np.int32) if whole.fits_int32 else widened(whole.result_dtype)
    return whole.with_steps(input_zero_point=False).replace(result_dtype=dtype, may_be_cast=False)


def _zero_point(run: Run, _: Convolution, inner: Convolution, arrays: Arrays) -> Arrays:
    """Takes off what one image of zero points sums to."""
    one = inner.with_shapes(
        {like: (1, *inner.shapes[like][1:]) for like in "xy"} | {"w": inner.w_shape}
    )
    zeros = jnp.broadcast_to(arrays["input_zero_point"].astype(one.lhs_dtype), one.input.shape)
    return {"result": run(inner, arrays)["result"] - run(one, {**arrays, "lhs": zeros})["result"]}


def _is_to_input(whole: Convolution) -> bool:
    return whole.fusion.input == "result"


# The outermost first. "margins" is another way to do "fold".
_AFFINE = "input_scale input_shift input_residual"
_OF_OUTPUT = ("requantise", "peak", "statistics")
STAGES = {
    "requantise": Stage(
        lambda c: c.fusion.requantise,
        _without_requantising,
        _requantise,
        "result_quantum result_zero_point kept_output",
    ),
    "peak": Stage(lambda c: c.fusion.peak, _without(peak=None), _peak, "peak", _OF_OUTPUT[:1]),
    "statistics": Stage(
        lambda c: c.fusion.statistics,
        _without(statistics=None),
        _statistics,
        "mean variance",
        _OF_OUTPUT[:1],
    ),
    "gate": Stage(
        lambda c: _is_to_input(c) and c.fusion.prologue,
        _without(prologue=None),
        _gate,
        f"input {_AFFINE} residual_gradient scale_gradient shift_gradient",
    ),
    "tail": Stage(_has_tail, _without_tail, tail, "norm_scale norm_bias kept_sums", _OF_OUTPUT),
    "linear": Stage(
        _has_linear, _without_linear, _linear, "scale bias residual", (*_OF_OUTPUT, "gate", "tail")
    ),
    "cotangent": Stage(
        lambda c: c.fusion.cotangent,
        _without(cotangent=None),
        _cotangent,
        "saved output_scale output_shift kept_cotangent bias_gradient",
    ),
    "prologue": Stage(
        lambda c: not _is_to_input(c) and c.fusion.prologue,
        _without(prologue=None),
        _prologue,
        f"{_AFFINE} kept_input",
    ),
    "segments": Stage(
        lambda c: c.fusion.segments,
        _one_tap,
        _segments,
        "segments",
        (*_OF_OUTPUT, "gate", "tail", "linear", "cotangent", "prologue"),
    ),
    "padding": Stage(
        lambda c: not _is_to_input(c) and (c.fusion.pad_modes or c.fusion.state_frames),
        _without_padding,
        _padding,
        "state",
        ("prologue", "segments"),
    ),
    "fold": Stage(
        lambda c: _is_to_input(c) and c.fusion.pad_modes,
        _without_padding,
        _fold,
        needs=("gate", "linear", "segments"),
    ),
    "margins": Stage(
        lambda c: _is_to_input(c) and c.fusion.pad_modes and not is_symbolic(c.shapes),
        _without_margins,
        _margins,
        needs=("gate", "segments"),
    ),
    "quantise": Stage(
        lambda c: c.fusion.input_quantum,
        _without_quantising,
        _quantise,
        "input_quantum",
        ("prologue", "padding"),
    ),
    "zero_point": Stage(
        lambda c: c.fusion.input_zero_point,
        _without_zero_point,
        _zero_point,
        "input_zero_point",
        (*_OF_OUTPUT, "tail", "linear", "segments", "padding", "quantise"),
    ),
}


def stages_of(convolution: Convolution, wanted: Collection[str] = STAGES) -> tuple[str, ...]:
    """Those of the `wanted` stages that it has, with all that must come off before them."""
    found = {name for name in wanted if STAGES[name].is_in(convolution)}
    for name in reversed(STAGES):
        if name in found:
            found |= {other for other in STAGES[name].needs if STAGES[other].is_in(convolution)}
    if "fold" in found:
        found.discard("margins")
    return tuple(name for name in STAGES if name in found)


def choices(convolution: Convolution) -> Iterator[tuple[str, ...]]:
    """Every set of stages that can come off."""
    own = [name for name, stage in STAGES.items() if stage.is_in(convolution)]
    sets = (itertools.combinations(own, count) for count in range(len(own) + 1))
    return iter(dict.fromkeys(stages_of(convolution, some) for some in itertools.chain(*sets)))


def remainder(convolution: Convolution, stages: Collection[str]) -> Convolution:
    for name in stages:
        if STAGES[name].is_in(convolution):
            convolution = STAGES[name].inner(convolution)
    return convolution


def compute(run: Run, stages: tuple[str, ...], whole: Convolution, arrays: Arrays) -> Arrays:
    """The call's results, with these of its `stages_of` in JAX."""
    if not stages:
        return run(whole, arrays)
    stage, inside = STAGES[stages[0]], functools.partial(compute, run, stages[1:])
    if not stage.is_in(whole):  # An outer stage has taken its steps along.
        return inside(whole, arrays)
    results = stage.compute(inside, whole, stage.inner(whole), arrays)
    return {t.name: results[t.name].astype(t.dtype) for t in whole.result_tensors}


def by_name(bind: Callable[..., Any]) -> Run:
    """From `bind(convolution, *operands)`, which gives the one result or a sequence of them."""

    def run(convolution: Convolution, arrays: Arrays) -> Arrays:
        results = bind(convolution, *(arrays[t.name] for t in convolution.operand_tensors))
        names = [tensor.name for tensor in convolution.result_tensors]
        return dict(zip(names, jax.tree.leaves(results), strict=True))

    return run


def around(
    bind: Callable[..., Any], stages: tuple[str, ...], whole: Convolution, *operands: jax.Array
) -> list[jax.Array]:
    """`compute`, with operands and results in their order."""
    results = compute(by_name(bind), stages, whole, whole.named(operands))
    return [results[tensor.name] for tensor in whole.result_tensors]


def words_of(whole: Convolution, stages: tuple[str, ...]) -> str:
    """The steps that these stages take off the call, as `explain` names them."""
    fused = remainder(whole, stages).fusion.words()
    return " ".join(word for word in whole.fusion.words() if word not in fused)
