"""Reads architectures.toml. The build runs this file too, so it uses the standard library only."""

import dataclasses
import functools
import pathlib
import tomllib


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """One row of architectures.toml, which explains the fields."""

    number: int | None  # 90 for sm_90, and None for the row of unlisted GPUs.
    machine_code: str
    mma_cycles: float
    by_default: bool


@functools.cache
def architectures() -> dict[int | None, Architecture]:
    found = {}
    for name, row in tomllib.loads(pathlib.Path(__file__).with_suffix(".toml").read_text()).items():
        number = None if name == "unlisted" else int(name.removeprefix("sm_"))
        found[number] = Architecture(number=number, **row)
    return found


def facts_of(number: int) -> Architecture:
    return architectures().get(number, architectures()[None])
