import errno
import json
import os
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import nbdiff as nd
from nbdiff.optim import SAM, SGD, Adam, AdamW
from support import DATA
from support.processes import posix_only

FIXTURE = DATA / "version_1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def fresh():
    return {"w": nd.Variable([1.0, -2.0]), "optimizer": Adam(0.1)}


def rewrite(path, change):
    with safe_open(FIXTURE, "numpy") as file:
        metadata, arrays = file.metadata(), load_file(FIXTURE)
    change(arrays, metadata)
    save_file(arrays, path, metadata)


def test_version_1_stays_readable():
    """The fixture is `fresh()` after one step with the gradient [3, -4]."""
    nd.restore(FIXTURE, tree := {"w": nd.Variable([0.0, 0.0]), "optimizer": Adam(7.0)})
    assert_allclose(tree["w"].numpy(), [0.9, -1.9])
    tree["optimizer"].apply_gradients([([0.0, 0.0], tree["w"])])
    move = 0.1 * (0.09 / 0.19) / np.sqrt(0.000999 / 0.001999)
    assert_allclose(tree["w"].numpy(), [0.9 - move, -1.9 + move])
    assert tree["optimizer"].iterations.item() == 2


def test_a_resumed_run_is_bit_identical(mode, path):
    def start():
        w, schedule = nd.Variable(np.array([1, -2], "f4")), nd.optim.schedules.ExponentialDecay(0.1, 1, 0.5)
        sam = SAM(AdamW(schedule))
        return {"w": w, "sam": sam}, mode(lambda: sam.minimize(lambda: nd.sum(w * w), [w]))

    tree, step = start()
    step(), step()
    nd.save(path, tree)
    expected = [step().item() for _ in range(3)]
    for resumed, again in start(), (tree, step):  # with no state yet, and with a step that is already traced
        nd.restore(path, resumed)
        assert [again().item() for _ in range(3)] == expected


def test_state_newer_than_the_file_is_forgotten(mode, path):
    nd.save(path, tree := fresh())
    step = mode(lambda g: tree["optimizer"].apply_gradients([(g, tree["w"])]))
    step(np.array([5.0, 5.0]))
    nd.restore(path, tree)
    step(np.array([-1.0, 1.0]))
    assert_allclose(tree["w"].numpy(), [1.1, -2.1])


def test_any_nesting_and_every_dtype_with_shared_variables_once(path):
    def tree(value):
        shared, pair = nd.Variable(np.full((2, 3), value, "f4")), namedtuple("Pair", "left right")
        others = [nd.Variable(np.full(shape, value, dtype)) for shape, dtype in [((), "?"), ((0, 2), "i1"), (1, "u8")]]
        return {"z": shared, "a": pair(shared, None), 3: others}

    nd.save(str(path), tree(1))
    assert sorted(load_file(path)) == ["3.0", "3.1", "3.2", "a.left"]
    nd.restore(path, restored := tree(0))
    assert [x.tolist() for x in (restored["z"], *restored[3])] == [[[1] * 3] * 2, True, [], [1]]


def test_restoring_spares_earlier_reads(path):
    nd.save(path, nd.Variable(5.0))
    before = (w := nd.Variable(1.0)).read_value()
    nd.restore(path, w)
    assert (before.item(), w.item()) == (1, 5)


