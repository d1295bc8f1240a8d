"""Bad input raises a clear Python error. What could reach native code is tried in a process of its own."""

import numpy as np
import pytest

import nbdiff as nd
from support.processes import FULL_SIZE, run_script

REFUSED = {
    "broadcast": (lambda x: x + nd.ones(4), ValueError, "broadcast"),
    "matmul": (lambda x: x @ x, ValueError, "matmul"),
    "scalar matmul": (lambda x: x @ 2.0, ValueError, "matmul"),
    "reshape": (lambda x: x.reshape(4, -1), ValueError, "reshape"),
    "negative extents": (lambda x: x.reshape(-2, -3), ValueError, "negative|unknown|reshape"),
    "negative size": (lambda x: nd.zeros((2, -1)), ValueError, r"negative|\(2, -1\)"),
    "broadcast_to": (lambda x: nd.broadcast_to(x, (3, 3)), ValueError, "broadcast"),
    "concatenate": (lambda x: nd.concatenate([x, x.T]), ValueError, "match|shape"),
    "written shape": (lambda x: (x + 1).__setitem__(0, nd.ones(2)), ValueError, "broadcast"),
    "scattered shape": (lambda x: (x + 1).__setitem__([0, 1], nd.ones((3, 3))), ValueError, "broadcast"),
    "axis": (lambda x: x.sum(2), np.exceptions.AxisError, "axis 2"),
    "repeated axis": (lambda x: x.sum((0, -2)), ValueError, "repeated|duplicate"),
    "float axis": (lambda x: x.sum(1.0), TypeError, "float"),
    "permutation": (lambda x: x.transpose(0, 0), ValueError, "repeated|axes"),
    "empty maximum": (lambda x: x[:0].max(), ValueError, "zero-size|empty"),
    "index": (lambda x: x[2], IndexError, "out of bounds"),
    "huge index": (lambda x: x[0, 2**70], IndexError, "out of bounds"),
    "float index": (lambda x: x[x], IndexError, "integer"),
    "complex floor": (lambda x: nd.floor(x * 1j), TypeError, "complex|floor"),
    "float16": (lambda x: x.astype("f2"), TypeError, "float16"),
    "strings": (lambda x: x + np.array(["a"]), TypeError, "str"),
    "dates": (lambda x: x + np.zeros(3, "M8[s]"), TypeError, "datetime"),
    "objects": (lambda x: x + [None] * 3, TypeError, "object|None"),
    "bitwise floats": (lambda x: x & x, TypeError, "bitwise_and"),
    "overflowing scalar": (lambda x: x.astype("i1") + 300, OverflowError, "300"),
    "overflowing item": (lambda x: nd.stack([x.astype("i1")[0, 0], 300]), OverflowError, "300"),
    "overflowing initial": (lambda x: nd.max(x.astype("i1"), initial=300), OverflowError, "300"),
    "overflowing default": (lambda x: nd.select([x < 0], [x.astype("i1")], 300), OverflowError, "300"),
    "overflowing carry": (lambda x: nd.scan(lambda c, a: (c + a, c), 300, x[0].astype("i1")), OverflowError, "300"),
    "overflowing round": (lambda x: nd.scan(lambda c, a: (300, c), np.int8(0), x), OverflowError, "300"),
    "out": (lambda x: nd.exp(x, out=x), TypeError, "keyword.*out"),
    "ragged": (lambda x: x + [[1.0, 2.0, 3.0], [4.0]], ValueError, "inhomogeneous|ragged"),
    "masked": (lambda x: x + np.ma.masked_less([1.0, 2.0, 3.0], 2), TypeError, "mask"),
}


@pytest.mark.parametrize("f, kind, words", REFUSED.values(), ids=REFUSED)
def test_refused_with_a_clear_error(mode, f, kind, words):
    with pytest.raises(kind, match=words) as caught:
        mode(f)(nd.ones((2, 3)))
    assert not any("numba" in entry.path.parts for entry in caught.traceback if not isinstance(entry.path, str))


def test_a_branch_cannot_wrap_a_python_integer():
    with pytest.raises(OverflowError, match="300"):
        nd.jit(lambda x: nd.cond(x > 0, lambda: 300, lambda: x))(np.int8(1))


@pytest.mark.parametrize("bad, words", [(np.ma.masked_less([1.0, 2.0], 2), "mask"), (np.ones(2, "f2"), "float16")])
def test_a_warm_jit_function_refuses_bad_arguments(bad, words):
    f = nd.jit(lambda x: x + 1)
    f(np.ones(2))
    with pytest.raises(TypeError, match=words):
        f(bad)


