import runpy

from support import ROOT


def test_the_op_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run `python docs/make_reference.py`"
