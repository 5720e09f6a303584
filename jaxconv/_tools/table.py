"""A sequence of rows that prints as a table."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar, overload

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Row = TypeVar("Row", bound="DataclassInstance")


@dataclasses.dataclass(frozen=True, repr=False)
class Table(Sequence[Row]):
    """A row for each convolution. The fields of the rows are the columns."""

    rows: tuple[Row, ...]

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        return self.rows[index]

    def __repr__(self) -> str:
        if not self.rows:
            return "no convolutions"
        columns = []
        for field in dataclasses.fields(self.rows[0]):
            cells = [" ".join(str(getattr(row, field.name)).split()) for row in self.rows]
            if any(cells):
                cells.insert(0, field.name.replace("_", " "))
                width = max(map(len, cells))
                columns.append([cell.ljust(width) for cell in cells])
        return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
