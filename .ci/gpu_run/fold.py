"""Folds the results of runs into the repository."""

import dataclasses
import json
import lzma
from collections.abc import Iterator, Sequence
from pathlib import Path

import fingerprints

from gpu_run import ROOT, defaults, figures, journal
from gpu_run.records import PROBES, Records, read_probes
from gpu_run.run import REHEARSAL_CARD, UNKNOWN, checked_out_commit
from jaxconv._system.files import replace_file


def derived_files(root: Path, records: Records) -> Iterator[tuple[Path, str]]:
    """Each text file that follows from the records, as it should be."""
    yield from records.texts()
    yield from defaults.texts(records)
    yield from figures.texts(root, records)


def fold(folders: Sequence[Path], root: Path) -> int:
    """Folding twice, or in another order, gives the same files."""
    entries = [entry for folder in folders for entry in _entries(folder, root)]
    records = Records.load(root)
    for entry in entries:
        records.add(entry)

    changed = []
    for path, text in list(derived_files(root, records)):
        if not (root / path).exists() or (root / path).read_text(encoding="utf-8") != text:
            (root / path).parent.mkdir(exist_ok=True)
            replace_file(root / path, text)
            changed.append(path)
    for path, report in [*records.reports(), *figures.cpu_runs(root)]:
        if path in changed or not (root / path.with_suffix(".png")).exists():
            from jaxconv._tools.bench.chart import draw

            draw(report, root / path.with_suffix(".png"))
    if _add_probes(root / PROBES, records):
        changed.append(PROBES)

    print(f"Folded {len(entries)} results.", *(f"  wrote {path}" for path in changed), sep="\n")
    for entry in entries:
        if entry.failure:
            print(f"FAILED on {entry.card}: {entry.name}: {entry.failure}")
    return int(any(entry.failure for entry in entries))


def _entries(folder: Path, root: Path) -> list[journal.Entry]:
    if not (folder / journal.NAME).exists():
        raise ValueError(f"{folder} has no {journal.NAME}; name the OUTDIR of a run")
    entries = journal.read(folder)
    if root.resolve() == ROOT:
        real = [entry for entry in entries if entry.card != REHEARSAL_CARD]
        if entries and not real:
            raise ValueError(f"{folder} holds a rehearsal; fold it into a copy, with --repository")
        entries = real
    # The GPU's machine may have had no .git, but these sources are the ones that it ran.
    commits = {fingerprints.of_extension(): checked_out_commit()}
    return [
        dataclasses.replace(e, commit=commits.get(e.extension, UNKNOWN))
        if e.commit == UNKNOWN
        else e
        for e in entries
    ]


def _add_probes(path: Path, records: Records) -> bool:
    """What is on record stays: a card that disagrees with it is a failure, to be looked into."""
    record = read_probes(path)
    new = {
        name: found for name, found in records.new_probes.items() if name not in record["results"]
    }
    if new:
        record["results"] |= {name: found["result"] for name, found in new.items()}
        record.setdefault("elsewhere", {}).update(
            (name, found["on"]) for name, found in new.items()
        )
        path.write_bytes(lzma.compress(json.dumps(record).encode()))
    return bool(new)
