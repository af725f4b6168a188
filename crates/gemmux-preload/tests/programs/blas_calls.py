"""Programs that call the stand-in BLAS libraries, which are loaded as Python loads extensions."""

import os
import re
import sys
from _ctypes import dlclose
from ctypes import CDLL, c_double, c_float, c_int, c_int64, c_size_t, c_void_p, pointer
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
from recorded import received

GENERATOR = np.random.default_rng(0)
ROW_MAJOR, COLUMN_MAJOR, NO_TRANS, TRANS, CONJ_TRANS, CONJ_NO_TRANS = 101, 102, *range(111, 115)
LOWER = 122
DTYPES = {"s": "f4", "d": "f8", "c": "c8", "z": "c16", "sb": ml_dtypes.bfloat16}
PLAIN = [
    name.replace("?", letter)
    for name in [
        "cblas_?gemm",
        "cblas_?gemm_batch_strided",
        "cblas_?gemv",
        "?gemm_",
        "?gemv_",
        "?syrk_",
    ]
    for letter in "sdcz"
] + ["cblas_cherk", "zherk_", "cblas_zgemmt", "sgemmtr_"]


def integers(name: str, *shape: int) -> np.ndarray:
    """Of the type of the routine's inputs."""
    letter = re.findall("(sb|[sdcz])(?:gem|syrk|herk)", name)[0]
    real, imaginary = GENERATOR.integers(-4, 5, (2, *shape))
    return (real + 1j * imaginary if letter in "cz" else real).astype(DTYPES[letter])


def address(array: np.ndarray) -> c_void_p:
    return array.ctypes.data_as(c_void_p)


@dataclass
class Blas:
    name: str
    is_wide: bool = False

    def __post_init__(self) -> None:
        self.library = CDLL(f"libcaller_{self.name}.so" if self.name else None)

    def call(self, name: str, arguments: list) -> bool:
        """Returns whether gemmux took the call. Otherwise it arrived here unchanged."""
        if not self.name:
            getattr(self.library, name)(*arguments)
            return True
        getattr(self.library, f"call_{name}")(*arguments)
        return not received(self.library, name, arguments)


@dataclass
class Product:
    """C = alpha A'B - 2C in column-major order, so each array's rows are its matrix's columns.

    A' is the adjoint, but for `syrk`. A routine that updates one triangle gets the lower one.
    """

    name: str
    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    rows: int

    @staticmethod
    def of(name: str, m: int = 5, n: int = 3, k: int = 7) -> "Product":
        batch, n = 2 if "batch" in name else 1, 1 if "gemv" in name else n
        n = m if re.search("rk|gemmt", name) else n
        a, b, c = [integers(name, batch, *shape) for shape in [(m, k), (n, k), (n, m)]]
        return Product(name, a, a if "rk" in name else b, c.astype("f4") if "sb" in name else c, m)

    @property
    def alpha(self) -> complex:
        return 0.5 + 1j if self.c.dtype.kind == "c" and "herk" not in self.name else 0.5

    def arguments(self, is_wide: bool, no_trans: int = NO_TRANS) -> list:
        (batch, n, k), m, is_c = self.b.shape, self.c.shape[2], "cblas" in self.name
        is_wide |= self.name.endswith("64_")

        def integer(value: int) -> object:
            # The upper half of a narrow integer may hold anything.
            word = c_int64(value if is_wide else (value & 0xFFFFFFFF) | 0x5A5A << 32)
            return word if is_c else pointer(word)

        def scalar(value: complex) -> object:
            part = c_double if self.c.real.itemsize == 8 else c_float
            if isinstance(self.alpha, complex):
                return pointer((part * 2)(value.real, value.imag))
            return part(value) if is_c else pointer(part(value))

        def operand(array: np.ndarray, leading: int) -> list:
            stride = [integer(array[0].size)] * ("batch" in self.name)
            return [address(array), integer(leading), *stride]

        flags, letters = ([TRANS], [b"T"]) if "syrk" in self.name else ([CONJ_TRANS], [b"C"])
        sizes, leading = (self.rows, n, k), (k, k, m)
        if "gemv" in self.name:
            sizes, leading = (k, self.rows), (k, 1, 1)
        if "gemm" in self.name:
            flags, letters = [*flags, no_trans], [*letters, b"n"]
        if re.search("rk|gemmt", self.name):
            flags, letters, sizes = [LOWER, *flags], [b"l", *letters], (self.rows, k)
        a, b, c = map(operand, (self.a, self.b, self.c), leading)
        inputs = a if "rk" in self.name else a + b
        start = map(c_int, [COLUMN_MAJOR, *flags]) if is_c else letters
        end = [integer(batch)] * ("batch" in self.name) if is_c else [c_size_t(1)] * len(letters)
        return [*start, *map(integer, sizes), scalar(self.alpha), *inputs, scalar(-2), *c, *end]

    def is_taken_by(self, blas: Blas, **options: int) -> bool:
        """A call that is taken must give the product, and any other must leave C alone."""
        old, a, b = (it.astype(complex) for it in (self.c, self.a, self.b))
        product = np.einsum("bnk,bmk->bnm", b, a if "syrk" in self.name else a.conj())
        new = self.alpha * product - 2 * old
        if re.search("rk|gemmt", self.name):
            new = np.triu(new) + np.tril(old, -1)
        if "herk" in self.name:
            np.fill_diagonal(new[0].imag, 0)
        is_taken = blas.call(self.name, self.arguments(blas.is_wide, **options))
        assert np.array_equal(self.c, new if is_taken else old), self.name
        return is_taken