def test_a_file_from_another_library_restores_by_key(path):
    save_file({"fc.weight": np.eye(2, dtype="f2"), "fc.bias": np.ones(2, "f4")}, path, {"format": "pt"})
    nd.restore(path, tree := {"fc.weight": nd.Variable(np.zeros((2, 2), "f4")), "fc.bias": nd.Variable([0.0, 0.0])})
    assert [x.tolist() for x in tree.values()] == [[[1, 0], [0, 1]], [1, 1]]
    header = json.dumps({"w": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\xc0\x3f\x00\xc0")
    nd.restore(path, {"w": tree["fc.bias"]})
    assert tree["fc.bias"].tolist() == [1.5, -2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays, _: arrays.pop("w"), "'w' is missing"),
        (lambda arrays, _: arrays.pop("optimizer.state.w.step"), "'optimizer.state.w.step' is missing"),
        (lambda arrays, _: arrays.update(bias=np.ones(1)), "'bias' is extra"),
        (lambda arrays, _: arrays.update({"optimizer.state.w.mean": np.ones(3)}), r"w.mean' has shape \(3,\)"),
        (lambda arrays, _: arrays.update(w=np.ones(2, int)), "'w' has dtype int64"),
        (lambda _, metadata: metadata.update({"nbdiff.version": "2"}), "version 2"),
        (lambda _, metadata: metadata.update({"nbdiff.stepped": "[]"}), "damaged"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=message):
        nd.restore(path, tree := fresh())
    nd.save(path, tree)
    found = {name: x.tolist() for name, x in load_file(path).items()}
    assert found == {
        "w": [1, -2],
        "optimizer.iterations": 0,
        "optimizer.skipped_steps": 0,
        "optimizer.learning_rate": 0.1,
    }


def test_precision_is_never_lost_silently():
    with pytest.raises(ValueError, match="float64, which does not fit a float32"):
        nd.restore(FIXTURE, {"w": nd.Variable(np.zeros(2, "f4")), "optimizer": Adam()})


def test_another_kind_of_optimizer_is_a_mismatch(path):
    tree = {**fresh(), "optimizer": SGD()}
    tree["optimizer"].apply_gradients([([1.0, 1.0], tree["w"])])
    nd.save(path, tree)
    with pytest.raises(ValueError, match="mean' is missing"):
        nd.restore(path, fresh())


def test_a_file_cut_anywhere_is_refused(path):
    content, tree = FIXTURE.read_bytes(), fresh()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            nd.restore(path, tree)
    path.write_bytes(content[:-1])
    with pytest.raises(ValueError, match="truncated in entry 'w'"):
        nd.restore(path, tree)
    assert tree["w"].tolist() == [1, -2]


def test_a_full_disk_leaves_the_old_file_and_no_litter(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    nd.save(path, nd.Variable(1.0))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*run\.safetensors"):
        nd.save(path, nd.Variable(2.0))
    assert (load_file(path), list(path.parent.iterdir())) == ({"value": 1}, [path])


def test_a_crash_leaves_the_old_file(path):
    nd.save(path, nd.Variable(1.0))
    code = "import os, sys, nbdiff as nd; os.fsync = lambda _: os._exit(9); nd.save(sys.argv[1], nd.Variable(2.0))"
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == 9
    assert load_file(path) == {"value": 1}


@posix_only
def test_saving_keeps_links_and_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    nd.save(link, nd.Variable(2.0))
    assert (link.is_symlink(), path.stat().st_mode & 0o777, load_file(path)) == (True, 0o600, {"value": 2})


def test_trees_that_cannot_be_saved_say_why(path):
    optimizer, w, other = Adam(), nd.Variable(1.0, name="left out"), nd.Variable(1.0)
    optimizer.apply_gradients([(1.0, w)])
    for tree, message in [
        ({"optimizer": optimizer}, "'left out'.*not in the tree"),
        ({"w": w, "epoch": 3}, "'epoch' is of type int"),
        ({"a.b": w, "a": {"b": other}}, "both be the entry 'a.b'"),
        ({}, "no Variables"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            nd.save(path, tree)
    with pytest.raises(nd.TracingError, match="outside of jit"):
        nd.jit(lambda: nd.restore(FIXTURE, fresh()))()
    with pytest.raises(FileNotFoundError):
        nd.restore(path, w)
    assert_array_equal(list(path.parent.iterdir()), [])


def test_modules_and_generators(path):
    def build(seed):
        rng = nd.random.default_rng(seed)
        model = nd.nn.Sequential(nd.nn.Dense(2, 4, rng=rng), nd.nn.Dropout(0.5, rng=rng))
        return {"model": model, "rng": rng}

    nd.save(path, saved := build(0))
    nd.restore(path, restored := build(1))
    assert "model.layers.0.kernel" in load_file(path)
    assert_array_equal(restored["model"](np.ones((8, 2))), saved["model"](np.ones((8, 2))))


def test_an_optimizer_inside_a_module_is_saved(path):
    trainer = nd.nn.Module()
    trainer.w, trainer.sam = nd.Variable(1.0), SAM(SGD(0.0, momentum=0.9), rho=0)
    trainer.sam.minimize(lambda: trainer.w * 3, [trainer.w])
    nd.save(path, trainer)
    assert load_file(path)["sam.state.w.velocity"] == 3


def test_a_file_with_only_what_modules_hold_directly_still_opens(path):
    def build(wrapped):
        model, first, second = nd.nn.Module(), nd.nn.LayerNorm(2), nd.nn.LayerNorm(2)
        model.fast, model.hidden = (nd.jit(first), nd.jit(second)) if wrapped else (None, None)
        model.layer = first
        return model

    saved, model = build(wrapped=False), build(wrapped=True)
    saved.layer.gamma.assign([3.0, 4.0])
    nd.save(path, saved)
    with pytest.warns(UserWarning, match=r"hidden\.beta, hidden\.gamma"):
        nd.restore(path, model)
    assert model.layer.gamma.tolist() == [3, 4]
