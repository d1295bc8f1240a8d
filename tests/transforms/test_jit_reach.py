"""State that a `jit` function reaches through objects, containers and arrays, and other libraries' arguments."""

import dataclasses
import sys
import types

import numpy as np
import optree
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import nbdiff as nd


def accumulated(x, t):
    x = x.copy()
    x += t
    return x


def masked(x, t):
    x = x.copy()
    x[t > 1.5] = 0.0
    return x


@pytest.mark.parametrize(
    "use",
    [
        accumulated,
        masked,
        lambda x, t: nd.jit(nd.multiply)(x, t),
        lambda x, t: nd.cond(x[0] > 0, nd.sin, nd.cos, t),
        lambda x, t: nd.while_loop(lambda y: y[0] < 50, lambda y: y * 2, t),
        lambda x, t: x * float(t.numpy()[0]),
        lambda x, t: nd.vmap(lambda a, b: a * b, (0, None))(x, t),
    ],
)
def test_a_write_to_a_captured_tensor_is_seen_whatever_its_first_use(use):
    x, t = nd.ones(2), nd.asarray([1.0, 2.0])
    f = nd.jit(lambda x: use(x, t))
    f(x)
    t *= 7
    assert_allclose(f(x), use(x, t))


class Slotted:
    __slots__ = ("rate",)

    def __init__(self):
        self.rate = 1.0


class Settings:
    rate = 1.0

    @property
    def doubled(self):
        return 2 * self.rate


def set_rate(holder):
    holder.rate = 5.0


STATES = {
    "attribute": (lambda: types.SimpleNamespace(rate=1.0), lambda s: s.rate, set_rate),
    "slot": (Slotted, lambda s: s.rate, set_rate),
    "property": (Settings, lambda s: s.doubled, set_rate),
    "nested item": (lambda: {"a": [1.0, 2.0]}, lambda s: s["a"][1], lambda s: s["a"].__setitem__(1, 9.0)),
    "new key": (dict, lambda s: s.get("a", 1.0), lambda s: s.update(a=2.0)),
    "length": (lambda: [1.0], sum, lambda s: s.append(2.0)),
    "computed key": (
        lambda: {"b": 1.0, "w0": nd.ones(())},
        lambda s: s["b"] + s[f"w{0 + len(s) - 2}"],
        lambda s: s.__setitem__("w" + str(len(s) - 2), nd.zeros(())),
    ),
    "computed name": (lambda: types.SimpleNamespace(rate=1.0), lambda s: getattr(s, "etar"[::-1]), set_rate),
    "numbered key": (lambda: {"b": 1.0, "w2": 2.0}, lambda s: s["b"] + s[f"w{len(s)}"], lambda s: s.update(w2=5.0)),
    "long list": (lambda: [1.0] * 500, sum, lambda s: s.__setitem__(77, 9.0)),
    "one element": (lambda: np.ones(4000), np.sum, lambda s: s.__setitem__(1234, 5.0)),
    "large array": (lambda: np.ones((300, 300), order="F"), lambda s: s, lambda s: s.__isub__(0.5)),
    "view": (lambda: np.ones((600, 300))[::2, 1:], lambda s: s.T, lambda s: s.__isub__(0.5)),
}


@pytest.mark.parametrize(("make", "read", "change"), STATES.values(), ids=STATES)
def test_changed_state_selects_a_new_trace_and_unchanged_state_does_not(make, read, change):
    state, traces = make(), []
    f = nd.jit(lambda x: traces.append(None) or x * read(state))
    f(2.0), f(2.0)
    change(state)
    assert_allclose(f(2.0), 2 * read(state))
    assert len(traces) == 2


def test_state_that_the_function_does_not_read_may_change():
    class Trainer:
        def __init__(self):
            self.log, self.epoch, self.table = [], 0, {"scale": 2.0, "steps": 0}

        @nd.jit
        def step(self, x):
            traces.append(None)
            return x * self.table["scale"]

    trainer, traces = Trainer(), []
    for trainer.epoch in range(3):
        trainer.log.append(trainer.step(1.0))
        trainer.table["steps"] += 1
    assert len(traces) == 1