def taken(*names: str) -> None:
    blas = Blas("narrow")
    for name in names:
        assert Product.of(name).is_taken_by(blas), name


def illegal(*names: str) -> None:
    blas = Blas("narrow")
    for name in names:
        assert not replace(Product.of(name), rows=-1).is_taken_by(blas), name


def overlapping(*names: str) -> None:
    blas = Blas("narrow")
    for name in names:
        product = Product.of(name, 4, 4, 4)
        assert not replace(product, c=product.b).is_taken_by(blas), name


def unknown_width() -> None:
    assert not any(Product.of(name).is_taken_by(Blas("silent")) for name in PLAIN)


def both_widths() -> None:
    libraries = [Blas("wide", is_wide=True), Blas("narrow")]
    for name in PLAIN * 2:
        assert all(Product.of(name).is_taken_by(blas) for blas in libraries), name
    # This size is 5 in its lower half, and illegal as a whole.
    product = replace(Product.of("dgemm_"), rows=5 - (1 << 32))
    old = product.c.copy()
    libraries[0].call(product.name, product.arguments(is_wide=True))
    assert np.array_equal(product.c, old)


def each_to_its_own_library() -> None:
    libraries = [Blas("wide", is_wide=True), Blas("narrow"), Blas("silent")]
    for blas in libraries * 2:
        assert not replace(Product.of("dgemm_"), rows=-1).is_taken_by(blas)


def unloaded() -> None:
    """Each library is really unloaded, and the next is likely to get its addresses."""
    kept = [CDLL("libwide.so"), CDLL("libnarrow.so")]
    for name in ["wide", "narrow"] * len(kept):
        blas = Blas(name, is_wide=name == "wide")
        assert Product.of("dgemm_").is_taken_by(blas)
        assert not replace(Product.of("dgemm_"), rows=-1).is_taken_by(blas)
        dlclose(blas.library._handle)
        assert f"libcaller_{name}" not in Path("/proc/self/maps").read_text()


def repeated() -> None:
    """Without a report, a thread remembers these calls and then plans them."""
    blas = Blas("narrow")
    for name in PLAIN:
        for sizes in [(5, 3, 7), (3, 5, 7), (40, 30, 20)]:
            assert all(Product.of(name, *sizes).is_taken_by(blas) for _ in range(20)), name
        products = [Product.of(name, 4, 4, 4) for _ in range(21)]
        assert all(product.is_taken_by(blas) for product in products[1:])
        assert not replace(products[0], c=products[0].b).is_taken_by(blas), name


