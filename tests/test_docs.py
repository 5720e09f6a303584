"""Runs the Python blocks of README.md and docs/, each page as one script."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def script_of(page):
    """The page with all but its Python blanked, so that a traceback has the page's line numbers."""
    lines, inside = [], False
    for line in page.read_text(encoding="utf-8").splitlines():
        is_fence = line.startswith("```")
        lines.append(line if inside and not is_fence else "")
        inside = line == "```python" if is_fence else inside
    return "\n".join(lines)


@pytest.mark.parametrize("page", [p for p in PAGES if script_of(p).strip()], ids=lambda p: p.name)
def test_the_code_runs(page, simulator, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXCONV_CACHE_DIR", str(tmp_path))
    exec(compile(script_of(page), page, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^)#:]+)[)#]", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
