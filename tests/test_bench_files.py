"""`jaxconv bench --load` on files as they were released, and as people edit and merge them."""

import json
import pathlib

import pytest

from jaxconv.__main__ import main
from jaxconv._tools.bench.report import Report

RELEASED = pathlib.Path(__file__).parent / "data/bench-v1.json"


@pytest.fixture
def run():
    return json.loads(RELEASED.read_text())


@pytest.fixture
def load(tmp_path, capsys):
    """The exit code and the output for a file with this content."""

    def load(content, *arguments, encoding="utf-8"):
        path = tmp_path / "run.json"
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        code = main(["bench", "--load", str(path), *map(str, arguments)])
        return code, "".join(capsys.readouterr())

    return load


def test_the_first_format_opens_whole(run, load, tmp_path):
    code, output = load(run, "--json", tmp_path / "again.json")
    assert code == 0
    assert "resnet50_3x3_256 forward bfloat16 48.4 612 75% 43.9 0.91" in " ".join(output.split())
    assert json.loads((tmp_path / "again.json").read_text()) == run


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_letter_case_and_windows_files_change_nothing(run, load, encoding):
    want = load(run)
    run["flops_per_second"] = {"BFloat16": run["flops_per_second"]["bfloat16"]}
    run["rows"][0] |= {"dtype": "Bfloat16 ", "operation": "FORWARD", "kind": "Wide"}
    assert load(json.dumps(run, indent=1).replace("\n", "\r\n"), encoding=encoding) == want


def test_merged_runs_show_every_row(run, load):
    run["rows"] += [{**row, "dtype": "Float32"} for row in run["rows"]]
    code, output = load(run | {"planned_rows": 4})
    assert code == 0
    assert "missing" not in output
    assert "float32 all 3 1.01 0.92 0.91" in " ".join(output.split())


def places(value):
    """Each container in a nest of them, with each of its keys."""
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_no_missing_or_mistyped_field_gives_a_traceback(run, load, tmp_path):
    del run["rows"][1:]
    refused = 0
    for holder, key in list(places(run)):
        kept = holder[key]
        for wrong in (None, "text", [[]], {"a": []}, -1, 0, 1e999, "removed"):
            holder[key] = wrong
            if wrong == "removed" and isinstance(holder, dict):
                del holder[key]
            code, output = load(run, "--best", "--markdown", tmp_path / "run.md")
            assert code != 2 or "run.json is not a file that" in output
            refused += code == 2
        holder[key] = kept
    assert refused > 100


def test_an_error_names_the_row_and_the_key(run, load):
    del run["rows"][1]["results"]["lax"]["seconds"]
    assert "lax's result in row 2 has no 'seconds'" in load(run)[1]
    assert "nested too deeply" in load("[" * 100_000)[1]


def test_names_stay_text_in_tables_and_charts(run, load, tmp_path):
    name = "a|b <img src=x> *c* _d_ [e](f) $\\g$ &amp;\nh"
    run["rows"][0]["name"] = run["environment"]["device"] = name
    run["rows"][1]["results"]["lax"]["failure"] = name
    page, chart = tmp_path / "run.md", tmp_path / "run.SVG"
    assert load(run, "--markdown", page, "--chart", chart)[0] == 0
    shown = r"a\|b &lt;img src=x&gt; \*c\* \_d\_ \[e\](f) \$\\g\$ &amp;amp; h"
    assert page.read_text(encoding="utf-8").count(shown) == 3
    assert "| resnet50_3x3_256 | backward_data |" in page.read_text(encoding="utf-8")
    assert r"$\g$" in chart.read_text(encoding="utf-8")


@pytest.mark.parametrize("flag", ["--markdown", "--chart"])
def test_no_output_overwrites_the_input_or_another_output(run, load, tmp_path, flag):
    (tmp_path / "link.svg").symlink_to(tmp_path / "run.json")
    for arguments in ([tmp_path / "link.svg"], [tmp_path / "a.svg", "--json", tmp_path / "a.svg"]):
        code, output = load(run, flag, *arguments)
        assert (code, "would overwrite" in output) == (2, True)
    assert len(Report.load(tmp_path / "run.json").rows) == 3


def test_a_run_without_sustained_times_says_so(run, load):
    assert "has no sustained times" in load(run, "--sustained")[1]
    for result in run["rows"][0]["results"].values():
        result["sustained_seconds"] = 1e-4
    assert "bfloat16 all 1 1.00 1.00 1.00" in " ".join(load(run, "--sustained")[1].split())
