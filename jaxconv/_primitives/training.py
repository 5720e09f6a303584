"""The derivative of a layer whose steps stay fused.

JAX gets gradients by transposing tangents, one equation at a time. So a layer's whole tangent is
one equation, and its transpose is two calls with the steps in them:

    dy ──cotangent──► dz ──* w──► gate ──► dx, and the gradients of the prologue's operands
                       └──* prologue(x)──► dw
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxconv._core import steps
from jaxconv._core.activations import activation_named, kind_of
from jaxconv._core.apart import Run
from jaxconv._core.convolution import Convolution
from jaxconv._core.fusion import Cotangent, Fusion
from jaxconv._core.params import Operation
from jaxconv._core.steps import Arrays
from jaxconv._core.tensors import widened
from jaxconv._primitives import linear

OF_PROLOGUE = frozenset({"lhs", "input_scale", "input_shift", "input_residual"})
_OF_TAIL = ("norm_scale", "norm_bias", "residual")


def suits(layer: Convolution, moving: set[str]) -> bool:
    """Whether the call is a layer's value, with a step that its gradients should fuse."""
    fusion = layer.fusion
    is_value = fusion.input == "lhs" and layer.operation != Operation.BACKWARD_WEIGHT
    is_float = len(set(layer.dtypes)) == 1 and jnp.issubdtype(layer.lhs_dtype, jnp.floating)
    has_step = "bias" in moving or not linear.is_multilinear(fusion)
    # A norm's kept sums might overflow, and scaled weights might vanish.
    if (fusion.norm or fusion.scale) and layer.result_dtype == jnp.float16:
        return False
    if layer.is_quantised or fusion.scale == "image" or fusion.peak:
        return False
    return is_value and is_float and has_step and not layer.is_empty


def _result_shows_slope(fusion: Fusion) -> bool:
    """Whether the result may stand in for the sums, in the slope and in the statistics."""
    if fusion.norm or fusion.residual_is_late:
        return False
    if kind_of(fusion.activation) == "leaky_relu":
        return activation_named(fusion.activation).slope > 0 and not fusion.statistics
    return fusion.activation in (None, "relu", "relu6")


def forward(
    run: Run, layer: Convolution, arrays: Arrays, moving: set[str]
) -> tuple[Arrays, dict[str, jax.Array]]:
    """The results, and no more than the tangent needs to know."""
    fusion = layer.fusion
    keeps = fusion.keeps_sums or not _result_shows_slope(fusion)
    results = run(layer.with_steps(keeps_sums=keeps), arrays)

    needed = {"scale", "segments", "norm_scale", "norm_bias"}
    if moving & {"rhs", "scale"}:
        needed |= {"kept_input"} if "kept_input" in results else OF_PROLOGUE
        needed |= {"state"}
    if moving & {*OF_PROLOGUE, "state", "scale"}:
        needed |= {"rhs"}
    if fusion.prologue and moving & OF_PROLOGUE:
        needed |= OF_PROLOGUE
    if fusion.statistics:
        needed |= {"result", "mean"}
    known = {name: array for name, array in {**arrays, **results}.items() if name in needed}
    if fusion.activation or fusion.norm or fusion.statistics:
        known["saved"] = results["kept_sums" if keeps else "result"]
    return results, known


def _some(arrays: Arrays, names: object) -> dict[str, jax.Array]:
    return {name: array for name, array in arrays.items() if name in names}  # type: ignore[operator]


def tangents(run: Run, layer: Convolution, known: Arrays, given: Arrays) -> Arrays:
    """Of the results, from those of some operands. This is forward mode: nothing is fused."""
    fusion, factors, moved = layer.fusion, dict(known), _some(given, ("lhs", "rhs", "state"))
    if front := fusion.prologue:

        def prologue(some: Arrays) -> jax.Array:
            return steps.prologue(front, {**known, **some}["lhs"], {**known, **some})

        if own := _some(given, OF_PROLOGUE):
            factors["lhs"], moved["lhs"] = jax.jvp(prologue, (_some(known, own),), (own,))
        elif "kept_input" in known or "lhs" in known:
            factors["lhs"] = known["kept_input"] if "kept_input" in known else prologue({})

    dz = jnp.zeros(layer.result.shape, widened(layer.result_dtype))
    # A flat activation would turn a term that overflows into NaN.
    bare = layer.with_fusion(
        linear.boundary_of(fusion), dz.dtype if fusion.is_smooth else layer.result_dtype
    )
    dz = sum(map(steps.wide, linear.product_tangents(run, bare, factors, moved)), dz)
    if fusion.scale:
        dz *= steps.spread(known["scale"], dz)
    if "scale" in given:
        sums = run(bare, factors)["result"]
        dz += steps.wide(sums) * steps.spread(given["scale"], dz)
    if "bias" in given:
        dz += steps.spread(given["bias"], dz)
    if "residual" in given and not fusion.residual_is_late:
        dz += steps.wide(given["residual"])
    found = _tail_tangents(layer, known, dz, _of_tail(fusion, given))
    return found | ({"kept_input": moved["lhs"]} if "lhs" in moved else {})


