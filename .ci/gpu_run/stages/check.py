"""Runs the trials of `jaxconv check` for the kernels that have not passed here as they are now."""

import collections
from collections.abc import Iterator

from gpu_run.journal import Finding
from gpu_run.run import Run
from jaxconv._tools import record
from jaxconv._tools.check import run_trials, untested_first
from jaxconv._tools.trials import Trial, trials

_MOST_FAILURES = 3  # Of one family, whose fault they then probably share.
_REHEARSED = ("expand", "grouped_weight")  # Between them they split a sum, too.


def outcome(test: str, subject: str, source: str, failure: str | None) -> Finding:
    value = {"test": test, "subject": subject, "source": source}
    return Finding("outcomes", f"{test} {subject}", value, failure)


def is_in_scope(family: str, implementation: str) -> bool:
    return implementation == "cuda" or family in _REHEARSED


def trials_by_family(implementation: str) -> dict[str, list[Trial]]:
    found = collections.defaultdict(list)
    for trial in trials(implementation):
        found[trial[1].plan["family"]].append(trial)
    return {name: own for name, own in found.items() if is_in_scope(name, implementation)}


def check(run: Run) -> Iterator[Finding]:
    """A fault costs a new process, so a kernel's first failure ends its trials."""
    sources = record.built_kernels()
    missing = run.missing("check", sources)
    statuses = run.records.statuses(run.card, "check", sources)
    failed = {symbol for symbol in sources.keys() - missing.keys() if statuses[symbol] == "failed"}
    families = trials_by_family(run.implementation)
    members = {name: {c.plan["symbol"] for _, c in own} for name, own in families.items()}

    def is_moot(trial: Trial) -> bool:
        plan = trial[1].plan
        return plan["symbol"] in failed or len(failed & members[plan["family"]]) >= _MOST_FAILURES

    # Family by family, so that kernels finish all along and not only at the end.
    every = [trial for own in families.values() for trial in own if not is_moot(trial)]
    wanted = [trial for trial in every if missing.keys() & set(trial[1].plan["symbols"])]
    remaining = collections.Counter(s for _, c in wanted for s in c.plan["symbols"])
    for name, (_, candidate), failure in run_trials(untested_first(wanted, statuses), is_moot):
        if failure:
            failed.add(main := candidate.plan["symbol"])
            yield outcome("check", main, sources[main], f"{name}: {failure}")
            continue
        for symbol in candidate.plan["symbols"]:
            remaining[symbol] -= 1
            if symbol in missing and not remaining[symbol]:
                yield outcome("check", symbol, sources[symbol], None)
