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


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "DESIGN.md"], ids=lambda p: p.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), (file, anchor)
    paths = re.findall(r"`((?:\.ci|cmake|docs|ffi|jaxconv|tests)/[\w./-]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
