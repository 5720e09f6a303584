"""What was measured to be fastest, in one JSON file for each kind of device.

The user's file, which `autotune` writes, comes before the default table in the package.
"""

import dataclasses
import functools
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from jaxconv._core.convolution import Convolution
from jaxconv._core.schemes import TilingScheme, successors
from jaxconv._selection.precision import tf32_ban
from jaxconv._system import settings
from jaxconv._system.files import read_json, replace_file

FORMAT = "jaxconv tuning"
VERSION = 1
HIGHEST = "highest"  # The last word of a key, if tf32 is ruled out.
DEFAULT_TABLES = Path(__file__).with_name("tables")


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The winner for one convolution."""

    use_xla: bool  # Whether XLA beat our best.
    scheme: str = ""  # Our best; empty leaves the choice to the cost model.
    split_k: int = 0


def key_of(convolution: Convolution, implementation: str = "cuda") -> str:
    """Keys are stored, so their spelling is fixed. A CPU runs every precision alike."""
    geometry = convolution.geometry()
    parts = [convolution.operation.name.lower(), *map(str, convolution.main_tensors)]
    parts += [
        f"{name}={','.join(map(str, geometry[name]))}"
        for name in ("stride", "dilation", "padding_low", "padding_high")
    ]
    parts += [f"groups={geometry['groups']}", *convolution.fusion.words()]
    if implementation != "cpu" and tf32_ban(convolution):
        parts.append(HIGHEST)
    return " ".join(parts)


def file_name(device_kind: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", device_kind.lower()).strip("-") + ".json"


def user_file(device_kind: str) -> Path:
    return settings.cache_folder() / file_name(device_kind)


def entries_of_kind(device_kind: str) -> Mapping[str, Tuned]:
    """The user's measurements on exactly this kind of device, if they can still run."""
    return _load(user_file(device_kind), device_kind)


def user_entries(implementation: str, device_kind: str) -> Mapping[str, Tuned]:
    own = entries_of_kind(device_kind)
    # A file for "cpu" does not say which processor it is for, so it serves them all.
    return {**entries_of_kind("cpu"), **own} if implementation == "cpu" else own


def default_entries(device_kind: str) -> Mapping[str, Tuned]:
    return _load(DEFAULT_TABLES / file_name(device_kind), device_kind)


def store(path: Path, device_kind: str, winners: Mapping[str, Tuned]) -> bool:
    """Adds `winners` to the file, or warns and returns False. Readers never see half a file."""
    import filelock  # Slow to import, and most processes never write.

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(".lock")):  # Or writers would drop others' entries.
            entries = {**(_parse(path, device_kind) if path.exists() else {}), **winners}
            replace_file(path, as_text(device_kind, entries))
    except (OSError, ValueError) as error:
        _warn(path, f"cannot be updated, so the results are not saved: {error}")
        return False
    return True


def as_text(device_kind: str, entries: Mapping[str, Tuned]) -> str:
    header = json.dumps({"format": FORMAT, "version": VERSION, "device": device_kind})
    lines = (f"{json.dumps(k)}: {json.dumps(vars(entries[k]))}" for k in sorted(entries))
    return header.removesuffix("}") + ', "entries": {\n' + ",\n".join(lines) + "\n}}\n"


def _parse(path: Path, device_kind: str) -> dict[str, Tuned]:
    """Raises ValueError for a file that is damaged or is not ours."""
    content = read_json(path)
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
    runnable = {"", *(scheme.name for scheme in TilingScheme.compiled()), *successors()}
    return {key: tuned for key, tuned in entries.items() if tuned.scheme in runnable}


def _warn(path: Path, problem: str) -> None:
    warnings.warn(
        f"jaxconv's tuning cache {path} {problem}. It is left as it is; delete it, or set "
        "JAXCONV_CACHE_DIR to another folder.",
        stacklevel=2,
    )
