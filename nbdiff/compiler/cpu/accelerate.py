"""Large matrix products on macOS. Apple's matrix units are far faster than NEON, and only Accelerate can use them."""

from nbdiff.compiler.cpu.gemv import plain_strides
from nbdiff.core.spec import DType
from nbdiff.runtime.ir import Function, Int, Value, element_type
from nbdiff.runtime.symbols import address_of
from nbdiff.tuning import ACCELERATED_PRODUCT


def imports(dtype: DType) -> dict[str, int]:
    address = address_of(f"cython:scipy.linalg.cython_blas:{'s' if dtype.itemsize == 4 else 'd'}gemm")
    assert address is not None
    return {"blas_gemm": address}


def _operand(f: Function, rows: Value, columns: Value, row: Value, column: Value) -> tuple[Value, Value, Value]:
    """Whether BLAS can read a matrix with these strides, its letter for that, and its leading dimension."""
    by_rows = (column == 1) & (row >= columns)
    letter, leading = f.select(by_rows, ord("N"), ord("T")), f.select(by_rows, row, column)
    return by_rows | ((row == 1) & (column >= rows)), letter, leading


def write_short_cut(f: Function, dtype: DType) -> None:
    """At the start of `gemm`, hand over a large product of plain matrices, and return."""
    m, n, k, a, nests, top, b, b_row, b_column, is_packed, c, c_row = f.arguments
    element, (is_plain, a_row, a_column) = element_type(dtype), plain_strides(f, nests)
    a_fits, a_letter, a_leading = _operand(f, m, k, a_row, a_column)
    b_fits, b_letter, b_leading = _operand(f, k, n, b_row, b_column)
    fits = is_plain & a_fits & b_fits & ~is_packed & (c_row >= n) & (m * n * k >= ACCELERATED_PRODUCT)
    with f.when(fits & ((m | n | k | a_leading | b_leading | c_row) < 2**31)):

        def given(value: Int, kind: str = "i32") -> Value:
            narrow = f.convert("trunc", value, kind) if isinstance(value, Value) else value
            return f.cell(narrow, kind).address

        # BLAS reads by columns, so it is asked for the transpose of the result.
        sizes = given(b_letter, "i8"), given(a_letter, "i8"), given(n), given(m), given(k)
        factors = given(1, element), b, given(b_leading), f.at(a, top * a_row, element), given(a_leading)
        f.call("blas_gemm", "void", *sizes, *factors, given(0, element), c, given(c_row))
        f.ret()
