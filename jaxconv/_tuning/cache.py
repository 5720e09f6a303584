"""What was measured to be fastest, in one JSON file for each kind of device.

The user's file, which `autotune` writes, comes before the default table in the package.
"""

import dataclasses
import fcntl
import functools
import json
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxconv._schemes import TilingScheme

FORMAT = "jaxconv tuning"
VERSION = 1
DEFAULT_TABLES = Path(__file__).with_name("tables")

# Keys are stored, so these spellings of the native enumerators are fixed.
_OPERATIONS = ("forward", "backward_data", "backward_weight")
_ACTIVATIONS = ("", "relu", "silu", "gelu")
_NO_EPILOGUE = {"bias": None, "residual": False, "activation": 0}


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The winner for one convolution."""

    use_xla: bool  # Whether XLA beat our best.
    scheme: str = ""  # Our best; empty leaves the choice to the cost model.
    split_k: int = 0


def key_of(problem: Mapping[str, Any]) -> str:
    """Names a convolution, given as the arguments of `_native.Problem`."""

    def sizes(values: Any) -> str:
        return ",".join(str(int(value)) for value in values)

    parts = [_OPERATIONS[problem["operation"]]]
    parts += [f"{problem[t][0]}[{sizes(problem[t][1])}]" for t in ("lhs", "rhs", "result")]
    parts += [
        f"{name}={sizes(problem[name])}"
        for name in ("stride", "dilation", "padding_low", "padding_high")
    ]
    parts.append(f"groups={problem['groups']}")
    epilogue = (
        "bias" * bool(problem.get("bias")),
        "residual" * bool(problem.get("residual")),
        _ACTIVATIONS[problem.get("activation", 0)],
    )
    return " ".join([*parts, *filter(None, epilogue)])


def file_name(device_kind: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", device_kind.lower()).strip("-") + ".json"


def user_file(device_kind: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("JAXCONV_CACHE_DIR") or Path(caches, "jaxconv")
    return Path(folder, file_name(device_kind))


def lookup(device_kind: str, problem: Mapping[str, Any]) -> Tuned | None:
    """The measured winner for a convolution, if there is one that can still run."""
    files = (user_file(device_kind), DEFAULT_TABLES / file_name(device_kind))
    tables = [_load(path, device_kind) for path in files]

    def find(key: str) -> Tuned | None:
        return next((table[key] for table in tables if key in table), None)

    if tuned := find(key_of(problem)):
        return tuned
    # An epilogue hardly changes which tiling is best, but XLA may need another pass for it.
    bare = find(key_of({**problem, **_NO_EPILOGUE}))
    return None if bare is None or bare.use_xla else bare


def store(path: Path, device_kind: str, winners: Mapping[str, Tuned]) -> bool:
    """Adds `winners` to the file, or warns and returns False. Readers never see half a file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)  # Or two writers would drop each other's entries.
            entries = {**(_parse(path, device_kind) if path.exists() else {}), **winners}
            _write(path, device_kind, entries)
        finally:
            os.close(folder)
    except (OSError, ValueError) as error:
        _warn(path, f"cannot be updated, so the results are not saved: {error}")
        return False
    return True


def _write(path: Path, device_kind: str, entries: Mapping[str, Tuned]) -> None:
    header = json.dumps({"format": FORMAT, "version": VERSION, "device": device_kind})
    lines = (f"{json.dumps(k)}: {json.dumps(vars(entries[k]))}" for k in sorted(entries))
    replace_file(path, header.removesuffix("}") + ', "entries": {\n' + ",\n".join(lines) + "\n}}\n")


def replace_file(path: Path, text: str) -> None:
    """Writes all of `text` or, if interrupted, nothing."""
    path = path.resolve()
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _parse(path: Path, device_kind: str) -> dict[str, Tuned]:
    """Raises ValueError for a file that is damaged or is not ours."""
    content = json.loads(path.read_bytes())
    for name, expected in (("format", FORMAT), ("version", VERSION), ("device", device_kind)):
        found = content.get(name) if isinstance(content, dict) else None
        if found != expected:
            raise ValueError(f"its {name} is {found!r}, not {expected!r}")
    try:
        entries = {key: Tuned(**entry) for key, entry in content["entries"].items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"its entries are malformed ({error})") from None
    for key, tuned in entries.items():
        if list(map(type, vars(tuned).values())) != [bool, str, int] or not (
            0 <= tuned.split_k < 2**31
        ):
            raise ValueError(f"its entry for {key} is malformed")
    return entries


def _load(path: Path, device_kind: str) -> Mapping[str, Tuned]:
    try:
        status = path.stat()
    except OSError:
        return {}
    return _load_revision(path, device_kind, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=16)
def _load_revision(path: Path, device_kind: str, revision: object) -> Mapping[str, Tuned]:
    try:
        entries = _parse(path, device_kind)
    except (OSError, ValueError) as error:
        _warn(path, f"is ignored: {error}")
        return {}
    runnable = {"", *(scheme.name for scheme in TilingScheme.compiled())}
    return {key: tuned for key, tuned in entries.items() if tuned.scheme in runnable}


def _warn(path: Path, problem: str) -> None:
    warnings.warn(
        f"jaxconv's tuning cache {path} {problem}. It is left as it is; delete it, or set "
        "JAXCONV_CACHE_DIR to another folder.",
        stacklevel=2,
    )
