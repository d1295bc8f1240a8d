"""Files that fit a tree only in part, or under other names, or in another precision."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import save_file

import nbdiff as nd
from nbdiff import nn

X = np.eye(3, dtype="f4")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def network(seed, classes=2, dropout=False):
    rng = nd.random.default_rng(seed)
    return nn.Sequential(nn.Dense(3, 3, rng), *[nn.Dropout(0.5, rng)] * dropout, nn.Dense(3, classes, rng))


def trained(model):
    optimizer = nd.optim.Adam(0.1)
    optimizer.minimize(lambda: nd.sum(model(X) ** 2), model.trainable_variables)
    return {"model": model, "optimizer": optimizer}


def test_a_new_head_is_skipped_and_reported(path):
    nd.save(path, run := trained(network(0)))
    model = network(1, classes=5)
    head = model.layers[1].kernel.tolist()
    with pytest.raises(ValueError, match=r"layers\.1\.kernel"):
        nd.restore(path, model, prefix="model")
    assert nd.restore(path, model, prefix="model.", strict=False) == ([], [], ["layers.1.bias", "layers.1.kernel"])
    assert_array_equal(model.layers[0].kernel, run["model"].layers[0].kernel)
    assert model.layers[1].kernel.tolist() == head
    assert not nd.restore(path, network(1), prefix="model")


def test_names_that_only_one_side_has_are_reported(path):
    nd.save(path, {"a": nd.Variable(1.0), "b": nd.Variable(2.0)})
    tree = {"b": nd.Variable(0.0), "c": nd.Variable(0.0)}
    skipped = nd.restore(path, tree, strict=False)
    assert (skipped.missing, skipped.unexpected, tree["b"].item()) == (["c"], ["a"], 2)
    with pytest.warns(UserWarning, match="nothing is restored"):
        nd.restore(path, tree, strict=False, prefix="model")


@pytest.mark.parametrize("added", [True, False])
def test_a_dropout_may_come_or_go(path, added):
    nd.save(path, saved := trained(network(0, dropout=not added)))
    nd.restore(path, resumed := {"model": network(1, dropout=added), "optimizer": nd.optim.Adam()})
    for model, optimizer in saved.values(), resumed.values():
        optimizer.minimize(lambda model=model: nd.sum(model.eval()(X)), model.trainable_variables)
    assert_array_equal(resumed["model"](X), saved["model"](X))


@pytest.mark.parametrize(
    "rename",
    [{"fc": "layers.0", "weight": "kernel"}, lambda x: x.replace("fc", "layers.0").replace("weight", "kernel")],
)
def test_a_pytorch_file_is_renamed_and_converted(path, rename):
    weight, bias = np.arange(9, dtype="f4").reshape(3, 3), np.ones(3, "f4")
    save_file({"fc.weight": weight, "fc.bias": bias}, path)
    model = nn.Sequential(nn.Dense(3, 3, nd.random.default_rng(0)))
    nd.restore(path, model, rename=rename, convert=lambda name, array: array.T)
    assert_array_equal(model(X), X @ weight.T + bias)


def test_transposed_matrices_are_not_skipped_in_silence(path):
    save_file({"kernel": np.ones((2, 3), "f4"), "bias": np.ones(2, "f4")}, path)
    with pytest.warns(UserWarning, match="only transposed"):
        nd.restore(path, nn.Dense(3, 2, nd.random.default_rng(0)), strict=False)


def test_two_entries_cannot_get_one_name(path):
    nd.save(path, tree := {"a": nd.Variable(1.0), "b": nd.Variable(2.0)})
    with pytest.raises(ValueError, match="the same name"):
        nd.restore(path, tree, rename={"a": "b"})


@pytest.mark.parametrize(("dtype", "digits"), [("float16", 11), ("bfloat16", 8)])
def test_half_precision_rounds_to_the_nearest_even(path, dtype, digits):
    ulp = 2.0 ** (1 - digits)
    values = [1 + ulp / 2, 1 + 3 * ulp / 2, 1 + ulp / 2 + 2.0**-40, -np.inf, np.nan]
    nd.save(path, {"w": nd.Variable(np.tile(values, 1000)), "count": nd.Variable(2**40 + 1)}, dtype=dtype)
    arrays = nd.load(path)
    assert_array_equal(arrays["w"][:5], [1, 1 + 2 * ulp, 1 + ulp, -np.inf, np.nan])
    assert arrays["count"] == 2**40 + 1 and path.stat().st_size < 10_500


def test_half_precision_spares_the_optimizer_and_refuses_to_overflow(path):
    nd.save(path, run := trained(network(0)), dtype="float16")
    kinds = {name: x.dtype for name, x in nd.load(path).items()}
    assert (kinds["model.layers.0.kernel"], kinds["optimizer.state.model.layers.0.kernel.mean_square"]) == ("f2", "f4")
    with pytest.raises(ValueError, match="'value'"):
        nd.save(path, nd.Variable(1e6), dtype="float16")
    nd.restore(path, model := network(1), prefix="model")
    assert_allclose(model.layers[0].kernel, run["model"].layers[0].kernel, rtol=2**-11)
