"""The rules by which a call takes in a neighbour.

Each gets a draft and the node next to it, and gives the draft with that node in it. If the node is
of its kind but must stay outside, it says why. Otherwise it gives None.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxconv._core import boundary
from jaxconv._core.fusion import Prologue, Requantise
from jaxconv._core.params import Operation, is_symbolic
from jaxconv._core.tensors import FLOATS, widened
from jaxconv._frontend import upsampling
from jaxconv._optimizer import indices, norms, quantisation
from jaxconv._optimizer.affine import Affine, Step, step_of, unspread
from jaxconv._optimizer.calls import Draft
from jaxconv._optimizer.graph import Node, Value
from jaxconv._optimizer.indices import Resize

Outcome = Draft | str | None
Rule = Callable[[Draft, Node], Outcome]

# After the multiplication.


def absorb_cast(draft: Draft, use: Node) -> Outcome:
    """To float32 and back, as mixed precision has it. The kernels' steps are float32 anyway."""
    if use.op != "convert_element_type":
        return None
    if use.output.dtype not in (draft.layer.result_dtype, widened(draft.layer.result_dtype)):
        return f"it rounds to {use.output.dtype}"
    return draft.giving(result=use.output)


def absorb_dequantising(draft: Draft, use: Node) -> Outcome:
    """The cast of an 8-bit layer's sums to a float, or of that float32 to a narrower one."""
    layer, y = draft.layer, draft.results["result"]
    if use.op != "convert_element_type" or use.output.dtype.name not in FLOATS:
        return None
    is_wide = y.dtype == layer.result_dtype and y.dtype.itemsize == 4
    if not (layer.is_quantised and is_wide) or layer.fusion.residual or use.output.is_weak:
        return None
    if y.dtype == np.int32 and not layer.fits_int32:
        return "so many products may wrap in int32"
    return draft.replace(layer=layer.replace(result_dtype=use.output.dtype)).giving(
        result=use.output
    )


def absorb_scale_or_bias(draft: Draft, use: Node) -> Outcome:
    """By what varies only along the channels: a bias, or BatchNorm in inference."""
    fusion, step = draft.layer.fusion, step_of(use, draft.results["result"])
    if not isinstance(step, Step):
        return step
    affine, draft = Affine.of(step), draft.giving(result=use.output)
    # Only the sums of 8 bits have a scale for each image, and no bias has.
    is_first_scale = not (affine.shifts or draft.after.shifts)
    if affine.is_per_image and not (draft.layer.is_quantised and is_first_scale):
        return "its other operand varies from image to image"
    if affine.steps and fusion.activation:
        return "it follows the activation"
    if fusion.norm and not fusion.residual_is_late:
        return draft.replace(after_norm=draft.after_norm + affine)
    if affine.steps and (fusion.norm or (fusion.residual and affine.scales)):
        return "it follows the residual"
    return draft.replace(after=draft.after + affine)


def _addend(node: Node, image: Value, dtype: object) -> Value | None:
    """The other operand of a sum of two images, if it has this type or was widened from it."""
    if node.op not in ("add", "add_any") or node.inputs.count(image) != 1:
        return None
    other = node.inputs[node.inputs[0] is image]
    if unspread(other)[1] != image.shape or other.shape != image.shape:
        return None
    if other.dtype != dtype and other.op == "convert_element_type":
        other = other.sources[0]
    return other if other.dtype == dtype else None


def absorb_residual(draft: Draft, use: Node) -> Outcome:
    fusion = draft.layer.fusion
    if not (residual := _addend(use, draft.results["result"], draft.layer.result_dtype)):
        return None
    if fusion.residual:
        return "the call has a residual already"
    draft = draft.taking(residual=residual).giving(result=use.output)
    return draft.with_steps(residual=True, residual_is_late=bool(fusion.activation or fusion.norm))


def absorb_activation(draft: Draft, use: Node) -> Outcome:
    if use.op != "activation":
        return None
    if draft.layer.fusion.activation or draft.layer.fusion.residual_is_late:
        return "the call has been activated already"
    return draft.with_steps(activation=use.params["name"]).giving(result=use.output)


