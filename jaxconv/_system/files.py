"""Reads and writes the files in which measurements are kept."""

import json
import os
from pathlib import Path
from typing import Any


def read_json(path: Path) -> Any:
    """Raises ValueError for anything but JSON."""
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("its brackets are nested too deeply") from None


def replace_file(path: Path, text: str) -> None:
    """Writes all of `text` or, if interrupted, nothing."""
    path = path.resolve()
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
