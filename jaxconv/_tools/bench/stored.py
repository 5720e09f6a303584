"""The JSON file of a benchmark, which people keep, edit and merge."""

import json
from pathlib import Path
from typing import Any

from jaxconv._system.files import read_json
from jaxconv._system.settings import keyword

FORMAT = "jaxconv bench"
VERSION = 1

Json = dict[str, Any]

_NUMBER = (int, float, type(None))
_REQUIRED = object()
_WORDS = {str: "text", dict: "an object", list: "a list", int: "a positive number"}


def text_of(header: Json, rows: list[Json]) -> str:
    return lines_of({"format": FORMAT, "version": VERSION, **header}, rows)


def lines_of(header: Json, rows: list[Json]) -> str:
    """A row on each line, so that a change shows as one."""
    lines = ",\n".join(map(json.dumps, rows))
    return json.dumps(header, indent=1).removesuffix("\n}") + f',\n "rows": [\n{lines}\n]}}\n'


def load(path: Path) -> tuple[Json, list[Json]]:
    """The header and the rows. Raises ValueError, naming the first thing that is wrong."""
    try:
        header = read_json(path)
        for name, expected in (("format", FORMAT), ("version", VERSION)):
            if (found := _field(header, "it", name, type(expected))) != expected:
                raise ValueError(f"its {name} is {found!r}, not {expected!r}")
        rows = _field(header, "it", "rows", list)
        for number, row in enumerate(rows, 1):
            _check_row(row, f"row {number}")
        _check_header(header, rows)
    except ValueError as error:
        raise ValueError(
            f"{path} is not a file that `jaxconv bench --json` wrote: {error}"
        ) from None
    return {k: v for k, v in header.items() if k not in ("format", "version", "rows")}, rows


def _field(holder: Any, where: str, name: str, types: Any, default: Any = _REQUIRED) -> Any:
    if not isinstance(holder, dict):
        raise ValueError(f"{where} is {holder!r:.40}, not an object")
    if name not in holder and default is _REQUIRED:
        raise ValueError(f"{where} has no {name!r}")
    value = holder.setdefault(name, default)
    is_number = isinstance(value, (int, float))
    if not isinstance(value, types) or (is_number and not 0 <= value < 1e30):
        wanted = _WORDS[types[0] if isinstance(types, tuple) else types]
        raise ValueError(f"{name!r} is {value!r:.40} in {where}, which needs {wanted} there")
    return value


def _check_header(header: Json, rows: list[Json]) -> None:
    environment = _field(header, "it", "environment", dict)
    for name in ("device", "processor"):
        _field(environment, "its environment", name, str)
    header["implementation"] = keyword(_field(header, "it", "implementation", str))
    _field(header, "it", "planned_rows", int, len(rows))
    _field(header, "it", "rivals", list, [])
    _field(header, "it", "bytes_per_second", _NUMBER, None)
    rates = _field(header, "it", "flops_per_second", dict, {})
    header["flops_per_second"] = {
        keyword(dtype): _field(rates, "its flops_per_second", dtype, _NUMBER) for dtype in rates
    }


def _check_row(row: Any, where: str) -> None:
    _field(row, where, "name", str)
    for name in ("kind", "operation", "dtype"):
        row[name] = keyword(_field(row, where, name, str))
    if row["kind"] != "model":
        for name in ("flops", "bytes"):
            _field(row, where, name, (int, float))
    for name in {"arguments", "runs"} & row.keys():
        _field(row, where, name, str)
    results = _field(row, where, "results", dict)
    _field(results, f"the results of {where}", "jaxconv", dict)
    for who, result in results.items():
        inside = f"{who}'s result in {where}"
        _field(result, inside, "seconds", _NUMBER)
        for name in {"best_seconds", "sustained_seconds"} & result.keys():
            _field(result, inside, name, _NUMBER)
        for name in ("failure", "clock"):
            _field(result, inside, name, (str, type(None)), None)
        kernels = _field(result, inside, "kernels", dict, {})
        for name in kernels:
            _field(kernels, inside, name, (int, float))
