"""Reads schemes.toml. The build imports this file too, so it uses the standard library only."""

import dataclasses
import functools
import pathlib
import tomllib
from typing import Any

Extent = tuple[int, int, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TilingScheme:
    """How a CUDA kernel cuts up a convolution, seen as an M x N x K matrix product.

    Only compiled schemes can run; `TilingScheme.compiled()` lists them. Use
    `dataclasses.replace(scheme, split_k=4)` to fix the split as well.

    Attributes:
        kernel: The kernel family, such as "hopper" or "portable".
        tile: (M, N, K) of one matrix instruction.
        partition: (M, N, K) that one warp or warpgroup owns.
        stage: (M, N, K) that a block holds in one stage of shared memory.
        stages: How many stages are in flight.
        swizzle: The span of the shared-memory swizzle in bytes, or 0 for none.
        double_buffered: Whether a partition's next operands load while it multiplies.
        cluster: How many blocks share their loads.
        split_k: Into how many parts the reduction is cut; None lets the selector choose.
    """

    kernel: str
    tile: Extent
    partition: Extent
    stage: Extent
    stages: int = 1
    swizzle: int = 0
    double_buffered: bool = False
    cluster: int = 1
    split_k: int | None = None

    @property
    def name(self) -> str:
        """Identifies the compiled scheme, whatever the split."""
        stage, partition = ("x".join(map(str, e)) for e in (self.stage, self.partition[:2]))
        suffix = "_double" * self.double_buffered + f"_c{self.cluster}" * (self.cluster > 1)
        return f"{self.kernel}_{stage}_p{partition}{suffix}"

    @staticmethod
    def compiled() -> tuple["TilingScheme", ...]:
        """Every scheme that has a kernel."""
        return tuple(scheme for family in families() for scheme in family.schemes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """One section of schemes.toml, which explains the fields."""

    name: str
    source: str
    struct: str
    planner: str = ""
    hopper_only: bool = False
    keeps_float32: bool = False
    operations: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    specialise: tuple[str, ...] = ()
    schemes: tuple[TilingScheme, ...] = ()


def _with_tuples(table: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in table.items()}


@functools.cache
def families() -> tuple[Family, ...]:
    table = tomllib.loads(pathlib.Path(__file__).with_name("schemes.toml").read_text())
    found = []
    for name, section in table.items():
        rows = section.pop("schemes", [])
        schemes = tuple(TilingScheme(kernel=name, **_with_tuples(row)) for row in rows)
        found.append(Family(name=name, schemes=schemes, **_with_tuples(section)))
    return tuple(found)
