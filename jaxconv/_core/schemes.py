"""Reads schemes.toml. The build imports this file too, so it uses the standard library only."""

import dataclasses
import pathlib
import tomllib
from typing import Any

Extent = tuple[int, int, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TilingScheme:
    """How a CUDA kernel cuts up a convolution, seen as an M x N x K matrix product.

    `TilingScheme.compiled()` lists this release's schemes. One from an earlier release is still
    accepted, and runs on its successor if it has been retired. Use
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
        """Every scheme that has a kernel of its own, which a retired one has not."""
        return tuple(scheme for family in families() for scheme in family.schemes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """One section of schemes.toml, which explains the fields."""

    name: str
    source: str
    struct: str
    target: str
    keeps_float32: bool = False
    needs_steps: bool = False
    operations: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    specialise: tuple[str, ...] = ()
    schemes: tuple[TilingScheme, ...] = ()  # Without the retired ones.

    @property
    def architecture(self) -> int:
        return int(self.target.removeprefix("sm_").removesuffix("a"))

    @property
    def is_specific(self) -> bool:
        return self.target.endswith("a")

    def runs_on(self, gpu: int) -> bool:
        return gpu == self.architecture if self.is_specific else gpu >= self.architecture


def _with_tuples(table: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in table.items()}


def parse(text: str) -> tuple[tuple[Family, ...], dict[TilingScheme, str]]:
    """The families that have a kernel, and the name of each retired scheme's successor."""
    found, successors, keeps_float32 = [], {}, {}
    for name, section in tomllib.loads(text).items():
        rows, schemes = section.pop("schemes", []), []
        for row in rows:
            successor = row.pop("successor", None)
            scheme = TilingScheme(kernel=name, **_with_tuples(row))
            if scheme.name in keeps_float32:
                raise ValueError(f"two rows of schemes.toml have the name {scheme.name}")
            keeps_float32[scheme.name] = section.get("keeps_float32", False)
            if successor is None:
                schemes.append(scheme)
            else:
                successors[scheme] = successor
        if schemes or not rows:
            found.append(Family(name=name, schemes=tuple(schemes), **_with_tuples(section)))

    compiled = {scheme.name for family in found for scheme in family.schemes}
    for scheme, successor in successors.items():
        if successor not in compiled or keeps_float32[successor] != keeps_float32[scheme.name]:
            raise ValueError(
                f"the successor of {scheme.name} is {successor!r}. Name a compiled scheme with the "
                "same keeps_float32."
            )
    return tuple(found), successors


_FAMILIES, _SUCCESSORS = parse(pathlib.Path(__file__).with_suffix(".toml").read_text())


def families() -> tuple[Family, ...]:
    return _FAMILIES


def retired() -> dict[TilingScheme, str]:
    """Each retired scheme, with the name of its successor."""
    return _SUCCESSORS


def successors() -> dict[str, str]:
    """The same, by the names that calls and tuning caches carry."""
    return {scheme.name: successor for scheme, successor in retired().items()}