def vectors() -> None:
    for blas in [Blas("narrow"), Blas("wide", is_wide=True)] * 2:
        for name in ("cblas_dgemv", "sgemv_") * 2:
            assert not Product.of(name).is_taken_by(blas)


def by_the_rules() -> None:
    blas = Blas("narrow")
    for sizes in [(1, 1, 1), (8, 8, 8), (4, 96, 96), (96, 96, 96)]:
        assert len({Product.of("cblas_sgemm", *sizes).is_taken_by(blas) for _ in range(3)}) == 1


def conjugated() -> None:
    assert Product.of("cblas_dgemm").is_taken_by(Blas("narrow"), no_trans=CONJ_NO_TRANS)


def without_a_blas() -> None:
    for name in PLAIN:
        product = Product.of(name, 4, 4, 4)
        assert product.is_taken_by(Blas("")) and replace(product, c=product.b).is_taken_by(Blas(""))
    illegal_call = replace(Product.of("dgemm_"), rows=-1)
    Blas("").call("dgemm_", illegal_call.arguments(is_wide=False))


def behind_a_shim() -> None:
    taken("dgemm_")
    illegal("dgemm_")
    assert c_int.in_dll(CDLL(None), "shim_calls").value == 2


def grouped(name: str, layout: str, spacing: str) -> None:
    """MKL's batch, with two groups of three products and an empty group between them."""
    for blas in (Blas("narrow"), Blas("wide", is_wide=True)):
        groups = [(5, 3, 7, 3), (2, 2, 2, 0), (4, 6, 2, 3)]
        matrices, expected = [], []
        for index, (m, n, k, count) in enumerate(groups):
            pools = [integers(name, 4, *shape) for shape in [(m, k), (k, n), (m, n)]]
            for at in ([0, 1, 3] if spacing == "uneven" and index else [2, 1, 0])[:count]:
                a, b, c = [pool[at] for pool in pools]
                matrices.append((a, b, c))
                expected.append((c.copy(), (index + 1) * np.einsum("mk,kn", a, b) - c))
        m, n, k, counts = np.array(groups, np.int64 if blas.is_wide else np.int32).T.copy()
        a, b, c = np.array([[it.ctypes.data for it in three] for three in matrices]).T.copy()
        alpha, beta = np.array([[1, 2, 3], [-1] * 3], matrices[0][0].dtype)
        flags = np.full(3, NO_TRANS, np.int32)
        if layout == "row":
            order, arrays = ROW_MAJOR, [m, n, k, alpha, a, k, b, n, beta, c, n]
        else:
            order, arrays = COLUMN_MAJOR, [n, m, k, alpha, b, n, a, k, beta, c, n]
        middle = map(address, [flags, flags, *arrays])
        is_taken = blas.call(name, [c_int(order), *middle, c_int64(3), address(counts)])
        for (_, _, result), outcomes in zip(matrices, expected, strict=True):
            assert np.array_equal(result, outcomes[is_taken])


def thread_limit(name: str) -> None:
    blas = Blas(name, is_wide=name == "wide")
    before = len(os.listdir("/proc/self/task"))
    for limit in (1, 2):
        blas.library.set_threads(limit)
        assert Product.of("sgemm_", 200, 200, 200).is_taken_by(blas)
        assert len(os.listdir("/proc/self/task")) - before == limit - 1


def family() -> None:
    """One product before a fork, one on each side of it, and one in a new program."""
    blas = Blas("narrow")
    blas.library.set_threads(2)
    assert Product.of("sgemm_", 200, 200, 200).is_taken_by(blas)
    child = os.fork()
    assert Product.of("sgemm_", 200, 200, 200).is_taken_by(blas)
    if child == 0:
        os.execv(sys.executable, [sys.executable, __file__, "taken", "sgemm_"])
    assert os.waitpid(child, 0)[1] == 0


def several_products() -> None:
    for _ in range(3):
        assert Product.of("cblas_sgemm", 64, 64, 64).is_taken_by(Blas("narrow"))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
