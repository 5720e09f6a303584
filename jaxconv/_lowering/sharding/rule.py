"""Tells Shardy, which spreads shardings through a program, which axes of a custom call go alike."""

import itertools
from collections.abc import Iterator, Sequence

from jax.interpreters import mlir

# The role and the size of each axis of an array. An axis whose role is "" is never cut.
Axes = Sequence[tuple[str, int]]


def sharding_rule(operands: Sequence[Axes], results: Sequence[Axes]) -> mlir.ir.Attribute:
    names, of_role = _factor_names(), dict[str, str]()
    sizes: dict[str, int] = {}
    whole: list[str] = []

    def factor(role: str, size: int) -> str:
        if not role or role not in of_role:
            of_role[role] = next(names)
            sizes[of_role[role]] = size
        if not role:
            whole.append(of_role[role])
        return of_role[role]

    def factors(arrays: Sequence[Axes]) -> str:
        return ", ".join(f"[{', '.join(itertools.starmap(factor, axes))}]" for axes in arrays)

    mapping = f"({factors(operands)})->({factors(results)})"
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return mlir.ir.Attribute.parse(
        f"#sdy.op_sharding_rule<{mapping} {{{listed}}} "
        f"need_replication={{{', '.join(whole)}}}, custom>"
    )


def _factor_names() -> Iterator[str]:
    """Shardy insists on these, in this order."""
    yield from "ijklmnopqrstuvwxyz"
    yield from (f"z_{number}" for number in itertools.count(1))
