"""The public names and parameters. `fixtures/api.json` lists those released, which must stay.

After adding to the API, run this file as a script to add to that list.
"""

import inspect
import json
from pathlib import Path

import pytest

import nbdiff as nd

RELEASED = Path(__file__).parent / "fixtures" / "api.json"
PREFIXES = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "*..."}


def parameters(thing):
    """Each as "name", "name=" if it has a default, and with a leading "*" if it is keyword-only."""
    function = thing.__init__ if inspect.isclass(thing) else thing
    if not inspect.isfunction(function) or thing is nd.Tensor:
        return []
    found = inspect.signature(function).parameters.values()
    return [PREFIXES.get(p.kind.name, "") + p.name + "=" * (p.default is not p.empty) for p in found]


def public(name, thing):
    yield name, parameters(thing)
    is_ours = getattr(thing, "__module__", getattr(thing, "__name__", "")).startswith("nbdiff")
    if is_ours and (inspect.ismodule(thing) or inspect.isclass(thing)):
        for member in dir(thing):
            if not member.startswith("_") and not hasattr(Exception, member):
                yield from public(f"{name}.{member}", getattr(thing, member))


def still_serves(old, new):
    """Whether every call that fitted the old parameters fits the new."""
    kept = {x.strip("*=") for x in old} <= {x.strip("*=") for x in new}
    positional = [x.rstrip("=") for x in old if not x.startswith("*")]
    in_order = positional == [x.rstrip("=") for x in new[: len(positional)]]
    required = {x.strip("*") for x in new if not x.endswith("=") and "..." not in x}
    return kept and in_order and required <= {x.strip("*") for x in old}


def test_what_was_released_still_works_and_nothing_else_is_exposed():
    now = dict(public("nd", nd))
    released = {name: text.split() for name, text in json.loads(RELEASED.read_text()).items()}
    assert now.keys() == released.keys()
    assert [name for name, old in released.items() if not still_serves(old, now[name])] == []


@pytest.mark.parametrize("new", ["b a=", "a", "a b", "a b= c", "a *b="])
def test_a_breaking_signature_is_noticed(new):
    assert still_serves(["a", "b="], ["a", "b=", "*c="]) and not still_serves(["a", "b="], new.split())


def test_names_from_other_libraries_point_to_ours():
    with pytest.raises(AttributeError, match=r"nd\.jacobian"):
        _ = nd.jacfwd


if __name__ == "__main__":
    found = {name: " ".join(listed) for name, listed in public("nd", nd)}
    RELEASED.write_text(json.dumps(found | json.loads(RELEASED.read_text()), indent=0, sort_keys=True) + "\n")
