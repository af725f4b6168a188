"""The tests of `matmul` that ship in NumPy, with gemmux in its place, for every numeric type."""

import warnings

import numpy as np
import pytest

import gemmux

with warnings.catch_warnings():
    warnings.simplefilter("ignore", pytest.PytestUnknownMarkWarning)
    from numpy._core.tests import test_multiarray

NUMPY_MATMUL = np.matmul


def matmul(*arguments: object, **options: object) -> object:
    try:
        return gemmux.matmul(*arguments, **options)
    except (TypeError, ValueError) as refusal:
        # Some tests match NumPy's wording, so they get its error, which must be of the same kind.
        with pytest.raises(type(refusal)) as own:
            NUMPY_MATMUL(*arguments, **options)
        raise own.value from refusal


@pytest.fixture(autouse=True)
def in_numpys_place(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(np, "matmul", matmul)


class TestMatmul(test_multiarray.TestMatmul):
    matmul = staticmethod(matmul)
    types = test_multiarray.TestMatmul.types.replace("O", "")
    # These multiply arrays of Python's objects.
    test_matmul_object = test_matmul_object_type_scalar = test_matmul_empty = None
    test_matmul_exception_add = test_matmul_exception_multiply = None
