"""The public names, parameters and default values. `data/api.json` lists those released, which must stay.

After adding to the API, run `python -m integration.test_api` in `tests/` to add to that list.
"""

import ast
import inspect
import json
import re

import pytest

import nbdiff as nd
from nbdiff.core.tensor import INTERNAL
from support import DATA, ROOT

RELEASED = DATA / "api.json"
PREFIXES = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "*..."}


def parameters(thing):
    """Each as "name" or "name=default", and with a leading "*" if it is keyword-only."""
    function = thing.__init__ if inspect.isclass(thing) else thing
    if not inspect.isfunction(function) or thing is nd.Tensor:
        return []
    found = inspect.signature(function).parameters.values()
    defaults = ["" if p.default is p.empty else f"={p.default!r}".replace(" ", "") for p in found]
    return [PREFIXES.get(p.kind.name, "") + p.name + default for p, default in zip(found, defaults)]


def public(name, thing):
    yield name, parameters(thing)
    is_ours = getattr(thing, "__module__", getattr(thing, "__name__", "")).startswith("nbdiff")
    if is_ours and (inspect.ismodule(thing) or inspect.isclass(thing)):
        for member in dir(thing):
            if not member.startswith("_") and member not in INTERNAL and not hasattr(Exception, member):
                yield from public(f"{name}.{member}", getattr(thing, member))


def name_of(parameter):
    return parameter.lstrip("*").partition("=")[0]


def still_serves(old, new):
    """Whether every call that fitted the old parameters fits the new, and gets the same defaults."""
    kept = set(map(name_of, old)) <= set(map(name_of, new))
    positional = [name_of(x) for x in old if not x.startswith("*")]
    in_order = positional == [x.partition("=")[0] for x in new[: len(positional)]]
    required = {name_of(x) for x in new if "=" not in x and "..." not in x} - {"self"}
    same_defaults = {x.lstrip("*") for x in old if "=" in x} <= {x.lstrip("*") for x in new}
    return kept and in_order and same_defaults and required <= set(map(name_of, old))


def test_what_was_released_still_works_and_nothing_else_is_exposed():
    now = dict(public("nd", nd))
    released = {name: text.split() for name, text in json.loads(RELEASED.read_text()).items()}
    assert now.keys() == released.keys()
    assert [name for name, old in released.items() if not still_serves(old, now[name])] == []


@pytest.mark.parametrize("new", ["b=1 a", "a", "a b", "a b=1 c", "a *b=1", "a b=2", "a b=1.0"])
def test_a_breaking_signature_is_noticed(new):
    assert still_serves(["a", "b=1"], ["a=0", "b=1", "*c=2"]) and not still_serves(["a", "b=1"], new.split())


def test_only_the_core_reads_the_private_members_of_a_tensor():
    private = {name for name in dir(nd.Variable) if re.fullmatch("_[a-z_]+[a-z]", name)}
    outside = [path for path in (ROOT / "nbdiff").rglob("*.py") if path.parent.name != "core"]
    nodes = [(path.name, node) for path in outside for node in ast.walk(ast.parse(path.read_text()))]
    assert {"_links", "_read"} <= private and not set(INTERNAL) & set(dir(nd.ones(1)))
    assert [(name, x.lineno) for name, x in nodes if isinstance(x, ast.Attribute) and x.attr in private] == []


def test_names_from_other_libraries_point_to_ours():
    with pytest.raises(AttributeError, match=r"nd\.jacobian"):
        _ = nd.jacfwd


if __name__ == "__main__":
    found = {name: " ".join(listed) for name, listed in public("nd", nd)}
    RELEASED.write_text(json.dumps(found | json.loads(RELEASED.read_text()), indent=0, sort_keys=True) + "\n")
