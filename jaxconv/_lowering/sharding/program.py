"""What each device runs: its call, with the collectives and the steps that they hold apart."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core import apart, steps
from jaxconv._core.convolution import Convolution
from jaxconv._core.steps import Arrays
from jaxconv._core.tensors import Tensor
from jaxconv._lowering.sharding import windows
from jaxconv._lowering.sharding.partition import Partition, cuttable_axes


def compute(bind: Callable[..., Any], partition: Partition, *shards: jax.Array) -> list[jax.Array]:
    """The shards of the results, from those of the operands. `bind` runs one device's call."""
    whole, stages = partition.whole, partition.stages
    call, arrays, result = whole, whole.named(shards), whole.main_tensors[2]
    if "statistics" in stages:
        call = call.with_steps(statistics=None)
    if "peak" in stages:
        call = call.with_steps(peak=None)
        if last := call.fusion.requantise:
            call = call.with_steps(requantise=dataclasses.replace(last, keeps=True))
    if "cotangent" in stages and (back := call.fusion.cotangent):
        call = call.with_steps(cotangent=dataclasses.replace(back, keeps=True))

    run: apart.Run = functools.partial(_multiply, partition, apart.by_name(bind))
    for stage in reversed(apart.stages_of(call, stages)):
        run = functools.partial(_stage, partition, stage, run)
    results = run(call, arrays)
    results = {**results, "result": results["result"].astype(result.dtype)}
    results |= _totals(partition, results)
    return [results[tensor.name].astype(tensor.dtype) for tensor in whole.result_tensors]


def _stage(
    partition: Partition, stage: str, run: apart.Run, call: Convolution, arrays: Arrays
) -> Arrays:
    """Runs it on the shards. A norm and a gate add up along axes that may be cut."""
    result = call.main_tensors[2]
    if stage == "tail":
        mean = functools.partial(_mean, partition, result, axes=result.axes[-1:])
        return apart.tail(run, call, apart.remainder(call, [stage]), arrays, mean)
    if stage != "gate":
        return apart.compute(run, (stage,), call, arrays)
    clean = functools.partial(_clean, partition, result)
    inputs = {name: clean(a) for name, a in arrays.items() if name in ("input", "input_residual")}
    results = run(apart.remainder(call, [stage]), arrays)
    results = {**results, "result": clean(results["result"])}
    return apart.compute(lambda *_: results, (stage,), call, {**arrays, **inputs})


def _multiply(partition: Partition, run: apart.Run, call: Convolution, held: Arrays) -> Arrays:
    """Moves the operands to where they are multiplied, and the result to where it is held."""
    arrays = _with_zero_at(partition, call, held, lax.sub)
    for tensor in reversed(call.operand_tensors):  # The state, before the input that takes it in.
        has_state = call.fusion.state_frames and tensor.name == call.fusion.input
        state = arrays["state"] if has_state else None
        arrays[tensor.name] = _fetched(partition, tensor, arrays[tensor.name], state)
    results = run(partition.local(call), _with_zero_at(partition, call, arrays, lax.add))

    # XLA would fuse the reshape of the call's result into its user, which then cannot be in place.
    sums = lax.optimization_barrier(results["result"])
    return {**results, "result": _delivered(partition, call.main_tensors[2], sums)}


def _with_zero_at(
    partition: Partition, call: Convolution, arrays: Arrays, move: Callable[..., jax.Array]
) -> dict[str, jax.Array]:
    """A window is filled with zeros, where the kernel needs the zero point. int8 wraps, so that
    can be taken off before and added afterwards."""
    arrays = dict(arrays)
    if call.fusion.input_zero_point and partition.windows[call.input.like]:
        for name in ("lhs", "state")[: 1 + bool(call.fusion.state_frames)]:
            arrays[name] = move(
                arrays[name], steps.spread(arrays["input_zero_point"], arrays[name])
            )
    return arrays


def _delivered(partition: Partition, result: Tensor, sums: jax.Array) -> jax.Array:
    grid, further, summed = partition.grid(), partition.further(result.like), partition.summed
    for axis, window in partition.windows[result.like].items():
        sums = windows.put_back(grid, window, sums, axis)
    for axis, cut in further.items():
        if cut in summed:
            sums = grid.sum_shard(sums, cut, axis)
    sums = grid.sum(sums, [cut for cut in summed if cut not in further.values()])
    for axis, cut in further.items():
        if cut not in summed:
            size = sums.shape[axis]
            sums = lax.dynamic_slice_in_dim(sums, cut.start(size), cut.length(size), axis)
    for axis, other in partition.traded(result.like).items():
        sums = partition.grid(result).trade(sums, partition.held(result)[axis], other, axis)
    return sums


