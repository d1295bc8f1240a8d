"""Run the Python blocks of each page, in order and in one namespace."""

import re
import runpy

import pytest

from support import ROOT


def script_of(page):
    """The page with all but its Python blanked out, so that a traceback's line numbers are the page's."""
    text = page.read_text(encoding="utf-8")
    lines = [""] * (text.count("\n") + 1)
    for block in re.finditer(r"^( *)```python\n(.*?)^\1```", text, re.MULTILINE | re.DOTALL):
        for number, line in enumerate(block[2].splitlines(), text.count("\n", 0, block.start(2))):
            lines[number] = line.removeprefix(block[1])
    return "\n".join(lines)


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if script_of(page).strip()]


def marked(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.avx2_on_amd] * ("init_cache" in script_of(page)))


@pytest.mark.parametrize("page", list(map(marked, PAGES)))
def test_the_snippets_run(page, tmp_path, monkeypatch):
    script = tmp_path / f"{page.stem}_page.py"  # a real file, in which `inspect` and Numba find the source
    script.write_text(script_of(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


def test_blocks_keep_their_lines_and_lose_their_indent(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Text\n```python\na = 1\n```\n```sh\nls\n```\n- item\n  ```python\n  b = 2\n  ```\n")
    assert {i: line for i, line in enumerate(script_of(page).split("\n"), 1) if line} == {3: "a = 1", 10: "b = 2"}
