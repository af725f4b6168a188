"""Complex numbers, integers, booleans and triangles, with numpy.matmul as the reference."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gemmux

INTEGERS = "bhilBHIL"
TYPES = f"?{INTEGERS}efdgFDG"


def small(code: str, *shape: int) -> np.ndarray:
    """Values whose sums are exact in every type."""
    real, imaginary = np.random.default_rng(shape).integers(0, 3, (2, *shape))
    return (real - 1j * imaginary if code in "FDG" else real).astype(code)


def test_every_pair_of_types_is_promoted_as_in_numpy() -> None:
    for first, second in product(TYPES, repeat=2):
        a, b = small(first, 2, 5, 7), small(second, 3, 7).T
        assert_array_equal(gemmux.matmul(a, b), a @ b, f"{first}{second}", strict=True)


@pytest.mark.parametrize("code", INTEGERS)
def test_integers_wrap_around(code: str) -> None:
    limits = np.iinfo(code)
    a, b, old = np.random.default_rng(0).integers(limits.min, limits.max, (3, 70, 70), code)
    assert_array_equal(gemmux.matmul(a, b[::-1]), a @ b[::-1], strict=True)
    out = gemmux.matmul(a, b, old.copy(), alpha=3, beta=2, bias=[5])
    assert_array_equal(out, 3 * (a @ b) + 2 * old + 5, strict=True)


@pytest.mark.parametrize("code", "?bBhH")
def test_only_an_int32_out_keeps_the_sums_of_narrower_integers(code: str) -> None:
    a = np.full((2, 300), 100).astype(code)
    exact = a.astype(int) @ a.T
    assert_array_equal(gemmux.matmul(a, a.T, np.empty((2, 2), np.int32), bias=[999]), exact + 999)
    for other in (np.int64, np.float64):
        assert_array_equal(gemmux.matmul(a, a.T, np.empty((2, 2), other)), a @ a.T)


def test_booleans_are_true_however_many_terms_are() -> None:
    a = np.arange(3 * 512).reshape(3, 512) < 768
    assert_array_equal(gemmux.matmul(a, a.T).view(np.uint8), a @ a.T)
    odd_bytes = np.array([[2, 0], [0, 128]], np.uint8).view(bool)
    assert_array_equal(gemmux.matmul(odd_bytes, odd_bytes).view(np.uint8), np.eye(2))


@pytest.mark.parametrize("code", "FDG")
@pytest.mark.parametrize("kind", [complex, np.complex64])
def test_complex_scalars_and_bias(code: str, kind: type) -> None:
    a, b, old, bias = small(code, 5, 7), small("f", 7, 3), small(code, 5, 3), small(code, 3)
    out = gemmux.matmul(a, b, old.copy(), alpha=kind(2 - 1j), beta=kind(1j), bias=bias)
    assert_array_equal(out, (2 - 1j) * (a @ b) + 1j * old + bias, strict=True)


def test_complex_numbers_may_be_aligned_only_as_their_parts() -> None:
    a = small("D", 4, 4)
    records = np.zeros((4, 4), [("pad", "f8"), ("value", "c16")])
    shifted = np.zeros(33)[1:].view("D").reshape(4, 4)
    for stored in (records["value"], shifted):
        stored[...] = a
        assert_array_equal(gemmux.matmul(stored, stored), a @ a)
        assert_array_equal(gemmux.matmul(a, a, stored, beta=1), a @ a + a)


@pytest.mark.parametrize("code", "fdFD")
def test_a_product_with_the_transpose_is_exactly_symmetric(code: str) -> None:
    x = np.random.default_rng(0).standard_normal((150, 2 * 130))
    x = (x.view("D") if code in "FD" else x).astype(code)
    for gram in (gemmux.matmul(x.T, x), gemmux.matmul(x, x.T)):
        assert_array_equal(gram, gram.T)


@pytest.mark.parametrize(("triangle", "keep"), [("upper", np.triu), ("lower", np.tril)])
@pytest.mark.parametrize("code", "?lfgD")
def test_one_triangle(triangle: str, keep, code: str) -> None:
    a, b = small(code, 2, 9, 5), small(code, 5, 9)
    assert_array_equal(gemmux.matmul(a, b, triangle=triangle), keep(a @ b), strict=True)
    inside = keep(np.ones((9, 9), bool))
    # The second `out` is written through a copy, which must not round its other triangle.
    for old in (small(code, 2, 9, 9), np.full((2, 9, 9), 0.1 + 0.1j, "G")):
        out = gemmux.matmul(a, b, old.copy(), triangle=triangle)
        assert_array_equal(out, np.where(inside, a @ b, old))


REAL, WHOLE, COMPLEX = (np.ones((2, 2), code) for code in "dlD")


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((COMPLEX, REAL, REAL.copy()), {}, "out holds float64"),
        ((REAL, WHOLE, WHOLE.copy()), {}, "out holds int64"),
        ((WHOLE, WHOLE), {"bias": 0.5}, "a bias of float64"),
        ((REAL, REAL), {"bias": 1j}, "a bias of complex128"),
        ((REAL, REAL), {"alpha": 1j}, "alpha"),
        ((WHOLE, WHOLE), {"alpha": 0.5}, "alpha"),
        ((WHOLE, WHOLE), {"alpha": 2**53 + 1}, "alpha"),
        ((COMPLEX, COMPLEX), {"activation": "relu"}, "relu"),
        ((REAL, REAL), {"triangle": "left"}, "upper"),
        ((REAL, REAL[0]), {"triangle": "upper"}, "triangle"),
    ],
)
def test_nothing_is_dropped_silently(arguments: tuple, options: dict, words: str) -> None:
    with pytest.raises((TypeError, ValueError), match=words):
        gemmux.matmul(*arguments, **options)
