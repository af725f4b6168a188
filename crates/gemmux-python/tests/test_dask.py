"""Dask's arrays, on threads and on a cluster of processes."""

import os
import signal
from pathlib import Path

import dask.array as da
import ml_dtypes
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_array_equal

import gemmux.dask


def integers(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((9, 11), (11, 7)),
        ((11,), (11,)),
        ((11,), (5, 11, 7)),
        ((5, 9, 11), (11,)),
        ((5, 1, 9, 11), (6, 11, 7)),
        ((4, 0), (0, 5)),
    ],
)
def test_shapes_follow_numpy_whatever_the_blocks(a: tuple, b: tuple) -> None:
    a, b = integers(*a), integers(*b)
    lazy = gemmux.dask.matmul(da.from_array(a, chunks=4), da.from_array(b, chunks=3))
    assert (lazy.shape, lazy.dtype) == ((a @ b).shape, np.float32)
    assert_array_equal(lazy.compute(), a @ b, strict=True)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int64, np.complex64])
def test_other_types_give_numpys_results(dtype: type) -> None:
    a = (40 * integers(9, 11)).astype(int).astype(dtype)
    lazy = da.from_array(a, chunks=4)
    assert_array_equal(gemmux.dask.matmul(lazy, lazy.T).compute(), a @ a.T, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_partial_sums_are_not_rounded(dtype: type) -> None:
    a = da.from_array(np.array([[4096, 1, -4096, 1]], dtype), chunks=2)
    result = gemmux.dask.matmul(a, np.ones(4, dtype)).compute()
    assert (result.dtype, result.tolist()) == (dtype, [2])


def test_mistakes_are_refused_before_any_work() -> None:
    x = da.ones((4, 4), chunks=2)
    with pytest.raises(ValueError, match="can't multiply"):
        gemmux.dask.matmul(x, x[:1])
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        gemmux.dask.matmul(x[x[0] > 0], x)
    with pytest.raises(ValueError, match="unknown precision"):
        gemmux.dask.matmul(x, x, precision="high")
    with pytest.raises(TypeError, match="object"):
        gemmux.dask.matmul(x.astype(object), x)


def test_a_worker_that_is_killed_part_way_loses_nothing(tmp_path: Path) -> None:
    def die_after_some_products(block: np.ndarray) -> np.ndarray:
        with open(tmp_path / "workers", "a") as workers:
            print(os.getpid(), file=workers)
        if len((tmp_path / "workers").read_text().split()) >= 6:
            try:
                (tmp_path / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
        return block

    a, b = integers(400, 300), integers(300, 400)
    product = gemmux.dask.matmul(da.from_array(a, chunks=100), da.from_array(b, chunks=100))
    watched = product.map_blocks(die_after_some_products, meta=product._meta)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster):
        assert_array_equal(watched.compute(), a @ b)
    assert (tmp_path / "killed").exists()
