"""The tests that ship in pip's NumPy and SciPy, with every product that gemmux can serve taken.

The modules are those that make the most products for their time.
"""

import sys
from pathlib import Path

import pytest
from launcher import reported

ROUTINES = [letter + name for letter in "sdcz" for name in ("gemm", "gemv")] + ["dsyrk"]
NUMPY = {f"scipy_cblas_{routine}64_" for routine in ROUTINES}
SCIPY = {f"scipy_{routine}_" for routine in [*ROUTINES, "csyrk", "zherk"]}
SCIPY_MODULES = ["blas", "fblas", "matfuncs", "decomp_update", "solvers"]


@pytest.mark.parametrize(
    ("selection", "routines"),
    [
        (["numpy.linalg", "numpy.matrixlib", "numpy._core.tests.test_einsum"], NUMPY),
        (["numpy._core.tests.test_multiarray", "-k", "dot or matmul or inner"], NUMPY),
        ([f"scipy.linalg.tests.test_{module}" for module in SCIPY_MODULES], NUMPY | SCIPY),
    ],
    ids=["numpy.linalg", "numpy.matmul", "scipy.linalg"],
)
def test_their_tests_pass(
    selection: list[str], routines: set[str], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    options = ["-q", "--disable-warnings", "-p", "no:cacheprovider", "-m", "not slow"]
    command = [sys.executable, "-m", "pytest", *options, "--pyargs", *selection]
    calls = reported(command, "--take-all --device cpu").succeeded().calls()
    assert routines <= set(calls) and sum(calls.values()) > 1000
