"""A pickle that any release wrote loads, and behaves as it did there."""

import operator
import pickle

import pytest
from numpy.testing import assert_allclose

import nbdiff as nd
from support.pickled import CASES, FOLDER, arrays_from

RELEASES = sorted(folder.name for folder in FOLDER.iterdir())
FILES = [path for path in sorted(FOLDER.glob("*/*.pickle")) if path.stem != "callables"]


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_an_object_does_what_it_did_when_it_was_saved(path):
    pickled, expected = pickle.loads(path.read_bytes())
    for found, saved in zip(arrays_from(path.stem, pickle.loads(pickled)), expected, strict=True):
        assert (found.shape, found.dtype) == (saved.shape, saved.dtype)
        assert_allclose(found, saved, rtol=1e-4 if saved.dtype == "f4" else 1e-12, atol=1e-6 * (saved.dtype == "f4"))


@pytest.mark.parametrize("release", RELEASES)
def test_a_public_name_loads_as_what_it_is_today(release):
    saved = pickle.loads((FOLDER / release / "callables.pickle").read_bytes())
    assert len(saved) > 300
    assert [name for name, thing in saved.items() if thing is not operator.attrgetter(name)(nd)] == []


def test_every_case_has_a_pickle():
    assert {path.stem for path in FILES} == set(CASES)