def absorb_rms_norm(draft: Draft) -> Draft | None:
    """Its input has two users at least, so this rule looks at them all. Others get the sums too."""
    fusion, z = draft.layer.fusion, draft.results["result"]
    if draft.layer.is_quantised:
        return None
    if fusion.activation or fusion.norm or not (norm := norms.rms_norm_of(z)):
        return None
    if norm.has_other_users:
        if z.dtype != draft.layer.result_dtype:
            return None
        draft = draft.giving(kept_sums=z).with_steps(keeps_sums=True)
    draft = draft.giving(result=norm.result).replace(after_norm=norm.gain)
    return draft.with_steps(norm="rms", epsilon=norm.epsilon)


def absorb_requantising(draft: Draft) -> Draft | None:
    """The next layer's quantisation. Other users get the output too."""
    layer, y = draft.layer, draft.results["result"]
    found = quantisation.quantisers_after(y) if layer.is_quantised else ()
    for quantiser in (one for one in found if one.result.dtype == layer.rhs_dtype):
        if keeps := len(y.users) > 1:
            if y.dtype != layer.result_dtype:
                return None
            draft = draft.giving(kept_output=y)
        step = Requantise(quantum=quantiser.per, output_dtype=layer.result_dtype, keeps=keeps)
        layer = layer.with_steps(requantise=step).replace(result_dtype=layer.rhs_dtype)
        draft = draft.replace(layer=layer).giving(result=quantiser.result)
        return draft.quantising(
            result_quantum=quantiser.quantum, result_zero_point=quantiser.zero_point
        )
    return None


EPILOGUE: tuple[Rule, ...] = (
    absorb_dequantising,
    absorb_cast,
    absorb_residual,
    absorb_scale_or_bias,
    absorb_activation,
)


def after(draft: Draft) -> tuple[Rule, ...]:
    """The rules for a user of its result. Integers take no step until they are floats."""
    if draft.layer.fusion.requantise:
        return ()
    return EPILOGUE if draft.results["result"].is_float else (absorb_dequantising,)


# Before the multiplication. These go back from the call, so they meet the steps in reverse.


def absorb_input_cast(draft: Draft, source: Node) -> Outcome:
    if source.op != "convert_element_type":
        return None
    [x], dtype = source.inputs, draft.layer.lhs_dtype
    return draft.taking(lhs=x) if x.dtype in (dtype, widened(dtype)) else None


def _resizes_of(draft: Draft) -> list[Resize]:
    """What the call already does to each axis of its input."""
    layer, modes = draft.layer, draft.layer.pad_modes
    is_forward = layer.operation == Operation.FORWARD
    widths = boundary.reach(layer) if is_forward else [(0, 0)] * len(modes)
    return [
        Resize(n, *pair, mode) for n, pair, mode in zip(draft.upsample, widths, modes, strict=True)
    ]


def absorb_padding_or_upsampling(draft: Draft, source: Node) -> Outcome:
    """Together with what the call does already, it must again be an upsampling and a padding."""
    if source.op != "resize":
        return None
    layer, [x] = draft.layer, source.inputs
    # Upsampling and a step on each element may trade places. Padding may not.
    front = layer.fusion.prologue
    pads = any(one.low or one.high for one in source.params["resizes"].values())
    if layer.fusion.state_frames or (front and (pads or front.keeps or front.residual)):
        return "it comes before another step"
    if source.params["resizes"].keys() & {0, len(x.shape) - 1}:
        return "it changes the batch or the channels"
    ranges, resizes = boundary.whole(layer), _resizes_of(draft)
    modes, factors = [one.mode for one in resizes], list(draft.upsample)
    for axis, first in source.params["resizes"].items():
        size, own = x.shape[axis], resizes[axis - 1]
        both = (
            None if is_symbolic((size, own.low, own.high)) else indices.combined(first, own, size)
        )
        if both is None:
            return "it does not combine with the call's own padding"
        if layer.operation != Operation.FORWARD and (both.low or both.high):
            return "it pads the input of a transposed layer"
        begin = both.low - own.low
        ranges[axis - 1] = (begin, begin + size * both.factor)
        modes[axis - 1], factors[axis - 1] = both.mode, both.factor
    layer = boundary.over(layer, ranges).with_steps(pad_modes=tuple(modes))
    if set(factors) != {1} and (reason := upsampling.obstacle(layer, tuple(factors))):
        return reason
    return draft.replace(layer=layer, upsample=tuple(factors)).taking(lhs=x)


