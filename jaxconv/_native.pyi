"""The compiled extension. The lower-case classes stand for its submodules."""

from collections.abc import Sequence
from typing import Any, TypeAlias

_Tensor: TypeAlias = tuple[str, Sequence[int]]  # The name of a dtype, and a shape.

has_cuda: bool  # Whether `cuda` and `simulator` exist.
why_no_cuda: str | None  # If they do not: the cause and the way out, with no full stop.

def activation_number(name: str | None) -> int: ...

class Problem:
    def __init__(
        self,
        *,
        operation: int,
        kernel_size: Sequence[int],
        stride: Sequence[int],
        dilation: Sequence[int],
        padding_low: Sequence[int],
        padding_high: Sequence[int],
        groups: int,
        lhs: _Tensor,
        rhs: _Tensor,
        result: _Tensor,
        bias: _Tensor | None = None,
        residual: bool = False,
        activation: str | None = None,
    ) -> None: ...

class cpu:
    @staticmethod
    def handlers() -> dict[str, Any]: ...
    @staticmethod
    def plan(problem: Problem, any_host: bool = False) -> dict[str, Any]: ...
    @staticmethod
    def cap_instruction_set(cap: str) -> None: ...
    @staticmethod
    def kernels() -> list[str]: ...
    @staticmethod
    def instruction_sets() -> list[str]: ...
    @staticmethod
    def instruction_set() -> str: ...
    @staticmethod
    def fma_peak(dtype: str = "float32") -> float: ...
    @staticmethod
    def limit_threads(most: int) -> None: ...
    @staticmethod
    def configure(
        isa: str = "",
        kernel: str = "",
        l1_bytes: int = 0,
        l2_bytes: int = 0,
        cores: int = 0,
        wake_cycles: int = 0,
    ) -> None: ...

class cuda:
    class Device:
        architecture: int
        multiprocessors: int
        shared_bytes: int
        l2_bytes: int
        clock_hertz: float
        memory_bytes_per_second: float
        def __init__(
            self,
            architecture: int,
            multiprocessors: int,
            shared_bytes: int,
            l2_bytes: int,
            clock_hertz: float,
            memory_bytes_per_second: float,
        ) -> None: ...

    @staticmethod
    def handlers() -> dict[str, Any]: ...
    @staticmethod
    def set_successors(of_retired: dict[str, str]) -> None: ...
    @staticmethod
    def local_device(ordinal: int = 0) -> cuda.Device: ...
    @staticmethod
    def driver_version() -> int: ...
    @staticmethod
    def fingerprints() -> str: ...
    @staticmethod
    def plans(
        problem: Problem, device: cuda.Device, scheme: str = "", split_k: int = 0
    ) -> list[dict[str, Any]]: ...

class simulator:
    @staticmethod
    def handlers() -> dict[str, Any]: ...
    @staticmethod
    def device() -> cuda.Device: ...
    @staticmethod
    def configure(
        architecture: int = 90,
        multiprocessors: int = 132,
        seed: int = 0,
        last_blocks: int = 0,
        unconfirmed: bool = False,
    ) -> None: ...
    @staticmethod
    def substitute_kernels(ptx: dict[str, str]) -> None: ...
    @staticmethod
    def entry_point() -> int: ...
    @staticmethod
    def take_fault() -> str: ...
    @staticmethod
    def host_seconds(problem: Problem, calls: int) -> float: ...
    @staticmethod
    def counters() -> dict[str, Any]: ...
    @staticmethod
    def reset_counters() -> None: ...