def _of_tail(fusion: Fusion, arrays: Arrays) -> dict[str, jax.Array]:
    return _some(arrays, _OF_TAIL if fusion.residual_is_late else _OF_TAIL[:2])


def _tail_tangents(
    layer: Convolution, known: Arrays, dz: jax.Array, given: Arrays
) -> dict[str, jax.Array]:
    fusion, dy = layer.fusion, dz
    if fusion.activation or fusion.norm:

        def tail(z: jax.Array, some: Arrays) -> jax.Array:
            return steps.tail(fusion.replace(residual=False), z, {**known, **some})

        own = _some(given, _OF_TAIL[:2])
        dy = jax.linearize(tail, steps.saved(known), _some(known, own))[1](dz, own)
    if "residual" in given:
        dy += steps.wide(given["residual"])
    found = {"result": dy, "kept_sums": dz}
    if fusion.statistics:
        axes, y = steps.pixel_axes(dy, fusion.statistics), steps.wide(known["result"])
        found["mean"] = dy.mean(axes)
        found["variance"] = 2 * ((y - steps.spread(known["mean"], y)) * dy).mean(axes)
    return {t.name: found[t.name].astype(t.dtype) for t in layer.result_tensors if t.name in found}


@dataclasses.dataclass
class _Backward:
    """The calls of one layer's backward pass. The first of them turns dy into dz."""

    run: Run
    layer: Convolution
    arrays: dict[str, jax.Array]  # What is known, and what the calls have found.
    cotangent: jax.Array
    pending: Cotangent  # What must still be done to it.

    def call(self, like: str, factor: jax.Array, widen: bool = False, **own: object) -> jax.Array:
        call = linear.transposed(self.layer, like, cotangent=self.pending, **own)
        if widen:
            call = call.replace(result_dtype=widened(call.result_dtype))
        other = self.layer.input.like if like == "w" else "w"
        factors = linear.factors_for(call, {other: factor, self.layer.output.like: self.cotangent})
        results = self.run(call, {**self.arrays, **factors})
        self._take(results)
        return results["result"]

    def dz(self) -> jax.Array:
        if self.pending != Cotangent():
            self._take(steps.cotangent(self.pending, self.cotangent, self.arrays))
        return self.cotangent

    def _take(self, results: Arrays) -> None:
        self.arrays |= results
        self.cotangent, self.pending = results.get("kept_cotangent", self.cotangent), Cotangent()


def gradients(
    run: Run, layer: Convolution, known: Arrays, cotangents: Arrays, wanted: set[str]
) -> Arrays:
    """The transpose of `tangents`, for the `wanted` operands. Absent cotangents are zero."""
    fusion = layer.fusion
    to_input, to_weights = wanted & OF_PROLOGUE, wanted & {"rhs", "scale"}
    to_residual = "residual" in wanted and not fusion.residual_is_late
    back, found = _through_tail(run, layer, known, cotangents, wanted)
    users = bool(to_input) + bool(to_weights) + ("state" in wanted) + to_residual
    changes = bool(back.pending.affine or back.pending.activation)
    back.pending = dataclasses.replace(
        back.pending, keeps=changes and users > 1, sums="bias" in wanted
    )

    w = known.get("rhs")
    if fusion.scale and w is not None:  # Scaling the weights is less work than scaling dz.
        w = (steps.wide(w) * _over_weights(layer, known["scale"])).astype(w.dtype)
    if to_input:
        assert w is not None
        found |= _input_gradients(back, w, cotangents.get("kept_input"), wanted)
    if to_weights:
        found |= _weight_gradients(back, known, wanted)
    if "state" in wanted:
        tensors = {"w": w, layer.output.like: back.dz()}
        found["state"] = linear.state_gradient(run, layer, known, tensors)  # type: ignore[arg-type]
    if to_residual:
        found["residual"] = back.dz()
    if "bias" in wanted:
        back.dz()
        found["bias"] = back.arrays["bias_gradient"]
    return found


