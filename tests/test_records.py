"""The defaults and the published figures follow from what GPUs have recorded."""

import functools
import statistics

import fingerprints
import pytest
from gpu_run import ROOT, cost_model, defaults
from gpu_run.fold import derived_files
from gpu_run.journal import Entry
from gpu_run.keys import convolution_of
from gpu_run.records import Records
from harness import fusing, layer, needs_cuda_build

import jaxconv
from jaxconv._primitives.primitive import run
from jaxconv._selection.cache import Tuned, key_of
from jaxconv._tools import record
from jaxconv._tools.bench.layers import OPERATIONS, shipped_layers
from jaxconv._tools.bench.report import seconds, speedup

pytestmark = needs_cuda_build

RECORDS = Records.load(ROOT)
H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"


def test_tables_and_figures_are_those_of_the_records():
    stale = [
        str(path)
        for path, text in derived_files(ROOT, RECORDS)
        if (ROOT / path).read_text(encoding="utf-8") != text
    ]
    assert not stale, "run .ci/gpu fold"


def test_the_extension_knows_its_kernels_sources():
    assert record.built_kernels() == fingerprints.of_kernels()


def test_a_kernels_hash_follows_the_code_that_it_includes(monkeypatch):
    def changed_by(edit):
        texts = fingerprints.read_headers()
        texts = {name: edit(text) if "/wgmma.cuh" in name else text for name, text in texts.items()}
        with monkeypatch.context() as patch:
            patch.setattr(fingerprints, "read_headers", lambda: texts)
            return {s for s, h in fingerprints.of_kernels().items() if h != before[s]}

    before = fingerprints.of_kernels()
    assert not changed_by(lambda text: f"// A comment.\n\n{text}")
    assert changed_by(lambda text: f"{text}int x;") == {s for s in before if "hopper" in s}


def choice(key, device, implementation=None):
    convolution = convolution_of(key)
    f = functools.partial(run, convolution, implementation=implementation)
    [row] = jaxconv.explain(f, *convolution.operands, device=device)
    return row


@pytest.mark.parametrize("card", RECORDS.timings)
def test_a_measured_row_runs_the_fastest_thing_measured(card):
    timed = defaults.timed_layers(RECORDS, card)
    swept = {row["key"]: row["candidates"] for row in RECORDS.sweep.get(card, {}).values()}
    assert timed
    for key, row in ((key, row) for key, row in timed.items() if speedup(row, "lax")):
        plans = [plan for plan in swept.get(key, []) if plan["seconds"]]
        best = min(plans, key=lambda plan: plan["seconds"], default=row["plans"][key])
        split = f" split_k={best['split_k']}" * (best["split_k"] > 1)
        assert choice(key, card, "cuda").tiling == best["scheme"] + split
        if best.items() >= row["plans"][key].items():
            lost = seconds(row, "lax") < seconds(row)
            assert choice(key, card).implementation == ("xla" if lost else "cuda")


def test_a_card_of_the_same_chip_borrows_the_table_and_others_do_not():
    table = defaults.table(RECORDS, H200)
    lost = next(key for key, tuned in table.items() if tuned.use_xla)
    assert choice(lost, "gh200").reason.startswith("XLA was measured to be faster on NVIDIA H")
    assert choice(lost, "h100-pcie").implementation == "cuda"


def test_the_cost_model_is_near_every_timed_row():
    timed = {
        (card, key, row["plans"][key]["scheme"])
        for card in RECORDS.timings
        for key, row in defaults.timed_layers(RECORDS, card).items()
        if seconds(row)
    }
    found = [c for c in cost_model.comparisons(RECORDS) if (c.card, c.key, c.scheme) in timed]
    assert {(c.card, c.key, c.scheme) for c in found} == timed
    # Only the Hopper kernels' constants are fitted. Refit rather than widen these.
    for errors, median, worst in (
        ([c.error for c in found if c.family.startswith("hopper")], 0.1, 0.45),
        ([c.error for c in found], 0.15, 1.0),
    ):
        assert statistics.median(errors) < median
        assert max(errors) < worst


def test_a_key_says_all_of_its_convolution():
    every = [one.convolution(o) for one in shipped_layers(True)[::4] for o in OPERATIONS]
    plain = layer((2, 8, 16), 3, 8, "float16", padding=((-1, 2),))
    fused = fusing(plain, bias_dtype=plain.lhs_dtype, residual=True, activation="gelu")
    for convolution in (*every, fused):
        assert convolution_of(key_of(convolution)) == convolution