def _fetched(
    partition: Partition, tensor: Tensor, array: jax.Array, state: jax.Array | None
) -> jax.Array:
    further, own = partition.further(tensor.like), partition.windows[tensor.like]
    if tensor.name == "segments" and 1 in partition.stretches:
        # It covers the halo, whichever tensor has that. The kernels rely on its never falling.
        halo = getattr(partition.stretches[1], partition.haloed.like)
        own = own | {1: dataclasses.replace(halo, mode="edge", margins=(halo.length, halo.length))}
    for axis, other in partition.traded(tensor.like).items():
        array = partition.grid(tensor).trade(array, partition.held(tensor)[axis], axis, other)
    axes = cuttable_axes(tensor).items()
    for index, axis in axes:
        if axis in further:
            array = partition.grid(tensor).gather(array, further[axis], index)
    for index, axis in reversed(axes):
        if axis in own:
            before = state if axis == 1 else None
            array = windows.fetch(partition.grid(), own[axis], array, index, before)
    return array


def _totals(partition: Partition, results: Arrays) -> Arrays:
    """The results that are taken over pixels, over those of all devices."""
    whole, found = partition.whole, {}
    sides = {tensor.like: tensor for tensor in whole.main_tensors}
    for tensor in whole.result_tensors:
        side = sides[tensor.like]
        axes = [axis for axis in side.axes if axis not in tensor.axes]
        if tensor.name == "bias_gradient" and "cotangent" in partition.stages:
            found[tensor.name] = _sum(partition, side, results["kept_cotangent"], axes)
        elif tensor.name.endswith("_gradient"):
            found[tensor.name] = _across(partition, side, results[tensor.name], axes)
        elif tensor.name == "mean":
            found |= _statistics(partition, side, results, axes)
        elif tensor.name == "peak":
            found["peak"] = _peak(partition, side, results, axes)
    return found


def _peak(partition: Partition, y: Tensor, results: Arrays, axes: Sequence[int]) -> jax.Array:
    if "peak" in partition.stages:
        output = results["kept_output" if partition.whole.fusion.requantise else "result"]
        own = steps.peak("batch" if 0 in axes else "image", _clean(partition, y, output))
    else:
        own = results["peak"]
    cuts = [cut for axis, cut in partition.held(y).items() if axis in axes]
    # As integers, magnitudes keep their order and NaN is the largest on every backend.
    bits = lax.bitcast_convert_type(jnp.abs(own), jnp.int32)
    return lax.bitcast_convert_type(partition.grid(y).max(bits, cuts), own.dtype)


def _statistics(partition: Partition, y: Tensor, results: Arrays, axes: Sequence[int]) -> Arrays:
    if "statistics" in partition.stages:
        values = steps.wide(results["result"])
        mean = _mean(partition, y, values, axes)
        squares = jnp.square(values - steps.spread(mean, values))
        return {"mean": mean, "variance": _mean(partition, y, squares, axes)}
    # The variance of equal parts is the mean of theirs, plus the variance of their means.
    count = math.prod(cut.count for axis, cut in partition.held(y).items() if axis in axes)
    if count == 1:
        return {}
    mean = _across(partition, y, results["mean"], axes) / count
    squares = results["variance"] + jnp.square(results["mean"] - mean)
    return {"mean": mean, "variance": _across(partition, y, squares, axes) / count}


def _mean(partition: Partition, tensor: Tensor, array: jax.Array, axes: Sequence[int]) -> jax.Array:
    return _sum(partition, tensor, array, axes) / math.prod(tensor.shape[axis] for axis in axes)


def _sum(partition: Partition, tensor: Tensor, array: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Over these axes of an array that is held as `tensor` is."""
    own = steps.wide(_clean(partition, tensor, array)).sum(tuple(axes))
    return _across(partition, tensor, own, axes)


def _across(partition: Partition, tensor: Tensor, own: jax.Array, axes: Sequence[int]) -> jax.Array:
    cuts = [cut for axis, cut in partition.held(tensor).items() if axis in axes]
    return partition.grid(tensor).sum(own, cuts)


def _clean(partition: Partition, tensor: Tensor, array: jax.Array) -> jax.Array:
    """With zeros past the ends of uneven axes."""
    for axis, cut in partition.uneven(tensor).items():
        size = tensor.shape[axis]
        positions = lax.broadcasted_iota(jnp.int32, array.shape, axis) + cut.start(size)
        array = jnp.where(positions < size, array, 0)
    return array
