"""Which axes of a convolution the devices divide, and the call that each of them makes.

Each of x, w and y has two layouts: as the devices *hold* it, and as they multiply it. Where the two
are the same, the steps on that tensor stay in the kernel. Where it has to move, they run on the
held shards, and XLA fuses them into the copy.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax

from jaxconv._core import apart, boundary
from jaxconv._core.convolution import Convolution
from jaxconv._core.tensors import Tensor, widened
from jaxconv._lowering.resampling.phases import Resampling, ceil_div
from jaxconv._lowering.sharding.grid import Cut, Grid, are_independent
from jaxconv._lowering.sharding.windows import Window

Layout = Mapping[int, Cut]  # Of those axes that are cut.


def roles(convolution: Convolution) -> dict[str, list[str]]:
    """What each axis of x, w and y runs over. Axes with one role are cut alike, and "" is not."""
    image = [f"image {axis}" for axis in range(convolution.params.dimensionality)]
    is_grouped = convolution.params.groups > 1
    inputs, outputs = ("groups", "groups") if is_grouped else ("inputs", "outputs")
    return {
        "x": ["batch", *image, inputs],
        "w": [*("" for _ in image), "" if is_grouped else inputs, outputs],
        "y": ["batch", *image, outputs],
    }


def cuttable_axes(tensor: Tensor) -> dict[int, int]:
    """Its axes that are cut as those of x, w or y are, each with that one."""
    return {i: axis for i, axis in enumerate(tensor.axes) if (tensor.name, axis) != ("state", 1)}


class _Stretch(NamedTuple):
    """One cut spatial axis of a device's call."""

    x: Window
    y: Window
    padding: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Partition:
    """A convolution whose tensors XLA has sharded."""

    whole: Convolution
    given: Mapping[str, Layout]  # For x, w and y. XLA reshards them to `held`.
    teams: Cut  # The devices of two teams share nothing: shard_map has divided them.

    @functools.cached_property
    def work(self) -> dict[str, Cut]:
        """The cut of each role. Where they compete for devices, the one that moves least wins."""
        backers = collections.defaultdict(list)
        for tensor in self.whole.main_tensors:
            for axis, cut in self.given[tensor.like].items():
                backers[roles(self.whole)[tensor.like][axis], cut].append(tensor.bytes)
        chosen: dict[str, Cut] = {}
        for role, cut in sorted(backers, key=lambda b: (-len(backers[b]), -sum(backers[b]))):
            if role and role not in chosen and are_independent([*chosen.values(), cut]):
                chosen[role] = cut
        if self._sums_rather_than_gathers(chosen):
            lhs, _, result = (roles(self.whole)[t.like][-1] for t in self.whole.main_tensors)
            chosen = {lhs if role == result else role: cut for role, cut in chosen.items()}
        return chosen

    def _sums_rather_than_gathers(self, work: Mapping[str, Cut]) -> bool:
        """Where the same devices cut the channels of lhs and of the result, one of the two is whole
        for a moment. A gathered lhs is so twice, if it then gets a halo."""
        lhs, rhs, result = self.whole.main_tensors
        own, cut = roles(self.whole)[result.like], self.given[lhs.like].get(lhs.axes[-1])
        if rhs.like != "w" or not cut or cut != work.get(own[-1]) or own[-1] == "groups":
            return False
        taps = zip(own[1:-1], self.whole.params.kernel_size, strict=True)
        has_halo = any(role in work and size > 1 for role, size in taps)
        sums = math.prod(result.shape) * widened(result.dtype).itemsize
        is_even = cut.divides(lhs.shape[-1]) and cut.divides(result.shape[-1])
        return is_even and has_halo and sums < 2 * lhs.bytes

    @functools.cached_property
    def summed(self) -> list[Cut]:
        """The cuts along which each device has only a part of the result's sums."""
        kept = roles(self.whole)[self._result.like]
        return [cut for role, cut in self.work.items() if role not in kept]

    @property
    def repeats_work(self) -> bool:
        """Whether an operand is gathered by devices that then all compute the same."""
        cuts = (cut for t in self.whole.main_tensors[:2] for cut in self.given[t.like].values())
        return any(are_independent([*self.work.values(), cut]) for cut in cuts)

    def multiplied(self, like: str) -> dict[int, Cut]:
        pairs = enumerate(roles(self.whole)[like])
        return {axis: self.work[role] for axis, role in pairs if role in self.work}

    def further(self, like: str) -> dict[int, Cut]:
        """Its cuts that the multiplication lacks. They stay while its steps run."""
        if like != self._result.like and not self._steps_on(like):
            return {}  # XLA gathers it, and only once for all calls.
        cuts = self.multiplied(like)
        for axis, cut in self.given[like].items():
            is_free = axis not in cuts and are_independent([*cuts.values(), cut])
            if is_free and self._is_regular(like, axis, cut):
                cuts[axis] = cut
        return {axis: cut for axis, cut in cuts.items() if axis not in self.multiplied(like)}

    def traded(self, like: str) -> dict[int, int]:
        """From each axis whose cut the multiplication has on another axis, to that one."""
        cuts, fusion = self.multiplied(like), self.whole.fusion
        if like == self.whole.input.like and (fusion.state_frames or fusion.segments):
            return {}
        pairs = itertools.product(self.given[like].items(), cuts.items())
        return {
            axis: other
            for (axis, cut), (other, its) in pairs
            if cut == its and axis not in cuts
            if self._is_regular(like, axis, cut) and self._is_regular(like, other, cut)
        }

    def held(self, tensor: Tensor) -> dict[int, Cut]:
        cuts = self.multiplied(tensor.like) | self.further(tensor.like)
        for axis, other in self.traded(tensor.like).items():
            cuts[axis] = cuts.pop(other)
        return {i: cuts[axis] for i, axis in cuttable_axes(tensor).items() if axis in cuts}

    def shard(self, tensor: Tensor) -> jax.ShapeDtypeStruct:
        cuts = self.held(tensor)
        shape = [cuts[i].length(n) if i in cuts else n for i, n in enumerate(tensor.shape)]
        return jax.ShapeDtypeStruct(shape, tensor.dtype)

    def grid(self, tensor: Tensor | None = None) -> Grid:
        """Of the multiplication, or of a tensor as it is held."""
        return Grid((self.teams, *(self.held(tensor) if tensor else self.work).values()))

    def uneven(self, tensor: Tensor) -> dict[int, Cut]:
        return {i: cut for i, cut in self.held(tensor).items() if not cut.divides(tensor.shape[i])}

    @functools.cached_property
    def stages(self) -> tuple[str, ...]:
        """Those that run outside the device's call."""
        whole, result, wanted = self.whole, self._result, set()
        for tensor in whole.main_tensors:
            if self.windows[tensor.like] or self.held(tensor) != self.multiplied(tensor.like):
                wanted |= self._steps_on(tensor.like)
        if self.summed:
            wanted |= self._steps_on(result.like)
        if whole.fusion.norm and result.axes[-1] in self.held(result):
            wanted.add("tail")
        # A kernel's sums over pixels would take in what fills up the last shards.
        front, back = whole.fusion.prologue, whole.fusion.cotangent
        if self.uneven(result):
            wanted |= {"peak", "statistics", *["gate"] * bool(front and front.sums)}
        if back and back.sums and self.uneven(whole.output):
            wanted.add("cotangent")
        return apart.stages_of(whole, wanted)

    @functools.cached_property
    def windows(self) -> dict[str, dict[int, Window]]:
        """For each axis of x, w and y on which a device multiplies other than its shard."""
        found: dict[str, dict[int, Window]] = {}
        for tensor in self.whole.main_tensors:
            found[tensor.like] = {}
            for axis, cut in self.multiplied(tensor.like).items():
                window, is_spatial = self._window(tensor.like, axis), axis in self.stretches
                is_spatial &= tensor.like != "w"
                # A window has zeros where an uneven shard has arbitrary values.
                would_spread = (is_spatial and tensor.like == self.haloed.like) or (
                    tensor is not self._result and (is_spatial or cut in self.summed)
                )
                if not window.is_the_shard or (would_spread and not cut.divides(window.size)):
                    found[tensor.like][axis] = window
        return found

    @functools.cached_property
    def haloed(self) -> Tensor:
        """Of x and y, the one whose windows overlap."""
        whole, cuts = self.whole, self.multiplied("x")
        has_modes = any(m != "constant" and i in cuts for i, m in enumerate(whole.pad_modes, 1))
        # Overlapping results have to be added up, so only the gradient of a pad mode has them.
        return whole.output if whole.input is self._result and not has_modes else whole.input

    @functools.cached_property
    def stretches(self) -> dict[int, _Stretch]:
        cuts = self.multiplied("x").items()
        spatial = range(1, 1 + self.whole.params.dimensionality)
        return {
            i: _stretch(self.whole, self.haloed.like, i, cut) for i, cut in cuts if i in spatial
        }

    def local(self, call: Convolution) -> Convolution:
        """One device's part of what the stages leave of the whole."""
        shapes = {like: list(shape) for like, shape in call.shapes.items()}
        for like, shape in shapes.items():
            for axis in self.multiplied(like):
                window = self._window(like, axis)
                shape[axis] = window.length + sum(window.blank)
        padding, modes = list(call.params.padding), list(call.pad_modes)
        for axis, stretch in self.stretches.items():
            padding[axis - 1], modes[axis - 1] = stretch.padding, "constant"
        frames = 0 if 1 in self.stretches else call.fusion.state_frames
        call = call.with_shapes({like: tuple(shape) for like, shape in shapes.items()})
        call = call.replace(params=dataclasses.replace(call.params, padding=tuple(padding)))
        is_partial = self.summed or any(
            w.overlaps for w in self.windows[self._result.like].values()
        )
        return call.with_fusion(
            call.fusion.replace(pad_modes=tuple(modes), state_frames=frames),
            widened(call.result_dtype) if is_partial else call.result_dtype,
        )

    @property
    def _result(self) -> Tensor:
        return self.whole.main_tensors[2]

    def _is_regular(self, like: str, axis: int, cut: Cut) -> bool:
        """Whether the shards, one after the other, are just the axis."""
        is_folded = axis == 0 and like != "w" and self.whole.batch_axes
        return cut.divides(self.whole.shapes[like][axis]) and not is_folded

    def _steps_on(self, like: str) -> set[str]:
        whole = self.whole
        if like == self._result.like:
            return {"requantise", "peak", "statistics", "gate", "tail", "linear"}
        stages = {whole.input.like: ["prologue", "quantise"], whole.output.like: ["cotangent"]}
        return set(apart.stages_of(whole, stages.get(like, [])))

    def _window(self, like: str, axis: int) -> Window:
        cut, size = self.multiplied(like)[axis], self.whole.shapes[like][axis]
        if like != "w" and axis in self.stretches:
            return getattr(self.stretches[axis], like)
        if roles(self.whole)[like][axis] == "groups":
            return _whole_groups(self.whole, like, cut)
        return Window.every(cut.length(size), cut, size, 0, cut.length(size))