def test_a_function_that_changes_an_ndarray_does_so_at_each_call():
    count = np.zeros(1)
    f = nd.jit(lambda x: x * np.add(count, 1, out=count))
    assert [f(1.0).item() for _ in range(3)] == [1, 2, 3]


class Stack(nd.nn.Module):
    def __init__(self):
        self.blocks, self.seen = [nd.nn.Sequential(nd.sin)], 0

    def call(self, x, counts=False):
        self.seen += counts
        return self.blocks[0](x)


def test_a_module_notices_a_replaced_layer_and_reports_its_own_counter():
    f = nd.jit(nd.nn.Sequential(stack := Stack()))
    f(0.0)
    stack.blocks[0] = nd.cos
    assert f(0.0) == 1
    with pytest.warns(UserWarning, match="'seen'"):
        nd.jit(stack)(0.0, counts=True)


def test_variables_of_a_first_call_that_fails_keep_their_first_values():
    made = []

    @nd.jit
    def f(x, i):
        made.extend([] if made else [nd.Variable(x + 1)])
        return made[0].assign_add(x)[i]

    with pytest.raises(IndexError):
        f(np.ones(2), np.array(2))
    assert f(np.ones(2), np.array(1)) == 3


@pytest.mark.parametrize(
    "f", [lambda w, s: w * s.std(), lambda w, s: w * s[0], lambda w, s: w * (s - 1).mean(), lambda w, s: w * np.sum(s)]
)
def test_a_pandas_column_keeps_its_meaning(f):
    jitted, w = nd.jit(lambda w, s: nd.jit(f)(w, s)), nd.asarray(2.0)
    for last in 1.0, 7.0:
        column = pd.Series([4.0, np.nan, 2.0, last], index=[3, 2, 1, 0])
        assert_allclose(jitted(w, column), f(w, column))


def test_a_column_that_only_meets_tensors_is_live():
    traces = []
    f = nd.jit(lambda w, x, y: traces.append(None) or nd.sum((y - x * w) ** 2) / len(x))
    assert [f(nd.asarray(1.0), pd.Series([k, k]), pd.Series([1.0, 1.0])).item() for k in (1.0, 3.0)] == [0, 4]
    assert len(traces) == 1


@dataclasses.dataclass(frozen=True)
class Line:
    slope: float
    offset: float


class Pair:
    def __init__(self, slope, offset):
        self.slope, self.offset = slope, offset


optree.register_pytree_node(Pair, lambda p: ((p.slope, p.offset), None), lambda _, x: Pair(*x), namespace="theirs")


@pytest.mark.parametrize("kind", [Line, Pair])
def test_dataclasses_and_registered_types_are_structures(mode, kind):
    gradient = mode(nd.grad(lambda p: nd.sum(p.slope * p.offset)))(kind(np.array([2.0]), np.array([3.0])))
    assert (type(gradient), gradient.slope.item(), gradient.offset.item()) == (kind, 3, 2)
    swapped = mode(nd.vmap(lambda p: kind(p.offset, p.slope)))(kind(np.zeros(2), np.ones(2)))
    last, _ = mode(lambda p: nd.scan(lambda p, _: (kind(p.slope * 2, p.offset), None), p, length=2))(swapped)
    assert last.slope.tolist() == [4, 4]


def test_a_dataclass_of_settings_stays_a_python_object():
    line = Line(2.0, 1.0)
    assert nd.jit(lambda x, p: x * 3 if p.slope > 1 else x)(1.0, line) == 3
    assert nd.vmap(lambda x, p: x * (p is line), (0, None))(np.ones(1), line) == 1


def test_a_changed_set_selects_a_trace():
    terms = {"a"}
    f = nd.jit(lambda x: 2 * x if "b" in terms else x)
    assert f(1.0) == 1
    terms ^= {"a", "b"}
    assert f(1.0) == 2


def test_a_module_that_is_imported_inside_is_watched(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("gain, shift = 2.0, 0.0")
    monkeypatch.syspath_prepend(tmp_path)

    @nd.jit
    def f(x):
        import late_settings
        from late_settings import shift

        return late_settings.gain * x + shift

    assert f(1.0) == 2
    sys.modules["late_settings"].gain = 5.0
    assert f(1.0) == 5
    sys.modules["late_settings"].shift = 1.0
    assert f(1.0) == 6
