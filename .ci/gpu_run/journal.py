"""The results of a run, one on each line, so that a kill costs at most the line being written."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

NAME = "results.jsonl"
NOTE = "notes"  # The kind of a finding that says nothing of our kernels, and is never folded.


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: str  # Which of the records it belongs in.
    name: str
    value: dict[str, Any]
    failure: str | None = None


@dataclasses.dataclass(frozen=True)
class Entry(Finding):
    """A finding, and where it was made."""

    _: dataclasses.KW_ONLY
    card: str
    driver: str
    commit: str
    extension: str
    date: str

    def line(self) -> str:
        return json.dumps(vars(self))


def read(folder: Path) -> list[Entry]:
    path = folder / NAME
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # A kill tore it.
            entries.append(Entry(**json.loads(line)))
    return entries


class Journal:
    """The same entries in several folders, in case one of them is emptied between runs."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders = list(dict.fromkeys(folder.resolve() for folder in folders))
        held = {folder: {e.line(): e for e in read(folder)} for folder in self._folders}
        every = {line: entry for entries in held.values() for line, entry in entries.items()}
        for folder, own in held.items():
            folder.mkdir(parents=True, exist_ok=True)
            _append(folder, (line for line in every if line not in own))
        self.entries = list(every.values())

    def add(self, entry: Entry) -> Entry:
        """Returns the entry as it will be read back."""
        for folder in self._folders:
            _append(folder, [entry.line()])
        self.entries.append(Entry(**json.loads(entry.line())))
        return self.entries[-1]


def _append(folder: Path, lines: Iterable[str]) -> None:
    with (folder / NAME).open("a", encoding="utf-8") as file:
        file.writelines(f"\n{line}" for line in lines)  # The break comes first, to end a torn line.
        file.flush()
        os.fsync(file.fileno())
