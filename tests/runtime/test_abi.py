import re
from pathlib import Path

import numba
import numpy as np
import pytest

import nbdiff as nd
from nbdiff.compiler.executable import Refused
from nbdiff.runtime import abi
from nbdiff.transforms.update import run_updating


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("ARRAY_DATA", abi.ARRAY_DATA + 1),
        ("ARRAY_BASE", abi.ARRAY_BASE + 1),
        ("TUPLE_ITEMS", abi.TUPLE_ITEMS - 1),
        ("LENGTH", abi.LENGTH - 1),
        ("_NUMPY_ABI", 0x03000000),
        ("_ARRAY_FIELDS", abi._ARRAY_FIELDS[::-1]),
        ("_RETURNED_NONE", -1),
    ],
)
def test_a_wrong_assumption_raises_and_names_the_versions(monkeypatch, name, wrong):
    abi.verify.__wrapped__()
    monkeypatch.setattr(abi, name, wrong)
    with pytest.raises(RuntimeError, match=f"numpy {np.__version__}, numba {numba.__version__}.*assumes"):
        abi.verify.__wrapped__()


def test_no_other_module_imports_what_is_private():
    private = re.compile(r"^\s*(from|import) (numba\.(core|np|cpython|parfors)|numpy\.[\w.]*\b_)", re.MULTILINE)
    files = Path(nd.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["abi.py"]


def test_an_update_that_is_always_refused_gives_up():
    def refuse(*_):
        raise Refused

    with pytest.raises(RuntimeError, match="in place"):
        run_updating(refuse, [nd.Variable(1.0)], [])
