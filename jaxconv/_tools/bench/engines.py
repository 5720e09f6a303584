"""A model as it is deployed, with constant weights: in JAX, ONNX Runtime or OpenVINO.

The engines take channels-first images, and are not charged for the conversion. Both would report
their use to their makers, so each is imported in a way that sends nothing.
"""

import dataclasses
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._system.devices import cores
from jaxconv._tools.bench.models import Model
from jaxconv._tuning.benchmark import Runner


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConstantWeights(Runner):
    """Closes `function` over the model's parameters."""

    model: Model
    dtype: str = "float32"

    def parameters(self) -> list[np.ndarray]:
        return [one.constant() for one in self.model.operands(self.dtype)[0]]

    def compile(self, shapes: Sequence[Any]) -> Callable[..., Any]:
        parameters = jax.device_put(self.parameters())
        return jax.jit(lambda x: self.function(parameters, x)).lower(shapes[1]).compile()

    def import_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[1:]


class _Engine(ConstantWeights):
    def graph(self) -> bytes:
        from jaxconv._tools.bench.onnx_graph import exported

        return exported(self.model.network, self.parameters(), self.model.x)

    def import_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [np.moveaxis(np.asarray(inputs[1]), -1, 1).copy()]

    def export_result(self, result: np.ndarray) -> Any:
        return jnp.asarray(np.moveaxis(result, 1, -1).copy())


class _OnnxRuntime(_Engine):
    def compile(self, shapes: Sequence[Any]) -> Callable[..., Any]:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It reads this as it starts.
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # For releases that know no such variable.
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = cores()
        session = onnxruntime.InferenceSession(self.graph(), options, ["CPUExecutionProvider"])
        return lambda x: session.run(None, {"x": x})[0]


class _OpenVino(_Engine):
    def compile(self, shapes: Sequence[Any]) -> Callable[..., Any]:
        core = _import_openvino().Core()
        options = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",  # Or it takes bfloat16 where the CPU has it.
            "INFERENCE_NUM_THREADS": cores(),
            "ENABLE_HYPER_THREADING": True,  # Or it leaves out cores that the others use.
        }
        model = core.compile_model(core.read_model(self.graph()), "CPU", options)
        request = model.create_infer_request()
        return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def _import_openvino() -> Any:
    """Without its model converter, which is optional to it and sends an event on import."""
    converter = "openvino.tools.ovc"
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        del sys.modules[converter]


def installed_engines() -> dict[str, type[ConstantWeights]]:
    """By the names of their packages."""
    engines = {"onnxruntime": _OnnxRuntime, "openvino": _OpenVino}
    return {
        package: engine
        for package, engine in engines.items()
        if importlib.util.find_spec("onnx") and importlib.util.find_spec(package)
    }
