"""oneDNN as a peer on CPUs, reached through PyTorch with channels-last tensors.

Conversions stay outside the timed call, and so does the part of a padding that PyTorch cannot
express, so any doubt goes to oneDNN.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from jaxconv._system.devices import cores
from jaxconv._tools.bench.layers import OPERATIONS, Layer
from jaxconv._tuning.benchmark import Runner


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneDnn(Runner):
    layer: Layer
    operation: str
    dtype: str

    def compile(self, shapes: Sequence[Any]) -> Callable[..., Any]:
        if not self._reaches_onednn(self.copies):
            raise ValueError("PyTorch does not give this layer to oneDNN")
        options = self._options()
        if self.operation == "forward":
            return lambda x, w: torch.ops.aten.convolution(x, w, None, *options)
        operands = OPERATIONS[self.operation]
        wanted = [name == operands[2] for name in ("x", "w", "bias")]
        shape_only = self._blank(operands[2], self.copies)

        def backward(*inputs: torch.Tensor) -> torch.Tensor:
            tensors = dict(zip(operands, (*inputs, shape_only), strict=True))
            return torch.ops.aten.convolution_backward(
                tensors["y"], tensors["x"], tensors["w"], None, *options, wanted
            )[wanted.index(True)]

        return backward

    @functools.cached_property
    def copies(self) -> int:
        """PyTorch keeps small single images from oneDNN; those are timed in pairs."""
        return 1 if self._reaches_onednn(1) else 2

    def import_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        torch.set_num_threads(cores())
        names = OPERATIONS[self.operation][:2]
        return [self._to_torch(n, a, self.copies) for n, a in zip(names, inputs, strict=True)]

    def export_result(self, result: torch.Tensor) -> Any:
        return jnp.asarray(self._from_torch(result), self.dtype)

    def _from_torch(self, result: torch.Tensor) -> np.ndarray:
        layer, name = self.layer, OPERATIONS[self.operation][2]
        array = (result.squeeze(2) if layer.rank == 1 else result).float().numpy()
        array = array.transpose(np.argsort(self._axes(name)))
        array = self._flipped(array) / self.copies if name == "w" else array[: layer.x[0]]
        if name == "x":
            sides = zip(self._uneven_padding(), layer.x, strict=True)
            array = array[tuple(slice(low, low + size) for (low, _), size in sides)]
        return array

    def _options(self) -> tuple[Any, ...]:
        """From `stride` to `groups`, as aten::convolution takes them. 1D runs as 2D."""
        layer = self.layer
        stride, padding, extra = layer.stride, [min(p) for p in layer.padding], [0] * layer.rank
        if layer.transposed:
            if max(layer.stride) > 1 or layer.groups > 1:
                raise ValueError("only plain transposed layers are measured in PyTorch")
            stride = layer.lhs_dilation
            axes = zip(layer.w[:-2], layer.rhs_dilation, layer.padding, strict=True)
            padding = [(k - 1) * d - low for k, d, (low, _) in axes]
            extra = [high - low for low, high in layer.padding]

        def lift(values: Sequence[int], neutral: int) -> list[int]:
            return [neutral] * (layer.rank == 1) + list(values)

        geometry = lift(stride, 1), lift(padding, 0), lift(layer.rhs_dilation, 1)
        return *geometry, layer.transposed, lift(extra, 0), layer.groups

    def _uneven_padding(self) -> list[tuple[int, int]]:
        pairs = [(0, 0)] * self.layer.rank if self.layer.transposed else self.layer.padding
        return [
            (0, 0),
            *((low - min(low, high), high - min(low, high)) for low, high in pairs),
            (0, 0),
        ]

    def _axes(self, name: str) -> tuple[int, ...]:
        """Our axes, in PyTorch's order."""
        rank = self.layer.rank
        if name != "w":
            return 0, rank + 1, *range(1, rank + 1)
        return *((rank, rank + 1) if self.layer.transposed else (rank + 1, rank)), *range(rank)

    def _flipped(self, w: np.ndarray) -> np.ndarray:
        return np.flip(w, tuple(range(self.layer.rank))) if self.layer.transposed else w

    def _to_torch(self, name: str, values: Any, copies: int) -> torch.Tensor:
        array = np.asarray(values, np.float32)
        array = np.pad(array, self._uneven_padding()) if name == "x" else array
        array = self._flipped(array) if name == "w" else np.concatenate([array] * copies)
        tensor = torch.tensor(array.transpose(self._axes(name)).copy())
        tensor = tensor.unsqueeze(2) if self.layer.rank == 1 else tensor
        layout = torch.channels_last_3d if self.layer.rank == 3 else torch.channels_last
        return tensor.to(getattr(torch, self.dtype), memory_format=layout, copy=True)

    def _blank(self, name: str, copies: int) -> torch.Tensor:
        return self._to_torch(name, np.zeros(getattr(self.layer, name), np.float32), copies)

    def _reaches_onednn(self, copies: int) -> bool:
        x, w = self._blank("x", copies), self._blank("w", copies)
        backend = torch._C._select_conv_backend(x, w, None, *self._options())
        # The transposed backend follows the plain one, and has no name in Python.
        return int(backend) == int(torch._C._ConvBackend.Mkldnn) + self.layer.transposed


class OneDnnInt8(OneDnn):
    """Gets what it is fastest with: packed weights, and an unsigned input with no zero point.

    So its input is x + 128, and the sums of that offset are subtracted for the check. PyTorch
    gives no int32, so the result is float32, which has the same size.
    """

    copies = 1

    def compile(self, shapes: Sequence[Any]) -> Callable[..., Any]:
        return lambda x, w, offsets: (self._convolve(x, w), offsets)

    def import_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        x, w = super().import_inputs(inputs)
        stride, padding, dilation, *_, groups = self._options()
        packed = torch.ops.onednn.qconv_prepack(
            w.contiguous(), self._scales[0], 1.0, 0, stride, padding, dilation, groups, x.shape
        )
        unsigned = x.view(torch.uint8) ^ 128
        return unsigned, packed, self._convolve(torch.full_like(unsigned, 128), packed)

    def export_result(self, result: Any) -> Any:
        sums, offsets = result
        return jnp.asarray(self._from_torch(sums - offsets), "int32")

    @functools.cached_property
    def _scales(self) -> tuple[torch.Tensor, torch.Tensor]:
        """With the weights' zero points."""
        return torch.ones(self.layer.w[-1]), torch.zeros(self.layer.w[-1], dtype=torch.int64)

    @functools.cached_property
    def _arguments(self) -> tuple[Any, ...]:
        stride, padding, dilation, *_, groups = self._options()
        result: tuple[Any, ...] = 1.0, 0, torch.float32, "none", [], ""
        return *self._scales, None, stride, padding, dilation, groups, *result

    def _convolve(self, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return torch.ops.onednn.qconv_pointwise.default(x, 1.0, 0, w, *self._arguments)