def absorb_state(draft: Draft, source: Node) -> Outcome:
    """Cached frames, joined to the new ones in place of causal padding."""
    layer = draft.layer
    if source.op != "concatenate" or source.params["dimension"] != 1 or len(source.inputs) != 2:
        return None
    state, x = source.inputs
    is_causal = layer.params.padding[0] == (0, 0) and state.shape[1] == layer.params._window[0] - 1
    if not is_causal or layer.operation != Operation.FORWARD or x.dtype != layer.lhs_dtype:
        return None
    if (
        layer.fusion.prologue
        or layer.fusion.state_frames
        or set(draft.upsample) != {1}
        or 0 in (*state.shape, *x.shape)
    ):
        return None
    ranges = boundary.whole(layer)
    ranges[0] = (state.shape[1], ranges[0][1])
    modes = ("constant", *layer.fusion.pad_modes[1:])
    layer = boundary.over(layer, ranges).with_steps(state_frames=state.shape[1], pad_modes=modes)
    return draft.replace(layer=layer).taking(lhs=x, state=state)


def _with_prologue(draft: Draft, x: Value, **changes: object) -> Draft:
    prologue = dataclasses.replace(draft.layer.fusion.prologue or Prologue(), **changes)  # type: ignore[arg-type]
    return draft.with_steps(prologue=prologue).taking(lhs=x)


def absorb_input_activation(draft: Draft, source: Node) -> Outcome:
    if source.op != "activation":
        return None
    prologue = draft.layer.fusion.prologue or Prologue()
    if prologue.affine or prologue.residual or prologue.activation:
        return "it comes before another step"
    return _with_prologue(draft, source.inputs[0], activation=source.params["name"])


def absorb_input_scale_or_shift(draft: Draft, source: Node) -> Outcome:
    """The second half of BatchNorm, GroupNorm, InstanceNorm and FiLM."""
    for x in source.inputs:
        step = step_of(source, x)
        if isinstance(step, Step) and unspread(x)[1] == x.shape:
            before = Affine.of(step) + draft.before
            per = ("image" if before.is_per_image else "batch") if before.steps else None
            return _with_prologue(draft.replace(before=before), x, affine=per)
    return None


def absorb_input_residual(draft: Draft, source: Node) -> Outcome:
    """The sum that ends a residual block, where a norm kept it out of the block's last call."""
    prologue = draft.layer.fusion.prologue or Prologue()
    if prologue.affine or prologue.residual:
        return None
    for x in source.inputs:
        residual = _addend(source, x, draft.layer.lhs_dtype)
        if residual and len(x.users) == 1 and norms.ends_a_norm(x):
            return _with_prologue(draft.taking(input_residual=residual), x, residual=True)
    return None


def absorb_quantising(draft: Draft, source: Node) -> Outcome:
    """Where the layer before could not requantise, as when the quantum follows from its output."""
    layer, q = draft.layer, draft.operands["lhs"]
    if layer.fusion.input_quantum or not (quantiser := quantisation.quantiser_of(q)):
        return None
    if len(q.users) > 1:
        return "what lies between has a second user"
    own = draft.quantisation.get("input_zero_point")
    if not quantisation.are_one_zero_point(quantiser.zero_point, own):
        return "its zero point is not the call's"
    layer = layer.with_steps(input_quantum=quantiser.per).replace(lhs_dtype=quantiser.source.dtype)
    draft = draft.replace(layer=layer).taking(lhs=quantiser.source)
    return draft.quantising(input_quantum=quantiser.quantum)


# These do no arithmetic, so their results may have other users.
BOUNDARY: tuple[Rule, ...] = (absorb_padding_or_upsampling, absorb_state)
PROLOGUE: tuple[Rule, ...] = (
    absorb_input_activation,
    absorb_input_residual,
    absorb_input_scale_or_shift,
)
