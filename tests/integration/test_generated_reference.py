"""The reference and the stubs are current, and have every public name."""

import json
import re
import runpy
import subprocess
import sys
from importlib.util import find_spec

import pytest

import nbdiff as nd
from integration.test_api import public
from support import ROOT

NAMES = [name for name, _ in public("nd", nd)]


@pytest.mark.parametrize(("tool", "function"), [("make_reference", "pages"), ("make_stubs", "stubs")])
def test_generated_files_are_current(tool, function):
    for path, text in runpy.run_path(str(ROOT / "tools" / f"{tool}.py"))[function]().items():
        assert path.read_text(encoding="utf-8") == text, f"run `python tools/{tool}.py`"


def test_the_reference_has_every_public_name():
    text = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("reference.md", "api.md"))
    words = {word for code in re.findall("`[^`\n]+`", text) for word in re.findall(r"\w+", code)}
    assert [name for name in NAMES if name.rpartition(".")[2] not in {*words, *dir(tuple)}] == []


@pytest.mark.skipif(not find_spec("pyright"), reason="needs the `lint` extra")
def test_editors_know_every_public_name_and_no_other(tmp_path):
    mistakes = ["nd.expp", "nd.ones(2).summ", "nd.exp(1, 2)", "nd.sum(1, axes=2)", "nd.special.gama", "nd.nn.Dens"]
    (script := tmp_path / "names.py").write_text("\n".join(["import nbdiff as nd", *NAMES, *mistakes]))
    command = sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable, script
    found = json.loads(subprocess.run(command, capture_output=True, cwd=ROOT).stdout)["generalDiagnostics"]
    lines = script.read_text().splitlines()
    assert [lines[x["range"]["start"]["line"]] for x in found if x["severity"] == "error"] == mistakes
