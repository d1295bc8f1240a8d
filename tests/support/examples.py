"""Running the scripts in `examples/`."""

import runpy

from support import ROOT


def run(name, monkeypatch, *arguments):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
