"""Times complex and symmetric products beside PyTorch on a CUDA GPU, or integers beside NumPy."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import gemmux

ROUNDS = 7
# The type, m, n and k. An n of 0 stands for x @ x.T.
GPU_PRODUCTS = {
    "large": [
        *[("complex64", side, side, side) for side in (2048, 4096, 8192)],
        *[("complex128", side, side, side) for side in (2048, 4096)],
        *[("float32", side, 0, side) for side in (4096, 8192)],
    ],
    # These lie about the limits of the rules of `gemmux run`.
    "limits": [
        *[("complex64", side, side, side) for side in (768, 1024)],
        *[("complex64", side, 2**26 // side, side) for side in (64, 128, 256)],
        *[("complex64", 128, 128, 2**18), ("complex64", 8192, 8192, 128)],
        *[("float32", 2048, 0, 1024), ("float32", 256, 0, 2**17), ("float32", 8192, 0, 256)],
    ],
}


def median_seconds(calls: list[Callable[[], Any]], rounds: int, wait: Callable) -> list[float]:
    """The calls take turns. Each round repeats one for about 5 ms."""

    def seconds(call: Callable[[], Any], count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    counts = [max(1, int(5e-3 / seconds(call, 1))) for call in calls]
    times = [list(map(seconds, calls, counts)) for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def report(name: str, ours: float, theirs: float, note: str = "") -> None:
    print(f"{name:32} {ours * 1e3:9.3f} ms {theirs * 1e3:9.3f} ms {theirs / ours:7.2f}x  {note}")


def against_torch(name: str, m: int, n: int, k: int) -> None:
    import torch

    dtype = getattr(torch, name)
    a = torch.randn(m, k, dtype=dtype, device="cuda")
    b = torch.randn(k, n, dtype=dtype, device="cuda") if n else a.T
    calls = [lambda: gemmux.matmul(a, b), lambda: a @ b]
    exact = a[:64].cdouble() @ b[:, :256].cdouble()
    errors = [((call()[:64, :256] - exact).norm() / exact.norm()).item() for call in calls]
    times = median_seconds(calls, ROUNDS, torch.cuda.synchronize)
    shape = f"{m}x{n}x{k}" if n else f"x @ x.T, {m}x{k}"
    report(f"{name} {shape}", *times, "errors {:.1e} and {:.1e}".format(*errors))


def against_numpy(dtype: type, side: int) -> None:
    """The values fill the type's range, so that the sums wrap around."""
    limits = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(limits.min, limits.max, (2, side, side), dtype)
    calls = [lambda: gemmux.matmul(a, b, device="cpu"), lambda: a @ b]
    assert np.array_equal(calls[0]()[:16], a[:16] @ b)
    report(f"{limits.dtype} {side}", *median_seconds(calls, 3, lambda: None))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=[*GPU_PRODUCTS, "integers"])
    suites = parser.parse_args().suites
    print(f"{'':32} {'gemmux':>12} {'peer':>12}")
    for suite in suites:
        for product in GPU_PRODUCTS.get(suite, []):
            against_torch(*product)
    if "integers" in suites:
        for dtype in (np.int32, np.int64):
            for side in (512, 700, 1024):
                against_numpy(dtype, side)