def test_errors_in_native_code_leave_variables_alone():
    script = """
        import pytest
        v, count = nd.Variable(np.arange(12.0).reshape(4, 3)), nd.Variable(0)

        def written(i):
            x = v * 1
            x[i] = 0.0
            return x

        uses = [lambda i: v[i], lambda i: v[0, i], lambda i: v.scatter_add(i, 1.0), written]
        uses += [lambda i: nd.grad(lambda x: x[i].sum())(v), lambda i: nd.nn.cross_entropy(v, i)]
        bad = [np.array([0, 1, 2, i]) for i in (4, -5, 2**32, 2**63 - 1, -(2**63))]
        bad += [np.array([0, 1, 2, 2**64 - 1], "u8"), np.array([0, 1, 2, -128], "i1")]
        for use in uses:
            compiled = nd.jit(lambda i: (count.assign_add(1), use(i))[1])
            for indices in bad:
                for f in use, compiled:
                    with pytest.raises((IndexError, ValueError), match="out of|label"):
                        f(nd.asarray(indices))
        with pytest.raises(IndexError):
            nd.zeros((0, 3))[[0]]
        for divide in nd.floor_divide, nd.remainder:
            for f in divide, nd.jit(lambda a, b: (count.assign_add(1), divide(a, b))[1]):
                with pytest.raises(ZeroDivisionError):
                    f(np.array([1, 2]), np.array([1, 0]))
            overflowing = np.array([-(2**63), 7]), np.array([-1, -1])  # the CPU traps on this quotient
            with np.errstate(all="ignore"):
                assert (divide(*overflowing).numpy() == getattr(np, divide.__name__)(*overflowing)).all()
        print(count.item(), v.numpy().ravel().tolist() == list(range(12)))
    """
    assert run_script(script) == "0 True\n"


def test_an_allocation_that_cannot_fit_raises():
    script = """
        import pytest
        v = nd.Variable(1.0)

        def temporary(x):
            v.assign_add(1.0)
            huge = nd.exp(nd.broadcast_to(x, (2**25, 2**25)) + nd.arange(2.0**25))
            return (huge @ huge).sum()

        for mode in (lambda f: f), nd.jit:
            for side in 2**25, 2**31, 2**40:
                with pytest.raises((MemoryError, ValueError), match="allocate|memory|too big"):
                    mode(lambda x: nd.broadcast_to(x, (side, side)) + x)(nd.ones(()))
        with pytest.raises(MemoryError):
            nd.jit(temporary)(nd.ones(()))
        print((v + 1).item())
    """
    assert run_script(script) == "2.0\n"


def test_more_than_two_to_the_31_elements():
    script = f"""
        size = 2**31 + 77
        array = np.zeros(size, "i1")  # untouched pages take no memory
        array[[5, 2**31 + 1, -1]] = 1, 2, 3
        x = nd.asarray(array, copy=False)
        for mode in (lambda f: f), nd.jit:
            assert mode(lambda x, i: x[i])(x, np.array([2**31 + 1, -1, 5])).numpy().tolist() == [2, 3, 1]
            assert mode(lambda x: x[2**31 :] + x[-1])(x).numpy().sum() == 5 + 3 * 77
            assert mode(lambda x: x[1 :: 2**31] * 2)(x).numpy().tolist() == [0, 4]
            if {FULL_SIZE}:
                assert nd.jit(nd.sum)(x).item() == 6 and nd.jit(nd.argmax)(x).item() == size - 1
                assert mode(lambda x: x + x)(x).numpy()[[5, 2**31 + 1, -1]].tolist() == [2, 4, 6]
        print(x.max().item())
    """
    assert run_script(script) == "3\n"


@pytest.mark.parametrize("use", [nd.sin, np.asarray, nd.jit(nd.sin), nd.Variable, nd.grad(nd.sum), nd.Tensor.numpy])
def test_a_value_that_escaped_its_trace_raises(use):
    leaked = []
    nd.jit(lambda x: leaked.append(x * 2))(np.ones(3))
    with pytest.raises(nd.TracingError, match="trace"):
        use(leaked[0])


def test_one_variable_as_two_arguments(mode):
    @mode
    def f(a, b):
        a.assign_add(b[::-1])
        b.assign(a * b)
        return a + b

    v = nd.Variable([1.0, 2.0, 4.0])
    assert f(v, v).numpy().tolist() == [50, 32, 50] and v.numpy().tolist() == [25, 16, 25]


def test_a_variable_beside_its_own_value(mode):
    v = nd.Variable(np.arange(100.0))
    f = mode(lambda a, b: (v.assign(a[::-1] + v), nd.subtract(a, 2 * b))[1])
    for value in v.read_value, v.numpy:
        before, argument = v.numpy().copy(), value()
        np.testing.assert_array_equal(f(argument, argument).numpy(), -before)
        np.testing.assert_array_equal(v.numpy(), before + before[::-1])
        np.testing.assert_array_equal(np.asarray(argument), before)