def _whole_groups(whole: Convolution, like: str, cut: Cut) -> Window:
    """The channels of a device's groups. Several devices may share the outputs of one."""
    groups, size = whole.params.groups, whole.shapes[like][-1]
    sharers, each = cut.count // groups, size // groups
    if cut.count % groups or not cut.divides(whole.y_shape[-1]):
        length = cut.length(groups) * each
    elif like == "x":
        return Window(cut, size, tuple(i // sharers * each for i in range(cut.count)), each)
    else:
        length = cut.length(size)
    return Window.every(length, cut, size, 0, length)


def _stretch(whole: Convolution, haloed: str, axis: int, cut: Cut) -> _Stretch:
    """Cuts one of x and y into equal ranges, and finds those of the other that they meet.

    x[i] meets y[o] if `i * spacing["x"] - o * spacing["y"] + low` lies within the taps' span.
    """
    params, other = whole.params, "y" if haloed == "x" else "x"
    low, span = params.padding[axis - 1][0], params._window[axis - 1]
    upsampling = whole.upsampling[axis - 1] if isinstance(whole, Resampling) else 1
    spacing = {"x": upsampling, "y": params.stride[axis - 1]}
    size, other_size = (whole.shapes[like][axis] for like in (haloed, other))

    # Every device must start in the same phase of the stride.
    period = spacing[haloed] // math.gcd(*spacing.values())
    length = ceil_div(cut.length(other_size), period) * period
    step = length * spacing[other] // spacing[haloed]
    first = -low if haloed == "x" else low - span + 1
    begin = ceil_div(first, spacing[haloed])
    end = (first + (length - 1) * spacing[other] + span - 1) // spacing[haloed] + 1

    mode, blank = whole.pad_modes[axis - 1], (0, 0)
    if mode == "constant" and not (axis == 1 and whole.fusion.state_frames):
        # What is zero on every device remains padding.
        begin, end = max(begin, (1 - cut.count) * step), min(end, size)
    if axis == 1 and whole.fusion.segments:  # Such a call has an output for each input.
        begin, end = min(begin, 0), max(end, length)
        blank = (-begin, end - length)
    if step == cut.length(size) and begin >= 0 and end <= step:
        begin, end = 0, step  # The call crops, which saves a copy.
    halo = Window.every(step, cut, size, begin, max(end, begin + 1))
    if mode != "constant":
        halo = dataclasses.replace(halo, mode=mode, margins=boundary.reach(whole)[axis - 1])
    even = dataclasses.replace(Window.every(length, cut, other_size, 0, length), blank=blank)

    x, y = (halo, even) if haloed == "x" else (even, halo)
    x_first, y_first = ((w.starts[0] - w.blank[0]) for w in (x, y))
    x_span, y_span = ((w.length + sum(w.blank) - 1) for w in (x, y))
    low += x_first * spacing["x"] - y_first * spacing["y"]
    return _Stretch(x, y, (low, y_span * spacing["y"] + span - 1 - x_span * spacing["x"] - low))
