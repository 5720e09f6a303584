"""Writes a network of networks.py as the ONNX graph that PyTorch would export for it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jaxconv._tools.bench.networks import EPSILON, NORM_GROUPS

_OPSET = 17
_IR_VERSION = 8  # That opset's. The newest that onnx knows may be too new for an engine.


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]  # Channels last, as the networks read it. The graph has them first.


def exported(
    network: Callable[[Any, Any], Any], parameters: Sequence[np.ndarray], x: tuple[int, ...]
) -> bytes:
    """For inference on images of shape `x`. The parameters are in the order of `Net`."""

    def described(value: Value) -> onnx.ValueInfoProto:
        first, *middle, channels = value.shape
        shape = (first, channels, *middle)
        return helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shape)

    net, image = _OnnxNet(parameters), Value("x", x)
    ends = [described(image)], [described(network(net, image))]
    graph = helper.make_graph(net.nodes, network.__name__, *ends, net.constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return model.SerializeToString()


class _OnnxNet:
    """Stands in for a `Net`, with the layers that the whole models have."""

    is_training = is_bare = False

    def __init__(self, parameters: Sequence[np.ndarray]) -> None:
        self._unused = iter(parameters)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def layer(
        self,
        x: Value,
        channels: int,
        size: int,
        *,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
        upsample: int = 1,
        residual: Value | None = None,
        statistics: str | None = None,
    ) -> Any:
        x = self._upsampled(x, upsample) if upsample > 1 else x
        weights = [next(self._unused).transpose(3, 2, 0, 1)]
        weights += [next(self._unused)] if bias else []
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        y = self._node("Conv", x, *weights, group=groups, **window)
        y = y._replace(shape=(*_strided(x, stride), channels))
        y = self._node("Add", y, residual) if residual else y
        return (y, None) if statistics else y

    def with_batch_norm(
        self,
        x: Value,
        channels: int,
        size: int,
        activation: str | None = None,
        residual: Value | None = None,
        **geometry: Any,
    ) -> Value:
        gain = next(self._unused) + (residual is None)
        y, bias = self.layer(x, channels, size, **geometry), next(self._unused)
        running = np.zeros_like(gain), np.full_like(gain, 1 - EPSILON)
        y = self._node("BatchNormalization", y, gain, bias, *running, epsilon=EPSILON)
        y = self._node("Add", y, residual) if residual else y
        if activation == "relu6":
            return self._node("Clip", y, np.float32(0), np.float32(6))
        return self._node({"relu": "Relu"}[activation], y) if activation else y

    def group_normed(self, x: Value, statistics: None) -> Value:
        batch, *image, channels = x.shape
        neutral = np.ones(NORM_GROUPS, np.float32), np.zeros(NORM_GROUPS, np.float32)
        y = self._node("Reshape", x, np.array([0, NORM_GROUPS, -1], np.int64))
        y = self._node("InstanceNormalization", y, *neutral, epsilon=EPSILON)
        y = self._node("Reshape", y, np.array([batch, channels, *image], np.int64))
        y = self._node("Mul", y, next(self._unused)[:, None, None] + 1)
        y = self._node("Add", y, next(self._unused)[:, None, None])
        return self._node("Mul", y, self._node("Sigmoid", y))

    def stored(self, x: Value) -> Value:
        return x

    def max_pooled(self, x: Value) -> Value:
        pads = [*(size % 2 for size in x.shape[1:-1]), 1, 1]
        y = self._node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=pads)
        return y._replace(shape=(*_strided(x, 2), x.shape[-1]))

    def logits(self, x: Value) -> Value:
        w = next(self._unused).T
        y = self._node("Flatten", self._node("GlobalAveragePool", x))
        y = self._node("Gemm", y, w, np.zeros(len(w), np.float32), transB=1)
        return y._replace(shape=(x.shape[0], len(w)))

    def _upsampled(self, x: Value, factor: int) -> Value:
        modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        scales = np.array([1, 1, factor, factor], np.float32)
        y = self._node("Resize", x, Value("", ()), scales, mode="nearest", **modes)
        batch, height, width, channels = x.shape
        return y._replace(shape=(batch, factor * height, factor * width, channels))

    def _node(self, operation: str, x: Value, *others: Any, **attributes: Any) -> Value:
        inputs = [a.name if isinstance(a, Value) else self._constant(a) for a in (x, *others)]
        name = f"{operation}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operation, inputs, [name], **attributes))
        return Value(name, x.shape)

    def _constant(self, values: np.ndarray) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values), name))
        return name


def _strided(x: Value, stride: int) -> tuple[int, ...]:
    return x.shape[0], *(-(-size // stride) for size in x.shape[1:-1])