def _through_tail(
    run: Run, layer: Convolution, known: Arrays, cotangents: Arrays, wanted: set[str]
) -> tuple[_Backward, dict[str, jax.Array]]:
    """Leaves the tail's derivative to the first call, if the cotangent steps can express it."""
    fusion = layer.fusion
    results = [tensor for tensor in layer.result_tensors if tensor.name != "kept_input"]
    dense = {t.name: cotangents.get(t.name, jnp.zeros_like(t.struct)) for t in results}
    has_statistics = bool(cotangents.keys() & {"mean", "variance"})
    if fusion.norm or "kept_sums" in cotangents or (fusion.residual_is_late and has_statistics):
        like = {t.name: t.struct for t in layer.operand_tensors if t.name in wanted}
        sums = jax.ShapeDtypeStruct(layer.result.shape, widened(layer.result_dtype))
        tail = functools.partial(_tail_tangents, layer, known)
        dz, found = steps.transposed(tail, dense, sums, _of_tail(fusion, like))  # type: ignore[arg-type]
        return _Backward(run, layer, dict(known), dz.astype(layer.result_dtype), Cotangent()), found

    dy, arrays = dense["result"], dict(known)
    if has_statistics:
        count = math.prod(dy.shape[axis] for axis in steps.pixel_axes(dy, fusion.statistics))
        arrays["output_scale"] = scale = 2 * dense["variance"] / count
        arrays["output_shift"] = dense["mean"] / count - scale * known["mean"]
    affine = fusion.statistics if has_statistics else None
    pending = Cotangent(affine=affine, activation=fusion.activation)
    found = {"residual": dy} if fusion.residual_is_late else {}
    return _Backward(run, layer, arrays, dy, pending), found


def _input_gradients(
    back: _Backward, w: jax.Array, of_kept: jax.Array | None, wanted: set[str]
) -> Arrays:
    gate = back.layer.fusion.prologue
    if gate:
        sums = bool(wanted & {"input_scale", "input_shift"})
        gate = dataclasses.replace(gate, keeps=False, sums=sums)
        back.arrays["input"] = back.arrays["lhs"]
    if of_kept is not None:
        back.arrays["residual"] = of_kept
    found = {
        "lhs": back.call(back.layer.input.like, w, prologue=gate, residual=of_kept is not None)
    }
    for step in ("scale", "shift", "residual"):
        if f"input_{step}" in wanted:
            found[f"input_{step}"] = back.arrays[f"{step}_gradient"]
    return found


def _weight_gradients(back: _Backward, known: Arrays, wanted: set[str]) -> Arrays:
    layer = back.layer
    if "kept_input" in known:
        dw = back.call("w", known["kept_input"], bool(layer.fusion.scale))
    else:
        dw = back.call("w", known["lhs"], bool(layer.fusion.scale), prologue=layer.fusion.prologue)
    if not layer.fusion.scale:
        return {"rhs": dw}
    over_weights = functools.partial(_over_weights, layer)
    found = {"rhs": dw * over_weights(known["scale"])}
    if "scale" in wanted:
        [found["scale"]] = steps.transposed(
            over_weights, dw * steps.wide(known["rhs"]), known["scale"]
        )
    return found


def _over_weights(layer: Convolution, values: jax.Array) -> jax.Array:
    """A value for each channel of the layer's output, at every weight that feeds it."""
    *kernel, rows, columns = layer.w_shape
    if layer.operation == Operation.FORWARD:
        return lax.broadcast(values, (*kernel, rows))
    groups = layer.params.groups
    by_group = values.reshape(groups, rows).T
    shape = (*kernel, rows, groups, columns // groups)
    return lax.broadcast_in_dim(by_group, shape, (len(kernel), len(kernel) + 1)).reshape(
        layer.w_shape
    )