def entry(kind, name, value, card=H100, date="2030-01-02", failure=None):
    where = {"driver": "600", "commit": "abc", "extension": "e"}
    return Entry(kind, name, value, failure, card=card, date=date, **where)


def timing(scheme, ours, theirs, failure=None, **options):
    results = {"jaxconv": {"seconds": ours, "failure": failure}, "lax": {"seconds": theirs}}
    row = {"kind": "wide", "plans": {"key": {"scheme": scheme, "split_k": 1}}, "results": results}
    return entry("timings", "row", row, **options)


def swept(key="key", bare="key", more=(), **times):
    plans = [
        {"scheme": s, "split_k": 1, "seconds": t, "unproven": s == "unproven"}
        | {"failure": None if t else s}
        for s, t in times.items()
    ]
    return entry("sweep", key, {"key": key, "bare": bare, "candidates": plans, **dict(more)})


@pytest.mark.parametrize(
    ("entries", "tuned"),
    [
        ([timing("a", 5, 6)], Tuned(False, "a", 1)),
        ([timing("a", 5, 4)], Tuned(True, "a", 1)),
        ([timing("a", None, 4, "wrong result")], Tuned(True)),
        ([timing("a", None, 4, "timing failed")], None),
        ([swept("bare", "bare", wrong=None), swept(bare="bare", a=5)], Tuned(True, "a", 1)),
        ([swept(RESOURCE_EXHAUSTED=None)], None),
        ([timing("a", 5, 4), timing("b", 3, 4, date="2030-01-01")], Tuned(True, "a", 1)),
        ([timing("a", 5, 4), swept(a=5, b=3, wrong=None)], Tuned(False, "b", 1)),
        ([timing("a", 5, 4), swept(a=3, b=6)], Tuned(True, "a", 1)),
        ([timing("a", 5, 4, card=H200), swept(a=5, b=3)], Tuned(True, "b", 1)),
        ([swept(a=5, b=3)], Tuned(False, "b", 1)),
        ([swept(unproven=5)], None),
        ([swept(wrong=None)], Tuned(True)),
        ([swept(more={"lax_seconds": 4}, a=5, b=3)], Tuned(False, "b", 1)),
        ([swept(more={"lax_seconds": 2}, a=5, b=3)], Tuned(True, "b", 1)),
        ([swept(more={"lax_seconds": 4}, a=3, wrong=None)], Tuned(True)),
        ([swept(more={"lax_seconds": None}, a=5)], None),
    ],
)
def test_a_default_is_the_fastest_right_thing_that_was_measured(entries, tuned):
    records = Records({})
    for one in entries:
        records.add(one)
    assert defaults.table(records, H100).get("key") == tuned


@pytest.mark.parametrize("card", RECORDS.timings)
def test_new_results_fold_into_those_of_a_card_on_record(card):
    records = Records.load(ROOT)
    name, row = next(iter(records.timings[card].items()))
    header = {k: v for k, v in records.headers[card, row["dtype"]].items() if k != "run"}
    outcome = {"test": "sanitizer", "subject": "jaxconv_reduce", "source": "new"}
    for kind, key, value in [
        ("headers", row["dtype"], header | {"bytes_per_second": 9.876e12}),
        ("timings", name, row),
        ("outcomes", "sanitizer", outcome),
        ("profiles", name, {"label": name}),
        ("notes", name, {}),
    ]:
        records.add(entry(kind, key, value, card))
    pages = {str(path): text for path, text in derived_files(ROOT, records)}
    assert "9876 GB/s" in pages["docs/performance.md"]
    assert "abc" in pages["README.md"]


def test_a_kernel_stands_by_its_latest_outcome_on_that_card():
    records = Records({})
    for subject, source, failure in [("a", "1", None), ("b", "0", None), ("c", "1", "wrong")]:
        value = {"test": "check", "subject": subject, "source": source}
        records.add(entry("outcomes", subject, value, failure=failure))
        records.add(entry("outcomes", subject, value | {"source": "x"}, date="2030-01-01"))
    sources = dict.fromkeys("abcd", "1")
    assert list(records.statuses(H100, "check", sources).values()) == [
        *("passed", "changed", "failed", "never")
    ]
    assert set(records.statuses(H200, "check", sources).values()) == {"never"}
    assert set(records.statuses(H100, "sanitizer", sources).values()) == {"never"}
