"""What rows in 8 bits need: the type of their results, and our own floats as a peer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._core.tensors import QUANTISED
from jaxconv._tuning.benchmark import Runner


def result_dtype(dtype: str) -> str:
    return "int32" if dtype == "int8" else "bfloat16" if dtype in QUANTISED else dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class InFloats(Runner):
    """Runs on the same numbers in a float type, and is not charged for converting them."""

    dtype: str

    def compile(self, shapes: Sequence[Any]) -> Callable[..., Any]:
        return super().compile([jax.ShapeDtypeStruct(one.shape, self.dtype) for one in shapes])

    def import_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [jnp.asarray(one, self.dtype) for one in inputs]
